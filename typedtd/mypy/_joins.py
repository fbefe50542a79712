"""`torch.stack` and `torch.cat` of records, which give their type."""

from __future__ import annotations

from typing import cast

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.maptype import map_instance_to_supertype
from mypy.plugin import FunctionSigContext
from mypy.typeops import make_simplified_union
from mypy.types import AnyType, FunctionLike, NoneType, TupleType, Type, get_proper_type

from ._annotations import TENSOR
from ._records import ANY, COLLECTION, infer, instance_of, members_of, without_none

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
