"""The declared type of a metadata or per-row field. pydantic is imported on first need."""

from __future__ import annotations

import functools
import re
import types
import typing
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

from .._base.errors import Fault, SchemaError, ValidationError, brief, mismatch
from .._base.torch import is_compiling
from . import json, nanoseconds
from .codec import Unstorable, decode, encode
from .equality import same_value

if TYPE_CHECKING:
    from pydantic import TypeAdapter
    from pydantic_core import SchemaValidator


UNIONS: tuple[object, ...] = (Union, types.UnionType)
_BUILTINS = (str, int, float, bool, bytes, type(None))
_NUMBERS = ("int", "float", "bool", "complex", "fraction", "enum")
_TIMES = ("date", "time", "datetime", "timedelta")
_GUARD = r"function-before\[guard\(\), (.*?)\]"
"""How pydantic names a member of a union that `_guarding_times` has wrapped."""


class ValueType:
    """Checks, converts and stores the values of one type annotation."""

    def __init__(self, hint: Any) -> None:
        self.hint = hint
        self.name: str = type_name(hint)
        members = get_args(hint) if get_origin(hint) in UNIONS else (hint,)
        self.builtins: tuple[type, ...] = tuple(cls for cls in _BUILTINS if cls in members)
        """Classes whose exact instances fit without asking pydantic."""
        self._outer = _outer_classes(hint)
        self.is_integer: bool = set(self._outer) - {type(None)} == {int}

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ValueType) and bool(self.hint == other.hint)

    def __hash__(self) -> int:
        return hash(self.name)

    def __getstate__(self) -> dict[str, Any]:
        """Without the validators that hold closures, which are built again on need."""
        return {k: v for k, v in vars(self).items() if k not in ("_keeper", "_converter")}

    def check(self, value: Any) -> None:
        """Raise unless the value is of this type as it stands."""
        if type(value) in self.builtins or self.hint is Any:
            return
        if not is_compiling():
            self._validate(self._checker, value, strict=True)
        elif not isinstance(value, self._outer):
            raise mismatch(self.name, type(value).__name__)

    def convert(self, value: Any) -> Any:
        """The value as this type; the same object when it already is."""
        if type(value) in self.builtins or self.hint is Any:
            return value
        if self._is_converted(value) and not self._may_stand_for_model(value):
            return value
        if type(value) is str and (exact := nanoseconds.parsed(value, self._outer)) is not None:
            return exact
        return self._validate(self._converter, value, strict=False)

    def accepts(self, value: Any) -> bool:
        """Whether `check` passes."""
        try:
            self.check(value)
        except ValidationError:
            return False
        return True

    def store(self, value: Any) -> Any:
        """The value as JSON data. Raises unless `restore` would give it back as it is."""
        if type(value) in _BUILTINS:
            return encode(value)
        try:
            data = self._encode(value)
        except Unstorable as error:
            raise mismatch("a value that can be stored", brief(value), f"Why: {error}") from None
        if not same_value(self.restore(data), value, exact=True):
            hint = (
                f"Declare its class, as in MetaData[{type(value).__qualname__}](value)"
                if self.hint is Any
                else f"Make {self.name} name the exact class of each part of it"
            )
            raise mismatch("a value that loads back unchanged", brief(value), hint)
        return data

    def restore(self, data: Any) -> Any:
        """The value that `store` wrote. One that no longer fits is left for `check` to report."""
        if self.hint is Any or type(data) in self.builtins:
            return decode(data, {})
        value = decode(data, self.classes)
        if self.accepts(value):
            return value
        # A class that was renamed or gained a default: strict JSON mode rebuilds structure
        # (an object as a dataclass, a string as an enum) and still refuses "3" for an int.
        try:
            text = json.dumps([decode(data, {})])
            return self._restorer.validate_json(text, strict=True, by_name=True)[0]
        except (TypeError, ValueError):
            return value

    def loosen(self, value: Any) -> Any:
        """The value as untagged JSON data. Raises unless `convert` would give it back."""
        if type(value) in (str, int, bool, type(None)):
            return value
        try:
            data = (
                nanoseconds.spelled(value, self._outer)
                or json.loads(self._adapter.dump_json((value,), warnings=False))[0]
            )
            if same_value(self.convert(data), value):
                return data
        except (TypeError, ValueError):
            pass
        raise mismatch("a value that plain JSON can hold", brief(value), "Use a safetensors file")

    def _is_converted(self, value: Any) -> bool:
        if is_compiling():
            return self.accepts(value)
        return self._keeper.isinstance_python((value,), strict=True, by_name=True)

    def _may_stand_for_model(self, value: Any) -> bool:
        """pydantic's strictest check takes a dict for a model, which `convert` has to build."""
        if not isinstance(value, (dict, list, tuple)):
            return False
        return any(hasattr(cls, "__pydantic_fields__") for cls in self.classes.values())

    def _encode(self, value: Any) -> Any:
        try:
            return encode(value)
        except Unstorable as error:
            try:  # URLs, addresses, patterns: types that only pydantic can spell
                return encode(json.loads(self._adapter.dump_json((value,), warnings=False))[0])
            except (TypeError, ValueError):
                raise error from None

    def _validate(self, validator: SchemaValidator, value: Any, *, strict: bool) -> Any:
        from pydantic_core import ValidationError as PydanticError

        try:
            return validator.validate_python((value,), strict=strict, by_name=True)[0]
        except PydanticError as error:
            details = error.errors(include_url=False)
        if get_origin(self.hint) in UNIONS:  # one complaint per member says less than one in all
            raise mismatch(self.name, _typed_brief(value))
        raise ValidationError([self._make_fault(detail) for detail in details])

    def _make_fault(self, detail: Any) -> Fault:
        path = tuple(re.sub(_GUARD, r"\1", str(key)) for key in detail["loc"][1:])
        found = "nothing" if detail["type"].startswith("missing") else _typed_brief(detail["input"])
        message = detail["msg"]
        if not path:
            return Fault((), self.name, found, "" if self.builtins else message)
        if message.startswith("Input should be "):
            return Fault(path, message.removeprefix("Input should be "), found)
        return Fault(path, f"a valid part of {self.name}", found, message)

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        import pydantic

        # The tuple lets one configuration reach dataclasses and TypedDicts at the top level too.
        wrapped: Any = types.GenericAlias(tuple, (self.hint,))
        config = pydantic.ConfigDict(arbitrary_types_allowed=True, ser_json_inf_nan="constants")
        try:
            adapter = pydantic.TypeAdapter(wrapped, config=config)
            adapter.rebuild(raise_errors=True)
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
            raise SchemaError(f"pydantic cannot check {self.name}: {error.message}") from None
        return adapter

    @functools.cached_property
    def _checker(self) -> SchemaValidator:
        return self._make_validator(_revalidating)

    @functools.cached_property
    def _keeper(self) -> SchemaValidator:
        return self._make_validator(_revalidating, _only_floats)

    @functools.cached_property
    def _converter(self) -> SchemaValidator:
        return self._make_validator(_keeping_every_key, _guarding_times)

    @functools.cached_property
    def _restorer(self) -> SchemaValidator:
        return self._make_validator(_keeping_every_key)

    def _make_validator(self, *edits: Callable[[dict[str, Any]], None]) -> SchemaValidator:
        from pydantic_core import SchemaValidator

        edits += (_without_own_validator,)
        return SchemaValidator(functools.reduce(_edited, edits, self._adapter.core_schema))

    @functools.cached_property
    def classes(self) -> dict[str, type]:
        """The classes that this type names, by name: the only ones that loading builds."""
        return {cls.__qualname__: cls for cls in _classes_in(self._adapter.core_schema)}


