"""The constructor of a `TensorClass` that has what generated code leaves out.

That is a field whose name cannot be a parameter, the options of `dataclasses.field`, `InitVar`,
and a `__setattr__` or `__init__` of the class's own.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from .._base.errors import Fault, ValidationError
from .._base.reserved import CONSTRUCTOR_ARGUMENTS
from .._record import to_batch
from .._schema import UNSET, Schema, Scope

_set = object.__setattr__
_STATE = frozenset({"_data", "_batch", "_traits", "__class__"})


class Parameters(NamedTuple):
    """What a constructor takes, besides the fields by keyword."""

    positions: tuple[str, ...]
    """The names of what may be given by position."""
    hook: Mapping[str, Any]
    """The default of each `InitVar`."""
    refused: frozenset[str]
    """The fields with `init=False`."""

    def bind(self, title: str, given: tuple[Any, ...], values: dict[str, Any]) -> dict[str, Any]:
        """All the arguments, by name."""
        if len(given) > len(self.positions):
            raise TypeError(
                f"{title}() takes {len(self.positions)} positional arguments, not {len(given)}"
            )
        named = {self.positions[at]: value for at, value in enumerate(given)}
        for name in values:
            if name in named:
                raise TypeError(f"{title}() got two values for {name!r}")
            if name in self.refused:
                raise TypeError(f"{title}() does not take {name!r}, which has init=False")
        named.update(values)
        for name, default in self.hook.items():
            if name not in named and default is UNSET:
                raise ValidationError([Fault((name,), "a value", "nothing")], title)
            named.setdefault(name, default)
        return named


def initializer(schema: Schema, parameters: Parameters, assigning: bool) -> Callable[..., None]:
    """An `__init__`. With `assigning`, each value goes through the class's `__setattr__`."""
    names = {field.name for field in schema.fields.values()}
    late = [f.key for f in schema.fields.values() if f.required and f.name in parameters.refused]

    def __init__(self: Any, /, *given: Any, **values: Any) -> None:  # noqa: N807
        values = parameters.bind(schema.name, given, values)
        framing = _take_framing(values, names | parameters.hook.keys())
        extras = [values.pop(name) for name in parameters.hook]
        if assigning:
            _begin(self, framing, schema.stored(values))
            for name, value in values.items():
                setattr(self, name, value)
            _complete(self, schema.stored(values), late)
        elif late:
            values = schema.stored(values)
            _begin(self, framing, values)
            scope = Scope(self._batch, schema.validation)
            _set(self, "_data", schema.admit(values, scope, pending=late))
        else:
            self._fill(values, framing["batch_size"], schema.validation)
        self._finish(framing["device"], framing["names"], framing["lock"], extras)
        if missing := [key for key in late if key not in self._data]:
            hint = "Assign it in __post_init__, or declare it `| None`"
            faults = [
                Fault((k,), schema.fields[k].spec.describe(), "nothing", hint) for k in missing
            ]
            raise ValidationError(faults, schema.name)

    return __init__


def around_own(own: Callable[..., None]) -> Callable[..., None]:
    """A class's own `__init__`, given an empty record whose fields it assigns."""
    taken = inspect.signature(own).parameters

    @functools.wraps(own)
    def __init__(self: Any, /, *given: Any, **values: Any) -> None:  # noqa: N807
        if hasattr(self, "_data"):  # a subclass's has called it
            own(self, *given, **values)
            return
        kept = {name: values[name] for name in values if name in taken}
        framing = _take_framing(values, frozenset())
        _begin(self, framing, {})
        own(self, *given, **(values | kept))
        if framing["batch_size"] is not None:  # `super().__init__()` has put another
            _set(self, "_batch", to_batch(framing["batch_size"]))
        _complete(self, ())
        self._finish(framing["device"], framing["names"], framing["lock"], None)

    return __init__


def _take_framing(values: dict[str, Any], hidden: Any) -> dict[str, Any]:
    """Remove the arguments that every constructor takes, unless fields have their names."""
    names = [*CONSTRUCTOR_ARGUMENTS, "lock", "non_blocking"]
    return {name: None if name in hidden else values.pop(name, None) for name in names}


def _begin(record: Any, framing: dict[str, Any], values: dict[str, Any]) -> None:
    size = framing["batch_size"]
    _set(record, "_data", {})
    _set(record, "_batch", record._schema.infer_batch(values) if size is None else to_batch(size))
    _set(record, "_traits", None)


def _complete(record: Any, assigned: Collection[str], pending: Collection[str] = ()) -> None:
    """Give the fields that were not assigned their defaults, and refuse if one has none."""
    scope = Scope(record._batch)
    _set(
        record, "_data", record._schema.admit(record._data, scope, unset=assigned, pending=pending)
    )


def sparing_state(own: Callable[[Any, str, Any], None]) -> Callable[[Any, str, Any], None]:
    """A class's own `__setattr__`, which does not see what the library assigns."""

    @functools.wraps(own)
    def __setattr__(self: Any, name: str, value: Any) -> None:  # noqa: N807
        if name in _STATE:
            _set(self, name, value)
        else:
            own(self, name, value)

    return __setattr__
