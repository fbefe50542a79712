"""Schema-first typed records for PyTorch."""

import importlib
import sys
from typing import TYPE_CHECKING

from ._version import __version__ as __version__

_PACKAGES = ("interop", "nn", "rl", "testing", "typing")
_HOMES = {
    "Checkpointed": "_distributed.checkpoint",
    "TensorDictPipe": "_distributed.pipe",
}
"""Of the names that load on first need, those that are not from `nn`."""

# mypy imports this package on its way to the plugin, and must not wait for torch.
if TYPE_CHECKING or "mypy.build" not in sys.modules or "torch" in sys.modules:
    from ._api.casts import is_bool, is_floating, is_inexact, is_integer
    from ._api.collection import TensorCollection, TensorDict
    from ._api.composites import LazyStackedTensorDict
    from ._api.deriving import derive
    from ._api.display import get_printoptions, set_printoptions
    from ._api.features import PackLayout
    from ._api.functions import (
        collate,
        default_is_leaf,
        dense_stack_tds,
        from_any,
        from_dict,
        from_h5,
        from_namedtuple,
        from_pandas,
        from_pytree,
        from_struct_array,
        from_tuple,
        fromkeys,
        group_by,
        is_leaf_nontensor,
        is_tensor_collection,
        load,
        load_memmap,
        make_tensordict,
        memmap,
        merge_tensordicts,
        pad,
        pad_sequence,
        save,
        unpad_sequence,
    )
    from ._api.store_class import TensorDictStore
    from ._api.tensorclass import TensorClass, from_dataclass, is_tensorclass, tensorclass
    from ._api.typed import TypedTensorDict, schema_of
    from ._base.dtypes import Complex, Floating, Integer
    from ._base.errors import (
        Fault,
        FileFormatError,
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
    from ._io.maps import MemoryMappedTensor
    from ._leaves import (
        MetaData,
        NonTensor,
        NonTensorData,
        NonTensorStack,
        Rows,
        UnbatchedTensor,
        is_non_tensor,
    )
    from ._leaves import restore as _restore  # noqa: F401 (pickles name it)
    from ._record import cat, stack
    from ._record.joins import lazy_stack, maybe_dense_stack
    from ._schema import (
        FieldInfo,
        Finite,
        OneHot,
        SchemaInfo,
        Unbatched,
        field,
        fill,
        migration,
        validator,
    )
    from .testing import assert_close

    TensorDictBase = TensorCollection
    """tensordict's name for `TensorCollection`."""
    assert_allclose_td = assert_close
    """tensordict's other name for `assert_close`."""

    if TYPE_CHECKING:
        from ._distributed.checkpoint import Checkpointed
        from ._distributed.pipe import TensorDictPipe
        from .nn import (
            TensorClassModuleBase,
            TensorClassModuleWrapper,
            TensorDictParams,
            as_tensordict_module,
            from_module,
            from_modules,
        )
    else:

        def __getattr__(name):
            if name in _PACKAGES:
                return importlib.import_module(f"typedtd.{name}")
            if name not in __all__:
                raise AttributeError(f"module 'typedtd' has no attribute {name!r}")
            return getattr(importlib.import_module(f"typedtd.{_HOMES.get(name, 'nn')}"), name)

else:

    def __getattr__(name):
        if name not in __all__ and name not in ("_restore", *_PACKAGES):
            raise AttributeError(f"module 'typedtd' has no attribute {name!r}")
        importlib.import_module("torch")
        return getattr(importlib.reload(sys.modules[__name__]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_PACKAGES})


__all__ = [
    "KEY_SEPARATOR",
    "Checkpointed",
    "Complex",
    "Fault",
    "FieldInfo",
    "FileFormatError",
    "Finite",
    "Floating",
    "Integer",
    "LazyStackedTensorDict",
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
    "Rows",
    "SchemaError",
    "SchemaInfo",
    "StoreError",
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
    "as_tensordict_module",
    "assert_allclose_td",
    "assert_close",
    "cat",
    "collate",
    "default_is_leaf",
    "dense_stack_tds",
    "derive",
    "field",
    "fill",
    "from_any",
    "from_dataclass",
    "from_dict",
    "from_h5",
    "from_module",
    "from_modules",
    "from_namedtuple",
    "from_pandas",
    "from_pytree",
    "from_struct_array",
    "from_tuple",
    "fromkeys",
    "get_printoptions",
    "group_by",
    "is_bool",
    "is_floating",
    "is_inexact",
    "is_integer",
    "is_leaf_nontensor",
    "is_non_tensor",
    "is_tensor_collection",
    "is_tensorclass",
    "lazy_stack",
    "load",
    "load_memmap",
    "make_tensordict",
    "maybe_dense_stack",
    "memmap",
    "merge_tensordicts",
    "migration",
    "pad",
    "pad_sequence",
    "save",
    "schema_of",
    "set_printoptions",
    "stack",
    "tensorclass",
    "unpad_sequence",
    "unravel_key",
    "unravel_key_list",
    "unravel_key_to_tuple",
    "validator",
]
