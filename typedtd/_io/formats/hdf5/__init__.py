"""HDF5 files, through h5py. docs/other-formats.md describes what we add to them."""

from .framing import framed
from .reader import read
from .writer import write

__all__ = ["framed", "read", "write"]
