"""Records under activation checkpointing, which runs a function again in the backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._leaves import run
from .._record import Record
from .nests import Opened, Place, around, found, mapped, replaced
from .rebinding import changes_of


def _copied(value: Any) -> Any:
    return replaced(value, Record, lambda _, record: record._copy())


def recompute(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Keep the records as they are at the start, as the function may rebind the keys it reads."""
    if not found((args, kwargs)):
        return original(function, *args, **kwargs)

    def again(*inputs: Any, **options: Any) -> Any:
        return function(*_copied(inputs), **_copied(options))

    return original(again, *_copied(args), **_copied(kwargs))


def recompute_with_reentry(
    original: Callable[..., Any], function: Any, preserve_rng_state: bool, /, *args: Any
) -> Any:
    """Autograd follows only the tensors that are themselves arguments and results."""
    own = found(args)
    inputs = {at: mapped(record, lambda tensor: tensor) for at, record in own.items()}
    tensors = [tensor for record in inputs.values() for tensor in record._tensors()]
    bare = _Bare(function, inputs, len(args))
    outputs = original(bare, preserve_rng_state, *_placed(args, inputs), *tensors)
    outcome = bare.outcomes.pop()  # autograd's node keeps `bare`, which must not keep its outputs
    if outcome is None:
        return outputs
    nest, fresh, returned = outcome
    followed = dict(zip(fresh, outputs, strict=True))
    nest = replaced(nest, Tensor, lambda _, tensor: followed.get(id(tensor), tensor))
    result, written = replaced(nest, Opened, Opened.closed)
    changes = [c for at, after in written.items() for c in changes_of(own[at], inputs[at], after)]
    run([step for record, entries in changes for step in record._bind(entries)])
    return _placed(result, {at: own[origin] for at, origin in returned.items()})


def _placed(nest: Any, records: dict[Place, Any]) -> Any:
    return replaced(nest, Record, records.get)


class _Bare:
    """A function whose records' tensors come after its other arguments, and go as a tuple."""

    def __init__(self, function: Callable[..., Any], inputs: dict[Place, Any], count: int) -> None:
        self._function, self._inputs, self._count = function, inputs, count
        self._has_run = False
        self.outcomes: list[Any] = []
        """Gets, from the first run, None or how to put its records together again."""

    def __call__(self, *args: Any) -> Any:
        outputs, outcome = self._run(args)
        if not self._has_run:
            self.outcomes.append(outcome)
        self._has_run = True
        return outputs

    def _run(self, args: tuple[Any, ...]) -> tuple[Any, Any]:
        tensors = iter(args[self._count :])
        before = {at: around(record, tensors) for at, record in self._inputs.items()}
        inputs = _copied(before)
        result = self._function(*_placed(args[: self._count], inputs))
        written = {
            at: after for at, after in inputs.items() if changes_of(after, before[at], after)
        }
        if not ((records := found(result)) or written):
            return result, None
        nest = replaced((result, written), Record, Opened.of)
        # A tensor that only passes through goes around autograd's node, and so stays as it is.
        given = set(map(id, args))
        fresh = {id(t): t for t in found(nest, Tensor).values() if id(t) not in given}
        origins = {id(record): at for at, record in inputs.items()}
        returned = {at: origins[id(r)] for at, r in records.items() if id(r) in origins}
        return tuple(fresh.values()), (nest, list(fresh), returned)
