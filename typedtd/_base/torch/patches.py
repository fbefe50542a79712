"""What typedtd changes in torch, apart from the wrappers of `features`."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from ..old_pickles import under_old_paths
from . import find, lacking, tree_leaves
from .features import Feature, close


def collate_with(cls: type, collate: Callable[[Any], Any]) -> None:
    """Have a `DataLoader` make its batches of a class, and of its subclasses, with a function."""
    if (table := find("utils.data._utils.collate.default_collate_fn_map")) is not None:
        table[cls] = lambda batch, **_: collate(batch)
        return

    def is_ours(value: Any) -> bool:
        leaves = tree_leaves(value, is_leaf=lambda each: isinstance(each, cls))
        return any([isinstance(leaf, cls) for leaf in leaves])

    feature = Feature("default_collate", "utils.data", ("default_collate",), {})
    close(feature, torch.utils.data, "utils.data._utils.collate.default_collate_fn_map", is_ours)


def send_storages_with(reduce: Callable[[torch.UntypedStorage], Any]) -> None:
    """Have `multiprocessing` ask a function how to send a storage. None leaves it to torch."""
    path = "multiprocessing.reductions.reduce_storage"
    earlier = find(path) or lacking(path, "sending a tensor to another process")
    ForkingPickler.register(torch.UntypedStorage, lambda own: reduce(own) or earlier(own))


def _reduce_generator(generator: torch.Generator) -> tuple[Any, ...]:
    """torch would put the state in shared memory, which is gone before a new process opens it."""
    return _generator, (generator.device, generator.get_state().numpy().tobytes())


def _generator(device: torch.device, state: bytes) -> torch.Generator:
    return torch.Generator(device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class ForModules(functools.partial[Any]):
    """The function that a module's `apply` hands to its children."""


def mark_apply_above(cls: type) -> None:
    """Have a parent's `apply` give a `ForModules` to its children, if one is of this class."""
    earlier = torch.nn.Module.apply

    @functools.wraps(earlier)
    def apply(self: torch.nn.Module, fn: Any) -> Any:
        is_above = any([isinstance(child, cls) for child in self.children()])
        return earlier(self, ForModules(fn) if is_above else fn)

    torch.nn.Module.apply = apply  # type: ignore[method-assign]


def around_tree_map(wrapper: Callable[[Any, Iterable[Any]], Any]) -> None:
    """Have each `tree_map` end in `wrapper(unflatten, results)`, which calls its function."""
    spec, earlier = find("utils._pytree.TreeSpec"), find("utils._pytree.TreeSpec.unflatten")
    if earlier is None:
        lacking("utils._pytree.TreeSpec.unflatten", "moving per-row values in tree_map")()
    if getattr(earlier, "wrapper", None) is wrapper:
        return

    def unflatten(self: Any, leaves: Iterable[Any]) -> Any:
        if is_dynamo_compiling() or not isinstance(leaves, (map, types.GeneratorType)):
            return earlier(self, leaves)
        return wrapper(functools.partial(earlier, self), leaves)

    unflatten.wrapper = wrapper  # type: ignore[attr-defined]
    spec.unflatten = unflatten


class _Transforming(threading.local):
    """Which of torch's transforms is taking a pytree apart, or putting one together."""

    def __init__(self) -> None:
        self.crossing = False
        self.differentiating = False


_transforming = _Transforming()


def _is_crossing() -> bool:
    return _transforming.crossing


def is_differentiating() -> bool:
    """Whether it is `grad`, `jacrev` or the like that is taking a pytree apart."""
    return _transforming.differentiating


def _crossing(state: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = _transforming.crossing
    _transforming.crossing = state
    try:
        return function(*args, **kwargs)
    finally:
        _transforming.crossing = before


class VmapCall:
    """Hears of one call of `vmap`. This one changes nothing."""

    def __init__(self, in_dims: Any, out_dims: Any, args: tuple[Any, ...]) -> None:
        self.in_dims = in_dims
        """What `vmap` is to get."""

    def enter(self, inputs: tuple[Any, ...]) -> None:
        """Hear what the function is about to be given."""

    def leave(self, outputs: Any) -> Any:
        """What `vmap` is to get of the function's outputs."""
        return outputs

    def finish(self, results: Any) -> Any:
        """What the caller is to get of `vmap`'s results."""
        return results


_followers: list[type[VmapCall]] = [VmapCall]


def follow_vmap_with(cls: type[VmapCall]) -> None:
    """Have each call of `vmap` make one of these."""
    _followers[0] = cls


def _hook_vmap() -> Callable[[], bool]:
    # An unbatched tensor must be a pytree leaf for grad and export, and must not be one for vmap.
    # torch does not say who is flattening, so wrap its entry point. tensordict replaces functions
    # below this one, which is why the order of the two imports does not matter.
    if (earlier := find("_functorch.apis.vmap_impl")) is None:
        return lacking("_functorch.apis.vmap_impl", "taking a record apart as a pytree")

    def vmap_impl(
        func: Callable[..., Any], in_dims: Any, out_dims: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        call = _followers[0](in_dims, out_dims, args[2:])  # after the randomness and the chunk size

        def mapped(*inputs: Any, **options: Any) -> Any:
            call.enter(inputs)
            return call.leave(_crossing(False, func, *inputs, **options))

        if not is_compiling():
            functools.update_wrapper(mapped, func, ("__name__",), ())  # for torch's messages
        dims = call.in_dims, out_dims
        return call.finish(_crossing(True, earlier, mapped, *dims, *args, **kwargs))

    find("_functorch.apis").vmap_impl = vmap_impl
    return _is_crossing


def mark_differentiation_of(cls: type) -> None:
    """Have `is_differentiating` tell, for the pytrees that hold something of a class."""
    if (earlier := find("_functorch.eager_transforms.tree_flatten")) is None:
        return  # a Jacobian is then right, but has more batch dimensions

    def is_ours(value: Any) -> bool:
        return isinstance(value, cls)

    def tree_flatten(tree: Any, *args: Any, **kwargs: Any) -> Any:
        if not any([is_ours(leaf) for leaf in tree_leaves(tree, is_leaf=is_ours)]):
            return earlier(tree, *args, **kwargs)
        _transforming.differentiating = True
        try:
            return earlier(tree, *args, **kwargs)
        finally:
            _transforming.differentiating = False

    find("_functorch.eager_transforms").tree_flatten = tree_flatten


def _hook_safe_globals() -> None:
    # What a user allows is known by its path, which in an old file is another.
    if (earlier := find("_weights_only_unpickler._get_user_allowed_globals")) is not None:
        unpickler = find("_weights_only_unpickler")
        unpickler._get_user_allowed_globals = lambda: under_old_paths(earlier())


crossing_vmap = _hook_vmap()
"""Whether it is `vmap` that is taking a pytree apart, so that every leaf will be mapped."""
_hook_safe_globals()
ForkingPickler.register(torch.Generator, _reduce_generator)
