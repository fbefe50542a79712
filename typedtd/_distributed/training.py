"""Records in the parts of torch that give a module's `forward` a copy or a share of them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from .._base.errors import ValidationError, gather, mismatch
from .._leaves import Entry, Join, Leaf, Rebatch, as_leaf, describe, run
from .._leaves.ops import probe
from .._record import REMOVE, Changes, Record, cat, new, stack
from .nests import (
    Opened,
    Place,
    around,
    found,
    in_declared_dtypes,
    mapped,
    replaced,
    with_open_records,
)


def changes_of(target: Any, before: Any, after: Any) -> list[tuple[Any, Changes]]:
    """What to bind, in a record and in those within it, to repeat what was done to its copy."""
    if before._members:
        triples = list(zip(target._members, before._members, after._members, strict=True))
        return [change for triple in triples for change in changes_of(*triple)]
    old, nested = before._data, []
    own: Changes = {key: REMOVE for key in old if key not in after._data}
    for key, entry in after._data.items():
        if isinstance(entry, Record) and _is_alike(old.get(key), entry):
            nested += changes_of(target._data[key], old[key], entry)
        elif key not in old or _content(old[key]) is not _content(entry):
            own[key] = entry
    return [(target, own)] * bool(own) + nested


def _is_alike(old: Entry, record: Record) -> bool:
    return type(old) is type(record) and old._batch == record._batch


def _content(entry: Entry) -> object:
    payload = as_leaf(entry)._payload()
    return entry if payload is None else payload


# The two hooks of `fully_shard`. The first gives `forward` a copy of each argument in which it has
# cast or hooked a tensor. Modules write their results into the record that they are given, so the
# second passes those writes on.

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
        return _through(lambda nest: original(state, *others, nest), output)
    # What was written is an output too, whose gradient must make torch gather the parameters.
    kept = [{key: e for key, e in changes.items() if e is not REMOVE} for _, changes in written]
    outputs = (output, [new(Record._classes.plain, data, ()) for data in kept])
    output, hooked = _through(lambda nest: original(state, *others, nest), outputs)
    pairs = zip(written, hooked, strict=True)
    _bind([(target, changes | record._data) for (target, changes), record in pairs])
    return output


def _through(hook: Callable[[Any], Any], output: Any) -> Any:
    """An older torch does not look into dataclasses, and would not reduce their gradients."""
    visible = found(output, fields=False)
    if not (hidden := {at: record for at, record in found(output).items() if at not in visible}):
        return with_open_records(hook, output)
    output, records = with_open_records(hook, (output, list(hidden.values())))
    hooked = dict(zip(hidden, records, strict=True))
    return replaced(output, Record, hooked.get)


def _written(state: Any) -> list[tuple[Any, Changes]]:
    written = []
    for loan in _lent.pop(state, ()):
        if loan and (own := loan[0]()) is not None:
            written += changes_of(own, *loan[1:])
        loan.clear()
    return written


def _bind(written: list[tuple[Any, Changes]]) -> None:
    run([s for own, changes in written for s in own._bind(in_declared_dtypes(own._kin, changes))])


# Activation checkpointing, which runs a function again in the backward pass


def _copied(value: Any) -> Any:
    return replaced(value, Record, lambda _, record: record._copy())


def recompute(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Keep the records as they are at the start, as the function may rebind the keys it reads."""
    if not found((args, kwargs)):
        return original(function, *args, **kwargs)

    def again(*inputs: Any, **options: Any) -> Any:
        return function(*_copied(inputs), **_copied(options))

    return original(again, *_copied(args), **_copied(kwargs))


def recompute_with_lists(
    original: Callable[..., Any], function: Any, args: Any, kwargs: Any, **options: Any
) -> Any:
    """`recompute`, where torch gives the function's arguments apart from its own."""

    def start(again: Any, /, *inputs: Any, **named: Any) -> Any:
        return original(again, inputs, named, **options)

    return recompute(start, function, *args, **kwargs)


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


# The replicas of `nn.DataParallel`. Every tensor changes device through torch's own `scatter` or
# `gather`, which see to streams.


