"""The data layer of reinforcement learning, in which the schema is the spec."""

from .._base.exports import publish_all as _publish_all
from ._collector import Collector
from ._frames import Frames
from ._offline import Episodes
from ._primer import Primer
from ._replay import ReplayBuffer, SampleInfo
from ._returns import Advantages, gae, n_step_returns, n_step_transitions
from ._samplers import (
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSampler,
)
from ._sampling import Sampler
from ._source import SampleSource
from ._spaces import from_space, step_class, to_space
from ._trajectories import split_trajectories, step_mdp
from ._trials import check_env
from ._windows import Windows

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
