"""The metaclass that turns a class body into a schema and its generated code."""

from __future__ import annotations

import copyreg
import inspect
import keyword
import operator
import threading
import unicodedata
from abc import ABCMeta
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from torch import Tensor
from typing_extensions import dataclass_transform

from .._base.errors import SchemaError, brief, plural, suggest
from .._base.reserved import name_problem
from .._base.torch import is_compiling, run_while_tracing
from .._schema import UNSET, Field, Fill, Options, Schema, field, is_validator, parse_field
from .._schema.annotations import open_parameters, substitute
from .._values.types import type_name
from .codegen import Generated
from .namespace import Namespace, is_class_variable, own_annotations

OPTIONS: dict[str, Any] = {"frozen": False, "shadow": False, "check_values": False, "version": 1}
CONVENTIONS = dict.fromkeys(["autocast", "nocast", "tensor_only", "kw_only"], False)
"""The further options of a `TensorClass`."""

_GENERATED = {
    "__init__": "Put your code in __post_init__, or in a classmethod that calls the constructor",
    "__new__": "Put your code in a classmethod that calls the constructor",
    "__setattr__": "Use constraints with check_values=True, a @validator or a property",
}
_building = threading.RLock()


class _Declared(NamedTuple):
    """A field as a class body gives it."""

    annotation: Any
    default: Any
    typevars: dict[Any, Any]


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(field,))
class RecordMeta(ABCMeta):
    """Builds a typed record class when it is defined, or at first use if it names a later class."""

    _options: dict[str, Any]
    _body: dict[str, Any]
    _lenient: bool
    """Whether it is a `TensorClass`."""
    _declared: dict[str, _Declared]
    """The fields of the class's own body."""
    _namespace: Namespace | None
    """Kept until every annotation has been evaluated."""
    _subclasses: list[tuple[tuple[Any, ...], RecordMeta]]
    """Those that subscripts have made."""
    _recipe: tuple[Any, tuple[Any, ...]]
    """A function and its arguments that give a class which has no name in its module."""
    _origin: RecordMeta
    _arguments: tuple[Any, ...]
    __parameters__: tuple[Any, ...]
    __dataclass_transform__: ClassVar[dict[str, Any]]

    def __new__(
        mcs, name: str, bases: tuple[type, ...], body: dict[str, Any], /, **keywords: Any
    ) -> RecordMeta:
        known = (
            OPTIONS | CONVENTIONS if any(getattr(b, "_lenient", False) for b in bases) else OPTIONS
        )
        options = {option: keywords.pop(option) for option in known if option in keywords}
        _check_keywords(name, bases, options, keywords, known)
        cls = super().__new__(mcs, name, bases, {"__slots__": (), **body}, **keywords)
        cls._options, cls._subclasses, cls._body = options, [], body
        if not vars(cls).get("__parameters__"):
            cls.__parameters__ = _free_parameters(body.get("_arguments", bases))
        annotations = own_annotations(cls)
        cls._declared = {
            name: _Declared(annotation, body.get(name, UNSET), {})
            for name, annotation in annotations.items()
        }
        if any(isinstance(base, RecordMeta) for base in bases):
            _check_body(cls, body)
        usable = {
            k: v
            for k, v in body.items()
            if k not in annotations and not inspect.isroutine(v) and not isinstance(v, property)
        }
        cls._namespace = Namespace(cls, usable)
        try:
            _build(cls)
        except _Undefined:
            _defer(cls)
        return cls

    if not TYPE_CHECKING:

        def __getitem__(cls, arguments):
            return _subscripted(cls, arguments if isinstance(arguments, tuple) else (arguments,))


class _Undefined(Exception):  # noqa: N818
    """An annotation names something that is not defined yet."""


def _option(cls: RecordMeta, name: str) -> Any:
    for owner in cls.__mro__:
        if isinstance(owner, RecordMeta) and name in vars(owner).get("_options", ()):
            return vars(owner)["_options"][name]
    return (OPTIONS | CONVENTIONS)[name]


def _check_keywords(
    name: str,
    bases: tuple[type, ...],
    options: dict[str, Any],
    others: dict[str, Any],
    known: dict[str, Any],
) -> None:
    for option, value in options.items():
        if type(value) is not type(known[option]) or (option == "version" and value < 1):
            wanted = "an integer from 1 up" if option == "version" else "True or False"
            raise SchemaError(f"{name}: the option {option} is {wanted}, not {brief(value)}")
    hooked = any(
        "__init_subclass__" in vars(owner)
        for base in bases
        for owner in base.__mro__
        if owner.__module__.partition(".")[0] not in ("typedtd", "typing", "builtins")
    )
    for other in () if hooked else others:
        hint = suggest(other, known) or f"The options are {', '.join(known)}"
        raise SchemaError(f"{name}: there is no class option {other!r}. {hint}")


