"""Padding, ragged batch dimensions, and cutting batches up for workers."""

import pickle
from typing import Annotated

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Mixed, assert_rows, ids_of, listed, mixed, plain, refused
from torch import Tensor
from torch.utils._pytree import tree_map

import typedtd
from typedtd import NonTensor, TensorDict, TypedTensorDict, field, lazy_stack, pad_sequence


def values(record):
    return record.to_dict(convert_tensors=True)


def jagged(*rows):
    return torch.nested.nested_tensor([torch.as_tensor(row) for row in rows], layout=torch.jagged)


@pytest.mark.parametrize("batch", [(), (0,), (1,), (5,), (2, 3)])
def test_padding_and_its_inverse(build, batch):
    ids = ids_of(*batch, start=4)
    padded = build(ids).to_padded_tensor(-1, mask_key=("m", "tokens"))
    lengths, longest = ids % 4, int((ids % 4).max()) if ids.numel() else 0
    assert type(padded) is TensorDict
    assert padded["turned"].shape == (*batch, 2, longest)
    assert padded["m", "tokens"].equal(torch.arange(longest) < lengths[..., None])
    expected = (torch.arange(longest) + 10 * ids[..., None]).where(padded["m", "tokens"], -1)
    assert padded["tokens"].equal(expected)
    back = padded.unpad(("m", "tokens"), into=Mixed)
    assert type(back) is Mixed
    assert_rows(back, ids)


def test_rows_that_happen_to_be_equally_long_stay_ragged():
    record = mixed(ids_of(3) * 4 + 2)
    for same in (record + 0, record.repeat_interleave(2), torch.stack([record[0], record[1]])):
        assert same.turned.is_nested
        assert same.turned.unbind()[0].shape == (2, 2)
        assert (same.tokens * same.tokens).is_nested


def test_masks_for_fields_of_several_lengths():
    record = plain(a=jagged([1], [2, 3]), b=jagged([4, 5], [6]))
    with refused("b: expected the lengths of a", "mask_key={"):
        record.to_padded_tensor(mask_key="m")
    with refused("a new key"):
        record.select("a").to_padded_tensor(mask_key="a")
    with refused("a: expected a value that int64 can hold"):
        record.to_padded_tensor(0.5)
    padded = record.to_padded_tensor(mask_key={"a": "ma", "b": "mb"})
    assert values(padded.unpad("ma", "a").unpad("mb", "b")) == values(record)
    with refused("with keys or into="):
        padded.unpad("ma")


def test_padding_into_a_class():
    class Padded(TypedTensorDict):
        a: Annotated[Tensor, torch.int64, "longest"]
        mask: Annotated[Tensor, torch.bool, "longest"]

    record = plain(a=jagged([1], [2, 3]))
    assert record.to_padded_tensor(mask_key="mask", into=Padded).dims == {"longest": 2}
    with refused("mask: expected a tensor of bool, found nothing"):
        record.to_padded_tensor(into=Padded)


def runs(*lengths, start=0):
    """A ragged batch, and the ids in each of its runs."""
    ids = list(ids_of(sum(lengths), start=start).split(lengths))
    members = [mixed(run).exclude("tokens", "turned") for run in ids]
    return lazy_stack(members).densify(layout=torch.jagged), ids


def assert_runs(record, ids):
    assert record.batch_size == (len(ids), -1)
    assert record["crowd"].batch_size == (len(ids), -1, 3)
    assert [row.tolist() for row in record["id"].unbind()] == [run.tolist() for run in ids]
    for row, run in zip(record, ids, strict=True):
        assert listed(row.to_dict()) == listed(mixed(run).exclude("tokens", "turned").to_dict())
    record.validate()


def test_a_ragged_batch_dimension(tmp_path):
    record, ids = runs(2, 0, 3)
    assert isinstance(record, TensorDict)
    assert record.numel() == 5
    record.save(tmp_path / "r")
    for same in (
        record,
        record + 0,
        record * 2 - record,
        record.clone().to("cpu"),
        record.apply(torch.clone),
        record.flatten_keys().unflatten_keys().set("crowd", record["crowd"]),
        record[None][0],
        record[...][:, :],
        tree_map(torch.clone, record),
        pickle.loads(pickle.dumps(record)),
        typedtd.load(tmp_path / "r", verify=True),
        TensorDict(record),
    ):
        assert_runs(same, ids)
    assert_runs(record[1:], ids[1:])
    assert_runs(record[[2, 0]], [ids[2], ids[0]])
    assert_runs(record.flip(0), ids[::-1])
    assert_runs(record[torch.tensor([True, False, True])], ids[::2])
    assert_runs(torch.cat([record, record[:1]]), [*ids, ids[0]])
    assert_runs(torch.stack([record, record.flip(0)], 1)[0], [ids[0], ids[2]])
    assert_runs(record.split(2)[0], ids[:2])
    assert record.flatten()["id"].tolist() == [0, 1, 2, 3, 4]
    assert (record["id"] * record["id"]).is_nested
    assert "ragged" in repr(record)


