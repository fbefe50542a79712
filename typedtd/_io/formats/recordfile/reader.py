"""Reading a record file, or any safetensors file: whole, or a window of rows at a time."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from typing_extensions import Self

from ...._base.dtypes import dtype_name
from ...._base.errors import FileFormatError, brief, dotted
from ...._base.keys import Path
from ...._leaves import Shape, Tree
from ...._schema import Schema
from ...damage import LARGE, Damage, member_of, parse_json, parse_shape
from ...paths import FilePath, resolve
from ...remote import Remote
from .blocks import Blocks, Expected
from .checksums import Checksums
from .fetched import FetchedFile
from .header import BLOCKS_VERSION, RECORD_KEY, VERSION, VERSION_KEY, roles, with_keys
from .local import LocalFile
from .safetensors import Span, StoredTensor, disguise
from .seal import catch_up, check_data, note_abandoned
from .sums import WHOLE
from .unpacker import RowWindow, Unpacker, parse_form

_OPENING = re.compile(r'\{\s*"schema":\s*(null,\s*"tree":\s*\{\s*"kind"|\{\s*")')
_VERSIONS = [str(version + 1) for version in range(VERSION)]
_WINDOW_BYTES = 1 << 24
_WINDOW_ROWS = 1 << 16  # per-row objects take far more memory than their stored bytes


class RecordFile:
    """An open file whose header has been checked. Reading it runs no code that it names."""

    def __init__(self, path: FilePath, *, outlined: bool = True) -> None:
        """Without `outlined`, its tree is checked only by reading all of it, which must follow."""
        catch_up(at := resolve(path))
        self._file = file = FetchedFile(at) if isinstance(at, Remote) else LocalFile(at)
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
        """Those of the entries that are selected, which at first are all."""
        self.tensor_count = len(file.tensors)
        self.shared_bytes: dict[str, int] = {}
        self.root: Any = None
        """The tree, as the header has it."""
        self.committed = ""
        """The fingerprint that a dataset's manifest has for it, if any."""
        self._checksums: Checksums | None = None
        self.owners: dict[str, Path] = {}
        try:
            if self.is_record:
                with file.explaining():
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

    def _read_document(self) -> None:
        metadata = self._file.metadata
        version = metadata.get(VERSION_KEY, "")
        if version not in _VERSIONS:
            newer = version.isdecimal() and version.strip("0")
            raise Damage(
                f"its format version is {brief(version)}, and this typedtd reads up to {VERSION}"
                + ("; upgrade typedtd" if newer else "")
            )
        self.version, text = int(version), member_of(metadata, RECORD_KEY, str)
        self._checksums = Checksums(self._file)
        if (self._block != WHOLE) != (int(version) >= BLOCKS_VERSION) and self.takes_checksums:
            raise Damage(f"its header is damaged: its checksums are not those of version {version}")
        if len(text) > LARGE:
            self._checksums.check_header()
            if not _OPENING.match(text):
                raise Damage("its record header does not describe a record")
        document = parse_json(text, "its record header")
        self.schema = member_of(document, "schema", (dict, type(None)))
        self.root = member_of(document, "tree", dict)
        self.batch = parse_shape(self.root.get("batch"), "the batch size")
        declared = member_of(document, "tensors", dict)
        for name in declared.keys() ^ self.tensors.keys():
            flaw = "missing" if name in declared else "not part of the record"
            raise Damage(f"the tensor {brief(name)} is {flaw}")
        self.tensors = {
            name: _undisguised(name, self.tensors[name], declared[name]) for name in declared
        }

    @property
    def _block(self) -> int:
        return self._checksums.block if self._checksums else WHOLE

    @property
    def has_checksums(self) -> bool:
        """Whether `verify` has anything to compare with."""
        return self._checksums is not None and self._checksums.are_present

    @property
    def is_open(self) -> bool:
        """Whether it has been mapped for writing, and not closed."""
        return self._checksums is not None and self._checksums.is_open

    @property
    def takes_checksums(self) -> bool:
        """Whether its header has a place for them."""
        return self._checksums is not None and self._checksums.have_a_place

    @property
    def fingerprint(self) -> str:
        """Eight hex digits, from its header alone, that tell it from a file of other contents."""
        return self._checksums.fingerprint if self._checksums else "0" * 8

    @property
    def local(self) -> LocalFile:
        """The file on a disk, for what only that can do."""
        if isinstance(self._file, FetchedFile):
            raise ValueError(f"{self.path} is a URL, and only a local file can be mapped")
        return self._file

    @property
    def blocks(self) -> Blocks | None:
        """What reads parts of it, if it is remote. It outlives the closing."""
        return self._file.blocks if isinstance(self._file, FetchedFile) else None

    def select(self, keys: Sequence[Path]) -> None:
        """Have only these entries verified and read from now on, as far as it has them."""
        if self.is_record:
            self.outline(None)
            self.root, self.owners, self.shared_bytes = with_keys(self.root, keys), {}, {}
            names = list(roles(self.root))
        else:  # a name that a key starts with decides whether the key's dots are nesting
            starts = tuple([".".join([*key, ""]) for key in keys])
            names = [
                name
                for name in self.tensors
                if any([f"{name}.".startswith(s) or s.startswith(f"{name}.") for s in starts])
            ]
        self.tensors = {name: self.tensors[name] for name in names}

    def check_closed(self) -> None:
        """Find out whether a killed process left it open, in which case it has checksums again."""
        if self._checksums is None:
            return
        if isinstance(self._file, FetchedFile):  # no map reaches it
            self._checksums.is_abandoned = self.is_open
        else:
            with self._file.explaining():
                note_abandoned(self._file, self._checksums)

    def check_header(self) -> None:
        """Compare the header with its checksum."""
        if self._checksums is not None:
            with self._file.explaining():
                self._checksums.check_header()

    def verify(self, advance: Callable[[int], object] = int, *, keep: bool = False) -> None:
        """Compare the file with the checksums that it has: a remote one, as its parts are fetched.

        With `keep`, all of it is read into memory, and `read` gives the bytes that were compared.
        """
        self.check_closed()
        try:
            self.check_header()
        except FileFormatError:
            self.outline(None)  # which may tell what is wrong with it
            raise
        with self._file.explaining():
            if isinstance(self._file, LocalFile):
                self._verify_now(self._file, advance, keep)
            else:
                self._file.expect(self._expected())
                if keep:
                    self._file.keep(self.tensors)
        if self.committed and self.committed != self.fingerprint:
            raise self._file.error(
                "it is not the shard that was committed under this name, or has been edited. "
                "Restore it, or pass verify=False to read it as it is"
            )

    def _verify_now(self, file: LocalFile, advance: Callable[[int], object], keep: bool) -> None:
        if self._checksums is not None and self.has_checksums:
            found = file.checksums(self._block, self.tensors, advance, keep=keep)
            check_data(file, self._checksums, found, self._name_field)
        elif keep:
            file.keep(self.tensors)
        if keep and not (self.has_checksums or self.is_open):
            file.check_unchanged()

    def _expected(self) -> Expected | None:
        if self._checksums is None or not self.has_checksums:
            return None
        fields = {name: self._name_field(name) for name in self.tensors}
        return Expected(self._block, self._checksums.of_tensors(), fields, self.is_open)

    def keep(self) -> None:
        """Read all of it into memory, as it is, for `read` to give."""
        with self._file.explaining():
            self._file.keep(self.tensors)

    def _name_field(self, name: str) -> str:
        if not self.owners:
            self.outline(None)
        return dotted(self.owners.get(name, (name,)))

    def read(
        self, schema: Schema | None, window: RowWindow | None = None, lazy: bool = False
    ) -> Tree:
        """The entries, with values decoded by the types that `schema` declares.

        Local tensors that have not been kept are mapped copy-on-write, except in a small window.
        With `lazy`, a per-row value is decoded each time that it is used.
        """
        if isinstance(self._file, LocalFile):
            self._file.allow(0 if window is None else 4 * _WINDOW_BYTES)
        elif not self._file.is_kept:
            self._file.prefetch(self._spans_in(window or RowWindow(0, self.batch)))
        unpacker = Unpacker(self, window, lazy=lazy, owning=self._file.is_kept)
        tree = self._unpack(unpacker, schema)
        self.buffer = next(iter(unpacker.buffers.values()), None)
        return tree

    def _spans_in(self, window: RowWindow) -> list[Span]:
        """Where a window's bytes lie, if all rows are of one size."""
        rows, spans = math.prod(self.batch), []
        for name, stored in self.tensors.items():
            start, stop = 0, stored.nbytes
            if rows and name not in self.shared_bytes:
                start = stored.nbytes * window.start // rows
                stop = stored.nbytes * (window.start + math.prod(window.batch)) // rows
            spans.append((name, stored.start + start, stored.start + stop))
        return spans

    def outline(self, schema: Schema | None) -> Tree:
        """The entries with their dtypes and shapes, and none of their rows."""
        return self._unpack(Unpacker(self, None, hollow=True), schema)

    def tensor(self, stored: StoredTensor, shape: Shape, first: int) -> Tensor:
        """Some of a tensor's elements."""
        return self._file.read(stored, shape, first)

    def _unpack(self, unpacker: Unpacker, schema: Schema | None) -> Tree:
        with self._file.explaining():
            if self.is_record:
                return unpacker.unpack(self.root, schema)
            return unpacker.unpack_dotted({name: name for name in self.tensors}, schema, 1)

    def windows(self) -> Iterator[RowWindow]:
        """Windows that cover the batch in order, each of a bounded size if a row is.

        The last is followed by an error if a local file has changed since it was verified.
        """
        yield from self._cut_windows()
        if isinstance(self._file, LocalFile) and not self.is_open:
            self._file.check_unchanged()

    def _cut_windows(self) -> Iterator[RowWindow]:
        batch, rows = self.batch, math.prod(self.batch)
        batched_bytes = max(1, self.size - sum(self.shared_bytes.values()))
        most = max(1, min(_WINDOW_ROWS, rows * _WINDOW_BYTES // batched_bytes))
        if rows <= most or self.size < rows:  # the latter: next to no data, however many rows
            yield RowWindow(0, batch)
            return
        dim = next(dim for dim in range(len(batch)) if math.prod(batch[dim + 1 :]) <= most)
        size, inner = batch[dim], math.prod(batch[dim + 1 :])
        step = most // inner
        for outer, at in itertools.product(range(math.prod(batch[:dim])), range(0, size, step)):
            shape = (*[1] * dim, min(step, size - at), *batch[dim + 1 :])
            yield RowWindow((outer * size + at) * inner, shape)


def _undisguised(name: str, stored: StoredTensor, declared: Any) -> StoredTensor:
    dtype, shape = parse_form(name, declared)
    if disguise(dtype, shape) != stored[:2]:
        raise Damage(
            f"{brief(name)} was saved as {declared[0]} {list(shape)}, and the header now says "
            f"{dtype_name(stored.dtype)} {list(stored.shape)}"
        )
    return stored._replace(dtype=dtype, shape=shape)
