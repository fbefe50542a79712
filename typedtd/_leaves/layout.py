"""Where each field lies when a row's fields are adjacent in one buffer."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.kernel.fields import compile_field
from .._base.keys import Path
from .ops import Names, Shape

UNITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""A buffer has the widest of these that its rows are aligned to, as it is quicker to copy."""


class PackedField(NamedTuple):
    """A dense field in the buffer."""

    dtype: torch.dtype
    shape: Shape
    """After the outermost record's batch."""


class PackedRecord(NamedTuple):
    """A record's structure."""

    cls: Any
    version: int
    undeclared: tuple[str, ...]
    unset: tuple[str, ...]
    extra: Shape
    """Its batch dimensions after the outermost record's."""
    names: Names
    """Those dimensions' names."""
    items: tuple[tuple[str, PackedField | PackedRecord | None], ...]
    """None stands for an entry that is not in the buffer."""

    def walk(
        self, path: Path = ()
    ) -> Iterator[tuple[Path, PackedRecord, PackedField | PackedRecord | None]]:
        """Each item at any depth, after its path and its record."""
        for key, item in self.items:
            yield (*path, key), self, item
            if isinstance(item, PackedRecord):
                yield from item.walk((*path, key))

    def to_data(self, plain: type) -> tuple[Any, ...]:
        """As plain tuples, for a pickle, with None for the class `plain`."""
        items = [
            (k, i.to_data(plain) if isinstance(i, PackedRecord) else i and tuple(i))
            for k, i in self.items
        ]
        return (None if self.cls is plain else self.cls, *self[1:-1], tuple(items))

    @staticmethod
    def from_data(data: Any, plain: type) -> Any:
        """The inverse of `to_data`."""
        if data is None or len(data) == len(PackedField._fields):
            return data and PackedField(*data)
        cls, *facts, items = data
        return PackedRecord._make(
            [cls or plain, *facts, tuple([(k, PackedRecord.from_data(i, plain)) for k, i in items])]
        )


class FieldGroup:
    """Adjacent fields of one dtype and shape, which are viewed together."""

    __slots__ = ("_count", "_first", "_shape", "_size", "_strides", "dtype")

    def __init__(self, column: PackedField, offset: int, count: int) -> None:
        """`offset` is in bytes from the start of the row."""
        self.dtype, self._shape = column
        self._first, self._count = offset // column.dtype.itemsize, (count,)
        self._size, self._strides = (
            (math.prod(column.shape),),
            tuple([math.prod(column.shape[at + 1 :]) for at in range(len(column.shape))]),
        )

    def of(self, rows: Tensor) -> Tensor:
        """The fields along a new first dimension, from a buffer that is viewed as their dtype."""
        return rows.as_strided(
            self._count + tuple(rows.shape)[:-1] + self._shape,
            self._size + rows.stride()[:-1] + self._strides,
            rows.storage_offset() + self._first,
        )

    def strides_in(self, buffer: Tensor) -> Shape:
        """The strides that each field has in a buffer."""
        unit, itemsize = buffer.itemsize, self.dtype.itemsize
        return tuple([step * unit // itemsize for step in buffer.stride()[:-1]]) + self._strides


class RowLayout:
    """The widest items come first, so that all are aligned with no gaps between them."""

    def __init__(self, root: PackedRecord) -> None:
        self.root, self.cls = root, root.cls
        walked = list(root.walk())
        columns = sorted(
            [(item, path) for path, _, item in walked if isinstance(item, PackedField)],
            key=lambda pair: (-pair[0].dtype.itemsize, str(pair[0].dtype), pair[0].shape, pair[1]),
        )
        self.groups: list[FieldGroup] = []
        self.places: dict[Path, tuple[int, int]] = {}
        """Each field's group, and its position there."""
        self.offsets: dict[Path, int] = {}
        end = 0
        for column, members in itertools.groupby(columns, lambda pair: pair[0]):
            paths = [path for _, path in members]
            group = FieldGroup(column, end, len(paths))
            for at, path in enumerate(paths):
                self.places[path], self.offsets[path] = (len(self.groups), at), end
                end += math.prod(column.shape) * column.dtype.itemsize
            self.groups.append(group)
        alignment = columns[0][0].dtype.itemsize if columns else 1
        self.unit = UNITS[min(alignment, 8)]
        self.width = (end + -end % alignment) // self.unit.itemsize
        """Of a row, in units."""
        self.nodes = {(): root} | {
            p: item for p, _, item in walked if isinstance(item, PackedRecord)
        }
        self.keys = {path: dict(node.items) for path, node in self.nodes.items()}
        self.siblings: dict[tuple[Path, int], list[tuple[str, int]]] = {}
        """For a record and a group, the keys that the record has there, with their positions."""
        for path, (group_index, at) in self.places.items():
            self.siblings.setdefault((path[:-1], group_index), []).append((path[-1], at))
        fields = {path: item for path, _, item in walked if isinstance(item, PackedField)}
        self.order = [self.places[path] for path in fields]
        """The places, in the order of the keys."""
        self.compiled = b"".join(
            [
                compile_field([item.dtype], item.shape, offset=self.offsets[path])
                for path, item in fields.items()
            ]
        )
        """The fields in that order, for the kernel."""
        self.flat = {
            path
            for path, items in self.keys.items()
            if all([isinstance(item, PackedField) for item in items.values()])
        }
        """The records that have only columns."""
        schemas = [node.cls._schema for node in self.nodes.values() if node.cls._schema]
        self.scans = any([schema.check_values for schema in schemas])
        """Whether a write has to look at values."""
        is_quick = () in self.flat and len(fields) > 1 and not self.scans
        self.get_flat = itemgetter(*self.keys[()]) if is_quick else None
        """Gives a row's tensors, if it has nothing else and a write needs no scan."""
        self.labels: dict[Any, Any] = self.keys[()] if is_quick else fields
        """For each field in that order, its key in such a row, and else its path."""
        self.merges = any([f.options.merge for schema in schemas for f in schema.fields.values()])
        """Whether a join can change metadata, which may give the size of a dimension."""
        self.is_vetted = False
        """Whether its classes are known to take its columns as they are."""


_interned = functools.lru_cache(maxsize=1024)(RowLayout)


def layout_of(root: PackedRecord) -> RowLayout:
    """One object for each structure, so that comparing two takes no time."""
    return _interned(root)
