"""Records as Ray's blocks, which are Arrow tables, and faults on their way out of a worker."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, get_origin

import pyarrow as pa
import torch
from ray.exceptions import RayTaskError, UserCodeException

from .._api.loading import stored_class
from .._base.errors import ValidationError, brief
from .._io.columns.steady import steady_table
from .._io.doubts import check_trusted
from .._io.exchange import from_arrow
from .._io.table import check_flat
from .._record import Record


def is_record_class(hint: Any) -> bool:
    """Whether an argument or an annotation is one."""
    return get_origin(hint) is None and isinstance(hint, type) and issubclass(hint, Record)


def record_class(cls: Any, parameter: str) -> Any:
    """The class to make batches of, for the one that a user has given."""
    if not is_record_class(cls):
        raise TypeError(f"{parameter} must be a record class, not {brief(cls)}")
    return stored_class(cls)


def to_block(record: Record) -> pa.Table:
    """A record of one batch dimension, on any device."""
    check_flat(record)
    check_trusted(record)
    record._check_deeply()
    dense = record._densify_deeply(torch.strided)
    return steady_table(dense._map_aliasing(lambda tensor: tensor.detach().cpu()))


def from_block(cls: Any, table: pa.Table) -> Any:
    """A record with memory of its own, as Ray may give the block to another task too."""
    return from_arrow(cls, table, copy=True)


class BatchError(ValidationError, UserCodeException):  # type: ignore[misc]
    """Ray takes any other exception from a task for a bug of its own."""


@contextlib.contextmanager
def in_worker() -> Iterator[None]:
    """Have a `ValidationError` reach whatever runs the Ray dataset as one."""
    try:
        yield
    except ValidationError as error:
        raise BatchError(error.errors, error.subject).with_traceback(error.__traceback__) from None


@contextlib.contextmanager
def in_driver() -> Iterator[None]:
    """Raise a worker's `ValidationError` with its own text. Ray's is its cause."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(cause := error.cause, ValidationError):
            raise ValidationError(cause.errors, cause.subject) from error
        raise
