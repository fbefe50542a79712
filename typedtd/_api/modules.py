"""A module's parameters and buffers as a record, and a record's tensors as a module's."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base.errors import Fault, ValidationError, brief, dotted, mismatch, suggest
from .._base.keys import Path, nest
from .._base.torch import (
    assert_in_graph,
    has_storage,
    is_compiling,
    module_tables,
    shares_memory,
    storage_of,
)
from .._leaves import describe
from .._record import Record, new, stack
from .._schema.spec import STRICT
from .traits import LockMethods


class Slot(NamedTuple):
    """Where a module keeps a tensor, what is there, and what is to be."""

    path: Path
    """Empty if the record has no key for it."""
    table: dict[str, Any]
    name: str
    old: Any
    given: Any
    is_buffer: bool = False
    """Whether the place is one for a tensor that is no parameter."""


def unnamed(module: nn.Module, named: Container[str] = ()) -> list[Slot]:
    """The places of a module's tensors, at any depth, but for those under some names."""
    parameters, buffers, children = module_tables(module)
    slots = [
        Slot((), table, name, old, None, table is buffers)
        for table in (parameters, buffers)
        for name, old in table.items()
        if old is not None and name not in named
    ]
    for name, child in children.items():
        if child is not None and name not in named:
            slots += unnamed(child)
    return slots


def tied(others: list[Slot], slots: list[Slot]) -> list[Slot]:
    """Those of the others whose tensor is being replaced, each with the same replacement."""
    return [
        Slot((), other.table, other.name, other.old, first.given, other.is_buffer)
        for other, first in _with_firsts(others, slots)
    ]


def clashes(slots: list[Slot], inplace: bool) -> list[Fault]:
    """Different values for one tensor that is written in place, or for one shared submodule."""
    faults: list[Fault] = []
    if not is_compiling() and len({id(slot.old) for slot in slots}) == len(slots):
        return faults
    for slot, first in _with_firsts(slots, slots):
        left, right = first.given, slot.given
        if left is right or not (
            inplace or (first.table is slot.table and first.name == slot.name)
        ):
            continue
        expected = f"the values of {dotted(first.path)}, which is the same tensor in the module"
        if left.shape != right.shape or left.dtype != right.dtype:
            faults.append(Fault(slot.path, expected, describe(right)))
        elif is_compiling():
            if inplace:  # otherwise this may be under `vmap`, which cannot assert
                assert_in_graph(_agree(left, right), f"{dotted(slot.path)}: expected {expected}")
        elif _has_values(left) and _has_values(right) and not _agree(left, right):
            faults.append(Fault(slot.path, expected, "others", "Give only one of the two keys"))
    return faults


def _with_firsts(slots: list[Slot], candidates: list[Slot]) -> list[tuple[Slot, Slot]]:
    """Each slot whose tensor some candidate holds, with the first that does."""
    if is_compiling():  # where an id would tie the code to one module
        firsts: dict[Any, Slot] = {each.old: each for each in candidates[::-1]}
        return [(slot, firsts[slot.old]) for slot in slots if slot.old in firsts]
    firsts = {id(each.old): each for each in candidates[::-1]}
    return [(slot, firsts[id(slot.old)]) for slot in slots if id(slot.old) in firsts]


def _has_values(tensor: Tensor) -> bool:
    return has_storage(tensor) and not tensor.is_meta


def _agree(left: Tensor, right: Tensor) -> Tensor:
    right = right.to(left.device)
    return ((left == right) | (left.isnan() & right.isnan())).all()


def _check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected an nn.Module, not {brief(module)}")


def _unbatched(tree: dict[str, Any]) -> Any:
    """A record that asks no tensor for its shape, which a lazy module's do not have yet."""
    data = {key: _unbatched(v) if isinstance(v, dict) else v for key, v in tree.items()}
    return new(Record._classes.plain, data, ())


def _state(module: nn.Module, use_state_dict: bool, filter_empty: bool) -> Any:
    _check_module(module)
    if use_state_dict:
        return Record._classes.plain(
            {tuple(k.split(".")): v for k, v in module.state_dict().items()}
        )
    parameters, buffers, children = module_tables(module)
    data = {k: t for table in (parameters, buffers) for k, t in table.items() if t is not None}
    for name, child in children.items():
        if child is not None:
            inner = _state(child, False, filter_empty)
            if inner._data or not filter_empty:
                data[name] = inner
    return new(Record._classes.plain, data, ())


