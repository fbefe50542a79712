"""What we write as Arrow: through other libraries, and after a load."""

import datetime as dt
import uuid
from decimal import Decimal
from typing import Annotated, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import Tensor
from typing_extensions import NotRequired, TypedDict

import typedtd
from typedtd import MetaData, NonTensor, TensorDict, TypedTensorDict, ValidationError, migration
from typedtd._cli import main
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


class Turn(TypedDict):
    content: str | None
    name: NotRequired[str]


class Silence(TypedDict):
    name: str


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
    (Turn | Silence, [{"content": "a", "name": "b"}, {"name": "c"}, {"name": "d"}]),
    (list[Turn], [[{"content": None}], [{"content": "a", "name": "b"}], []]),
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


def test_a_null_is_dropped_only_where_the_type_tells():
    chats = [[{"content": None}, {"content": "a", "name": "b"}]]
    cls, table = holding(NonTensor[list[Turn] | None]), pa.table({"value": chats})
    assert cls.parse(table).value.tolist() == cls.from_arrow(table).value.tolist() == chats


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


# After a load

ID = uuid.UUID(int=1).bytes
COLUMNS = [
    pa.array([[("a", 1)], [("b", 2)]], pa.map_(pa.string(), pa.int32())),
    pa.array([ID, None], pa.uuid()),
    pa.array([[ID], None], pa.list_(pa.binary(16))).cast(pa.list_(pa.uuid())),
    pa.array(["1", "2"], pa.json_()),
    pa.array([[1], None], pa.list_(pa.int8())),
    pa.array([1, None], pa.int8()),
    pa.array([{"a": 1.5}, None], pa.struct([("a", pa.float32())])),
    pa.array(["a", "b"], pa.large_string()),
    pa.array([1, 2000], pa.timestamp("ns")),
    pa.array([1, 2], pa.timestamp("ms", "Europe/Paris")),
    pa.array([Decimal("1.5"), None], pa.decimal128(9, 3)),
    pa.DictionaryArray.from_arrays(pa.array([2, 0], pa.int8()), ["c", "b", "a"], ordered=True),
]


@pytest.mark.usefixtures("slicing")
@pytest.mark.parametrize("column", COLUMNS, ids=lambda each: str(each.type)[:30])
def test_a_column_keeps_its_type_after_it_is_read_and_written_to(column):
    table = pa.table({"x": column})
    record = typedtd.from_arrow(table)
    repr(record[0]["x"])
    record[[0, 1]] = record[[1, 0]]
    joined = torch.cat([record[[1, 0]], typedtd.from_arrow(table), record.clone()])
    joined.save("a.arrow")
    expected = column.take([0, 1, 0, 1, 1, 0])
    assert joined.to_arrow()["x"].chunk(0).equals(expected)
    assert pa.ipc.open_file("a.arrow").read_all()["x"].combine_chunks().equals(expected)
    record[:1].save("a.safetensors")
    assert typedtd.load("a.safetensors")["x"] == record[:1]["x"]


@pytest.mark.usefixtures("slicing")
@pytest.mark.parametrize(
    ("column", "value"),
    [
        (pa.array([[1], None], pa.list_(pa.int8())), [300]),
        (pa.array([[0.5], None], pa.list_(pa.float32())), [0.1]),
        (pa.array([1, None], pa.uint8()), -1),
        (COLUMNS[-1], "d"),
        (pa.array(["a", "b"]).dictionary_encode(), "d"),
    ],
)
@pytest.mark.parametrize("row", [0, 1])
def test_a_value_that_outgrows_its_type_is_kept(column, value, row):
    record = typedtd.from_arrow(pa.table({"x": column}))
    record[row : row + 1] = TensorDict(x=typedtd.Rows([value]), batch_size=[1])
    record.save("a.parquet")
    expected = column.to_pylist()
    expected[row] = value
    assert pq.read_table("a.parquet")["x"].to_pylist() == expected


class Percent(TypedTensorDict):
    score: Annotated[Tensor, torch.float32, ""]
    steps: Annotated[Tensor, torch.int64, "~length"]


class Share(Percent, version=2):
    @migration(from_version=1)
    def from_percent(record):  # noqa: N805
        return record.replace(score=record["score"] / 100)


@pytest.mark.usefixtures("slicing")
@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_a_plain_record_keeps_the_version_of_its_file(suffix):
    Percent.parse({"score": [50, 25], "steps": [[1], []]}).save("a.parquet")
    record = typedtd.load("a.parquet")
    record.save(f"b.{suffix}")
    assert Share.load(f"b.{suffix}").score.tolist() == [0.5, 0.25]
    assert Share.parse(record.to_arrow()).score.tolist() == [0.5, 0.25]


@pytest.mark.parametrize(
    "change", [lambda r: r["score"].div_(100), lambda r: r.set("score", r["score"] / 100)]
)
def test_a_changed_record_has_no_version(change):
    Percent.parse({"score": [50, 25], "steps": [[1], []]}).save("a.parquet")
    record = typedtd.load("a.parquet")
    change(record)
    for _ in range(2):
        record.save("b.parquet")
        assert Share.load("b.parquet").score.tolist() == [0.5, 0.25]


def resaved(how):
    if how == "convert":
        assert main(["convert", "a.parquet", "b.parquet"]) == 0
    else:
        typedtd.load("a.parquet").save("b.parquet")
    return "b.parquet"


@pytest.mark.usefixtures("slicing")
@pytest.mark.parametrize("how", ["save", "convert"])
def test_the_features_of_a_dataset_are_kept(how):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=[*"ab"]))
    columns = {"image": [{"bytes": b"x", "path": None}] * 2, "label": [0, 1]}
    datasets.Dataset.from_dict(columns, features).to_parquet("a.parquet")
    assert dataset_in(resaved(how)).features == features


@pytest.mark.parametrize("how", ["save", "convert"])
@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(2),
        pd.RangeIndex(5, 9, 2, name="k"),
        pd.Index([7, 3], name="k"),
        pd.Index(["x", "y"]),
        pd.date_range("2020", periods=2, tz="UTC"),
        pd.MultiIndex.from_tuples([("x", 1), ("y", 2)]),
    ],
)
def test_the_index_of_a_frame_is_kept(how, index):
    frame = pd.DataFrame({"a": [1.0, np.nan], "b": pd.array([1, None], "Int8")}, index=index)
    frame.to_parquet("a.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(resaved(how)), pd.read_parquet("a.parquet"))
    assert repr(typedtd.load("b.parquet").to_dict()) == repr(typedtd.load("a.parquet").to_dict())


def test_metadata_goes_when_its_column_changes():
    fields = [pa.field(name, pa.int64(), metadata={"unit": "m"}) for name in "ab"]
    pq.write_table(pa.table([[1], [2]], pa.schema(fields, {"by": "me"})), "a.parquet")
    record = typedtd.load("a.parquet")
    assert record.to_arrow().schema.metadata[b"by"] == b"me"
    schema = record.set("b", record["b"] / 2).to_arrow().schema
    assert b"by" not in schema.metadata
    assert [field.metadata for field in schema] == [{b"unit": b"m"}, None]


def test_the_categories_of_polars_are_saved_as_parquet():
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame({"c": polars.Series(["a", "b"], dtype=polars.Enum(["b", "a"]))})
    frame.write_ipc("a.arrow")
    typedtd.load("a.arrow").save("a.parquet")
    assert polars.read_parquet("a.parquet")["c"].to_list() == ["a", "b"]
