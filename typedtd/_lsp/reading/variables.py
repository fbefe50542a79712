"""What a variable holds, from the statements that bind it."""

from __future__ import annotations

import abc
import ast
from collections.abc import Sequence

from .kinds import Alias, Class, Fixed, Function, Instance, Items, Kind, Plain, Table
from .names import Names
from .scopes import FUNCTIONS, Binding, Module, Scope, start_of


class Variables(Names):
    """The part of `Inference` that follows assignments, loops and parameters."""

    @abc.abstractmethod
    def of(self, node: ast.AST, module: Module) -> Kind:
        """What an expression is."""

    @abc.abstractmethod
    def item(self, kind: Kind) -> Kind:
        """What a loop over something gives."""

    def variable(self, name: str, scope: Scope) -> Kind:
        """What a name holds, wherever in a scope it is used."""
        bindings, _ = scope.find(name, None)
        if not bindings:
            return self._unbound(name, scope)
        return self._once(tuple(bindings), lambda: self._bound(bindings, scope.module), None)

    def _used(self, node: ast.Name, module: Module) -> Kind:
        """What a name holds at one place."""
        scope = module.scopes[node]
        earlier, later = scope.find(node.id, start_of(node))
        if not earlier:
            return None if scope.find(node.id, None)[0] else self._unbound(node.id, scope)
        if any(binding.start > start_of(node) for binding in earlier):  # in an outer scope
            return self.variable(node.id, scope)
        # Suppose that a loop leaves it as it was, and forget what followed from that if not.
        count = len(self._known)
        guess = self._known[node] = self._bound(earlier, module)
        if guess is None or not later or self.join([guess, self._bound(later, module)]) == guess:
            return guess
        while len(self._known) > count:
            self._known.popitem()
        return None

    def _bound(self, bindings: Sequence[Binding], module: Module) -> Kind:
        return self.join([self._given(binding.node, module) for binding in bindings])

    def _given(self, node: ast.AST, module: Module) -> Kind:
        scope = module.scopes[node]
        match node:
            case ast.arg():
                return self._parameter(node, module)
            case ast.alias():
                return self._imported(node, scope)
            case ast.ClassDef():
                return Class(module.bodies[node])
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                return Function(module.bodies[node])
            case ast.Call(args=[_, cls]):  # `isinstance`
                return self.annotated(cls, scope)
            case ast.Name(name):
                return self.assigned(node, module) or self._declared(name, scope)
        return None

    def _declared(self, name: str, scope: Scope) -> Kind:
        """What a statement such as `batch: Step` says of a variable."""
        statements = [scope.module.parents[binding.node] for binding in scope.all_of(name)]
        hints = [each.annotation for each in statements if isinstance(each, ast.AnnAssign)]
        return self.join([self.annotated(hint, scope) for hint in hints]) if hints else None

    def _parameter(self, node: ast.arg, module: Module) -> Kind:
        arguments, scope = module.parents[node], module.scopes[node]
        kind = self.annotated(node.annotation, scope)
        if node is arguments.vararg or node is arguments.kwarg:
            return Items(kind) if node is arguments.vararg else Table(kind)
        function = module.parents[arguments]
        is_first = [*arguments.posonlyargs, *arguments.args][:1] == [node]
        if kind or not (is_first and scope.is_class and isinstance(function, FUNCTIONS)):
            return kind
        if is_decorated(function, "staticmethod", "migration"):
            return None
        return Class(scope) if is_decorated(function, "classmethod") else Instance(scope)

    def assigned(self, target: ast.AST, module: Module) -> Kind:
        """What the target of an assignment, a loop or a `with` is given."""
        match parent := module.parents[target]:
            case ast.AnnAssign(annotation=hint, value=value):
                scope = module.scopes[target]
                if value and ast.unparse(hint).endswith("TypeAlias"):
                    return Alias(self.annotated(value, scope))
                return self.annotated(hint, scope) or (self.of(value, module) if value else None)
            case ast.Assign(value=value) | ast.NamedExpr(value=value):
                return self.of(value, module)
            case ast.For(iter=source) | ast.AsyncFor(iter=source) | ast.comprehension(iter=source):
                return self.item(self.of(source, module))
            case ast.withitem(context_expr=value):
                kind = self.of(value, module)
                return kind if self.fields(kind) else None
            case ast.Tuple(targets) | ast.List(targets):
                whole = self.assigned(parent, module)
                if isinstance(whole, Fixed) and len(whole.members) == len(targets):
                    return whole.members[targets.index(target)]  # type: ignore[arg-type]
                return self.item(whole)
            case ast.AugAssign():
                return Plain.NONE  # it says nothing new
        if type(parent).__name__ == "TypeAlias":  # the statement of Python 3.12
            return Alias(self.annotated(parent.value, module.scopes[target]))
        return None


def is_decorated(function: ast.FunctionDef | ast.AsyncFunctionDef, *names: str) -> bool:
    """Whether a decorator's last name is one of these."""
    called = [getattr(each, "func", each) for each in function.decorator_list]
    return any(ast.unparse(each).rpartition(".")[2] in names for each in called)
