"""Constraints on a tensor's values: finding the rows that break them, and drawing valid ones."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from .._compat import assert_in_graph, is_compiling
from .._dtypes import dtype_name, integer_range
from .._errors import brief, mismatch
from .._leaves import Shape
from .markers import Marker

Finite: Final[Marker] = Marker("Finite")
"""In `Annotated`: no NaN and no infinity."""

OneHot: Final[Marker] = Marker("OneHot")
"""In `Annotated`: along the last dimension, a single 1 among zeros."""

_PIECE = 1 << 21  # elements scanned at a time, which bounds the memory that a scan takes
_SYMBOLS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}


class _Rule(NamedTuple):
    text: str
    holds: Callable[[Tensor], Tensor]
    """Elementwise, or over the last dimension."""
    summary: Callable[[Tensor], Tensor] | None = None
    """A cheap reduction. If the rule holds for it, it holds for every element."""


class Offence(NamedTuple):
    """A rule that some rows break."""

    expected: str
    found: str
    rows: Tensor


@dataclass(frozen=True)
class Constraints:
    """What every value of a field must satisfy. NaN satisfies no bound."""

    gt: float | None = None
    ge: float | None = None
    lt: float | None = None
    le: float | None = None
    multiple_of: float | None = None
    finite: bool = False
    one_hot: bool = False

    def to_dict(self) -> dict[str, Any]:
        """The constraints that are set."""
        pairs = dataclasses.asdict(self).items()
        return {name: value for name, value in pairs if value is not None and value is not False}

    def offences(self, values: Tensor, rank: int) -> Iterator[Offence]:
        """Each broken rule, with a mask over the first `rank` dimensions."""
        summaries: dict[Any, Tensor] = {}  # rules share them
        for rule in self._rules():
            if is_compiling():
                assert_in_graph(rule.holds(values).all(), f"expected {rule.text}")
            elif values.numel() and not values.is_meta:
                yield from _scan(rule, values.detach(), rank, summaries)

    def _rules(self) -> list[_Rule]:
        rules = []
        for name, symbol in _SYMBOLS.items():
            if (limit := getattr(self, name)) is not None:
                within = functools.partial(_within, name, limit)
                rules.append(_Rule(f"values {symbol} {limit}", within, _extremes))
        if self.finite:
            rules.insert(0, _Rule("finite values", _is_finite, _extremes if rules else _total))
        if (step := self.multiple_of) is not None:
            rules.append(_Rule(f"multiples of {step}", functools.partial(_is_multiple, step)))
        if self.one_hot:
            rules.append(_Rule("one-hot vectors", _is_one_hot))
        return rules

    def draw(self, shape: Shape, dtype: torch.dtype, device: torch.device | None) -> Tensor:
        """Uniform random values that satisfy these constraints."""
        if self.one_hot:
            hot = torch.randint(max(shape[-1], 1), (*shape[:-1], 1), device=device)
            return (hot == torch.arange(shape[-1], device=device)).to(dtype)
        if dtype.is_complex:
            return torch.rand(shape, dtype=torch.complex128, device=device).to(dtype)
        low, high = self.closed_range(dtype)
        if low > high:
            raise mismatch(f"bounds that some {dtype_name(dtype)} lies within", str(self.to_dict()))
        if dtype.is_floating_point and self.multiple_of is None:
            low, high = self._narrowed(low, high, 1)
            weight = torch.rand(shape, dtype=torch.float64, device="cpu")
            drawn: Tensor = low * (1 - weight) + high * weight  # high - low may overflow
            return drawn.clamp(low, high).to(device, dtype)
        step = self.multiple_of or 1
        low, high = self._narrowed(low, high, 99 * step)
        first, last = int(-(-low // step)), int(high // step)
        if first > last:
            raise mismatch(f"bounds that hold a multiple of {step}", str(self.to_dict()))
        counts = torch.randint(first, min(last + 1, 2**63 - 1), shape, device=device)
        return (counts.double() * step if isinstance(step, float) else counts * step).to(dtype)

    def closed_range(self, dtype: torch.dtype) -> tuple[Any, Any]:
        """The least and the greatest value of a real dtype that the bounds admit."""
        low: Any
        high: Any
        if dtype.is_floating_point:
            low, high = torch.finfo(dtype).min, torch.finfo(dtype).max
        else:
            low, high = integer_range(dtype)
        for name in _SYMBOLS:
            if (limit := getattr(self, name)) is not None:
                edge = _edge(name, limit, dtype)
                low, high = (max(low, edge), high) if name[0] == "g" else (low, min(high, edge))
        return low, high

    def _narrowed(self, low: Any, high: Any, span: float) -> tuple[Any, Any]:
        """Keep a side that has no bound near the other one, or near zero."""
        has_low = any(limit is not None and limit > -math.inf for limit in (self.gt, self.ge))
        has_high = any(limit is not None and limit < math.inf for limit in (self.lt, self.le))
        if not has_low:
            low = max(low, high - span if has_high and high <= 0 else 0)
        return low, high if has_high else min(high, low + span)


def _scan(
    rule: _Rule, values: Tensor, rank: int, summaries: dict[Any, Tensor]
) -> Iterator[Offence]:
    rows = values if rank or values.ndim > 1 else values[None]
    lead = max(rank, 1)
    mask, found = None, ""
    step = max(1, _PIECE * len(rows) // rows.numel())
    for start in range(0, len(rows), step):
        piece = rows[start : start + step]
        if rule.summary:
            if (rule.summary, start) not in summaries:
                summaries[rule.summary, start] = rule.summary(piece)
            if all(rule.holds(summaries[rule.summary, start]).tolist()):
                continue
        bad = ~rule.holds(piece)
        if bad.any():
            if mask is None:
                mask = bad.new_zeros(rows.shape[:lead])
                first = torch.unravel_index(bad.reshape(-1).byte().argmax(), bad.shape)
                found = _number(piece[tuple(map(int, first))])
            mask[start : start + step] = bad.reshape(*piece.shape[:lead], -1).any(-1)
    if mask is not None:
        yield Offence(rule.text, found, mask if rank else mask.any())


def _number(value: Tensor) -> str:
    number = value.tolist()
    return f"{number:.8g}" if isinstance(number, float) else brief(number)


def _widened(tensor: Tensor) -> Tensor:
    """The same values in a dtype that torch can compare and reduce."""
    if tensor.dtype in (torch.bool, torch.uint16, torch.uint32):
        return tensor.long()
    if tensor.dtype is torch.complex32:
        return tensor.to(torch.complex64)
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _is_finite(tensor: Tensor) -> Tensor:
    return _widened(tensor).isfinite()


def _total(tensor: Tensor) -> Tensor:
    return _widened(tensor).sum()[None]


def _extremes(tensor: Tensor) -> Tensor:
    """The least and the greatest element, both NaN if any is."""
    if tensor.is_complex():
        return _total(tensor)
    if tensor.dtype is torch.uint64:
        return _flip_sign(_extremes(_flip_sign(tensor))).view(torch.uint64)
    return torch.stack(_widened(tensor).aminmax())


def _flip_sign(tensor: Tensor) -> Tensor:
    """uint64, which torch cannot order, as int64 less 2**63."""
    return tensor.view(torch.int64) ^ -(2**63)


def _edge(name: str, limit: float, dtype: torch.dtype) -> Any:
    """The last value of `dtype` on the right side of a bound."""
    if dtype.is_floating_point:
        if abs(limit) > torch.finfo(dtype).max:
            return limit
        edge = torch.tensor(limit, dtype=dtype)
        if name in ("gt", "lt") and dtype.itemsize > 1:
            edge = edge.nextafter(edge.new_tensor(math.inf if name == "gt" else -math.inf))
        return edge.item()
    if math.isinf(limit):
        return limit
    rounded = math.ceil(limit) if name in ("ge", "lt") else math.floor(limit)
    return rounded + {"gt": 1, "lt": -1}.get(name, 0)


def _within(name: str, limit: float, tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.zeros_like(tensor, dtype=torch.bool)
    tensor = _widened(tensor)
    if tensor.is_floating_point():
        wide = tensor.double() if abs(limit) > torch.finfo(tensor.dtype).max else tensor
        return getattr(operator, name)(wide, float(limit))  # type: ignore[no-any-return]
    # torch wraps a number that the dtype cannot hold: it finds uint8 1 not less than 256.
    low, high = integer_range(tensor.dtype)
    edge, is_lower = _edge(name, limit, tensor.dtype), name[0] == "g"
    if not low <= edge <= high:
        return torch.full_like(tensor, (edge < low) == is_lower, dtype=torch.bool)
    if tensor.dtype is torch.uint64:
        tensor, edge = _flip_sign(tensor), edge - 2**63
    return tensor >= edge if is_lower else tensor <= edge  # type: ignore[no-any-return]


def _is_multiple(step: float, tensor: Tensor) -> Tensor:
    if isinstance(step, int) and not tensor.is_floating_point():
        return tensor.long() % step == 0
    # 0.3 is a multiple of 0.1 up to the rounding of each.
    rounding = torch.finfo(tensor.dtype if tensor.is_floating_point() else torch.float64).eps
    count = tensor.double() / step
    return (count - count.round()).abs() <= 2 * rounding * count.abs()


def _is_one_hot(tensor: Tensor) -> Tensor:
    tensor = _widened(tensor)
    return ((tensor == 1).sum(-1) == 1) & ((tensor != 0).sum(-1) == 1)
