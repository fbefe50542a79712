"""Archives: zip files whose members are the files of a directory."""

from __future__ import annotations

import contextlib
import gc
import io
import lzma
import math
import os
import struct
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from ...._base.errors import FileFormatError, brief
from ...._leaves import Shape
from ...._storage.buffers import Place
from ...atomic import flock, replacing
from ...damage import Damage, blaming
from ...ending import at_exit
from ...mapped_tensors import mapped_tensor
from ...maps import BareMap, identity_of, live_maps, private_storage
from ...paths import FilePath, local, place
from ...raw import blocks, read_at
from .files import Files, Refusal
from .ledger import sum_of
from .names import DATA, META, is_one_name

_ALIGNMENT = 64
_BLOCK = 1 << 22
_LOCAL, _CENTRAL, _ZIP64 = 30, 46, 20  # bytes: a member's two headers, and its wide sizes
_PADDING = 0xD935  # the extra field with which Android's tools align members
_METHODS = {
    "stored": zipfile.ZIP_STORED,
    "deflate": zipfile.ZIP_DEFLATED,
    "bzip2": zipfile.ZIP_BZIP2,
    "lzma": zipfile.ZIP_LZMA,
}
_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, UnicodeError)


def is_archive(path: FilePath) -> bool:
    """Whether it is a zip file with a meta.json at its top."""
    if not (found := place(path)).is_file():
        return False
    try:
        with found.open("rb") as file, zipfile.ZipFile(file) as archive:
            return META in archive.namelist()
    except _FAULTS:
        return False


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except (*_FAULTS, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, 22):  # bzip2's, or a bad seek
            raise
        raise Damage(f"it is damaged, or is no zip file ({error})") from None


class Zip:
    """An open archive, none of whose names leads out of it."""

    def __init__(self, path: FilePath, mode: str = "r") -> None:
        self.path = Path(local(path))
        self.file = io.FileIO(self.path, mode)
        try:
            with blaming(path), _explaining():
                self.archive = zipfile.ZipFile(self.file)
                self.members = _members_of(self.archive)
        except BaseException:
            self.file.close()
            raise

    def close(self) -> None:
        """Close the file."""
        self.file.close()

    def start_of(self, member: zipfile.ZipInfo) -> int:
        """Where a member's bytes begin."""
        size = os.fstat(self.file.fileno()).st_size
        if 0 <= member.header_offset <= size - _LOCAL:
            header = read_at(self.file, member.header_offset, _LOCAL)
            start: int = member.header_offset + _LOCAL + sum(struct.unpack("<HH", header[26:]))
            if header[:4] == b"PK\3\4" and start + member.compress_size <= size:
                return start
        raise Damage(f"the header of {brief(member.filename)} is damaged")

    def blocks(self, member: zipfile.ZipInfo, *, verify: bool = True) -> Iterator[bytes]:
        """A member's content. One that is compressed is always verified."""
        with blaming(self.path / member.filename), _explaining():
            if not is_stored(member):
                with self.archive.open(member) as file:
                    yield from iter(lambda: file.read(_BLOCK), b"")
                return
            start, crc = self.start_of(member), 0
            for at in range(0, member.file_size, _BLOCK):
                block = bytes(read_at(self.file, start + at, min(_BLOCK, member.file_size - at)))
                crc = zlib.crc32(block, crc)
                yield block
            if verify:
                self.check(member, crc)

    def check(self, member: zipfile.ZipInfo, crc: int | None) -> None:
        """Compare a member's checksum, unless a live map may have written to it."""
        if crc == member.CRC:
            return
        if member.filename.endswith(DATA):
            try:
                flock(self.file, "LOCK_EX", "LOCK_NB")
                flock(self.file, "LOCK_UN")
            except BlockingIOError:
                return
        raise Damage(
            "it fails its checksum. It is damaged, or was changed through a map that was not "
            "closed; if that was meant, refresh_archive_checksums() accepts what it holds"
        )


