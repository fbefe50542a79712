"""gymnasium's spaces to and from record classes, with gymnasium as the reference."""

import math
import pickle
import sys
import types
from collections.abc import Mapping
from typing import Annotated

import gymnasium
import numpy as np
import pytest
import torch
from annotated_types import Ge, Gt, Interval, MultipleOf
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from support import refused
from torch import Tensor

import typedtd
from typedtd import Finite, Floating, OneHot, TypedTensorDict, Unbatched, ValidationError, schema_of
from typedtd._base.reserved import RESERVED
from typedtd._contract import build_class
from typedtd.rl._spaces import from_space, step_class, to_space

KEYS = ["a", "b", "values", "values_", "class", "two words", "0", "1", "_x", "device", "é", "a.b"]
BOX_DTYPES = ["float16", "float32", "float64", "int8", "uint8", "uint16", "int32", "int64", "bool"]


def random_box(rng, shape):
    dtype = np.dtype(rng.choice(BOX_DTYPES))
    varying = [size if rng.random() < 0.6 else 1 for size in shape]
    low = rng.uniform(0 if dtype.kind in "ub" else -50, 0 if dtype.kind == "b" else 50, varying)
    high = low + rng.uniform(0, 2 if dtype.kind == "b" else 50, varying)
    low, high = (np.floor(edge) if dtype.kind != "f" else edge for edge in (low, high))
    if dtype.kind in "fi" and dtype != "int64":  # gymnasium overflows on such arrays
        low = np.where(rng.random(varying) < 0.2, -np.inf, low)
        high = np.where(rng.random(varying) < 0.2, np.inf, high)
    kept = np.float64 if dtype.kind == "i" else dtype
    return Box(*[np.broadcast_to(edge, shape).astype(kept) for edge in (low, high)], shape, dtype)


def random_space(rng, depth=0):
    shape = tuple(rng.integers(1, 4, rng.integers(3)).tolist())
    dtype = np.dtype(rng.choice(["int64", "int8", "int32"]))
    match rng.integers(7 if depth < 2 else 5):
        case 0 | 1:
            return random_box(rng, shape)
        case 2:
            return Discrete(int(rng.integers(1, 9)), start=int(rng.integers(-3, 3)), dtype=dtype)
        case 3:
            start = rng.integers(-2, 2, shape or 2) * rng.integers(2)
            return MultiDiscrete(rng.integers(1, 4, shape or 2), dtype, start=start)
        case 4:
            return MultiBinary(shape or 3)
        case 5:
            return Tuple([random_space(rng, depth + 1) for _ in range(rng.integers(1, 4))])
    keys = rng.choice(KEYS, rng.integers(1, 5), replace=False).tolist()
    return Dict([(key, random_space(rng, depth + 1)) for key in keys])


def as_fields(member):
    if isinstance(member, tuple):
        member = {str(at): item for at, item in enumerate(member)}
    if isinstance(member, Mapping):
        return {key: as_fields(item) for key, item in member.items()}
    return torch.as_tensor(np.array(member))


def as_member(value, space):
    if isinstance(space, Tuple):
        return tuple(as_member(value[str(at)], item) for at, item in enumerate(space))
    if isinstance(space, Dict):
        return {key: as_member(value[key], item) for key, item in space.items()}
    return value.numpy()


def is_valid(record):
    try:
        return record.validate() is record
    except ValidationError:
        return False


