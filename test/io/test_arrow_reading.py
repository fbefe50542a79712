"""What is read from other programs' tables is exact, or refused with the cause."""

import dataclasses
import datetime as dt
import math
import subprocess
import sys
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import refused
from torch import Tensor

import typedtd
from typedtd import FileFormatError, MetaData, NonTensor, TypedTensorDict
from typedtd._cli import main
from typedtd.testing import assert_close

MOMENT = 1_700_000_000_123_456_789
SPANS, MOMENTS = pa.duration("ns"), pa.timestamp("ns")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def having(**fields):
    return type("Having", (TypedTensorDict,), {"__annotations__": fields})


def read(hint, array):
    pq.write_table(pa.table({"x": array}), "a.parquet")
    return having(x=NonTensor[hint]).load("a.parquet")["x"].tolist()


@dataclasses.dataclass
class Call:
    took: dt.timedelta


@pytest.mark.parametrize(
    ("hint", "cell", "kind", "value"),
    [
        (list[dt.timedelta], [1234567], pa.list_(SPANS), [pd.Timedelta(1234567)]),
        (list[dt.datetime], [MOMENT], pa.list_(MOMENTS), [pd.Timestamp(MOMENT)]),
        (Call, {"took": 1500}, pa.struct({"took": SPANS}), Call(pd.Timedelta(1500))),
        (dict[str, dt.timedelta], [("a", 1)], pa.map_(pa.utf8(), SPANS), {"a": pd.Timedelta(1)}),
        (
            list[dt.datetime],
            [dt.datetime(9999, 12, 31, 12)],
            pa.list_(pa.timestamp("us", "UTC")),
            [dt.datetime(9999, 12, 31, 12, tzinfo=dt.timezone.utc)],
        ),
    ],
)
def test_times_are_exact_at_any_depth(hint, cell, kind, value):
    assert read(hint, pa.array([cell], kind)) == [value]


@pytest.mark.parametrize(
    ("hint", "kind"),
    [
        (dt.time, pa.time64("ns")),
        (dt.date, MOMENTS),
        (dt.date, pa.timestamp("ns", "UTC")),
        (dt.datetime, SPANS),
        (dt.timedelta, MOMENTS),
        (int, SPANS),
        (float, SPANS),
        (bool, SPANS),
    ],
    ids=str,
)
def test_nanoseconds_are_no_number(hint, kind):
    with refused("x"):
        read(hint, pa.array([1], kind))
    with refused("x"):
        read(list[hint], pa.array([[1]], pa.list_(kind)))


def test_parse_takes_numpys_times_exactly():
    def parsed(hint, value):
        return having(x=NonTensor[hint]).parse({"x": value}, batch_size=[len(value)])["x"].tolist()

    spans = np.array([1500, 2000], "m8[ns]")
    exact = [pd.Timedelta(1500), dt.timedelta(microseconds=2)]
    assert parsed(dt.timedelta, spans) == parsed(dt.timedelta, list(spans)) == exact
    assert parsed(list[dt.timedelta], [spans]) == parsed(list[dt.timedelta], spans[None]) == [exact]
    assert parsed(dt.date, [np.datetime64("2020-01-02")]) == [dt.date(2020, 1, 2)]
    assert parsed(list[dt.datetime], [[str(pd.Timestamp(MOMENT))]]) == [[pd.Timestamp(MOMENT)]]
    for hint, value in [
        (int, spans),
        (dt.timedelta, np.array([1], "m8[M]")),
        (dt.timedelta, [np.timedelta64(1, "ps")]),
        (dt.datetime, [np.datetime64("NaT", "ns")]),
        (dt.time, ["00:00:01.000000001"]),
    ]:
        with refused("x"):
            parsed(hint, value)
    with refused("expected numbers"):
        having(x=Annotated[Tensor, torch.int64, ""]).parse({"x": [torch.tensor(1), spans[0]]})


def test_decimals_become_the_floats_that_are_declared():
    half = Decimal("0.5")
    assert repr(read(float, pa.array([half]))) == "[0.5]"
    assert repr(read(list[float | None], pa.array([[half, None]]))) == "[[0.5, None]]"
    assert type(read(float | Decimal, pa.array([half]))[0]) is Decimal


def test_a_row_group_cannot_vanish():
    pq.write_table(pa.table({"x": range(30)}), "a.parquet", row_group_size=10)
    data = bytearray(Path("a.parquet").read_bytes())
    data[pq.read_metadata("a.parquet").row_group(1).column(0).data_page_offset + 1] ^= 4
    Path("a.parquet").write_bytes(data)
    with refused("counts 30 rows, not 20", error=FileFormatError):
        typedtd.load("a.parquet")
    assert main(["validate", "a.parquet"]) != 0


@pytest.mark.parametrize("index", [pd.Index([7, 3], name="a"), pd.RangeIndex(5, 7, name="a")])
def test_an_index_with_a_columns_name_must_repeat_it(index):
    pd.DataFrame({"a": [1, 2]}, index=index).to_parquet("a.parquet")
    with refused("several for 'a'"):
        typedtd.load("a.parquet")
    pd.DataFrame({"a": list(index)}, index=index).to_parquet("a.parquet")
    assert typedtd.load("a.parquet")["a"].tolist() == list(index)


def test_nan_from_pandas_is_nan():
    rows = [np.array([1, math.nan]), np.array([2.0, 3])]
    frame = pd.DataFrame({"v": rows, "r": [rows[0], rows[0][1:]]})
    frame.to_parquet("a.parquet")
    cls = having(
        v=Annotated[Tensor, torch.float64, "2"],
        r=Annotated[Tensor, torch.float64, "~n"],
    )
    for reader in (cls, typedtd):
        assert_close(reader.load("a.parquet"), reader.from_pandas(frame), equal_nan=True)
    assert_close(cls.from_arrow(pa.table(frame)[1:]), cls.from_pandas(frame[1:]), equal_nan=True)


