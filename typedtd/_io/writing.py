"""Records, a chunk at a time, as a file of any format."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from .._api.collection import TensorCollection
from .._api.datasets import SHARD_BYTES
from .._base.errors import gather, mismatch
from .._leaves import Branch, Entry, Shape, as_leaf
from .._record import cat
from .._typed.loose import loosened
from .atomic import replacing
from .datasets.writing import Writer
from .formats import arrays as array_files
from .formats import arrow as arrow_files
from .formats import csv as csv_files
from .formats import json as json_files
from .paths import FilePath
from .recordfile.spool import write_parts

ROW_FORMATS = ("json", "jsonl", "csv", "tsv", "parquet", "arrow")


def write_chunks(records: Iterable[Any], batch: Shape | None, path: FilePath, kind: str) -> None:
    """Write consecutive rows, which make up `batch` if it is known. A failure leaves no file."""
    if kind == "safetensors":
        write_parts(records, batch, path)
        return
    if kind == "dataset":
        write_dataset(records, path)
        return
    with replacing(path) as file:
        if kind == "pt":
            array_files.write_pt(file, _whole(list(records), batch))
        elif kind == "npz":
            array_files.write_npz(file, _by_name(_whole(list(records), batch)))
        else:
            _write_rows(file, map(TensorCollection.flatten, records), kind)


def _write_rows(file: BinaryIO, parts: Iterable[Any], kind: str) -> None:
    if kind in ("json", "jsonl"):
        rows = (row for part in parts for row in _rows(part, len(part)))
        json_files.write(file, rows, as_list=kind == "json")
    elif kind in ("csv", "tsv"):
        tables = (_columns(_by_name(part), len(part)) for part in parts)
        csv_files.write(file, tables, "," if kind == "csv" else "\t")
    else:
        batches = ((len(part), _by_name(part)) for part in parts)
        arrow_files.write(file, batches, parquet=kind == "parquet")


def write_dataset(records: Iterable[Any], path: FilePath) -> None:
    """Commit all rows to a new dataset at once."""
    remaining = iter(records)
    first = next(remaining)
    writer = Writer(type(first), path, "", "rows", SHARD_BYTES)
    try:
        with writer:
            for record in itertools.chain([first], remaining):
                writer.append(record)
    except BaseException:
        shutil.rmtree(path, ignore_errors=True)
        raise


def _whole(parts: list[Any], batch: Shape | None) -> Any:
    if len(parts) == 1:
        return parts[0]
    joined = cat([TensorCollection.flatten(part) for part in parts])
    return joined if batch is None else TensorCollection.reshape(joined, batch)


def _by_name(record: Any) -> dict[str, Entry]:
    named: dict[str, Entry] = {}
    for path, entry in record._walk():
        if not isinstance(entry, Branch) and named.setdefault(".".join(path), entry) is not entry:
            raise mismatch("a name for each column", f"two fields called {'.'.join(path)!r}")
    return named


def _columns(entries: Any, count: int) -> dict[str, list[Any]]:
    """Each entry's value in each row. What the batch shares is repeated."""

    def column(key: str, entry: Entry) -> list[Any]:
        if isinstance(entry, Branch):
            return list(_rows(entry, count))
        return [loosened(entry)] * count if as_leaf(entry)._extent() is None else loosened(entry)

    return gather(entries.items(), column)


def _rows(record: Branch, count: int) -> Iterator[dict[str, Any]]:
    columns = _columns(record._data, count)
    return ({key: column[at] for key, column in columns.items()} for at in range(count))
