"""One hash on a Redis server. Each read and each write is one script, and so is atomic.

This module knows only bytes. docs/store.md describes the layout.
"""

from __future__ import annotations

import contextlib
import math
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple
from urllib.parse import unquote, urlsplit

from ..._errors import StoreError, brief, missing_extra

UNEVEN: Final = -1
"""In place of a span's end: whole cells, of any lengths."""

_DRAFT_SECONDS = 3600  # after which the server removes what a killed upload has left

_OPENING = """
local key = KEYS[1]
local token, clock, written = unpack(redis.call('HMGET', key, 'token', 'clock', 'written'))
if not token then return {'missing'} end
if token ~= ARGV[1] then return {'changed', clock, token, redis.call('HGET', key, 'header')} end
if tonumber(clock) < tonumber(ARGV[2]) then return {'behind'} end
"""

_READ = """
local reply = {'ok', clock, written}
for at = 3, #ARGV, 5 do
  local start, stop, width = tonumber(ARGV[at + 1]), tonumber(ARGV[at + 2]), tonumber(ARGV[at + 3])
  local names, cells, zeros = {}, {}, nil
  for place in string.gmatch(ARGV[at + 4], '%d+') do names[#names + 1] = ARGV[at] .. place end
  for first = 1, #names, 1000 do
    local found = redis.call('HMGET', key, unpack(names, first, math.min(first + 999, #names)))
    for n, cell in ipairs(found) do
      if stop < 0 then cell = cell or ''
      elseif not cell then zeros = zeros or string.rep('\\0', stop - start); cell = zeros
      elseif #cell ~= width then return {'damaged', names[first + n - 1]}
      elseif stop - start < width then cell = string.sub(cell, start + 1, stop) end
      cells[first + n - 1] = cell
    end
  end
  reply[#reply + 1] = stop < 0 and cells or table.concat(cells)
end
return reply
"""

# A server that is out of memory refuses a script's first write or none, so that one comes first.
_WRITE = """
clock = redis.call('HINCRBY', key, 'clock', 1)
local appended, capacity = tonumber(ARGV[3]), tonumber(ARGV[4])
if appended > 0 then redis.call('HINCRBY', key, 'written', ARGV[3]) end
if ARGV[5] ~= '' then redis.call('HSET', key, 'written', ARGV[5]) end
if ARGV[6] ~= '' then redis.call('HSET', key, 'token', ARGV[6], 'header', ARGV[7]) end
for prefix, count in string.gmatch(ARGV[8], '(%S+) (%d+)') do
  for place = 0, count - 1 do redis.call('HDEL', key, prefix .. string.format('%d', place)) end
end
for at = 9, #ARGV, 8 do
  local start, stop, width = tonumber(ARGV[at + 1]), tonumber(ARGV[at + 2]), tonumber(ARGV[at + 3])
  local per_row, data, used = tonumber(ARGV[at + 5]), ARGV[at + 7], 0
  local lengths = string.gmatch(ARGV[at + 6], '%d+')
  for place in string.gmatch(ARGV[at + 4], '%d+') do
    if appended > 0 then
      place = string.format('%d', (place + written % capacity * per_row) % (capacity * per_row))
    end
    local size = stop < 0 and tonumber(lengths()) or stop - start
    local name, cell = ARGV[at] .. place, string.sub(data, used + 1, used + size)
    used = used + size
    if stop >= 0 and size < width then
      local old = redis.call('HGET', key, name) or string.rep('\\0', width)
      cell = string.sub(old, 1, start) .. cell .. string.sub(old, stop + 1)
    end
    redis.call('HSET', key, name, cell)
  end
end
return {'ok', clock, written}
"""

_PUBLISH = """
if redis.call('EXISTS', KEYS[1]) == 0 then return 'missing' end
if redis.call('EXISTS', KEYS[2]) == 1 then
  if ARGV[1] ~= '1' then return 'exists' end
  if redis.pcall('HEXISTS', KEYS[2], 'token') ~= 1 then return 'foreign' end
end
redis.call('RENAME', KEYS[1], KEYS[2])
redis.call('PERSIST', KEYS[2])
return 'ok'
"""

_SCRIPTS = {"read": _OPENING + _READ, "write": _OPENING + _WRITE, "publish": _PUBLISH}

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


class Cells(NamedTuple):
    """What to write in a span."""

    span: Span
    data: bytes
    per_row: int = 1
    """How many cells of this prefix each row of the outermost record has."""
    lengths: Sequence[int] = ()
    """Of uneven cells."""


class Cursor(NamedTuple):
    """What a write does to the count of rows that have been appended."""

    appended: int = 0
    """Add so many. The write's places count from the old number, around `capacity`."""
    capacity: int = 0
    written: int | None = None
    """Set it."""


class Changed(Exception):  # noqa: N818
    """The header is not the one that a request was made for. Its arguments: token and header."""


class Address(NamedTuple):
    """All that is needed to reach a store. It may hold a password."""

    name: str
    url: str | None
    prefix: str
    timeout: float
    options: dict[str, Any]

    def __repr__(self) -> str:
        return f"<the address of {self.name!r}>"