def is_stored(member: zipfile.ZipInfo) -> bool:
    """Whether a member's bytes lie in the file as they are."""
    is_plain = member.compress_type == zipfile.ZIP_STORED and not member.flag_bits & 1
    return is_plain and member.file_size == member.compress_size


def _members_of(archive: zipfile.ZipFile) -> dict[Path, zipfile.ZipInfo]:
    members: dict[Path, zipfile.ZipInfo] = {}
    for member in archive.infolist():
        if not all(map(is_one_name, member.filename.removesuffix("/").split("/"))):
            raise Damage(f"the name of its member {brief(member.filename)} leads out of it")
        if not member.is_dir() and members.setdefault(Path(member.filename), member) is not member:
            raise Damage(f"it has two members called {brief(member.filename)}")
    if Path(META) not in members:
        raise Damage(f"it is a zip file without a {META}, so it holds no record")
    return members


def renew_checksums(path: FilePath) -> None:
    """Give the tensors that can be mapped checksums for what they hold, in place."""
    with contextlib.closing(Zip(path, "r+")) as opened, blaming(path):
        file, at = opened.file, opened.archive.start_dir
        os.fsync(file.fileno())
        for member in opened.archive.infolist():
            if is_stored(member) and member.filename.endswith(DATA):
                crc = sum_of(opened.blocks(member, verify=False)).crc
                own = member.header_offset + 14
                if member.flag_bits & 8:  # it follows the data, perhaps after a signature
                    own = opened.start_of(member) + member.file_size
                    own += 4 * (read_at(file, own, 4) == b"PK\7\10")
                for offset in (own, at + 16) if crc != member.CRC else ():
                    file.seek(offset)
                    file.write(struct.pack("<I", crc))
            at += _CENTRAL + sum(struct.unpack("<HHH", read_at(file, at + 28, 6)))
        os.fsync(file.fileno())


class _Lock:
    """Says that a live process may write to an archive. The last to let go writes checksums."""

    def __init__(self, path: str, file: io.FileIO) -> None:
        self._path, self._file, self._process = path, file, os.getpid()
        flock(file, "LOCK_SH")
        _locks.add(self)

    def sync(self) -> None:
        if self._process == os.getpid() and not self._file.closed:
            with contextlib.suppress(BlockingIOError):
                flock(self._file, "LOCK_EX", "LOCK_NB")
                if identity_of(self._path) == identity_of(self._file.fileno()):
                    renew_checksums(self._path)
            flock(self._file, "LOCK_SH")

    def end(self) -> None:
        _locks.discard(self)
        with contextlib.closing(self._file):
            self.sync()


_locks: set[_Lock] = set()
at_exit(lambda: list(map(_Lock.end, list(_locks))))


class ArchiveMap(BareMap):
    """A map of an archive."""

    is_bare = False

    def _adopt_file(self, file: io.FileIO) -> None:
        self._lock = _Lock(self.path, file)
        weakref.finalize(self, self._lock.end).atexit = False

    def begin(self) -> None:
        """Nothing is needed, as it stays open for as long as it lives."""

    def close(self) -> None:
        """Write everything to the disk; and the checksums, if no other map is open."""
        self._lock.sync()


