"""Files of groups and arrays, HDF5 and zarr: read whole, or as a storage that reads some rows.

A `Backend` speaks to the library. docs/reference/hdf5-format.md describes the attributes we add.
"""

import torch

VERSION = 1
VERSION_KEY = "typedtd.version"
"""Of the root group."""
NOTE_KEY = "typedtd"
"""Of each group and array: a JSON object."""

THEIRS = "__tensordict"
"""The start of the attributes that tensordict keeps for itself."""
THEIR_GROUP, THEIR_STACK, THEIR_VALUE = (
    f"{THEIRS}{rest}__" for rest in ("", "_stack", "_non_tensor")
)

BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}
"""By item size, what holds the bits of a dtype that NumPy lacks."""
