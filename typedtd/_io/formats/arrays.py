"""`.npz` and `.pt` files, which are read whole, and never unpickle code."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._base.errors import FileFormatError, ValidationError, gather, mismatch
from ..._leaves import (
    Branch,
    DenseNode,
    Entry,
    Node,
    RaggedNode,
    SharedTensorNode,
    as_leaf,
    describe,
)
from ..._leaves.dense import to_tensor, visible
from ..._leaves.rows import renest
from ..._record import Record
from ..._schema import RecordSpec
from ..._typed.loose import loosen
from ..atomic import replacing
from ..chunks import KEEPING_DTYPES, Chunk, record_chunk, whole_chunk
from ..columns.reading import row_chunks
from ..format import Format, ReadOptions, WriteOptions, joined
from ..paths import FilePath
from ..spellings import Spellings
from ..table import columns_of
from .json import tables_of


class Npz(Format):
    """NumPy's archive, with an array for each dotted name."""

    def read(self, path: FilePath, cls: Any, options: ReadOptions) -> Iterator[Chunk]:
        """One chunk."""
        if options.verify:
            _verify_archive(path)
        spellings = Spellings(cls._schema, options.keys)
        yield whole_chunk(_read_npz(path, spellings), spellings, KEEPING_DTYPES)

    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """Not through `np.savez`, which would take a key `file` for its own argument."""
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            columns = columns_of(joined(records, options.batch))
            arrays = gather(columns.items(), lambda _, node: _array(node), "an .npz file")
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)


class Pt(Format):
    """What `torch.save` writes."""

    def read(self, path: FilePath, cls: Any, options: ReadOptions) -> Iterator[Chunk]:
        """A record, a dict of fields, or a list of rows."""
        if options.verify:
            _verify_archive(path)
        whole = getattr(cls, "_selected_from", cls)  # all of the file is unpickled
        content, spellings = _read_pt(path, whole), Spellings(cls._schema, options.keys)
        if isinstance(content, Branch):
            yield record_chunk(content)
        elif isinstance(content, Mapping):
            yield whole_chunk(content, spellings, KEEPING_DTYPES)
        else:
            yield from row_chunks(tables_of(content, path, spellings), spellings)

    def write(self, path: FilePath, records: Iterable[Record], options: WriteOptions) -> None:
        """Nested dicts of tensors and builtins, which `torch.load` opens without typedtd."""
        with replacing(path) as file:
            torch.save(_builtins(joined(records, options.batch)), file)


def _verify_archive(path: FilePath) -> None:
    """Compare a zip archive with its checksums, which torch never does, and NumPy not always."""
    if not _is_zip(path):
        return  # torch's first format, or something that its reader will refuse
    try:
        with zipfile.ZipFile(path) as archive:
            listed = archive.infolist()
            if len({member.filename for member in listed}) < len(listed):
                raise zipfile.BadZipFile("two of its members have one name")
            if any([_is_misread(member) for member in listed]):
                raise zipfile.BadZipFile("its list of members is damaged")
            # torch can be told to write none.
            if any([member.CRC for member in listed]) and (damaged := archive.testzip()):
                raise zipfile.BadZipFile(f"{damaged!r} fails its checksum")
    except Exception as error:  # zipfile and zlib each have their own
        raise FileFormatError(f"{path}: not a readable {Path(path).suffix} file: {error}") from None


def _is_zip(path: FilePath) -> bool:
    with Path(path).open("rb") as file:
        return file.read(2) == b"PK"


def _is_misread(member: zipfile.ZipInfo) -> bool:
    """No checksum covers an entry that has swallowed the next, or calls a file a directory."""
    is_directory = member.external_attr & 0x10 and member.file_size
    return bool(is_directory) or b"PK\x01\x02" in member.comment + member.extra


def _read_npz(path: FilePath, spellings: Spellings) -> dict[str, Any]:
    name = ""
    try:
        with np.load(path, allow_pickle=False) as archive:
            values = {}
            for name in archive.files:
                if spellings.wants([name]):
                    values[name] = _unpacked(archive[name])
            return values
    except Exception as error:  # NumPy, zipfile and zlib each have their own
        cause = str(error) if _is_zip(path) else "it is not a zip archive"
        if name and "pickle" in cause:
            cause = f"{name!r} holds pickled objects, which are never loaded"
        raise FileFormatError(f"{path}: not a readable .npz file: {cause}") from None


def _unpacked(array: Any) -> Any:
    """Numbers as a tensor, a structured array as its fields, and any other as lists."""
    if array.dtype.names:
        return {name: _unpacked(array[name].copy()) for name in array.dtype.names}
    if array.dtype.kind in "biufc":
        return to_tensor(array)
    values = array.reshape(-1).tolist()
    if array.dtype.kind in "mM" and int in map(type, values):  # times that Python's cannot hold
        values = list(array.flat)
    return renest(values, array.shape)


def _read_pt(path: FilePath, cls: Any) -> Any:
    """What `torch.save` wrote, if it is tensors, builtins and the classes that `cls` declares."""
    try:
        with torch.serialization.safe_globals(list(_classes(cls, set()))):
            return torch.load(Path(path), map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        cause = (
            f"it needs {named[1]}, and only weights are loaded"
            if named
            else "it is not a torch file"
        )
    except ValidationError:
        raise
    except Exception as error:  # torch's reader raises whatever it runs into
        cause = str(error).partition("\n")[0] or "it is truncated"
    raise FileFormatError(f"{path}: not a readable .pt file: {cause}")


def _classes(cls: Any, seen: set[type]) -> Iterator[Any]:
    if cls._schema is not None and cls not in seen:
        seen.add(cls)
        yield cls
        for field in cls._schema.fields.values():
            if isinstance(field.spec, RecordSpec):
                yield from _classes(field.spec.cls, seen)
            elif (
                declared := getattr(field.spec, "type", None)
            ) and declared.hint not in declared.builtins:
                yield from declared.classes.values()


def _array(node: Node) -> Any:
    try:
        if isinstance(node, (DenseNode, SharedTensorNode)):
            return node.tensor.numpy(force=True)
        if not isinstance(node, RaggedNode):
            array = np.array(values := loosen(node))
            if array.dtype.kind != "O" and array.tolist() == values:
                return array
    except (TypeError, ValueError):
        pass
    raise mismatch("what a NumPy array can hold", describe(node), "Use a safetensors file")


def _builtins(entry: Entry) -> Any:
    if isinstance(entry, Branch):
        return gather(entry._data.items(), lambda _, item: _builtins(item), "a .pt file")
    node = as_leaf(entry)._to_node()
    if isinstance(node, RaggedNode):
        return renest([row.clone() for row in node.rows()], node.partition.batch)
    return visible(node.tensor) if isinstance(node, (DenseNode, SharedTensorNode)) else loosen(node)
