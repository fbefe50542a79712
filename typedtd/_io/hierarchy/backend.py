"""What differs between the libraries. An item is one of a library's groups or arrays."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar, TypeAlias

from numpy.typing import NDArray

from ..._base.errors import FileFormatError
from ..damage import Damage
from ..remote import Remote, is_from_store
from .planning import Item

Key: TypeAlias = tuple[Any, ...]
"""Slices for an array's first dimensions, with rising positions in place of one at most."""

Action: TypeAlias = Callable[[], object]


class Backend:
    """It has no state. A location is a path, or whatever else the library opens."""

    forbidden: ClassVar[re.Pattern[str]]
    """Finds what a name cannot have."""
    keeps_order: ClassVar[bool]
    """Whether a group lists its items in the order that they were made in."""
    is_directory: ClassVar[bool]
    """Whether a file is a directory of files."""

    # Files

    def check_options(self, options: dict[str, Any]) -> None:
        """Refuse options for new arrays that would change their values."""
        raise NotImplementedError

    def write(self, location: Any, root: Item, options: dict[str, Any]) -> None:
        """Make a file, in place of any that is there."""
        raise NotImplementedError

    def exists(self, location: Any) -> bool:
        """Whether there is a file."""
        raise NotImplementedError

    def open(self, location: Any, writable: bool, is_guest: bool = False) -> Any:
        """The root group. A guest reads a file that another process may have open for writing."""
        raise NotImplementedError

    def locate(self, group: Any) -> tuple[Any, str, bool]:
        """An open group's file, its path in that, and whether it can be written."""
        raise NotImplementedError

    def is_shared(self, location: Any) -> bool:
        """Whether another process can open it."""
        return isinstance(location, (str, Remote))

    def is_open(self, group: Any) -> bool:
        """False once its file has been closed."""
        return True

    def flush(self, group: Any, restructured: bool) -> None:
        """Let others see what has been written. `restructured`: more than values has changed."""
        raise NotImplementedError

    def close(self, group: Any) -> None:
        """Close the file that `open` gave."""
        raise NotImplementedError

    # Reading

    def names(self, group: Any) -> list[str]:
        """Those of a group's items."""
        raise NotImplementedError

    def child(self, group: Any, name: str) -> Any:
        """An item in a group. No other file is opened for it, and no code is run."""
        raise NotImplementedError

    def is_group(self, item: Any) -> bool:
        """Whether an item holds others."""
        raise NotImplementedError

    def is_array(self, item: Any) -> bool:
        """Whether an item holds data."""
        raise NotImplementedError

    def identity(self, group: Any) -> Any:
        """Equal for two links to one group."""
        raise NotImplementedError

    def attribute(self, item: Any, name: str) -> Any:
        """As Python numbers, strings, lists and dicts. Raises TypeError if it has no such form."""
        raise NotImplementedError

    def get(self, array: Any, key: Key) -> NDArray[Any]:
        """A part of an array."""
        raise NotImplementedError

    # Writing

    def set(self, array: Any, key: Key, data: NDArray[Any]) -> None:
        """Write a part of an array."""
        raise NotImplementedError

    def annotate(self, item: Any, note: dict[str, Any]) -> None:
        """Give an item our note."""
        raise NotImplementedError

    def add(self, group: Any, name: str, item: Item, options: dict[str, Any]) -> None:
        """Make an item, with all that is in it."""
        raise NotImplementedError

    def set_aside(self, group: Any, name: str) -> tuple[Action, Action]:
        """Take an item out of a group. The first result puts it back, and the second drops it."""
        raise NotImplementedError

    def name_for(self, key: str, taken: Collection[str]) -> str:
        """The key itself wherever the format allows it."""
        if not self.forbidden.search(key):
            return key
        name = re.sub(r"[/\\\0%._]", lambda match: f"%{ord(match[0]):02X}", key) or "%"
        while name in taken:
            name += "%"
        return name

    def named(self, items: dict[str, Item]) -> Iterator[tuple[str, Item]]:
        """A new group's items by name."""
        for key, item in items.items():
            name = self.name_for(key, items)
            yield name, item if name == key else item.keyed(key)


@contextlib.contextmanager
def blaming(source: str, name: str = "") -> Iterator[None]:
    """Name the file and the item. The libraries report damage with many built-in exceptions."""
    try:
        yield
    except FileFormatError:
        raise
    except (Damage, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        if is_from_store(error):
            raise
        raise FileFormatError(f"{source}: {name and name + ': '}{error}") from None
