"""The attributes that methods assign, which a stub must declare as it drops their bodies."""

from __future__ import annotations

import ast
import inspect
import textwrap
from abc import ABCMeta
from collections.abc import Iterator
from typing import Any, NamedTuple

from .spelling import Function, Speller, bound_by, bound_in, in_scope

_IMPLICIT_CLASSMETHODS = ("__new__", "__init_subclass__", "__class_getitem__")


class Attribute(NamedTuple):
    """An attribute, as one assignment or all of them show it."""

    name: str
    hint: Any = Any
    """An annotation's source, or a class."""
    is_annotated: bool = False
    on_class: bool = False

    def source(self, speller: Speller, *, among_fields: bool) -> str:
        """Its declaration. `among_fields`: a plain annotation would join the constructor."""
        name = self.name
        hint = self.hint if isinstance(self.hint, str) else speller.hint(self.hint)
        if not among_fields:
            return f"{name}: {hint}"
        if self.on_class:
            return f"{name}: {speller.typing('ClassVar')}[{hint}]"
        return (
            f"@{speller.hint(property)}\ndef {name}(self) -> {hint}: ...\n"
            f"@{name}.setter\ndef {name}(self, value: {hint}) -> None: ..."
        )


def may_have_fields(node: ast.ClassDef, cls: object) -> bool:
    """Whether a decorator, a metaclass or a base may make fields of a class's annotations."""
    is_plain = type(cls) in (type, ABCMeta) and not hasattr(cls, "__dataclass_transform__")
    return bool(node.decorator_list) or not is_plain


def assigned_attributes(node: ast.ClassDef, cls: object) -> list[Attribute]:
    """What a class's methods assign, unless its body or a base has declared it."""
    declared = bound_in(node.body)
    assignments: dict[str, list[Attribute]] = {}
    for assignment in _assignments(node):
        if assignment.name not in declared:
            assignments.setdefault(assignment.name, []).append(assignment)
    inherited = _inherited(cls) if assignments else set()
    merged = map(_merged, assignments.values())
    return [item for item in merged if item.is_annotated or item.name not in inherited]


def _merged(assignments: list[Attribute]) -> Attribute:
    annotated = [item for item in assignments if item.is_annotated]
    first, *others = annotated[:1] or assignments
    agree = len({getattr(item.hint, "__name__", item.hint) for item in (first, *others)}) == 1
    on_class = all(item.on_class for item in assignments)
    return first._replace(hint=first.hint if agree else Any, on_class=on_class)


def _inherited(cls: object) -> set[str]:
    names: set[str] = set()
    for base in getattr(cls, "__mro__", ())[1:]:
        names.update(vars(base))
        if node := _definition(base):
            names.update(bound_in(node.body), [item.name for item in _assignments(node)])
    return names


def _definition(cls: type) -> ast.ClassDef | None:
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    return node if isinstance(node, ast.ClassDef) else None


def _assignments(node: ast.ClassDef) -> Iterator[Attribute]:
    for method in in_scope(node.body):
        if isinstance(method, Function) and "staticmethod" not in _decorators(method):
            yield from _assignments_in(method)


def _decorators(method: Function) -> list[str]:
    return [ast.unparse(item).rpartition(".")[2] for item in method.decorator_list]


def _assignments_in(method: Function) -> Iterator[Attribute]:
    positional = [*method.args.posonlyargs, *method.args.args]
    if not positional:
        return
    owner, parameters = positional[0].arg, _steady_parameters(method)
    on_class = "classmethod" in _decorators(method) or method.name in _IMPLICIT_CLASSMETHODS
    nodes = [node for statement in method.body for node in _seeing(owner, statement)]
    values = dict(pair for node in nodes for pair in _targets_and_values(node))
    annotations = {n.target: n.annotation for n in nodes if isinstance(n, ast.AnnAssign)}
    for node in nodes:
        if not (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)):
            continue
        if ast.unparse(node.value) == owner:
            annotation = ast.unparse(annotations[node]) if node in annotations else None
            hint = annotation or _type_of(values.get(node), parameters)
            yield Attribute(node.attr, hint, annotation is not None, on_class)


def _seeing(name: str, node: ast.AST) -> Iterator[ast.AST]:
    """A node and all in it, but for the functions that have their own variable of this name."""
    if isinstance(node, Function) and name in bound_in([node.args, *node.body]):
        return
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _seeing(name, child)


def _steady_parameters(method: Function) -> dict[str, str]:
    """The annotations of the parameters that are not rebound, and that no test may narrow."""
    nodes = [node for statement in method.body for node in ast.walk(statement)]
    tests = [node.test for node in nodes if isinstance(node, ast.If | ast.While | ast.Assert)]
    tests += [node.subject for node in nodes if isinstance(node, ast.Match)]
    tested = {node.id for test in tests for node in ast.walk(test) if isinstance(node, ast.Name)}
    unsteady = {*tested, *map(bound_by, nodes)}
    return {
        parameter.arg: ast.unparse(parameter.annotation)
        for parameter in [*method.args.posonlyargs, *method.args.args, *method.args.kwonlyargs]
        if parameter.annotation and parameter.arg not in unsteady
    }


def _targets_and_values(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    if isinstance(node, ast.Assign):
        for target in node.targets:
            yield from _unpacked(target, node.value)
    elif isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add | ast.Sub):
        yield node.target, node.value


def _unpacked(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    yield target, value
    if isinstance(target, ast.Tuple | ast.List) and isinstance(value, ast.Tuple | ast.List):
        starred = any(isinstance(item, ast.Starred) for item in target.elts + value.elts)
        for pair in () if starred else zip(target.elts, value.elts, strict=False):
            yield from _unpacked(*pair)


def _type_of(value: ast.expr | None, parameters: dict[str, str]) -> str | type:
    if isinstance(value, ast.Name):
        return parameters.get(value.id, Any)
    if isinstance(value, ast.Constant) and value.value not in (None, ...):
        return type(value.value)
    return Any
