"""What `tensordict.nn.utils` offers. All of it is also in `typedtd.nn`."""

from ._composite import composite_lp_aggregate, set_composite_lp_aggregate
from ._distributions import add_custom_mapping, biased_softplus, expln, inv_softplus, mappings
from ._skipping import set_skip_existing, skip_existing

__all__ = [
    "add_custom_mapping",
    "biased_softplus",
    "composite_lp_aggregate",
    "expln",
    "inv_softplus",
    "mappings",
    "set_composite_lp_aggregate",
    "set_skip_existing",
    "skip_existing",
]