def _ensemble(states: list[Any], expand_identical: bool) -> Any:
    """The stack of several modules' tensors, as leaves of the graph. Tied ones stay tied."""
    if any([nn.parameter.is_lazy(tensor) for state in states for tensor in state._tensors()]):
        raise ValueError("a lazy module has no shapes yet. Call it once, or pass lazy_stack=True")
    with torch.no_grad():
        record = stack(states)
    made: dict[tuple[int, ...], Tensor] = {}
    for path, entry in record._walk():
        if isinstance(entry, Tensor):
            sources = [state._find(path) for state in states]
            first, identity = sources[0], tuple(map(id, sources))
            if expand_identical and len(set(identity)) == 1:
                entry = first.expand(entry.shape)  # whose gradient goes to the one tensor
            elif isinstance(first, nn.Parameter):
                entry = nn.Parameter(entry, first.requires_grad)
            record._owner(path)[0]._data[path[-1]] = made.setdefault(identity, entry)
    return record


def _slots(
    record: Record, module: nn.Module, path: Path, faults: list[Fault], others: list[Slot]
) -> list[Slot]:
    """The places of a record's tensors. `others` gets the module's remaining ones."""
    parameters, buffers, children = module_tables(module)
    slots = []
    if len(record._data) != len(parameters) + len(buffers) + len(children):
        others += unnamed(module, record._data)
    for name, entry in record._data.items():
        if not isinstance(entry, Record):
            tables = [parameters, buffers]
            if name not in parameters and name not in buffers and name in vars(module):
                tables.append(vars(module))  # a tensor that is a plain attribute
            slots.append(_slot((*path, name), tables, name, entry, faults))
        elif children.get(name) is not None:
            slots += _slots(entry, children[name], (*path, name), faults, others)
        else:
            expected = f"a submodule of {type(module).__name__}"
            hint = _nearest(name, [children], faults)
            faults.append(Fault((*path, name), expected, "an unknown key", hint))
    return slots


def _nearest(name: str, tables: list[dict[str, Any]], faults: list[Fault]) -> str:
    """A suggestion for the first few faults. Each takes a pass over the tables."""
    keys = (key for table in tables for key in table if key != name)
    return suggest(name, keys) if len(faults) < 20 else ""


def _slot(
    path: Path, tables: list[dict[str, Any]], name: str, given: Any, faults: list[Fault]
) -> Slot:
    for at, table in enumerate(tables):
        if isinstance(table.get(name), Tensor):
            return Slot(path, table, name, table[name], given, at == len(tables) - 1)
    hint = _nearest(name, tables, faults)
    if len(path) == 1 and "." in name:
        hint = "Call unflatten_keys() first"
    faults.append(Fault(path, "a parameter or buffer of the module", "an unknown key", hint))
    return Slot(path, {}, name, None, given)


def _misfits(slot: Slot, exact: bool) -> list[Fault]:
    """Leading dimensions may come and go, as some modules broadcast over their parameters."""
    old, given = slot.old, slot.given
    if not isinstance(given, Tensor):
        return [Fault(slot.path, "a tensor", describe(given))]
    if isinstance(old, nn.UninitializedParameter) or isinstance(given, nn.UninitializedParameter):
        return []
    rank = min(old.ndim, given.ndim)
    if exact and (old.shape != given.shape or old.dtype != given.dtype):
        return [Fault(slot.path, describe(old), describe(given))]
    if old.shape[old.ndim - rank :] != given.shape[given.ndim - rank :]:
        hint = f"That is the shape of the module's {dotted(slot.path)}"
        return [Fault(slot.path, f"shape {list(old.shape)}", describe(given), hint)]
    return []


