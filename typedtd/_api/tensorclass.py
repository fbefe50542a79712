"""tensordict's spellings of a typed record class."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, overload

from typing_extensions import Unpack, dataclass_transform

from .._base.errors import SchemaError
from .._schema import UNSET, Options, field
from .._typed.builder import RecordMeta
from .._typed.namespace import own_annotations
from .conversion import Framing, ImportMethods
from .deriving import derive
from .typed import TypedTensorDict

_T = TypeVar("_T")


@dataclass_transform(eq_default=False, field_specifiers=(field,))
class _ClassMeta(RecordMeta):
    """Tells checkers that fields may be given by position."""


@dataclass_transform(eq_default=False, field_specifiers=(field,))
class TensorClass(TypedTensorDict, metaclass=_ClassMeta):
    """A `TypedTensorDict` with the conventions of tensordict's class of this name.

    Fields may be given by position, `= None` makes one optional, and the batch size is `[]` unless
    it is given or a declared rank settles it. A bare `T` is one value for all rows until a list, a
    join or a write makes them differ.

    It has more class options: `autocast` converts values as `parse` does, `tensor_only` refuses
    fields of other values, `kw_only` refuses positions, and `nocast` is what it does anyway.
    """

    _lenient = True
    __dataclass_transform__: ClassVar[
        dict[str, Any]
    ]  # pyrefly looks here, and not at the metaclass


@overload
def tensorclass(cls: type[_T], /) -> type[Any]: ...
@overload
def tensorclass(cls: None = None, /, **options: bool | int) -> Callable[[type[_T]], type[Any]]: ...
def tensorclass(cls: Any = None, /, **options: Any) -> Any:
    """Make a class a `TensorClass` with these options. Checkers understand only the base class."""
    if cls is None:
        return lambda cls: tensorclass(cls, **options)
    if isinstance(cls, RecordMeta):  # its base is one, so it has been built
        body, options = dict(cls._body), cls._options | options
    else:
        body = {k: v for k, v in vars(cls).items() if k not in ("__dict__", "__weakref__")}
        inherited = [base for base in reversed(cls.__mro__[1:]) if dataclasses.is_dataclass(base)]
        if inherited or dataclasses.is_dataclass(cls):
            raise SchemaError(f"{cls.__name__} is a dataclass. Drop that, or use typedtd.derive")
    body |= {name: _options(v) for name, v in body.items() if isinstance(v, dataclasses.Field)}
    body |= {"__annotations__": own_annotations(cls), "__qualname__": cls.__qualname__}
    body.pop("__classcell__", None)
    bases = tuple(base for base in cls.__bases__ if base is not object)
    bases += (TensorClass,) * (not issubclass(cls, TensorClass))
    made = _ClassMeta(cls.__name__, bases, body, **options)
    for member in body.values():
        _repoint_super(member, cls, made)
    return made


def _options(given: Any) -> Options:
    default = UNSET if given.default is dataclasses.MISSING else given.default
    return Options(
        default, None if given.default_factory is dataclasses.MISSING else given.default_factory
    )


def _repoint_super(member: Any, old: type, new: type) -> None:
    """`super()` finds its class in a cell, which still holds the one that was decorated."""
    function = getattr(member, "__func__", None) or getattr(member, "fget", member)
    code = getattr(function, "__code__", None)
    if code is not None and "__class__" in code.co_freevars:
        cell = function.__closure__[code.co_freevars.index("__class__")]
        if cell.cell_contents is old:
            cell.cell_contents = new


def is_tensorclass(obj: object) -> bool:
    """Whether something is a `TensorClass`, or an instance of one."""
    return issubclass(obj if isinstance(obj, type) else type(obj), TensorClass)


def from_dataclass(
    obj: Any, *, dest_cls: type[Any] | None = None, **options: Unpack[Framing]
) -> Any:
    """The record class of a dataclass, as by `derive`; for an instance, a record of it."""
    if isinstance(obj, type):
        return derive(obj)
    cls = dest_cls or derive(type(obj))
    given = options.keys() & {"batch_size", "auto_batch_size", "batch_dims"}
    ranked = cls._schema is not None and cls._schema.ranked
    if not (given or ranked):
        options["batch_size"] = ()
    return ImportMethods.from_dataclass.__func__(cls, obj, **options)  # type: ignore[attr-defined]
