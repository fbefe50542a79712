"""What the annotation of an argument, or of a result, declares, and the check of a value by it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, get_args, get_origin, get_type_hints

from torch import Tensor
from typing_extensions import Self

from .._base.dtypes import dtype_name
from .._base.errors import Fault, under
from .._base.shapes import Dims, is_name, is_ragged
from .._base.torch.nested import nested_shapes
from .._leaves import Branch, describe
from .._leaves.casting import wrong_dtype
from .._leaves.ragged import is_strided_nested
from .._leaves.shapes import common_shape
from .._values.types import UNIONS
from .annotations import (
    BadDeclaration,
    declared_shape,
    is_class,
    is_jaxtyping,
    jaxtyping_dtype,
    peel,
    tensor_spec,
)
from .tensors import TensorSpec, bracketed

Sizes: TypeAlias = dict[str, Any]
"""The size of each name that the arguments of one call have bound so far."""


class Form:
    """The declared form of a value. Its check reads no tensor's values."""

    optional = False

    def parts(self) -> list[Form]:
        """The forms of the tensors and records in it."""
        raise NotImplementedError

    def faults(self, value: Any, sizes: Sizes) -> list[Fault] | None:
        """What is wrong with a value, if anything. It binds the names that are new."""
        raise NotImplementedError

    def _refuse(self, expected: str, value: Any) -> list[Fault] | None:
        return None if value is None and self.optional else [Fault((), expected, describe(value))]


class Shaped(Form):
    """A tensor with its whole shape, or a record with its batch size."""

    def __init__(self, dims: Dims | None) -> None:
        self.dims = dims
        self._rank = len(dims or ()) - ("..." in (dims or ()))
        self._is_open = dims is None or "..." in dims
        places = _places(dims or ())
        self._fixed = [(at, dim) for at, dim in places if type(dim) is int]
        self._named = [(at, str(dim)) for at, dim in places if is_name(dim) and not is_ragged(dim)]

    def parts(self) -> list[Form]:
        return [self]

    def _fits(self, shape: Any, sizes: Sizes) -> bool:
        if len(shape) != self._rank and not (self._is_open and len(shape) > self._rank):
            return False
        for at, name in self._named:
            if sizes.setdefault(name, shape[at]) != shape[at]:
                return False
        for at, size in self._fixed:  # noqa: SIM110 (a loop is quicker)
            if shape[at] != size:
                return False
        return True

    def _explain(self, shape: Any, sizes: Sizes, noun: str) -> list[Fault]:
        bound = [f"{dim}={sizes[dim]}" if dim in sizes else str(dim) for dim in self.dims or ()]
        return [Fault((), f"{noun} [{', '.join(bound)}]", f"{noun} {list(shape)}")]


def _places(dims: Dims) -> list[tuple[int, int | str]]:
    """Each dimension with its index, which after `...` counts from the end."""
    return [
        (at - len(dims) if "..." in dims[:at] else at, dim)
        for at, dim in enumerate(dims)
        if dim != "..."
    ]


class TensorForm(Shaped):
    """`Annotated[Tensor, dtype, "shape"]`. Its constraints only guide a dry run."""

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__(spec.shape)
        self.spec = spec
        self._is_ragged = any(map(is_ragged, spec.shape or ()))

    def faults(self, value: Any, sizes: Sizes) -> list[Fault] | None:
        spec = self.spec
        if not isinstance(value, Tensor) or (
            self.dims is not None and value.is_nested is not self._is_ragged
        ):
            return self._refuse(spec.describe(), value)
        if self._is_ragged and is_strided_nested(value):
            found = self._check_rows(value, sizes)
        else:
            shape = () if self.dims is None else value.shape
            found = None if self._fits(shape, sizes) else self._explain(shape, sizes, "shape")
        if value.dtype is spec.dtype or spec.admits_dtype(value.dtype):
            return found
        if hasattr(spec.dtype, "members"):
            return [
                Fault((), f"a dtype that is {spec.dtype}", dtype_name(value.dtype)),
                *(found or ()),
            ]
        return [*wrong_dtype(spec.made_dtype(), value.dtype).errors, *(found or ())]

    def _check_rows(self, nested: Tensor, sizes: Sizes) -> list[Fault] | None:
        """For a strided nested tensor, which has no shape. Without rows it has no rank either."""
        if not nested.size(0):
            return None
        shape = (nested.size(0), *common_shape(nested_shapes(nested)))
        if self._fits(shape, sizes) and all([shape[at] is not None for at, _ in self._named]):
            return None
        return [Fault((), f"shape {bracketed(self.dims or ())}", f"shape {bracketed(shape)}")]


