"""The core operations, against tensordict and a hand-written dict of tensors.

python test/benchmarks/core.py
"""

from statistics import median
from typing import Annotated

import tensordict
import torch
from beartype import beartype
from jaxtyping import Float32, jaxtyped
from timing import interleaved, machine, print_table, ratio
from torch import Tensor

import typedtd

KEYS = "abcdefgh"


def declare(base, annotation):
    body = {"__annotations__": dict.fromkeys(KEYS, annotation), "__module__": __name__}
    return type(base)(f"Eight{base.__name__}", (base,), body)


Ours = declare(typedtd.TypedTensorDict, Annotated[Tensor, torch.float32, "4"])
Peer = declare(tensordict.TypedTensorDict, Tensor)
Checked = jaxtyped(typechecker=beartype)(declare(tensordict.TensorClass, Float32[Tensor, "b 4"]))


def operands():
    plain = [{key: torch.randn(32, 4) for key in KEYS} for _ in range(64)]
    space = {"torch": torch, "x": torch.randn(32, 4), "index": torch.randperm(32)[:16]}
    space |= {"Ours": Ours, "Peer": Peer, "Checked": Checked, **plain[0]}
    for name, items in {
        "plain": plain,
        "ours": [Ours(**fields, batch_size=[32]) for fields in plain],
        "peer": [Peer(**fields, batch_size=[32]) for fields in plain],
    }.items():
        space |= {name: items[0], f"{name}2": items[1], f"{name}_many": items}
    return space


def each(expression):
    return f"{{k: {expression} for k, v in plain.items()}}"


def joined(function):
    return f"{{k: torch.{function}([p[k] for p in plain_many]) for k in plain}}"


FIELDS = ", ".join(f"{key}={key}" for key in KEYS)

# Name, statement on R, statement on a dict, and the target: whom to compare with, and the ratio.
CASES = [
    ("Construction", f"CLASS({FIELDS}, batch_size=[32])", f"dict({FIELDS})", "peer", 3),
    ("Attribute read", "R.a", "plain['a']", "peer", 4),
    ("Key read", "R['a']", "plain['a']", "peer", 6),
    ("Checked assignment", "R.a = x", "plain['a'] = x", "peer", 3),
    ("Integer index", "R[3]", each("v[3]"), "dict", 1.2),
    ("Slice", "R[4:20]", each("v[4:20]"), "dict", 1.2),
    ("Tensor index", "R[index]", each("v[index]"), "dict", 1.2),
    ("clone", "R.clone()", each("v.clone()"), "dict", 1.2),
    ("reshape", "R.reshape(4, 8)", each("v.reshape(4, 8, *v.shape[1:])"), "dict", 1.2),
    (
        "reshape, dict with literal sizes",
        "R.reshape(4, 8)",
        each("v.reshape(4, 8, 4)"),
        "dict",
        1.2,
    ),
    ("a + b, re-checked", "R + R2", each("v + plain2[k]"), "dict", 1.5),
    ("stack of 64", "torch.stack(R_many)", joined("stack"), "dict", 1.4),
    ("cat of 64", "torch.cat(R_many)", joined("cat"), "dict", 1.4),
]


def row(name, ours, peer, plain, rival, target):
    speedup, cost = ratio(peer, ours), ratio(ours, plain)
    met = speedup >= target if rival == "peer" else cost <= target
    goal = f"{target}x faster" if rival == "peer" else f"{target}x the dict"
    times = [f"{median(rounds):.2f}" for rounds in (ours, peer, plain)]
    ratios = [f"{speedup:.1f}x", f"{cost:.2f}x"]
    return [name, *times, *ratios, f"{goal}: {'met' if met else 'MISSED'}"]


def check_that_jaxtyping_checks(space):
    try:
        Checked(**{**space["plain"], "h": torch.zeros(32, 5)}, batch_size=[32])
    except Exception:
        return
    raise SystemExit("the jaxtyping baseline does not check shapes")


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    space, rows = operands(), []
    check_that_jaxtyping_checks(space)
    for name, statement, by_hand, rival, target in CASES:
        ours = statement.replace("CLASS", "Ours").replace("R", "ours")
        peer = statement.replace("CLASS", "Peer").replace("R", "peer")
        rows.append(row(name, *interleaved([ours, peer, by_hand], space), rival, target))
        if "CLASS" in statement:
            times = interleaved([ours, statement.replace("CLASS", "Checked"), by_hand], space)
            rows.append(row("Construction, peer under jaxtyping", *times, "peer", 30))
    header = ["", "typedtd µs", "tensordict µs", "dict µs", "Speed-up", "Time / dict", "Target"]
    print_table(header, rows)
    print(f"\n{machine()}, one thread")


if __name__ == "__main__":
    main()
