"""PettingZoo's parallel environments: one, or a list of them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...._base.errors import Fault, ValidationError
from ...._base.keys import Path
from ...._base.libraries import library
from ...._leaves import describe
from ..._steps.episodes import FLAGS, NEXT
from ..layout import Layout
from ..values import Array, Values, as_tensor, copied, joined, misgiven
from .gymnasium import STEP, results
from .info import InfoFields
from .members import as_row, member, sampler, to_numpy
from .protocol import Environments, Transition


class _Group(NamedTuple):
    """Some agents whose values lie at one path: along a dimension, or one agent's without."""

    path: Path
    agents: list[Any]
    is_stacked: bool

    def shaped(self, rows: Array) -> Array:
        """From a row for each environment and agent."""
        return rows.reshape(-1, len(self.agents), *rows.shape[1:]) if self.is_stacked else rows


class _Game:
    """One environment, and the last that each agent saw while it took part."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.spaces = {agent: env.observation_space(agent) for agent in env.possible_agents}
        self.live: list[Any] = []
        self.obs: dict[Any, Values] = {}
        self.info: dict[Any, Any] = {}
        self.flags: dict[str, dict[Any, Any]] = {}

    def reset(self, seed: int | None) -> None:
        obs, info = results(self.env.reset(seed=seed), "reset", ("obs", "info"))
        self.live, self.flags = list(self.env.agents), {"terminated": {}, "truncated": {}}
        blank = library("gymnasium.vector.utils").create_empty_array
        absent = [agent for agent in self.spaces if agent not in self.live]
        self.obs = {agent: copied(blank(self.spaces[agent], 1), ()) for agent in absent}
        self.obs |= self._rows(obs, self.live)
        self.info = {agent: info.get(agent) for agent in self.live}

    def step(self, actions: dict[Any, Any]) -> dict[str, dict[Any, Any]]:
        """The outcome by field and agent. The flags of an agent that has left stay set."""
        obs, reward, terminated, truncated, info = results(self.env.step(actions), "step", STEP)
        for name, given in (("terminated", terminated), ("truncated", truncated)):
            self.flags[name] = self.flags[name] | {a: bool(given.get(a, False)) for a in actions}
        left = [a for a in actions if self.flags["terminated"][a] or self.flags["truncated"][a]]
        self.live = [agent for agent in self.env.agents if agent not in left]
        seen = self.obs | self._rows(obs, list(dict.fromkeys([*actions, *self.live])))
        self.obs = self.obs | {agent: seen[agent] for agent in self.live}
        self.info = self.info | {agent: info.get(agent) for agent in self.live}
        done = {
            a: flag or self.flags["truncated"][a] for a, flag in self.flags["terminated"].items()
        }
        rewards = {agent: reward[agent] for agent in actions if agent in reward}
        return {"obs": seen, "reward": rewards, "info": info, "done": done, **self.flags}

    def _rows(self, obs: Any, agents: list[Any]) -> dict[Any, Values]:
        for agent in agents:
            if agent not in obs or agent not in self.spaces:
                expected = "an observation, from one of possible_agents"
                raise misgiven(("obs", str(agent)), expected, "none")
        return {agent: as_row(self.spaces[agent], obs[agent], ()) for agent in agents}


class ParallelAgents(Environments):
    """The class of the steps says where each agent's values go."""

    def __init__(self, env: Any, layout: Layout) -> None:
        super().__init__(env, layout)
        envs = list(env) if isinstance(env, (list, tuple)) else [env]
        self._agents = list(envs[0].possible_agents)
        if any([list(each.possible_agents) != self._agents for each in envs]):
            raise ValueError("the environments of a list need the same possible_agents")
        if len({id(each) for each in envs}) < len(envs):
            raise ValueError("the list has one environment several times: make each anew")
        self.count, self._games = len(envs), [_Game(each) for each in envs]
        self._spaces = {agent: envs[0].action_space(agent) for agent in self._agents}
        self._homes = self._grouped(self._home_of)
        fields: list[Path] = [(layout.obs_key,), ("action",), ("mask",)]
        fields += [(NEXT, name) for name in (layout.obs_key, "reward", *FLAGS)]
        self._groups = {field: self._grouped(partial(self._place_of, field)) for field in fields}
        self.observations = [group.path for group in self._groups[layout.obs_key,]]
        self.actions = [group.path for group in self._groups["action",]]
        self._infos = {
            side: [InfoFields(layout, side + home.path) for home in self._homes]
            for side in [(), (NEXT,)]
        }
        self._flags = [*FLAGS[:2], *FLAGS[2:] * (layout.schema is not None)]

    @staticmethod
    def takes(env: Any) -> bool:
        if (pettingzoo := sys.modules.get("pettingzoo")) is None:
            return False
        envs = env if isinstance(env, (list, tuple)) and env else [env]
        if any([isinstance(each, pettingzoo.AECEnv) for each in envs]):
            raise TypeError("its agents take turns: make the environment with parallel_env()")
        return all([isinstance(each, pettingzoo.ParallelEnv) for each in envs])

    def _grouped(self, place_of: Callable[[Any], tuple[Path, bool]]) -> list[_Group]:
        groups: dict[Path, _Group] = {}
        for agent in self._agents:
            path, is_stacked = place_of(agent)
            groups.setdefault(path, _Group(path, [], is_stacked)).agents.append(agent)
        return list(groups.values())

    def _home_of(self, agent: Any) -> tuple[Path, bool]:
        """The record that has an agent's fields, and whether it has other agents' too."""
        name = str(agent)
        if self.layout.schema is None:
            forms = [
                [(path, array.shape, array.dtype) for path, array in self._blank(each).items()]
                for each in (agent, *self._agents)
            ]
            return ((), True) if forms.count(forms[0]) == len(forms) else ((name,), False)
        for key in (name, name.rpartition("_")[0], "agents"):
            if (field := self.layout.field((key,))) and field.spec.kind == "record":
                return (key,), key != name
        return (), True

    def _blank(self, agent: Any) -> Values:
        blank = library("gymnasium.vector.utils").create_empty_array
        spaces = (self._games[0].spaces[agent], self._spaces[agent])
        return copied(tuple([blank(space, 1) for space in spaces]), ())

    def _place_of(self, field: Path, agent: Any) -> tuple[Path, bool]:
        """Where an agent's value goes in the state, or under "next"."""
        home, is_stacked = self._home_of(agent)
        if self.layout.field((*field, str(agent))):
            return (field[-1], str(agent)), False
        return (*home, field[-1]), is_stacked

    def _is_shared(self, path: Path) -> bool:
        """Whether the class has one value there for the whole environment."""
        shape = getattr(self.layout.spec(path), "shape", None)
        return shape == () or (shape == (1,) and len(self._agents) > 1)

    def reset(self, seed: int | None) -> Values:
        for at, game in enumerate(self._games):
            game.reset(None if seed is None else seed + at)
        return self._state()

    def step(self, decision: Values, state: Values) -> Transition:
        acted = [game.live for game in self._games]
        actions = self._actions(decision)
        given = [game.step(action) for game, action in zip(self._games, actions, strict=True)]
        outcome = self._observations((NEXT,), [each["obs"] for each in given])
        outcome |= self._read_info((NEXT,), [each["info"] for each in given], acted)
        for name in ("reward", *self._flags):
            for group in self._groups[NEXT, name]:
                outcome[group.path] = _scalars(group, [each[name] for each in given], name)
        ended = np.array([not game.live for game in self._games])
        is_cut = [any(map(e["truncated"].get, own)) for e, own in zip(given, acted, strict=True)]
        for name, flag in zip(
            FLAGS, (ended & ~np.array(is_cut), ended & is_cut, ended), strict=True
        ):
            is_free = (name,) not in outcome and self.layout.spec((NEXT, name)) is not None
            if is_free or self._is_shared((NEXT, name)):
                outcome[name,] = flag
        for game in self._games:
            if not game.live:
                game.reset(None)
        everyone = _Group((), self._agents, True)
        reward = _scalars(everyone, [each["reward"] for each in given], "reward")
        return Transition(outcome, reward, ended, self._state(), ended)

    def _actions(self, decision: Values) -> list[dict[Any, Any]]:
        arrays: dict[int, Array] = {}

        def row(place: tuple[int, ...], action: Tensor) -> Array:
            if id(action) not in arrays:
                if len(place) > 1 and action.shape[1:2] != (len(group.agents),):
                    expected = f"a dimension for {len(group.agents)} agents"
                    fault = Fault(group.path, expected, describe(action))
                    raise ValidationError([fault], "what the policy gave")
                arrays[id(action)] = to_numpy(action)
            return arrays[id(action)][place]

        actions: list[dict[Any, Any]] = [dict.fromkeys(game.live) for game in self._games]
        for group in self._groups["action",]:
            for number, agent in enumerate(group.agents):
                for at, own in enumerate(actions):
                    if agent in own:
                        pick = partial(row, (at, number) if group.is_stacked else (at,))
                        space = self._spaces[agent]
                        own[agent] = member(space, decision, group.path, self.layout, pick)
        return actions

    def _state(self) -> Values:
        live = [game.live for game in self._games]
        state = self._observations((), [game.obs for game in self._games])
        state |= self._read_info((), [game.info for game in self._games], live)
        for group in self._groups["mask",]:
            mask = group.shaped(_marks(group, live))
            is_whole = group.path == ("mask",) and self._is_shared(group.path)
            if self.layout.admits(group.path) and not is_whole:
                state[group.path] = mask
            elif not mask.all():
                hint = f"Declare {'.'.join(group.path)}, with a boolean for each agent"
                raise misgiven(("agents",), "all agents in every step", "fewer", hint)
        return state

    def _observations(self, side: Path, seen: list[dict[Any, Values]]) -> Values:
        values: Values = {}
        for group in self._groups[(*side, self.layout.obs_key)]:
            rows = [each[agent] for each in seen for agent in group.agents]
            try:
                columns = {path: joined([row[path] for row in rows]) for path in rows[0]}
            except (ValueError, RuntimeError, KeyError):
                hint = "Declare a nested record for each agent, or for each kind of agent"
                expected = f"observations of one shape from {', '.join(map(str, group.agents))}"
                raise misgiven(group.path, expected, "several shapes", hint) from None
            values |= {group.path + path: group.shaped(rows) for path, rows in columns.items()}
        return values

    def _read_info(self, side: Path, infos: list[Any], live: list[list[Any]]) -> Values:
        values: Values = {}
        for home, fields in zip(self._homes, self._infos[side], strict=True):
            rows = [info.get(agent) for info in infos for agent in home.agents]
            read = fields.read(rows, _marks(home, live))
            values |= {home.path + path: home.shaped(value) for path, value in read.items()}
        return values

    def is_spare(self, path: Path) -> bool:
        places = zip(self._homes, self._infos[()], strict=True)
        return path[-1] in FLAGS or any([own.has(path[len(home.path) :]) for home, own in places])

    def random_policy(self, seed: int) -> Callable[[Any], Any]:
        draws = [
            (
                group,
                sampler(self._spaces[group.agents[0]], self.count * len(group.agents), seed + n),
            )
            for n, group in enumerate(self._groups["action",])
        ]
        return lambda _: {
            path: as_tensor(group.shaped(rows))
            for group, draw in draws
            for path, rows in copied(draw(), group.path).items()
        }


def _marks(group: _Group, live: list[list[Any]]) -> Array:
    return np.array([agent in own for own in live for agent in group.agents])


def _scalars(group: _Group, given: list[dict[Any, Any]], name: str) -> Array:
    blank = 0.0 if name == "reward" else False
    return group.shaped(np.array([own.get(a, blank) for own in given for a in group.agents]))
