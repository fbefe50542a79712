"""Records that are made of other records, and do each primitive to those."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import (
    Any,
    NoReturn,
)

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.errors import Fault, ValidationError, mismatch, under
from .._base.keys import NestedKey, Path, to_path
from .._leaves import Entry, Index, Leaf, Rebatch, Shape, Step
from .._leaves.ops import Cut, expansion, probe
from .._record import BINDING, Changes, Mode, Record, Storage, Traits
from .._record.applying import Call
from .._record.arguments import to_sizes
from .._record.casting import Cast, CastFilter
from .._record.pointwise import Function, Options
from .._record.rebatching import kept_sizes, repetition, reshaping
from .._schema import ValidationOptions


class Parts(Storage):
    """A composite's entries, put together from its members' when they are read."""

    def __init__(self, members: list[Any]) -> None:
        self.members = members

    def __setitem__(self, key: str, entry: Entry) -> None:
        raise NotImplementedError("a composite stages its writes on its members")

    def __delitem__(self, key: str) -> None:
        raise NotImplementedError("a composite stages its writes on its members")

    def __contains__(self, key: object) -> bool:
        return any([key in member._data for member in self.members])

    def __iter__(self) -> Iterator[str]:
        return iter({key: None for member in self.members for key in member._data})

    def __len__(self) -> int:
        return len(list(iter(self)))

    def is_record(self, key: str) -> bool:
        """Whether an entry is a nested record."""
        return all([key in m._data and m._is_record(key) for m in self.members])


class Uneven(Leaf):
    """An entry that cannot be put together. It says why whenever it is used."""

    __slots__ = ("_faults", "_key", "_text")
    _kind = "uneven"
    _numeric = _has_rows = True

    def __init__(self, key: str, text: str, faults: list[Fault]) -> None:
        self._key, self._text, self._faults = key, text, faults

    def _describe(self) -> str:
        return self._text

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValidationError(self._faults)

    def _refuse_by_key(self, *args: Any, **kwargs: Any) -> NoReturn:
        """For the primitives that are too quick to add the key themselves."""
        raise ValidationError(under(self._key, self._faults))

    _rebatch = _map = _map_aliasing = _refuse_by_key
    _read = _join = _reduce = _refuse
    _take_incoming = _make_blank = _parts = _apply = _line_up_entry = _equals = _extent = _refuse


class Composite(Record):
    """A subclass says how its members are arranged, and follows the operations that move rows."""

    __slots__ = ()

    _data: Parts

    def _rebuild_around(self, members: list[Any]) -> Self:
        """A composite of other members in the same arrangement."""
        raise NotImplementedError

    def _is_arranged_as(self, other: Any) -> bool:
        """Whether another composite's members line up with this one's."""
        raise NotImplementedError

    def _deal_operand(self, operand: Any) -> Sequence[Any]:
        """Each member's part of a record or a tensor that has this batch size, or of a number."""
        raise NotImplementedError

    def _deal_mask(self, mask: Tensor) -> Sequence[Tensor]:
        """Each member's part of a tensor that lines up with the first dimensions."""
        raise NotImplementedError

    def _view_members(self, index: Index) -> Any:
        """`at[index]`, made of views of the members."""
        raise NotImplementedError

    def _deal_changes(self, changes: Changes) -> Sequence[Changes]:
        """Each member's part of some new values."""
        raise NotImplementedError

    @property
    def _members(self) -> list[Any]:
        return self._data.members

    def _children(self) -> list[Any]:
        return self._members

    @property
    def _locked(self) -> bool:
        own = self._traits is not None and self._traits.locked
        return own or (bool(self._members) and all([member._locked for member in self._members]))

    def _call_each(self, step: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        """`step` of each member, and of its part of each column."""
        return [step(*parts) for parts in zip(self._members, *columns, strict=True)]

    def _deal_operands(self, operands: Sequence[Any]) -> list[Sequence[Any]]:
        return [self._deal_operand(self._align_operand(other)) for other in operands]

    def _check_addressable(self, op: Rebatch) -> None:
        """Raise unless an operation leaves alone the dimensions from the first -1 on."""
        lead = regular(self._batch)
        if lead == self._batch:
            return
        ragged = torch.arange(3, device="cpu")
        try:
            kept = op.fn(ragged.expand(*lead, 3))
            if kept.shape == (*op.fn(probe(lead)).shape, 3) and (kept == ragged).all():
                return
        except (IndexError, RuntimeError) as error:
            kind = IndexError if isinstance(error, IndexError) else RuntimeError
            raise self._unaddressable(str(error), kind) from None
        raise self._unaddressable()

    def _unaddressable(
        self,
        reason: str = "this would move rows along a ragged dimension",
        kind: type[Exception] = RuntimeError,
    ) -> Exception:
        return kind(
            f"{reason}. Only the dimensions before -1 in {list(self._batch)} can be addressed; "
            "call to_padded_tensor() or flatten() first"
        )

    def _construct(self, values: dict[str, Any], batch_size: Any, device: Any, names: Any) -> None:
        raise TypeError(f"a {type(self).__name__} like this is made of records, not of values")

    def _resize_batch(self, batch: Shape) -> Self:
        raise mismatch(f"batch size {list(batch)}", self._describe(), "Call contiguous() first")

    def _place(self, device: Any, names: Any) -> None:
        self._data.members = self._call_each(lambda m: m if device is None else m._place_on(device))
        self._traits = Traits(None, self._members[0]._device if self._members else self._device)
        self._rename(names)

    # Operations whose arguments cover every dimension, and so the ragged ones, which must stay

    def _lead_of(self, given: Sequence[int], unchanged: Sequence[int]) -> Shape:
        """An argument without its end, which is for the dimensions from the first -1 on."""
        at = len(given) - len(unchanged)
        if at < 0 or tuple(given[at:]) != tuple(unchanged):
            raise self._unaddressable()
        return tuple(given[:at])

    def _reshape_batch(self, shape: tuple[Any, ...], viewing: bool = False) -> Self:
        lead = regular(self._batch)
        if lead == self._batch:
            return super()._reshape_batch(shape, viewing)
        if (sizes := to_sizes(shape)) == (-1,):
            return self._flatten_batch()
        return self._rebatch(
            reshaping(lead, self._lead_of(sizes, self._batch[len(lead) :]), viewing)
        )

    def _expand_batch(self, sizes: Shape) -> Self:
        lead = regular(self._batch)
        if lead == self._batch:
            return super()._expand_batch(sizes)
        target = self._lead_of(kept_sizes(sizes, self._batch), self._batch[len(lead) :])
        return self._rebatch(expansion(lead, target))

    def _permute_batch(self, order: Sequence[int]) -> Self:
        ragged = range(len(regular(self._batch)), len(self._batch))
        return super()._permute_batch(self._lead_of(order, ragged))

    def _repeat_batch(self, counts: tuple[int, ...]) -> Self:
        rank = len(regular(self._batch))
        return self._rebatch(
            repetition(rank, self._lead_of(counts, (1,) * (len(self._batch) - rank)))
        )

    def _cut_pieces(self, cut: Cut) -> Sequence[Entry]:
        return [self._rebatch(op) for op in cut.ops()]

    # Primitives that go member by member

    def _tensors(self) -> list[Tensor]:
        return [tensor for member in self._members for tensor in member._tensors()]

    def _pair_tensors(self, other: Any) -> list[Tensor | None]:
        return flattened(
            self._call_each(lambda m, theirs: m._pair_tensors(theirs), self._deal_operand(other))
        )

    def _map(self, fn: Callable[[Tensor], Tensor]) -> Self:
        return self._rebuild_around(self._call_each(lambda member: member._map(fn)))

    def _map_aliasing(self, fn: Callable[[Tensor], Tensor]) -> Self:
        return self._rebuild_around(self._call_each(lambda member: member._map_aliasing(fn)))

    def _copy(self, plain: bool = False) -> Any:
        return self._rebuild_around(self._call_each(lambda member: member._copy(plain)))

    def _drop(self, unwanted: Callable[[Entry], bool]) -> None:
        self._call_each(lambda member: member._drop(unwanted))

    def _flatten_keys(self, separator: str) -> Any:
        return self._rebuild_around(self._call_each(lambda member: member._flatten_keys(separator)))

    def _unflatten_keys(self, separator: str) -> Any:
        return self._rebuild_around(
            self._call_each(lambda member: member._unflatten_keys(separator))
        )

    def _keep_keys(self, keys: Sequence[NestedKey], keeping: bool, strict: bool) -> Any:
        for key in keys if strict and keeping else ():  # one member is enough to have it
            self._owner(to_path(key))
        strict = strict and not keeping
        return self._rebuild_around(
            self._call_each(lambda member: member._keep_keys(keys, keeping, strict))
        )

    def _cast(self, dtype: torch.dtype, only: CastFilter, path: Path, in_typed: bool) -> Cast:
        casts = self._call_each(lambda member: member._cast(dtype, only, path, in_typed))
        record = self._rebuild_around([cast[0] for cast in casts])
        return record, sum([cast[1] for cast in casts]), casts[0][2] if casts else []

    def _combine(self, fn: Function, operands: Sequence[Any], options: Options, plain: bool) -> Any:
        def combine(member: Any, *parts: Any) -> Any:
            return member._combine(fn, parts, options, plain)

        return self._rebuild_around(self._call_each(combine, *self._deal_operands(operands)))

    def _combine_in_place(
        self, fn: Function, operands: Sequence[Any], options: Options, mode: Mode
    ) -> list[Step]:
        def stage(member: Any, *parts: Any) -> Any:
            return member._combine_in_place(fn, parts, options, mode)

        return flattened(self._call_each(stage, *self._deal_operands(operands)))

    def _choose_where(self, condition: Tensor, other: Any) -> Self:
        def choose(member: Any, mask: Tensor, theirs: Any) -> Any:
            return member._choose_where(mask, theirs)

        is_tensor = isinstance(other, Tensor) and other.ndim
        others = (
            self._deal_mask(other) if is_tensor else self._deal_operand(self._align_operand(other))
        )
        return self._rebuild_around(self._call_each(choose, self._deal_mask(condition), others))

    def _stage_moves(self, moves: Mapping[Path, Path], overwriting: bool) -> list[Step]:
        def stage(member: Any) -> Any:
            own = {old: path for old, path in moves.items() if member._has(old)}
            return member._stage_moves(own, overwriting)

        for old in moves:  # one member is enough to have it
            self._owner(old)
        return flattened(self._call_each(stage))

    def _apply_call(self, call: Call, others: Sequence[Any], path: Path, batch: Shape) -> Self:
        if batch != self._batch:
            return self._make_dense()._apply_call(call, others, path, batch)  # type: ignore[no-any-return]

        def apply(member: Any, *parts: Any) -> Any:
            return member._apply_call(call, parts, path, member._batch)

        return self._rebuild_around(self._call_each(apply, *self._deal_operands(others)))

    def _apply_in_place(self, call: Call, others: Sequence[Any], path: Path) -> list[Step]:
        def stage(member: Any, *parts: Any) -> Any:
            return member._apply_in_place(call, parts, path)

        return flattened(self._call_each(stage, *self._deal_operands(others)))

    def _bind(self, changes: Changes, mode: Mode = BINDING) -> list[Step]:
        return flattened(
            self._call_each(lambda m, own: m._bind(own, mode), self._deal_changes(changes))
        )

    def _copy_replacing(self, changes: Changes) -> Self:
        return self._rebuild_around(
            self._call_each(lambda m, own: m._copy_replacing(own), self._deal_changes(changes))
        )

    def _recheck(self) -> Self:
        return self

    def _check(self, validation: ValidationOptions) -> dict[str, Entry]:
        self._call_each(lambda member: member._check(validation))
        return {}


def regular(batch: Shape) -> Shape:
    """The dimensions before the first ragged one."""
    return batch[: batch.index(-1)] if -1 in batch else batch


def flattened(lists: list[list[Any]]) -> list[Any]:
    """Lists, such as the steps of several staged writes, end to end."""
    return [item for items in lists for item in items]


def has_uneven(record: Record) -> bool:
    """Whether it is or holds a lazy stack whose members differ, which one dict cannot fill."""
    return any([isinstance(entry, Uneven) for _, entry in record._walk()])
