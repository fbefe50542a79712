"""The modes, transforms and tracers that see torch's calls, and ways to work out of their sight."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import find, is_transforming, needed, unwrapped, without_modes

__all__ = ["WATCHERS", "aside", "is_recorded", "is_transformed", "unintercepted"]

_VIEWS = "keeping views of packed rows"
_without_transforms = needed("_C._DisableFuncTorch", _VIEWS)
_without_dispatch_modes = needed("utils._python_dispatch._disable_current_modes", _VIEWS)
_get_mode, _PROXY = (
    needed("_C._get_dispatch_mode", _VIEWS),
    find("_C._TorchDispatchModeKey.PROXY"),
)
_get_trace, _set_trace = find("_C._get_tracing_state"), find("_C._set_tracing_state")

# What torch lacks is never on.
_is_tracing: Callable[[], bool] = find("_C._is_tracing") or bool
_count_dispatch_modes: Callable[[], int] = find("_C._len_torch_dispatch_stack") or int
_has_key, _PRE = find("_C._dispatch_tls_is_dispatch_key_included"), find("DispatchKey.PreDispatch")
_is_pre_dispatch: Callable[[], bool] = functools.partial(_has_key or (lambda _: False), _PRE)
_AS_IT_IS = contextlib.nullcontext()

WATCHERS: list[Callable[[], int]] = [
    find("_C._is_torch_function_mode_enabled"),
    find("_C._is_tracing"),
    find("_C._len_torch_dispatch_stack"),
    _has_key and _is_pre_dispatch,  # these modes have a stack of their own
    find("_C._are_functorch_transforms_active"),
    functools.partial(getattr, torch.autograd.forward_ad, "_current_level"),
]
"""Each tells of something in this thread that sees torch's calls, in the kernel's order.

The last is forward-mode autograd, outside of which it gives -1.
"""


def is_recorded() -> bool:
    """Whether `make_fx`, `export` or `jit.trace` is making a graph.

    These know a tensor by its identity, and take another view of its memory for a constant.
    """
    if is_dynamo_compiling():
        return False
    is_proxied = _count_dispatch_modes() and _get_mode(_PROXY) is not None
    return bool(is_proxied or _is_tracing() or _is_pre_dispatch())


def is_transformed(make: Callable[[int], Tensor]) -> bool:
    """Whether what a function such as `torch.rand` makes is recorded, or wrapped by a transform."""
    if is_dynamo_compiling():
        return False
    return is_recorded() or (is_transforming() and unwrapped(tensor := make(0)) is not tensor)


def aside(tensor: Tensor) -> contextlib.AbstractContextManager[None]:
    """For making views that are kept. Those of an ordinary tensor are then ordinary too."""
    if is_dynamo_compiling() or not (_count_dispatch_modes() or is_transforming() or is_recorded()):
        return _AS_IT_IS
    is_special = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return _AS_IT_IS if is_special or unwrapped(tensor) is not tensor else unintercepted()


@contextlib.contextmanager
def unintercepted() -> Iterator[None]:
    """Make ordinary tensors, which may outlive the transforms, modes and tracers that are on."""
    with contextlib.ExitStack() as stack:
        if _is_tracing():
            stack.callback(_set_trace, _get_trace())
            _set_trace(None)
        with _without_transforms(), _without_dispatch_modes(), without_modes():
            yield
