"""zarr as a `Backend`. Its stores have tensordict's attributes too, so tensordict reads them."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._base.errors import brief
from ..._base.libraries import library
from ..._leaves import ObjectsNode, form_of
from ..._leaves.rows import renest
from ..._values import json
from ..damage import Damage
from ..hierarchy import NOTE_KEY, THEIR_GROUP, THEIR_STACK, THEIR_VALUE, VERSION, VERSION_KEY
from ..hierarchy.backend import Action, Backend, Key, blaming
from ..hierarchy.planning import Item, chunks_for
from ..paths import local
from ..remote import Remote, folders
from . import check_name
from .tensordict_dirs.swap import replacing_directory

_CHUNK = 1 << 20  # bytes. Each chunk is a file


class Zarr(Backend):
    """A location is the path or the URL of a directory, or one of zarr's `Store`s."""

    forbidden = re.compile(r"[/\\\0]|^(\.|__|zarr\.json\Z|\Z)")
    keeps_order = False
    is_directory = True

    def check_options(self, options: dict[str, Any]) -> None:
        if unsafe := options.keys() & {"dtype", "shape", "data", "attributes"}:
            raise TypeError(f"to_zarr stores tensors as they are, so it takes no {min(unsafe)}")

    def write(self, location: Any, root: Item, options: dict[str, Any]) -> None:
        if isinstance(location, Remote):
            with _uploading(location) as draft:
                self.write(draft, root, options)
            return
        zarr, path = library("zarr"), _path_of(location)
        with contextlib.ExitStack() as stack:
            if path is not None:
                check_name(path, "zarr")
                if self.exists(path) and not any(Path(path, n).is_file() for n in _GROUP_FILES):
                    cause = "it is no zarr group, so it is not replaced"
                    raise FileExistsError(errno.EEXIST, cause, path)
                if getattr(location, "read_only", False):
                    raise ValueError(f"the store {location} is read-only")
                location = str(stack.enter_context(replacing_directory(Path(path))))
            attributes = _attributes(root.note | {"order": list(root.content)})
            attributes[VERSION_KEY] = VERSION
            group = zarr.create_group(location, overwrite=path is None, attributes=attributes)
            for name, item in self.named(root.content):
                self.add(group, name, item, options)

    def exists(self, location: Any) -> bool:
        if (path := _path_of(location)) is not None:
            return Path(path).is_file() or (Path(path).is_dir() and any(Path(path).iterdir()))
        try:
            library("zarr").open(location, mode="r")
        except FileNotFoundError:
            return False
        return True

    def open(self, location: Any, writable: bool, is_guest: bool = False) -> Any:
        zarr, store = library("zarr"), location
        if isinstance(location, Remote):
            from .zarr_store import RemoteStore

            location.status()  # for the usual errors
            store = RemoteStore(location)
        elif isinstance(location, (str, os.PathLike)):
            Path(local(location)).stat()  # for the usual errors
            store = _path_of(location)
        elif writable and location.read_only:
            raise ValueError(f"the store {location} is read-only")
        elif isinstance(location, zarr.storage.ZipStore) or location.read_only:
            writable = not location.read_only  # zarr can make no read-only copy of an archive
        # The consolidated copy of the metadata may be older than the items.
        with blaming(str(location)):
            return zarr.open_group(store, mode="r+" if writable else "r", use_consolidated=False)

    def locate(self, group: Any) -> tuple[Any, str, bool]:
        location = getattr(group.store, "folder", None) or _path_of(group.store) or group.store
        return location, group.name, not group.store.read_only

    def is_shared(self, location: Any) -> bool:
        return isinstance(location, (str, Remote)) or (
            location.read_only and not isinstance(location, library("zarr").storage.MemoryStore)
        )

    def flush(self, group: Any, restructured: bool) -> None:
        zarr = library("zarr")
        if restructured:
            with _quietly(), contextlib.suppress(FileNotFoundError):
                if zarr.open_group(group.store, mode="r+").metadata.consolidated_metadata:
                    zarr.consolidate_metadata(group.store)

    def close(self, group: Any) -> None:
        group.store.close()

    def names(self, group: Any) -> list[str]:
        with _quietly():
            return sorted([name for name in group if not name.startswith(".typedtd-")])

    def child(self, group: Any, name: str) -> Any:
        if not self.is_group(group) or (item := group.get(name)) is None:
            raise Damage(f"it has no {brief(name)}")
        layout = item.metadata.to_dict()
        codecs = [layout.get(part) for part in ("codecs", "filters", "compressor")]
        if "pickle" in repr(codecs).lower():
            raise Damage("it holds a pickle, which is never loaded, as that can run any code")
        return item

    def is_group(self, item: Any) -> bool:
        return isinstance(item, library("zarr").Group)

    def is_array(self, item: Any) -> bool:
        return isinstance(item, library("zarr").Array)

    def identity(self, group: Any) -> Any:
        path = _path_of(group.store)
        return group.path if path is None else os.path.realpath(Path(path, group.path))

    def attribute(self, item: Any, name: str) -> Any:
        return item.attrs[name]

    def get(self, array: Any, key: Key) -> NDArray[Any]:
        return np.asarray(array.oindex[key] if key else array[...], array.dtype)

    def set(self, array: Any, key: Key, data: NDArray[Any]) -> None:
        (array.oindex if key else array)[key or ...] = data.astype(array.dtype, copy=False)

    def annotate(self, item: Any, note: dict[str, Any]) -> None:
        zarr = library("zarr")
        with _quietly():  # an item that was opened without the consolidated metadata would drop it
            zarr.open_group(item.store, path=item.path, mode="r+").update_attributes(
                _attributes(note)
            )
        item.metadata.attributes.update(_attributes(note))

    def add(self, group: Any, name: str, item: Item, options: dict[str, Any]) -> None:
        note, data = item
        if isinstance(data, dict):
            order = {"order": list(data)} if note["kind"] == "record" else {}
            made = group.create_group(name, attributes=_attributes(note | order))
            for inner, child in self.named(data):
                self.add(made, inner, child, options)
            return
        if data.dtype.kind == "O":
            note, data = _values(note, data)
        layout = {"chunks": chunks_for(data, _CHUNK)}
        if group.metadata.zarr_format > 2:
            layout["compressors"] = library("zarr.codecs").Crc32cCodec()
        if data.ndim and "encoding" not in note:
            layout |= options
            for part in {"chunks", "shards"} & options.keys():
                layout[part] = _for_rank(options[part], data.shape)
        with _quietly():
            group.create_array(name, data=data, attributes=_attributes(note), **layout)

    def set_aside(self, group: Any, name: str) -> tuple[Action, Action]:
        if (path := _path_of(group.store)) is None:
            restore = _snapshot(group[name])
            del group[name]
            return partial(restore, group, name), lambda: None
        place = Path(path, group.path, name)
        aside = place.rename(place.with_name(f".typedtd-{os.urandom(8).hex()}"))
        return partial(aside.rename, place), aside.unlink if aside.is_symlink() else partial(
            shutil.rmtree, aside
        )


