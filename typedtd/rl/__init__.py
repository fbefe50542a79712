"""The data layer of reinforcement learning, in which the schema is the spec."""

from .._base.exports import publish_all as _publish_all
from ._buffer.replay import ReplayBuffer, SampleInfo
from ._collecting.collector import Collector
from ._collecting.primer import Primer
from ._collecting.trials import check_env
from ._offline.episodes import Episodes
from ._offline.windows import Windows
from ._sampling.protocol import Sampler
from ._sampling.samplers import (
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSampler,
)
from ._sampling.source import SampleSource
from ._spaces import from_space, step_class, to_space
from ._steps.returns import Advantages, gae, n_step_returns, n_step_transitions
from ._steps.trajectories import split_trajectories, step_mdp
from ._storing.frames import Frames

__all__ = [
    "Advantages",
    "Collector",
    "Episodes",
    "Frames",
    "Primer",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "RandomSampler",
    "ReplayBuffer",
    "SampleInfo",
    "SampleSource",
    "Sampler",
    "SamplerWithoutReplacement",
    "SliceSampler",
    "Windows",
    "check_env",
    "from_space",
    "gae",
    "n_step_returns",
    "n_step_transitions",
    "split_trajectories",
    "step_class",
    "step_mdp",
    "to_space",
]

_publish_all(globals())
