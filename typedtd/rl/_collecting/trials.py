"""Checking an environment against the class of its steps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..._api.collection import TensorDict
from ..._api.typed import TypedTensorDict
from ..._base.errors import Fault, ValidationError, brief, gather
from ..._base.keys import Path
from ..._record import as_tree, cat
from ..._schema import RecordSpec, Schema, Scope, ValidationOptions
from .._spaces import step_class
from .._steps.episodes import NEXT, counted
from .collector import Collector
from .envs.torchrl import TorchRLEnvironments
from .values import flattened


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
    single environment if you can, as gymnasium's vector ones cast what theirs give. An
    observation is cast as a collector would cast it, but only if it has the dtype of its space.

    Args:
        env: One of gymnasium's or TorchRL's, or of PettingZoo's parallel ones. It is reset.
        step: The class of its steps, whose other fields are ignored; by default, its own spaces.
        steps: How many to take.
        seed: For the environment and the actions.
        obs_key: The name of the observation in `step`.
    """
    if step is not None and getattr(step, "_schema", None) is None:
        raise TypeError(f"expected a class that declares the steps' fields, not {brief(step)}")
    if step is None and TorchRLEnvironments.takes(env):
        raise TypeError("pass the class of the steps. For TorchRL's own specs, use check_env_specs")
    cls: Any = step_class(env) if step is None else step
    trial = _Trial(env, cls._schema, seed, obs_key)
    faults: dict[tuple[Path, str], Fault] = {}

    @contextmanager
    def noting() -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            faults.update({(fault.path, fault.expected): fault for fault in error.errors})

    alike: dict[frozenset[Path], list[TensorDict]] = {}  # `info` may give a field only later
    with noting():
        for _ in range(counted("steps", steps)):
            made = trial.collect(1)
            alike.setdefault(frozenset(flattened(made)), []).append(made)
    for parts in alike.values():
        with noting():
            _check_fields(cls._schema, cat(parts), trial.whole)
    if faults:
        raise ValidationError([*faults.values()], f"{env} as {cls.__name__}")


class _Trial(Collector[TensorDict]):
    """Collects plain steps at random, with no more fields than the environment fills."""

    def __init__(self, env: Any, schema: Schema, seed: int, obs_key: str) -> None:
        self._both: tuple[Schema, Schema | None] = schema, None
        if not TorchRLEnvironments.takes(env):
            with suppress(TypeError, ValidationError, ImportError):  # no spaces say what it gives
                self._both = schema, step_class(env)._schema
        super().__init__(env, dict, TensorDict, seed=seed, obs_key=obs_key, trajectory_key=None)
        self.policy = self._envs.random_policy(seed)
        paths = [*self._envs.observations, *self._envs.actions]
        self.whole = {self._layout.stored(home + path) for path in paths for home in [(), (NEXT,)]}
        """The records that must have all their fields."""

    def _schemas(self) -> tuple[Schema | None, Schema | None]:
        return self._both


def _check_fields(schema: Schema, record: Any, whole: set[Path], home: Path = ()) -> None:
    """Only the fields that are there, in nested records too."""
    scope = Scope(record._batch, ValidationOptions(scanning=True))

    def take(key: str, entry: Any) -> None:
        if key not in schema.fields:
            raise schema.unknown(key)
        spec, path = schema.fields[key].spec, (*home, key)
        if not isinstance(entry, TensorDict):
            schema.take(key, entry, scope)
        elif isinstance(spec, RecordSpec) and spec.cls._schema and path not in whole:
            inner = entry._resize_batch(spec.batch_of(dict(entry._data), record._batch))
            _check_fields(spec.cls._schema, inner, whole, path)
        else:
            schema.take(key, as_tree(entry), scope)

    gather(schema.stored(record._data).items(), take)
