"""Plain records against tensordict's TensorDict, flat and nested, at 8 and 100 fields.

python test/benchmarks/operations.py [NAME...]
"""

import sys
from statistics import geometric_mean

import tensordict
import torch
from timing import interleaved, machine, print_table, ratio

import typedtd

CASES = {
    "construction": "Class(source, batch_size=[32, 4])",
    "get": "x.get(key)",
    "set": "x.set(key, tensor)",
    "update": "x.update(y)",
    "select": "x.select(*some)",
    "exclude": "x.exclude(*some)",
    "keys": "list(x.keys(True, True))",
    "flatten_keys": "x.flatten_keys()",
    "integer index": "x[3]",
    "slice": "x[4:20]",
    "tensor index": "x[index]",
    "indexed write": "x[3] = row",
    "clone": "x.clone()",
    "to": "x.to(torch.float16)",
    "reshape": "x.reshape(128)",
    "permute": "x.permute(1, 0)",
    "unsqueeze": "x.unsqueeze(0)",
    "expand": "x.expand(2, 32, 4)",
    "split": "x.split(8)",
    "unbind": "x.unbind(1)",
    "stack": "torch.stack(many)",
    "cat": "torch.cat(many)",
    "add": "x + y",
    "mean": "x.mean()",
    "apply": "x.apply(torch.neg)",
}
COLUMNS = [(8, False), (8, True), (100, False), (100, True)]


def operands(cls, fields, nested):
    """Nested: half of the fields lie in two nested records."""

    def source():
        tensors = {f"f{at}": torch.rand(32, 4, 4) for at in range(fields)}
        if not nested:
            return tensors
        items, half, most = list(tensors.items()), fields // 2, fields * 3 // 4
        return {**dict(items[:half]), "p": dict(items[half:most]), "q": dict(items[most:])}

    def record():
        return cls(source(), batch_size=[32, 4])

    last = f"f{fields - 1}"
    key = ("q", last) if nested else last
    return {
        "Class": cls,
        "source": source(),
        "x": record(),
        "y": record(),
        "row": record()[0],
        "many": [record() for _ in range(8)],
        "key": key,
        "some": ["f0", "f1", key],
        "tensor": torch.rand(32, 4, 4),
        "index": torch.randperm(32)[:16],
    }


def speedup(statement, fields, nested):
    calls = {}
    for name, library in (("ours", typedtd), ("peer", tensordict)):
        space = {"torch": torch, **operands(library.TensorDict, fields, nested)}
        exec(f"def call():\n    {statement}", space)
        calls[name] = space["call"]
    ours, peer = interleaved(["ours()", "peer()"], calls, rounds=101)
    return ratio(peer, ours)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    found = {name: [speedup(CASES[name], *c) for c in COLUMNS] for name in sys.argv[1:] or CASES}
    rows = [[name, *[f"{value:.2f}x" for value in values]] for name, values in found.items()]
    means = [geometric_mean(column) for column in zip(*found.values(), strict=True)]
    header = ["Speed-up", *[f"{n} fields, {'nested' if deep else 'flat'}" for n, deep in COLUMNS]]
    print_table(header, [*rows, ["Geometric mean", *[f"{mean:.2f}x" for mean in means]]])
    slow = [name for name, values in found.items() if min(values) < 0.9]
    print(f"\nBelow 0.9x: {', '.join(slow) or 'none'}\n{machine()}, one thread")


if __name__ == "__main__":
    main()
