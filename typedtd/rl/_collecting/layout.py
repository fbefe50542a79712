"""How the class of the steps holds what a collector fills."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import torch

from ..._base.keys import Path
from ..._schema import RecordSpec, Schema, TensorSpec, nested_schema
from ..._schema.model import Field
from .._steps.episodes import NEXT


class Layout:
    """The fields of a class of steps, by their paths in either spelling.

    Args:
        schema: That of the steps, if they have one.
        state: That of what the policy takes.
        obs_key: The name of the observation.
        filled: The keys that no environment fills: those of the ids, a primer and the metadata.
        flat: Whether steps may be left out, or each environment needs as many.
    """

    def __init__(
        self,
        schema: Schema | None,
        state: Schema | None,
        obs_key: str,
        filled: Collection[str],
        flat: bool,
    ) -> None:
        self.schema, self.state, self.obs_key = schema, state, obs_key
        self.filled, self.flat = filled, flat
        self._stored: dict[Path, Path] = {}
        self.next = self.stored((NEXT,))[0]

    def stored(self, path: Path) -> Path:
        """A path as the steps store it."""
        if (found := self._stored.get(path)) is None:
            found = self._stored[path] = stored_path(self.schema, path)
        return found

    def field(self, path: Path) -> Field | None:
        """The declaration at a path."""
        return field_at(self.schema, path)

    def spec(self, path: Path) -> TensorSpec | None:
        """The declaration of the tensor at a path."""
        spec: Any = getattr(self.field(path), "spec", None)
        return spec if isinstance(spec, TensorSpec) else None

    def admits(self, path: Path) -> bool:
        """Whether a path is declared, or lies where any key may."""
        fields = list(_fields_along(self.schema, path))
        inner = nested_schema(fields[-1].spec) if fields else self.schema
        return len(fields) == len(path) or inner is None

    @property
    def has_mask(self) -> bool:
        """Whether the class can say that a step is padding, in a field that is not the user's."""
        spec = None if "mask" in self.filled else self.spec(("mask",))
        return spec is not None and spec.dtype is torch.bool and spec.shape in ((), (1,))


def stored_path(schema: Schema | None, path: Path) -> Path:
    """A path as a class stores it."""
    fields = list(_fields_along(schema, path))
    return (*[field.key for field in fields], *path[len(fields) :])


def added_rank(schema: Schema | None, path: Path) -> int:
    """How many batch dimensions the nested records along a path add."""
    specs = [field.spec for field in _fields_along(schema, path)]
    return sum([len(spec.shape) for spec in specs if isinstance(spec, RecordSpec)])


def field_at(schema: Schema | None, path: Path) -> Field | None:
    """The declaration at a path in either spelling."""
    fields = list(_fields_along(schema, path))
    return fields[-1] if len(fields) == len(path) else None


def _fields_along(schema: Schema | None, path: Path) -> Iterator[Field]:
    for key in path:
        if schema is None or (field := schema.fields.get(schema.aliases.get(key, key))) is None:
            return
        yield field
        schema = nested_schema(field.spec)
