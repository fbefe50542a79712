"""The forms in which a plain record's `get` gives objects, and in which tensordict's users do.

A record never holds one. It holds the `Repeated` or `Rows` inside, to which a wrapper writes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, SupportsIndex, TypeVar

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.errors import brief, mismatch
from .._values import copied, same_value
from .base import Entry, Leaf
from .dense import describe
from .index import Index
from .metadata import MetaData, NonTensorDataBase
from .nodes import Node
from .nontensor import Repeated
from .objects import UNFRAMED, Frame, Objects, bare
from .ops import Join, Names, Rebatch, Shape, expansion, positions
from .rows import Rows, bare_each

T = TypeVar("T")


class _Updatable(Objects):
    """tensordict's spellings of `wrapper[index] = value`."""

    __slots__ = ()

    def __setitem__(self, index: Any, value: Any) -> None:
        raise NotImplementedError

    def update(
        self,
        input_dict_or_td: Objects,
        clone: bool = False,
        inplace: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Sequence[Any] | None = None,
        is_leaf: Any = None,
        update_batch_size: bool = False,
        ignore_lock: bool = False,
    ) -> Self:
        """Take the values of another wrapper, in the record that this was read from too.

        The values are always copied, and in place, so the other arguments change nothing.
        As in tensordict, that goes for those about a record's keys, batch size and lock too.
        """
        return self.update_at_(input_dict_or_td, ())

    def update_(
        self,
        input_dict_or_td: Objects,
        clone: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Sequence[Any] | None = None,
    ) -> Self:
        """The same as `update`."""
        return self.update_at_(input_dict_or_td, ())

    def update_at_(
        self,
        input_dict_or_td: Objects,
        idx: Any,
        clone: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Sequence[Any] | None = None,
    ) -> Self:
        """`update`, for the rows at an index."""
        if not isinstance(input_dict_or_td, Objects):
            raise mismatch("a NonTensorData or a NonTensorStack", describe(input_dict_or_td))
        self[idx] = input_dict_or_td
        return self

    def where(
        self,
        condition: Tensor,
        other: Any,
        *,
        out: _Updatable | None = None,
        pad: Any = None,
        update_batch_size: bool = False,
    ) -> Any:
        """These values where a mask over the first dimensions is true, and `other`'s elsewhere.

        `out` is updated with the result, and returned. `pad` stands in for what a record lacks,
        and here nothing is lacking. `update_batch_size` concerns nested records, and there is none.
        """
        batch = self._frame.batch
        flags = condition.cpu()[(..., *[None] * (len(batch) - condition.ndim))].expand(batch)
        result = _spread(self, batch).clone()
        result[~flags] = _spread(other, batch)._rebatch(Index.parse(~flags, batch).rebatch())
        wrapper = _wrapper_of(result, self._frame)
        return wrapper if out is None else out.update_(wrapper)


