"""Calls to constructors."""

from __future__ import annotations

from mypy import errorcodes, nodes
from mypy.messages import format_type_distinctly
from mypy.plugin import FunctionContext
from mypy.subtypes import is_subtype
from mypy.types import NoneType, Type

from .._base.reserved import CONSTRUCTOR_ARGUMENTS
from . import _codes as codes
from ._records import Field, RecordType, infer, type_of, without_none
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


def _may_be_unset(field: Field) -> bool:
    return is_subtype(NoneType(), field.read_type)


def _check_passed(theirs: Field, ours: Field, expr: nodes.Expression) -> None:
    checker = ours.record.checker
    found = infer(nodes.MemberExpr(expr, theirs.name), checker)  # as tests have narrowed it
    if not ours.required:  # an unset field is not spread at all
        found = without_none(found)
    if not is_subtype(found, ours.write_type):
        got, expected = format_type_distinctly(found, ours.write_type, options=checker.options)
        checker.fail(f"{ours} takes {expected}, and {got} is spread", expr, code=codes.SPREAD)
    elif ours.is_tensor:
        Batch().check(ours, of_field(theirs, expr), expr)
