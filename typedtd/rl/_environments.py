"""gymnasium environments, seen as batches of tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.errors import Fault, ValidationError, brief, gather, mismatch
from .._base.libraries import library
from .._leaves import describe, is_mapping
from .._leaves.dense import to_tensor
from .._record import Record


class Transition(NamedTuple):
    """What one step of each environment gave. An observation is a tensor, or a dict of them."""

    obs: Any
    """What the action led to, even where the episode has ended."""
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    is_real: Tensor
    """False where the environment spent the step on a reset, and ignored the action."""
    start: Any
    """What to act on now."""
    is_new: Tensor
    """True where that is the first observation of an episode."""


class Environments:
    """A vector environment in any autoreset mode, or a single one as a vector of one."""

    def __init__(self, env: Any) -> None:
        gymnasium = library("gymnasium")
        if isinstance(env, gymnasium.Env):
            env = _Single(env)
        elif not isinstance(env, gymnasium.vector.VectorEnv):
            raise TypeError(f"expected a gymnasium environment, not {brief(env)}")
        self._env = env
        self._utils: Any = gymnasium.vector.utils
        self.count: int = env.num_envs
        self.action_space = env.single_action_space
        # The metadata may be a dict that other vector environments of the class write to as well.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        if mode is None:
            raise ValueError(f"{env} does not say when it resets: set metadata['autoreset_mode']")
        self._mode = gymnasium.vector.AutoresetMode(mode).name
        self._ended = torch.zeros(self.count, dtype=torch.bool, device="cpu")
        self._takes_tensors = False

    def reset(self, seed: int | None) -> Any:
        """Start an episode everywhere, and give the observation."""
        obs = self._env.reset(seed=seed)[0]
        self._ended = torch.zeros_like(self._ended)
        self._takes_tensors = isinstance(_first(obs), Tensor)
        return _taken({"obs": obs})["obs"]

    def step(self, action: Any) -> Transition:
        """Act, with a tensor or a record."""
        *results, info = self._env.step(self._convert_action(self.action_space, action))
        taken = _taken(dict(zip(_STEP[:-1], results, strict=True)))
        obs, reward, terminated, truncated = taken.values()
        ended = self._find_ends(terminated=terminated, truncated=truncated)
        start, is_real, is_new = obs, torch.ones_like(ended), ended
        if self._mode == "NEXT_STEP":
            is_real, is_new, self._ended = ~self._ended, self._ended, ended
        elif ended.any() and self._mode == "SAME_STEP":
            obs = _with_rows(obs, ended, self._read_final(info, ended))
        elif ended.any():
            start = self._env.reset(options={"reset_mask": ended.numpy().copy()})[0]
            start = _taken({"obs": start})["obs"]
        return Transition(obs, reward, terminated, truncated, is_real, start, is_new)

    def random_policy(self, seed: int, key: str) -> Callable[[Any], Any]:
        """A policy that draws from the action space, and leaves that space's generator alone."""
        space = self._utils.batch_space(copy.deepcopy(self.action_space), self.count)
        space.seed(seed)
        return lambda state: {key: _tensors(space.sample())}

    def _find_ends(self, **flags: Tensor) -> Tensor:
        faults = [
            Fault((name,), f"bool [{self.count}]", describe(flag))
            for name, flag in flags.items()
            if getattr(flag, "dtype", None) is not torch.bool or flag.shape != (self.count,)
        ]
        if faults:
            raise ValidationError(faults, _SUBJECT)
        return torch.logical_or(*flags.values()).cpu()

    def _read_final(self, info: Any, ended: Tensor) -> Any:
        if isinstance(info, list):  # one for each environment, as from DictInfoToList
            info = _finals_of(info)
        if "final_obs" not in info:
            fault = Fault(("info", "final_obs"), "an episode's last observation", "nothing")
            raise ValidationError([fault], _SUBJECT)
        final, space = info["final_obs"], self._env.single_observation_space
        if not (isinstance(final, np.ndarray) and final.dtype.kind == "O"):
            return _rows(_tensors(final), ended)
        items = list(final[ended.numpy()])
        out: Any = self._utils.create_empty_array(space, len(items))
        return _tensors(self._utils.concatenate(space, items, out))

    def _convert_action(self, space: Any, action: Any) -> Any:
        """An action in the form of its space."""
        parts = getattr(space, "spaces", None)
        if parts is None:
            if not isinstance(action, Tensor):
                raise mismatch(f"a tensor for the action space {space}", describe(action))
            return action.clone() if self._takes_tensors else action.numpy(force=True).copy()
        if not isinstance(action, Record):
            raise mismatch(f"a nested record for the action space {space}", describe(action))
        record: Any = action
        if is_mapping(parts):
            return {
                key: self._convert_action(part, record._find((key,))) for key, part in parts.items()
            }
        return tuple(
            [self._convert_action(part, record._find((str(n),))) for n, part in enumerate(parts)]
        )


