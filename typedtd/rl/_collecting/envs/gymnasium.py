"""gymnasium's environments: a single one, or a vector in any autoreset mode."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from ...._base.keys import Path
from ...._base.libraries import library
from ...._leaves import describe
from ..._steps.episodes import FLAGS, NEXT
from ..layout import Layout
from ..values import Array, Values, as_tensor, copied, joined, misgiven, on_host, where
from .info import InfoFields
from .members import as_row, member, sampler, to_numpy
from .protocol import Environments, Transition

STEP: Final = ("obs", "reward", "terminated", "truncated", "info")
_REWARD, _TERMINATED, _TRUNCATED = ("reward",), ("terminated",), ("truncated",)

# They keep nothing from step to step. Of the others, some take a partial reset for a whole one.
_STATELESS: Final = """
    ArrayConversion NumpyToTorch DictInfoToList TransformObservation VectorizeTransformObservation
    FilterObservation FlattenObservation GrayscaleObservation ResizeObservation ReshapeObservation
    RescaleObservation DtypeObservation TransformAction VectorizeTransformAction ClipAction
    RescaleAction TransformReward VectorizeTransformReward ClipReward
"""


class Vector(Environments):
    """A vector environment."""

    _mode: str
    _action_space: Any

    def __init__(self, env: Any, layout: Layout) -> None:
        super().__init__(env, layout)
        self._describe()
        if self._mode == "NEXT_STEP" and not layout.flat and _resets_in_part(env):
            self._mode = "DISABLED"
        self.spends_steps = self._mode == "NEXT_STEP"
        self._obs = (layout.obs_key,)
        self._has_done = layout.field((NEXT, "done")) is not None
        self._state_info, self._outcome_info = InfoFields(layout, ()), InfoFields(layout, (NEXT,))
        self._ended = np.zeros(self.count, bool)
        self._held: Values = {}
        """What `info` gave for the state."""
        self._convert: Callable[[Tensor], Array] = to_numpy

    @staticmethod
    def takes(env: Any) -> bool:
        vector = sys.modules.get("gymnasium.vector")
        return vector is not None and isinstance(env, vector.VectorEnv)

    def _describe(self) -> None:
        """Find the number of environments, their mode and their action space."""
        self.count, self._action_space = self.env.num_envs, self.env.single_action_space
        if (mode := autoreset_mode(self.env)) is None:
            hint = "set metadata['autoreset_mode']"
            raise ValueError(f"{self.env} does not say when it resets: {hint}")
        self._mode = mode

    def _reset(self, **options: Any) -> tuple[Values, Any]:
        obs, info = results(self.env.reset(**options), "reset", ("obs", "info"))
        return copied(obs, self._obs), info

    def _step(self, decision: Values) -> tuple[Values, Values, Array, Any]:
        """The observation, the reward and the flags, where an episode has ended, and `info`."""
        action = member(self._action_space, decision, ("action",), self.layout, self._convert)
        obs, reward, terminated, truncated, info = results(self.env.step(action), "step", STEP)
        scalars = copied(reward, _REWARD)
        scalars |= copied(terminated, _TERMINATED)
        scalars |= copied(truncated, _TRUNCATED)
        return copied(obs, self._obs), scalars, self._ends(scalars), info

    def reset(self, seed: int | None) -> Values:
        obs, info = self._reset(seed=seed)
        if not _resets_twice(self.env):
            self._ended = np.zeros(self.count, bool)
        self._convert = Tensor.clone if isinstance(next(iter(obs.values())), Tensor) else to_numpy
        self._held = self._state_info.read(info)
        return obs | self._held

    def resume(self, ended: Array, takes_tensors: bool) -> None:
        """Go on without a reset, after a step in which some episodes ended."""
        self._ended, self._convert = ended, Tensor.clone if takes_tensors else to_numpy

    def step(self, decision: Values, state: Values) -> Transition:
        obs, scalars, ended, info = self._step(decision)
        if self._has_done:
            scalars["done",] = ended
        if self._mode == "SAME_STEP":
            return self._after_reset(obs, scalars, info, ended)
        ended, reward = on_host(ended), scalars[_REWARD]
        is_new, is_real = self._ended, None
        if self.spends_steps:
            is_real, self._ended = ~is_new, ended
        outcome = obs | scalars | self._outcome_info.read(info, is_real)
        if is_real is not None:
            start = obs | self._read_state(info, ended)
            return Transition(outcome, reward, ended, start, is_new, is_real)
        held = self._read_state(info, ended)
        if np.count_nonzero(ended):
            obs, info = self._reset(options={"reset_mask": ended.copy()})
            first = self._state_info.read(info, ended)
            held = first | {path: where(ended, first[path], old) for path, old in held.items()}
            self._held = held
        return Transition(outcome, reward, ended, obs | held, ended)

    def _read_state(self, info: Any, ended: Array) -> Values:
        """Where an episode has ended it stays as it was: no policy need cope with an empty mask."""
        if not self._state_info.fields:
            return {}
        values = self._state_info.read(info, ~ended)
        if np.count_nonzero(ended):
            values |= {path: where(ended, old, values[path]) for path, old in self._held.items()}
        self._held = values
        return values

    def _after_reset(self, obs: Values, scalars: Values, info: Any, ended: Array) -> Transition:
        """The transition of environments that have begun their next episodes already."""
        start, last, final, is_whole = obs | self._state_info.read(info), obs, None, None
        if isinstance(ended, Tensor) or np.count_nonzero(ended):
            final = _final_info(info)
            if (given := self._final_obs(info, ended)) is not None:
                last = {path: where(ended, given[path], value) for path, value in obs.items()}
            elif isinstance(ended, Tensor):
                is_whole = scalars[_TERMINATED] | ~ended
            else:
                raise misgiven(("info", "final_obs"), "an episode's last observation", "nothing")
        outcome = last | scalars | self._outcome_info.read(info, None, final, ended)
        return Transition(outcome, scalars[_REWARD], ended, start, ended, None, is_whole)

    def _final_obs(self, info: Any, ended: Array) -> Values | None:
        """A batch, in which the rows that have ended hold their last observation."""
        if isinstance(info, list):  # one for each environment, as from DictInfoToList
            rows = [each.get("final_obs") for each in info]
        else:
            rows = info.get("final_obs", info.get("final_observation"))
            if rows is None:
                return None
            if not (isinstance(rows, np.ndarray) and rows.dtype.kind == "O"):
                return self._whole_batch(rows)
        places = on_host(ended).nonzero()[0].tolist()
        if not places or any([rows[at] is None for at in places]):
            return None
        space = getattr(self.env, "single_observation_space", None)
        given = [as_row(space, rows[at], self._obs) for at in places]
        spread = np.maximum(on_host(ended).cumsum() - 1, 0)
        columns = {path: joined([row[path] for row in given])[spread] for path in given[0]}
        return {path: _in_dtype_of(space, path[1:], value) for path, value in columns.items()}

    def _whole_batch(self, rows: Any) -> Values:
        final: Values = {self._obs: rows} if isinstance(rows, Tensor) else copied(rows, self._obs)
        for value in final.values():
            if not value.ndim or value.shape[0] != self.count:
                expected = f"a row for each of {self.count} environments"
                raise misgiven(("info", "final_obs"), expected, describe(as_tensor(value)))
        return final

    def _ends(self, scalars: Values) -> Array:
        for path in (_TERMINATED, _TRUNCATED):
            flag = scalars[path]
            is_bool = flag.dtype == (_BOOL if type(flag) is np.ndarray else torch.bool)
            if not is_bool or flag.shape != (self.count,):
                raise misgiven(path, f"bool [{self.count}]", describe(as_tensor(flag)))
        return scalars[_TERMINATED] | scalars[_TRUNCATED]

    def is_spare(self, path: Path) -> bool:
        return path[0] in FLAGS or self.is_from_info(path)

    def is_from_info(self, path: Path) -> bool:
        return self._state_info.has(path)

    def random_policy(self, seed: int) -> Callable[[Any], Any]:
        draw = sampler(self._action_space, self.count, seed)
        return lambda _: {path: as_tensor(v) for path, v in copied(draw(), ("action",)).items()}


class Single(Vector):
    """One environment. Unlike in gymnasium's vectors nothing is cast, or hidden from a check."""

    @staticmethod
    def takes(env: Any) -> bool:
        gymnasium = sys.modules.get("gymnasium")
        return gymnasium is not None and isinstance(env, gymnasium.Env)

    def _describe(self) -> None:
        self.count, self._mode = 1, "DISABLED"
        self._action_space, self._space = self.env.action_space, self.env.observation_space

    def _reset(self, **options: Any) -> tuple[Values, Any]:
        obs, info = results(self.env.reset(seed=options.get("seed")), "reset", ("obs", "info"))
        return as_row(self._space, obs, self._obs), [info]

    def _step(self, decision: Values) -> tuple[Values, Values, Array, Any]:
        action = member(self._action_space, decision, ("action",), self.layout, self._only)
        obs, reward, terminated, truncated, info = results(self.env.step(action), "step", STEP)
        obs = as_row(self._space, obs, self._obs)
        scalars: Values = (
            {_REWARD: np.array([reward])}
            if type(reward) in _NUMBERS
            else as_row(None, reward, _REWARD)
        )
        if type(terminated) in _TRUTHS and type(truncated) in _TRUTHS:
            scalars[_TERMINATED], scalars[_TRUNCATED] = _ROWS[terminated], _ROWS[truncated]
            return obs, scalars, _ROWS[terminated or truncated], [info]
        scalars |= as_row(None, terminated, _TERMINATED) | as_row(None, truncated, _TRUNCATED)
        return obs, scalars, self._ends(scalars), [info]

    def _only(self, action: Tensor) -> Array:
        return self._convert(action)[0]


