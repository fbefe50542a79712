"""The only package that touches torch's private parts, or patches it.

If a release lacks one of those, the feature that needs it raises, and the import does not.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

__all__ = [
    "CPU",
    "MappingKey",
    "assert_in_graph",
    "bump_versions",
    "can_fuse",
    "can_read",
    "empty_on_cpu",
    "find",
    "foreach",
    "group_backends",
    "has_storage",
    "higher_order_name",
    "in_compiled_call",
    "is_bare",
    "is_compiling",
    "is_mapped",
    "join_as_is",
    "lacking",
    "module_tables",
    "no_torch_function",
    "ragged_dim",
    "raw_storage_of",
    "register_pytree_node",
    "requires_grad",
    "run_while_tracing",
    "shared_bytes",
    "shares_memory",
    "stated_longest",
    "storage_of",
    "submodules",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
    "unwrapped",
    "version_of",
    "view_base",
    "without_subclasses",
]

_F = TypeVar("_F", bound=Callable[..., Any])


def find(path: str) -> Any:
    """What torch has at a dotted path below it, or None."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return None


def lacking(path: str, feature: str) -> Callable[..., NoReturn]:
    """A stand-in for a function of torch's, which raises once a feature needs it."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"{feature} needs torch.{path}, which torch {torch.__version__} lacks. Upgrade typedtd"
        )

    return refuse


def needed(path: str, feature: str) -> Any:
    return find(path) or lacking(path, feature)


_TREES = "taking a record apart as a pytree"
MappingKey = needed("utils._pytree.MappingKey", _TREES)
tree_flatten = needed("utils._pytree.tree_flatten", _TREES)
tree_flatten_with_path = needed("utils._pytree.tree_flatten_with_path", _TREES)
tree_leaves = needed("utils._pytree.tree_leaves", _TREES)
tree_map_only = needed("utils._pytree.tree_map_only", _TREES)
tree_unflatten = needed("utils._pytree.tree_unflatten", _TREES)
register_pytree_node = find("utils._pytree.register_pytree_node") or (lambda *_, **__: None)
"""Every record class calls it. Without it, torch's transforms themselves refuse records."""

_ALIASES = "telling whether tensors share memory"
raw_storage_of: Callable[[Tensor], int] = needed("_C._storage_address", _ALIASES)
"""`storage_of`, for an ordinary tensor outside `torch.func`."""
_has_storage: Callable[[Tensor], bool] = needed("_C._has_storage", _ALIASES)

_TRANSFORMS = "allowing for torch.func"
is_transforming = needed("_C._are_functorch_transforms_active", _TRANSFORMS)
_is_wrapped = needed("_C._functorch.is_functorch_wrapped_tensor", _TRANSFORMS)
_is_batched = needed("_C._functorch.is_batchedtensor", _TRANSFORMS)
_unwrap = needed("_C._functorch.get_unwrapped", _TRANSFORMS)

without_modes = needed("_C.DisableTorchFunction", "a dry run")
without_subclasses = needed("_C.DisableTorchFunctionSubclass", "this kind of tensor")
no_torch_function = needed("_C._disabled_torch_function_impl", "a memory-mapped tensor")
_new_shared = needed("UntypedStorage._new_shared", "packing rows in shared memory")
_assert_async = needed("_assert_async", "checking values in compiled code")

# Where torch has no such class, nothing is one.
_FAKE_TENSOR = find("_subclasses.fake_tensor.FakeTensor") or ()
_HIGHER_ORDER = find("_ops.HigherOrderOperator") or ()

_frame_hook = find("_C._dynamo.eval_frame.get_eval_frame_callback") or (lambda: None)

requires_grad = operator.attrgetter("requires_grad")
CPU = torch.device("cpu")
"""For hot paths, as a string is parsed at each call."""

bump_versions = find("_C._increment_version")
empty_on_cpu = find("_C._dynamo.guards._empty_strided_cpu")
"""What compiled code allocates with, in half the time of `torch.empty`."""


def shared_bytes(count: int) -> Tensor:
    """Zeros in shared memory, without making them elsewhere first."""
    storage = _new_shared(count)
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def foreach(name: str) -> Any:
    """The kernel that does a tensor method to lists of tensors, or None."""
    return getattr(torch, f"_foreach_{name}", None)


