"""Types for annotating code that handles records. Generated stubs use them too."""

from ._dtypes import Family
from ._formats.maps import FilePath
from ._leaves.ragged import RaggedField
from ._leaves.rows import NestedList
from ._record.casts import CastFilter
from ._record.core import BatchSize, Device
from ._record.datasets.reading import Dataset
from ._record.datasets.writing import Writer
from ._record.distributed.transfers import Work
from ._record.files import Layout
from ._record.indexing import At, RowIndex
from ._record.pieces import Shards
from ._record.reducing import Dim, Extremes

__all__ = [
    "At",
    "BatchSize",
    "CastFilter",
    "Dataset",
    "Device",
    "Dim",
    "Extremes",
    "Family",
    "FilePath",
    "Layout",
    "NestedList",
    "RaggedField",
    "RowIndex",
    "Shards",
    "Work",
    "Writer",
]
