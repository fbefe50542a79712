"""A file as a record: a copy in memory, or one that stays there."""

from __future__ import annotations

import errno
import os
from typing import Any, NamedTuple

import torch

from ..._base.errors import Fault, ValidationError, brief
from ..._base.keys import Path
from ..._leaves import Shape, Tree, as_leaf
from ..._leaves.ops import common_start
from ..._record import BatchSize, Record, batch_of, new, to_batch
from ..._schema import ValidationOptions
from ..._typed.migrations import needs_migration
from ..paths import StorageOptions, resolve
from ..remote import Remote
from ..selection import Keys
from ..tree import adopted
from .backend import Backend
from .catalog import Group, Scanner
from .handle import Handle
from .planning import plan_record
from .reading import Frame
from .storage import InFile, classes_in, has_ragged_batch, ragged_batch_error

MODES = ("r", "r+", "w", "w-", "x", "a")


class Request(NamedTuple):
    """How the user wants a file to be seen. See `from_h5`."""

    group: str = "/"
    batch_size: BatchSize | None = None
    auto_batch_size: bool = False
    batch_dims: int | None = None
    device: torch.device | None = None
    as_stack: bool = True
    keys: Keys = None


def refuse_pickles(allow_pickle: bool | None) -> None:
    """Refuse the value of tensordict's keyword that asks for them."""
    if allow_pickle:
        raise ValueError("allow_pickle cannot be True: values are kept as JSON, which runs no code")


def locate(location: Any, storage_options: StorageOptions) -> Any:
    """A path or a URL resolved, and a store as it is."""
    if isinstance(location, (str, os.PathLike)):
        return resolve(location, storage_options)
    if storage_options:
        raise ValueError(f"storage_options are for URLs, not for {type(location).__name__}")
    return location


def load(backend: Backend, location: Any, cls: Any, request: Request) -> Any:
    """A copy."""
    tree = read_tree(backend, location, cls, request)
    record = adopted(cls, tree, batch_of(cls, tree), str(location))
    return record if request.device is None else record._move_tensors(request.device)


def read_tree(backend: Backend, location: Any, cls: Any, request: Request) -> Tree:
    """A group's entries, with values decoded by the types that a class declares."""
    root = backend.open(location, writable=False)
    try:
        group = Scanner(backend, str(location), request.as_stack).scan(root, request.group)
        group.keep(request.keys)
        return group.tree(cls._schema, _requested_batch(group, cls, request))
    finally:
        backend.close(root)


def _requested_batch(group: Group, cls: Any, request: Request) -> Shape | None:
    if request.batch_size is not None:
        return to_batch(request.batch_size)
    if request.auto_batch_size or request.batch_dims is not None:
        return (shared_start(group.tree(cls._schema, None, hollow=True)) or ())[
            : request.batch_dims
        ]
    return None


def shared_start(tree: Tree) -> Shape | None:
    """The longest start that all shapes share."""
    shared = None
    for entry in tree._data.values():
        shape = shared_start(entry) if isinstance(entry, Tree) else as_leaf(entry)._extent()
        if shape is not None:
            shared = shape if shared is None else common_start(shared, shape)
    return shared


def save(
    backend: Backend,
    location: Any,
    record: Any,
    options: dict[str, Any],
    device: torch.device | None,
) -> Any:
    """Write a file, and give the record that is in it; or the same one, if it cannot stay there."""
    backend.check_options(options)
    location = locate(location, None)
    backend.write(location, plan_record(record), options)
    if has_ragged_batch(record):
        return record
    if isinstance(location, Remote) or backend.is_directory:
        root = backend.open(location, writable=not isinstance(location, Remote))
    else:  # most callers drop the result, so a file is not opened for it yet
        root = os.path.realpath(location)
    handle = Handle(backend, root, "/", True, options, is_ours=True)
    handle.classes = classes_in(record)
    return InFile.open(handle, (), Frame(record._batch, record._names, device))