class ArchiveFiles(Files):
    """Its members, under the paths that they would have if it were a directory."""

    _zip: Zip
    _map: ArchiveMap | None = None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with contextlib.closing(Zip(self.root)) as self._zip:
            self._members = {self.root / name: info for name, info in self._zip.members.items()}
            self._folders: dict[Path, set[str]] = {}
            for name in self._zip.members:
                for path in (name, *name.parents[:-1]):
                    self._folders.setdefault(self.root / path.parent, set()).add(path.name)
            size = os.fstat(self._zip.file.fileno()).st_size
            if self.writable:
                self._check_mappable()
                self._map = ArchiveMap(self.root, identity_of(self._zip.file.fileno()))
                self._storage = self._map.storage()
            elif self.options.mmap:
                self._storage = private_storage(self._zip.file, size)
            yield

    def _check_mappable(self) -> None:
        """This comes before the map, whose end would give damage new checksums."""
        for name, member in self._zip.members.items():
            if name.name.endswith(DATA):
                with blaming(self.root):
                    is_fit = is_stored(member) and not self._zip.start_of(member) % 16
                if not is_fit:
                    raise Refusal(
                        f"{self.root / name}: it is compressed or not aligned, so writes would not "
                        'reach it. Pass mode="r", or save the record again without compression'
                    )
                if self.options.verify:
                    sum_of(self._zip.blocks(member))

    def closer(self, directory: Path) -> ArchiveMap | None:
        return self._map

    def exists(self, path: Path) -> bool:
        return path in self._members or path in self._folders

    def names_in(self, directory: Path) -> list[str]:
        return list(self._folders[directory])

    def enter(self, directory: Path) -> None:
        if directory not in self._folders:
            raise FileFormatError(f"{directory}: it is missing")

    def _measure(self, path: Path) -> int:
        if path not in self._members:
            raise Damage("it is missing")
        return self._members[path].file_size

    def _read_bytes(self, path: Path) -> bytes:
        return b"".join(self._zip.blocks(self._members[path], verify=self.options.verify))

    def _read_tensor(self, path: Path, dtype: torch.dtype, shape: Shape, shared: bool) -> Tensor:
        member, verify = self._members[path], self.options.verify
        offset, rest = divmod(self._zip.start_of(member), dtype.itemsize)
        if shared:
            return mapped_tensor(self._storage, dtype, offset, shape)
        is_whole = member.file_size == math.prod(shape) * dtype.itemsize
        if self.options.mmap and is_stored(member) and is_whole and not (rest or self.writable):
            tensor = Place(dtype, offset, shape, ()).on(self._storage)
            if verify:
                self._zip.check(member, sum_of(blocks(tensor)).crc)
            return tensor
        data, at = self._room(member.file_size), 0
        for block in self._zip.blocks(member, verify=verify):
            data.numpy().data[at : (at := at + len(block))] = block
        if at != member.file_size:
            raise Damage(f"it is truncated: it has {at:,} of {member.file_size:,} bytes")
        return Place(dtype, 0, shape, ()).on(data.untyped_storage())


def method_of(compression: str | int | None) -> int:
    """The `zipfile` constant for a way to compress."""
    method = _METHODS.get(compression) if isinstance(compression, str) else compression or 0
    if method is None or method not in _METHODS.values():
        raise ValueError(f"compression must be one of {list(_METHODS)}, not {brief(compression)}")
    return method


def write_archive(
    path: FilePath,
    members: Mapping[Path, Iterable[Any]],
    compression: str | int | None = None,
    level: int | None = None,
) -> None:
    """Write each member's blocks. The old file survives any failure."""
    method = method_of(compression)
    _check_not_mapped(path)
    with replacing(path) as file, zipfile.ZipFile(file, "w", method, True, level) as archive:
        for name, content in members.items():
            info: Any = str(PurePosixPath(*name.parts))
            if method == zipfile.ZIP_STORED:
                start = file.tell() + _LOCAL + len(info.encode()) + _ZIP64 + 4
                info, padding = zipfile.ZipInfo(info), -start % _ALIGNMENT
                info.extra = struct.pack("<HH", _PADDING, padding) + bytes(padding)
                info.external_attr = 0o644 << 16
            with archive.open(info, "w", force_zip64=True) as member:
                member.writelines(content)


def _check_not_mapped(path: FilePath) -> None:
    def is_mapped() -> bool:
        return identity_of(path) in [mapped.identity for mapped in live_maps()]

    if is_mapped():
        gc.collect()  # the map may be garbage
    if is_mapped():
        raise ValueError(
            f"{path}: this process has it mapped for writing, and replacing it would lose later "
            "writes to the map. Save elsewhere, or drop the record and its tensors first"
        )
