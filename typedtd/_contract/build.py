"""A record class from a schema's data, without importing or running anybody's code."""

from __future__ import annotations

import dataclasses
import enum
import functools
import keyword
import operator
import types
from typing import Annotated, Any, Literal, NamedTuple

from torch import Tensor
from typing_extensions import NotRequired, TypedDict

from .._base.dtypes import BY_NAME, Complex, Floating, Integer
from .._base.errors import brief
from .._base.shapes import is_ragged, parse_dims
from .._leaves import MetaData, NonTensor
from .._record import Record
from .._schema import UNSET, Finite, OneHot, Options, Unbatched, fill
from .._schema.bounds import ORDERED, to_bound
from .._typed.builder import RecordMeta
from .._values.bounds import bound_marker
from .._values.codec import decode
from .._values.typedata import NAMED

DTYPES: dict[str, Any] = {**BY_NAME, "Floating": Floating, "Integer": Integer, "Complex": Complex}
MARKERS = {"finite": Finite, "one_hot": OneHot}
PLAIN = ("TensorDict", "TensorCollection")
OPTIONS = ("version", "frozen", "shadow", "check_values")


def identifier(name: Any) -> str:
    """A name that will stand in source code."""
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"{brief(name)} is not an identifier")
    return name


def _unavailable(*arguments: Any) -> Any:
    raise NotImplementedError("a snapshot does not hold this function")


def build_class(schema: dict[str, Any], *, exact: bool = False) -> type[Any]:
    """A class that checks what the schema says, and has no validators.

    Unless `exact`, `merge` is dropped, and a field whose default is not held becomes optional.
    """
    return _Builder(exact).record(schema)  # type: ignore[no-any-return]


def build_type(data: Any) -> Any:
    """The annotation that a type's data stands for."""
    return _Builder(False)._type(data)