def _typed_brief(value: Any) -> str:
    text, name = brief(value), type(value).__name__
    return text if value is None or name.lower() in text.lower() else f"{name} {text}"


def _edited(node: Any, edit: Callable[[dict[str, Any]], None]) -> Any:
    """A copy of a pydantic core schema, with `edit` applied to each of its nodes."""
    if type(node) in (list, tuple):
        return type(node)(_edited(item, edit) for item in node)
    if not isinstance(node, dict):
        return node
    is_default = node.get("type") == "default"
    copy = {k: v if is_default and k == "default" else _edited(v, edit) for k, v in node.items()}
    edit(copy)
    return copy


class _StandIn(type):
    """A class that makes and recognises the instances of another."""

    real: type

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return cls.real(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.real)


def _without_own_validator(node: dict[str, Any]) -> None:
    """pydantic reuses the validator that it finds on a class, which would ignore the edits."""
    if node.get("type") in ("model", "dataclass") and hasattr(node["cls"], "__pydantic_fields__"):
        real = node["cls"]
        body = {"real": real, "__new__": lambda _: real.__new__(real)}
        node["cls"] = _StandIn(real.__name__, (), body)


def _revalidating(node: dict[str, Any]) -> None:
    """Look inside instances, whose attributes may never have been checked, without their hooks."""
    kind = node.get("type")
    if kind in ("model", "dataclass"):
        node["revalidate_instances"] = "always"
        node.pop("post_init", None)
    elif kind == "dataclass-args":
        fields = [field for field in node["fields"] if not field.get("init_only")]
        node.update(fields=[{**field, "init": True} for field in fields], collect_init_only=False)
    elif kind == "typed-dict":
        _keeping_every_key(node)


