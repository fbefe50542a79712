"""What every kind of field can do, and the context in which values are checked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from .._base.errors import ValidationError, mismatch
from .._base.shapes import Dims, align, is_name
from .._base.torch import is_compiling
from .._leaves import Entry, Shape
from .._leaves.ops import bad_rows
from .._leaves.partition import Partition
from .._values import copied
from .markers import Options

Verdicts: TypeAlias = list[Tensor] | None
"""Where a scan leaves flags that say if all is well. Given None, it reads them, and explains."""

T = TypeVar("T")


def screened(check: Callable[[Verdicts], T]) -> T:
    """The result of a check that changes nothing. It runs again, to explain, if a value is bad."""
    if is_compiling():
        return check(None)
    verdicts: list[Tensor] = []
    try:
        result = check(verdicts)
    except ValidationError:
        if _all_hold(verdicts):
            raise
    else:
        if _all_hold(verdicts):
            return result
    return check(None)


def _all_hold(verdicts: list[Tensor]) -> bool:
    devices = {verdict.device for verdict in verdicts}
    return all([torch.stack([v for v in verdicts if v.device == d]).all() for d in devices])


class ValidationOptions(NamedTuple):
    """How values are taken in. It passes down to nested records."""

    converting: bool = False
    """Convert lists, arrays and other dtypes, as `parse` does."""
    keeping_dtypes: bool = False
    """With `converting`: leave tensors as they are, as they come from a format that has dtypes."""
    scanning: bool | None = None
    """Whether to scan values; None leaves it to each class's `check_values`."""
    verdicts: Verdicts = None
    live: bool = False
    """Give views of what was passed, never copies."""
    draw: Literal["zeros", "expanded zeros", "rand"] | None = None
    """Make up the fields that are missing."""
    dims: Mapping[str, Any] | None = None
    """Sizes for the fields that are made up, and a dict of them per nested record."""
    device: torch.device | None = None
    """Where defaults are made."""


STRICT = ValidationOptions()


class Scope:
    """One record's batch size, and the dimension names that its fields have bound so far."""

    __slots__ = ("batch", "dims", "key", "owners", "validation")

    def __init__(self, batch: Shape, validation: ValidationOptions = STRICT) -> None:
        self.batch = batch
        self.validation = validation
        self.dims: dict[str, Any] = {}
        """A size for each name, and a partition for each `~name`."""
        self.owners: dict[str, str] = {}
        self.key = ""
        """The field that is being checked."""

    def bind(self, name: str, size: int) -> None:
        """Record the size of a named dimension, or raise if another field gave another."""
        if name not in self.dims:
            self.dims[name], self.owners[name] = size, self.key
        elif self.dims[name] != size:
            expected = f"{name} = {self.dims[name]} as in {self.owners.get(name)}"
            raise mismatch(expected, f"{name} = {size}")

    def share(self, name: str, partition: Partition) -> Partition:
        """The one partition of a ragged dimension. Raises if this one's lengths differ from it."""
        if name not in self.dims:
            self.dims[name], self.owners[name] = partition, self.key
        bound: Partition = self.dims[name]
        if (unequal := bound.differs(partition)) is not None:
            found = "another length" if self.batch else f"length {int(partition.lengths())}"
            length = "" if self.batch else f" {int(bound.lengths())}"
            raise bad_rows(unequal, f"the {name} length{length} of {self.owners.get(name)}", found)
        return bound

    def fits(self, dims: Dims, sizes: tuple[Any, ...]) -> bool:
        """Whether sizes have the declared rank and fixed sizes. If so, binds the names."""
        pairs = align(dims, sizes)
        if pairs is None or any([isinstance(dim, int) and dim != size for dim, size in pairs]):
            return False
        for dim, size in pairs:
            if size is not None and is_name(dim):
                self.bind(str(dim), size)
        return True

    def sizes(self, dims: Dims) -> Shape:
        """The sizes that a shape stands for here, with `...` as no dimensions."""
        return tuple([self.size(dim) for dim in dims if dim != "..."])

    def size(self, dim: int | str) -> Any:
        """What a dimension is bound to. Raises if it is not."""
        if isinstance(dim, int):
            return dim
        if dim in self.dims:
            return self.dims[dim]
        hint = "Give this field a value"
        if self.validation.draw and dim != "_":
            hint = f"Pass dims={{{dim.lstrip('~')!r}: ...}}"
        raise mismatch(f"a size for the dimension {dim!r}", "none", hint)


class Spec:
    """The declared form of one field."""

    kind: ClassVar[str]

    @property
    def dim_names(self) -> tuple[str, ...]:
        """The named dimensions that this field binds, once for each use."""
        return ()

    @property
    def is_ranked(self) -> bool:
        """Whether a valid value always tells the batch size."""
        return False

    is_batched: ClassVar[bool] = True

    @property
    def holds_objects(self) -> bool:
        """Whether it takes values that are neither tensors nor records."""
        return self.kind in ("metadata", "rows")

    def describe(self) -> str:
        """What the field takes, in a few words."""
        raise NotImplementedError

    def facts(self) -> dict[str, Any]:
        """The attributes of the field's `FieldInfo` that depend on its kind."""
        raise NotImplementedError

    def settle(self, value: Any) -> Shape | None:
        """The batch size that a value implies, if it does."""
        return None

    def admit(self, value: Any, scope: Scope) -> Entry:
        """The value as an entry. Raises if it does not fit; reads no tensor's values."""
        raise NotImplementedError

    def scan(self, entry: Entry, rank: int, verdicts: Verdicts = None) -> None:
        """Raise if the values of an admitted entry break the field's constraints."""

    def convert(self, value: Any, scope: Scope) -> Any:
        """What `parse` makes of a value, ready for `admit`."""
        return value

    def default(self, options: Options, scope: Scope) -> Any:
        """The field's default value."""
        return options.factory() if options.factory else copied(options.default)

    def draw(self, scope: Scope) -> Any:
        """A value for `zeros` or `rand`."""
        raise mismatch(self.describe(), "nothing", "Pass it by keyword")

    def admits_dtype(self, dtype: torch.dtype) -> bool:
        """Whether a cast to `dtype` leaves the field valid."""
        return True