class NonTensorData(_Updatable, Repeated):
    """One object as the value of every row, even if it is a number or a list.

    `get`, `values` and `items` of a plain record give such a value in this wrapper, and a
    `NonTensorStack` gives its items so. Assigning to `data` then writes to where it came from.
    """

    __slots__ = ("_write_back",)
    _kind = "nontensor data"
    _form = None  # type: ignore[assignment]

    def __init__(
        self,
        data: Any,
        batch_size: Sequence[int] | int | None = None,
        device: torch.device | str | int | None = None,
        names: Sequence[str | None] | None = None,
    ) -> None:
        super().__init__(bare(data))
        self._framing = Frame.given(batch_size, names, device)
        self._write_back: Callable[[Any], None] | None = None

    @classmethod
    def _showing(cls, value: Any, frame: Frame, write_back: Callable[[Any], None] | None) -> Self:
        wrapper = object.__new__(cls)
        Repeated.__init__(wrapper, value)
        wrapper._framing, wrapper._write_back = frame, write_back
        return wrapper

    @property
    def data(self) -> Any:
        """The value."""
        return self._value

    @data.setter
    def data(self, value: Any) -> None:
        value = bare(value)
        if self._write_back is not None:
            self._write_back(value)
        self._value = value

    def copy_(self, src: Objects, non_blocking: bool = False) -> Self:
        """The same as `update`."""
        return self.update_at_(src, ())

    def maybe_to_stack(self) -> Any:
        """A `NonTensorStack` with the value in each row; itself at batch size `[]`."""
        return _wrapper_of(self._spread_out(), self._framing) if self.shape else self

    def expand(self, *shape: Any) -> Any:
        """A `NonTensorStack` of a larger batch size, with the value in each row."""
        return super().expand(*shape).maybe_to_stack()

    def unsqueeze(self, dim: int) -> Any:
        """A `NonTensorStack` with another batch dimension of size 1."""
        return super().unsqueeze(dim).maybe_to_stack()

    def __setitem__(self, index: Any, value: Any) -> None:
        """Give the rows one value. Some cannot have another than the rest."""
        rows = Index.parse(index, self._framing.batch)
        incoming = self._spread_out()._take_incoming(rows, value, True)._flat()
        is_whole = len(torch.unique(rows.take(positions(rows.batch)))) == self.numel()
        wanted = incoming[0] if incoming and is_whole else self._value
        if not all([same_value(wanted, item) for item in incoming]):
            hint = "Call maybe_to_stack() first, or write with set_at_() on its record"
            raise mismatch("one value for all rows", brief(incoming), hint)
        if wanted is not self._value:
            self.data = copied(wanted)

    def __bool__(self) -> bool:
        return bool(self._value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._value!r}, batch_size={list(self.shape)})"

    def _to_node(self) -> Node:
        return Repeated(self._value)._to_node()

    def _as_entry(self) -> Entry:
        return Repeated(self._value)

    def _around(self, entry: Entry, frame: Frame) -> Any:
        if isinstance(entry, Rows):
            return _wrapper_of(entry, frame)
        return self._showing(entry._value, frame, entry._replace_value if entry._in_view else None)


