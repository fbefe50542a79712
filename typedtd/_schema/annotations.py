"""From an annotation and a default to a field. A mistake is an error that shows the fix."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import types
from collections.abc import Mapping
from typing import Annotated, Any, Final, NamedTuple, TypeVar, get_args, get_origin

import numpy as np
import torch
from torch import Tensor
from typing_extensions import NotRequired, Required

from .._base.dtypes import BY_NAME, INTEGERS, Complex, Family, Floating, Integer, dtype_name, holds
from .._base.errors import SchemaError, brief
from .._base.shapes import Dims, is_ragged, parse_dims, spell
from .._leaves import Branch, MetaData, NonTensor, Rows
from .._values import ANY, ValueType, value_type
from .._values.bounds import bound_name, is_group, is_marker
from .._values.typedata import flattened
from .._values.types import UNIONS, type_name
from .bounds import ORDERED, aligned, from_numbers, shape_of, to_bound
from .constraints import Constraints, Finite, OneHot
from .conventions import MixedSpec, conventional_spec
from .markers import UNSET, Fill, Marker, Options, Unbatched
from .model import Field
from .objects import MetaSpec, ObjectSpec, RecordSpec, RowsSpec, bare_value
from .spec import Spec
from .strided import StridedSpec
from .tensors import RaggedSpec, TensorSpec, UnbatchedSpec

TypeVars = Mapping[Any, Any]
_MUTABLE = (list, dict, set)


class BadDeclaration(Exception):  # noqa: N818
    """Becomes a SchemaError once the field's name is known."""


def parse_field(
    owner: str,
    name: str,
    annotation: Any,
    default: Any,
    typevars: TypeVars,
    *,
    plain: Any = None,
) -> Field:
    """The field that `name: annotation = default` declares in the class named `owner`.

    For a `TensorClass`, `plain` is the class of records without a schema.
    """
    options = default if isinstance(default, Options) else Options(default)
    try:
        core, extras, optional = peel(annotation, typevars)
        if plain is None or (get_origin(core) or core) is MetaData:
            spec = _spec(core, extras)
        else:
            spec = _lenient_spec(core, extras, plain)
            is_anything = isinstance(spec, MixedSpec) and spec.type is ANY
            optional = optional or options.default is None or is_anything
        key = name if options.key is None else options.key
        field = Field(name, key, spec, optional, options, annotation)
        _check_options(field)
    except BadDeclaration as error:
        raise SchemaError(f"{owner}.{name}: {error}") from None
    return field


def _lenient_spec(core: Any, extras: tuple[Any, ...], plain: Any) -> Spec:
    """The spec of a `TensorClass`'s field."""
    if extras or (get_origin(core) or core) is NonTensor:
        spec = _spec(core, extras)
        return ObjectSpec(spec.type) if isinstance(spec, MetaSpec) else spec
    spec = conventional_spec(Tensor if core is torch.tensor else core, plain)
    if isinstance(spec, ObjectSpec):
        _refuse_lookalikes(spec.type.hint)
    return spec


class _Peeled(NamedTuple):
    core: Any
    extras: tuple[Any, ...]
    optional: bool


def peel(hint: Any, typevars: TypeVars) -> _Peeled:
    """Take off `Annotated`, `| None`, `NotRequired` and aliases, in whichever order they come."""
    origin, args = get_origin(hint), get_args(hint)
    if isinstance(hint, TypeVar):
        given = typevars.get(hint, hint)
        if isinstance(given, TypeVar):
            limits = given.__constraints__ or (given.__bound__ or Any,)
            given = functools.reduce(operator.or_, limits)
        return peel(given, {})
    if origin is Annotated:
        inner = peel(args[0], typevars)
        return inner._replace(extras=inner.extras + args[1:])
    if origin in (Required, NotRequired, Final):
        inner = peel(args[0], typevars)
        return inner._replace(optional=inner.optional or origin is NotRequired)
    if origin in UNIONS and type(None) in args:
        rest = functools.reduce(operator.or_, [arg for arg in args if arg is not type(None)])
        return peel(rest, typevars)._replace(optional=True)
    alias = origin or hint
    if type(alias).__name__ == "TypeAliasType":
        given = [substitute(arg, typevars) for arg in args]
        return peel(alias.__value__, dict(zip(alias.__type_params__, given, strict=False)))
    if _is_tensor(getattr(hint, "__supertype__", None)):  # a NewType
        return peel(hint.__supertype__, typevars)
    if is_jaxtyping(hint):
        return _Peeled(hint.array_type, _from_jaxtyping(hint), False)
    return _Peeled(substitute(hint, typevars), (), False)


def is_jaxtyping(hint: Any) -> bool:
    """Whether an annotation is one such as `Float[Tensor, "3"]`."""
    return isinstance(hint, type) and hasattr(hint, "dim_str") and hasattr(hint, "array_type")


