"""What a record's JSON looks like: that of a whole batch for pydantic, and that of one row."""

from __future__ import annotations

import contextlib
import inspect
import math
import operator
from typing import Annotated, Any, get_args, get_origin

import pydantic
import torch
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema as core

from .._base.dtypes import dtype_name
from .._base.errors import ValidationError
from .._base.shapes import Dims, rank_of, spell
from .._schema import UNSET, Field, Fill, RecordSpec, Schema, TensorSpec
from .._schema.bounds import ORDERED, number_at, shape_of
from .._schema.constraints import Constraints
from .._values.structures import form_of, members_of
from .._values.types import UNIONS, value_type
from .loose import NOT_FINITE, TAG, loosened

_SCALARS = (str, int, float, bool, type(None))


def row_schema(cls: Any) -> dict[str, Any]:
    """The JSON Schema of a line of a `.jsonl` file."""
    row = pydantic.GetPydanticSchema(lambda _, handler: JsonShapes(handler).record(cls, ()))
    adapter: Any = pydantic.TypeAdapter(
        Annotated[Any, row], config=pydantic.ConfigDict(arbitrary_types_allowed=True)
    )
    described = adapter.json_schema(by_alias=False, schema_generator=_AsLoaded)
    return {"$schema": _AsLoaded.schema_dialect, "title": cls.__name__, **described}


class _AsLoaded(GenerateJsonSchema):
    """pydantic's schemas for Python values, where `load` has other rules than pydantic."""

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        described = super().generate_inner(schema)
        if schema["type"] in ("model", "dataclass", "typed-dict"):
            target = self.resolve_ref_schema(described)
            if "properties" in target:
                target.setdefault("additionalProperties", False)
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}

    def sort(self, value: dict[str, Any], parent_key: str | None = None) -> dict[str, Any]:
        return value


def _keywords(**keywords: Any) -> dict[str, Any]:
    """The `metadata` of a core schema, for what only JSON Schema has words for."""
    return {"pydantic_js_updates": keywords}


class JsonShapes:
    """Makes pydantic's core schemas, only to be shown. They cannot tie sizes across fields."""

    def __init__(self, handler: Any) -> None:
        self._handler = handler

    def record(self, cls: Any, batch: Dims | None, enclosing: tuple[Schema, ...] = ()) -> Any:
        """An object of fields, each of which starts with the batch's dimensions. None for any."""
        schema = cls._schema
        if schema is None or schema in enclosing:
            return core.dict_schema()
        fields = {
            key: core.typed_dict_field(
                self._make_field(field, batch, (*enclosing, schema)),
                required=field.required,
                metadata=_keywords(**_annotations(field, batch)),
            )
            for key, field in schema.fields.items()
        }
        about = {"description": inspect.cleandoc(cls.__doc__)} if cls.__doc__ else {}
        return core.typed_dict_schema(fields, extra_behavior="forbid", metadata=_keywords(**about))

    def _make_field(self, field: Field, batch: Dims | None, enclosing: tuple[Schema, ...]) -> Any:
        spec = field.spec
        if isinstance(spec, RecordSpec):
            value = self.record(spec.cls, None if batch is None else batch + spec.shape, enclosing)
        else:
            if isinstance(spec, TensorSpec):
                limits = spec.constraints.to_dict() if spec.constraints else {}
                value = self._make_array(
                    spec, ("...",) if spec.shape is None else spec.shape, limits
                )
            else:
                value = self._handler.generate_schema(hint := spec.facts()["type"])
                if batch is not None and _may_be_tagged(hint):
                    tag = core.typed_dict_schema({TAG: core.typed_dict_field(core.any_schema())})
                    value = core.union_schema([value, tag])
            if spec.is_batched:
                value = _any_batch(value, spec) if batch is None else self._make_lists(value, batch)
        return core.nullable_schema(value) if field.optional else value

    def _make_lists(self, item: Any, dims: Dims, **keywords: Any) -> Any:
        """Items in lists of these dimensions."""
        for dim in reversed(dims):
            if dim == "...":
                item = self._make_nested(item)
            else:
                size = dim if isinstance(dim, int) else None
                item = core.list_schema(
                    item, min_length=size, max_length=size, metadata=_keywords(**keywords)
                )
        return item

    def _make_nested(self, item: Any) -> Any:
        """An item in any number of lists. Only the handler can register what refers to itself."""
        name = f"Nested:{id(item)}"
        itself = core.definition_reference_schema(name)
        nested = core.union_schema([item, core.list_schema(itself)], ref=name)
        defined = core.definitions_schema(itself, [nested])
        return self._handler.generate_schema(pydantic.GetPydanticSchema(lambda *_: defined))

    def _make_array(self, spec: TensorSpec, dims: Dims, limits: dict[str, Any]) -> Any:
        if not dims:
            return _number(spec, {k: limit for k, limit in limits.items() if not shape_of(limit)})
        spanning = {
            k: bound for k, bound in limits.items() if len(shape_of(bound)) == rank_of(dims)
        }
        items = [
            self._make_array(
                spec, dims[1:], limits | {k: number_at(b, (at,)) for k, b in spanning.items()}
            )
            for at in range(max(map(len, spanning.values()), default=1))
        ]
        if len(items) > 1:
            return core.tuple_schema(items)
        if len(dims) == 1 and limits.get("one_hot"):
            return self._make_lists(items[0], dims, contains={"enum": [1, True]}, maxContains=1)
        return self._make_lists(items[0], dims[:1])


