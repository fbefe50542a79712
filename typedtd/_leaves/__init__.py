"""What a record holds. Each kind of leaf knows how to follow each primitive operation."""

from .base import Branch, Entry, Leaf, Tree, restore
from .coerce import check_batch, infer_entry
from .dense import Dense, UnbatchedLeaf, as_leaf, describe
from .index import Index
from .metadata import MetaData, Repeated
from .ops import Join, Names, Rebatch, Shape, expansion
from .ragged import Ragged
from .rows import NonTensor, Rows
from .steps import Step, run

__all__ = [
    "Branch",
    "Dense",
    "Entry",
    "Index",
    "Join",
    "Leaf",
    "MetaData",
    "Names",
    "NonTensor",
    "Ragged",
    "Rebatch",
    "Repeated",
    "Rows",
    "Shape",
    "Step",
    "Tree",
    "UnbatchedLeaf",
    "as_leaf",
    "check_batch",
    "describe",
    "expansion",
    "infer_entry",
    "restore",
    "run",
]
