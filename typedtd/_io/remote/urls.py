"""The parts of a URL, and which of them are secret."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

CACHES = ("simplecache", "filecache", "blockcache", "cached")
WEB = ("http", "https")
BUCKETS = ("s3", "s3a", "gs", "gcs")
"""Their URLs start with a bucket, which has neither a port nor a login."""

# A password may hold an unescaped slash or "@". Digits before a slash are a port.
_LOGIN = re.compile(r"[^/:?]*:(?:[^/?]*@|[^@]*@(?:[^/?]*@)?)")
_PORT = re.compile(r"[^/:?]*:\d*(?:[/?]|$)")
_TOKEN = re.compile(r"[^/?]*@")
# Elsewhere than on the web, a question mark may be part of a name or a pattern.
_QUERY = re.compile(r"\?[\w.%-]+=")


class Link(NamedTuple):
    """One URL of a chain."""

    scheme: str
    login: str
    path: str
    """It starts with the host or the bucket."""
    query: str

    @classmethod
    def parse(cls, text: str) -> Link:
        """A bare word is a scheme, as in `simplecache::`, and anything else a local path."""
        scheme, found, rest = text.partition("://")
        if not found:
            return cls(text, "", "", "") if text.isalnum() else cls("file", "", text, "")
        is_web = (scheme := scheme.lower()) in WEB
        has_port = scheme not in BUCKETS and _PORT.match(rest)
        match = (not has_port and _LOGIN.match(rest)) or (is_web and _TOKEN.match(rest))
        login = match[0] if match else ""
        rest = rest[len(login) :]
        query = re.search(r"[?#]", rest) if is_web else _QUERY.search(rest)
        end = query.start() if query else len(rest)
        return cls(scheme, login, rest[:end], rest[end:])

    def spelled(self) -> str:
        """With its secrets."""
        return f"{self.scheme}://{self.login}{self.path}{self.query}"

    def __str__(self) -> str:
        return self.scheme if self.scheme in CACHES else f"{self.scheme}://{self.path}"

    def __repr__(self) -> str:
        return str(self)

    def secrets(self) -> list[str]:
        """Each way in which an error might repeat a part of its login or its query."""
        login, query = self.login[:-1], self.query[1:]
        values = [pair.partition("=")[2] for pair in query.split("&")]
        values += re.split(r"[/:@?#]", login)  # a driver may cut the login at any of these
        # A value such as "1" is no secret, and hiding it would garble a message.
        parts = [login, *login.split(":", 1), query, *[each for each in values if len(each) > 5]]
        return [form for part in parts for form in (part, unquote(part), quote(part, safe=""))]


def links_of(url: str) -> tuple[Link, ...]:
    """The links of a chain, outermost first."""
    return tuple(map(Link.parse, re.split(r"::(?![\da-fA-F:]*\])", url)))


def without_secrets(text: str) -> str:
    """A text with no login and no query in any of its URLs."""
    return re.sub(
        r"[A-Za-z][\w+.-]+://(?:(?!::)[^\s'\"])+", lambda url: str(Link.parse(url[0])), text
    )
