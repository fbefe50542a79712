"""The files that a folder, a pattern or a list stands for, in order."""

from __future__ import annotations

import errno
import fnmatch
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...._base.errors import FileFormatError
from ...paths import FileList, FilePath, Place, has_wildcard, place
from ...remote import Remote
from .. import FORMATS, row_of
from ..datasets.manifest import MANIFEST

_TABLES = ("parquet", "arrow", "jsonl", "json", "csv", "tsv", "dataset")
_NOTES = ("dataset_info.json", "dataset_infos.json", "state.json")
"""What Hugging Face puts beside the data."""
_SEEMS_A_PART = re.compile(r"^part[-_]|^\d+_\d+$|\.(parquet|parq|pq|arrow|jsonl?|[ct]sv|orc)\b")
_NO_PART = re.compile(r"\.(crc|md5|sha\d+|lock|metadata|md)$")
# By a name in the folder, or by the end of one.
_NOT_ONE_TABLE = {
    "_delta_log": "a Delta table, whose log says which files count. Read it with deltalake",
    ".hoodie": "a Hudi table, whose log says which files count. Export it first",
    "dataset_dict.json": "several splits. Name the folder of one",
    "typedtd.json": "a tensordict directory, or a part of one. Name that directory",
    ".memmap": "a tensordict directory, or a part of one. Name that directory",
    ".metadata.json": "the log of an Iceberg table. Read that with pyiceberg",
    "zarr.json": "a zarr store. Open it with from_zarr()",
    ".zgroup": "a zarr store. Open it with from_zarr()",
}


class Member(NamedTuple):
    """One of the files, or a dataset."""

    path: Place
    size: int | None
    folders: tuple[str, ...]
    """Those between the place that the user has named and the file."""
    is_dataset: bool = False

    @property
    def kind(self) -> str | None:
        """The name of its format, if that shows."""
        return "dataset" if self.is_dataset else row_of(self.path)


class _Entry(NamedTuple):
    is_dir: bool
    size: int | None


def members_of(source: FilePath, kind: str | None = None) -> list[Member]:
    """At least one file. Given the name of a format, any file that promises no other is of it."""
    if not isinstance(source, FileList):
        found = _expand(place(source), kind)
    else:
        parents = [_folders_of(place(each).parent) for each in source.paths]
        shared = len(os.path.commonprefix(parents))  # noqa: RUF071 (of tuples)
        found = []
        for each, above in zip(map(place, source.paths), parents, strict=True):
            own = (each.name,) if each.is_dir() else ()
            for member in [Member(each, None, ())] if each.is_file() else _expand(each, kind):
                fixed = [name for name in (*above[shared:], *own) if not has_wildcard(name)]
                found.append(member._replace(folders=(*fixed, *member.folders)))
    return found


def has_tables(folder: FilePath) -> bool:
    """Whether a folder has a table at any depth, or something that reading it will explain."""
    try:
        members = _walk(place(folder), (), set())
        return any(each.kind in _TABLES or _seems_a_part(each.path.name) for each in members)
    except FileFormatError:
        return True


def _folders_of(folder: Place) -> tuple[str, ...]:
    return tuple(folder.path.split("/")) if isinstance(folder, Remote) else folder.absolute().parts


def _expand(source: Place, kind: str | None) -> list[Member]:
    if is_folder := source.is_dir():
        found = list(_walk(source, (), set()))
    else:
        root, pattern = source, list[str]()
        while has_wildcard(root) and not root.exists():
            root, pattern = root.parent, [root.name, *pattern]
        matches = _match(root, pattern, (), set()) if pattern and root.is_dir() else ()
        found = list({member.path: member for member in matches}.values())
    # A pattern that ends in a suffix says which files it means.
    is_explicit = not is_folder and bool(source.suffix) and not has_wildcard(source.suffix)
    found = [each for each in found if _is_part(each, kind, is_explicit, source)]
    if not found:
        cause = "it has no data files" if is_folder else "no data file matches it"
        raise FileNotFoundError(errno.ENOENT, cause, str(source))
    kinds = {each.kind: each.path.name for each in found}
    if kind is None and len(kinds) > 1:
        first, second, *_ = kinds.values()
        suffix, *_ = [end for name in kinds for end in FORMATS[name or "parquet"].suffixes]
        raise FileFormatError(
            f"{source}: it has files of several formats, such as {first} and {second}. Choose "
            f"with a pattern, such as **/*{suffix}"
        )
    return sorted(found, key=lambda each: [_natural(n) for n in (*each.folders, each.path.name)])


