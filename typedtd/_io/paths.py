"""What may be given as a path."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote

from .remote import Remote

FilePath: TypeAlias = str | os.PathLike[str]
"""A path or a URL, as a string or a path object."""
StorageOptions: TypeAlias = Mapping[str, Any] | None
"""What fsspec's driver for a URL takes, such as credentials."""
Place: TypeAlias = Path | Remote

CODECS = {".gz": "gzip", ".zst": "zstd"}
"""What may follow the suffix of a text format, and pyarrow's name for it."""

# One letter is a drive. pathlib makes one slash of the two, and fsspec chains schemes with "::".
_URL = re.compile(r"([A-Za-z][\w+.-]+(?:::[\w+.-]+)*:)([/\\]{1,2})")


def resolve(path: FilePath, storage_options: StorageOptions = None) -> str | Remote:
    """A local path as a string, or else a `Remote`. What a user gives goes through this first."""
    if isinstance(path, Remote):
        return path
    if type(path) is not str and hasattr(path, "storage_options"):  # universal-pathlib's
        path, storage_options = str(path), {**path.storage_options, **(storage_options or {})}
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
