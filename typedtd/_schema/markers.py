"""What users write in a class body beside the annotations."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeVar

import torch
from torch import Tensor

from .._base.errors import SchemaError, brief

_Method = TypeVar("_Method", bound=Callable[..., Any])


@dataclass(frozen=True, repr=False, eq=False)
class Marker:
    """A word with a meaning of its own."""

    name: str

    def __repr__(self) -> str:
        return self.name


class _Unset(enum.Enum):  # Dynamo can trace an enum member as a parameter's default
    UNSET = 0

    def __repr__(self) -> str:
        return "<unset>"


UNSET: Final[Any] = _Unset.UNSET

Unbatched: Final[Marker] = Marker("Unbatched")
"""In `Annotated`: the tensor has no batch dimensions, and the shape is its whole shape."""


@dataclass(frozen=True, repr=False)
class Fill:
    """The default of a tensor field."""

    value: Any

    def __repr__(self) -> str:
        return f"fill({getattr(self.value, '__name__', None) or repr(self.value)})"


def fill(value: complex | Callable[[torch.Size, torch.dtype, torch.device], Tensor]) -> Any:
    """A value for every row of a tensor field: its default, or an argument of its constructor.

    `value` is a number, or a function of the whole tensor's `(shape, dtype, device)`. A dtype
    family gives torch's default for it. Other fields must bind the shape's named dimensions.
    """
    if not (callable(value) or isinstance(value, (int, float, complex))):
        raise SchemaError(
            f"fill takes a number or a function of (shape, dtype, device), not {brief(value)}"
        )
    return Fill(value)


@dataclass(frozen=True)
class Options:
    """The arguments of `field`."""

    default: Any = UNSET
    factory: Callable[[], Any] | None = None
    key: str | None = None
    merge: Callable[[list[Any]], Any] | None = None
    was: tuple[str, ...] = ()


def field(
    *,
    default: Any = UNSET,
    default_factory: Callable[[], Any] | None = None,
    key: str | None = None,
    merge: Callable[[list[Any]], Any] | None = None,
    was: str | Sequence[str] = (),
) -> Any:
    """Options for one field.

    Args:
        default: The value when none is given. For a tensor, `None` or `fill(...)`.
        default_factory: Makes the default anew each time; for a `NonTensor` field, for each row.
        key: The stored name, where it differs from the attribute's. Both spellings are accepted,
            and `keys()` gives this one.
        merge: Combines the list of a metadata field's values in `stack` and `cat`.
        was: Earlier stored names, which `load` still accepts.
    """
    earlier = (was,) if isinstance(was, str) else tuple(was)
    if default is not UNSET and default_factory is not None:
        raise SchemaError("field takes default or default_factory, not both")
    if not all(isinstance(name, str) for name in (*earlier, "" if key is None else key)):
        raise SchemaError("field's key and was are strings")
    if not all(function is None or callable(function) for function in (default_factory, merge)):
        raise SchemaError("field's default_factory and merge are functions")
    return Options(default, default_factory, key, merge, earlier)


def validator(method: _Method) -> _Method:
    """Mark a method as a check across fields, which `validate()` runs.

    It fails by raising `ValueError` or `AssertionError`, by returning `False`, or by returning a
    boolean tensor that is `False` in the bad rows, which the error then lists. It must judge each
    row by itself, as a large file reaches it in chunks.
    """
    if isinstance(method, (classmethod, staticmethod)) or not callable(method):
        raise SchemaError("@validator goes, without arguments, on a method that takes only self")
    method._is_validator = True  # type: ignore[attr-defined]
    return method


def is_validator(member: object) -> bool:
    """Whether `@validator` has marked a class member."""
    return getattr(member, "_is_validator", False) is True


def migration(*, from_version: int) -> Callable[[_Method], _Method]:
    """Mark a static method as the upgrade of stored records from one version to the next.

    It takes a plain `TensorDict`, in which `was` has been applied, and returns a record of the same
    rows. Defaults are added afterwards. It must treat each row by itself, as a large file reaches
    it in chunks.
    """
    if type(from_version) is not int or from_version < 1:
        raise SchemaError(f"from_version is an integer from 1 up, not {brief(from_version)}")

    def mark(method: _Method) -> _Method:
        function: Any = getattr(method, "__func__", method)
        function._migrates_from = from_version
        return staticmethod(function)  # type: ignore[return-value]

    return mark
