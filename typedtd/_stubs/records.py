"""The methods that a stub adds to a record class, and the hover text of its fields."""

from __future__ import annotations

import keyword
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._api.collection import TensorCollection
from .._base.dtypes import dtype_name
from .._base.shapes import spell
from .._schema import FieldInfo, SchemaInfo
from .._schema.bounds import bound_text
from .._values.types import type_name
from .spelling import Speller, unused

_SYMBOLS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<=", "multiple_of": "multiples of"}


def hover_text(field: FieldInfo) -> str:
    """A field's dtype, shape and constraints in one line."""
    if field.kind in ("metadata", "rows"):
        text = (
            f"One {type_name(field.type)} {'per row' if field.kind == 'rows' else 'for the batch'}"
        )
    else:
        dims = ["*batch"] * (field.kind != "unbatched") + spell(field.shape or ()).split()
        shape = f"[{', '.join(dims + ['...'] * (field.shape is None))}]"
        sort = dtype_name(field.dtype) if field.dtype else type_name(field.type or torch.Tensor)
        limits = [
            f"{_SYMBOLS[name]} {bound_text(limit)}" if name in _SYMBOLS else name.replace("_", "-")
            for name, limit in field.constraints.items()
        ]
        text = ", ".join([f"{sort} {shape}", *limits])
    return text + f", stored as {field.key!r}" * (field.key != field.name)


class _Entry(NamedTuple):
    """One key, at any depth."""

    key: str
    """Its type."""
    reads: str
    """Without the None of an unset field."""
    takes: str
    optional: bool


