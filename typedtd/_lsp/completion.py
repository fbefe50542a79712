"""Offering a record's fields: as keys, as keywords and as attributes."""

from __future__ import annotations

import ast
import re
from pathlib import Path
from typing import NamedTuple

from lsprotocol import types

from .reading.inference import Inference
from .reading.kinds import Class, Field, Instance
from .reading.mending import CURSOR, with_cursor
from .reading.mentions import Mentions
from .reading.scopes import Module, parse
from .reading.workspace import Workspace
from .text import Span, Text

_CONSTRUCTOR = ("batch_size", "device", "names")


class _Cursor(NamedTuple):
    """The node that the cursor is in, and its text on either side."""

    node: ast.AST
    before: str
    after: str
    module: Module


def _cursor(path: Path, text: Text, position: types.Position) -> _Cursor | None:
    if (source := with_cursor(*text.around(position))) is None:
        return None
    module = Module(path, parse(source))
    for node in module.scopes:
        match node:
            case (
                ast.Attribute(_, word)
                | ast.keyword(str(word))
                | ast.Constant(str(word))
                | ast.Name(word)
            ) if CURSOR in word:
                before, _, after = word.partition(CURSOR)
                return _Cursor(node, before, after, module)
    return None


def completions(
    workspace: Workspace, path: Path, text: Text, position: types.Position
) -> list[types.CompletionItem]:
    """The fields that may stand at a place, in the order of their class."""
    if (cursor := _cursor(path, text, position)) is None:
        return []
    inference = Inference(workspace)
    column = text.column(position)
    has_value = re.match(r"\w*\s*=", text.line(position.line)[column:])
    offers = _offers(cursor, inference, "" if has_value else "=")
    rest = re.match(r"\w*", cursor.after)[0]  # type: ignore[index]
    word = text.range(Span(position.line, max(column - len(cursor.before), 0), column + len(rest)))
    return [
        types.CompletionItem(
            label=label,
            kind=types.CompletionItemKind.Field,
            detail=field.annotation,
            sort_text=f"!{at:04}",  # before whatever another server offers
            text_edit=types.TextEdit(word, label),
        )
        for at, (label, field) in enumerate(offers.items())
    ]


def _offers(cursor: _Cursor, inference: Inference, equals: str) -> dict[str, Field]:
    node, mentions = cursor.node, Mentions(inference, cursor.module)
    if isinstance(node, ast.Constant):
        return {field.key: field for field in inference.fields(mentions.keyed(node))}
    if isinstance(node, ast.Attribute):
        return {f.name: f for f in inference.fields(inference.of(node.value, cursor.module))}
    call = cursor.module.parents[node]
    if not isinstance(call, ast.Call) or node is call.func:
        return {}
    given = [each.arg for each in call.keywords]
    fields = inference.fields(mentions.keywords_of(call, ""))
    return {f.name + equals: f for f in fields if f.name not in given and f.key not in given}


def signature(
    workspace: Workspace, path: Path, text: Text, position: types.Position
) -> types.SignatureHelp | None:
    """The constructor that the cursor is in, with its fields first."""
    if (cursor := _cursor(path, text, position)) is None:
        return None
    node, inference, parents = cursor.node, Inference(workspace), cursor.module.parents
    while not isinstance(call := parents[node], ast.Call):
        if isinstance(node := call, ast.stmt):
            return None
    callee = inference.of(call.func, cursor.module)
    if node is call.func or not isinstance(callee, Class):
        return None
    if not (fields := inference.fields(Instance(callee.body))):
        return None
    if inference.is_lenient(callee.body):  # checkers list its fields first themselves
        return None
    labels = {f.name: f"{f.name}: {f.annotation}{' = ...' * f.has_default}" for f in fields}
    labels |= {name: f"{name}=None" for name in _CONSTRUCTOR}
    typed = (getattr(node, "arg", None) or cursor.before).replace(CURSOR, "")
    given = [each.arg for each in call.keywords if each is not node]
    fitting = [typed] * (typed in labels) or [n for n in labels if n.startswith(typed)]
    active = [list(labels).index(name) for name in fitting if name not in given]
    information = types.SignatureInformation(
        label=f"{callee.body.node.name}(*, {', '.join(labels.values())})",
        parameters=[types.ParameterInformation(label) for label in labels.values()],
    )
    return types.SignatureHelp([information], 0, [*active, len(labels)][0])