_BOOL: Final = np.dtype(bool)
_NUMBERS: Final = frozenset([float, np.float32, np.float64])
_TRUTHS: Final = frozenset([bool, np.bool_])
_ROWS: Final = {False: np.array([False]), True: np.array([True])}
"""All steps share these, so nothing may write to them."""


def results(value: Any, method: str, names: tuple[str, ...]) -> Any:
    """What a method gave, if it is so many values. Environments written for gym give fewer."""
    if not isinstance(value, (tuple, list)) or len(value) != len(names):
        found = f"{len(value)} values" if isinstance(value, (tuple, list)) else describe(value)
        raise misgiven((method,), f"({', '.join(names)})", found)
    return value


def autoreset_mode(env: Any) -> str | None:
    """The name of the mode that an environment says it has."""
    # The metadata may be a dict that other vector environments of the class write to as well.
    mode = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    mode = mode or getattr(env, "metadata", {}).get("autoreset_mode")
    return mode and library("gymnasium.vector").AutoresetMode(mode).name


def _resets_in_part(env: Any) -> bool:
    """Whether "reset_mask" is known to reset those environments, in place of their next step."""
    vector, wrappers = library("gymnasium.vector"), library("gymnasium.wrappers.vector")
    while type(env).__module__.startswith(wrappers.__name__):
        if type(env).__name__ not in _STATELESS.split():
            return False
        env = env.env
    return type(env) in (vector.SyncVectorEnv, vector.AsyncVectorEnv) and not _resets_twice(env)


def _resets_twice(env: Any) -> bool:
    """Without shared memory, a worker whose episode had ended spends a step even after `reset`."""
    return getattr(getattr(env, "unwrapped", env), "shared_memory", True) is False


def _final_info(info: Any) -> Any:
    if isinstance(info, list):
        return [each.get("final_info", each) for each in info]
    if (final := info.get("final_info")) is None:
        return None
    if isinstance(final, np.ndarray):
        return list(final)
    # A vector's RecordEpisodeStatistics writes beside "final_info", not in it.
    return {key: info[key] for key in ("episode", "_episode") if key in info} | dict(final)


def _in_dtype_of(space: Any, path: Path, value: Array) -> Array:
    """As a vector casts the other observations."""
    for key in path:
        space = space[key if hasattr(space, "keys") else int(key)]
    dtype = getattr(space, "dtype", None)
    return value if dtype is None or isinstance(value, Tensor) else value.astype(dtype)
