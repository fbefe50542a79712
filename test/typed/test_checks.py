"""A typed record always fits its schema, and a refused write changes nothing."""

from typing import Annotated

import numpy as np
import pytest
import torch
from annotated_types import Ge
from hypothesis import given
from hypothesis import strategies as st
from support import Inner, Mixed, ids_of, mixed, refused
from torch import Tensor

import typedtd
from typedtd import (
    Finite,
    Floating,
    Integer,
    MetaData,
    NonTensor,
    TensorDict,
    TypedTensorDict,
    ValidationError,
    field,
    fill,
)

pytestmark = pytest.mark.usefixtures("either_path")


class Outcome(TypedTensorDict):
    reward: Annotated[Tensor, torch.float32, "", Finite]
    done: Annotated[Tensor, torch.bool, ""]


class Step(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "4"]
    pixel: Annotated[Tensor, torch.uint8, ""]
    next: Outcome
    temperature: MetaData[float] = field(default=1.0)
    logp: Annotated[Tensor, Floating, ""] | None = None


class Tokens(TypedTensorDict):
    ids: Annotated[Tensor, Integer, "seq"]
    logp: Annotated[Tensor, Floating, "seq"]


class Ragged(TypedTensorDict):
    ids: Annotated[Tensor, Integer, "~seq"]
    logp: Annotated[Tensor, Floating, "~seq"]


class Image(TypedTensorDict):
    image: Annotated[Tensor, "3 h w"]


def test_one_error_tells_everything():
    with refused("5 problems in Step") as caught:
        Step(
            obs=torch.zeros(8, 5).double(),
            pixl=torch.zeros(8),
            next=Outcome.zeros([8]),
            temperature="hot",
        )
    assert isinstance(caught.value, TypeError)
    assert isinstance(caught.value, ValueError)
    assert {(f.path, f.expected, f.found) for f in caught.value.errors} == {
        (("obs",), "float32", "float64"),
        (("obs",), "shape [8, 4]", "shape [8, 5]"),
        (("pixel",), "a tensor of uint8", "nothing"),
        (("pixl",), "a field of Step", "an unknown key"),
        (("temperature",), "float", "str 'hot'"),
    }
    assert "Did you mean 'pixel'?" in str(caught.value)


@pytest.mark.parametrize(
    ("value", "phrase"),
    [
        (torch.zeros(2, 8, 8, 3), "movedim(-1, -3)"),
        ("cat.png", "found str 'cat.png'"),
        (np.zeros((2, 3, 8, 8)), "Only parse() converts"),
        (None, "found None"),
        (torch.nested.nested_tensor([torch.zeros(3, 1, 1)] * 2), "nested tensor"),
    ],
)
def test_wrong_values(value, phrase):
    with refused("image: ", phrase):
        Image(image=value, batch_size=[2])
    record = Image.zeros([2], dims={"h": 8, "w": 8})
    with refused("image: ", phrase, unchanged=record):
        record.image = value


def test_the_trailing_one_mistake():
    column = {"reward": torch.zeros(8, 1), "done": torch.zeros(8, 1).bool()}
    with refused("batch_size=[8, 1]"):
        Outcome(**column)
    with refused("next: expected batch size [8], found batch size [8, 1]"):
        Step.zeros([8], next=Outcome(**column, batch_size=[8, 1]))
    with refused("next.reward", "next.done", "squeeze(-1)"):
        Step.zeros([8], next=column)
    with refused("1 problem", "pixel"):  # the odd one out is blamed, though it comes early
        Step(**{**Step.zeros([8]), "pixel": torch.zeros(8, 1).byte()})


def test_batch_size():
    class Loose(TypedTensorDict):
        x: Tensor

    assert Inner(x=torch.zeros(5, 3, 2)).batch_size == (5, 3)
    assert Loose(x=torch.zeros(5, 3), batch_size=5).batch_size == (5,)
    with refused("pass batch_size"):
        Loose(x=torch.zeros(5, 3))
    for bad in ([-1], [2.0], "2", [True]):
        with refused("batch_size"):
            Loose(x=torch.zeros(2), batch_size=bad)
    with refused("reshape"):
        Inner.zeros([2]).batch_size = []


