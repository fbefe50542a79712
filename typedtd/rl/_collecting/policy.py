"""Giving a policy its state, and checking what it decides."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._api.collection import TensorDict
from ..._base.errors import Fault, ValidationError, brief, mismatch
from ..._base.keys import Path
from ..._base.torch import version_of
from ..._record import Record
from ..._schema import RecordSpec, Scope, nested_schema
from .._steps.episodes import NEXT
from .._steps.trajectories import declared_part
from .actors import Actor
from .envs.protocol import Environments
from .layout import added_rank, field_at, stored_path
from .moulds import Mould, naming_sources, shared
from .values import Array, Values, as_tensor, cloned, flattened, form_of, nested


class Policy:
    """A user's policy, between a collector's arrays and records.

    A state or a decision that is like the last in keys, dtypes and shapes is not checked again.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        envs: Environments,
        step: Any,
        state: Any,
        metadata: Mapping[str, Any],
        device: torch.device | None,
    ) -> None:
        self.function, self._envs, self._layout = function, envs, envs.layout
        self._schema, self._metadata, self._device = step._schema, metadata, device
        self._class = state or getattr(function, "input_type", None)
        self._actor = Actor(function, envs) if Actor.takes(function) else None
        self._batch = (envs.count,)
        self._action = self._layout.stored(("action",))
        self._mould: Mould | None = None
        self._state_form: list[Any] | None = None
        self._form: list[Any] | None = None
        self._echoes: list[tuple[Path, Path]] = []
        """The paths in a decision and in the state of the entries that both have."""

    def decide(self, state: Values, is_first: Array) -> Values:
        """Copies of what the policy gives, checked, by stored key."""
        # The steps hold the state's arrays, and a policy may write to its own.
        lent = {path: cloned(value) for path, value in state.items()}
        result = self._call(state, lent, is_first)
        if isinstance(result, Tensor):
            given = {self._action: result}
        elif isinstance(result, (Record, Mapping)):
            stored = self._layout.stored
            given = {stored(p): v for p, v in flattened(result, (), self._is_leaf).items()}
        else:
            raise TypeError(f"a policy gives a tensor, a record or a mapping, not {brief(result)}")
        if (form := form_of(given)) is None or form != self._form:
            self._form = None
            given = self._check(given, state)
            self._form = form if self._is_checked_by_form(given) else None
        for path, held in self._echoes:
            entry = given.pop(path)
            if type(state[held]) is Tensor and entry is lent[held] and version_of(entry) == 0:
                continue  # nothing wrote to it, and to compare it would wait for its device
            if _keeps(entry, as_tensor(state[held])):
                continue
            if not self._envs.is_from_info(held) or field_at(self._layout.state, held):
                hint = f"To carry it to the next step, give it under {(NEXT, *path)}"
                expected = "the state as the policy was given it"
                raise ValidationError([Fault(path, expected, "other values", hint)], _DECISION)
            given[path] = entry  # `info` happens to have a key of the policy's
        # The policy may write its next result into the same tensors.
        return {path: cloned(value) for path, value in given.items()}

    def _call(self, state: Values, tensors: Values, is_first: Array) -> Any:
        if (form := form_of(state)) != self._state_form or self._mould is None:
            record = self._make_state(tensors)
            if form != self._state_form:
                schema = getattr(self._class, "_schema", None)
                sources = {stored_path(schema, path): path for path in state}
                is_own = all([type(shared(v)) is not Tensor for v in self._metadata.values()])
                self._mould = Mould.of(record, sources) if form and is_own else None
                self._state_form, self._form = form, None
        else:
            record = self._mould.cast(tensors, self._batch, self._device)
        return self.function(record) if self._actor is None else self._actor(record, is_first)

    def _make_state(self, tensors: Values) -> Any:
        state: Any = TensorDict(nested(tensors), self._batch, self._device)
        if self._class is None:
            return state
        for key, value in self._metadata.items() if self._class._schema else ():
            state._data[key] = cloned(state._infer(shared(value), self._batch))
        with naming_sources():
            state = declared_part(state, self._class)
        # A module with keys writes its outputs to its input, whose class does not declare them.
        return state._copy(plain=True) if hasattr(self.function, "out_keys") else state

    def _is_leaf(self, path: Path) -> bool:
        field = field_at(self._schema, path)
        return field is not None and not isinstance(field.spec, RecordSpec)

    def _owner(self, path: Path) -> Any:
        """The schema of the record that holds an entry."""
        if len(path) == 1:
            return self._schema
        field = field_at(self._schema, path[:-1])
        return field and nested_schema(field.spec)

    def _is_checked_by_form(self, given: Values) -> bool:
        owners = [self._owner(path[:n]) for path in given for n in range(1, len(path) + 1)]
        return not any([owner and owner.check_values for owner in owners])

    def _check(self, given: Values, state: Values) -> Values:
        """The entries of a decision. One error lists every fault."""
        held = {self._layout.stored(path): path for path in state}
        actions = [self._layout.stored(path) for path in self._envs.actions]
        faults = [
            Fault(action, "the action", "nothing")
            for action in actions
            if not any([path[: len(action)] == action for path in given])
        ]
        own = {*actions, *(self._actor.own if self._actor else ())}
        echoes = [path for path in given if path in held and path not in own]
        entries, scopes = dict(given), dict[Path, Scope]()
        for path in [path for path in given if path not in echoes]:
            try:
                entries[path] = self._take(path, given[path], scopes)
            except ValidationError as error:
                faults += [fault._move_under(path) for fault in error.errors]
        if faults:
            raise ValidationError(faults, _DECISION)
        self._echoes = [(path, held[path]) for path in echoes]
        return entries

    def _take(self, path: Path, value: Any, scopes: dict[Path, Scope]) -> Any:
        known = max([n for n in range(len(path) + 1) if not n or field_at(self._schema, path[:n])])
        if (owner := self._owner(path[: known + 1])) is None:
            if known and self._is_leaf(path[:known]) and known < len(path):
                raise mismatch(f"no keys inside {'.'.join(path[:known])}", "a nested record")
            return TensorDict._infer(value, self._batch)
        if known < len(path):
            if not hasattr(self.function, "select_out_keys"):
                raise owner.unknown(path[known])
            hint = (
                f"{owner.suggest(path[known])}. Declare it, or leave it out with select_out_keys()"
            )
            raise mismatch(f"a field of {owner.name}", "an unknown key", hint)
        added = getattr(value, "shape", ())[1 : 1 + added_rank(self._schema, path[:-1])]
        scope = scopes.setdefault(path[:-1], Scope((*self._batch, *added)))
        return owner.take(path[-1], value, scope)


_DECISION = "what the policy gave"


def _keeps(entry: Any, held: Any) -> bool:
    """Whether an entry has the values of the state's, if both are tensors."""
    if not (isinstance(entry, Tensor) and isinstance(held, Tensor)):
        return True
    if (entry.dtype, entry.shape) != (held.dtype, held.shape):
        return False
    entry = entry.to(held.device)
    return entry.equal(held) or bool(((entry == held) | (entry.isnan() & held.isnan())).all())
