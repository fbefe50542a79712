"""The dtype and shape that an expression plainly has, against those that a field declares.

Only direct expressions count. A variable may have been rebound, as by `x = x.float()`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.literals import literal_hash

from .._base.shapes import align, is_name, rank_of
from . import _codes as codes
from ._annotations import FAMILIES, TENSOR, dtype_named
from ._records import CheckedField, RecordType, instance_of, is_standard, paths_of, type_of

Sizes: TypeAlias = tuple[int | None, ...]

_TORCH = "torch._C._VariableFunctions."
_CASTS = {
    "bool": "bool",
    "byte": "uint8",
    "char": "int8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "half": "float16",
    "bfloat16": "bfloat16",
    "float": "float32",
    "double": "float64",
}
_SIZED = ("zeros", "ones", "empty", "rand", "randn")


class Known(NamedTuple):
    """What is certain of a tensor."""

    dtype: str | None = None
    sizes: Sizes | None = None
    """With `owner`, only the last ones."""
    owner: nodes.Expression | None = None
    """The record whose batch size, which is not known, comes before the sizes."""


def know(expr: nodes.Expression, checker: TypeChecker) -> Known:
    """What is certain of a factory call, a cast, or a record's field."""
    if isinstance(expr, nodes.MemberExpr):
        record = RecordType.of(type_of(expr.expr, checker), checker)
        field = record.fields.get(expr.name) if record else None
        return of_field(field, expr.expr) if field else Known()
    if isinstance(expr, nodes.IndexExpr):
        return _of_key(expr.base, "__getitem__", expr.index, checker)
    if not isinstance(expr, nodes.CallExpr) or not isinstance(expr.callee, nodes.RefExpr):
        return Known()
    if nodes.ARG_STAR2 in expr.arg_kinds:
        return Known()
    callee = expr.callee
    if callee.fullname.startswith(_TORCH):
        return _of_factory(callee.fullname.removeprefix(_TORCH), expr, checker)
    if not isinstance(callee, nodes.MemberExpr):
        return Known()
    if callee.name in ("get", "pop") and expr.arg_kinds == [nodes.ARG_POS]:
        return _of_key(callee.expr, callee.name, expr.args[0], checker)
    if callee.name not in (*_CASTS, "to") or not instance_of(type_of(callee.expr, checker), TENSOR):
        return Known()
    dtype = _CASTS.get(callee.name) or next(filter(None, map(_dtype, expr.args)), None)
    return know(callee.expr, checker)._replace(dtype=dtype)


def _of_key(
    base: nodes.Expression, method: str, key: nodes.Expression, checker: TypeChecker
) -> Known:
    record = RecordType.of(type_of(base, checker), checker)
    if record is None or not is_standard(record.instance.type, method, checker.modules):
        return Known()
    paths = paths_of(type_of(key, checker))
    field = record.at(paths[0]) if len(paths) == 1 else None
    if field is None:
        return Known()
    # A nested record may have more batch dimensions, so it is an owner in its own right.
    return of_field(field, base if len(paths[0]) == 1 else nodes.IndexExpr(base, key))


def of_field(field: CheckedField, owner: nodes.Expression) -> Known:
    """What is certain of a field of the record that `owner` gives."""
    if rank_of(field.shape) is None or field.is_ragged or not field.sure:
        return Known(field.dtype)
    sizes = tuple(dim if isinstance(dim, int) else None for dim in field.shape or ())
    return Known(field.dtype, sizes, None if field.unbatched else owner)


def _of_factory(name: str, call: nodes.CallExpr, checker: TypeChecker) -> Known:
    pairs = list(zip(call.arg_names, call.args, strict=True))
    args = [arg for keyword, arg in pairs if keyword is None]
    options = {keyword: arg for keyword, arg in pairs if keyword is not None}
    size = options.get("size")
    if nodes.ARG_STAR in call.arg_kinds:
        known = Known("Floating" if name in _SIZED else None)
    elif name in _SIZED:  # Floating, not float32: the program may set another default
        given = size or (args[0] if len(args) == 1 else nodes.TupleExpr(args))
        known = Known("Floating", sizes_of(given, checker))
    elif name == "full" and len(args) == 2:
        known = Known(_of_literal(args[1]).dtype, sizes_of(args[0], checker))
    elif name == "randint" and args:
        known = Known("int64", sizes_of(size or args[-1], checker))
    elif name in ("arange", "randperm") and args:
        bounds = args + [options[word] for word in ("start", "end", "step") if word in options]
        whole = all(_of_literal(bound).dtype == "int64" for bound in bounds)
        count = _size(bounds[0]) if len(bounds) == 1 else None
        known = Known("int64" if whole or name == "randperm" else None, (count,))
    elif name in ("tensor", "as_tensor") and args:
        known = _of_literal(args[0])
    elif name.removesuffix("_like") in (*_SIZED, "full") and name.endswith("_like") and args:
        known = know(args[0], checker)
    else:
        return Known()
    if "out" in options:
        return Known()
    return known._replace(dtype=_dtype(options["dtype"])) if "dtype" in options else known