def _keeping_every_key(node: dict[str, Any]) -> None:
    """Refuse the unknown keys that pydantic would drop."""
    if node.get("type") in ("model", "dataclass", "typed-dict"):
        config = node.setdefault("config", {})
        if "allow" not in (config.get("extra_fields_behavior"), node.get("extra_behavior")):
            config["extra_fields_behavior"] = "forbid"
            node.pop("extra_behavior", None)


def _only_floats(node: dict[str, Any]) -> None:
    """Even when strict, pydantic takes a Decimal or one of NumPy's times for a float."""

    def other(value: Any) -> Any:
        if isinstance(value, (Decimal, *nanoseconds.NUMPY_TIMES)):
            raise ValueError("not a float")
        return value

    if node.get("type") == "float":
        usual = {"type": "is-instance", "cls": (float, int)}
        rest = {"type": "function-plain", "function": {"type": "no-info", "function": other}}
        either = {"type": "union", "choices": [usual, rest], "mode": "left_to_right"}
        inner = _emptied(node)
        node.update(type="chain", steps=[either, inner])


def _guarding_times(node: dict[str, Any]) -> None:
    """pydantic takes NumPy's times for numbers, and numbers for seconds."""
    kind: Any = node.get("type")

    def guard(value: Any) -> Any:
        return nanoseconds.exactly(value, kind)

    if kind in _NUMBERS or kind in _TIMES:
        inner, function = _emptied(node), {"type": "no-info", "function": guard}
        node.update(type="function-before", function=function, schema=inner)


def _emptied(node: dict[str, Any]) -> dict[str, Any]:
    """Move out all of a node but the name that others know it by."""
    return {key: node.pop(key) for key in list(node) if key != "ref"}


def _classes_in(node: Any) -> Iterator[type]:
    if isinstance(node, type):
        yield node
    elif isinstance(node, (dict, list, tuple)):
        for item in node.values() if isinstance(node, dict) else node:
            yield from _classes_in(item)
    elif hasattr(type(node), "__members__"):  # an enum member in a Literal
        yield type(node)


def _outer_classes(hint: Any) -> tuple[type, ...]:
    """What `isinstance` can tell of a type without looking inside the value."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _outer_classes(args[0])
    if origin in UNIONS:
        return tuple(cls for member in args for cls in _outer_classes(member))
    if origin is Literal:
        return tuple(type(value) for value in args)
    cls = origin or hint
    if cls is Any or not isinstance(cls, type) or getattr(cls, "_is_protocol", False):
        return (object,)
    if issubclass(cls, dict):  # a TypedDict refuses isinstance
        return (dict,)
    return (float, int) if cls is float else (cls,)


def type_name(hint: Any) -> str:
    """An annotation as it is written, without module prefixes."""
    origin, args = get_origin(hint), get_args(hint)
    if hint is None or hint is type(None):
        return "None"
    if hint is Ellipsis:
        return "..."
    if origin in UNIONS:
        return " | ".join(map(type_name, args))
    if origin is Annotated:
        return f"Annotated[{type_name(args[0])}, {', '.join(map(repr, args[1:]))}]"
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, args))}]"
    if origin is not None and args:
        return f"{type_name(origin)}[{', '.join(map(type_name, args))}]"
    if isinstance(hint, typing.TypeVar) or hasattr(hint, "__name__"):
        return str(hint.__name__)
    return repr(hint).removeprefix("typing.")


def value_type(hint: Any) -> ValueType:
    """The checker of an annotation, shared between its uses where the annotation is hashable."""
    try:
        hash(hint)
    except TypeError:
        return ValueType(hint)
    return _shared(hint, repr(hint))


# The spelling is part of the key because `int | str` equals `str | int`.
_shared: Callable[[Any, str], ValueType] = functools.lru_cache(1024)(
    lambda hint, _: ValueType(hint)
)


ANY = value_type(Any)
