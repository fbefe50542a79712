"""A file or a folder at a URL."""

from __future__ import annotations

import contextlib
import errno
import html
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal, NamedTuple, NoReturn, TypeVar
from urllib.parse import quote, unquote

from .access import Access
from .file import RemoteFile, Span
from .urls import CACHES, WEB, Link, links_of

T = TypeVar("T")

_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci", "hf")
"""An upload to these appears whole or not at all."""
_READ_ONLY = (*WEB, "zip", "tar", "libarchive", "git", "github", "gist", "data", "reference")
_LINK = re.compile(r"""href=["'](?:\./)?(?!\.\.?[/"'])([^"'/?#:]+)(/?)["']""", re.IGNORECASE)
"""One from a web server's index to something in the same folder."""
_BLOCK = 1 << 24
_STAMPS = ("ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "created")


class NotLocal(ValueError):  # noqa: N818
    """A URL was given where only a local file will do."""


class Status(NamedTuple):
    """What a store says of a name."""

    is_dir: bool
    size: int | None
    """A web server may not tell."""
    stamp: str
    """It changes with the contents, as far as the store shows that."""

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> Status:
        """From fsspec's form."""
        is_index = str(info.get("url", "")).partition("?")[0].endswith("/")
        is_dir = info["type"] == "directory" or (is_index and info.get("mimetype") == "text/html")
        stamp = next((str(info[key]) for key in _STAMPS if info.get(key)), "")
        return cls(is_dir, info.get("size"), stamp)


class Remote:
    """A URL with its options. It has the methods of `Path` that make sense, and caches nothing.

    Its text has no credentials. Code that takes it for a local path gets a refusal.
    """

    __slots__ = ("_access", "_at", "_path")

    def __init__(self, access: Access, path: str | None = None) -> None:
        self._access = access
        self._at = next((n for n, link in enumerate(access.links) if link.scheme not in CACHES), 0)
        """Which link of the chain names the file."""
        self._path = access.links[self._at].path if path is None else path

    @classmethod
    def parse(cls, url: str, options: Mapping[str, Any] | None = None) -> Remote:
        """Nothing is reached yet."""
        return cls(Access(links_of(url), options or {}))

    # Names

    @property
    def _link(self) -> Link:
        return self._access.links[self._at]._replace(path=self._path)

    def _links(self) -> list[Link]:
        return [self._link if n == self._at else link for n, link in enumerate(self._access.links)]

    @property
    def scheme(self) -> str:
        """That of the store, behind any cache."""
        return self._link.scheme

    @property
    def name(self) -> str:
        """The last part of the path."""
        name = self._path.rstrip("/").rpartition("/")[2]
        return unquote(name) if self.scheme in WEB else name

    @property
    def suffix(self) -> str:
        """The name's last dot, and what follows."""
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Remote:
        """The folder that it is in."""
        return Remote(self._access, posixpath.dirname(self._path.rstrip("/")))

    @property
    def path(self) -> str:
        """What follows the scheme, without a login or a query."""
        return self._path

    def with_path(self, path: str) -> Remote:
        """Another path of the same store."""
        return Remote(self._access, path)

    def __truediv__(self, name: str) -> Remote:
        name = quote(name, safe="/=") if self.scheme in WEB else name
        return Remote(self._access, posixpath.join(self._path, name.lstrip("/")))

    def absolute(self) -> Remote:
        """Itself."""
        return self

    def reveal(self) -> tuple[str, dict[str, Any]]:
        """The URL and the options, with their secrets, for `parse` in a process that is trusted."""
        return "::".join([link.spelled() for link in self._links()]), self._access.options

    def __str__(self) -> str:
        return "::".join(map(str, self._links()))

    def __repr__(self) -> str:
        return repr(str(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remote) and self._links() == other._links()

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._access, self._path)

    def __fspath__(self) -> NoReturn:
        raise self.refusal()

    def refusal(self) -> NotLocal:
        """The error of what cannot be done at a URL."""
        return NotLocal(
            f"{self} is a URL, and this needs a local file, as it maps the file or changes it in "
            "place. Use load() and save(), or work on a local copy"
        )

    # Reading

    def call(self, action: Callable[[Any, str], T]) -> T:
        """`action(filesystem, path)`, with no cached listing. Its errors hold no credentials."""

        def act(system: Any) -> T:
            system.invalidate_cache()
            return action(system, system._strip_protocol(self._link.spelled()))

        return self._access.call(act, str(self))

    def status(self) -> Status:
        """Raises FileNotFoundError if nothing is there."""
        return self.call(lambda system, path: Status.of(system.info(path)))

    def _find(self) -> Status | None:
        try:
            return self.status()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def exists(self) -> bool:
        """A store that cannot be reached raises an error."""
        return self._find() is not None

    def is_dir(self) -> bool:
        """In an object store, whether any name starts with this one and a slash."""
        return (found := self._find()) is not None and found.is_dir

    def is_file(self) -> bool:
        """Whether it exists, and is no folder."""
        return (found := self._find()) is not None and not found.is_dir

    def listing(self) -> dict[str, Status]:
        """What a folder holds, by name. One that is not there raises FileNotFoundError."""

        def names(system: Any, path: str) -> dict[str, Status]:
            found = {}
            for info in system.ls(path, detail=True):
                folder, _, name = info["name"].rstrip("/").rpartition("/")
                if name and folder.strip("/") == path.strip("/"):  # not the folder's own marker
                    found[name] = Status.of(info)
            return found

        if self.scheme not in WEB:
            return dict(sorted(self.call(names).items()))
        # fsspec would put the names after the query.
        links = _LINK.findall((self / "").read_bytes().decode(errors="replace"))
        return {unquote(html.unescape(n)): Status(bool(end), None, "") for n, end in sorted(links)}

    def iterdir(self) -> Iterator[Remote]:
        """What a folder holds."""
        return (self / name for name in self.listing())

    def read_bytes(self, *, fresh: bool = False) -> bytes:
        """The whole file in one request, so never parts of two. `fresh` skips any cache."""
        once = {"max_concurrency": 1} if self.scheme in ("s3", "s3a") else {}

        def read(system: Any, path: str) -> bytes:
            for _ in range(self._at * fresh):
                system = system.fs
            return bytes(system.cat_file(path, **once))

        return self.call(read)

    def download(self, target: Path) -> None:
        """Copy the file, in bounded memory."""

        def get(system: Any, path: str) -> None:
            if self.scheme in WEB and not self._at:  # its open file would need ranges
                system.get_file(path, str(target), chunk_size=_BLOCK)
                return
            with system.open(path, "rb") as source, target.open("wb") as file:
                shutil.copyfileobj(source, file, _BLOCK)

        self.call(get)

    def open(self, mode: Literal["rb"] = "rb", *, size: int | None = None) -> RemoteFile:
        """The file, which reads nothing ahead. A `size` that is known saves a request."""
        if size is None:
            if (found := self.status()).is_dir:
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(self))
            size = found.size
        return RemoteFile(str(self), size, self._fetch)

    def _fetch(self, spans: Sequence[Span] | None) -> list[bytes]:
        def fetch(system: Any, path: str) -> list[bytes]:
            if system.async_impl and not self._at:
                starts, stops = map(list, zip(*spans or (), strict=True))
                parts = system.cat_ranges([path] * len(starts), starts, stops, batch_size=16)
                if errors := [part for part in parts if isinstance(part, BaseException)]:
                    raise errors[0]
                return list(parts)
            return [system.cat_file(path, start=start, end=stop) for start, stop in spans or ()]

        return [self.read_bytes()] if spans is None else self.call(fetch)

    # Writing

    def check_writable(self) -> None:
        """Refuse a kind of store that cannot replace a file."""
        if self.scheme in _READ_ONLY:
            raise OSError(errno.EROFS, f"{self.scheme}:// is read, and not written", str(self))

    @contextlib.contextmanager
    def replacing(self) -> Iterator[BinaryIO]:
        """A local file, which is uploaded once the block has ended."""
        self.check_writable()
        is_folder = self._path.endswith("/")
        with contextlib.suppress(PermissionError):  # a key may allow nothing but writing
            is_folder = is_folder or self.is_dir()
        if is_folder:
            raise IsADirectoryError(
                errno.EISDIR, "a record is saved as one file; name it", str(self)
            )
        with tempfile.TemporaryDirectory(prefix="typedtd-") as folder:
            with (draft := Path(folder, "draft")).open("w+b") as file:
                yield file
            self.upload(draft)

    def upload(self, source: Path) -> None:
        """Replace the file with a local one. A reader sees the old one or the new one."""

        def put(system: Any, path: str) -> None:
            if self.scheme in _OBJECT_STORES:
                system.put_file(str(source), path)
                return
            folder = posixpath.dirname(path)
            system.makedirs(folder, exist_ok=True)
            draft = posixpath.join(folder, f".typedtd-{os.urandom(8).hex()}.tmp")
            try:
                system.put_file(str(source), draft)
                _rename(system, draft, path)
            except BaseException:
                with contextlib.suppress(Exception):
                    system.rm_file(draft)
                raise

        self.change(put)

    def unlink(self, missing_ok: bool = False) -> None:
        """Delete the file. Most object stores do not tell whether it was there."""
        with contextlib.suppress(*[FileNotFoundError] * missing_ok):
            self.change(lambda system, path: system.rm_file(path))

    def change(self, action: Callable[[Any, str], object]) -> None:
        """Act on the store itself, and have each cache in front of it forget the file."""

        def change(system: Any, path: str) -> None:
            caches = []
            for _ in range(self._at):
                caches.append(system)
                system = system.fs
            action(system, path)
            for cache in caches:
                _forget(cache, path)

        self.check_writable()
        self.call(change)


def _rename(system: Any, source: str, target: str) -> None:
    from fsspec import AbstractFileSystem

    if type(system).mv is not AbstractFileSystem.mv:
        system.mv(source, target)
    else:  # that one would take a name for a pattern
        system.cp_file(source, target)
        system.rm_file(source)


def _forget(cache: Any, path: str) -> None:
    if isinstance(copy := cache._check_file(path), str):  # simplecache keeps no index
        Path(copy).unlink(missing_ok=True)
    elif copy:
        cache.pop_from_cache(path)
