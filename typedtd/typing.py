"""Types for annotating code that handles records. Generated stubs use them too."""

from ._leaves.ragged import RaggedField
from ._leaves.rows import NestedList
from ._record.core import BatchSize, Device
from ._record.indexing import At, RowIndex

__all__ = ["At", "BatchSize", "Device", "NestedList", "RaggedField", "RowIndex"]
