"""Drawing valid records with Hypothesis. Importing this needs the extra."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from hypothesis import assume
from hypothesis import strategies as st

from .._base.dtypes import Complex, Family, Floating, Integer
from .._base.errors import ValidationError
from .._base.keys import nest
from .._base.shapes import Dims, is_name, is_ragged
from .._leaves import Shape
from .._leaves.partition import Partition
from .._leaves.rows import renest
from . import Field, MetaSpec, RaggedSpec, RecordSpec, RowsSpec, Schema, TensorSpec
from .constraints import Constraints

_SIZES = st.integers(1, 4)
_BATCHES = st.lists(st.integers(1, 4), min_size=1, max_size=2) | st.lists(
    st.integers(0, 2), max_size=2
)
_USUAL = {
    Floating: [torch.float32, torch.float64, torch.float16, torch.bfloat16],
    Integer: [torch.int64, torch.int32, torch.int16, torch.uint8],
    Complex: [torch.complex64, torch.complex128],
    None: [torch.float32, torch.int64, torch.bool],
}


def record_strategy(cls: Any, batch_size: Any, dims: Mapping[Any, int], fields: Any) -> Any:
    """See `typedtd.testing.records`."""
    given = cls._schema.stored(fields)
    for key in given.keys() - cls._schema.fields.keys():
        raise TypeError(f"{cls.__name__} has no field {key!r}. {cls._schema.suggest(key)}")
    batches = _BATCHES if batch_size is None else batch_size

    @st.composite
    def records(draw: st.DrawFn) -> Any:
        batch = tuple(draw(batches) if isinstance(batches, st.SearchStrategy) else batches)
        record = _Drawing(draw, batch, nest(dims.items()), 0).record(cls, given)
        try:
            return record._validate_deeply()
        except ValidationError:
            return assume(False)

    return records()


class _Drawing:
    """One record, and the dimensions that its fields share."""

    def __init__(self, draw: Any, batch: Shape, dims: dict[str, Any], depth: int) -> None:
        self._draw, self._batch, self._dims, self._depth = draw, batch, dict(dims), depth

    def record(self, cls: Any, given: Mapping[str, Any]) -> Any:
        schema: Schema | None = cls._schema
        if schema is None:
            return cls._classes.plain(batch_size=self._batch)
        values = {}
        for key, field in sorted(schema.fields.items(), key=lambda item: item[0] not in given):
            if (
                key in given
                or not field.optional
                or (self._depth < 3 and self._draw(st.booleans()))
            ):
                values[field.name] = self._draw_value(field, given.get(key))
            else:
                values[field.name] = None
        return cls(**values, batch_size=self._batch)

    def _draw_value(self, field: Field, strategy: Any) -> Any:
        spec, draw = field.spec, self._draw
        if isinstance(spec, (MetaSpec, RowsSpec)):
            if isinstance(spec, MetaSpec) and spec.dim:
                return self._dims.setdefault(
                    spec.dim, draw(_SIZES if strategy is None else strategy)
                )
            if strategy is None:
                strategy = st.from_type(str if spec.type.hint is Any else spec.type.hint)
                strategy = strategy.filter(spec.type.accepts)
            if isinstance(spec, MetaSpec):
                return draw(strategy)
            return renest([draw(strategy) for _ in range(math.prod(self._batch))], self._batch)
        if strategy is not None:
            return draw(strategy)
        if isinstance(spec, RecordSpec):
            batch, dims = self._batch + self._draw_sizes(spec.shape), self._dims.get(field.key)
            return _Drawing(
                draw, batch, dims if isinstance(dims, dict) else {}, self._depth + 1
            ).record(spec.cls, {})
        assert isinstance(spec, TensorSpec)
        if not isinstance(spec, RaggedSpec):
            row = self._draw_sizes(("...",) if spec.shape is None else spec.shape)
            return self._draw_tensor(spec, (self._batch if spec.is_batched else ()) + row)
        lengths = [self._draw_lengths(name) for name in spec.ragged_names]
        rest = self._draw_sizes(tuple([dim for dim in spec.shape if not is_ragged(dim)]))
        return spec.assemble(lengths, rest, lambda shape: self._draw_tensor(spec, shape))

    def _draw_lengths(self, name: str) -> Any:
        if name not in self._dims:
            length = self._dims.get(name[1:])
            lengths = [
                self._draw(st.integers(0, 4)) if length is None else length
                for _ in range(math.prod(self._batch))
            ]
            self._dims[name] = Partition.of(
                torch.tensor(lengths, dtype=torch.int64).view(self._batch)
            )
        return self._dims[name]

    def _draw_sizes(self, dims: Dims) -> Shape:
        sizes: list[int] = []
        for dim in dims:
            if dim == "...":
                sizes += self._draw(st.lists(_SIZES, max_size=2))
            elif is_name(dim) and dim in self._dims:
                sizes.append(self._dims[str(dim)])
            else:
                sizes.append(dim if isinstance(dim, int) else self._draw(_SIZES))
                self._dims[str(dim)] = sizes[-1]
        return tuple(sizes)

    def _draw_tensor(self, spec: TensorSpec, shape: Shape) -> torch.Tensor:
        limits, dtype = spec.constraints or Constraints(), spec.dtype
        if dtype is None or isinstance(dtype, Family):
            usable = [d for d in _USUAL[dtype] if d.is_complex or limits.is_satisfiable(d)]
            dtype = self._draw(st.sampled_from(usable))
        assert isinstance(dtype, torch.dtype)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._draw(st.integers(0, 2**32 - 1)))
            if dtype.is_complex or limits.one_hot or limits.multiple_of:
                return limits.draw(shape, dtype, torch.device("cpu"))
            picks = self._draw(st.lists(st.integers(0, 4), max_size=2))
            return limits.by_element().assemble(
                shape, lambda each, part: _with_edges(each, part, dtype, picks)
            )


def _with_edges(
    limits: Constraints, shape: Shape, dtype: torch.dtype, picks: list[int]
) -> torch.Tensor:
    """Uniform values never land on a bound, or on zero, or leave the first unit. These do."""
    tensor = limits.draw(shape, dtype, torch.device("cpu"))
    low, high = limits.closed_range(dtype)
    edges = [min(max(value, low), high) for value in (0, -1, 100)]
    edges += [edge for edge in (low, high) if abs(edge) < 2**15]
    for pick in picks:
        edge = tensor.new_full((), edges[pick % len(edges)])
        tensor = torch.where(torch.rand(shape) < 0.3, edge, tensor)
    return tensor
