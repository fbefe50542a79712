import enum
from typing import Annotated

import numpy as np
import pytest
import torch
from annotated_types import Ge, Gt, Interval, Le, Lt, MultipleOf
from support import Inner, Mixed, assert_rows, fields_for, ids_of, mixed, refused
from torch import Tensor

from schemas.detection import Detection
from schemas.rl import EnvInfo, Step
from schemas.tokens import TokenBatch
from typedtd import (
    Complex,
    Finite,
    Floating,
    Integer,
    NonTensor,
    OneHot,
    TypedTensorDict,
    schema_of,
    validator,
)


def one_field(*extras):
    class One(TypedTensorDict):
        x: Annotated[(Tensor, *extras)]

    return One


def loose(value):
    """A record's dict as JSON would have it."""
    if isinstance(value, dict):
        return {key: loose(item) for key, item in value.items()}
    if isinstance(value, list):
        return [loose(item) for item in value]
    return value.tolist() if isinstance(value, Tensor) else value


@pytest.mark.parametrize("batch", [(), (5,), (2, 3)])
def test_parse_lists(batch):
    ids = ids_of(*batch, start=3)
    assert_rows(Mixed.parse(loose(fields_for(ids))), ids)
    assert_rows(Mixed.parse(mixed(ids).to_tensordict().to(torch.float64)).to(torch.float32), ids)


def test_parse_rows_of_dicts():
    ids = ids_of(2, 3)
    rows = [[loose(fields_for(n)) for n in line] for line in ids]
    assert_rows(Mixed.parse(rows), ids)
    assert_rows(Mixed.parse(rows[0]), ids[0])
    rows[0][1]["tag"] = "other"
    del rows[0][2]["id"]
    rows[0][2]["inner"]["x"] = [1, 2, 3]
    with refused("tag: ", "in 1 row (1)", "id: expected a value in every row", "inner.x: "):
        Mixed.parse(rows[0])


def test_parse_no_rows():
    assert Step.parse([], env=EnvInfo("e", 2)).next.reward.shape == (0,)
    empty = TokenBatch.parse([], tokenizer="t")
    some = TokenBatch.parse(
        [{"ids": [1, 2], "prompt": "a"}, {"ids": [], "prompt": ""}], tokenizer="t"
    )
    assert [row.tolist() for row in torch.cat([empty, some]).loss_mask.unbind()] == [[True] * 2, []]


def test_parse_converts_other_values():
    class Colour(enum.Enum):
        RED = "red"

    class Paint(TypedTensorDict):
        colour: NonTensor[Colour]
        env: EnvInfo

    paint = Paint.parse(
        {"colour": np.array(["red"]), "env": {"name": "e", "actions": "2"}}, batch_size=1
    )
    assert (paint.colour[0], paint.env) == (Colour.RED, EnvInfo("e", 2))
    with refused("env.sed"):  # which pydantic alone would drop
        Paint.parse({"colour": ["red"], "env": {"name": "e", "actions": 2, "sed": 1}}, batch_size=1)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.int64, 0.7),
        (torch.int64, float("nan")),
        (torch.int64, 2**63),
        (torch.int64, 2**70),
        (torch.int64, 2.0**63),
        (torch.uint8, 300),
        (torch.uint8, -1),
        (torch.uint64, -1),
        (torch.bool, 2),
        (torch.float16, 1e6),
        (torch.float32, 1e300),
        (torch.float32, 1j),
        (torch.float32, "1.5"),
        (torch.float32, None),
        (Integer, 0.5),
    ],
)
def test_parse_changes_no_number(dtype, value):
    with refused("x: "):
        one_field(dtype, "").parse({"x": [1, value]})


@pytest.mark.parametrize(
    ("declared", "value", "dtype"),
    [
        (torch.int64, [1.0, 2**53 + 1], torch.int64),
        (torch.uint64, [0, 2**64 - 1], torch.uint64),
        (torch.bool, [0, 1], torch.bool),
        (torch.float64, [0.1, float("inf")], torch.float64),
        (torch.float32, np.array([1, 2], ">i2")[::-1], torch.float32),
        (Floating, [1, 2], torch.float32),
        (Floating, np.array([1, 2], "f2"), torch.float16),
        (Integer, [np.float32(1), np.float32(2)], torch.int64),
    ],
)
def test_parse_keeps_every_number(declared, value, dtype):
    x = one_field(declared, "").parse({"x": value}).x
    assert (x.dtype, x.tolist()) == (dtype, list(value))


def test_parse_reports_conversion_and_value_faults_together():
    outcome = {
        "obs": [[0.0]] * 2,
        "reward": [0, float("inf")],
        "terminated": [0, 0],
        "truncated": [0, 0],
    }
    with refused("action: ", "0.5 in 1 row (0)", "next.reward: expected finite", "env: "):
        Step.parse({"obs": [[0.0]] * 2, "action": [0.5, 1], "next": outcome})


@pytest.mark.parametrize(
    ("constraint", "dtype", "good", "bad"),
    [
        (Finite, torch.float32, [3e38, 3e38], [float("nan"), -float("inf")]),
        (Finite, torch.float8_e5m2, [1], [float("inf")]),
        (Finite, torch.complex64, [1j], [complex(0, float("nan"))]),
        (Ge(0), torch.float32, [0], [-1e-30, float("nan")]),
        (Le(0.1), torch.float32, [0.1], [0.1001]),
        (Lt(1e6), torch.float16, [65504], [float("inf")]),
        (Interval(gt=0, lt=256), torch.uint8, [1, 255], [0]),
        (Interval(ge=-5, le=2.5), torch.uint16, [0, 2], [3]),
        (Gt(2**53), torch.int64, [2**53 + 1], [2**53]),
        (Lt(2**63 + 1), torch.uint64, [0, 2**63], [2**63 + 1]),
        (Le(0), torch.bool, [False], [True]),
        (MultipleOf(0.1), torch.float32, [0.3, 0, -0.7], [0.35]),
        (MultipleOf(4), torch.int32, [-8], [6]),
    ],
)
def test_validate_finds_the_rows(constraint, dtype, good, bad):
    cls = one_field(dtype, "", constraint)
    record = cls(x=torch.tensor(good, dtype=dtype))
    assert record.validate() is record
    with refused() as caught:
        cls(x=torch.tensor(good + bad, dtype=dtype)).validate()
    [fault] = caught.value.errors
    assert (fault.count, fault.rows) == (len(bad), tuple(range(len(good), len(good + bad))))


