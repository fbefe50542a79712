"""A record's fields, as the checker sees them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from mypy import nodes
from mypy.checker import TypeChecker
from mypy.subtypes import find_member
from mypy.typeops import make_simplified_union, try_getting_str_literals_from_type
from mypy.types import (
    AnyType,
    FunctionLike,
    Instance,
    NoneType,
    ProperType,
    TupleType,
    Type,
    TypeOfAny,
    TypeType,
    TypeVarType,
    flatten_nested_unions,
    get_proper_type,
    get_proper_types,
)

from .._base.errors import suggest
from .._base.shapes import Dims, is_ragged
from ._annotations import TENSOR
from ._notes import read_note

COLLECTION = "typedtd._api.collection.TensorCollection"
TYPED = "typedtd._api.typed.TypedTensorDict"
ANY = AnyType(TypeOfAny.special_form)

Path = tuple[str, ...]


def is_typed(info: nodes.TypeInfo) -> bool:
    """Whether a class declares fields, or may."""
    return info.has_base(TYPED)


def is_standard(info: nodes.TypeInfo, method: str, modules: Mapping[str, nodes.MypyFile]) -> bool:
    """Whether a class's method is ours. An override in a stub was generated, and means the same."""
    definer = info.get_containing_type_info(method)
    if definer is None or definer.name == "At":
        return False
    module = modules.get(definer.module_name)
    generated = is_typed(definer) and module is not None and module.is_stub
    return generated or definer.module_name.startswith(
        ("typedtd._record.", "typedtd._storage.", "typedtd._api.")
    )


def instance_of(hint: Type | None, base: str) -> Instance | None:
    """The instance type behind a type, if its class derives from `base`."""
    proper = get_proper_type(hint)
    if isinstance(proper, TypeVarType):
        return instance_of(proper.upper_bound, base)
    return proper if isinstance(proper, Instance) and proper.type.has_base(base) else None


def members_of(hint: Type) -> list[ProperType]:
    """The members of a union, or the type alone."""
    return get_proper_types(flatten_nested_unions([hint]))


def without_none(hint: Type) -> Type:
    """An optional type's other member."""
    return make_simplified_union([m for m in members_of(hint) if not isinstance(m, NoneType)])


def paths_of(key: Type) -> list[Path]:
    """The paths that a key's type allows; none unless it is made of literals."""
    proper = get_proper_type(key)
    if isinstance(proper, TupleType) and proper.items:
        parts = itertools.product(*map(paths_of, proper.items))
        return [tuple(itertools.chain(*part)) for part in itertools.islice(parts, 64)]
    return [(name,) for name in try_getting_str_literals_from_type(key) or ()]


class CheckedField(NamedTuple):
    """One field of one record type."""

    record: RecordType
    name: str
    key: str | None
    required: bool = False
    dtype: str | None = None
    shape: Dims | None = None
    unbatched: bool = False
    sure: bool = False
    """Whether it is a tensor, all of whose annotation has been read."""

    def __str__(self) -> str:
        return f'Field "{self.name}" of "{self.record.name}"'

    @property
    def read_type(self) -> Type:
        """What reading it gives."""
        return find_member(self.name, self.record.instance, self.record.instance) or ANY

    @property
    def write_type(self) -> Type:
        """What the constructor takes for it."""
        instance = self.record.instance
        return find_member(self.name, instance, instance, is_lvalue=True) or ANY

    @property
    def is_tensor(self) -> bool:
        """Whether it holds a tensor of any kind."""
        var = self.record.instance.type.get(self.name)
        wrapped = var and instance_of(var.type, "typedtd._leaves.metadata.MetaData")
        return not wrapped and instance_of(without_none(self.read_type), TENSOR) is not None

    @property
    def is_ragged(self) -> bool:
        """Whether it is known to be ragged."""
        return any(map(is_ragged, self.shape or ()))

    @property
    def may_be_ragged(self) -> bool:
        """Whether lists of rows might be right for it."""
        return self.is_ragged or (self.is_tensor and not self.sure and self.shape is None)

    @property
    def is_record(self) -> bool:
        """Whether it is a nested record, typed or plain."""
        return instance_of(without_none(self.read_type), COLLECTION) is not None

    @property
    def nested(self) -> RecordType | None:
        """Its fields, if it is a typed record."""
        return RecordType.of(without_none(self.read_type), self.record.checker)


class RecordType:
    """The type of a typed record."""

    def __init__(self, instance: Instance, checker: TypeChecker) -> None:
        self.instance = instance
        self.checker = checker
        self.name = instance.type.name
        self.fields: dict[str, CheckedField] = {}
        self.is_open = instance.type.fallback_to_any
        """Whether it may have keys that are not known."""
        for owner in reversed(instance.type.mro):
            if is_typed(owner) and owner.fullname != TYPED:
                # A warm cache must see a change to a class that this module never names.
                checker.module_refs.add(owner.module_name)
                note = read_note(owner)
                self.is_open |= note is None
                for name, facts in (note["fields"] if note else {}).items():
                    shape = None if facts.get("shape") is None else tuple(facts["shape"])
                    self.fields[name] = CheckedField(self, name, **{**facts, "shape": shape})
        self.is_open |= not self.fields or any(f.key is None for f in self.fields.values())

    @staticmethod
    def of(hint: Type | None, api: Any) -> RecordType | None:
        """The record that a value of this type is, or that a class of this type makes."""
        proper = get_proper_type(hint)
        if isinstance(proper, TypeType):
            hint = proper.item
        elif isinstance(proper, FunctionLike) and proper.is_type_obj():
            hint = proper.items[0].ret_type
        instance = instance_of(hint, TYPED)
        return None if instance is None else RecordType(instance, cast(TypeChecker, api))

    def find(self, key: str) -> CheckedField | None:
        """The field with this name or stored key."""
        by_key = (field for field in self.fields.values() if field.key == key)
        return self.fields.get(key) or next(by_key, None)

    def at(self, path: Path) -> CheckedField | None:
        """The field at a nested key."""
        field = self.find(path[0])
        if field is None or len(path) == 1:
            return field
        return field.nested.at(path[1:]) if field.nested else None

    def suggest(self, key: str, cutoff: float = 0.6) -> str:
        """A question that offers the field that was probably meant, or nothing."""
        spellings = [*self.fields, *[field.key for field in self.fields.values() if field.key]]
        return suggest(key, spellings, cutoff).replace("'", '"')

    def lacks(self, key: str) -> str:
        """The message for a key that is not a field."""
        return f'"{self.name}" has no field "{key}". {self.suggest(key)}'.removesuffix(". ")


def type_of(expr: nodes.Expression, checker: TypeChecker) -> Type:
    """An expression's type, without a word about its faults, which mypy reports in its turn."""
    known = checker.lookup_type_or_none(expr)
    return infer(expr, checker) if known is None else known


def infer(expr: nodes.Expression, checker: TypeChecker) -> Type:
    """As `type_of`, but afresh: mypy goes over a lambda or a loop again with better types."""
    silence = checker.msg.filter_errors(filter_deprecated=True, filter_revealed_type=True)
    with silence, checker.local_type_map:
        return checker.get_expression_type(expr)
