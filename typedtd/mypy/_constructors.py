"""A record's `__init__`, which takes more than a dataclass's would.

It is changed where it is defined, as no hook sees a call through `cls` or `type(self)` in time.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from mypy import nodes
from mypy.options import Options
from mypy.plugins.common import add_method_to_class
from mypy.plugins.dataclasses import DataclassTransformer
from mypy.semanal import SemanticAnalyzer
from mypy.semanal_shared import PRIORITY_FALLBACKS, find_dataclass_transform_spec
from mypy.types import NoneType, UnionType, flatten_nested_unions

from .._base.shapes import is_ragged
from ._annotations import TENSOR
from ._notes import read_note
from ._records import ANY, instance_of


def widen_constructor(cls: nodes.ClassDef, api: SemanticAnalyzer) -> None:
    """Once types are complete, let a ragged field take lists, and any field its stored name."""
    api.schedule_patch(
        PRIORITY_FALLBACKS + 1, partial(_widen, cls, api, api.cur_mod_node, api.options)
    )


def _widen(
    cls: nodes.ClassDef, api: SemanticAnalyzer, module: nodes.MypyFile, options: Options
) -> None:
    with api.file_context(module, options, cls.info):
        init = _dataclass_init(cls, api)
        if init is not None:
            parameters = list(_parameters(init.arguments[1:], _facts(cls.info), api))
            add_method_to_class(api, cls, "__init__", parameters, NoneType())
            # mypy's own dataclass pass comes next, and would write `__init__` again.
            cls.keywords["init"] = false = nodes.NameExpr("False")
            false.fullname = "builtins.False"


def _dataclass_init(cls: nodes.ClassDef, api: SemanticAnalyzer) -> nodes.FuncDef | None:
    cls.keywords.pop("init", None)
    spec = find_dataclass_transform_spec(cls.info)
    if spec is None or not DataclassTransformer(cls, cls, spec, api).transform():
        return None
    symbol = cls.info.names.get("__init__")
    init = symbol.node if symbol and symbol.plugin_generated else None
    return init if isinstance(init, nodes.FuncDef) else None


def _facts(info: nodes.TypeInfo) -> dict[str, Any]:
    notes = [note for owner in reversed(info.mro) if (note := read_note(owner))]
    return {name: facts for note in notes for name, facts in note["fields"].items()}


def _parameters(
    given: list[nodes.Argument], fields: dict[str, Any], api: SemanticAnalyzer
) -> Iterator[nodes.Argument]:
    taken = {parameter.variable.name for parameter in given}
    rows = [api.named_type(f"builtins.{name}", [ANY]) for name in ("list", "tuple")]
    for parameter in given:
        name, hint = parameter.variable.name, parameter.type_annotation or ANY
        facts, names, kind = fields.get(name, {}), [name], parameter.kind
        members = flatten_nested_unions([hint])
        if _may_be_ragged(facts) and any(instance_of(member, TENSOR) for member in members):
            hint = UnionType.make_union([*members, *rows])
        if facts.get("key") and facts["key"] not in taken:
            names, kind = [name, facts["key"]], nodes.ARG_NAMED_OPT  # `construct` wants one
        for spelling in names:
            yield nodes.Argument(nodes.Var(spelling, hint), hint, None, kind)


def _may_be_ragged(facts: dict[str, Any]) -> bool:
    shape = facts.get("shape")
    return not facts.get("sure") if shape is None else any(map(is_ragged, shape))