class _Single:
    """Unlike gymnasium's vector environments, it casts nothing, and so hides no wrong dtype."""

    num_envs = 1
    autoreset_mode = "Disabled"

    def __init__(self, env: Any) -> None:
        self._env, self.single_action_space = env, env.action_space

    @property
    def unwrapped(self) -> _Single:
        return self

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        obs, info = _results(self._env.reset(seed=seed), "reset", ("obs", "info"))
        return _batched(self._env.observation_space, obs), info

    def step(self, action: Any) -> Any:
        obs, *scalars, info = _results(self._env.step(_rows(action, 0)), "step", _STEP)
        batched = [_batched(None, scalar) for scalar in scalars]
        return _batched(self._env.observation_space, obs), *batched, info


_SUBJECT = "what the environment gave"
_STEP = ("obs", "reward", "terminated", "truncated", "info")


def _results(value: Any, method: str, names: tuple[str, ...]) -> Any:
    """Environments written for gym give fewer."""
    if not isinstance(value, (tuple, list)) or len(value) != len(names):
        found = f"{len(value)} values" if isinstance(value, (tuple, list)) else describe(value)
        raise ValidationError([Fault((method,), f"({', '.join(names)})", found)], _SUBJECT)
    return value


def _finals_of(infos: list[Any]) -> dict[str, Any]:
    finals = np.empty(len(infos), object)
    for at, info in enumerate(infos):
        finals[at] = info.get("final_obs")
    return {"final_obs": finals} if any(["final_obs" in info for info in infos]) else {}


def _batched(space: Any, value: Any) -> Any:
    parts: Any = getattr(space, "spaces", ())
    if is_mapping(value):
        parts = parts if is_mapping(parts) else {}
        return {key: _batched(parts.get(key), item) for key, item in value.items()}
    if isinstance(value, (tuple, list)) and parts and len(value) == len(parts):
        return tuple(map(_batched, parts, value))
    if type(value) is int and space is not None:  # which has no dtype of its own
        return np.array([value], space.dtype)
    return value[None] if isinstance(value, Tensor) else np.asarray(value)[None]


def _taken(values: dict[str, Any]) -> dict[str, Any]:
    return gather(values.items(), lambda _, value: _tensors(value), _SUBJECT)


def _tensors(value: Any) -> Any:
    """Copies, as an environment may write its next observation into the same array."""
    if isinstance(value, tuple):
        value = {str(at): item for at, item in enumerate(value)}
    if is_mapping(value):
        return _taken(dict(value))
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        return (value if isinstance(value, Tensor) else to_tensor(value)).clone()
    with torch.device("cpu"):  # whatever torch's default is
        return to_tensor(value).clone()


def _first(value: Any) -> Any:
    if isinstance(value, (Mapping, tuple)):
        return _first(next(iter(value.values() if is_mapping(value) else value), None))
    return value


def _rows(value: Any, index: Any) -> Any:
    if is_mapping(value):
        return {key: _rows(item, index) for key, item in value.items()}
    return tuple([_rows(item, index) for item in value]) if type(value) is tuple else value[index]


def _with_rows(value: Any, mask: Tensor, rows: Any) -> Any:
    if is_mapping(value):
        return {key: _with_rows(item, mask, rows[key]) for key, item in value.items()}
    return value.index_put((mask,), rows.to(value))
