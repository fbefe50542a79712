"""Between ragged and padded data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import torch
from torch import Tensor
from typing_extensions import Self

from .._api.creation import Creation, filled_with
from .._base.errors import Fault, ValidationError, gather, mismatch, under
from .._base.keys import NestedKey, Path, nest, to_path
from .._leaves import Entry, Index, Ragged, describe
from .._leaves.partition import Partition
from .._schema import RaggedSpec, RecordSpec, ValidationOptions
from .joins import cat, stack
from .record import Record, as_tree, holds_values, new
from .rekeying import Rekeying
from .shapes import Shapes

if TYPE_CHECKING:
    from .._api.collection import TensorCollection, TensorDict

_Into = TypeVar("_Into", bound="TensorCollection")
MaskKey = NestedKey | Mapping[NestedKey, NestedKey]
Fills = float | Mapping[Any, float]


class Padding(Creation, Rekeying, Shapes):
    """Rows that are added are those of `new_full`."""

    __slots__ = ()

    def pad(self, pad_size: Sequence[int], value: float = 0.0) -> Self:
        """A copy with so many rows added before and after, in each dimension from the first."""
        if (
            len(pad_size) % 2
            or len(pad_size) > 2 * len(self._batch)
            or min(pad_size, default=0) < 0
        ):
            expected = f"two counts for each of at most {len(self._batch)} dimensions"
            raise mismatch(expected, str(list(pad_size)))
        record = self
        for dim in range(len(pad_size) // 2):
            before, after = (record._filler(dim, n, value) for n in pad_size[2 * dim : 2 * dim + 2])
            record = cat([before, record, after], dim)  # type: ignore[type-var]
        return record

    def _filler(self, dim: int, count: int, value: float) -> Self:
        make, batch = filled_with(value), (*self._batch[:dim], count, *self._batch[dim + 1 :])
        return self._fresh(batch, len(batch), lambda t, shape: make(shape, t.dtype, t.device))

    @overload
    def to_padded_tensor(
        self,
        padding: Fills = 0.0,
        mask_key: MaskKey | None = None,
        *,
        length: int | None = None,
        into: None = None,
    ) -> TensorDict: ...
    @overload
    def to_padded_tensor(
        self,
        padding: Fills = 0.0,
        mask_key: MaskKey | None = None,
        *,
        length: int | None = None,
        into: type[_Into],
    ) -> _Into: ...
    def to_padded_tensor(
        self,
        padding: Fills = 0.0,
        mask_key: MaskKey | None = None,
        *,
        length: int | None = None,
        into: Any = None,
    ) -> Any:
        """A record in which ragged fields, or a ragged batch dimension, are padded to the longest.

        Args:
            padding: What fills the rest; or a mapping of that by key, for fields other than 0.
            mask_key: Where to put a mask of the places that hold values. If the fields' lengths
                differ, a mapping from a field's key to the key of its mask.
            length: Pad to this instead. A longer row is an error.
            into: The class of the result, if not a plain record.
        """
        fills = padding.items() if isinstance(padding, Mapping) else [((), padding)]
        by_path = {key and self._stored_path(to_path(key)): value for key, value in fills}
        record, partitions = self._padded(by_path, length)
        for path in filter(None, by_path):
            _partition_of(partitions, path)
        wanted = mask_key if isinstance(mask_key, Mapping) else {}
        masks = {
            key: _partition_of(partitions, field).mask(length) for field, key in wanted.items()
        }
        if mask_key is not None and not isinstance(mask_key, Mapping):
            masks[mask_key] = _only_partition(partitions).mask(length)
        for key in masks:
            if record._has(to_path(key)):
                raise mismatch("a new key for the mask", repr(key))
        return converted(record._apart_from(self)._update(nest(masks.items()), False, False), into)

    def _padded(
        self, fills: dict[Any, float], length: int | None
    ) -> tuple[Any, dict[Path, Partition]]:
        """A plain record, and how the rows of each ragged field were divided.

        `fills` are by path, and the empty path has that of all other fields.
        """
        partitions: dict[Path, Partition] = {}

        def padded(key: str, entry: Entry) -> Entry:
            if isinstance(entry, Ragged):
                partitions[key,] = entry.partition
                return entry.padded(fills.get((key,), fills.get((), 0)), length)
            if not isinstance(entry, Padding):
                return entry
            child, inner = entry._padded(
                {path[1:]: fill for path, fill in fills.items() if path[:1] in ((), (key,))}, length
            )
            partitions.update({(key, *path): partition for path, partition in inner.items()})
            return child

        data = gather(self._data.items(), padded, type(self).__name__)
        return new(self._classes.plain, data, self._batch, self._derived_traits()), partitions

    @overload
    def unpad(self, mask_key: NestedKey, *keys: NestedKey, into: None = None) -> TensorDict: ...
    @overload
    def unpad(self, mask_key: NestedKey, *keys: NestedKey, into: type[_Into]) -> _Into: ...
    def unpad(self, mask_key: NestedKey, *keys: NestedKey, into: Any = None) -> Any:
        """The inverse of `to_padded_tensor`: keep what a mask marks, and drop the mask.

        A mask of the batch's shape makes the last batch dimension ragged. One with a dimension more
        makes fields ragged: those of `keys`, along their first axis, or those that `into` declares.
        """
        mask, rank = self._find(to_path(mask_key)), len(self._batch)
        if not isinstance(mask, Tensor) or mask.dtype is not torch.bool or not mask.ndim:
            raise mismatch(f"a boolean mask at {mask_key!r}", describe(mask))
        record = self._without(self._with_emptied([to_path(mask_key)]), False)._copy(plain=True)
        partition = Partition.of(mask.sum(-1))
        if mask.ndim == rank > 1 and not keys:
            return converted(
                self._classes.jagged._from_flat(record[mask], partition, self._names), into
            )
        declared = _ragged_specs(into._schema if into else None)
        paths = [self._stored_path(to_path(key)) for key in keys] or [
            path for path in declared if record._has(path)
        ]
        if mask.ndim != rank + 1 or not paths:
            expected = "a mask of the batch's shape; or of one more dimension, with keys or into="
            raise mismatch(expected, describe(mask))

        def ragged(_: str, path: Path) -> Ragged:
            entry = record._find(path)
            if not isinstance(entry, Tensor):
                raise mismatch("a dense tensor", describe(entry))
            axis = declared[path].axis(entry.ndim - rank) if path in declared else 0
            return Ragged.from_padded(entry, mask, partition, axis)

        leaves = gather([(".".join(path), path) for path in paths], ragged, type(self).__name__)
        changes = dict(zip(paths, leaves.values(), strict=True))
        record._update(nest(changes.items()), False, False)
        return converted(record._apart_from(self), into)


def converted(record: Any, into: Any) -> Any:
    """A plain result as the class that the caller asked for, if any."""
    if into is None:
        return record
    result = into._adopt(as_tree(record), record._batch, ValidationOptions())
    return result if record._device is None else result._moved(record._device)


def _ragged_specs(schema: Any, enclosing: tuple[Any, ...] = ()) -> dict[Path, RaggedSpec]:
    found: dict[Path, RaggedSpec] = {}
    for key, field in schema.fields.items() if schema and schema not in enclosing else ():
        if isinstance(field.spec, RaggedSpec):
            found[key,] = field.spec
        elif isinstance(field.spec, RecordSpec):
            inner = _ragged_specs(field.spec.cls._schema, (*enclosing, schema))
            found |= {(key, *path): spec for path, spec in inner.items()}
    return found


def _partition_of(partitions: dict[Path, Partition], key: NestedKey) -> Partition:
    if to_path(key) not in partitions:
        raise mismatch("the key of a ragged field", repr(key))
    return partitions[to_path(key)]


def _only_partition(partitions: dict[Path, Partition]) -> Partition:
    if not partitions:
        raise mismatch("a ragged field to make a mask for", "none")
    (name, first), *others = partitions.items()
    for path, other in others:
        if other.batch != first.batch or first.differs(other) is not None:
            hint = "Give each its own mask: mask_key={field: key, ...}"
            raise ValidationError([Fault(path, f"the lengths of {'.'.join(name)}", "others", hint)])
    return first


def pad_sequence(
    list_of_tensordicts: Iterable[TensorCollection],
    pad_dim: int = 0,
    padding_value: float = 0.0,
    *,
    return_mask: bool | NestedKey = False,
    padding_side: Literal["left", "right"] = "right",
) -> TensorDict:
    """Stack records as a plain one, padding each tensor's dimension `pad_dim` to the longest.

    With `return_mask`, a nested record under "masks", or under the key given, has a mask for each
    tensor. If `pad_dim` is a batch dimension, rows are added as by `pad`.
    """
    records = [record._dense()._copy(plain=True) for record in list_of_tensordicts]
    if not records or padding_side not in ("left", "right"):
        raise ValueError("pad_sequence needs records, and a padding_side of 'left' or 'right'")
    if pad_dim < 0 and len({record._batch for record in records}) > 1:
        pad_dim = records[0]._dim(pad_dim)  # what differs is a batch dimension
    padded, masks = _Padder(pad_dim, padding_value, padding_side == "left").records(records)
    result: TensorDict = stack(padded)
    if return_mask:
        result[("masks" if return_mask is True else return_mask)] = stack(masks)
    return result


def unpad_sequence(
    padded: TensorCollection, mask: NestedKey | Tensor | None = None, *, pad_dim: int = 0
) -> list[TensorDict]:
    """The inverse of `pad_sequence`, given its masks' key, if not "masks", or one mask for all."""
    if isinstance(mask, Tensor):
        masks = padded._classes.plain.fromkeys(
            [p for p, e in padded._walk() if isinstance(e, Tensor)], mask
        )
        masks, rest = masks._resized(padded._batch[:1]), padded
    else:
        path = to_path("masks" if mask is None else mask)
        masks, rest = padded._find(path), padded._without([path], False)
    rows = zip(rest._copy(plain=True)._unbound(0), masks._unbound(0), strict=True)
    return [_unpadded(row, marks, pad_dim) for row, marks in rows]


