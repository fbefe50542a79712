"""CSV, JSON and Parquet with tensordict's arguments: flat column names, and pandas' options.

Our own readers and writers do the work, unless an option asks for pandas' or pyarrow's.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._base.errors import mismatch
from .._base.libraries import library
from .._leaves import Node, ObjectsNode, RaggedNode, SharedValueNode, describe
from .._record import Record
from .._schema.parsing import convert
from .._values import json
from . import exchange, formats
from .atomic import replacing
from .chunks import CONVERTING
from .doubts import check_trusted
from .format import Format, ReadOptions, WriteOptions
from .formats import pandas as frames
from .formats import text
from .paths import FileList, StorageOptions, codec_of, has_wildcard, place, resolve_all
from .remote import Remote
from .remote.copies import on_disk
from .selection import is_within
from .table import each_column
from .tree import to_array, to_node

_MOST_DIGITS = 15  # that pandas writes in JSON


def _is_path(source: Any) -> bool:
    return isinstance(source, (str, os.PathLike))


def located(source: Any, storage_options: StorageOptions) -> Any:
    """Paths and URLs resolved, and an open file as it is."""
    if _is_path(source) or isinstance(source, (list, tuple)):
        return resolve_all(source, storage_options)
    if storage_options:
        raise ValueError("storage_options are for URLs, and not for an open file")
    return source


# Reading


def _format_for(kind: str, source: Any) -> Format:
    if not formats.is_many(source):
        return formats.reaching(kind, source)
    from .formats.many.format import ManyFiles

    return ManyFiles("many", kind)


def _readable(source: Any, library: str) -> contextlib.AbstractContextManager[Any]:
    """What another library is to read: never a URL, as its errors would show the credentials."""
    is_list = isinstance(source, FileList)
    if is_list or (_is_path(source) and has_wildcard(source) and not place(source).exists()):
        raise TypeError(
            f"{source}: {library} takes these options, and no list or pattern. Leave them out"
        )
    return on_disk(source) if isinstance(source, Remote) else contextlib.nullcontext(source)


def read_text(
    kind: str, source: Any, cls: Any, separator: str | None, options: dict[str, Any]
) -> Any:
    """A "csv", "json" or "jsonl" file as a record of a class."""
    if _is_path(source) and not options:
        record = _format_for(kind, source).load(source, cls, ReadOptions())
        return _as_columns(record, separator)
    pandas = library("pandas")
    with _readable(source, "pandas") as file:
        file = Path(file) if isinstance(file, str) else file
        if kind == "csv":
            frame = pandas.read_csv(file, **_exact_floats(options) | options)
        else:
            usual = {"lines": kind == "jsonl", "precise_float": True}
            frame = pandas.read_json(file, **usual | options)
    tree = frames.from_frame(frame, cls._schema, separator, None)
    return cls._adopt(tree, tree._batch, CONVERTING)


def _exact_floats(options: dict[str, Any]) -> dict[str, Any]:
    """Before 3.1, pandas' C parser misreads last digits by default. No other takes the option."""
    is_old = tuple(map(int, library("pandas").__version__.split(".")[:2])) < (3, 1)
    delimiter = options.get("delimiter") or options.get("sep", ",") or ""
    is_c = options.get("engine") in (None, "c") and not options.get("skipfooter")
    is_c &= len(delimiter.encode()) == 1 or delimiter == r"\s+"
    return {"float_precision": "round_trip"} if is_old and is_c else {}


def read_parquet(source: Any, cls: Any, separator: str | None, options: dict[str, Any]) -> Any:
    """A file, or several, as a record of a class."""
    if _is_path(source) and options.keys() <= {"columns"}:
        found = _format_for("parquet", source)
        if not options:
            return _as_columns(found.load(source, cls, ReadOptions()), separator)
        if isinstance(source, Remote) or found.name == "many":
            return _as_columns(_read_columns(found, source, cls, options["columns"]), separator)
    options = {"page_checksum_verification": True} | options
    with _readable(source, "pyarrow") as file:
        table = library("pyarrow.parquet").read_table(file, **options)
    return _as_columns(exchange.from_arrow(cls, table, copy=True), separator)


def _read_columns(found: Format, source: Any, cls: Any, columns: Sequence[str]) -> Any:
    record = found.load(source, cls, ReadOptions(keys=tuple([(name,) for name in columns])))
    if cls._schema is not None:
        return record
    flat = record._flatten_keys(".")
    names = {name: [key for key in flat._data if is_within([key], [name])] for name in columns}
    if missing := [name for name, keys in names.items() if not keys]:
        raise ValueError(f"{source} has no column {', '.join(map(repr, missing))}")
    return flat._keep_keys([key for keys in names.values() for key in keys], True, True)


def _as_columns(record: Any, separator: str | None) -> Any:
    """Without a class, only the separator nests keys, and a gap among numbers is NaN."""
    if record._schema is not None:
        return record
    flat = record._flatten_keys(".")
    for key, entry in flat._data.items():
        if (numbers := _with_nans(to_node(entry))) is not None:
            flat._data[key] = numbers
    return flat if separator is None else flat._unflatten_keys(separator)


