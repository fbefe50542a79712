"""How one schema differs from another, and what each difference breaks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .._base.dtypes import Family
from .._base.errors import dotted
from .._base.shapes import Dims, align, is_name, is_ragged, parse_dims
from .._schema.bounds import aligned, bound_text
from .._values.codec import decode
from .build import DTYPES, bound_in

Data = dict[str, Any]
Path = tuple[str, ...]


def limits_text(field: Data) -> str:
    """A field's constraints in one line."""
    limits = field.get("constraints", {}).items()
    texts = [k if limit is True else f"{k}={bound_text(bound_in(limit))}" for k, limit in limits]
    return ", ".join(texts) or "none"


def implies(old: Data, new: Data, integral: bool = False) -> bool:
    """Whether every value that satisfies the old constraints satisfies the new, at each element."""
    if not new:
        return True
    limits = [decode(limit, {}) for limit in (*old.values(), *new.values())]
    try:
        rows = set(aligned(*limits)[1])
    except ValueError:  # they are for different shapes
        return False
    return all(
        _implies(
            dict(zip(old, row, strict=False)),
            dict(zip(new, row[len(old) :], strict=True)),
            integral,
        )
        for row in rows
    )


def _implies(old: Data, new: Data, integral: bool) -> bool:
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
        parts = ["code"] * ("code" in self.breaks) + ["stored data"] * ("data" in self.breaks)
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
    shapes = _Shapes(pairs)
    for was, now in pairs:
        where = (*path, key_of(now or was or {}))
        if was is None and now is not None:
            yield Change(where, *_addition(now, shapes))
        elif now is None:
            yield Change(where, "removed", BOTH)
        elif was is not None:
            yield from (Change(where, text, breaks) for text, breaks in _field(was, now, shapes))


def _addition(now: Data, shapes: _Shapes) -> tuple[str, frozenset[str]]:
    """Old files lack the field, so all depends on what they get in its place."""
    if "default" not in now:
        return ("added", NOTHING) if now.get("optional") else ("added, and required", BOTH)
    if _is_size(now) and now["name"] in shapes.settled and now["default"] != {"value": None}:
        return "added, with a default that fixes the dimension of its name", BOTH
    if unknown := [dim for dim in _dims(now) if is_name(dim) and dim not in shapes.known]:
        return f"added, with a default whose size {unknown[0]!r} no required field gives", BOTH
    filled = now["default"].get("fill")
    bounds = {k: v for k, v in now.get("constraints", {}).items() if k in ("gt", "ge", "lt", "le")}
    if filled is not None and not implies({"ge": filled, "le": filled}, bounds):
        return "added, with a default that is out of its bounds", DATA
    return "added", NOTHING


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
        yield (
            f"constraints {limits_text(was)} became {limits_text(now)}",
            NOTHING if looser else DATA,
        )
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
        if "default" in now:
            yield f"its default was {'changed' if 'default' in was else 'added'}", NOTHING
        elif now.get("optional"):
            yield "its default was removed, so it may read as None", CODE
        else:  # a file from before the field was added relies on it
            yield "its default was removed", BOTH


def _admits(new: str | None, old: str | None) -> bool:
    family = DTYPES.get(new or "")
    return new is None or (isinstance(family, Family) and DTYPES.get(old or "") in family.members)


