"""What a file holds as a sequence of trees of loose values, arranged as a schema wants them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._base.errors import FIRST_ROWS, Fault, ValidationError, brief
from .._base.keys import Path
from .._leaves import Branch, Tree
from .._record import shared_start, to_batch, to_names
from .._schema import UNSET, MetaSpec, RowsSpec, ValidationOptions, to_columns
from .._schema.parsing import Column, measure
from .spellings import Spellings, Target, plain_name
from .table import Table

CONVERTING = ValidationOptions(converting=True)
KEEPING_DTYPES = ValidationOptions(converting=True, keeping_dtypes=True)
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
    is_text: bool = False


def record_chunk(record: Branch) -> Chunk:
    """All of a file that held a record, which is checked and not converted."""
    return Chunk(_tree_of(record), ValidationOptions())


def _tree_of(record: Branch) -> Tree:
    entries = {k: _tree_of(e) if isinstance(e, Branch) else e for k, e in record._data.items()}
    return Tree(entries, record._batch, record._names)


class _Placing:
    """Puts values at the paths that their names stand for."""

    def __init__(self, spellings: Spellings, tidy: bool = False) -> None:
        self._spellings, self._tidy = spellings, tidy
        self.values: dict[Path, Any] = {}
        self.faults: list[Fault] = []

    def path(self, name: Path) -> Path:
        if target := self._spellings.find(name):
            return self.claim(target, name)
        parts = [part for key in name for part in key.split(".")]
        for length in range(len(parts) - 1, 0, -1):  # so that a typo is reported in its record
            if above := self._spellings.find(parts[:length]):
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


def whole_chunk(
    content: Mapping[Any, Any], spellings: Spellings, validation: ValidationOptions
) -> Chunk:
    """All of a file that held a dict of fields."""
    schema = spellings.schema
    placing, frame = _Placing(spellings), _frame(content, spellings)
    columns: dict[Path, list[Any]] = {
        (str(key),): [_as_dict(value)] for key, value in content.items() if key not in frame
    }
    for name, [value] in spellings.opened(columns):
        target = spellings.find(name)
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
        batch = _shared_length(placing.values, spellings)
    tree = Tree(entries, to_batch(batch), to_names(frame.get("names"), batch))
    return Chunk(tree, validation, placing.faults)


def _frame(content: Mapping[Any, Any], spellings: Spellings) -> dict[str, Any]:
    """`batch_size` and `names` as a pydantic model dumps them, unless they are columns."""
    frame = {
        key: tuple(content[key])
        for key in ("batch_size", "names")
        if isinstance(content.get(key), list) and spellings.find([key]) is None
    }
    if "batch_size" not in frame:
        return {}
    batch, others = frame["batch_size"], [v for key, v in content.items() if key not in frame]
    return frame if spellings.schema or any(_starts_with(value, batch) for value in others) else {}


def _starts_with(value: Any, batch: tuple[Any, ...]) -> bool:
    if isinstance(value, Mapping):
        return any(_starts_with(item, batch) for item in value.values())
    shape = measure(value) or ((len(value),) if isinstance(value, list) else ())
    return shape[: len(batch)] == batch


def _shared_length(values: dict[Path, Any], spellings: Spellings) -> tuple[int, ...]:
    """A batch of one dimension, if all that could have rows agree on it."""
    batched = {}
    for path, value in values.items():
        target = spellings.find(path)
        if target.field.spec.is_batched if target else getattr(value, "ndim", 1):
            batched[str(path)] = [0] * len(value) if isinstance(value, list) else value
    return (shared_start(batched) or ())[:1]


def _as_dict(value: Any) -> Any:
    return {str(k): _as_dict(v) for k, v in value.items()} if isinstance(value, Mapping) else value


def row_chunks(tables: Iterable[Table], spellings: Spellings) -> Iterator[Chunk]:
    """A chunk for each table, and an empty one if there is none."""
    first, done = None, 0
    for table in tables:
        placing = _Placing(spellings, tidy=table.is_text and spellings.schema is None)
        chunk = _rows(table, placing, spellings)
        # Each chunk by itself would be sound, with the default in place of a gap.
        given = {path for path in placing.values if _is_all_or_none(spellings.find(path))}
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
        yield _rows(Table({}, 0), _Placing(spellings), spellings)


def _is_all_or_none(target: Target | None) -> bool:
    return target is not None and target.omissible and not _has_row_default(target)


def _has_row_default(target: Target) -> bool:
    return isinstance(target.field.spec, RowsSpec) and target.field.has_default


def _rows(table: Table, placing: _Placing, spellings: Spellings) -> Chunk:
    schema, batch, dtypes = spellings.schema, (table.count,), {}
    vectors: dict[Path, list[tuple[int, list[Any]]]] = defaultdict(list)

    def add(path: Path, cells: list[Any], target: Target | None) -> None:
        if target and target.omissible and cells and all(cell is UNSET for cell in cells):
            return
        if target and _has_row_default(target):
            options = target.field.options
            default = options.factory or (lambda: options.default)
            cells = [default() if cell is UNSET else cell for cell in cells]
        placing.add(path, Column(cells, batch))

    for name, cells in spellings.opened(table.columns):
        target, position = spellings.find(name), None
        if target is None and (element := spellings.element(name)):
            target, position = element
        path = placing.claim(target, name) if target else placing.path(name)
        try:
            if table.decode and (target or schema is None):
                cells = table.decode(cells, target.field.spec if target else None)
        except ValidationError as error:
            placing.faults += [fault._move_under(path) for fault in error.errors]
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
            add(path, list(map(_vector, rows)), spellings.find(path))
    tree = placing.tree(batch)
    if schema is not None and not table.count:
        tree = Tree({**to_columns([], schema)[0], **tree._data}, batch)
    return Chunk(tree, CONVERTING, placing.faults, table.lines, dtypes, table.is_text)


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


def merge_fault(found: dict[tuple[Any, ...], Fault], fault: Fault) -> None:
    """Add a fault to those of earlier rows, counting it with any that is the same."""
    first = found.setdefault((fault.path, fault.expected), fault)
    if first is not fault and first.count is not None and fault.count is not None and fault.rows:
        rows = (first.rows + fault.rows)[:FIRST_ROWS]
        merged = dataclasses.replace(
            first,
            count=first.count + fault.count,
            rows=rows,
            lines=(first.lines + fault.lines)[:FIRST_ROWS],
        )
        found[fault.path, fault.expected] = merged
