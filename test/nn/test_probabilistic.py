"""Distributions, and the modules that sample them."""

import asyncio
import copy
import threading
from typing import Annotated

import pytest
import tensordict
import tensordict.nn
import torch
from support import refused
from torch import Tensor, distributions, nn
from torch.distributions import Categorical, Normal

import typedtd
from typedtd import TensorDict, TypedTensorDict
from typedtd.nn import (
    CompositeDistribution,
    InteractionType,
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    interaction_type,
    set_interaction_type,
)

PARTS = {"u": Normal, ("deep", "v"): Categorical}


def inputs(lib=typedtd):
    loc, scale = torch.arange(6.0).view(3, 2), torch.full((3, 2), 0.5)
    params = {"u": {"loc": loc, "scale": scale}, "deep": {"v": {"logits": loc.sin()}}}
    return lib.TensorDict({"loc": loc, "scale": scale, "params": params}, [3])


def normal(n=typedtd.nn, loc="loc", out="x", **options):
    return n.ProbabilisticTensorDictModule(
        {"loc": loc, "scale": "scale"}, [out], distribution_class=Normal, **options
    )


def composite(n=typedtd.nn, **options):
    return n.ProbabilisticTensorDictModule(
        ["params"],
        distribution_class=n.CompositeDistribution,
        distribution_kwargs={"distribution_map": PARTS, **options},
        return_log_prob=True,
    )


def actor(n=typedtd.nn, **options):
    first = n.TensorDictModule(torch.neg, ["loc"], ["mean"])
    head = normal(n, "mean", return_log_prob=True)
    return n.ProbabilisticTensorDictSequential(first, head, **options)


def chained(n=typedtd.nn):
    heads = normal(n, return_log_prob=True), normal(n, "x", "y", return_log_prob=True)
    return n.ProbabilisticTensorDictSequential(*heads, return_composite=True)


BUILDS = {
    "normal": normal,
    "log_prob": lambda n: normal(n, out=("n", "x"), return_log_prob=True),
    "log_prob_key": lambda n: normal(n, return_log_prob=True, log_prob_key="logp"),
    "samples": lambda n: normal(n, num_samples=4, return_log_prob=True),
    "delta": lambda n: n.ProbabilisticTensorDictModule({"param": "loc"}, ["x"]),
    "composite": composite,
    "renamed": lambda n: composite(n, name_map={"u": ("k", "w"), ("deep", "v"): "v"}),
    "actor": actor,
    "selected": lambda n: actor(n, selected_out_keys=["x"]),
    "chained": chained,
}


def plainly(value):
    return value if isinstance(value, Tensor) else value.to_dict()


@pytest.mark.parametrize("kind", ["deterministic", "mode", "random"])
@pytest.mark.parametrize("name", BUILDS)
def test_against_tensordict(name, kind):
    found = []
    for lib in (typedtd, tensordict):
        module = BUILDS[name](lib.nn)
        torch.manual_seed(0)
        with lib.nn.set_interaction_type(kind):
            result = module(inputs(lib))
        values = copy.copy(result.to_dict()), plainly(module.log_prob(result))
        found.append(((module.in_keys, module.out_keys, result.batch_size), values))
    assert found[0][0] == found[1][0]
    torch.testing.assert_close(found[0][1], found[1][1])


@pytest.mark.parametrize(
    "call",
    [
        lambda d: d.sample((4,)),
        lambda d: d.mode,
        lambda d: d.deterministic_sample,
        lambda d: d.entropy(),
        lambda d: d.entropy_composite(include_sum=True),
        lambda d: d.log_prob_composite(d.sample((4,)), include_sum=True),
        lambda d: d.sample_and_log_prob()[1],
    ],
)
def test_a_composite_against_tensordicts(call):
    found = []
    for lib in (typedtd, tensordict):
        torch.manual_seed(0)
        found.append(call(lib.nn.CompositeDistribution(inputs(lib)["params"], PARTS)))
    assert found[0].batch_size == found[1].batch_size
    torch.testing.assert_close(found[0].to_dict(), found[1].to_dict())


