"""Reading a record file, or any safetensors file: whole, or a window of rows at a time."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from typing_extensions import Self

from .._dtypes import dtype_name
from .._errors import brief, dotted
from .._keys import Path
from .._leaves import Shape, Tree
from .._schema import Schema
from .header import CHECKSUMS_KEY, OPEN, RECORD_KEY, VERSION, VERSION_KEY
from .maps import Map
from .safetensors import Damage, FilePath, Stored, TensorFile, disguise, parse_json, parse_shape
from .seal import seal, unseal
from .unpacker import Unpacker, Window, member_of, parse_form

_SMALL = 1 << 20  # bytes that are quicker to copy than to map
_WINDOW_BYTES = 1 << 24
_WINDOW_ROWS = 1 << 16  # per-row objects take far more memory than their stored bytes


class RecordFile:
    """An open file whose header has been checked. Reading it runs no code that it names."""

    def __init__(self, path: FilePath, *, outlined: bool = True) -> None:
        """Without `outlined`, its tree is checked only by reading all of it, which must follow."""
        self._file = file = TensorFile(path)
        self.path, self.size = file.path, file.size
        self.is_record = any(key.startswith("typedtd.") for key in file.metadata)
        """False for a plain safetensors file."""
        self.notes = {} if self.is_record else file.metadata
        self.schema: dict[str, Any] | None = None
        """The schema that the file was saved with, as data."""
        self.batch: Shape = ()
        self.buffer: Tensor | None = None
        """The packed rows that the last reading's dense fields are views of."""
        self.tensors = file.tensors
        self.tensor_count = len(file.tensors)
        self.shared_bytes: dict[str, int] = {}
        self._root: Any = None
        self._checksums: Any = None
        self.owners: dict[str, Path] = {}
        try:
            if self.is_record:
                with self._explaining():
                    self._read_document()
                if outlined:
                    self.outline(None)
        except BaseException:
            file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Damage as damage:
            raise self._file.error(str(damage)) from None

    def _read_document(self) -> None:
        metadata = self._file.metadata
        version = metadata.get(VERSION_KEY, "")
        if version != str(VERSION):
            newer = version.isdecimal() and version.strip("0")
            raise Damage(
                f"its format version is {brief(version)}, and this typedtd reads version {VERSION}"
                + ("; upgrade typedtd" if newer else "")
            )
        document = parse_json(member_of(metadata, RECORD_KEY, str), "its record header")
        self._checksums = parse_json(member_of(metadata, CHECKSUMS_KEY, str), "its checksum list")
        if not isinstance(self._checksums, (dict, type(None))):
            raise Damage(f"its header is damaged: its checksums are {brief(self._checksums)}")
        self.schema = member_of(document, "schema", (dict, type(None)))
        self._root = member_of(document, "tree", dict)
        self.batch = parse_shape(self._root.get("batch"), "the batch size")
        declared = member_of(document, "tensors", dict)
        for name in declared.keys() ^ self.tensors.keys():
            flaw = "missing" if name in declared else "not part of the record"
            raise Damage(f"the tensor {brief(name)} is {flaw}")
        self.tensors = {
            name: _undisguised(name, self.tensors[name], declared[name]) for name in declared
        }

    @property
    def has_checksums(self) -> bool:
        """Whether `verify` has anything to compare with."""
        return self._checksums is not None and self._checksums.get("record") != OPEN

    def share(self) -> tuple[Map, Callable[[], None]]:
        """Have writes to what is read from now on reach the file. Gives what ends that, too."""
        mapped = self._file.share()
        if self._checksums is None:
            return mapped, mapped.memory.flush
        with self._explaining():
            names = list(member_of(self._checksums, "tensors", dict))
            if set(names) != self.tensors.keys():
                raise Damage("its checksums are not those of its tensors")
        document = self._file.metadata[RECORD_KEY]
        return mapped, functools.partial(seal, mapped, document, self.tensors, names)

    def unseal(self, mapped: Map) -> None:
        """Have the file say that it has no checksums."""
        if self._checksums is not None:
            unseal(mapped)

    def verify(self, advance: Callable[[int], object] = int) -> None:
        """Compare the header and every tensor with their checksums."""
        with self._explaining():
            document = self._file.metadata[RECORD_KEY].encode(errors="replace")
            if member_of(self._checksums, "record", str) != f"{zlib.crc32(document):08x}":
                raise Damage("its header fails its checksum")
            sums = member_of(self._checksums, "tensors", dict)
            damaged = [
                dotted(self.owners.get(name, (name,)))
                for name, stored in sorted(self.tensors.items(), key=lambda item: item[1].start)
                if sums.get(name) != f"{self._file.checksum(stored, advance):08x}"
            ]
            if damaged:
                raise Damage(f"the data of {', '.join(dict.fromkeys(damaged))} fails its checksum")

    def read(self, schema: Schema | None, window: Window | None = None, lazy: bool = False) -> Tree:
        """The entries, with values decoded by the types that `schema` declares.

        With `lazy`, nothing is copied, and a per-row value is decoded each time that it is used.
        """
        self._file.allow(0 if lazy else _SMALL if window is None else 4 * _WINDOW_BYTES)
        unpacker = Unpacker(self, window, lazy=lazy)
        tree = self._tree(unpacker, schema)
        self.buffer = next(iter(unpacker.buffers.values()), None)
        return tree

    def outline(self, schema: Schema | None) -> Tree:
        """The entries with their dtypes and shapes, and none of their rows."""
        return self._tree(Unpacker(self, None, hollow=True), schema)

    def tensor(self, stored: Stored, shape: Shape, first: int) -> Tensor:
        """Some of a tensor's elements."""
        return self._file.read(stored, shape, first)

    def _tree(self, unpacker: Unpacker, schema: Schema | None) -> Tree:
        with self._explaining():
            if self.is_record:
                return unpacker.whole(self._root, schema)
            return unpacker.dotted({name: name for name in self.tensors}, schema, 1)

    def windows(self) -> Iterator[Window]:
        """Windows that cover the batch in order, each of a bounded size if a row is."""
        batch, rows = self.batch, math.prod(self.batch)
        batched_bytes = max(1, self.size - sum(self.shared_bytes.values()))
        most = max(1, min(_WINDOW_ROWS, rows * _WINDOW_BYTES // batched_bytes))
        if rows <= most or self.size < rows:  # the latter: next to no data, however many rows
            yield Window(0, batch)
            return
        dim = next(dim for dim in range(len(batch)) if math.prod(batch[dim + 1 :]) <= most)
        size, inner = batch[dim], math.prod(batch[dim + 1 :])
        step = most // inner
        for outer, at in itertools.product(range(math.prod(batch[:dim])), range(0, size, step)):
            shape = (*[1] * dim, min(step, size - at), *batch[dim + 1 :])
            yield Window((outer * size + at) * inner, shape)


def _undisguised(name: str, stored: Stored, declared: Any) -> Stored:
    dtype, shape = parse_form(name, declared)
    if disguise(dtype, shape) != stored[:2]:
        raise Damage(
            f"{brief(name)} was saved as {declared[0]} {list(shape)}, and the header now says "
            f"{dtype_name(stored.dtype)} {list(stored.shape)}"
        )
    return stored._replace(dtype=dtype, shape=shape)