def test_rows_in_larger_and_ragged_batches():
    x = torch.eye(3)[torch.zeros(2, 4).long()]
    x[1] = 0.5
    x[0, 3, 1] = 1
    x[0, 2] = 0
    with refused("one-hot", "in 6 rows ((0, 2), (0, 3), (1, 0), (1, 1), (1, 2), ...)"):
        one_field("3", OneHot)(x=x).validate()
    with refused("found -1 in 1 row (2)"):
        TokenBatch.parse({"ids": [[1], [], [-1, -2], []], "prompt": [""] * 4, "tokenizer": ""})


def test_validators():
    class Span(TypedTensorDict):
        start: Annotated[Tensor, ""]
        stop: Annotated[Tensor, "", Ge(0)]

        @validator
        def ordered(self):
            """A span starts before it stops."""
            return self.start <= self.stop

    class Short(Span):
        @validator
        def short(self):
            if (self.stop - self.start > 5).any():
                raise ValueError("too long")

    class Holder(TypedTensorDict):
        span: Short

    holder = Holder(span=Short(start=torch.tensor([0, 3]), stop=torch.tensor([9, -1])))
    with refused("3 problems", "span: expected ordered()", "(1). A span starts", "too long"):
        holder.validate()


def test_zeros():
    steps = Step.zeros(
        [2, 3], dims={"features": 4, ("next", "features"): 5}, env=EnvInfo("e", 2), note="n"
    )
    assert (steps.obs.shape, steps.next.obs.shape) == ((2, 3, 4), (2, 3, 5))
    assert (steps.logp, steps.note.tolist()) == (None, [["n"] * 3] * 2)
    assert not steps.any()
    with refused("obs", "dims={'features': ...}", "next.obs", "env"):
        Step.zeros([2])
    with refused("dims.featurs", "Did you mean 'features'"):
        Step.zeros([2], dims={"featurs": 4})

    class Positive(TypedTensorDict, check_values=True):
        x: Annotated[Tensor, "", Gt(0)]

    assert Positive.zeros([1]).x.tolist() == [0]


def test_drawing_ragged_and_nested_dimensions():
    record = Mixed.rand(
        [3], dims={"members": 4, "length": [1, 0, 2]}, note="", tag="", device="cpu"
    )
    assert [len(row) for row in record.validate().tokens.unbind()] == [1, 0, 2]
    assert (record.crowd.batch_size, record.dims) == ((3, 4), {"members": 4})


@pytest.mark.parametrize(
    "extras",
    [
        (torch.float16, Interval(gt=0, lt=0.001)),
        (torch.bfloat16, Interval(gt=1, lt=1.1)),
        (torch.float64, Interval(ge=-1e308, le=1e308), Finite),
        (Floating, Lt(-5)),
        (Floating, Interval(ge=0, le=1), MultipleOf(0.1)),
        (Integer, Interval(gt=-3, lt=3)),
        (torch.int8, Ge(120)),
        (torch.int64, Le(-(2**60)), MultipleOf(3)),
        (torch.bool,),
        (torch.bool, OneHot),
        (Complex, Finite),
    ],
)
def test_rand_respects_constraints(extras):
    x = one_field("5", *extras).rand([400]).validate().x
    assert (x != x[0]).any()


def test_example_schemas():
    sample = Detection.parse(
        {
            "image": np.zeros((3, 2, 2)),
            "boxes": [[0, 0, 1, 1]],
            "labels": [0],
            "file": "a",
            "classes": ["cat"],
        }
    )
    flipped = sample.replace(
        boxes=torch.tensor([[0, 0, 1, 1], [0.5, 0, 0.2, 1]]), labels=torch.zeros(2).long()
    )
    with refused("corners_are_in_order", "in 1 row (1)"):
        torch.stack([sample, flipped]).validate()
    assert schema_of(Step).fields["next"].schema.fields["reward"].constraints == {"finite": True}
    assert Inner.parse({"x": [1, 2]}).batch_size == ()


def test_parse_lists_that_mix_tensors_and_numbers():
    parsed = one_field(torch.int64, "").parse({"x": [torch.tensor(2**24 + 1), 2.0]})
    assert parsed.x.tolist() == [2**24 + 1, 2]


def test_parse_ragged_rows_from_arrays():
    uneven = np.array([np.arange(2), np.arange(1)], dtype=object)
    for ids, lengths in [(np.ones((2, 3)), [3, 3]), (uneven, [2, 1])]:
        batch = TokenBatch.parse({"ids": ids, "prompt": ["a", "b"], "tokenizer": ""})
        assert [len(row) for row in batch.ids.unbind()] == lengths


@pytest.mark.parametrize("form", [list, np.array])
def test_a_validator_may_return_a_list_or_an_array(form):
    class Judged(TypedTensorDict):
        @validator
        def judge(self):
            return form([True, False])

    with refused("in 1 row (1)"):
        Judged(batch_size=[2]).validate()
