"""The private paths that pickles of version 0.1 hold, and what stands for each.

A pickle may import `typedtd` and then one of these with no torch in sight, so this is imported
with the package, and imports nothing above it.
"""

from __future__ import annotations

import importlib
import operator
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .imports import when_imported

# An old module, and the public paths of what it had: `path`, or `old name=path`. The classes that
# stand for TensorDict were its bases, which a pickle of a method names.
_TABLE = {
    "_dtypes": "typing.Family",
    "_errors": "Fault ValidationError",
    "_formats.manifest": "Shard=_Shard",
    "_formats.maps": "MemoryMappedTensor",
    "_keys": "unravel_key unravel_key_list unravel_key_to_tuple",
    "_leaves.metadata": "MetaData _TypedMetaData",
    "_leaves.nontensor": "NonTensorData NonTensorStack is_non_tensor",
    "_leaves.ragged": "typing.RaggedField",
    "_leaves.rows": "NonTensor Rows",
    "_leaves.unbatched": "UnbatchedTensor",
    "_record.applying": "Applying=TensorDict",
    "_record.arithmetic": "Arithmetic=TensorDict",
    "_record.casts": "Casts=TensorDict is_bool is_floating is_inexact is_integer",
    "_record.collection": "TensorCollection TensorDict",
    "_record.conversion": "Conversion=TensorDict",
    "_record.core": "to_batch=_to_batch",
    "_record.creation": "Creation=TensorDict",
    "_record.datasets.reading": "typing.Dataset",
    "_record.datasets.shards": "Shards=_Shards",
    "_record.datasets.writing": "typing.Writer",
    "_record.devices": "Devices=TensorDict",
    "_record.display": "Display=TensorDict get_printoptions set_printoptions",
    "_record.distributed": "Distributed=TensorDict",
    "_record.distributed.checkpoint": "Checkpointed",
    "_record.distributed.pipe": "TensorDictPipe",
    "_record.distributed.precision": "floating=_floating",
    "_record.distributed.transfers": "typing.Work",
    "_record.elementary": "Elementary=TensorDict",
    "_record.entries": "Entries=TensorDict",
    "_record.exporting": "Exporting=TensorDict",
    "_record.files": "Files=TensorDict",
    "_record.functions": """
        collate default_is_leaf dense_stack_tds from_any from_dict from_namedtuple from_pytree
        from_struct_array from_tuple fromkeys group_by is_leaf_nontensor is_tensor_collection load
        load_memmap make_tensordict memmap merge_tensordicts pad save
    """,
    "_record.importing": "Importing=TensorDict",
    "_record.indexing": "typing.At Indexing=TensorDict",
    "_record.interop": "Interop=TensorDict",
    "_record.interop.functions": "from_h5 from_pandas",
    "_record.joins": "cat lazy_stack maybe_dense_stack stack",
    "_record.lazy.record": "LazyStackedTensorDict",
    "_record.locking": "Locking=TensorDict",
    "_record.masking": "Masking=TensorDict",
    "_record.memory": "Memory=TensorDict",
    "_record.modules": "Modules=TensorDict",
    "_record.naming": "Naming=TensorDict",
    "_record.operators": "Operators=TensorDict",
    "_record.packing": "PackLayout Packing=TensorDict",
    "_record.padding": "Padding=TensorDict pad_sequence unpad_sequence",
    "_record.pieces": "Pieces=TensorDict typing.Shards",
    "_record.processes": "Lineage=_Lineage",
    "_record.properties": "Properties=TensorDict",
    "_record.pytree": "_Arrangement _Context _Slot",
    "_record.reducing": "typing.Extremes",
    "_record.reductions": "Reductions=TensorDict",
    "_record.rekeying": "Rekeying=TensorDict",
    "_record.reorder": "Reordering=TensorDict",
    "_record.revising": "Revising=TensorDict",
    "_record.shapes": "Shapes=TensorDict",
    "_record.store": "Stores=TensorDict",
    "_record.store.alias": "TensorDictStore",
    "_record.workers": "Parallel=TensorDict",
    "_schema.constraints": "Constraints=_Constraints",
    "_schema.info": "FieldInfo SchemaInfo",
    "_schema.markers": """
        Fill=_Fill Marker=_Marker Options=_Options _Unset field fill migration validator
    """,
    "_schema.spec": "Intake=_ValidationOptions",
    "_schema.tensors": "TensorSpec=_TensorSpec",
    "_typed.base": "TypedTensorDict _Typed=TypedTensorDict schema_of",
    "_typed.deriving": "derive",
    "_typed.tensorclass": "TensorClass _ClassMeta from_dataclass is_tensorclass tensorclass",
    "interop._outlines": "Objects=_Objects Outline=_Outline record_class=_record_class",
    "interop._specs": "interop.from_spec interop.to_spec",
    "interop._tensordict": "interop.from_tensordict interop.to_tensordict",
    "nn._base": "nn.TensorDictModuleBase nn.TensorDictModuleWrapper",
    "nn._composite": "nn.CompositeDistribution",
    "nn._cudagraphs": "nn.CudaGraphModule",
    "nn._dispatch": "nn.dispatch",
    "nn._distributions": "nn.Delta nn.NormalParamExtractor _BiasedSoftplus _expln",
    "nn._ensemble": "nn.EnsembleModule",
    "nn._interaction": "nn.InteractionType nn.interaction_type nn.set_interaction_type",
    "nn._module": "nn.TensorDictModule as_tensordict_module",
    "nn._params": "TensorDictParams _blank=_blank_params from_module from_modules",
    "nn._probabilistic": "nn.ProbabilisticTensorDictModule",
    "nn._probabilistic_sequence": "nn.ProbabilisticTensorDictSequential",
    "nn._sequence": "nn.TensorDictSequential _Function",
    "nn._typed": "TensorClassModuleBase TensorClassModuleWrapper",
    "rl._checking": "rl.check_env",
    "rl._collector": "rl.Collector _Form=_Remains",
    "rl._environments": "Environments=_Remains _Single=_Remains",
    "rl._ledger": "Ledger=_Ledger",
    "rl._places": "_rebuilt=_dated_places",
    "rl._primer": "rl.Primer",
    "rl._replay": "rl.ReplayBuffer rl.SampleInfo",
    "rl._returns": "rl.Advantages rl.gae rl.n_step_returns rl.n_step_transitions",
    "rl._ring": "Ring=_Ring StoreRing=_StoreRing _received=_received_ring",
    "rl._samplers": """
        rl.PrioritizedSampler rl.RandomSampler rl.Sampler rl.SamplerWithoutReplacement
        rl.SliceSampler
    """,
    "rl._spaces": "rl.from_space rl.step_class rl.to_space",
    "rl._trajectories": "rl.split_trajectories rl.step_mdp",
    "rl._tree": "WeightTree=_WeightTree",
}

