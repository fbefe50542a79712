"""Which format a file is in."""

from __future__ import annotations

from pathlib import Path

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


def format_of(path: FilePath) -> str:
    """By the file's suffix, unless `save` wrote it, which it does under any name."""
    named = BY_SUFFIX.get(Path(path).suffix.lower())
    if named is None or not Path(path).is_file():
        return "safetensors"  # whose reader explains what is wrong
    with Path(path).open("rb") as file:
        head = file.read(9)
    is_ours = head[8:] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER
    return "safetensors" if is_ours else named
