"""How a command ends, and how it speaks of failures without a traceback."""

from __future__ import annotations

import enum
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

from .._errors import FileFormatError, SchemaError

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


def each_file(paths: Iterable[str], handle: Callable[[str], Exit]) -> Exit:
    """Handle every file, whatever becomes of the others."""
    worst = Exit.OK
    for path in paths:
        try:
            status = handle(path)
        except FileFormatError as error:
            print(error)
            status = Exit.PROBLEM
        except BrokenPipeError:
            raise
        except Exception as error:
            ours = isinstance(error, OSError) and error.filename == path
            status = complain(f"{path}: {error.strerror if ours else explain(error)}")  # type: ignore[attr-defined]
        worst = max(worst, status)
    return worst
