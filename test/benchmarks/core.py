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

# Name, statement on R, and statement on a dict.
CASES = [
    ("Construction", f"CLASS({FIELDS}, batch_size=[32])", f"dict({FIELDS})"),
    ("Attribute read", "R.a", "plain['a']"),
    ("Key read", "R['a']", "plain['a']"),
    ("Checked assignment", "R.a = x", "plain['a'] = x"),
    ("Integer index", "R[3]", each("v[3]")),
    ("Slice", "R[4:20]", each("v[4:20]")),
    ("Tensor index", "R[index]", each("v[index]")),
    ("clone", "R.clone()", each("v.clone()")),
    ("reshape", "R.reshape(4, 8)", each("v.reshape(4, 8, *v.shape[1:])")),
    ("reshape, dict with literal sizes", "R.reshape(4, 8)", each("v.reshape(4, 8, 4)")),
    ("a + b, re-checked", "R + R2", each("v + plain2[k]")),
    ("stack of 64", "torch.stack(R_many)", joined("stack")),
    ("cat of 64", "torch.cat(R_many)", joined("cat")),
]


def row(name, ours, peer, plain):
    speedup, cost = ratio(peer, ours), ratio(ours, plain)
    times = [f"{median(rounds):.2f}" for rounds in (ours, peer, plain)]
    ratios = [f"{speedup:.1f}x", f"{cost:.2f}x"]
    return [name, *times, *ratios]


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
    for name, statement, by_hand in CASES:
        ours = statement.replace("CLASS", "Ours").replace("R", "ours")
        peer = statement.replace("CLASS", "Peer").replace("R", "peer")
        rows.append(row(name, *interleaved([ours, peer, by_hand], space)))
        if "CLASS" in statement:
            times = interleaved([ours, statement.replace("CLASS", "Checked"), by_hand], space)
            rows.append(row("Construction, peer under jaxtyping", *times))
    header = ["", "typedtd µs", "tensordict µs", "dict µs", "Speed-up", "Time / dict"]
    print_table(header, rows)
    print(f"\n{machine()}, one thread")


if __name__ == "__main__":
    main()
