"""Converting a file to a new dataset, where whoever reads a part also writes its shards."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from ...._base.errors import ValidationError
from ...parts import Part, Runner
from ...paths import Place
from ...source import Checked, Checker, ChunkedFile
from .cutting import write_shards
from .format import new_dataset
from .manifest import Shard


def write_in_parts(
    folder: Place, source: ChunkedFile, scan: bool, advance: Callable[[int], object], run: Runner
) -> None:
    """The rows that `DatasetDirectory.write` would commit, or the error that it would raise."""
    with new_dataset(source.cls, folder) as writer:
        write = partial(write_shards, source.cls, folder, writer._delegate())
        checker = source.checker(scan=scan)
        jobs = [partial(_write_part, checker, part, write) for part in source.split()]
        with contextlib.closing(run(jobs)) as chunks:  # no job outlives the writer
            for outcome in source.merge(chunks, advance):
                if isinstance(outcome, ValidationError):
                    raise outcome
                writer._take(outcome or [])


def _write_part(
    checker: Checker, part: Part, write: Callable[[Iterable[Any]], list[Shard]]
) -> list[Checked]:
    """A part's findings. The last has its shards in place of a record, or the writer's refusal.

    That refusal counts only if no rows before it have a fault, which the caller knows.
    """
    findings: list[Checked] = []
    unreadable: list[ValidationError] = []

    def read() -> Iterator[Checked]:
        try:
            for chunk in checker.check_part(part):
                findings.append(chunk._replace(record=None))
                yield chunk
        except ValidationError as error:
            unreadable.append(error)

    chunks, outcome = read(), list[Shard]()
    try:
        outcome = write(ChunkedFile((), checker.cls, None, False).merge(chunks))
    except ValidationError as error:
        outcome = error  # type: ignore[assignment]
        for _ in chunks:
            pass
    if unreadable:
        raise unreadable[0]
    return [*findings[:-1], *[last._replace(record=outcome) for last in findings[-1:]]]
