"""The distributions and scales that come with the modules."""

import math
import pickle

import pytest
import tensordict.nn
import torch
from support import refused
from torch import nn
from torch.distributions import Normal

import typedtd
from typedtd import TensorDict, TensorDictParams
from typedtd.nn import (
    AddStateIndependentNormalScale,
    CompositeDistribution,
    NormalParamExtractor,
    OneHotCategorical,
    ProbabilisticTensorDictModule,
    TruncatedNormal,
    TruncatedStandardNormal,
    add_custom_mapping,
    biased_softplus,
    composite_lp_aggregate,
    inv_softplus,
    mappings,
    rand_one_hot,
    set_composite_lp_aggregate,
    set_interaction_type,
)

X = torch.linspace(-4, 4, 9)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "name", ["softplus", "exp", "relu", "expln", "none", "biased_softplus", "biased_softplus_2_0.1"]
)
def test_mappings_against_tensordict(name):
    torch.testing.assert_close(mappings(name)(X), tensordict.nn.mappings(name)(X))


def test_inv_softplus_does_not_overflow():
    values = torch.tensor([1e-3, 1, 1000])
    torch.testing.assert_close(nn.functional.softplus(inv_softplus(values)), values)
    assert inv_softplus(1000.0) == 1000 and math.isfinite(inv_softplus(0.0))


def test_a_custom_mapping():
    add_custom_mapping("magnitude", torch.abs)
    assert NormalParamExtractor("magnitude")(torch.tensor([1.0, -2]))[1] == 2
    with refused("magnitude", "'softmax'", error=NotImplementedError):
        mappings("softmax")
    with refused("above", error=ValueError):
        biased_softplus(0.01)


def test_the_scales_of_older_pickles_open():
    old = typedtd._BiasedSoftplus.__new__(typedtd._BiasedSoftplus)
    old.__setstate__({**vars(nn.Module()), "shift": inv_softplus(1.9), "floor": 0.1})
    for module in (old, pickle.loads(pickle.dumps(old))):
        torch.testing.assert_close(module(X), biased_softplus(2, 0.1)(X))
    assert pickle.loads(b"ctypedtd\n_expln\n.")(X).equal(mappings("expln")(X))


