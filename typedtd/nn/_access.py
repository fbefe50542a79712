"""How every module reads its inputs from a record, and writes its outputs to one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from .._api.collection import TensorDict
from .._base.errors import brief, mismatch
from .._base.keys import NestedKey, Path, from_path, nest, to_path, unravel_key
from .._leaves import describe
from .._record import REMOVE, Record, new
from .._record.fast import bind_quickly, peek, set_quickly
from .._schema import RecordSpec, Schema

Keys: TypeAlias = NestedKey | Sequence[NestedKey]
"""One key, or a list of them. A tuple is one nested key."""

IGNORED = "_"
"""As an out key, drops the output; as an in key, reads None."""

_KEY = (str, tuple)
_WHAT_A_KEY_IS = "Here a key is a string or a tuple of strings"


def to_keys(keys: Any, what: str) -> list[NestedKey]:
    """A user's key, or list of keys, each in its shortest spelling."""
    listed = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, _KEY) else [keys]
    if not all([isinstance(key, _KEY) for key in listed]):
        raise mismatch(f"a key or a list of keys as {what}", brief(keys), _WHAT_A_KEY_IS)
    return [unravel_key(key) for key in listed]


def has_unlisted_keys(module: Any) -> bool:
    """Whether a module may read and write more than its `in_keys` and `out_keys`."""
    return hasattr(module, "_has_unlisted_keys") and bool(module._has_unlisted_keys())


def suffixed(key: NestedKey, suffix: str) -> NestedKey:
    """The key beside another, with a longer last name."""
    path = to_path(key)
    return from_path((*path[:-1], path[-1] + suffix))


def overlaps(key: NestedKey, others: Iterable[NestedKey]) -> bool:
    """Whether a key is one of some others, lies inside one, or holds one."""
    path = to_path(key)
    return any([path[: len(p)] == p[: len(path)] for p in [to_path(other) for other in others]])


def declared_keys(schema: Schema, path: Path = (), within: tuple[Schema, ...] = ()) -> list[Any]:
    """The stored key of every field that is not a typed record, at every depth."""
    keys = []
    for key, field in schema.fields.items():
        inner = field.spec.cls._schema if isinstance(field.spec, RecordSpec) else None
        if inner is None or inner in (schema, *within):
            keys.append(from_path((*path, key)))
        else:
            keys += declared_keys(inner, (*path, key), (schema, *within))
    return keys


def required_keys(schema: Schema, path: Path = ()) -> list[NestedKey]:
    """The keys without which no record of a schema can be made."""
    keys: list[NestedKey] = []
    for key, field in schema.fields.items():
        if field.required:
            inner = field.spec.cls._schema if isinstance(field.spec, RecordSpec) else None
            nested = [] if inner is None or inner is schema else required_keys(inner, (*path, key))
            keys += nested or [from_path((*path, key))]
    return keys


def declares(schema: Schema | None, path: Path) -> bool:
    """Whether a record of a schema may hold a key."""
    if schema is None or not path:
        return True
    field = schema.fields.get(schema.aliases.get(path[0], path[0]))
    if field is None or not isinstance(field.spec, RecordSpec):
        return field is not None and len(path) == 1
    return declares(field.spec.cls._schema, path[1:])


def check_inplace(inplace: object) -> None:
    """Raise unless it is one of the values of `inplace`."""
    if inplace not in (True, False, "empty"):
        raise ValueError(f"inplace is True, False or 'empty', not {brief(inplace)}")


def check_record(value: object, what: str) -> None:
    """Raise unless a value is a record."""
    if not isinstance(value, Record):
        raise TypeError(f"{what} must be a typedtd record, not {describe(value)}")


def read(record: Any, key: NestedKey, strict: bool = True) -> Any:
    """The value at a key. Unless `strict`, None for a key that the record could have and lacks."""
    entry = record._data.get(key) if type(key) is str else peek(record, key)
    if type(entry) is Tensor:
        return entry
    if key == IGNORED:
        return None
    path = to_path(key)
    if record._has(path):
        return record._value_at(path, False)
    if strict or record._is_declared(path):
        record._owner(path)
    if strict:
        raise KeyError(f"the optional field {key!r} of this {type(record).__name__} is unset")
    return None


def present(record: Any, keys: Iterable[NestedKey]) -> list[tuple[NestedKey, Any]]:
    """The entries that a record has at some keys, ready for `write`."""
    data = record._data
    found: list[tuple[NestedKey, Any]] = []
    for key in keys:
        if type(key) is str and type(data) is dict and key in data:
            found.append((key, data[key]))
        elif record._has(to_path(key)):
            found.append((key, record._find(to_path(key))))
    return found


def rebound(record: Any, before: dict[Path, Any]) -> dict[NestedKey, Any]:
    """The leaves that are not the ones that an earlier `_walk` of the record found."""
    return {
        from_path(path): entry
        for path, entry in record._walk()
        if not isinstance(entry, Record) and entry is not before.get(path)
    }


def vanished(record: Any, before: Iterable[Path]) -> list[NestedKey]:
    """The outermost of some earlier keys that the record no longer has."""
    now = dict(record._walk())
    return [
        from_path(path)
        for path in before
        if path not in now and (len(path) == 1 or isinstance(now.get(path[:-1]), Record))
    ]


def stale(target: Any, result: Any, keys: Sequence[NestedKey]) -> list[tuple[NestedKey, Any]]:
    """For `write`, the removal of those of some keys that a target has and a result has not."""
    paths = [to_path(key) for key in keys]
    removed: dict[NestedKey, Any] = {}
    for path in paths:
        if result._has(path) or not target._has(path):
            continue
        for size in range(1, len(path)):  # a nested record goes too, unless it has other keys
            if not result._has(path[:size]):
                inside = target._find(path[:size])._walk(path[:size])
                if all([isinstance(e, Record) or overlaps(p, keys) for p, e in inside]):
                    removed[from_path(path[:size])] = REMOVE
                    break
        else:
            removed[from_path(path)] = REMOVE
    return list(removed.items())


def destination(record: Any, inplace: bool | str, out: Any) -> Any:
    """The record that a module's outputs go to."""
    if out is not None:
        check_record(out, "tensordict_out")
        return out
    if inplace == "empty":
        return new(TensorDict, {}, record._batch, record._derived_traits())
    return record if inplace else new(TensorDict, {}, ())


def write_one(record: Any, key: NestedKey, value: Any) -> Any:
    """`write`, for one key, which leaves nothing to put back."""
    schema = record._schema
    if schema is None:
        if set_quickly(record, key, value):
            return record
    elif type(record._data) is dict and key in record._setters:
        record._setters[key](record, value)
        return record
    elif bind_quickly(record, key, value, []):
        return record
    return record._update(nest([(key, value)]), False, False)


def write(record: Any, pairs: Sequence[tuple[NestedKey, Any]]) -> Any:
    """Bind keys to values, all or none, and return the record."""
    replaced: list[tuple[dict[str, Any], str, Any]] = []
    for key, value in pairs:
        if not bind_quickly(record, key, value, replaced):
            break
    else:
        return record
    for data, name, old in reversed(replaced):
        if old is None:
            data.pop(name, None)
        else:
            data[name] = old
    return record._update(nest(pairs), False, False)
