"""What a field with several ragged dimensions reads as."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from .._base.errors import ValidationError, brief, mismatch
from .._base.torch import tree_map_only, version_of, without_subclasses
from .index import USE_AT
from .ops import selection
from .ragged import Ragged


class NestedRows(Tensor):
    """torch's strided nested tensor, with a length, a shape, and rows that can be assigned to.

    torch has no view of only some of a storage's rows. Around a copy of those, this still gives
    rows that are the record's own, and refuses any other write. Results are ordinary tensors.
    """

    _flat: Ragged
    _remake: Callable[[], Tensor] | None
    _copy: tuple[int | None, Tensor]
    """The newest copy, and the version of the rows that it was made from."""

    @classmethod
    def around(cls, make: Callable[[], Tensor], flat: Ragged, is_copy: bool) -> NestedRows:
        """`make` gives the rows of `flat` as a nested tensor."""
        rows = (nested := make()).as_subclass(cls)
        rows._flat, rows._remake = flat, make if is_copy else None
        rows._copy = version_of(flat.values), nested
        return rows

    def _refresh(self) -> Tensor:
        """A nested tensor that has seen every write to the rows."""
        if self._remake is None:
            return self
        if (version := version_of(self._flat.values)) != self._copy[0]:
            self._copy = version, self._remake()
        return self._copy[1]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is torch.unbind and args:
            return args[0].unbind(*args[1:], **kwargs)
        is_in_place = (name[-1:] == "_" and name[-2:] != "__") or kwargs.get("inplace")
        target = args[0] if is_in_place and args else kwargs.get("out")
        if isinstance(target, NestedRows):
            target._flat._check_writable()
            if target._remake is not None:
                raise write_to_copy()
        args, kwargs = tree_map_only(NestedRows, NestedRows._refresh, (args, kwargs))
        with without_subclasses():
            return func(*args, **kwargs)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        """With -1 for each ragged dimension."""
        return torch.Size([len(self), *[-1 if s is None else s for s in self._flat.row_shape()]])

    def __len__(self) -> int:
        return self._flat.partition.batch[0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def unbind(self, dim: Any = 0) -> tuple[Tensor, ...]:
        """Each row as a dense view."""
        return tuple(self._flat.rows()) if dim == 0 else super().unbind(dim)

    def values(self) -> Tensor:
        """All rows' elements, end to end."""
        return self._flat.values

    def __getitem__(self, index: Any) -> Tensor:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if type(first) is not int:
            return super().__getitem__(index)
        if not -len(self) <= first < len(self):
            raise IndexError(f"index {first} is out of bounds for {len(self)} rows")
        return self._flat._rebatch(selection(0, first)).rows()[0][tuple(rest)]

    def __setitem__(self, index: Any, value: Any) -> None:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if type(first) is not int:
            raise mismatch("the number of one row", brief(first), USE_AT)
        self._flat._check_writable()
        self[first][tuple(rest)] = value

    # torch's own operators would take a refusal for NotImplemented, and compute a new tensor.

    def __iadd__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self.add_(other)

    def __isub__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self.sub_(other)

    def __imul__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self.mul_(other)

    def __itruediv__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self.div_(other)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._refresh().as_subclass(Tensor))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._refresh().as_subclass(Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


def write_to_copy() -> ValidationError:
    """The error for a write to some rows as a whole."""
    hint = "Write with set_() or a method of the record, or to one row: record[i]"
    return mismatch("a write that reaches a record", "one to a copy of nested rows", hint)
