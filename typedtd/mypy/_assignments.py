"""Assignments to a field: the tensor that is assigned, and whether the record is a temporary."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, cast

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.plugin import AttributeContext
from mypy.subtypes import is_subtype
from mypy.types import Type

from . import _codes as codes
from ._keys import Writing, accepted_type
from ._records import ANY, COLLECTION, RecordType, instance_of, paths_of, type_of
from ._tensors import Batch, know

_INNER = (
    "defs",
    "body",
    "else_body",
    "finally_body",
    "handlers",
    "bodies",
    "func",
    "items",
    "impl",
)
_UNPACKED = nodes.TempNode(ANY)
"""Stands for a value that has no expression of its own, as in `a, b = pair`."""


def assign_attribute(ctx: AttributeContext) -> Type:
    """Run on every use of a field as an attribute."""
    target = ctx.context
    if not (ctx.is_lvalue and isinstance(target, nodes.MemberExpr)):
        return ctx.default_attr_type
    record = RecordType.of(ctx.type, ctx.api)
    field = record.fields.get(target.name) if record else None
    if field is None:
        return ctx.default_attr_type
    check_not_temporary(target, ctx.api)
    checker = field.record.checker
    value = _assigned_to(target, checker.tree)
    if value is None or not field.is_tensor:
        return ctx.default_attr_type
    Batch(owner=target.expr).check(field, know(value, checker), value)
    wider = accepted_type(field, Writing(numbers=_is_indexed(target.expr)))
    if value is _UNPACKED:
        return wider if field.may_be_ragged else ctx.default_attr_type
    found = type_of(value, checker)
    # Widen only where it helps, so that other errors name the field's own type.
    helps = not is_subtype(found, ctx.default_attr_type) and is_subtype(found, wider)
    return wider if helps else ctx.default_attr_type


def _is_indexed(expr: nodes.Expression) -> bool:
    while isinstance(expr, nodes.MemberExpr):
        expr = expr.expr
    return isinstance(expr, nodes.IndexExpr)


def check_not_temporary(target: nodes.MemberExpr | nodes.IndexExpr, api: Any) -> None:
    """Report `record[0].a = x`. A tensor or a list may be a mask, which writes through."""
    checker = cast(TypeChecker, api)
    expr = target.expr if isinstance(target, nodes.MemberExpr) else target.base
    while isinstance(expr, (nodes.MemberExpr, nodes.IndexExpr)):
        base = expr.expr if isinstance(expr, nodes.MemberExpr) else expr.base
        if instance_of(type_of(base, checker), COLLECTION) is None:
            return
        if isinstance(expr, nodes.IndexExpr) and not paths_of(type_of(expr.index, checker)):
            # `record[0].a += x` works on the view's own tensor, and is no AssignmentStmt.
            if _is_basic(expr.index, checker) and _assigned_to(target, checker.tree):
                message = "This assigns to a temporary record, and raises. Index with .at[...]"
                checker.fail(message, target, code=codes.TEMPORARY)
            return
        expr = base


def _is_basic(index: nodes.Expression, checker: TypeChecker) -> bool:
    if isinstance(index, nodes.TupleExpr):
        return all(_is_basic(item, checker) for item in index.items)
    if isinstance(index, (nodes.SliceExpr, nodes.EllipsisExpr)):
        return True
    if isinstance(index, nodes.StarExpr):
        return False
    hint = type_of(index, checker)
    is_integer = instance_of(hint, "builtins.int") and not instance_of(hint, "builtins.bool")
    return bool(is_integer or getattr(index, "fullname", "") == "builtins.None")


def _assigned_to(target: nodes.Expression, node: Any) -> nodes.Expression | None:
    """The value in the statement that assigns to a target, which no hook is given."""
    if isinstance(node, nodes.AssignmentStmt):
        pairs = [pair for lvalue in node.lvalues for pair in _pairs(lvalue, node.rvalue)]
        return next((value for each, value in pairs if _place(each) == _place(target)), None)
    if isinstance(node, (nodes.FuncDef, nodes.ClassDef)) and not (
        node.line <= target.line <= (node.end_line or target.line)
    ):
        return None
    inner: Iterable[Any] = (
        node if isinstance(node, list) else [getattr(node, n, None) for n in _INNER]
    )
    for child in inner:
        if isinstance(child, (list, nodes.Statement, nodes.Block)) and (
            found := _assigned_to(target, child)
        ):
            return found
    return None


def _place(expr: nodes.Expression) -> tuple[int | None, ...]:
    return expr.line, expr.column, expr.end_column


def _pairs(
    target: nodes.Expression, value: nodes.Expression
) -> Iterator[tuple[nodes.Expression, nodes.Expression]]:
    """Each single target in a target, and its value."""
    if not isinstance(target, (nodes.TupleExpr, nodes.ListExpr)):
        yield target, value
        return
    values = value.items if isinstance(value, (nodes.TupleExpr, nodes.ListExpr)) else []
    starred = any(isinstance(item, nodes.StarExpr) for item in target.items + values)
    if starred or len(values) != len(target.items):
        values = [_UNPACKED] * len(target.items)
    for pair in zip(target.items, values, strict=True):
        yield from _pairs(*pair)
