"""What Python objects with a batch size have in common: the methods that users call on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.errors import brief, mismatch
from .base import Entry, Leaf
from .index import Index
from .linked import LinkedList
from .ops import Join, Names, Rebatch, Shape, narrowing, probe, same_names, selection


class Frame(NamedTuple):
    """What a record would say of some objects, for those that a user holds outside one."""

    batch: Shape = ()
    names: Names | None = None
    device: torch.device | None = None

    @staticmethod
    def given(batch_size: Any, names: Sequence[str | None] | None, device: Any) -> Frame:
        """The frame for a user's arguments."""
        sizes = [batch_size] if isinstance(batch_size, int) else batch_size or ()
        batch = tuple([operator.index(size) for size in sizes])
        if any([size < 0 for size in batch]):
            raise mismatch("a batch_size of sizes, such as [128]", brief(batch_size))
        if names is not None and (isinstance(names, str) or len(names) != len(batch)):
            raise mismatch(f"a name, or None, for each dimension of {list(batch)}", brief(names))
        place = None if device is None else torch.device(device)
        return Frame(batch, tuple(names) if names and any(names) else None, place)

    def after(self, op: Rebatch | Join, batch: Shape) -> Frame:
        """The frame of what an operation gives."""
        names = self.names and op.rename(self.names)
        return Frame(batch, names if names and len(names) == len(batch) else None, self.device)


UNFRAMED = Frame()


