"""Modules that read and write records."""

from .._api.collection import TensorDictParams
from .._api.module_functions import from_module, from_modules
from .._base.exports import publish_all as _publish_all
from ._base import TensorDictModuleBase, TensorDictModuleWrapper, dispatch
from ._cudagraphs import CudaGraphModule
from ._distributions import CompositeDistribution, Delta, NormalParamExtractor
from ._ensemble import EnsembleModule
from ._interaction import InteractionType, interaction_type, set_interaction_type
from ._module import TensorDictModule, as_tensordict_module
from ._probabilistic import ProbabilisticTensorDictModule
from ._probabilistic_sequence import ProbabilisticTensorDictSequential
from ._sequence import TensorDictSequential
from ._typed import TensorClassModuleBase, TensorClassModuleWrapper

__all__ = [
    "CompositeDistribution",
    "CudaGraphModule",
    "Delta",
    "EnsembleModule",
    "InteractionType",
    "NormalParamExtractor",
    "ProbabilisticTensorDictModule",
    "ProbabilisticTensorDictSequential",
    "TensorClassModuleBase",
    "TensorClassModuleWrapper",
    "TensorDictModule",
    "TensorDictModuleBase",
    "TensorDictModuleWrapper",
    "TensorDictParams",
    "TensorDictSequential",
    "as_tensordict_module",
    "dispatch",
    "from_module",
    "from_modules",
    "interaction_type",
    "set_interaction_type",
]

_publish_all(globals())
