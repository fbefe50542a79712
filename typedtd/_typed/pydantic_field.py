"""A record class as the type of a pydantic field."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from .._base.dtypes import Family
from .._base.errors import ValidationError, brief, mismatch
from .._base.shapes import Dims, rank_of
from .._schema import Field, RecordSpec, Schema, TensorSpec
from .._schema.bounds import ORDERED, number_at, shape_of
from .loose import loosened


def core_schema(cls: Any, handler: Any) -> Any:
    """Instances are validated, and all else is parsed. JSON holds the fields and batch size."""
    from pydantic_core import PydanticCustomError
    from pydantic_core import core_schema as core

    def validate(value: Any) -> Any:
        try:
            if isinstance(value, cls):
                return value._validate_deeply()
            if isinstance(value, Mapping):
                return _parsed_fields(cls, value, frame)
            if isinstance(value, (list, tuple)):
                return cls._parse_loose(value, None, None, None, {})
        except ValidationError as error:
            raise PydanticCustomError("record", "{problems}", {"problems": str(error)}) from None
        raise PydanticCustomError("record_type", f"Input should be a {cls.__name__}, or its fields")

    def serialise(record: Any) -> Any:
        names = {"names": list(record._names)} if record._names else {}
        outer = {"batch_size": list(record._batch), **names}
        return {key: outer[key] for key in outer if key in frame} | loosened(record)

    frame = {"batch_size", "names"} - cls._schema.fields.keys()
    shown = _Shown(core, handler).record(cls._schema, ())
    extras = {
        "batch_size": core.list_schema(core.int_schema(ge=0)),
        "names": core.list_schema(core.nullable_schema(core.str_schema())),
    }
    shown["fields"] |= {
        key: core.typed_dict_field(extras[key], required=False) for key in sorted(frame)
    }
    return core.no_info_plain_validator_function(
        validate,
        json_schema_input_schema=shown,
        serialization=core.plain_serializer_function_ser_schema(serialise, when_used="json"),
    )


def _parsed_fields(cls: Any, value: Mapping[Any, Any], frame: set[str]) -> Any:
    outer = {key: value.get(key) for key in frame}
    fields = {key: item for key, item in value.items() if key not in frame}
    if not isinstance(outer.get("names"), (list, tuple, type(None))):
        raise mismatch("names in a list", brief(outer["names"]))
    for key in fields:
        if not isinstance(key, (str, tuple)):
            raise mismatch("a field's name", brief(key))
    return cls._parse_loose(fields, outer.get("batch_size"), None, outer.get("names"), {})


def _limits(spec: TensorSpec) -> dict[str, Any]:
    return spec.constraints.to_dict() if spec.constraints else {}


def _shared_limits(spec: TensorSpec) -> dict[str, Any]:
    return {name: limit for name, limit in _limits(spec).items() if not shape_of(limit)}


class _Shown:
    """The schema of a record's JSON, for documentation. It cannot tie sizes across fields."""

    def __init__(self, core: Any, handler: Any) -> None:
        self._core = core
        self._handler = handler

    def record(self, schema: Schema | None, enclosing: tuple[Schema, ...]) -> Any:
        core = self._core
        if schema is None or schema in enclosing:
            return core.dict_schema()
        fields = {
            key: core.typed_dict_field(
                self._field(field, (*enclosing, schema)), required=field.required
            )
            for key, field in schema.fields.items()
        }
        return core.typed_dict_schema(fields, extra_behavior="forbid")

    def _field(self, field: Field, enclosing: tuple[Schema, ...]) -> Any:
        core, spec = self._core, field.spec
        if isinstance(spec, RecordSpec):
            return self.record(spec.cls._schema, enclosing)
        if not isinstance(spec, TensorSpec):
            row, rank = self._handler.generate_schema(spec.facts()["type"]), 0
        elif rank_of(spec.shape) is None:
            return core.union_schema([self._number(spec, _shared_limits(spec)), core.list_schema()])
        else:
            row, rank = self._array(spec, spec.shape or (), _limits(spec)), len(spec.shape or ())
        if not spec.is_batched:
            return row
        deeper = core.any_schema()
        for _ in range(rank + 3):
            deeper = core.list_schema(deeper)
        rows = core.list_schema(row)
        return core.union_schema([rows, row, core.list_schema(rows), deeper])

    def _array(self, spec: TensorSpec, dims: Dims, limits: dict[str, Any]) -> Any:
        if not dims:
            return self._number(spec, limits)
        spanning = {k: bound for k, bound in limits.items() if len(shape_of(bound)) == len(dims)}
        items = [
            self._array(
                spec, dims[1:], limits | {k: number_at(b, (at,)) for k, b in spanning.items()}
            )
            for at in range(max(map(len, spanning.values()), default=1))
        ]
        if len(items) > 1:
            return self._core.tuple_schema(items)
        size = dims[0] if isinstance(dims[0], int) else None
        return self._core.list_schema(items[0], min_length=size, max_length=size)

    def _number(self, spec: TensorSpec, limits: dict[str, Any]) -> Any:
        core = self._core
        dtype = spec.dtype.default if isinstance(spec.dtype, Family) else spec.dtype
        bounds = {k: limit for k, limit in limits.items() if k in ORDERED and abs(limit) < math.inf}
        if dtype is torch.bool:
            return core.bool_schema()
        if dtype is not None and not dtype.is_floating_point:
            return core.int_schema(**{k: v for k, v in bounds.items() if isinstance(v, int)})
        others = (
            [] if limits.get("finite") else [core.literal_schema(["NaN", "Infinity", "-Infinity"])]
        )
        return core.union_schema(
            [core.float_schema(**bounds), *others, *[core.bool_schema()] * (dtype is None)]
        )
