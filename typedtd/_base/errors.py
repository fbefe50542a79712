"""The exceptions, and the helpers that gather many faults into one error."""

from __future__ import annotations

import bisect
import difflib
import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

_V = TypeVar("_V")
_R = TypeVar("_R")

FIRST_ROWS = 5
"""How many offending rows a fault lists."""


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong with a record."""

    path: tuple[str, ...]
    """The keys that lead to the field; empty for the record itself."""
    expected: str
    found: str
    hint: str = ""
    """The remedy, when there is one."""
    count: int | None = None
    """For a fault in values, the number of rows that have it."""
    rows: tuple[int | tuple[int, ...], ...] = ()
    """The first of those rows: integers at batch rank 1, index tuples above."""
    lines: tuple[int, ...] = ()
    """For a text file, the lines on which those rows end."""
    file: str = ""
    """In a table of several files, the one that has the fault. Rows are counted from its start."""

    def _move_under(self, path: tuple[str, ...]) -> Fault:
        """This fault as seen from further up."""
        return replace(self, path=path + self.path)

    def __str__(self) -> str:
        text = f"expected {self.expected}, found {self.found}"
        if self.count is not None and self.rows:
            listed = ", ".join(map(str, self.lines or self.rows))
            listed += ", ..." * (self.count > len(self.rows))
            if self.lines:
                listed = f"line{'s' * (self.count > 1)} {listed}"
            text += f" in {plural(self.count, 'row')} ({listed})"
        if self.hint:
            text += f". {self.hint}"
        text = f"{dotted(self.path)}: {text}" if self.path else text
        return f"{self.file}: {text}" if self.file else text


@dataclass(frozen=True)
class KeyFault(Fault):
    """A key that one record has, and another lacks."""


class ValidationError(TypeError, ValueError, RuntimeError):
    """Data does not fit its schema or its batch. `errors` holds every fault."""

    def __init__(self, errors: Sequence[Fault], subject: str = "") -> None:
        # Dynamo cannot trace super().__init__ with several bases.
        self.args: tuple[Any, ...] = (errors, subject)
        self.errors: list[Fault] = list(errors)
        self.subject: str = subject

    def __str__(self) -> str:
        title = plural(len(self.errors), "problem") + (self.subject and f" in {self.subject}")
        return "\n  ".join([title, *map(str, self.errors)])


class KeyMismatchError(ValidationError, KeyError):
    """The `ValidationError` for records that must have the same keys, and do not."""


class DimensionError(IndexError, ValueError, RuntimeError):
    """An argument does not name batch dimensions as it must. torch raises any of the three."""


class SchemaError(TypeError):
    """A record class is declared wrongly."""


class LockedError(RuntimeError):
    """A write would add, remove or rebind an entry of a locked or frozen record."""


class FileFormatError(ValueError):
    """A file is damaged, or is not in a format that this version reads."""


class MessageError(ValueError):
    """A message from another process is truncated, too large or malformed."""


class StoreError(OSError):
    """A store's server cannot be reached, has refused, or no longer has what it was given."""


def mismatch(expected: str, found: str, hint: str = "") -> ValidationError:
    """An error of one fault. Callers up the tree add the path."""
    return ValidationError([Fault((), expected, found, hint)])


def refusal(faults: Sequence[Fault], subject: str = "") -> ValidationError:
    """The error for some faults, which is a `KeyError` too if any is a `KeyFault`."""
    has_keys = any([type(fault) is KeyFault for fault in faults])
    return (KeyMismatchError if has_keys else ValidationError)(faults, subject)


def under(key: str, faults: Iterable[Fault]) -> list[Fault]:
    """The faults as seen from the record that holds `key`."""
    return [fault._move_under((key,)) for fault in faults]


def gather(
    items: Iterable[tuple[str, _V]],
    step: Callable[[str, _V], _R],
    subject: str = "",
    faults: Sequence[Fault] = (),
    into: dict[str, _R] | None = None,
) -> dict[str, _R]:
    """Run `step` on every item, then raise all of their faults, and `faults`, at once.

    `into` gets the results, even of a run that raises.
    """
    results = {} if into is None else into
    found = list(faults)
    for key, value in items:
        try:
            results[key] = step(key, value)
        except ValidationError as error:
            found += under(key, error.errors)
    if found:
        raise refusal(found, subject)
    return results


class Suggester:
    """Offers the nearest of some names, in a time that does not grow with their number."""

    _FEW = 32  # names, which are all compared
    _NEIGHBOURS = 2  # on each side
    _LONGEST = 100

    def __init__(self, known: Iterable[str]) -> None:
        self._names = {name.casefold()[: self._LONGEST]: name for name in known}
        # A typo spares the start of a name or its end, so it sorts near it forwards or backwards.
        self._sorted = {step: sorted([name[::step] for name in self._names]) for step in (1, -1)}

    def suggest(self, name: object, cutoff: float = 0.6) -> str:
        """A question that offers the nearest name, or nothing."""
        given = str(name).casefold()[: self._LONGEST]
        shortlist = self._names if len(self._names) <= self._FEW else self._find_neighbours(given)
        near = difflib.get_close_matches(given, shortlist, 1, cutoff)
        return f"Did you mean {self._names[near[0]]!r}?" if near else ""

    def _find_neighbours(self, given: str) -> set[str]:
        found: set[str] = set()
        for step, names in self._sorted.items():
            at = bisect.bisect(names, given[::step])
            near = names[max(at - self._NEIGHBOURS, 0) : at + self._NEIGHBOURS]
            found |= {name[::step] for name in near}
        return found


def suggest(name: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    """`Suggester.suggest`, for one name."""
    return Suggester(known).suggest(name, cutoff)


def dotted(path: Iterable[str]) -> str:
    """A key path for people. Keys that could be misread, or move the cursor, are quoted."""
    return ".".join(
        key if key.replace("-", "_").replace("_", "a").isalnum() else repr(key) for key in path
    )


def plural(count: int, noun: str) -> str:
    """`3 rows`, `1 row`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 70


def brief(value: Any) -> str:
    """A repr that fits on a line."""
    return " ".join(map(str.strip, _brief.repr(value).splitlines()))
