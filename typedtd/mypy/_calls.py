"""Calls that make a record: constructors, `torch.stack` and `torch.cat`."""

from __future__ import annotations

from typing import cast

from mypy import errorcodes, nodes
from mypy.checker import TypeChecker
from mypy.maptype import map_instance_to_supertype
from mypy.messages import format_type_distinctly
from mypy.plugin import FunctionContext, FunctionSigContext
from mypy.subtypes import is_subtype
from mypy.typeops import make_simplified_union
from mypy.types import AnyType, FunctionLike, NoneType, TupleType, Type, get_proper_type

from .._base.reserved import CONSTRUCTOR_ARGUMENTS
from . import _codes as codes
from ._annotations import TENSOR
from ._records import (
    ANY,
    COLLECTION,
    CheckedField,
    RecordType,
    infer,
    instance_of,
    members_of,
    type_of,
    without_none,
)
from ._tensors import Batch, know, of_field, sizes_of


def construct(ctx: FunctionContext) -> Type:
    """Check the tensors that a constructor gets, and the records that are spread into it."""
    record, call = RecordType.of(ctx.default_return_type, ctx.api), ctx.context
    if record is None or not isinstance(call, nodes.CallExpr):
        return ctx.default_return_type
    checker = record.checker
    given = {name: arg for name, arg in zip(call.arg_names, call.args, strict=True) if name}
    spread = [arg for kind, arg in zip(call.arg_kinds, call.args, strict=True) if kind.is_star()]
    batch = Batch(sizes_of(given["batch_size"], checker) if "batch_size" in given else None)
    given = {name: arg for name, arg in given.items() if name not in CONSTRUCTOR_ARGUMENTS}
    for name, value in given.items():
        if (field := record.find(name)) and field.is_tensor:
            batch.check(field, know(value, checker), value)
    if spread:
        _check_spread(record, spread, {f.name for f in map(record.find, given) if f}, call)
    else:
        _check_spellings(record, set(given), call)
    return ctx.default_return_type


def _check_spellings(record: RecordType, given: set[str], call: nodes.CallExpr) -> None:
    """A field with a stored name has two optional parameters, and takes one of them."""
    fail, code = record.checker.fail, errorcodes.CALL_ARG
    for field in record.fields.values():
        if field.key is None or field.key in (*record.fields, *CONSTRUCTOR_ARGUMENTS):
            continue
        if given >= {field.name, field.key}:
            fail(f'{field} is given twice, once as "{field.key}"', call, code=code)
        elif field.required and given.isdisjoint([field.name, field.key]):
            fail(f'Missing named argument "{field.name}" for "{record.name}"', call, code=code)


def _check_spread(
    record: RecordType, spread: list[nodes.Expression], given: set[str], call: nodes.CallExpr
) -> None:
    checker, provided, certain = record.checker, set(given), not record.is_open
    for expr in spread:
        source = RecordType.of(type_of(expr, checker), checker)
        certain &= source is not None and not source.is_open
        for theirs in source.fields.values() if source else ():
            ours = record.find(theirs.key or "")
            if ours is None:
                if theirs.key and not record.is_open and not _may_be_unset(theirs):
                    checker.fail(
                        f"{theirs} is spread, but {record.lacks(theirs.key)}",
                        expr,
                        code=codes.SPREAD,
                    )
            elif ours.name not in given:
                _check_passed(theirs, ours, expr)
                provided.add(ours.name)
            elif not _may_be_unset(theirs):
                checker.fail(
                    f"{ours} is both spread and given. Use replace()", expr, code=codes.SPREAD
                )
    for name, field in record.fields.items() if certain else ():
        if field.required and name not in provided:
            checker.fail(f'Missing field "{name}" for "{record.name}"', call, code=codes.SPREAD)


def _may_be_unset(field: CheckedField) -> bool:
    return is_subtype(NoneType(), field.read_type)


def _check_passed(theirs: CheckedField, ours: CheckedField, expr: nodes.Expression) -> None:
    checker = ours.record.checker
    found = infer(nodes.MemberExpr(expr, theirs.name), checker)  # as tests have narrowed it
    if not ours.required:  # an unset field is not spread at all
        found = without_none(found)
    if not is_subtype(found, ours.write_type):
        got, expected = format_type_distinctly(found, ours.write_type, options=checker.options)
        checker.fail(f"{ours} takes {expected}, and {got} is spread", expr, code=codes.SPREAD)
    elif ours.is_tensor:
        Batch().check(ours, of_field(theirs, expr), expr)


_SEQUENCE = "typing.Sequence"


def join_signature(ctx: FunctionSigContext) -> FunctionLike:
    """The signature for records, if there are any and nothing is surely of another kind."""
    signature, checker = ctx.default_signature, cast(TypeChecker, ctx.api)
    if not ctx.args or len(ctx.args[0]) != 1:
        return signature
    items = _items(ctx.args[0][0], checker)
    known = [item for item in items if not isinstance(get_proper_type(item), AnyType)]
    if not all(map(_may_be_record, known)):
        return signature
    result = make_simplified_union(known) if known else _of_unknown_items(checker)
    if result is None:
        return signature
    return signature.copy_modified(arg_types=[ANY, *signature.arg_types[1:]], ret_type=result)


def _of_unknown_items(checker: TypeChecker) -> Type | None:
    """The result where the place of the call suggests that `Any` may be a record."""
    expected = checker.type_context[-1]
    if expected and instance_of(record := without_none(expected), COLLECTION):
        return record
    # mypy may report on a lambda before it knows the parameters' types.
    return ANY if checker.expr_checker.in_lambda_expr else None


def _may_be_record(item: Type) -> bool:
    """Whether it is a record, or else a tensor. Other members of a union are mistakes."""
    members = members_of(item)
    others = [member for member in members if not instance_of(member, COLLECTION)]
    return len(others) < len(members) and all(
        isinstance(member, AnyType) or instance_of(member, TENSOR) for member in others
    )


def _items(expr: nodes.Expression, checker: TypeChecker) -> list[Type]:
    """The types in a sequence. A display's own type would be their join, which says less."""
    if not isinstance(expr, (nodes.ListExpr, nodes.TupleExpr)):
        return [_item_type(infer(expr, checker), _SEQUENCE)]
    return [
        _item_type(infer(item.expr, checker), "typing.Iterable")
        if isinstance(item, nodes.StarExpr)
        else infer(item, checker)
        for item in expr.items
    ]


def _item_type(container: Type, protocol: str) -> Type:
    """What any member of a union holds. A member that is no such container stands as None."""
    items: list[Type] = []
    for member in members_of(container):
        if isinstance(member, AnyType):
            items.append(member)
        elif isinstance(member, TupleType):
            items += member.items
        elif instance := instance_of(member, protocol):
            base = next(info for info in instance.type.mro if info.fullname == protocol)
            items.append(map_instance_to_supertype(instance, base).args[0])
        else:
            items.append(NoneType())
    return make_simplified_union(items)