class _Builder:
    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._classes: dict[str, Any] = {}

    def record(self, schema: dict[str, Any]) -> Any:
        name = identifier(schema["name"])
        for validator in schema["validators"]:
            identifier(validator)
        annotations, body = {}, {"__module__": __name__}
        for field in schema["fields"]:
            hint = self._hint(field, name)
            default, factory = self._default(field.get("default"), field.get("type"))
            lost = factory is _unavailable and not self._exact
            if field.get("optional") or lost:
                hint = NotRequired[hint]
            merge = _unavailable if field.get("merges") and self._exact else None
            key, was = field.get("key", field["name"]), tuple(field.get("was", ()))
            keys_are_text = all(isinstance(text, str) for text in (key, *was))
            if field["name"] in annotations or not keys_are_text:
                shown = brief(field["name"])
                raise ValueError(f"the field {shown} is repeated, or has a wrong key")
            annotations[identifier(field["name"])] = hint
            body[field["name"]] = Options(default, None if lost else factory, key, merge, was)  # type: ignore[assignment]
        options = {option: schema[option] for option in OPTIONS}
        return RecordMeta(
            name, (Record._classes.typed,), {**body, "__annotations__": annotations}, **options
        )

    def _hint(self, field: dict[str, Any], owner: str) -> Any:
        kind, shape = field["kind"], field.get("shape")
        dims = () if shape is None else parse_dims(shape)
        extras: list[Any] = [] if shape is None else [shape]
        if kind in ("metadata", "rows"):
            wrapper: Any = MetaData if kind == "metadata" else NonTensor
            return wrapper[self._type(field["type"])]
        core: Any
        if kind == "record":
            name = identifier(field["type"])
            if "schema" in field:
                core = self.record(field["schema"])
            else:  # its own class, as a forward reference; one further out is left unchecked
                core = (
                    name
                    if name == owner
                    else Record._classes.plain
                    if name == "TensorDict"
                    else Record._classes.collection
                )
        elif kind in (["ragged"] if any(map(is_ragged, dims)) else ["tensor", "unbatched"]):
            core = Tensor
            extras += [DTYPES[field["dtype"]]] if "dtype" in field else []
            extras += [Unbatched] * (kind == "unbatched") + _constraints(field)
        else:
            raise ValueError(f"the field {brief(field['name'])} cannot be of kind {brief(kind)}")
        return Annotated[(core, *extras)] if extras else core

    def _default(self, default: Any, type_data: Any) -> tuple[Any, Any]:
        """The default and its factory."""
        if default is None:
            return UNSET, None
        if "fill" in default:
            return fill(decode(default["fill"], {})), None
        if "value" in default:
            value = decode(default["value"], {})
            return (UNSET, type(value)) if is_empty_container(value) else (value, None)
        if "member" in default and (owner := enum_in(type_data, default["member"])):
            return self._type(owner)[default["member"]], None
        return UNSET, _unavailable

    def _type(self, data: Any) -> Any:
        if isinstance(data, str):
            return NAMED[data]
        if "of" in data:
            args = tuple(map(self._type, data["args"]))
            if data["of"] == "union":
                return functools.reduce(operator.or_, args)
            return NAMED[data["of"]][args]
        if "literal" in data:
            if not all(
                value is None or type(value) in (bool, int, str) for value in data["literal"]
            ):
                raise ValueError(f"{brief(data['literal'])} are not literals")
            return Literal[tuple(data["literal"])]
        if "bounded" in data:
            inner, limits = self._type(data["bounded"]), _constraints(data)
            return Annotated[(inner, *limits)] if limits else inner
        if "enum" in data or "class" in data:
            key = repr(data)
            if key not in self._classes:
                self._classes[key] = self._class(data)
            return self._classes[key]
        if "opaque" not in data:
            raise ValueError(f"{brief(data)} is not a type")
        return Any

    def _class(self, data: dict[str, Any]) -> Any:
        if "enum" in data:
            members = {identifier(m["name"]): decode(m["value"], {}) for m in data["members"]}
            return enum.Enum(identifier(data["enum"]), members)
        name, form, fields = identifier(data["class"]), data["form"], data["fields"]
        hints = {field["name"]: self._type(field["type"]) for field in fields}
        if form == "typeddict":
            hints |= {f["name"]: NotRequired[hints[f["name"]]] for f in fields if f.get("optional")}
            return TypedDict(name, hints)  # type: ignore[operator]
        defaults = {
            identifier(f["name"]): self._default(f.get("default"), f["type"]) for f in fields
        }
        if form == "namedtuple":
            body = {
                f: make() if make and make is not _unavailable else value
                for f, (value, make) in defaults.items()
            }
            body = {field: value for field, value in body.items() if value is not UNSET}
            body |= {"__annotations__": hints, "__module__": __name__}
            return types.new_class(name, (NamedTuple,), {}, lambda space: space.update(body))
        options = {field: _field_options(*default) for field, default in defaults.items()}
        if form == "dataclass":
            specs = [(field, hints[field], dataclasses.field(**options[field])) for field in hints]
            return dataclasses.make_dataclass(name, specs, kw_only=True)
        if form != "model":
            raise ValueError(f"{brief(form)} is not a form of class")
        import pydantic

        declared: dict[str, Any] = {
            field: (hints[field], pydantic.Field(**options[field])) for field in hints
        }
        config = pydantic.ConfigDict(arbitrary_types_allowed=True)
        return pydantic.create_model(name, __config__=config, **declared)


def _field_options(default: Any, factory: Any) -> dict[str, Any]:
    if factory:
        return {"default_factory": factory}
    return {} if default is UNSET else {"default": default}


def is_empty_container(value: Any) -> bool:
    """Whether a default is one that its class makes anew, as `default_factory=list` does."""
    return isinstance(value, (list, dict, set)) and not value


def _constraints(data: dict[str, Any]) -> list[Any]:
    made = []
    for name, limit in data.get("constraints", {}).items():
        bound = bound_in(limit)
        if isinstance(bound, tuple) and ("bounded" in data or name not in ORDERED):
            raise ValueError(f"the bound {brief(limit)} is not a number")
        made.append(MARKERS[name] if name in MARKERS else bound_marker(name, bound))
    return made


def bound_in(data: Any) -> Any:
    """The number, or the nested tuples, that a constraint's data stands for."""
    try:
        return to_bound(decode(data, {}))
    except ValueError:
        raise ValueError(
            f"the bound {brief(data)} is not a number, or a regular array of numbers"
        ) from None


def enum_in(data: Any, member: str) -> Any:
    """The data of the enum, alone or in a union, that has a member of this name."""
    if not isinstance(data, dict):
        return None
    if any(item["name"] == member for item in data.get("members", ())):
        return data
    return next(filter(None, (enum_in(arg, member) for arg in data.get("args", ()))), None)