_JAXTYPING = {
    "Float": Floating,
    "Int": Integer,
    "UInt": Integer,
    "Integer": Integer,
    "Complex": Complex,
}


def jaxtyping_dtype(hint: Any) -> torch.dtype | Family | None:
    """The dtype of a jaxtyping annotation, if it has one of ours."""
    return _JAXTYPING.get(hint.dtype.__name__) or BY_NAME.get(hint.dtype.__name__.lower())


def _from_jaxtyping(hint: Any) -> tuple[Any, ...]:
    """`Float[Tensor, "*batch 3"]` is `Annotated[Tensor, Floating, "3"]`."""
    sort = hint.dtype.__name__
    dtype = jaxtyping_dtype(hint)
    first, *rest = [dim.rpartition("=")[2] for dim in hint.dim_str.split()] or [""]
    shape = " ".join("_" if dim.startswith("_") else dim for dim in rest)
    if not first:
        raise BadDeclaration(
            f'a jaxtyping shape must start with the batch. Write {sort}[Tensor, "*batch"]'
        )
    if not (first == "..." or first.startswith("*")):
        variadic, typed = f"*batch {shape}".strip(), f"{dtype}, " * bool(dtype)
        raise BadDeclaration(
            f"a jaxtyping shape must start with the batch, as a variadic. If {first!r} is the "
            f'batch, write {sort}[Tensor, "{variadic}"], or Annotated[Tensor, {typed}"{shape}"]'
        )
    return (shape, dtype) if dtype else (shape,)


def substitute(hint: Any, typevars: TypeVars) -> Any:
    """An annotation with a generic class's arguments in place of its parameters."""
    if isinstance(hint, TypeVar):
        return typevars.get(hint, hint)
    parameters = open_parameters(hint)
    if not any(parameter in typevars for parameter in parameters):
        return hint
    return hint[tuple(typevars.get(parameter, parameter) for parameter in parameters)]


def open_parameters(hint: Any) -> tuple[Any, ...]:
    """The type variables in an annotation. A generic class without a subscript has none."""
    bare = isinstance(hint, type) and get_origin(hint) is None and "_origin" not in vars(hint)
    return () if bare else tuple(getattr(hint, "__parameters__", ()))


def is_class(hint: Any, base: type | tuple[type, ...]) -> bool:
    """Whether an annotation is a subclass of a base."""
    return isinstance(hint, type) and get_origin(hint) is None and issubclass(hint, base)


def _is_tensor(hint: Any) -> bool:
    return hint is Tensor or (get_origin(hint) is Annotated and get_args(hint)[0] is Tensor)


def _spec(core: Any, extras: tuple[Any, ...]) -> Spec:
    origin = get_origin(core) or core
    if core is Tensor:
        return tensor_spec(extras)
    if is_class(core, Branch):
        shape = declared_shape(extras) or ()
        if any(_is_tensor_only(extra) for extra in extras) or any(map(is_ragged, shape)):
            raise BadDeclaration(
                "a nested record takes only its extra batch dimensions, none of them ragged, "
                f'as in Annotated[{core.__name__}, "agents"]. For tensors that the batch shares, '
                "declare each as Annotated[Tensor, Unbatched]"
            )
        return RecordSpec(core, shape)
    if origin in (MetaData, NonTensor):
        declared = _value_type((*get_args(core), Any)[0], extras)
        return MetaSpec(declared) if origin is MetaData else RowsSpec(declared)
    _refuse_lookalikes(core)
    return MetaSpec(_value_type(core, extras))


def _refuse_lookalikes(core: Any) -> None:
    """Refuse, as shared metadata, what the author surely meant as something else."""
    name, origin = type_name(core), get_origin(core) or core
    if isinstance(getattr(core, "dtype", None), torch.dtype):  # torch.LongTensor and its kin
        raise BadDeclaration(
            f"{name} is not a class of tensors. Write Annotated[Tensor, {core.dtype}]"
        )
    if is_class(origin, (Tensor, np.ndarray)):
        raise BadDeclaration(
            f"batch operations cannot keep a {type_name(origin)}. Write Tensor, "
            f"or MetaData[{type_name(origin)}] for one value that the batch shares"
        )
    if origin is Rows:
        raise BadDeclaration("Rows is what a field reads as. Write NonTensor[...]")
    if holds_batched(core):
        raise BadDeclaration(
            f"the tensors or records in {name} would not follow the batch. Write a nested record "
            f'class, a ragged Annotated[Tensor, "~length"], or MetaData[{name}] if that is meant'
        )


def holds_batched(hint: Any) -> bool:
    """Whether an annotation names a tensor, a record, or one of typedtd's wrappers."""
    if is_jaxtyping(hint):
        return True
    if is_class(get_origin(hint) or hint, (Tensor, Branch, MetaData, NonTensor)):
        return True
    return get_origin(hint) is not type and any(map(holds_batched, get_args(hint)))


