"""An Arrow column as one Python value for each row."""

from __future__ import annotations

import contextlib
import datetime as dt
import importlib.util
import uuid
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, Literal, get_args, get_origin

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._base.errors import mismatch
from ..._values import ValueType
from ..._values.encoded import Encoded, Positions
from ..._values.strings import Strings
from ..._values.structures import form_of, members_of
from ..._values.types import UNIONS
from .numbers import is_list

_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_CLASSES: list[tuple[Callable[[pa.DataType], bool], type]] = [
    (_TEXT.__contains__, str),
    (_BYTES.__contains__, bytes),
    (pa.types.is_fixed_size_binary, bytes),
    (pa.types.is_boolean, bool),
    (pa.types.is_integer, int),
    (pa.types.is_floating, float),
    (pa.types.is_decimal, Decimal),
    (pa.types.is_date, dt.date),
    (pa.types.is_time, dt.time),
    (pa.types.is_timestamp, dt.datetime),
    (pa.types.is_duration, dt.timedelta),
    (pa.uuid().equals, uuid.UUID),
    (is_list, list),
    (pa.types.is_struct, dict),
    (pa.types.is_null, type(None)),
]
_MICROSECONDS = {"s": 10**6, "ms": 10**3, "us": 1}
_YEARS = (-62135510400 * 10**6, 253402214400 * 10**6)
"""In microseconds, the times that `datetime` holds in every zone."""
_SPANS = (-(2**63) + 1, 2**63 - 1)


def classes_in(array: pa.Array) -> set[Any]:
    """The classes of a column's values, with `Any` for what its type does not tell."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        has_gaps = array.null_count or array.dictionary.null_count
        return classes_in(array.dictionary.drop_null()) | ({type(None)} if has_gaps else set())
    cls = next((cls for test, cls in _CLASSES if test(kind)), Any)
    classes: set[Any] = {cls, type(None)} if array.null_count else {cls}
    if _is_clocked(kind) and not _is_for_pandas(kind) and _beyond_python(array).any():
        classes.add(np.datetime64 if cls is dt.datetime else np.timedelta64)
    return classes


def to_values(array: pa.Array) -> list[Any]:
    """Each row's value. A map is a dict, and a time that Python lacks is NumPy's."""
    try:
        return _values(array)
    except (OverflowError, ValueError) as error:
        raise mismatch("values that Python can hold", f"{array.type}: {error}") from None


def to_subclasses(array: pa.Array) -> list[Any]:
    """The same, with pandas' subclass of `datetime` or `timedelta` for nanoseconds."""
    if isinstance(array.type, (pa.TimestampType, pa.DurationType)) and _beyond_python(array).any():
        with contextlib.suppress(OverflowError, ValueError):  # which it raises without pandas
            return array.to_pylist()  # type: ignore[no-any-return]
    return to_values(array)


def _values(array: pa.Array) -> list[Any]:
    kind = array.type
    if not _needs_care(kind):
        return array.to_pylist()  # type: ignore[no-any-return]
    if array.null_count:
        given = iter(_values(array.drop_null()))
        return [next(given) if is_given else None for is_given in array.is_valid().to_pylist()]
    if isinstance(kind, pa.FixedShapeTensorType):
        return array.to_numpy_ndarray().tolist() if len(array) else []
    if pa.types.is_dictionary(kind):
        return _values(array.dictionary_decode())
    if pa.types.is_struct(kind):
        names = [member.name for member in kind]
        rows = zip(*map(_values, array.flatten()), strict=True)
        return [dict(zip(names, row, strict=True)) for row in rows]
    if pa.types.is_map(kind):
        start, stop = array.offsets[0].as_py(), array.offsets[-1].as_py()
        pairs = list(zip(*map(_values, array.values[start:stop].flatten()), strict=True))
        return list(map(_mapping, _divided(pairs, np.diff(array.offsets))))
    if is_list(kind):
        return _divided(_values(array.flatten()), array.value_lengths().to_numpy())
    return _times(array)


def _needs_care(kind: pa.DataType) -> bool:
    """Whether `to_pylist` would round some part of it, flatten it, or depend on pandas."""
    if _is_clocked(kind) or isinstance(kind, (pa.MapType, pa.FixedShapeTensorType)):
        return True
    if pa.types.is_struct(kind):
        return any(_needs_care(member.type) for member in kind)
    return (is_list(kind) or pa.types.is_dictionary(kind)) and _needs_care(kind.value_type)


