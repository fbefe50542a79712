"""The record's methods that take keys or fields."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from mypy import nodes
from mypy.plugin import MethodContext
from mypy.typeops import make_simplified_union
from mypy.types import NoneType, TupleType, Type, get_proper_type

from .._base.key_methods import KEY_METHODS
from . import _codes as codes
from ._annotations import TENSOR
from ._keys import Leeway, check_item, check_mapping, check_not_temporary, check_value, resolve
from ._records import RecordType, instance_of, paths_of, type_of, without_none
from ._tensors import Batch, sizes_of

Hook = Callable[[MethodContext], Type]

_OPTIONS = ("batch_size", "clone", "device", "dims", "inplace", "names", "batch_dims")


def _argument(ctx: MethodContext, formal: int | str) -> nodes.Expression | None:
    """The expression given for a parameter, if there is exactly one."""
    if isinstance(formal, str):
        if formal not in ctx.callee_arg_names:
            return None
        formal = ctx.callee_arg_names.index(formal)
    given = ctx.args[formal] if formal < len(ctx.args) else []
    return given[0] if len(given) == 1 and not ctx.arg_kinds[formal][0].is_star() else None


def _receiver(ctx: MethodContext) -> nodes.Expression | None:
    if isinstance(ctx.context, nodes.IndexExpr):
        return ctx.context.base
    return getattr(getattr(ctx.context, "callee", None), "expr", None)


def _reads(record: RecordType, ctx: MethodContext) -> Type | None:
    """`[key]`, `get` and `pop`: the result has the field's type."""
    key, default = _argument(ctx, 0), _argument(ctx, "default")
    results: list[Type] = []
    paths = paths_of(ctx.arg_types[0][0]) if key else []
    found = [
        resolve(record, path, key or ctx.context, probing=default is not None) for path in paths
    ]
    if not found or not all(found):
        return None
    for fields in found:
        types = [field.read_type for field in fields]
        may_lack = [without_none(hint) != make_simplified_union([hint]) for hint in types]
        if default is not None and any(may_lack):
            # `MetaData[str | None]` is there even when it is None.
            unset = fields[-1].is_tensor or fields[-1].is_record
            results += [
                without_none(types[-1]) if unset else types[-1],
                type_of(default, record.checker),
            ]
        else:
            results += [types[-1], *[NoneType()] * any(may_lack[:-1])]
    return make_simplified_union(results)


def _names_keys(record: RecordType, ctx: MethodContext) -> None:
    """Methods whose first parameter takes keys. Not `in`, where mypy replaces our errors."""
    strict = _argument(ctx, "strict")
    probing = strict is not None and getattr(strict, "fullname", "") != "builtins.True"
    probing = probing or _argument(ctx, "default") is not None
    for key, hint, kind in zip(ctx.args[0], ctx.arg_types[0], ctx.arg_kinds[0], strict=True):
        for path in () if kind.is_star() else paths_of(hint):
            resolve(record, path, key, probing=probing)


def _names_lists_of_keys(record: RecordType, ctx: MethodContext) -> None:
    for keys in ctx.args[0] if _argument(ctx, "strict") is None else ():
        for key in keys.items if isinstance(keys, nodes.ListExpr) else ():
            _names_key(record, key)


def _names_keys_later(record: RecordType, ctx: MethodContext) -> None:
    """Methods whose keys come after a first parameter of another kind."""
    for formal, given, kinds in zip(ctx.callee_arg_names, ctx.args, ctx.arg_kinds, strict=True):
        plain = [keys for keys, kind in zip(given, kinds, strict=True) if not kind.is_star()]
        for keys in plain if formal in ("balance", "by", "keys") else ():
            for key in keys.items if isinstance(keys, nodes.ListExpr) else [keys]:
                _names_key(record, key)


def _names_key(record: RecordType, key: nodes.Expression) -> None:
    for path in () if isinstance(key, nodes.StarExpr) else paths_of(type_of(key, record.checker)):
        resolve(record, path, key)


