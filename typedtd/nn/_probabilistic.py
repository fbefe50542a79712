"""A module that makes a distribution of a record's values, and writes a sample of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._api.collection import TensorCollection, TensorDict
from .._base.errors import brief
from .._base.keys import NestedKey, to_path, unravel_key
from .._base.processes import Lineage
from .._base.torch import is_compiling, version_of
from .._record import Record, to_batch
from ._access import (
    IGNORED,
    Keys,
    check_record,
    destination,
    overlaps,
    read,
    suffixed,
    to_keys,
    write,
    write_one,
)
from ._base import Transform
from ._composite import CompositeDistribution, sample_keys
from ._distributions import Delta
from ._interaction import (
    InteractionType,
    draw,
    draw_and_score,
    interaction_type,
    statistic,
    to_interaction,
)
from ._seeds import drawing_from, read_seed


class ProbabilisticTensorDictModule(Transform):
    """Makes a distribution of the values at `in_keys`, and binds `out_keys` to a value of it.

    Args:
        in_keys: Keys whose last names are the distribution's keywords, or a dict from its
            keywords to keys.
        out_keys: The sample's key. Those of a `CompositeDistribution` need not be given.
        default_interaction_type: Which value to take outside `set_interaction_type`.
        distribution_class: The class, or any function that gives a distribution.
        distribution_kwargs: More arguments for it. A `TensorDictParams` moves with the module.
        return_log_prob: Write the value's log-probability too. A distribution that has
            `rsample_and_log_prob` or `sample_and_log_prob` draws and scores in that one call.
        log_prob_keys: Where, for each out key; by default at `<key>_log_prob`.
        log_prob_key: The same, for a single out key.
        cache_dist: Use the last distribution again while its tensors are the same and unchanged,
            unless it records gradients.
        n_empirical_estimate: How many samples estimate a mean that has no formula.
        num_samples: Dimensions of samples to put before the batch. The result is a new record.
        generator: What to draw from in place of torch's own generator, or a seed for one. A copy
            of the module in another process draws other values. Or the key at which the input may
            have a generator or a seed; each call replaces that seed with the next.
    """

    def __init__(
        self,
        in_keys: Keys | Mapping[str, NestedKey],
        out_keys: Keys | None = None,
        *,
        default_interaction_type: InteractionType | str = InteractionType.DETERMINISTIC,
        distribution_class: Callable[..., Distribution] = Delta,
        distribution_kwargs: Mapping[str, Any] | None = None,
        return_log_prob: bool = False,
        log_prob_keys: Sequence[NestedKey] | None = None,
        log_prob_key: NestedKey | None = None,
        cache_dist: bool = False,
        n_empirical_estimate: int = 1000,
        num_samples: int | Sequence[int] | None = None,
        generator: torch.Generator | int | NestedKey | None = None,
    ) -> None:
        super().__init__()
        if not callable(distribution_class):
            raise TypeError(f"distribution_class is a class, not {brief(distribution_class)}")
        if isinstance(generator, (str, tuple)):
            generator = unravel_key(generator)
        elif generator is not None and not isinstance(generator, (torch.Generator, int)):
            raise TypeError(
                f"generator is a torch.Generator, a seed or a key, not {brief(generator)}"
            )
        self.in_keys: list[NestedKey]
        if isinstance(in_keys, Mapping):
            self.in_keys, keywords = to_keys(list(in_keys.values()), "in_keys"), list(in_keys)
        else:
            self.in_keys = to_keys(in_keys, "in_keys")
            keywords = [to_path(key)[-1] for key in self.in_keys]
        if len(set(keywords)) < len(keywords):
            raise ValueError(f"two in_keys give the same keyword: {self.in_keys}. Pass a dict")
        self.dist_keys: list[str] = keywords
        self.distribution_class: Callable[..., Distribution] = distribution_class
        if not isinstance(distribution_kwargs, torch.nn.Module):
            distribution_kwargs = {} if distribution_kwargs is None else {**distribution_kwargs}
        self.distribution_kwargs: Any = distribution_kwargs
        self.dist_sample_keys: list[NestedKey] = self._choose_sample_keys(out_keys)
        self.log_prob_keys: list[NestedKey] = self._choose_log_prob_keys(
            log_prob_keys, log_prob_key
        )
        samples = [key for key in self.dist_sample_keys if key != IGNORED]
        if return_log_prob and any([overlaps(key, samples) for key in self.log_prob_keys]):
            raise ValueError(
                f"the log-probabilities at {self.log_prob_keys} would replace {samples}"
            )
        self.out_keys: list[NestedKey] = self.dist_sample_keys + (
            self.log_prob_keys if return_log_prob else []
        )
        self.default_interaction_type: InteractionType = to_interaction(default_interaction_type)
        self.return_log_prob: bool = return_log_prob
        self.cache_dist: bool = cache_dist
        self.n_empirical_estimate: int = n_empirical_estimate
        self.num_samples: torch.Size | None = (
            None if num_samples is None else torch.Size(to_batch(num_samples))
        )
        self.generator: torch.Generator | int | NestedKey | None = generator
        self._cached: tuple[Any, ...] | None = None
        self._lineage = Lineage()

    def _choose_sample_keys(self, out_keys: Keys | None) -> list[NestedKey]:
        given = None if out_keys is None else to_keys(out_keys, "out_keys")
        cls, options = self.distribution_class, self.distribution_kwargs
        if not (isinstance(cls, type) and issubclass(cls, CompositeDistribution)):
            return [IGNORED] if given is None else given
        if "distribution_map" not in options:
            if cls is not CompositeDistribution and given is not None:  # it has a map of its own
                return given
            raise ValueError(
                "a CompositeDistribution needs distribution_kwargs['distribution_map']; "
                "a subclass that has its own needs out_keys"
            )
        names = list(options["distribution_map"])
        keys = sample_keys(names, options.get("name_map"))
        if given is None or set(given) == set(keys):
            return keys if given is None else given
        if options.get("name_map") or len(given) != len(keys):
            raise ValueError(f"out_keys is {given}, but the distribution writes {keys}")
        options["name_map"] = dict(zip(names, given, strict=True))
        return given

    def _choose_log_prob_keys(self, many: Any, one: NestedKey | None) -> list[NestedKey]:
        if many is not None and one is not None:
            raise ValueError("give log_prob_key or log_prob_keys, not both")
        if many is None and one is None:
            return [suffixed(key, "_log_prob") for key in self.dist_sample_keys]
        if isinstance(many, tuple) and len(self.dist_sample_keys) > 1:  # so not one nested key
            many = list(many)
        keys = to_keys(many, "log_prob_keys") if one is None else [unravel_key(one)]
        if len(keys) != len(self.dist_sample_keys):
            raise ValueError(f"expected a log-probability key for each of {self.dist_sample_keys}")
        return keys

    @property
    def log_prob_key(self) -> NestedKey:
        """The only one of `log_prob_keys`."""
        return only_key(self.log_prob_keys)

    @property
    def dist_params_keys(self) -> list[NestedKey]:
        """The keys of the distribution's arguments."""
        return self.in_keys

    def get_dist(self, tensordict: TensorCollection) -> Distribution:
        """The distribution that a record's values make."""
        check_record(tensordict, "the input")
        arguments = {}
        for at, key in enumerate(self.in_keys):
            arguments[self.dist_keys[at]] = read(tensordict, key)
        if not self.cache_dist or is_compiling():
            return self.distribution_class(**arguments, **self.distribution_kwargs)
        values = [*arguments.values(), *self.distribution_kwargs.values()]
        tensors = [t for v in values for t in (v._tensors() if isinstance(v, Record) else [v])]
        if torch.is_grad_enabled() and any([getattr(t, "requires_grad", False) for t in tensors]):
            # `backward` frees the graph of whatever the distribution has computed.
            return self.distribution_class(**arguments, **self.distribution_kwargs)
        versions = [version_of(t) if isinstance(t, Tensor) else None for t in tensors]
        stamp = list(map(id, tensors)), versions, torch.is_grad_enabled()
        if self._cached is None or self._cached[0] != stamp or None in versions:
            built = self.distribution_class(**arguments, **self.distribution_kwargs)
            self._cached = stamp, built, tensors  # kept, so their ids stay theirs
        dist: Distribution = self._cached[1]
        return dist

    def build_dist_from_params(self, tensordict: TensorCollection) -> Distribution:
        """The same as `get_dist`."""
        return self.get_dist(tensordict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cached": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_lineage": Lineage(), **state})  # type: ignore[no-untyped-call]

    def log_prob(self, tensordict: TensorCollection, *, dist: Distribution | None = None) -> Any:
        """The log-probability of a record's sample: a tensor, or for a composite a record."""
        dist = self.get_dist(tensordict) if dist is None else dist
        pairs = self._compute_log_probs(
            dist, [read(tensordict, key) for key in self.dist_sample_keys]
        )
        if isinstance(dist, CompositeDistribution):
            return TensorDict(dict(pairs), tensordict._batch)
        return pairs[0][1]

    def _split(self, dist: Any) -> list[Any]:
        """The distribution of each sample key."""
        if hasattr(dist, "dists") and isinstance(dist, CompositeDistribution):  # ABCs are slow
            return [dist.dists[key] for key in self.dist_sample_keys]
        if len(self.dist_sample_keys) != 1:
            raise RuntimeError(
                f"{type(dist).__name__} gives one sample, but out_keys is {self.dist_sample_keys}"
            )
        return [dist]

    def _compute_log_probs(self, dist: Any, samples: list[Any]) -> list[tuple[NestedKey, Any]]:
        parts = zip(self.log_prob_keys, self._split(dist), samples, strict=True)
        return [(key, part.log_prob(sample)) for key, part, sample in parts]

    def _draw(self, dist: Any, kind: InteractionType) -> Any:
        shape = () if self.num_samples is None else tuple(self.num_samples)
        if kind is InteractionType.RANDOM:
            return draw(dist, shape)
        value = statistic(dist, kind, self.n_empirical_estimate)
        return value.expand((*shape, *value.shape)) if shape else value

    def _sample(self, dist: Any) -> tuple[list[Any], list[Any] | None]:
        """A value of each part, and if they are wanted, their log-probabilities."""
        kind = interaction_type()
        kind = self.default_interaction_type if kind is None else kind
        if not self.return_log_prob:
            return [self._draw(part, kind) for part in self._split(dist)], None
        pairs = []
        for part in self._split(dist):
            if kind is InteractionType.RANDOM:
                pairs.append(draw_and_score(part, self.num_samples or (), part.has_rsample))
            else:
                value = self._draw(part, kind)
                pairs.append((value, part.log_prob(value)))
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def _transform(self, record: Any, out: Any, dist: Any = None) -> Any:
        dist = self.get_dist(record) if dist is None else dist
        generator, seeds = (None, []) if self.generator is None else self._choose_generator(record)
        if generator is None:
            samples, scores = self._sample(dist)
        else:
            with drawing_from(generator):
                samples, scores = self._sample(dist)
        keys = self.dist_sample_keys
        is_inplace = out is None and self.num_samples is None
        is_usual = is_inplace and scores is None and not seeds
        if is_usual and len(keys) == 1 and keys == self.out_keys and keys[0] != IGNORED:
            return write_one(record, keys[0], samples[0])
        pairs = [(key, samples[at]) for at, key in enumerate(keys) if key != IGNORED]
        if scores is not None:
            pairs += zip(self.log_prob_keys, scores, strict=True)
        if is_inplace:
            return write(record, self._keep_selected(pairs) + seeds)
        write(record, seeds)
        if self.num_samples is not None and out is None:
            record = record._expand_batch((*self.num_samples, *record._batch))
        return write(destination(record, True, out), self._keep_selected(pairs))

    def _list_seed_keys(self) -> list[NestedKey]:
        return [self.generator] if isinstance(self.generator, (str, tuple)) else []

    def _choose_generator(self, record: Any) -> tuple[torch.Generator | None, list[Any]]:
        """What to draw from, and for `write`, the record's next seed if it has one."""
        source = self.generator
        if isinstance(source, (str, tuple)):
            held = read(record, source, False)
            if held is None or isinstance(held, torch.Generator):
                return held, []
            seed, following = read_seed(record, source)
            return self._make_generator(record, seed), [(source, following)]
        if not isinstance(source, torch.Generator):  # only now is the device known
            source = self.generator = self._make_generator(record, source or 0)
        self._lineage.diverge(source)
        return source, []

    def _make_generator(self, record: Any, seed: int) -> torch.Generator:
        tensors = record._keep_keys(self.in_keys, True, True)._tensors()
        return torch.Generator(tensors[0].device if tensors else "cpu").manual_seed(seed)


def only_key(keys: list[NestedKey]) -> NestedKey:
    """The one log-probability key of a module that has one."""
    if len(keys) != 1:
        raise RuntimeError(f"there is no single log_prob_key among {keys}. Use log_prob_keys")
    return keys[0]
