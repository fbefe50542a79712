"""What a commit costs in a small dataset and in a large one, and what opening them costs.

python test/benchmarks/commits.py [COMMITS] [FOLDER_OR_URL]
"""

import os
import sys
import tempfile
import time
import uuid
from pathlib import Path

import torch
from safetensors.torch import save
from timing import machine, print_table

import typedtd
from typedtd import TensorDict

TENSORS = {"obs": torch.rand(16, 8), "action": torch.arange(16)}
ROWS = TensorDict(TENSORS, [16])


def seconds(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def one_writer(path, count):
    with TensorDict.writer(path) as writer:
        for _ in range(count):
            writer.append(ROWS)
            writer.commit()


def a_writer_each(path, count):
    for _ in range(count):
        one_writer(path, 1)


def by_hand(count):
    """A durable local file for each part, with no list of them."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            with Path(folder, str(number)).open("wb") as file:
                file.write(save(TENSORS))
                file.flush()
                os.fsync(file.fileno())


def measure(root, count):
    path, other = (f"{root}/{uuid.uuid4().hex}" for _ in range(2))
    found = {
        "Commit, with one writer": seconds(one_writer, path, count),
        "Commit, with a new writer for each": seconds(a_writer_each, other, count),
        "By hand: write and sync a safetensors file for each": seconds(by_hand, count),
        "Open": min(seconds(TensorDict.open, path) for _ in range(3)),
    }
    dataset = TensorDict.open(path)
    one_writer(path, 1)
    found["Refresh after one more commit"] = seconds(dataset.refresh)
    found["Load"] = seconds(TensorDict.load, path)
    found["Compact"] = seconds(typedtd.compact, path)
    found["Load, once compacted"] = seconds(TensorDict.load, path)
    return found


def main():
    many = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    with tempfile.TemporaryDirectory() as folder:
        root = sys.argv[2] if len(sys.argv) > 2 else folder
        measure(root, 2)  # which imports what it needs
        small, large = measure(root, many // 10), measure(root, many)
    print(machine())
    rows = [
        [name, f"{small[name] * 1e3:,.1f}", f"{took * 1e3:,.1f}", f"{took / small[name]:.1f}"]
        for name, took in large.items()
    ]
    print_table(["ms", f"{many // 10:,} commits", f"{many:,} commits", "Ratio"], rows)


if __name__ == "__main__":
    main()
