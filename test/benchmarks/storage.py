"""Packed rows, files and datasets, against tensordict and a dict of tensors.

python test/benchmarks/storage.py [rows] [loader] [sampling] [files] [memory]
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Annotated

import tensordict
import torch
from timing import interleaved, machine, print_table, ratio
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from typedtd import TypedTensorDict

FORMS = [
    (torch.float32, (4,)),
    (torch.float32, ()),
    (torch.int64, ()),
    (torch.bool, ()),
    (torch.float32, (8,)),
    (torch.int32, (2,)),
    (torch.float16, (4,)),
    (torch.uint8, (3,)),
]


def declare(name, forms):
    fields = {
        f"f{at}": Annotated[torch.Tensor, dtype, " ".join(map(str, shape))]
        for at, (dtype, shape) in enumerate(forms)
    }
    return type(name, (TypedTensorDict,), {"__annotations__": fields, "__module__": __name__})


Wide, Narrow = declare("Wide", FORMS * 4), declare("Narrow", FORMS)
Atari = declare("Atari", [*FORMS[1:], (torch.uint8, (4, 84, 84))])


def speedup(theirs, ours):
    return f"{ratio(theirs, ours):.2f}x"


def row_operations(cls, count):
    record = cls.rand([count])
    plain, packed = record.to_dict(), record.consolidate(layout="rows")
    peer = tensordict.TensorDict(plain, [count])
    fields = ", ".join(f"s[{key!r}]" for key in plain)
    indices = [torch.randint(count, (256,)) for _ in range(4096)]
    space = {
        "torch": torch,
        "packed": packed,
        "peer": peer,
        "plain": plain,
        "index": itertools.cycle(indices).__next__,
        "place": itertools.cycle(torch.randint(count, (4096,)).tolist()).__next__,
        "row": record[0].clone(),
        "packed_rows": [packed[at].clone() for at in range(64)],
        "peer_rows": [peer[at].clone() for at in range(64)],
        "plain_rows": [record[at].clone().to_dict() for at in range(64)],
    }
    sample = f"i = index(); s = {{k: v.index_select(0, i) for k, v in plain.items()}}; {fields}"
    write = "i, r = place(), plain_rows[0]\nfor k, v in plain.items(): v[i] = r[k]"
    cases = {
        "Sample 256, get every field": (
            f"s = packed[index()]; {fields}",
            f"s = peer[index()]; {fields}",
            sample,
        ),
        "The same, contiguous": (
            f"s = packed[index()].contiguous(); {fields}",
            f"s = peer[index()]; {fields}",
            sample,
        ),
        "Write a packed row": (
            "packed[place()] = packed_rows[0]",
            "peer[place()] = peer_rows[0]",
            write,
        ),
        "Stack 64 packed rows": (
            "torch.stack(packed_rows)",
            "torch.stack(peer_rows)",
            "{k: torch.stack([r[k] for r in plain_rows]) for k in plain}",
        ),
        "Write a row that is not packed": (
            "packed[place()] = row",
            "peer[place()] = peer_rows[0]",
            write,
        ),
    }
    for name, statements in cases.items():
        ours, *others = interleaved(statements, space, rounds=101)
        speedups = [speedup(times, ours) for times in others]
        yield [name, f"{median(ours):.1f}", *speedups]


def rows():
    for title, cls, count in [
        ("32 fields", Wide, 200_000),
        ("8 fields", Narrow, 200_000),
        ("8 fields, one an Atari stack", Atari, 10_000),
    ]:
        header = [f"{title}; {count:,} rows", "typedtd µs", "vs tensordict", "vs dict"]
        print_table(header, list(row_operations(cls, count)))
        print()


def alternating(jobs, rounds):
    times = [[] for _ in jobs]
    for _ in range(rounds):
        for found, job in zip(times, jobs, strict=True):
            start = time.perf_counter()
            job()
            found.append(time.perf_counter() - start)
    return times


def unchanged(batch):
    return batch


def consolidated(batch):
    return batch.consolidate()


def loader():
    def epoch(dataset, collate):
        """One index list a batch, which is the quickest way in both libraries."""
        sampler = BatchSampler(RandomSampler(range(len(record))), 256, False)
        batches = DataLoader(dataset, None, sampler=sampler, num_workers=2, collate_fn=collate)
        return lambda: [batch["f0"].sum() for batch in batches]

    record = Wide.rand([200_000])
    with tempfile.TemporaryDirectory() as folder:
        with Wide.writer(Path(folder, "ours")) as writer:
            writer.append(record)
        peer = tensordict.TensorDict(record.to_dict(), record.shape).memmap(Path(folder, "peer"))
        jobs = [
            epoch(Wide.open(Path(folder, "ours"), packed=True), unchanged),
            epoch(peer, consolidated),
            epoch(peer, unchanged),
        ]
        ours, *peers = alternating(jobs, 3)
    table = [
        [
            f"tensordict's batches {how}",
            f"{median(ours):.2f}",
            f"{median(times):.2f}",
            speedup(times, ours),
        ]
        for how, times in zip(["consolidated", "as they are"], peers, strict=True)
    ]
    print_table(["Shuffled epoch, 2 workers", "typedtd s", "tensordict s", "Speed-up"], table)
    print()


def sampling():
    """A dataset that is too large to be held in memory, read by rows and through maps."""
    rows, table = Wide.rand([10_000]), []
    for layout in ("rows", "fields"):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            with Wide.writer(folder, layout=layout) as writer:
                for _ in range(int(1e9 / rows.bytes())):
                    writer.append(rows)
            datasets = [Wide.open(folder), Wide.open(folder, mmap=True)]
            jobs = [lambda d=d: d[torch.randint(len(d), (256,))] for d in datasets]
            table.append([layout, *[f"{median(t) * 1e3:.2f}" for t in alternating(jobs, 101)]])
    print_table(["256 random rows of a 1 GB dataset", "ms", "ms with mmap=True"], table)
    print()


def synced(folder):
    for path in [*Path(folder).iterdir(), Path(folder)]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def files():
    row_bytes, table = Wide.zeros([1]).bytes(), []

    def report(name, jobs, rounds):
        ours, theirs = alternating(jobs, rounds)
        times = [f"{median(found) * 1e3:.1f}" for found in (ours, theirs)]
        table.append([name, *times, speedup(theirs, ours)])

    def plain_write():
        with Path(folder, "plain").open("wb") as file:
            for tensor in record.values():
                file.write(tensor.numpy().data)
            file.flush()
            os.fsync(file.fileno())

    def mapped(path):
        """As tensordict loads: it has no checksums to compare."""
        return Wide.load(path, mmap=True, verify=False)

    def read_all(loaded):
        return [tensor.view(-1).view(torch.uint8).max() for tensor in loaded.values()]

    with tempfile.TemporaryDirectory(dir=".") as folder:
        ours, theirs = Path(folder, "ours"), Path(folder, "peer")
        for size in (2e7, 2e9):
            record = Wide.zeros([int(size / row_bytes)]).save(ours, layout="rows")
            tensordict.TensorDict(record.to_dict(), record.shape).save(theirs)
            jobs = [lambda: mapped(ours)[9].clone(), lambda: tensordict.load(theirs)[9].clone()]
            report(f"Map {size / 1e9:g} GB unverified, read a row", jobs, 21)
        record = Wide.rand([int(1e9 / row_bytes)])
        peer = tensordict.TensorDict(record.to_dict(), record.shape)
        saving = [
            lambda: record.save(ours),
            lambda: (peer.save(theirs, atomic=True), synced(theirs)),
        ]
        report("Save 1 GB, durably", saving, 5)
        report("The same, against write and fsync", [saving[0], plain_write], 5)
        jobs = [lambda: read_all(mapped(ours)), lambda: read_all(tensordict.load(theirs))]
        report("Map 1 GB unverified, read every byte", jobs, 7)
        for layout in ("fields", "rows"):
            record.save(ours, layout=layout)
            jobs = [lambda: Wide.load(ours), ours.read_bytes]
            report(f"Load 1 GB of {layout}, verified, against read_bytes", jobs, 7)
    print_table(["Files", "typedtd ms", "Other ms", "Speed-up"], table)
    print()


WRITE = """
import sys
from storage import Wide
with Wide.writer(sys.argv[1]) as writer:
    rows = Wide.rand([10_000])
    for _ in range(int(sys.argv[2]) // len(rows)):
        writer.append(rows)
"""


def memory():
    for count in (1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            command = [sys.executable, "-c", WRITE, Path(folder).absolute(), str(count)]
            _, status, usage = os.wait4(subprocess.Popen(command, cwd=Path(__file__).parent).pid, 0)
            assert status == 0
        print(f"Writing a dataset of {count:,} rows: {usage.ru_maxrss / 1024:.0f} MB at the peak")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    parts = {job.__name__: job for job in (memory, rows, loader, sampling, files)}
    for part in sys.argv[1:] or parts:
        parts[part]()
    print(f"{machine()}, one thread")