def assert_same(ours, theirs):
    """gymnasium's own equality allows a tolerance, and ignores order and open integer sides."""
    assert type(ours) is type(theirs)
    assert ours == theirs
    if isinstance(ours, Dict):
        assert list(ours.keys()) == list(theirs.keys())
        ours, theirs = Tuple(ours.values()), Tuple(theirs.values())
    if isinstance(ours, Tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    for name in ("low", "high", "bounded_below", "bounded_above") * isinstance(ours, Box):
        assert np.array_equal(getattr(ours, name), getattr(theirs, name))


def nudge(record, rng):
    """Move one element, perhaps out of its bounds."""
    leaves = list(record.values(True, True))
    array = leaves[rng.integers(len(leaves))].numpy().reshape(-1)
    at = rng.integers(array.size)
    steps = [1, -1, 3, 40] + [math.nan, math.inf, -math.inf] * (array.dtype.kind == "f")
    array[at] = np.array(array[at].item() + steps[rng.integers(len(steps))]).astype(array.dtype)


@pytest.mark.parametrize("seed", range(6))
def test_a_class_says_what_its_space_does(seed):
    rng, verdicts = np.random.default_rng(seed), set()
    torch.manual_seed(seed)
    for _ in range(20):
        space = Dict({"x": random_space(rng)}, seed=seed)
        cls = from_space(space)
        assert_same(to_space(cls), space)
        assert_same(to_space(build_class(schema_of(cls).to_dict())), space)
        assert is_valid(cls.from_dict(as_fields(space.sample())))
        for row in cls.rand([6]):
            assert space.contains(as_member(row, space))
            nudge(row, rng)
            verdicts.add(verdict := is_valid(row))
            assert verdict == space.contains(as_member(row, space))
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    "space",
    [
        MultiBinary([3]),
        MultiDiscrete([2, 2, 2], np.int8),
        Box(0, 1, (3,), np.int8),
        Box(0, 3, (), np.int64),
        Box(0, np.inf, (2,), np.int64),
        Box(np.array([0, 2**60 + 1]), np.array([1, 2**60 + 3]), dtype=np.int64),
        Box(np.zeros(2, np.uint64), np.array([1, 9], np.uint64), dtype=np.uint64),
        Box(np.finfo("f").min, np.finfo("f").max, (2,)),
        Box(0, 255, (84, 84, 3), np.uint8),
        Box(0, 1, (0,)),
        Dict({"0": Discrete(2), "1": Discrete(3)}),
        Dict({"": Discrete(2)}),
        Dict(),
    ],
    ids=repr,
)
def test_lookalikes_and_extremes(space):
    cls = from_space({"x": space})
    assert_same(to_space(cls, "x"), space)
    assert space.contains(as_member(cls.rand()["x"], space))


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "FrozenLake-v1"])
def test_real_environments(name):
    env = gymnasium.make(name)
    cls = step_class(env)
    assert step_class(gymnasium.make_vec(name, 2, vectorization_mode="sync")) is cls
    assert_same(to_space(cls, ("next", "obs")), env.observation_space)
    assert_same(to_space(cls, "action"), env.action_space)
    obs, _ = env.reset(seed=0)
    action = as_member(cls.rand()["action"], env.action_space)[()]
    after, reward, terminated, truncated, _ = env.step(action)
    outcome = {"obs": after, "reward": reward, "terminated": terminated, "truncated": truncated}
    step = cls.parse(as_fields({"obs": obs, "action": action, "next": outcome, "traj_ids": 0}))
    assert (step.next.reward.dtype, step.next.truncated.dtype) == (torch.float32, torch.bool)
    assert type(step.obs) is type(step.next.obs)
    step.next.reward.fill_(math.inf)
    with refused("next.reward: expected finite values"):
        step.validate()


def test_names_and_bounds_read_well():
    cls = from_space({"values": Box(np.float32([-4.8, 0]), 4.8), "pair": Tuple([Discrete(2)])}, "O")
    assert schema_of(cls).fields["values_"].constraints == {"ge": (-4.8, 0), "le": 4.8}
    record = cls.zeros([3])
    assert list(record.keys()) == ["values", "pair"]
    assert record.pair.item_0 is record["pair", "0"]
    assert type(record.pair).__name__ == "OPair"
    assert type(typedtd.cat([record, pickle.loads(pickle.dumps(record))])) is cls
    assert list(from_space(Discrete(2), key="action").zeros().keys()) == ["action"]


class Agent(TypedTensorDict):
    move: Annotated[Tensor, torch.int64, "", Interval(ge=0, lt=5)]
    sight: Annotated[Tensor, Floating, "rays", Gt(0)]


class World(TypedTensorDict):
    agents: Annotated[Agent, "n"]
    score: Annotated[Tensor, torch.float64, "", Finite]
    pixels: Annotated[Tensor, torch.uint8, "2", Interval(ge=0, lt=256)]
    count: Annotated[Tensor, torch.int32, "", Ge(1)] | None = None


