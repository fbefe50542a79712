"""`typedtd migrate`."""

from __future__ import annotations

import argparse
from typing import Any

from .._contract import migrations_of
from .._io.chunks import VERSION_HINT
from .._io.formats import format_of
from .._values.typedata import class_name
from .convert import rewrite
from .outcome import CannotRun, Exit
from .project import settings, working_in
from .targets import find_class, find_classes


def run(arguments: argparse.Namespace) -> Exit:
    """Migrate the file."""
    path = arguments.source
    cls = find_class(arguments.schema) if arguments.schema else _class_for(path)
    if any(migrations_of(cls).values()) and format_of(path).stored_schema(path) is None:
        raise CannotRun(f"{path}: no migration can be chosen. {VERSION_HINT}")
    return rewrite(arguments, cls, converting=False)


def _class_for(path: str) -> Any:
    """The file's name for its class only picks among the project's; it is never imported."""
    name, project = (format_of(path).stored_schema(path) or {}).get("name"), settings()
    if name and project:
        with working_in(project[0]):
            known = {cls for target in project[1]["targets"] for cls in find_classes(target)}
        if len(matches := [cls for cls in known if class_name(cls.__name__) == name]) == 1:
            return matches[0]
    raise CannotRun(f"say which class to migrate to: --schema file.py:{name or 'Class'}")
