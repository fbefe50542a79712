"""Telling a mistake from a failure that made-up values, or a dry run's limits, have caused."""

from __future__ import annotations

import ast
import bdb
import functools
import linecache
import re
import traceback

from .._base.errors import ValidationError
from .calling import Call
from .making import TEXT
from .sandbox import Refused
from .watching import Place, is_users

_VALUES = re.compile(
    r"(?i)satisfy the constraint|within the support|\bnan\b|\binf\b|probability tensor|"
    r"between 0 and 1|invalid multinomial|numel\(\) (==|>) 0|non-?zero size|of 0 elements|"
    r"with size 0|greater than 0|sorted in decreasing|std >= 0|ZeroDivisionError|empty sequence|"
    r"does not require grad|non-empty"
)
_MACHINE = re.compile(
    r"(?i)\bcuda\b|nvidia|\bxpu\b|\bmps\b|process group|permission denied|"
    r"directory \S+ does not exist|File .+ cannot be opened"
)
_STRUCTURE = re.compile(r"\.(ndim|dtype|dim\(\)|size\(\)|(shape|batch_size)(?!\[-?\d+\]))")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the limit on memory has been met."""
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)


def is_of_surroundings(error: BaseException | None) -> bool:
    """Whether the code lacks a file, a terminal, a variable of the environment or a device."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error else []
    return (
        isinstance(error, (OSError, EOFError, SystemExit, bdb.BdbQuit))
        or any(frame.f_globals.get("__name__") == "os" for frame in frames[-1:])
        or bool(_MACHINE.search(str(error)))
    )


def is_about_values(call: Call) -> bool:
    """Whether other values, of the same shapes, might pass."""
    is_singular = type(call.error).__name__.endswith("LinAlgError")
    if is_singular or isinstance(call.error, (ArithmeticError, StopIteration)):
        return True
    is_lookup = isinstance(call.error, KeyError) and call.error.args[:1] in [(0,), (1,), (2,)]
    return is_lookup or bool(_VALUES.search(str(call.error)))


def guard_of(call: Call) -> str | None:
    """If the user's own code has raised, the condition on which it did."""
    if not call.stack or not is_users((place := call.stack[-1]).code):
        return None
    guard = None
    for node in ast.walk(tree_of(place)):  # outer nodes come first
        if isinstance(node, ast.stmt) and node.lineno <= place.line <= (node.end_lineno or 0):
            if isinstance(node, (ast.If, ast.Assert)):
                guard = ast.unparse(node.test)
            if isinstance(node, ast.Raise):
                return guard or ""
            if isinstance(node, ast.Assert) and isinstance(call.error, AssertionError):
                return guard
    return None


def tree_of(place: Place) -> ast.Module:
    """The file of a place."""
    return _parsed(place.code.co_filename)


@functools.cache
def _parsed(filename: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def excuse(call: Call, message: str) -> str | None:
    """Why a failure may be no mistake. `message` is the error in words."""
    error = call.error
    if call.broadcast is None and isinstance(error, Refused):
        return f"{error}, which a dry run does not allow"
    if call.guessed and not isinstance(error, (KeyError, AttributeError, NameError)):
        return f"{next(iter(call.guessed))}, and with a guess it stops: {message}"
    if call.broadcast is not None or is_out_of_memory(error):
        return None
    if isinstance(error, ImportError) or is_of_surroundings(error):
        return f"it needs something that a dry run lacks: {message}"
    if TEXT in str(error) or is_about_values(call):
        return f"it stops on made-up values, so give an example: {message}"
    if (guard := guard_of(call)) is not None and not _STRUCTURE.search(guard):
        return f"its own check refuses the made-up arguments, so give an example: {message}"
    if "NoneType" in str(error) and not isinstance(error, ValidationError):
        return f"something has not been set up, so give an example: {message}"
    return None
