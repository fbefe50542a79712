"""Seeing how the function of a `tree_map` moves rows, so that per-row values can follow.

Such values are no pytree leaves, as most functions could not take them. So one tensor of their
record is a witness: whatever indexes or reshapes it is done to its elements' numbers too.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._base.errors import mismatch
from .._base.torch import has_storage, tree_leaves
from .._base.torch.patches import around_tree_map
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
    rank: int
    """How many of those dimensions are its record's."""
    numbers: Tensor | bool = False
    """For each element, which of the witness's it is; or else whether any have moved."""


class _State(threading.local):
    def __init__(self) -> None:
        self.witnesses: weakref.WeakValueDictionary[tuple[int, int], Tensor] = (
            weakref.WeakValueDictionary()
        )
        """Of the records that have been flattened since the last `tree_map`, by id and rank."""
        self.traces: dict[int, _Trace] = {}
        """Those of the `tree_map` whose results are being put together."""


_state = _State()


def appoint_witness(tensors: Sequence[Tensor], rank: int) -> Tensor | None:
    """Watch one of a record's dense tensors, if a `tree_map` is flattening it."""
    usable = [tensor for tensor in tensors if _can_witness(tensor)]
    if not usable:
        return None
    around_tree_map(_watched)
    witness = min(usable, key=Tensor.numel)
    _state.witnesses[id(witness), rank] = witness
    return witness


def _can_witness(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and not value.is_nested
    return is_dense and bool(value.numel()) and not value.is_meta and has_storage(value)


def keeping_rows(fn: Callable[..., Any], batch: Shape) -> Callable[..., Any]:
    """A function for `apply` that refuses to reorder the rows of a batch."""

    def watched(*args: Any) -> Any:
        witness = next(filter(_can_witness, args), None)
        if witness is None or witness.shape[: len(batch)] != batch:
            return fn(*args)
        with _Watcher([(witness, len(batch))]) as watcher:
            result = fn(*args)
        if isinstance(_rows_of(_trace_of(watcher.traces, result), len(batch), batch), Tensor):
            hint = "Per-row values would stay behind. Index the record itself, or exclude() them"
            raise mismatch("a function that keeps rows in place", "one that moves them", hint)
        return result

    return watched


def moved_rows(witness: int, results: Sequence[Any], rank: int, batch: Shape) -> Tensor | bool:
    """For each row of some results, the row that it was; or else whether any rows have moved."""
    traces = [_trace_of(_state.traces, result) for result in results]
    return _rows_of(next((t for t in traces if t and t.witness == witness), None), rank, batch)


def _rows_of(trace: _Trace | None, rank: int, batch: Shape) -> Tensor | bool:
    if trace is None or isinstance(trace.numbers, bool):
        return trace is not None and trace.numbers
    if 0 in batch:
        return positions(batch)
    if trace.numbers.shape[: len(batch)] != batch or not trace.numbers.numel():
        return True
    before = positions(trace.shape[:rank])
    width = math.prod(trace.shape[rank:])
    rows = trace.numbers.cpu().reshape(*batch, -1) // width
    if not rows.eq(rows[..., :1]).all():
        return True
    return False if rows[..., 0].equal(before) else rows[..., 0]


def _watched(unflatten: Callable[[list[Any]], Any], results: Iterable[Any]) -> Any:
    """The end of a `tree_map`, whose function runs as `results` is read."""
    if not _state.witnesses:
        return unflatten(list(results))
    by_rank = sorted(_state.witnesses.items(), key=lambda item: item[0])  # the highest counts
    watcher, outer = _Watcher([(t, rank) for (_, rank), t in by_rank]), _state.traces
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
    def __init__(self, witnesses: list[tuple[Tensor, int]]) -> None:
        super().__init__()
        self.traces = {
            id(t): _Trace(weakref.ref(t), id(t), tuple(t.shape), rank) for t, rank in witnesses
        }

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
        deciding = alike or [trace for _, trace in given]  # a reduction, say, has none alike
        if not deciding:
            return None
        first, shape = deciding[0], tuple(result.shape)
        if alike and all([_numbers_match(first, other) for other in alike[1:]]):
            return first
        if any(map(_has_moved, deciding)):
            return first._replace(numbers=True)
        has_rows = shape[: first.rank] == first.shape[: first.rank]
        return first._replace(shape=shape, numbers=False) if has_rows else None


def _numbers_of(trace: _Trace) -> Tensor:
    return positions(trace.shape) if isinstance(trace.numbers, bool) else trace.numbers


def _has_moved(trace: _Trace) -> bool:
    """A reshape, or a choice among each row's features, leaves the rows in their order."""
    if isinstance(trace.numbers, bool):
        return trace.numbers
    count, numbers = math.prod(trace.shape[: trace.rank]), trace.numbers.cpu()
    if numbers.numel() % count:
        return True
    rows = numbers.reshape(count, numbers.numel() // count) // math.prod(trace.shape[trace.rank :])
    return not rows.eq(positions((count, 1))).all()


def _numbers_match(one: _Trace, other: _Trace) -> bool:
    if isinstance(one.numbers, Tensor) and isinstance(other.numbers, Tensor):
        return one.numbers.equal(other.numbers)
    return one.numbers is other.numbers
