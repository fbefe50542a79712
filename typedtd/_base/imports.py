"""Acting on a module once it is imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = {}
_after_torch: list[Callable[[], object]] = []
_running: list[str] = []
"""The watched modules that are half imported, in any thread."""


def when_imported(module: str, action: Callable[[Any], None]) -> None:
    """Give a module to a function: at once if it is imported, and otherwise as soon as it is."""
    if (loaded := sys.modules.get(module)) is not None:
        action(loaded)
    else:
        _waiting.setdefault(module, []).append(action)


def when_torch_is_imported(action: Callable[[], object]) -> None:
    """Call a function once torch is there, and none of our modules is half imported.

    So it may import any of them, even if it was one of them that asked for torch.
    """
    _after_torch.append(action)
    _act_on_torch()


def _act_on_torch() -> None:
    if _after_torch and not _running and sys.modules.get("torch") is not None:
        actions, _after_torch[:] = _after_torch[:], []
        for action in actions:
            action()


class _Finder:
    """Leaves the finding to the others, and notices when a watched module has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        is_watched = _after_torch and (name == "torch" or name.startswith("typedtd."))
        if not is_watched and name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self._loader
        _running.append(name)
        try:
            self._loader.exec_module(module)
            for action in _waiting.get(name, ()):
                action(module)
        finally:
            _running.remove(name)
        _act_on_torch()


sys.meta_path.insert(0, _Finder())


def module_name(path: Path) -> tuple[Path, str]:
    """The directory to import a file from, and its dotted name there."""
    parts, root = [] if path.stem == "__init__" else [path.stem], path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        parts, root = [root.name, *parts], root.parent
    return root, ".".join(parts)
