"""What the writers of other formats ask of a record's entries."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from .._base.errors import ValidationError, brief, gather, mismatch
from .._base.keys import MAX_DEPTH, Path
from .._leaves import Branch, as_leaf, describe
from .._values import ANY, ValueType, same_value
from .._values.codec import encode

_T = TypeVar("_T")


def each_leaf(record: Branch, step: Callable[[str, Any], _T], depth: int) -> dict[str, _T]:
    """`step` of each key and entry, the entry as a leaf. One error names all that it refuses."""
    if depth >= MAX_DEPTH:
        raise mismatch(f"at most {MAX_DEPTH} levels of nested records", "more")

    def checked(key: str, entry: Any) -> _T:
        leaf = as_leaf(entry)
        leaf._extent()  # raises for an entry that a lazy stack cannot put together
        return step(key, leaf)

    return gather(record._data.items(), checked, type(record).__name__)


def each_column(
    record: Branch, separator: str | None, column: Callable[[str, Any], _T], path: Path = ()
) -> dict[str, _T]:
    """`column` of each leaf at any depth, under its keys joined by the separator."""
    if separator == "":
        raise ValueError("the separator cannot be empty")
    if not path and len(record._batch) != 1:
        hint = "Call flatten() first" if record._batch else "Call unsqueeze(0) first"
        raise mismatch("one batch dimension", f"batch size {list(record._batch)}", hint)
    if -1 in record._batch:
        raise mismatch("a batch of one shape", describe(record), "Call to_padded_tensor() first")

    def step(key: str, leaf: Any) -> dict[str, _T]:
        name = (separator or "").join((*path, key))
        if separator is not None and name.split(separator) != [*path, key]:
            raise mismatch(f"a key without {separator!r}", brief(key), "Pass another separator")
        if not isinstance(leaf, Branch):
            return {name: column(name, leaf)}
        if separator is None:
            raise mismatch("a column", "a nested record", "Pass a separator, such as '.'")
        if not leaf._data:
            raise mismatch("a column", "an empty record", "Call filter_empty_() first")
        return each_column(leaf, separator, column, (*path, key))

    parts = each_leaf(record, step, len(path))
    return {name: made for part in parts.values() for name, made in part.items()}


def storable(tensor: Tensor) -> Tensor:
    """The tensor without its gradient, if its bytes are all there is to it."""
    if tensor.is_meta or tensor.is_quantized or tensor.layout is not torch.strided:
        sort = "meta" if tensor.is_meta else "quantized" if tensor.is_quantized else "sparse"
        raise mismatch("a dense tensor that holds its own values", f"a {sort} tensor")
    return tensor.detach()


def to_array(tensor: Tensor) -> NDArray[Any]:
    """A tensor's values, shared with it where they can be."""
    tensor = storable(tensor)
    try:
        return tensor.numpy(force=True)
    except TypeError:
        raise mismatch("a dtype that NumPy has", describe(tensor), "Cast it first") from None


def is_text(value: Any) -> bool:
    """Whether a value is a string that UTF-8 can spell."""
    return type(value) is str and (value.isascii() or encode(value) is value)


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
