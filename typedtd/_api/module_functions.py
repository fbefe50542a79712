"""Modules' parameters as records, as functions."""

from __future__ import annotations

from typing import Literal, overload

from torch import nn

from .collection import TensorDict, TensorDictParams


@overload
def from_module(
    module: nn.Module,
    as_module: Literal[True],
    lock: bool = True,
    use_state_dict: bool = False,
    filter_empty: bool = True,
) -> TensorDictParams: ...
@overload
def from_module(
    module: nn.Module,
    as_module: bool = False,
    lock: bool = True,
    use_state_dict: bool = False,
    filter_empty: bool = True,
) -> TensorDict: ...
def from_module(
    module: nn.Module,
    as_module: bool = False,
    lock: bool = True,
    use_state_dict: bool = False,
    filter_empty: bool = True,
) -> TensorDict:
    """`TensorDict.from_module`, but locked by default."""
    return TensorDict.from_module(module, as_module, lock, use_state_dict, filter_empty)


@overload
def from_modules(
    *modules: nn.Module, as_module: Literal[True], **options: bool
) -> TensorDictParams: ...
@overload
def from_modules(*modules: nn.Module, as_module: bool = False, **options: bool) -> TensorDict: ...
def from_modules(*modules: nn.Module, as_module: bool = False, **options: bool) -> TensorDict:
    """`TensorDict.from_modules`."""
    return TensorDict.from_modules(*modules, as_module=as_module, **options)
