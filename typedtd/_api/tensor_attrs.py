"""What `attrs` says of one tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from typing_extensions import Self

from .descriptions import ATTRIBUTES, check_attributes
from .tensorclass import TensorClass


class TensorAttrs(TensorClass):
    """A tensor's device, dtype and shape. `to` leaves as it is what is None here."""

    tgt_device: Any = None
    tgt_dtype: Any = None
    tgt_shape: Any = None

    @classmethod
    def from_tensor(cls, tensor: Tensor, *, fields: Sequence[str] = ATTRIBUTES) -> Self:
        """The attributes of a tensor that `fields` names. The others are None."""
        check_attributes(fields)
        return cls(**{f"tgt_{name}": getattr(tensor, name) for name in fields})
