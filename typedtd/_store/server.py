"""One hash on a Redis server. Each read and each write is one script, and so is atomic.

This module knows only bytes. docs/reference/store-format.md describes the layout.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple, TypeAlias
from urllib.parse import unquote, urlsplit

from .._base.errors import StoreError, brief
from .._base.libraries import library
from .scripts import SCRIPTS

_REDIRECTIONS = 5


class Address(NamedTuple):
    """All that is needed to reach a store. It may hold a password."""

    name: str
    url: str | None
    prefix: str
    timeout: float
    options: dict[str, Any]

    def __repr__(self) -> str:
        return f"<the address of {self.name!r}>"

    def at(self, host: str, port: int) -> Address:
        """The same on another node of its cluster."""
        if self.url is None:
            return self._replace(options=self.options | {"host": host, "port": port})
        parts = urlsplit(self.url)
        login, at, _ = parts.netloc.rpartition("@")
        node = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return self._replace(url=parts._replace(netloc=login + at + node).geturl())


class Client:
    """Runs scripts on the node that has a key, which in a cluster may not be the one named.

    It repeats only a request that a node has sent on, and so has not run.
    """

    def __init__(self, address: Address) -> None:
        redis = library("redis")
        self._address = address
        self._errors: Any = redis.exceptions
        self.failures = (redis.RedisError, OSError)
        """The errors that a request raises."""
        self._named = self._node = _connected(address)
        self._scripts = {name: self._node.register_script(s) for name, s in SCRIPTS.items()}
        options = self._node.connection_pool.connection_kwargs
        self._host = options.get("host", "localhost")
        self.where = options.get("path") or f"{self._host}:{options.get('port', 6379)}"
        quoted = urlsplit(address.url or "").password
        self._secrets = [
            s for s in (quoted, quoted and unquote(quoted), options.get("password")) if s
        ]

    def without_secrets(self, text: str) -> str:
        """An error's text, in which a server may have repeated the password."""
        for secret in self._secrets:
            text = text.replace(secret if isinstance(secret, str) else repr(secret)[2:-1], "***")
        return text

    def run(self, script: str, keys: Sequence[str], *arguments: Any) -> Any:
        """What a script returns."""
        for _ in range(_REDIRECTIONS):
            try:
                return self._scripts[script](keys, arguments, self._node)
            except self._errors.MovedError as moved:
                self._node = self._follow(moved)
            except self._errors.AskError as moving:  # only this key has reached the other node
                with self._follow(moving) as node:
                    both = node.pipeline(transaction=False).execute_command("ASKING")
                    both.eval(SCRIPTS[script], len(keys), *keys, *arguments)
                    reply = both.execute(raise_on_error=False)[1]  # or it would quote the data
                if isinstance(reply, Exception):
                    raise reply from None
                return reply
            except (self._errors.ConnectionError, self._errors.TimeoutError):
                self._node = self._named  # which knows who has taken over
                raise
        raise self._errors.ResponseError("the nodes of the cluster disagree on which has the store")

    def disconnect(self) -> None:
        """Close the idle connections. The next request makes another."""
        for node in (self._named, self._node):
            node.connection_pool.disconnect(inuse_connections=False)

    def _follow(self, redirection: Any) -> Any:
        return _connected(self._address.at(redirection.host or self._host, redirection.port))

    def beside(self, key: str, suffix: str) -> str:
        """Another key in the same slot of a cluster, as a script may use no others."""
        from redis.crc import key_slot

        encode = self._named.get_encoder().encode
        # Braces choose the slot, so the first suits a key that has them and the second one without.
        # A key with stray ones needs a search.
        likely = [f"{key}:{suffix}", f"{self._address.prefix}:{{{key}}}:{suffix}"]
        keys = itertools.chain(likely, (f"{key}:{suffix}-{n}" for n in itertools.count()))
        slot = key_slot(encode(key))
        return next(other for other in keys if key_slot(encode(other)) == slot)


def options_of(client: Any) -> dict[str, Any]:
    """Where a `redis` client connects to, and as whom. Processes cannot share one."""
    pool = getattr(client, "connection_pool", None)
    given = getattr(pool, "connection_kwargs", {})
    if pool is None or not given.keys() & {"host", "path"}:
        raise TypeError(f"expected a redis client of one server, not a {type(client).__name__}")
    names = {"host", "port", "db", "username", "password", "credential_provider"}
    options = {k: v for k, v in given.items() if k in names or k.startswith("ssl_")}
    if "path" in given:
        options["unix_socket_path"] = given["path"]
    redis = library("redis")
    encrypted = redis.SSLConnection, library("redis.asyncio").SSLConnection
    return options | {"ssl": issubclass(pool.connection_class, encrypted)}


