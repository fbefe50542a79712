"""The class of a typed record whose floating fields mixed precision has cast."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Annotated, Any

import torch
from torch import Tensor

from .._base.dtypes import Floating
from .._leaves import Entry, Leaf, as_leaf
from .._record import Record, new
from .._schema import Field, RecordSpec, TensorSpec
from .._schema.annotations import _peel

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
            return record._around(list(map(loosened, record._members)))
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
        entry, exact = entry._dense(), _declared(entry._kin)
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
    core, extras, optional = _peel(declared.annotation, declared.typevars)
    if isinstance(field.spec, RecordSpec):
        core = floating(field.spec.cls)
    extras = tuple([Floating if isinstance(extra, torch.dtype) else extra for extra in extras])
    hint = Annotated[(core, *extras)] if extras else core
    return hint | None if optional else hint