def test_a_composite_inverts_its_cdf():
    dist = CompositeDistribution(inputs()["params"], {"u": Normal})
    sample = dist.icdf(dist.cdf(dist.rsample()))
    torch.testing.assert_close(sample["u_icdf"], sample["u"], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "name", ["softplus", "exp", "relu", "expln", "none", "biased_softplus", "biased_softplus_2_0.1"]
)
def test_the_extractor_against_tensordicts(name):
    x = torch.randn(5, 6)
    theirs = tensordict.nn.NormalParamExtractor(name)(x, x)
    torch.testing.assert_close(NormalParamExtractor(name)(x, x), theirs)


def test_interaction_types():
    with set_interaction_type("Random"):
        with pytest.raises(ZeroDivisionError), set_interaction_type("MEAN"):
            assert interaction_type() is InteractionType.MEAN
            raise ZeroDivisionError
        assert interaction_type() is InteractionType("rAnDoM")
        assert set_interaction_type(None)(interaction_type)() is None
        seen = []
        with set_interaction_type("mode", thread_local=True):
            thread = threading.Thread(target=lambda: seen.append(interaction_type()))
            thread.start()
            thread.join()
            assert (seen, interaction_type()) == (["random"], "mode")
    assert interaction_type() is None


def test_a_transformed_distribution_has_a_deterministic_value_and_a_mean():
    def squashed(loc, scale):
        base = distributions.Independent(Normal(loc, scale / 100), 1)
        return distributions.TransformedDistribution(base, [distributions.TanhTransform()])

    module = ProbabilisticTensorDictModule(["loc", "scale"], "x", distribution_class=squashed)
    expected = inputs()["loc"].tanh()
    assert module(inputs())["x"].equal(expected)
    with set_interaction_type("mean"):
        torch.testing.assert_close(module(inputs())["x"], expected, atol=1e-2, rtol=0)


def test_a_generator_is_repeatable_and_leaves_torchs_alone():
    state = torch.get_rng_state()
    sources = 7, torch.Generator().manual_seed(7)
    one, other = (normal(generator=g, default_interaction_type="random") for g in sources)
    first = one(inputs())["x"]
    assert first.equal(other(inputs())["x"]) and not first.equal(one(inputs())["x"])
    assert torch.get_rng_state().equal(state)


def test_the_cache_follows_the_tensors():
    module, record = normal(cache_dist=True), inputs()
    dist = module.get_dist(record)
    assert module.get_dist(record) is dist
    record["loc"].add_(1)
    assert module.get_dist(record) is not dist


class Step(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "4"]
    action: Annotated[Tensor, torch.float32, "2"] | None = None


def test_a_policy_on_a_typed_record():
    net = nn.Sequential(nn.Linear(4, 4), NormalParamExtractor())
    policy = ProbabilisticTensorDictSequential(
        TensorDictModule(net, ["obs"], ["loc", "scale"]),
        normal(out="action", default_interaction_type="random"),
        selected_out_keys=["action"],
        schema=Step,
    )
    step = policy(Step.rand([3]))
    assert step.action.requires_grad
    assert policy.log_prob(step).equal(Normal(*net(step.obs)).log_prob(step.action))
    assert set(policy.get_dist_params(step, TensorDict()).keys()) == {"loc", "scale"}
    assert policy.get_dist(step, TensorDict()).loc.equal(net(step.obs)[0])
    assert set(step.keys()) == {"obs", "action"}
    assert (policy.det_part.out_keys, policy.log_prob_key) == (["loc", "scale"], "action_log_prob")


def test_a_chain_draws_the_samples_that_it_lacks():
    record = inputs()
    assert chained().get_dist(record)["y"].loc.equal(record["loc"])
    assert "x" not in record


@pytest.mark.parametrize(
    ("call", "error", "phrase"),
    [
        (lambda: set_interaction_type("rand"), ValueError, "mode, median"),
        (lambda: normal(loc="lok")(inputs()), KeyError, "Did you mean 'loc'"),
        (
            lambda: normal(default_interaction_type="median")(inputs()),
            NotImplementedError,
            "median",
        ),
        (lambda: normal(log_prob_keys=["a", "b"]), ValueError, "for each"),
        (lambda: normal(generator=0.5), TypeError, "seed"),
        (lambda: composite(name_map={"w": "z"}), KeyError, "name_map"),
        (lambda: composite().get_dist(inputs()).rsample(), NotImplementedError, "deep"),
        (lambda: composite().log_prob_key, RuntimeError, "log_prob_keys"),
        (
            lambda: ProbabilisticTensorDictSequential(torch.neg).get_dist(inputs()),
            RuntimeError,
            "no stage",
        ),
        (lambda: NormalParamExtractor("softmax"), ValueError, "scale_mapping"),
        (lambda: NormalParamExtractor()(torch.ones(3)), ValueError, "halve"),
    ],
)
def test_bad_input(call, error, phrase):
    with refused(phrase, error=error):
        call()


