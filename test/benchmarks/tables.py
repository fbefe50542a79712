"""Parquet, CSV and JSON lines with a class, against pyarrow, on one thread. Linux only.

python test/benchmarks/tables.py [--rows 50000] [load] [save] [memory]
"""

import argparse
import importlib.util
import os
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Annotated

import orjson
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet
import torch
from timing import machine, print_table, ratio
from torch import Tensor
from typing_extensions import TypedDict
from validate_memory import peak

from typedtd import NonTensor, TypedTensorDict

ROUNDS = 5
WORDS = ["the", "robot", "picked", "up", "a", "café", "menu,", "and", "read", "it", "aloud"]


class Sample(TypedTensorDict):
    id: Annotated[Tensor, torch.int64, ""]
    score: Annotated[Tensor, torch.float32, ""]
    vector: Annotated[Tensor, torch.float32, "16"]
    tokens: Annotated[Tensor, torch.int64, "~length"]
    text: NonTensor[str]


class Reading(TypedTensorDict):
    id: Annotated[Tensor, torch.int64, ""]
    score: Annotated[Tensor, torch.float32, ""]
    weight: Annotated[Tensor, torch.float64, ""]
    passed: Annotated[Tensor, torch.bool, ""]
    text: NonTensor[str]


class Message(TypedDict):
    role: str
    content: str


class Chat(TypedTensorDict):
    id: Annotated[Tensor, torch.int64, ""]
    messages: NonTensor[list[Message]]


def made_up(count):
    """Every class's columns, as a table that typedtd had no part in."""
    torch.manual_seed(0)
    offsets = torch.cat([torch.zeros(1), torch.randint(1, 64, (count,))]).int().cumsum(0).int()
    tokens = torch.randint(50_000, (int(offsets[-1]),))
    picks = torch.randint(len(WORDS), (count, 12)).tolist()
    texts = [" ".join(WORDS[at] for at in row) for row in picks]
    columns = {
        "id": torch.arange(count).numpy(),
        "score": torch.randn(count).numpy(),
        "weight": torch.rand(count, dtype=torch.float64).numpy(),
        "passed": (torch.rand(count) < 0.5).numpy(),
        "vector": pa.FixedSizeListArray.from_arrays(torch.randn(count * 16).numpy(), 16),
        "tokens": pa.ListArray.from_arrays(offsets.numpy(), tokens.numpy()),
        "text": texts,
        "messages": [
            [{"role": "user", "content": text}, {"role": "assistant", "content": text * 3}]
            for text in texts
        ],
    }
    return pa.table(columns)


def check(record, table):
    assert record.batch_size == (len(table),)
    for name in table.column_names:
        value, column = record[name], table[name].combine_chunks()
        if not isinstance(value, Tensor):
            assert list(value) == column.to_pylist(), name
            continue
        if value.is_nested:
            assert value.offsets().tolist() == column.offsets.to_pylist(), name
            value = value.values()
        numbers = column.flatten() if pa.types.is_nested(column.type) else column
        assert pa.array(value.flatten().numpy()).equals(numbers), name


def orjson_loop(table, path):
    """As by hand: from NumPy's columns, a dict for each row."""
    columns = [column.to_numpy(zero_copy_only=False) for column in table.columns]
    names = table.column_names
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE

    def write():
        with path.open("wb") as file:
            for cells in zip(*columns, strict=True):
                row = dict(zip(names, cells, strict=True))
                file.write(orjson.dumps(row, default=list, option=options))

    return write


def peers(table, path):
    """pyarrow's reader, pandas' reader, and the writers by name."""
    if path.suffix == ".parquet":
        return (
            lambda: pa.parquet.read_table(path, use_threads=False),
            lambda: pd.read_parquet(path, use_threads=False),
            {"pyarrow": lambda: pa.parquet.write_table(table, path)},
        )
    if path.suffix == ".csv":
        return (
            lambda: pa.csv.read_csv(path, pa.csv.ReadOptions(use_threads=False)),
            lambda: pd.read_csv(path),
            {"pyarrow": lambda: pa.csv.write_csv(table, path)},
        )
    writers = {"orjson loop": orjson_loop(table, path)}
    if importlib.util.find_spec("polars"):
        frame = importlib.import_module("polars").from_arrow(table)
        writers["polars"] = lambda: frame.write_ndjson(path)
    return (
        lambda: pa.json.read_json(path, pa.json.ReadOptions(use_threads=False)),
        lambda: pd.read_json(path, lines=True),
        writers,
    )


CASES = [
    ("Parquet: vectors, ragged tokens, a string", Sample, ".parquet"),
    ("CSV: numbers, a flag, a string", Reading, ".csv"),
    ("JSON lines: vectors, ragged tokens, a string", Sample, ".jsonl"),
    ("JSON lines: chat messages", Chat, ".jsonl"),
    ("Our own file, verified, against Parquet", Sample, ".safetensors"),
]


