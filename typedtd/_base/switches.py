"""tensordict's global switches. typedtd has only the behaviour that each has by default."""

from __future__ import annotations

from contextlib import ContextDecorator
from typing import ClassVar

from typing_extensions import Self


class Switch(ContextDecorator):
    """Takes its default, in a `with` statement, as a decorator or by `set()`, and refuses the rest.

    The other value would change what every record means, in libraries that never asked for it too.
    """

    default: ClassVar[bool]
    legacy: ClassVar[str]
    """What to write in place of the other value."""

    def __init__(self, mode: bool) -> None:
        self.mode = mode

    def set(self) -> None:
        """Do nothing for the default, and raise `NotImplementedError` for the legacy value."""
        if bool(self.mode) is not self.default:
            raise NotImplementedError(
                f"{type(self).__name__}({self.mode}) asks for a legacy behaviour of tensordict, "
                f"which typedtd does not have. {self.legacy}"
            )

    def unset(self) -> None:
        """Do nothing, as `set` has changed nothing."""

    def clone(self) -> Self:
        """A switch of the same value."""
        return type(self)(self.mode)

    def __enter__(self) -> None:
        self.set()

    def __exit__(self, *exception: object) -> None:
        pass


class set_lazy_legacy(Switch):  # noqa: N801
    """Takes False: `stack` and the shape operations are never lazy."""

    default = False
    legacy = "Call lazy_stack() for a lazy stack"


class set_list_to_stack(Switch):  # noqa: N801
    """Takes True: a list that is given to a record holds a value for each row."""

    default = True
    legacy = "Call set_non_tensor(key, a_list) to store a list as one value"


class set_capture_non_tensor_stack(Switch):  # noqa: N801
    """Takes False: a stack of `NonTensorData` has a value for each row, even if all are equal."""

    default = False
    legacy = "Wrap a value that the whole batch shares in MetaData(...)"


def set_get_defaults_to_none(set_to_none: bool = True) -> None:
    """Takes True: `get` on a plain record gives None for a key that is not there."""
    if not set_to_none:
        raise NotImplementedError(
            "set_get_defaults_to_none(False) asks for a legacy behaviour of tensordict, which "
            "typedtd does not have. Write td[key] to get a KeyError for a missing key"
        )


def lazy_legacy(allow_none: bool = False) -> bool | None:
    """False; or with `allow_none`, None, as for a switch that was never set."""
    return None if allow_none else set_lazy_legacy.default


def list_to_stack(allow_none: bool = False) -> bool | None:
    """True; or with `allow_none`, None, as for a switch that was never set."""
    return None if allow_none else set_list_to_stack.default


def capture_non_tensor_stack(allow_none: bool = False) -> bool | None:
    """False; or with `allow_none`, None, as for a switch that was never set."""
    return None if allow_none else set_capture_non_tensor_stack.default


def get_defaults_to_none(set_to_none: bool = True) -> bool:
    """True. As in tensordict, the argument is not used."""
    return True
