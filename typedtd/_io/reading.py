"""A file of any format as records of a class, a chunk at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from .._api.collection import TensorCollection
from .._base.errors import Fault, FileFormatError, ValidationError
from .._base.keys import Path
from .._contract import build_class
from .._contract.changes import key_of
from .._leaves import Shape
from .._record import batch_of, cat
from .._schema import audit
from .chunks import CONVERTING, Chunk, chunks_of, located
from .datasets.manifest import read_manifest
from .inference import Data, infer_schema, stored_schema
from .kinds import format_of, record_files
from .opening import prepare, whole
from .paths import FilePath
from .recordfile.reader import RecordFile
from .recordfile.safetensors import check_room
from .table import plain_name
from .validating import merge_fault


class Source:
    """A file, and the class to read it as. Without a schema, the file's own is used or inferred."""

    def __init__(
        self, path: FilePath, cls: Any, *, converting: bool = False, verify: bool = True
    ) -> None:
        self.path, self.kind, self._verify = path, format_of(path), verify
        self._converting = converting or not cls._schema
        if cls._schema is None:
            cls = build_class(stored_schema(path) or infer_schema([path], verify=verify))
        self.cls: Any = cls
        self.rows = 0
        """How many have been read."""
        self.rank = 1
        self.batch: Shape | None = None
        """That of the whole file, where its header tells."""
        if self.kind == "safetensors":
            with RecordFile(path) as file:
                self.batch = file.batch if file.is_record else None
        elif self.kind == "dataset":
            shards = read_manifest(path)
            if not shards:
                raise FileFormatError(f"{path}: no rows have been committed to it")
            rest = next(record_files(path)).batch[1:]
            self.batch = (sum(shard.rows for shard in shards), *rest)

    def records(self, *, scan: bool, advance: Callable[[int], object] = int) -> Iterator[Any]:
        """Each chunk's record, as long as all is well. Then raises one error for the whole file."""
        found: dict[tuple[Any, ...], Fault] = {}
        first = None
        for chunk in chunks_of(self.path, self.kind, self.cls, self._verify):
            record, faults = self._record(chunk, scan)
            if record is not None and record._batch:
                empty = TensorCollection.flatten(record)[:0]._map(lambda tensor: tensor.clone())
                first = empty if first is None else first
                known = [fault.path for fault in faults]
                faults += [
                    fault
                    for fault in _disagreements(first, empty, self.rows)
                    if not _leads_to(fault.path, known)
                ]
            blamed = {fault.path for fault in found.values() if fault.count is None}
            for fault in located(chunk, self.rows, faults):
                # A fault in a field's structure would come again with each chunk's sizes.
                if fault.count is not None or fault.path not in blamed:
                    merge_fault(found, fault)
            count = math.prod(chunk.tree._batch if record is None else record._batch)
            self.rows += count
            self.rank = self.rank if record is None else len(record._batch)
            advance(count)
            if not found:
                yield record
        if found:
            raise ValidationError(list(found.values()), self.cls.__name__)

    def _record(self, chunk: Chunk, scan: bool) -> tuple[Any, list[Fault]]:
        validation = CONVERTING if self._converting else chunk.validation
        try:
            batch = batch_of(self.cls, chunk.tree)
            adopt = functools.partial(self.cls._adopt, chunk.tree, batch)
            try:
                record = adopt(validation._replace(scanning=False if scan else None))
            except ValidationError:
                adopt(validation._replace(scanning=scan or None))  # to hear of wrong values too
                raise
        except ValidationError as error:
            unread = [fault.path for fault in chunk.faults]
            others = [
                fault
                for fault in error.errors
                if fault.found != "nothing" or not _leads_to(fault.path, unread)
            ]
            return None, [*chunk.faults, *others]
        return record, [*chunk.faults, *(audit(self.cls._schema, record) if scan else ())]


def _leads_to(start: Path, paths: list[Path]) -> bool:
    return any(path[: len(start)] == start for path in paths)


def _disagreements(first: Any, later: Any, row: int) -> list[Fault]:
    """What keeps a chunk from joining the first: another size, metadata value or set of keys."""
    try:
        cat([first, later])
    except ValidationError as error:
        return [
            Fault(
                f.path,
                f.expected.replace("record 0", "the first rows"),
                f.found.replace("record 1", f"the rows from {row} on"),
            )
            for f in error.errors
        ]
    return []


def load_foreign(cls: Any, path: FilePath, verify: bool) -> Any:
    """`load`, for the formats that are not ours."""
    if format_of(path) == "dataset":
        check_room(path, sum([shard.bytes for shard in read_manifest(path)]))
        shards = []
        for file in record_files(path):
            prepare(file, verify=verify, mmap=False)
            shards.append(whole(cls, file))
        if not shards:
            raise FileFormatError(f"{path}: no rows have been committed to it")
        return shards[0] if len(shards) == 1 else cat(shards)
    try:
        records = list(Source(path, cls, verify=verify).records(scan=False))
    except ValidationError as error:
        raise ValidationError(error.errors, f"{path} as {cls.__name__}") from None
    record = records[0] if len(records) == 1 else cat(records)
    return record if cls._schema else record._copy(plain=True)


def schema_beside(path: FilePath, declared: Data | None) -> Data:
    """The schema of a file that stores none, to be compared with a declared one.

    Data cannot tell a class's name, its bounds or its dimensions' names, and text cannot tell a
    dtype. So a field that the file fits is taken as declared, and only the others are inferred.
    """
    if declared is None:
        return infer_schema([path])
    try:
        for _ in Source(path, build_class(declared)).records(scan=False):
            pass
    except ValidationError as error:
        return _corrected(declared, infer_schema([path]), [fault.path for fault in error.errors])
    return declared


def _corrected(declared: Data, inferred: Data, wrong: list[Path]) -> Data:
    if () in wrong:
        return declared | {"fields": inferred["fields"]}
    found = {plain_name([key_of(field)]): field for field in inferred["fields"]}
    fields = []
    for field in declared["fields"]:
        names = [key_of(field), field["name"], *field.get("was", ())]
        seen = next(filter(None, (found.pop(plain_name([name]), None) for name in names)), None)
        within = [path[1:] for path in wrong if path[0] == key_of(field)]
        if not within:
            fields.append(field)
        elif seen and "schema" in seen and "schema" in field and all(within):
            fields.append(field | {"schema": _corrected(field["schema"], seen["schema"], within)})
        elif seen:
            fields.append(seen | {"name": field["name"], "key": key_of(field)})
    unknown = {plain_name(path[:1]) for path in wrong}
    return declared | {"fields": fields + [f for name, f in found.items() if name in unknown]}
