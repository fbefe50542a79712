"""A replay buffer's checkpoint, which is a record file. docs/rl.md describes the format."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from torch import Tensor

from .._api.collection import TensorDict
from .._api.typed import TypedTensorDict
from .._base.errors import FileFormatError, brief
from .._io.formats.recordfile.reader import RecordFile
from .._io.paths import FilePath
from .._leaves import MetaData, UnbatchedTensor, as_leaf
from .._typed.builder import RecordMeta

_MARKER = "typedtd_replay"
_VERSION = 1


class Checkpoint(NamedTuple):
    """All that a buffer needs to go on."""

    rows: Any
    """In the order of their places; None if there are none."""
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


def write(path: FilePath, step: Any, checkpoint: Checkpoint) -> None:
    """Save a checkpoint. The old file survives any failure."""
    state = {key: UnbatchedTensor(tensor) for key, tensor in checkpoint.state.items()}
    values = checkpoint._asdict() | {_MARKER: _VERSION, "state": state}
    batch = (0,) if checkpoint.rows is None else checkpoint.rows._batch
    _class_for(step)(**values, batch_size=batch)._save(path, "fields")


def read(path: FilePath, step: Any) -> Checkpoint:
    """Load a checkpoint, and compare it with its checksums."""
    with RecordFile(path) as file:
        marker = file.read(None, lazy=True)._data.get(_MARKER)
    if not isinstance(marker, MetaData):
        raise FileFormatError(f"{os.fspath(path)}: it is not a replay buffer's checkpoint")
    if marker.data != _VERSION:
        found = f"its version is {brief(marker.data)}, not {_VERSION}"
        raise FileFormatError(f"{os.fspath(path)}: {found}; upgrade typedtd")
    record = _class_for(step).load(path)
    state: Any = {key: as_leaf(entry)._payload() for key, entry in record.state._data.items()}
    return Checkpoint(record.rows, record.written, record.settings, state)
