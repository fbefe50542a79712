"""Fields that hold Python objects, and nested records."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from .._base.errors import ValidationError, mismatch
from .._base.keys import nest
from .._base.shapes import Dims, is_name, rank_of
from .._leaves import (
    Branch,
    Entry,
    Leaf,
    MetaData,
    NonTensorData,
    Repeated,
    Rows,
    Shape,
    Tree,
    as_leaf,
    describe,
    is_mapping,
)
from .._leaves.rows import check_rows, map_rows, unnest
from .._values import ValueType, copied, copied_each
from .._values.nanoseconds import listed
from .markers import Options
from .parsing import Column, from_cell, measure, to_columns
from .spec import Scope, Spec, Verdicts


def bare_value(value: Any) -> Any:
    """A value that a user gives, without the `MetaData` that they may have put around it."""
    return value._value if isinstance(value, MetaData) else value


@dataclass(frozen=True)
class MetaSpec(Spec):
    """One value for the whole batch."""

    kind: ClassVar[str] = "metadata"
    is_batched: ClassVar[bool] = False

    type: ValueType
    dim: str | None = None
    """The dimension whose size this integer is, when one has the field's name."""

    @property
    def dim_names(self) -> tuple[str, ...]:
        return () if self.dim is None else (self.dim,)

    def describe(self) -> str:
        return self.type.name

    def facts(self) -> dict[str, Any]:
        return {"type": self.type.hint}

    def admit(self, value: Any, scope: Scope) -> Entry:
        if not isinstance(value, Leaf):
            value = MetaData._of(value, self.type)
        elif not isinstance(value, MetaData):
            hint = "Metadata cannot be a record; declare each tensor Annotated[Tensor, Unbatched]"
            hint *= isinstance(value, Branch)
            raise mismatch(f"one {self.type} for the whole batch", describe(value), hint)
        elif value._type is not self.type:
            value = MetaData._of(value._value, self.type)
        if self.dim is not None and isinstance(value._value, int):
            scope.bind(self.dim, value._value)
        return value

    def scan(self, entry: Entry, rank: int, verdicts: Verdicts = None) -> None:
        self.type.check(entry._value)  # its owner may have changed it since

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, Column):
            value = value.only_value()
        try:
            return from_cell(self.type, bare_value(value))
        except ValidationError:
            cells = listed(value) if isinstance(value, (Tensor, np.ndarray)) else value
            if not (isinstance(cells, list) and cells and scope.batch == (len(cells),)):
                raise
            with contextlib.suppress(ValidationError):  # a column, in which each row repeats it
                return from_cell(self.type, Column(cells, scope.batch).only_value())
            raise

    def draw(self, scope: Scope) -> Any:
        return super().draw(scope) if self.dim is None else scope.size(self.dim)


@dataclass(frozen=True)
class RowsSpec(Spec):
    """One value per row."""

    kind: ClassVar[str] = "rows"

    type: ValueType

    def describe(self) -> str:
        return f"one {self.type} per row"

    def facts(self) -> dict[str, Any]:
        return {"type": self.type.hint}

    def settle(self, value: Any) -> Shape | None:
        return tuple(value.shape) if isinstance(value, Rows) else None

    def admit(self, value: Any, scope: Scope) -> Entry:
        if not isinstance(value, Leaf):
            if scope.validation.draw and not isinstance(value, (list, tuple)):
                values = copied_each([value] * math.prod(scope.batch))
            else:
                values = unnest(value, scope.batch)
            check_rows(values, scope.batch, self.type)
            return Rows._of(values, scope.batch, self.type)
        rows = value._as_rows(scope.batch)
        if rows is None or rows.shape != scope.batch:
            raise mismatch(f"{self.describe()} {list(scope.batch)}", describe(value))
        return (
            rows
            if rows._type is self.type
            else rows._checked(self.type, share=scope.validation.live)
        )

    def scan(self, entry: Entry, rank: int, verdicts: Verdicts = None) -> None:
        if not entry._is_surely(self.type):
            check_rows(entry._gather(), tuple(entry.shape), self.type)

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, Rows) and value.shape == scope.batch and value._is_surely(self.type):
            return value._checked(self.type)
        if scope.batch and hasattr(value, "tolist"):
            value = listed(value)
        elif isinstance(value, Leaf):
            return value
        values = map_rows(partial(from_cell, self.type), unnest(value, scope.batch), scope.batch)
        return Rows._of(values, scope.batch, self.type)

    def default(self, options: Options, scope: Scope) -> Any:
        make = options.factory or (lambda: copied(options.default))
        return Rows._of([make() for _ in range(math.prod(scope.batch))], scope.batch)


