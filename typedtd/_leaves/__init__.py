"""What a record holds. Each kind of leaf knows how to follow each primitive operation."""

from .base import Branch, Entry, Leaf, Tree, form_of, from_node, is_mapping, restore
from .coerce import check_batch, infer_entry
from .dense import Dense, as_leaf, describe
from .index import Index
from .linked import LinkedList
from .metadata import MetaData, NonTensorDataBase
from .nodes import DenseNode, Node, ObjectsNode, RaggedNode, SharedTensorNode, SharedValueNode
from .nontensor import NonTensor, Repeated, is_non_tensor
from .ops import Join, Names, Rebatch, Reduction, Shape, expansion
from .ragged import Ragged
from .rows import Rows, relayed
from .steps import Step, run
from .unbatched import UnbatchedLeaf, UnbatchedTensor
from .wrappers import NonTensorData, NonTensorStack, wrap

__all__ = [
    "Branch",
    "Dense",
    "DenseNode",
    "Entry",
    "Index",
    "Join",
    "Leaf",
    "LinkedList",
    "MetaData",
    "Names",
    "Node",
    "NonTensor",
    "NonTensorData",
    "NonTensorDataBase",
    "NonTensorStack",
    "ObjectsNode",
    "Ragged",
    "RaggedNode",
    "Rebatch",
    "Reduction",
    "Repeated",
    "Rows",
    "Shape",
    "SharedTensorNode",
    "SharedValueNode",
    "Step",
    "Tree",
    "UnbatchedLeaf",
    "UnbatchedTensor",
    "as_leaf",
    "check_batch",
    "describe",
    "expansion",
    "form_of",
    "from_node",
    "infer_entry",
    "is_mapping",
    "is_non_tensor",
    "relayed",
    "restore",
    "run",
    "wrap",
]
