"""What an expression may be known to be. `None` stands for anything that is not known."""

from __future__ import annotations

import ast
import enum
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from .scopes import Scope


@dataclass(frozen=True)
class Class:
    """A class of the workspace."""

    body: Scope


@dataclass(frozen=True)
class Instance:
    """An instance of a class of the workspace, which may be a record."""

    body: Scope


@dataclass(frozen=True)
class Function:
    """A function of the workspace, and what it was looked up on."""

    body: Scope
    receiver: Kind = None


@dataclass(frozen=True)
class Method:
    """One of typedtd's own methods of a record, or a method of a container."""

    name: str
    receiver: Kind


@dataclass(frozen=True)
class File:
    """A module or a package of the workspace."""

    path: Path


@dataclass(frozen=True)
class Outside:
    """A built-in, or something that is imported from outside the workspace."""

    dotted: str

    @property
    def name(self) -> str:
        """Its last part."""
        return self.dotted.rpartition(".")[2]

    def is_ours(self, *names: str) -> bool:
        """Whether it is one of these names of typedtd."""
        return self.dotted.partition(".")[0] == "typedtd" and self.name in names


@dataclass(frozen=True)
class Alias:
    """A name for a type, or a type variable, with what it annotates."""

    meaning: Kind
    is_variable: bool = False


@dataclass(frozen=True)
class Items:
    """A list, an iterator, a loader or the like."""

    item: Kind


@dataclass(frozen=True)
class Fixed:
    """A tuple whose members are known one by one."""

    members: tuple[Kind, ...]


@dataclass(frozen=True)
class Table:
    """A dict."""

    value: Kind


class Plain(enum.Enum):
    """Values that are surely no records."""

    NONE = 1
    OTHER = 2


Kind: TypeAlias = (
    Class
    | Instance
    | Function
    | Method
    | File
    | Outside
    | Alias
    | Items
    | Fixed
    | Table
    | Plain
    | None
)


@dataclass(frozen=True)
class Field:
    """A field, as its class declares it."""

    name: str
    statement: ast.AnnAssign
    owner: Scope
    stored: ast.Constant | None
    """The text given to `field(key=...)`."""
    earlier: tuple[str, ...]
    """The names given to `field(was=...)`."""

    @property
    def key(self) -> str:
        """Its stored name."""
        return self.name if self.stored is None else str(self.stored.value)

    @property
    def has_default(self) -> bool:
        """Whether a constructor may leave it out."""
        value = self.statement.value
        if isinstance(value, ast.Call) and ast.unparse(value.func).endswith("field"):
            return any(each.arg in ("default", "default_factory") for each in value.keywords)
        return value is not None

    @property
    def annotation(self) -> str:
        """As it is written."""
        return ast.unparse(self.statement.annotation)
