"""HDF5 files, through h5py. docs/reference/hdf5-format.md describes the attributes that we add."""

import torch

VERSION = 1
VERSION_KEY = "typedtd.version"
"""Of the root group."""
NOTE_KEY = "typedtd"
"""Of each group and dataset: a JSON object."""

BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}
"""By item size, what holds the bits of a dtype that NumPy lacks."""
