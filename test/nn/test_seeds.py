"""A generator, or a seed, that the record holds."""

import pytest
import torch
from support import refused
from torch.distributions import Normal

from typedtd import LockedError, MetaData, NonTensorData, TensorDict, TypedTensorDict
from typedtd.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModuleWrapper,
    TensorDictSequential,
)


def sampler(**options):
    return ProbabilisticTensorDictModule(
        "loc",
        "x",
        distribution_class=Normal,
        distribution_kwargs={"scale": 1.0},
        default_interaction_type="random",
        generator="rng",
        **options,
    )


def first_draw(seed):
    return torch.randn(3, generator=torch.Generator().manual_seed(seed))


CALLS = {
    "in place": lambda record: sampler()(record),
    "elsewhere": lambda record: sampler()(record, tensordict_out=TensorDict()),
    "several": lambda record: sampler(num_samples=1)(record)[0],
    "selected": lambda r: ProbabilisticTensorDictSequential(sampler(), selected_out_keys="x")(r),
    "wrapped": lambda r: TensorDictSequential(TensorDictModuleWrapper(sampler()), inplace=False)(r),
}
SEEDS = [NonTensorData(5), MetaData(5), torch.tensor(5), torch.tensor([5], dtype=torch.int32)]


@pytest.mark.parametrize("seed", SEEDS, ids=repr)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_call_advances_the_seed(call, seed):
    record, state = TensorDict(loc=torch.zeros(3), rng=seed), torch.get_rng_state()
    earlier = record.copy()
    assert call(record)["x"].equal(first_draw(5))
    following = int(record["rng"])
    assert following != 5 == earlier["rng"] and type(record.get("rng")) is type(earlier.get("rng"))
    assert call(record)["x"].equal(first_draw(following))
    assert torch.get_rng_state().equal(state)


def test_a_typed_record_holds_its_seed():
    class Seeded(TypedTensorDict):
        loc: torch.Tensor
        rng: MetaData[int]
        x: torch.Tensor | None = None

    record = sampler()(Seeded(loc=torch.zeros(3), rng=5, batch_size=[3])).validate()
    assert record.x.equal(first_draw(5)) and record.rng != 5


def test_a_generator_or_nothing():
    generator = NonTensorData(torch.Generator().manual_seed(5))
    assert sampler()(TensorDict(loc=torch.zeros(3), rng=generator))["x"].equal(first_draw(5))
    torch.manual_seed(6)
    assert sampler()(TensorDict(loc=torch.zeros(3)))["x"].equal(first_draw(6))


def test_a_seed_that_cannot_be_used():
    for seed in (torch.arange(3), torch.tensor(1.5), "text"):
        record = TensorDict(loc=torch.zeros(3), rng=seed)
        with refused("rng", "torch.Generator", unchanged=record):
            sampler()(record)
    record = TensorDict(loc=torch.zeros(3), rng=5).lock_()
    with refused("locked", unchanged=record, error=LockedError):
        sampler()(record, tensordict_out=TensorDict())
