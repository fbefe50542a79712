"""The fields of a `TensorClass` whose annotations use none of typedtd's own markers.

Such an annotation was written for tensordict, which does not read it. So it is held only to what it
surely says, and values become entries as they do in a plain record.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args, get_origin

import numpy as np
import torch
from torch import Tensor

from .._base.errors import ValidationError, mismatch
from .._leaves import (
    Branch,
    Entry,
    Leaf,
    NonTensorData,
    Rows,
    Shape,
    Tree,
    as_leaf,
    check_batch,
    describe,
    infer_entry,
    is_mapping,
)
from .._leaves.dense import NUMBERS, innermost
from .._leaves.rows import unnest
from .._values import ANY, value_type
from .._values.types import UNIONS, type_name
from .markers import Options
from .objects import ObjectSpec, RecordSpec
from .spec import Scope, Spec, Verdicts
from .tensors import TensorSpec


class Conventions(NamedTuple):
    """What the fields of a `TensorClass` need to know of it."""

    plain: Any
    """The class of records without a schema."""
    casting: bool
    """Whether numbers and arrays become tensors."""


def _is_numeric(value: Any) -> bool:
    """Whether a value is a number, an array of numbers, a tensor, or lists of those."""
    item = innermost(value)
    if isinstance(item, (np.ndarray, np.generic)):
        return item.dtype.kind in "biufc"
    return type(item) in NUMBERS or isinstance(item, Tensor)


def _is_tensor(value: Any) -> bool:
    """Whether a value is a tensor of any kind, or the entry of one."""
    if isinstance(value, Leaf):
        return value._numeric and not isinstance(value, Branch)
    return isinstance(value, Tensor)


@dataclass(frozen=True)
class AnyTensorSpec(TensorSpec):
    """A bare `Tensor`, which may also be jagged or unbatched."""

    casting: bool = True

    def admit(self, value: Any, scope: Scope) -> Entry:
        if _is_tensor(value) or (self.casting and _is_numeric(value)):
            return infer_entry(value, scope.batch)
        raise self._explain_refusal(value)

    def convert(self, value: Any, scope: Scope) -> Any:
        return value if _is_tensor(value) else super().convert(value, scope)


@dataclass(frozen=True)
class AnyRecordSpec(RecordSpec):
    """A bare record class, whose batch size may be longer than its parent's."""

    plain: Any = None

    def settle(self, value: Any) -> Shape | None:
        return None

    def admit(self, value: Any, scope: Scope) -> Entry:
        is_record = isinstance(value, Branch) and not isinstance(value, Tree)
        if is_record or (scope.batch and isinstance(innermost(value), Branch)):
            value = self.plain._infer(value, scope.batch)
            if self.cls._schema is None:
                return value
        if isinstance(value, Branch) and (own := self._infer_batch(value)) is not None:
            check_batch(value, scope.batch)
            key, scope = scope.key, Scope(own, scope.validation)
            scope.key = key
        return super().admit(value, scope)

    def convert(self, value: Any, scope: Scope) -> Any:
        return value if isinstance(innermost(value), Branch) else super().convert(value, scope)


@dataclass(frozen=True)
class NumberSpec(ObjectSpec):
    """A bare `int`, `float` or `bool`, for which a tensor has each row's number."""

    casting: bool

    def admit(self, value: Any, scope: Scope) -> Entry:
        is_array = isinstance(value, np.ndarray) and _is_numeric(value)
        if _is_tensor(value) or (self.casting and is_array):
            return infer_entry(value, scope.batch)
        is_scalar = isinstance(value, np.generic) and _is_numeric(value)
        return super().admit(value.item() if is_scalar else value, scope)

    def scan(self, entry: Entry, rank: int, verdicts: Verdicts = None) -> None:
        if not _is_tensor(entry):
            super().scan(entry, rank, verdicts)

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, Tensor) and value.ndim > len(scope.batch):
            return value
        if isinstance(value, Tensor):
            value = value.tolist()
        return super().convert(value, scope)


