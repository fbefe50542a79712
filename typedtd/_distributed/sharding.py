"""Records in the two hooks that `fully_shard` puts around a module's `forward`.

The first gives `forward` a copy of each argument in which it has cast or hooked a tensor. Modules
write their results into the record that they are given, so the second passes those writes on.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from .._leaves import run
from .._record import REMOVE, Changes, Record, new
from .nests import found, with_open_records
from .precision import in_declared_dtypes
from .rebinding import changes_of

_lent: weakref.WeakKeyDictionary[Any, list[list[Any]]] = weakref.WeakKeyDictionary()
"""For each of torch's states, the copies that its module has, as `_loan` makes them."""


def enter(original: Callable[..., Any], state: Any, module: Any, args: Any, kwargs: Any) -> Any:
    """The hook before `forward`."""
    _bind(_written(state))  # by a module of the same group, or by one that has raised
    inputs = with_open_records(original, state, module, args, kwargs)
    if own := found((args, kwargs)):
        given = found(inputs)
        _lent[state] = [_loan(own[at], given[at]) for at in own if given[at] is not own[at]]
    return inputs


def _loan(own: Record, copy: Record) -> list[Any]:
    """A reference to a record, its copy as it is now, and the copy. It empties with the record."""
    loan: list[Any] = []
    loan += [weakref.ref(own, lambda _: loan.clear()), copy._copy(), copy]
    return loan


def leave(original: Callable[..., Any], state: Any, /, *args: Any) -> Any:
    """The hook after `forward`, whose last argument is the output."""
    *others, output = args
    if not (written := _written(state)):
        return with_open_records(lambda nest: original(state, *others, nest), output)
    # What was written is an output too, whose gradient must make torch gather the parameters.
    kept = [{key: e for key, e in changes.items() if e is not REMOVE} for _, changes in written]
    outputs = (output, [new(Record._classes.plain, data, ()) for data in kept])
    output, hooked = with_open_records(lambda nest: original(state, *others, nest), outputs)
    pairs = zip(written, hooked, strict=True)
    _bind([(target, changes | record._data) for (target, changes), record in pairs])
    return output


def _written(state: Any) -> list[tuple[Any, Changes]]:
    written = []
    for loan in _lent.pop(state, ()):
        if loan and (own := loan[0]()) is not None:
            written += changes_of(own, *loan[1:])
        loan.clear()
    return written


def _bind(written: list[tuple[Any, Changes]]) -> None:
    run([s for own, changes in written for s in own._bind(in_declared_dtypes(own._kin, changes))])
