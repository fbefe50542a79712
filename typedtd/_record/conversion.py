"""Copies and pickles."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._leaves import Entry, Leaf, Tree
from .._leaves.dense import visible
from .._schema import Intake
from .locking import Locking

if TYPE_CHECKING:
    from .collection import TensorDict


class Conversion(Locking):
    """None of these methods runs `__post_init__` again."""

    __slots__ = ()
    _kind = "record"

    def clone(self, recurse: bool = True) -> Self:
        """A copy of every tensor; without `recurse`, the same as `copy()`. Metadata is shared."""
        return self._map(torch.clone) if recurse else self.__copy__()

    def copy(self) -> Self:
        """New records, nested ones too, around the same tensors."""
        return self.__copy__()

    def __copy__(self) -> Self:
        return self._copy()  # type: ignore[no-any-return]

    def contiguous(self) -> Self:
        """An ordinary record of contiguous tensors. Those that already are, are not copied."""
        return self._densified(torch.strided)._map(Tensor.contiguous)  # type: ignore[no-any-return]

    def densify(self, layout: torch.layout = torch.strided) -> Self:
        """The record with its lazy stacks, at any depth, stacked.

        With `torch.jagged`, what differs in length between the members becomes ragged: a batch
        dimension, or a field of a record that is then plain.
        """
        return self._densified(layout)  # type: ignore[no-any-return]

    def to_tensordict(self) -> TensorDict:
        """A copy of every tensor, in plain records."""
        return self._densified(torch.strided)._map(torch.clone)._copy(plain=True)  # type: ignore[no-any-return]

    def _parts(self) -> dict[str, Any]:
        fields = self._schema.fields if self._schema else {}
        return {
            "class": None if type(self) is self._plain else type(self),
            "entries": {k: e if isinstance(e, Leaf) else visible(e) for k, e in self._data.items()},
            "batch": self._batch,
            "names": self._names,
            "device": self._device,
            "locked": bool(self._traits and self._traits.locked),
            "riders": [key for key in self._data if key not in fields] if self._schema else [],
            "unset": [key for key in fields if key not in self._data],
            "version": self._schema.version if self._schema else 0,
        }

    @classmethod
    def _from_parts(cls, parts: dict[str, Any]) -> Entry:
        options = {name: parts[name] for name in ("riders", "unset", "version")}
        tree = Tree(parts["entries"], parts["batch"], parts["names"], **options)
        record = (parts["class"] or cls._plain)._adopt(tree, tree._batch, Intake())
        device = parts["device"]
        if device is not None:
            # torch.load(map_location=...) may have put the tensors elsewhere.
            found = {payload.device for payload in record._tensors()} or {device}
            record._change_traits(device=found.pop() if len(found) == 1 else None)
        if parts["locked"]:
            record._lock()
        return record
