"""What the fields of a `TensorClass` take when their annotations have none of our markers."""

import copy
import pickle
from typing import Annotated, Any, Optional

import numpy as np
import pytest
import torch
from support import refused
from torch import Tensor

import typedtd
from typedtd import LockedError, Rows, SchemaError, TensorClass, TensorDict, lazy_stack
from typedtd.testing import assert_close


class Camera(TensorClass):
    pixels: Tensor
    model: str | None = "pinhole"


class Sample(TensorClass):
    x: Tensor
    label: str
    camera: Camera
    weight: Optional[Tensor] = None  # noqa: UP045


def sample(**changes):
    camera = Camera(torch.arange(6.0).view(3, 2), batch_size=[3])
    given = {"x": torch.arange(3.0), "label": "a", "camera": camera}
    return Sample(**given | changes, batch_size=[3])


def holder(hint, **options):
    return type(TensorClass)("Holder", (TensorClass,), {"__annotations__": {"v": hint}}, **options)


@pytest.mark.parametrize("name", ["x", "label", "camera"])
def test_a_field_that_is_not_optional_is_never_none(name, tmp_path):
    record = sample()
    lacking = record.exclude(name)
    lacking.save(tmp_path / "r.safetensors")
    for attempt in [
        lambda: sample(**{name: None}),
        lambda: setattr(record, name, None),
        lambda: delattr(record, name),
        lambda: record.exclude(name, inplace=True),
        lambda: Sample.from_dict(lacking.to_dict(), batch_size=[3]),
        lambda: Sample.from_tensordict(lacking),
        lambda: Sample.load(tmp_path / "r.safetensors"),
    ]:
        with refused(f"{name}: expected", "`| None`", unchanged=record):
            attempt()


@pytest.mark.parametrize("hint", [Tensor | None, Any, object, "Undefined"])
def test_an_optional_field_may_be_none(hint):
    cls = holder(hint)
    assigned, deleted = cls(torch.ones(2), batch_size=[2]), cls(torch.ones(2), batch_size=[2])
    assigned.v = None
    del deleted.v
    for record in cls(None, batch_size=[2]), cls(batch_size=[2]), assigned, deleted:
        for result in record, record[1:], torch.cat([record, record]), copy.deepcopy(record):
            assert result.validate().v is None
            assert "v" not in result


def test_the_constructor_needs_each_field_named():
    with refused("label: expected str", "camera:"):
        Sample(torch.ones(3))


def test_a_field_with_markers_cannot_be_none():
    with refused("v: expected"):
        holder(Annotated[Tensor, torch.float32])(None)


def test_none_survives_pickles_maps_and_packing(tmp_path):
    record = sample()
    mapped = record.memmap(tmp_path / "map")
    for result in pickle.loads(pickle.dumps(record)), mapped, record.consolidate():
        assert result.weight is None
        assert_close(result, record)


@pytest.mark.parametrize("name", ["r.safetensors", "r.h5"])
def test_none_does_not_bring_back_a_default(name, tmp_path):
    record = Camera(torch.ones(2), None)
    record.save(tmp_path / name)
    assert Camera.load(tmp_path / name).model is None
    assert Camera.from_dict(record.to_dict()).model is None
    assert Camera.from_tensordict(record.to_tensordict(retain_none=True)).model is None


def test_a_row_write_makes_up_no_values_for_the_other_rows():
    buffer = sample()
    with refused("weight:", "only some rows", unchanged=buffer):
        buffer[1] = sample(weight=torch.ones(3))[2]


@pytest.mark.parametrize("hint", [Tensor, torch.LongTensor, Tensor | str])
@pytest.mark.parametrize("value", [1, [1, 2], np.array([1, 2])])
def test_only_autocast_makes_a_tensor_of_numbers(hint, value):
    assert torch.equal(holder(hint, autocast=True)(value).v, torch.tensor(value))
    for options in {}, {"nocast": True}:
        with refused("v: expected", "autocast"):
            holder(hint, **options)(value)


@pytest.mark.parametrize("hint", [Any, "Undefined"])
def test_any_converts_nothing_and_its_tensors_follow_the_batch(hint):
    cls = holder(hint)
    for value in 3, [1, 2], ["a", "b", "c"], {"a": 1}:
        kept = cls(value, batch_size=[2])[0].v
        assert (type(kept), kept) == (type(value), value)
    assert type(cls(3).v) is int
    assert cls(torch.arange(2), batch_size=[2])[1].v == 1


def test_a_number_field_takes_only_such_numbers():
    cls = holder(int)
    assert isinstance(torch.stack([cls(1), cls(2)]).v, Rows)
    for wrong in "1", 1.5, torch.ones(2):
        with refused("v: expected int"):
            cls(wrong)


def test_a_legacy_tensor_type_fixes_the_dtype():
    with refused("v: expected int64"):
        holder(torch.LongTensor)(torch.ones(2))


@pytest.mark.parametrize("hint", [list[Tensor], list[Tensor] | Tensor, np.ndarray, "Tensor[1"])
def test_an_annotation_that_cannot_hold_is_refused(hint):
    with refused("Holder.v:", error=SchemaError):
        holder(hint)


def test_a_nested_record_settles_the_batch_size():
    assert holder(Camera)(sample().camera).batch_size == (3,)


