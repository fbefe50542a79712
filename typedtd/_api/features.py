"""A record's tensors as the columns of one, as for a network's input."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._base.errors import DimensionError, mismatch
from .._base.keys import NestedKey, Path, from_path, nest, to_path
from .._leaves import Shape, describe
from .._record import Record
from .._record.state import holds_values


@dataclass(frozen=True)
class PackLayout:
    """Where `pack` has put each tensor."""

    keys: tuple[NestedKey, ...]
    """In the order of their columns."""
    shapes: tuple[torch.Size, ...]
    """After the batch."""
    dim: int = -1
    """The dimension along which they lie. `pack` counts it from the end."""
    nested: tuple[tuple[NestedKey, torch.Size, type[Any] | None], ...] = ()
    """Each nested record's key, the batch dimensions that it adds, and its class if it is typed."""
    device: torch.device | None = None
    """That of the record."""
    cls: type[Any] | None = None
    """That of the record, if it is typed."""
    _model: Any = field(default=None, repr=False, compare=False)
    """The record on the meta device, for its values that are not tensors."""

    def __post_init__(self) -> None:
        vars(self).update(  # as tuples, which can be hashed
            keys=tuple(self.keys),
            shapes=tuple([torch.Size(shape) for shape in self.shapes]),
            nested=tuple([(key, torch.Size(added), cls) for key, added, cls in self.nested]),
        )

    @property
    def offsets(self) -> tuple[int, ...]:
        """The first column of each tensor."""
        return tuple(itertools.accumulate(map(math.prod, self.shapes), initial=0))[:-1]

    @property
    def numel(self) -> int:
        """The number of columns."""
        return sum([math.prod(shape) for shape in self.shapes])

    def unpack(self, flat: Tensor) -> Any:
        """A record of views of a packed tensor, which may have another batch size."""
        if not -flat.ndim <= self.dim < flat.ndim or flat.shape[self.dim] != self.numel:
            raise mismatch(f"size {self.numel} at dimension {self.dim}", describe(flat))
        flat = flat.movedim(self.dim, -1)
        columns = flat.split_with_sizes([math.prod(shape) for shape in self.shapes], -1)
        batch, device = tuple(flat.shape[:-1]), None if self.device is None else flat.device
        views = {
            key: column.reshape(batch + shape)
            for key, column, shape in zip(self.keys, columns, self.shapes, strict=True)
        }
        if self._model is None:
            return self._build(views, batch, device)
        record = self._model._make_like(batch, len(self._model._batch), lambda t, s: t.new_empty(s))
        record._label(None)
        record = record._copy_replacing(nest(views.items()))
        return record if device is None else record._move_tensors(device)

    def _build(self, views: dict[NestedKey, Tensor], batch: Shape, device: Any) -> Any:
        """The record of a layout that was made by hand, from the innermost records outwards."""
        values: dict[Path, Any] = {to_path(key): view for key, view in views.items()}
        records = [(to_path(key), added, cls) for key, added, cls in self.nested]
        records.sort(key=lambda found: -len(found[0]))
        for path, added, cls in [*records, ((), torch.Size(), self.cls)]:
            under = [key for key in values if key[: len(path)] == path]
            own = {key[len(path) :]: values.pop(key) for key in under}
            make = (cls or Record._classes.plain).from_dict
            values[path] = make(own, batch_size=(*batch, *added), device=device)
        return values[()]


def _typed_class(record: Record) -> type[Any] | None:
    return None if record._schema is None else type(record)


class FeatureMethods(Record):
    """`pack`."""

    __slots__ = ()

    def pack(self, dim: int = -1, *, layout: PackLayout | None = None) -> tuple[Tensor, PackLayout]:
        """Each row's tensors, which have one dtype, flattened and side by side along `dim`.

        An earlier `layout` fixes their order, and refuses other keys and shapes.
        """
        rank = len(self._batch)
        paths = [p for p, e in self._walk() if holds_values(e) and not isinstance(e, Record)]
        tensors = dict(zip(map(from_path, paths), self._batched_tensors(), strict=True))
        if len({tensor.dtype for tensor in tensors.values()}) != 1:
            raise mismatch("tensors of one dtype", "several, or none", "Call to(dtype) first")
        shapes = {key: tensor.shape[rank:] for key, tensor in tensors.items()}
        if not -rank - 1 <= dim <= rank:
            raise DimensionError(f"dim is {dim}, but the batch size is {list(self._batch)}")
        from_end = dim if dim < 0 else dim - rank - 1
        if layout is None:
            nested = [
                (from_path(path), torch.Size(entry._batch[rank:]), _typed_class(entry))
                for path, entry in self._walk()
                if isinstance(entry, Record)
            ]
            layout = PackLayout(
                tuple(shapes),
                tuple(shapes.values()),
                from_end,
                tuple(nested),
                self._device,
                _typed_class(self),
                self._move_tensors(torch.device("meta")),
            )
        elif dim != -1 and layout.dim not in (dim, from_end):
            raise mismatch(f"the layout's dimension {layout.dim}", str(dim))
        elif shapes != dict(zip(layout.keys, layout.shapes, strict=True)):
            raise mismatch(f"the layout's {list(layout.keys)} and shapes", str(shapes))
        packed = torch.cat([tensors[key][..., None].flatten(rank) for key in layout.keys], -1)
        return packed.movedim(-1, layout.dim), layout
