"""Record classes to and from outlines, which say what another library's spaces and specs say."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._api.deriving import guard_for
from .._api.typed import TypedTensorDict
from .._base.dtypes import INTEGERS, dtype_name
from .._base.errors import Fault, ValidationError, brief, gather, mismatch, suggest
from .._base.keys import Path, nest
from .._base.reserved import attribute_name
from .._base.shapes import Dims, is_name, is_ragged, spell
from .._contract.build import MARKERS, identifier
from .._leaves import NonTensor
from .._schema import Options, RecordSpec, Schema, Spec, TensorSpec
from .._schema.bounds import to_bound
from .._schema.constraints import Constraints
from .._typed.builder import RecordMeta
from .._values.bounds import bound_marker
from .._values.typedata import class_name


@dataclass(frozen=True)
class Objects:
    """A field of Python objects."""

    hint: Any


@dataclass(frozen=True)
class Outline:
    """A record class in which each tensor has one dtype, and each dimension is a size or `_`."""

    name: str
    fields: tuple[tuple[str, Part], ...]
    """By stored key."""
    shape: Dims = ()
    """The batch dimensions that it adds to its parent's."""
    positional: bool = False
    """Whether it stands for a tuple. Then the key "0" is the attribute `item_0`."""


Part: TypeAlias = Outline | TensorSpec | Objects

_classes: dict[Outline, type[TypedTensorDict]] = {}


def nested_name(name: str, key: str) -> str:
    """The name of the class of a nested record: `StepObs`."""
    return class_name(f"{name} {key}")


def check_keys(keys: Any) -> None:
    """Raise unless a record can have these keys."""
    for key in keys:
        if not isinstance(key, str):
            raise mismatch("keys that are strings", brief(key))


def record_class(outline: Outline) -> type[TypedTensorDict]:
    """The class that declares an outline's fields. There is one, so its records can be joined."""
    return _classes.get(outline) or _classes.setdefault(outline, _new_class(outline))


def _new_class(outline: Outline) -> type[TypedTensorDict]:
    keys = [key for key, _ in outline.fields]
    annotations: dict[str, Any] = {}
    body: dict[str, Any] = {"__module__": __name__, "_recipe": (record_class, (outline,))}
    for key, part in outline.fields:
        wanted = f"item_{key}" if outline.positional else key
        name = attribute_name(wanted, {*annotations, *keys} - {key})
        annotations[name], body[name] = _annotation(part), Options(key=key)
        body |= guard_for(key, name)
    body["__annotations__"] = annotations
    return RecordMeta(identifier(outline.name), (TypedTensorDict,), body)  # type: ignore[return-value]


def _annotation(part: Part) -> Any:
    if isinstance(part, Objects):
        return NonTensor[part.hint]  # type: ignore[name-defined]
    if isinstance(part, Outline):
        cls = record_class(dataclasses.replace(part, shape=()))
        return Annotated[cls, spell(part.shape)] if part.shape else cls
    limits = part.facts()["constraints"].items()
    extras = [
        MARKERS[name] if name in MARKERS else bound_marker(name, limit) for name, limit in limits
    ]
    return Annotated[(Tensor, part.dtype, spell(part.shape or ()), *extras)]


def outline_of(cls: Any, dims: Mapping[Any, int] | None, path: Path = ()) -> Outline:
    """A class with `dims` in place of its names. With a path, only what lies along or under it."""
    if not (isinstance(cls, type) and issubclass(cls, TypedTensorDict)):
        raise TypeError(f"expected a TypedTensorDict class, not {brief(cls)}")
    return _outline(cls._schema, nest((dims or {}).items()), path, ())


def _outline(
    schema: Schema, dims: Mapping[str, Any], path: Path, enclosing: tuple[Schema, ...]
) -> Outline:
    keys = [schema.aliases.get(path[0], path[0])] if path else list(schema.fields)
    if path and keys[0] not in schema.fields:
        raise KeyError(f"{schema.name} has no field {path[0]!r}. {schema.suggest(path[0])}")
    _check_dims(schema, dims)

    def part(key: str, spec: Spec) -> Part:
        if not isinstance(spec, RecordSpec):
            if path[1:]:
                raise KeyError(f"{schema.name}.{key} is not a record, and has no {path[1]!r}")
            return _leaf(spec, dims)
        inner, around = spec.cls._schema, (*enclosing, schema)
        if inner is None or inner in around:
            raise mismatch("a typed record that does not hold itself", spec.describe())
        own = dims[key] if isinstance(dims.get(key), Mapping) else {}
        outline = _outline(inner, own, path[1:], around)
        return dataclasses.replace(outline, shape=_sized(spec.shape, dims))

    parts = gather([(key, schema.fields[key].spec) for key in keys], part, schema.name)
    spellings = [(field.name, key) for key, field in schema.fields.items()]
    positional = spellings == [(f"item_{at}", str(at)) for at in range(len(spellings) or 1)]
    return Outline(schema.name, tuple(parts.items()), positional=positional)