def _unpadded(row: Any, masks: Any, dim: int) -> Any:
    def kept(mask: Tensor, at: int) -> tuple[Any, ...]:
        return (*[slice(None)] * at, mask.reshape(-1, mask.shape[-1]).any(0))

    ranks = {mask.ndim for mask in masks._tensors()}
    if dim < 0 and ranks == {len(row._batch) + dim + 1}:  # the masks end in a batch dimension
        dim += len(row._batch)
    if 0 <= dim < len(row._batch):
        return row._rebatch(Index.parse(kept(masks._tensors()[0], dim), row._batch).rebatch())
    for key, mask in masks._data.items():
        entry = row._data[key]
        is_record = isinstance(entry, Record)
        row[key] = _unpadded(entry, mask, dim) if is_record else entry[kept(mask, dim % entry.ndim)]
    return row


class _Padder:
    def __init__(self, dim: int, value: float, left: bool) -> None:
        self._dim, self._value, self._left = dim, value, left

    def _counts(self, lengths: list[int]) -> list[tuple[int, int]]:
        spare = [max(lengths) - length for length in lengths]
        return [(count, 0) if self._left else (0, count) for count in spare]

    def records(self, records: list[Any]) -> tuple[list[Any], list[Any]]:
        """Each record padded, and a record of its masks."""
        first = records[0]
        for other in records[1:]:
            first._check_keys(other)
        if 0 <= self._dim < len(first._batch):
            counts = self._counts([record._batch[self._dim] for record in records])
            sizes = [(*[0, 0] * self._dim, *count) for count in counts]
            padded = [Padding.pad(r, size, self._value) for r, size in zip(records, sizes)]  # noqa: B905
            return padded, [self._masks(r, size) for r, size in zip(records, sizes)]  # noqa: B905
        masks = [first._classes.plain({}, record._batch) for record in records]
        for key in [key for key, entry in first._data.items() if holds_values(entry)]:
            column = [record._data[key] for record in records]
            try:
                pad = self.records if isinstance(column[0], Record) else self._tensors
                for record, mask, entry, marks in zip(records, masks, *pad(column), strict=True):
                    record._data[key], mask._data[key] = entry, marks
            except ValidationError as error:
                raise ValidationError(under(key, error.errors)) from None
        return records, masks

    def _masks(self, record: Any, size: tuple[int, ...]) -> Any:
        batch = record._batch[: self._dim + 1]
        ones = {
            path: torch.ones(batch, dtype=torch.bool, device=entry.device)
            for path, entry in record._walk()
            if isinstance(entry, Tensor)
        }
        return Padding.pad(record._classes.plain(ones, batch), size)

    def _tensors(self, column: list[Any]) -> tuple[list[Tensor], list[Tensor]]:
        for entry in column:
            if isinstance(entry, Ragged):
                hint = "Call stack() on the records, and then to_padded_tensor()"
                raise mismatch("a dense tensor", describe(entry), hint)
            if not (isinstance(entry, Tensor) and -entry.ndim <= self._dim < entry.ndim):
                raise mismatch(f"a dense tensor with a dimension {self._dim}", describe(entry))
        dim = self._dim % column[0].ndim
        counts = self._counts([tensor.shape[dim] for tensor in column])
        pad = torch.nn.functional.pad
        padded, masks = [], []
        for tensor, count in zip(column, counts, strict=True):
            padded.append(
                pad(tensor, (*[0, 0] * (tensor.ndim - dim - 1), *count), value=self._value)
            )
            masks.append(pad(tensor.new_ones(tensor.shape[: dim + 1], dtype=torch.bool), count))
        return padded, masks