class Objects(Leaf):
    """Objects that stand in rows.

    Each shape operation is the tensor method of its name, done to a tensor that has the batch size
    for its shape. So it takes what torch takes, and gives a view where torch does.
    """

    __slots__ = ()

    @property
    def _frame(self) -> Frame:
        raise NotImplementedError

    def _follow(self, op: Rebatch) -> Self:
        """`_rebatch`, with the result as users hold it."""
        raise NotImplementedError

    def _around(self, entry: Entry, frame: Frame) -> Self:
        """A new entry as users hold it, if they held this one."""
        raise NotImplementedError

    def _as_entry(self) -> Entry:
        """What a record holds, when it is given this."""
        return self

    def _own_rows(self) -> Entry:
        """An entry of the very same values, which no assignment to this one reaches."""
        raise NotImplementedError

    def _as_value(self) -> Any:
        """What this stands for, where one object is wanted."""
        raise NotImplementedError

    def _listed(self) -> Any:
        raise NotImplementedError

    # Looking at it

    @property
    def shape(self) -> torch.Size:
        """The batch size."""
        return torch.Size(self._frame.batch)

    @property
    def batch_size(self) -> torch.Size:
        """The batch size."""
        return self.shape

    @property
    def ndim(self) -> int:
        """The number of batch dimensions."""
        return len(self.shape)

    @property
    def batch_dims(self) -> int:
        """The number of batch dimensions."""
        return len(self.shape)

    @property
    def names(self) -> list[str | None]:
        """The name of each batch dimension, or None."""
        return list(self._frame.names or [None] * self.ndim)

    @property
    def device(self) -> torch.device | None:
        """The device that it was given, or that its record has. The objects do not move."""
        return self._frame.device

    def dim(self) -> int:
        """The number of batch dimensions."""
        return len(self.shape)

    def ndimension(self) -> int:
        """The number of batch dimensions."""
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        """The batch size, or the size of one batch dimension."""
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        """The number of rows."""
        return math.prod(self.shape)

    def tolist(
        self,
        *,
        convert_nodes: bool = True,
        convert_tensors: bool | Literal["numpy"] = False,
        tolist_first: bool = False,
        as_linked_list: bool = False,
    ) -> Any:
        """The values as lists nested as deep as the batch; the bare value for a single row.

        With `as_linked_list` an assignment to the list is one to these rows too. The other
        keywords concern a record's tensors and nested records, of which there are none here.
        """
        values = self._listed()
        return LinkedList(values, self) if as_linked_list and self.shape else values

    # Copies

    def clone(self, recurse: bool = True) -> Self:
        """A copy with its own rows. With `recurse`, it has its own dicts, lists and arrays too."""
        entry = self._as_entry()
        return self._around(entry._map(Tensor.clone) if recurse else entry._own_rows(), self._frame)

    def copy(self) -> Self:
        """`clone(recurse=False)`."""
        return self.clone(recurse=False)

    def contiguous(self, *, canonical: bool = False, inplace: bool = False) -> Self:
        """Itself, as objects have no strides."""
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The same values with the device that is among the arguments, if one is."""
        device = _device_in(args, kwargs)
        if device is None or device == self.device:
            return self
        return self._around(self._as_entry()._own_rows(), self._frame._replace(device=device))

    def cpu(self) -> Self:
        """`to("cpu")`."""
        return self.to("cpu")

    def cuda(self, device: torch.device | int | None = None) -> Self:
        """`to` a GPU."""
        return self.to(f"cuda:{device}" if isinstance(device, int) else device or "cuda")

    def pin_memory(self, num_threads: int | None = None, inplace: bool = False) -> Self:
        """Itself, as only tensors are pinned."""
        return self

    def is_empty(self) -> bool:
        """False, as it is no record without entries."""
        return False

    def detach(self) -> Self:
        """Itself, as autograd does not follow objects."""
        return self

    # Shape operations

    def _moved(
        self,
        fn: Callable[[Tensor], Tensor],
        rename: Callable[[Names], Names] = same_names,
        copies: bool = False,
    ) -> Self:
        return self._follow(Rebatch(fn, rename, copies))

    def _dim(self, dim: int, added: int = 0) -> int:
        rank = self.ndim + added
        if not -rank <= dim < rank:
            raise IndexError(f"dimension {dim} is out of range for batch size {list(self.shape)}")
        return dim % rank

    def reshape(self, *shape: Any) -> Self:
        """The same rows in another batch size."""
        return self._moved(lambda rows: rows.reshape(*shape), _unnamed)

    def view(self, *shape: Any, size: Sequence[int] | None = None) -> Self:
        """Like `reshape`, but it raises rather than copy."""
        if shape and size is not None:
            raise TypeError("give the batch size once, by position or as size")
        sizes = _sizes(shape if size is None else (size,))
        return self._moved(lambda rows: rows.view(sizes), _unnamed)

    def flatten(self, start_dim: int | None = 0, end_dim: int | None = -1) -> Self:
        """Merge batch dimensions, by default all of them."""
        start, end = start_dim or 0, -1 if end_dim is None else end_dim
        return self._moved(lambda rows: rows.flatten(start, end))

    def unflatten(self, dim: int, unflattened_size: Sequence[int]) -> Self:
        """Split a batch dimension into several."""
        return self._moved(lambda rows: torch.unflatten(rows, dim, unflattened_size))

    def squeeze(self, dim: int | None = None) -> Self:
        """Drop a batch dimension of size 1, or all of them."""
        given = range(self.ndim) if dim is None else [self._dim(dim)]
        dims = tuple([at for at in given if self.shape[at] == 1])
        return self._moved(
            lambda rows: rows.squeeze(dims),
            lambda names: tuple([name for at, name in enumerate(names) if at not in dims]),
        )

    def unsqueeze(self, dim: int) -> Self:
        """Insert a batch dimension of size 1."""
        at = self._dim(dim, 1)
        return self._moved(lambda rows: rows.unsqueeze(at), Join(at, stacking=True).rename)

    def expand(self, *shape: Any) -> Self:
        """A view that repeats the rows to a larger batch size."""
        sizes = _sizes(shape)
        added = (None,) * (len(sizes) - self.ndim)
        return self._moved(lambda rows: rows.expand(sizes), lambda names: added + names)

    def permute(self, *dims: Any) -> Self:
        """A view with the batch dimensions in another order."""
        order = _sizes(dims)
        return self._moved(
            lambda rows: rows.permute(order), lambda names: tuple([names[at] for at in order])
        )

    def transpose(self, dim0: int, dim1: int) -> Self:
        """A view with two batch dimensions swapped."""
        order, one, other = list(range(self.ndim)), self._dim(dim0), self._dim(dim1)
        order[one], order[other] = other, one
        return self.permute(order)

    def movedim(self, source: int, destination: int) -> Self:
        """A view with one batch dimension in another place."""
        order = list(range(self.ndim))
        order.insert(self._dim(destination), order.pop(self._dim(source)))
        return self.permute(order)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        """A view of `length` consecutive positions along a dimension."""
        return self._follow(narrowing(self._dim(dim), start, length))

    def flip(self, dims: int | Sequence[int]) -> Self:
        """A copy with the rows reversed along some dimensions."""
        return self._moved(lambda rows: rows.flip(_sizes((dims,))), copies=True)

    def roll(self, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Self:
        """A copy with the rows shifted round."""
        along = () if dims is None else _sizes((dims,))
        return self._moved(lambda rows: rows.roll(shifts, along), copies=True)

    def repeat(self, *repeats: Any) -> Self:
        """A copy with the whole batch repeated so many times along each dimension."""
        return self._moved(lambda rows: rows.repeat(*repeats), copies=True)

    def tile(self, dims: Sequence[int]) -> Self:
        """`repeat`, with 1 for the first dimensions if there are too few counts."""
        return self._moved(lambda rows: rows.tile(dims), copies=True)

    def repeat_interleave(
        self, repeats: int | Tensor, dim: int | None = None, *, output_size: int | None = None
    ) -> Self:
        """A copy with each row repeated in its place; without `dim`, of the flattened batch."""
        counts = repeats.cpu() if isinstance(repeats, Tensor) else repeats
        return self._moved(
            lambda rows: rows.repeat_interleave(counts, dim, output_size=output_size), copies=True
        )

    def gather(self, dim: int, index: Tensor) -> Self:
        """A copy of the rows that `index` names along a dimension."""
        return self._moved(lambda rows: rows.gather(dim, index.cpu()), copies=True)

    def masked_select(self, mask: Tensor) -> Self:
        """A copy of the rows that a mask over the first dimensions marks."""
        return self._follow(Index.parse(mask, self._frame.batch).rebatch())

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """A view of each position along a dimension."""
        dim = self._dim(dim)
        return tuple([self._follow(selection(dim, at)) for at in range(self.shape[dim])])

    def split(self, split_size: int | list[int], dim: int = 0) -> tuple[Self, ...]:
        """Views of consecutive pieces of one size, or of these sizes."""
        return self._pieces(torch.split(probe(self._frame.batch), split_size, dim), dim)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """Views of at most so many consecutive pieces."""
        return self._pieces(probe(self._frame.batch).chunk(chunks, dim), dim)

    def tensor_split(
        self, indices_or_sections: int | Sequence[int], dim: int = 0
    ) -> tuple[Self, ...]:
        """Views of so many pieces of nearly equal size, or of those between these positions."""

        def piece(at: int) -> Any:
            cut = Rebatch(
                lambda rows: rows.tensor_split(indices_or_sections, dim)[at], narrows=True
            )
            return self._follow(cut)

        models = probe(self._frame.batch).tensor_split(indices_or_sections, dim)
        return tuple(map(piece, range(len(models))))

    def _pieces(self, models: Sequence[Tensor], dim: int) -> tuple[Self, ...]:
        pieces, start = [], 0
        for model in models:
            pieces.append(self.narrow(dim, start, model.shape[dim]))
            start += model.shape[dim]
        return tuple(pieces)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch.where and len(args) == 3 and isinstance(args[1], Objects):
            where = getattr(args[1], "where", None)
            return where(args[0], args[2], **(kwargs or {})) if where else NotImplemented
        if not (args and all([issubclass(kind, Objects) for kind in types])):
            return NotImplemented
        if func in _METHODS and isinstance(args[0], Objects):
            return getattr(args[0], func.__name__)(*args[1:], **(kwargs or {}))
        if func in _JOINS and all([isinstance(part, Objects) for part in args[0]]):
            return _joined(*args, **(kwargs or {}), stacking=func is torch.stack)
        return NotImplemented


_JOINS = (torch.stack, torch.cat, torch.concat, torch.concatenate)
_METHODS = (
    *(torch.reshape, torch.flatten, torch.unflatten, torch.squeeze, torch.unsqueeze),
    *(torch.permute, torch.transpose, torch.narrow, torch.flip, torch.roll, torch.gather),
    *(torch.repeat_interleave, torch.unbind, torch.split, torch.chunk, torch.clone),
    *(torch.movedim, torch.tile, torch.tensor_split),
)


def _joined(parts: Sequence[Any], dim: int = 0, *, stacking: bool) -> Any:
    """`stack` or `cat` of objects that are in no record."""
    first, batches = parts[0], [part._frame.batch for part in parts]
    op = Join(first._dim(dim, stacking), stacking=stacking)
    frame = first._frame.after(op, op.batch(batches))
    entries = [part._as_entry() for part in parts]
    return first._around(entries[0]._join(entries, op, batches), frame)


def bare(value: Any) -> Any:
    """A value without the wrapper that it may have, as one that was read from a record does."""
    return value._as_value() if isinstance(value, Objects) else value


def _device_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.device | None:
    """The device among the arguments of `to`."""
    given = args[0] if args else kwargs.get("device")
    if given is None or isinstance(given, torch.dtype):
        return None
    return torch.device(given) if isinstance(given, (str, int, torch.device)) else given.device


def _sizes(given: tuple[Any, ...]) -> Shape:
    return tuple(given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given)


def _unnamed(names: Names) -> Names:
    return ()