def _with_nans(node: Node) -> torch.Tensor | None:
    if not isinstance(node, ObjectsNode) or not any([value is None for value in node.values]):
        return None
    given = [value for value in node.values if value is not None]
    if not given or not all(
        [type(v) is float or (type(v) is int and abs(v) <= 2**53) for v in given]
    ):
        return None
    numbers = [torch.nan if value is None else value for value in node.values]
    return torch.tensor(numbers, dtype=torch.float64, device="cpu").view(node.batch)


def converted(record: Any, dtype: torch.dtype | None) -> Any:
    """Every tensor in another dtype, as `parse` would make it."""
    if dtype is None:
        return record
    return record.apply(lambda tensor: convert(tensor, dtype, ()))


# Writing


def write(
    kind: str, target: Any, record: Record, separator: str | None, options: dict[str, Any]
) -> None:
    """A record as a "csv", "json", "jsonl" or "parquet" file, with a column for each leaf."""
    check_trusted(record)
    record._check_deeply()
    record = record._densify_deeply(torch.strided)
    by_pandas = kind != "parquet" and (bool(options) or not _is_path(target))
    is_exact = not by_pandas or "double_precision" in options
    check = _check_cell if kind == "csv" else _check_digits
    each_column(record, separator, lambda _, node: None if is_exact else check(node))
    if _is_path(target):
        _check_name(target, "tsv" if options.get("sep") == "\t" else kind)
    if by_pandas:
        _write_frame(kind, target, frames.to_frame(record, separator), dict(options))
        return
    if kind in ("json", "jsonl") or separator not in (None, "."):
        record = record._flatten_keys(separator or ".")
    if _is_path(target) and not options:
        formats.named(kind).save(target, record, WriteOptions())
        return
    table, options = exchange.to_arrow(record), {"write_page_checksum": True} | options
    with replacing(target) if _is_path(target) else contextlib.nullcontext(target) as file:
        library("pyarrow.parquet").write_table(table, file, **options)


def _check_name(path: Any, kind: str) -> None:
    """A CSV file may have any delimiter, and text of any kind may be called .txt."""
    promised = formats.promised_by(path)
    if promised == "json" and kind == "jsonl":
        raise ValueError(f"{path}: its name says json, and lines=True is jsonl. Name it .jsonl")
    if not ((promised == "txt" and kind != "parquet") or (promised, kind) == ("csv", "tsv")):
        formats.check_name(path, kind)


def _check_cell(node: Node) -> None:
    """pandas would write NumPy's summary of an array."""
    if not isinstance(node, (ObjectsNode, SharedValueNode)) and not (
        node.kind == "tensor" and node.tensor.ndim == 1  # type: ignore[union-attr]
    ):
        hint = "pandas cannot write it. Give a path and none of its options"
        raise mismatch("one number in each row", describe(node), hint)


def _write_frame(kind: str, target: Any, frame: Any, options: dict[str, Any]) -> None:
    if kind == "csv":
        write_to = partial(frame.to_csv, index=False)
    else:
        write_to = partial(
            frame.to_json, orient="records", lines=kind == "jsonl", double_precision=_MOST_DIGITS
        )
    if not _is_path(target):
        write_to(target, **options)
        return
    if options.pop("compression", "infer") not in ("infer", codec_of(target)):
        raise ValueError(f"{target}: a file's name chooses its compression: .gz, .zst or none")
    with _draft(target, options.pop("mode", "w")) as file:
        write_to(file, **options)


def _check_digits(node: Node) -> None:
    """Refuse the floats that pandas' JSON would change."""
    if isinstance(node, (ObjectsNode, SharedValueNode)):
        return
    tensor = node.values if isinstance(node, RaggedNode) else node.tensor
    if tensor.is_floating_point():
        numbers = to_array(tensor).reshape(-1)
        written = (
            library("pandas")
            .Series(numbers)
            .to_json(None, orient="values", double_precision=_MOST_DIGITS)
        )
        back = np.array(json.loads(written), float).astype(numbers.dtype)
        if not np.array_equal(back, numbers, equal_nan=True):
            hint = "Give a path and none of pandas' options, or round them with double_precision="
            raise mismatch(f"floats that {_MOST_DIGITS} decimals spell", "others", hint)


@contextlib.contextmanager
def _draft(path: Any, mode: str) -> Iterator[Any]:
    """A file that replaces the old one. For "a" it starts with that one's text."""
    if mode.strip("bt") not in ("w", "x", "a"):
        raise ValueError(f'the mode is "w", "x" or "a", not {mode!r}')
    with text.writing(path) as file:
        if "x" in mode and place(path).exists():
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
        if "a" in mode and place(path).exists():
            with on_disk(path) as copy, text.opened(copy) as old:
                shutil.copyfileobj(old, file)
        yield file
