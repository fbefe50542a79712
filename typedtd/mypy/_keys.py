"""Following literal keys and attributes to fields, and checking what is written to those."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.errorcodes import ErrorCode
from mypy.messages import format_type_distinctly
from mypy.plugin import AttributeContext
from mypy.subtypes import is_subtype
from mypy.typeops import make_simplified_union
from mypy.types import AnyType, Type, get_proper_type

from . import _codes as codes
from ._records import (
    ANY,
    COLLECTION,
    CheckedField,
    Path,
    RecordType,
    infer,
    instance_of,
    members_of,
    paths_of,
    type_of,
)
from ._tensors import Batch, know

_NEAR_MISS = 0.8


def resolve(
    record: RecordType,
    path: Path,
    context: nodes.Context,
    *,
    probing: bool = False,
    code: ErrorCode = codes.KEY,
) -> list[CheckedField]:
    """The fields along a path; none if it is wrong, which is reported, or cannot be followed.

    With `probing` the program allows for a missing key, so only a near miss is reported.
    """
    field = record.find(path[0])
    if field is None:
        if not record.is_open and (not probing or record.suggest(path[0], _NEAR_MISS)):
            record.checker.fail(record.lacks(path[0]), context, code=code)
        return []
    if len(path) == 1:
        return [field]
    if nested := field.nested:
        rest = resolve(nested, path[1:], context, probing=probing)
        return [field, *rest] if rest else []
    if not (field.is_record or probing or isinstance(get_proper_type(field.read_type), AnyType)):
        record.checker.fail(f'{field} is not a record, and has no "{path[1]}"', context, code=code)
    return []


class Leeway(NamedTuple):
    """Which values a way of writing takes, beyond those of the constructor's signature."""

    numbers: bool = False
    """A number for a tensor: an in-place write, or one that may go through a view."""
    anything: bool = False
    """Values are converted, so only keys are checked."""


def accepted_type(field: CheckedField, leeway: Leeway) -> Type:
    """All that may be written to a field."""
    checker, members = field.record.checker, [field.write_type]
    if leeway.numbers and (field.is_tensor or field.is_record):
        members += [checker.named_type(f"builtins.{name}") for name in ("int", "float", "complex")]
    if field.may_be_ragged:
        members += [checker.named_generic_type(f"builtins.{n}", [ANY]) for n in ("list", "tuple")]
    if field.is_record:
        members.append(checker.named_generic_type("typing.Mapping", [ANY, ANY]))
    return make_simplified_union(members)


def check_value(field: CheckedField, value: nodes.Expression, leeway: Leeway, batch: Batch) -> None:
    """Report a value that a field will refuse."""
    checker = field.record.checker
    if isinstance(value, nodes.DictExpr) and (nested := field.nested):
        check_mapping(nested, value, leeway, Batch(shared=not leeway.numbers))
    if leeway.anything:
        return
    found = infer(value, checker)
    is_plain = instance_of(found, COLLECTION) and not RecordType.of(found, checker)
    if not (
        (is_plain and field.is_record) or _fits(value, found, accepted_type(field, leeway), field)
    ):
        got, expected = format_type_distinctly(found, field.write_type, options=checker.options)
        checker.fail(f"{field} takes {expected}, not {got}", value, code=codes.VALUE)
    elif field.is_tensor:
        batch.check(field, know(value, checker), value)


def _fits(value: nodes.Expression, found: Type, expected: Type, field: CheckedField) -> bool:
    if is_subtype(found, expected):
        return True
    # `{"a": 1}` is a TypedDict, and `[1]` a list of floats, only where one is expected.
    checker = field.record.checker
    with checker.msg.filter_errors() as watcher, checker.local_type_map:
        found = checker.get_expression_type(value, expected)
    return not watcher.has_new_errors() and is_subtype(found, expected)


def check_mapping(
    record: RecordType, mapping: nodes.DictExpr, leeway: Leeway, batch: Batch
) -> None:
    """Check the keys and values of a dict display."""
    for key, value in mapping.items:
        if key is not None:
            check_item(record, key, value, leeway, batch)


def check_item(
    record: RecordType,
    key: nodes.Expression,
    value: nodes.Expression,
    leeway: Leeway,
    batch: Batch,
) -> None:
    """Check a value against the field at a key."""
    found = [resolve(record, path, key) for path in paths_of(type_of(key, record.checker))]
    if not found or not all(found):
        return
    if len(found) == 1:
        check_value(found[0][-1], value, leeway, batch if len(found[0]) == 1 else Batch())
    elif not any(_may_suit(fields[-1], value, leeway) for fields in found):
        check_value(found[0][-1], value, leeway, Batch())


def _may_suit(field: CheckedField, value: nodes.Expression, leeway: Leeway) -> bool:
    """Under a key that may be one of several, the value may go with the key."""
    checker = field.record.checker
    members = members_of(infer(value, checker))
    for candidate in map(nodes.TempNode, members) if len(members) > 1 else [value]:
        with checker.msg.filter_errors() as watcher:
            check_value(field, candidate, leeway, Batch())
        if not watcher.has_new_errors():
            return True
    return False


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
    wider = accepted_type(field, Leeway(numbers=_is_indexed(target.expr)))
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
