"""Copies, devices, dtypes, dicts and pickles."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._dtypes import dtype_name
from .._errors import Fault, ValidationError, brief, under
from .._leaves import Entry, Leaf, Tree, as_leaf
from .._leaves.dense import visible
from .._schema import Intake
from .core import Device, new, to_device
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

    def detach(self) -> Self:
        """The same tensors, without their autograd history."""
        return self._aliased(torch.detach)

    def pin_memory(self) -> Self:
        """A copy in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        return self._map(Tensor.pin_memory)

    def to(
        self,
        *args: Device | torch.dtype | Tensor,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> Self:
        """The record on a device, in a dtype, or both; a tensor stands for its own.

        A plain record casts every tensor. A typed one casts the floating fields that admit the
        dtype and leaves the rest, and raises if it has floating fields and none admits it.
        """
        for arg in args:
            if isinstance(arg, Tensor):
                device, dtype = arg.device, arg.dtype
            elif isinstance(arg, torch.dtype):
                dtype = arg
            elif isinstance(arg, (torch.device, str, int)) and not isinstance(arg, bool):
                device = arg
            else:
                raise TypeError(f"to() takes a device, a dtype or a tensor, not {brief(arg)}")
        record = self if device is None else self._on(device, non_blocking)
        if dtype is None:
            return record
        record, cast, refused = record._cast(dtype, False)
        if refused and not cast:
            raise ValidationError(refused, type(self).__name__)
        return record

    def cpu(self) -> Self:
        """The record on the CPU."""
        return self._on("cpu", False)

    def cuda(self, device: int | None = None) -> Self:
        """The record on a CUDA device."""
        return self._on("cuda" if device is None else f"cuda:{device}", False)

    def _on(self, device: Device, non_blocking: bool) -> Self:
        device = to_device(device)
        if device == self._device and type(self._data) is dict:
            return self
        return self._moved(device, non_blocking)

    def _cast(self, dtype: torch.dtype, in_typed: bool) -> tuple[Self, int, list[Fault]]:
        """The result, how many fields were cast, and the floating fields that refused."""
        in_typed = in_typed or self._schema is not None
        fields = {} if self._schema is None else self._schema.fields
        data, cast = {}, 0
        refused: list[Fault] = []
        for key, entry in self._data.items():
            leaf = as_leaf(entry)
            if isinstance(leaf, Conversion):
                data[key], count, faults = leaf._cast(dtype, in_typed)
                cast, refused = cast + count, refused + under(key, faults)
                continue
            payload = leaf._payload()
            casts = payload is not None and (payload.is_floating_point() or not in_typed)
            if casts and key in fields and not fields[key].spec.admits_dtype(dtype):
                hint = "Declare it Floating to let it be cast" * dtype.is_floating_point
                refused.append(Fault((key,), fields[key].spec.describe(), dtype_name(dtype), hint))
                casts = False
            data[key] = leaf._map(lambda tensor: tensor.to(dtype)) if casts else entry
            cast += casts
        record = new(type(self), data, self._batch, self._derived_traits())
        return record._rechecked(), cast, refused

    def to_dict(self) -> dict[str, Any]:
        """Nested dicts of the same tensors. Metadata is its value, and per-row values are lists."""
        return self._export()

    def _export(self) -> dict[str, Any]:
        return {key: as_leaf(entry)._export() for key, entry in self._data.items()}

    def to_tensordict(self) -> TensorDict:
        """A copy of every tensor, in plain records."""
        return self._map(torch.clone)._copy(plain=True)  # type: ignore[no-any-return]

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
