"""Which format a file is in."""

from __future__ import annotations

from pathlib import Path

from .._errors import FileFormatError
from .safetensors import MAX_HEADER, FilePath

BY_SUFFIX = {
    ".safetensors": "safetensors",
    ".npz": "npz",
    ".pt": "pt",
    ".pth": "pt",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_UNREAD = frozenset(".gz .npy .ods .pickle .pkl .txt .xls .xlsx .xml .yaml .yml .zip".split())  # noqa: SIM905


def format_of(path: FilePath) -> str:
    """By the file's suffix, unless `save` wrote it, which it does under any name."""
    named = BY_SUFFIX.get(Path(path).suffix.lower())
    if not Path(path).is_file() or named == "safetensors":
        return "safetensors"  # whose reader explains what is wrong
    with Path(path).open("rb") as file:
        head = file.read(9)
    is_ours = head[8:] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER
    if named is None and Path(path).suffix.lower() in _UNREAD and not is_ours:
        raise FileFormatError(
            f"{path}: this format is not read. Those that are: {' '.join(BY_SUFFIX)}"
        )
    return "safetensors" if is_ours or named is None else named
