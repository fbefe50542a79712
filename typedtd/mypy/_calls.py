"""Constructors, and `torch.stack` and `torch.cat`."""

from __future__ import annotations

from typing import cast

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.maptype import map_instance_to_supertype
from mypy.messages import format_type_distinctly
from mypy.plugin import FunctionContext, FunctionSigContext
from mypy.subtypes import is_subtype
from mypy.typeops import tuple_fallback
from mypy.types import CallableType, FunctionLike, NoneType, TupleType, Type, get_proper_type

from . import _codes as codes
from ._keys import Writing, accepted_type
from ._records import ANY, COLLECTION, Field, Record, instance_of, type_of, without_none
from ._tensors import Batch, know, of_field, sizes_of


def constructor_signature(ctx: FunctionSigContext) -> FunctionLike:
    """Let a ragged field take lists, and any field its stored name."""
    signature = ctx.default_signature
    record = Record.of(signature.ret_type, ctx.api)
    if record is None or not isinstance(ctx.context, nodes.CallExpr):
        return signature
    names, types = list(signature.arg_names), list(signature.arg_types)
    for at, name in enumerate(signature.arg_names):
        field = record.fields.get(name or "")
        if field and field.may_be_ragged:
            types[at] = accepted_type(field, Writing())
        if field and field.key in ctx.context.arg_names and name not in ctx.context.arg_names:
            names[at] = field.key
    return signature.copy_modified(arg_names=names, arg_types=types)


def construct(ctx: FunctionContext) -> Type:
    """Check the tensors that a constructor gets, and the records that are spread into it."""
    record, call = Record.of(ctx.default_return_type, ctx.api), ctx.context
    if record is None or not isinstance(call, nodes.CallExpr):
        return ctx.default_return_type
    checker = record.checker
    given = {name: arg for name, arg in zip(call.arg_names, call.args, strict=True) if name}
    spread = [arg for kind, arg in zip(call.arg_kinds, call.args, strict=True) if kind.is_star()]
    batch = Batch(sizes_of(given["batch_size"], checker) if "batch_size" in given else None)
    for name, value in given.items():
        if (field := record.find(name)) and field.is_tensor:
            batch.check(field, know(value, checker), value)
    if spread:
        _check_spread(record, spread, {f.name for f in map(record.find, given) if f}, call)
    return ctx.default_return_type


def _check_spread(
    record: Record, spread: list[nodes.Expression], given: set[str], call: nodes.CallExpr
) -> None:
    checker, provided, certain = record.checker, set(given), not record.is_open
    for expr in spread:
        source = Record.of(type_of(expr, checker), checker)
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
    for name in _required(record) if certain else ():
        if name not in provided:
            checker.fail(f'Missing field "{name}" for "{record.name}"', call, code=codes.SPREAD)


def _may_be_unset(field: Field) -> bool:
    return is_subtype(NoneType(), field.read_type)


def _check_passed(theirs: Field, ours: Field, expr: nodes.Expression) -> None:
    checker = ours.record.checker
    # An unset field is not spread at all, so it suits one that has a default.
    found = (
        theirs.read_type if ours.name in _required(ours.record) else without_none(theirs.read_type)
    )
    if not is_subtype(found, ours.write_type):
        got, expected = format_type_distinctly(found, ours.write_type, options=checker.options)
        checker.fail(f"{ours} takes {expected}, and {got} is spread", expr, code=codes.SPREAD)
    elif ours.is_tensor:
        Batch().check(ours, of_field(theirs, expr), expr)


def _required(record: Record) -> list[str]:
    init = record.instance.type.get("__init__")
    signature = get_proper_type(init.type) if init else None
    if not isinstance(signature, CallableType):
        return []
    pairs = zip(signature.arg_names, signature.arg_kinds, strict=True)
    return [name for name, kind in pairs if name in record.fields and name and kind.is_required()]


def join_signature(ctx: FunctionSigContext) -> FunctionLike:
    """`torch.stack` and `torch.cat` of records give their type."""
    signature, checker = ctx.default_signature, cast(TypeChecker, ctx.api)
    if not ctx.args or len(ctx.args[0]) != 1:
        return signature
    given = get_proper_type(type_of(ctx.args[0][0], checker))
    sequence = instance_of(
        tuple_fallback(given) if isinstance(given, TupleType) else given, "typing.Sequence"
    )
    if sequence is None:
        return signature
    item = map_instance_to_supertype(
        sequence, checker.named_generic_type("typing.Sequence", [ANY]).type
    ).args[0]
    if instance_of(item, COLLECTION) is None:
        return signature
    return signature.copy_modified(arg_types=[given, *signature.arg_types[1:]], ret_type=item)
