"""A record as nested nodes, and back: the one walk that all nested formats share.

A writer takes `RecordNode(record)`, and gives its `each` a function of a key and a node. That
function calls `each` in turn on the nodes that are records. So one error names every entry that the
walk or the format refuses. A reader makes a node of each entry, and `to_tree` of each record.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from .._base.errors import ValidationError, brief, gather, mismatch
from .._base.keys import MAX_DEPTH, Path
from .._base.torch import can_read
from .._leaves import (
    Branch,
    DenseNode,
    Entry,
    Names,
    Node,
    RaggedNode,
    Shape,
    SharedTensorNode,
    Tree,
    as_leaf,
    describe,
    from_node,
)
from .._leaves.nodes import STRIDED
from .._leaves.shapes import Shapes
from .._record import R
from .._schema import RecordSpec, Schema, Spec, ValidationOptions
from .._values import ANY, ValueType, same_value
from .._values.codec import encode
from .damage import Damage, parse_shape

_T = TypeVar("_T")


# From a record


class RecordNode:
    """A record on its way to a format. Its entries become nodes as `each` comes to them."""

    __slots__ = ("_stored", "is_declared", "path", "record", "schema")

    def __init__(self, record: Branch, path: Path = (), spec: Spec | None = None) -> None:
        """`path` and `spec` are those of the field that holds a nested record."""
        self.record: Any = record
        self.path = path
        self.schema: Schema | None = (
            spec.cls._schema if isinstance(spec, RecordSpec) else record._schema
        )
        """The schema that a reader will expect here."""
        self.is_declared = isinstance(spec, RecordSpec) and self.schema is not None
        """Whether its parent's class tells that schema."""
        self._stored = record._as_stored()

    @property
    def batch(self) -> Shape:
        """The batch size, up to a ragged dimension. A lazy stack has -1 where members differ."""
        return self._stored._batch

    @property
    def ragged(self) -> Shape | None:
        """If the entries' ragged axis is a batch dimension, the batch dimensions after it."""
        return self._stored.ragged if isinstance(self._stored, Tree) else None

    @property
    def names(self) -> Names | None:
        """The names of all batch dimensions, if any has one."""
        return self._stored._names

    @property
    def stack_dim(self) -> int | None:
        """In a lazy stack, the dimension that its members lie along."""
        return self.record._data.dim if self._stored._members else None

    def spec(self, key: str) -> Spec | None:
        """What the schema declares for an entry."""
        field = self.schema and self.schema.fields.get(key)
        return field.spec if field else None

    def note(self) -> dict[str, Any]:
        """What our formats store about a record besides its entries, as JSON data."""
        stored, schema = self._stored, self.schema
        if -1 in stored._batch:
            raise mismatch("members of one batch size", str(list(stored._batch)), "Call densify()")
        note: dict[str, Any] = {"kind": "record", "batch": stored._batch}
        if names := stored._names:
            note["names"] = names
        if schema is not None:
            facts = {
                "version": schema.version,
                "riders": [key for key in stored._data if key not in schema.fields],  # undeclared
                "unset": [key for key in schema.fields if key not in stored._data],
            }
            note |= {name: fact for name, fact in facts.items() if fact}
        if (ragged := self.ragged) is not None:
            note["ragged"] = ragged
        return note

    def each(self, step: Callable[[str, Node | RecordNode], _T]) -> dict[str, _T]:
        """`step` of each key and its node. A lazy stack's entries are stacked for it."""
        if len(self.path) >= MAX_DEPTH:
            raise mismatch(f"at most {MAX_DEPTH} levels of nested records", "more")

        def visit(key: str, entry: Entry) -> _T:
            if isinstance(entry, Branch):
                return step(key, RecordNode(entry, (*self.path, key), self.spec(key)))
            return step(key, to_node(entry))

        return gather(self._stored._data.items(), visit, type(self._stored).__name__)

    def each_member(self, step: Callable[[RecordNode], _T]) -> dict[str, _T]:
        """`step` of each member of a lazy stack, by its position, for a format that has those."""
        numbered = [(str(at), member) for at, member in enumerate(self.record._members)]

        def visit(position: str, member: Branch) -> _T:
            return step(RecordNode(member, (*self.path, position)))

        return gather(numbered, visit, type(self.record).__name__)


def to_node(entry: Entry) -> Node:
    """The node of an entry that is not a record. Its tensor can be stored, and may require grad."""
    node = DenseNode(entry) if type(entry) is Tensor else as_leaf(entry)._to_node()
    if isinstance(node, (DenseNode, SharedTensorNode)):
        check_storable(node.tensor)
    elif isinstance(node, RaggedNode):
        check_storable(node.values)
    return node