def can_fuse(tensors: Iterable[Tensor]) -> bool:
    """Whether a `foreach` kernel would do just what a loop does.

    It has no rules for `torch.func`, and under autograd it ties all of its results to one node.
    """
    return not (
        is_transforming()
        or torch.autograd.forward_ad._current_level >= 0
        or (torch.is_grad_enabled() and any(map(requires_grad, tensors)))
    )


def join_as_is(join: Callable[[Any, int], Tensor], tensors: Any, dim: int = 0) -> Tensor:
    """`torch.cat` or `torch.stack`, even of the 16-bit floats that the CPU's autocast refuses."""
    try:
        return join(tensors, dim)
    except RuntimeError:
        if not torch.is_autocast_enabled("cpu"):
            raise
    with torch.autocast("cpu", enabled=False):
        return join(tensors, dim)


def shares_memory(left: Tensor, right: Tensor) -> bool:
    """Whether two tensors are views of one storage."""
    if is_compiling():
        return view_base(left) is view_base(right)
    return storage_of(left) == storage_of(right)


def has_storage(tensor: Tensor) -> bool:
    """Whether a tensor has memory of its own, unlike a sparse one or one inside `vmap`."""
    return unwrapped(tensor) is tensor and _has_storage(tensor)


def storage_of(tensor: Tensor) -> int:
    """A number that is equal for the views of one storage."""
    tensor = unwrapped(tensor)
    if not _has_storage(tensor):
        return id(tensor)
    return raw_storage_of(tensor)


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor inside the wrappers of `torch.func`."""
    while _is_wrapped(tensor):
        tensor = _unwrap(tensor)
    return tensor


def is_mapped(tensor: Tensor) -> bool:
    """Whether `vmap` has hidden a dimension of the tensor."""
    return bool(_is_batched(tensor))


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
_GLOBAL_HOOKS = ("forward", "forward_pre", "backward", "backward_pre")
_module_call = all([hasattr(_hooks, f"_global_{name}_hooks") for name in _GLOBAL_HOOKS]) and find(
    "nn.Module._wrapped_call_impl"
)


def is_bare(module: torch.nn.Module) -> bool:
    """Whether calling a module would only call `forward`, which is quicker to do directly."""
    return not (
        is_dynamo_compiling()  # it has its own way, which takes fewer guards
        or _hooks.Module.__call__ is not _module_call  # a tracer has replaced it, or torch differs
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl is not None
        or _hooks._global_forward_hooks
        or _hooks._global_forward_pre_hooks
        or _hooks._global_backward_hooks
        or _hooks._global_backward_pre_hooks
    )


def assert_in_graph(condition: Tensor, message: str) -> None:
    """Have compiled code raise when a condition on values does not hold."""
    _assert_async(condition, message)


def higher_order_name(func: object) -> str | None:
    """The name of an operator that takes functions, such as `cond`, as Dynamo hands it over."""
    return func.__name__ if isinstance(func, _HIGHER_ORDER) else None


def run_while_tracing(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without the second it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def group_backends(group: Any) -> dict[str, str]:
    """The name of a process group's backend for each type of device that it takes."""
    if not hasattr(group, "_device_types"):  # a bare backend, such as ProcessGroupGloo
        return {"cuda" if group.name() == "nccl" else "cpu": group.name()}
    return {device.type: group._get_backend(device).name() for device in group._device_types}


def in_compiled_call() -> bool:
    """Whether a compiled function is running. Its parts between two graphs count too."""
    return is_compiling() or bool(_frame_hook())


def can_read(tensor: Tensor) -> bool:
    """Whether a tensor has values that the host may wait for."""
    if is_compiling() or tensor.is_meta or isinstance(tensor, _FAKE_TENSOR):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def is_faked() -> bool:
    """Whether new tensors are fake ones, which have no values."""
    return isinstance(torch.empty(0, device="cpu"), _FAKE_TENSOR)


def stated_longest(jagged: Tensor) -> int | None:
    """The length of a jagged tensor's longest row, if it has been told that."""
    return jagged._maybe_max_seqlen  # type: ignore[attr-defined, no-any-return]
