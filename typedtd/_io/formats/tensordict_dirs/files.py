"""Opening the files of one save safely, and verifying them."""

from __future__ import annotations

import abc
import contextlib
import io
import math
import os
import pickle
import stat
from collections.abc import Callable, Container, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...._base.errors import FileFormatError, brief
from ...._base.torch import is_faked
from ...._leaves import Shape
from ...._storage.buffers import Place
from ...damage import Damage, blaming, parse_json
from ...format import USUAL, ReadOptions
from ...mapped_tensors import mapped_tensor
from ...maps import private_storage
from ...raw import blocks, check_room, fill, new_bytes
from ..recordfile.seal import NotClosed
from .journal import holding
from .ledger import Sum, file_blocks, read_ledger, sum_of, top_of
from .names import DATA, MAX_META, META, NOTE, spellings
from .seal import DirectoryMap, Maps, Seal, abandoned_marks, forget_killed, is_open, write_ledger

_Checks: TypeAlias = dict[Path, tuple[Sum, Callable[[], Sum]]]
"""For each file, what it should hold, and what finds out what it does."""

_SMALL = 1 << 14  # bytes that are copied, as a process has only so many maps


class Refusal(FileFormatError, RuntimeError):  # noqa: N818
    """A save is sound, and cannot be opened in the way that was asked for."""


class Files(abc.ABC):
    """The files of a save. None outside it is opened, and none is written to or extended."""

    has_checksums = True

    def __init__(self, root: Path, options: ReadOptions = USUAL, *, writable: bool = False) -> None:
        self.root, self.options, self.writable = root, options, writable
        self._copied = 0

    @abc.abstractmethod
    def reading(self) -> contextlib.AbstractContextManager[None]:
        """One reading, whose end verifies what has been read."""

    @abc.abstractmethod
    def closer(self, directory: Path) -> Any:
        """What a `with` block on a record of writable maps begins and closes."""

    @abc.abstractmethod
    def exists(self, path: Path) -> bool:
        """Whether there is anything of this name."""

    @abc.abstractmethod
    def names_in(self, directory: Path) -> list[str]:
        """Those of its files and directories."""

    @abc.abstractmethod
    def enter(self, directory: Path) -> None:
        """Check a node's directory."""

    @abc.abstractmethod
    def _measure(self, path: Path) -> int: ...

    @abc.abstractmethod
    def _read_bytes(self, path: Path) -> bytes: ...

    @abc.abstractmethod
    def _read_tensor(
        self, path: Path, dtype: torch.dtype, shape: Shape, shared: bool
    ) -> Tensor: ...

    def vouch(self, directory: Path) -> None:  # noqa: B027
        """Hear that a directory's files are as we wrote them, unless they are damaged."""

    def find(self, directory: Path, key: str, suffix: str = "") -> Path:
        """Where a key's data is, or else where it should be."""
        names = spellings(key, suffix)[:: 1 if self.options.robust_key else -1]
        paths = [directory / name for name in names]
        return next(filter(self.exists, paths), paths[0])

    def content(self, path: Path) -> bytes:
        """A file that is not a tensor."""
        with blaming(path):
            if (size := self._measure(path)) > MAX_META:
                raise Damage(f"it has {size:,} bytes, and the limit is {MAX_META:,}")
            return self._read_bytes(path)

    def json(self, path: Path) -> dict[str, Any]:
        """A file that holds a JSON object."""
        with blaming(path):
            members = parse_json(self.content(path).removeprefix(b"\xef\xbb\xbf"), "it")
            if not isinstance(members, dict):
                raise Damage("it is not a JSON object")
            return members

    def peek(self, path: Path) -> dict[str, Any]:
        """`json`, of a file that may be read again."""
        return self.json(path)

    def unpickled(self, path: Path, content: bytes) -> Any:
        """What a pickle holds, if the user has allowed that."""
        if not self.options.allow_pickle:
            raise Refusal(
                f"{path}: it is a pickle, which can run any code; pass allow_pickle=True if you "
                "trust it"
            )
        try:
            return pickle.loads(content)  # noqa: S301
        except Exception as error:
            raise FileFormatError(f"{path}: it cannot be unpickled: {brief(error)}") from error

    def tensor(
        self, directory: Path, key: str, suffix: str, dtype: torch.dtype, shape: Shape
    ) -> Tensor:
        """The start of a key's file. A tensor without elements has no file."""
        nbytes, is_data = math.prod(shape) * dtype.itemsize, suffix == DATA
        if is_data and self.options.outline:
            return torch.empty(shape, dtype=dtype, device="meta")
        if not nbytes or (is_data and is_faked()):
            return torch.empty(shape, dtype=dtype, device="cpu")
        path = self.find(directory, key, suffix)
        with blaming(path):
            if (size := self._measure(path)) < nbytes:
                raise Damage(f"it is truncated: it has {size:,} of {nbytes:,} bytes")
            return self._read_tensor(path, dtype, shape, self.writable and is_data)

    def _room(self, nbytes: int) -> Tensor:
        self._copied += nbytes
        check_room(self.root, self._copied)
        return new_bytes(nbytes)


