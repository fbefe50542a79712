"""What we write as Arrow: through other libraries, and after a load."""

import datetime as dt
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import pytest
from typing_extensions import NotRequired, TypedDict

import typedtd
from typedtd import MetaData, NonTensor, TensorDict, TypedTensorDict, ValidationError
from typedtd._io.columns import settling


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["whole", "a row at a time"])
def slicing(request, monkeypatch):
    if request.param != "whole":
        monkeypatch.setattr(settling, "_SLICE_BYTES", 1)


def holding(annotation):
    return type("Holder", (TypedTensorDict,), {"__annotations__": {"value": annotation}})


def dataset_in(path):
    return pytest.importorskip("datasets").Dataset(pq.read_table(path))


class Message(TypedDict):
    role: str
    name: NotRequired[str]


class Unsure(TypedDict):
    role: str
    name: NotRequired[str | None]


CHATS = [[{"role": "user"}, {"role": "bot", "name": "b"}], [], [{"role": "user"}]]
VALUES = [
    (int | str, [1, "1", '"1"']),
    (Any, [1, None, "null"]),
    (Any, [(1, 2), b"x", [dt.date(2020, 1, 2)]]),
    (Any, [{"a": None}, {}, {"b": 1}]),
    (Any, [[[], [None, {"a": 1}]], [[{"b": {"c": "x"}}]], None]),
    (Any, [{"a": {"b": 1}}, {"a": {"c": 1}}, {"a": {"b": 2}}]),
    (Any, [{1: {"a": 1}}, {2: {"b": 1}}, {}]),
    (dict[str, Any], [{"a": 1}, {"b": "x"}, {"a": 2}]),
    (dict[str, int | None], [{"a": 1}, {"b": 2}, {"a": 3}]),
    (dict[str, int], [{"a": 1}, {"b": 2}, {"a": 3}]),
    (list[dict[str, Any]], CHATS),
    (list[Message], CHATS),
    (list[Unsure], CHATS),
    (list[Unsure], [[{"role": "user", "name": None}], [{"role": "user"}], []]),
]


@pytest.mark.usefixtures("slicing")
@pytest.mark.parametrize(("hint", "values"), VALUES, ids=lambda each: str(each)[:30])
def test_values_come_back_from_libraries_that_drop_metadata(hint, values):
    cls = holding(NonTensor[hint])
    cls(value=values, batch_size=[3]).save("a.parquet")
    dataset, polars = dataset_in("a.parquet"), pytest.importorskip("polars")
    polars.read_parquet("a.parquet").write_parquet("b.parquet")
    records = [
        typedtd.load("a.parquet"),
        cls.load("b.parquet"),
        cls.parse(dataset),
        cls.parse(dataset[:3], batch_size=[3]),
        cls.parse(list(dataset)),
        cls.parse(polars.read_parquet("a.parquet")),
    ]
    for record in records:
        assert repr(record["value"].tolist()) == repr(values)


def test_metadata_comes_back_from_a_dataset():
    cls = holding(MetaData[Any])
    cls(value=[1, "1"], batch_size=[2]).save("a.parquet")
    dataset = dataset_in("a.parquet")
    assert cls.parse(dataset).value == cls.parse(list(dataset)).value == [1, "1"]


@pytest.mark.usefixtures("slicing")
@pytest.mark.parametrize(
    ("hint", "chats"),
    [
        (list[Message], CHATS),
        (Any, [[{"role": "user", "name": None}], [], [{"role": "bot", "name": "b"}]]),
        (list[Unsure], [[{"role": "user"}], [], [{"role": "bot"}]]),
    ],
)
def test_ordinary_messages_have_no_mark(hint, chats):
    holding(NonTensor[hint])(value=chats, batch_size=[3]).save("a.parquet")
    assert set(pq.read_schema("a.parquet").field("value").type.value_type.names) <= {"role", "name"}


@pytest.mark.parametrize("value", [{"$typedtd.json": "1"}, [{"$typedtd.sparse": None}]])
def test_a_dict_that_looks_marked_is_refused(value):
    with pytest.raises(ValidationError, match="Rename the key"):
        holding(NonTensor[Any])(value=[value], batch_size=[1]).save("a.parquet")


@pytest.mark.usefixtures("slicing")
@pytest.mark.parametrize(
    "values", [[[1, "1"], [2, 3]], [[1, 2], ["a", "b"]], [[{"a": 1}, {"a": 2}], [{"b": 1}] * 2]]
)
def test_values_with_more_batch_dimensions(values):
    inner = holding(NonTensor[Any])(value=values, batch_size=[2, 2])
    TensorDict(inner=inner, batch_size=[2]).save("a.parquet")
    assert typedtd.load("a.parquet")["inner", "value"].tolist() == values


@pytest.mark.parametrize(
    "value",
    [
        np.timedelta64(1, "M"),
        np.timedelta64(1, "s"),
        np.datetime64("2020-01"),
        np.datetime64("NaT", "ns"),
        np.datetime64(1, "ns"),
    ],
    ids=repr,
)
def test_numpy_times_keep_their_unit(value):
    cls = holding(NonTensor[Any])
    cls(value=[value], batch_size=[1]).save("a.parquet")
    assert repr(cls.load("a.parquet").value[0]) == repr(value)
