"""How one schema differs from another, and what each difference breaks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._dtypes import Family
from .._errors import dotted
from .._shapes import Dims, align, is_name, is_ragged, parse_dims
from .._values.codec import decode
from .build import DTYPES

Data = dict[str, Any]
Path = tuple[str, ...]

NOTHING: frozenset[str] = frozenset()
CODE = frozenset({"code"})
DATA = frozenset({"data"})
BOTH = CODE | DATA


class Change(NamedTuple):
    """One difference."""

    path: Path
    text: str
    breaks: frozenset[str]
    """`code`: a program written for the old class may fail. `data`: an old file may not load."""
    depth: int = 0
    """How many keys of the path lead to the class in which it was made."""

    @property
    def verdict(self) -> str:
        """What it breaks, in words."""
        parts = [
            text
            for part, text in (("code", "code"), ("data", "stored data"))
            if part in self.breaks
        ]
        return f"breaks {' and '.join(parts)}" if parts else "compatible"

    def __str__(self) -> str:
        return f"{dotted(self.path)}{': ' * bool(self.path)}{self.text} ({self.verdict})"


def key_of(field: Data) -> str:
    """A field's stored name."""
    return str(field.get("key", field["name"]))


def pairs_of(old: Data, new: Data) -> list[tuple[Data | None, Data | None]]:
    """Each old field with what it has become, then the new fields."""
    left = list(new["fields"])
    tests = (
        lambda was, now: key_of(was) == key_of(now),
        lambda was, now: key_of(was) in now.get("was", ()),
        lambda was, now: was["name"] == now["name"],
    )
    found: dict[int, Data] = {}
    for test in tests:
        for at, was in enumerate(old["fields"]):
            now = next((now for now in left if test(was, now)), None)
            if at not in found and now is not None:
                found[at] = now
                left.remove(now)
    pairs = [(was, found.get(at)) for at, was in enumerate(old["fields"])]
    return [*pairs, *[(None, now) for now in left]]


def changes(old: Data, new: Data, path: Path = ()) -> Iterator[Change]:
    """Every difference, in nested records too."""
    for change in _own_changes(old, new, path):
        yield change._replace(depth=len(path))
    for was, now in pairs_of(old, new):
        if was and now and "schema" in was and "schema" in now:
            yield from changes(was["schema"], now["schema"], (*path, key_of(now)))


def _own_changes(old: Data, new: Data, path: Path) -> Iterator[Change]:
    if old["version"] != new["version"]:
        lower = new["version"] < old["version"]
        yield Change(
            path, f"version {old['version']} became {new['version']}", DATA if lower else NOTHING
        )
    for option in ("frozen", "check_values", "shadow"):
        if old[option] != new[option]:
            stricter = new[option] and option != "shadow"
            yield Change(path, f"{option} became {new[option]}", CODE if stricter else NOTHING)
    for name in sorted({*old["validators"]} ^ {*new["validators"]}):
        added = name in new["validators"]
        yield Change(
            path,
            f"the validator {name}() was {'added' if added else 'removed'}",
            DATA if added else NOTHING,
        )
    pairs = pairs_of(old, new)
    shapes = _Shapes([(was, now) for was, now in pairs if was and now], new)
    for was, now in pairs:
        where = (*path, key_of(now or was or {}))
        if was is None and now is not None:
            needed = not (now.get("optional") or "default" in now)
            yield Change(
                where, "added, and required" if needed else "added", BOTH if needed else NOTHING
            )
        elif now is None:
            yield Change(where, "removed", BOTH)
        elif was is not None:
            yield from (Change(where, text, breaks) for text, breaks in _field(was, now, shapes))


