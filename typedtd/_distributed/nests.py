"""Replacing the tensors of records inside the containers that modules take and return."""

from __future__ import annotations

import copy
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._base.dtypes import Floating
from .._leaves import Entry, Leaf, as_leaf
from .._record import Record, new
from .._schema import Field, RecordSpec, TensorSpec
from .._schema.annotations import peel

Place: TypeAlias = tuple[Any, ...]
"""The keys, positions and field names that lead to a value."""


def replaced(
    value: Any,
    kind: Any,
    change: Callable[[Place, Any], Any],
    *,
    fields: bool = True,
    at: Place = (),
) -> Any:
    """A nest with each instance of `kind` changed. Only the containers around those are copied.

    Without `fields` it does not look into dataclasses.
    """
    items: Iterable[tuple[Any, Any]]
    if isinstance(value, kind):
        return change(at, value)
    if isinstance(value, dict):
        items = value.items()
    elif isinstance(value, (list, tuple)):
        items = enumerate(value)
    elif fields and hasattr(type(value), "__dataclass_fields__"):
        items = [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    else:
        return value
    changes = {
        key: item
        for key, old in items
        if (item := replaced(old, kind, change, fields=fields, at=(*at, key))) is not old
    }
    return _changed(value, changes) if changes else value


def _changed(container: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        items, cls = [changes.get(at, old) for at, old in enumerate(container)], type(container)
        return cls(*items) if hasattr(cls, "_fields") else cls(items)
    result = copy.copy(container)
    for key, item in changes.items():
        if isinstance(result, (dict, list)):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def found(value: Any, kind: Any = Record, *, fields: bool = True) -> dict[Place, Any]:
    """The instances of `kind` in a nest."""
    places: dict[Place, Any] = {}
    replaced(value, kind, places.setdefault, fields=fields)
    return places


def around(record: Any, tensors: Iterator[Tensor]) -> Any:
    """A record like this one, with other tensors in place of those that `_tensors` lists.

    They may differ in device and in floating dtype.
    """
    if record._members:
        return record._rebuild_around([around(member, tensors) for member in record._members])

    def entry_for(entry: Entry) -> Entry:
        if isinstance(entry, Tensor):
            return next(tensors)
        if isinstance(entry, Record):
            return around(entry, tensors)
        return entry if as_leaf(entry)._payload() is None else entry._with_payload(next(tensors))

    result = holding(record, {key: entry_for(entry) for key, entry in record._data.items()})
    if record._device is not None and (devices := {t.device for t in result._tensors()}):
        result._change_traits(device=devices.pop() if len(devices) == 1 else None)
    return result


def mapped(record: Any, fn: Callable[[Tensor], Tensor]) -> Any:
    """`around`, for a function of each tensor."""
    record = record._fetch_local()
    return around(record, map(fn, record._tensors()))


class _Shell:
    """What torch passes along without looking into it."""

    def __init__(self, record: Any) -> None:
        self.record, self.local = record, record._fetch_local()
        self.tensors = tuple(self.local._tensors())


class Opened(NamedTuple):
    """A record, in a form in which every part of torch finds and replaces its tensors."""

    shell: _Shell
    tensors: tuple[Tensor, ...]

    @staticmethod
    def of(at: Place, record: Any) -> Opened:
        """For `replaced`."""
        shell = _Shell(record)
        return Opened(shell, shell.tensors)

    @staticmethod
    def closed(at: Place, opened: Opened) -> Any:
        """The inverse of `of`: the very record, unless a tensor has been replaced."""
        shell, tensors = opened
        if all([ours is theirs for ours, theirs in zip(shell.tensors, tensors, strict=True)]):
            return shell.record
        return around(shell.local, iter(tensors))


def with_open_records(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that works on the tensors in its arguments, and may return those."""
    given = args, kwargs
    if (opened := replaced(given, Record, Opened.of)) is given:
        return original(*args, **kwargs)
    return replaced(original(*opened[0], **opened[1]), Opened, Opened.closed)


# The class of a typed record whose floating fields mixed precision has cast

_making = threading.RLock()


def holding(record: Any, data: dict[str, Entry]) -> Any:
    """A record like another, of other entries: of the declared class if that admits their dtypes.

    Otherwise it is of the `floating` class, or if that cannot be, plain.
    """
    cls = _declared(record._kin)
    if not _fit(cls, data):
        cls, data = floating(cls), _floating_children(cls, data)
        cls = cls if _fit(cls, data) else Record._classes.plain
    return new(cls, data, record._batch, record._derived_traits())


def _fit(cls: Any, data: Mapping[str, Entry]) -> bool:
    fields = cls._schema.fields if cls._schema else {}
    return all([_admits(field.spec, data[key]) for key, field in fields.items() if key in data])


def _floating_children(cls: Any, data: Mapping[str, Entry]) -> dict[str, Entry]:
    """Entries whose declared records are of the `floating` classes, even if none was cast."""

    def loosened(record: Any) -> Any:
        if record._members:
            return record._rebuild_around(list(map(loosened, record._members)))
        if record._schema is None or (own := floating(_declared(record._kin))) is record._kin:
            return record
        entries = _floating_children(own, record._data)
        return new(own, entries, record._batch, record._derived_traits())

    specs = {key: field.spec for key, field in cls._schema.fields.items()}
    return {k: loosened(e) if _is_typed(specs.get(k)) else e for k, e in data.items()}


def _is_typed(spec: Any) -> bool:
    return isinstance(spec, RecordSpec) and spec.cls._schema is not None


def in_declared_dtypes(cls: Any, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Entries of a `floating` class, cast to the dtypes that a class declares for them."""
    fields = cls._schema.fields if cls._schema else {}

    def cast(spec: Any, entry: Any) -> Entry:
        if not (isinstance(entry, (Tensor, Leaf)) and _is_exact(spec)) or _admits(spec, entry):
            return entry
        if not isinstance(entry, Record):
            return as_leaf(entry)._map(lambda tensor: tensor.to(spec.dtype))
        entry, exact = entry._make_dense(), _declared(entry._kin)
        data = in_declared_dtypes(exact, entry._data)
        return new(exact, data, entry._batch, entry._derived_traits())

    return {k: cast(fields[k].spec, e) if k in fields else e for k, e in entries.items()}


def _declared(cls: Any) -> Any:
    return vars(cls).get("_exact_class", cls)


def _admits(spec: Any, entry: Any) -> bool:
    if isinstance(spec, RecordSpec):
        is_exact, takes_exact = (_declared(cls) is cls for cls in (entry._kin, spec.cls))
        return not _is_typed(spec) or (issubclass(entry._kin, spec.cls) and is_exact >= takes_exact)
    payload = as_leaf(entry)._payload()
    return payload is None or not isinstance(spec, TensorSpec) or spec.admits_dtype(payload.dtype)


def floating(cls: Any) -> Any:
    """A subclass in which the fields of one floating dtype take any, at every depth.

    A plain record would lack the attributes and methods that a module's `forward` uses.
    """
    with _making:
        if "_floating_class" not in vars(cls):
            cls._floating_class = cls  # meanwhile, for a class that holds itself
            fields = [field for field in cls._schema.fields.values() if _is_exact(field.spec)]
            body = {
                "__module__": cls.__module__,
                "__qualname__": f"{cls.__qualname__}[Floating]",
                "__annotations__": {field.name: _loosened(cls, field) for field in fields},
                "_exact_class": cls,
                "_recipe": (floating, (cls,)),
                **{field.name: field.options for field in fields},
            }
            # So that it fits a field of the `floating` class of a base.
            typed = [base for base in cls.__bases__ if getattr(base, "_schema", None)]
            bases = [floating(base) for base in typed if floating(base) is not base]
            if fields or bases:
                cls._floating_class = type(cls)(f"{cls.__name__}[Floating]", (cls, *bases), body)
        return cls._floating_class


def _is_exact(spec: Any) -> bool:
    """Whether a field, or one nested in it, takes just one floating dtype."""
    if _is_typed(spec):
        return floating(spec.cls) is not spec.cls
    dtype = getattr(spec, "dtype", None)
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point


def _loosened(cls: Any, field: Field) -> Any:
    bodies = [vars(owner).get("_declared", {}) for owner in cls.__mro__]
    declared = next(body[field.name] for body in bodies if field.name in body)
    core, extras, optional = peel(declared.annotation, declared.typevars)
    if isinstance(field.spec, RecordSpec):
        core = floating(field.spec.cls)
    extras = tuple([Floating if isinstance(extra, torch.dtype) else extra for extra in extras])
    hint = Annotated[(core, *extras)] if extras else core
    return hint | None if optional else hint
