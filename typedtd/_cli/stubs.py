"""`typedtd stubs`."""

from __future__ import annotations

import argparse
from pathlib import Path
from types import ModuleType

from .._base.errors import plural
from .._base.imports import module_name
from .._io.atomic import replacing
from .._io.paths import local
from .._stubs import HEADER, stub_of
from .outcome import CannotRun, Exit
from .targets import import_module, split_target, with_submodules


def stubs(arguments: argparse.Namespace) -> Exit:
    """Bring the stubs up to date, or say whether they are."""
    stale, count = stale_stubs(
        arguments.modules, None if arguments.beside else Path(local(arguments.out))
    )
    for path, (state, text) in stale.items():
        if arguments.check:
            print(f"{path}: {state}")
        elif text is None:
            path.unlink()
            print(f"{path}: removed")
        else:
            with replacing(path) as file:
                file.write(text.encode())
            print(f"{path}: written")
    if arguments.check and stale:
        print("Run `typedtd stubs` without --check to update them.")
        return Exit.PROBLEM
    if not stale:
        print(f"{plural(count, 'stub')}: up to date")
    return Exit.OK


def stale_stubs(
    targets: list[str], out: Path | None
) -> tuple[dict[Path, tuple[str, str | None]], int]:
    """The state and the right text of each stub that is wrong, and the number of all stubs."""
    wanted = {path: text for target in targets for path, text in _stubs(target, out).items()}
    stale = {}
    for path, text in wanted.items():
        current = _read(path)
        if _is_hand_written(current):
            raise CannotRun(
                f"{path} is not a generated stub, and is left alone. Move it, or use --out"
            )
        if current != text:
            stale[path] = (
                "missing" if current is None else "stale" if text else "left from a deleted module",
                text,
            )
    return stale, len(wanted)


def _is_hand_written(text: str | None) -> bool:
    return text is not None and not text.startswith(HEADER)


def _read(path: Path) -> str | None:
    return path.read_text("utf-8-sig", "replace") if path.exists() else None


def _stubs(target: str, out: Path | None) -> dict[Path, str | None]:
    """The text of each stub that a target needs; None for one that must go."""
    source, name = split_target(target)
    if name:
        raise CannotRun(f"a stub covers a whole module: write {source}")
    module = import_module(source)
    stubs: dict[Path, str | None] = {}
    if not (vars(module).get("__file__") or ".py" * _is_package(module)).endswith(".py"):
        raise CannotRun(f"{module.__name__} has no Python source")
    for member in with_submodules(module):
        if member.__file__ or out:
            stubs[_place(member, out)] = stub_of(member)
    if _is_package(module) and (module.__file__ or out):
        for path in sorted(_place(module, out).parent.rglob("*.pyi")):
            if path not in stubs and (_read(path) or "").startswith(HEADER):
                stubs[path] = None
    # Checkers look for the enclosing packages there too, and would find them empty.
    for package in _packages(module) if out else ():
        path = _place(package, out)
        if not _is_hand_written(_read(path)):
            stubs[path] = stub_of(package)
    return stubs


def _is_package(module: ModuleType) -> bool:
    return "__path__" in vars(module)


def _packages(module: ModuleType) -> list[ModuleType]:
    parts = module.__name__.split(".")
    return [import_module(".".join(parts[:length])) for length in range(1, len(parts))]


def _place(module: ModuleType, out: Path | None) -> Path:
    if out is None:
        path = Path(str(module.__file__)).with_suffix(".pyi")
        return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    name = module.__name__ if module.__spec__ else module_name(Path(str(module.__file__)))[1]
    parts = name.split(".") + ["__init__"] * _is_package(module)
    return out.joinpath(*parts[:-1], f"{parts[-1]}.pyi")