def test_periods_and_intervals_are_pandas_own():
    periods = pd.PeriodIndex(["2020-01", None], freq="M")
    frame = pd.DataFrame({"p": periods, "i": pd.interval_range(0, 2)})
    frame.to_parquet("a.parquet")
    assert typedtd.load("a.parquet")["p"].tolist() == [periods[0], None]
    assert typedtd.load("a.parquet")["i"].tolist() == frame["i"].tolist()
    bins = pd.DataFrame({"b": pd.cut([1, 5], [0, 2, 9])})
    assert typedtd.from_arrow(bins)["b"].tolist() == bins["b"].tolist()
    code = "import typedtd; r = typedtd.load('a.parquet'); print(r[0]['p'], r[0]['i'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2020-01 (0, 1]\n"


def test_labels_of_several_levels_are_nested_keys():
    labels = pd.MultiIndex.from_tuples([("o", "x"), ("o", "it's"), ("p", "")])
    frame = pd.DataFrame([[1, 2, 0.5]], columns=labels, index=pd.Index([4], name="k"))
    frame.to_parquet("a.parquet")
    assert_close(typedtd.load("a.parquet"), typedtd.from_pandas(frame))


def test_chunks_may_have_more_categories_than_their_codes_count():
    words = [[f"{letter}{at}" for at in range(100)] for letter in "ab"]
    kind = pa.dictionary(pa.int8(), pa.string())
    table = pa.table({"x": pa.chunked_array([pa.array(part, kind) for part in words])})
    with pa.ipc.new_stream("a.arrow", table.schema) as stream:
        stream.write_table(table)
    assert main(["convert", "a.arrow", "b.parquet"]) == 0
    for record in (typedtd.from_arrow(table), typedtd.load("a.arrow"), typedtd.load("b.parquet")):
        assert record["x"].tolist() == words[0] + words[1]


def test_a_dictionary_of_views_can_be_saved():
    views = pa.DictionaryArray.from_arrays([1, 0], pa.array(["a", "b"], pa.string_view()))
    table = pa.table({"x": views, "in": pa.ListArray.from_arrays([0, 2, 2], views)})
    typedtd.from_arrow(table).save("a.parquet")
    assert pq.read_table("a.parquet").to_pydict() == table.to_pydict()


def test_a_column_that_parquet_cannot_hold_is_named():
    table = pa.table({"fine": [1], "odd": pa.array([(1, 2, 3)], pa.month_day_nano_interval())})
    with refused("odd", "month_day_nano_interval"):
        typedtd.from_arrow(table).save("a.parquet")


def test_a_datasets_format_counts():
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"x": [1], "y": [2]})
    assert list(typedtd.from_arrow(dataset.with_format("torch", ["x"])).keys()) == ["x"]
    assert list(typedtd.from_arrow(dataset.with_format("torch", ["x"], True)).keys()) == ["x", "y"]
    with refused("a transform", "dataset[:]"):
        having(x=NonTensor[int]).parse(dataset.with_transform(lambda batch: {"x": [10]}))


@pytest.mark.parametrize(
    ("hint", "value", "batch"),
    [
        (str, ["a", "b"], (2,)),
        (str, [], (0,)),
        (str, [["a", "b"]] * 3, (3, 2)),
        (list[str], [[], ["a"]], (2,)),
        (list[dict[str, str]], [[{"role": "user"}]], (1,)),
        (list[str], [], None),
        (Any, ["a", "b"], None),
        (str, [["a"], ["b"]], None),
    ],
)
def test_per_row_lists_settle_the_batch_size_if_they_have_one_reading(hint, value, batch):
    cls = having(x=NonTensor[hint])
    if batch is None:
        with refused("a batch size"):
            cls.parse({"x": value})
    else:
        assert cls.parse({"x": value}).batch_size == batch
        assert having(inner=cls).parse({"inner.x": value}).batch_size == batch


@pytest.mark.parametrize(("hint", "value"), [(Any, {"lr": 1}), (list[Any], [1])])
def test_metadata_that_may_be_a_column_is_refused(hint, value):
    cls = having(x=Annotated[Tensor, torch.int64, ""], note=MetaData[hint])
    table = cls.parse({"x": [1, 2], "note": value}).to_arrow()
    with refused("note", "repeated in every row"):
        cls.parse(table.to_pydict())
    assert cls.parse(table).note == value
    assert cls.parse({"x": [1, 2], "note": MetaData([value] * 2)}).note == [value] * 2
    assert cls.parse({"x": [1, 2]}, note=[value] * 2).note == [value] * 2


@pytest.mark.parametrize("key", ["", " a"])
def test_a_member_with_an_awkward_name_stays_in_its_struct(tmp_path, key):
    typedtd.TensorDict({("x", key): torch.ones(2)}, [2]).save(tmp_path / "a.parquet")
    assert list(typedtd.load(tmp_path / "a.parquet").keys(True, True)) == [("x", key)]


def test_a_number_is_a_time_only_if_its_unit_is_plain():
    class Seen(TypedTensorDict):
        on: NonTensor[dt.datetime]

    moment = dt.datetime(2023, 11, 14, 22, 13, 20, tzinfo=dt.timezone.utc)
    assert Seen.parse([{"on": 1_700_000_000}, {"on": 1_700_000_000_000}]).on == [moment, moment]
    for unclear in (20240102, "20240102", 5_097_600_000):
        with refused("may be seconds"):
            Seen.parse([{"on": unclear}])
