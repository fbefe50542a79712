"""Modules that read and write records."""

from .._api.collection import TensorDictParams
from .._api.functions import make_tensordict
from .._api.module_functions import from_module, from_modules
from .._base.exports import publish_all as _publish_all
from . import distributions as distributions
from . import probabilistic as probabilistic
from . import utils as utils
from ._base import TensorDictModuleBase, TensorDictModuleWrapper
from ._composite import CompositeDistribution, composite_lp_aggregate, set_composite_lp_aggregate
from ._cudagraphs import CudaGraphModule
from ._dispatch import dispatch
from ._distributions import (
    AddStateIndependentNormalScale,
    Delta,
    NormalParamExtractor,
    add_custom_mapping,
    biased_softplus,
    expln,
    inv_softplus,
    mappings,
)
from ._ensemble import EnsembleModule
from ._functional import functional_vmap
from ._interaction import InteractionType, interaction_type, set_interaction_type
from ._module import TensorDictModule, as_tensordict_module
from ._one_hot import OneHotCategorical, rand_one_hot
from ._probabilistic import ProbabilisticTensorDictModule
from ._probabilistic_sequence import ProbabilisticTensorDictSequential
from ._sequence import TensorDictSequential
from ._skipping import set_skip_existing, skip_existing
from ._truncated import TruncatedNormal, TruncatedStandardNormal
from ._typed import TensorClassModuleBase, TensorClassModuleWrapper
from ._wrap import WrapModule

__all__ = [
    "AddStateIndependentNormalScale",
    "CompositeDistribution",
    "CudaGraphModule",
    "Delta",
    "EnsembleModule",
    "InteractionType",
    "NormalParamExtractor",
    "OneHotCategorical",
    "ProbabilisticTensorDictModule",
    "ProbabilisticTensorDictSequential",
    "TensorClassModuleBase",
    "TensorClassModuleWrapper",
    "TensorDictModule",
    "TensorDictModuleBase",
    "TensorDictModuleWrapper",
    "TensorDictParams",
    "TensorDictSequential",
    "TruncatedNormal",
    "TruncatedStandardNormal",
    "WrapModule",
    "add_custom_mapping",
    "as_tensordict_module",
    "biased_softplus",
    "composite_lp_aggregate",
    "dispatch",
    "expln",
    "from_module",
    "from_modules",
    "functional_vmap",
    "interaction_type",
    "inv_softplus",
    "make_tensordict",
    "mappings",
    "rand_one_hot",
    "set_composite_lp_aggregate",
    "set_interaction_type",
    "set_skip_existing",
    "skip_existing",
]

_publish_all(globals())
