"""Modules under `torch.compile(fullgraph=True)`."""

import copy
from typing import Annotated

import pytest
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

from typedtd import TensorDict, TypedTensorDict, from_modules
from typedtd import nn as tnn

Vector = Annotated[Tensor, torch.float32, "4"]


class Inner(TypedTensorDict):
    x: Vector | None = None


class Step(TypedTensorDict):
    obs: Vector
    inner: Inner
    action: Vector | None = None
    action_log_prob: Vector | None = None


class Typed(tnn.TensorClassModuleBase[Step, Inner]):
    def forward(self, step):
        return Inner(x=step.obs.sin(), batch_size=step.batch_size)


def linear(source, target, **options):
    return tnn.TensorDictModule(nn.Linear(4, 4), [source], [target], **options)


def actor(**options):
    net = nn.Sequential(nn.Linear(4, 8), tnn.NormalParamExtractor())
    head = tnn.ProbabilisticTensorDictModule(
        ["loc", "scale"], "action", distribution_class=Normal, return_log_prob=True
    )
    first = tnn.TensorDictModule(net, ["obs"], ["loc", "scale"])
    return tnn.ProbabilisticTensorDictSequential(first, head, **options)


def composite():
    keys = [("params", "u", "loc"), ("params", "u", "scale"), ("params", "v", "logits")]
    head = tnn.ProbabilisticTensorDictModule(
        ["params"],
        distribution_class=tnn.CompositeDistribution,
        distribution_kwargs={"distribution_map": {"u": Normal, "v": Categorical}},
        return_log_prob=True,
    )
    first = tnn.TensorDictModule(lambda x: (x, x.exp(), x), ["obs"], keys)
    return tnn.ProbabilisticTensorDictSequential(first, head, inplace="empty")


def sampling():
    policy = actor(selected_out_keys=["action", "action_log_prob"])

    def run(step):
        with tnn.set_interaction_type("RANDOM"):
            policy(step)
        return TensorDict(logp=policy.log_prob(step), entropy=policy.get_dist(step).entropy())

    return run


def entropies():
    policy = composite()
    return lambda step: policy.get_dist(step).entropy_composite(include_sum=True)


def swapping():
    net = nn.Sequential(nn.Linear(4, 4))
    params = from_modules(net, nn.Sequential(nn.Linear(4, 4)), as_module=True)

    def one(own, x):
        with own.to_module(net):
            return net(x)

    def run(step):
        y = torch.vmap(one, (0, None))(params, step["obs"])
        return TensorDict(y=y, z=one(TensorDict.from_module(net) * 2, y), own=net(y))

    return run


def by_name():
    module = linear("obs", "y")
    function = tnn.dispatch(source=["obs"], dest=["y"])(lambda record: module(record))
    decorated = tnn.as_tensordict_module(in_keys="obs", out_keys="action")(torch.neg)
    return lambda s: TensorDict(
        y=module(obs=s["obs"]), z=decorated(s)["action"], w=function(s["obs"].sum(0))
    )


BUILDS = {
    "module": lambda: linear("obs", ("inner", "x")),
    "sequence": lambda: tnn.TensorDictSequential(linear("obs", "action"), linear("action", "obs")),
    "actor": lambda: actor(selected_out_keys=["action"]),
    "sampling": sampling,
    "composite": composite,
    "entropies": entropies,
    "wrapped": lambda: Typed().as_td_module(),
    "ensemble": lambda: tnn.EnsembleModule(linear("obs", "action"), 2),
    "swapping": swapping,
    "by name": by_name,
}


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("name", "typed"), [*[(name, True) for name in BUILDS], ("module", False), ("wrapped", False)]
)
def test_eager_and_compiled_agree(name, typed):
    module, step, found = BUILDS[name](), Step.rand([3]), []
    for run in (module, torch.compile(module, fullgraph=True, backend="eager")):
        record = copy.deepcopy(step if typed else step.to_tensordict())
        torch.manual_seed(0)
        result = run(record)
        found.append(((type(result), result is record), record.to_dict(), result.to_dict()))
    assert found[0][0] == found[1][0]
    torch.testing.assert_close(found[0][1:], found[1][1:])


def test_the_graph_has_only_the_modules_own_operations():
    graphs = []

    def backend(graph, _):
        graphs.append([node.target for node in graph.graph.nodes if node.op == "call_method"])
        return graph

    module = torch.compile(Typed(), fullgraph=True, backend=backend)
    for size in (3, 4, 5, 6):
        assert module(Step.rand([size])).batch_size == (size,)
    assert [[op for op in graph if op != "size"] for graph in graphs] == [["sin"]] * 2


def test_compiled_code_follows_the_interaction_type():
    policy, record = torch.compile(actor(), fullgraph=True, backend="eager"), Step.rand([3])
    result = policy(record.to_tensordict())
    assert result["action"].equal(result["loc"])
    with tnn.set_interaction_type("random"):
        assert not policy(record.to_tensordict())["action"].equal(result["loc"])


def test_compiled_blocks_nest_and_leave_nothing_behind():
    dist = tnn.ProbabilisticTensorDictModule(["loc", "scale"], "x", distribution_class=Normal)

    @torch.compile(fullgraph=True, backend="eager")
    def run(record):
        with tnn.set_interaction_type("random"), tnn.set_interaction_type("mean"):
            return dist(record)["x"]

    record = TensorDict(loc=torch.ones(2), scale=torch.ones(2))
    assert run(record).tolist() == [1, 1] and tnn.interaction_type() is None
    for thread_local in (False, True):
        with tnn.set_interaction_type("mode", thread_local=thread_local):
            assert run(record).tolist() == [1, 1] and tnn.interaction_type() == "mode"
    assert tnn.interaction_type() is None


def test_a_subclass_with_selected_keys():
    module = tnn.TensorDictModuleWrapper(actor()).select_out_keys("action")
    record = TensorDict(obs=torch.ones(3, 4), loc=torch.zeros(3), batch_size=[3])
    torch.compile(module, fullgraph=True, backend="eager")(record)
    assert set(record.keys()) == {"obs", "loc", "action"} and not record["loc"].any()