@dataclass(frozen=True)
class MixedSpec(ObjectSpec):
    """`Any`, or a union in which there are tensors or records. `type` is that of its objects."""

    hint: Any
    tensors: bool
    records: tuple[Any, ...]
    conventions: Conventions

    @property
    def holds_objects(self) -> bool:
        return self.type.hint is not type(None)

    def describe(self) -> str:
        return type_name(self.hint)

    def facts(self) -> dict[str, Any]:
        return {"type": self.hint}

    def admit(self, value: Any, scope: Scope) -> Entry:
        if self.tensors and (_is_tensor(value) or self._casts(value, scope)):
            return infer_entry(value, scope.batch)
        if self._is_record(value, scope):
            return self._admit_record(value, scope)
        if _is_tensor(value) or isinstance(value, Branch):
            raise mismatch(self.describe(), describe(value))
        if self.type is ANY and scope.batch and isinstance(value, list):
            value = Rows._of(unnest(value, scope.batch), scope.batch)
        try:
            return super().admit(value, scope)
        except ValidationError:
            raise mismatch(self.describe(), describe(value)) from None

    def _casts(self, value: Any, scope: Scope) -> bool:
        """A number stays one if it is shared by a batch, or if the annotation asks for one."""
        if not _is_numeric(value):
            return False
        if isinstance(innermost(value), Tensor):
            return bool(scope.batch)
        if isinstance(innermost(value), np.ndarray):
            return self.conventions.casting
        is_shared = scope.batch and not isinstance(value, list)
        is_declared = self.type is not ANY and self.type.accepts(value)
        return self.conventions.casting and not (is_shared or is_declared)

    def _is_record(self, value: Any, scope: Scope) -> bool:
        if not self.records:
            return False
        if is_mapping(value):
            return not self.type.accepts(value)
        return isinstance(innermost(value) if scope.batch else value, Branch)

    def _admit_record(self, value: Any, scope: Scope) -> Entry:
        """As its own class if that is declared, or else as the first that it fits."""
        own = [cls for cls in self.records if isinstance(value, cls)]
        for cls in own or self.records:
            try:
                return AnyRecordSpec(cls, plain=self.conventions.plain).admit(value, scope)
            except ValidationError:
                if cls is (own or self.records)[-1]:
                    raise
        raise AssertionError

    def scan(self, entry: Entry, rank: int, verdicts: Verdicts = None) -> None:
        if not as_leaf(entry)._numeric:
            super().scan(entry, rank, verdicts)

    def convert(self, value: Any, scope: Scope) -> Any:
        is_kept = self.type is ANY or _is_tensor(value) or self._is_record(value, scope)
        if is_kept or (self.tensors and self._casts(value, scope)):
            return value
        return super().convert(value, scope)

    def default(self, options: Options, scope: Scope) -> Any:
        value = Spec.default(self, options, scope)
        return value if isinstance(value, (Tensor, Leaf)) else NonTensorData(value)


def _members(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in UNIONS else (hint,)


def _extends(hint: Any, base: type | tuple[type, ...]) -> bool:
    cls = get_origin(hint) or hint
    return isinstance(cls, type) and issubclass(cls, base)


def _names_tensor(hint: Any) -> bool:
    """`torch.LongTensor` and its kin are not classes of tensors, but are often written for one."""
    return _extends(hint, Tensor) or isinstance(getattr(hint, "dtype", None), torch.dtype)


def _stacked(hint: Any) -> list[Any]:
    """What an annotation names, also inside lists, as a list has an item for each row."""
    if get_origin(hint) is list:
        return [inner for item in _members(get_args(hint)[0]) for inner in _stacked(item)]
    return [hint]


def _is_table(hint: Any) -> bool:
    """`dict[str, Tensor]`, which has to be a record for its tensors to follow the batch."""
    items = get_args(hint)[1:] if _extends(hint, Mapping) and not _extends(hint, Branch) else ()
    return any(_names_tensor(m) or _extends(m, Branch) for item in items for m in _members(item))


def _of_any_length(hint: Any) -> Any:
    """`tuple[str]` is nearly always meant as `tuple[str, ...]`."""
    is_single = get_origin(hint) is tuple and len(get_args(hint)) == 1
    return tuple[get_args(hint)[0], ...] if is_single else hint  # type: ignore[misc]


def union_of(members: list[Any]) -> Any:
    """One annotation for any of these."""
    return functools.reduce(operator.or_, members) if members else type(None)


def conventional_spec(hint: Any, conventions: Conventions) -> Spec:
    """The spec of an annotation without markers."""
    members, plain = _members(hint), conventions.plain
    if all(map(_names_tensor, members)):
        return AnyTensorSpec(casting=conventions.casting)
    if len(members) == 1 and _extends(hint, Branch):
        return AnyRecordSpec(get_origin(hint) or hint, plain=plain)
    if any(member is Any or member is object for member in members):
        return MixedSpec(ANY, hint, True, (plain,), conventions)
    if any(_extends(member, (NonTensorData, Rows)) for member in members):
        return ObjectSpec(ANY)
    named = [inner for member in members for inner in _stacked(member)]
    tensors = any(_names_tensor(inner) or _extends(inner, np.ndarray) for inner in named)
    records = [get_origin(inner) or inner for inner in named if _extends(inner, Branch)]
    records += [plain] * any(map(_is_table, members))
    objects = [
        np.ndarray if _extends(member, np.ndarray) else _of_any_length(member)
        for member in members
        if not (_names_tensor(member) or _extends(member, Branch) or _is_table(member))
    ]
    declared = value_type(union_of(objects))
    if tensors or records:
        return MixedSpec(declared, hint, tensors, tuple(dict.fromkeys(records)), conventions)
    if all(member in (int, float, bool) for member in members):
        return NumberSpec(declared, conventions.casting)
    return ObjectSpec(declared)
