"""What an expression is: attributes, indices and calls."""

from __future__ import annotations

import ast

from .kinds import (
    Alias,
    Class,
    File,
    Fixed,
    Function,
    Instance,
    Items,
    Kind,
    Method,
    Outside,
    Plain,
    Table,
)
from .library import methods
from .names import is_text
from .scopes import Module, Scope, start_of
from .variables import Variables, is_decorated

_JOINS = ("stack", "cat", "concat", "lazy_stack", "maybe_dense_stack", "collate", "next")
_RELISTING = ("list", "tuple", "sorted", "reversed", "iter", "deque", "islice", "cycle", "tqdm")
_COPIES = ("copy.copy", "copy.deepcopy", "dataclasses.replace")
_LIBRARIES = ("typedtd", "torch", "itertools", "collections", "tqdm")


class Inference(Variables):
    """For one request. Where the syntax leaves a doubt, the answer is `None`."""

    def of(self, node: ast.AST, module: Module) -> Kind:
        """What an expression is."""
        if node not in self._known:
            try:
                self._known[node] = self._of(node, module)
            except RecursionError:
                self._known[node] = None
        return self._known[node]  # type: ignore[no-any-return]

    def _of(self, node: ast.AST, module: Module) -> Kind:
        match node:
            case ast.Name():
                return self._used(node, module)
            case ast.Attribute(value, name):
                return self.attribute(self.of(value, module), name)
            case ast.Subscript():
                return self._indexed(node, module)
            case ast.Call():
                return self._called(node, module)
            case ast.Constant(value):
                return Plain.NONE if value is None else Plain.OTHER
            case ast.IfExp(_, first, second):
                return self.join([self.of(first, module), self.of(second, module)])
            case ast.BoolOp(_, values):
                return self.join([self.of(value, module) for value in values])
            case ast.NamedExpr(_, value) | ast.Await(value):
                return self.of(value, module)
            case ast.BinOp(left, operator, right):
                sides = [self.of(left, module), self.of(right, module)]
                if isinstance(operator, ast.BitOr) and isinstance(sides[0], (Class, Alias)):
                    return Alias(self.annotated(node, module.scopes[node]))
                kept = [side for side in sides if self.fields(side) or isinstance(side, Items)]
                return self.join(kept) if kept else None
            case ast.Tuple(members) if not any(isinstance(m, ast.Starred) for m in members):
                return Fixed(tuple(self.of(member, module) for member in members))
            case ast.List(members) | ast.Tuple(members):
                return Items(self.join([self.of(m, module) for m in members] or [None]))
            case ast.Starred(value):
                return self.item(self.of(value, module))
            case ast.ListComp(item) | ast.GeneratorExp(item):
                return Items(self.of(item, module))
            case ast.Dict(keys, values):
                kinds = [self.of(value, module) for value in values]
                return Table(self.join(kinds) if kinds and None not in keys else None)
            case ast.DictComp(_, value):
                return Table(self.of(value, module))
        return None

    def item(self, kind: Kind) -> Kind:
        """What a loop over something gives."""
        match kind:
            case Items(item):
                return item
            case Fixed(members):
                return self.join(members)
            case Instance() if self.fields(kind):
                return kind
            case Instance() if iterator := self._special(kind, "__iter__"):
                return iterator.item if isinstance(iterator, Items) else None
        return self._special(kind, "__getitem__")

    def at(self, kind: Kind, key: ast.AST) -> Kind:
        """What a record holds at a literal key, which may be nested."""
        if isinstance(key, ast.Tuple):
            for part in key.elts:
                kind = self.at(kind, part)
            return kind
        return self.holds(self.field(kind, key.value)) if is_text(key) else None  # type: ignore[attr-defined]

    def _indexed(self, node: ast.Subscript, module: Module) -> Kind:
        kind, index = self.of(node.value, module), node.slice
        match kind, index:
            case Class(), _:
                return kind
            case Outside() | Alias(), _:
                meaning = self.annotated(node, module.scopes[node])
                return meaning and Alias(meaning)
            case Fixed(members), ast.Constant(int(at)) if at < len(members):
                return members[at]
            case Items() | Fixed(), ast.Slice():
                return Items(self.item(kind))
            case Items() | Fixed(), _:
                return self.item(kind)
            case Table(value), _:
                return value
        if not self.fields(kind):
            return self._special(kind, "__getitem__")
        first = index
        while isinstance(first, ast.Tuple) and first.elts:
            first = first.elts[0]
        if is_text(first) or self._may_be_text(first, module):
            return self.at(kind, index)
        return None if self._is_ambiguous(kind, first, module) else kind

    def _is_ambiguous(self, record: Kind, index: ast.AST, module: Module) -> bool:
        """Whether a bare parameter may give rows, or a nested record with fields named alike."""
        if not isinstance(index, ast.Name):
            return False
        earlier, _ = module.scopes[index].find(index.id, start_of(index))
        if not any(isinstance(b.node, ast.arg) and not b.node.annotation for b in earlier):
            return False
        nested = [f for outer in self.fields(record) for f in self.fields(self.holds(outer))]
        return any(self.field(record, f.name) not in (None, f) for f in nested)

    def _may_be_text(self, index: ast.AST, module: Module) -> bool:
        """An index is taken for rows, unless it looks like a key that is computed."""
        if not isinstance(index, ast.Name):
            return isinstance(index, ast.JoinedStr) or "key" in getattr(index, "attr", "")
        earlier, _ = module.scopes[index].find(index.id, start_of(index))
        for node in [binding.node for binding in earlier]:
            parent = module.parents[node]
            hint = getattr(node, "annotation", None) or getattr(parent, "annotation", None)
            source = hint or getattr(parent, "value", None) or getattr(parent, "iter", None)
            match source:
                case ast.Name("str" | "NestedKey") | ast.Call(ast.Attribute(_, "keys")):
                    return True
                case ast.Tuple([first, *_]) | ast.List([first, *_]) if is_text(first):
                    return True
                case ast.Name() if not hint and self._may_be_text(source, module):
                    return True
                case _ if is_text(source):
                    return True
        return "key" in index.id.lower()

    # Attributes

    def attribute(self, kind: Kind, name: str) -> Kind:
        """An attribute of something."""
        if isinstance(kind, (File, Outside)):
            return self.member(kind, name)
        if isinstance(kind, (Items, Table)):
            return Method(name, kind)
        if not isinstance(kind, (Class, Instance)):
            return None
        if name == "__class__":
            return Class(kind.body)
        if (field := self.field(kind, name)) and field.name == name:
            return self.holds(field)
        for owner in self.lineage(kind.body):
            if owner.all_of(name) or name in [each.attr for each in owner.attributes]:
                return self._once((kind, name), lambda: self._own(kind, owner, name), None)  # noqa: B023
        if not (self.is_record(kind.body) and name in methods()):
            return None
        method = Method(name, Instance(kind.body))
        return self._given_by(method) if methods()[name].is_property else method

    def _own(self, kind: Class | Instance, owner: Scope, name: str) -> Kind:
        """What a class's body, or else its methods, give an attribute."""
        module = owner.module
        if owner.all_of(name):
            found = self._given(owner.all_of(name)[0].node, module)
            if not isinstance(found, Function):
                return found
            bound = Function(found.body, kind)
            is_property = is_decorated(found.body.node, "property", "cached_property")
            return self._result(bound) if is_property else bound
        targets = [
            target
            for target in owner.attributes
            if target.attr == name and self.of(target.value, module) == Instance(owner)
        ]
        declared = [each for each in targets if isinstance(module.parents[each], ast.AnnAssign)]
        return self.join([self.assigned(each, module) for each in declared or targets] or [None])

    # Calls

    def _called(self, call: ast.Call, module: Module) -> Kind:
        into = next((self.of(k.value, module) for k in call.keywords if k.arg == "into"), None)
        match callee := self.of(call.func, module):
            case Method() if isinstance(into, Class):
                return Instance(into.body)
            case Class(body):
                return Instance(body)
            case Instance():
                return self._special(callee, "__call__") or self._special(callee, "forward")
            case Function():
                return self._passed_through(callee, call, module) or self._result(callee)
            case Method("get" | "pop", Instance() as record) if call.args:
                return self._or_default(self.at(record, call.args[0]), call, module)
            case Method("get" | "pop", Table(value)):
                return self._or_default(value, call, module)
            case Method(name) if name not in _JOINS:
                return self._given_by(callee)
            case Method(name):
                return self._built_in(Outside(name), call, module)
            case Outside():
                return self._built_in(callee, call, module)
        return None

    def _or_default(self, found: Kind, call: ast.Call, module: Module) -> Kind:
        defaults = [*call.args[1:], *[k.value for k in call.keywords if k.arg == "default"]]
        return self.join([found, *[self.of(each, module) for each in defaults]])

    def _given_by(self, method: Method) -> Kind:
        match method:
            case Method(name, Instance() as record):
                gives = methods()[name].gives
                return record if gives == "record" else Items(record) if gives else None
            case Method("pop" | "popleft" | "sample" | "collect", Items(item)):
                return item
            case Method("setdefault", Table(value)):
                return value
            case Method("values", Table(value)):
                return Items(value)
            case Method("items", Table(value)):
                return Items(Fixed((Plain.OTHER, value)))
        return None

    def _special(self, kind: Kind, name: str) -> Kind:
        method = self.attribute(kind, name) if isinstance(kind, Instance) else None
        return self._result(method) if isinstance(method, Function) else None

    def _result(self, function: Function) -> Kind:
        """What a function's annotation says that it gives, or else its `return` statements."""
        body, hint = function.body, function.body.node.returns
        if hint is None:
            return self._once(function, lambda: self._returned(body), None)
        if ast.unparse(hint).endswith("Self") and isinstance(function.receiver, (Class, Instance)):
            return Instance(function.receiver.body)
        return self.annotated(hint, body.module.scopes[hint])

    def _returned(self, body: Scope) -> Kind:
        yields = [each for each in body.results if not isinstance(each, ast.Return)]
        kinds = []
        for each in yields or body.results:
            kind = self.of(each.value, body.module) if each.value else Plain.NONE
            kinds.append(self.item(kind) if isinstance(each, ast.YieldFrom) else kind)
        return Items(self.join(kinds)) if yields else self.join(kinds or [None])

    def _passed_through(self, function: Function, call: ast.Call, module: Module) -> Kind:
        """The argument that has the same type variable as the result."""
        node = function.body.node
        variable = node.returns and self.named(node.returns, function.body)
        if not (isinstance(variable, Alias) and variable.is_variable):
            return None
        parameters = [*node.args.posonlyargs, *node.args.args][function.receiver is not None :]
        for parameter, argument in zip(parameters, call.args, strict=False):
            if parameter.annotation and ast.dump(parameter.annotation) == ast.dump(node.returns):
                return self.of(argument, module)
        return None

    def _built_in(self, callee: Outside, call: ast.Call, module: Module) -> Kind:
        """The functions of Python, torch and typedtd that pass records on."""
        name, scope = callee.name, module.scopes[call]
        if name == "TypeVar":
            bounds = [each.value for each in call.keywords if each.arg == "bound"]
            return Alias(self.annotated([*bounds, None][0], scope), is_variable=True)
        if callee.dotted == "dict":
            return Table(None)
        if callee.is_ours("ReplayBuffer", "Collector"):
            given = [self.of(each, module) for each in call.args]
            return next((Items(Instance(k.body)) for k in given if isinstance(k, Class)), None)
        if not call.args:
            return None
        if name == "cast":
            return self.annotated(call.args[0], scope)
        if callee.dotted in _COPIES:
            return self.of(call.args[0], module)
        if "." in callee.dotted and callee.dotted.partition(".")[0] not in _LIBRARIES:
            return None
        match name, self.of(call.args[0], module):
            case "type", Instance(body):
                return Class(body)
            case "enumerate", first:
                return Items(Fixed((Plain.OTHER, self.item(first))))
            case "zip", _ if not any(isinstance(each, ast.Starred) for each in call.args):
                return Items(Fixed(tuple(self.item(self.of(each, module)) for each in call.args)))
            case "DataLoader", first if "collate_fn" not in [each.arg for each in call.keywords]:
                return Items(self.item(first))
            case _, first if name in _RELISTING:
                return Items(self.item(first))
            case "next", first:
                return self._or_default(self.item(first), call, module)
            case _, first if name in _JOINS:
                return self.item(first)
        return None
