"""`typedtd inspect`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from .._api.functions import load
from .._base.errors import brief, dotted, plural
from .._base.keys import Path
from .._io.datasets.manifest import read_manifest
from .._io.kinds import format_of, record_files
from .._io.recordfile.reader import RecordFile
from .._leaves import Branch, describe
from .outcome import Exit, each_file


def run(arguments: argparse.Namespace) -> Exit:
    """Describe each file."""
    return each_file(arguments.paths, _inspect)


def _inspect(path: str) -> Exit:
    if format_of(path) == "dataset":
        return _inspect_dataset(path)
    if format_of(path) == "tensordict":
        print(f"{path}\n  format  tensordict directory\n")
        _print_table(list(_fields(load(path, mmap=True), ())))
        return Exit.OK
    with RecordFile(path) as file:
        tree = file.outline(None)
        file.check_header()
    facts = {"format": "typedtd record" if file.is_record else "plain safetensors"}
    if file.schema:
        facts["class"] = f"{dotted((str(file.schema.get('name')),))}, version {tree.version}"
    if file.is_record:
        facts["batch size"] = str(list(file.batch))
    if tree.names:
        facts["names"] = brief(list(tree.names))
    facts["size"] = f"{file.size:,} bytes in {plural(file.tensor_count, 'tensor')}"
    facts["checksums"] = "present" if file.has_checksums else "none"
    if file.is_open:
        facts["checksums"] += ", as it has been mapped for writing and not closed"
    if file.notes:
        facts["notes"] = brief(file.notes)
    print(path)
    _print_table(list(facts.items()))
    print()
    _print_table(list(_fields(tree, ())))
    return Exit.OK


def _inspect_dataset(path: str) -> Exit:
    shards = read_manifest(path)
    rows, size = sum(shard.rows for shard in shards), sum(shard.bytes for shard in shards)
    print(path)
    _print_table(
        [
            ("format", "typedtd dataset"),
            ("size", f"{plural(rows, 'row')} in {plural(len(shards), 'shard')}, {size:,} bytes"),
        ]
    )
    print()
    return _inspect(next(record_files(path)).path) if shards else Exit.OK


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