def _field(was: Data, now: Data, shapes: _Shapes) -> Iterator[tuple[str, frozenset[str]]]:
    found = {key_of(now), now["name"], *now.get("was", ())}
    if key_of(was) != key_of(now):
        lost = key_of(was) not in found
        spelled = key_of(was) == now["name"]
        hint = f"; add was={key_of(was)!r}" * lost
        yield f"was stored as {key_of(was)!r}{hint}", BOTH if lost else NOTHING if spelled else CODE
    if was["name"] != now["name"] and (key_of(was) == key_of(now) or "key" in was):
        yield f"its attribute {was['name']} became {now['name']}", CODE
    for name in sorted({*was.get("was", ())} - found):
        yield f"no longer accepts its earlier name {name!r}", DATA
    for name in sorted({*now.get("was", ())} - {key_of(was), *was.get("was", ())}):
        yield f"accepts the earlier name {name!r}", NOTHING
    if was["kind"] != now["kind"]:
        yield f"kind {was['kind']} became {now['kind']}", BOTH
        return
    if was.get("dtype") != now.get("dtype"):
        wider = _admits(now.get("dtype"), was.get("dtype"))
        yield (
            f"dtype {was.get('dtype', 'any')} became {now.get('dtype', 'any')}",
            NOTHING if wider else BOTH,
        )
    yield from shapes.changes(was, now)
    if was.get("constraints") != now.get("constraints"):
        integral = all("int" in field.get("dtype", "").lower() for field in (was, now))
        looser = implies(was.get("constraints", {}), now.get("constraints", {}), integral)
        yield f"constraints {_limits(was)} became {_limits(now)}", NOTHING if looser else DATA
    yield from _presence(was, now)
    if was.get("merges") != now.get("merges"):
        yield ("merge was added", NOTHING) if now.get("merges") else ("merge was removed", CODE)
    if was["kind"] == "record" and ("schema" in was) != ("schema" in now):
        yield f"class {was['type']} became {now['type']}", BOTH if "schema" in now else CODE
    elif was["kind"] == "record" and was["type"] != now["type"]:
        yield f"class {was['type']} became {now['type']}", CODE
    elif was.get("type") != now.get("type"):
        yield _type_change(was["type"], now["type"])


def _presence(was: Data, now: Data) -> Iterator[tuple[str, frozenset[str]]]:
    if was.get("optional") != now.get("optional"):
        if now.get("optional"):
            yield "became optional, so it may read as None", CODE
        else:
            yield "is no longer optional", CODE if "default" in now else BOTH
    elif was.get("default") != now.get("default"):
        removed = "default" not in now
        verb = "removed" if removed else "changed" if "default" in was else "added"
        # A file from before the field was added relies on its default.
        yield f"its default was {verb}", BOTH if removed and not now.get("optional") else NOTHING


def _admits(new: str | None, old: str | None) -> bool:
    family = DTYPES.get(new or "")
    return new is None or (isinstance(family, Family) and DTYPES.get(old or "") in family.members)


def _limits(field: Data) -> str:
    limits = field.get("constraints", {}).items()
    return (
        ", ".join(
            name if limit is True else f"{name}={decode(limit, {})}" for name, limit in limits
        )
        or "none"
    )


def implies(old: Data, new: Data, integral: bool = False) -> bool:
    """Whether every value that satisfies the old constraints satisfies the new."""
    old, new = decode(old, {}), decode(new, {})

    def edge(limits: Data, strict: str, loose: str, sign: int) -> tuple[float, bool]:
        edges = [
            (sign * limits[name], name == strict) for name in (strict, loose) if name in limits
        ]
        limit, excluded = max(edges, default=(-math.inf, False))
        if integral and math.isfinite(limit):
            return (math.floor(limit) + 1 if excluded else math.ceil(limit)), False
        return limit, excluded

    sides = [("gt", "ge", 1), ("lt", "le", -1), ("", "min_length", 1), ("", "max_length", -1)]
    bounded = all(math.isfinite(edge(old, *side)[0]) for side in sides[:2])
    return (
        all(edge(old, *side) >= edge(new, *side) for side in sides)
        and ("multiple_of" not in new or old.get("multiple_of", math.nan) % new["multiple_of"] == 0)
        and ("finite" not in new or "finite" in old or bounded or integral)
        and ("one_hot" not in new or "one_hot" in old)
    )


class _Shapes:
    """Shapes cannot be compared one by one, as a name ties fields together."""

    def __init__(self, pairs: list[tuple[Data, Data]], new: Data) -> None:
        self._names = {dim for field in new["fields"] for dim in _dims(field) if is_name(dim)}
        self._stood_for: dict[Any, set[Any]] = defaultdict(set)
        """What the old schema had in the places of each new name."""
        for was, now in pairs:
            for at, (dim, before) in enumerate(align(_dims(now), _dims(was)) or ()):
                if is_name(dim):
                    self._stood_for[dim].add((was["name"], at) if before == "_" else before)
            if now["kind"] == "metadata" and now["type"] == "int" and now["name"] in self._names:
                self._stood_for[now["name"]].add(was["name"])

    def changes(self, was: Data, now: Data) -> Iterator[tuple[str, frozenset[str]]]:
        old, new = _dims(was), _dims(now)
        if old == new:
            return
        pairs = align(new, old)
        wider = pairs is not None and all(self._admits(dim, before) for dim, before in pairs)
        wider &= "..." in new or "..." not in old
        renamed = any(
            is_name(dim) and dim not in self._names for dim in old
        )  # `dims` has lost a key
        text = f"shape {was.get('shape', '...')!r} became {now.get('shape', '...')!r}"
        yield text, BOTH if not wider else CODE if renamed else NOTHING

    def _admits(self, dim: int | str, before: int | str) -> bool:
        if before == "..." or is_ragged(dim) != is_ragged(before):
            return False
        return dim == "_" or (len(self._stood_for[dim]) == 1 if is_name(dim) else dim == before)


