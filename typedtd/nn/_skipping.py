"""Leaving out a module whose outputs a record has already."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar, cast

from typing_extensions import Self

from .._base.errors import mismatch
from .._base.keys import NestedKey, to_path
from .._record import Record
from ._access import IGNORED, has_unlisted_keys, overlaps, present, to_keys, write
from ._settings import Setting

_F = TypeVar("_F", bound=Callable[..., Any])

skipping = Setting("skip_existing", "mode", False)


def skip_existing() -> bool | list[NestedKey]:
    """What `set_skip_existing` has set; False outside its blocks."""
    mode: bool | list[NestedKey] = skipping.read()
    return mode


def is_skipped(module: Any, record: Any, reads: str = "in_keys", writes: str = "out_keys") -> bool:
    """Whether a module is to be left out. It lists its keys in the two named attributes."""
    mode = skipping.read()
    if not mode or has_unlisted_keys(module):
        return False
    keys = [key for key in getattr(module, writes) if key != IGNORED]
    inputs = getattr(module, reads)
    return bool(keys) and all(
        [
            (mode is True or key in mode)
            and record._has(to_path(key))
            and not overlaps(key, inputs)
            for key in keys
        ]
    )


def pass_on(record: Any, keys: Sequence[NestedKey], out: Any) -> Any:
    """The result of a module that is left out: its input, or `out` with the outputs in that."""
    return record if out is None else write(out, present(record, keys))


class set_skip_existing:  # noqa: N801
    """Within a `with` block, a module does not run on a record that has all of its out keys.

    It does run if it reads one of them, or if it does not list what it writes. As a decorator, this
    gives your own `forward(self, record)` that check. Threads and tasks are as for
    `set_interaction_type`.

    Args:
        mode: Whether to skip, or a list of the only keys whose modules may be skipped. In a
            decorator, None follows the block that the caller has opened.
        in_key_attr: For a decorator, the attribute that lists the keys that the method reads.
        out_key_attr: The same, for those that it writes.
        thread_local: Leave other threads and tasks as they are.
    """

    def __init__(
        self,
        mode: bool | Sequence[NestedKey] | None = True,
        in_key_attr: str = "in_keys",
        out_key_attr: str = "out_keys",
        *,
        thread_local: bool = False,
    ) -> None:
        self.mode: bool | list[NestedKey] | None = (
            mode if mode is None or isinstance(mode, bool) else to_keys(mode, "mode")
        )
        self.in_key_attr: str = in_key_attr
        self.out_key_attr: str = out_key_attr
        self.thread_local: bool = thread_local

    def clone(self) -> Self:
        """Another of the same setting."""
        attributes = self.in_key_attr, self.out_key_attr
        return type(self)(self.mode, *attributes, thread_local=self.thread_local)

    def __enter__(self) -> None:
        if self.mode is None:
            raise mismatch("True, False or a list of keys", "None", "That is only for a decorator")
        skipping.enter(self)

    def __exit__(self, *exception: object) -> None:
        skipping.leave(self)

    def __call__(self, function: _F) -> _F:
        reads, writes = self.in_key_attr, self.out_key_attr

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            record = args[1] if len(args) > 1 else kwargs.get("tensordict")
            is_method = bool(args) and hasattr(args[0], writes) and isinstance(record, Record)
            with nullcontext() if self.mode is None else self:
                if is_method and is_skipped(args[0], record, reads, writes):
                    return pass_on(record, getattr(args[0], writes), kwargs.get("tensordict_out"))
                return function(*args, **kwargs)

        return cast("_F", wrapper)
