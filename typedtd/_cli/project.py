"""`[tool.typedtd]` in pyproject.toml, and the arguments that stand in for it."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._api.typed import TypedTensorDict
from .._base.errors import brief, suggest
from .._base.text import read_text
from .._values.typedata import class_name
from .outcome import CannotRun
from .targets import find_classes

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_DEFAULTS: dict[str, Any] = {
    "targets": [],
    "dir": "schemas",
    "stubs": [],
    "stubs-dir": "stubs",
    "data": {},
}


@contextlib.contextmanager
def working_in(directory: Path) -> Iterator[None]:
    """`contextlib.chdir`, which Python 3.10 lacks."""
    before = Path.cwd()
    os.chdir(directory)
    try:
        yield
    finally:
        os.chdir(before)


def settings() -> tuple[Path, dict[str, Any]] | None:
    """The nearest `[tool.typedtd]`, and its folder."""
    for folder in [Path.cwd(), *Path.cwd().parents]:
        path = folder / "pyproject.toml"
        table = table_in(path) if path.is_file() else None
        if table is None:
            continue
        for name, value in table.items():
            _check_setting(path, name, value)
        return folder, _DEFAULTS | table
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
    _check_setting(path, "dir", folder := (_DEFAULTS | table)["dir"])
    return Path(folder)


def _check_setting(path: Path, name: str, value: Any) -> None:
    if name not in _DEFAULTS:
        hint = suggest(name, _DEFAULTS) or f"It takes {', '.join(_DEFAULTS)}"
        raise CannotRun(f"{path}: [tool.typedtd] has no setting {name!r}. {hint}")
    if isinstance(_DEFAULTS[name], str):
        wanted, fits = "a string", isinstance(value, str)
    elif isinstance(_DEFAULTS[name], list):
        wanted, fits = "a list of strings", _is_strings(value)
    else:
        wanted = "a table of lists of paths"
        fits = isinstance(value, dict) and all(map(_is_strings, value.values()))
    if not fits:
        raise CannotRun(f"{path}: [tool.typedtd] {name} must be {wanted}, not {brief(value)}")


def _is_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def classes_and_folder(
    arguments: argparse.Namespace,
) -> tuple[dict[str, type[TypedTensorDict]], Path]:
    """The classes by their snapshots' names, and the snapshots' folder."""
    root, table = settings() or (Path.cwd(), _DEFAULTS)
    if not (arguments.targets or table["targets"] or table["stubs"] or table["data"]):
        raise CannotRun("name a TARGET, or list `targets` under [tool.typedtd] in pyproject.toml")
    with working_in(Path.cwd() if arguments.targets else root):
        found = [
            cls for target in arguments.targets or table["targets"] for cls in find_classes(target)
        ]
    classes: dict[str, type[TypedTensorDict]] = {}
    folded: dict[str, type[TypedTensorDict]] = {}  # some file systems ignore letter case
    for cls in found:
        other = folded.setdefault(cls.__name__.casefold(), cls)
        if other is not cls:
            raise CannotRun(
                f"{other.__module__}:{other.__name__} and {cls.__module__}:{cls.__name__} would "
                "share a snapshot. Rename one, or lock them with different --dir"
            )
        classes[class_name(cls.__name__)] = cls
    return classes, Path(arguments.dir or os.path.relpath(root / table["dir"]))