class _Shapes:
    """Shapes cannot be compared one by one, as a name ties fields together."""

    def __init__(self, pairs: list[tuple[Data | None, Data | None]]) -> None:
        kept = [(was, now) for was, now in pairs if was and now]
        added = [now for was, now in pairs if now and not was]
        self._names = _names_in(now for _, now in pairs if now)
        self.settled = _names_in(now for _, now in kept)
        """The names whose sizes an old file may give."""
        certain = [now for was, now in kept if not was.get("optional")]
        certain += [now for now in added if "default" not in now and not now.get("optional")]
        self.known = _names_in(certain) | {
            now["name"] for now in [*certain, *added] if _is_size(now) and _is_there(now)
        }
        """Those whose sizes are sure to be there when defaults are made."""
        self._stood_for: dict[Any, set[Any]] = defaultdict(set)
        """What the old schema had in the places of each new name."""
        for was, now in kept:
            for at, (dim, before) in enumerate(align(_dims(now), _dims(was)) or ()):
                if is_name(dim):
                    self._stood_for[dim].add((was["name"], at) if before == "_" else before)
            if _is_size(now) and now["name"] in self._names:
                self._stood_for[now["name"]].add(was["name"])

    def changes(self, was: Data, now: Data) -> Iterator[tuple[str, frozenset[str]]]:
        if _is_size(now) and was["name"] != now["name"] and now["name"] in self._names:
            if len(self._stood_for[now["name"]]) > 1:
                yield "must now equal the dimension of its name", BOTH
        elif _dims(was) != _dims(now):
            yield self._change(was, now)

    def _change(self, was: Data, now: Data) -> tuple[str, frozenset[str]]:
        old, new = _dims(was), _dims(now)
        pairs = align(new, old)
        wider = pairs is not None and all(self._admits(dim, before) for dim, before in pairs)
        wider &= "..." in new or "..." not in old
        # Then `dims` has lost a key.
        renamed = any(is_name(dim) and dim not in self._names for dim in old)
        text = f"shape {was.get('shape', '...')!r} became {now.get('shape', '...')!r}"
        return text, BOTH if not wider else CODE if renamed else NOTHING

    def _admits(self, dim: int | str, before: int | str) -> bool:
        if before == "..." or is_ragged(dim) != is_ragged(before):
            return False
        return dim == "_" or (len(self._stood_for[dim]) == 1 if is_name(dim) else dim == before)


def _dims(field: Data) -> Dims:
    return parse_dims(field.get("shape", "..."))


def _names_in(fields: Iterable[Data]) -> set[int | str]:
    return {dim for field in fields for dim in _dims(field) if is_name(dim)}


def _is_size(field: Data) -> bool:
    """Whether a field would have to equal a dimension of its name."""
    if field["kind"] != "metadata":
        return False
    options = [option for option in _options(field["type"]) if option != "None"]
    return bool(options) and all(accepts("int", option) for option in options)


def _is_there(field: Data) -> bool:
    return "default" in field or not field.get("optional")


def _type_change(old: Any, new: Any) -> tuple[str, frozenset[str]]:
    before, after = type_text(old), type_text(new)
    if before == after:
        before, after = type_text(old, True), type_text(new, True)
    text = f"type {before} became {after}"
    if before == after:
        text = f"the definition of {before} changed"
    if not accepts(new, old):
        return text, BOTH
    return text, NOTHING if _serves(new, old) else CODE


def _as_dict(data: Any) -> Data:
    return data if isinstance(data, dict) else {"of": data}


def _options(data: Any) -> list[Any]:
    """A type as those that it is a union of."""
    if _as_dict(data).get("of") == "union":
        return [option for arg in data["args"] for option in _options(arg)]
    if "literal" in _as_dict(data):
        return ["None" if value is None else {"literal": [value]} for value in data["literal"]]
    return [data]


def _by_name(items: list[Data]) -> dict[str, Data]:
    return {item["name"]: item for item in items}


def _may_be_left_out(member: Data) -> bool:
    return "default" in member or bool(member.get("optional"))


def accepts(new: Any, old: Any) -> bool:
    """Whether every stored value of the old type loads as the new."""
    if new in (old, "Any"):
        return True
    return all(any(_accepts(now, was) for now in _options(new)) for was in _options(old))


def _accepts(new: Any, old: Any) -> bool:
    """`accepts`, for types that are not unions."""
    now, was = _as_dict(new), _as_dict(old)
    if "literal" in now:
        return repr(new) == repr(old)  # as 1 == True
    if new in (old, "Any"):
        return True
    if "bounded" in now:
        same_code = now.get("opaque") in (None, was.get("opaque"))
        limits = implies(was.get("constraints", {}), now["constraints"], now["bounded"] == "int")
        return same_code and limits and accepts(now["bounded"], was.get("bounded", old))
    if "bounded" in was:
        return accepts(new, was["bounded"])
    if "literal" in was:
        return accepts(new, type(was["literal"][0]).__name__)
    if "enum" in now and "enum" in was:
        values = [member["value"] for member in now["members"]]
        return all(member["value"] in values for member in was["members"])
    if "class" in now and "class" in was:
        return _class_accepts(now, was)
    if "of" in now and now["of"] == was.get("of"):
        items = _items(now, was)
        return items is not None and all(accepts(*pair) for pair in items)
    return (new, old) == ("float", "int")