def test_constructing_a_ragged_batch():
    record = TensorDict(
        {"a": jagged([1], [2, 3]), ("n", "b"): [torch.ones(1, 4), torch.ones(2, 4)]},
        s=[["p"], ["q", "r"]],
        batch_size=[2, -1],
        names=["run", "time"],
    )
    assert (record[1].batch_size, record[1].names, record[1][1]["s"]) == ((2,), ["time"], "r")
    with refused("b: expected the batch's lengths", unchanged=record):
        record["b"] = jagged([1, 2], [3])
    with refused("b: expected a jagged tensor"):
        record["b"] = torch.ones(2, 2)
    with refused("a ragged tensor"):
        TensorDict(a=torch.ones(2, 2), batch_size=[2, -1])


def test_writing_to_a_ragged_batch():
    record, ids = runs(2, 1, 3)
    other, theirs = runs(2, 1, 3, start=10)
    record[0] = other[0]
    record[::2][1:] = other[2:]
    assert_runs(record, [theirs[0], ids[1], theirs[2]])
    record.at[torch.tensor([False, True, False])].update_(other[1:2])
    assert_runs(record, theirs)
    record["double"] = record["id"] * 2
    record.select("double").add_(torch.tensor([[0], [100], [0]]))
    assert record[1]["double"].tolist() == [124]
    with refused("the batch's lengths", unchanged=record):
        record[:2] = other[1:]


def test_reducing_and_padding_a_ragged_batch():
    record, ids = runs(2, 0, 3)
    numbers = record.select("id", "inner")
    assert numbers.sum(-1)["id"].tolist() == [1, 0, 9]
    assert numbers.sum()["id"] == numbers.sum((0, 1))["id"] == 10
    assert numbers.sum("feature").batch_size == (3, -1)
    padded = record.rename("run", "time").to_padded_tensor(-1, "mask")
    assert (padded.batch_size, padded["crowd"].names) == ((3, 3), ["run", "time", None])
    assert padded["id"].tolist() == [[0, 1, -1], [-1] * 3, [2, 3, 4]]
    assert padded["note"][0].tolist() == ["row 0", "row 1", None]
    assert_runs(padded.unpad("mask"), ids)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x[:, :1],
        lambda x: x.transpose(0, 1),
        lambda x: x.unbind(1),
        lambda x: x.sum(0),
        lambda x: x.reshape(5),
        lambda x: x.reshape(-1, 3),
        lambda x: x.minibatches(1, dim=1),
        lambda x: x.at[:, 0],
        lambda x: x.__setitem__((0, 0), 1),
        lambda x: x.roll(1),
        lambda x: x.repeat(1, 2),
        lambda x: x.expand(2, 3, 1),
        lambda x: x.new_zeros(2),
        lambda x: torch.cat([x, x], 1),
    ],
)
def test_the_ragged_dimension_cannot_be_addressed(operation):
    with pytest.raises((IndexError, RuntimeError, ValueError), match="-1"):
        operation(runs(2, 0, 3)[0].select("id"))


def test_pad(build):
    ids = ids_of(2, 3)
    padded = build(ids).exclude("note").pad([1, 0, 0, 2], 7)
    assert padded["id"].equal(torch.nn.functional.pad(ids, (0, 2, 1, 0), value=7))
    assert listed(padded[1:, :3].to_dict()) == listed(mixed(ids).exclude("note").to_dict())
    assert padded[0, 0]["tokens"].numel() == 0


def test_padding_per_row_values():
    class Noted(TypedTensorDict):
        note: NonTensor[str] = field(default="padding")

    assert typedtd.pad(Noted(note=["a"], batch_size=[1]), [0, 1]).note == ["a", "padding"]
    with refused("note: expected str"):
        mixed(ids_of(2)).pad([0, 1])


def test_pad_sequence():
    rows = [TensorDict(a=[1] * n, n={"b": [[2, 2]] * (3 - n)}, s=f"row {n}") for n in (1, 2)]
    padded = pad_sequence(rows, padding_value=9, return_mask=True, padding_side="left")
    assert values(padded) == {
        "a": [[9, 1], [1, 1]],
        "n": {"b": [[[2, 2], [2, 2]], [[9, 9], [2, 2]]]},
        "s": ["row 1", "row 2"],
        "masks": {"a": [[False, True], [True, True]], "n": {"b": [[True, True], [False, True]]}},
    }
    assert list(map(values, typedtd.unpad_sequence(padded))) == list(map(values, rows))
    batches = pad_sequence([plain(a=[1], s=["p"]), plain(a=[2, 3], s=["q", "r"])], return_mask="m")
    assert values(batches) == {
        "a": [[1, 0], [2, 3]],
        "s": [["p", None], ["q", "r"]],
        "m": {"a": [[True, False], [True, True]]},
    }
    assert typedtd.unpad_sequence(batches, "m")[0]["s"] == ["p"]
    assert typedtd.unpad_sequence(batches.exclude("m"), batches["m", "a"])[0].batch_size == (1,)
    collated = typedtd.collate(rows, pad_keys=["a"], nested_keys=[("n", "b")], mask_key="m")
    assert collated["n", "b"].is_nested
    assert values(collated)["m"] == {"a": [[True, False], [True, True]]}


