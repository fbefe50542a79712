"""`typedtd inspect`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from .._base.errors import dotted
from .._base.keys import Path
from .._io.formats import format_of
from .._leaves import Branch, describe
from .outcome import Exit, each_file


def run(arguments: argparse.Namespace) -> Exit:
    """Describe each file."""
    return each_file(arguments.paths, _inspect)


def _inspect(path: str) -> Exit:
    for described, facts, fields in format_of(path).describe(path):
        print(described)
        _print_table(list(facts.items()))
        print()
        if fields is not None:
            _print_table(list(_fields(fields, ())))
    return Exit.OK


def _fields(branch: Branch, path: Path) -> Iterator[tuple[str, str]]:
    for key, entry in branch._data.items():
        if not isinstance(entry, Branch):
            yield dotted((*path, key)), describe(entry)
            continue
        if entry._batch != branch._batch or not entry._data:
            yield dotted((*path, key)), f"record of batch size {list(entry._batch)}"
        yield from _fields(entry, (*path, key))


def _print_table(rows: list[tuple[str, str]]) -> None:
    width = min(max((len(name) for name, _ in rows), default=0), 60)
    for name, text in rows:
        print(f"  {name:<{width}}  {text}")