class DirectoryFiles(Files):
    """Each is opened once, which keeps links from multiplying the work."""

    has_checksums = False

    def __init__(
        self,
        root: Path,
        options: ReadOptions = USUAL,
        *,
        writable: bool = False,
        trusted: bool = False,
    ) -> None:
        """`trusted` files have just been written, and are neither verified nor accepted."""
        super().__init__(root, options, writable=writable)
        self._trusted = trusted
        self._real = Path(os.path.realpath(root))
        self._claimed: set[Path] = set()
        self._vouched: set[Path] = set()
        self._seen: dict[Path, bytes | Tensor] = {}
        self._maps: dict[Path, DirectoryMap] = {}
        self._top_of = cache(top_of)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        alone = self.writable and not self.options.verify
        with holding(top_of(self._real), alone=alone):
            yield
            covered: dict[Path, dict[Path, Path]] = {}
            for path in self._seen:
                real = self._real / path.relative_to(self.root)
                top = self._top_of(real.parent)
                covered.setdefault(top, {})[real.relative_to(top)] = path
            for top, paths in covered.items():
                with holding(top, alone=alone):
                    self._settle(top, paths)
            self._seen.clear()

    def _settle(self, top: Path, paths: dict[Path, Path]) -> None:
        """Verify the files that one ledger covers, or accept them; then open it for writes."""
        if not (self.options.verify or self.writable) or (sums := read_ledger(top)) is None:
            return
        ours = {n: path for n, path in paths.items() if n in sums and path.parent in self._vouched}
        if self.options.verify:
            _compare(top, {p: (sums[name], partial(self._sum, p)) for name, p in ours.items()})
            if self.writable:  # closing renews every checksum, which must hide no damage
                _compare(top, _unread(top, sums, ours.keys()))
        elif not self._trusted:
            found = {name: self._accepted(path, sums[name]) for name, path in ours.items()}
            if sums | found != sums:
                write_ledger(top, sums | found)
        if self.writable:
            is_all_sound = len(ours) == len(sums) and not is_open(top)
            seal = Seal.on(top)
            if is_all_sound if self.options.verify else not self._trusted:
                forget_killed(top)
            for path in filter(self._maps.__contains__, paths.values()):
                self._maps[path].seal = seal

    def _sum(self, path: Path) -> Sum:
        seen = self._seen[path]
        return sum_of([seen] if isinstance(seen, bytes) else blocks(seen))

    def _accepted(self, path: Path, stated: Sum) -> Sum:
        """Closing the map will read the tensors."""
        seen = self._seen[path]
        return self._sum(path) if isinstance(seen, bytes) else Sum(seen.nbytes, stated.crc)

    def verify_whole(self) -> dict[Path, int]:
        """The size of every file. Those of the records that we wrote are verified."""
        paths = sorted(
            [path for path in self.root.rglob("*") if not path.is_dir() or path.is_symlink()]
        )
        sizes = {}
        for path in paths:
            with blaming(path):
                sizes[path] = self._measure(path)
        ledgers = cache(read_ledger)

        @cache
        def is_ours(folder: Path) -> bool:
            meta = self.peek(folder / META) if folder / META in sizes else {}
            return NOTE in meta or (
                "shape" not in meta and folder != self.root and is_ours(folder.parent)
            )

        for path in paths:
            top = self._top_of(path.parent)
            stated = (ledgers(top) or {}).get(path.relative_to(top))
            if stated is not None and is_ours(path.parent):
                found = partial(sum_of, file_blocks(path, stated.nbytes))
                _compare(top, {path: (stated, found)})
        return sizes

    def closer(self, directory: Path) -> Maps:
        return Maps(self._maps.values(), directory.absolute())

    def vouch(self, directory: Path) -> None:
        self._vouched.add(directory)
        self.has_checksums = True

    def peek(self, path: Path) -> dict[str, Any]:
        return DirectoryFiles(self.root).json(path)

    def exists(self, path: Path) -> bool:
        return os.path.lexists(path)

    def names_in(self, directory: Path) -> list[str]:
        return [path.name for path in directory.iterdir()]

    def enter(self, directory: Path) -> None:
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
        if not real.is_relative_to(self._real):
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

    def _read_bytes(self, path: Path) -> bytes:
        self._seen[path] = content = path.read_bytes()
        return content

    def _read_tensor(self, path: Path, dtype: torch.dtype, shape: Shape, shared: bool) -> Tensor:
        tensor: Tensor
        if shared:
            mapped = self._maps[path] = DirectoryMap(path)
            mapped.hold(tensor := mapped_tensor(mapped.storage(), dtype, 0, shape))
        else:
            storage = self._read_private(path, math.prod(shape) * dtype.itemsize)
            tensor = Place(dtype, 0, shape, ()).on(storage)
        self._seen[path] = tensor
        return tensor

    def _read_private(self, path: Path, nbytes: int) -> torch.UntypedStorage:
        with io.FileIO(path) as file:
            if self.options.mmap and nbytes > _SMALL:
                return private_storage(file, nbytes)
            data = self._room(nbytes)
            fill(file, data.numpy().data, 0)
            return data.untyped_storage()


