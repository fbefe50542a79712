"""Schema-first typed records for PyTorch."""

import functools
import importlib
from typing import TYPE_CHECKING

from ._base import exports, imports, old_pickles
from ._version import __version__ as __version__

if TYPE_CHECKING:
    from ._api.archives import (
        is_memmap_archive,
        pack_memmap,
        refresh_archive_checksums,
        unpack_memmap,
    )
    from ._api.casts import is_bool, is_floating, is_inexact, is_integer
    from ._api.collection import TensorCollection, TensorDict, TensorDictParams
    from ._api.composites import LazyStackedTensorDict
    from ._api.deriving import derive
    from ._api.features import PackLayout
    from ._api.file_functions import (
        append_memmap,
        compact,
        from_consolidated,
        from_safetensors,
        load,
        load_memmap,
        memmap,
        save,
        to_safetensors,
    )
    from ._api.functions import (
        collate,
        default_is_leaf,
        from_any,
        from_dict,
        from_namedtuple,
        from_pytree,
        from_struct_array,
        from_tuple,
        fromkeys,
        group_by,
        is_leaf_nontensor,
        is_tensor_collection,
        make_tensordict,
        merge_tensordicts,
        pad,
        pad_sequence,
        schema_of,
        unpad_sequence,
    )
    from ._api.module_functions import from_module, from_modules
    from ._api.persistent import PersistentTensorDict
    from ._api.pipe import TensorDictPipe
    from ._api.print_options import get_printoptions, set_printoptions
    from ._api.reading_reprs import parse_tensor_dict_string
    from ._api.store_class import LazyStackedTensorDictStore, TensorDictStore
    from ._api.table_functions import (
        from_arrow,
        from_csv,
        from_h5,
        from_json,
        from_pandas,
        from_parquet,
        from_zarr,
        to_arrow,
    )
    from ._api.tensor_attrs import TensorAttrs
    from ._api.tensorclass import TensorClass, from_dataclass, is_tensorclass, tensorclass
    from ._api.typed import TypedTensorDict
    from ._base.dtypes import Complex, Floating, Integer
    from ._base.errors import (
        DimensionError,
        Fault,
        FileFormatError,
        KeyMismatchError,
        LockedError,
        MessageError,
        SchemaError,
        StoreError,
        ValidationError,
    )
    from ._base.keys import (
        KEY_SEPARATOR,
        NestedKey,
        unravel_key,
        unravel_key_list,
        unravel_key_to_tuple,
    )
    from ._base.switches import (
        capture_non_tensor_stack,
        get_defaults_to_none,
        lazy_legacy,
        list_to_stack,
        set_capture_non_tensor_stack,
        set_get_defaults_to_none,
        set_lazy_legacy,
        set_list_to_stack,
    )
    from ._distributed.checkpoints import Checkpointed
    from ._io.mapped_tensors import MemoryMappedTensor
    from ._leaves import (
        MetaData,
        NonTensor,
        NonTensorData,
        NonTensorStack,
        Rows,
        UnbatchedTensor,
        is_non_tensor,
    )
    from ._record import cat, stack
    from ._record.joins import dense_stack_tds, lazy_stack, maybe_dense_stack
    from ._schema import Finite, OneHot, Unbatched, field, fill, migration, validator
    from ._schema.checking import checked, example
    from ._schema.info import FieldInfo, SchemaInfo
    from .nn import TensorClassModuleBase, TensorClassModuleWrapper, as_tensordict_module
    from .testing import assert_close

    TensorDictBase = TensorCollection
    """tensordict's name for `TensorCollection`."""
    assert_allclose_td = assert_close
    """tensordict's other name for `assert_close`."""

