"""Checking a file against a class without holding it in memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._base.errors import Fault, ValidationError
from ..._leaves import Shape, Tree
from ..._record import Record, batch_of
from ..._schema import ValidationOptions, audit
from ..chunks import merge_fault
from .reader import RecordFile
from .unpacker import Window

_UNSCANNED = ValidationOptions(scanning=False)


def validate_file(
    cls: type[Record], file: RecordFile, advance: Callable[[float], object] = float
) -> list[Fault]:
    """Every way in which a file does not fit a class, found one window of rows at a time.

    Raises FileFormatError if the file is damaged. `advance` hears each fraction of the work done.
    """
    share = 0.5 if file.has_checksums else 1.0
    if file.has_checksums:
        file.verify(lambda nbytes: advance(share * nbytes / file.size))
    outline = file.outline(cls._schema)
    batch, structural = outline._batch, []
    try:
        batch = batch_of(cls, outline)
        cls._adopt(outline, batch, _UNSCANNED)
    except ValidationError as error:
        structural = error.errors
    blamed = {fault.path for fault in structural}
    found: dict[tuple[Any, ...], Fault] = {}
    for window in file.windows():
        tree = file.read(cls._schema, window)
        for fault in _window_faults(cls, tree, window.batch if file.is_record else batch):
            # A field's structure is reported once, with the whole file's shapes.
            if fault.count is not None or not structural:
                merge_fault(found, _located(fault, window, file.batch))
            elif not any(fault.path[: len(path)] == path for path in blamed):
                merge_fault(found, fault)
        advance(share * math.prod(window.batch) / max(math.prod(file.batch), 1))
    return structural + list(found.values())


def _window_faults(cls: type[Record], tree: Tree, batch: Shape) -> list[Fault]:
    try:
        record = cls._adopt(tree, batch, _UNSCANNED)
    except ValidationError:
        return audit(cls._schema, tree, batch)
    return audit(cls._schema, record)


def _located(fault: Fault, window: Window, batch: Shape) -> Fault:
    """A fault with its rows counted from the start of the file."""
    if not (window.start and fault.rows):
        return fault
    corner = [int(at) for at in np.unravel_index(window.start, batch)]

    def moved(row: Any) -> Any:
        if isinstance(row, int):
            return row + corner[0]
        return (*[at + by for at, by in zip(row, corner, strict=False)], *row[len(corner) :])

    return dataclasses.replace(fault, rows=tuple(map(moved, fault.rows)))
