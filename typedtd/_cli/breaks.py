"""Holding a class to a snapshot, for `check` and `lock`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._api.functions import schema_of
from .._contract import Change, changes, locked_migrations, migrations_of
from .._contract.changes import key_of, pairs_of
from .._schema import RecordSpec, Schema
from .outcome import Finding
from .targets import snapshot_at


def finding(cls: Any, level: Any, message: str, breaks: Any = ()) -> Finding:
    """One about a class."""
    return Finding(level, cls.__name__, message, *_place(cls), sorted(breaks))


def orphan(snapshot: Path, remedy: str) -> Finding:
    """One about a snapshot that no class has."""
    shown = str(snapshot)
    message = f"its class is gone (breaks code and stored data). {remedy}"
    return Finding("error", shown, message, shown, 0, ("code", "data"))


def has_errors(findings: list[Finding]) -> bool:
    """Whether any is more than a notice."""
    return any(each.level == "error" for each in findings)


def differences(cls: Any, snapshot: Path) -> Iterator[Finding]:
    """How a class has changed. A break that no version covers is an error."""
    old, new = snapshot_at(snapshot), schema_of(cls).to_dict()
    about = finding(cls, "notice", "")
    found, remedies = list(changes(old, new)), []
    for change in found:
        owner = change.path[: change.depth]
        remedy = _remedy(change, old, new, cls._schema, owner) if change.breaks else None
        if remedy and remedy not in remedies:
            remedies.append(remedy)
        yield about._replace(
            level="error" if remedy else "notice", message=str(change), breaks=sorted(change.breaks)
        )
    for remedy in remedies:
        # The remedy for stored data includes the one for code.
        if sum(other.startswith(remedy) for other in remedies) == 1:
            yield about._replace(message=f"To go ahead, {remedy}; then run `typedtd lock`")
    if remedies and all(any(f": {w}" in str(c) for c in found) for w in ("removed", "added")):
        yield about._replace(
            message='If a field was renamed, give it field(was="old name") instead'
        )
    for message in _lost_migrations(cls, snapshot):
        yield about._replace(level="error", message=message, breaks=["data"])


def has_new_version(old: Any, new: Any) -> bool:
    """Whether a schema, or one nested in it, has a higher version than it had."""
    return new["version"] > old["version"] or any(
        has_new_version(was["schema"], now["schema"])
        for was, now in pairs_of(old, new)
        if was and now and "schema" in was and "schema" in now
    )


def _lost_migrations(cls: Any, snapshot: Path) -> Iterator[str]:
    """Without its function, a version's files would load as they are."""
    current = migrations_of(cls)
    for name, versions in locked_migrations(snapshot).items():
        for version in versions:
            if name in current and version not in current[name]:
                yield (
                    f"{name}'s migration from version {version} was removed (breaks stored data). "
                    "Restore it, or run `typedtd lock --force` if no such data is left"
                )


def _remedy(
    change: Change, old: Any, new: Any, schema: Schema, path: tuple[str, ...]
) -> str | None:
    """What is missing, unless a class around the change has a new version and migrates to it."""
    lacking = [v for v in range(old["version"], new["version"]) if v not in schema.migrations]
    bumped, of_data = new["version"] > old["version"], "data" in change.breaks
    if bumped and not (of_data and lacking):
        return None
    for was, now in pairs_of(old, new) if path else ():
        if was and now and key_of(now) == path[0] and "schema" in was and "schema" in now:
            spec = schema.fields[path[0]].spec
            assert isinstance(spec, RecordSpec)
            return _remedy(change, was["schema"], now["schema"], spec.cls._schema, path[1:])
    steps = [f"give {schema.name} version={max(old['version'] + 1, new['version'])}"] * (not bumped)
    if of_data:
        first = lacking[0] if lacking else old["version"]
        steps.append(f"add to {schema.name} a @typedtd.migration(from_version={first})")
    return ", and ".join(steps)


def _place(cls: type) -> tuple[str, int]:
    try:
        return os.path.relpath(inspect.getfile(cls)), inspect.getsourcelines(cls)[1]
    except (OSError, TypeError, ValueError):
        return "", 0
