"""State dicts, ours and those that tensordict wrote."""

import pytest
import tensordict
import torch

from typedtd import LockedError, TensorDict, ValidationError, assert_close


def make(kind=TensorDict, rows=3, fill=1.0):
    inner = kind({"b": torch.full((rows, 2), fill)}, [rows, 2])
    return kind({"a": torch.full((rows,), fill), "n": inner, "note": f"of {fill}"}, [rows])


@pytest.mark.parametrize("flatten", [True, False])
@pytest.mark.parametrize("kind", [TensorDict, tensordict.TensorDict])
def test_ours_and_tensordicts_load(kind, flatten):
    record = make(fill=0.0)
    tensor = record["n", "b"]
    record.load_state_dict(make(kind).state_dict(flatten=flatten), from_flatten=flatten)
    assert_close(record, make())
    assert record["n", "b"] is tensor


def test_nested_batch_sizes_are_noted():
    notes = make().state_dict(prefix="x.")._metadata
    assert (notes["x"]["batch_size"], notes["x.n"]["batch_size"]) == ((3,), (3, 2))


def test_an_old_nested_state_dict_loads():
    inner = {"b": torch.ones(3, 2), "__batch_size": torch.Size([3, 2]), "__device": None}
    old = {"a": torch.ones(3), "n": inner, "__batch_size": torch.Size([3]), "__device": None}
    record = make(fill=0.0).exclude("note")
    assert_close(record.load_state_dict(old), make().exclude("note"))


def test_the_stored_batch_size_is_taken():
    record = make(fill=0.0).load_state_dict(make(rows=5).state_dict(), assign=True)
    assert_close(record, make(rows=5))
    assert record["n"].batch_size == (5, 2)
    loose = TensorDict(a=torch.zeros(3), n={"b": torch.zeros(3, 2)}, note="")
    tensor = loose["a"]
    assert_close(loose.load_state_dict(make().state_dict()), make())
    assert loose["a"] is tensor


def test_a_refused_state_dict_changes_nothing():
    record = make(fill=0.0)
    with pytest.raises(ValidationError, match=r"n\.b: expected float32 \[3, 2\]"):
        record.load_state_dict(make(rows=5).state_dict())
    with pytest.raises(ValidationError, match="a key of the record"):
        record.load_state_dict(make().state_dict(), from_flatten=False)
    loose = TensorDict(a=torch.zeros(3), n={"b": torch.zeros(3, 2)}, note="").lock_()
    with pytest.raises(LockedError):
        loose.load_state_dict(make().state_dict())
    assert not record.any()
    assert not loose.any()


def test_a_copy_without_the_per_row_values_does_not_mislabel_rows():
    saved = TensorDict(age=torch.tensor([1, 9]), name=["kit", "tom"], batch_size=[2])
    record = saved[[1, 0]]
    bare = dict(saved.state_dict())
    with pytest.raises(ValidationError, match=r"name: .*strict=False"):
        record.load_state_dict(bare)
    assert record["age"].tolist() == [9, 1]
    assert record.load_state_dict(bare, strict=False)["name"] == ["tom", "kit"]
    assert record.load_state_dict(saved.state_dict())["name"] == ["kit", "tom"]
