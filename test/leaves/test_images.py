"""Fields with several ragged dimensions, against lists of tensors."""

import copy
import pickle
import random
from typing import Annotated

import pytest
import torch
from annotated_types import Le
from hypothesis import given, settings
from pictures import Picture, assert_pictures, pictures, row_of
from support import refused
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

import typedtd
from typedtd import LazyStackedTensorDict, TensorDict, TypedTensorDict, ValidationError
from typedtd.rl import ReplayBuffer
from typedtd.testing import records

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

SIX = [0, 1, 2, 3, 4, 5]
scales = pytest.mark.parametrize("scale", [1, 16])  # long rows are moved in another way

MOVES = [
    lambda r: r[1:],
    lambda r: r[:0],
    lambda r: r[::2],
    lambda r: r[..., None][..., 0],
    lambda r: r[torch.randint(len(r), (5,))] if len(r) else r,
    lambda r: r[torch.rand(len(r)) < 0.7],
    lambda r: r.flip(0),
    lambda r: r.roll(2, 0),
    lambda r: r.repeat(2),
    lambda r: r.expand(2, len(r)).transpose(0, 1).reshape(2 * len(r)),
    lambda r: torch.cat([r, r[:2]]),
    lambda r: torch.stack([r, r.flip(0)], 1).flatten(),
    lambda r: torch.stack(r.unbind(0)) if len(r) else r,
    lambda r: r.split(3)[-1] if len(r) else r,
    lambda r: r.clone().contiguous(),
    lambda r: copy.deepcopy(r),
    lambda r: pickle.loads(pickle.dumps(r, 5)),
    lambda r: tree_map(torch.clone, r),
]


@scales
@pytest.mark.parametrize("seed", range(12))
def test_rows_follow_the_batch(seed, scale):
    record, numbers = pictures(SIX, scale), torch.tensor(SIX)
    order = random.Random(seed // 3).sample(MOVES, len(MOVES))
    for move in order[seed % 3 :: 3]:
        torch.manual_seed(seed)
        record = move(record)
        torch.manual_seed(seed)
        numbers = move(numbers)
        assert type(record) is Picture
        assert_pictures(record.validate(), numbers, scale)


@scales
@pytest.mark.parametrize("index", [1, slice(1, 3), [4, 0, 2], torch.tensor(SIX) % 2 == 0])
@pytest.mark.parametrize("shift", [0, 1, 60])
def test_a_write_to_rows_lands(index, shift, scale):
    record, numbers = pictures(SIX, scale), torch.tensor(SIX)
    record[index] = pictures([number + shift for number in SIX], scale)[index]
    numbers[index] += shift
    assert_pictures(record, numbers, scale)


def test_a_write_cannot_break_a_tie_or_a_fixed_size():
    record = pictures(SIX)
    with pytest.raises(ValidationError, match="~h length"):
        record.at[1].image = row_of(2)["image"]
    with pytest.raises(ValidationError, match="uint8"):
        record.at[1].image = torch.zeros(4, 2, 3, dtype=torch.uint8)
    with pytest.raises(ValidationError, match="in a view"):
        record[:3][1] = pictures([2])[0]
    assert_pictures(record, SIX)


def test_a_view_sees_later_writes_or_refuses():
    record = pictures(SIX)
    kept, changed = record[3:], record[1:2]
    record[1] = pictures([2])[0]
    record[4].image.zero_()
    assert not kept[1].image.any()
    with pytest.raises(ValidationError):
        changed.image  # noqa: B018


def test_a_field_reads_as_a_nested_tensor_and_writes_land_or_are_refused():
    record = pictures(SIX)
    assert [tuple(row.shape) for row in record.image.unbind()][:2] == [(3, 1, 2), (3, 2, 3)]
    record.flow *= 2
    record.flow[1].add_(1)
    record[2].flow.zero_()
    record.flow = record.flow / 2
    with refused("set_"):
        record[:2].flow.mul_(0)
    some = record[:2].flow
    with refused("set_"):
        some += 1
    some[0] = 3
    next(iter(some)).add_(1)
    assert (some * 2)[0].unique().tolist() == [8]
    assert (len(some), some.shape, some[-1].shape) == (2, (2, -1, -1, 2), (2, 3, 2))
    expected = [row_of(0)["flow"] * 0 + 4, row_of(1)["flow"] + 0.5, row_of(2)["flow"] * 0]
    torch.testing.assert_close(record[:3].flow.unbind(), tuple(expected))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"links": [torch.ones(1, 1), torch.ones(2, 3)]}, "~n length"),
        ({"flow": [torch.ones(3, 2, 2), torch.ones(3, 2, 2)]}, "~h length"),
        ({"flow": [torch.ones(2, 3, 2), torch.ones(3, 2, 1)]}, "size 2 in dimension 2"),
        ({"flow": [torch.ones(2, 3), torch.ones(3, 2)]}, r"shape \[2, ~h, ~w, 2\]"),
        ({"flow": [torch.ones(2, 3, 2), torch.ones(3, 2, 2).double()]}, "dtype"),
        ({"flow": torch.ones(2, 3, 2, 2)}, "a list of tensors"),
    ],
)
def test_rows_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(ValidationError, match=message):
        pictures([1, 2]).update(changes)


