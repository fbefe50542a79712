"""Whether two processes mean the same by their record classes."""

from __future__ import annotations

from typing import Any

from .._base.errors import Fault, brief, under

_FACTS = ("kind", "dtype", "shape", "constraints", "type", "optional")


def disagreements(ours: dict[str, Any], theirs: dict[str, Any], where: str) -> list[Fault]:
    """How two schemas, as `SchemaInfo.to_dict` gives them, differ in the records that they admit.

    Names of classes and attributes, defaults and the order of fields do not count. `where` says
    whose the second is, as in "on rank 1".
    """
    faults = []
    if ours["version"] != theirs["version"]:
        faults.append(Fault((), f"version {ours['version']}", f"{theirs['version']} {where}"))
    own, other = ({f.get("key", f["name"]): f for f in s["fields"]} for s in (ours, theirs))
    for key in own | other:
        if key not in other:
            faults.append(Fault((key,), "this field", f"none {where}"))
        elif key not in own:
            faults.append(Fault((key,), "no such field", f"one {where}"))
        else:
            faults += under(key, _of_fields(own[key], other[key], where))
    return faults


def _of_fields(ours: dict[str, Any], theirs: dict[str, Any], where: str) -> list[Fault]:
    are_nested = "schema" in ours and "schema" in theirs
    faults = [
        Fault((), f"{fact} {brief(ours.get(fact))}", f"{brief(theirs.get(fact))} {where}")
        for fact in _FACTS
        if ours.get(fact) != theirs.get(fact) and not (fact == "type" and are_nested)
    ]
    return faults + (disagreements(ours["schema"], theirs["schema"], where) if are_nested else [])
