"""`[tool.typedtd]` in pyproject.toml. Nothing here imports torch."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from .._base.errors import brief, suggest
from .._base.text import read_text
from .outcome import CannotRun

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

DEFAULTS: dict[str, Any] = {
    "targets": [],
    "dir": "schemas",
    "stubs": [],
    "stubs-dir": "stubs",
    "data": {},
    "dryrun": [],
    "dryrun-examples": [],
    "dryrun-seconds": 10,
    "dryrun-megabytes": 4096,
    "dryrun-on-save": False,
}


def settings(start: Path | None = None) -> tuple[Path, dict[str, Any]] | None:
    """The nearest `[tool.typedtd]` from a folder, by default the current one, and where it is."""
    start = start or Path.cwd()
    for folder in [start, *start.parents]:
        path = folder / "pyproject.toml"
        table = table_in(path) if path.is_file() else None
        if table is None:
            continue
        for name, value in table.items():
            _check_setting(path, name, value)
        return folder, DEFAULTS | table
    return None


def table_in(path: Path) -> dict[str, Any] | None:
    """A pyproject.toml's `[tool.typedtd]`, unchecked."""
    try:
        table = tomllib.loads(read_text(path)).get("tool", {}).get("typedtd")
    except ValueError as error:
        raise CannotRun(f"{path}: {error}") from None
    if not isinstance(table, dict | None):
        raise CannotRun(f"{path}: tool.typedtd must be a table, headed [tool.typedtd]")
    return table


def folder_in(path: Path) -> Path | None:
    """The snapshots' folder, as a pyproject.toml names it, whatever its other settings."""
    if (table := table_in(path)) is None:
        return None
    _check_setting(path, "dir", folder := (DEFAULTS | table)["dir"])
    return Path(folder)


def _check_setting(path: Path, name: str, value: Any) -> None:
    if name not in DEFAULTS:
        hint = suggest(name, DEFAULTS) or f"It takes {', '.join(DEFAULTS)}"
        raise CannotRun(f"{path}: [tool.typedtd] has no setting {name!r}. {hint}")
    if isinstance(DEFAULTS[name], str):
        wanted, fits = "a string", isinstance(value, str)
    elif isinstance(DEFAULTS[name], bool):
        wanted, fits = "true or false", isinstance(value, bool)
    elif isinstance(DEFAULTS[name], int):
        wanted, fits = "a positive whole number", type(value) is int and value > 0
    elif isinstance(DEFAULTS[name], list):
        wanted, fits = "a list of strings", _is_strings(value)
    else:
        wanted = "a table of lists of paths"
        fits = isinstance(value, dict) and all(map(_is_strings, value.values()))
    if not fits:
        raise CannotRun(f"{path}: [tool.typedtd] {name} must be {wanted}, not {brief(value)}")


def _is_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