def _dims(field: Data) -> Dims:
    return parse_dims(field.get("shape", "..."))


def _type_change(old: Any, new: Any) -> tuple[str, frozenset[str]]:
    before, after = type_text(old), type_text(new)
    if before == after:
        before, after = type_text(old, True), type_text(new, True)
    text = (
        f"type {before} became {after}"
        if before != after
        else f"the definition of {before} changed"
    )
    if not accepts(new, old):
        return text, BOTH
    gains_none = accepts(new, "None") and not accepts(old, "None")
    return text, CODE if gains_none or _class_names(old) - _class_names(new) else NOTHING


def _class_names(data: Any) -> set[str]:
    if isinstance(data, list):
        return {name for item in data for name in _class_names(item)}
    if not isinstance(data, dict):
        return set()
    inner = [data.get(key) for key in ("args", "bounded", "fields", "type")]
    return {data[key] for key in ("class", "enum") if key in data} | _class_names(inner)


def accepts(new: Any, old: Any) -> bool:
    """Whether every stored value of the old type loads as the new."""
    a, b = (data if isinstance(data, dict) else {"of": data} for data in (new, old))
    if new == old or new == "Any":
        return True
    if b.get("of") == "union" or len(b.get("literal", ())) > 1:
        return all(
            accepts(new, part) for part in b.get("args") or [{"literal": [v]} for v in b["literal"]]
        )
    if a.get("of") == "union":
        return any(accepts(part, old) for part in a["args"])
    if "bounded" in a:
        same_code = a.get("opaque") in (None, b.get("opaque"))
        limits = implies(b.get("constraints", {}), a["constraints"], a["bounded"] == "int")
        return same_code and limits and accepts(a["bounded"], b.get("bounded", old))
    if "bounded" in b:
        return accepts(new, b["bounded"])
    if "literal" in b:
        [value] = b["literal"]
        return repr(value) in map(repr, a.get("literal", ())) or accepts(
            new, "None" if value is None else type(value).__name__
        )
    if "enum" in a and "enum" in b:
        return all(m["value"] in [n["value"] for n in a["members"]] for m in b["members"])
    if "class" in a and "class" in b:
        ours, theirs = ({field["name"]: field for field in data["fields"]} for data in (a, b))
        return all(
            name in ours and accepts(ours[name]["type"], f["type"]) for name, f in theirs.items()
        ) and all(
            "default" in f
            or f.get("optional")
            or (name in theirs and not theirs[name].get("optional"))
            for name, f in ours.items()
        )
    if a.get("of") != b.get("of") or "of" not in a:
        return (new, old) == ("float", "int")
    ours, theirs = (
        a.get("args", []),
        b.get("args", ["Any", "..."] if a["of"] == "tuple" else ["Any"] * 2),
    )
    if ours[1:] == ["..."]:
        return all(accepts(ours[0], part) for part in theirs if part != "...")
    return (a["of"] != "tuple" or not ours or len(ours) == len(theirs)) and all(
        map(accepts, ours, theirs)
    )


def type_text(data: Any, opened: bool = False) -> str:
    """A type's data in a few words; `opened`, with the members of its classes."""
    if isinstance(data, str):
        return data
    if "of" in data:
        args = [type_text(arg, opened) for arg in data["args"]]
        return " | ".join(args) if data["of"] == "union" else f"{data['of']}[{', '.join(args)}]"
    if "bounded" in data:
        return f"{type_text(data['bounded'], opened)} with {_limits(data)}"
    if "literal" in data:
        return f"Literal{data['literal']}"
    members = [f"{f['name']}: {type_text(f['type'], True)}" for f in data.get("fields", ())]
    members += [f"{m['name']} = {decode(m['value'], {})!r}" for m in data.get("members", ())]
    name = data.get("class") or data.get("enum") or data["opaque"]
    return f"{name}({', '.join(members)})" if opened and members else str(name)