def _value_type(hint: Any, extras: tuple[Any, ...]) -> ValueType:
    if isinstance(hint, (torch.dtype, Family)):
        raise BadDeclaration(f"{hint} is a dtype, not a type. Write Annotated[Tensor, {hint}]")
    if hint is torch.tensor or hint is torch:
        raise BadDeclaration(f"{hint.__name__} is not a type. Write torch.Tensor")
    if isinstance(
        hint, (int, float, tuple, list, dict, Marker, types.FunctionType, types.ModuleType)
    ):
        raise BadDeclaration(
            f'{brief(hint)} is not a type. Write Annotated[Tensor, dtype, "shape"]'
        )
    for extra in extras:
        if isinstance(extra, (torch.dtype, Family, Marker)):
            raise BadDeclaration(f"{extra} applies to tensors. Write Annotated[Tensor, {extra}]")
    return value_type(Annotated[(hint, *extras)] if extras else hint)


def _is_tensor_only(extra: Any) -> bool:
    return isinstance(extra, (torch.dtype, Family, Marker)) or is_marker(extra) or is_group(extra)


def declared_shape(extras: tuple[Any, ...], whole: bool = False) -> Dims | None:
    """The shape among an annotation's extras. A `whole` one includes the batch."""
    texts = list(dict.fromkeys(extra for extra in extras if isinstance(extra, str)))
    for text in texts:
        if dtype := BY_NAME.get(text.removeprefix("torch.")):
            raise BadDeclaration(f"{text!r} would name a dimension. Write {dtype} without quotes")
    if len(texts) > 1:
        raise BadDeclaration(
            f"it has two shapes. Write one string, as in {' '.join(texts).strip()!r}"
        )
    try:
        return parse_dims(texts[0], whole) if texts else None
    except ValueError as error:
        raise BadDeclaration(str(error)) from None


def tensor_spec(extras: tuple[Any, ...], whole: bool = False) -> TensorSpec:
    """What the extras of `Annotated[Tensor, ...]` declare."""
    dtype: torch.dtype | Family | None = None
    constraints = Constraints()
    for extra in flattened(extras):
        if isinstance(extra, (torch.dtype, Family)):
            dtype = _narrower(dtype, extra)
        elif not isinstance(extra, str) and extra is not Unbatched:
            constraints = _constrained(constraints, extra)
    shape = declared_shape(extras, whole)
    ragged = sum(map(is_ragged, shape or ()))
    _check_constraints(constraints, dtype, shape)
    limits = None if constraints == Constraints() else constraints
    if any(extra is Unbatched for extra in extras):
        if ragged:
            raise BadDeclaration("an Unbatched tensor has no rows to be ragged. Drop the '~'")
        return UnbatchedSpec(dtype, shape, limits)
    return (StridedSpec if ragged > 1 else RaggedSpec if ragged else TensorSpec)(
        dtype, shape, limits
    )


def _narrower(first: Any, second: Any) -> Any:
    """An alias may give a family, and its user one dtype of it."""
    if first is None or first is second or second in getattr(first, "members", ()):
        return second
    if first in getattr(second, "members", ()):
        return first
    raise BadDeclaration(f"it has two dtypes, {first} and {second}. Keep one, or use a family")


_FAMILIES = {float: Floating, int: Integer, complex: Complex, bool: torch.bool}


def _constrained(constraints: Constraints, extra: Any) -> Constraints:
    if extra is OneHot:
        return dataclasses.replace(constraints, one_hot=True)
    if extra is Finite or getattr(extra, "allow_inf_nan", None) is False:
        return dataclasses.replace(constraints, finite=True)
    if (name := bound_name(extra)) and not name.endswith("_length"):
        changes: dict[str, Any] = {name: _limit(name, extra, getattr(constraints, name))}
        return dataclasses.replace(constraints, **changes)
    if isinstance(extra, (type, np.dtype)):
        known = _FAMILIES.get(extra) or BY_NAME.get(getattr(extra, "__name__", str(extra)))  # type: ignore[arg-type]
        fix = (
            f"Write {known}" if known else "Give a torch dtype, a shape or a constraint's instance"
        )
        raise BadDeclaration(f"{type_name(extra)} is not a torch dtype. {fix}")
    if isinstance(extra, (int, tuple, list)) or extra is Ellipsis:
        sizes = extra if isinstance(extra, (tuple, list)) else (extra,)
        text = " ".join("..." if size is Ellipsis else str(size) for size in sizes)
        raise BadDeclaration(f"a shape is a string. Write {text!r}")
    pydantic_only = hasattr(extra, "__get_pydantic_core_schema__")
    if (is_marker(extra) or pydantic_only) and not hasattr(extra, "unit"):
        raise BadDeclaration(
            f"{brief(extra)} cannot be checked on a tensor. Use a shape or a @validator"
        )
    return constraints  # another library's note


