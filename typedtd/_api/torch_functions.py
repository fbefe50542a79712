"""What torch's own functions do with records."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .._base.errors import mismatch
from .._base.torch import tree_flatten, tree_leaves, tree_unflatten
from .._leaves import describe
from .._record import Record, cat, stack
from .._record.pointwise import UNARY
from .collection import TORCH_FUNCTIONS, TensorCollection

_METHODS = """
    addcdiv addcmul all amax amin any atleast_1d atleast_2d atleast_3d broadcast_to chunk clamp
    clone cummax cummin detach flatten flip fliplr flipud gather isfinite isnan isneginf isposinf
    isreal lerp logsumexp masked_fill masked_select max mean min moveaxis movedim nanmean nansum
    narrow numel permute prod quantile repeat_interleave reshape roll rot90 rsub softmax squeeze
    std sum swapaxes swapdims tensor_split tile transpose unbind unflatten unsqueeze var
""".split()  # noqa: SIM905
_BINARY = """
    add bitwise_and clamp_max clamp_min div logical_and maximum minimum mul pow sub
""".split()  # noqa: SIM905
_IN_PLACE = [
    f"{name}_" for name in (*UNARY, "clamp_max", "clamp_min") if hasattr(torch, f"{name}_")
]
_SPELLINGS = {"axis": "dim", "exponent": "other", "sizes": "unflattened_size"}
_POSITIONAL = ("input", "shape")


def _call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = [kwargs.pop(name) for name in _POSITIONAL if name in kwargs]
    return fn(*args, *given, **{_SPELLINGS.get(name, name): v for name, v in kwargs.items()})


def _method(name: str) -> Callable[..., Any]:
    """Looked up on the base class, as a field may hide it."""
    method = getattr(TensorCollection, name)

    def call(record: Any, *args: Any, **kwargs: Any) -> Any:
        return method(record, *args, **kwargs) if isinstance(record, Record) else NotImplemented

    return partial(_call, call)


def _binary(name: str) -> Callable[..., Any]:
    def reflected(first: Any, other: Any, **kwargs: Any) -> Any:
        if isinstance(first, Record):
            return getattr(TensorCollection, name)(first, other, **kwargs)
        return other._calculate_reflected(partial(getattr(torch, name), **kwargs), first)

    return partial(_call, reflected)


def _joining(join: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensors, dim=0, *, axis=None, out=None: join(tensors, axis or dim, out=out)


def _split(tensor: Any, split_size_or_sections: Any, dim: int = 0) -> Any:
    return TensorCollection.split(tensor, split_size_or_sections, dim)


def _where(condition: Tensor, input: Any, other: Any, **kwargs: Any) -> Any:
    if isinstance(input, TensorCollection):
        return TensorCollection.where(input, condition, other, **kwargs)
    return TensorCollection.where(other, ~condition, input, **kwargs)


def _like(factory: Callable[..., Tensor], record: Any, *args: Any, **kwargs: Any) -> Any:
    """`zeros_like` and its kin. Values that are not tensors are copied."""
    device = kwargs.get("device")
    made = record._map(lambda tensor: factory(tensor, *args, **kwargs))
    made._check_deeply()
    return made if device is None else made._place_on(device)


def _loss(fn: Callable[..., Tensor], record: Any, target: Any, **options: Any) -> Any:
    """A plain record of each tensor's loss."""
    reduction = options.pop("reduction", "mean")
    options = {name: value for name, value in options.items() if value is not None}
    if reduction not in ("none", "mean", "sum") or options.keys() & {"size_average", "reduce"}:
        raise ValueError("give reduction as 'none', 'mean' or 'sum'")
    if not (isinstance(record, Record) and isinstance(target, Record)):
        raise TypeError(
            f"a loss compares two records, not {describe(record)} and {describe(target)}"
        )
    if record._batch != target._batch:
        raise mismatch(f"a target of batch size {list(record._batch)}", describe(target))
    ours, theirs = (TensorCollection.filter_non_tensor_data(r) for r in (record, target))  # type: ignore[arg-type]
    losses = ours._compare_tensors(fn, theirs, reduction="none", **options)
    return losses if reduction == "none" else getattr(losses, reduction)()


def _grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    """Gradients for a record are a plain record; for a single one, not in a tuple."""
    outputs, inputs = tuple(outputs), tuple(inputs)
    if not isinstance(grad_outputs, (tuple, list)):
        grad_outputs = [grad_outputs] * len(outputs)
    pairs = [
        output._pair_gradients(seed) if isinstance(output, Record) else ([output], [seed])  # type: ignore[attr-defined]
        for output, seed in zip(outputs, grad_outputs, strict=True)
    ]
    groups = [item._tensors() if isinstance(item, Record) else [item] for item in inputs]
    wanted = [tensor for group in groups for tensor in group if tensor.requires_grad]
    flat = ([tensor for pair in pairs for tensor in pair[side]] for side in (0, 1))
    found = iter(torch.autograd.grad(next(flat), wanted, next(flat), **options))
    gradients = [[next(found) if t.requires_grad else None for t in group] for group in groups]
    results = [
        item._with_tensors(group) if isinstance(item, Record) else group[0]  # type: ignore[attr-defined]
        for item, group in zip(inputs, gradients, strict=True)
    ]
    return results[0] if len(inputs) == 1 and isinstance(inputs[0], Record) else tuple(results)


def _cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    """Dynamo lets only tensors in and out of a branch, so the structure is traced beside it."""
    structure, other = (tree_flatten(fn(*operands))[1] for fn in (true_fn, false_fn))
    if structure != other:
        raise TypeError("the branches of torch.cond must give the same keys and metadata")

    def branch(fn: Any) -> Any:
        return lambda: [leaf.clone() for leaf in tree_leaves(fn(*operands))]

    return tree_unflatten(torch.cond(pred, branch(true_fn), branch(false_fn), ()), structure)


def _checkpoint(fn: Any, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(lambda **given: fn(*args, **given), **kwargs)


def _inline(fn: Any, *args: Any, **kwargs: Any) -> Any:
    """A `nested_compile_region` only saves time in compiling, so tracing through it is right."""
    return fn(*args, **kwargs)


# Not Tensor.mul and its kin: Dynamo turns `record *= t` into `t.mul(record)`, and answering that
# would lose the write, where declining makes it run the operator eagerly.
TORCH_FUNCTIONS |= {
    **{getattr(torch, name): _method(name) for name in _METHODS + UNARY + _IN_PLACE},
    **{getattr(torch, name): _binary(name) for name in _BINARY},
    **{
        factory: partial(_call, partial(_like, factory))
        for name in ("empty", "full", "ones", "rand", "randn", "zeros")
        for factory in [getattr(torch, f"{name}_like")]
    },
    **{
        loss: partial(_loss, loss)
        for loss in (functional.l1_loss, functional.smooth_l1_loss, functional.mse_loss)
    },
    **dict.fromkeys([torch.cat, torch.concat, torch.concatenate], _joining(cat)),
    torch.stack: _joining(stack),
    torch.split: _split,
    torch.where: _where,
    torch.autograd.grad: _grad,
    "cond": _cond,
    "tag_activation_checkpoint": _checkpoint,
    "invoke_subgraph": _inline,
}
