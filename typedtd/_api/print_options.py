"""The choice of what a record's repr shows."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any, Literal, TypedDict, TypeVar

from typing_extensions import Self, Unpack

from .._base.errors import suggest

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Details(TypedDict, total=False):
    """What only the long form shows, so that naming one of them chooses that form."""

    show_is_shared: bool
    show_shape: bool
    show_field_device: bool
    show_field_is_shared: bool
    show_grad: bool
    show_is_contiguous: bool
    show_is_view: bool
    show_storage_size: bool
    plain: bool
    """Show statistics of each tensor, which reads its values."""


class PrintOptions(_Details, total=False):
    """The keywords of `set_printoptions`."""

    compact: bool
    """False gives the long form, which is laid out as tensordict's is."""
    show_batch_size: bool
    show_device: bool
    show_dtype: bool
    sort_keys: Literal["insertion", "alphabetical"] | Callable[[str], Any]
    html: bool
    """Whether notebooks get a table."""


_VERBOSE = "show_device show_dtype show_is_shared show_field_device show_field_is_shared".split()  # noqa: SIM905

options: dict[str, Any] = {
    **dict.fromkeys(PrintOptions.__annotations__, False),
    **dict.fromkeys([*_VERBOSE, "show_batch_size", "show_shape", "compact", "html"], True),
    "sort_keys": "insertion",
}
"""Those in force."""


class set_printoptions(ContextDecorator):  # noqa: N801
    """Choose what reprs show: from now on, in a `with` statement, or in a decorated function.

    `verbose=False` hides devices, dtypes and sharing, apart from those that are asked for by name.
    """

    def __init__(self, *, verbose: bool = True, **chosen: Unpack[PrintOptions]) -> None:
        for name in chosen.keys() - options.keys():
            raise TypeError(f"there is no print option {name!r}. {suggest(name, options)}")
        order = chosen.get("sort_keys", "insertion")
        if not callable(order) and order not in ("insertion", "alphabetical"):
            raise ValueError("sort_keys is 'insertion', 'alphabetical' or a function of a key")
        self._chosen: dict[str, Any] = {} if verbose else dict.fromkeys(_VERBOSE, False)
        if chosen.keys() & _Details.__annotations__.keys():
            self._chosen["compact"] = False
        self._chosen.update(chosen)
        self._before: list[dict[str, Any]] = []
        self._is_fresh = False
        self.__enter__()
        self._is_fresh = True  # a `with` statement takes over what has just been set

    def set(self) -> None:
        """Put the options in force from now on."""
        options.update(self._chosen)

    def clone(self) -> Self:
        """The same choices, for another `with` statement or function."""
        twin = copy.copy(self)
        twin._before = self._before[-1:] if self._is_fresh else []
        return twin

    def __enter__(self) -> Self:
        if not self._is_fresh:
            self._before.append(dict(options))
        self._is_fresh = False
        self.set()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_fresh = False
        options.update(self._before.pop())

    def __call__(self, func: _Function) -> _Function:
        """Keep the options in force only while a function runs."""
        if self._is_fresh:
            self.__exit__()
        return super().__call__(func)


def get_printoptions() -> dict[str, Any]:
    """A copy of the options that are in force."""
    return dict(options)