OLD_PATHS: dict[str, dict[str, str]] = {
    f"typedtd.{module}": {
        old or path.rpartition(".")[2]: path
        for old, _, path in [word.rpartition("=") for word in words.split()]
    }
    for module, words in _TABLE.items()
}
"""By old module and name, the path below `typedtd`."""

_BY_NEW_PATH: dict[str, list[str]] = {}
for _module, _names in OLD_PATHS.items():
    for _name, _path in _names.items():
        _BY_NEW_PATH.setdefault(f"typedtd.{_path}", []).append(f"{_module}.{_name}")


def keep_opening() -> None:
    """Let `pickle` find every old path, whether or not its module is still there."""
    sys.meta_path.append(_GoneModules())
    for name in OLD_PATHS:
        when_imported(name, _answer_to_old_names)


def under_old_paths(allowed: Mapping[str, Any]) -> dict[str, Any]:
    """What `torch.load` may call, by path, with the old paths of the same things added."""
    old = {path: thing for new, thing in allowed.items() for path in _BY_NEW_PATH.get(new, ())}
    return {**old, **allowed}


def _answer_to_old_names(module: ModuleType) -> None:
    paths = OLD_PATHS[module.__name__]

    def find(name: str) -> Any:
        if name not in paths:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return operator.attrgetter(paths[name])(importlib.import_module("typedtd"))

    vars(module)["__getattr__"] = find


class _GoneModules:
    """The last finder to be asked. It makes an empty package for an old module, or its parent."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.startswith("typedtd.") and any(
            f"{old}.".startswith(f"{name}.") for old in OLD_PATHS
        ):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        return None