def check_storable(tensor: Any) -> Tensor:
    """The tensor, if its bytes can be read and are all there is to it."""
    if not isinstance(tensor, Tensor):
        raise mismatch("a tensor", describe(tensor))
    if tensor.is_meta or tensor.is_quantized or tensor.layout is not torch.strided:
        sort = "meta" if tensor.is_meta else "quantized" if tensor.is_quantized else "sparse"
        raise mismatch("a dense tensor that holds its own values", f"a {sort} tensor")
    return tensor


# What a node holds, as other libraries take it


def to_array(tensor: Tensor) -> NDArray[Any]:
    """A tensor's values, shared with it where they can be."""
    check_storable(tensor)
    try:
        return tensor.numpy(force=True)
    except TypeError:
        raise mismatch("a dtype that NumPy has", describe(tensor), "Cast it first") from None


def is_text(value: Any) -> bool:
    """Whether a value is a string that UTF-8 can spell."""
    return type(value) is str and (value.isascii() or encode(value) is value)


def to_tagged_json(value: Any, declared: ValueType) -> Any:
    """A value as JSON data in our own tags, from which `declared.restore` gives it back."""
    declared.check(value)  # its owner may have changed it since it came in
    return declared.store(value)


def to_json(value: Any, declared: ValueType) -> Any:
    """A value as untagged JSON data, from which it, or its declared type, gives it back."""
    if _is_json(value, 0):
        return value
    if declared is not ANY:
        with contextlib.suppress(ValidationError):
            data = declared.loosen(value)
            if same_value(declared.restore(encode(data)), value, exact=True):
                return data
    hint = "Declare its type, or use a safetensors file"
    raise mismatch("a value that JSON gives back unchanged", brief(value), hint)


def _is_json(value: Any, depth: int) -> bool:
    if type(value) is list and depth < MAX_DEPTH:
        return all(_is_json(item, depth + 1) for item in value)
    if type(value) is dict and depth < MAX_DEPTH:
        return all(is_text(key) and _is_json(item, depth + 1) for key, item in value.items())
    return value is None or type(value) in (bool, int, float) or is_text(value)


# To a record


def check_depth(depth: int, nested: str = "records") -> None:
    """Refuse to read a record that has this many around it, if no writer would have."""
    if depth >= MAX_DEPTH:
        raise Damage(f"its {nested} nest more than {MAX_DEPTH} levels deep")


def with_shapes(node: RaggedNode, shapes: Tensor, form: Any, name: str) -> RaggedNode:
    """Vectors as the rows that a file says they are, once that is known to fit them.

    `shapes` has the batch size and then each row's shape. `form` is their `row_shape` in JSON.
    """
    rows = node.partition
    if not (isinstance(form, list) and None in form):
        raise Damage(f"the shape of the rows of {name} is {brief(form)}")
    fixed = parse_shape([0 if size is None else size for size in form], "the shape", name)
    is_laid_out = node.values.ndim == 1 and shapes.shape == (*rows.batch, len(form))
    if shapes.dtype is not torch.int64 or not is_laid_out:
        raise Damage(f"the shapes of {name} are not {len(form)} sizes for each row of a vector")
    sizes = shapes.reshape(-1, len(form)).to(rows.offsets.device, copy=True)  # not a file's map
    if can_read(sizes):
        is_fixed = sizes.new_tensor([size is not None for size in form], dtype=torch.bool)
        if (
            ((sizes < 0) | (is_fixed & (sizes != sizes.new_tensor(fixed)))).any()
            or (sizes.clamp(min=1).float().prod(1) >= 2.0**59).any()  # a product must not wrap
            or (sizes.prod(1) != rows.offsets.diff()).any()
        ):
            raise Damage(f"the shapes of {name} do not fit its values")
    return RaggedNode(node.values, Shapes(rows, sizes, tuple(form)), 0, STRIDED)


def to_tree(
    nodes: Mapping[str, Node | Branch], batch: Shape | None, names: Names | None = None, **note: Any
) -> Tree:
    """A record's nodes, and the trees that were made of those in it. See `Tree` for the rest."""
    entries = {
        key: node if isinstance(node, Branch) else from_node(node) for key, node in nodes.items()
    }
    return Tree(entries, batch, names, **note)


def adopted(cls: type[R], tree: Tree, batch: Shape, source: str) -> R:
    """A tree as a record. An error says where it came from."""
    try:
        return cls._adopt(tree, batch, ValidationOptions())
    except ValidationError as error:
        raise ValidationError(error.errors, f"{source} as {cls.__name__}") from None
