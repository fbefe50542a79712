"""Records to and from files, and checking a file without holding it in memory."""

from __future__ import annotations

import dataclasses
import math
import os
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from .._errors import FIRST_ROWS, Fault, ValidationError
from .._formats import FilePath, RecordFile, Window, write_record
from .._formats.kinds import format_of
from .._formats.maps import map_of
from .._leaves import Shape, Tree, as_leaf
from .._schema import Intake, audit
from .buffers import zeroed
from .core import Core, Device, as_tree, to_device
from .packed import pack, repacked

Layout: TypeAlias = Literal["fields", "rows"]

_UNSCANNED = Intake(scanning=False)


class Files(Core):
    """A record file is a safetensors file with the record's structure in its header."""

    __slots__ = ()

    _load_foreign: ClassVar[Any]
    """Set by the layer that reads other formats, which stands on typed records."""

    _directories: ClassVar[Any]

    def save(
        self,
        path: FilePath,
        *,
        layout: Layout = "fields",
        format: Literal["typedtd", "tensordict"] = "typedtd",
    ) -> Self:
        """Write the record as one file, without pickling. The old file survives any failure.

        Args:
            path: The file.
            layout: With "rows", the file holds packed rows, and loads as such.
            format: "tensordict" writes a directory that tensordict can load instead.
        """
        if format == "tensordict" and layout == "fields":
            self._check_deeply()
            self._directories.write(self, path)
        elif format == "typedtd":
            self._save(path, layout)
        else:
            raise ValueError(f"there is no format {format!r} with the layout {layout!r}")
        return self

    def _save(self, path: FilePath, layout: Any, blank: bool = False) -> None:
        self._check_deeply()
        record = self
        if checked_layout(layout) == "rows" and getattr(self._data, "block", None) is None:
            source = self._dense()._aliased(torch.detach)
            record = pack(source, _nothing, copying=False) if blank else pack(source, zeroed)
        block = getattr(record._data, "block", None) if layout == "rows" else None
        write_record(record, path, block and (block.layout, block.buffer), blank)

    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        device: Device | None = None,
        verify: bool = False,
        allow_pickle: bool = False,
    ) -> Self:
        """Read a file that `save` wrote, or any data file or dataset, as a record of this class.

        Tensors are mapped copy-on-write: they are read when used, and writes never reach the file.
        An earlier version of the class is migrated. Other formats are told by their suffix.

        Args:
            path: The file, or a directory.
            device: Where to move the tensors.
            verify: Read the whole file now, and compare it with its checksums.
            allow_pickle: Unpickle the values of a tensordict directory, which can run any code.
        """
        kind = format_of(path)
        if verify and kind not in ("safetensors", "dataset"):
            warnings.warn(f"{path} has no checksums to verify", stacklevel=2)
        if kind in ("safetensors", "tensordict"):
            record: Self = cls._opened(path, verify=verify, allow_pickle=allow_pickle)[0]
        else:
            record = cls._load_foreign(cls, path, verify)
        return record if device is None else record._moved(to_device(device))

    @classmethod
    def _opened(
        cls,
        path: FilePath,
        *,
        verify: bool = False,
        lazy: bool = False,
        writable: bool = False,
        allow_pickle: bool = False,
    ) -> tuple[Any, Any, Callable[[], None]]:
        """A record; and if it is writable, its map and what seals the file again."""
        if format_of(path) == "tensordict":
            plain = cls._directories.read(path, allow_pickle=allow_pickle, writable=writable)
            return (
                (
                    _adopted(cls, as_tree(plain._densified(torch.strided)), path)
                    if cls._schema
                    else plain
                ),
                None,
                _nothing_to_do,
            )
        with RecordFile(path) as file:
            if verify and file.has_checksums:
                file.verify()
            elif verify:
                warnings.warn(f"{file.path} has no checksums to verify", stacklevel=3)
            mapped, seal = file.share() if writable else (None, _nothing_to_do)
            record = _adopted(cls, file.read(cls._schema, lazy=lazy), path)
            if mapped is not None:
                _check_mapped(record, path)
                file.unseal(mapped)
        return (record if file.buffer is None else repacked(record, file.buffer)), mapped, seal


def checked_layout(layout: Any) -> Layout:
    """A user's layout."""
    if layout not in ("fields", "rows"):
        raise ValueError(f"the layout is 'fields' or 'rows', not {layout!r}")
    return layout  # type: ignore[no-any-return]


def _nothing(shape: Shape, dtype: torch.dtype, device: Any) -> Tensor:
    """Rows of zeros that take the memory of one."""
    return torch.zeros(shape[-1], dtype=dtype).expand(shape)


def _nothing_to_do() -> None:
    pass


def _adopted(cls: Any, tree: Tree, path: FilePath) -> Any:
    try:
        return cls._adopt(tree, batch_of(cls, tree), Intake())
    except ValidationError as error:
        raise ValidationError(error.errors, f"{os.fspath(path)} as {cls.__name__}") from None


def _check_mapped(record: Core, path: FilePath) -> None:
    """A default or a migration has made tensors whose writes would be lost."""
    payloads = [(key, as_leaf(entry)._payload()) for key, entry in record._walk()]
    hint = "The file is of an earlier version of the class; run `typedtd migrate`"
    faults = [
        Fault(key, "a tensor in the file", "one that was made on loading", hint)
        for key, tensor in payloads
        if tensor is not None and tensor.numel() and map_of(tensor.untyped_storage()) is None
    ]
    if faults:
        raise ValidationError(faults, os.fspath(path))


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
