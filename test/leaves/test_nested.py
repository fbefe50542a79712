"""Nested tensors of both layouts, and unbatched tensors, in plain records."""

import pickle
from typing import Annotated

import pytest
import torch
from torch import Tensor

from typedtd import LockedError, TensorDict, TypedTensorDict, UnbatchedTensor, ValidationError

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

UNEVEN = [(2, 3), (3, 4), (1, 5), (0, 2)]


def rows_of(shapes):
    return [torch.arange(float(a * b)).view(a, b) + at for at, (a, b) in enumerate(shapes)]


def nested(shapes=UNEVEN, layout=torch.strided):
    tensor = torch.nested.as_nested_tensor(rows_of(shapes), layout=layout)
    return TensorDict(a=tensor, at=torch.arange(len(shapes)), batch_size=[len(shapes)])


def listed(rows):
    return [(row.shape, row.tolist()) for row in rows]


@pytest.mark.parametrize(
    "op",
    [
        lambda r: r,
        lambda r: r[1:],
        lambda r: r[:0],
        lambda r: r[::2],
        lambda r: r[[2, 0]],
        lambda r: r.view(2, 2).transpose(0, 1).flatten(),
        lambda r: torch.cat([r, r[:1]]),
        lambda r: torch.stack(r.unbind(0)[::-1]),
        lambda r: r.where(r["at"] > 1, r.flip(0)),
        lambda r: r.clone().contiguous(),
        lambda r: r.apply(torch.clone),
        lambda r: pickle.loads(pickle.dumps(r[1:], 5)),
    ],
)
def test_strided_rows_follow_the_batch(op):
    result, rows = op(nested()), rows_of(UNEVEN)
    assert result["a"].is_nested and result["a"].layout is torch.strided
    assert listed(result["a"].unbind()) == listed(rows[at] for at in result["at"])


def test_strided_arithmetic():
    record = nested().exclude("at")
    assert listed((record + record).double()["a"].unbind()) == listed(
        r * 2 for r in rows_of(UNEVEN)
    )
    assert record.sum("feature")["a"].tolist() == [row.sum() for row in rows_of(UNEVEN)]
    assert (record == record.clone()).all()
    with pytest.raises(ValidationError, match="same shapes"):
        nested([(2, 3)]) + nested([(3, 2)])


def test_strided_writes_reach_the_tensor_that_was_given():
    tensor = nested()["a"]
    record = TensorDict(a=tensor, batch_size=[4]).lock_()
    record["a"] *= 0
    record[1]["a"].add_(1)
    record[2] = {"a": torch.full((1, 5), 2.0)}
    with pytest.raises(LockedError):
        record[0] = {"a": torch.ones(3, 2)}
    assert [row.sum() for row in tensor.unbind()] == [0, 12, 10, 0]


def test_strided_rows_that_differ_in_one_dimension_are_ragged_in_files_and_fields(tmp_path):
    class Clips(TypedTensorDict):
        a: Annotated[Tensor, "2 ~time"]

    record = nested(shapes := [(2, 1), (2, 3)])
    record.save(tmp_path / "record")
    for other in (TensorDict.load(tmp_path / "record"), Clips(a=record["a"], batch_size=[2])):
        assert other["a"].layout is torch.jagged
        assert listed(other["a"].unbind()) == listed(rows_of(shapes))
    assert record.to_padded_tensor()["a"].shape == (2, 2, 3)
    nested().save(tmp_path / "record")
    assert listed(TensorDict.load(tmp_path / "record")["a"].unbind()) == listed(rows_of(UNEVEN))


@pytest.mark.parametrize(
    "op",
    [
        lambda r: r[[2, 0]],
        lambda r: r[1:].contiguous(),
        lambda r: torch.cat([r, r]),
        lambda r: pickle.loads(pickle.dumps(r, 5)),
    ],
)
def test_a_copy_of_a_jagged_tensor_is_contiguous_whichever_axis_is_ragged(op):
    shapes = [(3, 1), (3, 2), (3, 4)]
    result = op(nested(shapes, torch.jagged))
    assert result["a"].is_contiguous()
    assert listed(result["a"].unbind()) == listed(rows_of(shapes)[at] for at in result["at"])


def test_an_unbatched_tensor_tells_its_records_batch_size():
    record = TensorDict(table=UnbatchedTensor(torch.ones(5)), batch_size=[2, 3])
    table = record["table"]
    assert (record[0]["table"].batch_size, record.flatten()["table"].batch_size) == ((3,), (6,))
    assert table.batch_size == table.clone().batch_size == table.copy().batch_size == (2, 3)
    assert record["table"] is record.copy()["table"]
    record["table"].unsqueeze_(0)
    assert record["table"].shape == (5,)


def test_an_unbatched_tensor_follows_autograd():
    weight = torch.ones(2)
    record = TensorDict(table=UnbatchedTensor(weight), batch_size=[3])
    assert not record["table"].requires_grad
    record.requires_grad_()
    with torch.no_grad():
        record["table"]
    record["table"].sum().backward()
    assert record.grad["table"].tolist() == [1, 1]


def test_an_unbatched_tensor_prints_as_a_tensor():
    value = UnbatchedTensor(torch.tensor(0.5))
    assert (f"{value:.2f}", str(value)) == ("0.50", "tensor(0.5000)")
    assert repr(value) == "UnbatchedTensor(tensor(0.5000))"


@pytest.mark.parametrize("rows", [slice(1, 3), slice(2), slice(1, None)])
def test_torch_reads_a_strided_view_and_autograd_follows_it(rows):
    leaves = [row.requires_grad_() for row in rows_of(UNEVEN[:3])]
    record = TensorDict(a=torch.nested.as_nested_tensor(leaves), batch_size=[3])
    tensor = record[rows]["a"]
    assert listed((tensor * 2).unbind()) == listed(row * 2 for row in leaves[rows])
    assert listed(TensorDict(a=tensor, batch_size=[2])["a"].unbind()) == listed(leaves[rows])
    assert len(tensor.values()) == sum(row.numel() for row in leaves[rows])
    torch.nested.to_padded_tensor(tensor, 0).square().sum().backward()
    for at, row in enumerate(leaves):
        assert torch.equal(row.grad, 2 * row * (at in range(3)[rows]))


def test_a_write_to_some_strided_rows_lands_or_is_refused():
    record = nested().exclude("at")
    view, before = record[:2], rows_of(UNEVEN)
    with pytest.raises(ValidationError, match="set_"):
        view["a"] *= 0
    with pytest.raises(ValidationError, match="set_"):
        record[1:]["a"].mul_(0)
    view *= 2
    view.set_("a", view["a"] * 2)
    view.apply_(lambda tensor: tensor.mul_(2))
    assert listed(record["a"].unbind()) == listed([before[0] * 8, before[1] * 8, *before[2:]])
