"""Lazy stacks whose members differ. test_against_torch.py has those whose members agree."""

import pickle

import pytest
import torch
from support import Inner, Mixed, assert_rows, ids_of, mixed, plain, refused
from torch.utils._pytree import tree_map

import typedtd
from typedtd import LazyStackedTensorDict, LockedError, TensorDict, lazy_stack, maybe_dense_stack


def members():
    return [
        plain(a=[1.0, 2.0], wide=torch.ones(2, 1), only=[5.0, 6.0], n={"b": torch.ones(2, 3)}),
        plain(a=[3.0, 4.0], wide=torch.ones(2, 2), n={"b": torch.ones(2, 4)}),
    ]


def values(record):
    return record.to_dict(convert_tensors=True)


def test_reading():
    lazy = LazyStackedTensorDict(*(parts := members()), stack_dim_name="agent")
    assert (lazy.batch_size, lazy.names, lazy.stack_dim) == ((2, 2), ["agent", None], 0)
    assert lazy[1] is parts[1] is lazy.tensordicts[1] is lazy.unbind(0)[1]
    assert list(lazy.keys()) == ["a", "wide", "n"]
    assert ("only" in lazy, lazy.get("only")) == (False, None)
    assert lazy["a"].tolist() == [[1, 2], [3, 4]]
    assert [t.shape for t in lazy.get(("n", "b"), as_list=True)] == [(2, 3), (2, 4)]
    assert lazy.get("wide", as_nested_tensor=True).unbind()[1].shape == (2, 2)
    assert lazy.get("wide", as_padded_tensor=True, padding_value=7)[0].tolist() == [[1, 7]] * 2
    with refused("wide: expected float32 [2, 1]", "as_list"):
        lazy["wide"]
    assert "only: in 1 of 2 members" in repr(lazy)


@pytest.mark.parametrize(
    "whole",
    [
        lambda x: x.contiguous(),
        lambda x: x.to_tensordict(),
        lambda x: x.to_dict(),
        lambda x: x.sum(),
        lambda x: x.state_dict(),
        lambda x: x.save("never written.safetensors"),
        lambda x: x.flatten().clone(),
        lambda x: x.union(x),
        lambda x: x.select("a").contiguous().update(x),
        lambda x: x.apply(abs, out=TensorDict(batch_size=[2, 2])),
        lambda x: TensorDict(x, batch_size=[2, 2]),
        lambda x: TensorDict.from_dict(x),
    ],
)
def test_no_key_is_dropped(whole):
    with refused("only: expected a value in every"):
        whole(lazy_stack(members()).exclude("wide", "n"))


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.clone(),
        lambda x: x * 2 - x,
        lambda x: x * torch.ones(2),
        lambda x: x.apply(torch.abs),
        lambda x: x.double().to("cpu"),
        lambda x: x.flatten_keys().unflatten_keys(),
        lambda x: x.flatten_keys(inplace=True).unflatten_keys(inplace=True),
        lambda x: x.exclude("nothing").replace(a=x["a"]),
        lambda x: x.select("a", "wide", "only", ("n", "b")),
        lambda x: x.transpose(0, 1).permute(1, 0),
        lambda x: x.flip(0)[[1, 0]],
        lambda x: x[None].squeeze(0),
        lambda x: x[torch.tensor([True, True])],
        lambda x: torch.cat([x[:1], x[1:]]),
        lambda x: torch.cat(x.split(1, 1), 1),
        lambda x: torch.stack(x.unbind(1), 1),
        lambda x: torch.stack([x, x], 2)[..., 1],
        lambda x: lazy_stack([x, x])[1],
        lambda x: TensorDict(inner=x, batch_size=[2]).clone()[:]["inner"],
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: tree_map(torch.clone, x),
    ],
)
def test_operations_keep_members_apart(operation):
    result = operation(lazy_stack(members()))
    assert isinstance(result, LazyStackedTensorDict)
    assert [values(row) for row in result] == [values(member) for member in members()]


