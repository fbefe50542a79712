"""A file of any format as records of a class, a chunk at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from .._base.errors import FIRST_ROWS, Fault, ValidationError, plural
from .._base.keys import Path
from .._leaves import Shape
from .._record import Record, batch_of, cat
from .._schema import audit
from .chunks import CONVERTING, Chunk, Origin, merge_fault, shifted, starts_of, with_lines
from .parts import Part, Runner


class Checked(NamedTuple):
    """What a chunk shows by itself. Its rows are counted from its own start."""

    record: Any
    faults: list[Fault]
    rows: int
    rank: int | None
    model: Any
    """None of its rows, which other chunks must be able to join."""
    optional: frozenset[Path]
    unread: frozenset[Path]
    origin: Origin


class Checker(NamedTuple):
    """Makes records of chunks, in any process."""

    cls: Any
    converting: bool
    scan: bool
    keep: bool
    """Whether the records are wanted, and not only their faults."""

    def check_part(self, part: Part) -> Iterator[Checked]:
        """Read a part, and check each of its chunks."""
        return map(self.check, part.read())

    def check(self, chunk: Chunk) -> Checked:
        """A chunk's record, unless its structure is wrong, and its faults."""
        record, faults = self._record(chunk)
        batch = chunk.tree._batch if record is None else record._batch
        has_rows = record is not None and batch
        return Checked(
            record if self.keep else None,
            with_lines(chunk, faults),
            math.prod(batch),
            None if record is None else len(batch),
            record._flatten_batch()[:0]._map(lambda tensor: tensor.clone()) if has_rows else None,
            chunk.optional,
            frozenset([fault.path for fault in chunk.faults]),
            chunk.origin,
        )

    def _record(self, chunk: Chunk) -> tuple[Any, list[Fault]]:
        validation, scan = CONVERTING if self.converting else chunk.validation, self.scan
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


class ChunkedFile:
    """A file's chunks, and the class to read them as."""

    def __init__(
        self,
        chunks: Iterable[Chunk],
        cls: Any,
        batch: Shape | None,
        converting: bool,
        split: Callable[[], list[Part]] | None = None,
    ) -> None:
        self._chunks, self._converting = chunks, converting
        self.cls: Any = cls
        self.batch = batch
        """That of the whole file, where its header tells."""
        self.split = split or (lambda: [Part(list(chunks).__iter__)])
        """Gives the same chunks in parts, for other processes to read."""
        self.rows = 0
        """How many have been read."""
        self.rank = 1

    def checker(self, *, scan: bool, keep: bool = True) -> Checker:
        """What each of its chunks goes through."""
        return Checker(self.cls, self._converting, scan, keep)

    def records(
        self,
        *,
        scan: bool,
        keep: bool = True,
        advance: Callable[[int], object] = int,
        run: Runner | None = None,
    ) -> Iterator[Any]:
        """Each chunk's record, as long as all is well. Then raises one error for the whole file.

        `run` has the parts read and checked elsewhere.
        """
        checker = self.checker(scan=scan, keep=keep)
        if run is None:
            return self.merge(map(checker.check, self._chunks), advance)
        jobs = [functools.partial(checker.check_part, part) for part in self.split()]
        return self.merge(run(jobs), advance)

    def merge(
        self, chunks: Iterable[Checked], advance: Callable[[int], object] = int
    ) -> Iterator[Any]:
        """The same, of chunks that have been checked anywhere. It compares them with each other."""
        found: dict[tuple[Any, ...], Fault] = {}
        model = optional = None
        origin, start, blamed = Origin(), 0, set[Path]()
        for chunk in chunks:
            if chunk.origin != origin:
                origin, start, blamed = chunk.origin, self.rows, set()
            row = self.rows - start
            optional = chunk.optional if optional is None else optional
            faults = [*_gaps(optional, chunk, row), *chunk.faults]
            if model is None:
                model = chunk.model
            elif chunk.model is not None:
                known, unlike = starts_of(faults), _disagreements(model, chunk.model, row)
                faults += [fault for fault in unlike if fault.path not in known]
            for fault in faults:
                # A fault in a field's structure would come again with each chunk's sizes.
                if fault.count is not None or fault.path not in blamed:
                    merge_fault(found, replace(shifted(fault, row), file=origin.name))
            blamed |= {fault.path for fault in faults if fault.count is None}
            self.rows += chunk.rows
            self.rank = self.rank if chunk.rank is None else chunk.rank
            advance(chunk.rows)
            if not found:
                yield chunk.record
        if found:
            raise ValidationError(_abridged(found.values()), self.cls.__name__)

    def join(self) -> Record:
        """All rows as one record."""
        records = list(self.records(scan=False))
        return records[0] if len(records) == 1 else cat(records)  # type: ignore[no-any-return]


def _abridged(faults: Iterable[Fault]) -> list[Fault]:
    """A fault that many files have is listed for the first few."""
    alike: dict[tuple[Any, ...], list[Fault]] = {}
    for fault in faults:
        alike.setdefault((fault.path, fault.expected), []).append(fault)
    for group in alike.values():
        if more := len(group[FIRST_ROWS:]):
            last, others = group[FIRST_ROWS - 1], f"The same in {plural(more, 'more file')}"
            group[FIRST_ROWS - 1 :] = [replace(last, hint=f"{last.hint}. {others}".lstrip(". "))]
    return [fault for group in alike.values() for fault in group]


def _gaps(first: frozenset[Path], later: Checked, row: int) -> list[Fault]:
    """The columns that come or go. Each chunk by itself is sound, with the default in its place."""
    return [
        Fault(
            path,
            "a value in every row, or in none",
            f"none in {f'the rows from {row} on' if path in first else 'the first rows'}",
        )
        for path in sorted((first ^ later.optional) - later.unread)
    ]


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
