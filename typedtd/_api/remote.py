"""What the public classes of records in a file or on a server have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._leaves import Join, Shape
from .collection import TensorDict


class Remote(TensorDict):
    """A plain record whose entries are elsewhere. What is read from it is a `TensorDict`."""

    __slots__ = ()

    _is_handle = True
    _dense_class = TensorDict

    @property
    def _kin(self) -> type[Any]:
        return TensorDict

    def _join(self, parts: Sequence[Any], op: Join, batches: Sequence[Shape]) -> Any:
        first = self._fetch_local()
        return first._join([first, *parts[1:]], op, batches)

    def _parts(self) -> dict[str, Any]:
        return super()._parts() | {"class": None}
