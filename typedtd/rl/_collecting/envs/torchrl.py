"""TorchRL's environments: single, transformed, serial or parallel."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._base.errors import Fault, ValidationError
from ...._base.keys import Path, to_path
from ...._leaves import describe
from ...._storage.foreign import exported, viewed
from ..._steps.episodes import NEXT
from ..fitting import Fitter
from ..layout import Layout, field_at
from ..values import Values, as_tensor, flattened, misgiven
from .protocol import Environments, Transition

_OBSERVATION = "observation"


class TorchRLEnvironments(Environments):
    """The environment goes on from its own tensordict, which has what its transforms keep."""

    def __init__(self, env: Any, layout: Layout) -> None:
        super().__init__(env, layout)
        self._batch = tuple(env.batch_size)
        self.count = math.prod(self._batch)
        done = env.full_done_spec.get("done", None)
        if done is None or math.prod(done.shape) != self.count:
            found = "none" if done is None else f"shape {list(done.shape)}"
            raise misgiven(("done",), "one flag for each environment", found)
        self.observations = []
        self._shapes = {to_path(key): env.full_action_spec[key].shape for key in env.action_keys}
        self.actions = list(self._shapes)
        self._rewards = [to_path(key) for key in env.reward_keys]
        self._names = _find_renamed(env, layout)
        self._current: Any = None
        self._keys: list[Any] = []
        """Those of a state. The tensordict also has what was decided before."""
        self._acted: Any = None
        """The same after one of TorchRL's actors, whose outputs the steps need not all hold."""

    @staticmethod
    def takes(env: Any) -> bool:
        """Whoever has one has imported TorchRL."""
        envs = sys.modules.get("torchrl.envs")
        return envs is not None and isinstance(env, envs.EnvBase)

    def reset(self, seed: int | None) -> Values:
        """The state has all that the environment's own reset gives."""
        if seed is not None:
            self.env.set_seed(seed)
        self._current, self._acted = self.env.reset(), None
        self._keys = list(rows_of(self._current, self.count))
        return self._read(self._current)

    def act(self, actor: Callable[[Any], Any], state: Any) -> Any:
        """Run an actor on the environment's tensordict, with what only the state has."""
        own = [self._names.get(path, path) for path in self._keys]
        extra = exported(state._copy(plain=True)._keep_keys(own, False, False))
        tensordict = self._current.copy().update(extra.reshape(self._batch))
        self._acted = actor(tensordict if state._device is None else tensordict.to(state._device))
        return self._acted

    def step(self, decision: Values, state: Values) -> Transition:
        """The environment resets those of its members that end."""
        step, self._acted = self._current.copy() if self._acted is None else self._acted, None
        for path, value in decision.items():
            if path not in state and isinstance(value := as_tensor(value), Tensor):
                path = (NEXT, *path[1:]) if path[0] == self.layout.next else path
                step.set(path, self._to_own_shape(path, value.clone()))
        step, self._current = self.env.step_and_maybe_reset(step)
        outcome = self._read(step.get(NEXT))
        done = outcome["done",]
        outcome.setdefault(("truncated",), done & ~outcome["terminated",])
        rewards = [outcome[path].reshape(self.count, -1) for path in self._rewards]
        ended = done.reshape(self.count)
        reward = torch.cat(rewards, 1).squeeze(1)
        start = self._read(self._current.select(*self._keys, strict=False))
        return Transition(outcome, reward, ended, start, ended)

    def is_spare(self, path: Path) -> bool:
        """Transforms add keys of their own, so the class says which are wanted."""
        return True

    def random_policy(self, seed: int) -> Callable[[Any], Any]:
        """The actions' spec draws from torch's generator, which is left as it was."""
        seeds = itertools.count(seed)

        def act(_: Any) -> Values:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(next(seeds))
                drawn = rows_of(self.env.rand_action(self._current.copy()), self.count)
            return Fitter(self.layout, ())({path: drawn[path] for path in self.actions})

        return act

    def _to_own_shape(self, path: Path, value: Tensor) -> Tensor:
        """A class may have declared a scalar without TorchRL's last dimension of 1."""
        shape = self._shapes.get(path)
        if path[0] == NEXT and isinstance(held := self._current.get(path[1:], None), Tensor):
            shape = held.shape
        value = value.reshape(self._batch + value.shape[1:])
        if shape is None or value.shape == shape or -1 in shape:
            return value
        if (*value.shape, 1) != shape and value.shape != (*shape, 1):
            expected = f"shape {[self.count, *shape[len(self._batch) :]]}, as in the spec"
            found = describe(value.reshape(self.count, *value.shape[len(self._batch) :]))
            raise ValidationError([Fault(path, expected, found)], "what the policy gave")
        return value.reshape(shape)

    def _read(self, tensordict: Any) -> Values:
        rows = rows_of(tensordict, self.count)
        return {self._names.get(path, path): value for path, value in rows.items()}


def rows_of(tensordict: Any, count: int) -> Values:
    """Copies of a tensordict's entries, with a row for each environment."""
    rows = tensordict if tensordict.batch_size == (count,) else tensordict.reshape(count)
    return flattened(viewed(rows, None)._copy(plain=True)._map(Tensor.clone))


def _find_renamed(env: Any, layout: Layout) -> dict[Path, Path]:
    """TorchRL's "observation" goes to `obs_key`, if the class has that and not TorchRL's name."""
    schema, theirs, ours = layout.schema or layout.state, (_OBSERVATION,), (layout.obs_key,)
    is_wanted = field_at(schema, ours) is not None and field_at(schema, theirs) is None
    return {theirs: ours} if is_wanted and layout.obs_key not in env.observation_spec else {}
