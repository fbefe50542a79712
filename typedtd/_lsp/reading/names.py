"""What names mean: imports, classes, their fields, and annotations."""

from __future__ import annotations

import abc
import ast
import contextlib
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from .kinds import Alias, Class, Field, File, Fixed, Instance, Items, Kind, Outside, Plain, Table
from .scopes import Scope, parse
from .workspace import Workspace

_T = TypeVar("_T")

_LENIENT = ("TensorClass", "tensorclass")
_WRAPPERS = {"Annotated", "Final", "ClassVar", "Optional", "Union", "Required", "NotRequired"}
_WRAPPERS |= {"Dataset"}  # any index of it gives a record, as one of a record does
_CONTAINERS = {"list", "List", "Sequence", "MutableSequence", "Collection", "deque", "Deque"}
_CONTAINERS |= {"Iterable", "Iterator", "Generator", "AsyncIterable", "AsyncIterator"}
_CONTAINERS |= {"DataLoader", "Shards", "ReplayBuffer", "Collector"}
_TABLES = {"dict", "Dict", "Mapping", "MutableMapping", "defaultdict", "OrderedDict"}
_PLAIN = {"Tensor", "str", "int", "float", "bool", "bytes", "ndarray", "Namespace"}


class Names(abc.ABC):
    """The part of `Inference` that reads declarations."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._known: dict[Hashable, Any] = {}

    @abc.abstractmethod
    def variable(self, name: str, scope: Scope) -> Kind:
        """What a name holds, wherever in a scope it is used."""

    def _once(self, key: Hashable, find: Callable[[], _T], meanwhile: _T) -> _T:
        """Find something once. Whatever needs it on the way, in a circle, gets `meanwhile`."""
        if key not in self._known:
            self._known[key] = meanwhile
            self._known[key] = find()
        return self._known[key]  # type: ignore[no-any-return]

    def join(self, kinds: Iterable[Kind]) -> Kind:
        """What several values have in common. `None` among them counts for nothing."""
        distinct = [kind for kind in dict.fromkeys(kinds) if kind is not Plain.NONE]
        if len(distinct) < 2:
            return distinct[0] if distinct else Plain.NONE
        lineages = [self.lineage(kind.body) for kind in distinct if isinstance(kind, Instance)]
        if len(lineages) < len(distinct):
            return None
        shared = [cls for cls in lineages[0] if all(cls in other for other in lineages)]
        return Instance(shared[0]) if shared else None

    # Imports

    def _imported(self, alias: ast.alias, scope: Scope) -> Kind:
        statement, importer = scope.module.parents[alias], scope.module.path
        if isinstance(statement, ast.Import):
            return self._module(alias.name if alias.asname else alias.name.split(".")[0], importer)
        module = self._module(statement.module or "", importer, statement.level)
        return module if alias.name == "*" else self.member(module, alias.name)

    def _module(self, name: str, importer: Path, level: int = 0) -> Kind:
        if name.partition(".")[0] in ("typedtd", "torch", "typing") and not level:
            return Outside(name)
        path = self.workspace.imported(name, level, importer)
        return File(path) if path else None if level else Outside(name)

    def member(self, module: Kind, name: str) -> Kind:
        """A name in a module."""
        if isinstance(module, Outside):
            return Outside(f"{module.dotted}.{name}")
        if not isinstance(module, File):
            return None
        path = module.path
        if (parsed := self.workspace.module(path)) is None:
            return None
        found = self._once((path, name), lambda: self.variable(name, parsed.scope), None)
        if found is None or found == Outside(name):
            folder = path.parent if path.name == "__init__.py" else path
            inner = self.workspace.inside(folder, name)
            return File(inner) if inner else None
        return found

    def _unbound(self, name: str, scope: Scope) -> Kind:
        """A name that no statement binds: one that `import *` gives, or a built-in."""
        top = scope.module.scope
        modules = [self._imported(each.node, top) for each in top.all_of("*")]  # type: ignore[arg-type]
        for module in modules:
            if isinstance(module, File) and (found := self.member(module, name)):
                return found
        is_ours = Outside("typedtd") in modules and name in ("TypedTensorDict", "TensorClass")
        return Outside(f"typedtd.{name}" if is_ours else name)

    def named(self, node: ast.AST, scope: Scope) -> Kind:
        """What a dotted name means, without any subscript or call after it."""
        match node:
            case ast.Name(name):
                return self.variable(name, scope)
            case ast.Attribute(value, name):
                outer = self.named(value, scope)
                if isinstance(outer, Class):
                    return self.variable(name, outer.body) if outer.body.all_of(name) else None
                return self.member(outer, name)
            case ast.Subscript(value) | ast.Call(value):
                return self.named(value, scope)
        return None

    # Classes

    def _bases(self, cls: Scope) -> list[Kind]:
        """Its bases, and its decorators."""
        nodes = [*cls.node.bases, *cls.node.decorator_list]
        found = [self.named(node, cls.module.scopes[node]) for node in nodes]
        return [
            Class(base.meaning.body)
            if isinstance(base, Alias) and isinstance(base.meaning, Instance)
            else base
            for base in found
        ]

    def lineage(self, cls: Scope) -> list[Scope]:
        """A class and its bases in the workspace, each before its own bases."""

        def find() -> list[Scope]:
            bases = [base.body for base in self._bases(cls) if isinstance(base, Class)]
            chain = [cls, *[each for base in bases for each in self.lineage(base)]]
            return list(dict.fromkeys(reversed(chain)))[::-1]

        return self._once((cls, "lineage"), find, [cls])

    def _derives(self, cls: Scope, *names: str) -> bool:
        """Whether a class is made from one of these names of typedtd."""
        bases = [base for each in self.lineage(cls) for base in self._bases(each)]
        return any(isinstance(base, Outside) and base.is_ours(*names) for base in bases)

    def is_record(self, cls: Scope) -> bool:
        """Whether it is a typed record class."""
        names = "TypedTensorDict", *_LENIENT
        return self._once((cls, "is record"), lambda: self._derives(cls, *names), False)

    def is_lenient(self, cls: Scope) -> bool:
        """Whether it is a `TensorClass`."""
        return self._derives(cls, *_LENIENT)

    def declarations(self, cls: Scope) -> list[Field]:
        """Each declaration of a field in a record class and its bases, the bases' first."""

        def find() -> list[Field]:
            owners = [
                each
                for each in reversed(self.lineage(cls))
                if self.is_record(each) or Outside("dataclasses.dataclass") in self._bases(each)
            ]
            return [field for owner in owners for field in self._declared_in(owner)]

        return self._once((cls, "fields"), find, []) if self.is_record(cls) else []

    def fields(self, kind: Kind) -> list[Field]:
        """The fields of a record. Anything else has none."""
        declared = self.declarations(kind.body) if isinstance(kind, Instance) else []
        return list({field.name: field for field in declared}.values())

    def field(self, kind: Kind, spelling: str) -> Field | None:
        """The field of a record that has a name, or a stored key."""
        return next((f for f in self.fields(kind) if spelling in (f.name, f.key)), None)

    def holds(self, field: Field | None) -> Kind:
        """What a field's value is."""
        return self.annotated(field.statement.annotation, field.owner) if field else None

    def _declared_in(self, cls: Scope) -> Iterable[Field]:
        for name, bindings in cls.bindings.items():
            for statement in [cls.module.parents[binding.node] for binding in bindings]:
                if not isinstance(statement, ast.AnnAssign):
                    continue
                head = self.named(statement.annotation, cls)
                if isinstance(head, Outside) and head.name in ("ClassVar", "InitVar", "KW_ONLY"):
                    continue
                options = {
                    each.arg: each.value for each in getattr(statement.value, "keywords", ())
                }
                stored = options["key"] if is_text(options.get("key")) else None
                was = ast.walk(options["was"]) if "was" in options else ()
                earlier = tuple(ast.literal_eval(each) for each in was if is_text(each))
                yield Field(name, statement, cls, stored, earlier)

    # Annotations

    def annotated(self, node: ast.AST | None, scope: Scope) -> Kind:
        """What a value with an annotation is."""
        match node:
            case ast.Constant(None):
                return Plain.NONE
            case ast.Constant(str(text)):
                with contextlib.suppress(SyntaxError, IndexError, AttributeError):
                    return self.annotated(parse(text.strip()).body[0].value, scope)  # type: ignore[attr-defined]
            case ast.BinOp(left, ast.BitOr(), right):
                return self.join([self.annotated(left, scope), self.annotated(right, scope)])
            case ast.Subscript(value, index):
                arguments = index.elts if isinstance(index, ast.Tuple) else [index]
                return self._applied(self.named(value, scope), arguments or [index], scope)
            case ast.Name() | ast.Attribute():
                return self._applied(self.named(node, scope), [], scope)
        return None

    def _applied(self, head: Kind, arguments: list[ast.expr], scope: Scope) -> Kind:
        if isinstance(head, Class):
            return Instance(head.body)
        if not isinstance(head, Outside):
            return head.meaning if isinstance(head, Alias) else None
        if head.name == "Self":
            owner = scope if scope.is_class else scope.parent
            return Instance(owner) if owner and owner.is_class else None
        kinds = [
            self.annotated(each, scope) for each in arguments[: head.name == "Annotated" or None]
        ] or [None]
        if head.name in _WRAPPERS:
            return self.join(kinds)
        if head.name in ("tuple", "Tuple"):
            is_open = not arguments or ast.unparse(arguments[-1]) == "..."
            return Items(kinds[0]) if is_open else Fixed(tuple(kinds))
        if head.name in ("type", "Type"):
            return Class(kinds[0].body) if isinstance(kinds[0], Instance) else None
        if head.name in _CONTAINERS:
            return Items(kinds[0])
        if head.name in _TABLES:
            return Table(kinds[-1])
        return Plain.OTHER if head.name in _PLAIN or head.is_ours("MetaData", "NonTensor") else None


def is_text(node: ast.AST | None) -> bool:
    """Whether it is a string literal."""
    return isinstance(node, ast.Constant) and isinstance(node.value, str)