@pytest.mark.parametrize("make_param", [True, False])
def test_a_state_independent_scale(make_param):
    ours, theirs = (
        lib.AddStateIndependentNormalScale(9, init_value=0.5, make_param=make_param)
        for lib in (typedtd.nn, tensordict.nn)
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(ours(X.expand(2, 9), 7), theirs(X.expand(2, 9), 7))
    assert len(list(ours.parameters())) == make_param
    with refused("ends in [2]", error=RuntimeError):
        AddStateIndependentNormalScale(2)(X)


def test_one_hot_values():
    logits = torch.tensor([[0.0, 2, -math.inf], [1, 1, 0]], requires_grad=True)
    dist, model = OneHotCategorical(logits), torch.distributions.OneHotCategorical(logits=logits)
    for sample in (
        dist.sample((4000,)),
        dist.rsample((4000,)),
        rand_one_hot(logits.expand(4000, 2, 3)),
    ):
        torch.testing.assert_close(sample.float().mean(0), model.probs, atol=0.03, rtol=0)
        torch.testing.assert_close(dist.log_prob(sample), model.log_prob(sample.detach().float()))
    assert dist.mode.tolist() == [[0, 1, 0], [1, 0, 0]] and dist.sample().dtype is torch.int64
    assert dist.enumerate_support().equal(model.enumerate_support().long())
    (dist.rsample() * torch.arange(3)).sum().backward()
    assert logits.grad.isfinite().all() and logits.grad.any()
    assert rand_one_hot(torch.tensor([0.0, 1]), do_softmax=False).tolist() == [0, 1]
    with refused("one-hot", error=ValueError):
        dist.log_prob(torch.tensor([0, 1]))


def test_a_truncated_normal_against_tensordict():
    arguments = torch.tensor([0.0, 1, -2]), torch.tensor([2.0, 0.5, 1]), -1.0, 3.0
    value, mass = torch.tensor([2.0, 0.5, -0.5]), torch.tensor([0.1, 0.5, 0.9])
    ours, theirs = (
        (d.mean, d.variance, d.entropy(), d.auc, d.a, d.log_prob(value), d.cdf(value), d.icdf(mass))
        for d in (TruncatedNormal(*arguments), tensordict.nn.TruncatedNormal(*arguments))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    with refused("below", error=ValueError):
        TruncatedStandardNormal(1.0, 1.0, validate_args=True)  # torch.compile turns it off


@pytest.mark.parametrize(
    ("a", "b"), [(-1, 2), (8, 9), (-61, -60), (50, math.inf), (-math.inf, 0), (-math.inf, math.inf)]
)
def test_a_truncated_normal_in_the_tails(a, b):
    loc, scale = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (0.0, 1.0))
    dist = TruncatedNormal(loc, scale, a, b)
    grid = torch.linspace(max(a, -70), min(b, 70), 200_001, dtype=torch.float64)
    density = dist.log_prob(grid).exp()
    assert torch.trapezoid(density, grid).item() == pytest.approx(1, abs=1e-4)
    assert torch.trapezoid(density * grid, grid).item() == pytest.approx(dist.mean.item(), abs=1e-3)
    sample = dist.rsample((4000,))
    assert a <= sample.min() and sample.max() <= b
    assert dist.cdf(sample).mean().item() == pytest.approx(0.5, abs=0.02)
    assert sample.var().item() == pytest.approx(dist.variance.item(), rel=0.15)
    mass = torch.tensor([0.01, 0.6], dtype=torch.float64)

    def results(loc, scale):
        dist = TruncatedNormal(loc, scale, a, b)
        return dist.icdf(mass), dist.entropy(), dist.mean

    assert torch.autograd.gradcheck(results, (loc, scale), eps=1e-4, atol=1e-4)


class Scoring(Normal):
    def rsample_and_log_prob(self, shape=()):
        return self.rsample(shape), torch.full_like(self.loc, 7)


def test_a_distribution_may_score_as_it_draws():
    record = TensorDict(loc=torch.zeros(2), scale=torch.ones(2))
    module = ProbabilisticTensorDictModule(
        ["loc", "scale"], ["x"], distribution_class=Scoring, return_log_prob=True
    )
    with set_interaction_type("random"):
        assert module(record.copy())["x_log_prob"].tolist() == [7, 7]
    composite = CompositeDistribution(TensorDict(x=record), {"x": Scoring})
    assert composite.rsample_and_log_prob()[1]["x_log_prob"].tolist() == [7, 7]


def test_a_log_probability_cannot_replace_its_sample():
    with refused("would replace", error=ValueError):
        ProbabilisticTensorDictModule("param", "x", return_log_prob=True, log_prob_key=("x", "p"))


def test_a_distributions_arguments_may_move_with_the_module():
    constants = TensorDictParams(scale=torch.ones(()), no_convert=True)
    module = ProbabilisticTensorDictModule(
        "loc", "x", distribution_class=Normal, distribution_kwargs=constants
    )
    assert module.double().get_dist(TensorDict(loc=0.0)).scale.dtype is torch.float64


def test_only_the_default_of_the_aggregation_is_taken():
    dist = CompositeDistribution(TensorDict(x={"loc": X, "scale": X.exp()}), {"x": Normal})
    with set_composite_lp_aggregate(False, thread_local=True):
        assert composite_lp_aggregate() is False
        entropy = dist.entropy(include_sum=True, aggregate_probabilities=False)
    assert entropy["entropy"] == entropy["x_entropy"].sum()
    for call in (
        set_composite_lp_aggregate().set,
        lambda: dist.entropy(aggregate_probabilities=True),
    ):
        with refused("legacy", "include_sum=True", error=NotImplementedError):
            call()


def test_a_delta_takes_another_value():
    delta = typedtd.nn.Delta(torch.ones(2, 3))
    delta.update(torch.zeros(4, 5, 3))
    assert (delta.batch_shape, delta.event_shape) == ((4, 5), (3,))
    assert delta.deterministic_sample.equal(torch.zeros(4, 5, 3))


def test_no_deterministic_value_outside_the_support():
    module = typedtd.nn.ProbabilisticTensorDictModule(
        [], ["x"], distribution_class=lambda: torch.distributions.LKJCholesky(3)
    )
    with pytest.raises(NotImplementedError, match="no deterministic value"):
        module(TensorDict())
