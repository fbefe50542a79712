"""The record's methods that take keys or fields, for the mypy plugin and the stub writer.

A row names one of the checks in `mypy/_methods.py`, and gives the overloads that a stub declares.
Those hold placeholders:

- `{key}` repeats the overload for each key. Then `{takes}` is what may be written there, `{holds}`
  what is there, and `{reads}` and `{reads_or_default}` allow for an unset field.
- `{keys}` is any of the class's keys, and `{any_key}` any key at all.
- `{fields}` is a keyword for each field, and `{fields_or_numbers}` the same for a write in place.
- The rest are types, which `_stubs/records.py` spells.
"""

from __future__ import annotations

from typing import Final


class KeyMethod:
    """One row. An overload is `parameters -> result`; without any, a stub leaves the method be."""

    def __init__(self, check: str, *overloads: str, is_classmethod: bool = False) -> None:
        self.check, self.overloads, self.is_classmethod = check, overloads, is_classmethod


_LOOKUP = KeyMethod(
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
_JOINING = (
    "*keys: {keys}, out_key: {any_key}, mask_key: {any_key} | None = ..."
    ", keep_entries: {bool} = ..."
)
_PACKING = "*keys: {keys}, max_length: {int} | None = ..., padding: {float} | {Mapping} = ..."

KEY_METHODS: Final = {
    "__getitem__": KeyMethod(
        "reads",
        "index: {Never}, / -> {Any}",  # what checkers take for the keys and values of `**record`
        "index: {key}, / -> {reads}",
        "index: {RowIndex}, / -> {Self}",
    ),
    "__setitem__": KeyMethod(
        "assigns",
        "index: {key}, value: {takes}, / -> None",
        "index: {RowIndex}, value: {Any}, / -> None",
    ),
    "__delitem__": KeyMethod("keys", "key: {keys} -> None"),
    "get": _LOOKUP,
    "pop": _LOOKUP,
    "set": KeyMethod("sets", "key: {key}, item: {takes}, " + _INPLACE + " -> {Self}"),
    "set_": KeyMethod("sets", "key: {key}, item: {takes} -> {Self}"),
    "fill_": KeyMethod("keys", "key: {keys}, value: {complex} -> {Self}"),
    "del_": KeyMethod("keys", "key: {keys} -> {Self}"),
    "get_non_tensor": _LOOKUP,
    "get_at": KeyMethod(
        "keys",
        "key: {keys}, index: {RowIndex} -> {Any}",
        "key: {any_key}, index: {RowIndex}, default: {Any} -> {Any}",
    ),
    "set_at_": KeyMethod("keys", "key: {keys}, value: {Any}, index: {RowIndex} -> {Self}"),
    "setdefault": KeyMethod("sets", "key: {key}, default: {takes} -> {holds}"),
    "is_non_tensor": KeyMethod("keys", "key: {keys} -> {bool}"),
    "get_item_shape": KeyMethod("keys", "key: {keys} -> {Size}"),
    "split_keys": KeyMethod(
        "lists of keys",
        "*key_sets: {Sequence}[{keys}], " + _INPLACE + " -> {TensorDicts}",
        "*key_sets: {Sequence}[{any_key}], " + _INPLACE + ", strict: {bool} -> {TensorDicts}",
    ),
    "select": KeyMethod(
        "keys",
        "*keys: {keys}, " + _INPLACE + ", strict: {bool} = ..., " + _AS_PLAIN + " -> {TensorDict}",
        "*keys: {any_key}, " + _INPLACE + ", strict: {false}, " + _AS_PLAIN + " -> {TensorDict}",
    ),
    "exclude": KeyMethod("keys", "*keys: {keys}, " + _INPLACE + " -> {TensorDict}"),
    "replace": KeyMethod("builds", "{changes}: {source} = ..., /, *, {fields} -> {Self}"),
    "update": KeyMethod(
        "updates",
        f"{_SOURCE}, clone: {{bool}} = ..., {_INPLACE}, {_UPDATING}"
        ", update_batch_size: {bool} = ..., {fields_or_numbers} -> {Self}",
    ),
    "update_": KeyMethod("updates", f"{_SOURCE}, {_UPDATING}" + ", {fields_or_numbers} -> {Self}"),
    "zeros": KeyMethod(
        "builds", _DRAWING + ", layout: {layout} = ... -> {Self}", is_classmethod=True
    ),
    "rand": KeyMethod("builds", _DRAWING + " -> {Self}", is_classmethod=True),
    "cat_ragged": KeyMethod(
        "keys",
        _JOINING + ", into: None = ... -> {TensorDict}",
        _JOINING + ", into: {type}[{T}] -> {T}",
    ),
    "pack_sequences": KeyMethod(
        "keys",
        _PACKING + ", into: None = ... -> {PackedSequences}[{TensorDict}]",
        _PACKING + ", into: {type}[{T}] -> {PackedSequences}[{T}]",
    ),
    "truncate": KeyMethod(
        "named keys", "length: {int}, *keys: {keys}, side: {side} = ... -> {Self}"
    ),
    "groups": KeyMethod("keys", "by: {keys} -> {Groups}"),
    "minibatches": KeyMethod(
        "named keys",
        "size: {int} | None = ..., *, max_tokens: {int} | None = ..."
        ", by: {keys} | {list}[{keys}] | {Tensor} | None = ..., count_padding: {bool} = ..."
        ", shuffle: {bool} = ..., drop_last: {bool} = ..., generator: {Generator} | None = ..."
        ", dim: {int} = ... -> {Iterator}[{Self}]",
    ),
    "cat_tensors": KeyMethod("keys"),
    "copy_": KeyMethod("updates"),
    "entry_class": KeyMethod("keys"),
    "from_dict": KeyMethod("builds"),
    "parse": KeyMethod("parses"),
    "rename_key_": KeyMethod("keys"),
    "separates": KeyMethod("keys"),
    "set_non_tensor": KeyMethod("sets"),
    "shard": KeyMethod("named keys"),
    "stack_tensors": KeyMethod("keys"),
    "unpad": KeyMethod("keys"),
}
