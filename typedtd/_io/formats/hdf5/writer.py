"""Writing an HDF5 file: first a plan of every group and dataset, which may refuse."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import signal
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...._base.dtypes import dtype_name
from ...._base.errors import ValidationError, brief, mismatch
from ...._base.libraries import library
from ...._leaves import (
    DenseNode,
    Node,
    ObjectsNode,
    RaggedNode,
    Shape,
    SharedTensorNode,
)
from ...._leaves.rows import map_rows
from ...._record import Record
from ...._values import ValueType, json
from ...atomic import replacing
from ...doubts import check_trusted
from ...paths import FilePath
from ...tree import RecordNode, is_text, to_array, to_tagged_json
from .. import check_name
from ..recordfile.seal import check_not_open
from . import BITS, NOTE_KEY, VERSION, VERSION_KEY

_SLAB = 1 << 24
_PAGE = 1 << 12


class _Item(NamedTuple):
    """A group or a dataset that is yet to be written."""

    note: dict[str, Any]
    content: Any
    """A dataset's array, or a group's items by key."""


def write(record: Record, path: FilePath, options: dict[str, Any]) -> None:
    """Save a record. `options` are those of h5py's `create_dataset`."""
    h5py = library("h5py")
    if unsafe := options.keys() & {"dtype", "shape", "scaleoffset", "external"}:
        raise TypeError(f"to_h5 stores tensors as they are, so it takes no {min(unsafe)}")
    check_name(path, "hdf5")
    check_not_open(path)
    check_trusted(record)
    record._check_deeply()
    root = _plan_group(RecordNode(record))
    with (
        replacing(path) as draft,
        Spilling(draft.fileno()).holding_errors() as disk,
        h5py.File(disk, "w", track_order=True) as file,
    ):
        file.attrs[VERSION_KEY] = VERSION
        _fill(file, root, options, disk)


def _fill(target: Any, item: _Item, options: dict[str, Any], disk: Spilling) -> None:
    target.attrs[NOTE_KEY] = json.compact(item.note)
    for key, child in item.content.items() if isinstance(item.content, dict) else ():
        name, data = _name(key, item.content), child.content
        if isinstance(data, dict):
            made = target.create_group(name, track_order=True)
        elif data.ndim and data.size:
            filters = {"fletcher32": data.dtype.kind in "biufc"} | options
            made = target.create_dataset(name, data.shape, data.dtype, **filters)
            _copy(data, made, disk)
        else:  # HDF5 has no filters for scalars, and no chunks for empty datasets
            made = target.create_dataset(name, data=data)
        _fill(made, child if name == key else _Item(child.note | {"key": key}, data), options, disk)


