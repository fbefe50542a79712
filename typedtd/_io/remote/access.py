"""The way to a file system, which alone holds credentials, and keeps them out of errors."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

from .urls import BUCKETS, CACHES, Link, links_of, without_secrets

T = TypeVar("T")

_PACKAGES = {
    **dict.fromkeys(["s3", "s3a"], "s3fs"),
    **dict.fromkeys(["gs", "gcs"], "gcsfs"),
    **dict.fromkeys(["az", "abfs", "abfss", "adl"], "adlfs"),
    **dict.fromkeys(["http", "https"], "aiohttp"),
    **dict.fromkeys(["sftp", "ssh"], "paramiko"),
    "hf": "huggingface_hub",
}
_ERRORS = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
    TimeoutError: errno.ETIMEDOUT,
}
_pickled: dict[str, Access] = {}
"""Those with secrets that were pickled here, so that this process and its forks can load them."""
_cached: dict[int, Any] = {}
"""The file systems in fsspec's cache, which it empties in a fork. Collected there, they would stop
the parent's event loop from hearing its connections."""


class _BadUrl(Exception):  # noqa: N818
    """No driver takes a URL."""


class Access:
    """A chain of URLs and its options. `multiprocessing` sends it whole, and pickle does not."""

    def __init__(self, links: tuple[Link, ...], options: Mapping[str, Any] | None) -> None:
        self.links = links
        self._options = None if options is None else dict(options)
        """None, if a pickle has lost them."""
        self._token = os.urandom(16).hex()
        # A parent's stays here, as its finalizer would close connections that the parent uses.
        self._systems: dict[int, Any] = {}

    @property
    def options(self) -> dict[str, Any]:
        """The `storage_options`."""
        if self._options is None:
            raise PermissionError(
                f"{'::'.join(map(str, self.links))} was opened with credentials or "
                "storage_options, which a pickle does not hold. Open it again in this process, or "
                "give them by the environment or fsspec's configuration"
            )
        return self._options

    def call(self, action: Callable[[Any], T], name: str) -> T:
        """`action(filesystem)`. Its error is raised anew, about `name`, and with no secret."""
        options = self.options
        try:
            if (system := self._systems.get(os.getpid())) is None:
                system = self._systems[os.getpid()] = self._connect(options)
            return action(system)
        except Exception as error:
            failure = self._explain(error, name)
        raise failure  # out here, it has no context

    def _connect(self, given: dict[str, Any]) -> Any:
        import fsspec

        options = _copied(given)  # fsspec changes them
        for link in self.links:
            if link.login and link.scheme in BUCKETS:
                raise _BadUrl(
                    "a bucket's URL takes no login. Give the credentials in storage_options, or "
                    "by the environment"
                )
            try:
                driver = fsspec.get_filesystem_class(link.scheme)
            except ImportError as error:
                package = _PACKAGES.get(link.scheme)
                fix = f"pip install {package}" if package else error
                raise ImportError(f"{link.scheme}:// needs a driver: {fix}") from None
            except ValueError:
                raise _BadUrl(f"fsspec has no driver for {link.scheme}://") from None
        # Options are the store's, though fsspec would give them to a cache in front of it.
        scheme = self.links[-1].scheme
        if len(self.links) > 1 and not any([link.scheme in options for link in self.links]):
            own = {key: options.pop(key) for key in list(options) if key not in _CACHE_OPTIONS}
            options[scheme] = own
        if driver.async_impl:  # threads share it, so clearing its listings is not enough
            (options.setdefault(scheme, {}) if len(self.links) > 1 else options).update(
                use_listings_cache=False
            )
        spelled = [link.scheme if link.scheme in CACHES else link.spelled() for link in self.links]
        system = fsspec.core.url_to_fs("::".join(spelled), **options)[0]
        if driver.async_impl and not given.get("skip_instance_cache"):
            store = system if isinstance(system, driver) else driver.current()
            _cached[id(store)] = store
        return system

    def _explain(self, error: BaseException, name: str) -> Exception:
        # fsspec says "not found" of any web request that fails.
        if isinstance(error, FileNotFoundError) and _is_from_web(error.__cause__):
            error = error.__cause__  # type: ignore[assignment]
        status = getattr(error, "status", None)
        kind = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}.get(
            status if isinstance(status, int) else 0, type(error)
        )
        text = self.hide(getattr(error, "strerror", None) or str(error))
        if isinstance(error, ImportError):
            return ImportError(f"{name}: {text}")
        if isinstance(error, _BadUrl):
            return ValueError(f"{name}: {text}")
        if isinstance(error, MemoryError):
            return MemoryError(name)
        for known, number in _ERRORS.items():
            if issubclass(kind, known):
                is_plain = known is FileNotFoundError and "bucket" not in text.lower().split()
                return known(number, os.strerror(number) if is_plain or not text else text, name)
        number = error.errno if isinstance(error, OSError) and error.errno else errno.EIO
        return OSError(number, f"{type(error).__name__}: {text}", name)

    def hide(self, text: str) -> str:
        """A driver's or a server's words, without any secret that they repeat."""
        from fsspec.config import conf

        secrets = {secret for link in self.links for secret in link.secrets()}
        secrets.update(_strings([self._options, conf]))
        secrets.update(value for key, value in os.environ.items() if _SECRET_VARIABLE.match(key))
        text = without_secrets(text)
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            edge = r"\b" if len(secret) < 6 and secret.isalnum() else ""
            text = re.sub(f"{edge}{re.escape(secret)}{edge}", "***", text)
        return text

    def __deepcopy__(self, memo: Any) -> Access:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        bare = tuple([link._replace(login="", query="") for link in self.links])
        url = "::".join(map(str, bare))
        if bare == self.links and self._options == {}:
            return restore_access, (url, None)
        _pickled[self._token] = self
        return restore_access, (url, self._token)


_CACHE_OPTIONS = ("cache_storage", "cache_check", "check_files", "expiry_time", "same_names")
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|HF)_\w*(KEY|KEY_ID|SECRET|TOKEN|STRING)$")


def restore_access(url: str, token: str | None) -> Access:
    """What a pickle held. Without its secrets it refuses, as it might reach another store."""
    return _pickled.get(token or "") or Access(links_of(url), None if token else {})


ForkingPickler.register(Access, lambda access: (Access, (access.links, access._options)))


def is_from_store(error: BaseException) -> bool:
    """Whether a request has failed, which says nothing of the file's contents."""
    return isinstance(error, OSError) and "://" in str(error.filename)


def _is_from_web(error: BaseException | None) -> bool:
    return isinstance(error, TimeoutError) or type(error).__module__.startswith("aiohttp")


def _copied(options: dict[str, Any]) -> dict[str, Any]:
    return {key: _copied(each) if type(each) is dict else each for key, each in options.items()}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, value.rpartition(" ")[2])  # "Bearer ..."
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