@scales
def test_arithmetic_apply_and_reductions(scale):
    record, rows = pictures(SIX, scale).select("flow"), [row_of(n, scale)["flow"] for n in SIX]
    result = (record * torch.arange(6.0) + record.apply(torch.sqrt)).double()
    expected = [(row * at + row.sqrt()).double() for at, row in enumerate(rows)]
    torch.testing.assert_close(list(result["flow"].unbind()), expected)
    assert record.sum("feature")["flow"].tolist() == [row.sum() for row in rows]
    assert record.max("feature").indices["flow"].tolist() == [row.argmax() for row in rows]
    assert record.sum("feature", keepdim=True)["flow"].shape == (6, 1, 1, 1)
    assert record.double().sum()["flow"] == sum(row.double().sum() for row in rows)
    assert (record == record.clone()).all()
    with refused("same shapes"):
        record[1] + record[2]
    assert "ragged float32 [6, ~, ~, 2]" in repr(record)


@scales
def test_gradients_reach_the_rows(scale):
    rows = [row_of(number, scale)["flow"].requires_grad_() for number in (0, 1, 2)]
    record = pictures([0, 1, 2], scale).set("flow", rows)
    record[[2, 0, 2]].to_padded_tensor()["flow"].sum().backward()
    assert [row.grad.unique().tolist() for row in rows] == [[1], [0], [2]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_and_back(side):
    record, masks = pictures(SIX), {"image": "pixels", "n": "present"}
    padded = record.to_padded_tensor({"image": 200}, masks, length={"h": 6}, side={"w": side})
    assert padded["objects"].shape == (6, 2, 6, 5)
    assert torch.equal(padded["pixels"], padded["image"][:, 0] != 200)
    for row, number in zip(padded, SIX, strict=True):
        _, h, w = (image := row_of(number)["image"]).shape
        assert torch.equal(
            row["image"][:, :h, slice(-w, None) if side == "left" else slice(w)], image
        )
    assert_pictures(padded.unpad(masks, into=Picture), SIX)
    plain = padded.select("flow", "pixels").unpad("pixels", "flow")
    assert (plain == record.select("flow")).all()
    padded["pixels"][1, 5, 0] = True
    with refused("rectangle"):
        padded.unpad(masks, into=Picture)


def test_made_up_rows():
    record = Picture.rand([2], dims={"n": [0, 2], "h": 3, "w": [1, 4]})
    assert [row.objects.shape for row in record] == [(0, 3, 1), (2, 3, 4)]
    assert record[1].dims == {"n": 2, "h": 3, "w": 4}
    assert record.new_zeros(3).validate()[0].image.shape == (3, 0, 0)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(records(Picture))
def test_drawn_records_are_valid(record):
    assert (pickle.loads(pickle.dumps(record.validate())) == record).all()


def test_parse_takes_sizes_that_empty_lists_lack_from_other_fields():
    rows = [{key: value.tolist() for key, value in row_of(number).items()} for number in SIX]
    assert_pictures(Picture.parse(rows), SIX)
    assert_pictures(Picture.parse(rows[0]), 0)
    assert_pictures(Picture.parse([]), [])


def test_constraints_name_the_rows():
    class Colours(TypedTensorDict):
        pixels: Annotated[Tensor, torch.float32, "... ~h ~w 2", Le([1, 5])]

    record = Colours.rand([3], dims={"h": [1, 0, 2], "w": 3}).validate()
    record[2].pixels[1, 1] = 4
    with pytest.raises(ValidationError) as caught:
        record.validate()
    assert caught.value.errors[0].rows == (2,)


def test_loaders_shards_stacks_and_buffers():
    record = pictures(SIX)
    assert_pictures(next(iter(DataLoader(list(record), 4))), SIX[:4])
    assert_pictures(record.clone().share_memory_(), SIX)
    assert_pictures(record.consolidate(), SIX)
    assert_pictures(LazyStackedTensorDict(*record).contiguous(), SIX)
    assert_pictures(torch.cat(list(record.minibatches(4))), SIX)
    shards = record.shard(4, pad=True, balance="image")
    assert_pictures(shards.unshard(list(shards)), SIX)
    doubled = shards.unshard([part.flow * 2 for part in shards])
    assert torch.equal(doubled[4], record[4].flow * 2)
    buffer = ReplayBuffer(Picture, 4)
    buffer.extend(record[:3])
    buffer.extend(record[3:])
    assert sorted(buffer[:]["id"].tolist()) == SIX[2:]
    assert_pictures(sample := buffer.sample(5), sample["id"])


def test_any_dimension_of_undeclared_rows_may_come_to_differ():
    rows = [torch.rand(2, 3), torch.rand(2, 4), torch.rand(5, 1)]
    record = TensorDict(a=torch.nested.nested_tensor(rows[:2]), batch_size=[2])
    last = TensorDict(a=torch.nested.nested_tensor(rows[2:]), batch_size=[1])
    assert torch.cat([record, last]).to_padded_tensor()["a"].shape == (3, 5, 4)
    record[0] = last[0]
    torch.testing.assert_close(record["a"].unbind(), (rows[2], rows[1]))
    samples = [{"a": row} for row in rows]
    lazy = LazyStackedTensorDict(*map(TensorDict, samples))
    assert lazy.densify().to_padded_tensor()["a"].shape == (3, 5, 4)


def test_checked_functions_take_nested_tensors():
    @typedtd.checked
    def count(images: Annotated[Tensor, torch.uint8, "batch 3 ~h ~w"]) -> int:
        return images.size(0)

    assert count(pictures(SIX).image) == 6
    with refused("shape [batch, 3, ~h, ~w]"):
        count(pictures(SIX).objects.to(torch.uint8))


def test_compiled_code_agrees():
    def loss(record):
        return record.id.sum() + record[1].flow[0].sum()

    compiled = torch.compile(loss, backend="eager")
    for numbers in ([0, 1, 2], [0, 2, 1]):
        assert compiled(pictures(numbers)) == loss(pictures(numbers))
