"""Following literal keys to fields, and checking the values that are given to those."""

from __future__ import annotations

from typing import NamedTuple

from mypy import nodes
from mypy.errorcodes import ErrorCode
from mypy.messages import format_type_distinctly
from mypy.subtypes import is_subtype
from mypy.typeops import make_simplified_union
from mypy.types import AnyType, Type, get_proper_type

from . import _codes as codes
from ._records import (
    ANY,
    COLLECTION,
    Field,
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
) -> list[Field]:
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


class Writing(NamedTuple):
    """Which values a way of writing takes, beyond those of the constructor's signature."""

    numbers: bool = False
    """A number for a tensor: an in-place write, or one that may go through a view."""
    anything: bool = False
    """Values are converted, so only keys are checked."""


def accepted_type(field: Field, writing: Writing) -> Type:
    """All that may be written to a field."""
    checker, members = field.record.checker, [field.write_type]
    if writing.numbers and (field.is_tensor or field.is_record):
        members += [checker.named_type(f"builtins.{name}") for name in ("int", "float", "complex")]
    if field.may_be_ragged:
        members += [checker.named_generic_type(f"builtins.{n}", [ANY]) for n in ("list", "tuple")]
    if field.is_record:
        members.append(checker.named_generic_type("typing.Mapping", [ANY, ANY]))
    return make_simplified_union(members)


def check_value(field: Field, value: nodes.Expression, writing: Writing, batch: Batch) -> None:
    """Report a value that a field will refuse."""
    checker = field.record.checker
    if isinstance(value, nodes.DictExpr) and (nested := field.nested):
        check_mapping(nested, value, writing, Batch(shared=not writing.numbers))
    if writing.anything:
        return
    found = infer(value, checker)
    is_plain = instance_of(found, COLLECTION) and not RecordType.of(found, checker)
    if not (
        (is_plain and field.is_record) or _fits(value, found, accepted_type(field, writing), field)
    ):
        got, expected = format_type_distinctly(found, field.write_type, options=checker.options)
        checker.fail(f"{field} takes {expected}, not {got}", value, code=codes.VALUE)
    elif field.is_tensor:
        batch.check(field, know(value, checker), value)


def _fits(value: nodes.Expression, found: Type, expected: Type, field: Field) -> bool:
    if is_subtype(found, expected):
        return True
    # `{"a": 1}` is a TypedDict, and `[1]` a list of floats, only where one is expected.
    checker = field.record.checker
    with checker.msg.filter_errors() as watcher, checker.local_type_map:
        found = checker.get_expression_type(value, expected)
    return not watcher.has_new_errors() and is_subtype(found, expected)


def check_mapping(
    record: RecordType, mapping: nodes.DictExpr, writing: Writing, batch: Batch
) -> None:
    """Check the keys and values of a dict display."""
    for key, value in mapping.items:
        if key is not None:
            check_item(record, key, value, writing, batch)


def check_item(
    record: RecordType,
    key: nodes.Expression,
    value: nodes.Expression,
    writing: Writing,
    batch: Batch,
) -> None:
    """Check a value against the field at a key."""
    found = [resolve(record, path, key) for path in paths_of(type_of(key, record.checker))]
    if not found or not all(found):
        return
    if len(found) == 1:
        check_value(found[0][-1], value, writing, batch if len(found[0]) == 1 else Batch())
    elif not any(_may_suit(fields[-1], value, writing) for fields in found):
        check_value(found[0][-1], value, writing, Batch())


def _may_suit(field: Field, value: nodes.Expression, writing: Writing) -> bool:
    """Under a key that may be one of several, the value may go with the key."""
    checker = field.record.checker
    members = members_of(infer(value, checker))
    for candidate in map(nodes.TempNode, members) if len(members) > 1 else [value]:
        with checker.msg.filter_errors() as watcher:
            check_value(field, candidate, writing, Batch())
        if not watcher.has_new_errors():
            return True
    return False
