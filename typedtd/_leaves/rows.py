"""One Python object per row."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, SupportsIndex, TypeAlias, TypeVar, Union, overload

import numpy as np
import torch
from torch import Tensor

from .._base.errors import ValidationError, brief, dotted, mismatch
from .._base.torch import is_compiling, shares_memory
from .._values import ANY, ValueType, copied_each, same_value
from .._values.encoded import Decoded, Encoded
from .._values.strings import Strings
from .base import STRINGS_PICKLE_VERSION, Entry, Leaf, restore
from .cells import Cells, JoinedPage, Relayed, Values, end_to_end
from .dense import Dense, describe, disagreement, is_expanded
from .index import USE_AT, Index
from .linked import LinkedList
from .nodes import Node, ObjectsNode, Unread
from .objects import Frame, Objects, bare
from .ops import Join, Rebatch, Reduction, Shape, bad_rows, expansion, positions
from .steps import Step, run

T = TypeVar("T")

NestedList: TypeAlias = Sequence[Union[T, "NestedList[T]"]]
"""Values in lists nested to any depth."""


class Rows(Objects, Sequence[T]):
    """What a `NonTensor[T]` field reads as: a sequence with the record's batch size.

    Above batch rank 1 its items are `Rows` themselves. A single row, at batch size `[]`, has
    `item()`, and compares and prints as its value. `rows == value` and `isin` give masks.
    `rows[index] = value` writes to the record, as it would for one of its tensors.
    """

    # A tensor of positions stands in for the objects, so they move exactly as a tensor's rows do:
    # where it is a view the objects are shared, and where it is a copy they are copied.
    __slots__ = ("_cells", "_positions", "_type")
    _kind = "rows"
    _form = ObjectsNode
    _has_rows = True

    _cells: Cells
    _positions: Tensor
    _type: ValueType

    def __init__(self, values: Sequence[T]) -> None:
        """Mark a list as one value per row, for a record of batch rank 1."""
        self._cells = Cells(list(values))
        self._positions = positions((len(values),))
        self._type = ANY

    @staticmethod
    def _over(cells: Cells, places: Tensor, declared: ValueType) -> Rows[Any]:
        rows: Rows[Any] = object.__new__(Rows)
        rows._cells, rows._positions, rows._type = cells, places, declared
        return rows

    @staticmethod
    def _of(items: Values, batch: Shape, declared: ValueType = ANY) -> Rows[Any]:
        return Rows._over(Cells(items), positions(batch), declared)

    @staticmethod
    def _nested(value: Any, batch: Shape) -> Rows[Any]:
        return Rows._of(unnest(value, batch), batch)

    @staticmethod
    def _repeat(value: Any, batch: Shape, declared: ValueType = ANY) -> Rows[Any]:
        return Rows._of([value] * math.prod(batch), batch, declared)

    @property
    def shape(self) -> torch.Size:
        """The batch size."""
        return self._positions.shape

    @property
    def _frame(self) -> Frame:
        return Frame(tuple(self._positions.shape))

    def _follow(self, op: Rebatch) -> Any:
        return self._rebatch(op)

    def _around(self, entry: Entry, frame: Frame) -> Any:
        return entry

    def _as_value(self) -> Any:
        return self._listed()

    def _listed(self) -> Any:
        return renest(self._flat(), tuple(self.shape))

    def _own_rows(self) -> Rows[T]:
        self._settle()
        return self._copy(self._positions, deep=False)

    def item(self) -> T:
        """The value of the only row."""
        if self._positions.numel() != 1:
            raise ValueError(f"item() needs one row, and there are {self._positions.numel()}")
        return self._flat()[0]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a single row has no length; its value is item()")
        return self.shape[0]

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice | Tensor | list[int]) -> Rows[T]: ...
    @overload
    def __getitem__(self, index: tuple[Any, ...]) -> Any: ...
    def __getitem__(self, index: Any) -> Any:
        picked = self._rebatch(self._index(index).rebatch(live=True))
        return picked if picked.shape else picked.item()

    def _index(self, index: Any) -> Index:
        if type(index) is slice and (index.step or 1) < 0:  # which a list takes, and torch does not
            index = list(range(len(self))[index])
        return Index.parse(index, tuple(self.shape))

    def __setitem__(self, index: Any, value: Any) -> None:
        """Give one row a value, or several rows a list of values or one for them all."""
        if self._cells.is_copy:
            raise mismatch("rows that a record holds", "a copy of another container's", USE_AT)
        if is_expanded(self._positions):
            found = "expanded ones, which share their values"
            raise mismatch("rows that can be written in place", found, "Call clone() first")
        rows = self._index(index)
        run(self._put(rows, self._take_incoming(rows, value, True)))

    def __iter__(self) -> Iterator[T]:
        rows = range(len(self))
        return iter(self._flat() if len(self.shape) == 1 else [self[row] for row in rows])

    def __bool__(self) -> bool:
        return bool(self.shape[0] if self.shape else self.item())

    def __eq__(self, other: object) -> Any:
        """Against a list, tuple or `Rows`, a bool. Against one value, a mask of the rows.

        Against a NumPy array that has an item for each row, an array that compares those.
        """
        if isinstance(other, Rows) and (other.shape or not self.shape):
            return self.shape == other.shape and same_value(self._flat(), other._flat())
        if not self.shape:
            return same_value(self.item(), bare(other))
        if isinstance(other, np.ndarray) and other.shape == self.shape:
            ours = self._flat()
            if not any([isinstance(value, np.ndarray) for value in ours]):
                flags = list(map(same_value, ours, other.reshape(-1).tolist()))
                return np.array(flags, bool).reshape(other.shape)
        if isinstance(other, (list, tuple)):
            return same_value(self._listed(), [*map(bare, other)])
        return self.isin([other])

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return ~equal if isinstance(equal, (Tensor, np.ndarray)) else not equal

    def __add__(self, other: Sequence[Any]) -> list[Any]:
        """A list of these values and then the others, as `+` gives for two lists."""
        if not (self.shape and isinstance(other, (list, Rows))):
            return NotImplemented
        return [*self._listed(), *bare(other)]

    def __radd__(self, other: list[Any]) -> list[Any]:
        if not (self.shape and isinstance(other, list)):
            return NotImplemented
        return [*other, *self._listed()]

    def __mul__(self, times: int) -> list[Any]:
        """A list of these values so many times over, as `*` gives for a list."""
        return list(self._listed()) * times if self.shape else NotImplemented

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("an array of these values would be a copy")
        return np.array(self._listed(), dtype)

    def __lt__(self, other: Any) -> bool:
        return bool(self.item() < bare(other))

    def __gt__(self, other: Any) -> bool:
        return bool(self.item() > bare(other))

    def isin(self, values: Iterable[object]) -> Tensor:
        """A mask of the rows whose value is one of these."""
        if isinstance(values, (str, bytes)):
            raise TypeError(f"isin takes several values; for {brief(values)} alone, use ==")
        wanted = [bare(value) for value in values]
        texts = {value for value in wanted if type(value) is str}
        others = [value for value in wanted if type(value) is not str]
        flags = [
            (type(own) is str and own in texts)
            or any([same_value(own, value) for value in (others if type(own) is str else wanted)])
            for own in self._flat()
        ]
        return torch.tensor(flags, dtype=torch.bool, device="cpu").view(self.shape)

    def __hash__(self) -> int:
        if self.shape:
            raise TypeError("only a single row is hashable")
        return hash(self.item())

    def __repr__(self) -> str:
        return f"Rows({brief(self.tolist())})" if self.shape else repr(self.item())

    def __str__(self) -> str:
        return repr(self) if self.shape else str(self.item())

    def __format__(self, spec: str) -> str:
        return format(str(self) if self.shape else self.item(), spec)

    def _flat(self) -> list[T]:
        if self._cells.borrowed and not is_compiling():
            self._settle()
        return self._cells.page.read(self._positions)

    def _gather(self) -> Values:
        """Like `_flat`, but values that are encoded stay so."""
        if self._cells.borrowed and not is_compiling():
            self._settle()
        return self._cells.page.take(self._positions, lend=True)

    def _is_surely(self, declared: ValueType) -> bool:
        """Whether the values are encoded in a form that shows them to be of a type."""
        items = self._cells.page.items
        return isinstance(items, Encoded) and items.is_surely(declared)

    def _checked(self, declared: ValueType, *, share: bool = False) -> Rows[Any]:
        """These rows as values of a type, in cells of their own unless `share`."""
        values = self._gather()
        check_rows(values, tuple(self.shape), declared)
        if share:
            return Rows._over(self._cells, self._positions, declared)
        return Rows._of(values, tuple(self.shape), declared)

    def _settle(self) -> None:
        if self._cells.borrowed:
            cells = Cells(_copied(self._cells.page.take(self._positions)))
            self._cells, self._positions = cells, positions(tuple(self.shape))

    def _copy(self, places: Tensor, deep: bool = True) -> Rows[T]:
        """The rows at these places in their own cells, and if `deep` with their own values."""
        if is_compiling():
            self._cells.lent = True
            return Rows._over(Cells(self._cells.page, borrowed=True), places, self._type)
        values = self._cells.page.take(places)
        return Rows._of(_copied(values) if deep else values, tuple(places.shape), self._type)

    def _describe(self) -> str:
        name = "object" if self._type is ANY else self._type.name
        return f"{name} per row {list(self.shape)}"

    def _show(self) -> str:
        return brief(self._export())

    def _read_undeclared(self, batch: Shape, wrapped: bool) -> Any:
        return self if wrapped or self.shape else self.item()

    def _export(self) -> Any:
        return self.tolist()

    def _extent(self) -> Shape:
        return tuple(self.shape)

    def _is_alike(self, other: Any) -> bool:
        return self is other or (isinstance(other, Rows) and self == other._as_entry())

    def _rebatch(self, op: Rebatch) -> Rows[T]:
        if not is_compiling():
            self._settle()
        places = op.fn(self._positions)
        if shares_memory(places, self._positions):
            return Rows._over(self._cells.for_view(), places, self._type)
        return self._copy(places, op.copies)

    def _join(self, parts: Sequence[Any], op: Join, batches: Sequence[Shape]) -> Entry:
        columns = []
        for at, (part, batch) in enumerate(zip(parts, batches, strict=True)):
            column = part._as_rows(batch) if isinstance(part, Leaf) else None
            if isinstance(part, Tensor) and Dense(part)._is_vacant(batch):
                column = Rows._of([], batch, self._type)
            if column is None:
                raise disagreement(self, part, at)
            if not op.copies:
                column._cells.page.share()
            columns.append(column)
        declared = self._type if all(column._type is self._type for column in columns) else ANY
        order = op.order([tuple(column.shape) for column in columns])
        if is_compiling():
            for column in columns:
                column._cells.lent = True
            later = JoinedPage([(column._cells.page, column._positions) for column in columns])
            return Rows._over(Cells(later, borrowed=True), order, declared)
        page = self._cells.page
        if isinstance(page.items, Encoded) and all([c._cells.page is page for c in columns]):
            places = op.fn([column._positions for column in columns])
            return Rows._over(self._cells, places, declared)._copy(places)
        items = end_to_end([column._gather() for column in columns])
        return Rows._over(Cells(items), order, declared)._copy(order, op.copies)

    def _as_rows(self, batch: Shape) -> Rows[T]:
        return self

    def _map(self, fn: Callable[[Tensor], Tensor]) -> Entry:
        return self._copy(self._positions)

    def _reduce(self, op: Reduction, batch: Shape) -> Entry:
        if op.left_of(batch, 1) != batch or op.lead:
            raise mismatch("numbers to reduce", self._describe(), "Call exclude() first")
        return self._copy(self._positions)

    def _equals(self, other: Any, batch: Shape) -> Tensor:
        theirs = other._as_rows(batch) if isinstance(other, Leaf) else None
        if theirs is None:
            theirs = Rows._repeat(other, tuple(self.shape))
        if theirs.shape != self.shape:
            raise self._unlike(describe(other))
        flags = list(map(same_value, self._flat(), theirs._flat()))
        return torch.tensor(flags, dtype=torch.bool, device="cpu").view(self.shape)

    def _take_incoming(self, index: Index, value: Any, strict: bool) -> Entry:
        shape = index.over(tuple(self.shape)).shape
        if isinstance(value, Leaf):
            rows = value._as_rows(shape)
            if rows is None:
                raise self._unlike(describe(value))
        else:
            value = value.tolist() if shape and is_array_of_objects(value) else value
            spread = Rows._nested if isinstance(value, (list, tuple)) else Rows._repeat
            rows = spread(value, shape)
        return rows._rebatch(expansion(tuple(rows.shape), shape))._checked(self._type)

    def _put(self, index: Index, incoming: Entry) -> list[Step]:
        self._settle()
        places = index.take(self._positions)
        if self._cells.fixed:
            if not same_value(self._cells.page.read(places), incoming._flat()):
                hint = (
                    "Only tensors can be written in a memory map, in shared memory, or through a "
                    "slice of another library's container"
                )
                raise mismatch("the values that these rows have", "others", hint)
            return []
        values = copied_each(incoming._flat())
        return [partial(self._cells.write, places.reshape(-1).tolist(), values)]

    def _make_blank(self, batch: Shape, rank: int) -> Entry:
        return Rows._repeat(None, (*batch, *self.shape[rank:]))

    def _fix(self) -> None:
        self._cells.fixed = True

    @property
    def _is_fixed(self) -> bool:
        return self._cells.fixed

    def _to_node(self) -> Node:
        return ObjectsNode(self._gather(), tuple(self.shape), self._type, self._kind)

    @classmethod
    def _from_node(cls, node: ObjectsNode) -> Entry:
        if isinstance(node.values, Unread):
            return _HollowRows(node.batch, node.values.type_name)
        return Rows._of(node.values, node.batch, node.declared)

    def _parts(self) -> dict[str, Any]:
        return {"values": self._flat(), "batch": tuple(self.shape)}

    @classmethod
    def _from_parts(cls, parts: dict[str, Any]) -> Entry:
        values = Strings.from_data(parts["strings"]) if "strings" in parts else parts["values"]
        return Rows._of(values, parts["batch"])

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if not isinstance(self._cells.page.items, Strings):
            return super().__reduce_ex__(protocol)
        strings: Any = self._gather()
        parts = {"strings": strings.to_data(), "batch": tuple(self.shape)}
        return restore, (STRINGS_PICKLE_VERSION, self._kind, parts)


LinkedList.register(Rows)


class _HollowRows(Rows[Any]):
    """Per-row values that have not been read."""

    __slots__ = ("_name",)

    def __init__(self, batch: Shape, type_name: str) -> None:
        self._cells, self._type, self._name = Cells([]), ANY, type_name
        self._positions = torch.empty(batch, device="meta")

    def _checked(self, declared: ValueType, *, share: bool = False) -> Rows[Any]:
        return self

    def _describe(self) -> str:
        return f"{self._name} per row {list(self.shape)}"


def relayed(value: Any, batch: Shape, write: Callable[[Index, Entry], None]) -> Any:
    """What a leaf reads as. If that is `Rows`, an assignment to them goes through `write`."""
    if type(value) is not Rows:
        return value
    shape = tuple(value.shape)

    def send(places: list[int], values: list[Any]) -> None:
        each = math.prod(shape[len(batch) :])
        rows = torch.tensor(sorted({at // each for at in places}), dtype=torch.int64, device="cpu")
        index = Index.parse(torch.unravel_index(rows, batch) if batch else (), batch)
        write(index, Rows._of(values, shape, value._type)._rebatch(index.rebatch(live=True)))

    return Rows._over(Relayed(value._flat(), send), positions(shape), value._type)


def unnest(value: Any, batch: Shape) -> list[Any]:
    """The items of lists nested as deep as the batch, in order."""
    level = [value]
    for dim, size in enumerate(batch):
        level = [part._listed() if isinstance(part, Objects) else part for part in level]
        for part in level:
            if not isinstance(part, (list, tuple)) or len(part) != size:
                listed = isinstance(part, (list, tuple))
                found = f"a list of {len(part)}" if listed else describe(part)
                expected = f"one value per row, in lists nested as {list(batch)}"
                raise mismatch(expected, found + (f" at depth {dim}" if dim else ""))
        level = [item for part in level for item in part]
    return bare_each(level)


def bare_each(values: list[Any]) -> list[Any]:
    """Values without the wrappers that some may have."""
    kinds = [type(value) for value in values] if is_compiling() else set(map(type, values))
    return [*map(bare, values)] if any([issubclass(kind, Objects) for kind in kinds]) else values


def is_array_of_objects(value: Any) -> bool:
    """Whether a value is NumPy's, and holds text or objects."""
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "OSUT"