def test_a_class_written_by_hand():
    space = to_space(World, dims={"n": 2, ("agents", "rays"): 3})
    assert space["agents"]["move"] == MultiDiscrete([5, 5])
    assert space["agents"]["sight"].shape == (2, 3)
    assert not space["agents"]["sight"].contains(np.zeros((2, 3), "f"))
    assert not space["score"].contains(np.array(np.inf))
    assert space["pixels"] == Box(0, 255, (2,), np.uint8)
    assert space["count"].is_bounded("below")
    assert not space["count"].is_bounded("above")
    assert to_space(World, ("agents", "move"), dims={"n": 4}) == MultiDiscrete([5] * 4)


def test_what_no_class_can_say():
    spaces = {"a": Text(3), "b": Tuple([Sequence(Discrete(2))]), "c": {1: Discrete(2)}}
    spaces |= {"d": Tuple([]), "e": 3}
    with refused("a: expected a Box", "b.0: ", "Sequence", "strings, found 1", "empty", "found 3"):
        from_space(spaces)
    with refused("not an identifier", error=ValueError):
        from_space(Discrete(2), "two words")
    with refused("a gymnasium environment", error=TypeError):
        step_class("CartPole-v1")


def test_what_no_space_can_say():
    class Odd(TypedTensorDict):
        note: str
        tokens: Annotated[Tensor, torch.int64, "~length"]
        hot: Annotated[Tensor, "3", OneHot]
        brain: Annotated[Tensor, torch.bfloat16, ""]

    class Odder(TypedTensorDict):
        loose: Tensor
        even: Annotated[Tensor, "", MultipleOf(2)]
        table: Annotated[Tensor, Unbatched, "3"]
        plain: typedtd.TensorDict

    with refused("note: ", "tokens: expected dimensions of fixed sizes", "OneHot", "bfloat16"):
        to_space(Odd)
    assert to_space(Odd, "tokens", dims={"length": 4}).shape == (4,)
    with refused("loose: expected a shape", "MultipleOf", "Unbatched", "plain: "):
        to_space(Odder)
    with refused("agents.sight: expected a size for the dimension 'rays'"):
        to_space(World, dims={"n": 2})
    with refused("dims.ray", "Did you mean 'rays'"):
        to_space(Agent, dims={"ray": 2})
    with refused("dims.rays: expected a size, found -1"):
        to_space(Agent, dims={"rays": -1})
    with refused("Did you mean 'move'", error=KeyError):
        to_space(Agent, "mov")
    with refused("is not a record", error=KeyError):
        to_space(Agent, ("move", "x"))
    with refused("a TypedTensorDict class", error=TypeError):
        to_space(typedtd.TensorDict)


def test_without_gymnasium(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with refused("`gymnasium` extra", error=ImportError):
        from_space({})


def test_a_key_is_never_mistaken_for_an_attribute_of_records():
    keys = [name for name in dir(typedtd.TypedTensorDict) if not name.startswith("_")]
    cls = from_space({key: Discrete(2) for key in keys})
    record = pickle.loads(pickle.dumps(typedtd.cat([cls.zeros([2]), cls.rand([1])])))[1:]
    assert "depth" in repr(record) and record.depth_ is record["depth"]
    for key in set(keys) - RESERVED:  # a field hides a method that came after the first release
        assert getattr(record, key) is record[key]
    for key in set(keys) & RESERVED:
        with refused(f"Write .{key}_", error=AttributeError):
            getattr(record, key)


def test_a_step_with_a_key_that_is_an_attribute():
    spaces = Dict(depth=Discrete(2), device=Discrete(2), names=Discrete(2), keys=Discrete(2))
    cls = step_class(types.SimpleNamespace(observation_space=spaces, action_space=Discrete(2)))
    steps = cls.rand([2]).validate().to("cpu").clone()
    assert steps.next.obs.depth_.shape == (2,) and steps.depth == 2
    assert len(steps.to_dict()["obs"]) == 4
    with refused("depth_", error=AttributeError):
        steps.next.obs.depth  # noqa: B018