def test_the_annotation_says_whether_a_list_is_rows():
    assert holder(str)(["a", "b"], batch_size=[2])[0].v == "a"
    assert holder(list[str])(["a", "b"], batch_size=[2])[0].v == ["a", "b"]


def test_a_dict_of_tensors_follows_the_batch():
    record = holder(dict[str, Tensor])({"a": torch.arange(2)}, batch_size=[2])
    assert record[1].v["a"] == 1
    with refused("would not follow the batch", error=SchemaError):
        holder(tuple[Tensor, Tensor])


def test_a_nested_record_may_have_more_batch_dimensions():
    inner = Camera(torch.ones(3, 2), batch_size=[3, 2])
    assert sample(camera=inner)[0].camera.batch_size == (2,)
    with refused("camera:"):
        sample(camera=Camera(torch.ones(2), batch_size=[2]))


@pytest.mark.parametrize(("name", "value"), [("x", "a"), ("label", 1), ("camera", torch.ones(3))])
def test_a_value_of_another_type_is_refused(name, value):
    record = sample()
    with refused(f"{name}: expected", unchanged=record):
        setattr(record, name, value)


def test_the_batch_size_may_change():
    record = Camera(torch.ones(3, 2))
    assert record.auto_batch_size_().batch_size == (3, 2)
    record.batch_size = [3]
    assert record[0].pixels.shape == (2,)
    ranked = holder(Annotated[Tensor, "2"])(torch.ones(3, 2))
    with refused("v: expected", unchanged=ranked):
        ranked.batch_size = []
    with pytest.raises(LockedError):
        record.lock_().batch_size = []


def test_a_nested_record_keeps_the_batch_size_of_its_parent():
    camera = Camera(torch.ones(3, 2), batch_size=[3])
    parent = holder(Camera)(camera, batch_size=[3])
    camera.batch_size = [3, 2]
    camera.batch_size = [3]
    with refused("starts with [3]", unchanged=parent):
        camera.batch_size = []
    parent.batch_size = []
    parent.v.batch_size = []
    assert parent.validate().v.batch_size == ()


@pytest.mark.parametrize(
    "operation",
    [
        lambda r: r.select("v"),
        lambda r: r.exclude("v"),
        lambda r: r.split_keys(["v"])[0],
        lambda r: r.separates("v"),
        lambda r: r.empty(),
        lambda r: r.filter_non_tensor_data(),
        lambda r: r > 0,
        lambda r: r.sum(0),
        lambda r: r.grad,
        lambda r: typedtd.pad_sequence([r, r]),
        lambda r: typedtd.merge_tensordicts(r, r),
    ],
)
def test_a_change_of_structure_is_plain_even_if_it_would_fit(operation):
    values = torch.ones(2, 3, requires_grad=True)
    values.sum().backward()
    assert type(operation(holder(Tensor | None)(values, batch_size=[2]))) is TensorDict


def test_a_write_to_a_selection_reaches_a_lazy_stack_or_a_view():
    members = [sample(), sample()]
    lazy_stack(members).select("x").zero_()
    assert not members[1].x.any()
    record = sample()
    record[1:].select("x").add_(1)
    with refused("a copy that has no name"):
        record.at[[1, 2]].select("x").add_(1)
    assert record.x.tolist() == [0, 2, 3]


def test_retain_none():
    record = TensorDict(inner=sample(), batch_size=[3])
    present = {"x", "label", "camera"}
    assert record.to_dict(retain_none=False)["inner"].keys() == present
    assert record.to_dict()["inner"].keys() == present | {"weight"}
    assert record.to_dict()["inner"]["weight"] is None
    for options in {}, {"retain_none": False}:
        assert record.to_tensordict(**options)["inner"].keys() == present
    for source in record, lazy_stack([record, record]):
        assert source.to_tensordict(retain_none=True)["inner", "weight"] is None
    assert record.numpy()["inner"].keys() == record.tolist()[0]["inner"].keys() == present
    assert record["inner"].keys() == present


def test_non_tensor_items():
    assert sample().non_tensor_items(True) == (("label", "a"), (("camera", "model"), "pinhole"))


def test_compiled():
    def step(record):
        kept = record.select("x", "camera").split_keys(["x"])[1]
        made = Sample(record.x * 2, "b", record.camera, None, batch_size=[3])
        return made.set("weight", value=kept["camera", "pixels"].sum(1))

    assert_close(torch.compile(step, fullgraph=True, backend="eager")(sample()), step(sample()))


def test_a_state_dict_of_tensordicts_brings_its_other_values():
    tensordict = pytest.importorskip("tensordict")

    class Theirs(tensordict.TensorClass):
        pixels: Tensor
        model: str
        unset: Tensor = None

    older = {"_tensordict": {"pixels": torch.ones(2)}, "_non_tensordict": {"model": "b", "u": None}}
    for state in Theirs(torch.ones(2), "b").state_dict(), older:
        assert_close(Camera(torch.zeros(2)).load_state_dict(state), Camera(torch.ones(2), "b"))


def test_in_a_store(server):
    store = sample(weight=torch.ones(3)).to_store("tensorclass", server.url, existsok=True)
    assert (type(store[0]), store.label) == (Sample, "a")
    with refused("x:", "| None"):
        store.x = None
    store.weight = None
    assert store.clone().weight is None
