"""The files of one save, none of which may lie outside it."""

from __future__ import annotations

import io
import math
import os
import pickle
import stat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...._base.errors import brief
from ...._leaves import Shape
from ...damage import blaming
from ...maps import BareMap, mapped_tensor, private_storage
from ...recordfile.safetensors import Damage, check_room, fill, new_bytes, parse_json
from .layout import MAX_META, spellings

_SMALL = 1 << 14  # bytes that are copied, as a process has only so many maps


class Files:
    """Opens each file once, and never writes to or extends one."""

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

    def _size(self, path: Path) -> int:
        status = self._claim(path)
        if not stat.S_ISREG(status.st_mode):
            raise Damage("it is not a regular file")
        return status.st_size

    def content(self, path: Path) -> bytes:
        """A file that is not a tensor."""
        with blaming(path):
            if (size := self._size(path)) > MAX_META:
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
            if (size := self._size(path)) < nbytes:
                raise Damage(f"it is truncated: it has {size:,} of {nbytes:,} bytes")
            if self.writable:
                return mapped_tensor(BareMap(path).storage(), dtype, 0, shape)
            storage = self._private(path, nbytes)
        tensor: Any = torch.empty(0, dtype=dtype, device="cpu")
        return tensor.set_(storage, 0, shape)  # type: ignore[no-any-return]

    def _private(self, path: Path, nbytes: int) -> torch.UntypedStorage:
        with io.FileIO(path) as file:
            if self._mmap and nbytes > _SMALL:
                return private_storage(file, nbytes)
            self._copied += nbytes
            check_room(self._root, self._copied)
            data = new_bytes(nbytes)
            fill(file, data.numpy().data, 0)
            return data.untyped_storage()
