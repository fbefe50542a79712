"""A record class as the type of a pydantic field."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._base.errors import ValidationError, brief, mismatch
from .._leaves import is_mapping
from .loose import loosened


def core_schema(cls: Any, handler: Any) -> Any:
    """Instances are validated, and all else is parsed. JSON holds the fields and batch size."""
    from pydantic_core import PydanticCustomError
    from pydantic_core import core_schema as core

    from .json_schema import JsonShapes

    def validate(value: Any) -> Any:
        try:
            if isinstance(value, cls):
                return value._validate_deeply()
            if is_mapping(value):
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
    shown = JsonShapes(handler).record(cls, None)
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
