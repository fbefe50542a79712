"""A `TensorClass` as a dataclass, and one made from a dataclass."""

import dataclasses
import functools
import pickle
from dataclasses import KW_ONLY, InitVar, field

import pytest
import torch
from support import refused
from torch import Tensor

from typedtd import (
    LockedError,
    SchemaError,
    TensorClass,
    TensorDict,
    from_dataclass,
    is_tensorclass,
    tensorclass,
)

ones = torch.ones(2)


class Scaled(TensorClass):
    data: Tensor
    scale: InitVar[float] = 1.0
    total: Tensor = field(init=False)
    _: KW_ONLY
    _token: str = field(default="hidden", repr=False, metadata={"unit": "none"})

    def __post_init__(self, scale):
        self.total = self.data * scale


class Frozen(TensorClass, frozen=True):
    x: Tensor
    twice: Tensor = None

    def __post_init__(self):
        self.set("twice", self.x * 2)


@dataclasses.dataclass
class Source:
    x: Tensor
    label: str = "a"


def test_the_functions_of_dataclasses():
    record = Scaled(ones, 3.0, batch_size=[2])
    assert [each.name for each in dataclasses.fields(record)] == ["data", "total", "_token"]
    assert Scaled.fields()[2].metadata == {"unit": "none"}
    assert dataclasses.asdict(record)["total"].tolist() == [3, 3]
    replaced = dataclasses.replace(record, data=ones * 2)
    assert (replaced.batch_size, replaced.total.tolist()) == ((2,), [2, 2])


def test_the_options_of_a_field():
    record = Scaled(ones, _token="secret")
    assert record.clone()._token == "secret"
    assert "secret" not in repr(record) + record._repr_html_()
    with pytest.raises(TypeError, match="init=False"):
        Scaled(ones, total=ones)
    with pytest.raises(TypeError, match="2 positional"):
        Scaled(ones, 1.0, "secret")


def test_the_hook_must_assign_a_field_that_the_constructor_does_not_take():
    class Forgetful(TensorClass):
        x: Tensor
        total: Tensor = field(init=False)

    with refused("total:", "__post_init__"):
        Forgetful(ones)
    record = Scaled(ones)
    with refused("total:", "| None", unchanged=record):
        record.total = None


def test_a_view_does_not_run_the_hook_again():
    class Doubled(TensorClass):
        x: Tensor

        def __post_init__(self):
            self.x = self.x * 2

    assert Doubled.from_tensordict(Doubled(ones).to_tensordict()).x.tolist() == [2, 2]


def test_match():
    match Frozen(ones):
        case Frozen(x, twice):
            assert (x is ones, twice.tolist()) == (True, [2, 2])
        case _:
            pytest.fail("no match")


@pytest.mark.parametrize(
    "make",
    [
        Frozen,
        lambda x: Frozen.from_dict({"x": x}),
        torch.compile(lambda x: Frozen(x + 0), fullgraph=True, backend="eager"),
    ],
)
def test_only_its_hook_assigns_to_a_frozen_record(make):
    record = make(ones)
    assert record.twice.tolist() == [2, 2]
    for each in record, pickle.loads(pickle.dumps(record)):
        with pytest.raises(dataclasses.FrozenInstanceError) as caught:
            each.x = ones * 3
        assert isinstance(caught.value, LockedError)


def test_its_own_init():
    @tensorclass
    class Pair:
        low: Tensor
        high: Tensor
        unit: str = "m"

        def __init__(self, middle):
            self.low, self.high = middle - 1, middle + 1

    record = Pair(ones, batch_size=[2])
    assert (record[0].high, record.unit) == (2, "m")
    with refused("low:"):
        Pair(ones, batch_size=[3])


def test_its_own_setattr_cannot_skip_the_checks():
    class Clamped(TensorClass):
        x: Tensor

        def __setattr__(self, name, value):
            super().__setattr__(name, value.clamp(max=0))

    record = Clamped(ones, batch_size=[2])
    assert not record.x.any()
    with refused("x:", unchanged=record):
        record.x = torch.ones(3)


def test_a_cached_property_belongs_to_one_record():
    class Summed(TensorClass):
        x: Tensor

        @functools.cached_property
        def total(self):
            return self.x.sum()

    record = Summed(ones, batch_size=[2])
    assert record.total is record.total
    assert (record.total, record[:1].total, (record * 2).total) == (2, 1, 4)


def test_a_private_field_cannot_hide_a_records_state():
    with refused("_data", error=SchemaError):

        class Wrong(TensorClass):
            _data: Tensor


def test_decorating_a_dataclass_or_its_subclass():
    @tensorclass
    @dataclasses.dataclass(frozen=True)
    class Both:
        x: Tensor

    @tensorclass
    class Child(Source):
        y: Tensor = None

    assert Both(ones).is_locked
    assert isinstance(Child(ones, "b", ones, batch_size=[2])[0], Source)


def test_tensordicts_names_for_parameters():
    record = Scaled(torch.zeros(2), batch_size=[2]).set("data", value=ones * 2)
    assert record.set_at_("data", 5, idx=0).data.tolist() == [5, 2]
    with pytest.raises(TypeError, match="value"):
        record.set("data", item=ones, value=ones)


def test_from_dataclass_of_a_class():
    cls = from_dataclass(Source, frozen=True)
    assert is_tensorclass(cls)
    assert from_dataclass(cls) is cls
    assert pickle.loads(pickle.dumps(cls(ones))).is_locked
    assert TensorDict.from_dataclass(Source, as_tensorclass=True) is from_dataclass(Source)
    assert torch.equal(from_dataclass(Source, autocast=True)([1.0, 1.0]).x, ones)
    with pytest.raises(TypeError, match="@tensorclass"):
        from_dataclass(Source, inplace=True)
    with refused("tensor_only", error=SchemaError):
        from_dataclass(Source, tensor_only=True)


def test_from_dataclass_of_an_instance():
    source = Source(torch.ones(2, 3))
    assert from_dataclass(source).batch_size == ()
    assert from_dataclass(source, auto_batch_size=True).batch_size == (2, 3)
    assert from_dataclass(source, auto_batch_size=True, batch_dims=1).batch_size == (2,)
    assert from_dataclass(source, device="meta").x.is_meta
    assert TensorDict.from_dataclass(source, as_tensorclass=True).label == "a"
    assert type(TensorDict.from_dataclass(from_dataclass(source))) is TensorDict


def test_the_spare_keywords_of_an_own_init_leave_out_the_batch_size():
    class Strict(TensorClass):
        x: torch.Tensor

        def __init__(self, x, **others):
            assert not others
            self.x = x

    record = Strict(torch.ones(3), batch_size=[3], device="cpu", names=["row"])
    other = dataclasses.replace(record, x=torch.zeros(3))
    assert (other.batch_size, other.names, other.x.sum()) == ((3,), ["row"], 0)
