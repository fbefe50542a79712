"""Damage in a file, and parsing JSON that may be junk of any size."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from .._base.errors import FileFormatError, brief
from .._base.keys import MAX_DEPTH
from .._leaves import Shape
from .._values import json

LARGE = 1 << 20
"""Bytes. Parsing takes up to 30 times a text's size, so a longer one is not parsed blindly."""

_ITEM_LIMITS = (1 << 9, 1 << 16)  # characters: the usual, and the most
_SPACE = re.compile(r"[ \t\r\n]*")


class Damage(Exception):  # noqa: N818
    """Becomes a FileFormatError once the file's name is known."""


@contextlib.contextmanager
def blaming(path: object) -> Iterator[None]:
    """Name a file in the damage that the block finds."""
    try:
        yield
    except Damage as damage:
        raise FileFormatError(f"{path}: {damage}") from None


def parse_json(text: str | bytes, what: str) -> Any:
    """JSON in which no key is repeated."""
    try:
        return json.load_header(text)
    except (RecursionError, ValueError) as error:
        raise _explained(error, what) from None


def _explained(error: Exception, what: str) -> Damage:
    if isinstance(error, RecursionError):
        return Damage(f"{what} nests more than {MAX_DEPTH} levels deep")
    if isinstance(error, json.RepeatedKey):
        return Damage(f"{what} has {error}")
    return Damage(f"{what} is not JSON ({error})")


def members(
    data: bytes, what: str, long: str, vet: Callable[[int, Any], object]
) -> Iterator[tuple[str, Any]]:
    """A JSON object's members, each parsed only when the one before has been accepted.

    All are small, except the one named `long`. If that is large, `vet` sees each of its items with
    its position, and may refuse it.
    """
    if len(data) <= LARGE:
        document = parse_json(data, what)
        if not isinstance(document, dict):
            raise Damage(f"{what} is not a JSON object")
        yield from document.items()
        return
    try:
        cursor = _JsonCursor(data.decode())
        if cursor.peek() != "{":
            raise Damage(f"{what} is not a JSON object")
        for key in cursor.keys():  # noqa: SIM118
            yield key, cursor.container(vet) if key == long else cursor.value()
        cursor.take("")
    except (RecursionError, ValueError) as error:
        raise _explained(error, what) from None


class _JsonCursor:
    """A place in a JSON text."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def peek(self) -> str:
        self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
        return self._text[self._at : self._at + 1]

    def take(self, *expected: str) -> str:
        if (found := self.peek()) not in expected:
            raise ValueError(f"it has {brief(found)} at character {self._at:,}")
        self._at += 1
        return found

    def value(self) -> Any:
        """A string of any length, or anything small."""
        if self.peek() == '"':
            value, self._at = json.load_at(self._text, self._at)
            return value
        for limit in _ITEM_LIMITS:
            with contextlib.suppress(json.JSONDecodeError):
                value, length = json.load_at(self._text[self._at : self._at + limit])
                self._at += length
                return value
        raise ValueError(f"the value at character {self._at:,} is malformed, or far too long")

    def _items(self, start: str, end: str) -> Iterator[int]:
        self.take(start)
        if self.peek() == end:
            self.take(end)
            return
        yield (count := 0)
        while self.take(",", end) == ",":
            yield (count := count + 1)

    def keys(self) -> Iterator[str]:
        """An object's keys. The caller reads the value of each."""
        seen = set()
        for _ in self._items("{", "}"):
            if self.peek() != '"':
                self.take('"')
            if (key := self.value()) in seen:
                raise json.RepeatedKey(key)
            seen.add(key)
            self.take(":")
            yield key

    def container(self, vet: Callable[[int, Any], object]) -> Any:
        """A list or an object of any number of items."""

        def item(at: int) -> Any:
            vet(at, value := self.value())
            return value

        if self.peek() == "{":
            return {key: item(at) for at, key in enumerate(self.keys())}
        return [item(at) for at in self._items("[", "]")] if self.peek() == "[" else self.value()


def parse_shape(value: Any, what: str, name: str | None = None) -> Shape:
    """A list of sizes that torch can make a tensor of. An error says `what` of `name` it is."""
    if not (
        isinstance(value, list)
        and len(value) <= MAX_DEPTH
        and all(type(size) is int and size >= 0 for size in value)
        and math.prod(size or 1 for size in value) < 2**59
    ):
        what = what if name is None else f"{what} of {brief(name)}"
        raise Damage(f"{what} is {brief(value)}, which is not a possible shape")
    return tuple(value)


def member_of(note: Any, name: str, kind: Any) -> Any:
    """A member of a JSON object, which must be of a type."""
    value = note.get(name) if isinstance(note, dict) else None
    if not isinstance(value, kind) or isinstance(value, bool):
        raise Damage(f"its header is damaged: {name!r} is {brief(value)}")
    return value
