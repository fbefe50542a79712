"""What the native kernel does, against tensordict, TorchRL, cpprb and dicts, in one run.

With TYPEDTD_KERNEL=0 it measures the Python path.
"""

import itertools
import sys
from statistics import median

import cpprb
import numpy as np
import rl
import tensordict
import torch
from storage import FORMS, declare
from timing import LONG_ROUNDS, interleaved, machine, print_table, ratio

import typedtd
from typedtd._base.kernel import STATUS
from typedtd.rl import PrioritizedSampler, ReplayBuffer

ROWS, BATCH = 1_000_000, 256
TRANSITION = [(torch.float32, shape) for shape in [(17,), (17,), (6,), ()]] + [(torch.bool, ())]
ATARI = [*FORMS[1:], (torch.uint8, (4, 84, 84))]


def cycled(items):
    return itertools.cycle(items).__next__


def draws(size):
    """Fresh positions for each call, so that no rival finds its rows in the cache."""
    indices = [torch.randint(size, (BATCH,)) for _ in range(4096)]
    return {
        "index": cycled(indices),
        "array_index": cycled([index.numpy() for index in reversed(indices)]),
        "place": cycled(torch.randint(size, (100_000,)).tolist()),
    }


def arrays_of(tensors):
    """Copies in NumPy's own memory."""
    return {key: tensor.numpy().copy() for key, tensor in tensors.items()}


def compared(title, ours, rivals, space):
    times, *others = interleaved([ours, *rivals.values()], space, **LONG_ROUNDS)
    for at, (rival, theirs) in enumerate(zip(rivals, others, strict=True)):
        head = ["", ""] if at else [title, f"{median(times):,.1f}"]
        yield [*head, rival, f"{median(theirs):,.1f}", f"{ratio(theirs, times):.2f}x"]


def construction():
    for title, forms, batch in [
        ("Construct 8 fields in a batch", FORMS, [32]),
        ("Construct 12 fields of one row", (FORMS * 2)[:12], []),
    ]:
        cls = declare("Ours", forms)
        fields = cls.rand(batch).to_dict()
        body = {"__annotations__": dict.fromkeys(fields, torch.Tensor)}
        peer = type(tensordict.TypedTensorDict)("Peer", (tensordict.TypedTensorDict,), body)
        call = f"({', '.join(f'{key}={key}' for key in fields)}, batch_size={batch})"
        space = {"Ours": cls, "Peer": peer, **fields}
        yield from compared(title, f"Ours{call}", {"tensordict, unchecked": f"Peer{call}"}, space)


def rows():
    ours = declare("Sixteen", FORMS * 2).rand([ROWS])
    plain = ours.to_dict()
    many = [ours[at].clone() for at in range(64)]
    space = {
        **draws(ROWS),
        "torch": torch,
        "typedtd": typedtd,
        "np": np,
        "ours": ours,
        "plain": plain,
        "peer": tensordict.TensorDict(plain, [ROWS]),
        "arrays": arrays_of(plain),
        "many": many,
        "plain_many": [row.to_dict() for row in many],
        "peer_many": [tensordict.TensorDict(row.to_dict(), []) for row in many],
        "array_many": [arrays_of(row) for row in many],
    }
    write = "i, r = place(), {}_many[0]\nfor k, v in {}.items(): v[i] = r[k]"
    stack = "{{k: {}.stack([r[k] for r in {}_many]) for k in plain}}"
    cases = {
        "Write a row": [
            "ours[place()] = many[0]",
            write.format("plain", "plain"),
            write.format("array", "arrays"),
            "peer[place()] = peer_many[0]",
        ],
        "Gather 256 rows": [
            "ours[index()]",
            "i = index(); {k: v.index_select(0, i) for k, v in plain.items()}",
            "i = array_index(); {k: v.take(i, 0) for k, v in arrays.items()}",
            "peer[index()]",
        ],
        "Stack 64 rows": [
            "torch.stack(many)",
            stack.format("torch", "plain"),
            stack.format("np", "array"),
            "torch.stack(peer_many)",
        ],
    }
    names = ["dict of tensors", "dict of NumPy arrays", "tensordict"]
    for title, (statement, *others) in cases.items():
        yield from compared(title, statement, dict(zip(names, others, strict=True)), space)
    by_hand = {names[0]: cases["Stack 64 rows"][1]}
    yield from compared("The same, by `typedtd.stack`", "typedtd.stack(many)", by_hand, space)


def priorities():
    for forms in (TRANSITION, FORMS * 2):
        cls = declare("Step", forms)
        steps, ours = cls.rand([ROWS]), ReplayBuffer(cls, ROWS, sampler=PrioritizedSampler())
        ours.extend(steps)
        arrays = arrays_of(steps)
        layout = {k: {"shape": a.shape[1:] or 1, "dtype": a.dtype} for k, a in arrays.items()}
        theirs = cpprb.PrioritizedReplayBuffer(ROWS, layout)
        theirs.add(**arrays)
        errors = torch.rand(BATCH)
        yield from compared(
            f"Prioritized sample and update, {len(forms)} fields",
            "_, info = ours.sample(256, return_info=True)\n"
            "ours.update_priority(info.index, errors)",
            {"cpprb": "theirs.update_priorities(theirs.sample(256)['indexes'], array)"},
            {"ours": ours, "theirs": theirs, "errors": errors, "array": errors.numpy()},
        )


def data_path():
    cases, space = rl.replay_cases()
    ours, *others = cases["Whole data path"]
    rivals = dict(zip(["TorchRL", "dict of tensors"], others, strict=True))
    yield from compared("The RL data path", ours, rivals, space)


def stacks():
    cls, size = declare("Atari", ATARI), 10_000
    ours, buffer = cls.rand([size]), ReplayBuffer(cls, size)
    buffer.extend(ours)
    plain = ours.to_dict()
    space = {
        **draws(size),
        "np": np,
        "ours": ours,
        "packed": ours.consolidate(layout="rows"),
        "buffer": buffer,
        "plain": plain,
        "arrays": arrays_of(plain),
        "block": cycled(np.split(plain["f7"].numpy()[: size - size % BATCH], size // BATCH)),
        "room": plain["f7"][:BATCH].numpy().copy(),
    }
    by_hand = {
        "dict of tensors": "i = index(); {k: v.index_select(0, i) for k, v in plain.items()}"
    }
    others = {
        "dict of NumPy arrays": "i = array_index(); {k: v.take(i, 0) for k, v in arrays.items()}",
        "one memcpy of as many bytes": "np.copyto(room, block())",
    }
    yield from compared("Gather 256 Atari stacks", "ours[index()]", by_hand | others, space)
    yield from compared("The same, from a replay buffer", "buffer.sample(256)", by_hand, space)
    statement = "packed[index()].contiguous()"
    yield from compared("The same, from packed rows, contiguous", statement, by_hand, space)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    parts = [construction, rows, priorities, data_path, stacks]
    parts = [part for part in parts if part.__name__ in sys.argv] or parts
    table = [row for part in parts for row in part()]
    print_table(["", "typedtd µs", "Against", "Their µs", "Speed-up"], table)
    print(f"\n{machine()}, one thread. {STATUS}")
