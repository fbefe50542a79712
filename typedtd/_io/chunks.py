"""What a file holds as a sequence of trees of loose values, arranged as a schema wants them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._base.errors import FIRST_ROWS, Fault, brief, mismatch
from .._base.keys import MAX_DEPTH, Path
from .._leaves import Branch, Shape, Tree, is_mapping
from .._record import shared_start, to_batch, to_names
from .._schema import MetaSpec, RowsSpec, ValidationOptions
from .._schema.parsing import measure
from .spellings import Spellings, Target

CONVERTING = ValidationOptions(converting=True)
KEEPING_DTYPES = ValidationOptions(converting=True, keeping_dtypes=True)
VERSION_HINT = (
    "The file records no version. To give it one, convert it to safetensors with --schema set to "
    "the class or snapshot that it was written for"
)


class Origin(NamedTuple):
    """Which of a table's files a chunk is from."""

    position: int = 0
    name: str = ""


class Chunk(NamedTuple):
    """Consecutive rows of a file, or all of it."""

    tree: Tree
    validation: ValidationOptions
    faults: Sequence[Fault] = ()
    """Of columns that could not be read, and are left out of the tree."""
    lines: Sequence[int] = ()
    is_text: bool = False
    optional: frozenset[Path] = frozenset()
    """The fields that have a column in a table's chunk, and need not have one."""
    origin: Origin = Origin()

    def with_faults(self, others: Iterable[Fault]) -> list[Fault]:
        """Its faults and others, but for those that miss a column which could not be read."""
        unread = starts_of(self.faults)
        return [*self.faults, *(f for f in others if f.found != "nothing" or f.path not in unread)]


def starts_of(faults: Iterable[Fault]) -> set[Path]:
    """The paths of these faults, and of the records around them."""
    return {fault.path[:length] for fault in faults for length in range(len(fault.path) + 1)}


def record_chunk(record: Branch) -> Chunk:
    """All of a file that held a record, which is checked and not converted."""
    return Chunk(_tree_of(record), ValidationOptions())


def _tree_of(record: Branch) -> Tree:
    entries = {k: _tree_of(e) if isinstance(e, Branch) else e for k, e in record._data.items()}
    return Tree(entries, record._batch, record._names)


class Placing:
    """Puts values at the paths that their names stand for."""

    class Exact(tuple[str, ...]):
        """A name whose dots are part of its keys."""

        __slots__ = ()

    def __init__(self, spellings: Spellings, names: Iterable[Path]) -> None:
        self._spellings = spellings
        self._names = {".".join(name) for name in names}
        self._records: set[Path] = set()
        self.values: dict[Path, Any] = {}
        self.faults: list[Fault] = []

    def path(self, name: Path) -> Path:
        """Where a value goes: to its field, or else into a record for each dot."""
        if target := self._spellings.find(name):
            return self.claim(target, name)
        parts = [part for key in name for part in _split(key)]
        parts = list(name) if isinstance(name, self.Exact) else parts
        if len(parts) > MAX_DEPTH:
            expected = f"at most {MAX_DEPTH} levels of nested records"
            raise mismatch(expected, f"the name {brief('.'.join(name))}", "Rename that column")
        for length in range(1, len(parts)):  # `a` is no record, so `a.b` stands beside it
            if ".".join(parts[:length]) in self._names:
                parts[length - 1 :] = [".".join(parts[length - 1 :])]
                break
        for length in range(len(parts) - 1, 0, -1):  # so that a typo is reported in its record
            if above := self._spellings.find(parts[:length]):
                return (*above.path, *parts[length:])
        return tuple(parts)

    def claim(self, target: Target, name: Path) -> Path:
        """The path of a field that a name stands for."""
        if target.outdated:
            found = f"its earlier name {'.'.join(name)!r}, so the values may need a migration"
            self.faults.append(Fault(target.path, "its current name", found, VERSION_HINT))
        return target.path

    def add(self, path: Path, value: Any) -> None:
        """Place a value, unless another is there."""
        above = [path[:length] for length in range(1, len(path))]
        if path in self._records or any(taken in self.values for taken in (path, *above)):
            self.faults.append(twice(path))
        else:
            self._records.update(above)
            self.values[path] = value

    def tree(self, batch: Shape | None, inner: Mapping[Path, Shape] = {}) -> Tree:
        """The values so far. `inner` has the batch sizes that are known of nested records."""
        root: dict[str, Any] = {}
        for path, value in self.values.items():
            node: Any = root
            for length, key in enumerate(path[:-1], 1):
                node = node.setdefault(key, Tree({}, inner.get(path[:length])))._data
            node[path[-1]] = value
        return Tree(root, batch)


def _split(key: str) -> list[str]:
    """The dot of `No.` nests nothing."""
    parts = key.split(".")
    return parts if all(part and part == part.strip() for part in parts) else [key]


def twice(path: Path) -> Fault:
    """The fault of a field that two columns stand for."""
    return Fault(path, "one column", "two whose names stand for it")


def whole_chunk(
    content: Mapping[Any, Any], spellings: Spellings, validation: ValidationOptions
) -> Chunk:
    """All of a file that held a dict of fields."""
    schema = spellings.schema
    frame = _frame(content, spellings)
    columns: dict[Path, list[Any]] = {
        (str(key),): [_as_dict(value)] for key, value in content.items() if key not in frame
    }
    columns = dict(spellings.opened(columns))
    placing = Placing(spellings, columns)
    for name, [value] in columns.items():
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
    if is_mapping(value):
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
    return {str(k): _as_dict(v) for k, v in value.items()} if is_mapping(value) else value


def with_lines(chunk: Chunk, faults: Iterable[Fault]) -> list[Fault]:
    """Faults of a chunk, with their file and the lines of their rows."""

    def lines(fault: Fault) -> tuple[int, ...]:
        rows = [row if isinstance(row, int) else row[0] for row in fault.rows]
        return tuple(chunk.lines[row] for row in rows) if rows and chunk.lines else ()

    return [
        dataclasses.replace(fault, lines=lines(fault), file=chunk.origin.name) for fault in faults
    ]


def shifted(fault: Fault, start: int) -> Fault:
    """A fault of a chunk, with its rows counted from the start of the file."""
    rows = [r + start if isinstance(r, int) else (r[0] + start, *r[1:]) for r in fault.rows]
    return dataclasses.replace(fault, rows=tuple(rows))


def merge_fault(found: dict[tuple[Any, ...], Fault], fault: Fault) -> None:
    """Add a fault to those of earlier rows, counting it with any that is the same."""
    first = found.setdefault((fault.path, fault.expected, fault.file), fault)
    if first is not fault and first.count is not None and fault.count is not None and fault.rows:
        rows = (first.rows + fault.rows)[:FIRST_ROWS]
        merged = dataclasses.replace(
            first,
            count=first.count + fault.count,
            rows=rows,
            lines=(first.lines + fault.lines)[:FIRST_ROWS],
        )
        found[fault.path, fault.expected, fault.file] = merged