def _connected(address: Address) -> Any:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    options: dict[str, Any] = dict.fromkeys(
        ["socket_timeout", "socket_connect_timeout"], address.timeout
    )
    options |= address.options | {"retry": Retry(NoBackoff(), 0), "decode_responses": False}
    if address.url is None:
        return redis.Redis(**options)
    with contextlib.suppress(ValueError, AttributeError):  # whose text may have part of a password
        parts = urlsplit(address.url)
        if "@" not in parts.path + parts.query + parts.fragment or parts.scheme == "unix":
            client = redis.Redis.from_url(address.url, **options)
            client.connection_pool.connection_kwargs["decode_responses"] = False  # the URL may ask
            return client
    raise ValueError(
        "the store's url is not like redis://[:password@]host[:port][/db], rediss:// or unix://. "
        "Percent-encode the password, or pass password="
    )


UNEVEN: Final = -1
"""In place of a span's end: whole cells, of any lengths."""

_DRAFT_SECONDS = 3600  # after which the server removes what a killed upload has left

_TROUBLES = {
    b"missing": "it is not on the server. It was never made, or has been deleted or evicted, or "
    "the server has restarted without it",
    b"behind": "the server has lost writes, as after a restart from an older snapshot. Attach "
    "again to use what it has",
    b"damaged": "a row has been damaged",
    b"foreign": "its key holds something other than a store",
}


class Span(NamedTuple):
    """The same bytes of some cells, whose fields are `prefix` and a place."""

    prefix: str
    start: int
    stop: int
    width: int
    places: list[int]

    def arguments(self) -> list[Any]:
        """For a script."""
        return [*self[:-1], " ".join(map(str, self.places))]


class CellWrite(NamedTuple):
    """What to write in a span."""

    span: Span
    data: bytes
    per_row: int = 1
    """How many cells of this prefix each row of the outermost record has."""
    lengths: Sequence[int] = ()
    """Of uneven cells."""


Digest: TypeAlias = tuple[Span, str]
"""The SHA-1 of a span's bytes. Each uneven cell counts with its length and a colon before it."""


class Condition(NamedTuple):
    """That a span still has a digest."""

    span: Span
    digest: str
    clock: int
    """A count of writes at which it is known to have had it."""


class Cursor(NamedTuple):
    """What a write does to the count of rows that have been appended."""

    appended: int = 0
    """Add so many. The write's places count from the old number, around `capacity`."""
    capacity: int = 0
    written: int | None = None
    """Set it."""


class Changed(Exception):  # noqa: N818
    """The header is not the one that a request was made for. Its arguments: token and header."""


class Outdated(Exception):  # noqa: N818
    """A condition of a write does not hold."""


_threads = threading.local()