def test_blocks_may_end_in_any_order():
    first, second = set_interaction_type("random"), set_interaction_type("mean")
    entered, released = threading.Event(), threading.Event()

    def other():
        with second:
            entered.set()
            released.wait(30)

    thread = threading.Thread(target=other)
    with first:
        thread.start()
        entered.wait(30)
    during = interaction_type()
    released.set()
    thread.join()
    assert (during, interaction_type()) == ("mean", None)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_threads_own_block_wins(compiled):
    module, record = normal(), inputs()
    module = torch.compile(module, fullgraph=True, backend="eager") if compiled else module
    entered, released, seen = threading.Event(), threading.Event(), []

    @set_interaction_type("deterministic")
    def evaluate():
        entered.set()
        released.wait(30)
        seen.append(interaction_type())

    thread = threading.Thread(target=evaluate)
    assert module(record)["x"].equal(record["loc"])
    with set_interaction_type("random"):
        thread.start()
        entered.wait(30)
        drawn = module(record)["x"]
        with set_interaction_type("mean"):
            released.set()
            thread.join()
    assert not drawn.equal(record["loc"]) and seen == ["deterministic"]


@pytest.mark.parametrize("thread_local", [False, True])
def test_a_tasks_own_block_wins(thread_local):
    async def act(kind):
        with set_interaction_type(kind, thread_local=thread_local):
            await asyncio.sleep(0)
            return interaction_type()

    async def later():
        return interaction_type()

    async def main():
        kinds = await asyncio.gather(act("random"), act("mode"), act(None))
        with set_interaction_type("mean"):
            task = asyncio.ensure_future(later())
        return [*kinds, await task]

    assert asyncio.run(main()) == ["random", "mode", None, None]


def value_of(dist, kind):
    module = ProbabilisticTensorDictModule(
        [], "x", distribution_class=lambda: dist, default_interaction_type=kind
    )
    return module(TensorDict())["x"]


@pytest.mark.parametrize(
    ("dist", "expected"),
    [
        (distributions.Cauchy(2.0, 1.0), 2),
        (distributions.StudentT(1.0, 2.0), 2),
        (distributions.HalfCauchy(1.0), 0),
        (distributions.Pareto(3.0, torch.tensor([0.5, 2.0])), [3, 6]),
        (distributions.FisherSnedecor(1.0, 1.0), 0),
        (distributions.Multinomial(3, torch.ones(2)), [2, 1]),
        (distributions.Multinomial(1, torch.tensor([[3.0, 3.0, 4.0]])), [[0, 0, 1]]),
    ],
)
def test_a_deterministic_value_is_a_possible_one(dist, expected):
    assert value_of(dist, "deterministic").tolist() == expected


def test_an_undefined_mean_is_refused():
    choice = Categorical(torch.ones(2, 2))
    for dist in (choice, distributions.Independent(choice, 1), distributions.Cauchy(0.0, 1.0)):
        with refused("has no mean", error=NotImplementedError):
            value_of(dist, "mean")


def test_the_cache_keeps_no_graph():
    module = ProbabilisticTensorDictModule(
        ["logits"], "x", distribution_class=Categorical, cache_dist=True, return_log_prob=True
    )
    record = TensorDict(logits=nn.Parameter(torch.ones(2)))
    for _ in range(2):
        module(record)["x_log_prob"].backward()
    assert record["logits"].grad.tolist() == [1, -1]


def test_a_composite_subclass_may_have_its_own_map():
    class Own(CompositeDistribution):
        def __init__(self, params):
            super().__init__(params, {"u": Normal})

    module = ProbabilisticTensorDictModule(["params"], ["u"], distribution_class=Own)
    assert module(inputs())["u"].equal(inputs()["loc"])
    with refused("out_keys", error=ValueError):
        ProbabilisticTensorDictModule(["params"], distribution_class=Own)
