"""The files of one save: the names that tensordict gives them, and opening them safely."""

from __future__ import annotations

import io
import math
import os
import pickle
import re
import stat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...._base.dtypes import BY_NAME
from ...._base.errors import brief
from ...._leaves import Shape
from ...damage import Damage, blaming, parse_json
from ...maps import BareMap, mapped_tensor, private_storage
from ...raw import check_room, fill, new_bytes

META = "meta.json"
CONTENT = "_tensordict"
"""The directory that holds a tensorclass's fields."""
PICKLED_FIELDS = "other.pickle"
PICKLED_ROWS = "pickle.pkl"
PICKLED_TYPES = "json_types.json"
DATA = ".memmap"
SHAPES = ".shape.memmap"

VERSION = 1
MAX_META = 1 << 30
"""Bytes. Per-row values lie in a meta.json, so it may be far larger than a header."""

OVERWRITTEN_KEYS = ("shape", "device", "_type")
"""An entry under one of these is lost, as the node's own member takes its place."""
NODE_KEYS = (*OVERWRITTEN_KEYS, "_class", "_format_version", "_names")

# Quantized tensors are stored without their scale, and integers of under a byte not at all.
DTYPES = {
    f"torch.{name}": dtype
    for name, dtype in BY_NAME.items()
    if not re.fullmatch(r"q.*|u?int[1-7]|float8_e5m3fnu", name)
}

_SMALL = 1 << 14  # bytes that are copied, as a process has only so many maps
_UNSAFE = re.compile(r'[\x00-\x20\x7f"%*/:<>?\\|]')
_WHOLE = {"": "%", ".": "%2E", "..": "%2E%2E"}


def escaped(key: str) -> str:
    """The name of a key's directory, or the stem of its file."""
    return _WHOLE.get(key) or _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", key)


def spellings(key: str, suffix: str) -> list[str]:
    """The names that a key's data may have. Early saves did not escape theirs."""
    leaves = re.search(r"[/\\\x00]|^[A-Za-z]:", key) or key + suffix in _WHOLE
    return [escaped(key) + suffix, *[key + suffix] * (not leaves)]


class SaveFiles:
    """Opens each file once, none outside the save, and never writes to or extends one."""

    def __init__(
        self, root: Path, *, allow_pickle: bool = False, mmap: bool = False, writable: bool = False
    ) -> None:
        self.writable, self._mmap = writable, mmap
        self._copied = 0
        self._allow_pickle = allow_pickle
        self._root = Path(os.path.realpath(root))
        self._claimed: set[Path] = set()

    def find(self, directory: Path, key: str, suffix: str = "") -> Path:
        """Where a key's data is, or else where it should be."""
        paths = [directory / name for name in spellings(key, suffix)]
        return next(filter(os.path.lexists, paths), paths[0])

    def enter(self, directory: Path) -> None:
        """Check a node's directory. Entering it only once keeps links from multiplying the work."""
        with blaming(directory):
            if not stat.S_ISDIR(self._claim(directory).st_mode):
                raise Damage("it is not a directory")

    def _claim(self, path: Path) -> os.stat_result:
        try:
            real = Path(os.path.realpath(path, strict=True))
        except PermissionError:
            raise
        except (OSError, ValueError):
            raise Damage("it is missing") from None
        if not real.is_relative_to(self._root):
            raise Damage("it is a link that leads out of the directory")
        if real in self._claimed:
            raise Damage("it stands for two parts of the record")
        self._claimed.add(real)
        return real.stat()

    def _measure(self, path: Path) -> int:
        status = self._claim(path)
        if not stat.S_ISREG(status.st_mode):
            raise Damage("it is not a regular file")
        return status.st_size

    def content(self, path: Path) -> bytes:
        """A file that is not a tensor."""
        with blaming(path):
            if (size := self._measure(path)) > MAX_META:
                raise Damage(f"it has {size:,} bytes, and the limit is {MAX_META:,}")
            return path.read_bytes()

    def json(self, path: Path) -> dict[str, Any]:
        """A file that holds a JSON object."""
        with blaming(path):
            members = parse_json(self.content(path).removeprefix(b"\xef\xbb\xbf"), "it")
            if not isinstance(members, dict):
                raise Damage("it is not a JSON object")
            return members

    def unpickled(self, path: Path, content: bytes) -> Any:
        """What a pickle holds, if the user has allowed that."""
        with blaming(path):
            if not self._allow_pickle:
                raise Damage(
                    "it is a pickle, which can run any code; pass allow_pickle=True if you trust it"
                )
            try:
                return pickle.loads(content)  # noqa: S301
            except Exception as error:
                raise Damage(f"it cannot be unpickled: {brief(error)}") from error

    def tensor(
        self, directory: Path, key: str, suffix: str, dtype: torch.dtype, shape: Shape
    ) -> Tensor:
        """The start of a key's file. A tensor without elements has no file."""
        nbytes = math.prod(shape) * dtype.itemsize
        if not nbytes:
            return torch.empty(shape, dtype=dtype, device="cpu")
        path = self.find(directory, key, suffix)
        with blaming(path):
            if (size := self._measure(path)) < nbytes:
                raise Damage(f"it is truncated: it has {size:,} of {nbytes:,} bytes")
            if self.writable:
                return mapped_tensor(BareMap(path).storage(), dtype, 0, shape)
            storage = self._read_private(path, nbytes)
        tensor: Any = torch.empty(0, dtype=dtype, device="cpu")
        return tensor.set_(storage, 0, shape)  # type: ignore[no-any-return]

    def _read_private(self, path: Path, nbytes: int) -> torch.UntypedStorage:
        with io.FileIO(path) as file:
            if self._mmap and nbytes > _SMALL:
                return private_storage(file, nbytes)
            self._copied += nbytes
            check_room(self._root, self._copied)
            data = new_bytes(nbytes)
            fill(file, data.numpy().data, 0)
            return data.untyped_storage()
