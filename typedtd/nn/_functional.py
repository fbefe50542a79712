"""Running one module with many sets of parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._api.collection import TensorCollection
from .._base.errors import brief
from .._base.torch import tree_flatten, tree_unflatten
from .._leaves import describe
from .._record import Record, stack
from ._access import check_record


def functional_vmap(
    module: nn.Module,
    *,
    params: TensorCollection,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    in_dims: Mapping[str, int] | None = None,
    randomness: Literal["error", "different", "same"] = "error",
    chunk_size: int | None = None,
    method: str | None = None,
    loop: bool = False,
) -> Any:
    """A module's outputs for each row of `params`, with that record's batch size in front.

    The module keeps its own parameters, and a record among the inputs keeps its keys.

    Args:
        module: The module.
        params: Its parameters and buffers, stacked as by `from_modules`.
        args: Positional inputs, which all rows share.
        kwargs: Inputs by name.
        in_dims: For those of `kwargs` that differ between rows, the dimension at which they have
            the batch size of `params`.
        randomness: As for `torch.vmap`.
        chunk_size: How many rows to compute at once.
        method: The name of a method to call in place of the module.
        loop: Go row by row, without `vmap`. Each row then draws its own random numbers.
    """
    check_record(params, "params")
    if loop and randomness == "same":
        raise ValueError(
            "with loop=True each row draws its own numbers, so randomness is not 'same'"
        )
    batch, shared = params._batch, dict(kwargs or {})
    dealt = {}
    for name, dim in (in_dims or {}).items():
        if name not in shared:
            raise KeyError(f"in_dims has {name!r}, but kwargs has only {brief(list(shared))}")
        dealt[name] = _rows_first(name, shared.pop(name), dim, batch)
    function = module if method is None else getattr(module, method)

    def run(own: Any, named: dict[str, Any]) -> Any:
        inputs, keywords = _map_whole(_unshared, (args, {**shared, **named}))
        with TensorCollection.to_module(own, module, preserve_module_state=False):
            return function(*inputs, **keywords)

    if not batch:
        return run(params, {})
    count = math.prod(batch)
    rows = params if len(batch) == 1 else TensorCollection.reshape(params, count)
    if loop:
        results = [run(rows[at], {k: v[at] for k, v in dealt.items()}) for at in range(count)]
        result = _map_whole(_stacked, *results)
    else:
        result = torch.vmap(run, randomness=randomness, chunk_size=chunk_size)(rows, dealt)
    if len(batch) == 1:
        return result
    return _map_whole(lambda value: _reshaped(value, (*batch, *_shape_of(value)[1:])), result)


def _map_whole(step: Callable[..., Any], *trees: Any) -> Any:
    """`tree_map`, to which a record is a leaf."""
    flat = [tree_flatten(tree, is_leaf=lambda value: isinstance(value, Record)) for tree in trees]
    columns = zip(*[leaves for leaves, _ in flat], strict=True)
    return tree_unflatten([step(*column) for column in columns], flat[0][1])


def _unshared(value: Any) -> Any:
    return value._copy() if isinstance(value, Record) else value


def _stacked(*values: Any) -> Any:
    return stack(values) if isinstance(values[0], Record) else torch.stack(values)


def _shape_of(value: Any) -> tuple[int, ...]:
    return tuple(value._batch if isinstance(value, Record) else value.shape)


def _reshaped(value: Any, shape: tuple[int, ...]) -> Any:
    kind: Any = TensorCollection if isinstance(value, Record) else Tensor
    return kind.reshape(value, shape)


def _rows_first(name: str, value: Any, dim: int, batch: tuple[int, ...]) -> Any:
    """An input whose dimensions for the rows of the parameters are one, and its first."""
    if not batch:
        raise ValueError("in_dims needs params with a batch dimension")
    shape = _shape_of(value) if isinstance(value, (Tensor, Record)) else ()
    start = dim + len(shape) if dim < 0 else dim
    end = start + len(batch)
    if start < 0 or shape[start:end] != batch:
        raise ValueError(
            f"{name} needs the sizes {list(batch)} at dimension {dim}, but is {describe(value)}"
        )
    kind: Any = TensorCollection if isinstance(value, Record) else Tensor
    merged = kind.reshape(value, (*shape[:start], math.prod(batch), *shape[end:]))
    return kind.movedim(merged, start, 0)
