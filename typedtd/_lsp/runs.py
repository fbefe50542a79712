"""Dry runs, one at a time and beside the event loop."""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import Callable, Iterable

from .._dryrun import Job, Outcome, Report, dry_run, warm_up

_warm_up_once = functools.cache(warm_up)


class Runs:
    """The files that wait for a run, by their URIs.

    Args:
        plan: Gives a file's job when its turn comes, or None if it may not run.
        deliver: Takes the report of a run that is still wanted.
    """

    def __init__(
        self, plan: Callable[[str], Job | None], deliver: Callable[[str, Job, Report], None]
    ) -> None:
        self._plan, self._deliver = plan, deliver
        self._waiting: list[str] = []
        self._running: str | None = None
        self._stale = threading.Event()
        self._worker: asyncio.Task[None] | None = None

    def request(self, uris: Iterable[str]) -> None:
        """Run these before any others, and afresh if one of them is running."""
        uris = list(uris)
        self.drop(uris)
        self._waiting[:0] = uris
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    def drop(self, uris: list[str]) -> None:
        """Forget the runs of these files, and stop one that has begun."""
        self._waiting = [uri for uri in self._waiting if uri not in uris]
        if self._running in uris:
            self._stale.set()

    async def _work(self) -> None:
        while self._waiting:
            uri = self._running = self._waiting.pop(0)
            stale = self._stale = threading.Event()
            if (job := self._plan(uri)) is None:
                continue
            try:
                report = await asyncio.to_thread(_run, job, stale)
            except asyncio.CancelledError:  # the server is ending
                stale.set()
                raise
            if not stale.is_set():
                self._deliver(uri, job, report)


def _run(job: Job, stale: threading.Event) -> Report:
    try:
        _warm_up_once()
        return dry_run(job, stale) if "checked" in job.source else Report([], [])
    except Exception as error:
        message = f"the dry run could not be made: {type(error).__name__}: {error}"
        return Report([Outcome("skipped", job.path.name, 1, 1, message)], [])
