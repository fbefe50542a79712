"""The one way from a path to a record, which every loading method takes."""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._base.errors import FileFormatError, LockedError, ValidationError, brief, dotted, mismatch
from .._base.keys import NestedKey, to_path
from .._distributed import registry
from .._distributed.multiprocess import fix_rows
from .._io.maps import Mode, check_mode, map_under
from .._io.paths import FilePath, FilePaths, StorageOptions, resolve_all
from .._io.remote import Remote
from .._leaves import as_leaf
from .._record import Device, Record, to_device
from .._record.locking import Bracket

if TYPE_CHECKING:
    from .._io.format import ReadOptions

homes: MutableMapping[Any, Any] = WeakIdKeyDictionary()
"""For a record that was mapped for writing, what closes its map. It may have no tensor to ask."""


class Request(NamedTuple):
    """As in `load`."""

    device: Device | None = None
    non_blocking: bool = False
    robust_key: bool | None = True
    subpath: NestedKey | None = None
    verify: bool = True
    allow_pickle: bool | None = False
    keys: Iterable[NestedKey] | None = None
    storage_options: StorageOptions = None


def stored_class(cls: Any) -> Any:
    """A file holds no lazy stack or module, so such a class stands for that of its contents."""
    return Record._classes.plain if cls._is_module else getattr(cls, "_dense_class", cls)


def loaded(cls: Any, source: FilePaths, request: Request, mode: Mode | None, out: Any) -> Any:
    """A record in memory, for no mode; or else a map. It is `out`, if that is given."""
    check_mode(mode)
    path = resolve_all(source, request.storage_options)
    if mode == "r+" and isinstance(path, Remote):
        raise path.refusal()
    if request.keys is not None and (mode == "r+" or out is not None):
        raise ValueError('keys gives a new, plain record, so it takes no `out` and no mode="r+"')
    device = None if request.device is None else to_device(request.device)
    if out is not None:
        if None not in (device, out._device) and device != out._device:
            raise ValueError(f"out is on {out._device}, and device is {device}")
        check_refillable(out)
        cls, device = out._kin, device or out._device
    cls, options = stored_class(cls), _options(request, device, mode)
    if mode == "r+" and device not in (None, torch.device("cpu")):
        raise ValueError(f'writes on {device} cannot reach a file, so mode must not be "r+"')
    if request.keys is not None:
        record, mapped = _read_keys(cls, path, options, device, request.keys), None
    elif mode != "r+":
        record, mapped = _read(cls, path, options, device), None
    else:
        record, mapped = shared(cls, path, options)
    if device is not None:
        record = record._move_tensors(device, request.non_blocking)
    if out is not None:
        record = refilled(out, record)
    return tied(record, mapped) if mode == "r+" and holds_its_own(record) else record


def _options(request: Request, device: torch.device | None, mode: Mode | None) -> ReadOptions:
    from .._io.format import ReadOptions

    if request.allow_pickle is not None and type(request.allow_pickle) is not bool:
        raise TypeError(f"allow_pickle must be True or False, not {brief(request.allow_pickle)}")
    keys = request.subpath or ()
    if isinstance(keys, str):
        keys = tuple(filter(None, keys.split("/")))
    return ReadOptions(
        request.verify,
        mode == "r",
        bool(request.allow_pickle),
        robust_key=request.robust_key is not False,
        subpath=to_path(keys) if keys else (),
        outline=device is not None and device.type == "meta",
        classes=tensorclasses,
    )


def tensorclasses(module: str, name: str) -> list[Any]:
    """Those of a stored name that this process has defined. tensordict restores no other class."""
    return [
        cls
        for cls in registry.named(name, module)
        if f"{module}.".startswith(f"{cls.__module__}.")
        and any([base.__name__ == "TensorClass" for base in cls.__mro__])
    ]


def _read_keys(
    cls: Any,
    path: FilePath,
    options: ReadOptions,
    device: torch.device | None,
    keys: Iterable[NestedKey],
) -> Any:
    from .._io import formats
    from .selecting import selected, to_paths

    def read(cls: Any, wanted: Any) -> Any:
        return _read(cls, path, options._replace(keys=wanted), device)

    def names() -> list[tuple[str, ...]]:
        above, known = options.subpath, formats.format_of(path).list_keys(path)
        return [key[len(above) :] for key in known if key[: len(above)] == above != key]

    return selected(cls, to_paths(keys), read, names, path)


def _read(cls: Any, path: FilePath, options: ReadOptions, device: torch.device | None) -> Any:
    from .._io import formats
    from .._io.formats.recordfile.opening import read_anyway

    found = formats.format_of(path)
    is_cut = options.subpath and not found.has_parts
    if is_cut and options.keys:
        options = options._replace(keys=tuple([options.subpath + key for key in options.keys]))

    def read(verify: bool) -> Any:
        given = options._replace(verify=verify)
        record = found.load(path, Record._classes.plain if is_cut else cls, given)
        record = _part(cls, record, options.subpath, path) if is_cut else record
        # A doubt clings to the memory that is loaded, so an unverified record is moved first.
        return record if device is None or options.verify else record._move_tensors(device)

    stays_mapped = options.mmap and found.verifies_later and device is None
    return read(options.verify) if options.verify or stays_mapped else read_anyway(read)


