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
    model: str = "pinhole"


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
def test_a_field_may_be_none(name):
    assigned, deleted = sample(), sample()
    setattr(assigned, name, None)
    delattr(deleted, name)
    for record in sample(**{name: None}), assigned, deleted:
        for result in record, record[1:], torch.cat([record, record]), copy.deepcopy(record):
            assert getattr(result.validate(), name) is None
            assert name not in result


def test_the_constructor_needs_each_field_named():
    with refused("label: expected str", "camera:"):
        Sample(torch.ones(3))


def test_a_field_with_markers_cannot_be_none():
    with refused("v: expected"):
        holder(Annotated[Tensor, torch.float32])(None)


@pytest.mark.parametrize("name", ["r.safetensors", "r.h5"])
@pytest.mark.parametrize("unset", ["x", "label", "camera"])
def test_none_survives_a_file(name, unset, tmp_path):
    record = sample(**{unset: None})
    record.save(tmp_path / name)
    assert_close(Sample.load(tmp_path / name), record)


def test_a_table_that_lacks_a_column_is_refused(tmp_path):
    sample(x=None).save(tmp_path / "r.jsonl")
    with refused("x: expected a tensor, found nothing"):
        Sample.load(tmp_path / "r.jsonl")
    assert Sample.from_tensordict(TensorDict.load(tmp_path / "r.jsonl")).x is None


def test_none_survives_pickles_maps_and_packing(tmp_path):
    record = sample(x=None)
    mapped = record.memmap(tmp_path / "map")
    for result in pickle.loads(pickle.dumps(record)), mapped, record.consolidate():
        assert result.x is None
        assert_close(result, record)


def test_none_does_not_bring_back_a_default(tmp_path):
    record = Camera(torch.ones(2), None)
    record.save(tmp_path / "r.safetensors")
    assert Camera.load(tmp_path / "r.safetensors").model is None
    assert Camera.from_dict(record.to_dict()).model is None
    assert Camera.from_tensordict(record.to_tensordict(retain_none=True)).model is None


def test_a_row_write_makes_a_field_that_was_none():
    buffer = sample(x=None)
    buffer[1] = sample(weight=torch.ones(3))[2]
    assert buffer.x.tolist() == [0, 2, 0]
    assert buffer.weight.tolist() == [0, 1, 0]
    with refused("weight:", "The old value would stay", unchanged=buffer):
        buffer[0] = sample()[0]
    nameless = sample(label=None)
    with refused("label: expected str, found None in 2 rows", unchanged=nameless):
        nameless[0] = sample()[0]


@pytest.mark.parametrize("hint", [Tensor, torch.LongTensor, Any, Tensor | str, "Undefined"])
@pytest.mark.parametrize("value", [[1, 2], np.array([1, 2]), torch.tensor([1, 2])])
def test_numbers_become_a_tensor(hint, value):
    assert torch.equal(holder(hint)(value, batch_size=[2]).v, torch.tensor([1, 2]))


def test_nocast():
    assert holder(Any, nocast=True)(3).v.__class__ is int
    with refused("v: expected a tensor"):
        holder(Tensor, nocast=True)(3)


def test_a_number_field_takes_a_number_or_a_tensor():
    cls = holder(int)
    assert [type(cls(n).v) for n in (1, np.int64(1))] == [int, int]
    assert cls(torch.arange(2), batch_size=[2])[1].v == 1
    assert isinstance(torch.stack([cls(1), cls(2)]).v, Rows)
    for wrong in "1", 1.5, np.datetime64(1, "ns"):
        with refused("v: expected int"):
            cls(wrong)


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


@pytest.mark.parametrize(
    ("operation", "keys"),
    [
        (lambda r: r.select("x", ("camera", "pixels")), {"x", "camera"}),
        (lambda r: r.exclude("x"), {"label", "camera"}),
        (lambda r: r.split_keys(["x"])[0], {"x"}),
        (lambda r: r.split_keys(["x"])[1], {"label", "camera"}),
        (lambda r: r.separates("label"), {"label"}),
        (lambda r: r.empty(), set()),
        (lambda r: r.filter_non_tensor_data(), {"x", "camera"}),
        (lambda r: r.select("x") > 0, {"x"}),
        (lambda r: r.select("x").sum(0), {"x"}),
        (lambda r: typedtd.merge_tensordicts(r.select("x"), r.select("label")), {"x", "label"}),
    ],
)
def test_a_result_that_fits_keeps_the_class(operation, keys):
    result = operation(sample())
    assert (type(result), set(result.validate().keys())) == (Sample, keys)
    assert result.camera is None or type(result.camera) is Camera


def test_a_result_that_does_not_fit_is_plain():
    same = sample() == sample()  # a tensor stands for the label
    assert (type(same), same.all()) == (TensorDict, True)


def test_pad_sequence():
    rows = [Camera(torch.ones(1)), Camera(torch.ones(2))]
    assert typedtd.pad_sequence(rows).pixels.tolist() == [[1, 0], [1, 1]]
    assert type(typedtd.pad_sequence(rows, return_mask=True)) is TensorDict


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
    record = TensorDict(inner=sample(x=None), batch_size=[3])
    present = {"label", "camera"}
    assert record.to_dict(retain_none=False)["inner"].keys() == present
    assert record.to_dict()["inner"].keys() == present | {"x", "weight"}
    assert record.to_dict()["inner"]["x"] is None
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
        kept.set("weight", value=record.x + 1)
        return Sample(kept.weight * 2, None, kept.camera, batch_size=[3])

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
    store = sample(label=None).to_store("tensorclass", server.url, existsok=True)
    assert (type(store[0]), store.label, store.select("x").camera) == (Sample, None, None)
    with refused("a copy that has no name"):
        store.select("x").zero_()
    store.x = None
    assert store.clone().x is None