_GROUP_FILES = ("zarr.json", ".zgroup")


@contextlib.contextmanager
def _uploading(folder: Remote) -> Iterator[Path]:
    """A local place for a group, which takes that of the one at a URL."""
    check_name(folder, "zarr")
    folder.check_writable()
    old = set(folders.files_under(folder))
    marks = {folders.DRAFT, folders.PENDING}
    if folder.is_file() or (old and old.isdisjoint([*_GROUP_FILES, *marks])):
        raise FileExistsError(
            errno.EEXIST, "it is no zarr group, so it is not replaced", str(folder)
        )
    with tempfile.TemporaryDirectory(prefix="typedtd-") as scratch:
        yield (draft := Path(scratch, "group"))
        last = next(name for name in _GROUP_FILES if (draft / name).exists())
        folders.upload(draft, folder, last, old - marks)


def _path_of(location: Any) -> str | None:
    if isinstance(location, (str, os.PathLike)):
        return os.path.realpath(local(location))
    zarr = library("zarr")
    if not isinstance(location, zarr.abc.store.Store):
        raise TypeError(f"expected a path or a zarr store, not {brief(location)}")
    return os.path.realpath(location.root) if type(location) is zarr.storage.LocalStore else None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """zarr warns of stray files, and of features that its specification does not have yet."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", library("zarr.errors").ZarrUserWarning)
        yield


def _attributes(note: dict[str, Any]) -> dict[str, Any]:
    """Our note, and what it says in tensordict's words."""
    note = json.loads(json.compact(note))
    found = {NOTE_KEY: note}
    if note["kind"] == "record":
        names = {"names": note["names"]} if note.get("names") else {}
        found[THEIR_GROUP] = {"batch_size": note["batch"], "version": 1, **names}
    if note.get("encoding") == "document":
        found[THEIR_VALUE] = {"encoding": "json"}
    if form_of(note["kind"]) is ObjectsNode:
        found[THEIR_STACK] = note["batch"]
    return found


def _values(note: dict[str, Any], data: NDArray[Any]) -> tuple[dict[str, Any], NDArray[Any]]:
    """Text for each row stays strings. All else is one JSON text, which tensordict reads."""
    has_rows, items = form_of(note["kind"]) is ObjectsNode, data.reshape(-1).tolist()
    note = note | ({"batch": data.shape} if has_rows else {})
    if note["encoding"] == "text" and has_rows:
        return note, data.astype("T")
    values = items if note["encoding"] == "text" else [json.loads(item) for item in items]
    text = json.compact(renest(values, data.shape)).encode()
    return note | {"encoding": "document"}, np.frombuffer(text, np.uint8)


def _for_rank(sizes: Any, shape: tuple[int, ...]) -> Any:
    """Sizes for the first dimensions of any array. The others stay whole."""
    sizes = (sizes,) if isinstance(sizes, int) else sizes
    if not isinstance(sizes, (list, tuple)):
        return sizes
    return (*sizes, *[max(size, 1) for size in shape[len(sizes) :]])[: len(shape)]


def _snapshot(item: Any) -> Any:
    """A function that makes an item again in a group, for a store that cannot rename."""
    attributes = dict(item.attrs)
    is_array = isinstance(item, library("zarr").Array)
    content: Any = (
        np.asarray(item[...]) if is_array else {n: _snapshot(i) for n, i in item.members()}
    )

    def restore(group: Any, name: str) -> None:
        if is_array:
            group.create_array(name, data=content, attributes=attributes)
            return
        made = group.create_group(name, attributes=attributes)
        for inner, child in content.items():
            child(made, inner)

    return restore
