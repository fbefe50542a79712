"""A schema's data as a Python module. Names are checked identifiers, and other text is quoted."""

from __future__ import annotations

import builtins
import io
import itertools
import math
import sys
import textwrap
import tokenize
from collections import defaultdict
from typing import Any

from .._base.dtypes import Family
from .._values import json
from .._values.bounds import CLASS_NAMES
from .._values.codec import decode
from .._values.typedata import NAMED
from .build import (
    DTYPES,
    MARKERS,
    OPTIONS,
    PLAIN,
    bound_in,
    enum_in,
    identifier,
    is_empty_container,
)

Data = dict[str, Any]

_WIDTH = 88
_USUAL = {"version": 1, "frozen": False, "shadow": False, "check_values": False}
_UNWRITTEN = '''\
def unwritten(*arguments: object) -> {never}:
    """Stands for a function that the schema's data does not hold."""
    raise NotImplementedError
'''


def source_of(schema: Data) -> str:
    """A module that defines the class, after those that it needs."""
    # A field that is called `int` or `Tensor` would hide that name from the annotations after it.
    writer = _Writer(_names_in(schema))
    writer.record(schema)
    return writer.module(f"The record class {identifier(schema['name'])}.")


def _names_in(data: Any) -> set[str]:
    """The names of all fields and classes."""
    if isinstance(data, list):
        return {name for item in data for name in _names_in(item)}
    if not isinstance(data, dict):
        return set()
    own = {data[key] for key in ("name", "class", "enum") if isinstance(data.get(key), str)}
    return own | {name for key, item in data.items() if key != "value" for name in _names_in(item)}


def quoted(value: Any) -> str:
    """A literal as source, with double quotes."""
    if isinstance(value, str):
        printable = all(char.isprintable() for char in value)
        return (
            json.dumps(value, ensure_ascii=False) if printable and value.isascii() else ascii(value)
        )
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if type(value) is tuple:
        return f"({', '.join(map(quoted, value))}{',' * (len(value) == 1)})"
    return repr(value)


def _import_from(module: str, names: set[str]) -> str:
    """In isort's order: constants, classes, functions."""
    members = sorted(names, key=lambda name: (not name.isupper(), name[0].islower(), name.lower()))
    line = f"from {module} import {', '.join(members)}"
    listed = "".join(f"    {member},\n" for member in members)
    return line if len(line) <= _WIDTH else f"from {module} import (\n{listed})"


