"""The record's methods that take keys or fields, for the mypy plugin and the stub writer.

A row says how the plugin checks a call, and gives the overloads that a stub declares. Those hold
placeholders:

- `{key}` repeats the overload for each key. Then `{takes}` is what may be written there, `{holds}`
  what is there, and `{reads}` and `{reads_or_default}` allow for an unset field.
- `{keys}` is any of the class's keys, and `{any_key}` any key at all.
- `{fields}` is a keyword for each field, and `{fields_or_numbers}` the same for a write in place.
- The rest are types, which `_stubs/records.py` spells.
"""

from __future__ import annotations

from typing import Final, Literal, NamedTuple, TypeAlias

_Check: TypeAlias = Literal[
    "reads", "keys", "lists of keys", "balance", "assigns", "sets", "updates", "builds", "parses"
]


class KeyMethod(NamedTuple):
    """One row."""

    check: _Check
    overloads: tuple[str, ...] = ()
    """Each is `parameters -> result`. Without any, a stub leaves the method as it is."""
    is_classmethod: bool = False


def _row(check: _Check, *overloads: str, is_classmethod: bool = False) -> KeyMethod:
    return KeyMethod(check, overloads, is_classmethod)


_LOOKUP = _row(
    "reads",
    "key: {key} -> {reads}",
    "key: {key}, default: {T} -> {reads_or_default}",
    "key: {any_key}, default: {Any} -> {Any}",
)
_INPLACE = "inplace: {bool} = ..."
_AS_PLAIN = "as_tensordict: {bool} = ..."
_SOURCE = "input_dict_or_td: {source} = ..."
_UPDATING = "*, keys_to_update: {Sequence}[{keys}] | None = ..., non_blocking: {bool} = ..."
_DRAWING = (
    "batch_size: {BatchSize} = ..., *, dims: {Mapping} | None = ..., device: {Device} | None = ..."
    ", names: {Sequence}[{str} | None] | None = ..., {fields}"
)

KEY_METHODS: Final = {
    "__getitem__": _row(
        "reads",
        "index: {Never}, / -> {Any}",  # what checkers take for the keys and values of `**record`
        "index: {key}, / -> {reads}",
        "index: {RowIndex}, / -> {Self}",
    ),
    "__setitem__": _row(
        "assigns",
        "index: {key}, value: {takes}, / -> None",
        "index: {RowIndex}, value: {Any}, / -> None",
    ),
    "__delitem__": _row("keys", "key: {keys} -> None"),
    "get": _LOOKUP,
    "pop": _LOOKUP,
    "set": _row("sets", "key: {key}, item: {takes}, " + _INPLACE + " -> {Self}"),
    "set_": _row("sets", "key: {key}, item: {takes} -> {Self}"),
    "fill_": _row("keys", "key: {keys}, value: {complex} -> {Self}"),
    "del_": _row("keys", "key: {keys} -> {Self}"),
    "get_non_tensor": _LOOKUP,
    "get_at": _row(
        "keys",
        "key: {keys}, index: {RowIndex} -> {Any}",
        "key: {any_key}, index: {RowIndex}, default: {Any} -> {Any}",
    ),
    "set_at_": _row("keys", "key: {keys}, value: {Any}, index: {RowIndex} -> {Self}"),
    "setdefault": _row("sets", "key: {key}, default: {takes} -> {holds}"),
    "is_non_tensor": _row("keys", "key: {keys} -> {bool}"),
    "get_item_shape": _row("keys", "key: {keys} -> {Size}"),
    "split_keys": _row(
        "lists of keys",
        "*key_sets: {Sequence}[{keys}], " + _INPLACE + " -> {TensorDicts}",
        "*key_sets: {Sequence}[{any_key}], " + _INPLACE + ", strict: {bool} -> {TensorDicts}",
    ),
    "select": _row(
        "keys",
        "*keys: {keys}, " + _INPLACE + ", strict: {bool} = ..., " + _AS_PLAIN + " -> {TensorDict}",
        "*keys: {any_key}, " + _INPLACE + ", strict: {false}, " + _AS_PLAIN + " -> {TensorDict}",
    ),
    "exclude": _row("keys", "*keys: {keys}, " + _INPLACE + " -> {TensorDict}"),
    "replace": _row("builds", "{changes}: {source} = ..., /, *, {fields} -> {Self}"),
    "update": _row(
        "updates",
        f"{_SOURCE}, clone: {{bool}} = ..., {_INPLACE}, {_UPDATING}"
        ", update_batch_size: {bool} = ..., {fields_or_numbers} -> {Self}",
    ),
    "update_": _row("updates", f"{_SOURCE}, {_UPDATING}" + ", {fields_or_numbers} -> {Self}"),
    "zeros": _row("builds", _DRAWING + ", layout: {layout} = ... -> {Self}", is_classmethod=True),
    "rand": _row("builds", _DRAWING + " -> {Self}", is_classmethod=True),
    "cat_tensors": _row("keys"),
    "copy_": _row("updates"),
    "entry_class": _row("keys"),
    "from_dict": _row("builds"),
    "parse": _row("parses"),
    "rename_key_": _row("keys"),
    "separates": _row("keys"),
    "set_non_tensor": _row("sets"),
    "shard": _row("balance"),
    "stack_tensors": _row("keys"),
    "unpad": _row("keys"),
}
