"""Looking for sizes at which a function works.

Correct code may need particular sizes: a multiple of its heads, the width of a layer, an image that
its convolutions fit. So a failure suggests other sizes, and stands only if none gets past it.
Distinct dimensions keep distinct sizes, so that no mistake passes by chance.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterator

import torch

from .calling import Call, Target
from .judging import guard_of, is_about_values
from .sizes import Choice, Dimensions

_MOST_CALLS, _MOST_SECONDS, _MOST_ELEMENTS = 60, 5.0, 1 << 21
_IMAGES = (32, 28, 64, 84, 96, 16, 128, 224, 8, 256)
_BASES = (7, 11, 3)
"""In place of the primes of dimensions that grow together, to keep their product small."""
_SIDE = re.compile(r"(?i)h|w|height|width|rows|cols|columns")
_NO_SIZE = re.compile(
    r"(?i)(dim(ension)?s?|axis|operand|number|entry|index|rank|argument|groups|line)[ =:#]*\(?-?\d+"
    r"|\d+(-?D\b|-dim| problem| dimension)|\b[a-z_]+\d\w*"
)
_NOT_OF_SIZES = re.compile(
    r"(?i)dtype|scalar type|bias type|bool|convert it|be cast|unsupported operand|the ~\w+ length|"
    r"number of dimensions|\dD input|to unpack"
)
_RESHAPING = ("view", "reshape", "unflatten")
_ALONG_THE_LAST = ("linear", "matmul", "mm", "layer_norm", "rms_norm")


def search(target: Target, choice: Choice, announce: Callable[[], None]) -> Call:
    """A call that passes, or else the one that came furthest. Each is announced first."""
    announce()
    best, tried, end = target.call(choice), {choice}, time.monotonic() + _MOST_SECONDS
    waiting = _suggestions(best, target)
    while best.error and not best.broadcast and len(tried) < _MOST_CALLS and time.monotonic() < end:
        target.return_to(best)
        if (choice := next(waiting, best.choice)) is best.choice:
            break
        if choice not in tried and _is_small(choice, target.dimensions):
            tried.add(choice)
            announce()
            call = target.call(choice)
            if call.has_passed or call.progress > best.progress:
                best, waiting = call, _suggestions(call, target)
    target.return_to(best)
    return best


def _is_small(choice: Choice, dimensions: Dimensions) -> bool:
    sizes = dimensions.sizes | dict(choice.sizes)
    rows = math.prod(sizes.get(name, 1) for name in dimensions.leading)
    return all(
        rows * math.prod(sizes.get(d, 1) if isinstance(d, str) else d for d in layout)
        <= _MOST_ELEMENTS
        for layout in dimensions.layouts
    )


def _suggestions(call: Call, target: Target) -> Iterator[Choice]:
    choice, dimensions = call.choice, target.dimensions
    text = f"{call.error} {guard_of(call) or ''}"
    if re.search(r"require.? grad|grad_fn", text):
        yield choice._replace(has_grads=True)
    if is_about_values(call) or re.search(r"(?i)out of (bounds|range)|negative|-1", text):
        yield choice._replace(has_ones=True)
    if isinstance(call.error, (KeyError, AttributeError, NameError, OSError)):
        return
    failure = _Failure(call, text, dimensions)
    yield from failure.numbers()
    if (
        failure.has_other_sizes
        and not failure.is_overrun()
        and not _NOT_OF_SIZES.search(str(call.error))
    ):
        yield from failure.pins()
        yield from failure.multiples()
        yield from failure.images()
        yield from failure.squares()


class _Failure:
    """The sizes that an error speaks of."""

    def __init__(self, call: Call, text: str, dimensions: Dimensions) -> None:
        self._choice, self._dimensions, self._sizes = call.choice, dimensions, dimensions.sizes
        self._text = text
        arguments = call.operation.arguments if call.operation else []
        tensors = [t for t in arguments if isinstance(t, torch.Tensor) and not t.is_nested]
        self._operation = call.operation.name if call.operation else ""
        self._weights = [n for t in tensors if isinstance(t, torch.nn.Parameter) for n in t.shape]
        self._tensors, self._integers = tensors, [n for n in arguments if type(n) is int]
        self._input = list(tensors[0].shape) if tensors else []
        self._given = [n for n in arguments if type(n) is int and n > 1 and self._is_rigid(n)]
        spoken = [int(n) for n in re.findall(r"\d{1,9}", _NO_SIZE.sub(" ", text))]
        self._is_silent = not any(map(dimensions.name_of, spoken))
        """It names no size of ours, as when an `assert` fails."""
        if self._is_silent:
            spoken += [n for t in tensors for n in t.shape] + self._given
        self._spoken = [n for n in dict.fromkeys(spoken) if n > 0]
        self._rigid = [n for n in self._spoken if self._is_rigid(n)]
        self.has_other_sizes = bool(
            self._is_silent or self._rigid or self._given or self._is_scaled()
        )
        """Otherwise two of our dimensions have met, and no sizes can mend that."""
        self._free = [name for name in dimensions.primes if name not in dimensions.settled]

    def _is_rigid(self, size: int) -> bool:
        return self._dimensions.name_of(size) is None

    def _is_scaled(self) -> bool:
        return any((self._dimensions.name_of(n) or "0")[0].isdigit() for n in self._spoken)

    def is_overrun(self) -> bool:
        """Whether one dimension is indexed as far as another goes. A larger size hides that."""
        found = re.search(r"index (\d+) is out of bounds", self._text)
        if found is None or int(found[1]) in self._dimensions.constants:
            return False
        return bool({int(found[1]), int(found[1]) + 1} & {*self._dimensions.primes.values()})

    def _involved(self) -> list[str]:
        """The last first, as features need sizes more often than batches do."""
        found = [
            name for name in self._free if any(n % self._sizes[name] == 0 for n in self._spoken)
        ]
        return list(dict.fromkeys([*found[::-1], *self._free[::-1]]))

    def pins(self) -> Iterator[Choice]:
        """A dimension takes a size that the code has fixed, such as the width of a layer."""
        dimensions, sizes = self._dimensions, self._sizes
        declared = [dim for layout in dimensions.layouts for dim in layout]
        lasts = {layout[-1] for layout in dimensions.layouts if layout}
        is_first = not (self._choice.sizes or dimensions.settled)
        names = [
            name
            for name in self._involved()
            if name not in dimensions.leading | dimensions.passed
            and sizes[name] == dimensions.primes[name]
            and (name in lasts or not (is_first and self._operation in _ALONG_THE_LAST))
        ]
        wanted = [
            n for n in self._rigid if n not in declared or (n in self._weights and not is_first)
        ]
        if self._operation.startswith(("conv", "linear")):  # or swapped dimensions would pass
            wanted = [size for size in wanted if size not in self._input]
        wanted += [math.prod(self._given)] * (len(self._given) > 1)
        for name in names:
            if self._is_silent or sizes[name] in self._spoken or self._given:
                for size in wanted:
                    if size > 1 or self._operation.startswith("conv"):
                        yield self._choice.resized(**{name: size})
        for name in [name for name in names if name in lasts and self._operation == "linear"]:
            found, needed = self._input[-1], self._tensors[1].shape[-1]  # joined to others
            if sizes[name] < found and (size := sizes[name] + needed - found) > 1:
                yield from [self._choice.resized(**{name: size})] * (size not in sizes.values())

    def numbers(self) -> Iterator[Choice]:
        """A made-up integer, or `_`, may be meant as any other size."""
        dimensions = self._dimensions
        declared = [dim for layout in dimensions.layouts for dim in layout if isinstance(dim, int)]
        for name in [*dimensions.numbers, *["_"] * ("_" in self._free)]:
            for size in dict.fromkeys([*self._spoken, 1, *self._sizes.values(), *declared]):
                yield self._choice.resized(**{name: size})

    def multiples(self) -> Iterator[Choice]:
        """Dimensions become different multiples of a factor."""
        primes, sizes = self._dimensions.primes, self._sizes
        named = [n for n in self._spoken if n not in self._rigid]
        is_rounded = any(0.5 < n / size < 2 for n in self._rigid for size in named)
        if self._operation == "linear" and abs(self._input[-1] - self._tensors[1].shape[-1]) > 8:
            return  # more than rounding is wrong, and a layer takes one width alone
        is_too_small = re.search(r"(?i)kernel size|too small|out of (range|bounds)", self._text)
        if not (self._is_silent or self._given or self._is_scaled() or is_rounded or is_too_small):
            return
        names = [
            name
            for name in self._involved()
            if sizes[name] % primes[name] == 0 or sizes[name] not in self._dimensions.constants
        ]
        inner = [name for name in names if name not in self._dimensions.leading]
        sides = [name for name in inner if _SIDE.fullmatch(name)] or inner[:2]
        groups = [names[:1], sides, inner, *[[name] for name in names], names]
        factors = [math.lcm(*self._given), math.prod(self._given)] * bool(self._given)
        for factor in dict.fromkeys([*factors, 8, 16, 32, 12]):
            for group in groups:
                fresh = [name for name in group if sizes[name] == primes[name]]
                bases = sizes | dict(zip(fresh, _BASES, strict=False)) if len(group) > 1 else sizes
                if factor <= 4096:
                    yield self._choice.resized(**{name: bases[name] * factor for name in group})

    def images(self) -> Iterator[Choice]:
        """Height and width take one of the usual sizes, for a layer that only one size fits."""
        dimensions = self._dimensions
        if not (self._weights or self._given or self._is_silent):
            return
        spelled = sorted(n for n in dimensions.constants if 16 <= n <= 256 and n % 4 == 0)[:8]
        for layout in sorted(dimensions.layouts, key=str):
            names = [d for d in layout if d in self._free and d not in dimensions.leading]
            sides = [str(d) for d in names if _SIDE.fullmatch(str(d))]
            sides = sides or [str(d) for d in layout[-2:] if d in names and len(layout) > 2]
            others = [str(d) for d in names if d not in sides]
            for size in dict.fromkeys([*_IMAGES[:4], *spelled, *_IMAGES]) if sides else ():
                square = self._choice.resized(**dict.fromkeys(sides, size))
                for n in self._weights if len(others) == 1 else ():  # flattened with its channels
                    if n in (size * size, 3 * size * size):
                        yield square.resized(**{others[0]: n // size**2})
                yield square

    def squares(self) -> Iterator[Choice]:
        """Tokens that are laid out as a grid, with or without one more for the class."""
        if len(set(self._integers)) < len(self._integers) and self._operation in _RESHAPING:
            for name in [name for name in self._free if name not in self._dimensions.leading]:
                yield from [self._choice.resized(**{name: size}) for size in (49, 50)]
