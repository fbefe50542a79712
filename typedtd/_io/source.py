"""A file of any format as records of a class, a chunk at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._base.errors import Fault, ValidationError
from .._base.keys import Path
from .._leaves import Shape
from .._record import batch_of, cat
from .._schema import audit
from .chunks import CONVERTING, Chunk, located, merge_fault


class ChunkedFile:
    """A file's chunks, and the class to read them as."""

    def __init__(
        self, chunks: Iterable[Chunk], cls: Any, batch: Shape | None, converting: bool
    ) -> None:
        self._chunks, self._converting = chunks, converting
        self.cls: Any = cls
        self.batch = batch
        """That of the whole file, where its header tells."""
        self.rows = 0
        """How many have been read."""
        self.rank = 1

    def records(self, *, scan: bool, advance: Callable[[int], object] = int) -> Iterator[Any]:
        """Each chunk's record, as long as all is well. Then raises one error for the whole file."""
        found: dict[tuple[Any, ...], Fault] = {}
        first = None
        for chunk in self._chunks:
            record, faults = self._record(chunk, scan)
            if record is not None and record._batch:
                empty = record._flatten_batch()[:0]._map(lambda tensor: tensor.clone())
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
