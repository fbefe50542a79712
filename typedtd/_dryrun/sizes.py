"""The sizes of a made-up call's dimensions, and the names that they give to shapes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_NEAR = 4
_AFFIXES = re.compile(r"^(n|num|d|max)_|_(dim|dims|size|len|length|count)$|s$")


class Choice(NamedTuple):
    """How one call differs from the first."""

    sizes: tuple[tuple[str, int], ...] = ()
    has_ones: bool = False
    """Integers are all 1, where they would be 0 or 1."""
    has_grads: bool = False
    """Floating tensors require gradients."""
    arguments: tuple[tuple[str, Any], ...] = ()

    def resized(self, **sizes: int) -> Choice:
        """With other sizes for some dimensions."""
        return self._replace(sizes=tuple(sorted((dict(self.sizes) | sizes).items())))


class Dimensions:
    """Each has its own prime, so that none fits another by chance, and a size tells its name."""

    def __init__(self, constants: Iterable[int]) -> None:
        self.constants = set(constants)
        """Sizes that the code spells out, or that its modules have."""
        self.primes: dict[str, int] = {}
        self.settled: dict[str, int] = {}
        """Sizes that an example, or a module's constructor, has given."""
        self.numbers: dict[str, int] = {}
        """Made-up integers that no dimension is known for."""
        self.leading: set[str] = set()
        """The batch dimensions."""
        self.passed: set[str] = set()
        """Those that a module is built for, so that no size of its own is meant for them."""
        self.layouts: set[tuple[int | str, ...]] = set()
        """The dimensions of each tensor after its batch."""
        self.choice = Choice()
        self.offsets: dict[int, tuple[str, int]] = {}
        """The sizes that the present call has made by adding to a dimension."""

    def size(self, name: str) -> int:
        """In the present call."""
        if name not in self.primes and name not in self.numbers:
            self.primes[name] = next(filter(self._is_distinct, _primes()))
        return self.sizes[name]

    def _is_distinct(self, prime: int) -> bool:
        """Cropping or halving a dimension must not give another's size either."""
        near = {*range(prime - _NEAR, prime + _NEAR + 1), prime // 2, (prime + 1) // 2}
        return prime not in self.constants and near.isdisjoint(self.primes.values())

    def choose(self, choice: Choice) -> None:
        """Begin a call."""
        self.choice, self.offsets = choice, {}

    def note_change(self, before: int, after: int) -> None:
        """A dimension has been cut, or lengthened, from one size to another."""
        if 0 < abs(after - before) <= _NEAR and after > _NEAR and after not in self.constants:
            named = {size: (name, 0) for name, size in self.sizes.items() if name in self.primes}
            if after not in named and (origin := (self.offsets | named).get(before)):
                self.offsets.setdefault(after, (origin[0], origin[1] + after - before))

    @property
    def sizes(self) -> dict[str, int]:
        """Of all that have been asked for."""
        return self.primes | self.numbers | self.settled | dict(self.choice.sizes)

    def named_like(self, parameter: str) -> str | None:
        """The dimension that an integer is for, as `num_actions` is for `actions`."""
        if parameter in self.primes:
            return parameter
        return next((name for name in self.primes if _stem(name) == _stem(parameter)), None)

    def name_of(self, size: int) -> str | None:
        """Such as `time`, `envs*time` or `time-1`; None for a size that depends on none."""
        sizes = {name: n for name, n in self.sizes.items() if name in self.primes and n > 1}
        if exact := [name for name, n in sizes.items() if n == size]:
            return exact[0]
        if size in self.constants or size < 2:
            return None
        if size in self.offsets:
            return "{}{:+}".format(*self.offsets[size])
        factors: list[str] = []
        rest = size
        shifted = {f"({name}{step:+})": n for n, (name, step) in self.offsets.items()}
        for name, n in (sizes | shifted).items():
            while rest % n == 0 and (n not in self.constants or rest == n):
                rest, factors = rest // n, [*factors, name]
        is_plain = len(set(factors)) == len(factors) and (rest <= _NEAR or rest in self.constants)
        if not (factors and (rest == 1 or is_plain)):
            return None
        return "*".join([str(rest)] * (rest > 1) + factors)

    def spell(self, shape: Iterable[Any]) -> str:
        """Such as `[batch, 1]`."""
        words = [self.name_of(size) or str(size) if type(size) is int else "~" for size in shape]
        return f"[{', '.join(words)}]"


def _stem(name: str) -> str:
    return _AFFIXES.sub("", _AFFIXES.sub("", name.lower()))


def _primes() -> Iterator[int]:
    """From 5, as 2 and 3 are too often sizes by nature."""
    return (n for n in itertools.count(5) if all(n % factor for factor in range(2, n)))