class Server:
    """A store's hash. It never repeats a request, as the first may have been carried out."""

    def __init__(self, address: Address) -> None:
        if not isinstance(address.name, str) or not address.name:
            raise TypeError("a store's name is a string that is not empty")
        if "://" in address.name:  # it is not shown, as it may hold a password
            raise ValueError("the store's name is a URL; give the name first, and then url=")
        if not isinstance(address.timeout, (int, float)) or not 0 < address.timeout < math.inf:
            raise ValueError(
                f"timeout is a number of seconds above 0, not {brief(address.timeout)}"
            )
        self.address, self.written = address, 0
        self.seen: tuple[int, bytes] = (0, b"")
        """The highest count of writes that this has seen, and who made the last of them."""
        self._writer = (0, "")
        self._key = f"{address.prefix}:{address.name}"
        self._client = Client(address)
        self.title = f"store {address.name!r} at {self._client.where}"

    @property
    def since_writing(self) -> list[Any]:
        """A list for notes, which this thread's next write to the store empties."""
        return vars(_threads).setdefault(self.title, [])  # type: ignore[no-any-return]

    def error(self, cause: str) -> StoreError:
        """An error about this store."""
        return StoreError(f"{self.title}: {cause}")

    @contextlib.contextmanager
    def _explain(self, writing: bool = False) -> Iterator[None]:
        try:
            yield
            return
        except self._client.failures as error:
            kind, text = type(error).__name__, self._client.without_secrets(str(error))
        if kind == "OutOfMemoryError" or "maxmemory" in text:
            cause = "the server is out of memory, and nothing was written"
        elif text.startswith("WRONGTYPE"):
            raise self.error(_TROUBLES[b"foreign"])
        elif kind in ("ConnectionError", "TimeoutError", "OSError"):
            cause = f"the server is down, or did not answer within {self.address.timeout:g} s"
            cause += "; the write was made whole or not at all" * writing
        else:
            cause = "the server refused"
        raise self.error(f"{cause} ({text})")  # out here, it does not keep the client's error

    def _run(self, script: str, token: bytes, arguments: list[Any], key: str | None) -> list[Any]:
        """The count of writes, that of rows, and whatever else a script gives."""
        seen = (0, b"") if key else self.seen
        with self._explain(script == "write"):
            status, *reply = self._client.run(script, [key or self._key], token, *seen, *arguments)
        if status in _TROUBLES:
            raise self.error(_TROUBLES[status])
        if status != b"ok":
            raise Changed(*reply) if status == b"changed" else Outdated
        clock, last, written, *rest = reply
        self.seen, self.written = max(self.seen, (int(clock), last)), int(written)
        return [int(clock), int(written), *rest]

    def read(self, token: bytes, spans: Sequence[Span]) -> tuple[int, list[Any]]:
        """The count of writes, and for each span its bytes, or if it is uneven a list of them."""
        arguments = [argument for span in spans for argument in span.arguments()]
        clock, _, *answers = self._run("read", token, arguments, None)
        return clock, answers

    def write(
        self,
        token: bytes,
        writes: Sequence[CellWrite],
        cursor: Cursor,
        header: tuple[bytes, bytes] = (b"", b""),
        dropped: Sequence[tuple[str, int]] = (),
        conditions: Sequence[Condition] = (),
        draft: str | None = None,
    ) -> int:
        """Write cells, a token and header, and drop prefixes. Gives the old count of rows."""
        vars(_threads).pop(self.title, None)
        if (writer := self._writer)[0] != os.getpid():
            writer = self._writer = os.getpid(), f"by:{secrets.token_hex(8)}"
        written = "" if cursor.written is None else cursor.written
        arguments: list[Any] = [writer[1], *cursor[:2], written]
        arguments += [*header, " ".join([f"{prefix} {count}" for prefix, count in dropped])]
        arguments.append(len(conditions))
        for span, digest, clock in conditions:
            arguments += [*span.arguments(), clock, digest]
        for span, data, per_row, lengths in writes:
            arguments += [*span.arguments(), per_row, " ".join(map(str, lengths)), data]
        try:
            return int(self._run("write", token, arguments, draft)[1])
        except (StoreError, KeyboardInterrupt):
            self._writer = (0, "")  # others may know of a write under this name, and this does not
            raise

    def create(
        self, token: bytes, header: bytes, parts: Iterator[list[CellWrite]], ok: bool
    ) -> None:
        """Upload beside the store's key, then take that. With `ok`, it may be another store's."""
        run = self._client.run
        draft = self._client.beside(self._key, f"draft-{secrets.token_hex(8)}")
        try:
            with self._explain():
                outcome = run("begin", [draft, self._key], int(ok), token, header, _DRAFT_SECONDS)
                if outcome == b"ok":
                    for writes in parts:
                        self.write(token, writes, Cursor(), draft=draft)
                        run("keep", [draft], _DRAFT_SECONDS)
                    outcome = run("publish", [draft, self._key], int(ok))
        except BaseException as error:
            if "is down" not in str(error):  # which would take the timeout again
                with contextlib.suppress(*self._client.failures):
                    run("delete", [draft])
            raise
        if outcome != b"ok":
            with self._explain():
                run("delete", [draft])
            if outcome == b"exists":
                raise FileExistsError(f"the {self.title} exists; pass existsok=True to replace it")
            raise self.error(_TROUBLES[outcome])

    def disconnect(self) -> None:
        """Until the next request."""
        self._client.disconnect()

    def delete(self) -> None:
        """Remove the store."""
        with self._explain(writing=True):
            self._client.run("delete", [self._key])
