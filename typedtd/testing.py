"""Helpers for the tests of programs that use records."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from ._api.collection import TensorCollection
from ._api.typed import TypedTensorDict
from ._base.errors import dotted, plural
from ._base.keys import NestedKey, to_path
from ._base.libraries import library
from ._leaves import Branch, Entry, as_leaf, describe

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["assert_close", "records"]

_ONE_SIDED = ("not expected", "missing")

_R = TypeVar("_R", bound=TypedTensorDict)


def assert_close(
    actual: TensorCollection,
    expected: TensorCollection,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
    intersection: bool = False,
    msg: str = "",
    prefix: NestedKey = (),
    *,
    check_device: bool = True,
    check_dtype: bool = True,
) -> bool:
    """Assert that two records have one batch size, the same keys, and close values.

    Tensors are compared by `torch.testing.assert_close`, whose options these are, and other values
    exactly. The records' classes need not match. The failure lists the path of every difference,
    after `msg`, and under the key `prefix`. With `intersection`, keys that only one record has are
    ignored. It returns True.
    """
    __tracebackhide__ = True
    for record in (actual, expected):
        if not isinstance(record, TensorCollection):
            raise TypeError(f"expected a record, not {describe(record)}")
    if (rtol is None) != (atol is None):
        raise ValueError("give both rtol and atol, or neither")
    options = {"rtol": rtol, "atol": atol, "equal_nan": equal_nan}
    options |= {"check_device": check_device, "check_dtype": check_dtype}
    found = _differences(actual, expected, to_path(prefix) if prefix else (), options)
    if found := [item for item in found if not (intersection and item[1] in _ONE_SIDED)]:
        lines = [f"{dotted(path) or 'the record'}: {text}" for path, text in found]
        error = _KeysDifferError if any(text in _ONE_SIDED for _, text in found) else AssertionError
        raise error("\n  ".join([f"{msg} {plural(len(found), 'difference')}".lstrip(), *lines]))
    return True


class _KeysDifferError(AssertionError, KeyError):
    """tensordict raises a `KeyError` for this."""

    __str__ = AssertionError.__str__


def _differences(actual: Entry, expected: Entry, path: tuple[str, ...], options: Any) -> list[Any]:
    ours, theirs = as_leaf(actual), as_leaf(expected)
    if isinstance(ours, Branch) and isinstance(theirs, Branch) and ours._batch == theirs._batch:
        found = []
        if (
            ours._members
            and len(ours._members) == len(theirs._members)
            and ours._is_arranged_as(theirs)  # type: ignore[attr-defined]
        ):
            for at, pair in enumerate(zip(ours._members, theirs._members, strict=True)):
                found += _differences(*pair, (*path, str(at)), options)
            return found
        for key in dict.fromkeys([*theirs._data, *ours._data]):
            if key in ours._data and key in theirs._data:
                found += _differences(ours._data[key], theirs._data[key], (*path, key), options)
            else:
                found.append(((*path, key), _ONE_SIDED[key in theirs._data]))
        return found
    if isinstance(ours, Branch) or not ours._is_alike(theirs):
        shown = theirs._show(), ours._show()
        lengths = ", of other lengths" * (shown[0] == shown[1] and ours._payload() is not None)
        return [(path, f"expected {shown[0]}, found {shown[1]}{lengths}")]
    if ours._payload() is not None:
        try:
            torch.testing.assert_close(ours._payload(), theirs._payload(), **options)
        except AssertionError as error:
            return [
                (path, "; ".join(line.rstrip("!.") for line in str(error).splitlines() if line))
            ]
    return []


def records(
    cls: type[_R],
    /,
    batch_size: Sequence[int] | SearchStrategy[Sequence[int]] | None = None,
    *,
    dims: Mapping[Any, int] | None = None,
    **fields: SearchStrategy[Any],
) -> SearchStrategy[_R]:
    """A Hypothesis strategy for records of a class that pass `validate()`.

    It varies the batch size, named and ragged dimensions, dtypes within a family and which optional
    fields are set, and often draws the edges of bounds. Records that a validator rejects are
    filtered out, so give a strategy for a field where few would pass.

    Args:
        cls: The record class.
        batch_size: A size, or a strategy of them. By default small, of rank 0 to 2.
        dims: Fixed sizes for named dimensions, under nested keys for a nested record's.
        fields: Strategies for fields; for a per-row field, of one row's value.
    """
    library("hypothesis")
    from ._schema.strategies import record_strategy

    return record_strategy(cls, batch_size, dims or {}, fields)  # type: ignore[no-any-return]
