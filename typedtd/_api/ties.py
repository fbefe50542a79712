"""Tensors that a module holds in several places, and what `to_module` owes them."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._base.errors import Fault, dotted
from .._base.keys import Path
from .._base.torch import assert_in_graph, has_storage, is_compiling, module_tables
from .._leaves import describe


class Slot(NamedTuple):
    """Where a module keeps a tensor, what is there, and what is to be."""

    path: Path
    """Empty if the record has no key for it."""
    table: dict[str, Any]
    name: str
    old: Any
    given: Any


def unnamed(module: nn.Module, named: Container[str] = ()) -> list[Slot]:
    """The places of a module's tensors, at any depth, but for those under some names."""
    parameters, buffers, children = module_tables(module)
    slots = [
        Slot((), table, name, old, None)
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
        Slot((), other.table, other.name, other.old, first.given)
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