class _Writer:
    def __init__(self, taken: set[str]) -> None:
        self._taken = taken
        self._imports: dict[str, set[str]] = defaultdict(set)
        self._blocks: list[str] = []
        self._defined: dict[str, str] = {}
        self._open: list[str] = []
        self._postponed = False

    def _name(self, module: str, name: str) -> str:
        if name in self._taken:
            return f"{self._module(module)}.{name}"
        if module != "builtins":
            self._imports[module].add(name)
        return name

    def _module(self, module: str) -> str:
        alias = module
        while alias.partition(".")[0] in self._taken:
            alias = alias.replace(".", "_") + "_"
        self._imports[module].add("" if alias == module else f" as {alias}")
        return alias

    def module(self, summary: str) -> str:
        groups: dict[int, list[tuple[bool, str, str]]] = defaultdict(list)
        for module, names in self._imports.items():
            top = module.partition(".")[0]
            group = groups[0 if top in sys.stdlib_module_names else 2 if top == "typedtd" else 1]
            whole = sorted(name for name in names if not name or name[0] == " ")
            group += [(False, module, f"import {module}{alias}") for alias in whole]
            if members := names - set(whole):
                group.append((True, module, _import_from(module, members)))
        sections = ["from __future__ import annotations"] * self._postponed
        sections += ["\n".join(line for *_, line in sorted(groups[at])) for at in sorted(groups)]
        return "\n\n".join([f'"""{summary}"""', *sections]) + "\n\n\n" + "\n\n".join(self._blocks)

    def _define(self, data: Data, wanted: str, write: Any) -> str:
        """The name of a class, which is written once."""
        key = json.dumps(data, sort_keys=True)
        if key not in self._defined:
            name = identifier(wanted)
            while name in self._defined.values():  # another class of the same name
                name += "_"
            self._defined[key] = name
            self._open.append(name)
            head, lines = write()
            self._open.pop()
            body = "".join(
                f"    {line}\n" if line else "\n"
                for line in "\n".join(lines or ["pass"]).strip().split("\n")
            )
            self._blocks.append(f"{head.format(name)}:\n{body}")
        return self._defined[key]

    def _unwritten(self) -> str:
        block = _UNWRITTEN.format(never=self._name("typing", "NoReturn"))
        if block not in self._blocks:
            self._blocks.insert(0, block)
        return "unwritten"

    def record(self, schema: Data) -> str:
        def write() -> tuple[str, list[str]]:
            options = [
                f"{name}={schema[name]!r}" for name in OPTIONS if schema[name] != _USUAL[name]
            ]
            lines = [self._field(field) for field in schema["fields"]]
            for name in schema["validators"]:
                lines += ["", f"@{self._name('typedtd', 'validator')}"]
                lines += [f"def {identifier(name)}(self) -> None:", "    raise NotImplementedError"]
            return (
                f"class {{}}({', '.join([self._name('typedtd', 'TypedTensorDict'), *options])})",
                lines,
            )

        return self._define(schema, schema["name"], write)

    def _field(self, field: Data) -> str:
        kind, default = field["kind"], field.get("default")
        options = self._default(default, field.get("type"))
        if field.get("optional") and default is None:
            options["default"] = "None"
        if "key" in field:
            options["key"] = quoted(field["key"])
        if field.get("merges"):
            options["merge"] = self._unwritten()
        if was := field.get("was"):
            options["was"] = quoted(was[0] if len(was) == 1 else tuple(was))
        hint = self._hint(field) + " | None" * bool(field.get("optional"))
        head = f"{identifier(field['name'])}: {hint}"
        if list(options) == ["default"] and (kind not in ("metadata", "rows") or default is None):
            return _folded(f"{head} = {options['default']}")
        arguments = ", ".join(f"{name}={text}" for name, text in options.items())
        return _folded(
            f"{head} = {self._name('typedtd', 'field')}({arguments})" if options else head
        )

    def _hint(self, field: Data) -> str:
        kind = field["kind"]
        if kind in ("metadata", "rows"):
            wrapper = self._name("typedtd", "MetaData" if kind == "metadata" else "NonTensor")
            return f"{wrapper}[{self._type(field['type'])}]"
        has_shape = field.get("shape") if kind == "record" else "shape" in field
        extras = [quoted(field["shape"])] if has_shape else []
        if kind != "record":
            core = self._name("torch", "Tensor")
            if "dtype" in field:
                extras.insert(0, self._dtype(field["dtype"]))
            extras += [self._name("typedtd", "Unbatched")] if kind == "unbatched" else []
            extras += self._constraints(field)
        elif "schema" in field:
            core = self.record(field["schema"])
        elif field["type"] in PLAIN:
            core = self._name("typedtd", field["type"])
        else:
            core, self._postponed = identifier(field["type"]), True
        return self._annotated(core, extras)

    def _dtype(self, name: str) -> str:
        if isinstance(DTYPES[name], Family):
            return self._name("typedtd", name)
        return f"{self._module('torch')}.{name}"

    def _annotated(self, core: str, extras: list[str]) -> str:
        return (
            f"{self._name('typing', 'Annotated')}[{', '.join([core, *extras])}]" if extras else core
        )

    def _constraints(self, data: Data) -> list[str]:
        return [
            self._name("typedtd", repr(MARKERS[name]))
            if name in MARKERS
            else self._name("annotated_types", CLASS_NAMES[name]) + f"({quoted(bound_in(limit))})"
            for name, limit in data.get("constraints", {}).items()
        ]

    def _default(self, default: Data | None, type_data: Any) -> dict[str, str]:
        if default is None:
            return {}
        if "fill" in default:
            number = quoted(decode(default["fill"], {}))
            return {"default": f"{self._name('typedtd', 'fill')}({number})"}
        if "member" in default and (owner := enum_in(type_data, default["member"])):
            return {"default": f"{self._type(owner)}.{identifier(default['member'])}"}
        if "value" not in default:
            return {"default_factory": self._unwritten()}
        value = decode(default["value"], {})
        if is_empty_container(value):
            return {"default_factory": self._name("builtins", type(value).__name__)}
        return {"default": quoted(value)}

    def _type(self, data: Any) -> str:
        if isinstance(data, str):
            module, _, name = data.rpartition(".")
            if NAMED[data] is Ellipsis or data == "None":
                return data
            if module in ("torch", "numpy", "datetime"):
                return f"{self._module(module)}.{name}"
            return self._name(module or ("builtins" if hasattr(builtins, name) else "typing"), name)
        if "of" in data:
            args = [self._type(arg) for arg in data["args"]]
            return (
                " | ".join(args)
                if data["of"] == "union"
                else f"{self._type(data['of'])}[{', '.join(args)}]"
            )
        if "literal" in data:
            return f"{self._name('typing', 'Literal')}[{', '.join(map(quoted, data['literal']))}]"
        if "bounded" in data:
            return self._annotated(self._type(data["bounded"]), self._constraints(data))
        if "enum" in data:
            members = [
                f"{identifier(m['name'])} = {quoted(decode(m['value'], {}))}"
                for m in data["members"]
            ]
            return self._define(
                data, data["enum"], lambda: (f"class {{}}({self._name('enum', 'Enum')})", members)
            )
        if "class" in data:
            return self._define(data, data["class"], lambda: self._class(data))
        return self._name("typing", "Any")

    def _class(self, data: Data) -> tuple[str, list[str]]:
        form, lines = data["form"], []
        for field in data["fields"]:
            hint = self._type(field["type"])
            options = self._default(field.get("default"), field["type"])
            if field.get("optional"):
                hint = f"{self._name('typing_extensions', 'NotRequired')}[{hint}]"
            line = f"{identifier(field['name'])}: {hint}"
            if factory := options.get("default_factory"):
                maker = f"{self._module('dataclasses')}.field" if form == "dataclass" else ""
                maker = f"{self._module('pydantic')}.Field" if form == "model" else maker
                line += f" = {maker}(default_factory={factory})" if maker else ""
            lines.append(
                _folded(line + (f" = {options['default']}" if "default" in options else ""))
            )
        if form == "dataclass":
            return f"@{self._module('dataclasses')}.dataclass(kw_only=True)\nclass {{}}", lines
        return f"class {{}}({self._name(*_BASES[form])})", lines


