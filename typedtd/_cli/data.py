"""The commands on data files: `validate`, `inspect`, `convert` and `migrate`."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from .._api.collection import TensorDict
from .._base.errors import Fault, ValidationError, dotted, plural
from .._base.folders import working_in
from .._contract import migrations_of
from .._io import formats
from .._io.chunks import VERSION_HINT
from .._io.format import WriteOptions
from .._io.formats import format_of
from .._io.formats.datasets.delegating import write_in_parts
from .._io.formats.many.finding import members_of
from .._io.parts import Runner
from .._io.paths import FileList, FilePath, Place, place
from .._leaves import Branch, describe
from .._record import Record
from .._values.typedata import class_name
from .outcome import CannotRun, Exit, each_file, progress
from .settings import settings
from .targets import find_class, find_classes, is_target


def validate(arguments: argparse.Namespace) -> Exit:
    """Validate each file."""
    first, *rest = paths = arguments.paths
    if not is_target(first):
        if misplaced := next(filter(is_target, rest), None):
            raise CannotRun(f"the class comes first: typedtd validate {misplaced} FILE")
        module, _, name = str(first).rpartition(".")
        if rest and name[:1].isupper() and not place(first).exists():
            raise CannotRun(
                f"{first}: no such file. A class is written {module or 'file.py'}:{name}"
            )
        return _validate(TensorDict, paths, arguments.ray)
    cls = find_class(first)
    if not rest:
        raise CannotRun(f"name the files to check: typedtd validate {first} FILE")
    return _validate(cls, rest, arguments.ray)


def faults_of(cls: Any, path: FilePath, run: Runner | None = None) -> tuple[list[Fault], str]:
    """Every way in which a file does not fit a class, and what was checked."""
    return format_of(path).validate(path, cls, partial(progress, path), run)


@contextlib.contextmanager
def _runner(cls: type[Record], with_ray: bool) -> Iterator[Any]:
    """Who reads the parts of files. None is this process."""
    if not with_ray:
        yield None
        return
    try:
        from ..ray._jobs import runner
    except ImportError as error:
        raise CannotRun(f"--ray: {error}") from None
    with runner(cls) as run:
        yield run


def _validate(cls: type[Record], paths: list[FilePath], with_ray: bool) -> Exit:
    with _runner(cls, with_ray) as run:
        results: dict[FilePath, Any] = {path: partial(faults_of, cls, path, run) for path in paths}
        if run is not None:  # a file may have too few parts to keep the workers busy
            results = {path: run.begin(job) for path, job in results.items()}
        return each_file(paths, lambda path: _report(cls, path, *results[path]()))


def _report(cls: type[Record], path: FilePath, faults: list[Fault], facts: str) -> Exit:
    if faults:
        print(f"{path}: {ValidationError(faults, cls.__name__)}")
        return Exit.PROBLEM
    verdict = f"a valid {cls.__name__}" if cls._schema else "well formed; no class was given"
    print(f"{path}: ok, {verdict} ({facts})")
    return Exit.OK


def inspect(arguments: argparse.Namespace) -> Exit:
    """Describe each file."""
    return each_file(arguments.paths, _inspect)


def _inspect(path: FilePath) -> Exit:
    for described, facts, fields in format_of(path).describe(path):
        print(described)
        _print_table(list(facts.items()))
        print()
        if fields is not None:
            _print_table(list(_fields(fields, ())))
    return Exit.OK


def _fields(branch: Branch, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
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


def convert(arguments: argparse.Namespace) -> Exit:
    """Convert the file."""
    cls = find_class(arguments.schema) if arguments.schema else TensorDict
    return rewrite(arguments, cls, converting=True)


def rewrite(arguments: argparse.Namespace, cls: Any, *, converting: bool) -> Exit:
    """Stream SRC to DST as records of a class. If any row is wrong, nothing is written."""
    origin, destination = _source_of(arguments), place(arguments.destination)
    sources = list(map(place, arguments.source))
    target, dataset = formats.by_suffix(destination), formats.named("dataset")
    is_folder = formats.ends_in_slash(arguments.destination)
    if not destination.suffix and (is_folder or any(map(dataset.detect, sources))):
        target = dataset
        if destination.exists():
            raise CannotRun(
                f"{destination} exists, and a dataset is written only to a new directory"
            )
    if any(each.is_dir() and _is_within(destination, each) for each in sources):
        raise CannotRun(f"{destination} is in the source, which is never changed")
    if target is None:
        raise CannotRun(
            f"{destination}: its suffix must be one of {formats.suffixes()}, or / for a dataset"
        )
    if destination.exists() and any(_is_same(destination, each) for each in _files_of(origin)):
        raise CannotRun(f"{destination} is the source, which is never changed")
    if destination.exists() and not arguments.force:
        raise CannotRun(f"{destination} exists; pass --force to replace it")
    try:
        found = formats.format_of(origin)
        source = found.open(origin, cls, converting=converting)
        if target is dataset and found is not dataset and len(source.batch or ()) > 1:
            raise CannotRun(
                f"{origin} has several batch dimensions; append it with writer() instead"
            )
        scan = cls is not TensorDict
        with _runner(cls, arguments.ray) as run, progress(origin) as bar:
            if run is not None and target is dataset:
                write_in_parts(destination, source, scan, bar.update, run)
            else:
                records = source.records(scan=scan, advance=bar.update, run=run)
                target.write(destination, records, WriteOptions(batch=source.batch))
    except ValidationError as error:
        print(f"{origin}: {error}\nNothing was written.")
        return Exit.PROBLEM
    flattened = target.is_flat and source.rank != 1
    print(
        f"{destination}: {plural(source.rows, 'row')} written"
        + "; this format has one batch dimension" * flattened
    )
    return Exit.OK


def _source_of(arguments: argparse.Namespace) -> FilePath:
    first, *others = arguments.source
    return FileList(arguments.source) if others else place(first)


def _files_of(source: FilePath) -> list[Place]:
    if format_of(source).name != "many":
        return [place(source)]
    return [member.path for member in members_of(source)]


def _is_within(inner: Place, outer: Place) -> bool:
    if isinstance(inner, Path) and isinstance(outer, Path):
        return inner.resolve().is_relative_to(outer.resolve())
    return f"{inner}/".startswith(f"{str(outer).rstrip('/')}/")


def _is_same(one: Place, other: Place) -> bool:
    if isinstance(one, Path) and isinstance(other, Path):
        return one.exists() and other.exists() and one.samefile(other)
    return one == other


def migrate(arguments: argparse.Namespace) -> Exit:
    """Migrate the file."""
    path = _source_of(arguments)
    cls = find_class(arguments.schema) if arguments.schema else _class_for(path)
    if any(migrations_of(cls).values()) and format_of(path).stored_schema(path) is None:
        raise CannotRun(f"{path}: no migration can be chosen. {VERSION_HINT}")
    return rewrite(arguments, cls, converting=False)


def _class_for(path: FilePath) -> Any:
    """The file's name for its class only picks among the project's; it is never imported."""
    name, project = (format_of(path).stored_schema(path) or {}).get("name"), settings()
    if name and project:
        with working_in(project[0]):
            known = {cls for target in project[1]["targets"] for cls in find_classes(target)}
        if len(matches := [cls for cls in known if class_name(cls.__name__) == name]) == 1:
            return matches[0]
    raise CannotRun(f"say which class to migrate to: --schema file.py:{name or 'Class'}")
