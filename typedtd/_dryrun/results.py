"""What a dry run is asked, and what it answers."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, NamedTuple


class Job(NamedTuple):
    """One file to run."""

    path: Path
    source: str
    root: Path
    """The project's folder, from which its modules are imported."""
    examples: tuple[Path, ...] = ()
    """Further files that hold examples."""
    seconds: float = 10
    """For each call of a function. Loading the file may take six times as long."""
    megabytes: int = 4096
    """Beyond what torch itself takes."""
    traces: bool = False
    """Whether to describe local variables."""


class Outcome(NamedTuple):
    """What became of one function, or of a statement that it needs."""

    status: Literal["passed", "error", "skipped"]
    function: str
    line: int
    column: int
    """In characters, from 1."""
    message: str = ""
    end: tuple[int, int] | None = None
    """The line and the column just past the code that is meant."""
    origin: int | None = None
    """If it went wrong within another function of the file, the line there."""


class Local(NamedTuple):
    """A tensor or a record that a variable held, at one place where its name is spelled."""

    name: str
    line: int
    column: int
    is_assigned: bool
    """Whether it gets the value there."""
    description: str
    """Such as `float32 [batch, 1]`."""
    fields: tuple[str, ...] = ()
    """Of a record, a line for each."""


class Report(NamedTuple):
    """The answer to a job."""

    outcomes: list[Outcome]
    variables: list[Local]
