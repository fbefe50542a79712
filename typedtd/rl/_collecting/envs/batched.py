"""Environments that take and give batches of tensors, and reset themselves: Isaac Lab's, Brax's."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from ...._leaves import describe
from ..values import Array, Values, copied, misgiven, nested
from .gymnasium import STEP, Vector, autoreset_mode, results


class BatchedTensors(Vector):
    """Their tensors stay on their device, and no step reads one.

    `step` gives gymnasium's five values, or `(obs, reward, done, info)`.
    """

    hides_ends = True

    @staticmethod
    def takes(env: Any) -> bool:
        return not Vector.takes(env) and _count(env) is not None and hasattr(env, "step")

    def _describe(self) -> None:
        self.count, self._mode = _count(self.env), autoreset_mode(self.env) or "SAME_STEP"
        self._action_space = getattr(getattr(self.env, "unwrapped", 0), "single_action_space", None)

    def _reset(self, **options: Any) -> tuple[Values, Any]:
        env, seed = self.env, options.pop("seed", None)
        start = getattr(env, "reset", None) or env.get_observations  # as in rsl-rl
        if seed is not None and {"seed", "kwargs"} & inspect.signature(start).parameters.keys():
            options["seed"] = seed
        elif seed is not None and callable(getattr(env, "seed", None)):
            env.seed(seed)
        given = start(**options)
        obs, info = given if isinstance(given, tuple) and len(given) == 2 else (given, {})
        values = copied(obs, self._obs)
        for path, value in values.items():
            if not isinstance(value, Tensor):
                hint = "For NumPy's arrays, make it a gymnasium.vector.VectorEnv"
                raise misgiven(path, "tensors, as it has num_envs", describe(value), hint)
        return values, info

    def _step(self, decision: Values) -> tuple[Values, Values, Array, Any]:
        (key,) = self.layout.stored(("action",))
        if (action := decision.get((key,))) is None:
            action = nested({p[1:]: v.clone() for p, v in decision.items() if p[0] == key})
        given = self.env.step(action.clone() if isinstance(action, Tensor) else action)
        if isinstance(given, (tuple, list)) and len(given) == 4:
            given = _with_flags(*given)
        obs, reward, terminated, truncated, info = results(given, "step", STEP)
        scalars = copied(reward, ("reward",))
        scalars["terminated",], scalars["truncated",] = _as_flag(terminated), _as_flag(truncated)
        return copied(obs, self._obs), scalars, self._ends(scalars), info

    def random_policy(self, seed: int) -> Any:
        if self._action_space is None:
            raise TypeError(f"{type(self.env).__name__} has no single_action_space to draw from")
        return super().random_policy(seed)


def _count(env: Any) -> Any:
    return getattr(env, "num_envs", None) or getattr(getattr(env, "unwrapped", 0), "num_envs", None)


def _with_flags(obs: Any, reward: Any, done: Any, info: Any) -> tuple[Any, ...]:
    done = done.bool()
    for key in ("time_outs", "truncation", "TimeLimit.truncated"):
        if key in info:
            truncated = done & info[key].bool()
            return obs, reward, done & ~truncated, truncated, info
    return obs, reward, done, torch.zeros_like(done), info


def _as_flag(given: Any) -> Tensor:
    """A copy. Some simulators give numbers."""
    flag = given if isinstance(given, Tensor) else torch.as_tensor(given)
    return flag.clone() if flag.dtype is torch.bool else flag.bool()