def _limit(name: str, extra: Any, before: Any) -> Any:
    """A constraint's bound, or at each element the tighter of it and an earlier one."""
    try:
        limit = to_bound(getattr(extra, name))
    except ValueError as error:
        raise BadDeclaration(f"the bound {brief(extra)} {error}") from None
    if name == "multiple_of" and (
        before not in (None, limit) or shape_of(limit) or not 0 < limit < math.inf
    ):
        raise BadDeclaration("it takes one MultipleOf, of a positive number")
    if before is None:
        return limit
    try:
        shape, pairs = aligned(limit, before)
    except ValueError:
        shapes = f"{list(shape_of(before))} and {list(shape_of(limit))}"
        raise BadDeclaration(f"its `{name}` bounds have the shapes {shapes}. Keep one") from None
    return from_numbers(list(map(max if name[0] == "g" else min, pairs)), shape)


def _check_span(name: str, span: tuple[int, ...], shape: Dims | None) -> None:
    """The declared shape must show that a bound broadcasts, so that no value can fail to."""
    last = (shape or ())[-len(span) :]
    if len(last) < len(span) or any(
        dim == "..." or is_ragged(dim) or size not in (1, dim)
        for dim, size in zip(last, span, strict=True)
    ):
        declared = "no declared shape" if shape is None else f"the shape {spell(shape)!r}"
        raise BadDeclaration(
            f"its `{name}` bound of shape {list(span)} does not fit {declared}. "
            f"End the shape in fixed sizes that it broadcasts to, as in {spell(span)!r}"
        )


def _check_constraints(limits: Constraints, dtype: Any, shape: Dims | None) -> None:
    for name in ORDERED:
        if span := shape_of(getattr(limits, name)):
            _check_span(name, span, shape)
    if limits.one_hot and (not shape or is_ragged(shape[-1]) or shape[-1] == "..."):
        raise BadDeclaration('OneHot needs a last dimension of one size, as in "classes"')
    ordered = limits.to_dict().keys() - {"finite", "one_hot"}
    if ordered and (dtype is Complex or dtype in Complex.members):
        raise BadDeclaration("complex numbers have no order, and so no bounds. Use a @validator")
    if ordered:
        exact = dtype in INTEGERS or dtype is torch.bool
        judged = dtype if exact else torch.int64 if dtype is Integer else torch.float64
        for each in limits.by_element().distinct:
            if not each.is_satisfiable(judged):
                raise BadDeclaration(f"no {dtype_name(dtype or judged)} satisfies {each.to_dict()}")


def _check_options(field: Field) -> None:
    spec, default = field.spec, field.options.default
    if field.options.merge and not isinstance(spec, MetaSpec):
        raise BadDeclaration("merge combines metadata; other fields are joined row by row. Drop it")
    if type(default).__module__ in ("dataclasses", "pydantic.fields") and "Field" in repr(
        type(default)
    ):
        raise BadDeclaration("its default is another library's field. Use typedtd.field(...)")
    if default is UNSET or (default is None and field.optional):
        return
    if isinstance(spec, MixedSpec) and not isinstance(default, _MUTABLE):
        return
    if isinstance(spec, (MetaSpec, RowsSpec)):
        _check_value_default(spec.type, default)
    elif default is None:
        raise BadDeclaration("None is its default, but it is not optional. Add `| None`")
    elif not isinstance(spec, TensorSpec):
        raise BadDeclaration(
            "all instances would share this record. Use field(default_factory=...)"
        )
    elif not isinstance(default, Fill):
        number = default if isinstance(default, (int, float)) else 0
        raise BadDeclaration(f"a tensor's default must fit any batch size. Write fill({number})")
    elif "_" in (spec.shape or ()):
        raise BadDeclaration(
            "fill cannot know the size of '_'. Give that dimension a size or a name"
        )
    elif not callable(default.value) and spec.dtype is not None:
        dtype = spec.dtype.default if isinstance(spec.dtype, Family) else spec.dtype
        if not holds(dtype, default.value):
            raise BadDeclaration(f"{dtype_name(dtype)} cannot hold {default}")


def _check_value_default(declared: ValueType, default: Any) -> None:
    if isinstance(default, Fill):
        raise BadDeclaration(f"fill is for tensors. Write field(default={default.value!r})")
    if isinstance(default, _MUTABLE):
        raise BadDeclaration(
            "all instances would share its default. Use field(default_factory=...)"
        )
    # Other types would import pydantic now; their defaults are checked when they are used.
    if declared.builtins and not declared.accepts(bare_value(default)):
        raise BadDeclaration(f"its default {brief(default)} is not {declared}")
