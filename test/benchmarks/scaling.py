"""How time and memory grow with fields and rows, and what an import and a new class cost."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import torch
from storage import FORMS, declare
from timing import interleaved, machine, print_table

from typedtd.rl import ReplayBuffer

SIZES = [(10, 1000), (100, 1000), (1000, 1000), (100, 10_000)]
OPERATIONS = {
    "Construction": "cls(**tensors)",
    "Integer index": "record[3]",
    "Tensor index, 64 rows": "record[index]",
    "clone": "record.clone()",
    "stack of 8 rows": "torch.stack(rows)",
    "validate": "record.validate()",
    "Packed: 64 rows, contiguous": "packed[index].contiguous()",
    "Replay add": "buffer.add(rows[0])",
    "load": "cls.load(path)",
}

# In a new process, as everything is slowest the first time.
FIRST_USE = """
import time, torch
from typing import Annotated
start = time.perf_counter()
import typedtd
imported = time.perf_counter()
hints = {f"f{at}": Annotated[torch.Tensor, torch.float32, f"{at + 1}"] for at in range(20)}
tensors = {f"f{at}": torch.ones(2, at + 1) for at in range(20)}
ready = time.perf_counter()
type("Step", (typedtd.TypedTensorDict,), {"__annotations__": hints})(**tensors)
print(imported - start, time.perf_counter() - ready)
"""


def first_use(folder):
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
    runs = [subprocess.check_output([sys.executable, "-c", FIRST_USE], env=env) for _ in range(12)]
    columns = zip(*[map(float, run.split()) for run in runs[1:]], strict=True)
    names = ["import typedtd, after torch", "A 20-field class and its first instance"]
    for name, times in zip(names, columns, strict=True):
        ms = statistics.median(times) * 1e3
        yield [name, f"{ms:.1f}"]


def growth(fields, count, folder):
    start = time.perf_counter()
    cls = declare(f"Of{fields}", (FORMS * fields)[:fields])
    cls(**cls.zeros([1]))
    defining = (time.perf_counter() - start) * 1e6
    record, path = cls.rand([count]), Path(folder, "record")
    tensors, rows, index = record.to_dict(), list(record[:8]), torch.randint(count, (64,))
    packed, buffer = record.save(path).consolidate(layout="rows"), ReplayBuffer(cls, count)
    space = {**locals(), "torch": torch}
    times = [statistics.median(interleaved([s], space, 15)[0]) for s in OPERATIONS.values()]
    tracemalloc.start()
    kept = [cls(**tensors) for _ in range(20)]
    own = tracemalloc.get_traced_memory()[0] / len(kept)
    tracemalloc.stop()
    return [defining, *times, own, packed.bytes() / 1e3]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        print_table(["In a new process", "ms"], list(first_use(folder)))
        columns = [growth(*size, folder) for size in SIZES]
    names = ["Defining the class", *OPERATIONS, "A record's own bytes", "Its tensors' kB"]
    header = ["µs; fields, rows", *[f"{fields:,}, {count:,}" for fields, count in SIZES]]
    cells = [[name, *[f"{column[at]:,.0f}" for column in columns]] for at, name in enumerate(names)]
    print()
    print_table(header, cells)
