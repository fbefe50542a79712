"""Schemas as JSON data: snapshots, classes and source made from them, and their differences."""

from .build import build_class
from .changes import Change, changes
from .snapshot import (
    is_snapshot,
    locked_migrations,
    migrations_of,
    read_snapshot,
    snapshot_text,
    unheld,
)
from .source import source_of

__all__ = [
    "Change",
    "build_class",
    "changes",
    "is_snapshot",
    "locked_migrations",
    "migrations_of",
    "read_snapshot",
    "snapshot_text",
    "source_of",
    "unheld",
]
