"""The current folder, and the Python files in one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def working_in(directory: Path) -> Iterator[None]:
    """`contextlib.chdir`, which Python 3.10 lacks."""
    before = Path.cwd()
    os.chdir(directory)
    try:
        yield
    finally:
        os.chdir(before)


def python_files(path: Path) -> Iterator[Path]:
    """Hidden folders and installed packages are left out."""
    for folder, inner, names in os.walk(path):
        inner[:] = sorted(name for name in inner if not _is_foreign(Path(folder, name)))
        yield from [Path(folder, name) for name in sorted(names) if name.endswith(".py")]


def _is_foreign(folder: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return is_environment or folder.name.startswith((".", "site-packages", "node_modules"))
