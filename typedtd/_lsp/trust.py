"""The folders whose code the user lets the server run.

They are listed in the user's own configuration, so nothing in a project can add one.
"""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

from .._values import json


def trust_file() -> Path:
    """Where the list is kept."""
    folder = Path(os.environ.get("APPDATA" if sys.platform == "win32" else "XDG_CONFIG_HOME", ""))
    return (
        (folder if folder.is_absolute() else Path.home() / ".config") / "typedtd" / "trusted.json"
    )


def _listed() -> list[str]:
    """A list that is missing or damaged trusts nothing."""
    try:
        found = json.loads(trust_file().read_bytes())
    except (OSError, ValueError):
        return []
    return [each for each in found if isinstance(each, str)] if isinstance(found, list) else []


def _holds_the_list(folder: Path) -> bool:
    return trust_file().resolve().is_relative_to(folder)


def is_trusted(folder: Path) -> bool:
    """Trust in a folder is not trust in the projects within it."""
    folder = folder.resolve()
    return str(folder) in _listed() and not _holds_the_list(folder)


def set_trust(folder: Path, is_granted: bool) -> None:
    """Add a folder to the list, or take it off. It raises `OSError`."""
    folder, file = folder.resolve(), trust_file()
    if is_granted and _holds_the_list(folder):
        raise PermissionError(f"{folder} cannot be trusted, as it holds the list itself, {file}")
    others = [each for each in _listed() if each != str(folder)]
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
        draft.write(json.dumps(sorted(others + [str(folder)] * is_granted)).encode())
    Path(draft.name).replace(file)


def folders_to_trust(path: Path, root: Path) -> list[Path]:
    """A project's folder, and each repository that was cloned into it on the way to a path."""
    between = [each for each in [path, *path.parents] if root in each.parents]
    return [root, *[folder for folder in reversed(between) if (folder / ".git").exists()]]
