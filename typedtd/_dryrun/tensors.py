"""Made-up tensors and records, with values that most code takes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.errors import ValidationError
from .._base.shapes import Dims, is_name, is_ragged
from .._leaves import Rows, Shape
from .._leaves.partition import Partition
from .._schema import (
    Field,
    MetaSpec,
    RecordSpec,
    RowsSpec,
    Scope,
    StridedSpec,
    TensorSpec,
    ValidationOptions,
)
from .._schema.constraints import Constraints
from .sizes import Dimensions


class CannotMake(Exception):  # noqa: N818
    """There is no way to make up an argument, for the reason given."""


class TensorMaker:
    """For one call."""

    def __init__(self, dimensions: Dimensions, make_value: Callable[[str, Any], Any]) -> None:
        self._dimensions, self._make_value = dimensions, make_value
        self.guesses: dict[int, tuple[Tensor, str]] = {}
        """By their ids, the tensors whose dtype or shape is not declared, and which that is."""

    def shape(self, dims: Dims, open_as: tuple[str, ...] = ()) -> Shape:
        """The sizes of some dimensions, with `open_as` in place of `...`."""
        spelled = [each for dim in dims for each in (open_as if dim == "..." else (dim,))]
        self._dimensions.constants.update(dim for dim in dims if isinstance(dim, int))
        return tuple(
            dim if isinstance(dim, int) else self._dimensions.size(dim.lstrip("~"))
            for dim in spelled
        )

    def tensor(self, name: str, spec: TensorSpec, batch_name: str) -> Tensor:
        """An argument."""
        if spec.shape is None:
            raise CannotMake(
                f'`{name}` has no shape. Declare one, as in Annotated[Tensor, "batch"]'
            )
        shape = self.shape(spec.shape, (batch_name,))
        self._dimensions.layouts.add(spec.shape[1:] or spec.shape)
        if len(spec.shape) > 1:
            self._dimensions.leading.add(str(spec.shape[0]))
        if not any(map(is_ragged, spec.shape)):
            return self._values(name, spec, shape)
        if isinstance(spec, StridedSpec):
            each = dataclasses.replace(spec, shape=spec.shape[1:])
            return self._tensor_field(name, each, Scope(shape[:1]))._read()  # type: ignore[no-any-return]
        rows = [(n, *shape[2:]) for n in _lengths(shape[:1], shape[1]).tolist()]
        return torch.nested.as_nested_tensor(
            [self._values(name, spec, row) for row in rows], layout=torch.jagged
        )

    def record(self, name: str, cls: Any, batch: Shape, outer: tuple[Any, ...] = ()) -> Any:
        """With its optional fields filled."""
        if (schema := getattr(cls, "_schema", None)) is None:
            raise CannotMake(f"`{name}` is a record without declared fields")
        scope, values = Scope(batch), {}
        for key, field in schema.fields.items():
            if getattr(field.spec, "cls", None) in (*outer, cls) and field.optional:
                continue  # or it would never end
            try:
                values[key] = self._field(f"{name}.{field.name}", field, scope, (*outer, cls))
            except CannotMake:
                if field.required:
                    raise
        try:
            return cls._build_checked(values, batch, None, None, ValidationOptions(scanning=False))
        except (ValidationError, ValueError, AssertionError) as error:
            raise CannotMake(f"{cls.__name__} refuses made-up values: {error}") from None

    def _field(self, name: str, field: Field, scope: Scope, outer: tuple[Any, ...]) -> Any:
        spec = field.spec
        if isinstance(spec, RecordSpec):
            return self.record(name, spec.cls, (*scope.batch, *self.shape(spec.shape)), outer)
        if isinstance(spec, TensorSpec):
            return self._tensor_field(name, spec, scope)
        if isinstance(spec, MetaSpec) and spec.dim is not None:
            return self._dimensions.size(spec.dim)
        if field.has_default:
            return spec.default(field.options, scope)
        if isinstance(spec, RowsSpec):
            count = math.prod(scope.batch)
            return Rows._of(
                [self._make_value(name, spec.type.hint) for _ in range(count)], scope.batch
            )
        if isinstance(spec, MetaSpec):
            return self._make_value(name, spec.type.hint)
        return self._values(name, TensorSpec(), scope.batch)

    def _tensor_field(self, name: str, spec: TensorSpec, scope: Scope) -> Any:
        dims = spec.shape or ()
        self._dimensions.layouts.add(dims)
        for dim in dict.fromkeys(dim for dim in dims if is_name(dim) or dim == "_"):
            [size] = self.shape((dim,))
            ragged = is_ragged(dim) and Partition.of(_lengths(scope.batch, size))
            scope.dims.setdefault(str(dim), ragged or size)
        return spec._make(scope, lambda shape: self._values(name, spec, shape))

    def _values(self, name: str, spec: TensorSpec, shape: Shape) -> Tensor:
        dtype, limits, choice = spec.made_dtype(), spec.constraints, self._dimensions.choice
        if limits and (dtype.is_floating_point or limits.one_hot or limits.multiple_of):
            is_bounded = limits != Constraints(finite=True)
            tensor = limits.draw(shape, dtype, None) if is_bounded else _fractions(shape, dtype)
        elif dtype.is_floating_point or dtype.is_complex:
            tensor = _fractions(shape, dtype)
        else:
            has_ones = choice.has_ones and dtype is not torch.bool
            steps = torch.ones(shape, dtype=torch.bool) if has_ones else _flags(shape)
            low, high = (_bound(limits or Constraints(), shape, dtype, side) for side in (0, 1))
            tensor = torch.where(steps, high, low).to(dtype)
        if spec.dtype is None or spec.shape is None:
            lacking = "shape" if spec.shape is None else "dtype"
            self.guesses[id(tensor)] = tensor, f"`{name}` has no declared {lacking}"
        return tensor.requires_grad_(choice.has_grads and dtype.is_floating_point)


def _fractions(shape: Shape, dtype: torch.dtype) -> Tensor:
    """They serve as probabilities and as scales too."""
    return (0.1 + 0.8 * torch.rand(shape)).to(dtype)


def _flags(shape: Shape) -> Tensor:
    """As a mask, they keep some of each row and never all."""
    flags = torch.rand(shape) < 0.5
    if shape and shape[-1]:
        flags[..., :2], flags[..., -1] = True, shape[-1] == 1
    return flags


def _bound(limits: Constraints, shape: Shape, dtype: torch.dtype, side: int) -> Tensor:
    elements = limits.by_element()
    return elements.assemble(
        shape, lambda one, part: torch.full(part, _near_zero(one, dtype)[side])
    )


def _near_zero(limits: Constraints, dtype: torch.dtype) -> tuple[int, int]:
    """0 and 1, which are valid indices, or the two integers nearest to them within the bounds."""
    low, high = limits.closed_range(dtype)
    first = max(low, min(0, high - 1))
    return first, min(first + 1, high)


def _lengths(batch: Shape, longest: int) -> Tensor:
    return (longest - torch.arange(math.prod(batch)) % 3).clamp(min=1).reshape(batch)
