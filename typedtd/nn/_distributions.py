"""Distributions, over tensors and over records, and parts for building them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints
from torch.nn import functional
from typing_extensions import Self

from .._api.collection import TensorCollection, TensorDict
from .._base.errors import brief
from .._base.keys import NestedKey, unravel_key
from ._access import check_record, read, suffixed, write
from ._interaction import InteractionType, draw, statistic


class Delta(Distribution):
    """All of the probability at one value, whose last dimension is the event by default.

    Its `log_prob` is infinite within `atol` and `rtol` of that value, and minus that elsewhere.
    """

    has_rsample: bool = True

    def __init__(
        self,
        param: Tensor,
        atol: float = 1e-6,
        rtol: float = 1e-6,
        batch_shape: Sequence[int] | None = None,
        event_shape: Sequence[int] | None = None,
    ) -> None:
        self.param: Tensor = param
        self.atol: float = atol
        self.rtol: float = rtol
        if batch_shape is not None:
            rank = len(batch_shape)
        else:
            rank = max(param.ndim - (1 if event_shape is None else len(event_shape)), 0)
        super().__init__(param.shape[:rank], param.shape[rank:], validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        """None."""
        return {}

    @property
    def mean(self) -> Tensor:
        """The value."""
        return self.param

    @property
    def mode(self) -> Tensor:
        """The value."""
        return self.param

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """The value, expanded."""
        return self.param.expand((*sample_shape, *self.param.shape))

    def log_prob(self, value: Tensor) -> Tensor:
        """Infinity for each event that is the value, and minus infinity for the others."""
        same = torch.isclose(value, self.param, self.rtol, self.atol)
        for _ in self.event_shape:
            same = same.all(-1)
        return torch.where(same, math.inf, -math.inf)


class _BiasedSoftplus(nn.Module):
    """A softplus that gives `bias` at zero, and never less than `floor`."""

    def __init__(self, bias: float = 1.0, floor: float = 0.01) -> None:
        super().__init__()
        self.shift, self.floor = math.log(math.expm1(bias - floor)), floor

    def forward(self, x: Tensor) -> Tensor:
        return functional.softplus(x + self.shift) + self.floor


def _expln(x: Tensor) -> Tensor:
    return x.clamp(max=0).exp() + x.relu().log1p()


_MAPPINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softplus": nn.Softplus(),
    "exp": torch.exp,
    "relu": torch.relu,
    "expln": _expln,
    "none": nn.Identity(),
}


def _mapping(name: str) -> Callable[[Tensor], Tensor]:
    if name in _MAPPINGS:
        return _MAPPINGS[name]
    words = str(name).split("_")
    try:
        if words[:2] == ["biased", "softplus"] and len(words) <= 4:
            return _BiasedSoftplus(*map(float, words[2:]))
    except ValueError:
        pass
    raise ValueError(
        f"scale_mapping is a function, one of {', '.join(_MAPPINGS)}, or biased_softplus_<bias> or "
        f"biased_softplus_<bias>_<floor> with the bias above the floor, not {brief(name)}"
    )


class NormalParamExtractor(nn.Module):
    """Splits the last dimension of a tensor into a location and a positive scale.

    Args:
        scale_mapping: What makes the second half positive: a function, "softplus", "exp", "relu",
            "expln", "none", or "biased_softplus_<bias>", which maps zero to that bias.
        scale_lb: The smallest scale.
    """

    def __init__(
        self,
        scale_mapping: str | Callable[[Tensor], Tensor] = "biased_softplus_1.0",
        scale_lb: float = 1e-4,
    ) -> None:
        super().__init__()
        self.scale_mapping: Callable[[Tensor], Tensor] = (
            scale_mapping if callable(scale_mapping) else _mapping(scale_mapping)
        )
        self.scale_lb: float = scale_lb

    def forward(self, tensor: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """The location, the scale, and any other arguments as they came."""
        if not tensor.ndim or tensor.shape[-1] % 2:
            raise ValueError(f"cannot halve the last dimension of shape {list(tensor.shape)}")
        loc, scale = tensor.chunk(2, -1)
        return (loc, self.scale_mapping(scale).clamp_min(self.scale_lb), *others)


def sample_keys(names: Any, name_map: Mapping[Any, NestedKey] | None) -> list[NestedKey]:
    """The keys that the distributions of these names write."""
    renamed = _by_key(name_map, names, "name_map")
    keys = [unravel_key(renamed.get(unravel_key(name), name)) for name in names]
    if len(set(keys)) < len(keys):
        raise ValueError(f"two distributions would write the same key: {keys}")
    return keys


def _by_key(given: Mapping[Any, Any] | None, names: Any, what: str) -> dict[NestedKey, Any]:
    known = [unravel_key(name) for name in names]
    found = {unravel_key(key): value for key, value in (given or {}).items()}
    if unknown := [key for key in found if key not in known]:
        raise KeyError(f"{what} has {unknown}, but the distributions are {known}")
    return found


class CompositeDistribution(Distribution, Mapping[NestedKey, Distribution]):
    """Independent distributions, by the key of their samples in a record.

    Args:
        params: A record that holds, under each name, a record of that distribution's arguments.
        distribution_map: The class of each name.
        name_map: The key of a name's samples, where it is not the name.
        extra_kwargs: More arguments for some of the names.
        log_prob_key: Where `log_prob_composite` puts the total.
        entropy_key: Where `entropy_composite` does.
    """

    def __init__(
        self,
        params: TensorCollection,
        distribution_map: Mapping[Any, Callable[..., Distribution]],
        *,
        name_map: Mapping[Any, NestedKey] | None = None,
        extra_kwargs: Mapping[Any, Mapping[str, Any]] | None = None,
        log_prob_key: NestedKey | None = None,
        entropy_key: NestedKey | None = None,
    ) -> None:
        check_record(params, "params")
        extras = _by_key(extra_kwargs, distribution_map, "extra_kwargs")
        keys = sample_keys(distribution_map, name_map)
        self.dists: dict[NestedKey, Distribution] = {}
        for key, (name, make) in zip(keys, distribution_map.items(), strict=True):
            own = read(params, unravel_key(name))
            check_record(own, f"the parameters of {name!r}")
            arguments = {argument: read(own, argument) for argument in own._data}
            self.dists[key] = make(**arguments, **extras.get(unravel_key(name), {}))
        self.log_prob_key: NestedKey = log_prob_key or "sample_log_prob"
        self.entropy_key: NestedKey = entropy_key or "entropy"
        super().__init__(torch.Size(params._batch), validate_args=False)

    @classmethod
    def from_distributions(
        cls,
        params: TensorCollection,
        distributions: Mapping[Any, Distribution],
        *,
        name_map: Mapping[Any, NestedKey] | None = None,
        log_prob_key: NestedKey | None = None,
        entropy_key: NestedKey | None = None,
    ) -> Self:
        """One of distributions that exist already. `params` gives only the batch size."""
        composite = cls(params, {}, log_prob_key=log_prob_key, entropy_key=entropy_key)
        keys = sample_keys(distributions, name_map)
        composite.dists = dict(zip(keys, distributions.values(), strict=True))
        return composite

    def __getitem__(self, key: NestedKey) -> Distribution:
        return self.dists[unravel_key(key)]

    def __iter__(self) -> Iterator[NestedKey]:
        return iter(self.dists)

    def __len__(self) -> int:
        return len(self.dists)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dists})"

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        """None: each part checks its own."""
        return {}

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        """Whether every part has it."""
        return all([dist.has_rsample for dist in self.dists.values()])

    def _map_parts(self, step: Callable[[Any], Any], shape: Sequence[int] = ()) -> TensorDict:
        values = {key: step(dist) for key, dist in self.dists.items()}
        return TensorDict(values, (*shape, *self.batch_shape))

    def sample(self, shape: Sequence[int] = ()) -> TensorDict:  # type: ignore[override]
        """A record of a sample of each part."""
        return self._map_parts(lambda dist: dist.sample(torch.Size(shape)), shape)

    def rsample(self, shape: Sequence[int] = ()) -> TensorDict:  # type: ignore[override]
        """The same, with gradients. Every part must have `rsample`."""
        if lacking := [key for key, dist in self.dists.items() if not dist.has_rsample]:
            raise NotImplementedError(f"the distributions of {lacking} have no rsample")
        return self._map_parts(lambda dist: dist.rsample(torch.Size(shape)), shape)

    def sample_and_log_prob(self, shape: Sequence[int] = ()) -> tuple[TensorDict, TensorDict]:
        """A `sample`, and its `log_prob`."""
        sample = self.sample(shape)
        return sample, self.log_prob(sample)

    def rsample_and_log_prob(self, shape: Sequence[int] = ()) -> tuple[TensorDict, TensorDict]:
        """An `rsample`, and its `log_prob`."""
        sample = self.rsample(shape)
        return sample, self.log_prob(sample)

    @property
    def mode(self) -> TensorDict:  # type: ignore[override]
        """A record of each part's mode."""
        return self._map_parts(lambda dist: statistic(dist, InteractionType.MODE))

    @property
    def mean(self) -> TensorDict:  # type: ignore[override]
        """A record of each part's mean, estimated where it has no formula."""
        return self._map_parts(lambda dist: statistic(dist, InteractionType.MEAN))

    @property
    def deterministic_sample(self) -> TensorDict:
        """A record of each part's value for `InteractionType.DETERMINISTIC`."""
        return self._map_parts(lambda dist: statistic(dist, InteractionType.DETERMINISTIC))

    def log_prob(self, sample: TensorCollection) -> TensorDict:  # type: ignore[override]
        """A record of each part's log-probability, at `<key>_log_prob`."""
        return self.log_prob_composite(sample)

    def log_prob_composite(self, sample: TensorCollection, include_sum: bool = False) -> TensorDict:
        """`log_prob`, and with `include_sum` each row's total at `log_prob_key`."""
        check_record(sample, "a sample")
        values = {
            suffixed(key, "_log_prob"): dist.log_prob(read(sample, key))
            for key, dist in self.dists.items()
        }
        batch = sample._batch or tuple(self.batch_shape)
        return _with_total(values, batch, self.log_prob_key if include_sum else None)

    def entropy(self, samples_mc: int = 1) -> TensorDict:  # type: ignore[override]
        """A record of each part's entropy, at `<key>_entropy`.

        A part that has no formula for it is estimated from `samples_mc` samples.
        """
        return self.entropy_composite(samples_mc)

    def entropy_composite(self, samples_mc: int = 1, include_sum: bool = False) -> TensorDict:
        """`entropy`, and with `include_sum` each row's total at `entropy_key`."""
        values = {suffixed(k, "_entropy"): _entropy(d, samples_mc) for k, d in self.dists.items()}
        total_key = self.entropy_key if include_sum else None
        return _with_total(values, tuple(self.batch_shape), total_key)

    def cdf(self, sample: TensorCollection) -> TensorCollection:  # type: ignore[override]
        """Add each part's cumulative probability to a sample, at `<key>_cdf`."""
        pairs = [(suffixed(k, "_cdf"), d.cdf(read(sample, k))) for k, d in self.dists.items()]
        write(sample, pairs)
        return sample

    def icdf(self, sample: TensorCollection) -> TensorCollection:  # type: ignore[override]
        """Add, at `<key>_icdf`, the value whose cumulative probability is at `<key>_cdf`."""
        pairs = [
            (suffixed(key, "_icdf"), dist.icdf(read(sample, suffixed(key, "_cdf"))))
            for key, dist in self.dists.items()
        ]
        write(sample, pairs)
        return sample


def _entropy(dist: Any, samples: int) -> Any:
    try:
        return dist.entropy()
    except NotImplementedError:
        return -dist.log_prob(draw(dist, (samples,))).mean(0)


def _with_total(
    values: dict[NestedKey, Tensor], batch: tuple[int, ...], key: NestedKey | None
) -> TensorDict:
    if key is not None:
        rank = len(batch)
        rows = [v.flatten(rank).sum(-1) if v.ndim > rank else v for v in values.values()]
        values = {**values, key: sum(rows[1:], rows[0])}
    return TensorDict(values, batch)