class RecordForm(Shaped):
    """`Step`, of any batch size, or `Annotated[Step, "envs time"]`."""

    def __init__(self, cls: Any, dims: Dims | None) -> None:
        super().__init__(dims)
        self.cls = cls
        self._links: list[tuple[str, list[tuple[int, str]]]] = []

    def link(self, names: Collection[str]) -> None:
        """Let the class's fields share those of their dimensions that a signature names too."""
        schema, self._links = getattr(self.cls, "_schema", None), []
        for key, field in schema.fields.items() if schema else ():
            dims: Any = field.spec.kind in ("tensor", "record") and getattr(field.spec, "shape", ())
            if shared := [(at, str(dim)) for at, dim in _places(dims or ()) if dim in names]:
                self._links.append((key, shared))
                names = names if field.optional else set(names) - set(dims)  # one field tells

    def faults(self, value: Any, sizes: Sizes) -> list[Fault] | None:
        if not isinstance(value, self.cls):
            return self._refuse("a record" if self.cls is Branch else self.cls.__name__, value)
        batch = value._batch
        found = None if self._fits(batch, sizes) else self._explain(batch, sizes, "batch size")
        for key, shared in self._links:
            if key in value._data:
                shape = value._shape_at((key,))[len(batch) :]
                for at, name in shared:
                    if sizes.setdefault(name, shape[at]) != shape[at]:
                        fault = Fault((key,), f"{name} = {sizes[name]}", f"{name} = {shape[at]}")
                        found = [*(found or ()), fault]
        return found


class TupleForm(Form):
    """A tuple, or a named one, with a form or None for each item."""

    def __init__(self, items: list[Form | None]) -> None:
        self.items = items

    def parts(self) -> list[Form]:
        return [part for item in self.items if item for part in item.parts()]

    def faults(self, value: Any, sizes: Sizes) -> list[Fault] | None:
        if not isinstance(value, (tuple, list)) or len(value) != len(self.items):
            return self._refuse(f"a tuple of {len(self.items)}", value)
        return _each([(at, form, value[at]) for at, form in enumerate(self.items)], sizes)


class EachForm(Form):
    """A sequence, or a mapping, whose values have one form."""

    def __init__(self, item: Form, container: type[Any]) -> None:
        self.item, self.container = item, container

    def parts(self) -> list[Form]:
        return self.item.parts()

    def faults(self, value: Any, sizes: Sizes) -> list[Fault] | None:
        if isinstance(value, Branch) or not isinstance(value, self.container):
            is_left = value is not None  # such as a record for a mapping, or a dataset for a list
            return None if is_left else self._refuse(f"a {self.container.__name__}", value)
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return _each([(key, self.item, item) for key, item in items], sizes)


def _each(items: Iterable[tuple[Any, Form | None, Any]], sizes: Sizes) -> list[Fault] | None:
    found = []
    for key, form, value in items:
        if form is not None and (faults := form.faults(value, sizes)):
            found += under(str(key), faults)
    return found or None


def unwrapped(hint: Any) -> tuple[Any, tuple[Any, ...], bool]:
    """An annotation's core, its extras, and whether it takes None."""
    members = [arg for arg in get_args(hint) if arg is not type(None)]
    if get_origin(hint) in UNIONS and len(members) < len(get_args(hint)):
        return *unwrapped(functools.reduce(operator.or_, members))[:2], True
    if is_jaxtyping(hint):
        dims = " ".join(map(_jaxtyping_dim, hint.dim_str.split()))
        return hint.array_type, (dims, *filter(None, [jaxtyping_dtype(hint)])), False
    return tuple(peel(hint, {}))  # type: ignore[return-value]


def _jaxtyping_dim(text: str) -> str:
    """What has no counterpart, such as `#broadcast` or `dim+1`, takes any size."""
    text = text.rpartition("=")[2]
    if "*" in text[:2] or text == "...":
        return "..."
    return text if text.isdigit() or (text.isidentifier() and text[0] != "_") else "_"


def form_of(hint: Any) -> Form | None:
    """What an annotation declares of tensors and records, if anything."""
    core, extras, optional = unwrapped(hint)
    if (form := _form(core, extras)) is not None:
        form.optional = optional
    return form


def _form(core: Any, extras: tuple[Any, ...]) -> Form | None:
    origin, args = get_origin(core) or core, get_args(core)
    if is_class(core, Tensor):
        return TensorForm(tensor_spec(extras, whole=True))
    if is_class(origin, Branch) or (core is Self and extras):
        dims = declared_shape(extras, whole=True)
        if any(map(is_ragged, dims or ())) or tensor_spec(extras, True) != TensorSpec(None, dims):
            name = getattr(core, "__name__", "Self")
            raise BadDeclaration(
                "a record takes only its batch dimensions, none of them ragged, "
                f'as in Annotated[{name}, "envs time"]'
            )
        return RecordForm(Branch if core is Self else vars(origin).get("_origin", origin), dims)
    if is_class(core, tuple) and hasattr(core, "_fields"):
        hints = get_type_hints(core, include_extras=True)
        origin, args = tuple, tuple([hints.get(name) for name in core._fields])
    if origin is tuple and args[-1:] != (...,):
        items = [None if arg is core else form_of(arg) for arg in args]
        return TupleForm(items) if any(items) else None
    if is_class(origin, (Sequence, Mapping)) and args:
        item = form_of(args[-1] if issubclass(origin, Mapping) else args[0])
        return item and EachForm(item, origin)
    return None