def _of_literal(expr: nodes.Expression) -> Known:
    """Numbers in nested lists, as `torch.tensor` takes them."""
    if isinstance(expr, nodes.UnaryExpr) and expr.op == "-":
        return _of_literal(expr.expr)
    if isinstance(expr, (nodes.IntExpr, nodes.FloatExpr)):
        return Known("int64" if isinstance(expr, nodes.IntExpr) else "Floating", ())
    if getattr(expr, "fullname", "") in ("builtins.True", "builtins.False"):
        return Known("bool", ())
    if not isinstance(expr, (nodes.ListExpr, nodes.TupleExpr)) or not expr.items:
        return Known()
    items = [_of_literal(item) for item in expr.items]
    if any(item.sizes is None for item in items):
        return Known()
    dtype = max((item.dtype for item in items), key=["bool", "int64", "Floating"].index)  # type: ignore[arg-type]
    return Known(dtype, (len(items), *(items[0].sizes or ())))


def _dtype(expr: nodes.Expression) -> str | None:
    return dtype_named(expr.fullname) if isinstance(expr, nodes.RefExpr) else None


def _size(expr: nodes.Expression) -> int | None:
    return expr.value if isinstance(expr, nodes.IntExpr) else None


def sizes_of(expr: nodes.Expression, checker: TypeChecker) -> Sizes | None:
    """The sizes that a list, a tuple or a single integer gives, if their number is certain."""
    if isinstance(expr, (nodes.ListExpr, nodes.TupleExpr)):
        starred = any(isinstance(item, nodes.StarExpr) for item in expr.items)
        return None if starred else tuple(map(_size, expr.items))
    return (_size(expr),) if instance_of(type_of(expr, checker), "builtins.int") else None


def _family(dtype: str) -> str:
    if dtype in FAMILIES or dtype == "bool":
        return dtype
    return "Floating" if "float" in dtype else "Complex" if "complex" in dtype else "Integer"


def dtypes_clash(declared: str | None, found: str | None) -> bool:
    """Whether no tensor can have both."""
    if declared is None or found is None:
        return False
    if declared in FAMILIES or found in FAMILIES:
        return _family(declared) != _family(found)
    return declared != found


def _spelled(sizes: Sequence[object]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in sizes)}]"


def _clash(one: Sizes, other: Sizes) -> bool:
    return len(one) != len(other) or any(
        None not in pair and pair[0] != pair[1] for pair in zip(one, other, strict=True)
    )


class Batch:
    """What the values given to one record must agree on, learned from each in turn."""

    def __init__(
        self, sizes: Sizes | None = None, owner: nodes.Expression | None = None, shared: bool = True
    ) -> None:
        self._sizes = sizes
        self._owner = owner and literal_hash(owner)
        self._shared = shared
        """False where values may broadcast, so that each has its own batch size."""
        self._names: dict[int | str, int] = {}

    def check(self, field: CheckedField, known: Known, context: nodes.Context) -> None:
        """Report a dtype or a shape that the field will refuse."""
        fail = field.record.checker.fail
        if dtypes_clash(field.dtype, known.dtype):
            fail(
                f"{field} is {field.dtype}, and the value is {known.dtype}",
                context,
                code=codes.DTYPE,
            )
        if known.sizes is None or field.is_ragged or not field.sure:
            return
        dims = ("...",) if field.shape is None else field.shape
        if not self._fits(field, known, known.sizes):
            batch = () if field.unbatched else ("*batch",) if self._sizes is None else self._sizes
            found = _spelled(("*batch",) * (known.owner is not None) + known.sizes)
            bound = [f"{name} = {size}" for name, size in self._names.items() if name in dims]
            expected = _spelled((*batch, *dims)) + (f" with {', '.join(bound)}" if bound else "")
            fail(
                f"{field} has shape {expected}, and the value has {found}",
                context,
                code=codes.SHAPE,
            )

    def _fits(self, field: CheckedField, known: Known, sizes: Sizes) -> bool:
        dims = ("...",) if field.shape is None else field.shape
        if known.owner is not None:
            if field.unbatched or not self._owner or self._owner != literal_hash(known.owner):
                # Part of either batch may count among the other's dimensions: compare the ends.
                ends = zip(dims[::-1], sizes[::-1], strict=False)
                return "..." in dims or not any(
                    isinstance(d, int) and s not in (d, None) for d, s in ends
                )
            rank: int | None = 0
        elif field.unbatched:
            rank = 0
        elif self._sizes is not None:
            rank = len(self._sizes)
            if _clash(sizes[:rank], self._sizes):
                return False
        else:
            rank = None if "..." in dims else len(sizes) - len(dims)
        if rank is None:
            return self._match_row(dims[dims.index("...") :], sizes)
        if rank < 0 or not self._match_row(dims, sizes[rank:]):
            return False
        if self._shared and self._sizes is None and known.owner is None and not field.unbatched:
            self._sizes = sizes[:rank]
        return True

    def _match_row(self, dims: tuple[int | str, ...], sizes: Sizes) -> bool:
        pairs = align(dims, sizes)
        return pairs is not None and all(
            size == (self._names.setdefault(dim, size) if is_name(dim) else dim)
            for dim, size in pairs
            if size is not None and dim != "_"
        )
