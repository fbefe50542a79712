"""Running a policy in environments, to keep the steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..._api.collection import TensorCollection, TensorDict
from ..._base.errors import Fault, ValidationError, brief
from ..._base.keys import NestedKey, Path, to_path
from ..._record import Device, to_device
from ..._schema import Schema
from .._steps.episodes import FLAGS, NEXT, TRAJECTORY, counted
from .envs import environments_of
from .fitting import Fitter
from .layout import Layout, stored_path
from .old_collectors import resume
from .policy import Policy
from .primer import Primer
from .tally import Marks, Tally
from .tape import Tape
from .values import Array, Values, as_tensor, flattened, nested, where

_Step = TypeVar("_Step", bound=TensorCollection)


class Collector(Generic[_Step]):
    """Collects steps from environments.

    A step has the state that the policy was given, what the policy returned, a trajectory id, and
    under "next" the observation and "reward", and each of "terminated", "truncated" and "done"
    that its class declares. Other fields are filled from `info`. What an environment gives takes
    its field's dtype, unless that would change a whole number.

    Args:
        env: gymnasium's, single or vector in any autoreset mode; one of PettingZoo's parallel ones
            or a list of them; TorchRL's; or one with `num_envs` that takes and gives tensors.
        policy: Takes the state, with a row for each environment, and returns the action; or a
            record or mapping with "action" and other fields of the step. What it gives under
            "next" is part of the next state. It runs without gradients, on a copy of the state.
        step: The class of the steps.
        flat: Give one batch dimension. With False, give `[envs, time]`.
        state: The class of what the policy takes. By default its `input_type`, or a plain record.
            A module with `out_keys` gets these fields in a plain record, to which it can write.
        primer: Adds to the first state of each episode.
        metadata: Values for the step's other fields, such as those that the batch shares.
        seed: For the first reset.
        device: Where the state and the steps are.
        obs_key: The name of the observation.
        trajectory_key: Where the ids go; None if the class has none.
        first_id: Where they count from. By default that is drawn from the system's entropy, so
            that no two collectors share an id, whatever their seeds and processes.
    """

    def __init__(
        self,
        env: Any,
        policy: Callable[[Any], Tensor | TensorCollection | Mapping[Any, Any]],
        step: type[_Step],
        *,
        flat: bool = True,
        state: type[TensorCollection] | None = None,
        primer: Primer | None = None,
        metadata: Mapping[str, Any] | None = None,
        seed: int | None = None,
        device: Device | None = None,
        obs_key: str = "obs",
        trajectory_key: NestedKey | None = TRAJECTORY,
        first_id: int | None = None,
    ) -> None:
        if not (isinstance(step, type) and issubclass(step, TensorCollection)):
            raise TypeError(f"expected the class of the steps, not {brief(step)}")
        self.policy: Callable[[Any], Tensor | TensorCollection | Mapping[Any, Any]] = policy
        """It may be replaced between calls."""
        self.episode_returns: list[Any] = []
        """The undiscounted return of each episode that ended during the last `collect`: a number,
        or a list if a reward has several."""
        self._class, self._state_class = step, state
        self._primer, self._metadata, self._seed = primer, dict(metadata or {}), seed
        self._device = None if device is None else to_device(device)
        self._primed = None if primer is None else primer._class._schema
        ids = None if trajectory_key is None else to_path(trajectory_key)
        filled = {*self._metadata, *(ids or ())[:1], *(self._primed.fields if self._primed else ())}
        declared, promised = self._schemas()
        taken = getattr(state or getattr(policy, "input_type", None), "_schema", None)
        layout = self._layout = Layout(declared, taken, obs_key, filled, flat)
        self._envs = environments_of(env, layout)
        self._check_declared(ids)
        self._fit_state = Fitter(layout, (), promised)
        self._fit_outcome = Fitter(layout, (layout.next,), promised)
        spec = ids and layout.spec(ids)
        dtype = spec.made_dtype() if spec and not spec.admits_dtype(torch.int64) else torch.int64
        self._tally = Tally(self._envs.count, dtype, first_id)
        self._tape = Tape(step, self._envs, self._tally, ids, self._metadata, self._device)
        self._acting: Policy | None = None
        self._state: Values | None = None
        """None when the environments need a reset."""
        self._is_first: Array = None
        self._places: dict[Path, dict[Path, Path | None]] = {(): {}, (layout.next,): {}}
        """For the state and the outcome, where each entry goes in a step, if anywhere."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_tape" in state:
            vars(self).update(state)
        else:
            resume(self, state)

    def _schemas(self) -> tuple[Schema | None, Schema | None]:
        """That which the steps are laid out for, and one that the environment must keep to."""
        return self._class._schema, None

    def _check_declared(self, ids: Path | None) -> None:
        needed = dict.fromkeys(self._envs.observations, "Or pass obs_key=")
        needed |= dict.fromkeys([*self._envs.actions, (NEXT,)], "")
        if ids is not None:
            hint = "They keep the environments' steps apart"
            needed[ids[:1]] = f"{hint}. To go without, pass trajectory_key=None"
        faults = [
            Fault(path, "a field that the collector fills", "none", hint)
            for path, hint in needed.items()
            if not self._layout.admits(path)
        ]
        if faults and self._layout.schema:
            raise ValidationError(faults, self._layout.schema.name)

    def collect(self, steps: int) -> _Step:
        """Step every environment so many times, and go on from there in the next call.

        A flat result has the first environment's steps in order, then the second's. A step that an
        environment spent on a reset is left out, so in gymnasium's default mode there are fewer
        than `steps` for each. With `flat=False` the batch size is `[envs, steps]` in every mode.

        If this raises, the steps so far are kept for the next call; if the fault came after an
        action was taken, that call starts new episodes. Only steps that cannot be joined, as when
        some lack an optional field, are dropped.
        """
        steps, made = counted("steps", steps), 0
        self._tally.leave_parent()
        if self._acting is None or self._acting.function is not self.policy:
            options = (self._class, self._state_class, self._metadata, self._device)
            self._acting = Policy(self.policy, self._envs, *options)
        with torch.no_grad():
            while lacking := self._tape.shortage(steps, made):
                for _ in range(lacking):
                    self._advance(self._acting)
                made += lacking
        batch: _Step = self._tape.take(steps)
        self.episode_returns, self._tally.returns = self._tally.returns, []
        return batch

    def _advance(self, policy: Policy) -> None:
        state = self._state
        if state is None:
            first, self._seed = self._envs.reset(self._seed), None
            state = self._start({}, first, np.ones(self._envs.count, bool))
        decision = policy.decide(state, self._is_first)
        if (mask := self._tape.padding_path) in decision:
            hint = "The collector marks padding there. Give the policy's own another name"
            fault = Fault(mask, "nothing", "a value", hint)
            raise ValidationError([fault], "what the policy gave")
        self._state = None  # until the step has been kept
        result = self._envs.step(decision, state)
        values: Values = {}
        self._place(state, (), values)
        self._place(self._fit_outcome(result.outcome), home := (self._layout.next,), values)
        marks = Marks(self._is_first, result.reward, result.ended, result.is_real, result.is_whole)
        step, start = values | decision, result.start
        for path, value in decision.items():
            if path[0] != home[0]:
                continue
            if path in values and self._is_observed(path):
                step[path] = values[path]
                continue
            state = state | {(held := stored_path(self._primed, path[1:])): value}
            if self._envs.is_from_info(held):
                start = {other: given for other, given in start.items() if other != held}
        self._tape.append(step, marks)
        self._start(state, start, result.is_new)

    def _is_observed(self, path: Path) -> bool:
        """Whether an entry of the outcome is one that only the environment can give."""
        names = (self._layout.obs_key, "reward", *FLAGS)
        return any([self._layout.stored((NEXT, name)) == path[:2] for name in names])

    def _place(self, entries: Values, home: Path, step: Values) -> None:
        places = self._places[home]
        for path, value in entries.items():
            if path not in places:
                is_kept = self._layout.admits(home + path) or not self._envs.is_spare(path)
                places[path] = self._layout.stored(home + path) if is_kept else None
            if place := places[path]:
                step[place] = value

    def _start(self, carried: Values, given: Values, is_first: Array) -> Values:
        """Make the state, in which these rows begin an episode."""
        state = carried | self._fit_state(given)
        if self._primer is not None:
            state |= self._first_values(self._primer, state, is_first)
        self._state, self._is_first = state, is_first
        return state

    def _first_values(self, primer: Primer, state: Values, is_first: Array) -> Values:
        if not isinstance(is_first, Tensor) and not np.count_nonzero(is_first):
            return {}
        fields = primer._class._schema.fields
        held = {path: as_tensor(value) for path, value in state.items() if path[0] in fields}
        record = TensorDict(nested(state), (self._envs.count,), self._device)
        if all([isinstance(value, Tensor) for value in (is_first, *held.values())]):
            # To read the marks would wait for their device, so all rows are made.
            first = flattened(primer(record))
            return {p: where(is_first, first[p].to(old.dtype), old) for p, old in held.items()}
        primed = flattened(primer(record, as_tensor(is_first)))
        return {path: value for path, value in primed.items() if path[0] in fields}
