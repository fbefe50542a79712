"""Fields that hold tensors: dense, unbatched and ragged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from .._base.dtypes import Family, dtype_name
from .._base.errors import Fault, ValidationError, mismatch
from .._base.shapes import Dims, is_name, is_ragged, rank_of
from .._base.torch import can_read
from .._leaves import Entry, Ragged, Shape, UnbatchedLeaf, UnbatchedTensor, as_leaf, describe
from .._leaves.casting import wrong_dtype
from .._leaves.coerce import infer_entry
from .._leaves.dense import from_number
from .._leaves.ops import bad_rows
from .._leaves.partition import Partition
from .._leaves.ragged import is_jagged, is_strided_nested
from .._leaves.rows import map_rows, renest, unnest
from .._leaves.strided import Strided
from .._leaves.unbatched import unmarked
from .constraints import Constraints
from .markers import Fill, Options
from .parsing import Column, convert, measure
from .spec import Scope, Spec, Verdicts


@dataclass(frozen=True)
class TensorSpec(Spec):
    """A tensor whose shape starts with the batch size."""

    kind: ClassVar[str] = "tensor"

    dtype: torch.dtype | Family | None = None
    shape: Dims | None = None
    constraints: Constraints | None = None

    @property
    def dim_names(self) -> tuple[str, ...]:
        return tuple([str(dim) for dim in self.shape or () if is_name(dim)])

    @property
    def is_ranked(self) -> bool:
        return self.is_batched and rank_of(self.shape) is not None

    def describe(self) -> str:
        dtype = "" if self.dtype is None else f" of {dtype_name(self.dtype)}"
        return f"a {'ragged ' * (self.kind == 'ragged')}tensor{dtype}"

    def facts(self) -> dict[str, Any]:
        limits = self.constraints.to_dict() if self.constraints else {}
        return {"dtype": self.dtype, "shape": self.shape, "constraints": limits}

    def admits_dtype(self, dtype: torch.dtype) -> bool:
        if isinstance(self.dtype, Family):
            return dtype in self.dtype.members
        return self.dtype is None or self.dtype is dtype

    def settle(self, value: Any) -> Shape | None:
        shape = measure(value) if self.is_ranked else None
        rank = len(self.shape or ())
        if shape is None or (rank and isinstance(value, list) and shape[-1] == 0):
            return None  # an empty list has lost its inner dimensions
        return shape[: max(len(shape) - rank, 0)]

    def admit(self, value: Any, scope: Scope) -> Entry:
        if not isinstance(value, Tensor) or value.is_nested:
            raise self._explain_refusal(value)
        if isinstance(value, UnbatchedTensor):
            raise mismatch(self.describe(), "an UnbatchedTensor", "Declare the field Unbatched")
        self._check(value.dtype, tuple(value.shape), self._get_batch(scope), scope)
        return value

    def _get_batch(self, scope: Scope) -> Shape:
        return scope.batch if self.is_batched else ()

    def _explain_refusal(self, value: Any) -> ValidationError:
        hint = ""
        if isinstance(value, (list, tuple, int, float, np.ndarray, np.generic)):
            hint = "Only parse() converts"
        elif isinstance(value, (Ragged, Strided)) or getattr(value, "is_nested", False):
            hint = "Declare a ragged dimension as '~name'"
        return mismatch(self.describe(), describe(value), hint)

    def _check(
        self, dtype: torch.dtype, sizes: tuple[Any, ...], batch: Shape, scope: Scope
    ) -> None:
        faults: list[Fault] = []
        if isinstance(self.dtype, torch.dtype) and self.dtype is not dtype:
            faults += wrong_dtype(self.dtype, dtype).errors
        elif isinstance(self.dtype, Family) and not self.admits_dtype(dtype):
            faults += mismatch(f"a dtype that is {self.dtype}", dtype_name(dtype)).errors
        dims = ("...",) if self.shape is None else self.shape
        try:
            if sizes[: len(batch)] != batch or not scope.fits(dims, sizes[len(batch) :]):
                expected = f"shape {bracketed((*batch, *dims))}"
                raise mismatch(expected, f"shape {bracketed(sizes)}", _remedy(dims, sizes, batch))
        except ValidationError as error:
            faults += error.errors
        if faults:
            raise ValidationError(faults)

    def scan(self, entry: Entry, rank: int, verdicts: Verdicts = None) -> None:
        if self.constraints is None:
            return
        values = self._get_values(entry)
        if verdicts is not None and can_read(values):
            verdicts += self.constraints.verdicts(values)
        else:
            faults = [
                fault
                for expected, found, rows in self._find_offences(self.constraints, entry, rank)
                for fault in bad_rows(rows, expected, found).errors
            ]
            if faults:
                raise ValidationError(faults)

    def _get_values(self, entry: Entry) -> Any:
        return as_leaf(entry)._payload()

    def _find_offences(self, constraints: Constraints, entry: Entry, rank: int) -> list[Any]:
        return list(constraints.offences(self._get_values(entry), rank if self.is_batched else 0))

    def convert(self, value: Any, scope: Scope) -> Any:
        batch = self._get_batch(scope)
        if isinstance(value, (list, tuple)) and math.prod(batch) == 0:
            unnest(value, batch)
            return torch.empty((*batch, *self._guess_sizes(scope)), dtype=self.made_dtype())
        return convert(value, self.dtype, batch)

    def _guess_sizes(self, scope: Scope) -> Shape:
        """A row's shape where there is no row to measure: what nothing binds is 0."""
        dims = [dim for dim in self.shape or () if dim != "..." and not is_ragged(dim)]
        return tuple([dim if isinstance(dim, int) else scope.dims.get(dim, 0) for dim in dims])

    def made_dtype(self) -> torch.dtype:
        """The dtype of a value that is made up for the field."""
        if isinstance(self.dtype, Family):
            return self.dtype.default
        return self.dtype or torch.get_default_dtype()

    def default(self, options: Options, scope: Scope) -> Any:
        if not isinstance(options.default, Fill):
            return super().default(options, scope)
        value, dtype, device = options.default.value, self.made_dtype(), scope.validation.device
        if callable(value):
            place = device or torch.empty(()).device
            return self._make(scope, lambda shape: value(torch.Size(shape), dtype, place))
        return self._make(scope, lambda shape: from_number(value, dtype, device, shape))

    def draw(self, scope: Scope) -> Any:
        dtype, device = self.made_dtype(), scope.validation.device
        if scope.validation.draw == "zeros":
            return self._make(scope, lambda shape: torch.zeros(shape, dtype=dtype, device=device))
        if scope.validation.draw == "expanded zeros":
            return self._make(scope, torch.zeros((), dtype=dtype, device=device).expand)
        constraints = self.constraints or Constraints()
        return self._make(scope, lambda shape: constraints.draw(shape, dtype, device))

    def _make(self, scope: Scope, factory: Any) -> Any:
        return factory((*self._get_batch(scope), *scope.sizes(self.shape or ())))


