"""What `tensordict.nn.distributions` offers. All of it is also in `typedtd.nn`."""

from ._composite import CompositeDistribution
from ._distributions import (
    AddStateIndependentNormalScale,
    Delta,
    NormalParamExtractor,
    add_custom_mapping,
    mappings,
)
from ._interaction import InteractionType, set_interaction_type
from ._one_hot import OneHotCategorical, rand_one_hot
from ._truncated import TruncatedNormal, TruncatedStandardNormal

__all__ = [
    "AddStateIndependentNormalScale",
    "CompositeDistribution",
    "Delta",
    "InteractionType",
    "NormalParamExtractor",
    "OneHotCategorical",
    "TruncatedNormal",
    "TruncatedStandardNormal",
    "add_custom_mapping",
    "mappings",
    "rand_one_hot",
    "set_interaction_type",
]
