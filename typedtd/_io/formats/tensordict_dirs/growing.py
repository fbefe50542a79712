"""Adding an entry, or rows, to the save in a directory. Either arrives whole or not at all."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from ...._base.errors import Fault, FileFormatError, ValidationError, brief, mismatch, under
from ...._base.keys import Path as Keys
from ...._leaves import DenseNode, Node, ObjectsNode, RaggedNode, SharedValueNode
from ...._leaves.nodes import REPEATED
from ...._record import Record, new
from ...._values import same_value
from ...format import ReadOptions, WriteOptions
from ...maps import Occupied, map_under
from ...paths import FilePath, local
from ...raw import blocks
from ...tree import RecordNode, to_node
from .files import DirectoryFiles
from .journal import committing, holding
from .ledger import Sum, ledger_text, read_ledger, sum_of, top_of
from .names import DATA, LEDGER, META, NOTE
from .reader import Reader, content_of
from .saving import Content, check_names_free, write_file
from .seal import DirectoryMap
from .writer import Planner, flattened, json_file


def _commit(
    top: Path, files: dict[Path, Content], sums: dict[Path, Sum] | None, blank: bool = False
) -> None:
    """Write files, by their paths under `top`, and bring its ledger up to date if it has one."""
    for name in files:
        if any([(top / folder / LEDGER).exists() for folder in name.parents[:-1]]):
            raise FileFormatError(
                f"{top / name}: it is part of a save inside this one; change that"
            )
    with committing(top) as draft:
        found = {name: write_file(draft / name, part, blank=blank) for name, part in files.items()}
        if sums is not None:
            write_file(draft / LEDGER, ledger_text(sums | found))


def _intact_meta(path: Path, top: Path, sums: dict[Path, Sum] | None) -> dict[str, Any]:
    """A description that is about to be rewritten, which must not hide damage to it."""
    meta, stated = DirectoryFiles(path.parent).json(path), (sums or {}).get(path.relative_to(top))
    if NOTE in meta and stated not in (None, sum_of([path.read_bytes()])):
        raise FileFormatError(f"{path}: it fails its checksum; load the directory to learn more")
    return meta


def add_entry(
    directory: Path, batch: tuple[int, ...], keys: Keys, entry: Any, options: WriteOptions
) -> Any:
    """Add to a record's directory, in new nested records if there are several keys.

    The result is the entry at the first key, mapped.
    """
    directory = Path(os.path.realpath(directory))
    for key in reversed(keys[1:]):
        entry = new(Record._classes.plain, {key: entry}, batch)
    node = RecordNode(entry) if keys[1:] else to_node(entry)
    member, plan = Planner(options).entry(keys[0], node, batch)
    with holding(top := top_of(directory), alone=True):
        directory, sums = content_of(DirectoryFiles(directory), directory), read_ledger(top)
        meta = _intact_meta(directory / META, top, sums)
        if meta.get("shape") != list(batch):
            found = f"{list(batch)}, and {brief(meta.get('shape'))} there"
            raise mismatch(f"a record that is all of {directory}", f"the batch size {found}")
        if keys[0] in meta:
            raise Occupied(f"{directory} has {keys[0]!r} already. Call memmap_refresh_() to see it")
        files = flattened(plan, directory.relative_to(top))
        there = {name: part for name, part in files.items() if _is_there(top / name, part)}
        fresh = {name: part for name, part in files.items() if name not in there}
        check_names_free(top, fresh, set())
        meta_file = {(directory / META).relative_to(top): json_file(meta | {keys[0]: member})}
        _commit(top, fresh | meta_file, sums, options.blank)
        reading = ReadOptions(verify=False, robust_key=options.robust_key)
        opened = DirectoryFiles(directory, reading, writable=True, trusted=True)
        with opened.reading():
            return Reader(opened).read_member(directory, keys[0], member, batch)


def _is_there(path: Path, content: Content) -> bool:
    """Whether it is a tensor that its owner has mapped from this very file."""
    mapped = map_under(content[0]) if isinstance(content, list) else None
    is_own = mapped is not None and not isinstance(mapped, DirectoryMap)
    return is_own and path.exists() and path.samefile(mapped.path)  # type: ignore[union-attr]


def append_rows(path: FilePath, rows: Record, *, allow_pickle: bool) -> None:
    """Lengthen each file, which readers ignore, and then commit the new sizes."""
    directory = Path(os.path.realpath(local(path)))
    if not (directory / META).is_file():
        raise FileFormatError(f"{path}: rows are appended only to a directory that holds a save")
    if (top := top_of(directory)) != directory:
        raise FileFormatError(f"{path}: it is part of the save in {top}. Append to that")
    rows._check_deeply()
    with holding(top, alone=True):
        files = DirectoryFiles(top, ReadOptions(allow_pickle=allow_pickle, outline=True))
        reader = Reader(files)
        saved = reader.read()
        growth = _Growth(reader)
        if faults := growth.stage(saved, rows._densify_deeply(torch.strided)):
            raise ValidationError(faults, f"the rows for {path}")
        sums = read_ledger(top)
        for file, start, tensor in growth.tensors:
            _extend(file, start, tensor, top)
            if sums is not None and ((name := file.relative_to(top)) in sums or not start):
                sums[name] = sum_of(blocks(tensor.detach()), sums.get(name))
        _commit(top, {f.relative_to(top): part for f, part in growth.files.items()}, sums)


def _extend(path: Path, start: int, tensor: torch.Tensor, top: Path) -> None:
    if start and (not path.resolve().is_relative_to(top) or path.stat().st_size < start):
        raise FileFormatError(f"{path}: it is truncated, or is a link out of the directory")
    flags = os.O_WRONLY | os.O_CREAT * (not start) | getattr(os, "O_NOFOLLOW", 0)
    with os.fdopen(os.open(path, flags | getattr(os, "O_BINARY", 0), 0o666), "wb") as file:
        file.seek(start)
        file.writelines(blocks(tensor.detach()))
        file.flush()
        os.fsync(file.fileno())


class _Growth:
    """What an append will write, once all of it has been checked."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.tensors: list[tuple[Path, int, torch.Tensor]] = []
        """Each file, where its rows end, and the new ones."""
        self.files: dict[Path, Content] = {}

    def stage(self, saved: Any, rows: Any) -> list[Fault]:
        if saved._members:
            return [Fault((), "a record that can grow", "a lazy stack in the directory")]
        old, batch = saved._batch, getattr(rows, "_batch", None)
        if not (isinstance(rows, Record) and old and batch and batch[1:] == old[1:]):
            return [Fault((), f"rows to add to the batch size {list(old)}", brief(batch or rows))]
        directory, meta = self._reader.origins[id(saved)]
        meta = meta | {"shape": [old[0] + batch[0], *old[1:]]}
        given = {
            key: entry
            for key, entry in rows._data.items()
            if key in saved._data or entry is not None
        }
        faults = [Fault((key,), "no such key", "one") for key in given if key not in saved._data]
        for key, entry in saved._data.items():
            if key not in given:
                faults.append(Fault((key,), "a value, as in the directory", "none"))
            elif isinstance(entry, Record):
                faults += under(key, self.stage(entry, given[key]))
            elif isinstance(given[key], Record):
                faults.append(Fault((key,), "a value, as in the directory", "a record"))
            else:
                try:
                    self._stage_entry(directory, meta, key, entry, to_node(given[key]))
                except ValidationError as error:
                    faults += under(key, error.errors)
        self.files[directory / META] = json_file(meta)
        return faults

    def _stage_entry(
        self, directory: Path, meta: dict[str, Any], key: str, entry: Any, rows: Node
    ) -> None:
        files = self._reader.files
        if isinstance(entry, torch.Tensor):
            expected = f"{entry.dtype} rows of the shape {list(entry.shape[1:])}"
            if not isinstance(rows, DenseNode):
                raise mismatch(expected, f"{rows.kind} values")
            if (tensor := rows.tensor).dtype != entry.dtype or tensor.shape[1:] != entry.shape[1:]:
                raise mismatch(expected, f"{tensor.dtype} of {list(tensor.shape[1:])}")
            meta[key] = meta[key] | {"shape": [len(entry) + len(tensor), *entry.shape[1:]]}
            if tensor.numel():
                self.tensors.append((files.find(directory, key, DATA), entry.nbytes, tensor))
            return
        saved = entry._to_node()
        if isinstance(saved, RaggedNode):
            raise mismatch("a field that can grow", "a ragged one", "Write a dataset instead")
        if not isinstance(rows, (ObjectsNode, SharedValueNode)):
            raise mismatch("Python values, as in the directory", "a tensor")
        values = list(rows.values) if isinstance(rows, ObjectsNode) else [rows.value]
        if isinstance(saved, SharedValueNode):
            for value in values:
                if not same_value(value, saved.value):
                    raise mismatch(f"the saved value, {brief(saved.value)}", brief(value))
            return
        self._stage_values(directory, meta, key, saved, rows)

    def _stage_values(
        self, directory: Path, meta: dict[str, Any], key: str, saved: ObjectsNode, rows: Any
    ) -> None:
        """Per-row values are written anew, with the old ones."""
        batch = tuple(meta["shape"])
        count = torch.Size(batch).numel() - len(saved.values)
        is_repeated = isinstance(rows, SharedValueNode) and rows.kind == REPEATED
        if not (is_repeated or isinstance(rows, ObjectsNode)):
            raise mismatch("a value for each row", "metadata")
        added = [rows.value] * count if is_repeated else list(rows.values)
        node = ObjectsNode([*saved.values, *added], batch)
        planner = Planner(WriteOptions(portable=NOTE not in meta))
        [plan] = planner.entry(key, node, batch)[1].values()
        self.files |= flattened(plan, self._reader.files.find(directory, key))  # type: ignore[arg-type]
