"""Python values as an Arrow column of their own type, or as JSON text if they have none."""

from __future__ import annotations

import datetime as dt
import enum
import pathlib
import uuid
from collections.abc import Sequence
from decimal import Decimal
from typing import Annotated, Any, Final, Literal, get_args, get_origin

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._base.errors import ValidationError, brief, mismatch
from ..._base.keys import MAX_DEPTH
from ..._leaves.rows import map_rows
from ..._values import ANY, ValueType, json, same_value, value_type
from ..._values.equality import fields_of
from ..._values.marks import JSON_MARK, SPARSE_MARK, mark_of, without_nulls
from ..._values.structures import form_of, members_of
from ..._values.types import UNIONS
from .notes import PLAIN, SPARSE, TAGGED, outermost
from .values import recast, to_values

_BUILTINS = {
    str: pa.string(),
    bytes: pa.binary(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
}
_FIXED = _BUILTINS | {dt.date: pa.date32()}
_USUAL = _FIXED | {
    dt.time: pa.time64("us"),
    dt.datetime: pa.timestamp("us"),
    dt.timedelta: pa.duration("us"),
    Decimal: pa.decimal128(1),
}
SIMPLE: Final = (*_USUAL, uuid.UUID, pathlib.Path)
"""The classes whose values have no parts."""
_MOST_MEMBERS = 256
"""Dicts that differ in their keys, and have more than this between them, are a map."""
_REFUSALS = (pa.ArrowException, ArithmeticError, NameError, TypeError, ValueError)


def fixed_type(declared: ValueType) -> pa.DataType | None:
    """The Arrow type of a declared one, if no value can change it."""
    return next((kind for cls, kind in _FIXED.items() if declared.hint in (cls, cls | None)), None)


def to_array(
    values: list[Any], declared: ValueType, like: pa.DataType | None = None
) -> tuple[pa.Array, str]:
    """The column, and its encoding if it has one. It takes the type `like` if the values fit."""
    if (kind := fixed_type(declared)) is not None:
        try:
            return pa.array(values, kind), ""
        except _REFUSALS:
            expected = f"values that Arrow's {kind} can hold"
            raise mismatch(expected, "one that it cannot", "Use a safetensors file") from None
    if like is not None and (array := as_form(values, pa.nulls(0, like))) is not None:
        return array, ""
    builder = _ArrayBuilder()
    try:
        array = builder.build(values, declared.hint)
        encoding = SPARSE * builder.has_absent_keys
        if not is_markable(array.type, encoding):
            raise TypeError
        if not (builder.has_converted or encoding):
            return array, ""
        back = list(map(declared.convert, from_array(array, encoding, declared)))
        if same_value(back, values, exact=declared is ANY):
            return array, encoding
    except _REFUSALS:
        pass
    return to_text(values, declared), TAGGED


def is_markable(kind: pa.DataType | None, encoding: str) -> bool:
    """Whether a type has no mark of its own, and has room for the one that it may need."""
    outer = outermost(kind)
    if not isinstance(outer, pa.StructType):
        return not encoding
    return {JSON_MARK, SPARSE_MARK}.isdisjoint(outer.names)


def as_form(values: list[Any], form: pa.Array) -> pa.Array | None:
    """The values in the type of a column, and with its categories, if they fit that exactly."""
    kind = form.type
    try:
        is_coded = pa.types.is_dictionary(kind)
        array = pa.array(values, _storage_type(kind.value_type if is_coded else kind))
        if is_coded:
            added = () if kind.ordered else (array.drop_null(),)
            categories = pa.concat_arrays([form.dictionary, *added]).unique()
            codes = pc.index_in(array, categories).cast(kind.index_type)
            array = pa.DictionaryArray.from_arrays(codes, categories, ordered=kind.ordered)
        array = recast(array, kind)
        return array if same_value(to_values(array), values, exact=True) else None
    except _REFUSALS:
        return None


def _storage_type(kind: pa.DataType) -> pa.DataType:
    """What pyarrow can make of Python values, and then turn into the type."""
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    if pa.types.is_struct(kind):
        return pa.struct([member.with_type(_storage_type(member.type)) for member in kind])
    return pa.list_(_storage_type(kind.value_type)) if pa.types.is_list(kind) else kind


def to_text(values: list[Any], declared: ValueType) -> pa.Array:
    """The values as `TAGGED`. None stays a null."""

    def store(value: Any) -> Any:
        if mark := mark_of(value):
            raise mismatch(f"a dict without the key {mark!r}", brief(value), "Rename the key")
        return declared.store(value)

    stored = map_rows(store, values, (len(values),))
    return pa.array([None if data is None else json.dumps(data) for data in stored], pa.string())


def from_array(array: pa.Array, encoding: str, declared: ValueType) -> list[Any]:
    """The values of a column that has an encoding."""
    cells = to_values(array)
    if encoding not in (TAGGED, PLAIN):
        return list(map(without_nulls, cells)) if encoding == SPARSE else cells

    def parse(text: Any) -> Any:
        if type(text) is list:  # the batch has more dimensions
            return list(map(parse, text))
        text = text.get(JSON_MARK, text) if type(text) is dict else text
        try:
            data = json.load_unique(text) if isinstance(text, str) else text
            return declared.restore(data) if encoding == TAGGED else data
        except json.RepeatedKey:
            raise
        except (ValueError, RecursionError):
            return text  # another tool has put it there

    return list(map(parse, cells))


class _ArrayBuilder:
    """Makes a column a level at a time. Raises TypeError where values have no one type."""

    def __init__(self) -> None:
        self.has_converted = False
        """Whether some value became another, which only its declared type can give back."""
        self.has_absent_keys = False

    def build(self, values: list[Any], hint: Any, depth: int = 0) -> pa.Array:
        """`hint` gives the type where there is no value to tell it."""
        hint, classes = bare(hint), set(map(type, values)) - {type(None)}
        if not classes <= {*_USUAL, list, dict}:
            values = list(map(self._simplify, values))
            classes = set(map(type, values)) - {type(None)}
        classes = classes or {_class_of(hint)}
        if not classes.isdisjoint((np.datetime64, np.timedelta64)):
            times = (value for value in values if isinstance(value, np.generic))
            if any(value.dtype not in ("M8[ns]", "m8[ns]") for value in times):
                raise TypeError  # Arrow would not keep the unit, and a month has no one length
        if all(issubclass(cls, (dt.datetime, np.datetime64)) for cls in classes):
            return _times(values, is_moment=True)
        if all(issubclass(cls, (dt.timedelta, np.timedelta64)) for cls in classes):
            return _times(values, is_moment=False)
        if len(classes) > 1 or depth >= MAX_DEPTH:
            raise TypeError
        cls = classes.pop()
        if cls is list:
            return self._build_lists(values, hint, depth + 1)
        if cls is dict:
            return self._build_dicts(values, hint, depth + 1)
        if cls is Decimal:
            return _decimals(values)
        if cls is type(None):
            return pa.nulls(len(values))
        if cls not in _USUAL or (
            cls is dt.time and any(value and value.tzinfo for value in values)
        ):
            raise TypeError
        return pa.array(values, _USUAL[cls])

    def _simplify(self, value: Any) -> Any:
        simple: Any = fields_of(value)
        if isinstance(value, enum.Enum):
            simple = value.value
        elif isinstance(value, (uuid.UUID, pathlib.PurePath)):
            simple = str(value)
        elif simple is None and isinstance(value, (tuple, set, frozenset)):
            simple = list(value) if isinstance(value, tuple) else sorted(value, key=repr)
        self.has_converted |= simple is not None
        return value if simple is None else simple

    def _build_lists(self, values: list[Any], hint: Any, depth: int) -> pa.Array:
        items = [item for value in values for item in value or ()]
        inner = self.build(items, (get_args(hint) or [Any])[0], depth)
        return pa.ListArray.from_arrays(_offsets(values), inner, mask=_nulls(values))

    def _build_dicts(self, values: list[Any], hint: Any, depth: int) -> pa.Array:
        declared = members_of(hint) if form_of(hint) else ()
        hints = {member.name: member.hint for member in declared}
        key_hint, item_hint = get_args(hint) if len(get_args(hint)) == 2 else (Any, Any)
        given = [value for value in values if value is not None]
        used = dict.fromkeys(key for value in given for key in value)
        # A null under a key that no row has would read as a None, if the key may be that.
        unsure = {member.name for member in declared if is_unsure(hint, member)} - used.keys()
        keys = dict.fromkeys(key for key in (*hints, *used) if key not in unsure)
        is_uniform = all(len(value) == len(keys) for value in given)
        if not keys and not given:
            return pa.nulls(len(values))
        if all(type(key) is str for key in keys) and (is_uniform or len(keys) <= _MOST_MEMBERS):
            if not keys:  # Parquet has no struct without members
                raise TypeError
            self.has_absent_keys |= not is_uniform
            members = [
                self.build(
                    [v.get(key) if v else None for v in values], hints.get(key, item_hint), depth
                )
                for key in keys
            ]
            return pa.StructArray.from_arrays(members, list(keys), mask=_nulls(values))
        names = self.build([key for value in given for key in value], key_hint, depth)
        items = self.build([item for value in given for item in value.values()], item_hint, depth)
        if names.null_count:
            raise TypeError
        return pa.MapArray.from_arrays(_offsets(values), names, items, mask=_nulls(values))


def is_unsure(owner: Any, member: Any) -> bool:
    """Whether a key of a structure may be left out, and may be None too."""
    is_optional = form_of(owner) == "typeddict" and member.omissible
    return bool(is_optional and value_type(member.hint).accepts(None))


def bare(hint: Any) -> Any:
    """A type without its constraints, and without None."""
    origin, args = get_origin(hint), [arg for arg in get_args(hint) if arg is not type(None)]
    return bare(args[0]) if origin is Annotated or (origin in UNIONS and len(args) == 1) else hint


def _class_of(hint: Any) -> type:
    """What the values of a type are stored as, or the class of None if it does not tell."""
    cls = type(get_args(hint)[0]) if get_origin(hint) is Literal else get_origin(hint) or hint
    if form_of(cls) or cls is dict:
        return dict
    if cls in (list, tuple, set, frozenset, Sequence):
        return list
    return cls if isinstance(cls, type) and cls in _USUAL else type(None)


def _offsets(values: list[Any]) -> pa.Array:
    return pa.array(np.cumsum([0, *(len(value or ()) for value in values)]), pa.int32())


def _nulls(values: list[Any]) -> pa.Array:
    return pa.array([value is None for value in values], pa.bool_())


def _decimals(values: list[Any]) -> pa.Array:
    given = [value for value in values if value is not None]
    if not all(value.is_finite() for value in given):
        raise TypeError
    return pa.array(values, None if given else _USUAL[Decimal])


def _times(values: list[Any], *, is_moment: bool) -> pa.Array:
    """Times in one zone, or spans. They are in nanoseconds if one of them is."""
    given = [value for value in values if value is not None]
    infos = {getattr(value, "tzinfo", None) for value in given}
    zones = {pa.timestamp("ns", info).tz for info in infos}
    if len(zones) > 1:
        raise TypeError
    if {type(value) for value in given} <= {dt.datetime, dt.timedelta}:
        return pa.array(
            values, None if given else _USUAL[dt.datetime if is_moment else dt.timedelta]
        )
    ticks = pa.array(
        [None if value is None else _nanoseconds(value) for value in values], pa.int64()
    )
    zone = zones.pop()
    return ticks.view(pa.timestamp("ns", zone) if is_moment else pa.duration("ns"))


def _nanoseconds(value: Any) -> int:
    if not isinstance(value, np.generic):
        kind = pa.timestamp("ns") if isinstance(value, dt.datetime) else pa.duration("ns")
        return int(pa.scalar(value, kind).value)
    if np.isnat(value):
        raise TypeError
    return int(value.astype(np.int64))


def restored(array: pa.Array, encoding: str, declared: ValueType) -> list[Any]:
    """The inverse of `to_array`."""
    values = from_array(array, encoding, declared)
    try:
        return list(map(declared.convert, values))
    except ValidationError:
        return values