def _check_body(cls: RecordMeta, body: dict[str, Any]) -> None:
    mixins = [
        owner
        for owner in cls.__mro__
        if not isinstance(owner, RecordMeta)
        and owner.__module__.partition(".")[0] not in ("typedtd", "typing", "builtins", "abc")
    ]
    for method, remedy in _GENERATED.items():
        for owner, members in [(cls, body), *[(mixin, vars(mixin)) for mixin in mixins]]:
            if method in members:
                raise SchemaError(
                    f"{owner.__name__} defines {method}, which would skip a record's checks. "
                    + remedy
                )
    for owner, members in [(cls, body), *[(mixin, vars(mixin)) for mixin in mixins]]:
        for name in members if owner.__module__.partition(".")[0] != "typedtd" else ():
            if name[0] == "_" and name[-1] != "_" and _is_private_method(cls, name):
                raise SchemaError(
                    f"{owner.__name__}.{name} would replace a method that every record needs. "
                    "Give it another name"
                )
    for name, declared in cls._declared.items():
        problem = name_problem(name, shadow=_option(cls, "shadow"))
        if (
            not name.isidentifier()
            or keyword.iskeyword(name)
            or unicodedata.normalize("NFKC", name) != name
        ):
            problem = "a field's name must be an identifier. Give other text to field(key=...)"
        elif (
            inspect.isfunction(declared.default)
            and declared.default.__qualname__ == f"{cls.__qualname__}.{name}"
        ) or isinstance(declared.default, property):
            problem = "it is both a field and a method. Rename one"
        if problem:
            raise SchemaError(f"{cls.__name__}.{name}: {problem}")
    inherited = {name for owner in cls.__mro__ for name in vars(owner).get("_declared", ())}
    for name, value in body.items():
        if name not in cls._declared and (name in inherited or isinstance(value, (Options, Fill))):
            raise SchemaError(
                f"{cls.__name__}.{name}: a field needs an annotation. Write `{name}: ... = ...`"
            )


def _is_private_method(cls: type, name: str) -> bool:
    """Whether the library's own classes have a method or a property of this name."""
    ours = [
        vars(owner).get(name)
        for owner in cls.__mro__
        if not isinstance(owner, RecordMeta) and owner.__module__.partition(".")[0] == "typedtd"
    ]
    return any(inspect.isroutine(found) or isinstance(found, property) for found in ours)


def _evaluate(cls: RecordMeta) -> None:
    """Evaluate a class's own annotations. Whichever can be is checked now, and the rest later."""
    if cls._namespace is None:
        return
    evaluated, undefined = {}, None
    for name, declared in cls._declared.items():
        try:
            evaluated[name] = declared._replace(
                annotation=cls._namespace.evaluate(declared.annotation)
            )
        except NameError as error:
            undefined = undefined or (
                f"{cls.__name__}.{name}: {error}. Define or import it before {cls.__name__} is "
                "first used, and not only under TYPE_CHECKING"
            )
        except Exception as error:
            raise SchemaError(
                f"{cls.__name__}.{name}: {brief(declared.annotation)} is not a valid annotation "
                f'({error}). A tensor is written Annotated[Tensor, dtype, "shape"]'
            ) from error
    evaluated = {name: d for name, d in evaluated.items() if not is_class_variable(d.annotation)}
    if undefined:
        for name, declared in evaluated.items():
            parse_field(cls.__name__, name, *declared, lenient=cls._lenient)
        raise _Undefined(undefined)
    if "_origin" in vars(cls):
        given = dict(zip(cls._origin.__parameters__, cls._arguments, strict=True))
        for name, declared in _all_declared(cls._origin).items():
            inherited = {old: substitute(new, given) for old, new in declared.typevars.items()}
            evaluated[name] = declared._replace(typevars=given | inherited)
    cls._declared, cls._namespace = evaluated, None


def _all_declared(cls: RecordMeta) -> dict[str, _Declared]:
    """The fields of a class and of its bases, those of the bases first."""
    merged: dict[str, _Declared] = {}
    for owner in reversed(cls.__mro__):
        if isinstance(owner, RecordMeta):
            _evaluate(owner)
            merged.update(owner._declared)
    return merged