_BASES = {
    "typeddict": ("typing_extensions", "TypedDict"),
    "namedtuple": ("typing", "NamedTuple"),
    "model": ("pydantic", "BaseModel"),
}


def _folded(line: str, indent: int = 4) -> str:
    """A line that is too long, broken inside its longest pair of brackets."""
    if indent + len(line) <= _WIDTH:
        return line
    pairs, commas, stack = [], [], []
    for token in tokenize.generate_tokens(io.StringIO(line).readline):
        if token.type == tokenize.OP and token.string in "([{":
            stack.append(token.end[1])
        elif token.type == tokenize.OP and token.string in ")]}":
            start = stack.pop()
            pairs += [(start, token.start[1])] * (not stack)
        elif token.string == "," and len(stack) == 1:
            commas.append(token.start[1])
    start, stop = max(pairs, key=lambda pair: pair[1] - pair[0], default=(0, 0))
    if start == stop:
        return line
    edges = [start - 1, *[at for at in commas if start <= at < stop], stop]
    items = [line[left + 1 : right].strip() for left, right in itertools.pairwise(edges)]
    comma = "," * (len(items) > 1)
    body = "".join(
        textwrap.indent(_folded(item, indent + 5) + comma, "    ") + "\n" for item in items if item
    )
    head, tail = line[:start], line[stop:]
    if indent + len(head) > _WIDTH:
        head = _folded(head[:-1], indent + 1) + head[-1]
    return f"{head}\n{body}{tail[0]}{_folded(tail[1:], indent + 1) if tail[1:].strip() else ''}"
