"""Write .pyi stubs that give any editor a record's keys, keywords, dtypes and shapes."""

from __future__ import annotations

import argparse
import pkgutil
from pathlib import Path
from types import ModuleType

from .._errors import SchemaError, plural
from .._formats.atomic import replacing
from .._stubs import HEADER, stub_of
from .outcome import CannotRun, Exit
from .targets import import_module, module_name, split_target


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    parser.add_argument(
        "modules", nargs="+", metavar="MODULE", help="file.py, package.module, or a whole package"
    )
    place = parser.add_mutually_exclusive_group()
    place.add_argument(
        "--out", default="stubs", metavar="DIR", help="where to write (default: stubs)"
    )
    place.add_argument("--beside", action="store_true", help="write each stub beside its module")
    parser.add_argument(
        "--check", action="store_true", help="write nothing; exit 1 if a stub is stale"
    )


def run(arguments: argparse.Namespace) -> Exit:
    """Bring the stubs up to date, or say whether they are."""
    return refresh(
        arguments.modules, None if arguments.beside else Path(arguments.out), arguments.check
    )


def refresh(targets: list[str], out: Path | None, check: bool) -> Exit:
    """The command. Nothing is written unless everything can be."""
    wanted: dict[Path, str | None] = {}
    try:
        for target in targets:
            wanted |= _stubs(target, out)
        current = {path: _read(path) for path in wanted}
        stale = [path for path, text in wanted.items() if current[path] != text]
        for path in stale:
            if not (current[path] or HEADER).startswith(HEADER):
                raise CannotRun(
                    f"{path} is not a generated stub, and is left alone. Move it, or use --out"
                )
        for path in stale:
            text = wanted[path]
            if check:
                state = (
                    "missing"
                    if current[path] is None
                    else "stale"
                    if text
                    else "left from a deleted module"
                )
                print(f"{path}: {state}")
            elif text is None:
                path.unlink()
                print(f"{path}: removed")
            else:
                with replacing(path) as file:
                    file.write(text.encode())
                print(f"{path}: written")
    except OSError as error:
        raise CannotRun(f"{error.filename}: {error.strerror}") from None
    except SchemaError as error:
        raise CannotRun(str(error)) from None
    if check and stale:
        print("Run `typedtd stubs` without --check to update them.")
        return Exit.PROBLEM
    if not stale:
        print(f"{plural(len(wanted), 'stub')}: up to date")
    return Exit.OK


def _read(path: Path) -> str | None:
    return path.read_text("utf-8-sig", "replace") if path.exists() else None


def _stubs(target: str, out: Path | None) -> dict[Path, str | None]:
    """The text of each stub that a target needs; None for one that must go."""
    source, name = split_target(target)
    if name:
        raise CannotRun(f"a stub covers a whole module: write {source}")
    module = import_module(source)
    stubs: dict[Path, str | None] = {}
    for member in _with_submodules(module):
        if member.__file__ or out:
            stubs[_place(member, out)] = stub_of(member)
    if hasattr(module, "__path__") and (module.__file__ or out):
        for path in sorted(_place(module, out).parent.rglob("*.pyi")):
            if path not in stubs and (_read(path) or "").startswith(HEADER):
                stubs[path] = None
    # Checkers look for the enclosing packages there too, and would find them empty.
    for package in _packages(module) if out else ():
        path = _place(package, out)
        if (_read(path) or HEADER).startswith(HEADER):
            stubs[path] = stub_of(package)
    return stubs


def _with_submodules(module: ModuleType) -> list[ModuleType]:
    if not (getattr(module, "__file__", "") or ".py" * hasattr(module, "__path__")).endswith(".py"):
        raise CannotRun(f"{module.__name__} has no Python source")
    found = [module]
    for _, name, _ in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if name != "__main__":
            found += _with_submodules(import_module(f"{module.__name__}.{name}"))
    return found


def _packages(module: ModuleType) -> list[ModuleType]:
    parts = module.__name__.split(".")
    return [import_module(".".join(parts[:length])) for length in range(1, len(parts))]


def _place(module: ModuleType, out: Path | None) -> Path:
    if out is None:
        path = Path(str(module.__file__)).with_suffix(".pyi")
        return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    name = module.__name__ if module.__spec__ else module_name(Path(str(module.__file__)))[1]
    parts = name.split(".") + ["__init__"] * hasattr(module, "__path__")
    return out.joinpath(*parts[:-1], f"{parts[-1]}.pyi")
