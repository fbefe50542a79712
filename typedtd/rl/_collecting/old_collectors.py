"""Going on with a collector that version 0.1 pickled."""

from __future__ import annotations

from typing import Any

import numpy as np

from .tally import Marks
from .values import flattened


class Remains:
    """Stands for a class that is gone, and has the attributes of its instance."""

    def __new__(cls, *items: Any) -> Remains:
        """Those of a named tuple are let go of."""
        return super().__new__(cls)


def resume(collector: Any, old: dict[str, Any]) -> None:
    """Set up a blank collector in the episodes, and with the steps, that an old one had."""
    envs, ids = old["_envs"], old["_ids"].numpy()
    collector.__init__(
        vars(envs._env)["_env"] if isinstance(envs._env, Remains) else envs._env,
        old["policy"],
        old["_class"],
        state=old["_state_class"],
        primer=old["_primer"],
        metadata=old["_metadata"],
        seed=old["_seed"],
        device=old["_device"],
        obs_key=old["_obs_key"],
        trajectory_key=old["_trajectory_key"],
        first_id=int(ids.max()) + 1,
    )
    collector.episode_returns = old["episode_returns"]
    collector._tally.resume(ids, old["_totals"].numpy(), old["_finished"])
    collector._envs.resume(envs._ended.numpy(), envs._takes_tensors)
    collector._is_first = nowhere = np.zeros(len(ids), bool)
    if old["_state"] is not None:
        collector._state = flattened(old["_state"])
    for step, is_real in zip(old["_steps"], old["_are_real"], strict=True):
        collector._tape.keep(step, Marks(nowhere, nowhere, nowhere, is_real.numpy(), None))
