"""Tables as chunks: each column at the path that its name stands for, as its field's value."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from ..._base.errors import Fault, ValidationError, brief
from ..._base.keys import Path
from ..._leaves import Shape, Tree
from ..._schema import to_columns
from ..._values import ANY
from ..chunks import CONVERTING, Chunk, Placing, twice
from ..spellings import Spellings, Target
from ..table import Cells, Table, Unconverted
from .fields import field_value, is_absent, undeclared_value, vector_value
from .values import single


def row_chunks(tables: Iterable[Table], spellings: Spellings) -> Iterator[Chunk]:
    """A chunk for each table, and an empty one if there is none."""
    is_empty = True
    for table in tables:
        is_empty = False
        yield _TableReader(table, spellings).chunk()
    if is_empty:
        yield _TableReader(Table({}, 0), spellings).chunk()


class _TableReader:
    """One table's conversion. Without a schema, the columns are left for inference."""

    def __init__(self, table: Table, spellings: Spellings) -> None:
        self._table, self._spellings = table, spellings
        whole = {name: single(cells) for name, cells in table.columns.items()}
        self._columns = dict(spellings.opened(whole, closed=table.hints))
        self._placing = Placing(spellings, self._columns)
        self._vectors: dict[Path, list[tuple[int, Cells]]] = defaultdict(list)
        self._extra: dict[Path, set[Shape]] = defaultdict(set)
        """The batch dimensions that a nested record added, as each of its columns says."""
        self._optional: set[Path] = set()

    def chunk(self) -> Chunk:
        """The table as a tree of values."""
        table, schema, placing = self._table, self._spellings.schema, self._placing
        for name, cells in self._columns.items():
            target, position = self._spellings.find(name), None
            if target is None and (element := self._spellings.element(name)):
                target, position = element
            path = placing.claim(target, name) if target else placing.path(self._keys_of(name))
            self._attempt(path, self._read_column, name, cells, target, position)
        for path, parts in self._vectors.items():
            self._attempt(path, self._read_vector, sorted(parts, key=lambda part: part[0]))
        agreed = {path: sizes.pop() for path, sizes in self._extra.items() if len(sizes) == 1}
        inner = {path: (table.count, *sizes) for path, sizes in agreed.items() if sizes}
        tree = placing.tree((table.count,), inner)
        if schema is not None and not table.count:
            tree = Tree({**to_columns([], schema)[0], **tree._data}, (0,))
        optional = frozenset(self._optional)
        return Chunk(tree, CONVERTING, placing.faults, table.lines, table.is_text, optional)

    def _keys_of(self, name: Path) -> Any:
        keys = self._table.hints.get(name, {}).get("keys")
        return Placing.Exact(keys) if keys and (".".join(keys),) == name else name

    def _attempt(self, path: Path, read: Any, *arguments: Any) -> None:
        try:
            read(path, *arguments)
        except ValidationError as error:
            self._placing.faults += [fault._move_under(path) for fault in error.errors]

    def _read_column(
        self, path: Path, name: Path, cells: Cells, target: Target | None, position: int | None
    ) -> None:
        table, schema = self._table, self._spellings.schema
        if table.decode and (target or schema is None):
            cells = single(table.decode(cells, target.field.spec if target else None))
        hint = table.hints.get(name, {})
        if schema is None or target is None or target.depth != 0:
            saved = [*hint.get("records", ()), *[()] * len(path)]
            for length in range(1, len(path)):
                self._extra[path[:length]].add(tuple(saved[length - 1]))
        if schema is None:
            self._placing.add(path, Unconverted(cells, hint, table.has_dtypes))
        elif target is None:
            self._placing.add(path, undeclared_value(cells, hint))
        elif position is not None:
            self._vectors[path].append((position, cells))
        elif not (table.count or target.field.spec.is_batched):
            if "value" in hint:  # which no row was there to repeat
                value = getattr(target.field.spec, "type", ANY).restore(hint["value"])
                self._add(path, target, field_value([value], target, table.has_dtypes))
        elif not (target.omissible and is_absent(cells, target)):
            self._add(path, target, field_value(cells, target, table.has_dtypes))

    def _read_vector(self, path: Path, parts: list[tuple[int, Cells]]) -> None:
        positions, columns = [position for position, _ in parts], [cells for _, cells in parts]
        target: Any = self._spellings.find(path)
        if len(set(positions)) < len(positions):
            raise ValidationError([twice(())])
        if positions[0] > 1 or positions[-1] - positions[0] >= len(positions):
            raise ValidationError([Fault((), "columns numbered without gaps", brief(positions))])
        if not (target.omissible and all(is_absent(cells, target) for cells in columns)):
            self._add(path, target, vector_value(columns, target, self._table.has_dtypes))

    def _add(self, path: Path, target: Target, value: Any) -> None:
        self._placing.add(path, value)
        if target.omissible and not target.has_row_default:
            self._optional.add(path)