class NonTensorStack(_Updatable, Rows[T]):
    """`Rows` whose items come as `NonTensorData`. Every `Rows` counts as an instance.

    `get`, `values` and `items` of a plain record give per-row values in this wrapper.
    """

    __slots__ = ("_device", "_is_view", "_names")
    _kind = "nontensor stack"
    _form = None  # type: ignore[assignment]

    def __init__(
        self,
        *values: T | NonTensorDataBase | Rows[T],
        stack_dim: int = 0,
        stack_dim_name: str | None = None,
        batch_size: Sequence[int] | int | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        """Stack values along `stack_dim`. A wrapper among them brings its batch dimensions.

        `batch_size` is checked against the result, or is that of a stack without values.
        """
        wanted = Frame.given(batch_size, None, device)
        inner = next((v._frame for v in values if isinstance(v, Objects)), UNFRAMED)
        rank = len(inner.batch) + 1
        if not -rank <= stack_dim < rank:
            raise IndexError(f"stack_dim {stack_dim} is out of range for {rank} dimensions")
        dim = stack_dim % rank
        rows = _stacked(values, dim) if values else Rows._of([], (0,))
        if not values and 0 in wanted.batch:
            rows = Rows._of([], wanted.batch)
        if batch_size is not None and wanted.batch != rows.shape:
            raise mismatch(f"batch size {list(wanted.batch)}", describe(rows))
        names = [*(inner.names or [None] * (rows.ndim - 1))]
        names.insert(dim, stack_dim_name)
        self._show_rows(rows, Frame.given(rows.shape, names, wanted.device or inner.device), False)

    def _show_rows(self, rows: Rows[Any], frame: Frame, is_view: bool) -> None:
        """`is_view`: a record or another stack has these rows, and would miss any new ones."""
        self._cells, self._positions, self._type = rows._cells, rows._positions, rows._type
        self._names, self._device, self._is_view = frame.names, frame.device, is_view

    @staticmethod
    def from_list(non_tensors: list[Any]) -> NonTensorStack[Any]:
        """A stack of nested lists. Each level whose lists are equally long is a batch dimension."""
        batch: Shape = (len(non_tensors),)
        level = non_tensors
        while level and all([type(item) is list and len(item) == len(level[0]) for item in level]):
            batch, level = (*batch, len(level[0])), [inner for item in level for inner in item]
        stack: NonTensorStack[Any] = NonTensorStack(*level)
        rows = stack._as_entry().reshape(*batch, *stack.shape[1:])
        stack._show_rows(rows, Frame(device=stack.device), False)
        return stack

    @staticmethod
    def from_nontensordata(non_tensor: NonTensorDataBase) -> Any:
        """A stack that has a copy of the value in each row."""
        return _wrapper_of(non_tensor._spread_out().clone(), non_tensor._frame)

    @staticmethod
    def lazy_stack(
        items: Iterable[Any],
        dim: int = 0,
        *,
        stack_dim_name: str | None = None,
        device: torch.device | str | int | None = None,
        out: NonTensorStack[Any] | None = None,
    ) -> NonTensorStack[Any]:
        """The constructor, with the values in a list. `out` is updated, and returned."""
        stack = NonTensorStack(*items, stack_dim=dim, stack_dim_name=stack_dim_name, device=device)
        return stack if out is None else out.update_(stack)

    @property
    def tensordicts(self) -> list[Any]:
        """The items along the first dimension, in a new list."""
        return list(self)

    @property
    def stack_dim(self) -> int:
        """The dimension along which `tensordicts` lie, which is always the first."""
        return 0

    @property
    def data(self) -> Any:
        """The value that all rows have. If they differ, reading it raises `AttributeError`."""
        values = self._flat()
        if not (values and all([same_value(values[0], value) for value in values])):
            raise AttributeError("the rows of this NonTensorStack have no one value; see tolist()")
        return values[0]

    @data.setter
    def data(self, value: Any) -> None:
        self[()] = NonTensorData(value)

    def maybe_to_stack(self) -> Self:
        """Itself."""
        return self

    def to_dict(
        self,
        *,
        retain_none: bool = True,
        convert_tensors: bool | Literal["numpy"] = False,
        tolist_first: bool = False,
        as_linked_list: bool = False,
    ) -> Any:
        """What a record's `to_dict` has for it: the same as `tolist()`."""
        return self.tolist(as_linked_list=as_linked_list)

    def copy_(self, tensordict: Objects, non_blocking: bool = False) -> Self:
        """The same as `update`."""
        return self.update_at_(tensordict, ())

    def roll(
        self,
        shifts: int | Sequence[int],
        dims: int | Sequence[int] | None = None,
        *,
        inplace: bool = False,
    ) -> Self:
        """The rows shifted round: a copy, or with `inplace` this stack."""
        rolled = super().roll(shifts, dims)
        return self.update_(rolled) if inplace else rolled

    def gather(self, dim: int, index: Tensor, out: Self | None = None) -> Self:
        """A copy of the rows that `index` names along a dimension, in `out` if that is given."""
        gathered = super().gather(dim, index)
        return gathered if out is None else out.update_(gathered)

    def append(self, tensordict: Any) -> None:
        """Add a value, or a wrapper of a row's batch size, after the last row."""
        self._splice(len(self), [tensordict])

    def extend(self, tensordict: Iterable[Any]) -> None:
        """`append` each of some values."""
        self._splice(len(self), list(tensordict))

    def insert(self, index: int, tensordict: Any) -> None:
        """Like `append`, before the row at `index`."""
        self._splice(index, [tensordict])

    def _splice(self, at: int, values: list[Any]) -> None:
        if self._is_view:
            hint = "Its record, or its stack, would not grow with it. Call clone() first"
            raise mismatch("a stack of its own to add rows to", "a view", hint)
        if values:
            own, added = self._as_entry(), _stacked(values, 0)
            parts = [own[:at], added, own[at:]] if len(own) else [added]
            op = Join(0, stacking=False, copies=False)
            rows = added._join(parts, op, [tuple(part.shape) for part in parts])
            self._show_rows(rows, self._frame.after(op, tuple(rows.shape)), False)

    def __getitem__(self, index: Any) -> Any:
        return self._follow(self._index(index).rebatch(live=True))

    def __setitem__(self, index: Any, value: Any) -> None:
        Rows.__setitem__(self, index, value)

    def __iter__(self) -> Iterator[Any]:
        if self.ndim != 1:
            return iter(self.unbind(0))
        rows, frame = self._as_entry(), Frame(device=self._device)
        return iter(
            [
                NonTensorData._showing(value, frame, partial(rows.__setitem__, at))
                for at, value in enumerate(rows._flat())
            ]
        )

    def __eq__(self, other: object) -> Any:
        """Against another wrapper, a mask of the rows. Otherwise as for `Rows`."""
        rows = self._as_entry()
        if isinstance(other, NonTensorDataBase):
            return rows._equals(other._value, ())
        return rows._equals(other, ()) if isinstance(other, _Updatable) else rows == other

    __hash__: ClassVar[None] = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"NonTensorStack({brief(self._listed())})"

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        return Rows in other.__mro__ if cls is NonTensorStack else NotImplemented

    @property
    def _frame(self) -> Frame:
        return Frame(tuple(self._positions.shape), self._names, self._device)

    def _follow(self, op: Rebatch) -> Any:
        rows = self._rebatch(op)
        frame = self._frame.after(op, tuple(rows.shape))
        return _wrapper_of(rows, frame, rows._cells.page is self._cells.page)

    def _around(self, entry: Entry, frame: Frame) -> Any:
        return _wrapper_of(entry, frame)

    def _as_entry(self) -> Entry:
        return Rows._over(self._cells, self._positions, self._type)

    def _as_rows(self, batch: Shape) -> Rows[T]:
        return Rows._over(self._cells, self._positions, self._type)

    def _to_node(self) -> Node:
        return self._as_rows(())._to_node()

    def _parts(self) -> dict[str, Any]:
        return {"rows": self._as_entry(), "frame": tuple(self._frame)}

    @classmethod
    def _from_parts(cls, parts: dict[str, Any]) -> Entry:
        return _wrapper_of(parts["rows"], Frame(*parts["frame"]))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return Leaf.__reduce_ex__(self, protocol)


def wrap(value: Any, batch: Shape, names: Names | None, device: torch.device | None) -> Any:
    """What a leaf reads as, in the form that `get` of a record with these traits gives."""
    kind = type(value)
    if kind is Repeated:
        frame = Frame(batch, names, device)
        return NonTensorData._showing(value._value, frame, value._replace_value)
    if kind is Rows:
        names = names and names + (None,) * (value.ndim - len(names))
        return _wrapper_of(value, Frame(tuple(value.shape), names, device), is_view=True)
    return value._around(value, Frame(batch, names, device)) if kind is MetaData else value


def _wrapper_of(rows: Rows[Any], frame: Frame, is_view: bool = False) -> Any:
    if not rows.shape:
        return NonTensorData._showing(rows.item(), frame, partial(rows.__setitem__, ()))
    stack: NonTensorStack[Any] = object.__new__(NonTensorStack)
    stack._show_rows(rows, frame, is_view)
    return stack


def _spread(value: Any, batch: Shape) -> Rows[Any]:
    """A wrapper or a bare value, as rows of a batch size."""
    if isinstance(value, Rows):
        return value._rebatch(expansion(tuple(value.shape), batch))
    return Rows._repeat(bare(value), batch)


def _stacked(values: Sequence[Any], dim: int) -> Rows[Any]:
    """Bare values, or wrappers of one batch size, along a new dimension. No value is copied."""
    batches = [value._frame.batch if isinstance(value, Objects) else () for value in values]
    if not any(batches):
        return Rows(bare_each(list(values)))
    parts = [_spread(value, batch) for value, batch in zip(values, batches, strict=True)]
    return parts[0]._join(parts, Join(dim, stacking=True, copies=False), batches)  # type: ignore[no-any-return]
