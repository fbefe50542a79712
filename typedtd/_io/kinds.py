"""Which format a file is in."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from .._base.errors import FileFormatError
from .datasets.manifest import is_dataset, read_manifest
from .paths import BY_SUFFIX, FilePath, local, named_format
from .recordfile.reader import RecordFile
from .recordfile.safetensors import MAX_HEADER

OWN_FORMATS = ("safetensors", "dataset")


def record_files(path: FilePath) -> Iterator[RecordFile]:
    """A record file, or each shard of a dataset, open until the next is asked for."""
    if not is_dataset(path):
        with RecordFile(path) as file:
            file.check_header()
            yield file
        return
    for shard in read_manifest(path):
        with shard.open_in(Path(path)) as file:
            file.check_header()
            yield file


def foreign_kind(path: FilePath) -> str | None:
    """The format, other than a record file, that `save` writes under this name."""
    kind = BY_SUFFIX.get(Path(local(path)).suffix.lower())
    return None if kind in ("safetensors", "pt") else kind


def format_of(path: FilePath) -> str:
    """By the file's suffix, unless it is a record file, which may have any name."""
    if os.path.isdir(local(path)):  # noqa: PTH112 (pathlib would take a tenth of a small load)
        return (
            "dataset"
            if is_dataset(path)
            else "tensordict"
            if Path(path, "meta.json").exists()
            else "safetensors"
        )
    suffix = os.path.splitext(path)[1].lower()  # noqa: PTH122
    named = BY_SUFFIX.get(suffix)
    if named == "safetensors" or named_format(path) in (None, "hdf5") or not Path(path).is_file():
        return "safetensors"  # whose reader explains what is wrong
    with Path(path).open("rb") as file:
        head = file.read(9)
    is_ours = head[8:] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER
    if named is None and not is_ours:
        raise FileFormatError(
            f"{path}: this format is not read. Those that are: {' '.join(BY_SUFFIX)}"
        )
    return "safetensors" if is_ours or named is None else named
