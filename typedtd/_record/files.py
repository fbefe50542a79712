"""Records to and from files, and checking a file without holding it in memory."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from typing_extensions import Self

from .._errors import FIRST_ROWS, Fault, ValidationError
from .._formats import FilePath, RecordFile, Window, write_record
from .._formats.kinds import format_of
from .._leaves import Shape, Tree
from .._schema import Intake, audit
from .core import Core, Device, to_device

_UNSCANNED = Intake(scanning=False)


class Files(Core):
    """A record file is a safetensors file with the record's structure in its header."""

    __slots__ = ()

    _load_foreign: ClassVar[Any]
    """Set by the layer that reads other formats, which stands on typed records."""

    def save(self, path: FilePath) -> Self:
        """Write the record as one file, without pickling. The old file survives any failure."""
        self._check_deeply()
        write_record(self, path)
        return self

    @classmethod
    def load(cls, path: FilePath, *, device: Device | None = None, verify: bool = False) -> Self:
        """Read a file that `save` wrote, or any data file, as a record of this class.

        Tensors are mapped copy-on-write: they are read when used, and writes never reach the file.
        An earlier version of the class is migrated. Other formats are told by their suffix.

        Args:
            path: The file.
            device: Where to move the tensors.
            verify: Read the whole file now, and compare it with its checksums.
        """
        if format_of(path) != "safetensors":
            if verify:
                warnings.warn(f"{path} has no checksums to verify", stacklevel=2)
            foreign: Self = cls._load_foreign(cls, path)
            return foreign if device is None else foreign._moved(to_device(device))
        with RecordFile(path) as file:
            if verify and file.has_checksums:
                file.verify()
            elif verify:
                warnings.warn(f"{file.path} has no checksums to verify", stacklevel=2)
            tree = file.read(cls._schema)
        try:
            record = cls._adopt(tree, batch_of(cls, tree), Intake())
        except ValidationError as error:
            raise ValidationError(error.errors, f"{file.path} as {cls.__name__}") from None
        return record if device is None else record._moved(to_device(device))


def batch_of(cls: type[Core], tree: Tree) -> Shape:
    """The batch size that a file states, or else that its fields imply."""
    if tree.batched or cls._schema is None or cls._schema.implied_batch(tree._data) is None:
        return tree._batch
    return cls._schema.infer_batch(tree._data)


def validate_file(
    cls: type[Core], file: RecordFile, advance: Callable[[float], object] = float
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


def _window_faults(cls: type[Core], tree: Tree, batch: Shape) -> list[Fault]:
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


def merge_fault(found: dict[tuple[Any, ...], Fault], fault: Fault) -> None:
    """Add a fault to those of earlier rows, counting it with any that is the same."""
    first = found.setdefault((fault.path, fault.expected), fault)
    if first is not fault and first.count is not None and fault.count is not None and fault.rows:
        rows = (first.rows + fault.rows)[:FIRST_ROWS]
        merged = dataclasses.replace(
            first,
            count=first.count + fault.count,
            rows=rows,
            lines=(first.lines + fault.lines)[:FIRST_ROWS],
        )
        found[fault.path, fault.expected] = merged