def _is_part(member: Member, kind: str | None, is_explicit: bool, source: Place) -> bool:
    """Whether a file has rows. One that may have, and cannot be read, is not passed over."""
    if member.is_dataset:
        return kind is None
    file, name, row = member.path, member.path.name.lower(), member.kind
    if name in _NOTES or name.startswith(("readme", "license")):
        return False
    if is_explicit or row is not None:
        is_same = kind is None or row == kind or {row, kind} == {"json", "jsonl"}
        return is_explicit or is_same
    if not _seems_a_part(name):
        return kind is not None and not file.suffix
    if kind is None:
        raise FileFormatError(
            f"{file}: it may be a part of {source}, but its name says no format that is read. "
            "Rename it, choose the files with a pattern, or call from_parquet() or the like"
        )
    return True


def _seems_a_part(name: str) -> bool:
    return bool(_SEEMS_A_PART.search(name.lower())) and not _NO_PART.search(name.lower())


def _natural(name: str) -> tuple[list[str | int], str]:
    """part-2 comes before part-10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or "$folder$" in name


def _entries(folder: Place) -> dict[str, _Entry]:
    if isinstance(folder, Remote):
        return {name: _Entry(each.is_dir, each.size) for name, each in folder.listing().items()}
    with os.scandir(folder) as listed:
        return {
            e.name: _Entry(e.is_dir(), e.stat().st_size if e.is_file() else None) for e in listed
        }


def _is_new(folder: Place, seen: set[Place]) -> bool:
    """Links may lead in a circle."""
    real, count = folder.resolve() if isinstance(folder, Path) else folder, len(seen)
    seen.add(real)
    return len(seen) > count


def _walk(folder: Place, above: tuple[str, ...], seen: set[Place]) -> Iterator[Member]:
    entries = _entries(folder) if _is_new(folder, seen) else {}
    if MANIFEST in entries:
        yield Member(folder, None, above, is_dataset=True)
        return
    for mark, cause in _NOT_ONE_TABLE.items():
        if any(name.endswith(mark) if mark[0] == "." else name == mark for name in entries):
            raise FileFormatError(f"{folder}: it holds {cause}")
    for name, entry in entries.items():
        if _is_hidden(name) or ("state.json" in entries and name.startswith("cache-")):
            continue
        if entry.is_dir:
            yield from _walk(folder / name, (*above, name), seen)
        else:
            yield Member(folder / name, entry.size, above)


def _match(
    folder: Place, pattern: list[str], above: tuple[str, ...], seen: set[Place]
) -> Iterator[Member]:
    """A name that is there stands for itself, whatever characters it has."""
    (first, *rest), entries = pattern, _entries(folder)
    if MANIFEST in entries:
        shards = [name for name in entries if name.endswith(FORMATS["safetensors"].suffixes)]
        if fnmatch.filter(shards, pattern[-1]):
            raise FileFormatError(
                f"{folder}: it is a dataset, whose commits say which of its files count. Name "
                "the dataset, and not its files"
            )
        return
    if first == "**":
        if _is_new(folder, seen):
            yield from _match(folder, rest or ["*"], above, seen)
            for name, entry in entries.items() if rest else ():
                if entry.is_dir and not _is_hidden(name):
                    yield from _match(folder / name, pattern, (*above, name), seen)
        return
    names = [first] if first in entries else [n for n in entries if fnmatch.fnmatchcase(n, first)]
    for name in names:
        if _is_hidden(name) and name[0] != first[0]:
            continue
        if not entries[name].is_dir:
            yield from [] if rest else [Member(folder / name, entries[name].size, above)]
        elif rest:
            yield from _match(folder / name, rest, (*above, name), seen)
        else:
            yield from _walk(folder / name, (*above, name), set())