def _part(cls: Any, record: Any, keys: tuple[str, ...], path: FilePath) -> Any:
    from .._io.formats.tensordict_dirs.reader import as_class

    part = record._find(keys) if record._has(keys) else None
    if not isinstance(part, Record):
        raise FileFormatError(f"{path}: it has no record at {dotted(keys)}")
    return as_class(cls, part, str(path))


def shared(cls: Any, path: FilePath, options: ReadOptions) -> tuple[Any, Any]:
    """A record whose writes reach a file, and its map."""
    from .._io import formats

    # Of a file that cannot be mapped, the reader of record files explains what it is.
    found, own = formats.format_of(path), formats.named(formats.OWN)
    is_cut = options.subpath and not found.has_parts
    whole = Record._classes.plain if is_cut else cls
    record, mapped = found.share(path, whole, options) or own.share(path, whole, options)  # type: ignore[misc]
    return _part(cls, record, options.subpath, path) if is_cut else record, mapped


def tied(record: Any, mapped: Any) -> Any:
    """Lock a record that is in a map, which the end of a `with` block on it then closes."""
    record._label(torch.device("cpu"))
    fix_rows(record)
    record._lock()
    record._undo_with(_Closing(mapped))
    homes[record] = mapped
    return record


def directory_of(record: Any) -> Path | None:
    """The directory that a record was mapped from, if it was one."""
    return getattr(homes.get(record), "directory", None)


def find_directory(record: Any) -> Path | None:
    """The same, also for a record that is nested or was sent here, by where its files lie."""
    if (own := directory_of(record)) is not None:
        return own
    from .._io.formats.tensordict_dirs.names import CONTENT, META

    found: set[Path | None] = set()
    for entry in record._members or record._data.values():
        if isinstance(entry, Record):
            inner = find_directory(entry)
            found |= {inner.parent} if inner else set()
        elif (tensor := as_leaf(entry)._payload()) is not None and (mapped := map_under(tensor)):
            found.add(Path(mapped.path).parent if mapped.is_bare else None)
    directory = found.pop() if len(found) == 1 else None
    if directory is None or not (directory / META).exists():
        return None
    is_content = directory.name == CONTENT and (directory.parent / META).exists()
    return directory.parent if is_content else directory


class _Closing(Bracket):
    """A mapped file is open during a `with` block, and closed after it."""

    def __init__(self, mapped: Any) -> None:
        self._mapped = mapped

    def begin(self) -> None:
        self._mapped.begin()

    def __call__(self, record: Any) -> None:
        self._mapped.close()


def holds_its_own(record: Any) -> bool:
    """Whether its entries can be replaced by others, unlike those of a view or a module."""
    is_own = bool(record._members) or type(record._data) is dict or record._is_packed()
    return is_own and not record._is_module


def check_refillable(record: Any) -> None:
    """Refuse to replace the entries of a locked record, unless a map has locked it."""
    if record._holders(but=None):
        raise LockedError("this record is part of a locked one. Load into that, or unlock_() it")
    if record._locked and holds_its_own(record) and record not in homes:
        raise LockedError(
            "this record is locked. Call unlock_(), or update_() it with what you load"
        )


def refilled(record: Any, source: Any) -> Any:
    """`record`, which has taken a new record's entries. A view or a module copies them."""
    if not holds_its_own(record):
        with torch.no_grad():
            return record._receive(source, False)
    if record._batch != source._batch[: len(record._batch)] and record._data:
        raise mismatch(
            f"the batch size {list(record._batch)}", f"{list(source._batch)} in the save"
        )
    if record._members and not _is_stacked_alike(record, source):
        raise mismatch(f"a lazy stack of {len(record._members)} in the save", "another record")
    record._unlock()
    homes.pop(record, None)
    return take_entries(record, source if record._members else source._make_dense(), set())


def _is_stacked_alike(record: Any, source: Any) -> bool:
    return len(record._members) == len(source._members) and record._is_arranged_as(source)


def take_entries(record: Any, source: Any, seen: set[int]) -> Any:
    """Put a new record's entries in an old one. Nested records stay, where they can."""
    from .._io.formats.tensordict_dirs.reader import as_class

    seen.add(id(record))

    def taken(old: Any, new: Any) -> Any:
        if not (isinstance(old, Record) and isinstance(new, Record) and holds_its_own(old)):
            return new
        is_alike = _is_stacked_alike(old, new) if old._members else not new._members
        if not is_alike or id(old) in seen or old._holders(but=record) or old._batch != new._batch:
            return new
        try:
            is_typed = old._schema is None or new._kin is old._kin
            return take_entries(old, new if is_typed else as_class(old._kin, new, ""), seen)
        except ValidationError:
            return new

    if record._members:
        record._members[:] = map(taken, record._members, source._members)
    else:
        data = source._data
        if type(data) is dict and type(record._data) is dict:
            data = {key: taken(record._data.get(key), entry) for key, entry in data.items()}
        elif type(record._data) is not dict:
            record._storage.abandon()
        object.__setattr__(record, "_data", data)
    object.__setattr__(record, "_batch", source._batch)
    record._change_traits(names=source._names, device=source._device)
    return record
