"""Statistics of groups of rows, against a loop over the groups."""

import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ids_of, mixed, refused

import typedtd
from typedtd import NonTensorStack, TensorDict


def grouped(*keys):
    return TensorDict(key=torch.tensor(keys), batch_size=[len(keys)]).groups("key")


@given(
    st.lists(st.tuples(st.integers(-2, 2), st.integers(-9, 9), st.booleans()), max_size=12),
    st.booleans(),
    st.integers(0, 1),
)
def test_against_a_loop(rows, by_text, correction):
    keys, values, mask = torch.tensor(rows, dtype=torch.int64).view(-1, 3).unbind(1)
    values, mask = torch.stack([values / 4, values.square()], 1).double(), mask.bool()
    column = typedtd.Rows([f"key {key}" for key in keys]) if by_text else keys
    groups = TensorDict(key=column, batch_size=[len(rows)]).groups("key")
    groups = pickle.loads(pickle.dumps(groups))
    assert len(groups) == len(set(keys.tolist()))
    assert [groups.keys[at] for at in groups.index] == list(column)

    mean, std = torch.empty_like(values), torch.zeros_like(values)
    for key in keys.unique():
        own = values[(keys == key) & mask]
        mean[keys == key] = own.mean(0)
        if len(own) > correction:
            std[keys == key] = own.std(0, correction=correction)
    values[~mask] = math.nan
    torch.testing.assert_close(groups.mean(values, mask), mean, equal_nan=True)
    torch.testing.assert_close(groups.std(values, mask, correction=correction), std)
    normal = ((values - mean) / (std + 1e-6)).nan_to_num()
    torch.testing.assert_close(groups.normalize(values, mask, correction=correction), normal)
    assert groups.count().tolist() == [int((keys == key).sum()) for key in keys]
    assert groups.any(mask).tolist() == [bool(mask[keys == key].any()) for key in keys]
    assert groups.all(mask).tolist() == [bool(mask[keys == key].all()) for key in keys]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_equal_values_deviate_by_exactly_nothing(dtype):
    groups, values = grouped(*[0] * 3000, 1), torch.full((3001,), 60000.1, dtype=dtype)
    assert groups.mean(values).equal(values) and groups.std(values).dtype is dtype
    assert not groups.std(values).any() and not groups.normalize(values, eps=0).any()


def test_a_large_offset_loses_nothing():
    values = torch.tensor([0, 1, 2], dtype=torch.float64) + 1e15
    assert grouped(5, 5, 5).normalize(values, eps=0).tolist() == [-1, 0, 1]


def test_nan_and_infinity_stay_in_their_groups():
    groups, values = grouped(0, 0, 1, 1, 2, 3, 3), torch.tensor([math.nan, 1, 2, 4, math.nan, 1, 1])
    values[5] = math.inf
    for result in (groups.std(values), groups.normalize(values)):
        assert result.isnan().tolist() == [True, True, False, False, True, True, True]
    assert groups.mean(values)[[2, 6]].tolist() == [3, math.inf]


def test_gradients():
    groups, mask = grouped(0, 0, 0, 1, 2, 2), torch.tensor([True] * 5 + [False])
    values = torch.tensor([1, 2, 4, 3, 5, math.nan], dtype=torch.float64, requires_grad=True)
    for method in (groups.mean, groups.std, groups.normalize):
        assert torch.autograd.gradcheck(lambda x, method=method: method(x, mask), values)


def test_other_batch_sizes_and_dtypes():
    record = TensorDict(key=torch.tensor([[True, False], [True, True]]), batch_size=[2, 2])
    assert record.groups("key").mean(torch.tensor([[1, 2], [3, 8]])).tolist() == [[4, 2], [4, 4]]
    assert record[0, 0].groups("key").mean(torch.tensor(True)).item() == 1
    assert repr(mixed(ids_of(2, 3) % 2).groups("note")) == "Groups(2 of 6 rows)"


def test_group_by_takes_strings():
    record = TensorDict(key=NonTensorStack("b", "a", "b"), row=ids_of(3), batch_size=[3])
    keys, parts = typedtd.group_by(record, "key")
    assert (keys, [part["row"].tolist() for part in parts]) == (["b", "a"], [[0, 2], [1]])
    assert typedtd.group_by(record[:0], "row")[1] == ()


def test_bad_keys_values_and_masks():
    for key in ("wide", "tokens", "inner", "table"):
        with refused(f"{key}: expected one number or other value for each row"):
            mixed(ids_of(3)).groups(key)
    with refused("hashed"):
        TensorDict(key=typedtd.Rows([[1], [1]]), batch_size=[2]).groups("key")
    with refused("NaN in 1 row (1)"):
        grouped(1, math.nan)
    for values in (torch.ones(3), "reward"):
        with refused("starts with [2]"):
            grouped(1, 2).mean(values)
    with refused("boolean mask"):
        grouped(1, 2).mean(torch.ones(2), torch.ones(2))


def test_sums_and_extremes():
    groups, values = grouped(0, 1, 0, 0), torch.tensor([1.0, -2, 5, 3], requires_grad=True)
    mask = torch.tensor([True, False, False, True])
    assert groups.sum(values).tolist() == [9, -2, 9, 9]
    assert groups.sum(values, mask).tolist() == [4, 0, 4, 4]
    assert groups.max(values, mask).tolist() == [3, -math.inf, 3, 3]
    assert groups.min(values).tolist() == [1, -2, 1, 1]
    groups.max(values).sum().backward()
    assert values.grad.tolist() == [0, 1, 3, 0]
