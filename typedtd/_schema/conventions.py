"""The fields of a `TensorClass` whose annotations use none of typedtd's own markers.

Such an annotation was written for tensordict, which does not read it. So it may be a union, a
dict of tensors or `Any`, which other typed records refuse or take for metadata.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args, get_origin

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
    Tree,
    as_leaf,
    check_batch,
    describe,
    infer_entry,
    is_mapping,
)
from .._values import ANY, value_type
from .._values.types import UNIONS, type_name
from .markers import Options
from .objects import ObjectSpec, RecordSpec
from .spec import Scope, Spec, Verdicts
from .tensors import TensorSpec

_TO_CONVERT = "Only parse() converts, or a class with autocast=True"


def _is_numbers(value: Any) -> bool:
    """Whether a value may be one to make a tensor of."""
    return isinstance(value, (list, tuple, int, float, complex, np.ndarray, np.generic))


def _is_tensor(value: Any) -> bool:
    """Whether a value is a tensor of any kind, or the entry of one."""
    if isinstance(value, Leaf):
        return value._numeric and not isinstance(value, Branch)
    return isinstance(value, Tensor)


@dataclass(frozen=True)
class BareTensorSpec(TensorSpec):
    """A bare `Tensor`, of which tensordict would make one of any numbers."""

    def _explain_refusal(self, value: Any) -> ValidationError:
        if _is_numbers(value):
            return mismatch(self.describe(), describe(value), _TO_CONVERT)
        return super()._explain_refusal(value)


@dataclass(frozen=True)
class AnyRecordSpec(RecordSpec):
    """A bare record class, whose batch size may be longer than its parent's."""

    plain: Any = None

    def admit(self, value: Any, scope: Scope) -> Entry:
        if self.cls._schema is None and isinstance(value, Branch) and not isinstance(value, Tree):
            return self.plain._infer(value, scope.batch)
        if isinstance(value, Branch) and (own := self._infer_batch(value)) is not None:
            check_batch(value, scope.batch)
            key, scope = scope.key, Scope(own, scope.validation)
            scope.key = key
        return super().admit(value, scope)


@dataclass(frozen=True)
class MixedSpec(ObjectSpec):
    """`Any`, or a union in which there are tensors or records. `type` is that of its objects."""

    hint: Any
    tensors: bool
    records: tuple[Any, ...]
    plain: Any

    @property
    def holds_objects(self) -> bool:
        return self.type.hint is not type(None)

    def describe(self) -> str:
        return type_name(self.hint)

    def facts(self) -> dict[str, Any]:
        return {"type": self.hint}

    def admit(self, value: Any, scope: Scope) -> Entry:
        if self.tensors and _is_tensor(value):
            return infer_entry(value, scope.batch)
        if self._is_record(value):
            return self._admit_record(value, scope)
        if _is_tensor(value) or isinstance(value, Branch):
            raise mismatch(self.describe(), describe(value))
        try:
            return super().admit(value, scope)
        except ValidationError:
            hint = _TO_CONVERT if self.tensors and _is_numbers(value) else ""
            raise mismatch(self.describe(), describe(value), hint) from None

    def _is_record(self, value: Any) -> bool:
        if not self.records:
            return False
        if is_mapping(value):
            return not self.type.accepts(value)
        return isinstance(value, Branch)

    def _admit_record(self, value: Any, scope: Scope) -> Entry:
        """As its own class if that is declared, or else as the first that it fits."""
        own = [cls for cls in self.records if isinstance(value, cls)]
        for cls in own or self.records:
            try:
                return AnyRecordSpec(cls, plain=self.plain).admit(value, scope)
            except ValidationError:
                if cls is (own or self.records)[-1]:
                    raise
        raise AssertionError

    def scan(self, entry: Entry, rank: int, verdicts: Verdicts = None) -> None:
        if not as_leaf(entry)._numeric:
            super().scan(entry, rank, verdicts)

    def convert(self, value: Any, scope: Scope) -> Any:
        if self.type is ANY or _is_tensor(value) or self._is_record(value):
            return value
        if self.tensors and _is_numbers(value):
            with contextlib.suppress(ValidationError):
                return super().admit(value, scope)
            with contextlib.suppress(ValidationError):
                return TensorSpec().convert(value, scope)
        return super().convert(value, scope)

    def default(self, options: Options, scope: Scope) -> Any:
        value = Spec.default(self, options, scope)
        return value if isinstance(value, (Tensor, Leaf)) else NonTensorData(value)


def _members(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in UNIONS else (hint,)


def _extends(hint: Any, base: type | tuple[type, ...]) -> bool:
    cls = get_origin(hint) or hint
    return isinstance(cls, type) and issubclass(cls, base)


def _is_table(hint: Any) -> bool:
    """`dict[str, Tensor]`, which has to be a record for its tensors to follow the batch."""
    items = get_args(hint)[1:] if _extends(hint, Mapping) and not _extends(hint, Branch) else ()
    return any(_extends(m, (Tensor, Branch)) for item in items for m in _members(item))


def union_of(members: list[Any]) -> Any:
    """One annotation for any of these."""
    return functools.reduce(operator.or_, members) if members else type(None)


def conventional_spec(hint: Any, plain: Any) -> Spec:
    """The spec of an annotation without markers. `plain` is the class of untyped records."""
    members = _members(hint)
    if all(_extends(member, Tensor) for member in members):
        return BareTensorSpec()
    if isinstance(dtype := getattr(hint, "dtype", None), torch.dtype):  # such as torch.LongTensor
        return BareTensorSpec(dtype)
    if len(members) == 1 and _extends(hint, Branch):
        return AnyRecordSpec(get_origin(hint) or hint, plain=plain)
    if any(member is Any or member is object for member in members):
        return MixedSpec(ANY, hint, True, (plain,), plain)
    if any(_extends(member, (NonTensorData, Rows)) for member in members):
        return ObjectSpec(ANY)
    tensors = any(_extends(member, Tensor) for member in members)
    records = [get_origin(member) or member for member in members if _extends(member, Branch)]
    records += [plain] * any(map(_is_table, members))
    objects = [
        member
        for member in members
        if not (_extends(member, (Tensor, Branch)) or _is_table(member))
        and not (tensors and _extends(member, np.ndarray))  # it would not follow the batch
    ]
    declared = value_type(union_of(objects))
    if tensors or records:
        return MixedSpec(declared, hint, tensors, tuple(dict.fromkeys(records)), plain)
    return ObjectSpec(declared)