__all__ = [
    "KEY_SEPARATOR",
    "Checkpointed",
    "Complex",
    "DimensionError",
    "Fault",
    "FieldInfo",
    "FileFormatError",
    "Finite",
    "Floating",
    "Integer",
    "KeyMismatchError",
    "LazyStackedTensorDict",
    "LazyStackedTensorDictStore",
    "LockedError",
    "MemoryMappedTensor",
    "MessageError",
    "MetaData",
    "NestedKey",
    "NonTensor",
    "NonTensorData",
    "NonTensorStack",
    "OneHot",
    "PackLayout",
    "PersistentTensorDict",
    "Rows",
    "SchemaError",
    "SchemaInfo",
    "StoreError",
    "TensorAttrs",
    "TensorClass",
    "TensorClassModuleBase",
    "TensorClassModuleWrapper",
    "TensorCollection",
    "TensorDict",
    "TensorDictBase",
    "TensorDictParams",
    "TensorDictPipe",
    "TensorDictStore",
    "TypedTensorDict",
    "Unbatched",
    "UnbatchedTensor",
    "ValidationError",
    "append_memmap",
    "as_tensordict_module",
    "assert_allclose_td",
    "assert_close",
    "capture_non_tensor_stack",
    "cat",
    "checked",
    "collate",
    "compact",
    "default_is_leaf",
    "dense_stack_tds",
    "derive",
    "example",
    "field",
    "fill",
    "from_any",
    "from_arrow",
    "from_consolidated",
    "from_csv",
    "from_dataclass",
    "from_dict",
    "from_h5",
    "from_json",
    "from_module",
    "from_modules",
    "from_namedtuple",
    "from_pandas",
    "from_parquet",
    "from_pytree",
    "from_safetensors",
    "from_struct_array",
    "from_tuple",
    "from_zarr",
    "fromkeys",
    "get_defaults_to_none",
    "get_printoptions",
    "group_by",
    "is_bool",
    "is_floating",
    "is_inexact",
    "is_integer",
    "is_leaf_nontensor",
    "is_memmap_archive",
    "is_non_tensor",
    "is_tensor_collection",
    "is_tensorclass",
    "lazy_legacy",
    "lazy_stack",
    "list_to_stack",
    "load",
    "load_memmap",
    "make_tensordict",
    "maybe_dense_stack",
    "memmap",
    "merge_tensordicts",
    "migration",
    "pack_memmap",
    "pad",
    "pad_sequence",
    "parse_tensor_dict_string",
    "refresh_archive_checksums",
    "save",
    "schema_of",
    "set_capture_non_tensor_stack",
    "set_get_defaults_to_none",
    "set_lazy_legacy",
    "set_list_to_stack",
    "set_printoptions",
    "stack",
    "tensorclass",
    "to_arrow",
    "to_safetensors",
    "unpack_memmap",
    "unpad_sequence",
    "unravel_key",
    "unravel_key_list",
    "unravel_key_to_tuple",
    "validator",
]

_PACKAGES = ("interop", "nn", "rl", "testing", "typing", "utils")