def test_writes_reach_the_members():
    lazy = lazy_stack(parts := members())
    lazy["new"] = ids_of(2, 2)
    lazy["n", "c"] = [torch.ones(2, 1), torch.ones(2, 5)]
    lazy += 1
    lazy[:, 0] = {"a": torch.tensor([10.0, 30.0])}
    lazy[:, 1:].mul_(2)
    lazy[torch.tensor([False, True])]["new"] = torch.tensor([[7, 8]])
    lazy.at[[0], [1]].update_(a=0)
    del lazy["only"]
    assert [part["a"].tolist() for part in parts] == [[10, 0], [30, 10]]
    assert [part["new"].tolist() for part in parts] == [[1, 4], [7, 8]]
    assert parts[1]["n", "c"].tolist() == [[2] * 5, [4] * 5]
    assert "only" not in parts[0]
    lazy.flatten()[3] = {"a": 9}
    assert parts[1]["a"][1] == 9


def test_a_refused_write_reaches_no_member():
    lazy = lazy_stack(parts := members())
    parts[1].lock_()
    with refused("locked", error=LockedError, unchanged=parts[0]):
        lazy["new"] = torch.ones(2, 2)
    with refused("wide:", unchanged=parts[0]):
        lazy.update_(a=0, wide=[torch.zeros(2, 1), torch.zeros(2, 3)])
    lazy.update_(wide=[torch.zeros(2, 1), torch.zeros(2, 2)])
    assert not parts[1]["wide"].any()
    with lazy.lock_():
        assert parts[0].is_locked
    assert not parts[0].is_locked


def test_a_typed_stack_keeps_its_class_and_checks():
    parts = [mixed(ids_of(2, start=start)) for start in (0, 2)]
    lazy = Mixed.lazy_stack(parts)
    assert isinstance(lazy, Mixed)
    assert isinstance(lazy.inner, Inner)
    assert type(lazy.contiguous()) is Mixed
    with refused("id: expected int64", unchanged=parts[0]):
        lazy.id = torch.ones(2, 2)
    lazy.id = lazy.id + 1
    assert parts[1].id.tolist() == [3, 4]
    parts[1].id.unsqueeze_(0)
    with refused("1.id: expected shape [2]"):
        lazy.validate()


def test_a_typed_view_of_a_lazy_stack():
    parts = [mixed(torch.tensor(n)).to_tensordict() for n in range(2)]
    Mixed.from_tensordict(lazy_stack(parts))[1] = mixed(torch.tensor(7))
    assert_rows(parts[1], torch.tensor(7))


def test_members_of_several_batch_sizes():
    lazy = lazy_stack([plain(a=[1]), plain(a=[2, 3])])
    assert (lazy.batch_size, lazy.numel()) == ((2, -1), 3)
    assert [row["a"].tolist() for row in (lazy[[1, 0]] * 2)] == [[4, 6], [2]]
    assert lazy.to_padded_tensor(mask_key="m")["a"].tolist() == [[1, 0], [2, 3]]
    assert torch.cat([lazy, lazy]).batch_size == (4, -1)
    lazy["b"] = lazy.densify(layout=torch.jagged)["a"] + 1
    assert lazy[1]["b"].tolist() == [3, 4]
    with refused("batch size [1] as in record 0"):
        lazy.contiguous()


def test_densify():
    dense = lazy_stack(members()).exclude("only").densify(layout=torch.jagged)
    assert type(dense) is TensorDict
    assert [len(row) for row in dense.flatten()["n", "b"].unbind()] == [3, 3, 4, 4]
    assert dense["a"].tolist() == [[1, 2], [3, 4]]
    assert type(typedtd.dense_stack_tds([lazy_stack(members()).select("a")])) is TensorDict


def test_ways_to_make_one():
    assert isinstance(maybe_dense_stack(members()), LazyStackedTensorDict)
    assert type(maybe_dense_stack(members()[:1] * 2)) is TensorDict
    record = plain(a=ids_of(2, 3))
    lazy = record.to_lazystack().add_(1)
    assert record["a"][0, 0] == 1
    lazy.append(TensorDict(a=[7, 8, 9]))
    lazy.insert(0, lazy[-1])
    assert lazy["a"][:, 0].tolist() == [7, 1, 4, 7]
    assert lazy.reshape(2, 2)[1, 1] is lazy[0]
    with refused("a record of 0 dimensions"):
        lazy.append(record)
    with pytest.raises(TypeError, match="at least one"):
        lazy_stack([])


