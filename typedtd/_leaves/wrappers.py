"""The forms in which a plain record's `get` gives objects."""

from __future__ import annotations

from typing import Any

import torch

from .ops import Names, Shape


def wrap(value: Any, batch: Shape, names: Names | None, device: torch.device | None) -> Any:
    """What a leaf reads as, in the form that `get` of a record with these traits gives."""
    return value
