"""Show what files hold, from their headers alone."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from .._errors import brief, dotted, plural
from .._formats import RecordFile
from .._keys import Path
from .._leaves import Branch, describe
from .outcome import Exit, each_file


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    parser.add_argument("paths", nargs="+", metavar="FILE", help="a safetensors file")


def run(arguments: argparse.Namespace) -> Exit:
    """Describe each file."""
    return each_file(arguments.paths, _inspect)


def _inspect(path: str) -> Exit:
    with RecordFile(path) as file:
        tree = file.outline(None)
    facts = {"format": "typedtd record" if file.is_record else "plain safetensors"}
    if file.schema:
        facts["class"] = f"{dotted((str(file.schema.get('name')),))}, version {tree.version}"
    if file.is_record:
        facts["batch size"] = str(list(file.batch))
    if tree.names:
        facts["names"] = brief(list(tree.names))
    facts["size"] = f"{file.size:,} bytes in {plural(file.tensor_count, 'tensor')}"
    facts["checksums"] = "present" if file.has_checksums else "none"
    if file.notes:
        facts["notes"] = brief(file.notes)
    print(path)
    _print_table(list(facts.items()))
    print()
    _print_table(list(_fields(tree, ())))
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