# Each module, and the names that come from it: `name`, or `name=its name there`. A name is
# imported on first use, so that the command's help and the mypy plugin do not wait for torch.
_PUBLIC = {
    "_api.casts": "is_bool is_floating is_inexact is_integer",
    "_api.collection": """
        TensorCollection TensorDict TensorDictBase=TensorCollection TensorDictParams
    """,
    "_api.composites": "LazyStackedTensorDict",
    "_api.deriving": "derive",
    "_api.print_options": "get_printoptions set_printoptions",
    "_api.reading_reprs": "parse_tensor_dict_string",
    "_api.features": "PackLayout",
    "_api.functions": """
        collate default_is_leaf from_any from_dict from_namedtuple from_pytree
        from_struct_array from_tuple fromkeys group_by is_leaf_nontensor is_tensor_collection
        make_tensordict merge_tensordicts pad pad_sequence schema_of unpad_sequence
    """,
    "_api.file_functions": """
        append_memmap compact from_consolidated from_safetensors load load_memmap memmap save
        to_safetensors
    """,
    "_api.archives": "is_memmap_archive pack_memmap refresh_archive_checksums unpack_memmap",
    "_api.table_functions": """
        from_arrow from_csv from_h5 from_json from_pandas from_parquet from_zarr to_arrow
    """,
    "_api.module_functions": "from_module from_modules",
    "_api.persistent": "PersistentTensorDict",
    "_api.pipe": "TensorDictPipe",
    "_api.store_class": "LazyStackedTensorDictStore TensorDictStore",
    "_api.tensor_attrs": "TensorAttrs",
    "_api.tensorclass": "TensorClass from_dataclass is_tensorclass tensorclass",
    "_api.typed": "TypedTensorDict",
    "_base.dtypes": "Complex Floating Integer",
    "_base.errors": """
        DimensionError Fault FileFormatError KeyMismatchError LockedError MessageError SchemaError
        StoreError ValidationError
    """,
    "_base.keys": "KEY_SEPARATOR NestedKey unravel_key unravel_key_list unravel_key_to_tuple",
    "_base.switches": """
        capture_non_tensor_stack get_defaults_to_none lazy_legacy list_to_stack
        set_capture_non_tensor_stack set_get_defaults_to_none set_lazy_legacy set_list_to_stack
    """,
    "_distributed.checkpoints": "Checkpointed",
    "_io.mapped_tensors": "MemoryMappedTensor",
    "_leaves": """
        MetaData NonTensor NonTensorData NonTensorDataBase NonTensorStack Rows UnbatchedTensor
        is_non_tensor
    """,
    "_record": "cat stack",
    "_record.joins": "dense_stack_tds lazy_stack maybe_dense_stack",
    "_schema": "Finite OneHot Unbatched field fill migration validator",
    "_schema.checking": "checked example",
    "_schema.info": "FieldInfo SchemaInfo",
    "nn": "TensorClassModuleBase TensorClassModuleWrapper as_tensordict_module",
    "testing": "assert_close assert_allclose_td=assert_close",
}
# Pickles hold these paths too. So a home may change, but never a name.
_PICKLED = {
    "_api.collection": "typing.Extremes=Extremes",
    "_api.groups": "typing.Groups=Groups",
    "_api.indexing": "typing.At=At",
    "_api.packing": "typing.PackedSequences=PackedSequences",
    "_api.params": "_blank_params=_blank",
    "_api.pieces": "typing.Shards=Shards",
    "_api.tensorclass": "_ClassMeta",
    "_base.dtypes": "typing.Family=Family",
    "_base.errors": "_KeyFault=KeyFault",
    "_base.processes": "_Lineage=Lineage",
    "_base.torch.loaders": "_Position=Position",
    "_distributed.nests": "_floating=floating",
    "_distributed.pipe": "typing.Pipe=Pipe",
    "_distributed.transfers": "typing.Work=Work",
    "_io.formats.datasets.history": "_Version=Version",
    "_io.formats.datasets.manifest": "_Shard=Shard",
    "_io.formats.datasets.reading": "typing.Dataset=Dataset",
    "_io.formats.datasets.shards": "_Shards=ShardReader",
    "_io.formats.datasets.writing": "typing.Writer=Writer",
    "_io.remote.access": "_restore_access=restore_access",
    "_io.remote.place": "_Remote=Remote",
    "_leaves": "_restore=restore",
    "_leaves.metadata": "_TypedMetaData",
    "_leaves.packing": "_Packing=Packing",
    "_leaves.ragged": "typing.RaggedField=RaggedField",
    "_record.arguments": "_to_batch=to_batch",
    "_record.pytree": "_Context _Slot _Arrangement",
    "_record.record": "typing.Record=Record",
    "_schema.constraints": "_Constraints=Constraints",
    "_schema.conventions": """
        _AnyRecordSpec=AnyRecordSpec _BareTensorSpec=BareTensorSpec _MixedSpec=MixedSpec
    """,
    "_schema.errors": "_FrozenError=FrozenError _NoSuchFieldError=NoSuchFieldError",
    "_schema.markers": "_Marker=Marker _Fill=Fill _Unset _Options=Options",
    "_schema.model": "_Field=Field _Schema=Schema",
    "_schema.objects": """
        _MetaSpec=MetaSpec _ObjectSpec=ObjectSpec _RecordSpec=RecordSpec _RowsSpec=RowsSpec
    """,
    "_schema.spec": "_Scope=Scope _ValidationOptions=ValidationOptions",
    "_schema.strided": "_StridedSpec=StridedSpec",
    "_schema.tensors": "_TensorSpec=TensorSpec _RaggedSpec=RaggedSpec _UnbatchedSpec=UnbatchedSpec",
    "_typed.builder": "_RecordMeta=RecordMeta _Declared",
    "_typed.codegen": "_leading _present=present",
    "_values.types": "_ValueType=ValueType",
    "rl._outlines": "_record_class=record_class _Outline=Outline _Objects=Objects",
    "nn._distributions": "_BiasedSoftplus _expln",
    "nn._sequence": "_Function",
    "rl._storing.annex": "_Annex=Annex",
    "rl._storing.frame_pool": "_FramePool=FramePool",
    "rl._steps.marks": "_EpisodeMarks=EpisodeMarks",
    "rl._collecting.old_collectors": "_Remains=Remains",
    "rl._storing.pools": "_RaggedPool=RaggedPool _ValuePool=ValuePool",
    "rl._storing.scratch": "_Slab=Slab",
    "rl._steps.places": "_Ledger=Ledger _dated_places=_rebuilt",
    "rl._storing.ring": "_Ring=Ring _StoreRing=StoreRing _received_ring=_received",
    "rl._sampling.weights": "_WeightTree=WeightTree",
}
_HOMES = exports.parse(_PUBLIC) | exports.parse(_PICKLED)


def _publish(name: str, home: object) -> None:
    module, _, short = f"typedtd.{name}".rpartition(".")
    exports.publish(getattr(home, _HOMES[name][1]), module, short)


def _start() -> None:
    """Import the record classes, which patches torch and tells `torch.load` what is safe."""
    importlib.import_module("torch")
    importlib.import_module("typedtd._api")


if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES and name not in _PACKAGES:
            raise AttributeError(f"module 'typedtd' has no attribute {name!r}")
        _start()  # which waits, if another thread has begun
        if name in _PACKAGES:
            return importlib.import_module(f"typedtd.{name}")
        home, there = _HOMES[name]
        return globals().setdefault(name, getattr(importlib.import_module(home), there))


def __dir__() -> list[str]:
    return sorted([*__all__, *_PACKAGES, *[name for name in globals() if name.startswith("__")]])


for _name, _home in _HOMES.items():
    imports.when_imported(_home[0], functools.partial(_publish, _name))
old_pickles.keep_opening()
imports.when_torch_is_imported(_start)
