"""The directories that tensordict's `save` and `memmap` write."""

from .directory import TensorDictDirectory
from .reader import is_tensordict_dir, read
from .writer import write

__all__ = ["TensorDictDirectory", "is_tensordict_dir", "read", "write"]
