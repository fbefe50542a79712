"""The class of a typed record whose floating fields mixed precision has cast."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Annotated, Any

import torch
from torch import Tensor

from ..._dtypes import Floating
from ..._leaves import Entry, Leaf, as_leaf
from ..._schema import Field, RecordSpec, TensorSpec
from ..._schema.annotations import _peel
from ..core import Core, new

_making = threading.RLock()


def class_that_holds(cls: Any, data: Mapping[str, Entry]) -> Any:
    """The declared class if it admits these entries' dtypes, and otherwise `floating` of it."""
    if cls._schema is None:
        return cls
    cls = _declared(cls)
    for key, field in cls._schema.fields.items():
        if key in data and not _admits(field.spec, data[key]):
            return floating(cls)
    return cls


def in_declared_dtypes(cls: Any, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Entries of a `floating` class, cast to the dtypes that a class declares for them."""
    fields = cls._schema.fields if cls._schema else {}

    def cast(spec: Any, entry: Any) -> Entry:
        if not (isinstance(entry, (Tensor, Leaf)) and _is_exact(spec)) or _admits(spec, entry):
            return entry
        if not isinstance(entry, Core):
            return as_leaf(entry)._map(lambda tensor: tensor.to(spec.dtype))
        entry, exact = entry._dense(), _declared(entry._kin)
        data = in_declared_dtypes(exact, entry._data)
        return new(exact, data, entry._batch, entry._derived_traits())

    return {k: cast(fields[k].spec, e) if k in fields else e for k, e in entries.items()}


def _declared(cls: Any) -> Any:
    return vars(cls).get("_exact_class", cls)


def _admits(spec: Any, entry: Any) -> bool:
    if isinstance(spec, RecordSpec):
        return spec.cls._schema is None or _declared(entry._kin) is entry._kin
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
            name = f"{cls.__name__}[Floating]"
            cls._floating_class = type(cls)(name, (cls,), body) if fields else cls
        return cls._floating_class


def _is_exact(spec: Any) -> bool:
    """Whether a field, or one nested in it, takes just one floating dtype."""
    if isinstance(spec, RecordSpec):
        return spec.cls._schema is not None and floating(spec.cls) is not spec.cls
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
