"""What `tensordict.nn.probabilistic` offers. All of it is also in `typedtd.nn`."""

from ._interaction import InteractionType, interaction_type, set_interaction_type
from ._probabilistic import ProbabilisticTensorDictModule
from ._probabilistic_sequence import ProbabilisticTensorDictSequential

__all__ = [
    "InteractionType",
    "ProbabilisticTensorDictModule",
    "ProbabilisticTensorDictSequential",
    "interaction_type",
    "set_interaction_type",
]
