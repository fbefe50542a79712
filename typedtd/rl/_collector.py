"""Running a policy in environments, to keep the steps or to check them."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._api.collection import TensorCollection, TensorDict
from .._api.typed import TypedTensorDict
from .._base.dtypes import dtype_name
from .._base.errors import Fault, ValidationError, brief, gather, mismatch
from .._base.keys import NestedKey, nest, to_path
from .._leaves import Leaf, MetaData, describe
from .._record import Device, Record, as_tree, cat, entries_of, to_device
from .._schema import (
    RecordSpec,
    Schema,
    Scope,
    TensorSpec,
    ValidationOptions,
    nested_schema,
    spec_of,
)
from .._schema.spec import STRICT
from ._environments import Environments, Transition
from ._episodes import FLAGS, NEXT, TRAJECTORY, counted, id_limit
from ._primer import Primer
from ._spaces import step_class
from ._trajectories import declared_part

_Step = TypeVar("_Step", bound=TensorCollection)
_DECISION = "what the policy gave"


class Collector(Generic[_Step]):
    """Collects steps from a gymnasium environment: a vector one in any autoreset mode, or one.

    A step has the state that the policy was given, what the policy returned, a trajectory id, and
    under "next" the observation and "reward", and each of "terminated", "truncated" and "done"
    that its class declares. Rewards take their field's floating dtype, and they and the flags
    its shape, "" or "1". Ids take their field's dtype. Nothing else is converted.

    Args:
        env: The environment.
        policy: Takes the state, with a row for each environment, and returns the action; or a
            record or mapping with "action" and other fields of the step. What it gives under
            "next" is part of the next state. It runs without gradients, on a copy of the state.
        step: The class of the steps.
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
        self._envs, self._class, self._state_class = Environments(env), step, state
        self._primer, self._metadata, self._seed = primer, dict(metadata or {}), seed
        self._device = None if device is None else to_device(device)
        self._obs_key, self._trajectory_key = obs_key, trajectory_key
        self._declare(step._schema)
        self._batch = (self._envs.count,)
        self._state: Any = None
        """None when the environments need a reset."""
        self._ids_owner: int | None = None
        """The process that the ids were drawn in; None if they were given."""
        self._count_from(first_id)
        self._totals = torch.zeros(self._batch, dtype=torch.float64, device="cpu")
        self._steps: list[Any] = []
        self._are_real: list[Tensor] = []
        self._finished: list[Any] = []

    def _count_from(self, first_id: int | None) -> None:
        if first_id is None:
            limit = min(id_limit(self._form.id_dtype), id_limit(torch.float64))  # as in JSON
            first_id = limit // 4 + secrets.randbelow(limit // 4 + 1)
            self._ids_owner = os.getpid()
        self._ids = torch.arange(first_id - self._envs.count, first_id, device="cpu")

    def _declare(self, schema: Schema | None) -> None:
        self._form = _form_of(schema, self._obs_key, self._trajectory_key)

    def collect(self, steps: int) -> _Step:
        """Step every environment so many times, and go on from there in the next call.

        The result has one batch dimension: the first environment's steps in order, then the
        second's. A step that an environment spent on a reset is left out, so in gymnasium's default
        mode there are fewer than `steps` for each. If this raises, the steps so far are kept for
        the next call; if the fault came after an action was taken, that call starts new episodes.
        Only steps that cannot be joined, as when some lack an optional field, are dropped.
        """
        steps = counted("steps", steps)
        if self._ids_owner not in (None, os.getpid()):  # this is a fork
            self._count_from(None)
        with torch.no_grad():
            for _ in range(steps):
                self._advance()
        made, are_real = self._steps, torch.stack(self._are_real)
        self.episode_returns = self._finished
        self._steps, self._are_real, self._finished = [], [], []
        order = torch.arange(are_real.numel(), device="cpu").view(are_real.shape).T[are_real.T]
        return cat(made)._take_rows(order)  # type: ignore[no-any-return]

    def _advance(self) -> None:
        if self._state is None:
            obs = self._envs.reset(self._seed)
            self._seed = None
            self._start({self._obs_key: obs}, torch.ones_like(self._ids, dtype=torch.bool))
        state, (decision, carried) = self._state, self._decide()
        self._state = None  # until the step has been kept
        transition = self._envs.step(decision[self._form.action])
        given = self._metadata
        if self._class._schema is None:
            given = {key: _shared(value) for key, value in given.items()}
        given = (
            self._rename_to_stored(given) | self._rename_to_stored(state._copy()._data) | decision
        )
        values: list[tuple[NestedKey, Any]] = [*given.items()]
        values.append((self._form.next, carried | self._read_outcome(transition)))
        if self._trajectory_key is not None:
            values.append((self._trajectory_key, self._ids.to(self._form.id_dtype)))
        step = self._class._adopt(nest(values), self._batch, STRICT)
        self._steps.append(step if self._device is None else step._move_tensors(self._device))
        self._are_real.append(transition.is_real)
        self._count(transition)
        if self._primer is not None:
            carried = self._primer._class._schema.stored(carried)
        following = state._copy_replacing(state._make_patches(carried, typed_too=True))._data
        self._start(following | {self._obs_key: transition.start}, transition.is_new)

    def _start(self, entries: dict[str, Any], is_new: Tensor) -> None:
        """Make the state, in which these rows begin an episode."""
        state = TensorDict(entries, self._batch, self._device)
        if count := int(is_new.sum()):
            ids = self._ids.max() + 1 + torch.arange(count, device="cpu")
            if int(ids[-1]) >= id_limit(dtype := self._form.id_dtype):
                expected, hint = f"an id that {dtype_name(dtype)} holds", "Declare the ids int64"
                raise mismatch(expected, f"{int(ids[-1]):,}", hint)
            self._ids = self._ids.masked_scatter(is_new, ids)
            self._totals[is_new] = 0
            state = state if self._primer is None else self._primer(state, is_new)
        self._state = state

    def _decide(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Copies of what the policy gives for this step and for the next state, checked."""
        result = self.policy(self._copy_state())
        if not isinstance(result, (Tensor, Record, Mapping)):
            raise TypeError(f"a policy gives a tensor, a record or a mapping, not {brief(result)}")
        if isinstance(result, Record):
            result = result._copy(plain=True)
        given = {"action": result} if isinstance(result, Tensor) else entries_of(result)
        given, form = self._rename_to_stored(given), self._form
        carried = entries_of(given.pop(form.next, {}))

        def take(key: str, value: Any) -> Any:
            if key == form.next:
                return gather(_set(value), partial(self._take, form.schema, Scope(self._batch)))
            entry = self._take(self._class._schema, scope, key, value)
            if key != form.action and not _keeps(entry, state.get(key)):
                hint = f"To carry it to the next step, give it under {(NEXT, key)}"
                raise mismatch("the state as the policy was given it", "other values", hint)
            return entry

        state, scope = self._rename_to_stored(self._state._data), Scope(self._batch)
        absent = [Fault((form.action,), "the action", "nothing")] * (given.get(form.action) is None)
        decision = gather([*_set(given), (form.next, carried)], take, _DECISION, absent)
        return decision, decision.pop(form.next)

    def _copy_state(self) -> Any:
        """A copy of the state, as the steps hold the same tensors and a policy may write to it."""
        cls = self._state_class or getattr(self.policy, "input_type", None)
        state = self._state._map(Tensor.clone)
        if cls is None:
            return state
        shared = self._metadata.items() if cls._schema else ()
        state._data |= {key: state._infer(_shared(value), self._batch) for key, value in shared}
        state = declared_part(state, cls)
        # A module with keys writes its outputs to its input, whose class does not declare them.
        return state._copy(plain=True) if hasattr(self.policy, "out_keys") else state

    def _take(self, schema: Schema | None, scope: Scope, key: str, value: Any) -> Any:
        if schema is None:
            entry = TensorDict._infer(value, self._batch)
        elif (stored := schema.aliases.get(key, key)) in schema.fields:
            entry = schema.take(stored, value, scope)
        elif hasattr(self.policy, "select_out_keys"):
            hint = f"{schema.suggest(key)}. Declare it, or leave it out with select_out_keys()"
            raise mismatch(f"a field of {schema.name}", "an unknown key", hint)
        else:
            raise schema.unknown(key)
        # The policy may write its next result into the same tensors.
        return entry.clone() if isinstance(entry, Tensor) else entry._map(Tensor.clone)

    def _rename_to_stored(self, values: Mapping[str, Any]) -> dict[str, Any]:
        schema = self._class._schema
        return dict(values) if schema is None else schema.stored(values)

    def _read_outcome(self, transition: Transition) -> dict[str, Any]:
        form = self._form
        if transition.reward.is_complex():
            fault = Fault(("reward",), "real numbers", describe(transition.reward))
            raise ValidationError([fault], "what the environment gave")
        scalars = {
            "reward": transition.reward.to(form.reward_dtype),
            "terminated": transition.terminated,
            "truncated": transition.truncated,
            "done": transition.terminated | transition.truncated,
        }
        outcome = {self._obs_key: transition.obs}
        for name in ("reward", *form.flags):
            is_column = name in form.columns and scalars[name].ndim == 1
            outcome[name] = scalars[name][:, None] if is_column else scalars[name]
        return outcome

    def _count(self, transition: Transition) -> None:
        reward = transition.reward.cpu()
        if reward.shape[1:] == (1,):
            reward = reward[:, 0]
        if self._totals.shape != reward.shape:  # only now is it known
            self._totals = torch.zeros_like(reward, dtype=torch.float64)
        self._totals += reward
        ended = (transition.terminated | transition.truncated).cpu()
        self._finished += self._totals[ended].tolist()


def _shared(value: Any) -> Any:
    return value if isinstance(value, (Tensor, Leaf)) else MetaData(value)


def _set(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """None leaves an optional field unset."""
    return [(key, value) for key, value in values.items() if value is not None]


def _keeps(entry: Any, held: Any) -> bool:
    """Whether an entry has the values of the state's, wherever both have a tensor."""
    if isinstance(entry, Record) and isinstance(held, Record):
        return all([_keeps(item, held._data.get(key)) for key, item in entry._data.items()])
    if not (isinstance(entry, Tensor) and isinstance(held, Tensor)):
        return True
    if (entry.dtype, entry.shape) != (held.dtype, held.shape):
        return False
    entry = entry.to(held.device)
    return entry.equal(held) or bool(((entry == held) | (entry.isnan() & held.isnan())).all())


class _StepForm(NamedTuple):
    """How a class holds what the collector fills."""

    action: str
    next: str
    schema: Schema | None
    """That of the record at `next`."""
    flags: list[str]
    columns: list[str]
    """Those of the reward and the flags that have a last dimension of 1, as in TorchRL."""
    reward_dtype: torch.dtype
    id_dtype: torch.dtype


def _id_dtype(schema: Schema | None, key: NestedKey | None) -> torch.dtype:
    spec = None
    for part in () if key is None else to_path(key):
        schema = nested_schema(spec := spec_of(schema, part))
    if isinstance(spec, TensorSpec) and not spec.admits_dtype(torch.int64):
        return spec.made_dtype()
    return torch.int64


def _form_of(schema: Schema | None, obs_key: str, trajectory_key: NestedKey | None) -> _StepForm:
    action, following, inner = "action", NEXT, None
    if schema is not None:
        needed = {obs_key: "Or pass obs_key=", action: "", following: ""}
        if trajectory_key is not None:
            hint = (
                "They keep the environments' steps apart. To go without, pass trajectory_key=None"
            )
            needed[to_path(trajectory_key)[0]] = hint
        faults = [
            Fault((key,), "a field that the collector fills", "none", hint)
            for key, hint in needed.items()
            if spec_of(schema, key) is None
        ]
        if faults:
            raise ValidationError(faults, schema.name)
        action, following = (schema.aliases.get(key, key) for key in (action, following))
        spec = schema.fields[following].spec
        inner = spec.cls._schema if isinstance(spec, RecordSpec) else None
    default, ids = torch.get_default_dtype(), _id_dtype(schema, trajectory_key)
    if inner is None:
        return _StepForm(action, following, None, ["terminated", "truncated"], [], default, ids)
    specs = {name: spec_of(inner, name) for name in ("reward", *FLAGS)}
    reward = specs["reward"]
    dtype = reward.made_dtype() if isinstance(reward, TensorSpec) else default
    flags = [flag for flag in FLAGS if specs[flag] is not None]
    columns = [name for name, s in specs.items() if isinstance(s, TensorSpec) and s.shape == (1,)]
    dtype = dtype if dtype.is_floating_point else default
    return _StepForm(action, following, inner, flags, columns, dtype, ids)


def check_env(
    env: Any,
    step: type[TypedTensorDict] | None = None,
    *,
    steps: int = 200,
    seed: int = 0,
    obs_key: str = "obs",
) -> None:
    """Act at random, and raise a `ValidationError` that lists all that breaks the declaration.

    Dtypes, shapes and values are checked, of the observations, actions, rewards and flags. Check a
    single environment if you can, as gymnasium's vector ones cast what theirs give.

    Args:
        env: A gymnasium environment. It is reset.
        step: The class of its steps, whose other fields are ignored; by default, its own spaces.
        steps: How many to take.
        seed: For the environment and the actions.
        obs_key: The name of the observation in `step`.
    """
    if step is not None and getattr(step, "_schema", None) is None:
        raise TypeError(f"expected a class that declares the steps' fields, not {brief(step)}")
    envs = Environments(env)
    cls: Any = step_class(env) if step is None else step
    policy = envs.random_policy(seed, cls._schema.aliases.get("action", "action"))
    subject = f"{env} as {cls.__name__}"
    collector = Collector(env, policy, TensorDict, seed=seed, obs_key=obs_key, trajectory_key=None)
    collector._declare(cls._schema)
    try:
        _check_fields(cls._schema, collector.collect(steps), collector._form.next)
    except ValidationError as error:
        raise ValidationError(error.errors, subject) from None


def _check_fields(schema: Schema, record: Any, partial: str | None) -> None:
    """Of the nested record at `partial` too, only the fields that are there."""
    scope = Scope(record._batch, ValidationOptions(scanning=True))

    def take(key: str, entry: Any) -> None:
        if key not in schema.fields:
            raise schema.unknown(key)
        spec = schema.fields[key].spec
        if key == partial and isinstance(spec, RecordSpec) and spec.cls._schema:
            _check_fields(spec.cls._schema, entry, None)
        else:
            schema.take(key, as_tree(entry) if isinstance(entry, TensorDict) else entry, scope)

    gather(schema.stored(record._data).items(), take)
