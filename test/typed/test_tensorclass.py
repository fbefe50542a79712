"""tensordict's spellings of a typed class."""

import dataclasses
import inspect
import pickle
from typing import Annotated

import pytest
import torch
from support import refused
from torch import Tensor

from typedtd import (
    MetaData,
    SchemaError,
    TensorClass,
    TensorDict,
    from_dataclass,
    is_tensorclass,
    lazy_stack,
    tensorclass,
)


class ByBase(TensorClass):
    x: Annotated[Tensor, torch.float32]
    label: str
    extra: Tensor = None
    stops: list[str] = None


@tensorclass
class ByDecorator:
    x: Annotated[Tensor, torch.float32]
    label: str
    extra: Tensor = None
    stops: list[str] = None

    def reshape(self, *shape):
        return super().reshape(*shape)


@pytest.fixture(params=[ByBase, ByDecorator])
def cls(request):
    return request.param


def test_conventions(cls):
    record = cls(torch.ones(2), "a")
    assert is_tensorclass(cls)
    assert is_tensorclass(record)
    assert (record.batch_size, record.label, record.extra) == ((), "a", None)
    assert list(inspect.signature(cls).parameters)[:2] == ["x", "label"]
    assert type(torch.cat([record.reshape(1)] * 2)) is cls
    assert type(pickle.loads(pickle.dumps(record))) is cls
    with refused("x: expected a tensor", "label: expected str"):
        cls([1.0], 3)


def test_a_bare_value_may_differ_between_rows(cls, tmp_path):
    record = cls(torch.ones(2), "a", stops=["p", "q"], batch_size=[2])
    assert (record.label, record[0].stops) == ("a", ["p", "q"])
    both = torch.cat([record, record.replace(label=["b", "c"])])
    assert (both.label, both[3].label, type(both[3].label)) == (list("aabc"), "c", str)
    record[1] = both[2]
    assert record.label == ["a", "b"]
    with refused("label: expected str", unchanged=record):
        record.at[0].label = 3
    both.save(tmp_path / "r")
    loaded = cls.load(tmp_path / "r").validate()
    assert (loaded.label, loaded.stops) == (both.label, ["p", "q"])
    assert lazy_stack([both[0], both[3]]).label == ["a", "c"]


def test_select(cls):
    record = cls(torch.ones(2), "a", torch.ones(2))
    assert type(record.select("x")) is type(record.select("x", as_tensordict=True)) is TensorDict
    kept = record.select("x", "label", as_tensordict=False)
    assert (type(kept), kept.extra) == (cls, None)
    with refused("label:", "not optional"):
        record.select("x", as_tensordict=False)


def test_autocast():
    class Cast(TensorClass["autocast"]):
        x: Annotated[Tensor, torch.uint8]
        rate: float
        count: MetaData[int] = 0

    record = Cast([1, 2], "0.5", batch_size=[2])
    record.x = [3.0, 4.0]
    assert (record.x.dtype, record.x.tolist(), record.rate) == (torch.uint8, [3, 4], 0.5)
    with refused("x:", "300", unchanged=record):
        record.x = [300, 1]


def test_options():
    @tensorclass(frozen=True, kw_only=True)
    class Frozen:
        tags: list[str] = dataclasses.field(default_factory=list)

    @tensorclass
    class Child(Frozen, shadow=True):
        mean: Tensor

    assert Child(mean=torch.ones(1)).is_locked
    assert Child(mean=torch.ones(1)).tags == []
    with pytest.raises(TypeError, match="positional"):
        Frozen([])
    with pytest.raises(SchemaError, match="tensor_only"):

        class Wrong(TensorClass, tensor_only=True):
            label: str


def test_from_dataclass_into_a_class_that_hides_the_method():
    @dataclasses.dataclass
    class Source:
        from_dataclass: Tensor

    class Hiding(TensorClass, shadow=True):
        from_dataclass: Tensor

    assert from_dataclass(Source(torch.ones(())), dest_cls=Hiding).from_dataclass == 1