def _as_parameters(slots: list[Slot]) -> list[Tensor]:
    """The given tensors, as parameters in the place of parameters only. Tied ones stay tied."""
    made: dict[int, Tensor] = {}
    firsts: dict[int, Tensor] = {}
    buffers: dict[int, Tensor] = {}
    values = []
    for _, _, _, old, given, is_buffer in slots:
        value = given
        if is_buffer and isinstance(given, nn.Parameter) and given is not old:
            value = buffers.setdefault(id(given), _as_buffer(given))
        elif _is_detached(given):
            first = firsts.setdefault(id(old), given)
            if first is not given and _are_equal(first, given):  # `data` and `clone` part them
                value = first
            if isinstance(old, nn.Parameter):
                trainable = old.requires_grad and (value.is_floating_point() or value.is_complex())
                made[id(value)] = nn.Parameter(value, trainable)
        values.append(value)
    return [made.get(id(value), value) for value in values]


def _as_buffer(parameter: Tensor) -> Tensor:
    """An ordinary tensor of the same memory, whose gradient still reaches the parameter."""
    is_tracked = parameter.requires_grad and torch.is_grad_enabled()
    return parameter.view_as(parameter) if is_tracked else parameter.detach()


def _is_detached(tensor: Tensor) -> bool:
    """Whether a tensor is an ordinary one, which no kind of gradient reaches."""
    if type(tensor) is not Tensor or tensor.requires_grad or not has_storage(tensor):
        return False
    if tensor.is_inference():
        return False
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is None  # type: ignore[no-untyped-call]


def _are_equal(left: Tensor, right: Tensor) -> bool:
    if (left.shape, left.dtype, left.device) != (right.shape, right.dtype, right.device):
        return False
    return left.is_meta or left.is_set_to(right) or left.equal(right)


def _bind(slots: list[Slot], values: list[Any]) -> None:
    """Backwards, so that a shared submodule ends with the tensors under its first name."""
    for slot, value in zip(slots[::-1], values[::-1], strict=True):
        slot.table[slot.name] = value


def _copy_in(
    module: nn.Module,
    slots: list[Slot],
    use_state_dict: bool,
    non_blocking: bool,
    values: list[Any],
) -> None:
    """Overwrite the module's tensors. Every value is read as it was before the first write."""
    if is_compiling():
        at_risk = [any([shares_memory(value, slot.old) for slot in slots]) for value in values]
    else:
        targets = {storage_of(slot.old) for slot in slots if not nn.parameter.is_lazy(slot.old)}
        at_risk = [storage_of(value) in targets for value in values]
    with torch.no_grad():
        values = [value.clone() if at_risk[at] else value for at, value in enumerate(values)]
        pairs = list(zip(slots, values, strict=True))
        if use_state_dict:
            module.load_state_dict({slot.name: value for slot, value in pairs}, strict=False)
        else:
            for slot, value in pairs:
                slot.old.copy_(value, non_blocking=non_blocking)


def _load(module: nn.Module, state: dict[str, Any], preserving: bool) -> list[Slot]:
    """Bind what the module's hooks make of a state dict, all or none, and tell where.

    `load_state_dict` cuts a tensor from its graph and changes a parameter's `requires_grad`. So
    it is given stand-ins, after the hooks have run, and the tensors themselves replace those.
    """
    held = {
        id(owner): [
            Slot((name,), table, name, old, None, table is module_tables(owner)[1])
            for table in module_tables(owner)[:2]
            for name, old in table.items()
            if old is not None
        ]
        for owner in module.modules()
    }
    slots: list[Slot] = []

    def intercept(owner: nn.Module, own: dict[str, Any], prefix: str, *_: object) -> None:
        for slot in held[id(owner)]:
            if isinstance(given := own.get(prefix + slot.name), Tensor):
                slots.append(slot._replace(given=given))
                stand_in = given.detach()
                if slot.table is module_tables(owner)[0]:
                    stand_in = nn.Parameter(stand_in, False)
                own[prefix + slot.name] = stand_in

    handles = [owner.register_load_state_dict_pre_hook(intercept) for owner in module.modules()]  # type: ignore[no-untyped-call]
    try:
        module.load_state_dict(state, strict=False, assign=True)
    except BaseException:
        for own_slots in held.values():
            _bind(own_slots, [slot.old for slot in own_slots])
        raise
    finally:
        for handle in handles:
            handle.remove()
    # A hook that runs afterwards may have bound another tensor.
    loaded = [slot for slot in slots if shares_memory(slot.table[slot.name], slot.given)]
    _bind(loaded, _as_parameters(loaded) if preserving else [slot.given for slot in loaded])
    return slots


