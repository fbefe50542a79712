"""Putting a plan of files into a directory. The old save survives any failure."""

from __future__ import annotations

import contextlib
import errno
import gc
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from torch import Tensor

from ...._base.errors import FileFormatError
from ...._base.keys import MAX_DEPTH
from ...atomic import reserve
from ...maps import BareMap, Occupied, identity_of, live_maps, map_under
from ...paths import FilePath, resolve
from ...raw import blocks
from ...remote import Remote
from ..datasets.manifest import is_dataset
from .files import DirectoryFiles
from .journal import committing, holding, sync_tree
from .ledger import Sum, ledger_text, read_ledger, sum_of
from .names import (
    CONTENT,
    DATA,
    EXACT,
    LEDGER,
    META,
    PICKLED_FIELDS,
    PICKLED_ROWS,
    PICKLED_TYPES,
    SHAPES,
    is_position,
)
from .remote import uploading
from .seal import forget_killed
from .swap import replacing_directory

Content: TypeAlias = bytes | list[Tensor] | Iterator[bytes]
"""A file's bytes, whole or in blocks; or the tensors that lie end to end in it."""

_OWN_FILES = (META, LEDGER, EXACT, PICKLED_FIELDS, PICKLED_ROWS, PICKLED_TYPES)


def blocks_of(content: Content) -> Iterable[Any]:
    """A file's bytes, a bounded part at a time."""
    if isinstance(content, list):
        return (block for tensor in content for block in blocks(tensor))
    return [content] if isinstance(content, bytes) else content


def put_save(files: Mapping[Path, Content], path: FilePath, *, blank: bool = False) -> None:
    """Make these the files of the save in a directory. With `blank`, every tensor is zeros."""
    if is_dataset(path := resolve(path)):
        cause = "it is a dataset, which would hide the save. Add rows with writer()"
        raise Occupied(errno.EEXIST, cause, str(path))
    if isinstance(path, Remote):
        with uploading(path, listed_files) as draft:
            _write_save(draft, files, {}, blank)
        return
    target = Path(os.path.realpath(path))  # through a link, not over it
    if not target.exists():
        with replacing_directory(target) as draft:
            _write_save(draft, files, {}, blank)
            if target.exists():  # another writer has come first
                _check_only(target, listed_files(target))
        return
    if not target.is_dir():
        raise Occupied(errno.EEXIST, "only a tensordict save is replaced", str(target))
    with holding(target, alone=True):
        old = listed_files(target)
        kept = _kept_maps(target, files, old)
        check_names_free(target, [*files, Path(LEDGER)], old | kept.keys())
        if old and not kept and _can_swap(target, old):
            with replacing_directory(target) as draft:
                _write_save(draft, files, {}, blank)
                _check_only(target, old)
            return
        with committing(target, old - kept.keys()) as draft:
            _write_save(draft, files, kept, blank)
        forget_killed(target)


def _write_save(
    draft: Path, files: Mapping[Path, Content], kept: Mapping[Path, BareMap], blank: bool
) -> None:
    sums = {}
    for name, content in files.items():
        if name not in kept:
            sums[name] = write_file(draft / name, content, blank=blank)
        elif getattr(kept[name], "seal", None):  # or else nothing would keep its checksum true
            with Path(kept[name].path).open("r+b") as file:
                os.fsync(file.fileno())
            sums[name] = sum_of(blocks_of(content))
    write_file(draft / LEDGER, ledger_text(sums))
    sync_tree(draft)


