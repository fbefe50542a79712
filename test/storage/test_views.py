"""`.at` and `from_tensordict`."""

from typing import Annotated

import pytest
import torch
from support import Inner, Mixed, assert_rows, ids_of, mixed, refused
from torch import Tensor

from typedtd import LockedError, TensorDict, TypedTensorDict, field, fill

MASK = torch.tensor([True, False, True])


@pytest.fixture
def td():
    return TensorDict({"a": torch.ones(3, 4), "n": {"b": torch.ones(3, 4)}}, [3, 4], "cpu")


def column(tensor):
    return tensor[:, 0].tolist()


REACHING = {
    "item": lambda s: s.__setitem__("a", torch.zeros(2, 4)),
    "number": lambda s: s.__setitem__("a", 0),
    "set_": lambda s: s.set_("a", torch.zeros(2, 4)),
    "update_": lambda s: s.update_({"a": torch.zeros(2, 4)}),
    "fill_": lambda s: s.fill_("a", 0),
    "zero_": lambda s: s.zero_(),
    "mul_": lambda s: s.mul_(0),
    "apply_": lambda s: s.apply_(lambda t: t * 0),
    "rows": lambda s: s.__setitem__(slice(None), 0),
    "a mask of it": lambda s: s[[True, True]].__setitem__("a", 0),
    "a slice of it": lambda s: s[:].zero_(),
    "at of it": lambda s: s.at[[1, 0]].zero_(),
}


@pytest.mark.parametrize("write", REACHING.values(), ids=REACHING)
@pytest.mark.parametrize("index", [MASK, [0, 2], slice(None, None, 2)])
def test_writes_reach_the_parent(td, index, write):
    picked = td.at[index]
    write(picked)
    assert (column(td["a"]), column(picked["a"])) == ([0, 1, 0], [0, 0])


def test_the_parents_lock_and_schema_apply(td):
    td.lock_()
    with refused("locked", unchanged=td, error=LockedError):
        td.at[MASK]["a"] = 0
    assert column(td.at[MASK].zero_()["a"]) == [0, 0]
    record = mixed(ids_of(3))
    with refused("expected int64", unchanged=record):
        record.at[MASK].id = torch.zeros(2)


def test_at_is_live(td):
    view = td.at[torch.tensor([2])]
    td["a"] = torch.arange(12.0).view(3, 4)
    assert column(view["a"]) == [8]
    view["c"] = torch.ones(1, 4)
    assert column(td["c"]) == [0, 0, 1]
    with refused("only some rows", unchanged=td):
        view.pop("a")


class Outer(TypedTensorDict):
    inner: Inner
    gain: Annotated[Tensor, ""] = fill(1.0)


def test_from_tensordict_is_live_both_ways():
    source = TensorDict({"inner": {"x": torch.zeros(3, 2)}, "rider": torch.arange(3)}, [3])
    view = Outer.from_tensordict(source)
    assert (type(view.inner), type(view[0].inner)) == (Inner, Inner)
    assert view.inner.x is source["inner", "x"]
    assert view.gain is source["gain"]
    view.inner.x = torch.ones(3, 2)
    source["gain"] = torch.zeros(3)
    view["rider"] = ["a", "b", "c"]
    assert (source["inner", "x"].sum(), view.gain.sum(), view[1]["rider"]) == (6, 0, "b")


def test_from_tensordict_is_checked(tmp_path):
    source = TensorDict({"inner": {"x": torch.zeros(3, 5)}, "rider": torch.arange(3)}, [3])
    with refused("inner.x", unchanged=source):
        Outer.from_tensordict(source)
    view = Outer.from_tensordict(source.set(("inner", "x"), torch.zeros(3, 2)))
    view.save(tmp_path / "r")
    assert "rider" in Outer.load(tmp_path / "r")
    with refused("x: expected shape", unchanged=source):
        view.inner.x = torch.zeros(3, 5)
    with refused("x: expected float32", unchanged=source):
        view.at[0].inner.x = torch.zeros(2).double()
    source["gain"] = torch.zeros(3, 9)
    with refused("gain", "is a view of"):
        view.gain  # noqa: B018
    source.lock_()
    with refused("locked", error=LockedError):
        view.gain = torch.zeros(3)


def test_a_view_obeys_its_sources_schema_too():
    class Loose(TypedTensorDict):
        id: Tensor

    record = mixed(ids_of(3))
    with refused("expected int64", unchanged=record):
        Loose.from_tensordict(record).id = torch.zeros(3)
    assert_rows(Mixed.from_tensordict(record.at[[2, 0]]), torch.tensor([2, 0]))


def test_a_view_of_a_record_that_lost_a_field():
    source = TensorDict(x=torch.zeros(3, 2), batch_size=[3])
    view = Inner.from_tensordict(source)
    del source["x"]
    for use in (view.clone, lambda: view.x):
        with refused("x: ", "found nothing"):
            use()


def test_both_spellings_of_a_key():
    class Values(TypedTensorDict):
        values_: Annotated[Tensor, ""] = field(key="values")

    source = TensorDict(values_=torch.zeros(2), batch_size=[2])
    Values.from_tensordict(source).update({"values_": torch.ones(2)}, keys_to_update=["values"])
    assert {key: value.tolist() for key, value in source.items()} == {"values": [1, 1]}