class Server:
    """A store's hash. It never repeats a request, as the first may have been carried out."""

    def __init__(self, address: Address) -> None:
        if not isinstance(address.name, str) or not address.name:
            raise TypeError(f"a store's name is a string, not {brief(address.name)}")
        if "://" in address.name:  # it is not shown, as it may hold a password
            raise ValueError("the store's name is a URL; give the name first, and then url=")
        if not isinstance(address.timeout, (int, float)) or not 0 < address.timeout < math.inf:
            raise ValueError(
                f"timeout is a number of seconds above 0, not {brief(address.timeout)}"
            )
        self.address, self.clock, self.written = address, 0, 0
        self._key = f"{address.prefix}:{address.name}"
        self._client, self._failures = _connected(address)
        options = self._client.connection_pool.connection_kwargs
        options["decode_responses"] = False  # whatever the URL says
        host = options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}"
        self.title = f"store {address.name!r} at {host}"
        quoted = urlsplit(address.url or "").password
        self._secrets = [
            s for s in (quoted, quoted and unquote(quoted), options.get("password")) if s
        ]
        self._scripts = {name: self._client.register_script(s) for name, s in _SCRIPTS.items()}

    def error(self, cause: str) -> StoreError:
        """An error about this store."""
        return StoreError(f"{self.title}: {cause}")

    @contextlib.contextmanager
    def _explaining(self, writing: bool = False) -> Iterator[None]:
        try:
            yield
            return
        except self._failures as error:
            kind, text = type(error).__name__, str(error)
        for secret in self._secrets:
            text = text.replace(secret if isinstance(secret, str) else repr(secret)[2:-1], "***")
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
        clock = 0 if key else self.clock
        with self._explaining(script == "write"):
            status, *reply = self._scripts[script]([key or self._key], [token, clock, *arguments])
        if status in _TROUBLES:
            raise self.error(_TROUBLES[status])
        self.clock = max(self.clock, int(reply[0]))
        if status == b"changed":
            raise Changed(*reply[1:])
        self.written = int(reply[1])
        return list(reply[1:])

    def read(self, token: bytes, spans: Sequence[Span]) -> list[Any]:
        """For each span its bytes end to end, or if it is uneven a list of them."""
        return self._run("read", token, [a for span in spans for a in span.arguments()], None)[1:]

    def write(
        self,
        token: bytes,
        writes: Sequence[Cells],
        cursor: Cursor,
        header: tuple[bytes, bytes] = (b"", b""),
        dropped: Sequence[tuple[str, int]] = (),
        draft: str | None = None,
    ) -> int:
        """Write cells, a token and header, and drop prefixes. Gives the old count of rows."""
        arguments = [*cursor[:2], "" if cursor.written is None else cursor.written, *header]
        arguments.append(" ".join([f"{prefix} {count}" for prefix, count in dropped]))
        for span, data, per_row, lengths in writes:
            arguments += [*span.arguments(), per_row, " ".join(map(str, lengths)), data]
        return int(self._run("write", token, arguments, draft)[0])

    def create(self, token: bytes, header: bytes, parts: Iterator[list[Cells]], ok: bool) -> None:
        """Upload beside the store's key, then take that. With `ok`, it may be another store's."""
        draft = f"{self._key}:draft-{secrets.token_hex(8)}"
        try:
            with self._explaining():
                outcome = b"exists" if not ok and self._client.exists(self._key) else b""
                if not outcome:
                    fields = {"token": token, "header": header, "clock": 0, "written": 0}
                    start = self._client.pipeline().hset(draft, mapping=fields)
                    start.expire(draft, _DRAFT_SECONDS).execute()
                    for writes in parts:
                        self.write(token, writes, Cursor(), draft=draft)
                        self._client.expire(draft, _DRAFT_SECONDS)
                    outcome = self._scripts["publish"]([draft, self._key], [int(ok)])
        except BaseException as error:
            if "is down" not in str(error):  # which would take the timeout again
                with contextlib.suppress(*self._failures):
                    self._client.unlink(draft)
            raise
        if outcome != b"ok":
            with self._explaining():
                self._client.unlink(draft)
            if outcome == b"exists":
                raise FileExistsError(f"the {self.title} exists; pass existsok=True to replace it")
            raise self.error(_TROUBLES[outcome])

    def delete(self) -> None:
        """Remove the store."""
        with self._explaining(writing=True):
            self._client.unlink(self._key)


def _connected(address: Address) -> tuple[Any, tuple[type[Exception], ...]]:
    """A client, and the errors that it raises."""
    try:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry
    except ImportError as error:
        raise missing_extra("redis", error) from None
    options: dict[str, Any] = dict.fromkeys(
        ["socket_timeout", "socket_connect_timeout"], address.timeout
    )
    options |= address.options | {"retry": Retry(NoBackoff(), 0), "decode_responses": False}
    failures = (redis.RedisError, OSError)
    if address.url is None:
        return redis.Redis(**options), failures
    with contextlib.suppress(ValueError, AttributeError):  # whose text may have part of a password
        parts = urlsplit(address.url)
        if "@" not in parts.path + parts.query + parts.fragment or parts.scheme == "unix":
            return redis.Redis.from_url(address.url, **options), failures
    raise ValueError(
        "the store's url is not like redis://[:password@]host[:port][/db], rediss:// or unix://. "
        "Percent-encode the password, or pass password="
    )
