"""Constraints on a tensor's values: finding the rows that break them, and drawing valid ones."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.dtypes import dtype_name, integer_range
from .._base.errors import brief, mismatch
from .._base.torch import assert_in_graph, can_read, is_compiling, run_while_tracing
from .._base.torch.backports import indexed
from .._leaves import Shape
from .._leaves.casting import comparable
from .bounds import ORDERED, Bound, aligned, bound_text, mapped, number_at, numbers_in, shape_of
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
    bound: Bound | None = None
    """The bound, if it differs by element. It may be long, so `text` leaves it out."""


class Offence(NamedTuple):
    """A rule that some rows break."""

    expected: str
    found: str
    rows: Tensor


@dataclass(frozen=True)
class Constraints:
    """What every value of a field must satisfy. NaN satisfies no bound."""

    gt: Bound | None = None
    ge: Bound | None = None
    lt: Bound | None = None
    le: Bound | None = None
    multiple_of: float | None = None
    finite: bool = False
    one_hot: bool = False

    def to_dict(self) -> dict[str, Any]:
        """The constraints that are set."""
        pairs = [(field.name, getattr(self, field.name)) for field in dataclasses.fields(self)]
        return {name: value for name, value in pairs if value is not None and value is not False}

    def by_element(self) -> Elements:
        """These constraints as ones whose bounds are numbers."""
        if tuple in (type(self.gt), type(self.ge), type(self.lt), type(self.le)):
            return _elements(self)
        return Elements((), (self,), (0,))

    def is_satisfiable(self, dtype: torch.dtype) -> bool:
        """Whether each element's bounds admit some value of a real dtype."""
        ranges = [limits.closed_range(dtype) for limits in self.by_element().distinct]
        return all(low <= high for low, high in ranges)

    def offences(self, values: Tensor, rank: int) -> Iterator[Offence]:
        """Each broken rule, with a mask over the first `rank` dimensions."""
        summaries: dict[Any, Tensor] = {}  # rules share them
        for rule in self._list_rules():
            if not can_read(values):
                assert_in_graph(
                    rule.holds(values).all(), f"expected {_spelled(rule.text, rule.bound)}"
                )
            elif values.numel():
                yield from _scan(rule, values.detach(), rank, summaries)

    def verdicts(self, values: Tensor) -> list[Tensor]:
        """Flags that are all true if no rule is broken. They are not read."""
        flags, values = [], values.detach()
        extremes = None
        for rule in self._list_rules() if values.numel() else ():
            if rule.summary and not values.is_complex():
                extremes = _extremes(values) if extremes is None else extremes
                flags.append(rule.holds(extremes).all())
            else:
                rows = _as_rows(rule, values, 0)
                flags += [
                    rule.holds(piece).all() for piece in torch.split(rows, _rows_in_piece(rows))
                ]
        return flags

    def _list_rules(self) -> list[_Rule]:
        rules = []
        for name, symbol in _SYMBOLS.items():
            if type(limit := getattr(self, name)) is tuple:
                within = functools.partial(_within_each, name, limit)
                rules.append(_Rule(f"values {symbol}", within, None, limit))
            elif limit is not None:
                within = functools.partial(_within, name, limit)
                rules.append(_Rule(f"values {symbol} {limit}", within, _extremes))
        if self.finite:
            summary = _extremes if any([rule.summary for rule in rules]) else _total
            rules.insert(0, _Rule("finite values", _is_finite, summary))
        if (step := self.multiple_of) is not None:
            rules.append(_Rule(f"multiples of {step}", functools.partial(_is_multiple, step)))
        if self.one_hot:
            rules.append(_Rule("one-hot vectors", _is_one_hot))
        return rules

    def draw(self, shape: Shape, dtype: torch.dtype, device: torch.device | None) -> Tensor:
        """Uniform random values that satisfy these constraints."""
        device = device or torch.get_default_device()
        if self.one_hot:
            hot = torch.randint(max(shape[-1], 1), (*shape[:-1], 1), device=device)
            return (hot == torch.arange(shape[-1], device=device)).to(dtype)
        if dtype.is_complex:
            return torch.rand(shape, dtype=torch.complex128, device="cpu").to(device, dtype)
        if (elements := self.by_element()).shape:
            return elements.assemble(shape, lambda each, part: each.draw(part, dtype, device))
        low, high = self.closed_range(dtype)
        if low > high:
            raise mismatch(f"bounds that some {dtype_name(dtype)} lies within", str(self.to_dict()))
        if dtype.is_floating_point and self.multiple_of is None:
            low, high = self._narrow(low, high, 1)
            weight = torch.rand(shape, dtype=torch.float64, device="cpu")
            drawn: Tensor = low * (1 - weight) + high * weight  # high - low may overflow
            return drawn.clamp(low, high).to(device, dtype)
        step = self.multiple_of or 1
        low, high = self._narrow(low, high, 99 * step)
        first, last = int(-(-low // step)), int(high // step)
        if first > last:
            raise mismatch(f"bounds that hold a multiple of {step}", str(self.to_dict()))
        counts = torch.randint(first, min(last + 1, 2**63 - 1), shape, device="cpu")
        return (counts.double() if isinstance(step, float) else counts).mul(step).to(device, dtype)

    def closed_range(self, dtype: torch.dtype) -> tuple[Any, Any]:
        """The least and the greatest value of a real dtype that the bounds, all numbers, admit."""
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

    def bounded_sides(self) -> tuple[bool, bool]:
        """Whether the bounds, all numbers, close the lower side, and the upper."""
        return (
            self.gt not in (None, -math.inf) or self.ge not in (None, -math.inf),
            self.lt not in (None, math.inf) or self.le not in (None, math.inf),
        )

    def _narrow(self, low: Any, high: Any, span: float) -> tuple[Any, Any]:
        """Keep a side that has no bound near the other one, or near zero."""
        has_low, has_high = self.bounded_sides()
        if not has_low:
            low = max(low, high - span if has_high and high <= 0 else 0)
        return low, high if has_high else min(high, low + span)


class Elements(NamedTuple):
    """Which constraints hold at each element of some trailing dimensions."""

    shape: Shape
    distinct: tuple[Constraints, ...]
    which: tuple[int, ...]
    """For each element in order, its place in `distinct`."""

    def assemble(self, shape: Shape, make: Callable[[Constraints, Shape], Tensor]) -> Tensor:
        """A tensor of a shape, with one call of `make` for all elements that are bounded alike."""
        if len(self.distinct) == 1:
            return make(self.distinct[0], shape)
        rank = len(shape) - len(self.shape)
        which = np.broadcast_to(np.reshape(self.which, self.shape), shape[rank:]).ravel()
        counts = np.bincount(which, minlength=len(self.distinct)).tolist()
        pairs = zip(self.distinct, counts, strict=True)
        grouped = torch.cat([make(each, (*shape[:rank], count)) for each, count in pairs], -1)
        order = torch.tensor(which.argsort(kind="stable").argsort(), device=grouped.device)
        return indexed(grouped, (..., order)).reshape(shape)


def _group_elements(constraints: Constraints) -> Elements:
    shape, rows = aligned(*[getattr(constraints, name) for name in ORDERED])
    places: dict[tuple[Any, ...], int] = {}
    which = tuple([places.setdefault(row, len(places)) for row in rows])
    distinct = [
        dataclasses.replace(constraints, **dict(zip(ORDERED, row, strict=True))) for row in places
    ]
    return Elements(shape, tuple(distinct), which)


_elements: Callable[[Constraints], Elements] = functools.lru_cache(256)(_group_elements)


def _as_rows(rule: _Rule, values: Tensor, rank: int) -> Tensor:
    """The values with a first dimension that can be cut: a bound's own must stay whole."""
    return values if rank or values.ndim > max(len(shape_of(rule.bound)), 1) else values[None]


def _rows_in_piece(rows: Tensor) -> int:
    return max(1, _PIECE * len(rows) // rows.numel())


def _scan(
    rule: _Rule, values: Tensor, rank: int, summaries: dict[Any, Tensor]
) -> Iterator[Offence]:
    spanned, rows = len(shape_of(rule.bound)), _as_rows(rule, values, rank)
    lead = max(rank, 1)
    mask, found = None, ""
    step = _rows_in_piece(rows)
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
                place = tuple(map(int, first))
                found = _number(piece[place])
                if spanned:
                    place = place[-spanned:]
                    found += f" at {list(place)} (bound {number_at(rule.bound, place)})"
            mask[start : start + step] = bad.reshape(*piece.shape[:lead], -1).any(-1)
    if mask is not None:
        yield Offence(_spelled(rule.text, rule.bound), found, mask if rank else mask.any())


def _number(value: Tensor) -> str:
    number = value.tolist()
    return f"{number:.8g}" if isinstance(number, float) else brief(number)


def _is_finite(tensor: Tensor) -> Tensor:
    return comparable(tensor).isfinite()


def _total(tensor: Tensor) -> Tensor:
    return comparable(tensor).sum()[None]


def _extremes(tensor: Tensor) -> Tensor:
    """The least and the greatest element, both NaN if any is."""
    if tensor.is_complex():
        return _total(tensor)
    if tensor.dtype is torch.uint64:
        return _flip_sign(_extremes(_flip_sign(tensor))).view(torch.uint64)
    return torch.stack(comparable(tensor).aminmax())


def _flip_sign(tensor: Tensor) -> Tensor:
    """uint64, which torch cannot order, as int64 less 2**63."""
    return tensor.view(torch.int64) ^ -(2**63)


def _edge(name: str, limit: float, dtype: torch.dtype) -> Any:
    """The last value of `dtype` on the right side of a bound."""
    if dtype.is_floating_point:
        if abs(limit) > torch.finfo(dtype).max:
            return limit
        edge = torch.tensor(limit, dtype=dtype, device="cpu")
        if name in ("gt", "lt") and dtype.itemsize > 1:
            edge = edge.nextafter(edge.new_tensor(math.inf if name == "gt" else -math.inf))
        return edge.item()
    if math.isinf(limit):
        return limit
    rounded = math.ceil(limit) if name in ("ge", "lt") else math.floor(limit)
    return rounded + {"gt": 1, "lt": -1}.get(name, 0)


def _in_range(name: str, limit: float, dtype: torch.dtype) -> float:
    """A bound that a floating dtype holds, and that admits just the values that `limit` does."""
    largest = torch.finfo(dtype).max
    if abs(limit) <= largest or abs(limit) == math.inf:
        return float(limit)
    is_outer = (name in ("ge", "lt")) == (limit > 0)
    return (math.inf if is_outer else largest) * (1 if limit > 0 else -1)


def _within(name: str, limit: float, tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.zeros_like(tensor, dtype=torch.bool)
    tensor = comparable(tensor)
    if tensor.is_floating_point():
        return getattr(operator, name)(tensor, _in_range(name, limit, tensor.dtype))  # type: ignore[no-any-return]
    # torch wraps a number that the dtype cannot hold: it finds uint8 1 not less than 256.
    low, high = integer_range(tensor.dtype)
    edge, is_lower = _edge(name, limit, tensor.dtype), name[0] == "g"
    if not low <= edge <= high:
        return torch.full_like(tensor, (edge < low) == is_lower, dtype=torch.bool)
    if tensor.dtype is torch.uint64:
        tensor, edge = _flip_sign(tensor), edge - 2**63
    return tensor >= edge if is_lower else tensor <= edge  # type: ignore[no-any-return]


def _within_each(name: str, bound: Bound, tensor: Tensor) -> Tensor:
    """`_within`, for a bound that differs by element."""
    if tensor.is_complex():
        return torch.zeros_like(tensor, dtype=torch.bool)
    tensor = comparable(tensor)
    edges, dtype, possible = _edges(name, bound, tensor.dtype)
    tensor = _flip_sign(tensor) if tensor.dtype is torch.uint64 else tensor.to(dtype)
    test = name if dtype.is_floating_point else f"{name[0]}e"
    within: Tensor = getattr(operator, test)(tensor, _constant(edges, tensor))
    return within if possible is None else within & _constant(possible, within)


def _constant(numbers: Any, like: Tensor) -> Tensor:
    """Kept on an accelerator, as a graph that is being captured cannot copy from the host."""
    if like.is_cpu or like.is_meta or is_compiling():
        return like.new_tensor(numbers)
    if (key := (numbers, like.dtype, like.device)) not in _constants:
        _constants[key] = like.new_tensor(numbers)
    return _constants[key]


_constants: dict[Any, Tensor] = {}  # never evicted: a captured graph holds their addresses


@run_while_tracing
def _spelled(text: str, bound: Bound | None) -> str:
    return text if bound is None else f"{text} {bound_text(bound)}"


@run_while_tracing
def _edges(name: str, bound: Bound, dtype: torch.dtype) -> tuple[Any, torch.dtype, Any]:
    """What to compare with, in which dtype, and which elements can pass at all if some cannot."""
    return _cached_edges(name, bound, dtype)


def _find_edges(name: str, bound: Bound, dtype: torch.dtype) -> tuple[Any, torch.dtype, Any]:
    if dtype.is_floating_point:
        return mapped(lambda number: _in_range(name, number, dtype), bound), dtype, None
    low, high = integer_range(dtype)
    edges = mapped(lambda number: _edge(name, number, dtype), bound)
    possible = mapped(lambda edge: edge <= high if name[0] == "g" else edge >= low, edges)
    shift = 2**63 * (dtype is torch.uint64)
    return (
        mapped(lambda edge: min(max(edge, low), high) - shift, edges),
        torch.int64 if shift else dtype,
        None if all(numbers_in(possible)) else possible,
    )


_cached_edges: Callable[..., tuple[Any, torch.dtype, Any]] = functools.lru_cache(256)(_find_edges)


def _is_multiple(step: float, tensor: Tensor) -> Tensor:
    if step == int(step) and not tensor.is_floating_point():
        return tensor.long() % int(step) == 0
    # 0.3 is a multiple of 0.1 up to the rounding of each.
    rounding = torch.finfo(tensor.dtype if tensor.is_floating_point() else torch.float64).eps
    wide = tensor.float() if tensor.is_floating_point() and tensor.itemsize < 8 else tensor.double()
    count = wide / step
    is_near = (count - count.round()).abs() <= 2 * rounding * count.abs()
    return is_near | (count.isinf() & wide.isfinite())


def _is_one_hot(tensor: Tensor) -> Tensor:
    tensor = comparable(tensor)
    return ((tensor == 1).sum(-1) == 1) & ((tensor != 0).sum(-1) == 1)
