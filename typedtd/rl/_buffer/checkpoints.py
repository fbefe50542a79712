"""The file that a replay buffer saves."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..._api.collection import TensorDict
from ..._api.typed import TypedTensorDict
from ..._base.errors import FileFormatError, brief
from ..._base.keys import Path
from ..._io.formats.recordfile.opening import prepare, record_of
from ..._io.formats.recordfile.reader import RecordFile
from ..._io.paths import FilePath
from ..._leaves import Branch, Leaf, MetaData, Tree, UnbatchedTensor, as_leaf
from ..._schema.spec import STRICT
from ..._typed.builder import RecordMeta
from ..._typed.migrations import needs_migration
from .._steps.episodes import NEXT
from .._storing.contents import Contents
from .._storing.frame_pool import StoredFrames
from .._storing.frames import Frames

_MARKER = "typedtd_replay"
_VERSION = 2


class Checkpoint(NamedTuple):
    """All that a buffer needs to go on. Its file is a record file, which the manual describes."""

    contents: Contents
    written: int
    settings: dict[str, Any]
    state: dict[str, Tensor]


_classes: dict[type, Any] = {}


def _class_for(step: Any) -> Any:
    """With the rows declared, loading migrates them, or lists how they differ."""
    if step in _classes:
        return _classes[step]
    fields = {
        _MARKER: MetaData[int],
        "written": MetaData[int],
        "settings": MetaData[dict[str, Any]],
        "state": TensorDict,
        "rows": step | None,
        "example": step | None,
    }
    body = {"__module__": __name__, "__annotations__": fields, "rows": None, "example": None}
    return _classes.setdefault(step, RecordMeta("ReplayCheckpoint", (TypedTensorDict,), body))


def write_checkpoint(path: FilePath, step: Any, checkpoint: Checkpoint) -> None:
    """Save a checkpoint. The old file survives any failure."""
    state = {key: UnbatchedTensor(tensor) for key, tensor in checkpoint.state.items()}
    rows, frames, example, _ = checkpoint.contents
    values = {_MARKER: _VERSION, "written": checkpoint.written, "settings": checkpoint.settings}
    if not frames:
        batch = (0,) if rows is None else rows._batch
        record = _class_for(step)(**values, state=state, rows=rows, batch_size=batch)
    else:
        head = {key: MetaData(value) for key, value in values.items()} | {"state": state}
        stacks = {str(at): _describe_frames(stored) for at, stored in enumerate(frames)}
        record = TensorDict({**head, "rows": rows, "example": example, "frames": stacks})
    record._save(path, "fields")


def _describe_frames(stored: StoredFrames) -> dict[str, Any]:
    settings = {"key": list(stored.path), "stack": stored.frames.stack, "dim": stored.frames.dim}
    slabs = {str(at): slab for at, slab in enumerate(stored.slabs)}
    return {"settings": MetaData(settings), "slots": stored.slots, "bytes": slabs}


def read_checkpoint(path: FilePath, step: Any) -> Checkpoint:
    """Load a checkpoint, and compare it with its checksums."""
    with RecordFile(path) as file:
        has_frames = "frames" in file.outline(None)._data
        file.select([(_MARKER,)])
        marker = file.read(None, lazy=True)._data.get(_MARKER)
    marker = marker._read() if isinstance(marker, Leaf) else None
    if marker is None or isinstance(marker, (Leaf, Tensor)):
        raise FileFormatError(f"{path}: it is not a replay buffer's checkpoint")
    if marker not in range(1, _VERSION + 1):
        found = f"its version is {brief(marker)}, not 1 to {_VERSION}"
        raise FileFormatError(f"{path}: {found}; upgrade typedtd")
    if has_frames:
        record, contents = _read_frames(path, step)
    else:
        contents = Contents((record := _class_for(step).load(path)).rows)
    state: Any = {key: as_leaf(entry)._payload() for key, entry in record.state._data.items()}
    return Checkpoint(contents, record.written, record.settings, state)


def _read_frames(path: FilePath, step: Any) -> tuple[Any, Contents]:
    """The class checks and migrates the example, as the other rows are not whole."""
    cls = _class_for(step)
    with RecordFile(path) as file:
        prepare(file, verify=True, mmap=True)
        entries = dict(file.read(cls._schema)._data)
    rows, stacks = [_to_plain(entries.pop(key)) for key in ("rows", "frames")]
    example = record_of(step, saved := entries.pop("example"), None, str(path))
    record = record_of(cls, Tree(entries, ()), None, str(path))
    frames = tuple([_parse_frames(each) for each in stacks._data.values()])
    stacked = [(*home, *each.path) for each in frames for home in [(), (NEXT,)]]
    is_current = _list_kinds(example) == _list_kinds(rows) | dict.fromkeys(stacked, "tensor")
    if is_current and not (step._schema and needs_migration(step._schema, saved)):
        return record, Contents(rows, frames, example)
    return record, Contents(rows, frames, _to_plain(saved), partial(_migrate, step, saved))


def _parse_frames(record: Any) -> StoredFrames:
    settings = record["settings"]
    frames = Frames(tuple(settings["key"]), stack=settings["stack"], dim=settings["dim"])
    return StoredFrames(frames, record["slots"], tuple(record["bytes"].values()))


def _to_plain(tree: Tree) -> Any:
    return TensorDict._adopt(tree, tree._batch, STRICT)


def _list_kinds(record: Any) -> dict[Path, str]:
    leaves = [(path, entry) for path, entry in record._walk() if not isinstance(entry, Branch)]
    return {path: as_leaf(entry)._kind for path, entry in leaves}


def _migrate(step: Any, saved: Tree, rows: Any) -> Any:
    return step._adopt(_as_saved(rows, saved), rows._batch, STRICT)


def _as_saved(rows: Any, saved: Tree) -> Tree:
    """Rows with what a file says of another one's class."""
    entries = {
        key: _as_saved(entry, saved._data[key]) if isinstance(entry, Branch) else entry
        for key, entry in rows._data.items()
    }
    tree = Tree(entries, rows._batch, rows._names, version=saved.version)
    tree.undeclared, tree.unset = saved.undeclared, saved.unset
    return tree