class Methods:
    """Signatures that name one class's fields."""

    def __init__(self, schema: SchemaInfo, speller: Speller) -> None:
        self._schema = schema
        self._speller = speller
        self._any, self._self = speller.typing("Any"), speller.typing("Self")
        self._entries = list(self._walk(schema, (), False))
        self._keys = " | ".join(entry.key for entry in self._entries)

    def _walk(self, schema: SchemaInfo, above: tuple[str, ...], optional: bool) -> Iterator[_Entry]:
        speller = self._speller
        for field in schema.fields.values():
            path = (*above, speller.literal(*dict.fromkeys([field.key, field.name])))
            lacking = optional or field.optional
            key = self._tuple(path) if above else f"{path[0]} | {self._tuple(path)}"
            yield _Entry(key, self._reads(field), self._takes(field, numbers=True), lacking)
            if field.schema is not None:
                yield from self._walk(field.schema, path, lacking)
            elif field.kind == "record":  # a plain record, or a class that encloses itself
                rest = self._tuple((speller.name("typedtd", "NestedKey"), "..."))
                below = self._tuple(
                    (*path, speller.hint(str), f"{speller.typing('Unpack')}[{rest}]")
                )
                yield _Entry(below, self._any, self._any, False)

    def _tuple(self, items: tuple[str, ...]) -> str:
        return f"{self._speller.hint(tuple)}[{', '.join(items)}]"

    def _reads(self, field: FieldInfo) -> str:
        if field.kind == "rows":
            return f"{self._speller.name('typedtd', 'Rows')}[{self._speller.hint(field.type)}]"
        return self._speller.hint(torch.Tensor if field.type is None else field.type)

    def _takes(self, field: FieldInfo, *, numbers: bool) -> str:
        """`numbers`: the write may be in place, or go through a view."""
        speller = self._speller
        value = speller.hint(torch.Tensor if field.type is None else field.type)
        members = [value]
        if field.kind == "metadata":
            members.append(f"{speller.name('typedtd', 'MetaData')}[{value}]")
        elif field.kind in ("rows", "ragged"):
            members.append(f"{speller.name('typedtd.typing', 'NestedList')}[{value}]")
        elif field.kind == "record":
            members += [speller.name("typedtd", "TensorDict"), self._mapping()]
        if numbers and field.kind not in ("metadata", "rows"):
            members.append(speller.hint(complex))
        return " | ".join(dict.fromkeys(members + ["None"] * field.optional))

    def _positional(self, name: str) -> str:
        """A parameter's name that is no field's keyword."""
        return unused(name, [field.key for field in self._schema.fields.values()])

    def _mapping(self) -> str:
        return f"{self._speller.name('collections.abc', 'Mapping')}[{self._any}, {self._any}]"

    def _keywords(self, *, numbers: bool, but: tuple[str, ...] = ()) -> list[str]:
        return [
            f"{name}: {self._takes(field, numbers=numbers)} = ..."
            for field in self._schema.fields.values()
            for name in dict.fromkeys([field.name, field.key])
            if name.isidentifier() and not keyword.iskeyword(name) and name not in but
        ]

    def signatures(self) -> dict[str, list[tuple[list[str], str]]]:
        """For each method, the parameters after the first and the result of each overload."""
        speller, entries, keys, itself = self._speller, self._entries, self._keys, self._self
        rows, plain = (
            speller.name("typedtd.typing", "RowIndex"),
            speller.name("typedtd", "TensorDict"),
        )
        flag, any_key = speller.hint(bool), speller.name("typedtd", "NestedKey")
        source = f"{self._mapping()} | {speller.hint(TensorCollection)} | None = ..."
        sequence = speller.name("collections.abc", "Sequence")
        only = f"keys_to_update: {sequence}[{keys}] | None = ..."
        results = [(e.key, e.reads + " | None" * e.optional) for e in entries]
        other = speller.type_variable()
        lookups = [
            *[([f"key: {key}"], result) for key, result in results],
            *[
                ([f"key: {e.key}", f"default: {other}"], e.reads + f" | {other}" * e.optional)
                for e in entries
            ],
            ([f"key: {any_key}", f"default: {self._any}"], self._any),
        ]
        drawing = [
            f"batch_size: {speller.name('typedtd.typing', 'BatchSize')} = ...",
            "*",
            f"dims: {self._mapping()} | None = ...",
            f"device: {speller.name('typedtd.typing', 'Device')} | None = ...",
            f"names: {sequence}[{speller.hint(str)} | None] | None = ...",
            *self._keywords(numbers=False, but=("batch_size", "dims", "device", "names", "layout")),
        ]
        changes = f"{self._positional('_changes')}: {source}"
        updating = ("input_dict_or_td", "keys_to_update", "non_blocking")
        layout = [f"layout: {speller.literal('fields', 'rows')} = ..."]
        inplace, as_plain = f"inplace: {flag} = ...", f"as_tensordict: {flag} = ..."
        many = f"{speller.hint(tuple)}[{plain}, ...]"
        return {
            "__getitem__": [
                # What checkers take for the keys and values of `**record`.
                ([f"index: {speller.typing('Never')}", "/"], self._any),
                *[([f"index: {key}", "/"], result) for key, result in results],
                ([f"index: {rows}", "/"], itself),
            ],
            "__setitem__": [
                *[([f"index: {e.key}", f"value: {e.takes}", "/"], "None") for e in entries],
                ([f"index: {rows}", f"value: {self._any}", "/"], "None"),
            ],
            "__delitem__": [([f"key: {keys}"], "None")],
            "get": lookups,
            "pop": lookups,
            "set": [
                ([f"key: {e.key}", f"item: {e.takes}", f"inplace: {flag} = ..."], itself)
                for e in entries
            ],
            "set_": [([f"key: {e.key}", f"item: {e.takes}"], itself) for e in entries],
            "fill_": [([f"key: {keys}", f"value: {speller.hint(complex)}"], itself)],
            "del_": [([f"key: {keys}"], itself)],
            "get_non_tensor": lookups,
            "get_at": [
                ([f"key: {keys}", f"index: {rows}"], self._any),
                ([f"key: {any_key}", f"index: {rows}", f"default: {self._any}"], self._any),
            ],
            "set_at_": [([f"key: {keys}", f"value: {self._any}", f"index: {rows}"], itself)],
            "setdefault": [([f"key: {e.key}", f"default: {e.takes}"], e.reads) for e in entries],
            "is_non_tensor": [([f"key: {keys}"], flag)],
            "get_item_shape": [([f"key: {keys}"], speller.hint(torch.Size))],
            "split_keys": [
                ([f"*key_sets: {sequence}[{keys}]", inplace], many),
                ([f"*key_sets: {sequence}[{any_key}]", inplace, f"strict: {flag}"], many),
            ],
            "select": [
                ([f"*keys: {keys}", inplace, f"strict: {flag} = ...", as_plain], plain),
                (
                    [
                        f"*keys: {any_key}",
                        inplace,
                        f"strict: {speller.literal(False)}",
                        as_plain,
                    ],
                    plain,
                ),
            ],
            "exclude": [([f"*keys: {keys}", f"inplace: {flag} = ..."], plain)],
            "replace": [([changes, "/", "*", *self._keywords(numbers=False)], itself)],
            "update": [
                (
                    [
                        f"input_dict_or_td: {source}",
                        f"clone: {flag} = ...",
                        f"inplace: {flag} = ...",
                        "*",
                        only,
                        f"non_blocking: {flag} = ...",
                        f"update_batch_size: {flag} = ...",
                        *self._keywords(
                            numbers=True, but=(*updating, "clone", "inplace", "update_batch_size")
                        ),
                    ],
                    itself,
                )
            ],
            "update_": [
                (
                    [
                        f"input_dict_or_td: {source}",
                        "*",
                        only,
                        f"non_blocking: {flag} = ...",
                        *self._keywords(numbers=True, but=updating),
                    ],
                    itself,
                )
            ],
            "zeros": [([*drawing, *layout], itself)],
            "rand": [(drawing, itself)],
        }

    def source(self, skip: Any) -> list[str]:
        """The definitions, without those of the methods named in `skip`."""
        definitions = []
        for name, overloads in self.signatures().items():
            decorators = [self._speller.typing("overload")] * (len(overloads) > 1)
            decorators += [self._speller.hint(classmethod)] * (name in ("zeros", "rand"))
            first = self._positional("_cls" if name in ("zeros", "rand") else "_self")
            for parameters, result in () if name in skip else overloads:
                head = "".join(f"@{decorator}\n" for decorator in decorators)
                definitions.append(
                    f"{head}def {name}({first}, {', '.join(parameters)}) -> {result}: ..."
                )
        return definitions
