"""Any file as a sequence of trees of loose values, arranged as a schema wants them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._errors import Fault, ValidationError, brief
from .._formats import FilePath, RecordFile
from .._keys import Path
from .._leaves import Branch, Tree
from .._record.core import to_batch, to_names
from .._record.importing import shared_start
from .._schema import UNSET, Intake, MetaSpec, RowsSpec, Schema, to_columns
from .._schema.columns import Column
from . import array_files, arrow_files, csv_files, json_files
from .tables import Layout, Table, plain_name

CONVERTING = Intake(converting=True)
_KEEPING = Intake(converting=True, keeping_dtypes=True)


class Chunk(NamedTuple):
    """Consecutive rows of a file, or all of it."""

    tree: Tree
    intake: Intake
    faults: Sequence[Fault] = ()
    """Of columns that could not be read, and are left out of the tree."""
    lines: Sequence[int] = ()
    dtypes: Mapping[Path, str] = {}


def chunks_of(path: FilePath, kind: str, cls: Any) -> Iterator[Chunk]:
    """The chunks of a file; at least one."""
    if kind == "safetensors":
        with RecordFile(path) as file:
            if file.has_checksums:
                file.verify()
            for window in file.windows():
                yield Chunk(file.read(cls._schema, window), Intake())
        return
    layout, content = Layout(cls._schema), _content(path, kind, cls)
    if isinstance(content, Branch):
        yield Chunk(_tree_of(content), Intake())
    elif isinstance(content, Mapping):
        yield _whole(content, layout, cls._schema, CONVERTING if kind == "json" else _KEEPING)
    else:
        table = None
        for table in content:
            yield _rows(table, layout, cls._schema)
        if table is None:
            yield _rows(Table({}, 0), layout, cls._schema)


def _content(path: FilePath, kind: str, cls: Any) -> Any:
    if kind in ("csv", "tsv"):
        return csv_files.read(path, Layout(cls._schema))
    if kind in ("parquet", "arrow"):
        return arrow_files.read(path, parquet=kind == "parquet")
    if kind == "pt":
        content = array_files.read_pt(path, cls)
        return (
            content
            if isinstance(content, (Mapping, Branch))
            else json_files.tables_of(content, path)
        )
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

    def __init__(self, layout: Layout, schema: Schema | None, tidy: bool) -> None:
        self._layout, self._tidy = layout, tidy and schema is None
        self.values: dict[Path, Any] = {}
        self.faults: list[Fault] = []

    def path(self, name: Path) -> Path:
        if target := self._layout.find(name):
            return target.path
        parts = [part for key in name for part in key.split(".")]
        for length in range(len(parts) - 1, 0, -1):  # so that a typo is reported in its record
            if above := self._layout.find(parts[:length]):
                return (*above.path, *parts[length:])
        return tuple((plain_name([part]) or part) if self._tidy else part for part in parts)

    def add(self, path: Path, value: Any) -> None:
        if any(path[: len(other)] == other[: len(path)] for other in self.values):
            self.faults.append(Fault(path, "one column", "two whose names stand for it"))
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


def _whole(
    content: Mapping[Any, Any], layout: Layout, schema: Schema | None, intake: Intake
) -> Chunk:
    placing, frame = _Placing(layout, schema, tidy=False), {}
    for name, [value] in layout.opened(
        {(str(key),): [_as_dict(value)] for key, value in content.items()}
    ):
        target = layout.find(name)
        if name in (("batch_size",), ("names",)) and target is None and isinstance(value, list):
            frame[name[0]] = tuple(value)  # as a pydantic model dumps a record
            continue
        if (
            target
            and isinstance(target.field.spec, (MetaSpec, RowsSpec))
            and isinstance(value, Tensor)
        ):
            value = value.tolist()
        placing.add(placing.path(name), value)
    tree = placing.tree(None)
    batch = frame.get("batch_size") or (schema.implied_batch(tree._data) if schema else None)
    if batch is None:
        batched = {
            str(path): [0] * len(value) if isinstance(value, list) else value
            for path, value in placing.values.items()
            if (
                target.field.spec.is_batched
                if (target := layout.find(path))
                else getattr(value, "ndim", 1)
            )
        }
        batch = (shared_start(batched) or ())[:1]
    elif "batch_size" not in frame and schema:
        batch = schema.infer_batch(tree._data)
    return Chunk(
        Tree(tree._data, to_batch(batch), to_names(frame.get("names"), batch)),
        intake,
        placing.faults,
    )


def _as_dict(value: Any) -> Any:
    return {str(k): _as_dict(v) for k, v in value.items()} if isinstance(value, Mapping) else value


def _rows(table: Table, layout: Layout, schema: Schema | None) -> Chunk:
    placing, batch = _Placing(layout, schema, tidy=True), (table.count,)
    vectors: dict[Path, dict[int, list[Any]]] = defaultdict(dict)
    dtypes = {}
    for name, cells in layout.opened(table.columns):
        target = layout.find(name)
        element = None if target else layout.element(name)
        target = element[0] if element else target
        path = target.path if target else placing.path(name)
        try:
            if table.decode and (target or schema is None):
                cells = table.decode(cells, target.field.spec if target else None)
        except ValidationError as error:
            placing.faults += [fault._at(path) for fault in error.errors]
            continue
        column = Column(cells, batch)
        if element:
            vectors[path][element[1]] = cells
        elif not (target and target.omissible and cells and all(cell is UNSET for cell in cells)):
            placing.add(path, column)
        if name in table.dtypes:
            dtypes[path] = table.dtypes[name]
    for path, parts in vectors.items():
        if sorted(parts) != list(range(min(*parts, 1), min(*parts, 1) + len(parts))):
            placing.faults.append(
                Fault(path, "columns numbered without gaps", brief(sorted(parts)))
            )
        else:
            rows = zip(*[parts[at] for at in sorted(parts)], strict=True)
            placing.add(path, Column([UNSET if UNSET in row else list(row) for row in rows], batch))
    tree = placing.tree(batch)
    if schema is not None and not table.count:
        tree = Tree({**to_columns([], schema)[0], **tree._data}, batch)
    return Chunk(tree, CONVERTING, placing.faults, table.lines, dtypes)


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
