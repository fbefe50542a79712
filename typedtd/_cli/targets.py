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

from .._errors import SchemaError, suggest
from .._typed import TypedTensorDict, schema_of
from .outcome import CannotRun, explain


def split_target(target: str) -> tuple[str, str]:
    """The module and the class of `file.py:Class`; the class is empty if none is named."""
    module, colon, name = target.rpartition(":")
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


def module_name(path: Path) -> tuple[Path, str]:
    """The directory to import a file from, and its dotted name there."""
    parts, root = [] if path.stem == "__init__" else [path.stem], path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        parts, root = [root.name, *parts], root.parent
    return root, ".".join(parts)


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


def record_classes(module: ModuleType) -> dict[str, type[TypedTensorDict]]:
    """The record classes that a module defines."""
    return {
        name: member
        for name, member in vars(module).items()
        if _is_record_class(member) and member.__module__ == module.__name__
    }


def _is_record_class(member: object) -> bool:
    return isinstance(member, type) and issubclass(member, TypedTensorDict)


def find_class(target: str) -> type[TypedTensorDict]:
    """The class that `file.py:Class` or `package.module:Class` names."""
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
    if not _is_record_class(cls):
        raise CannotRun(f"{target} is not a subclass of TypedTensorDict. {offer}")
    try:
        schema_of(cls)
    except SchemaError as error:
        raise CannotRun(str(error)) from None
    return cls  # type: ignore[no-any-return]
