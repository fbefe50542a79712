"""Running a policy in environments, and keeping the steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .._errors import Fault, ValidationError, brief, gather
from .._keys import NestedKey, nest, to_path
from .._leaves import MetaData
from .._record import Core, TensorCollection, TensorDict, cat
from .._record.core import Device, entries_of, to_device
from .._schema import RecordSpec, Schema, Scope, TensorSpec
from .._schema.spec import STRICT
from ._environments import Environments, Transition
from ._episodes import FLAGS, NEXT, TRAJECTORY
from ._primer import Primer
from ._trajectories import declared_part

_Step = TypeVar("_Step", bound=TensorCollection)


class Collector(Generic[_Step]):
    """Collects steps from a gymnasium environment: a vector one in any autoreset mode, or one.

    A step has the state that the policy was given, what the policy returned, a trajectory id, and
    under "next" the observation and "reward", and each of "terminated", "truncated" and "done"
    that its class declares. Rewards take their field's dtype, and nothing else is converted.

    Args:
        env: The environment.
        policy: Takes the state, with a row for each environment, and returns the action; or a
            record or mapping with "action" and other fields of the step. What it gives under
            "next" is part of the next state. It runs without gradients.
        step: The class of the steps.
        state: The class of what the policy takes. By default its `input_type`, or a plain record.
        primer: Adds to the first state of each episode.
        metadata: Values for the step's other fields, such as those that the batch shares.
        seed: For the first reset.
        device: Where the state and the steps are.
        obs_key: The name of the observation.
        trajectory_key: Where the ids go; None if the class has none.
    """

    def __init__(
        self,
        env: Any,
        policy: Callable[[Any], Tensor | TensorCollection | Mapping[Any, Any]],
        step: type[_Step],
        *,
        state: type[TensorCollection] | None = None,
        primer: Primer | None = None,
        metadata: Mapping[str, Any] | None = None,
        seed: int | None = None,
        device: Device | None = None,
        obs_key: str = "obs",
        trajectory_key: NestedKey | None = TRAJECTORY,
    ) -> None:
        if not (isinstance(step, type) and issubclass(step, TensorCollection)):
            raise TypeError(f"expected the class of the steps, not {brief(step)}")
        self.policy: Callable[[Any], Tensor | TensorCollection | Mapping[Any, Any]] = policy
        """It may be replaced between calls."""
        self.episode_returns: list[float] = []
        """The undiscounted return of each episode that ended during the last `collect`."""
        self._envs, self._class, self._state_class = Environments(env), step, state
        self._primer, self._metadata, self._seed = primer, dict(metadata or {}), seed
        self._device = None if device is None else to_device(device)
        self._obs_key, self._trajectory_key = obs_key, trajectory_key
        self._declare(step._schema)
        self._batch = (self._envs.count,)
        self._state: Any = None
        """None when the environments need a reset."""
        self._ids = torch.arange(-self._envs.count, 0)
        self._totals = torch.zeros(self._batch, dtype=torch.float64)
        self._steps: list[Any] = []
        self._are_real: list[Tensor] = []
        self._finished: list[float] = []

    def _declare(self, schema: Schema | None) -> None:
        form = _outcome_form(schema, self._obs_key, self._trajectory_key)
        self._flags, self._reward_dtype = form

    def collect(self, steps: int) -> _Step:
        """Step every environment so many times, and go on from there in the next call.

        The result has one batch dimension: the first environment's steps in order, then the
        second's. A step that an environment spent on a reset is left out, so in gymnasium's default
        mode there are fewer than `steps` for each. If this raises, the steps so far are kept for
        the next call; if the fault came after an action was taken, that call starts new episodes.
        """
        if type(steps) is not int or steps < 1:
            raise ValueError(f"steps is a number from 1 up, not {steps!r}")
        with torch.no_grad():
            for _ in range(steps):
                self._advance()
        made, are_real = self._steps, torch.stack(self._are_real)
        self.episode_returns = self._finished
        self._steps, self._are_real, self._finished = [], [], []
        order = torch.arange(are_real.numel()).view(are_real.shape).T[are_real.T]
        return cat(made)._rows_at(order)  # type: ignore[no-any-return]

    def _advance(self) -> None:
        if self._state is None:
            obs = self._envs.reset(self._seed)
            self._seed = None
            self._start({self._obs_key: obs}, torch.ones(self._batch, dtype=torch.bool))
        state, decision = self._state, self._decide()
        carried = entries_of(decision.pop(NEXT, {}))
        self._state = None  # until the step has been kept
        transition = self._envs.step(decision["action"])
        values = [*self._metadata.items(), *(state._copy()._data | decision).items()]
        values.append((NEXT, carried | self._outcome(transition)))
        if self._trajectory_key is not None:
            values.append((self._trajectory_key, self._ids))
        step = self._class._adopt(nest(values), self._batch, STRICT)
        self._steps.append(step if self._device is None else step._moved(self._device))
        self._are_real.append(transition.is_real)
        self._count(transition)
        following = state._replaced(state._merging(carried, typed_too=True))._data
        self._start(following | {self._obs_key: transition.start}, transition.is_new)

    def _start(self, entries: dict[str, Any], is_new: Tensor) -> None:
        """Make the state, in which these rows begin an episode."""
        state = TensorDict(entries, self._batch, self._device)
        if count := int(is_new.sum()):
            ids = self._ids.max() + 1 + torch.arange(count)
            self._ids = self._ids.masked_scatter(is_new, ids)
            self._totals[is_new] = 0
            state = state if self._primer is None else self._primer(state, is_new)
        self._state = state

    def _decide(self) -> dict[str, Any]:
        """What the policy gives, checked before an environment sees it."""
        cls = self._state_class or getattr(self.policy, "input_type", None)
        state = self._state._copy()
        if cls is not None:
            shared = self._metadata.items() if cls._schema else ()
            state._data |= {key: state._infer(_shared(value), self._batch) for key, value in shared}
            state = declared_part(state, cls)
        result = self.policy(state)
        if not isinstance(result, (Tensor, Core, Mapping)):
            raise TypeError(f"a policy gives a tensor, a record or a mapping, not {brief(result)}")
        if isinstance(result, Core):
            result = result._copy(plain=True)
        given = {"action": result} if isinstance(result, Tensor) else entries_of(result)
        schema, scope = self._class._schema, Scope(self._batch)

        def take(key: str, value: Any) -> Any:
            if schema is None:
                return TensorDict._infer(value, self._batch)
            if key not in schema.fields:
                raise schema.unknown(key)
            return schema.take(key, value, scope)

        given = given if schema is None else schema.stored(given)
        carried = {NEXT: given.pop(NEXT)} if NEXT in given else {}
        absent = [] if "action" in given else [Fault(("action",), "the action", "nothing")]
        return gather(given.items(), take, "what the policy gave", absent) | carried

    def _outcome(self, transition: Transition) -> dict[str, Any]:
        flags = {"terminated": transition.terminated, "truncated": transition.truncated}
        flags["done"] = transition.terminated | transition.truncated
        outcome = {
            self._obs_key: transition.obs,
            "reward": transition.reward.to(self._reward_dtype),
        }
        return outcome | {name: flags[name] for name in self._flags}

    def _count(self, transition: Transition) -> None:
        if transition.reward.shape == self._batch:
            self._totals += transition.reward.cpu()
            ended = (transition.terminated | transition.truncated).cpu()
            self._finished += self._totals[ended].tolist()


def _shared(value: Any) -> Any:
    return value if isinstance(value, (Tensor, Core, MetaData)) else MetaData(value)


def _outcome_form(
    schema: Schema | None, obs_key: str, trajectory_key: NestedKey | None
) -> tuple[list[str], torch.dtype]:
    """The flags that a class takes, and the dtype of its rewards."""
    inner = None
    if schema is not None:
        needed = {obs_key: "Or pass obs_key=", "action": "", NEXT: ""}
        if trajectory_key is not None:
            hint = (
                "They keep the environments' steps apart. To go without, pass trajectory_key=None"
            )
            needed[to_path(trajectory_key)[0]] = hint
        faults = [
            Fault((key,), "a field that the collector fills", "none", hint)
            for key, hint in needed.items()
            if key not in schema.fields
        ]
        if faults:
            raise ValidationError(faults, schema.name)
        spec = schema.fields[NEXT].spec
        inner = spec.cls._schema if isinstance(spec, RecordSpec) else None
    if inner is None:
        return ["terminated", "truncated"], torch.get_default_dtype()
    reward = inner.fields["reward"].spec if "reward" in inner.fields else None
    dtype = reward.made_dtype() if isinstance(reward, TensorSpec) else torch.get_default_dtype()
    flags = [flag for flag in FLAGS if flag in inner.fields]
    return flags, dtype if dtype.is_floating_point else torch.get_default_dtype()