def _unload(module: nn.Module, slots: list[Slot], replaced: list[Slot]) -> None:
    """Load the earlier state, for the hooks to see, and end on the module's very own tensors."""
    try:
        _load(module, {slot.name: slot.old for slot in slots}, False)
    finally:
        _bind(replaced, [slot.old for slot in replaced])


def give_to(
    source: Record,
    module: nn.Module,
    inplace: bool | None,
    return_swap: bool,
    swap_dest: Record | None,
    use_state_dict: bool,
    non_blocking: bool,
    preserve_module_state: bool,
    memo: object,
) -> Any:
    """`to_module`."""
    if memo is not None:
        raise mismatch("memo=None", brief(memo), "Shared submodules are found without it")
    _check_module(module)
    faults: list[Fault] = []
    others: list[Slot] = []
    if use_state_dict:
        table = module.state_dict(keep_vars=True)
        leaves = [(path, e) for path, e in source._walk() if not isinstance(e, Record)]
        slots = [_slot(path, [table], ".".join(path), e, faults) for path, e in leaves]
        named = {slot.name for slot in slots}
        others += [Slot((), table, k, old, None) for k, old in table.items() if k not in named]
    else:
        slots = _slots(source, module, (), faults, others)
    for slot in () if faults else slots:
        faults += _misfits(slot, bool(inplace or use_state_dict))
    if faults or (faults := clashes(slots, bool(inplace))):
        raise ValidationError(faults, f"the tensors for {type(module).__name__}")
    if others and not inplace:
        slots += tied(others, slots)
    olds = [s.old.detach().clone() if inplace and return_swap else s.old for s in slots]
    kept = [(s.path, old) for s, old in zip(slots, olds, strict=True) if return_swap and s.path]
    swap = _unbatched(nest(kept))
    if swap_dest is not None:
        swap = swap_dest._update(dict(swap._data), False, True)
    preserving = preserve_module_state and not is_compiling()
    undo: Callable[[], object]
    if inplace:
        copy_in = partial(_copy_in, module, slots, use_state_dict, non_blocking)
        copy_in([slot.given for slot in slots])
        undo = partial(copy_in, olds)
    elif use_state_dict:
        replaced = _load(module, {slot.name: slot.given for slot in slots}, preserving)
        undo = partial(_unload, module, slots, replaced)
    else:
        _bind(slots, _as_parameters(slots) if preserving else [slot.given for slot in slots])
        undo = partial(_bind, slots, olds)
    if return_swap:
        swap._undo_with(lambda _: undo())
    return swap


def of_modules(
    cls: type[Record],
    modules: Sequence[nn.Module],
    as_module: bool,
    lock: bool,
    use_state_dict: bool,
    lazy_stack: bool,
    expand_identical: bool,
) -> Any:
    """`from_modules`."""
    if not modules:
        raise ValueError("from_modules() needs at least one module")
    if lazy_stack and (as_module or expand_identical):
        raise mismatch("lazy_stack=True alone", "as_module or expand_identical with it")
    states = [_state(module, use_state_dict, True) for module in modules]
    if lazy_stack:
        record = Record._classes.lazy._from_members(
            [_finish(cls, s, False, False) for s in states], 0, None
        )
        return LockMethods.lock_(record) if lock else record
    return _finish(cls, _ensemble(states, expand_identical), as_module, lock)


def of_module(
    cls: type[Record],
    module: nn.Module,
    as_module: bool,
    lock: bool,
    use_state_dict: bool,
    filter_empty: bool,
) -> Any:
    """`from_module`."""
    return _finish(cls, _state(module, use_state_dict, filter_empty), as_module, lock)


def _finish(cls: type[Record], record: Any, as_module: bool, lock: bool) -> Any:
    if cls._schema is not None:
        record = cls._adopt(record, record._batch, STRICT)
    if as_module or cls._is_module:
        record = Record._classes.params(record, no_convert=True)
    if lock:
        record._lock()
    return record