def _annotations(field: Field, batch: Dims | None) -> dict[str, Any]:
    """A field's description, and its default if it is one value."""
    spec, default, about = field.spec, field.options.default, {}
    if isinstance(spec, TensorSpec):
        dtype = "any dtype" if spec.dtype is None else dtype_name(spec.dtype)
        shape = "any shape" if spec.shape is None else f"shape [{spell(spec.shape)}]"
        about["description"] = f"{dtype}, {shape}"
    if not spec.is_batched:
        about["description"] = f"{about.get('description', spec.describe())}; the same in every row"
    elif batch != ():
        return about
    with contextlib.suppress(ValidationError):  # a default that JSON cannot hold
        if isinstance(spec, TensorSpec):
            if isinstance(default, Fill) and spec.shape == () and not callable(default.value):
                number = torch.tensor(default.value, dtype=spec.made_dtype(), device="cpu")
                about["default"] = loosened(number)
        elif default is not UNSET and not isinstance(spec, RecordSpec):
            about["default"] = value_type(spec.facts()["type"]).loosen(default)
    return about


def _may_be_tagged(hint: Any, enclosing: tuple[Any, ...] = ()) -> bool:
    """Whether a type admits values that plain JSON does not give back."""
    if hint in enclosing or hint in (bytes, Any, object, list, dict, tuple, set, frozenset):
        return hint not in enclosing
    parts = [member.hint for member in members_of(hint)] if form_of(hint) else get_args(hint)
    if get_origin(hint) in UNIONS and str in parts and any(part not in _SCALARS for part in parts):
        return True  # a date, say, would come back as the string
    return any(_may_be_tagged(part, (*enclosing, hint)) for part in parts)


def _any_batch(row: Any, spec: Any) -> Any:
    deeper: Any = core.any_schema()
    for _ in range((rank_of(spec.facts().get("shape")) or 0) + 3):
        deeper = core.list_schema(deeper)
    rows = core.list_schema(row)
    return core.union_schema([rows, row, core.list_schema(rows), deeper])


def _number(spec: TensorSpec, limits: dict[str, Any]) -> Any:
    if spec.dtype is torch.bool:
        return core.bool_schema()
    dtype, step = spec.made_dtype(), limits.get("multiple_of")
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    if limits.get("one_hot"):
        number: Any = core.literal_schema([0, 1])
    elif is_whole:
        low, high = Constraints(**limits).closed_range(dtype)
        step = int(step) if step and step == int(step) else None
        number = core.int_schema(ge=low, le=high, multiple_of=step)
    else:
        is_one_dtype = isinstance(spec.dtype, torch.dtype) and dtype.is_floating_point
        number = core.float_schema(**_float_bounds(dtype if is_one_dtype else None, limits))
        if words := [word for word, value in NOT_FINITE.items() if _admits(limits, value)]:
            number = core.union_schema([number, core.literal_schema(words)])
    return core.union_schema([number, core.bool_schema()]) if spec.dtype is None else number


def _admits(limits: dict[str, Any], value: float) -> bool:
    """Whether NaN or an infinity is allowed."""
    bounds = [getattr(operator, name)(value, limits[name]) for name in ORDERED if name in limits]
    return all(bounds) and not (limits.get("finite") or limits.get("multiple_of"))


def _float_bounds(dtype: torch.dtype | None, limits: dict[str, Any]) -> dict[str, Any]:
    bounds = {k: limit for k, limit in limits.items() if k in ORDERED and math.isfinite(limit)}
    if dtype is None:
        return bounds
    # A bound is rounded to the dtype, as values are, and so may move outwards.
    edges = torch.tensor(Constraints(**limits).closed_range(dtype), dtype=torch.float64)
    for closed, strict, outer, edge in zip(
        ("ge", "le"), ("gt", "lt"), (min, max), loosened(edges.to(dtype)), strict=True
    ):
        if isinstance(edge, float) and strict not in bounds:
            limit = bounds.get(closed, edge)
            bounds[closed] = outer(limit, edge) if abs(limit) <= torch.finfo(dtype).max else edge
    return bounds
