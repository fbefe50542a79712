"""The only package that touches private torch APIs."""

from __future__ import annotations

import functools
import operator
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch._functorch.apis
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.multiprocessing import reductions
from torch.utils._pytree import (
    MappingKey,
    register_pytree_node,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)
from torch.utils.data._utils.collate import default_collate_fn_map

from .old_pickles import under_old_paths

__all__ = [
    "MappingKey",
    "around_tree_map",
    "assert_in_graph",
    "can_fuse",
    "clone_all",
    "crossing_vmap",
    "default_collate_fn_map",
    "foreach",
    "group_backends",
    "has_storage",
    "higher_order_name",
    "is_bare",
    "is_compiling",
    "is_mapped",
    "module_tables",
    "no_torch_function",
    "ragged_dim",
    "raw_storage_of",
    "reduce_storage",
    "register_pytree_node",
    "requires_grad",
    "run_while_tracing",
    "shared_bytes",
    "shares_memory",
    "storage_of",
    "submodules",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
    "version_of",
    "view_base",
    "without_subclasses",
]

_F = TypeVar("_F", bound=Callable[..., Any])


raw_storage_of: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
"""`storage_of`, for an ordinary tensor outside `torch.func`."""

without_subclasses = torch._C.DisableTorchFunctionSubclass

reduce_storage: Callable[[Any], Any] = reductions.reduce_storage
no_torch_function: Any = torch._C._disabled_torch_function_impl

requires_grad = operator.attrgetter("requires_grad")


def shared_bytes(count: int) -> Tensor:
    """Zeros in shared memory, without making them elsewhere first."""
    storage = torch.UntypedStorage._new_shared(count)  # type: ignore[no-untyped-call]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def foreach(name: str) -> Any:
    """The kernel that does a tensor method to lists of tensors, or None."""
    return getattr(torch, f"_foreach_{name}", None)


_fused_clone = foreach("clone")  # not in every release


def clone_all(tensors: list[Tensor]) -> Iterable[Tensor]:
    """Contiguous copies of tensors that autograd does not follow."""
    if _fused_clone is None:
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    return _fused_clone(tensors, memory_format=torch.contiguous_format)  # type: ignore[no-any-return]


def can_fuse(tensors: Iterable[Tensor]) -> bool:
    """Whether a `foreach` kernel would do just what a loop does.

    It has no rules for `torch.func`, and under autograd it ties all of its results to one node.
    """
    return not (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or (torch.is_grad_enabled() and any(map(requires_grad, tensors)))
    )


def shares_memory(left: Tensor, right: Tensor) -> bool:
    """Whether two tensors are views of one storage."""
    if is_compiling():
        return view_base(left) is view_base(right)
    return storage_of(left) == storage_of(right)


def has_storage(tensor: Tensor) -> bool:
    """Whether a tensor has memory of its own, unlike a sparse one or one inside `vmap`."""
    return _unwrapped(tensor) is tensor and torch._C._has_storage(tensor)


def storage_of(tensor: Tensor) -> int:
    """A number that is equal for the views of one storage."""
    tensor = _unwrapped(tensor)
    if not torch._C._has_storage(tensor):
        return id(tensor)
    return raw_storage_of(tensor)


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def _unwrapped(tensor: Tensor) -> Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_mapped(tensor: Tensor) -> bool:
    """Whether `vmap` has hidden a dimension of the tensor."""
    return bool(torch._C._functorch.is_batchedtensor(tensor))


def ragged_dim(jagged: Tensor) -> int:
    """The dimension in which the rows of a jagged tensor differ."""
    return int(jagged._ragged_idx)  # type: ignore[attr-defined]


def version_of(tensor: Tensor) -> int | None:
    """A number that every in-place write raises; None for a tensor that keeps no count."""
    return None if tensor.is_inference() else tensor._version


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """A module's own parameters, buffers and submodules: the dicts, which take any tensor."""
    return module._parameters, module._buffers, module._modules