def open_file(
    backend: Backend, location: Any, mode: str, cls: Any, request: Request, options: dict[str, Any]
) -> Any:
    """The record that stays in a file. The modes are h5py's."""
    if mode not in MODES:
        raise ValueError(f"the mode is one of {', '.join(map(repr, MODES))}, not {brief(mode)}")
    backend.check_options(options)
    if mode != "r" and isinstance(location, Remote):
        raise location.refusal()
    if mode in ("w-", "x") and backend.exists(location):
        raise FileExistsError(errno.EEXIST, f"the mode {mode!r} replaces nothing", str(location))
    if mode in ("w", "w-", "x") or (mode == "a" and not backend.exists(location)):
        if cls._schema is not None or request.group.strip("/"):
            raise ValueError(
                f"the mode {mode!r} would make an empty file, which has no fields or groups. "
                "Write a record to it first"
            )
        batch = () if request.batch_size is None else to_batch(request.batch_size)
        backend.write(location, plan_record(new(Record._classes.plain, {}, batch)), options)
    root = backend.open(location, writable=mode != "r")
    try:
        handle = Handle(backend, root, request.group, request.as_stack, options, is_ours=True)
        handle.writable = mode != "r"  # the library may share a file that is open for writing
        return _record_on(handle, cls, request)
    except BaseException:
        if isinstance(location, (str, os.PathLike)):
            backend.close(root)
        raise


def open_group(backend: Backend, group: Any, request: Request, options: dict[str, Any]) -> Any:
    """The plain record that stays in a group which the user has opened, and closes."""
    if not backend.is_group(group):
        raise TypeError(f"expected an open group of the backend's, not {brief(group)}")
    backend.check_options(options)
    handle = Handle(backend, group, "/", request.as_stack, options, is_ours=False)
    return _record_on(handle, Record._classes.plain, request)


def reframed(storage: InFile, batch_size: BatchSize | None, batch_dims: int | None) -> Any:
    """A file's plain record with another batch size; given None, the longest that fits."""
    request = Request("/", batch_size, batch_size is None, batch_dims, storage.frame.device)
    return _record_on(storage.handle, Record._classes.plain, request)


def _record_on(handle: Handle, cls: Any, request: Request) -> Any:
    """The record in an open file, once its shapes and dtypes are known to fit."""
    group = handle.group_at(())
    assert group is not None
    if has_ragged_batch(group):
        raise ragged_batch_error()
    batch, schema = _requested_batch(group, cls, request), cls._schema
    is_inferred = schema is None and request.batch_size is None and request.batch_dims is None
    if batch is None and schema is not None:
        batch = batch_of(cls, group.tree(schema, None, hollow=True))
    elif batch is None:
        batch = group.batch
    if batch is None:
        batch = group.extent() or shared_start(group.tree(None, None, hollow=True)) or ()
    tree = group.tree(schema, batch, hollow=True)
    try:
        if faults := _outdated(cls, tree):
            raise ValidationError(faults)
        outline = cls._adopt(tree, batch, ValidationOptions(scanning=False))
        if faults := _unlike(outline, tree):
            raise ValidationError(faults)
    except ValidationError as error:
        raise ValidationError(error.errors, f"{handle.source} as {cls.__name__}") from None
    handle.classes |= classes_in(outline)
    frame = Frame(batch, tree.names, request.device, is_inferred)
    return InFile.open(handle, (), frame)


_REWRITE = "To open it so, load a copy as this class, and write that to a new file"


def _outdated(cls: Any, tree: Tree) -> list[Fault]:
    """A migration needs values, and its results would not be in the file."""
    if cls._schema is None or not needs_migration(cls._schema, tree):
        return []
    return [Fault((), "this version of each class", "data that needs a migration", _REWRITE)]


def _unlike(record: Any, tree: Tree, path: Path = ()) -> list[Fault]:
    """Defaults, and fields under earlier names, would not be in the file either."""
    faults = []
    for key, entry in record._data.items():
        if key not in tree._data:
            faults.append(Fault((*path, key), "an entry in the file", "nothing", _REWRITE))
        elif isinstance(entry, Record):
            faults += _unlike(entry, tree._data[key], (*path, key))
    return faults
