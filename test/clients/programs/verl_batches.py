"""What a trainer does with verl's batches. verl imports Ray, but nothing here starts it."""

import os
import pickle
from unittest import mock

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDictBase
from verl import DataProto, protocol
from verl.utils import tensordict_utils as tu


def plain(value):
    """What verl's result holds, in built-in classes."""
    if isinstance(value, (DataProto, protocol.DataProtoItem)):
        return plain([value.batch, value.non_tensor_batch, value.meta_info])
    if isinstance(value, NonTensorStack):
        return {"per row": value.tolist()}
    if isinstance(value, NonTensorData):
        return {"shared": value.data}
    if isinstance(value, TensorDictBase):
        return [list(value.batch_size), plain(dict(value.items()))]
    if isinstance(value, torch.Tensor) and value.is_nested:
        return {"ragged": plain(value.unbind())}
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return [str(value.dtype), value.tolist()]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, (list, tuple)) else value


def proto():
    return DataProto.from_dict(
        {"ids": torch.arange(24).view(6, 4), "score": torch.arange(6).bfloat16()},
        {"prompt": list("abcdef"), "extra": [{"n": n} for n in range(6)]},
        {"temperature": 0.5},
    )


def record():
    rows = [torch.arange(1 + n % 3) + n for n in range(6)]
    return tu.get_tensordict(
        {
            "ids": torch.nested.as_nested_tensor(rows, layout=torch.jagged),
            "score": torch.arange(6.0),
            "prompt": list("abcdef"),
            "chat": [[{"role": "user"}] * (1 + n % 2) for n in range(6)],
        },
        {"temperature": 0.5, "stop": ["x", "y"]},
    )


def changed(data, change):
    return change(data), data


def pickled(method):
    with mock.patch.dict(os.environ, VERL_DATAPROTO_SERIALIZATION_METHOD=method):
        return pickle.loads(pickle.dumps(proto()[::2]))


def padded(pad, unpad, data):
    longer, count = pad(data, 4)
    return longer, unpad(longer, count)


def cases():
    order, shuffled = torch.tensor([5, 3, 1, 0, 2, 4]), {"shuffle": True}
    more = {"value": torch.ones(6), "score": proto().batch["score"]}
    steps = {
        "row": lambda: proto()[2],
        "slice": lambda: proto()[1:5:2],
        "rows": lambda: [proto()[index] for index in ([4, 0], order, order.numpy(), order > 2)],
        "select": lambda: proto().select(["ids"], ["prompt"], deepcopy=True).to("cpu"),
        "pop": lambda: changed(proto(), lambda data: data.pop(["score"], ["extra"])),
        "rename": lambda: proto().rename("ids", "tokens"),
        "union": lambda: proto().union(DataProto.from_dict(more)),
        "chunk": lambda: proto().chunk(3),
        "concat": lambda: DataProto.concat(proto().split(4)[::-1]),
        "reorder": lambda: changed(proto(), lambda data: data.reorder(order)),
        "repeat": lambda: [proto().repeat(2, interleave) for interleave in (True, False)],
        "repeat each": lambda: proto().sample_level_repeat([0, 1, 2, 1, 1, 3]),
        "unfold columns": lambda: proto().unfold_column_chunks(2, ["ids"]),
        "fold": lambda: protocol.unfold_batch_dim(protocol.fold_batch_dim(proto(), 2)),
        "pad": lambda: padded(protocol.pad_dataproto_to_divisor, protocol.unpad_dataproto, proto()),
        "iterate": lambda: list(proto().make_iterator(2, 2, 0, shuffled)),
        "pickle": lambda: [pickled("torch"), pickled("numpy")],
        "to a record": lambda: proto().to_tensordict(),
        "from a record": lambda: DataProto.from_tensordict(proto().to_tensordict()),
        "record": record,
        "record: get": lambda: [tu.get(data, key) for data in [record()] for key in data.keys()],  # noqa: SIM118
        "record: rows": lambda: tu.index_select_tensor_dict(record(), order),
        "record: chunk": lambda: tu.chunk_tensordict(record(), 3),
        "record: concat": lambda: tu.concat_tensordict(tu.chunk_tensordict(record(), 2)[::-1]),
        "record: pop": lambda: changed(record(), lambda d: tu.pop_keys(d, ["ids", "chat", "stop"])),
        "record: union": lambda: tu.union_tensor_dict(record(), record().exclude("ids")),
        "record: assign": lambda: changed(record(), lambda d: tu.assign_non_tensor(d, step=3)),
        "record: pad": lambda: padded(tu.pad_to_divisor, tu.unpad, record().exclude("ids")),
        "record: iterate": lambda: list(tu.make_iterator(record(), 2, 1, 0, shuffled)),
        "record: pickle": lambda: pickle.loads(pickle.dumps(tu.contiguous(record()))),
    }
    return {name: lambda step=step: plain(step()) for name, step in steps.items()}