def _check_dims(schema: Schema, dims: Mapping[str, Any]) -> None:
    names = {dim.lstrip("~") for field in schema.fields.values() for dim in field.spec.dim_names}
    nested = [key for key, field in schema.fields.items() if isinstance(field.spec, RecordSpec)]
    for name, size in dims.items():
        if name not in (nested if isinstance(size, Mapping) else names):
            hint = suggest(name, names) or "Reach nested ones as ('field', 'name')"
            fault = Fault(("dims", name), f"a dimension of {schema.name}", "an unknown name", hint)
            raise ValidationError([fault], schema.name)
        if not (isinstance(size, Mapping) or (type(size) is int and size >= 0)):
            raise ValidationError([Fault(("dims", name), "a size", brief(size))], schema.name)


def _leaf(spec: Spec, dims: Mapping[str, Any]) -> Part:
    if not isinstance(spec, TensorSpec):
        return Objects(spec.facts()["type"])
    if not spec.is_batched:
        raise mismatch("a tensor with the batch's dimensions", "an Unbatched one")
    if spec.constraints and spec.constraints.multiple_of:
        raise mismatch("constraints that are bounds", "MultipleOf")
    return TensorSpec(spec.made_dtype(), _sized(spec.shape, dims), spec.constraints)


def _sized(shape: Dims | None, dims: Mapping[str, Any]) -> Dims:
    if shape is None or "..." in shape:
        raise mismatch("a shape of a known rank", "any number of dimensions", "Declare its shape")
    sizes: list[int | str] = []
    for dim in shape:
        name = str(dim).lstrip("~")
        if is_name(dim) and isinstance(dims.get(name), int):
            sizes.append(dims[name])
        elif is_name(dim) and not is_ragged(dim):
            hint = f"Pass it in dims={{{name!r}: ...}}, under a nested key in a nested record"
            raise mismatch(f"a size for the dimension {name!r}", "none", hint)
        else:
            sizes.append(dim if isinstance(dim, int) else "_")
    return tuple(sizes)


def compact(array: NDArray[Any]) -> Any:
    """The smallest bound that broadcasts to an array; None for an empty one."""
    if not array.size:
        return None
    for axis in range(array.ndim):
        if (array == (first := array.take([0], axis))).all():
            array = first
    while array.shape[:1] == (1,):
        array = array.reshape(array.shape[1:])
    if array.dtype == np.float32:
        # A bound is rounded to its field's dtype, so 4.8 says what 4.800000190734863 does.
        short = array.astype(str).astype(np.float64)
        same = (short.astype(np.float32) == array) & (abs(array) < np.finfo(np.float32).max)
        array = np.where(same, short, array)
    return to_bound((array.astype(int) if array.dtype == bool else array).tolist())


class Ranges(NamedTuple):
    """Arrays of Python values that broadcast against a field's last dimensions."""

    low: NDArray[Any]
    """The least valid value. It is infinite only for a float that may be."""
    high: NDArray[Any]
    has_low: NDArray[Any]
    has_high: NDArray[Any]


def ranges_of(spec: TensorSpec) -> Ranges:
    """The closed range of each element of an outline's tensor."""
    dtype, elements = spec.made_dtype(), (spec.constraints or Constraints()).by_element()
    table = np.array([_range(each, dtype) for each in elements.distinct], dtype=object)
    return Ranges(*[column[list(elements.which)].reshape(elements.shape) for column in table.T])


def _range(limits: Constraints, dtype: torch.dtype) -> tuple[Any, Any, bool, bool]:
    (low, high), (has_low, has_high) = limits.closed_range(dtype), limits.bounded_sides()
    if low > high:
        raise mismatch(f"bounds that some {dtype_name(dtype)} lies within", str(limits.to_dict()))
    if dtype.is_floating_point and not limits.finite:
        low = low if has_low or limits.gt is not None else -math.inf
        high = high if has_high or limits.lt is not None else math.inf
    return low, high, has_low, has_high


def is_categorical(spec: TensorSpec, ranges: Ranges) -> bool:
    """Whether a field is a choice, which integers in a half-open range say, and not a quantity."""
    limits = spec.constraints or Constraints()
    closed = bool(ranges.has_low.all() and ranges.has_high.all())
    return spec.dtype in INTEGERS and limits.lt is not None and limits.le is None and closed


def is_binary(spec: TensorSpec) -> bool:
    """Whether a field is flags, which gymnasium and TorchRL both keep as int8."""
    return spec.dtype is torch.int8 and bool(spec.shape) and spec.constraints == BINARY


BINARY = Constraints(ge=0, lt=2)
