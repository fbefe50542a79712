"""The ways from an open record file to a record, and the records that share a file's bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._base.errors import FileFormatError, ValidationError
from ...._leaves import Tree
from ...._record import R, Record, batch_of
from ...._storage.buffers import Place
from ...._storage.packed import repacked
from ...doubts import distrust
from ...maps import check_mapped, identity_of, map_under
from ...paths import FilePath
from ...tree import RecordNode, adopted
from .reader import RecordFile
from .seal import Map, NotClosed, seals_on
from .writer import Packer


def record_of(cls: Any, tree: Tree, buffer: Tensor | None, path: str) -> Any:
    """What a file holds as a record, which is packed if its fields are views of `buffer`."""
    try:
        batch = batch_of(cls, tree)
    except ValidationError as error:
        raise ValidationError(error.errors, f"{path} as {cls.__name__}") from None
    record = adopted(cls, tree, batch, path)
    return record if buffer is None else repacked(record, buffer)


def whole(cls: Any, file: RecordFile, *, lazy: bool = False) -> Any:
    """All of an open file as a record."""
    return record_of(cls, file.read(cls._schema, lazy=lazy), file.buffer, file.path)


def prepare(file: RecordFile, *, verify: bool, mmap: bool) -> None:
    """Verify a file, and read it into memory, as far as that is asked for."""
    if verify:
        file.verify(keep=not mmap)
    elif not mmap:
        file.keep()


def read_anyway(read: Callable[[bool], R]) -> R:
    """A record that is verified if it can be. If it is damaged, it cannot be saved as it is."""
    try:
        return read(True)
    except NotClosed:
        return read(False)
    except FileFormatError as error:
        damage = str(error)
    record = read(False)
    distrust(record._tensors(), damage)
    return record


def share_file(cls: Any, path: FilePath, *, verify: bool) -> tuple[Any, Map]:
    """A record whose writes reach the file, and its map. Without `verify`, the file is trusted."""
    record, mapped, takes_checksums = _shared(cls, path)
    if takes_checksums:
        mapped.keep_checksums(record._tensors(), verify=verify, is_owner=True)
    return record, mapped


def share_anyway(cls: Any, path: FilePath) -> tuple[Any, Map]:
    """`share_file`, for one that may be damaged. If it is, it keeps the checksums that it fails."""
    try:
        return share_file(cls, path, verify=True)
    except NotClosed:
        return share_file(cls, path, verify=False)
    except FileFormatError as error:
        for seal in seals_on(path):
            seal.note_damage()
        record, mapped, _ = _shared(cls, path)
        distrust(record._tensors(), str(error))
        return record, mapped


def _shared(cls: Any, path: FilePath) -> tuple[Any, Map, bool]:
    # A tensor that is made in inference mode does not count its writes.
    with RecordFile(path, outlined=False) as file, torch.inference_mode(False):
        mapped = Map(path, file.local.identity)
        file.local.share(mapped.storage())
        record = whole(cls, file)
        check_mapped(record, path)
    return record, mapped, file.takes_checksums


def saved_in_place(record: Record, path: FilePath, layout: str) -> bool:
    """Write a mapped record to the disk, if this is its file. A new file would cut it off."""
    identity = identity_of(path)
    for tensor in record._tensors() if identity else ():
        if (mapped := map_under(tensor)) and mapped.identity == identity:
            break
    else:
        return False
    if not (isinstance(mapped, Map) and _is_all_of(record, path, tensor.untyped_storage(), layout)):
        raise ValueError(
            f"{path}: this record is mapped from it, and differs from it in rows, keys or layout. "
            "Replacing the file would lose later writes to the map. Save it elsewhere, or close "
            "the map and then save the record's clone()"
        )
    mapped.sync()
    return True


def _is_all_of(record: Record, path: FilePath, storage: torch.UntypedStorage, layout: str) -> bool:
    with RecordFile(path) as file:
        file.local.share(storage)
        try:
            stored = whole(record._kin, file)
        except ValidationError:
            return False
    ours, theirs = Packer(), Packer()
    return (
        (layout == "fields" or file.buffer is not None)
        and ours.pack(RecordNode(record)) == theirs.pack(RecordNode(stored))
        and all([_is_same(tensor, theirs.tensors[name]) for name, tensor in ours.tensors.items()])
    )


def _is_same(ours: Tensor, stored: Tensor) -> bool:
    """The same place in the file; or the same values, for what is made anew on loading."""
    if (there := map_under(stored)) is None:
        return ours.dtype is stored.dtype and ours.cpu().equal(stored)
    here = map_under(ours)
    return bool(here and here.identity == there.identity and Place.of(ours) == Place.of(stored))