def submodules(module: torch.nn.Module) -> dict[str, Any]:
    """A module's children, which as attributes take ten times as long to reach."""
    return module._modules


_hooks = torch.nn.modules.module
_module_call = torch.nn.Module._wrapped_call_impl


def is_bare(module: torch.nn.Module) -> bool:
    """Whether calling a module would only call `forward`, which is quicker to do directly."""
    return not (
        is_dynamo_compiling()  # it has its own way, which takes fewer guards
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl is not None
        or _hooks.Module.__call__ is not _module_call  # a tracer has replaced it
        or _hooks._global_forward_hooks
        or _hooks._global_forward_pre_hooks
        or _hooks._global_backward_hooks
        or _hooks._global_backward_pre_hooks
    )


def assert_in_graph(condition: Tensor, message: str) -> None:
    """Have compiled code raise when a condition on values does not hold."""
    torch._assert_async(condition, message)


def higher_order_name(func: object) -> str | None:
    """The name of an operator that takes functions, such as `cond`, as Dynamo hands it over."""
    return func.__name__ if isinstance(func, torch._ops.HigherOrderOperator) else None


def run_while_tracing(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without the second it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def group_backends(group: Any) -> dict[str, str]:
    """The name of a process group's backend for each type of device that it takes."""
    if not hasattr(group, "_device_types"):  # a bare backend, such as ProcessGroupGloo
        return {"cuda" if group.name() == "nccl" else "cpu": group.name()}
    return {device.type: group._get_backend(device).name() for device in group._device_types}


def around_tree_map(wrapper: Callable[[Any, Iterable[Any]], Any]) -> None:
    """Have each `tree_map` end in `wrapper(unflatten, results)`, which calls its function."""
    spec: Any = torch.utils._pytree.TreeSpec
    earlier = spec.unflatten
    if getattr(earlier, "wrapper", None) is wrapper:
        return

    def unflatten(self: Any, leaves: Iterable[Any]) -> Any:
        if is_dynamo_compiling() or not isinstance(leaves, (map, types.GeneratorType)):
            return earlier(self, leaves)
        return wrapper(functools.partial(earlier, self), leaves)

    unflatten.wrapper = wrapper  # type: ignore[attr-defined]
    spec.unflatten = unflatten


class _VmapState(threading.local):
    def __init__(self) -> None:
        self.crossing = False


_vmap = _VmapState()


def crossing_vmap() -> bool:
    """Whether it is `vmap` that is taking a pytree apart, so that every leaf will be mapped."""
    return _vmap.crossing


def _crossing(state: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = _vmap.crossing
    _vmap.crossing = state
    try:
        return function(*args, **kwargs)
    finally:
        _vmap.crossing = before


def _hook_vmap() -> None:
    # An unbatched tensor must be a pytree leaf for grad and export, and must not be one for vmap.
    # torch does not say who is flattening, so wrap its entry point. tensordict replaces functions
    # below this one, which is why the order of the two imports does not matter.
    earlier = torch._functorch.apis.vmap_impl  # type: ignore[attr-defined]

    def vmap_impl(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def mapped(*inputs: Any, **options: Any) -> Any:
            return _crossing(False, func, *inputs, **options)

        if not is_compiling():
            functools.update_wrapper(mapped, func, ("__name__",), ())  # for torch's messages
        return _crossing(True, earlier, mapped, *args, **kwargs)

    torch._functorch.apis.vmap_impl = vmap_impl  # type: ignore[attr-defined, assignment]


def _hook_safe_globals() -> None:
    # What a user allows is known by its path, which in an old file is another.
    unpickler: Any = torch._weights_only_unpickler
    earlier = unpickler._get_user_allowed_globals
    unpickler._get_user_allowed_globals = lambda: under_old_paths(earlier())


_hook_vmap()
_hook_safe_globals()
