"""Seeing how the function of a `tree_map` moves rows, so that per-row values can follow.

Such values are no pytree leaves, as most functions could not take them. So one tensor of their
record is a witness: whatever indexes or reshapes it is done to its elements' numbers too.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._compat import around_tree_map, has_storage, tree_leaves
from .._leaves import Shape
from .._leaves.ops import positions

_MOVES = frozenset(
    {
        *("__getitem__", "index_select", "gather", "take_along_dim", "select", "narrow"),
        *("flip", "flipud", "fliplr", "roll", "rot90", "repeat", "tile", "repeat_interleave"),
        *("reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
        *("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t"),
    }
)


class _Trace(NamedTuple):
    """What is known of a tensor that has been computed from a witness."""

    tensor: weakref.ref[Tensor]
    witness: int
    shape: Shape
    """The witness's."""
    numbers: Tensor | bool = False
    """For each element, which of the witness's it is; or else whether any have moved."""


class _State(threading.local):
    def __init__(self) -> None:
        self.witnesses: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """Of the records that have been flattened since the last `tree_map`."""
        self.traces: dict[int, _Trace] = {}
        """Those of the `tree_map` whose results are being put together."""


_state = _State()


def appoint_witness(tensors: Sequence[Tensor]) -> int:
    """Watch one of a record's dense tensors, if a `tree_map` is flattening it. Gives its id."""
    usable = [t for t in tensors if t.numel() and not t.is_meta and has_storage(t)]
    if not usable:
        return 0
    around_tree_map(_watched)
    witness = min(usable, key=Tensor.numel)
    _state.witnesses[id(witness)] = witness
    return id(witness)


def moved_rows(witness: int, results: Sequence[Any], rank: int, batch: Shape) -> Tensor | bool:
    """For each row of some results, the row that it was; or else whether any rows have moved."""
    traces = [_trace_of(_state.traces, result) for result in results]
    trace = next((trace for trace in traces if trace and trace.witness == witness), None)
    if trace is None or isinstance(trace.numbers, bool):
        return trace is not None and trace.numbers
    if 0 in batch:
        return positions(batch)
    if trace.numbers.shape[: len(batch)] != batch or not trace.numbers.numel():
        return True
    before = positions(trace.shape[:rank])
    width = torch.Size(trace.shape[rank:]).numel()
    rows = trace.numbers.cpu().reshape(*batch, -1) // width
    if not rows.eq(rows[..., :1]).all():
        return True
    return False if rows[..., 0].equal(before) else rows[..., 0]


def _watched(unflatten: Callable[[list[Any]], Any], results: Iterable[Any]) -> Any:
    """The end of a `tree_map`, whose function runs as `results` is read."""
    if not _state.witnesses:
        return unflatten(list(results))
    watcher, outer = _Watcher(list(_state.witnesses.values())), _state.traces
    _state.witnesses.clear()
    with watcher:
        results = list(results)
    _state.traces = watcher.traces
    try:
        return unflatten(results)
    finally:
        _state.traces = outer


def _trace_of(traces: dict[int, _Trace], value: Any) -> _Trace | None:
    trace = traces.get(id(value))
    return trace if trace is not None and trace.tensor() is value else None


class _Watcher(TorchFunctionMode):
    def __init__(self, witnesses: list[Tensor]) -> None:
        super().__init__()
        self.traces = {id(t): _Trace(weakref.ref(t), id(t), tuple(t.shape)) for t in witnesses}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (args and isinstance(result, Tensor)) or result.is_nested:
            return result
        trace = _trace_of(self.traces, args[0])
        if trace and getattr(func, "__name__", "") in _MOVES and result.dtype is args[0].dtype:
            if trace.numbers is not True:
                options = {name: value for name, value in (kwargs or {}).items() if name != "out"}
                numbers = _numbers_of(trace).to(result.device).contiguous()
                trace = trace._replace(numbers=func(numbers, *args[1:], **options))
        else:
            trace = self._combined(args, result)
        if trace is not None:
            self.traces[id(result)] = trace._replace(tensor=weakref.ref(result))
        return result

    def _combined(self, args: Sequence[Any], result: Tensor) -> _Trace | None:
        """The trace of what an operation that moves nothing by itself has made of its operands."""
        given = [(v, trace) for v in tree_leaves(args) if (trace := _trace_of(self.traces, v))]
        alike = [trace for value, trace in given if value.shape == result.shape]
        if not alike:  # a reduction, say
            return next((t._replace(numbers=True) for _, t in given if _has_moved(t)), None)
        first = alike[0]
        agree = all([_numbers_match(first, other) for other in alike[1:]])
        return first if agree else first._replace(numbers=True)


def _numbers_of(trace: _Trace) -> Tensor:
    return positions(trace.shape) if isinstance(trace.numbers, bool) else trace.numbers


def _has_moved(trace: _Trace) -> bool:
    """A reshape alone leaves every element in its place in the order."""
    if isinstance(trace.numbers, bool):
        return trace.numbers
    return not trace.numbers.cpu().reshape(-1).equal(positions(trace.shape).view(-1))


def _numbers_match(one: _Trace, other: _Trace) -> bool:
    if one.numbers is other.numbers or not (_has_moved(one) or _has_moved(other)):
        return True
    is_known = one.numbers is not True and other.numbers is not True
    return is_known and _numbers_of(one).cpu().equal(_numbers_of(other).cpu())