def scatter(original: Callable[..., Any], inputs: Any, target_gpus: Any, dim: int = 0) -> Any:
    """torch's `scatter`, which would give every device the whole of a record."""
    records = found(inputs, fields=False)
    copies = original(inputs, target_gpus, dim)
    if not records:
        return copies
    pieces = {
        at: _chunks(record._fetch_local(), len(target_gpus), dim) for at, record in records.items()
    }

    def share(number: int) -> Any:
        def move(tensor: Tensor) -> Tensor:
            return original(tensor[None], [target_gpus[number]], 0)[0].squeeze(0)  # type: ignore[no-any-return]

        return replaced(
            copies[number], Record, lambda at, _: mapped(pieces[at][number], move), fields=False
        )

    return [share(number) for number in range(min(map(len, [copies, *pieces.values()])))]


def _chunks(entry: Entry, count: int, dim: int) -> Sequence[Entry]:
    """What `Tensor.chunk` gives. Where a record's batch lacks the dimension, its entries split."""
    extent = as_leaf(entry)._extent()
    if extent is None:
        return [entry] * count
    if isinstance(entry, Record) and not 0 <= dim < len(extent):
        entry = entry._make_dense()
        columns = gather(entry._data.items(), lambda _, e: _chunks(e, count, dim), "scatter")
        numbers = range(min(map(len, columns.values()), default=count))
        parts = [{key: column[number] for key, column in columns.items()} for number in numbers]
        return [_of_entries(entry, part)._recheck() for part in parts]
    if not -len(extent) <= dim < len(extent) or (dim < 0 and not isinstance(entry, Tensor)):
        hint = "Mark a tensor that every replica needs with UnbatchedTensor"
        raise mismatch(f"a dimension {dim} to split along", describe(entry), hint)
    if isinstance(entry, Tensor):
        return entry.chunk(count, dim)
    numbers = range(len(probe((extent[dim],)).chunk(count)))
    return [entry._rebatch(_chunking(count, dim, number)) for number in numbers]


def _chunking(count: int, dim: int, number: int) -> Rebatch:
    return Rebatch(lambda tensor: tensor.chunk(count, dim)[number])


def _of_entries(model: Any, data: dict[str, Entry]) -> Any:
    """A record like another, if its batch size still holds."""
    Record._classes.plain._admit(data, model._batch)
    return new(model._kin, data, model._batch, model._derived_traits())


def join(original: Callable[..., Any], outputs: Any, target_device: Any, dim: int = 0) -> Any:
    """torch's `gather`, which would take a record for a sequence."""
    records = [found(output, fields=False) for output in outputs]
    if not any(records):
        return original(outputs, target_device, dim)
    if any([places.keys() != records[0].keys() for places in records]):
        raise ValueError("every replica must return its records in the same places")

    def move(tensor: Tensor) -> Tensor:
        return original([tensor[None]], target_device, 0).squeeze(0)  # type: ignore[no-any-return]

    def joined(at: Place, _: None) -> Any:
        if at not in records[0]:
            return None
        return concatenated([mapped(places[at], move) for places in records], dim)

    rest = [replaced(output, Record, lambda *_: None, fields=False) for output in outputs]
    return replaced(original(rest, target_device, dim), NoneType, joined, fields=False)


def concatenated(parts: list[Any], dim: int) -> Entry:
    """The inverse of `_chunks`. As in torch, scalars become a vector."""
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat(parts, dim) if first.ndim or dim else torch.stack(parts)
    if not isinstance(first, Record):
        return _joined_leaf(first, parts, dim)
    if 0 <= dim < len(first._batch):
        return cat(parts, dim)
    if first._schema and not dim and _is_one_row(first):
        return stack(parts)
    tables = [part._make_dense()._data for part in parts]
    if any([table.keys() != tables[0].keys() for table in tables]):
        raise mismatch("the same keys from every replica", str([list(table) for table in tables]))
    columns = [(key, [table[key] for table in tables]) for key in tables[0]]
    data = gather(columns, lambda _, column: concatenated(column, dim), "gather")
    record = _of_entries(first, data)
    try:
        return record._recheck()
    except ValidationError:  # such as a scalar loss beside logits
        return new(Record._classes.plain, data, record._batch, record._traits)


def _joined_leaf(first: Leaf, parts: list[Any], dim: int) -> Entry:
    extents = [part._extent() for part in parts]
    stacking = extents[0] == ()
    return first._join(parts, Join(dim, stacking=stacking), [extent or () for extent in extents])


def _is_one_row(record: Any) -> bool:
    """Whether a record of no batch dimensions holds only scalars, such as losses."""
    return not any([as_leaf(entry)._extent() for _, entry in record._walk()])
