"""Check each file in apache/parquet-testing's data/ folder that pyarrow reads.

    python test/benchmarks/parquet_testing.py path/to/parquet-testing/data

A file has to load with equal values, and to come back with them, and with its Arrow types, from
`save` and from `typedtd convert`.
"""

import contextlib
import io
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import typedtd
from typedtd._cli import main as command


def plain(value):
    """A value from either library, in a form that compares equal."""
    if isinstance(value, torch.Tensor):
        return [plain(row) for row in value.unbind()] if value.ndim else plain(value.item())
    if isinstance(value, typedtd.TensorCollection):
        columns = {key: plain(column) for key, column in value.items()}
        return [list(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if isinstance(value, dict):
        return [(plain(key), plain(item)) for key, item in value.items()]
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, (list, typedtd.Rows)):
        return list(map(plain, value))
    if isinstance(value, (np.datetime64, np.timedelta64)):
        return value.item() if isinstance(value.item(), int) else str(value)
    if getattr(value, "nanosecond", 0):
        return value.value
    return "NaN" if value != value else value


def values_of(column):
    """pyarrow's values. It has no Python value for a year beyond 9999, and NumPy has."""
    try:
        return plain(column.to_pylist())
    except OverflowError:
        if not pa.types.is_struct(column.type):
            return plain(list(column.to_numpy()))
        rows = zip(*map(values_of, column.flatten()), strict=True)
        return [list(zip(column.type.names, row, strict=True)) for row in rows]


def expected(table):
    """pyarrow's values, without the column in which pandas numbers the rows."""
    numbering = [name for name in table.column_names if name == "__index_level_0__"]
    return table.drop_columns(numbering)


def check(path, table, folder):
    record = typedtd.load(path)
    for name in table.column_names:
        key = name if name in record.keys() else tuple(name.split("."))  # noqa: SIM118
        assert plain(record[key]) == values_of(table[name]), f"the values of {name}"
    record.save(folder / "saved.parquet")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = command(["convert", str(path), str(folder / "converted.parquet"), "--force"])
    assert status == 0, output.getvalue()
    for name in ("saved.parquet", "converted.parquet"):
        back = pq.read_table(folder / name)
        assert back.schema.equals(table.schema), f"the types of {name}"
        assert list(map(values_of, back)) == list(map(values_of, table)), f"the values of {name}"
        assert plain(typedtd.load(folder / name)) == plain(record), f"{name}, loaded"


def outcome(path, folder):
    if path.name.startswith("large_string_map"):
        return "left out, as it takes several GB"
    try:
        table = expected(pq.read_table(path, page_checksum_verification=True))
    except (pa.ArrowException, OSError):
        return "not read by pyarrow"
    try:
        check(path, table, folder)
    except (AssertionError, ValueError) as error:
        print(f"{path.name}: {str(error)[:300]}")
        return "FAILED"
    return "equal"


def main():
    with tempfile.TemporaryDirectory() as folder:
        paths = sorted(Path(sys.argv[1]).rglob("*.parquet"))
        counts = Counter(outcome(path, Path(folder)) for path in paths)
    for name, count in counts.items():
        print(f"{count} {name}")
    return int("FAILED" in counts)


if __name__ == "__main__":
    sys.exit(main())