class ObjectSpec(RowsSpec):
    """A `TensorClass`'s bare `T`: one value for all rows, until they differ."""

    def describe(self) -> str:
        return f"{self.type}, or one per row"

    def _is_one(self, value: Any, scope: Scope) -> bool:
        return not (scope.batch and isinstance(value, (list, tuple))) or self.type.accepts(value)

    def admit(self, value: Any, scope: Scope) -> Entry:
        if type(value) is Repeated and value._type is self.type:
            return value
        if isinstance(value, MetaData):
            value = value._value
        elif isinstance(value, Leaf) or not self._is_one(value, scope):
            return super().admit(value, scope)
        self.type.check(value)
        return Repeated(value, self.type)

    def scan(self, entry: Entry, rank: int, verdicts: Verdicts = None) -> None:
        if isinstance(entry, MetaData):
            self.type.check(entry._value)
        else:
            super().scan(entry, rank)

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, Leaf) or not self._is_one(value, scope):
            return super().convert(value, scope)
        return NonTensorData(self.type.convert(value))

    def default(self, options: Options, scope: Scope) -> Any:
        return NonTensorData(Spec.default(self, options, scope))


@dataclass(frozen=True)
class RecordSpec(Spec):
    """A nested record, whose batch size is its parent's followed by `shape`."""

    kind: ClassVar[str] = "record"

    cls: Any
    shape: Dims = ()

    @property
    def dim_names(self) -> tuple[str, ...]:
        return tuple([str(dim) for dim in self.shape if is_name(dim)])

    def describe(self) -> str:
        return str(self.cls.__name__)

    def facts(self) -> dict[str, Any]:
        return {"type": self.cls, "shape": self.shape}

    def settle(self, value: Any) -> Shape | None:
        own, extra = self._infer_batch(value), rank_of(self.shape)
        return None if own is None or extra is None else own[: max(len(own) - extra, 0)]

    def _infer_batch(self, value: Any) -> Shape | None:
        if isinstance(value, Branch) and getattr(value, "batched", True) is not False:
            return value._batch
        if self.cls._schema is None or not (is_mapping(value) or isinstance(value, Tree)):
            return None
        values = value._data if isinstance(value, Tree) else nest(value.items())
        return self.cls._schema.implied_batch(values)  # type: ignore[no-any-return]

    def batch_of(self, value: Any, batch: Shape) -> Shape:
        """The batch size that a value will have as this field, in a parent of size `batch`."""
        own = self._infer_batch(value) if self.shape or isinstance(value, Branch) else None
        if own is not None and (self.shape or not isinstance(value, Tree) or value.batched):
            return own
        if self.shape:
            for item in (value._data if isinstance(value, Tree) else value).values():
                sizes = as_leaf(item)._extent() if isinstance(item, Leaf) else measure(item)
                if sizes is not None:
                    return sizes[: len(batch) + (rank_of(self.shape) or 0)]
        return batch

    def admit(self, value: Any, scope: Scope) -> Entry:
        if not isinstance(value, (Branch, Mapping)):
            raise mismatch(self.describe(), describe(value))
        drawn = scope.validation.draw and not isinstance(value, Branch)
        outer = scope.batch
        batch = (*outer, *scope.sizes(self.shape)) if drawn else self.batch_of(value, outer)
        if batch[: len(outer)] != outer or not scope.fits(self.shape, batch[len(outer) :]):
            longer = len(batch) > len(outer) and not self.shape
            raise mismatch(
                f"batch size [{', '.join(map(str, (*outer, *self.shape)))}]",
                f"batch size {list(batch)}",
                f'Declare extra dimensions: Annotated[{self.describe()}, "n"]' if longer else "",
            )
        validation = scope.validation
        if validation.dims:
            validation = validation._replace(dims=validation.dims.get(scope.key, {}))
        return self.cls._adopt(value, batch, validation)

    def convert(self, value: Any, scope: Scope) -> Any:
        return to_columns(value, self.cls._schema)[0] if isinstance(value, (list, tuple)) else value

    def draw(self, scope: Scope) -> Any:
        return {}