def write_file(path: Path, content: Content, *, blank: bool = False) -> Sum:
    """Write a new file to the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Exclusive, as on some systems two names that differ in case are one file.
    with path.open("xb") as file:
        if blank and isinstance(content, list):
            found = Sum(sum([tensor.nbytes for tensor in content]), None)
            reserve(file, found.nbytes)
        else:
            found = Sum(0, 0)
            for block in blocks_of(content):
                file.write(block)
                found = sum_of([block], found)
        file.flush()
        os.fsync(file.fileno())
    return found


def listed_files(top: Path) -> set[Path]:
    """The files of the save in a directory, as far as its descriptions can be read."""
    files, found = DirectoryFiles(top), set[Path]()

    def visit(directory: Path, depth: int) -> None:
        files.enter(directory)
        meta = files.json(directory / META)
        if not str(meta.get("_type")).startswith("<class ") or depth > MAX_DEPTH:
            return
        own, children = [directory / name for name in _OWN_FILES], [directory / CONTENT]
        if "stack_dim" in meta and "shape" not in meta:
            children += [directory / n for n in files.names_in(directory) if is_position(n)]
        for key, member in meta.items() if isinstance(meta.get("shape"), list) else ():
            if isinstance(member, dict) and "type" in member:
                children.append(files.find(directory, key))
            elif isinstance(member, dict):
                suffixes = [DATA, SHAPES] if member.get("is_nested") else [DATA]
                own += [files.find(directory, key, suffix) for suffix in suffixes]
        found.update([path.relative_to(top) for path in own if path.is_file()])
        for child in children:
            if not child.is_symlink():
                with contextlib.suppress(FileFormatError):
                    visit(child, depth + 1)

    with contextlib.suppress(FileFormatError):
        visit(top, 0)
    if found:  # it names what a damaged description no longer does
        with contextlib.suppress(FileFormatError):
            found.update([name for name in read_ledger(top) or () if _is_ours(top, name)])
    return found


def _is_ours(top: Path, name: Path) -> bool:
    is_typical = name.name in _OWN_FILES or name.name.endswith(DATA)
    return is_typical and (top / name).is_file() and (top / name).resolve() == top / name


def check_names_free(top: Path, names: Iterable[Path], own: set[Path]) -> None:
    """Refuse to write over a file that is no part of the save, or through a link."""
    for name in names:
        taken = [up for up in name.parents[:-1] if (top / up).is_symlink() or (top / up).is_file()]
        if (top / name).is_dir() and not (top / name).is_symlink():
            taken += [name / inner for inner in _all_files(top / name)] or [name]
        elif os.path.lexists(top / name):
            taken.append(name)
        for path in taken:
            if path not in own:
                cause = "only a tensordict save is replaced, and this is in the way of the new one"
                raise Occupied(errno.EEXIST, cause, str(top / path))


def _all_files(top: Path) -> set[Path]:
    """With the links and the empty directories."""
    found = [path for path in top.rglob("*") if path.is_symlink() or not any(_inside(path))]
    return {path.relative_to(top) for path in found}


def _inside(path: Path) -> Iterable[Path]:
    return path.iterdir() if path.is_dir() else ()


def _can_swap(target: Path, old: set[Path]) -> bool:
    """Whether the directory is nothing but the save, so that a new one may take its place."""
    with contextlib.suppress(OSError):
        if Path.cwd().is_relative_to(target):
            return False
    is_movable = not target.is_mount() and os.access(target.parent, os.W_OK)
    return is_movable and _all_files(target) == old


def _check_only(target: Path, old: set[Path]) -> None:
    """Swapping deletes, and a file may have been added while the draft was written."""
    for name in _all_files(target) - old:
        cause = "replacing the save would delete a file that is not part of it"
        raise Occupied(errno.EEXIST, cause, str(target / name))


def _kept_maps(target: Path, files: Mapping[Path, Content], old: set[Path]) -> dict[Path, BareMap]:
    """The files that this process has mapped, which stay, as they hold what they should."""
    try:
        return _find_kept(target, files, old)
    except ValueError:
        pass
    gc.collect()  # a map may be garbage
    return _find_kept(target, files, old)


def _find_kept(target: Path, files: Mapping[Path, Content], old: set[Path]) -> dict[Path, BareMap]:
    if not (maps := live_maps()):
        return {}
    names = {identity_of(target / name): name for name in (*old, *files)}
    kept: dict[Path, BareMap] = {}
    for mapped in maps:
        if (name := names.get(mapped.identity)) is None:
            continue
        if _holds(mapped, target / name, files.get(name)):
            if name not in kept or getattr(mapped, "seal", None):
                kept[name] = mapped
        elif not mapped.is_given_up:
            raise ValueError(
                f"{target / name}: this process has it mapped for writing, and replacing it would "
                "lose later writes to the map. Save elsewhere, or close the map first: end a with "
                'block on the record, or drop it and its tensors. A map with mode="r" is no bar'
            )
    return kept


def _holds(mapped: BareMap, path: Path, content: Content | None) -> bool:
    if not isinstance(content, list) or sum([t.nbytes for t in content]) != mapped.nbytes:
        return False
    own = map_under(content[0])
    if own is not None and own.identity == mapped.identity and own.is_all(content[0]):
        return True
    with path.open("rb") as file:
        return all(file.read(len(block)) == block for block in blocks_of(content))
