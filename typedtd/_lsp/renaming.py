"""Renaming a field wherever the syntax shows that it is meant.

A field with `field(key=...)` has two spellings. Only the one at the cursor changes.
"""

from __future__ import annotations

import ast
import keyword
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lsprotocol import types

from .._base.reserved import CONSTRUCTOR_ARGUMENTS, name_problem
from .reading.inference import Inference
from .reading.kinds import Field, File, Instance, Kind, Outside, Plain
from .reading.library import methods
from .reading.mentions import Mentions, spelling_of
from .reading.scopes import Module, Scope
from .reading.workspace import Workspace
from .text import Span, Text


class CannotRename(Exception):  # noqa: N818
    """The rename would break the class, for the reason given."""


class Changes(NamedTuple):
    """What a rename comes to."""

    edits: dict[Path, list[types.TextEdit]]
    doubts: list[tuple[Path, int]]
    """The lines, from 1, that have the old name and may or may not mean the field."""


class Renaming:
    """Of the field at one place."""

    def __init__(self, inference: Inference, encoding: str, field: Field, old: str, at: Span):
        self._inference, self._workspace = inference, inference.workspace
        self._encoding, self._field = encoding, field
        self.old, self.span = old, at

    @classmethod
    def at(
        cls, workspace: Workspace, path: Path, position: types.Position, encoding: str
    ) -> Renaming | None:
        """None if no field is named there."""
        inference, text = Inference(workspace), Text(workspace.source(path), encoding)
        if (module := workspace.module(path)) is None:
            return None
        for node, name in _spellings(module):
            is_near = node.lineno <= position.line + 1 <= node.end_lineno
            span = text.spelled(node, name) if is_near else None
            if span and span.holds(position.line, text.column(position)):
                field = inference.field(Mentions(inference, module).owner(node), name)
                return cls(inference, encoding, field, name, span) if field else None
        return None

    def to(self, new: str) -> Changes:
        """Find every edit. It raises `CannotRename`."""
        if new == self.old:
            return Changes({}, [])
        family = self._family(new)
        self._check(new, family)
        changes = Changes({}, [])
        for path in self._files_with(self.old):
            self._change(path, new, family, changes)
        return changes._replace(doubts=sorted(set(changes.doubts)))

    def _files_with(self, *words: str) -> list[Path]:
        """Parsing is slow, and no other file matters."""
        pattern = re.compile("|".join(rf"(?<!\w){re.escape(word)}(?!\w)" for word in words))
        return [p for p in self._workspace.files() if pattern.search(self._workspace.source(p))]

    def _family(self, new: str) -> set[Scope]:
        """The classes that have the field: those that declare it, or declare it anew, and heirs."""
        paths = self._files_with(self.old, new, self._field.owner.node.name)
        modules = filter(None, map(self._workspace.module, paths))
        classes = [body for module in modules for body in module.bodies.values() if body.is_class]
        declarers = {
            cls: {f.owner for f in self._inference.declarations(cls) if self.old in (f.name, f.key)}
            for cls in [*classes, self._field.owner]
        }
        family, count = {self._field.owner}, 0
        while count < len(family):
            count = len(family)
            for cls, owners in declarers.items():
                family |= {cls, *owners} if owners & family else set()
        return family

    def _check(self, new: str, family: set[Scope]) -> None:
        inference = self._inference
        for cls in sorted(family, key=lambda each: each.node.name):
            declared = [f for f in inference.declarations(cls) if self.old in (f.name, f.key)]
            for field in declared:
                path = field.owner.module.path
                if path in self._workspace.broken or not self._workspace.holds(path):
                    state = "has a syntax error" if self._workspace.holds(path) else "is elsewhere"
                    raise CannotRename(f"{path}, which declares `{self.old}`, {state}")
                if problem := self._problem(new, field, cls):
                    raise CannotRename(problem)
            taken = [n for f in inference.declarations(cls) for n in (f.name, f.key, *f.earlier)]
            if new in taken or any(each.all_of(new) for each in inference.lineage(cls)):
                raise CannotRename(f"{cls.node.name} already uses the name `{new}`")

    def _problem(self, new: str, field: Field, cls: Scope) -> str | None:
        if field.name != self.old:
            is_plain = new.isprintable() and re.fullmatch(r"""[^'"\\{}]+""", new)
            return None if is_plain else "a key cannot be empty, or have quotes, braces or escapes"
        if not _is_identifier(new):
            return f"a field's name must be an identifier, and `{new}` is not"
        keywords = [k for each in self._inference.lineage(cls) for k in each.node.keywords]
        shadow = next(
            (ast.unparse(k.value) == "True" for k in keywords if k.arg == "shadow"), False
        )
        problem = name_problem(new, shadow=shadow, lenient=self._inference.is_lenient(cls))
        return problem and f"`{new}` is reserved: {problem}"

    def _change(self, path: Path, new: str, family: set[Scope], changes: Changes) -> None:
        text, module = (
            Text(self._workspace.source(path), self._encoding),
            self._workspace.module(path),
        )
        if module is None or path in self._workspace.broken:
            word = re.compile(rf"\b{re.escape(self.old)}\b")
            changes.doubts.extend(
                (path, at) for at, t in enumerate(text.lines, 1) if word.search(t)
            )
            return
        mentions, spans = Mentions(self._inference, module), set()
        for node in [node for node, name in _spellings(module) if name == self.old]:
            owner = mentions.owner(node)
            field = self._inference.field(owner, self.old)
            is_meant = field is not None and field.owner in family
            if is_meant and (span := text.spelled(node, self.old)):
                if isinstance(node, ast.keyword) and not _is_keyword(new, module.parents[node]):
                    raise CannotRename(f"`{new}` cannot be a keyword at {path.name}:{node.lineno}")
                spans.add(span)
            elif is_meant or self._may_be_meant(node, owner, family):
                changes.doubts.append((path, node.lineno))
        patterns = [node for node in module.scopes if isinstance(node, ast.MatchClass)]
        changes.doubts.extend((path, n.lineno) for n in patterns if self.old in n.kwd_attrs)
        if spans:
            changes.edits[path] = [types.TextEdit(text.range(span), new) for span in sorted(spans)]

    def _may_be_meant(self, node: ast.AST, owner: Kind, family: set[Scope]) -> bool:
        if isinstance(node, ast.Name) or isinstance(owner, (File, Outside)) or owner is Plain.OTHER:
            return False
        if not isinstance(owner, Instance):
            return True
        if isinstance(node, ast.Constant) and not self._inference.is_record(owner.body):
            return True
        return any(owner.body in self._inference.lineage(cls) for cls in family)  # it is a base


def _spellings(module: Module) -> Iterator[tuple[Any, str]]:
    for node in module.scopes:
        if name := spelling_of(node, module):
            yield node, name


def _is_identifier(name: str) -> bool:
    is_normal = unicodedata.normalize("NFKC", name) == name
    return name.isidentifier() and is_normal and not keyword.iskeyword(name)


def _is_keyword(name: str, call: ast.Call) -> bool:
    """Whether a call would take a keyword for a field, and not for an option of its own."""
    method = methods().get(getattr(call.func, "attr", ""))
    return _is_identifier(name) and name not in (
        method.parameters if method else CONSTRUCTOR_ARGUMENTS
    )
