"""Finding the module or class that a command line names."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import operator
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from .._api.deriving import derive
from .._api.functions import schema_of
from .._api.typed import TypedTensorDict
from .._base.errors import FileFormatError, SchemaError, suggest
from .._base.imports import module_name
from .._contract import build_class, is_snapshot, read_snapshot, unheld
from .._io.paths import FilePath, Place, local, place
from .._io.remote import Remote
from .._values.structures import form_of
from .outcome import CannotRun, explain


def split_target(target: FilePath) -> tuple[str, str]:
    """The module and the class of `file.py:Class`; the class is empty if none is named."""
    if isinstance(place(target), Remote):
        raise CannotRun(f"{place(target)} is a URL, and code is imported only from local files")
    module, colon, name = (target := local(target)).rpartition(":")
    named = colon and all(part.isidentifier() for part in name.split("."))
    return (module, name) if named else (target.removesuffix(":"), "")


def import_module(source: str) -> ModuleType:
    """Import `file.py` or `package.module`, which may lie under the current directory."""
    if Path(source, "__init__.py").is_file():
        source = str(Path(source, "__init__.py"))
    is_file = source.endswith(".py") or Path(source).name != source
    if is_file and not Path(source).is_file():
        raise CannotRun(f"{source}: no such file")
    if not is_file and not all(part.isidentifier() for part in source.split(".")):
        raise CannotRun(f"{source!r} is neither a .py file nor the name of a module")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what it prints is not our output
            return (
                _import_file(Path(source).resolve()) if is_file else importlib.import_module(source)
            )
    except (Exception, SystemExit) as error:
        raise CannotRun(f"cannot import {source}: {explain(error)}") from None


def _import_file(path: Path) -> ModuleType:
    root, name = module_name(path)
    sys.path.insert(0, str(root))  # as for a script, so that it finds its neighbours
    if _origin(name) == path:
        return importlib.import_module(name)
    # Its name is another module's, as `tokenize.py` is, or is no module name at all.
    name = f"_typedtd_target_{len(sys.modules)}"
    loader = SourceFileLoader(name, str(path))
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    loader.exec_module(module)
    return module


def _origin(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).resolve() if spec and spec.origin else None


def with_submodules(module: ModuleType) -> list[ModuleType]:
    """A module, and if it is a package all that are in it."""
    found = [module]
    for folder in vars(module).get("__path__", ()):
        for path in sorted(Path(folder).iterdir()):
            is_module = path.suffix == ".py" and path.stem not in ("__init__", "__main__")
            if path.stem.isidentifier() and (
                is_module or (path.is_dir() and any(path.rglob("*.py")))
            ):
                found += with_submodules(import_module(f"{module.__name__}.{path.stem}"))
    return found


def record_classes(module: ModuleType) -> dict[str, type[TypedTensorDict]]:
    """The record classes that a module defines or derives."""
    return {
        name: member
        for name, member in vars(module).items()
        if _is_record_class(member)
        and (member.__module__ == module.__name__ or "_source" in vars(member))
    }


def _is_record_class(member: object) -> bool:
    return isinstance(member, type) and issubclass(member, TypedTensorDict)


def is_target(argument: FilePath) -> bool:
    """Whether an argument names a class, as opposed to a data file."""
    if isinstance(found := place(argument), Remote):
        return found.suffix.partition(":")[0] == ".py" or is_snapshot(found)
    source, name = split_target(argument)
    return (
        source.endswith(".py")
        or (bool(name) and not Path(argument).exists())
        or is_snapshot(Path(argument))
    )


def find_classes(target: str) -> list[type[TypedTensorDict]]:
    """The class that a target names, or all that its module or package defines."""
    source, name = split_target(target)
    if name:
        return [find_class(target)]
    modules = with_submodules(import_module(source))
    found = [cls for module in modules for cls in record_classes(module).values()]
    if not found:
        raise CannotRun(f"{source} defines no record class")
    return found


def snapshot_at(path: Place) -> dict[str, Any]:
    """The schema in a snapshot. A damaged one stops the command, as a damaged module does."""
    try:
        return read_snapshot(path)
    except FileFormatError as error:
        raise CannotRun(str(error)) from None


def find_class(target: FilePath) -> type[TypedTensorDict]:
    """The class of `file.py:Class`, `module:Class` or a snapshot. A dataclass is derived."""
    if is_snapshot(path := place(target)):
        schema = snapshot_at(path)
        for lack in unheld(schema):
            print(f"typedtd: not in the snapshot, and so not used: {lack}", file=sys.stderr)
        return build_class(schema)
    if path.suffix.lower() == ".json":
        raise CannotRun(f"{target}: {'not a snapshot' if path.exists() else 'no such file'}")
    source, name = split_target(target)
    module = import_module(source)
    known = record_classes(module)
    offer = f"It defines {', '.join(known)}" if known else "It defines no record class"
    if not name:
        raise CannotRun(f"name a class, as in {source}:{next(iter(known), 'Class')}. {offer}")
    try:
        cls = operator.attrgetter(name)(module)
    except AttributeError:
        raise CannotRun(f"{source} has no class {name}. {suggest(name, known) or offer}") from None
    if not (_is_record_class(cls) or form_of(cls)):
        raise CannotRun(f"{target} is not a record class, nor a dataclass or the like. {offer}")
    try:
        cls = cls if _is_record_class(cls) else derive(cls)
        schema_of(cls)
    except SchemaError as error:
        raise CannotRun(str(error)) from None
    return cls
