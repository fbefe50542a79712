"""Checking a record class's body, noting its fields, and giving it its `__init__`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

from mypy import nodes
from mypy.options import Options
from mypy.plugin import AnalyzeTypeContext, ClassDefContext
from mypy.plugins.common import add_method_to_class
from mypy.plugins.dataclasses import DataclassTransformer
from mypy.semanal import SemanticAnalyzer
from mypy.semanal_shared import PRIORITY_FALLBACKS, find_dataclass_transform_spec
from mypy.typeanal import TypeAnalyser
from mypy.types import Instance, NoneType, Type, UnionType, flatten_nested_unions, get_proper_type

from .._base.reserved import RESERVED, name_problem
from .._base.shapes import is_ragged, parse_dims
from . import _codes as codes
from ._annotations import FAMILIES, TENSOR, AnnotationReader, from_type, note_aliases
from ._notes import read_note, trigger, write_note
from ._records import ANY, COLLECTION, instance_of, is_typed

_USES = (*RESERVED, "__init__", "__getitem__", "__setitem__", "__delitem__")
_TENSORCLASS = "typedtd._api.tensorclass.TensorClass"
_METADATA = "typedtd._leaves.metadata.MetaData"
_NONTENSOR = "typedtd._leaves.nontensor.NonTensor"
_FIELD = "typedtd._schema.markers.field"
_WHOLE_DEFAULTS = (_FIELD, "dataclasses.field", _METADATA)


def analyse_tensor(ctx: AnalyzeTypeContext) -> Type:
    """Analyse `Tensor` as usual. No other hook runs in a module that only defines aliases."""
    analyser = cast(TypeAnalyser, ctx.api)
    api = analyser.api
    if (
        analyser.defining_alias
        and isinstance(api, SemanticAnalyzer)
        and not api.cur_mod_id.startswith("torch")
        and read_note(api.cur_mod_node) is None
    ):
        note_aliases(api)
    info = cast(nodes.TypeInfo, api.lookup_fully_qualified(TENSOR).node)
    return analyser.analyze_type_with_type_info(
        info, ctx.type.args, ctx.type, ctx.type.empty_tuple_index
    )


def declare(ctx: ClassDefContext) -> None:
    """Run for each base of a class that is a typed record class."""
    api, info = cast(SemanticAnalyzer, ctx.api), ctx.cls.info
    if read_note(api.cur_mod_node) is None:
        note_aliases(api)
    shadow = _shadows(ctx.cls, api)
    lenient = info.has_base(_TENSORCLASS)
    fields: dict[str, Any] = {}
    for statement in _annotated(ctx.cls.defs):
        name = getattr(statement.lvalues[0], "name", "")
        var = info.names[name].node if name in info.names else None
        if not isinstance(var, nodes.Var) or var.is_classvar or (lenient and _is_no_field(var)):
            continue
        if problem := name_problem(name, shadow=shadow is not False, lenient=lenient):
            api.fail(problem[0].upper() + problem[1:], statement, code=codes.NAME)
        facts = {**_options(name, statement.rvalue), **_facts(statement, api)}
        if fields.setdefault(name, facts) != facts:  # branches that disagree
            fields[name] = {"key": facts["key"] if facts["key"] == fields[name]["key"] else None}
        _depend(api, info, [name], _records_in(var.type))
        _accept_bare_default(statement, var.type, api)
    write_note(info, {"fields": fields, "shadow": shadow}, api)
    bases = [base for base in info.mro[1:] if is_typed(base)]
    inherited = [name for base in bases for name in (read_note(base) or {}).get("fields", ())]
    _depend(api, info, [*_USES, *inherited], bases)
    widen_constructor(ctx.cls, api)


def _accept_bare_default(
    statement: nodes.AssignmentStmt, hint: Type | None, api: SemanticAnalyzer
) -> None:
    """In `rate: MetaData[int] = 16000`, check the default as an `int`. Likewise for `NonTensor`."""
    wrapper = instance_of(hint, _METADATA) or instance_of(hint, _NONTENSOR)
    default = statement.rvalue
    if wrapper is None or isinstance(default, (nodes.TempNode, nodes.CastExpr)):
        return
    if getattr(getattr(default, "callee", None), "fullname", "") in _WHOLE_DEFAULTS:
        return
    metadata = nodes.NameExpr("MetaData")
    metadata.node, metadata.fullname = api.lookup_fully_qualified(_METADATA).node, _METADATA
    typed = nodes.TypeApplication(metadata, list(wrapper.args))
    call = nodes.CallExpr(typed, [default], [nodes.ARG_POS], [None])
    statement.rvalue = nodes.CastExpr(call, ANY)
    for node in (metadata, typed, call, statement.rvalue):
        node.set_line(default)


def _is_no_field(var: nodes.Var) -> bool:
    """Whether it is an `InitVar`, or the `KW_ONLY` line."""
    words = ("dataclasses.InitVar", "dataclasses.KW_ONLY")
    return any(instance_of(var.type, word) for word in words)


def _annotated(block: nodes.Block | None) -> Iterator[nodes.AssignmentStmt]:
    """The annotated assignments in a class body, and in the branches that it may take."""
    for statement in block.body if block and not block.is_unreachable else ():
        if isinstance(statement, nodes.AssignmentStmt) and statement.new_syntax:
            yield statement
        elif isinstance(statement, nodes.IfStmt):
            for branch in [*statement.body, statement.else_body]:
                yield from _annotated(branch)


def _depend(api: SemanticAnalyzer, info: nodes.TypeInfo, members: Any, others: Any) -> None:
    """Tell dmypy that users of these members depend on all of this class, and of the others."""
    hub = trigger(info.fullname)
    api.add_plugin_dependency(f"<{info.fullname}[wildcard]>", hub)
    for other in others:
        api.add_plugin_dependency(trigger(other.fullname), hub)
    for member in members:
        api.add_plugin_dependency(hub, trigger(info.fullname, member))


def _records_in(hint: Type | None) -> list[nodes.TypeInfo]:
    proper = get_proper_type(hint)
    if isinstance(proper, UnionType):
        return [info for item in proper.items for info in _records_in(item)]
    return [proper.type] if isinstance(proper, Instance) and is_typed(proper.type) else []


def _shadows(cls: nodes.ClassDef, api: SemanticAnalyzer) -> bool | None:
    """The class option `shadow`; None if it is computed."""
    if "shadow" in cls.keywords:
        return api.parse_bool(cls.keywords["shadow"])
    notes = [note for base in cls.info.mro[1:] if (note := read_note(base))]
    return next((note["shadow"] for note in notes if note["shadow"] is not False), False)


def _options(name: str, default: nodes.Expression) -> dict[str, Any]:
    """The stored name, which is None if it is computed, and whether a value must be given."""
    callee = getattr(getattr(default, "callee", None), "fullname", "")
    if not (isinstance(default, nodes.CallExpr) and callee == _FIELD):
        return {"key": name, "required": isinstance(default, nodes.TempNode)}
    given = dict(zip(default.arg_names, default.args, strict=True))
    key = given.get("key") or given.get(None) or nodes.StrExpr(name)
    return {
        "key": key.value if isinstance(key, nodes.StrExpr) else None,
        "required": given.keys().isdisjoint(["default", "default_factory", None]),
    }


def _facts(statement: nodes.AssignmentStmt, api: SemanticAnalyzer) -> dict[str, Any]:
    reading = AnnotationReader(api)
    reading.follow(from_type(statement.unanalyzed_type), None, statement)
    core = reading.core
    if not isinstance(core, nodes.TypeInfo):
        return {}
    is_tensor = core.fullname in (TENSOR, "typedtd._leaves.ragged.RaggedField")
    if not (is_tensor or core.has_base(COLLECTION)):
        return {}
    try:
        if len(reading.texts) > 1:
            raise ValueError(f"it has two shapes, {reading.texts[0]!r} and {reading.texts[1]!r}")
        shape = parse_dims(reading.texts[0]) if reading.texts else None
    except ValueError as error:
        api.fail(f"Malformed annotation: {error}", statement, code=codes.ANNOTATION)
        return {}
    if not is_tensor:
        return {}
    dtype = min(reading.dtypes, key=lambda name: name in FAMILIES, default=None)
    return {
        "dtype": dtype,
        "shape": shape,
        "unbatched": reading.unbatched,
        "sure": reading.complete,
    }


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
            parameters = list(_parameters(init.arguments[1:], _noted_facts(cls.info), api))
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


def _noted_facts(info: nodes.TypeInfo) -> dict[str, Any]:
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
