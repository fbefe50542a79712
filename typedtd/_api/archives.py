"""Archives: a saved directory as one zip file."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from .._base.errors import FileFormatError
from .._io.format import ReadOptions
from .._io.formats.tensordict_dirs import zips
from .._io.formats.tensordict_dirs.files import DirectoryFiles
from .._io.formats.tensordict_dirs.ledger import file_blocks
from .._io.formats.tensordict_dirs.names import LEDGER, META, SERVICE
from .._io.formats.tensordict_dirs.saving import put_save
from .._io.paths import FilePath, StorageOptions, local, place, resolve
from .._io.remote import Remote
from .._io.remote.copies import on_disk


def is_memmap_archive(path: FilePath, *, storage_options: StorageOptions = None) -> bool:
    """Whether a path is that of a zip file which holds a saved directory."""
    return zips.is_archive(resolve(path, storage_options))


def pack_memmap(
    prefix: FilePath,
    archive_path: FilePath,
    *,
    compression: str | int | None = None,
    compresslevel: int | None = None,
    storage_options: StorageOptions = None,
) -> Path:
    """Verify a saved directory, and write all its files as an archive. Gives the archive's path.

    Args:
        prefix: The directory.
        archive_path: The archive, which must lie outside it. The old one survives any failure.
        compression: "deflate", "bzip2", "lzma" or a constant of `zipfile`. By default tensors are
            stored as they are, so that they can be mapped.
        compresslevel: As in `zipfile`.
        storage_options: As in `save`, for each of the two that is a URL.
    """
    source, target = _resolved(prefix, archive_path, storage_options)
    with on_disk(source) as directory:
        _pack(directory, target, compression, compresslevel)
    return place(target)  # type: ignore[return-value]


def _resolved(one: FilePath, other: FilePath, options: StorageOptions) -> list[str | Remote]:
    are_remote = [isinstance(resolve(path), Remote) for path in (one, other)]
    return [
        resolve(path, options if is_remote or not any(are_remote) else None)
        for path, is_remote in zip((one, other), are_remote, strict=True)
    ]


def _pack(
    prefix: str, archive_path: str | Remote, compression: str | int | None, level: int | None
) -> None:
    top = Path(os.path.realpath(prefix))
    if not (top / META).is_file():
        raise FileFormatError(f"{prefix}: it is no saved directory, as it has no {META}")
    if isinstance(archive_path, str) and Path(os.path.realpath(archive_path)).is_relative_to(top):
        raise ValueError(f"{archive_path}: an archive cannot lie in the directory that it holds")
    files = DirectoryFiles(top, ReadOptions(mmap=True))
    with files.reading():
        sizes = files.verify_whole()
        members = {
            path.relative_to(top): file_blocks(path, size)
            for path, size in sizes.items()
            if path.name != LEDGER and not path.name.startswith(SERVICE)
        }
        zips.write_archive(archive_path, members, compression, level)


def unpack_memmap(
    archive_path: FilePath, prefix: FilePath, *, storage_options: StorageOptions = None
) -> Path:
    """Verify an archive, and write its files into a directory, as `save` does. Gives that path."""
    source, target = _resolved(archive_path, prefix, storage_options)
    with on_disk(source) as path, contextlib.closing(zips.Zip(path)) as archive:
        members = {name: info for name, info in archive.members.items() if name.name != LEDGER}
        for name in members:
            if any([part.startswith(SERVICE) for part in name.parts]):
                raise FileFormatError(f"{source}: no save has a file called {name}")
        put_save({name: archive.blocks(info) for name, info in members.items()}, target)
    return place(target)  # type: ignore[return-value]


def refresh_archive_checksums(archive_path: FilePath) -> Path:
    """Give an archive's tensors checksums for what they hold now, in place. Gives its path.

    A map does this when it closes. Call it to accept what a killed process, or tensordict, wrote.
    """
    zips.renew_checksums(path := local(archive_path))
    return Path(path)