def test_named_dimensions():
    with refused("logp: expected seq = 7 as in ids, found seq = 6"):
        Tokens(ids=torch.zeros(2, 7).long(), logp=torch.zeros(2, 6))
    tokens = Tokens.zeros([2], dims={"seq": 7})
    with refused("ids: expected seq = 7 as in logp", unchanged=tokens):
        tokens.ids = torch.zeros(2, 6).long()
    assert tokens.update(ids=torch.zeros(2, 6).int(), logp=torch.zeros(2, 6)).dims == {"seq": 6}


def test_a_dimension_is_tied_to_integer_metadata():
    class Logits(TypedTensorDict):
        vocab: int
        logits: Annotated[Tensor, "vocab"]

    record = Logits.zeros([2], vocab=5)
    assert record.logits.shape == (2, 5)
    with refused("vocab = 5 as in logits", unchanged=record):
        record.vocab = 6
    with refused("vocab = 4"):
        Logits(vocab=4, logits=torch.zeros(2, 5))


dimension = st.sampled_from(["1", "2", "a", "b", "_"])
declared = st.builds(
    lambda dims, at: " ".join(dims if at is None else [*dims[:at], "...", *dims[at:]]),
    st.lists(dimension, max_size=2),
    st.none() | st.integers(0, 2),
)
sizes = st.lists(st.integers(1, 2), max_size=3)


@given(declared, declared, st.lists(st.tuples(sizes, sizes), min_size=10, max_size=10))
def test_generated_and_ordinary_checks_agree(first, second, shapes):
    class Pair(TypedTensorDict):
        x: Annotated[Tensor, first]
        y: Annotated[Tensor, second] | None = None

    def outcome(function, *args, **kwargs):
        try:
            function(*args, **kwargs)
        except ValidationError:
            return False
        return True

    for x, y in shapes:
        values = {"x": torch.zeros(2, *x), "y": torch.zeros(2, *y)}
        fits = outcome(Pair.from_dict, values, batch_size=[2])
        assert outcome(Pair, **values, batch_size=[2]) == Pair._fits(values, (2,)) == fits
        if outcome(Pair, x=values["x"], batch_size=[2]):
            assert outcome(setattr, Pair(x=values["x"], batch_size=[2]), "y", values["y"]) == fits


X = torch.ones(3)
TYPOS = {
    "attribute": lambda r: setattr(r, "rewrd", X),
    "item": lambda r: r.__setitem__("rewrd", X),
    "set": lambda r: r.set("rewrd", X),
    "set_": lambda r: r.set_("rewrd", X),
    "update": lambda r: r.update(rewrd=X),
    "update_": lambda r: r.update_({"rewrd": X}),
    "replace": lambda r: r.replace(rewrd=X),
    "row": lambda r: r.__setitem__(0, {"reward": 1.0, "done": True, "rewrd": 1.0}),
    "at": lambda r: setattr(r.at[:], "rewrd", X),
    "mask": lambda r: r[X > 0].__setitem__("rewrd", X),
}


@pytest.mark.parametrize("write", TYPOS.values(), ids=TYPOS)
def test_a_typo_suggests_the_field(write):
    record = Outcome.zeros([3])
    with refused("Did you mean 'reward'?", unchanged=record):
        write(record)


def test_get_at_of_a_typo():
    record = Step.zeros([3])
    with refused("Did you mean 'reward'?", error=KeyError):
        record.get_at(("next", "rewrd"), 0)
    assert record.get_at(("next", "rewrd"), 0, None) is record.get("rewrd", None) is None


@pytest.mark.parametrize("method", ["__getitem__", "get", "pop", "select", "exclude", "del_"])
def test_reading_a_typo(method):
    with refused("Did you mean 'reward'?", error=KeyError):
        getattr(Step.zeros([3]), method)(("next", "rewrd"))


def row(**changes):
    return {"obs": torch.ones(4), "pixel": 7, "next": {"reward": 1.0, "done": True}, **changes}


@pytest.mark.parametrize(
    ("value", "phrase"),
    [
        (row(pixel=0.7), "uint8 can hold"),
        (row(pixel=300), "uint8 can hold"),
        (row(pixel=torch.tensor(0.7)), "expected uint8, found float32"),
        (row(obs=torch.ones(1)), "expected shape [4], found shape [1]"),
        (row(next={"reward": 1.0, "done": 2}), "next.done"),
        (row(next={"reward": 1.0}), "next.done"),
        (row(temperature=0.5), "temperature"),
        (row(logp=torch.tensor(0.0)), "unset in this batch"),
        (Step.rand([2]), "batch size"),
    ],
)
def test_bad_row_writes(value, phrase):
    steps = Step.zeros([3])
    with refused(phrase, unchanged=steps):
        steps[1] = value
    steps[1] = row()
    assert steps.pixel.tolist() == [0, 7, 0]


