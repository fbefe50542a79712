"""What may be given as a path."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote

from .remote import Remote

FilePath: TypeAlias = str | os.PathLike[str]
"""A path or a URL, as a string or a path object."""
FilePaths: TypeAlias = FilePath | Sequence[FilePath]
"""One file, or the files of one table: a folder, a pattern or a list."""
StorageOptions: TypeAlias = Mapping[str, Any] | None
"""What fsspec's driver for a URL takes, such as credentials."""
Place: TypeAlias = Path | Remote

CODECS = {".gz": "gzip", ".zst": "zstd"}
"""What may follow the suffix of a text format, and pyarrow's name for it."""

_WILDCARD = re.compile(r"[*?[]")
# One letter is a drive. pathlib makes one slash of the two, and fsspec chains schemes with "::".
_URL = re.compile(r"([A-Za-z][\w+.-]+(?:::[\w+.-]+)*:)([/\\]{1,2})")


class FileList:
    """Files that are read as one table. It goes where a path does."""

    def __init__(self, paths: Sequence[FilePath], storage_options: StorageOptions = None) -> None:
        self.paths = [resolve(path, storage_options) for path in paths]
        if not self.paths:
            raise ValueError("the list of files is empty")

    def __str__(self) -> str:
        return f"{self.paths[0]} and {len(self.paths) - 1:,} more".removesuffix(" and 0 more")

    def __fspath__(self) -> str:
        raise TypeError(f"this takes one path, and not a list: {self}")


def resolve_all(paths: FilePaths, storage_options: StorageOptions = None) -> FilePath:
    """`resolve`, for what may be a list."""
    if isinstance(paths, (list, tuple)):
        return FileList(paths, storage_options)
    return paths if isinstance(paths, FileList) else resolve(paths, storage_options)  # type: ignore[arg-type]


def has_wildcard(path: FilePath) -> bool:
    """Whether a path is a pattern, unless a file has that very name."""
    return _WILDCARD.search(path.path if isinstance(path, Remote) else str(path)) is not None


def resolve(path: FilePath, storage_options: StorageOptions = None) -> str | Remote:
    """A local path as a string, or else a `Remote`. What a user gives goes through this first."""
    if isinstance(path, Remote):
        return path
    if type(path) is not str and hasattr(path, "storage_options"):  # universal-pathlib's
        storage_options = {**path.storage_options, **(storage_options or {})}
        path = str(path)
    text = os.fspath(path)
    if (url := _URL.match(text)) is None or (len(url[2]) == 1 and Path(url[1]).is_dir()):
        if storage_options:
            raise ValueError(f"storage_options are for URLs, and {text} is a local path")
        return text
    if url[1].lower() in ("file:", "local:"):
        return _file_at(text[url.end(1) :])
    if url[2] != "//":
        raise ValueError(
            f"{url[1]}{url[2]}... is a URL that has lost a slash, as it does in a pathlib.Path. "
            "Give it as a string"
        )
    return Remote.parse(text, storage_options)


def is_url(text: str) -> bool:
    """Whether a text starts as a URL does."""
    return (url := _URL.match(text)) is not None and url[2] == "//"


def _file_at(rest: str) -> str:
    """fsspec takes "%20" as it is, and `Path.as_uri` means a space by it."""
    text = re.sub(r"^//(localhost(?=/))?(/(?=[A-Za-z]:[/\\]))?", "", rest)
    escaped = re.match(r".*%[^/]*", text)
    return text if escaped is None or Path(escaped[0]).exists() else unquote(text)


def place(path: FilePath, storage_options: StorageOptions = None) -> Place:
    """A `Path`, or a `Remote`, which has many of the same methods."""
    found = resolve(path, storage_options)
    return Path(found) if isinstance(found, str) else found


def local(path: FilePath) -> str:
    """A path as a string, for what cannot be done at a URL."""
    return os.fspath(resolve(path))


def codec_of(path: FilePath) -> str | None:
    """The compression that a name ends in."""
    return CODECS.get(place(path).suffix.lower())