def _unread(top: Path, sums: dict[Path, Sum], read: Container[Path]) -> _Checks:
    """The other tensors of the records that have not been saved anew, by us or by tensordict."""

    def found(name: Path) -> Sum:
        return sum_of(file_blocks(top / name, sums[name].nbytes) if (top / name).is_file() else ())

    @cache
    def is_intact(meta: Path) -> bool:
        return meta in sums and top_of(top / meta.parent) == top and found(meta) == sums[meta]

    return {
        top / name: (stated, partial(found, name))
        for name, stated in sums.items()
        if name not in read and name.name.endswith(DATA) and is_intact(name.with_name(META))
    }


def _compare(top: Path, sums: _Checks) -> None:
    """Compare what files should hold with what they do, but for tensors that are being written."""
    lags = is_open(top)
    for path, (stated, find) in sums.items():
        is_tensor = path.name.endswith(DATA)
        if (is_tensor and lags) or find() == stated:
            continue
        if is_tensor and (lags := is_open(top)):  # it has been mapped meanwhile
            continue
        remedy = "load_memmap(path, verify=False) accepts what it holds"
        if is_tensor and abandoned_marks(top):
            raise NotClosed(
                f"{path}: it was mapped for writing, changed and not closed, so rows may be half "
                f"written. Pass verify=False to open it anyway; {remedy}"
            )
        raise FileFormatError(
            f"{path}: it fails its checksum. It is damaged, or another program has changed it; "
            f"if that was meant, {remedy}"
        )