def test_a_row_without_an_optional_field_leaves_no_stale_value():
    steps = Step.zeros([3], logp=torch.ones(3))
    for value in (Step.rand([]), row()):
        with refused("logp", unchanged=steps):
            steps[0] = value


@pytest.mark.parametrize("method", ["update", "update_"])
def test_a_bad_last_field_undoes_nothing(build, method):
    record = build(ids_of(3))
    with refused("inner.x", unchanged=record):
        getattr(record, method)(
            {"id": ids_of(3) + 1, "note": ["a"] * 3, ("inner", "x"): X[:2, None, None]}
        )


def test_in_place_arithmetic_is_all_or_nothing(build):
    record = build(ids_of(3))
    with refused("id: ", "tokens: ", unchanged=record):
        record.mul_(0.5)


def test_a_write_that_torch_would_refuse_halfway():
    record = Step.zeros([3])
    for reward, phrase in [
        (torch.zeros(1).expand(3), "expanded"),
        (X.clone().requires_grad_(), "grad"),
    ]:
        record.next.reward = reward
        with refused("next.reward", phrase, unchanged=record):
            record[:] = Step.rand([3])


def test_optional_fields():
    steps = Step.zeros([3])
    assert (steps.logp, steps["logp"], steps.get("logp"), steps.get("logp", 1)) == (
        None,
        None,
        None,
        1,
    )
    assert "logp" not in steps
    for unset in (
        lambda: setattr(steps, "logp", None),
        lambda: steps.pop("logp"),
        lambda: delattr(steps, "logp"),
    ):
        steps.logp = X
        assert "logp" in steps
        unset()
        assert "logp" not in list(steps.keys())


REMOVALS = {
    "pop": lambda r: r.pop("obs"),
    "del": lambda r: r.del_(("next", "done")),
    "delattr": lambda r: delattr(r, "obs"),
    "select": lambda r: r.select("obs", inplace=True),
    "exclude": lambda r: r.exclude("obs", inplace=True),
}


@pytest.mark.parametrize("remove", REMOVALS.values(), ids=REMOVALS)
def test_required_fields_stay(remove):
    steps = Step.zeros([3])
    with refused("not optional", unchanged=steps):
        remove(steps)


def test_result_types():
    steps = Step.rand([3])
    assert (
        type(steps.select("obs"))
        is type(steps.exclude("obs"))
        is type(steps == steps)
        is TensorDict
    )
    assert type(steps.select("next")["next"]) is Outcome
    assert type(steps.select(("next", "done"))["next"]) is TensorDict
    with refused("pixel: expected uint8, found float32"):
        steps * 0.5
    with refused("obs: expected shape [3, 4]"):
        steps.apply(lambda t: t[..., :2] if t.ndim > 1 else t)
    assert steps.apply(lambda t: t[:2], batch_size=[2]).next.batch_size == (2,)


def test_casts():
    cast = mixed(ids_of(3)).to(torch.bfloat16)
    assert type(cast) is Mixed
    assert (cast.wide.dtype, cast.table.dtype) == (torch.bfloat16, torch.bfloat16)
    assert (cast.id.dtype, cast.inner.x.dtype) == (torch.int64, torch.float32)
    with refused("obs", "next.reward", "Floating"):
        Step.zeros([3]).to(torch.bfloat16)


def test_joins_pick_nothing():
    steps = Step.zeros([2])
    with refused("temperature: expected 1.0 as in record 0, found 0.5 in record 1"):
        torch.cat([steps, steps.replace(temperature=0.5)])
    for pair in ([steps, steps.replace(logp=X[:2])], [steps.replace(logp=X[:2]), steps]):
        with refused("logp", "none in record"):
            torch.cat(pair)
    with refused("logp", "float16"):
        torch.stack([steps.replace(logp=X[:2]), steps.replace(logp=X[:2].half())])
    with refused("TensorDict"):
        torch.stack([steps, steps.to_tensordict()])
    with refused("ids", "[2, 4]"):
        torch.cat([Tokens.zeros([2], dims={"seq": n}) for n in (3, 4)])


