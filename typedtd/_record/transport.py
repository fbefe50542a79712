"""How records cross to other processes: as one buffer, or by reference to shared memory."""

from __future__ import annotations

import io
import pickle
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from .._formats.maps import is_shared_storage
from .._leaves import Rows
from .._leaves.dense import sending
from .buffers import Place, gathered
from .packed import is_plain


class _Dismantler(pickle.Pickler):
    """Pickles all but the tensors, which it collects."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 4)
        self.tensors: list[Tensor] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if not isinstance(obj, Tensor):
            return None
        if id(obj) not in self._numbers:
            self._numbers[id(obj)] = len(self.tensors)
            self.tensors.append(obj)
        return self._numbers[id(obj)]


class _Assembler(pickle.Unpickler):
    tensors: list[Tensor]

    def persistent_load(self, pid: int) -> Tensor:
        return self.tensors[pid]


def _send(record: Any) -> tuple[Any, ...]:
    """torch would put each tensor in shared memory of its own, which takes a file descriptor."""
    dismantler = _Dismantler(skeleton := io.BytesIO())
    sending.by_reference = True
    try:
        dismantler.dump(record)
    finally:
        sending.by_reference = False
    tensors: list[Any] = dismantler.tensors
    ours = [at for at, tensor in enumerate(tensors) if is_plain(tensor) and tensor.is_cpu]
    ours = [at for at in ours if not (tensors[at].is_conj() or tensors[at].is_neg())]
    private = [at for at in ours if not is_shared_storage(tensors[at].untyped_storage())]
    copies = gathered([tensors[at] for at in private], torch.device("cpu"), shared=True)
    if (starting := get_spawning_popen()) is not None:  # it gets the descriptor only later
        vars(starting).setdefault("_typedtd_buffers", []).append(copies)
    for at, copy in zip(private, copies, strict=True):
        tensors[at] = copy
    for at in ours:
        tensors[at] = tensors[at].untyped_storage(), tuple(Place.of(tensors[at])), type(tensors[at])
    return _receive, (skeleton.getvalue(), tensors, record._locked and len(private) < len(ours))


def _receive(skeleton: bytes, parts: list[Any], is_tied: bool) -> Any:
    assembler = _Assembler(io.BytesIO(skeleton))
    assembler.tensors = [_tensor(*part) if type(part) is tuple else part for part in parts]
    record = assembler.load()
    if is_tied:
        fix_rows(record)
    return record


def _tensor(storage: torch.UntypedStorage, place: tuple[Any, ...], kind: type[Tensor]) -> Tensor:
    tensor = Place(*place).on(storage)
    return tensor if kind is Tensor else tensor.as_subclass(kind)


def fix_rows(record: Any) -> None:
    """Refuse writes to per-row values, which would reach no file and no other process."""
    for member in record._members:
        fix_rows(member)
    for _, entry in () if record._members else record._walk():
        if isinstance(entry, Rows):
            entry._cells.fixed = True


def register(cls: type) -> None:
    """Have `multiprocessing` send a record class this way. It looks reducers up by exact class."""
    ForkingPickler.register(cls, _send)
