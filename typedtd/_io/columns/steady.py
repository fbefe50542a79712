"""Tables whose types no value decides, so that another library can join those of many processes.

Arrow would widen an int to another table's float, and give a dict the keys of another's.
"""

from __future__ import annotations

import enum
from functools import partial
from typing import Any, Literal, get_args, get_origin

import numpy as np
import pyarrow as pa

from ..._leaves import Node, ObjectsNode, SharedValueNode
from ..._record import Record
from ..._values import ANY
from ..._values.strings import Strings
from ..._values.structures import form_of, members_of
from .native import SIMPLE, bare, to_text
from .notes import TAGGED
from .numbers import in_lists
from .settling import batch_of_columns
from .writing import array_of, written


def steady_table(record: Record) -> pa.Table:
    """A record of one batch dimension. Values whose declared type leaves theirs open are JSON."""
    columns = written(record, None, partial(_array_of, is_plain=record._schema is None))
    return pa.Table.from_batches([batch_of_columns(record, columns, None)])


def _array_of(node: Node, count: int, like: Any, *, is_plain: bool) -> tuple[pa.Array, str]:
    if not isinstance(node, (ObjectsNode, SharedValueNode)):
        return array_of(node, count)
    is_shared = isinstance(node, SharedValueNode)
    values: Any = [node.value] if isinstance(node, SharedValueNode) else node.values
    if isinstance(node, ObjectsNode) and not isinstance(values, Strings):
        node = node._replace(values=(values := list(values)))  # without the type of their file
    if _is_steady(node.declared.hint) or (is_plain and node.declared is ANY and _is_text(values)):
        return array_of(node, count)
    text = to_text(list(values), node.declared)
    return text.take(np.zeros(count, np.int64)) if is_shared else in_lists(text, node.batch), TAGGED  # type: ignore[union-attr]


def _is_text(values: Any) -> bool:
    """A plain record cannot declare a column of text, and others would not find it in JSON."""
    return isinstance(values, Strings) or set(map(type, values)) <= {str, type(None)}


def _is_steady(hint: Any, around: tuple[Any, ...] = ()) -> bool:
    """Whether all values of a type have one Arrow type."""
    hint = bare(hint)
    origin, args = get_origin(hint), get_args(hint)
    if origin is Literal or isinstance(hint, enum.EnumMeta):
        choices: Any = args or hint
        classes = {type(getattr(choice, "value", choice)) for choice in choices}
        return len(classes) == 1 and classes.pop() in SIMPLE
    if form := form_of(hint):
        members = members_of(hint)
        lacks_keys = form == "typeddict" and any(member.omissible for member in members)
        if hint in around or lacks_keys or not members:
            return False
        return all(_is_steady(member.hint, (*around, hint)) for member in members)
    return _is_steady(args[0], around) if origin is list and args else hint in SIMPLE