def test_merge():
    class Counted(TypedTensorDict):
        count: MetaData[int] = field(merge=sum)
        stop: MetaData[list[str]]

    stop = list("abcd")
    joined = typedtd.cat([Counted(count=n, stop=stop, batch_size=[4]) for n in (1, 2)])
    assert (joined.count, joined[0].stop) == (3, stop)


def test_fill():
    class State(TypedTensorDict):
        hidden: Annotated[Tensor, Floating, "n 2"] = fill(0.5)
        obs: Annotated[Tensor, "n"] | None = None
        noise: Annotated[Tensor, Integer, ""] = fill(
            lambda s, t, d: torch.full(s, 4, dtype=t, device=d)
        )
        seen: NonTensor[list[int]] = field(default_factory=list)

    for state in (State(obs=torch.zeros(3, 5)), State.from_dict({"obs": torch.zeros(3, 5)})):
        assert list(state.keys()) == ["hidden", "obs", "noise", "seen"]
        assert torch.equal(state.hidden, torch.full((3, 5, 2), 0.5))
        assert state.noise.tolist() == [4, 4, 4]
        assert state.seen[0] is not state.seen[1]
    assert State(obs=torch.zeros(3, 5, device="meta")).hidden.is_meta
    with refused("hidden", "'n'"):
        State(batch_size=[3])


class Scanned(TypedTensorDict, check_values=True):
    n: Annotated[Tensor, "", Ge(0)]
    next: Outcome | None = None


NAN = {"reward": torch.full([3], torch.nan), "done": X > 0}
BAD_VALUES = {
    "construct": lambda r: Scanned(n=-X),
    "assign": lambda r: setattr(r, "n", -X),
    "nested": lambda r: setattr(r, "next", Outcome(**NAN)),
    "nested key": lambda r: r.set(("next", "reward"), NAN["reward"]),
    "row": lambda r: r.__setitem__(slice(None), {"n": X, "next": NAN}),
    "set_": lambda r: r.set_("n", -1),
    "mask": lambda r: setattr(r[X > 0], "n", -1),
    "arithmetic": lambda r: r.replace(next=None) - 5,
    "in place": lambda r: r.replace(next=None).sub_(5),
}


@pytest.mark.parametrize("write", BAD_VALUES.values(), ids=BAD_VALUES)
def test_check_values(write):
    record = Scanned(n=X.clone(), next=Outcome.zeros([3]))
    with refused("in 3 rows", unchanged=record):
        write(record)


def rows(*lengths, dtype=torch.float32):
    return [torch.arange(length, dtype=dtype) for length in lengths]


def test_ragged_fields_built_apart_combine():
    ids = torch.nested.nested_tensor(rows(2, 3, dtype=torch.int64), layout=torch.jagged)
    record = Ragged(ids=ids, logp=rows(2, 3))
    record.logp = rows(2, 3)
    for result in (record, record[[1, 0]], torch.cat([record, record]), record.clone() + 0):
        assert (result.ids * result.logp).values().sum() == 3 * len(result)
    assert record[1].ids.tolist() == [0, 1, 2]
    assert record[1].dims == {"seq": 3}


def test_ragged_mistakes():
    record = Ragged(ids=rows(2, 2, dtype=torch.int64), logp=rows(2, 2))
    assert record.ids.is_nested  # though its rows happen to have one length
    with refused("logp: expected the ~seq length of ids", "(1)", unchanged=record):
        record.logp = rows(2, 3)
    with refused("ids", "~seq length", unchanged=record):
        record.at[0].ids = torch.arange(5)
    with refused("a list of tensors or a jagged tensor", unchanged=record):
        record.logp = torch.zeros(2, 2)
    with refused("float64", unchanged=record):
        record.logp = [torch.zeros(2), torch.zeros(2).double()]
    with refused("flatten", error=ValueError):
        torch.stack([record, record]).ids  # noqa: B018


def test_a_write_to_a_ragged_view_is_never_lost():
    record = mixed(ids_of(6))
    with refused(".at[index]", unchanged=record):
        record[1:3][0] = mixed(torch.tensor(7))  # another length
    with refused(".at[index]", unchanged=record):
        record[::2].zero_()


def test_a_jagged_tensor_with_gaps():
    gappy = torch.nested.narrow(
        torch.arange(8).view(2, 4),
        1,
        torch.tensor([1, 0]),
        torch.tensor([2, 1]),
        layout=torch.jagged,
    )
    record = Ragged(ids=gappy, logp=rows(2, 1))
    assert [ids.tolist() for ids in record.ids.unbind()] == [[1, 2], [4]]
