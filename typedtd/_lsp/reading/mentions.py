"""Whose field a piece of syntax names: a key, a keyword, an attribute or a declaration."""

from __future__ import annotations

import ast

from .inference import Inference
from .kinds import Class, Function, Instance, Kind, Method, Outside, Plain
from .library import Takes, methods
from .names import is_text
from .scopes import Module


def spelling_of(node: ast.AST, module: Module) -> str | None:
    """The name in a node, if it is the sort of node that may name a field."""
    match node:
        case ast.Attribute(_, name) | ast.keyword(str(name)) | ast.Constant(str(name)):
            return name
        case ast.Name(name, ast.Store()) if module.scopes[node].is_class:
            return name
    return None


class Mentions:
    """For one file."""

    def __init__(self, inference: Inference, module: Module) -> None:
        self._inference, self._module, self._parents = inference, module, module.parents

    def _of(self, node: ast.AST) -> Kind:
        return self._inference.of(node, self._module)

    def owner(self, node: ast.AST) -> Kind:
        """What a node names a member of."""
        match node:
            case ast.Attribute(value, name):
                kind = self._of(value)
                kind = Instance(kind.body) if isinstance(kind, Class) else kind
                field = self._inference.field(kind, name)
                return Plain.OTHER if field and field.name != name else kind  # a method
            case ast.keyword(str(name)):
                return self.keywords_of(self._parents[node], name)
            case ast.Name():
                return Instance(self._module.scopes[node])
        return self._declarer(node) or self.keyed(node)

    def keywords_of(self, call: ast.AST, name: str) -> Kind:
        """The record whose field a keyword of a call would name."""
        if not isinstance(call, ast.Call):
            return Plain.OTHER
        match self._of(call.func):
            case Class(body):
                return Instance(body)
            case Method(method, Instance() as record):
                signature = methods()[method]
                is_field = signature.takes_fields and name not in signature.parameters
                return record if is_field else Plain.OTHER
            case Outside("dataclasses.replace" | "functools.partial") if call.args:
                first = self._of(call.args[0])
                return Instance(first.body) if isinstance(first, (Class, Instance)) else None
            case Outside("dict"):
                return self._filled(call)
            case Function(body) if body.all_of(name):
                return Plain.OTHER
        return None

    def _declarer(self, text: ast.AST) -> Kind:
        """The class in whose body a string is the `key` of a `field(...)`."""
        scope = self._module.scopes[text]
        fields = self._inference.fields(Instance(scope)) if scope.is_class else []
        return Instance(scope) if any(field.stored is text for field in fields) else None

    def keyed(self, text: ast.AST) -> Kind:
        """The record in which a string is a key, after any parts of a nested key before it."""
        nest = [text]
        while isinstance(self._parents[nest[-1]], (ast.Tuple, ast.List)):
            nest.append(self._parents[nest[-1]])
        kind, takes = self._place(nest[-1])
        if takes == "keys":
            nest.pop()
        if not nest or takes not in ("key", "keys") or any(isinstance(n, ast.List) for n in nest):
            return None
        for outer, inner in zip(nest[:0:-1], nest[-2::-1], strict=True):
            parts = list(ast.iter_child_nodes(outer))
            for part in parts[: parts.index(inner)]:
                kind = self._inference.at(kind, part)
        return kind

    def _place(self, node: ast.AST) -> tuple[Kind, Takes | None]:
        """What an expression is given to, and as what."""
        match parent := self._parents[node]:
            case ast.Subscript(value, index) if node is index:
                return self._of(value), "key"
            case ast.Compare(left, [ast.In() | ast.NotIn()], [right]) if node is left:
                match right:
                    case ast.Call(ast.Attribute(value, "keys")):
                        right = value
                return self._of(right), "key"
            case ast.Dict(keys) if node in keys:
                return self._filled(parent), "key"
            case ast.Set():  # a dict, whose first key is being typed
                return self._filled(parent), "key"
            case ast.Call(_, arguments) if node in arguments:
                return self._argument(parent, arguments.index(node))
            case ast.keyword(str(name)):
                return self._argument(self._parents[parent], name)
        return None, None

    def _argument(self, call: ast.AST, which: int | str) -> tuple[Kind, Takes | None]:
        if not isinstance(call, ast.Call):
            return None, None
        match self._of(call.func), which:
            case Method(name, Instance() as record), _:
                return record, methods()[name].takes(which)
            case Class(body), 0 if not self._inference.is_lenient(body):
                return Instance(body), "mapping"
            case Outside("getattr" | "setattr" | "hasattr" | "typedtd.group_by"), 1:
                return self._of(call.args[0]), "key"
        return None, None

    def _filled(self, mapping: ast.AST) -> Kind:
        """The record whose fields a dict gives, where it is written straight into one."""
        inference = self._inference
        match parent := self._parents[mapping]:
            case ast.List() | ast.ListComp():  # the rows that `parse` takes
                return self._filled(parent)
            case ast.keyword(None):
                return self._record(self.keywords_of(self._parents[parent], ""))
            case ast.keyword(str(name)) if field := inference.field(self.owner(parent), name):
                return self._record(inference.holds(field))
            case ast.Dict(keys, values) if mapping in values:
                key, outer = keys[values.index(mapping)], self._filled(parent)
                return outer if key is None else self._record(inference.at(outer, key))
            case ast.Assign([ast.Subscript(value) | ast.Attribute(value) as target]):
                return self._record(self._of(value)) and self._record(self._of(target))
            case ast.Call(_, [key, value, *_]) if value is mapping and is_text(key):
                return self._record(inference.at(self.keyed(key), key))
        kind, takes = self._place(mapping)
        return self._record(kind) if takes == "mapping" else None

    def _record(self, kind: Kind) -> Kind:
        return kind if self._inference.fields(kind) else None
