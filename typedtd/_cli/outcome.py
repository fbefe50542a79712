"""How a command ends, and how it speaks of failures without a traceback."""

from __future__ import annotations

import enum
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .._base.errors import FileFormatError, SchemaError, ValidationError

_LIBRARY = Path(__file__).parents[1]


class Exit(enum.IntEnum):
    """Exit statuses. With several files, the greatest wins."""

    OK = 0
    PROBLEM = 1
    COULD_NOT_RUN = 2


class CannotRun(Exception):  # noqa: N818
    """The command cannot do its job, for the reason given."""


def complain(reason: str) -> Exit:
    """Say why the command could not run."""
    print(f"typedtd: {reason}", file=sys.stderr)
    return Exit.COULD_NOT_RUN


def explain(error: BaseException) -> str:
    """An exception from the user's code in one line, with the last place in that code."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith("<") and _LIBRARY not in Path(frame.filename).parents
    ]
    own = [
        frame
        for frame in frames
        if "-packages" not in frame.filename and "importlib" not in frame.filename
    ]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return (
        str(error) if isinstance(error, SchemaError) else f"{type(error).__name__}: {error}"
    ) + place


def failure(error: Exception, path: str = "") -> Exit:
    """Speak of an exception. Bad data is a problem that was found; the rest stopped the command."""
    if isinstance(error, (FileFormatError, ValidationError)):
        print(error)
        return Exit.PROBLEM
    if isinstance(error, OSError) and error.filename:
        return complain(f"{error.filename}: {error.strerror}")
    return complain(f"{path}{': ' * bool(path)}{explain(error)}")


def progress(path: str | Path, total: float | None = None) -> tqdm[Any]:
    """A bar of fractions of `total`, or else a count of rows. It shows only on a terminal."""
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}" if total else None
    return tqdm(
        total=total,
        desc=Path(path).name,
        unit=" rows",
        bar_format=layout,
        disable=None,
        leave=False,
    )


def each_file(paths: Iterable[str], handle: Callable[[str], Exit]) -> Exit:
    """Handle every file, whatever becomes of the others."""
    worst = Exit.OK
    for path in paths:
        try:
            status = handle(path)
        except BrokenPipeError:
            raise
        except Exception as error:
            status = failure(error, path)
        worst = max(worst, status)
    return worst