@given(rows=st.integers(0, 9), n=st.integers(1, 5), pad=st.booleans(), balance=st.booleans())
def test_shard_and_unshard(build, rows, n, pad, balance):
    ids = ids_of(rows)
    shards = build(ids).shard(n, pad=pad, balance="tokens" if balance else None)
    sizes = [len(part) for part in shards]
    assert len(shards) == n
    assert max(sizes) - min(sizes) <= (not pad)
    kept = torch.cat([part["id"][mask] for part, mask in zip(shards, shards.masks, strict=True)])
    assert sorted(kept.tolist()) == ids.tolist()
    assert_rows(shards.unshard(), ids)
    assert shards.unshard([part["id"] * 2 for part in shards]).equal(ids * 2)


def test_shards_are_balanced():
    record = plain(cost=torch.randint(1, 1000, (64,)).sort().values)
    totals = [part["cost"].sum() for part in record.shard(4, balance="cost")]
    assert max(totals) < 1.02 * min(totals)
    assert len(mixed(ids_of(4)).chunk(3)) == 2
    with refused("results of [2, 1, 1] rows"):
        mixed(ids_of(4)).shard(3).unshard([torch.ones(1)] * 3)


def test_minibatches(build):
    record = build(ids_of(7))
    assert [part["id"].tolist() for part in record.minibatches(3)] == [[0, 1, 2], [3, 4, 5], [6]]
    assert len(list(record.minibatches(3, drop_last=True))) == 2
    once, again = (
        torch.cat(
            list(record.minibatches(3, shuffle=True, generator=torch.Generator().manual_seed(1)))
        )
        for _ in range(2)
    )
    assert_rows(once, again["id"])
    assert once["id"].tolist() != sorted(once["id"].tolist()) == list(range(7))


def test_group_by():
    record = plain(k=[1, 0, 1], s=["a", "b", "c"])
    distinct, groups = typedtd.group_by(record, "k")
    assert (distinct.tolist(), [group["s"] for group in groups]) == ([0, 1], [["b"], ["a", "c"]])


def two_runs():
    return TensorDict(a=[torch.tensor([1.0, 3.0]), torch.tensor([5.0])], batch_size=[2, -1])


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda x: x.repeat(2, 1), [[1, 3], [5], [1, 3], [5]]),
        (lambda x: x.expand(2, -1, -1)[1], [[1, 3], [5]]),
        (lambda x: x.reshape(1, 2, -1).transpose(0, 1)[1], [[5]]),
        (lambda x: x.masked_fill(torch.tensor([True, False]), 0), [[0, 0], [5]]),
        (lambda x: x.where(torch.tensor([[False], [True]]), x * 2), [[2, 6], [5]]),
        (lambda x: x - x.mean(-1, keepdim=True), [[-1, 1], [0]]),
    ],
)
def test_operations_on_whole_runs(operation, expected, lazy):
    record = two_runs().to_lazystack() if lazy else two_runs()
    assert [run["a"].tolist() for run in operation(record)] == expected


def test_a_jagged_mask_chooses_rows():
    record = two_runs()
    record.masked_fill_(record["a"] > 2, 0)
    assert record.reshape(-1)["a"].tolist() == [1, 0, 0]


def test_reducing_runs_keeps_the_other_names():
    assert two_runs().rename("run", "time").sum(-1).names == ["run"]


def test_a_lazy_stack_of_ragged_batches_densifies():
    dense = lazy_stack([two_runs(), two_runs() * 2]).densify(layout=torch.jagged)
    assert dense.batch_size == (2, 2, -1)
    assert dense[1, 0]["a"].tolist() == [2, 6]


def test_padding_the_last_batch_dimension_by_a_negative_number():
    parts = [TensorDict(a=torch.ones(1, n), batch_size=[1, n]) for n in (1, 2)]
    padded = pad_sequence(parts, -1, return_mask=True)
    assert padded["a"].tolist() == [[[1, 0]], [[1, 1]]]
    back = typedtd.unpad_sequence(padded, pad_dim=-1)
    assert [values(part) for part in back] == [values(part) for part in parts]


def test_an_assignment_to_a_runs_objects_lands_or_is_refused():
    parts = [TensorDict(label=["a"] * count, batch_size=[count]) for count in (1, 2)]
    batch = lazy_stack(parts).densify(layout=torch.jagged)
    with refused("a write that reaches a record"):
        batch["label"][1][0] = "b"
    batch[1]["label"][1] = "c"
    assert batch["label"] == [["a"], ["a", "c"]]
