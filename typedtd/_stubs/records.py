"""The methods that a stub adds to a record class, and the hover text of its fields."""

from __future__ import annotations

import functools
import keyword
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._api.collection import TensorCollection
from .._base.dtypes import dtype_name
from .._base.key_methods import KEY_METHODS
from .._base.shapes import spell
from .._schema.bounds import bound_text
from .._schema.info import FieldInfo, SchemaInfo
from .._values.types import type_name
from .spelling import Speller, unused

_SYMBOLS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<=", "multiple_of": "multiples of"}
_CLASSES = (bool, complex, float, int, list, str, type, torch.Size, torch.Tensor)
_TYPES = ("BatchSize", "Device", "Groups", "PackedSequences", "RowIndex")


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
        self._any = speller.typing("Any")
        self._entries = list(self._walk(schema, (), False))

    def _walk(self, schema: SchemaInfo, above: tuple[str, ...], optional: bool) -> Iterator[_Entry]:
        speller = self._speller
        for field in schema.fields.values():
            path = (*above, speller.literal(*dict.fromkeys([field.key, field.name])))
            lacking = optional or field.optional
            key = self._spell_tuple(path) if above else f"{path[0]} | {self._spell_tuple(path)}"
            yield _Entry(
                key, self._spell_read(field), self._spell_taken(field, numbers=True), lacking
            )
            if field.schema is not None:
                yield from self._walk(field.schema, path, lacking)
            elif field.kind == "record":  # a plain record, or a class that encloses itself
                rest = self._spell_tuple((speller.name("typedtd", "NestedKey"), "..."))
                below = self._spell_tuple(
                    (*path, speller.hint(str), f"{speller.typing('Unpack')}[{rest}]")
                )
                yield _Entry(below, self._any, self._any, False)

    def _spell_tuple(self, items: tuple[str, ...]) -> str:
        return f"{self._speller.hint(tuple)}[{', '.join(items)}]"

    def _spell_read(self, field: FieldInfo) -> str:
        if field.kind == "rows":
            return f"{self._speller.name('typedtd', 'Rows')}[{self._speller.hint(field.type)}]"
        return self._speller.hint(torch.Tensor if field.type is None else field.type)

    def _spell_taken(self, field: FieldInfo, *, numbers: bool) -> str:
        """`numbers`: the write may be in place, or go through a view."""
        speller = self._speller
        value = speller.hint(torch.Tensor if field.type is None else field.type)
        members = [value]
        if field.kind == "metadata":
            members.append(f"{speller.name('typedtd', 'MetaData')}[{value}]")
        elif field.kind in ("rows", "ragged"):
            members.append(f"{speller.name('typedtd.typing', 'NestedList')}[{value}]")
        elif field.kind == "record":
            members += [speller.name("typedtd", "TensorDict"), self._spell_mapping()]
        if numbers and field.kind not in ("metadata", "rows"):
            members.append(speller.hint(complex))
        return " | ".join(dict.fromkeys(members + ["None"] * field.optional))

    def _name_positional(self, name: str) -> str:
        """A parameter's name that is no field's keyword."""
        return unused(name, [field.key for field in self._schema.fields.values()])

    def _spell_mapping(self) -> str:
        return f"{self._speller.name('collections.abc', 'Mapping')}[{self._any}, {self._any}]"

    def _list_keywords(self, *, numbers: bool, but: tuple[str, ...] = ()) -> list[str]:
        return [
            f"{name}: {self._spell_taken(field, numbers=numbers)} = ..."
            for field in self._schema.fields.values()
            for name in dict.fromkeys([field.name, field.key])
            if name.isidentifier() and not keyword.iskeyword(name) and name not in but
        ]

    def _fill(self, template: str, entry: _Entry | None) -> tuple[str, str]:
        """The parameters and the result of one overload of `KEY_METHODS`."""
        parameters, result = template.split(" -> ")
        words = self._words | ({} if entry is None else self._spell_entry(entry))
        taken = tuple(re.findall(r"(\w+):", parameters))
        filled = []
        for parameter in parameters.split(", "):
            if parameter in ("{fields}", "{fields_or_numbers}"):
                filled += self._list_keywords(numbers=parameter != "{fields}", but=taken)
            else:
                filled.append(parameter.format_map(words))
        return ", ".join(filled), result.format_map(words)

    def _spell_entry(self, entry: _Entry) -> dict[str, str]:
        return {
            "key": entry.key,
            "takes": entry.takes,
            "holds": entry.reads,
            "reads": entry.reads + " | None" * entry.optional,
            "reads_or_default": entry.reads + f" | {self._words['T']}" * entry.optional,
        }

    @functools.cached_property
    def _words(self) -> dict[str, str]:
        """The placeholders that are the same for every key."""
        speller = self._speller
        plain = speller.name("typedtd", "TensorDict")
        return {
            **{name: speller.typing(name) for name in ("Any", "Never", "Self")},
            **{cls.__name__: speller.hint(cls) for cls in _CLASSES},
            **{name: speller.name("typedtd.typing", name) for name in _TYPES},
            "Generator": speller.name("torch", "Generator"),
            "Iterator": speller.name("collections.abc", "Iterator"),
            "Mapping": self._spell_mapping(),
            "Sequence": speller.name("collections.abc", "Sequence"),
            "T": speller.type_variable(),
            "TensorDict": plain,
            "TensorDicts": self._spell_tuple((plain, "...")),
            "any_key": speller.name("typedtd", "NestedKey"),
            "changes": self._name_positional("_changes"),
            "false": speller.literal(False),
            "keys": " | ".join(entry.key for entry in self._entries),
            "layout": speller.literal("fields", "rows"),
            "side": speller.literal("left", "right"),
            "source": f"{self._spell_mapping()} | {speller.hint(TensorCollection)} | None",
        }

    def source(self, skip: Any) -> list[str]:
        """The definitions, without those of the methods named in `skip`."""
        definitions = []
        for name, method in KEY_METHODS.items():
            overloads = [
                self._fill(template, entry)
                for template in method.overloads
                for entry in (self._entries if "{key}" in template else [None])
            ]
            decorators = [self._speller.typing("overload")] * (len(overloads) > 1)
            decorators += [self._speller.hint(classmethod)] * method.is_classmethod
            head = "".join(f"@{decorator}\n" for decorator in decorators)
            first = self._name_positional("_cls" if method.is_classmethod else "_self")
            for parameters, result in () if name in skip else overloads:
                definitions.append(f"{head}def {name}({first}, {parameters}) -> {result}: ...")
        return definitions
