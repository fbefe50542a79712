"""Running a job in child processes, and going on when one dies or hangs."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import multiprocessing
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._base.folders import working_in
from .._values import json
from .marks import Marked, marked_functions, silenced_lines
from .results import Job, Local, Outcome, Report

_CHILD = f"{__package__}.child"
_SLOW = ["typedtd.nn", "torch._dynamo", "torch.nested._internal.ops"]
"""What torch imports on the first use of an optimizer, or of a jagged tensor."""
_STARTING = 300
"""The seconds that importing torch may take."""
_LONGEST = 1 << 24
"""The bytes in a child's message."""


@functools.cache
def _context() -> Any:
    """Where it can, one server imports torch, and each child is a fork of that."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([_CHILD, *_SLOW])
    # The server imports from its current folder first, and must not find a project's files there.
    with working_in(Path(__file__).parents[2]):
        importlib.import_module("multiprocessing.forkserver").ensure_running()
    return context


def warm_up() -> None:
    """Import torch for the children now, so that the first job need not wait."""
    process = _context().Process(target=int, daemon=True)
    process.start()
    process.join()


def dry_run(job: Job, stop: threading.Event | None = None) -> Report:
    """Call each marked function of a file. A file without one is not run at all.

    Another thread may set `stop`, to end the run early and leave the report incomplete.
    """
    stop = stop or threading.Event()
    try:
        tree = ast.parse(job.source)
    except (SyntaxError, ValueError) as error:
        place = getattr(error, "lineno", None) or 1, getattr(error, "offset", None) or 1
        return Report([Outcome("error", "", *place, f"SyntaxError: {error.args[0]}")], [])
    report, waiting = Report([], []), marked_functions(tree)
    while waiting and not stop.is_set():
        waiting = _attend(job, waiting, report, stop)
    silenced, outcomes = silenced_lines(job.source), dict.fromkeys(report.outcomes)
    own = {each.line for each in outcomes if each.status == "error" and each.origin is None}
    settled = [_settled(outcome, silenced, own) for outcome in outcomes]
    return Report(sorted(settled, key=lambda each: each.line), report.variables)


def _settled(outcome: Outcome, silenced: set[int], reported: set[int]) -> Outcome:
    """One mistake is one error, however many functions call the one that has it."""
    if outcome.status != "error":
        return outcome
    if outcome.origin in reported:
        message = f"it stops at the error on line {outcome.origin}"
    elif silenced & {outcome.line, outcome.origin}:
        message = f"it stops at an error that a comment silences: {outcome.message}"
    else:
        return outcome
    return outcome._replace(status="skipped", message=message)


def _attend(job: Job, waiting: list[Marked], report: Report, stop: threading.Event) -> list[Marked]:
    """Listen to one child, and give the functions that are left if it ends early."""
    left, is_loaded = list(waiting), False
    place = (left[0].node.lineno, 1)
    with _child(job, [each.node.lineno for each in waiting]) as (process, pipe):
        seconds: float = _STARTING
        while left and (message := _receive(pipe, seconds, stop)) is not None:
            kind, content = message
            seconds = job.seconds if kind in ("call", "done") else job.seconds * 6
            if kind in ("statement", "call"):
                place, is_loaded = tuple(content), kind == "call"
            elif kind == "variables":
                report.variables.extend(
                    Local._make([*each[:-1], tuple(each[-1])]) for each in content
                )
            else:
                *facts, end, origin = content
                report.outcomes.append(Outcome(*facts, end and tuple(end), origin))  # type: ignore[call-arg]
                left = left[kind == "done" :]
        if not left or stop.is_set():
            return []
        process.join(0.5)
        cause = _cause(process.exitcode, seconds)
    if is_loaded:
        report.outcomes.append(Outcome("error", left[0].name, *place, f"`{left[0].name}` {cause}"))
        return left[1:]
    report.outcomes.append(Outcome("error", "", *place, f"loading the file {cause} here"))
    reason = "its file could not be loaded"
    report.outcomes.extend(Outcome("skipped", m.name, m.node.lineno, 1, reason) for m in left)
    return []


def _cause(status: int | None, seconds: float) -> str:
    if status is None:
        return f"did not finish in {seconds:g} seconds"
    if status < 0:
        return f"crashed its process ({signal.strsignal(-status)})"
    return f"ended its process with the status {status}"


def _receive(pipe: Any, seconds: float, stop: threading.Event) -> Any:
    """The child runs users' code, so what it says is JSON and never a pickle."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(EOFError, OSError, ValueError):
        while not stop.is_set() and time.monotonic() < deadline:
            if pipe.poll(0.05):
                return json.loads(pipe.recv_bytes(_LONGEST))
    return None


@contextlib.contextmanager
def _child(job: Job, lines: list[int]) -> Iterator[tuple[Any, Any]]:
    with tempfile.TemporaryDirectory(prefix="typedtd-", ignore_cleanup_errors=True) as scratch:
        ours, theirs = _context().Pipe(duplex=False)
        process = _context().Process(target=_serve, args=(job, lines, scratch, theirs), daemon=True)
        with ours:
            with theirs:
                process.start()
            try:
                yield process, ours
            finally:
                process.kill()
                process.join()


def _serve(*arguments: Any) -> None:
    importlib.import_module(_CHILD).serve(*arguments)
