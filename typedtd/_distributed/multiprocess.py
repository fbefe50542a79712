"""How records cross to other processes: as one buffer, or by reference to shared memory."""

from __future__ import annotations

import io
import pickle
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from .._io.maps import is_shared_storage
from .._leaves import Leaf, as_leaf
from .._leaves.dense import sending
from .._storage.buffers import Place, gathered
from .._storage.packed import is_plain

_INLINE = 1 << 18  # bytes that go through the pipe sooner than a file descriptor does


class _Dismantler(pickle.Pickler):
    """Pickles all but the tensors, which it collects."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 4)
        self.tensors: list[Tensor] = []
        self.has_fixed_rows = False
        self._numbers: dict[int, int] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if not isinstance(obj, Tensor):
            if isinstance(obj, Leaf) and obj._is_fixed:
                self.has_fixed_rows = True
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
    ours = [at for at, tensor in enumerate(tensors) if _is_bytes(tensor)]
    private = [at for at in ours if not is_shared_storage(tensors[at].untyped_storage())]
    is_small = sum([tensors[at].nbytes for at in private]) <= _INLINE
    copies = gathered([tensors[at] for at in private], torch.device("cpu"), shared=not is_small)
    if (starting := get_spawning_popen()) is not None:  # it gets the descriptor only later
        vars(starting).setdefault("_typedtd_buffers", []).append(copies)
    for at in set(ours) - set(private):
        tensors[at] = tensors[at].untyped_storage(), tuple(Place.of(tensors[at])), type(tensors[at])
    for at, copy in zip(private, copies, strict=True):
        tensors[at] = None, tuple(Place.of(copy)), Tensor
    buffer: Any = copies[0].untyped_storage() if copies else None
    if copies and is_small:
        buffer = torch.empty(0, dtype=torch.uint8, device="cpu").set_(buffer).numpy().tobytes()
    is_tied = (record._locked or dismantler.has_fixed_rows) and len(private) < len(ours)
    return _receive, (skeleton.getvalue(), buffer, tensors, is_tied)


def _is_bytes(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())


def _receive(skeleton: bytes, buffer: Any, parts: list[Any], is_tied: bool) -> Any:
    if isinstance(buffer, bytes):
        data = torch.empty(len(buffer), dtype=torch.uint8, device="cpu")
        data.numpy().data[:] = buffer
        buffer = data.untyped_storage()

    def tensor(storage: Any, place: tuple[Any, ...], kind: type[Tensor]) -> Tensor:
        placed = Place(*place).on(buffer if storage is None else storage)
        return placed if kind is Tensor else placed.as_subclass(kind)

    assembler = _Assembler(io.BytesIO(skeleton))
    assembler.tensors = [tensor(*part) if type(part) is tuple else part for part in parts]
    sending.by_reference = True
    try:
        record = assembler.load()
    finally:
        sending.by_reference = False
    if is_tied:
        fix_rows(record)
    return record


def fix_rows(record: Any) -> None:
    """Refuse writes to per-row values, which would reach no file and no other process."""
    for member in record._members:
        fix_rows(member)
    for _, entry in () if record._members else record._walk():
        as_leaf(entry)._fix()


def register(cls: type) -> None:
    """Have `multiprocessing` send a record class this way. It looks reducers up by exact class."""
    ForkingPickler.register(cls, _send)
