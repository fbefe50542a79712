"""Whether an environment keeps to what is declared of it."""

from __future__ import annotations

from typing import Any

from .._api.collection import TensorDict
from .._api.typed import TypedTensorDict
from .._base.errors import ValidationError, brief, gather
from .._record import as_tree
from .._schema import RecordSpec, Schema, Scope, ValidationOptions
from ._collector import Collector
from ._environments import Environments
from ._spaces import step_class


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
        _check(cls._schema, collector.collect(steps), collector._form.next)
    except ValidationError as error:
        raise ValidationError(error.errors, subject) from None


def _check(schema: Schema, record: Any, partial: str | None) -> None:
    """Of the nested record at `partial` too, only the fields that are there."""
    scope = Scope(record._batch, ValidationOptions(scanning=True))

    def take(key: str, entry: Any) -> None:
        if key not in schema.fields:
            raise schema.unknown(key)
        spec = schema.fields[key].spec
        if key == partial and isinstance(spec, RecordSpec) and spec.cls._schema:
            _check(spec.cls._schema, entry, None)
        else:
            schema.take(key, as_tree(entry) if isinstance(entry, TensorDict) else entry, scope)

    gather(schema.stored(record._data).items(), take)