def _build(cls: Any) -> None:
    fields = [
        parse_field(cls.__name__, name, *declared, lenient=cls._lenient)
        for name, declared in _all_declared(cls).items()
    ]
    _check_conventions(cls, fields)
    owners = [
        owner
        for owner in cls.__mro__
        if isinstance(owner, RecordMeta) or owner.__module__.partition(".")[0] != "typedtd"
    ]
    members = [item for owner in reversed(owners) for item in vars(owner).items()]
    validators = tuple(dict.fromkeys(name for name, member in members if is_validator(member)))
    options = {name: _option(cls, name) for name in OPTIONS}
    options |= {"autocast": _option(cls, "autocast"), "lenient": cls._lenient}
    schema = Schema(cls.__name__, fields, validators, _migrations(cls, members), **options)
    positional = cls._lenient and not _option(cls, "kw_only")
    has_hook, lazy = hasattr(cls, "__post_init__"), hasattr(cls, "_dense_class")
    code = Generated(schema, cls.__qualname__, has_hook=has_hook, positional=positional, lazy=lazy)
    cls._setters = {}
    for declared in schema.fields.values():
        accessor = code.accessor(declared)
        setattr(cls, declared.name, accessor)
        cls._setters[declared.name] = accessor.fset
    cls._fits = staticmethod(code.fits)
    cls._bare = None if schema.check_values else Tensor
    cls._init = code.init
    # Dynamo guards on the one that it has entered, and a lazy stack is made of records.
    if not (lazy or (is_compiling() and "__init__" in vars(cls))):
        cls.__init__ = code.init
    cls._schema = schema


def _check_conventions(cls: Any, fields: list[Field]) -> None:
    if _option(cls, "autocast") and _option(cls, "nocast"):
        raise SchemaError(f"{cls.__name__} has both autocast and nocast. Keep one")
    for declared in fields if _option(cls, "tensor_only") else ():
        if declared.spec.kind in ("metadata", "rows"):
            raise SchemaError(f"{cls.__name__}.{declared.name}: the class is tensor_only")


def _migrations(cls: Any, members: list[tuple[str, Any]]) -> dict[int, Any]:
    found: dict[int, Any] = {}
    for name, member in dict(members).items():
        function = getattr(member, "__func__", None) if isinstance(member, staticmethod) else None
        function = getattr(function, "__func__", function)  # under a second @staticmethod
        old = getattr(function, "_migrates_from", None)
        if old is None:
            continue
        if old >= _option(cls, "version"):
            raise SchemaError(
                f"{cls.__name__}.{name} migrates from version {old}. Pass version={old + 1}"
            )
        if found.setdefault(old, function) is not function:
            raise SchemaError(f"{cls.__name__} has two migrations from version {old}. Keep one")
    return found


class _Pending:
    """Stands for an attribute of a class that is built when the attribute is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, record: object, cls: Any) -> Any:
        _complete(cls)
        return getattr(cls, self._name) if self._name == "_schema" else None


@run_while_tracing
def _complete(cls: Any) -> None:
    with _building:
        if isinstance(vars(cls)["_schema"], _Pending):
            try:
                _build(cls)
            except _Undefined as error:
                raise SchemaError(str(error)) from None


def _defer(cls: Any) -> None:
    def __init__(self: Any, /, *given: Any, **values: Any) -> None:  # noqa: N807
        _complete(cls)
        cls._init(self, *given, **values)

    cls.__init__ = __init__
    cls._schema, cls.__signature__ = _Pending("_schema"), _Pending("__signature__")


def _subscripted(cls: Any, arguments: tuple[Any, ...]) -> RecordMeta:
    """`TypedTensorDict["frozen"]` or `Box[int]`: a subclass, made once."""
    parameters = getattr(cls, "__parameters__", ())
    if arguments == parameters and "_origin" in vars(cls):
        return cls  # type: ignore[no-any-return]
    body: dict[str, Any] = {
        "__module__": cls.__module__,
        "_recipe": (operator.getitem, (cls, arguments)),
    }
    options = {}
    if not parameters and all(isinstance(argument, str) for argument in arguments):
        options = dict.fromkeys(arguments, True)
    elif len(arguments) != len(parameters):
        raise TypeError(
            f"{cls.__name__} takes {plural(len(parameters), 'type argument')}, not {len(arguments)}"
        )
    elif "_origin" in vars(cls):
        given = dict(zip(parameters, arguments, strict=True))
        return _subscripted(cls._origin, tuple(substitute(old, given) for old in cls._arguments))
    else:
        body |= {"_origin": cls, "_arguments": arguments}
    with _building:
        for known, made in cls._subclasses:
            if known == arguments:
                return made  # type: ignore[no-any-return]
        suffix = f"[{', '.join(map(type_name, arguments))}]"
        body["__qualname__"] = cls.__qualname__ + suffix
        made = type(cls)(cls.__name__ + suffix, (cls,), body, **options)
        cls._subclasses.append((arguments, made))
        return made  # type: ignore[no-any-return]


def _free_parameters(hints: Iterable[Any]) -> tuple[Any, ...]:
    found = [(hint,) if isinstance(hint, TypeVar) else open_parameters(hint) for hint in hints]
    return tuple(dict.fromkeys(parameter for group in found for parameter in group))


def _pickled(cls: RecordMeta) -> Any:
    return vars(cls).get("_recipe", cls.__qualname__)


copyreg.pickle(RecordMeta, _pickled)
