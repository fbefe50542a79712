"""The file that a replay buffer saves."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from .._api.collection import TensorDict
from .._api.typed import TypedTensorDict
from .._base.errors import FileFormatError, brief
from .._io.formats.recordfile.reader import RecordFile
from .._io.paths import FilePath
from .._leaves import Leaf, MetaData, UnbatchedTensor, as_leaf
from .._typed.builder import RecordMeta
from ._ring import Contents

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
    }
    body = {"__module__": __name__, "__annotations__": fields, "rows": None}
    return _classes.setdefault(step, RecordMeta("ReplayCheckpoint", (TypedTensorDict,), body))


def write_checkpoint(path: FilePath, step: Any, checkpoint: Checkpoint) -> None:
    """Save a checkpoint. The old file survives any failure."""
    state = {key: UnbatchedTensor(tensor) for key, tensor in checkpoint.state.items()}
    rows = checkpoint.contents.rows
    values = {_MARKER: _VERSION, "written": checkpoint.written, "settings": checkpoint.settings}
    values |= {"state": state, "rows": rows}
    batch = (0,) if rows is None else rows._batch
    _class_for(step)(**values, batch_size=batch)._save(path, "fields")


def read_checkpoint(path: FilePath, step: Any) -> Checkpoint:
    """Load a checkpoint, and compare it with its checksums."""
    with RecordFile(path) as file:
        file.select([(_MARKER,)])
        marker = file.read(None, lazy=True)._data.get(_MARKER)
    marker = marker._read() if isinstance(marker, Leaf) else None
    if marker is None or isinstance(marker, (Leaf, Tensor)):
        raise FileFormatError(f"{path}: it is not a replay buffer's checkpoint")
    if marker not in range(1, _VERSION + 1):
        found = f"its version is {brief(marker)}, not 1 to {_VERSION}"
        raise FileFormatError(f"{path}: {found}; upgrade typedtd")
    record = _class_for(step).load(path)
    state: Any = {key: as_leaf(entry)._payload() for key, entry in record.state._data.items()}
    return Checkpoint(Contents(record.rows), record.written, record.settings, state)
