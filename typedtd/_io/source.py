"""A file of any format as records of a class, a chunk at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._base.errors import Fault, ValidationError
from .._leaves import Shape
from .._record import Record, batch_of, cat
from .._schema import audit
from .chunks import CONVERTING, Chunk, located, merge_fault, starts_of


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
        first: Any = None
        for chunk in self._chunks:
            record, faults = self._record(chunk, scan)
            if record is not None and record._batch:
                empty = record._flatten_batch()[:0]._map(lambda tensor: tensor.clone())
                known = starts_of(faults)
                unlike = [] if first is None else _disagreements(first, empty, self.rows)
                faults += [fault for fault in unlike if fault.path not in known]
                first = empty if first is None else first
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

    def join(self) -> Record:
        """All rows as one record."""
        records = list(self.records(scan=False))
        return records[0] if len(records) == 1 else cat(records)  # type: ignore[no-any-return]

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
            return None, chunk.with_faults(error.errors)
        return record, [*chunk.faults, *(audit(self.cls._schema, record) if scan else ())]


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
