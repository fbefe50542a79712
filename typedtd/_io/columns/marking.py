"""A column's encoding as part of its type, where other libraries keep it."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

import pyarrow as pa

from ..._values import ValueType, value_type
from ..._values.marks import JSON_MARK, SPARSE_MARK
from ..._values.structures import form_of, members_of
from ..._values.types import UNIONS
from .native import SIMPLE, is_unsure
from .notes import SPARSE, TAGGED
from .numbers import is_list


def marked(array: pa.Array, encoding: str, declared: ValueType) -> pa.Array:
    """The column with its mark, unless the declared type tells as much."""
    if encoding == TAGGED or (encoding == SPARSE and _is_ambiguous(declared.hint)):
        return _with_mark(array, encoding)
    return array


def _with_mark(array: pa.Array, encoding: str) -> pa.Array:
    kind, mask = array.type, array.is_null()
    if pa.types.is_fixed_size_list(kind):
        return pa.FixedSizeListArray.from_arrays(
            _with_mark(array.flatten(), encoding), kind.list_size
        )
    if is_list(kind):
        offsets = pa.array(array.offsets.to_numpy())
        return type(array).from_arrays(offsets, _with_mark(array.values, encoding), mask=mask)
    if encoding == TAGGED:
        return pa.StructArray.from_arrays([array], [JSON_MARK], mask=mask)
    members = [*array.flatten(), pa.nulls(len(array), pa.bool_())]
    return pa.StructArray.from_arrays(members, [*kind.names, SPARSE_MARK], mask=mask)


def _is_ambiguous(hint: Any, around: tuple[Any, ...] = ()) -> bool:
    """Whether a type has a key that may be left out and may be None too."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Literal or hint in (*around, *SIMPLE, type(None), ...):
        return False
    if origin is Annotated:
        return _is_ambiguous(args[0], around)
    if origin in UNIONS and sum(arg not in (type(None), *SIMPLE) for arg in args) > 1:
        return True  # with its nulls, one member's dict may pass for another's
    if form_of(hint):
        return any(
            _is_ambiguous(member.hint, (*around, hint)) or is_unsure(hint, member)
            for member in members_of(hint)
        )
    if not args:
        return not isinstance(hint, enum.EnumMeta)
    is_mapping = isinstance(origin, type) and issubclass(origin, Mapping)
    if is_mapping and value_type(args[-1]).accepts(None):
        return True
    return any(_is_ambiguous(arg, around) for arg in args)
