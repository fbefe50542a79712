"""Records that stay in an HDF5 file or a zarr store."""

from __future__ import annotations

from .remote import Remote


class PersistentTensorDict(Remote):
    """A record that stays in a file."""

    __slots__ = ()
