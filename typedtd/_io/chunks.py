"""Any file as a sequence of trees of loose values, arranged as a schema wants them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.errors import Fault, ValidationError, brief
from .._base.keys import Path
from .._leaves import Branch, Tree
from .._record import shared_start, to_batch, to_names
from .._schema import UNSET, MetaSpec, RowsSpec, Schema, ValidationOptions, to_columns
from .._schema.columns import Column
from .._schema.numbers import measure
from .formats import arrays as array_files
from .formats import arrow as arrow_files
from .formats import csv as csv_files
from .formats import json as json_files
from .formats import tensordict_dirs
from .incoming import as_class
from .kinds import OWN_FORMATS, record_files
from .paths import FilePath
from .table import Spellings, Table, Target, plain_name

CONVERTING = ValidationOptions(converting=True)
_KEEPING = ValidationOptions(converting=True, keeping_dtypes=True)
VERSION_HINT = (
    "The file records no version. To give it one, convert it to safetensors with --schema set to "
    "the class or snapshot that it was written for"
)


class Chunk(NamedTuple):
    """Consecutive rows of a file, or all of it."""

    tree: Tree
    validation: ValidationOptions
    faults: Sequence[Fault] = ()
    """Of columns that could not be read, and are left out of the tree."""
    lines: Sequence[int] = ()
    dtypes: Mapping[Path, str] = {}


def chunks_of(path: FilePath, kind: str, cls: Any, verify: bool = True) -> Iterator[Chunk]:
    """The chunks of a file; at least one, unless it is an empty dataset."""
    if kind in OWN_FORMATS:
        for file in record_files(path):
            file.verify()
            for window in file.windows():
                yield Chunk(file.read(cls._schema, window), ValidationOptions())
        return
    layout, content = Spellings(cls._schema), _content(path, kind, cls, verify)
    if isinstance(content, Branch):
        yield Chunk(_tree_of(content), ValidationOptions())
    elif isinstance(content, Mapping):
        yield _whole(content, layout, cls._schema, CONVERTING if kind == "json" else _KEEPING)
    else:
        tidy = kind in ("csv", "tsv") and cls._schema is None
        yield from _row_chunks(content, layout, cls._schema, tidy)


def _content(path: FilePath, kind: str, cls: Any, verify: bool) -> Any:
    if kind in ("csv", "tsv"):
        return csv_files.read(path, Spellings(cls._schema))
    if kind in ("parquet", "arrow"):
        return arrow_files.read(path, parquet=kind == "parquet", verify=verify)
    if kind == "tensordict":
        mapped = tensordict_dirs.read(path, mmap=True)  # as it may be larger than memory
        return as_class(cls, mapped, str(path))._densified(torch.strided)
    if kind in ("pt", "npz") and verify:
        array_files.verify_archive(path)
    if kind == "pt":
        content = array_files.read_pt(path, cls)
        is_whole = isinstance(content, (Mapping, Branch))
        return content if is_whole else json_files.tables_of(content, path)
    readers: dict[str, Callable[[FilePath], Any]] = {
        "npz": array_files.read_npz,
        "json": json_files.read_document,
        "jsonl": json_files.read_lines,
    }
    return readers[kind](path)


def _tree_of(record: Branch) -> Tree:
    entries = {k: _tree_of(e) if isinstance(e, Branch) else e for k, e in record._data.items()}
    return Tree(entries, record._batch, record._names)


class _Placing:
    """Puts values at the paths that their names stand for."""

    def __init__(self, layout: Spellings, tidy: bool = False) -> None:
        self._layout, self._tidy = layout, tidy
        self.values: dict[Path, Any] = {}
        self.faults: list[Fault] = []

    def path(self, name: Path) -> Path:
        if target := self._layout.find(name):
            return self.claim(target, name)
        parts = [part for key in name for part in key.split(".")]
        for length in range(len(parts) - 1, 0, -1):  # so that a typo is reported in its record
            if above := self._layout.find(parts[:length]):
                return (*above.path, *parts[length:])
        return tuple((plain_name([part]) or part) if self._tidy else part for part in parts)

    def claim(self, target: Target, name: Path) -> Path:
        if target.outdated:
            found = f"its earlier name {'.'.join(name)!r}, so the values may need a migration"
            self.faults.append(Fault(target.path, "its current name", found, VERSION_HINT))
        return target.path

    def add(self, path: Path, value: Any) -> None:
        if any(path[: len(other)] == other[: len(path)] for other in self.values):
            self.faults.append(_twice(path))
        else:
            self.values[path] = value

    def tree(self, batch: tuple[int, ...] | None) -> Tree:
        root: dict[str, Any] = {}
        for path, value in self.values.items():
            node: Any = root
            for key in path[:-1]:
                node = node.setdefault(key, Tree({}, None))._data
            node[path[-1]] = value
        return Tree(root, batch)


def _twice(path: Path) -> Fault:
    return Fault(path, "one column", "two whose names stand for it")


def _whole(
    content: Mapping[Any, Any],
    layout: Spellings,
    schema: Schema | None,
    validation: ValidationOptions,
) -> Chunk:
    placing, frame = _Placing(layout), _frame(content, layout, schema)
    columns: dict[Path, list[Any]] = {
        (str(key),): [_as_dict(value)] for key, value in content.items() if key not in frame
    }
    for name, [value] in layout.opened(columns):
        target = layout.find(name)
        holds_objects = target and isinstance(target.field.spec, (MetaSpec, RowsSpec))
        if holds_objects and isinstance(value, Tensor):
            value = value.tolist()
        placing.add(placing.path(name), value)
    entries = placing.tree(None)._data
    if "batch_size" in frame:
        batch = frame["batch_size"]
    elif schema and schema.implied_batch(entries) is not None:
        batch = schema.infer_batch(entries)
    else:
        batch = _shared_length(placing.values, layout)
    tree = Tree(entries, to_batch(batch), to_names(frame.get("names"), batch))
    return Chunk(tree, validation, placing.faults)


def _frame(content: Mapping[Any, Any], layout: Spellings, schema: Schema | None) -> dict[str, Any]:
    """`batch_size` and `names` as a pydantic model dumps them, unless they are columns."""
    frame = {
        key: tuple(content[key])
        for key in ("batch_size", "names")
        if isinstance(content.get(key), list) and layout.find([key]) is None
    }
    if "batch_size" not in frame:
        return {}
    batch, others = frame["batch_size"], [v for key, v in content.items() if key not in frame]
    return frame if schema or any(_starts_with(value, batch) for value in others) else {}


def _starts_with(value: Any, batch: tuple[Any, ...]) -> bool:
    if isinstance(value, Mapping):
        return any(_starts_with(item, batch) for item in value.values())
    shape = measure(value) or ((len(value),) if isinstance(value, list) else ())
    return shape[: len(batch)] == batch


def _shared_length(values: dict[Path, Any], layout: Spellings) -> tuple[int, ...]:
    """A batch of one dimension, if all that could have rows agree on it."""
    batched = {}
    for path, value in values.items():
        target = layout.find(path)
        if target.field.spec.is_batched if target else getattr(value, "ndim", 1):
            batched[str(path)] = [0] * len(value) if isinstance(value, list) else value
    return (shared_start(batched) or ())[:1]


def _as_dict(value: Any) -> Any:
    return {str(k): _as_dict(v) for k, v in value.items()} if isinstance(value, Mapping) else value


def _row_chunks(
    tables: Iterable[Table], layout: Spellings, schema: Schema | None, tidy: bool
) -> Iterator[Chunk]:
    first, done = None, 0
    for table in tables:
        placing = _Placing(layout, tidy)
        chunk = _rows(table, placing, layout, schema)
        # Each chunk by itself would be sound, with the default in place of a gap.
        given = {path for path in placing.values if _is_all_or_none(layout.find(path))}
        first = given if first is None else first
        gaps = [
            Fault(
                path,
                "a value in every row, or in none",
                f"none in {f'the rows from {done} on' if path in first else 'the first rows'}",
            )
            for path in sorted((first ^ given) - {fault.path for fault in chunk.faults})
        ]
        yield chunk._replace(faults=[*chunk.faults, *gaps])
        done += table.count
    if first is None:
        yield _rows(Table({}, 0), _Placing(layout), layout, schema)


def _is_all_or_none(target: Target | None) -> bool:
    return target is not None and target.omissible and not _has_row_default(target)


def _has_row_default(target: Target) -> bool:
    return isinstance(target.field.spec, RowsSpec) and target.field.has_default


def _rows(table: Table, placing: _Placing, layout: Spellings, schema: Schema | None) -> Chunk:
    batch, dtypes = (table.count,), {}
    vectors: dict[Path, list[tuple[int, list[Any]]]] = defaultdict(list)

    def add(path: Path, cells: list[Any], target: Target | None) -> None:
        if target and target.omissible and cells and all(cell is UNSET for cell in cells):
            return
        if target and _has_row_default(target):
            options = target.field.options
            default = options.factory or (lambda: options.default)
            cells = [default() if cell is UNSET else cell for cell in cells]
        placing.add(path, Column(cells, batch))

    for name, cells in layout.opened(table.columns):
        target, position = layout.find(name), None
        if target is None and (element := layout.element(name)):
            target, position = element
        path = placing.claim(target, name) if target else placing.path(name)
        try:
            if table.decode and (target or schema is None):
                cells = table.decode(cells, target.field.spec if target else None)
        except ValidationError as error:
            placing.faults += [fault._at(path) for fault in error.errors]
            continue
        if position is None:
            add(path, cells, target)
        else:
            vectors[path].append((position, cells))
        if name in table.dtypes:
            dtypes[path] = table.dtypes[name]
    for path, parts in vectors.items():
        if fault := _misnumbered(path, sorted(position for position, _ in parts)):
            placing.faults.append(fault)
        else:
            rows = zip(*[cells for _, cells in sorted(parts)], strict=True)
            add(path, list(map(_vector, rows)), layout.find(path))
    tree = placing.tree(batch)
    if schema is not None and not table.count:
        tree = Tree({**to_columns([], schema)[0], **tree._data}, batch)
    return Chunk(tree, CONVERTING, placing.faults, table.lines, dtypes)


def _misnumbered(path: Path, positions: list[int]) -> Fault | None:
    if len(set(positions)) < len(positions):
        return _twice(path)
    if positions[0] > 1 or positions[-1] - positions[0] >= len(positions):
        return Fault(path, "columns numbered without gaps", brief(positions))
    return None


def _vector(cells: tuple[Any, ...]) -> Any:
    """One that has only some of its elements is left for its field to refuse."""
    if all(cell is UNSET for cell in cells):
        return UNSET
    return [None if cell is UNSET else cell for cell in cells]


def located(chunk: Chunk, start: int, faults: Sequence[Fault]) -> list[Fault]:
    """Faults with their rows counted from the start of the file, and with their lines."""
    moved = []
    for fault in faults:
        rows = [row if isinstance(row, int) else row[0] for row in fault.rows]
        lines = tuple(chunk.lines[row] for row in rows) if chunk.lines else ()
        shifted = tuple(
            r + start if isinstance(r, int) else (r[0] + start, *r[1:]) for r in fault.rows
        )
        moved.append(dataclasses.replace(fault, rows=shifted, lines=lines))
    return moved