def _divided(items: list[Any], lengths: Any) -> list[list[Any]]:
    stops = np.cumsum(lengths).tolist()
    return [items[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def _mapping(pairs: list[tuple[Any, Any]]) -> Any:
    """The pairs stay if a dict would lose one."""
    try:
        mapping = dict(pairs)
    except TypeError:
        return pairs
    return mapping if len(mapping) == len(pairs) else pairs


def _is_clocked(kind: pa.DataType) -> bool:
    return isinstance(kind, (pa.TimestampType, pa.DurationType, pa.Time64Type))


def _is_for_pandas(kind: pa.DataType) -> bool:
    """Only pandas has a value for nanoseconds in a time zone."""
    is_zoned = pa.types.is_timestamp(kind) and kind.tz and kind.unit == "ns"
    return bool(is_zoned and importlib.util.find_spec("pandas"))


def _beyond_python(array: pa.Array) -> Any:
    """Which times have nanoseconds, or lie outside the years of `datetime`."""
    ticks, unit = array.view(pa.int64()).fill_null(0).to_numpy(), array.type.unit
    if unit == "ns":
        return ticks % 1000 != 0
    low, high = _YEARS if pa.types.is_timestamp(array.type) else _SPANS
    return (ticks < low // _MICROSECONDS[unit]) | (ticks > high // _MICROSECONDS[unit])


def _times(array: pa.Array) -> list[Any]:
    kind, beyond = array.type, _beyond_python(array)
    is_moment = pa.types.is_timestamp(kind)
    ticks = array.view(pa.int64()).to_numpy()
    if is_moment:
        coarse = pa.timestamp("us", kind.tz)
    else:
        coarse = pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")
    values: list[Any] = pa.array(ticks, mask=beyond).view(kind).cast(coarse).to_pylist()
    exact = ticks.view(f"{'M' if is_moment else 'm'}8[{kind.unit}]")
    is_pandas = _is_for_pandas(kind)
    for at in np.flatnonzero(beyond).tolist():
        values[at] = exact[at]
        if is_pandas or (is_moment and kind.tz and kind.unit != "ns"):  # NumPy's has no zone
            with contextlib.suppress(OverflowError):
                values[at] = array[at].as_py()
    return values


class ArrowValues(Encoded):
    """Per-row values that keep their Arrow type."""

    __slots__ = ("array",)

    def __init__(self, array: pa.Array) -> None:
        self.array = array

    @property
    def is_editable(self) -> bool:
        """Whether the values may be lists or dicts."""
        kind = self.array.type
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        return bool(pa.types.is_nested(kind)) or isinstance(kind, pa.BaseExtensionType)

    def __len__(self) -> int:
        return len(self.array)

    def take(self, positions: Positions) -> ArrowValues:
        """These rows, in memory of their own."""
        return ArrowValues(self.array.take(positions))

    def emptied(self) -> ArrowValues:
        """No rows of this type, with its categories if it has any."""
        kind = self.array.type
        if pa.types.is_dictionary(kind):
            return self.take(np.zeros(0, np.int64))
        return ArrowValues(pa.nulls(0, kind))

    def join(self, others: Sequence[ArrowValues]) -> ArrowValues | None:
        """These rows and then the others', if all have one type and fit in one array."""
        try:
            return ArrowValues(pa.concat_arrays([part.array for part in (self, *others)]))
        except (pa.ArrowInvalid, pa.ArrowCapacityError, pa.ArrowNotImplementedError):
            return None

    def decode(self) -> list[Any]:
        """Every value."""
        return to_values(self.array)

    def is_surely(self, declared: ValueType) -> bool:
        """Whether a type takes whatever values a column of this form has."""
        return _fits(self.array, declared.hint)


def _fits(array: pa.Array, hint: Any) -> bool:
    members = list(get_args(hint)) if get_origin(hint) in UNIONS else [hint]
    if Any in members or all(cls in members for cls in classes_in(array)):
        return True
    if array.null_count and type(None) not in members:
        return False
    given = array.drop_null() if array.null_count else array
    return any(_fits_inside(given, member) for member in members)


def _fits_inside(array: pa.Array, hint: Any) -> bool:
    """Whether the parts of a column without nulls are those of a list, a dict or a Literal."""
    kind, origin, args = array.type, get_origin(hint), get_args(hint)
    if is_list(kind):
        return origin is list and len(args) == 1 and _fits(array.flatten(), args[0])
    if origin is Literal and kind == pa.string():
        return set(array.unique().to_pylist()) <= {arg for arg in args if type(arg) is str}
    if not pa.types.is_struct(kind):
        return False
    inner = dict(zip(kind.names, array.flatten(), strict=True))
    if origin is dict and args[:1] == (str,):
        return all(_fits(column, args[1]) for column in inner.values())
    if form_of(hint) != "typeddict" or hasattr(hint, "__pydantic_config__"):
        return False
    members = members_of(hint)
    return inner.keys() <= {member.name for member in members} and all(
        _fits(inner[member.name], member.hint) if member.name in inner else member.omissible
        for member in members
    )


def encoded(array: pa.Array) -> Encoded:
    """A column's values, left as they are until they are read."""
    if array.type not in (pa.string(), pa.binary()) or not len(array):
        return ArrowValues(recast(array, without_views(array.type)))
    _, offsets, data = array.buffers()
    return Strings(
        str if array.type == pa.string() else bytes,
        np.frombuffer(data or b"", np.uint8),
        np.frombuffer(offsets, np.int32, len(array) + 1, 4 * array.offset),
        array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None,
    )


def recast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """The same values in another type. Arrow's cast gives lists of its null type a wrong length."""
    if array.type == kind:
        return array
    return pa.array(array.to_pylist(), kind) if _has_null_type(kind) else array.cast(kind)


def _has_null_type(kind: pa.DataType) -> bool:
    inner = (kind.field(at).type for at in range(kind.num_fields))
    return pa.types.is_null(kind) or any(map(_has_null_type, inner))


def without_views(kind: pa.DataType) -> pa.DataType:
    """Arrow cannot pick rows of views, which are how polars hands over its strings."""
    if kind in (pa.string_view(), pa.binary_view()):
        return pa.large_string() if kind == pa.string_view() else pa.large_binary()
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, without_views(kind.value_type), kind.ordered)
    return _with_parts(kind, without_views)


def _with_parts(kind: pa.DataType, change: Callable[[Any], Any]) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([member.with_type(change(member.type)) for member in kind])
    if pa.types.is_map(kind):
        members = (kind.key_field, kind.item_field)
        return pa.map_(*[m.with_type(change(m.type)) for m in members], kind.keys_sorted)
    if is_list(kind) and (inner := change(kind.value_type)) != kind.value_type:
        return pa.large_list(inner)
    return kind


def _with_wide_codes(kind: pa.DataType) -> pa.DataType:
    """A type whose dictionaries have room for the categories of many chunks."""
    if pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32:
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    return _with_parts(kind, _with_wide_codes)


def joined(batches: list[pa.RecordBatch], join: Callable[[Any], Any]) -> Any:
    """`join` of some batches, also if their codes are too narrow for all their categories."""
    try:
        return join(batches)
    except pa.ArrowInvalid:
        schema = pa.schema([f.with_type(_with_wide_codes(f.type)) for f in batches[0].schema])
        return join([batch.cast(schema) for batch in batches])


def undecoded(values: Any) -> pa.Array | None:
    """The inverse of `encoded`; None for values in any other form."""
    if isinstance(values, ArrowValues):
        return values.array
    if not isinstance(values, Strings):
        return None
    data, offsets = values.used(), values.offsets - values.offsets[0]
    is_short = len(data) < 2**31
    offsets = offsets.astype(np.int32 if is_short else np.int64)
    given = None if values.missing is None else np.packbits(~values.missing, bitorder="little")
    buffers = [None if part is None else pa.py_buffer(part) for part in (given, offsets, data)]
    kind = (_TEXT if values.cls is str else _BYTES)[not is_short]
    return pa.Array.from_buffers(kind, len(values), buffers)


def is_repeated(array: pa.Array) -> bool:
    """Whether every row equals the first. NaN equals nothing."""
    return bool(array[1:].equals(array[:-1]))


def single(column: Any) -> Any:
    """A column in one piece, with a cell for each row."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return pc.run_end_decode(column) if isinstance(column, pa.RunEndEncodedArray) else column
