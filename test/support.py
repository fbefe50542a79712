"""What many tests share: a class with every kind of field, and a model of it in plain torch."""

import math
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import pytest
import torch
from torch import Tensor

from typedtd import (
    Floating,
    MetaData,
    NonTensor,
    TensorDict,
    TypedTensorDict,
    Unbatched,
    ValidationError,
    lazy_stack,
)
from typedtd._base.torch.watchers import WATCHERS

ROOT = Path(__file__).parents[1]


class Inner(TypedTensorDict):
    x: Annotated[Tensor, torch.float32, "2"]


class Mixed(TypedTensorDict):
    """Every value in a row is a function of the row's id, so one tensor of ids predicts them."""

    id: Annotated[Tensor, torch.int64, ""]
    wide: Annotated[Tensor, Floating, "2 3"]
    inner: Inner
    crowd: Annotated[Inner, "members"]
    tokens: Annotated[Tensor, torch.int64, "~length"]
    turned: Annotated[Tensor, torch.float32, "2 ~length"]
    note: NonTensor[str]
    tag: MetaData[str]
    table: Annotated[Tensor, Unbatched, "3"]


def nested(items, batch):
    if not batch:
        return items[0]
    size = math.prod(batch[1:])
    return [nested(items[at * size : (at + 1) * size], batch[1:]) for at in range(batch[0])]


def fields_for(ids):
    batch, flat = tuple(ids.shape), ids.flatten().tolist()
    tokens = [torch.arange(n % 4) + 10 * n for n in flat]
    crowd = ids[..., None, None] + torch.arange(6.0).view(3, 2)
    return {
        "id": ids.clone(memory_format=torch.contiguous_format),
        "wide": ids[..., None, None] * torch.arange(6.0).view(2, 3),
        "inner": {"x": torch.stack([ids, -ids], -1).float()},
        "crowd": {"x": crowd},
        "tokens": nested(tokens, batch),
        "turned": nested([torch.stack([row, -row]).float() for row in tokens], batch),
        "note": nested([f"row {n}" for n in flat], batch),
        "tag": "shared",
        "table": torch.arange(3.0),
    }


def mixed(ids, **options):
    return Mixed(**fields_for(ids), batch_size=ids.shape, **options)


def ids_of(*batch, start=0):
    return torch.arange(start, start + math.prod(batch)).view(batch)


def _at_view(ids):
    return mixed(torch.stack([ids + 500, ids])).at[torch.tensor([1])].at[0]


def _lazy(ids, dim):
    return (
        lazy_stack([mixed(part) for part in ids.unbind(dim)], dim)
        if ids.ndim and ids.shape[dim]
        else mixed(ids)
    )


BUILDERS = {
    "typed": mixed,
    "plain": lambda ids: mixed(ids).to_tensordict(),
    "live": lambda ids: Mixed.from_tensordict(mixed(ids).to_tensordict()),
    "at": _at_view,
    "packed": lambda ids: mixed(ids).consolidate(layout="rows"),
    "packed, plain": lambda ids: mixed(ids).to_tensordict().consolidate(layout="rows"),
    "lazy": lambda ids: _lazy(ids, 0),
    "lazy at the end": lambda ids: _lazy(ids, -1),
}
"""One record, on each storage. The `build` fixture adds those that need a server."""


def listed(value):
    """Any exported value as nested lists and dicts, with dtypes."""
    if isinstance(value, dict):
        return {key: listed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [listed(item) for item in value]
    if isinstance(value, Tensor) and value.is_nested:
        return [listed(row) for row in value.unbind()] if len(value) else []
    if isinstance(value, Tensor):
        return str(value.dtype), tuple(value.shape), value.tolist()
    return value


def assert_rows(record, ids):
    """The record is, in every field, the one that these ids stand for."""
    assert record.batch_size == ids.shape
    assert record["inner"].batch_size == ids.shape
    assert record["crowd"].batch_size == (*ids.shape, 3)
    assert listed(record.to_dict()) == listed(fields_for(ids))
    record.validate()


def plain(**entries):
    return TensorDict.from_dict(entries, auto_batch_size=True, batch_dims=1)


@contextmanager
def refused(*phrases, unchanged=None, error=ValidationError):
    """The block raises an error that says all of this, and leaves a record as it was."""
    before = None if unchanged is None else listed(unchanged.to_dict())
    with pytest.raises(error) as caught:
        yield caught
    for phrase in phrases:
        assert phrase in str(caught.value)
    if unchanged is not None:
        assert listed(unchanged.to_dict()) == before


class Portable(TypedTensorDict):
    """The fields of `Mixed` that every format holds."""

    id: Annotated[Tensor, torch.int64, ""]
    inner: Inner
    crowd: Annotated[Inner, "members"]
    tokens: Annotated[Tensor, torch.int64, "~length"]
    note: NonTensor[str]
    tag: MetaData[str]


def portable(ids):
    fields = {
        key: value for key, value in fields_for(ids).items() if key in Portable._schema.fields
    }
    return Portable(**fields, batch_size=ids.shape)


def _exported(function, tensor):
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, x: function(x)})
    return torch.export.export(module(), (tensor,), strict=False)


TRANSFORMS = {
    "grad": lambda function, tensor: torch.func.grad(function)(tensor),
    "jvp": lambda function, tensor: torch.func.jvp(function, (tensor,), (tensor,)),
    "functionalize": lambda function, tensor: torch.func.functionalize(function)(tensor),
    "export": _exported,
}
"""Ways to call a function, under which the tensors that it makes are not ordinary ones."""


@contextmanager
def without_kernel():
    """The kernel declines every call, as it does under a mode."""
    WATCHERS.insert(0, lambda: True)
    try:
        yield
    finally:
        del WATCHERS[0]