def _sets(record: RecordType, ctx: MethodContext) -> None:
    """`[key] = value`, `set` and `set_`. The record may be a view, which takes numbers."""
    key, value = _argument(ctx, 0), _argument(ctx, 1)
    batch, leeway = Batch(owner=_receiver(ctx), shared=False), Leeway(numbers=True)
    if key is None or value is None:
        return
    if paths_of(ctx.arg_types[0][0]):
        check_item(record, key, value, leeway, batch)
    elif isinstance(value, nodes.DictExpr) and _is_rows(ctx.arg_types[0][0]):
        check_mapping(record, value, leeway, Batch(shared=False))


def _takes_fields(record: RecordType, ctx: MethodContext, leeway: Leeway) -> None:
    """Methods that take a mapping, keywords or both."""
    if only := _argument(ctx, "keys_to_update"):
        _takes_only(record, ctx, only, leeway)
        return
    size = _argument(ctx, "batch_size")
    sizes = None if size is None else sizes_of(size, record.checker)
    batch = Batch(sizes, _receiver(ctx), shared=not leeway.numbers)
    mapping = _argument(ctx, 0)
    if isinstance(mapping, nodes.DictExpr):
        check_mapping(record, mapping, leeway, batch)
    for name, value in _keywords(record, ctx):
        if fields := resolve(record, (name,), value, code=codes.KEYWORD):
            check_value(fields[0], value, leeway, batch)


def _takes_only(
    record: RecordType, ctx: MethodContext, only: nodes.Expression, leeway: Leeway
) -> None:
    """With `keys_to_update`, what is given and not listed is ignored, and the other way round."""
    keywords = dict(_keywords(record, ctx))
    for key in only.items if isinstance(only, (nodes.ListExpr, nodes.TupleExpr)) else ():
        paths = [] if isinstance(key, nodes.StarExpr) else paths_of(type_of(key, record.checker))
        for path in paths:
            value = keywords.get(path[0]) if len(paths) == len(path) == 1 else None
            fields = resolve(record, path, key, probing=value is None)
            if fields and value:
                check_value(fields[0], value, leeway, Batch(owner=_receiver(ctx), shared=False))


def _keywords(record: RecordType, ctx: MethodContext) -> Iterator[tuple[str, nodes.Expression]]:
    """What goes to `**values`, or in a stub to the parameters that stand for it."""
    for formal, names, values in zip(ctx.callee_arg_names, ctx.arg_names, ctx.args, strict=True):
        for name, value in zip(names, values, strict=True):
            if name and (formal == "values" or (record.find(name) and name not in _OPTIONS)):
                yield name, value


def _hook(check: Callable[[RecordType, MethodContext], Type | None]) -> Hook:
    def hook(ctx: MethodContext) -> Type:
        record = RecordType.of(ctx.type, ctx.api)
        return (check(record, ctx) if record else None) or ctx.default_return_type

    return hook


def _item_assignment(ctx: MethodContext) -> Type:
    if isinstance(ctx.context, nodes.IndexExpr) and not _is_rows(ctx.arg_types[0][0]):
        check_not_temporary(ctx.context, ctx.api)
    return _hook(_sets)(ctx)


def _is_rows(index: Type) -> bool:
    """Whether an index is surely not a key."""
    proper = get_proper_type(index)
    if isinstance(proper, TupleType) and proper.items:
        return _is_rows(proper.items[0])
    classes = ("builtins.int", "builtins.slice", "builtins.list", "types.EllipsisType", TENSOR)
    return any(instance_of(index, name) for name in classes)


_CHECKS: dict[str, Hook] = {
    "reads": _hook(_reads),
    "keys": _hook(_names_keys),
    "lists of keys": _hook(_names_lists_of_keys),
    "named keys": _hook(_names_keys_later),
    "assigns": _item_assignment,
    "sets": _hook(_sets),
    "updates": _hook(partial(_takes_fields, leeway=Leeway(numbers=True))),
    "builds": _hook(partial(_takes_fields, leeway=Leeway())),
    "parses": _hook(partial(_takes_fields, leeway=Leeway(anything=True))),
}

HOOKS = {name: _CHECKS[method.check] for name, method in KEY_METHODS.items()}
