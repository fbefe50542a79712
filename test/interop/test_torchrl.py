"""Schemas to and from TorchRL's specs, and records in and out of TorchRL itself."""

import math
import sys
from typing import Annotated

import pytest
import torch
import torchrl.data as specs
from annotated_types import Ge, Interval, MultipleOf
from support import refused
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.envs import GymEnv
from torchrl.modules import QValueModule, SafeSequential
from torchrl.objectives import DQNLoss, SoftUpdate

from typedtd import Finite, Floating, NonTensor, OneHot, TypedTensorDict, Unbatched, schema_of
from typedtd.interop import from_spec, from_tensordict, to_spec, to_tensordict

LEAVES = [
    specs.Bounded(-1, 1, (2, 3)),
    specs.Bounded(torch.tensor([-4.8, 0]), torch.tensor([4.8, 0.1])).expand(3, 2),
    specs.Bounded(torch.tensor([-2, 3]), torch.tensor([2, 9]), (2,), dtype=torch.int32),
    specs.Bounded(0, 0.1, (2,), dtype=torch.bfloat16),
    specs.Unbounded(()),
    specs.Unbounded((3,), dtype=torch.int64),
    specs.Categorical(4),
    specs.Categorical(4, (2,), dtype=torch.int32),
    specs.Categorical(2, (1,), dtype=torch.bool),
    specs.MultiCategorical([2, 5]),
    specs.MultiCategorical([3, 3]),
    specs.MultiCategorical([[2, 5], [3, 4]]),
    specs.OneHot(3),
    specs.OneHot(3, (2, 3), dtype=torch.int64),
    specs.Binary(4),
]


@pytest.mark.parametrize("leaf", LEAVES, ids=lambda leaf: type(leaf).__name__)
@pytest.mark.parametrize("batch", [(), (5,)])
def test_round_trip(leaf, batch):
    torch.manual_seed(0)
    crowd = specs.Composite(values=leaf.expand(2, *leaf.shape), shape=(2,))
    spec = specs.Composite(x=leaf, crowd=crowd).expand(batch)
    cls = from_spec(spec)
    back = to_spec(cls, batch)
    assert back == spec
    assert type(back["x"]) is type(leaf)
    assert from_spec(back) is cls
    assert from_tensordict(spec.rand(), cls).validate().crowd.batch_size == (*batch, 2)
    assert spec.is_in(to_tensordict(cls.rand(batch)))


def test_values_outside_a_spec_are_invalid():
    spec = specs.Composite(a=specs.MultiCategorical([2, 5]), b=specs.OneHot(2))
    spec["c"] = specs.Categorical(3, dtype=torch.float32)
    with refused("a: expected values < (2, 5)", "b: expected one-hot", "c: expected multiples"):
        from_spec(spec).parse({"a": [2, 4], "b": [True, True], "c": 0.5})


def test_a_bare_spec_and_open_sizes():
    cls = from_spec(specs.Bounded(0, 1, (-1, 2)), "Points", key="xy")
    assert (cls.__name__, schema_of(cls).fields["xy"].shape) == ("Points", ("_", 2))
    assert to_spec(cls, [3])["xy"].shape == (3, -1, 2)


def test_a_class_written_by_hand():
    class Sample(TypedTensorDict):
        obs: Annotated[Tensor, Floating, "features", Finite]
        gain: Annotated[Tensor, torch.float32, "", Ge(0)]
        die: Annotated[Tensor, torch.int64, "", Interval(ge=1, lt=7)]
        tokens: Annotated[Tensor, torch.int64, "~length"]
        note: NonTensor[str]
        env: str

    spec = to_spec(Sample, [2], dims={"features": 4}, device="cpu")
    assert spec["obs"] == specs.Unbounded((2, 4), device="cpu")
    assert spec["gain"].high.tolist() == [math.inf] * 2
    assert spec["die"] == specs.Bounded(1, 6, (2,), "cpu", torch.int64)
    assert spec["tokens"].shape == (2, -1)
    assert isinstance(spec["env"], specs.NonTensor)
    objects = specs.Composite(note=spec["note"], shape=(2,))
    assert from_tensordict(objects.rand(), from_spec(objects)).note.shape == (2,)


def test_refusals(monkeypatch):
    class Odd(TypedTensorDict):
        even: Annotated[Tensor, "", MultipleOf(2)]
        table: Annotated[Tensor, Unbatched, "3"]
        obs: Annotated[Tensor, "features"]

    with refused("even: ", "table: ", "obs: expected a size for the dimension 'features'"):
        to_spec(Odd)
    uneven = specs.Bounded(torch.zeros(2), torch.tensor([1.0, 2.0]))
    spec = specs.Composite(a=specs.MultiOneHot([2, 2], (2, 4)), b=None, c=uneven, shape=(2,))
    with refused("a: expected a Composite", "MultiOneHot", "found None", "along the batch"):
        from_spec(spec)
    monkeypatch.setitem(sys.modules, "torchrl.data", None)
    with refused("`torchrl` extra", error=ImportError):
        from_spec(spec)


class Outcome(TypedTensorDict):
    observation: Annotated[Tensor, torch.float32, "4"]
    reward: Annotated[Tensor, torch.float32, "1", Finite]
    done: Annotated[Tensor, torch.bool, "1"]
    terminated: Annotated[Tensor, torch.bool, "1"]


class Step(TypedTensorDict):
    observation: Annotated[Tensor, torch.float32, "4"]
    action: Annotated[Tensor, torch.int64, "2", OneHot]
    next: Outcome


def test_a_rollout_is_read_into_a_typed_record():
    env = GymEnv("CartPole-v1")
    env.set_seed(0)
    rollout = env.rollout(6)
    for steps in (from_tensordict(rollout, Step), Step.from_tensordict(rollout)):
        assert steps.validate().names == ["time"]
        assert steps.next.reward is rollout["next", "reward"]
        assert torch.equal(steps[1:].observation, steps[:-1].next.observation)
    seen = from_spec(env.observation_spec)
    assert to_spec(seen)["observation"] == env.observation_spec["observation"]
    seen.from_tensordict(rollout["next"]).validate()
    rollout["observation"][2, 0] = 5
    with refused("observation: expected values <= (4.8,", "in 1 row (2)"):
        seen.from_tensordict(rollout).validate()


def test_records_train_through_a_loss():
    torch.manual_seed(0)
    net, steps = torch.nn.Linear(4, 2), Step.rand([16])
    steps.observation.requires_grad_()
    values = TensorDictModule(net, ["observation"], ["action_value"])
    actor = SafeSequential(values, QValueModule(spec=to_spec(Step)["action"]))
    loss = DQNLoss(actor, action_space="one_hot")
    loss.make_value_estimator(gamma=0.9)
    SoftUpdate(loss, tau=0.1)
    found = loss(to_tensordict(steps))["loss"]

    future = net(steps.next.observation).amax(1, keepdim=True).detach()
    target = steps.next.reward + 0.9 * future * ~steps.next.terminated
    chosen = (net(steps.observation) * steps.action).sum(1, keepdim=True)
    wanted = (chosen - target).square().mean()
    torch.testing.assert_close(found, wanted)
    gradients = torch.autograd.grad(wanted, [net.weight, steps.observation])
    found.backward()
    torch.testing.assert_close((net.weight.grad, steps.observation.grad), gradients)
    assert list(steps.keys()) == ["observation", "action", "next"]
