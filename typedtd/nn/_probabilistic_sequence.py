"""A sequence that ends in a distribution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch.distributions import Distribution

from .._api.collection import TensorCollection, TensorDict
from .._base.keys import NestedKey, to_path
from ._access import Keys, check_record, destination, present, read, to_keys, write
from ._composite import CompositeDistribution
from ._interaction import InteractionType
from ._probabilistic import ProbabilisticTensorDictModule, only_key
from ._sequence import Stages, TensorDictSequential


class ProbabilisticTensorDictSequential(TensorDictSequential):
    """A `TensorDictSequential` with probabilistic stages, whose distribution can be asked for.

    `get_dist`, `get_dist_params` and `log_prob` leave their input as it is.

    Args:
        modules: As for `TensorDictSequential`, like the other arguments but one.
        partial_tolerant: Skip a stage whose keys are missing.
        return_composite: Whether the distribution is a composite of every probabilistic stage's,
            or the last stage's alone. By default it is, unless the last stage is the only one.
        selected_out_keys: Write only these.
        inplace: Where to write them.
        schema: The input's class, or its keys.
    """

    def __init__(
        self,
        *modules: Stages,
        partial_tolerant: bool = False,
        return_composite: bool | None = None,
        selected_out_keys: Keys | None = None,
        inplace: bool | Literal["empty"] | None = None,
        schema: type[TensorCollection] | Sequence[NestedKey] | None = None,
    ) -> None:
        self._composite = return_composite
        # A subclass may put a class between, whose constructor lacks the newer arguments.
        options: dict[str, Any] = {} if schema is None else {"schema": schema}
        super().__init__(*modules, partial_tolerant=partial_tolerant, inplace=inplace, **options)
        if selected_out_keys is not None:
            self.select_out_keys(*to_keys(selected_out_keys, "selected_out_keys"))

    def _install(self, items: list[tuple[Any, Any]]) -> None:
        kinds = [_is_probabilistic(stage) for _, stage in items]
        if self._composite is False and any(kinds) and not kinds[-1]:
            raise TypeError("with return_composite=False, the last stage must be probabilistic")
        super()._install(items)

    def _make_part(self, items: list[tuple[str, Any]]) -> TensorDictSequential:
        if not any([_is_probabilistic(stage) for _, stage in items]):
            return super()._make_part(items)
        stages, tolerant = self._pack_stages(items), self.partial_tolerant
        return ProbabilisticTensorDictSequential(stages, partial_tolerant=tolerant)

    def _list_heads(self) -> list[Any]:
        """The stages that the distribution is made of."""
        heads = [stage for stage in self._list_stages() if _is_probabilistic(stage)]
        return heads if self.return_composite else heads[-1:]

    @property
    def return_composite(self) -> bool:
        """Whether the distribution is a composite of every probabilistic stage's."""
        if self._composite is not None:
            return self._composite
        kinds = [_is_probabilistic(stage) for stage in self._list_stages()]
        return any(kinds[:-1]) or not any(kinds)

    @property
    def det_part(self) -> TensorDictSequential:
        """The stages before the last probabilistic one."""
        return super()._make_part(self._list_items()[: self._find_last()])

    def _find_last(self) -> int:
        places = [at for at, stage in enumerate(self._list_stages()) if _is_probabilistic(stage)]
        if not places:
            raise RuntimeError("no stage of this sequence is probabilistic")
        return places[-1]

    @property
    def log_prob_keys(self) -> list[NestedKey]:
        """The keys of the log-probabilities."""
        return [key for head in self._list_heads() for key in head.log_prob_keys]

    @property
    def log_prob_key(self) -> NestedKey:
        """The only one of `log_prob_keys`."""
        return only_key(self.log_prob_keys)

    @property
    def dist_params_keys(self) -> list[NestedKey]:
        """The keys of the distribution's arguments."""
        return [key for head in self._list_heads() for key in head.dist_params_keys]

    @property
    def dist_sample_keys(self) -> list[NestedKey]:
        """The keys of its samples."""
        return [key for head in self._list_heads() for key in head.dist_sample_keys]

    @property
    def num_samples(self) -> torch.Size:
        """The dimensions that sampling puts before the batch."""
        heads = [stage for stage in self._list_stages() if _is_probabilistic(stage)]
        return torch.Size([size for head in heads[::-1] for size in head.num_samples or ()])

    @property
    def default_interaction_type(self) -> InteractionType:
        """That of the last probabilistic stage."""
        kind: InteractionType = self._list_stages()[self._find_last()].default_interaction_type
        return kind

    def get_dist_params(
        self, tensordict: TensorCollection, tensordict_out: TensorCollection | None = None
    ) -> TensorCollection:
        """A copy of a record after `det_part`, or `tensordict_out` with what that wrote."""
        check_record(tensordict, "the input")
        stages = self._list_stages()[: self._find_last()]
        result: TensorCollection = self._run(self._make_scratch(tensordict), stages)
        if tensordict_out is None:
            return result
        keys = dict.fromkeys([key for stage in stages for key in stage.out_keys])
        write(destination(tensordict, True, tensordict_out), present(result, keys))
        return tensordict_out

    def get_dist(
        self, tensordict: TensorCollection, tensordict_out: TensorCollection | None = None
    ) -> Distribution:
        """The distribution for a record.

        In a composite, later parts depend on the samples that the record has, or else on new ones.
        """
        if not self.return_composite:
            params = self.get_dist_params(tensordict, tensordict_out)
            dist: Distribution = self._make_head_dist(self._list_stages()[-1], params, tensordict)
            return dist
        check_record(tensordict, "the input")
        record, dists, last = self._make_scratch(tensordict), [], self._find_last()
        for at, stage in enumerate(self._list_stages()[: last + 1]):
            if not _is_probabilistic(stage):
                record = self._run(record, [stage])
                continue
            dists.append(stage.get_dist(record))
            if at == last:
                break
            given = present(tensordict, stage.dist_sample_keys)
            if len(given) < len(stage.dist_sample_keys):
                if isinstance(stage, ProbabilisticTensorDictModule):
                    record = stage._transform(record, None, dists[-1])
                else:
                    record = stage(record)
            elif not isinstance(stage, ProbabilisticTensorDictModule):
                record = write(stage(record), given)  # for the other keys that it writes
        if tensordict_out is not None:
            write(tensordict_out, present(record, self.dist_params_keys))
        return self._join(tensordict, dists)

    @staticmethod
    def _make_head_dist(head: Any, params: Any, record: Any) -> Any:
        lacking = [key for key in head.in_keys if not params._has(to_path(key))]
        if lacking:  # `tensordict_out` has only what the stages wrote
            params = write(params._copy(True), present(record, lacking))
        return head.get_dist(params)

    def build_dist_from_params(self, tensordict: TensorCollection) -> Distribution:
        """The distribution for a record that has its arguments already. No other stage runs."""
        dists: list[Distribution] = [
            h.build_dist_from_params(tensordict) for h in self._list_heads()
        ]
        return self._join(tensordict, dists) if self.return_composite else dists[0]

    def _join(self, record: Any, dists: list[Any]) -> CompositeDistribution:
        parts: dict[NestedKey, Any] = {}
        for head, dist in zip(self._list_heads(), dists, strict=True):
            is_composite = isinstance(dist, CompositeDistribution)
            parts.update(dist.dists if is_composite else {head.dist_sample_keys[0]: dist})
        return CompositeDistribution.from_distributions(record, parts)

    def log_prob(
        self,
        tensordict: TensorCollection,
        tensordict_out: TensorCollection | None = None,
        *,
        dist: Distribution | None = None,
    ) -> Any:
        """The log-probability of a record's samples: a tensor, or for a composite a record."""
        dist = self.get_dist(tensordict, tensordict_out) if dist is None else dist
        if not self.return_composite:
            return self._list_heads()[0].log_prob(tensordict, dist=dist)
        if not isinstance(dist, CompositeDistribution):
            raise TypeError(f"expected a CompositeDistribution, not a {type(dist).__name__}")
        keys = zip(self.log_prob_keys, self.dist_sample_keys, strict=True)
        values = {name: dist.dists[key].log_prob(read(tensordict, key)) for name, key in keys}
        return TensorDict(values, tensordict._batch)


def _is_probabilistic(stage: object) -> bool:
    if isinstance(stage, ProbabilisticTensorDictSequential):
        return any([_is_probabilistic(inner) for inner in stage._list_stages()])
    return isinstance(stage, ProbabilisticTensorDictModule)
