"""Our modules as tensordict's, which is what TorchRL takes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from .._base.errors import brief
from .._base.keys import NestedKey
from .._base.libraries import library
from .._record import Record
from .._storage.foreign import exported, is_foreign, viewed
from ..nn import (
    CompositeDistribution,
    ProbabilisticTensorDictSequential,
    TensorClassModuleBase,
    TensorDictModuleBase,
    set_interaction_type,
    set_skip_existing,
)


def to_torchrl_module(module: TensorDictModuleBase | TensorClassModuleBase[Any, Any]) -> Any:
    """A module of `typedtd.nn` as one that TorchRL's environments, collectors and losses take.

    It holds the module as `.module`, and so has the same parameters. It writes the outputs to the
    tensordict that it is given, and TorchRL's exploration type decides how it acts.
    """
    if isinstance(module, TensorClassModuleBase):
        module = module.as_td_module(inplace=True)
    if not isinstance(module, TensorDictModuleBase):
        hint = ". Wrap it in a TensorDictModule" * isinstance(module, nn.Module)
        if type(module).__module__.startswith(("tensordict.", "torchrl.")):
            hint = ". TorchRL takes that as it is"
        raise TypeError(f"expected a module of typedtd.nn, not {brief(module)}{hint}")
    return _derive(TorchRLActor if hasattr(module, "get_dist") else TorchRLModule)(module)


@functools.cache
def _derive(cls: type) -> type:
    """TorchRL goes by tensordict's base class, which can only be named once that is imported."""
    return type(cls.__name__, (cls, library("tensordict.nn").TensorDictModuleBase), {})


@contextmanager
def _following_tensordict() -> Iterator[None]:
    """Have our modules follow the blocks that are open for tensordict's."""
    peer = library("tensordict.nn")
    with ExitStack() as blocks:
        if (kind := peer.probabilistic.interaction_type()) is not None:
            blocks.enter_context(set_interaction_type(kind.value, thread_local=True))
        if mode := peer.skip_existing():
            blocks.enter_context(set_skip_existing(mode, thread_local=True))
        yield


def _view(tensordict: Any) -> Any:
    if not is_foreign(tensordict):
        hint = ". Call its .module on a record" * isinstance(tensordict, Record)
        raise TypeError(f"expected one of tensordict's containers, not {brief(tensordict)}{hint}")
    return viewed(tensordict, None)


class TorchRLModule(nn.Module):
    """Runs one of our modules on a live view of a tensordict."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        self.in_keys, self.out_keys = list(module.in_keys), list(module.out_keys)

    def __reduce__(self) -> tuple[Any, ...]:
        return to_torchrl_module, (self.module,), vars(self)

    def forward(self, tensordict: Any) -> Any:
        """Add the outputs. Only several samples for each row come in a new tensordict."""
        record = _view(tensordict)
        with _following_tensordict():
            result = self.module(record)
        if result is record:
            return tensordict
        if len(result._batch) > len(record._batch):
            return exported(result)
        return tensordict.update(exported(result))


class TorchRLActor(TorchRLModule):
    """One that has a distribution, for which TorchRL's losses ask."""

    @property
    def log_prob_keys(self) -> list[NestedKey]:
        """The keys of the log-probabilities."""
        return list(self.module.log_prob_keys)

    @property
    def dist_sample_keys(self) -> list[NestedKey]:
        """The keys of the samples."""
        return list(self.module.dist_sample_keys)

    def get_dist_params(self, tensordict: Any) -> Any:
        """Add the distribution's arguments."""
        if isinstance(self.module, ProbabilisticTensorDictSequential):
            with _following_tensordict():
                self.module.get_dist_params(record := _view(tensordict), record)
        return tensordict

    def get_dist(self, tensordict: Any) -> Any:
        """The distribution. As with tensordict's modules, its arguments are added."""
        record = _view(tensordict)
        out = [record] * isinstance(self.module, ProbabilisticTensorDictSequential)
        with _following_tensordict():
            return _export_dist(self.module.get_dist(record, *out), tensordict)

    def build_dist_from_params(self, tensordict: Any) -> Any:
        """The distribution, from the arguments that are there."""
        return _export_dist(self.module.build_dist_from_params(_view(tensordict)), tensordict)


def _export_dist(dist: Any, tensordict: Any) -> Any:
    if not isinstance(dist, CompositeDistribution):
        return dist
    composite = library("tensordict.nn").CompositeDistribution
    return composite.from_distributions(tensordict, dict(dist.dists))