@pytest.mark.parametrize("method", ["update", "update_", "copy_", "replace"])
@pytest.mark.parametrize("held", [False, True])
def test_writing_one_uneven_stack_to_another(method, held):
    lazy = lazy_stack(members())
    record = TensorDict(inner=lazy, batch_size=[2]) if held else lazy
    result = getattr(record, method)(record * 2)
    rows = result["inner"] if held else result
    assert [values(row) for row in rows] == [values(member * 2) for member in members()]


@pytest.mark.parametrize("wrap", [dict, lambda **n: TensorDict(n, [2, 2])])
def test_update_merges_into_a_record_that_one_member_has(wrap):
    parts = [plain(a=[1, 2], n={"old": [3, 4]}), plain(a=[5, 6])]
    lazy_stack(parts).update(n=wrap(new=ids_of(2, 2)))
    assert [values(part["n"]) for part in parts] == [
        {"old": [3, 4], "new": [0, 1]},
        {"new": [2, 3]},
    ]


def test_renaming_moves_each_members_own_tensor():
    lazy = lazy_stack(parts := members())
    parts[1]["a"] = whole = torch.tensor([3, 4])
    lazy.rename_key_("a", "z").rename_key_("wide", ("n", "wide")).rename_key_("only", "one")
    assert parts[1]["z"] is whole
    assert [set(part.keys()) for part in parts] == [{"z", "n", "one"}, {"z", "n"}]
    assert lazy.get_item_shape(("n", "wide")) == (2, 2, -1)
    with refused("missing", error=KeyError):
        lazy.rename_key_("missing", "other")


def test_masks_go_member_by_member():
    lazy, mask = lazy_stack(parts := members()), torch.eye(2).bool()
    filled = lazy.masked_fill(mask, 7)
    assert [row["wide"].tolist() for row in filled] == [[[7], [1]], [[1, 1], [7, 7]]]
    lazy.masked_fill_(mask, 7)
    assert [values(part) for part in parts] == [values(row) for row in filled]
    with refused("starts with [2, 2]"):
        lazy.masked_fill(torch.ones(3).bool(), 0)


def test_an_expanded_stack_keeps_every_row_that_is_assigned():
    parts = [plain(a=[1]), plain(a=[2])]
    expanded = lazy_stack(parts).expand(3, 2, 1)
    expanded["a"] = ids_of(3, 2, 1)
    assert expanded["a"].equal(ids_of(3, 2, 1))
    assert parts[0]["a"].item() == 1


def test_the_members_of_a_view_have_names():
    lazy = TensorDict(a=ids_of(2, 2, 2), batch_size=[2, 2, 2], names=list("xyz")).to_lazystack()
    assert lazy[:, 0][1].names == ["z"]
    assert lazy.transpose(1, 2)[0].names == ["z", "y"]
    assert lazy[:0].names == list("xyz")


def test_a_key_of_members_of_several_batch_sizes_says_why_it_does_not_stack():
    lazy = lazy_stack([plain(a=[1]), plain(a=[2, 3])])
    with refused("a: expected batch size [1]", "as_list"):
        lazy["a"]
    assert "a: int64 [1] in member 0" in repr(lazy)
    assert lazy.flatten()["a"].tolist() == [1, 2, 3]
    assert lazy.sum(-1)["a"].tolist() == [1, 5]


def test_popitem_takes_a_key_that_every_member_has():
    key, value = lazy_stack([plain(a=[1], only=[2]), plain(a=[3])]).popitem()
    assert (key, value.tolist()) == ("a", [[1], [3]])


def test_an_operand_does_not_lose_a_key_that_one_member_has():
    lazy = lazy_stack(members()).select("a", "only")
    with refused("only: expected the key in both operands"):
        lazy.select("a").contiguous() + lazy


def test_a_key_that_one_member_has_can_be_kept_but_not_read():
    lazy = lazy_stack(parts := members())
    lazy.select("a", "only", inplace=True)
    assert [set(part.keys()) for part in parts] == [{"a", "only"}, {"a"}]
    with refused("only: expected a value in every", unchanged=parts[0]):
        lazy.pop("only")


def test_a_stack_cannot_outgrow_the_record_that_holds_it():
    record, lazy = mixed(ids_of(2)), mixed(ids_of(2)).inner.to_lazystack()
    record.inner = lazy
    lazy.append(lazy[0])
    for holder in (record, record[:], record.clone()):
        with refused("a nested or derived one", unchanged=holder):
            holder.inner.append(lazy[0])
        assert_rows(holder, ids_of(2))