def _class_accepts(now: Data, was: Data) -> bool:
    ours, theirs = _by_name(now["fields"]), _by_name(was["fields"])
    stored = {name for name, member in theirs.items() if not member.get("optional")}
    return (
        _validators(now) <= _validators(was)
        and theirs.keys() <= ours.keys()
        and all(accepts(ours[name]["type"], member["type"]) for name, member in theirs.items())
        and all(name in stored or _may_be_left_out(member) for name, member in ours.items())
    )


def _validators(data: Data) -> set[str]:
    return set(data["opaque"].split(", ")) if "opaque" in data else set()


def _items(now: Data, was: Data) -> list[tuple[Any, Any]] | None:
    """The new and old types of two containers' items; None if their lengths cannot agree."""
    bare = ["Any", "..."] if now["of"] == "tuple" else ["Any", "Any"]
    ours, theirs = now.get("args", bare), was.get("args", bare)
    if ours[1:] == ["..."]:
        return [(ours[0], item) for item in theirs if item != "..."]
    if now["of"] == "tuple" and ("..." in theirs or len(ours) != len(theirs)):
        return None
    return list(zip(ours, theirs, strict=False))


def _serves(new: Any, old: Any) -> bool:
    """Whether code for the old type still works, given that the new accepts its values."""
    if new == old:
        return True
    if accepts(new, "None") and not accepts(old, "None"):
        return False
    return all(
        any(_accepts(now, was) and _option_serves(now, was) for now in _options(new))
        for was in _options(old)
    )


def _option_serves(new: Any, old: Any) -> bool:
    now, was = _as_dict(new), _as_dict(old)
    if "bounded" in now or "bounded" in was:
        return _serves(now.get("bounded", new), was.get("bounded", old))
    if "enum" in was:
        return now.get("enum") == was["enum"] and all(m in now["members"] for m in was["members"])
    if "class" in was:
        return _class_serves(now, was)
    if "args" in was and now.get("of") == was["of"]:
        return all(_serves(*pair) for pair in _items(now, was) or ())
    return True


def _class_serves(now: Data, was: Data) -> bool:
    if (now.get("class"), now.get("form")) != (was["class"], was["form"]):
        return False
    ours, theirs = _by_name(now["fields"]), _by_name(was["fields"])
    if was["form"] == "namedtuple" and list(ours) != list(theirs):  # it is unpacked by position
        return False
    return all(
        _serves(ours[name]["type"], member["type"])
        and ours[name].get("optional") == member.get("optional")
        and ("default" in ours[name] or "default" not in member)
        for name, member in theirs.items()
    )


def type_text(data: Any, opened: bool = False) -> str:
    """A type's data in a few words; `opened`, with the members of its classes."""
    if isinstance(data, str):
        return data
    if "of" in data:
        args = [type_text(arg, opened) for arg in data["args"]]
        return " | ".join(args) if data["of"] == "union" else f"{data['of']}[{', '.join(args)}]"
    if "bounded" in data:
        limits = [limits_text(data)] * bool(data["constraints"]) + [data.get("opaque")]
        return f"{type_text(data['bounded'], opened)} with {', '.join(filter(None, limits))}"
    if "literal" in data:
        return f"Literal{data['literal']}"
    members = [f"{f['name']}: {type_text(f['type'], True)}" for f in data.get("fields", ())]
    members += [f"{m['name']} = {decode(m['value'], {})!r}" for m in data.get("members", ())]
    members += sorted(_validators(data)) if "class" in data else []
    name = data.get("class") or data.get("enum") or data["opaque"]
    return f"{name}({', '.join(members)})" if opened and members else str(name)
