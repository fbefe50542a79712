"""Reaching the server that has a key, which in a cluster may not be the one that was named."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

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
    """Runs scripts. It repeats only a request that a node has sent on, and so has not run."""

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
                self._node = self._node_in(moved)
            except self._errors.AskError as moving:  # only this key has reached the other node
                with self._node_in(moving) as node:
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

    def _node_in(self, redirection: Any) -> Any:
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