def _copied(values: Values) -> Values:
    if type(values) is Decoded:
        return Decoded(copied_each(values), values.form)
    return values if isinstance(values, Encoded) else copied_each(values)


def renest(values: Values, batch: Shape) -> Any:
    """The inverse of `unnest`."""
    items = values.decode() if isinstance(values, Encoded) else values
    if type(items) is Decoded:
        items = list(items)
    for dim in range(len(batch) - 1, 0, -1):
        size = batch[dim]
        items = [items[at * size : (at + 1) * size] for at in range(math.prod(batch[:dim]))]
    return items if batch else items[0]


def map_rows(fn: Callable[[Any], Any], values: Values, batch: Shape) -> list[Any]:
    """Apply a function that may refuse a row. One fault counts all the rows that it refused."""
    results, refused, first = [], [], None
    for at, value in enumerate(values):
        try:
            results.append(fn(value))
        except ValidationError as error:
            refused.append(at)
            first = first or error.errors[0]
    if first is None:
        return results
    mask = torch.zeros(len(values), dtype=torch.bool, device="cpu")
    mask[refused] = True
    expected = first.expected + (f" at {dotted(first.path)}" if first.path else "")
    raise bad_rows(mask.view(batch), expected, first.found, first.hint)


def check_rows(values: Values, batch: Shape, declared: ValueType) -> None:
    """Raise unless every value is of the declared type."""
    if declared is ANY or (isinstance(values, Encoded) and values.is_surely(declared)):
        return
    if not all([type(value) in declared.builtins for value in values]):
        map_rows(declared.check, values, batch)
