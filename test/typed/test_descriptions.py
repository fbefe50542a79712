"""`from_schema`, `attrs`, and the keyword `check`."""

from typing import Annotated

import pytest
import torch
from support import refused
from torch import Tensor

from typedtd import LockedError, TensorAttrs, TensorDict, TypedTensorDict, lazy_stack
from typedtd.testing import assert_close

SCHEMA = {"obs": ([2], torch.float32), ("next", "done"): ([], torch.bool)}


class Step(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "2"]
    next: TensorDict


def mixed(**options):
    inner = {"ids": torch.arange(3)}
    return TensorDict(x=torch.ones(3, 2), inner=inner, label="a", batch_size=[3], **options)


@pytest.mark.parametrize("cls", [TensorDict, Step])
@pytest.mark.parametrize(
    ("storage", "keyword"),
    [
        (None, None),
        ("shared", None),
        ("memmap", "prefix"),
        ("h5", "filename"),
        ("zarr", "filename"),
    ],
)
def test_from_schema(cls, storage, keyword, tmp_path):
    if storage == "zarr":
        pytest.importorskip("zarr")
    options = {keyword: tmp_path / f"zeros.{storage}"} if keyword else {}
    record = cls.from_schema(SCHEMA, batch_size=[3], storage=storage, **options)
    record[1] = {"obs": torch.ones(2), "next": {"done": torch.tensor(True)}}
    assert record["obs"].tolist() == [[0, 0], [1, 1], [0, 0]]
    assert record["next", "done"].tolist() == [False, True, False]
    assert isinstance(record, Step) == (cls is Step)
    assert record.is_shared() or storage != "shared"
    assert any(tmp_path.iterdir()) == bool(keyword)


def test_from_schema_on_a_server(server):
    store = Step.from_schema(SCHEMA, batch_size=[3], storage="redis", url=server.url, name="zeros")
    store.at[1].obs = torch.ones(2)
    assert TensorDict.from_store("zeros", server.url)["obs"].sum(1).tolist() == [0, 2, 0]


def test_from_schema_on_a_device():
    record = TensorDict.from_schema(SCHEMA, device="meta")
    assert (record.batch_size, record.device.type, record["obs"].is_meta) == ((), "meta", True)


def test_from_schema_refuses_before_it_writes(tmp_path):
    with pytest.raises(ValueError, match="storage is None or one of"):
        TensorDict.from_schema(SCHEMA, storage="disk")
    with pytest.raises(TypeError, match="takes no 'prefix'"):
        TensorDict.from_schema(SCHEMA, prefix=tmp_path)
    with pytest.raises(TypeError, match=r"obs: expected \(shape, dtype\)"):
        TensorDict.from_schema({"obs": [2]})
    with refused("obs: expected float32"):
        Step.from_schema(SCHEMA | {"obs": ([2], torch.int8)}, storage="memmap", prefix=tmp_path)
    assert not any(tmp_path.iterdir())


def test_attrs():
    described = mixed().attrs()
    ids = described["inner", "ids"]
    assert (described.batch_size, type(ids)) == ((), TensorAttrs)
    assert (ids.tgt_device.type, ids.tgt_dtype, ids.tgt_shape) == ("cpu", torch.int64, (3,))
    assert mixed().attrs(fields=["dtype"])["x"].tgt_device is None
    with pytest.raises(ValueError, match="some of"):
        TensorAttrs.from_tensor(torch.ones(1), fields=["size"])


def test_to_gives_each_tensor_its_own_target():
    target = TensorDict(x=torch.ones(1).half(), inner={"ids": torch.ones(1, device="meta")})
    record = mixed(device="cpu")
    moved = record.to(target.attrs())
    assert (moved["x"].dtype, moved["x"].is_cpu, moved["label"]) == (torch.half, True, "a")
    assert (moved["inner", "ids"].is_meta, moved.device, moved["inner"].device) == (
        True,
        None,
        None,
    )
    assert_close(record, mixed(device="cpu"))
    assert record.to(target.attrs(fields=["device"]))["x"].dtype is torch.float32
    assert record.to(target.attrs(), inplace=True) is record
    assert (record["x"].dtype, record.device) == (torch.half, None)
    with pytest.raises(TypeError, match="not both"):
        record.to(target.attrs(), dtype=torch.half)


def test_to_of_uneven_rows():
    target = TensorDict(x=torch.ones(1, dtype=torch.half, device="meta")).attrs()
    rows = [torch.ones(1), torch.ones(2)]
    moved = lazy_stack([TensorDict(x=row) for row in rows]).to(target)
    assert (moved[1]["x"].shape, moved[1]["x"].dtype) == ((2,), torch.half)
    jagged = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    moved = TensorDict(x=jagged, batch_size=[2]).to(target)
    assert (moved["x"].dtype, moved["x"].offsets().is_meta) == (torch.half, True)


def test_to_keeps_to_a_schema():
    with refused("obs: expected float32"):
        Step.from_schema(SCHEMA).to(TensorDict(obs=torch.ones(1).half()).attrs())


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: Step.from_dict({"next": {}}, batch_size=[3], **options),
        lambda **options: Step.from_tensordict(td=TensorDict(next={}, batch_size=[3]), **options),
    ],
)
@pytest.mark.parametrize("check", [True, False])
def test_a_missing_field_is_refused_whatever_check_says(make, check):
    with refused("obs: expected", "nothing"):
        make(check=check)


def test_to_in_place_leaves_the_old_device():
    record = mixed(device="cpu").lock_()
    with pytest.raises(LockedError):
        record.to("meta", inplace=True)
    assert (record.device.type, record["inner"].device.type) == ("cpu", "cpu")
    record.unlock_().to("meta", inplace=True)
    assert (record.device.type, record["inner", "ids"].is_meta) == ("meta", True)
