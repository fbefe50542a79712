"""What `attrs` says of one tensor."""

from __future__ import annotations

from typing import Any

from .tensorclass import TensorClass


class TensorAttrs(TensorClass, nocast=True):
    """A tensor's device, dtype and shape. `to` leaves as it is what is None here."""

    tgt_device: Any = None
    tgt_dtype: Any = None
    tgt_shape: Any = None
