"""What may be given as a path."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]
"""A path, as a string or a path object."""

CODECS = {".gz": "gzip", ".zst": "zstd"}
"""What may follow the suffix of a text format, and pyarrow's name for it."""

# One letter is a drive. pathlib makes one slash of the two, and fsspec chains schemes with "::".
_URL = re.compile(r"([A-Za-z][\w+.-]+(?:::[\w+.-]+)*:)([/\\]{1,2})")


def local(path: FilePath) -> str:
    """A path as a string. A URL would be taken for a folder with a colon in its name."""
    text = os.fspath(path)
    if (url := _URL.match(text)) and (len(url[2]) == 2 or not Path(url[1]).is_dir()):
        raise ValueError(
            f"{url[1]}//... is a URL, and only local files are read and written. "
            "Give a local path, and copy the file yourself"
        )
    return text


def codec_of(path: FilePath) -> str | None:
    """The compression that a name ends in."""
    return CODECS.get(Path(path).suffix.lower())
