"""The replay buffer, `split_trajectories` and a whole data path, against TorchRL and torch."""

import statistics
import timeit
from typing import Annotated

import tensordict
import torch
from timing import LONG_ROUNDS, interleaved, machine, print_table, ratio
from torch import Tensor
from torchrl.collectors.utils import split_trajectories as their_split
from torchrl.data import LazyTensorStorage
from torchrl.data import ReplayBuffer as TheirBuffer

from typedtd import TensorDict, TypedTensorDict
from typedtd.rl import ReplayBuffer, split_trajectories

CAPACITY = 1_000_000
# 16 fields, as an actor-critic agent has.
FIELDS = {
    **dict.fromkeys(["obs", "next_obs"], (torch.float32, (17,))),
    **dict.fromkeys(["action", "loc", "scale"], (torch.float32, (6,))),
    **dict.fromkeys(["reward", "logp", "value", "advantage", "target"], (torch.float32, ())),
    **dict.fromkeys(["traj_ids", "time", "actor"], (torch.int64, ())),
    **dict.fromkeys(["terminated", "truncated", "done"], (torch.bool, ())),
}
Step = type(TypedTensorDict)(
    "Step",
    (TypedTensorDict,),
    {
        "__annotations__": {
            key: Annotated[Tensor, dtype, " ".join(map(str, shape))]
            for key, (dtype, shape) in FIELDS.items()
        }
    },
)


def tensors(*batch):
    return {key: torch.rand(batch + shape).to(dtype) for key, (dtype, shape) in FIELDS.items()}


def cells(times):
    ours, theirs, by_hand = times
    medians = [f"{statistics.median(each):,.1f}" for each in times]
    return [*medians, f"{ratio(theirs, ours):.1f}x", f"{ratio(by_hand, ours):.2f}x"]


def replay_cases():
    columns = tensors(CAPACITY)
    ours = ReplayBuffer(Step, CAPACITY)
    ours.extend(Step(**columns))
    theirs = TheirBuffer(storage=LazyTensorStorage(CAPACITY))
    theirs.extend(tensordict.TensorDict(columns, [CAPACITY]))
    row, rows = tensors(), tensors(64)
    space = {
        **globals(),
        **locals(),
        "step": Step(**row),
        "their_step": tensordict.TensorDict(row, []),
        "steps": Step(**rows),
        "their_steps": tensordict.TensorDict(rows, [64]),
    }
    write = "for key, value in row.items(): columns[key][7] = value"
    draw = "at = torch.randint(CAPACITY, (256,))\n"
    draw += "batch = {key: column.index_select(0, at) for key, column in columns.items()}"
    by_key = "\n" + "; ".join(f"batch[{key!r}]" for key in FIELDS)
    cases = {
        "`add`": ["ours.add(step)", "theirs.add(their_step)", write],
        "`extend`, 64 rows": [
            "ours.extend(steps)",
            "theirs.extend(their_steps)",
            "for key, value in rows.items(): columns[key][:64] = value",
        ],
        "`sample(256)`": ["ours.sample(256)", "theirs.sample(256)", draw],
        "Whole data path": [
            "ours.add(Step(**row)); batch = ours.sample(256).to('cpu')\n"
            + "; ".join(f"batch.{key}" for key in FIELDS),
            "theirs.add(tensordict.TensorDict(row, [])); batch = theirs.sample(256).to('cpu')"
            + by_key,
            f"row = dict(**row_)\n{write}\n{draw}\n"
            "batch = {key: value.to('cpu') for key, value in batch.items()}" + by_key,
        ],
    }
    first, *others = cases["Whole data path"]
    cases["The same, `packed=True`"] = [first.replace("256", "256, packed=True"), *others]
    return cases, space | {"row_": row}


def replay():
    cases, space = replay_cases()
    for name, statements in cases.items():
        yield [name, *cells(interleaved(statements, space, **LONG_ROUNDS))]


def splitting():
    lengths = torch.randint(10, 200, (1000,))
    ids = torch.arange(1000).repeat_interleave(lengths)
    columns = tensors(len(ids))
    columns = {key: columns[key] for key in ("action", "reward", "done")} | {"traj_ids": ids}
    ours, theirs = TensorDict(columns, [len(ids)]), tensordict.TensorDict(columns, [len(ids)])

    def by_hand(nested):
        counts = ids.unique_consecutive(return_counts=True)[1]
        if nested:
            offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
            return {
                k: torch.nested.nested_tensor_from_jagged(v, offsets) for k, v in columns.items()
            }
        pad = torch.nn.utils.rnn.pad_sequence
        return {k: pad(v.split(counts.tolist()), batch_first=True) for k, v in columns.items()}

    for name, nested in (("`split_trajectories`", False), ("The same, `as_nested=True`", True)):
        runs = [
            lambda nested=nested: split_trajectories(ours, as_nested=nested),
            lambda nested=nested: their_split(theirs.copy(), as_nested=nested),
            lambda nested=nested: by_hand(nested),
        ]
        rounds = [[timeit.timeit(run, number=1) * 1e6 for run in runs] for _ in range(31)]
        yield [name, *cells(list(zip(*rounds, strict=True)))]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(machine())
    header = ["", "typedtd, µs", "TorchRL", "By hand", "vs TorchRL", "vs by hand"]
    print_table(header, [*replay(), *splitting()])