def prepared(columns, cls, suffix, folder):
    """A file that a peer wrote, unless the format is ours; its table; and the peers."""
    table = columns.select(list(cls.__annotations__))
    path = Path(folder, cls.__name__ + suffix)
    theirs = path.with_suffix(".parquet") if suffix == ".safetensors" else path
    reader, pandas_reader, writers = peers(table, theirs)
    next(iter(writers.values()))()
    if theirs != path:
        cls.load(theirs).save(path)
    return path, table, reader, pandas_reader, writers


def timed(*calls):
    """Each call's milliseconds, in alternating rounds after one to warm up."""
    times = [[] for _ in calls]
    for _ in range(ROUNDS + 1):
        for found, call in zip(times, calls, strict=True):
            start = time.perf_counter()
            call()
            found.append((time.perf_counter() - start) * 1e3)
    return [found[1:] for found in times]


def compared(ours, theirs):
    return [f"{median(ours):.0f}", f"{median(theirs):.0f}", f"{ratio(ours, theirs):.2f}x"]


def load(count, folder):
    columns, rows = made_up(count), []
    for name, cls, suffix in CASES:
        path, table, *readers, _ = prepared(columns, cls, suffix, folder)
        check(cls.load(path), table)
        ours, arrow, pandas = timed(lambda cls=cls, path=path: cls.load(path), *readers)
        size = f"{path.stat().st_size / 1e6:.0f}"
        rows.append([name, size, *compared(ours, arrow), *compared(ours, pandas)[1:]])
    print_table(["Load, ms", "MB", "typedtd", "pyarrow", "Ratio", "pandas", "Ratio"], rows)


def save(count, folder):
    columns, rows = made_up(count), []
    for name, cls, suffix in CASES:
        path, table, _, _, writers = prepared(columns, cls, suffix, folder)
        record, out = cls.load(path), path.with_stem("saved")
        ours, *others = timed(lambda record=record, out=out: record.save(out), *writers.values())
        check(cls.load(out), table)
        for peer, theirs in zip(writers, others, strict=True):
            rows.append([name, peer, *compared(ours, theirs)])
    print_table(["Save, ms", "Against", "typedtd", "Peer", "Ratio"], rows)


PRELUDE = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from tables import *
from typedtd._cli import main as command
use_one_thread()
sys.stdout = open(os.devnull, "w")
name, count, own, path = sys.argv[1:]
cls, target, out = globals()[name], "tables:" + name, own + ".arrow"
"""
MAKE = """
table = made_up(int(count)).select(list(cls.__annotations__))
pa.parquet.write_table(table, own + ".parquet")
cls.load(own + ".parquet").save(own)
"""
JOBS = {
    "save": "cls.load(own).save(path)",
    "load": "assert len(cls.load(path)) == int(count)",
    "validate": "assert not command(['validate', target, path])",
    "convert": "assert not command(['convert', path, out, '--force', '--schema', target])",
}


def memory(count, folder):
    """Each job has a process. `save` is counted beyond one that only holds the record."""
    rows, idle = [], peak("-c", PRELUDE, "Sample", "", "", "")[0]
    for name, cls, suffix in CASES[:3]:
        for size in (count, 10 * count):
            own, path = Path(folder, f"{cls.__name__}{size}"), Path(folder, f"large{suffix}")

            def megabytes(code, arguments=(cls.__name__, str(size), own, path)):
                return peak("-c", PRELUDE + code, *arguments)[0]

            if not own.exists():
                megabytes(MAKE)
            bases = dict.fromkeys(JOBS, idle) | {"save": megabytes("cls.load(own)")}
            used = [megabytes(code) - bases[job] for job, code in JOBS.items()]
            sizes = [file.stat().st_size / 1e6 for file in (own, path)]
            rows.append([name.partition(":")[0], f"{size:,}", *(f"{n:.0f}" for n in sizes + used)])
    print_table(["Peak MB beyond the imports", "Rows", "Record", "File", *JOBS], rows)


def use_one_thread():
    os.environ["POLARS_MAX_THREADS"] = "1"
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    pa.set_io_thread_count(1)


def main():
    parts = {"memory": memory, "load": load, "save": save}  # a child's peak counts its parent's
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    arguments = parser.parse_args()
    use_one_thread()
    print(f"{machine()}, pyarrow {version('pyarrow')}, pandas {version('pandas')}")
    for name, part in parts.items():
        if name in (arguments.parts or parts):
            print()
            with tempfile.TemporaryDirectory() as folder:
                part(arguments.rows, folder)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
