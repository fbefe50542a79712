"""What another format held, as a record of a class."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._leaves import Entry, MetaData, Ragged, Rows, Tree
from .._record import R, Record
from .._schema import Schema, nested_schema, spec_of
from .._values import ValueType
from .._values.codec import Unstorable, encode
from .tree import adopted


def as_class(cls: type[R], record: Record, source: str) -> R:
    """A plain record from a tensordict directory as a checked one. No tensor is copied.

    The class supplies what that format lacks: the types of values that JSON has flattened, and the
    ragged axis of rows that happen to be equally long.
    """
    if cls._schema is None:
        return record  # type: ignore[return-value]
    if record._members:
        members = [as_class(cls, member, source) for member in record._members]
        return record._around(members)  # type: ignore[attr-defined, no-any-return]
    return adopted(cls, _declared_tree(record, cls._schema, source), record._batch, source)


def _declared_tree(record: Record, schema: Schema, source: str) -> Tree:
    entries = {
        key: _declared(entry, spec_of(schema, key), source) for key, entry in record._data.items()
    }
    return Tree(entries, record._batch, record._names)


def _declared(entry: Entry, spec: Any, source: str) -> Entry:
    if spec is None or isinstance(entry, Tensor):
        return entry
    if isinstance(entry, Record):
        schema = nested_schema(spec)
        if schema is not None and entry._members:
            return as_class(spec.cls, entry, source)
        return entry if schema is None else _declared_tree(entry, schema, source)
    if isinstance(entry, Ragged):
        return _turned(entry, spec.axis(entry.values.ndim)) if spec.kind == "ragged" else entry
    if spec.kind not in ("metadata", "rows"):
        return None if isinstance(entry, MetaData) and entry.data is None else entry
    if isinstance(entry, Rows):
        return Rows._of([_typed(item, spec.type) for item in entry._flat()], tuple(entry.shape))
    return type(entry)(_typed(entry.data, spec.type))


def _typed(value: Any, declared: ValueType) -> Any:
    try:
        return value if declared.accepts(value) else declared.restore(encode(value))
    except Unstorable:
        return value


def _turned(leaf: Ragged, axis: int) -> Ragged:
    if leaf.axis == axis or len(set(leaf.partition.offsets.diff().tolist())) != 1:
        return leaf
    return Ragged.of(leaf.rows(), leaf.partition.batch, lambda rank: axis)
