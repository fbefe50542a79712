"""The bare bytes of tensors, to and from files."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from .damage import Damage
from .paths import FilePath

_BLOCK = 1 << 24
_HUGE = 1 << 22
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def blocks(tensor: Tensor) -> Iterator[memoryview]:
    """A tensor's bytes in row order, never copying more than a block of them at a time."""
    if tensor.nbytes > _BLOCK:
        rows = _BLOCK * len(tensor) // tensor.nbytes
        for part in tensor.split_with_sizes(_sizes(len(tensor), rows)) if rows else tensor.unbind():
            yield from blocks(part)
    elif tensor.nbytes:
        tensor = tensor.resolve_conj().resolve_neg()
        if not tensor.is_complex():  # some dtypes cannot even be copied, but integers can
            tensor = tensor.view(_INTEGERS[tensor.itemsize])
        flat = tensor.cpu().contiguous().as_strided((tensor.numel(),), (1,))
        yield flat.view(torch.uint8).numpy().data


def _sizes(total: int, step: int) -> list[int]:
    return [min(step, total - start) for start in range(0, total, step)]


def fill(file: io.RawIOBase, buffer: memoryview, start: int) -> None:
    """Read a file's bytes from a position on, until a buffer is full."""
    file.seek(start)
    while (count := file.readinto(buffer)) != len(buffer):
        if not count:
            raise Damage("it was truncated while it was being read")
        buffer = buffer[count:]


def read_at(file: io.RawIOBase, start: int, nbytes: int) -> bytes | bytearray:
    """Some of a file's bytes, in one call to the system if that can be."""
    if sys.platform != "win32" and len(data := os.pread(file.fileno(), nbytes, start)) == nbytes:
        return data
    fill(file, memoryview(buffer := bytearray(nbytes)), start)
    return buffer


def new_bytes(nbytes: int) -> Tensor:
    """Room for bytes. NumPy asks for huge pages, which halves the time to fill a large one."""
    if nbytes >= _HUGE:
        return torch.from_numpy(np.empty(nbytes, np.uint8))
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def check_room(path: FilePath, nbytes: int) -> None:
    """Refuse to read what cannot fit in memory, where the system would kill the process."""
    try:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):  # not every system tells
        return
    if 0 < memory < nbytes:
        raise MemoryError(
            f"{path}: it has {nbytes:,} bytes, and this machine has {memory:,} of memory. "
            "Pass mmap=True to map a file, or read a dataset with open()"
        )


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    """What any write to a file changes."""
    return status.st_size, status.st_mtime_ns