class UnbatchedSpec(TensorSpec):
    """A tensor without batch dimensions."""

    kind: ClassVar[str] = "unbatched"
    is_batched: ClassVar[bool] = False

    def admit(self, value: Any, scope: Scope) -> Entry:
        if isinstance(value, UnbatchedLeaf):
            super().admit(value.tensor, scope)
            return value.marked_as(False)
        return UnbatchedLeaf(super().admit(unmarked(value), scope))

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, Column):
            value = value.only_value()
        elif self._is_column(value, scope):
            value = Column(list(value), scope.batch).only_value()
        return super().convert(value.tensor if isinstance(value, UnbatchedLeaf) else value, scope)

    def _is_column(self, value: Any, scope: Scope) -> bool:
        """Whether a value has one dimension too many, with a copy for each row, as in a table."""
        shape, rank = measure(value), rank_of(self.shape)
        if not shape or rank is None or not shape[0]:
            return False
        return len(shape) == rank + 1 and scope.batch == shape[:1]


class RaggedSpec(TensorSpec):
    """A tensor whose rows differ in the length of one axis."""

    kind: ClassVar[str] = "ragged"

    shape: Dims = ()

    @property
    def name(self) -> str:
        """The ragged dimension, with its tilde."""
        return self.ragged_names[0]

    @property
    def ragged_names(self) -> tuple[str, ...]:
        """Each ragged dimension, with its tilde."""
        return tuple([str(dim) for dim in self.shape if is_ragged(dim)])

    def axes(self, rank: int) -> list[int]:
        """Where the ragged dimensions stand in a row of this rank."""
        return [
            rank - (len(self.shape) - at) if "..." in self.shape[:at] else at
            for at, dim in enumerate(self.shape)
            if is_ragged(dim)
        ]

    def axis(self, rank: int) -> int:
        """The first of `axes`."""
        return self.axes(rank)[0]

    def settle(self, value: Any) -> Shape | None:
        if isinstance(value, (Ragged, Strided)):
            return value._extent()
        if isinstance(value, Tensor) and value.is_nested:
            return (value.size(0),)
        outer: Shape = ()
        level = _listed(value)
        while isinstance(level, (list, tuple)):
            outer, level = (*outer, len(level)), max(level, key=_depth, default=None)
        if isinstance(level, (Tensor, np.ndarray)) and level.ndim:
            extra = level.ndim - len(self.shape) if self.is_ranked and not outer else 0
            return (*outer, *level.shape[: max(extra, 0)])
        if not (outer and self.is_ranked):
            return None
        return outer if level is None and outer == (0,) else outer[: -len(self.shape)]

    def admit(self, value: Any, scope: Scope) -> Entry:
        leaf = Ragged.of(self._or_empty(value, scope), scope.batch, self.axis)
        row = leaf.row_shape()
        if leaf.partition.batch != scope.batch or leaf.axis != self.axis(len(row)):
            raise mismatch(f"shape {bracketed((*scope.batch, *self.shape))}", describe(leaf))
        self._check(leaf.values.dtype, (*scope.batch, *row), scope.batch, scope)
        return leaf.sharing(scope.share(self.name, leaf.partition))

    def _or_empty(self, value: Any, scope: Scope) -> Any:
        """The value, or a leaf if it is lists without a row."""
        if not (isinstance(value, (list, tuple)) and math.prod(scope.batch) == 0):
            return value
        unnest(value, scope.batch)
        return self._make_empty(scope)

    def _make_empty(self, scope: Scope) -> Entry:
        dtype, device = self.made_dtype(), scope.validation.device
        none = Partition.of(torch.zeros(scope.batch, dtype=torch.int64, device="cpu"))
        return self.assemble(
            [none] * len(self.ragged_names),
            self._guess_sizes(scope),
            lambda shape: torch.empty(shape, dtype=dtype, device=device),
        )

    def _items(self, entry: Entry) -> tuple[Tensor, Tensor]:
        """The values, ending in the dimensions that a bound may span, and the offsets of rows."""
        return entry.values, entry.partition.offsets

    def _get_values(self, entry: Entry) -> Any:
        return self._items(entry)[0]

    def _find_offences(self, constraints: Constraints, entry: Entry, rank: int) -> list[Any]:
        offences, (values, offsets) = [], self._items(entry)
        for expected, found, elements in constraints.offences(values, 1):
            before = torch.nn.functional.pad(elements.cumsum(0), (1, 0))
            offences.append((expected, found, before[offsets].diff().view(entry._extent()) > 0))
        return offences

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, Tensor) and value.is_nested and (value.size(0) or is_jagged(value)):
            value = infer_entry(value, ())
        if isinstance(value, (Ragged, Strided)):
            try:
                return value._with_payload(convert(value._payload(), self.dtype, ()))
            except ValidationError:  # to name the rows
                map_rows(lambda row: convert(row, self.dtype, ()), value.rows(), value._extent())
                raise
        if is_strided_nested(value):
            value = []
        given = unnest(_listed(value, len(scope.batch)), scope.batch)
        rows = map_rows(lambda row: convert(row, self.dtype, ()), given, scope.batch)
        return renest(rows and self._restore_empty(rows, given, scope), scope.batch)

    def _restore_empty(self, rows: list[Tensor], given: list[Any], scope: Scope) -> list[Tensor]:
        """An empty list has lost its inner dimensions and has no dtype; other rows have both."""
        model = next((row for row in rows if row.numel()), None)
        for at, row in enumerate(given):
            if isinstance(row, (list, tuple)) and not row and is_ragged(self.shape[0]):
                rest = self._guess_sizes(scope)
                rows[at] = rows[at].new_empty((0, *rest)) if model is None else model[:0]
        return rows

    def _make(self, scope: Scope, factory: Any) -> Any:
        lengths = [scope.size(name) for name in self.ragged_names]
        rest = scope.sizes(tuple([dim for dim in self.shape if not is_ragged(dim)]))
        return self.assemble(lengths, rest, factory)

    def assemble(self, lengths: Sequence[Partition], rest: Shape, factory: Any) -> Entry:
        """A leaf with these lengths and other sizes, of values that `factory` makes for a shape."""
        [partition] = lengths
        values = factory((int(partition.offsets[-1]), *rest))
        return Ragged(values, partition.on(values.device), self.axis(len(rest) + 1))


def _listed(value: Any, rank: int = 0) -> Any:
    """An array of rows as lists of them: its first `rank` dimensions, or all if it has objects."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        return value.tolist()
    if rank and isinstance(value, (Tensor, np.ndarray)) and value.ndim:
        return [_listed(row, rank - 1) for row in value]
    return value


def _depth(value: Any) -> int:
    shape = measure(value)
    return len(shape) + all(shape) if shape else 0


def bracketed(sizes: tuple[Any, ...]) -> str:
    """A shape as errors show it."""
    return f"[{', '.join('~' if size is None else str(size) for size in sizes)}]"


def _remedy(dims: Dims, sizes: tuple[Any, ...], batch: Shape) -> str:
    """The likely fix for a wrong shape."""
    rank, row = rank_of(dims), sizes[len(batch) :]
    if rank is None or sizes[: len(batch)] != batch:
        return ""
    if len(row) == rank + 1 and row[-1] == 1:
        return "Drop the last dimension with .squeeze(-1)"
    if len(row) == rank > 1 and row[-1] == dims[0]:
        return f"Bring the last dimension forward with .movedim(-1, {-rank})"
    if batch and len(sizes) == rank:
        return "A declared shape lists only the dimensions after the batch"
    return ""
