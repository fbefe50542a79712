"""A value that holds within a `with` block, for each thread and task, and in compiled code."""

from __future__ import annotations

import threading
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling


@dataclass(eq=False)
class _Opening:
    """One entry into a block, outside compiled code."""

    block: Any
    thread: int | None
    """The only one that it is for, if it is local."""


class _Eager(ModuleType):
    """Dynamo cannot trace a context variable, but it reads and guards a module's attribute."""

    def __init__(self, name: str, attribute: str, default: Any) -> None:
        super().__init__(name)
        self.attribute, self.default = attribute, default
        self.inherited: ContextVar[tuple[_Opening, ...]] = ContextVar(name, default=())
        """The openings of this thread or asyncio task. A task starts with those of its maker."""
        self.open: list[_Opening] = []
        """Those of all threads and tasks."""

    def list_own(self) -> list[_Opening]:
        threads = None, threading.get_ident()
        return [o for o in self.inherited.get() if o in self.open and o.thread in threads]

    @property
    def value(self) -> Any:
        """That of the caller's own newest block, or else of the newest that is shared."""
        if not self.open:
            return self.default
        openings = self.list_own() or [each for each in self.open.copy() if each.thread is None]
        return getattr(openings[-1].block, self.attribute) if openings else self.default


class _Compiled(threading.local):
    """The blocks that compiled code has opened."""

    def __init__(self) -> None:
        self.blocks: tuple[Any, ...] = ()

    def release(self, block: Any) -> bool:
        """Close a block if it is open here."""
        blocks = self.blocks
        for at in reversed(range(len(blocks))):
            if blocks[at] is block:
                self.blocks = blocks[:at] + blocks[at + 1 :]
                return True
        return False


class Setting:
    """The open blocks of one kind. Each has its value at `attribute`, and a `thread_local` flag."""

    def __init__(self, name: str, attribute: str, default: Any) -> None:
        self._attribute = attribute
        self._eager, self._compiled = _Eager(name, attribute, default), _Compiled()
        self.was_set = False
        """Whether a block was ever opened, which is quicker to ask than `read`."""

    def read(self) -> Any:
        """The value here and now."""
        blocks = self._compiled.blocks
        return getattr(blocks[-1], self._attribute) if blocks else self._eager.value

    def enter(self, block: Any) -> None:
        """Open a block."""
        self.was_set = True
        if is_dynamo_compiling() or self._compiled.blocks:
            self._compiled.blocks = (*self._compiled.blocks, block)
            return
        outer = self._eager.list_own()
        is_local = block.thread_local or any([each.thread is not None for each in outer])
        opening = _Opening(block, threading.get_ident() if is_local else None)
        self._eager.inherited.set((*outer, opening))
        self._eager.open.append(opening)

    def leave(self, block: Any) -> None:
        """Close it."""
        if self._compiled.release(block):
            return
        # A generator may leave its block in another thread or task than it entered it in.
        eager = self._eager
        if openings := [each for each in (*eager.open, *eager.list_own()) if each.block is block]:
            eager.open.remove(openings[-1])
