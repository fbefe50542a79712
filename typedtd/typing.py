"""Types for annotating code that handles records. Generated stubs use them too."""

from ._api.collection import Extremes
from ._api.groups import Groups
from ._api.indexing import At, RowIndex
from ._api.packing import PackedSequences
from ._api.pieces import Shards
from ._base.dtypes import Family
from ._distributed.pipe import Pipe
from ._distributed.transfers import Work
from ._io.formats.datasets.reading import Dataset
from ._io.formats.datasets.writing import Writer
from ._io.maps import FilePath
from ._leaves.ragged import RaggedField
from ._leaves.rows import NestedList
from ._record import BatchSize, Device, Record
from ._record.casting import CastFilter
from ._record.reducing import Dim
from ._storage.packed import Layout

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
    "Groups",
    "Layout",
    "NestedList",
    "PackedSequences",
    "Pipe",
    "RaggedField",
    "Record",
    "RowIndex",
    "Shards",
    "Work",
    "Writer",
]
