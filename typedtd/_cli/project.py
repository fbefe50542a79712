"""The classes that a project's settings, or the arguments that stand in for them, name."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from .._api.typed import TypedTensorDict
from .._base.folders import working_in
from .._values.typedata import class_name
from .outcome import CannotRun
from .settings import DEFAULTS, settings
from .targets import find_classes


def classes_and_folder(
    arguments: argparse.Namespace,
) -> tuple[dict[str, type[TypedTensorDict]], Path]:
    """The classes by their snapshots' names, and the snapshots' folder."""
    root, table = settings() or (Path.cwd(), DEFAULTS)
    if not (arguments.targets or any(table[k] for k in ("targets", "stubs", "data", "dryrun"))):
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
