"""`from_arrow(nulls=...)`."""

import numpy as np
import pyarrow as pa
import pytest
import tensordict
import torch

import typedtd
from typedtd import NonTensor, TypedTensorDict, ValidationError

PAIR = pa.list_(pa.int32(), 2)
SHAPED = pa.fixed_shape_tensor(pa.int32(), (2,))
COLUMNS = {
    "int": pa.array([9, 2**60 + 1, None, 3]),
    "float": pa.array([9, 1.5, None, 3], pa.float32()),
    "half": pa.array(np.ones(4, np.float16), mask=np.array([0, 0, 1, 0], bool)),
    "bool": pa.array([True, None, True, False]),
    "text": pa.array(["z", "a", None, "b"]),
    "ragged": pa.array([[9], [1, None], None, [2]]),
    "large": pa.array([[9], [1.0, None], [], [2]], pa.large_list(pa.float64())),
    "pair": pa.array([[9, 9], [1, None], None, [2, 3]], PAIR),
    "shaped": pa.ExtensionArray.from_storage(
        SHAPED, pa.array([[9, 9], [1, 2], None, [3, 4]], PAIR)
    ),
    "struct": pa.array([None, {"x": 1, "s": "a"}, None, {"x": None, "s": "b"}]),
    "texts": pa.array([[], ["a", None], None, []]),
    "nothing": pa.nulls(4),
}


def listed(value):
    if getattr(value, "is_nested", False):
        return [row.tolist() for row in value.unbind()]
    if hasattr(value, "tolist") and not isinstance(
        value, (typedtd.TensorDict, tensordict.TensorDict)
    ):
        return value.tolist(), value.dtype if torch.is_tensor(value) else None
    return {key: listed(value.get(key)) for key in sorted(value.keys())}


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize(
    "options", [{"nulls": "fill"}, {"nulls": "mask"}, {"nulls": "mask", "mask_key": ("a", "b")}]
)
def test_filling_gives_what_tensordict_does(name, options):
    table = pa.table({name: COLUMNS[name], "whole": range(4)})
    for part in (table[1:], pa.concat_tables([table[2:], table[:2]])):
        ours, theirs = (lib.from_arrow(part, **options) for lib in (typedtd, tensordict))
        assert repr(listed(ours)) == repr(listed(theirs))  # in which NaN equals NaN


@pytest.mark.parametrize("name", COLUMNS)
def test_a_null_is_kept_unless_it_is_refused(name):
    table = pa.table({name: COLUMNS[name]})
    assert typedtd.from_arrow(table)[name].tolist() == COLUMNS[name].to_pylist()
    with pytest.raises(ValueError, match=f"{name}: expected no null"):
        typedtd.from_arrow(table, nulls="raise")


def test_only_the_rows_of_a_slice_count():
    pairs = pa.array([[("a", None)], [("b", 1)]], pa.map_(pa.string(), pa.int8()))
    table = pa.table({"map": pairs, "list": [[None], [1]]})
    assert list(typedtd.from_arrow(table[1:], nulls="mask").keys()) == ["map", "list"]
    assert len(typedtd.from_arrow(table[1:], nulls="raise")) == 1
    with pytest.raises(ValueError, match="map: expected no null"):
        typedtd.from_arrow(table, nulls="raise")


class Scored(TypedTensorDict):
    score: torch.Tensor
    rank: NonTensor[int | None]
    valid: typedtd.TensorDict | None = None


def test_a_class_has_only_its_tensors_filled():
    table = pa.table({"score": [1, None], "rank": [None, 2]})
    record = Scored.from_arrow(table, nulls="mask", mask_key="valid")
    assert (record.score.tolist(), record.rank.tolist()) == ([1, 0], [None, 2])
    assert record.valid["score"].tolist() == [True, False]
    assert typedtd.from_arrow(record.to_arrow(), nulls="fill")["rank"].tolist() == [None, 2]
    with pytest.raises(ValidationError, match="_mask"):
        Scored.from_arrow(table, nulls="mask")


def test_a_mask_is_nested_as_its_column_is():
    record = typedtd.from_arrow(pa.table({"a.b": [1, None]}), nulls="mask")
    assert record["a", "b"].tolist() == record["_mask", "a", "b"].tolist() == [1, 0]


@pytest.mark.parametrize(
    "options", [{"nulls": "drop"}, {"mask_key": "m"}, {"nulls": "mask", "mask_key": "x"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=r"nulls|mask_key"):
        typedtd.from_arrow(pa.table({"x": [1, None]}), **options)
