"""The Python files of a workspace, and which of them an import names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..._base.folders import python_files
from ..._base.text import read_source
from .mending import mended
from .scopes import Module, module_of


class Workspace:
    """The files as they are at one request. Those open in the editor are read from there."""

    def __init__(self, roots: Sequence[Path], opened: Mapping[Path, str]) -> None:
        self._roots, self._opened = roots, opened
        self._sources: dict[Path, str] = dict(opened)
        self._modules: dict[Path, Module | None] = {}
        self.broken: set[Path] = set()
        """The files that were asked for and do not parse."""

    def files(self) -> list[Path]:
        """Hidden folders, installed packages and links that lead outside are left out."""
        found = {path.resolve() for root in self._roots for path in python_files(root)}
        return sorted({*filter(self.holds, found), *self._opened})

    def holds(self, path: Path) -> bool:
        """Whether a file is open, or is in one of the workspace's folders."""
        return path in self._opened or any(map(path.is_relative_to, self._roots))

    def source(self, path: Path) -> str:
        """A file's text, which is empty if it cannot be read."""
        if path not in self._sources:
            self._sources[path] = ""
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                self._sources[path] = read_source(path) if path.is_file() else ""
        return self._sources[path]

    def module(self, path: Path) -> Module | None:
        """A file, without any lines that do not parse."""
        if path not in self._modules:
            try:
                self._modules[path] = module_of(path, self.source(path))
            except SyntaxError:
                self.broken.add(path)
                source = mended(self.source(path))
                self._modules[path] = None if source is None else module_of(path, source)
        return self._modules[path]

    def imported(self, name: str, level: int, importer: Path) -> Path | None:
        """The file, or the bare folder, that an import names. `level` counts its leading dots."""
        folders = importer.parents[level - 1 : level] if level else self._search_path(importer)
        found = [path for folder in folders if (path := self.inside(folder, name))]
        return min(found, key=Path.is_dir, default=None)

    def inside(self, folder: Path, name: str) -> Path | None:
        """The module of a dotted name in a folder."""
        stem = folder.joinpath(*name.split("."))
        for path in (stem / "__init__.py", stem.parent / f"{stem.name}.py"):
            if path in self._opened or path.is_file():
                return path.resolve()
        return stem.resolve() if stem.is_dir() else None

    def _search_path(self, importer: Path) -> Iterator[Path]:
        """Folders above a file, the nearest first. A package's own comes last, for its scripts."""
        for folder in importer.parents:
            if not (folder / "__init__.py").is_file():
                yield from (folder, folder / "src")
                if folder in self._roots or not self.holds(folder):
                    break
        yield from [folder for root in self._roots for folder in (root, root / "src")]
        yield importer.parent
