"""A distribution over records."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from typing_extensions import Self

from .._api.collection import TensorCollection, TensorDict
from .._base.keys import NestedKey, unravel_key
from .._base.switches import Switch
from ._access import check_record, read, suffixed, write
from ._interaction import InteractionType, draw, draw_and_score, statistic


class set_composite_lp_aggregate(Switch):  # noqa: N801
    """Takes False: a composite gives a record of log-probabilities, and not their sum.

    As that holds in every thread, `thread_local` has no effect.
    """

    default: ClassVar[bool] = False
    legacy: ClassVar[str] = "Call log_prob_composite(sample, include_sum=True) for the sum"

    def __init__(self, mode: bool = True, *, thread_local: bool = False) -> None:
        super().__init__(mode)


def composite_lp_aggregate(nowarn: bool = False) -> bool:
    """False. As in tensordict, the argument is not used."""
    return set_composite_lp_aggregate.default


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

    log_prob_key: NestedKey = "sample_log_prob"
    entropy_key: NestedKey = "entropy"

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
        self.log_prob_key = log_prob_key or self.log_prob_key
        self.entropy_key = entropy_key or self.entropy_key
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
        self._check_rsample()
        return self._map_parts(lambda dist: dist.rsample(torch.Size(shape)), shape)

    def _check_rsample(self) -> None:
        if lacking := [key for key, dist in self.dists.items() if not dist.has_rsample]:
            raise NotImplementedError(f"the distributions of {lacking} have no rsample")

    def _draw_and_score(self, shape: Sequence[int], reparameterized: bool) -> tuple[Any, Any]:
        pairs = {k: draw_and_score(d, shape, reparameterized) for k, d in self.dists.items()}
        batch = (*shape, *self.batch_shape)
        scores = {suffixed(key, "_log_prob"): pair[1] for key, pair in pairs.items()}
        return TensorDict({k: pair[0] for k, pair in pairs.items()}, batch), TensorDict(
            scores, batch
        )

    def sample_and_log_prob(self, shape: Sequence[int] = ()) -> tuple[TensorDict, TensorDict]:
        """A `sample`, and its `log_prob`."""
        return self._draw_and_score(shape, False)

    def rsample_and_log_prob(self, shape: Sequence[int] = ()) -> tuple[TensorDict, TensorDict]:
        """An `rsample`, and its `log_prob`."""
        self._check_rsample()
        return self._draw_and_score(shape, True)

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

    def log_prob_composite(
        self, sample: TensorCollection, include_sum: bool | None = False
    ) -> TensorDict:
        """`log_prob`, and with `include_sum` each row's total at `log_prob_key`."""
        check_record(sample, "a sample")
        values = {
            suffixed(key, "_log_prob"): dist.log_prob(read(sample, key))
            for key, dist in self.dists.items()
        }
        batch = sample._batch or tuple(self.batch_shape)
        return _with_total(values, batch, self.log_prob_key if include_sum else None)

    def entropy(  # type: ignore[override]
        self,
        samples_mc: int = 1,
        *,
        aggregate_probabilities: bool | None = None,
        include_sum: bool | None = None,
    ) -> TensorDict:
        """A record of each part's entropy, at `<key>_entropy`.

        Args:
            samples_mc: How many samples estimate it, for a part that has no formula.
            aggregate_probabilities: True, which is legacy, is refused.
            include_sum: Add each row's total, at `entropy_key`.
        """
        if aggregate_probabilities:
            raise NotImplementedError(
                "aggregate_probabilities=True asks for a legacy behaviour of tensordict, which "
                "typedtd does not have. Pass include_sum=True"
            )
        return self.entropy_composite(samples_mc, include_sum=include_sum)

    def entropy_composite(
        self, samples_mc: int = 1, include_sum: bool | None = False
    ) -> TensorDict:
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
