"""The directories that tensordict's `save` and `memmap` write."""

from .reader import is_tensordict_dir, read
from .writer import write

__all__ = ["is_tensordict_dir", "read", "write"]