def _copy(data: Any, dataset: Any, disk: Spilling) -> None:
    """Whole chunks at a time, so that a full disk ends it before much has gone to memory."""
    unit = dataset.chunks[0] if dataset.chunks else 1
    step = unit * max(1, _SLAB // data[:unit].nbytes)
    for start in range(0, len(data), step):
        dataset[start : start + step] = data[start : start + step]
        disk.check()


def _name(key: str, keys: dict[str, Any]) -> str:
    """The key itself wherever HDF5 allows it."""
    if key not in ("", ".") and not re.search("[/\0]", key):
        return key
    name = re.sub("[/\0%.]", lambda match: f"%{ord(match[0]):02X}", key) or "%"
    while name in keys:
        name += "%"
    return name


def _plan_group(record: RecordNode) -> _Item:
    return _Item(record.note(), record.each(_plan_entry))


def _plan_entry(key: str, node: Node | RecordNode) -> _Item:
    if not is_text(key):
        raise mismatch("a key that UTF-8 can spell", brief(key))
    if isinstance(node, RecordNode):
        return _plan_group(node)
    if isinstance(node, (DenseNode, SharedTensorNode)):
        return _plan_tensor(node)
    if isinstance(node, RaggedNode):
        parts = {"values": node.values, "offsets": node.partition.offsets.long()}
        note = {"kind": node.kind, "batch": node.partition.batch, "axis": node.axis}
        return _Item(note, {name: _plan_tensor(DenseNode(part)) for name, part in parts.items()})
    if isinstance(node, ObjectsNode):
        return _plan_strings(*node)
    return _plan_strings([node.value], (), node.declared, node.kind)


def _plan_tensor(node: DenseNode | SharedTensorNode) -> _Item:
    tensor = node.tensor.detach()
    try:
        return _Item({"kind": node.kind}, to_array(tensor))
    except ValidationError:
        bits = tensor.resolve_conj().resolve_neg().view(BITS[tensor.itemsize])
        return _Item({"kind": node.kind, "dtype": dtype_name(tensor.dtype)}, to_array(bits))


def _plan_strings(values: list[Any], shape: Shape, declared: ValueType, kind: str) -> _Item:
    plain = all(is_text(value) and "\0" not in value for value in values)

    def text(value: Any) -> Any:
        data = to_tagged_json(value, declared)  # which is the value, if that is plain text
        return data if plain else json.compact(data)

    strings = np.array(map_rows(text, values, shape), library("h5py").string_dtype())
    return _Item({"kind": kind, "encoding": "text" if plain else "json"}, strings.reshape(shape))


class Spilling(io.RawIOBase):
    """A new file whose writes go to memory once one has failed, so that HDF5 can read them back.

    HDF5 crashes if a write fails while it closes a dataset. The owner calls `check` wherever an
    error is safe.
    """

    def __init__(self, descriptor: int) -> None:
        self._file = io.FileIO(descriptor, "r+", closefd=False)
        self._at = self._size = 0
        self._error: BaseException | None = None
        self._pages: dict[int, bytearray] = {}

    @contextlib.contextmanager
    def holding_errors(self) -> Iterator[Spilling]:
        """Also hold back what signal handlers raise, as for Ctrl-C. The block ends with `check`."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(ValueError):  # only the main thread handles signals
                for number in signal.valid_signals():
                    if callable(handler := signal.getsignal(number)):
                        signal.signal(number, functools.partial(self._handle, handler))
                        stack.callback(signal.signal, number, handler)
            yield self
        self.check()

    def _handle(self, handler: Callable[..., object], *arguments: object) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            self._error = error.with_traceback(None)

    def check(self) -> None:
        """Raise the error that has been held back, if any."""
        if self._error is not None:
            raise self._error

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def truncate(self, size: int | None = None) -> int:
        self._size = self._at if size is None else size
        try:
            if self._error is None:
                self._file.truncate(self._size)
        except OSError as error:
            self._error = error.with_traceback(None)
        return self._size

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and self._error is None:
                self._file.seek(self._at)
                count = self._file.write(rest)
                rest, self._at = rest[count:], self._at + count
        except OSError as error:
            self._error = error.with_traceback(None)  # whose frames point into HDF5's memory
        for number, span, part in self._advance(rest):
            page = self._pages[number] = self._load_page(number)
            page[span] = part
        self._size = max(self._size, self._at)
        return len(whole)

    def readinto(self, buffer: Any) -> int:
        whole = memoryview(buffer).cast("B")
        for number, span, part in self._advance(whole):
            part[:] = self._load_page(number)[span]
        return len(whole)

    def _advance(self, data: memoryview) -> Iterator[tuple[int, slice, memoryview]]:
        """Move on over some bytes, and give each page that they touch with its part of them."""
        while data:
            number, start = divmod(self._at, _PAGE)
            part, data = data[: _PAGE - start], data[_PAGE - start :]
            self._at += len(part)
            yield number, slice(start, start + len(part)), part

    def _load_page(self, number: int) -> bytearray:
        if (page := self._pages.get(number)) is None:
            self._file.seek(number * _PAGE)
            self._file.readinto(page := bytearray(_PAGE))
        return page
