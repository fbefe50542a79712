"""Parquet and Arrow files: ours, other programs', and ours once others have edited them."""

import contextlib
import dataclasses
import datetime as dt
import enum
import math
import subprocess
import sys
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest
import torch
from support import Inner, Mixed, assert_rows, ids_of, mixed, refused
from torch import Tensor
from typing_extensions import NotRequired, TypedDict

import typedtd
from typedtd import (
    FileFormatError,
    MetaData,
    NonTensor,
    Rows,
    TensorDict,
    TypedTensorDict,
    Unbatched,
    field,
    migration,
)
from typedtd._cli import main
from typedtd._io.columns import settling
from typedtd._io.formats import arrow as arrow_files
from typedtd._io.formats import format_of
from typedtd.testing import assert_close

GOLDEN = Path(__file__).parent / "golden"
SUFFIXES = ["parquet", "arrow"]
EAST = dt.timezone(dt.timedelta(hours=3))
PARIS = ZoneInfo("Europe/Paris")


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["whole", "a row at a time"])
def chunking(request, monkeypatch):
    if request.param != "whole":
        monkeypatch.setattr(arrow_files, "CHUNK_BYTES", 1)
        monkeypatch.setattr(arrow_files, "LOAD_BYTES", 1)
        monkeypatch.setattr(settling, "_SLICE_BYTES", 1)


def written(columns, name="a.parquet"):
    pq.write_table(columns if isinstance(columns, pa.Table) else pa.table(columns), name)
    return name


def table_in(name):
    return pq.read_table(name) if name.endswith("parquet") else pa.ipc.open_file(name).read_all()


def holding(hint):
    return type("Holder", (TypedTensorDict,), {"__annotations__": {"value": hint}})


# Our own files


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("count", [0, 1, 5])
def test_every_kind_of_field_comes_back_without_a_class(suffix, count):
    record = mixed(ids_of(5))[:count]
    record.save(f"a.{suffix}")
    assert_close(Mixed.load(f"a.{suffix}"), record)
    plain = typedtd.load(f"a.{suffix}")
    assert_close(Mixed.from_tensordict(plain), record)
    assert plain["crowd"].batch_size == (count, 3)


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint64, torch.int8, torch.float16, torch.bfloat16, torch.float8_e5m2],
)
@pytest.mark.parametrize("shape", [(3,), (3, 2, 1), (3, 0), (3, 2, 0, 4), (0, 2)])
def test_dtypes_and_shapes_come_back(dtype, shape):
    tensor = (torch.rand(shape) * 4).to(dtype)
    TensorDict(x=tensor, batch_size=shape[:1]).save("a.parquet")
    loaded = typedtd.load("a.parquet")["x"]
    assert (loaded.dtype, loaded.shape, loaded.tolist()) == (dtype, shape, tensor.tolist())


def test_a_plain_record_comes_back():
    entries = {"a.b": torch.ones(2), "n": Rows([1, 2]), "name": "all", "size": MetaData((8, 4))}
    TensorDict(entries, [2]).save("a.parquet")
    loaded = typedtd.load("a.parquet")
    assert list(loaded.keys()) == list(entries)
    assert (type(loaded["n"]), loaded["name"], loaded["size"]) == (Rows, "all", (8, 4))
    other = loaded.copy().set("name", "own")
    assert typedtd.cat([loaded[:1], other[1:]])["name"].tolist() == ["all", "own"]


def test_a_plain_record_in_a_class_comes_back():
    inner = mixed(ids_of(3)).to_tensordict().set("n", Rows([1, 2, 3]))
    inner["coarse"] = torch.ones(3, dtype=torch.bfloat16)
    record = holding(TensorDict)(value=inner, batch_size=[3])
    record.save("a.parquet")
    assert_close(type(record).load("a.parquet"), record)


def test_values_in_a_record_with_more_batch_dimensions():
    inner = holding(NonTensor[str])(value=[["a", "b"], ["c", "d"]], batch_size=[2, 2])
    record = holding(Annotated[type(inner), "2"])(value=inner, batch_size=[2])
    record.save("a.parquet")
    assert_close(type(record).load("a.parquet"), record)
    assert typedtd.load("a.parquet")["value", "value"].tolist() == [["a", "b"], ["c", "d"]]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_loaded_record_is_writable_and_its_own(suffix):
    mixed(ids_of(4)).save(f"a.{suffix}")
    loaded = Mixed.load(f"a.{suffix}")
    loaded[:] = loaded[[3, 2, 1, 0]]
    assert_rows(Mixed.load(f"a.{suffix}"), ids_of(4))
    Path(f"a.{suffix}").write_bytes(b"")
    assert_rows(loaded, ids_of(4).flip(0))


@dataclasses.dataclass
class Point:
    x: int
    y: float


class Message(TypedDict):
    role: Literal["user", "bot"]
    name: NotRequired[str]


class Model(pydantic.BaseModel):
    at: dt.date
    tags: list[str] = []


class Colour(enum.Enum):
    RED = "red"


NOON = dt.datetime(2024, 5, 1, 12, 0, 0, 5)
VALUES = [
    (bytes, [b"\xff", b""], "binary"),
    (str | None, [None, "é"], "string"),
    (Decimal, [Decimal("1.50"), Decimal("-200.25")], "decimal128(5, 2)"),
    (dt.date, [NOON.date()] * 2, "date32[day]"),
    (dt.time, [NOON.time()] * 2, "time64[us]"),
    (dt.timedelta, [dt.timedelta(-1, 2, 3)] * 2, "duration[us]"),
    (dt.datetime | None, [None, NOON.replace(tzinfo=PARIS)], "timestamp[us, tz=Europe/Paris]"),
    (Any, [NOON, np.datetime64(1, "ns")], "timestamp[ns]"),
    (list[str], [[], ["a"]], "list<item: string>"),
    (tuple[int, int], [(1, 2), (3, 4)], "list<item: int64>"),
    (dict[int, str], [{1: "a"}, {2: "b"}], "map<int64, string>"),
    (dict[str, int], [{"a": 1}, {"b": 2}], "struct<a: int64, b: int64>"),
    (Point, [Point(1, 0.5)] * 2, "struct<x: int64, y: double>"),
    (Model, [Model(at=NOON.date())] * 2, "struct<at: date32[day], tags: list<item: string>>"),
    (
        list[Message],
        [[{"role": "user"}], [{"role": "bot", "name": "b"}]],
        "list<item: struct<role: string, name: string>>",
    ),
    (Any, [{"a": None}, {"a": [1]}], "struct<a: list<item: int64>>"),
    (Any, [[None] * 3, [None]], "list<item: null>"),
    (
        Any,
        [[{"a": None, "b": None}] * 3, [{"a": None, "b": 1}]],
        "list<item: struct<a: null, b: int64>>",
    ),
    (Colour, [Colour.RED] * 2, "string"),
    (uuid.UUID, [uuid.UUID(int=1)] * 2, "string"),
    (Any, [1, "1"], "JSON"),
    (Any, [1, 0.5], "JSON"),
    (Any, [(1, 2), b"x"], "JSON"),
    (Any, [2**70, 1], "JSON"),
    (Any, [{}, {}], "JSON"),
    (Any, [{"a": None}, {"b": 1}], "JSON"),
    (dt.datetime, [NOON, NOON.replace(tzinfo=EAST)], "JSON"),
    (dt.datetime, [NOON.replace(tzinfo=PARIS), NOON.replace(tzinfo=EAST)], "JSON"),
]


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize(("hint", "values", "kind"), VALUES, ids=lambda each: str(each)[:30])
def test_per_row_values_have_native_types(hint, values, kind):
    cls = holding(NonTensor[hint])
    record = cls(value=values, batch_size=[2])
    for suffix in SUFFIXES:
        record.save(f"a.{suffix}")
        assert repr(cls.load(f"a.{suffix}").value.tolist()) == repr(values)
    column = table_in("a.arrow").field("value")
    is_json = b"json" in column.metadata.get(b"typedtd.encoding", b"")
    assert ("JSON" if is_json else str(column.type)) == kind
    if hint not in (Point, Model, Colour):
        assert repr(typedtd.load("a.parquet")["value"].tolist()) == repr(values)


def test_saving_takes_a_slice_at_a_time(monkeypatch):
    monkeypatch.setattr(settling, "_SLICE_BYTES", 40_000)
    TensorDict(x=torch.zeros(1).expand(100, 1000), batch_size=[100]).save("a.parquet")
    file = pq.read_metadata("a.parquet")
    assert file.num_rows == 100
    assert max(file.row_group(at).num_rows for at in range(file.num_row_groups)) <= 10


@pytest.mark.parametrize("size", [1, 1500, 10**6])
def test_a_batch_of_several_dimensions_is_flattened_in_order(monkeypatch, size):
    monkeypatch.setattr(settling, "_SLICE_BYTES", size)
    mixed(ids_of(2, 3)).transpose(0, 1).save("a.parquet")
    assert_rows(Mixed.load("a.parquet"), ids_of(2, 3).T.flatten())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_wide_rows_are_read_a_few_at_a_time(monkeypatch, suffix):
    TensorDict({"x": torch.zeros(100, 1000)}, [100]).save(f"b.{suffix}")
    monkeypatch.setattr(arrow_files, "CHUNK_BYTES", 40_000)
    source = format_of(f"b.{suffix}").open(f"b.{suffix}", TensorDict)
    counts = [len(record) for record in source.records(scan=False)]
    assert sum(counts) == 100
    assert max(counts) <= 10


def test_a_flipped_bit_is_noticed(capsys):
    TensorDict(x=torch.rand(1000), batch_size=[1000]).save("a.parquet")
    data = bytearray(Path("a.parquet").read_bytes())
    data[2000] ^= 1
    Path("a.parquet").write_bytes(data)
    assert main(["validate", "a.parquet"]) == 1
    assert "checksum" in "".join(capsys.readouterr())
    with refused("checksum", error=FileFormatError):
        typedtd.load("a.parquet")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_damage_anywhere_gives_no_other_error(suffix):
    data = (GOLDEN / f"table-v1.{suffix}").read_bytes()
    for at in range(0, len(data), 44):
        Path(f"a.{suffix}").write_bytes(
            data[:at] + bytes([data[at] ^ 1 << at % 3]) + data[at + 1 :]
        )
        with contextlib.suppress(FileFormatError, typedtd.ValidationError):
            Stored.load(f"a.{suffix}")


def test_our_own_files_need_no_pyarrow():
    code = (
        "import sys, torch, typedtd;"
        "typedtd.TensorDict(x=torch.ones(2), s=['a', 'b'], batch_size=[2]).save('a.safetensors');"
        "typedtd.load('a.safetensors'); sys.exit('pyarrow' in sys.modules)"
    )
    root = str(Path(typedtd.__file__).parents[1])
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path[0] = {root!r}; {code}"], check=True
    )


class Stored(TypedTensorDict, version=2):
    coarse: Annotated[Tensor, torch.bfloat16, "2"]
    turned: Annotated[Tensor, torch.int16, "2 ~length"]
    part: Inner
    note: NonTensor[str | None]
    day: NonTensor[dt.date]
    point: NonTensor[Point]
    loose: NonTensor[int | str]
    frame: MetaData[tuple[int, int]]
    table: Annotated[Tensor, Unbatched, torch.float32, "3"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("version", [0, 1])
def test_golden_files(suffix, version):
    expected = Stored.parse(
        {
            "coarse": [[0.5, 1], [2, 3]],
            "turned": [[[1], [2]], [[3, 4], [5, 6]]],
            "part": {"x": torch.eye(2)},
            "note": ["é", None],
            "day": ["2020-01-02", "2021-03-04"],
            "point": [Point(1, 0.5), Point(2, 1.5)],
            "loose": [1, "1"],
            "frame": (84, 84),
            "table": [0, 1, 2],
        }
    )
    path = GOLDEN / f"table-v{version}.{suffix}"
    assert_close(Stored.load(path), expected)
    plain = typedtd.load(path)
    assert (plain["loose"].tolist(), plain["coarse"].tolist()) == ([1, "1"], [[0.5, 1], [2, 3]])


# Versions


class Cents(TypedTensorDict):
    price: Annotated[Tensor, torch.int64, ""]
    note: NonTensor[str]


class Euros(TypedTensorDict, version=2):
    amount: Annotated[Tensor, torch.float32, ""] = field(was="price")
    note: NonTensor[str]

    @migration(from_version=1)
    def from_cents(record):  # noqa: N805
        return record.set("amount", record["amount"] / 100)


CENTS = Cents(price=torch.tensor([150, 25]), note=["a", "b"])


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_earlier_version_is_migrated_and_a_later_one_refused(suffix):
    CENTS.save(f"a.{suffix}")
    assert Euros.load(f"a.{suffix}").amount.tolist() == [1.5, 0.25]
    assert Euros.parse(table_in(f"a.{suffix}")).amount.tolist() == [1.5, 0.25]
    assert main(["convert", f"a.{suffix}", "b.parquet"]) == 0
    assert main(["migrate", "b.parquet", f"c.{suffix}", "--schema", f"{__name__}:Euros"]) == 0
    assert Euros.load(f"c.{suffix}").amount.tolist() == [1.5, 0.25]
    with refused("version 2"):
        Cents.load(f"c.{suffix}")


def test_an_edited_file_keeps_its_version():
    CENTS.save("a.parquet")
    written(pq.read_table("a.parquet").append_column("more", [[1, 2]]))
    assert main(["convert", "a.parquet", "b.parquet"]) == 0
    assert Euros.load(written(pq.read_table("b.parquet").drop_columns("more"))).amount[0] == 1.5


def test_a_nested_class_is_migrated():
    holding(Cents)(value=CENTS, batch_size=[2]).save("a.parquet")
    assert holding(Euros).load("a.parquet").value.amount.tolist() == [1.5, 0.25]


def test_a_file_without_a_version_is_given_none():
    written({"amount": [1.5], "note": ["a"]})
    assert main(["convert", "a.parquet", "b.parquet"]) == 0
    assert Euros.load("b.parquet").amount.tolist() == [1.5]


@pytest.mark.parametrize(
    ("note", "phrase"), [('{"format": 9}', "upgrade typedtd"), ("[", "damaged"), ("[]", "damaged")]
)
def test_metadata_that_cannot_be_understood_is_refused(note, phrase):
    written(pa.table({"x": [1]}, metadata={"typedtd": note}))
    with refused(phrase, error=FileFormatError):
        typedtd.load("a.parquet")


@pytest.mark.usefixtures("chunking")
def test_a_file_that_another_tool_has_edited():
    table = pq.read_table(GOLDEN / "table-v1.parquet").drop_columns("day")
    table = table.append_column("more", pa.array([1, 2]))
    for name, values in {
        "coarse": [[0.1, 1], [2, 3]],
        "frame": [[1, 2], [3, 4]],
        "table": [[0, 1, 2], [3, 4, 5]],
        "turned": [None, [[1], [2]]],
        "loose": ["1", "no JSON"],
    }.items():
        column = table.field(name)
        table = table.set_column(
            table.column_names.index(name), column, pa.array(values, column.type)
        )
    assert main(["convert", written(table), "b.safetensors"]) == 0
    for loaded in (typedtd.load("a.parquet"), typedtd.load("b.safetensors")):
        assert loaded["coarse"].equal(torch.tensor([[0.1, 1], [2, 3]]))
        assert loaded["frame"].tolist() == [(1, 2), (3, 4)]
        assert loaded["table"].tolist() == [[0, 1, 2], [3, 4, 5]]
        assert loaded["turned"].tolist() == [None, [[1], [2]]]
        assert (loaded["loose"].tolist(), loaded["more"].tolist()) == ([1, "no JSON"], [1, 2])


# Other programs' files

STRUCT = pa.struct({"a": pa.int32(), "b": pa.struct({"c": pa.string()})})
FOREIGN = pa.table(
    {
        "bytes": [b"\xff", None, b""],
        "fixed": pa.array([b"ab"] * 3, pa.binary(2)),
        "large": pa.array(["a", "b", None], pa.large_string()),
        "category": pa.array(["x", "y", "x"]).dictionary_encode(),
        "decimal": pa.array([Decimal("1.5"), None, Decimal(2)], pa.decimal128(9, 3)),
        "date": [NOON.date()] * 3,
        "moment": pa.array([1, None, 2000], pa.timestamp("ns", "Asia/Tokyo")),
        "naive": pa.array([1, None, 2000], pa.timestamp("ns")),
        "clock": pa.array([1, 2, 3000], pa.time64("ns")),
        "span": pa.array([1, 2, 3], pa.duration("ms")),
        "gaps": pa.array([2**53 + 1, None, 3], pa.int64()),
        "small": pa.array([1, None, 3], pa.int8()),
        "turns": pa.array([[{"a": 1, "b": None}], [], None], pa.list_(STRUCT)),
        "map": pa.array([[("k", 1)], [("k", 1), ("k", 2)], None], pa.map_(pa.string(), pa.int16())),
        "null struct": pa.array([{"a": 1, "b": {"c": "x"}}, None, {"a": None, "b": None}], STRUCT),
        "struct": pa.array([{"a": 1, "b": {"c": "x"}}] * 3, STRUCT),
        "vector": pa.array([[1, 2]] * 3, pa.list_(pa.float32())),
        "tokens": pa.array([[1], [], [2, 3]], pa.large_list(pa.uint16())),
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((3, 2, 2), np.uint8)),
        "nothing": pa.nulls(3),
        "nothings": [[None] * 4, [], [None]],
        "action": [0.1, 0.2, 0.3],
        "action.gripper": [True, False, True],
        "observation.state": [1, 2, 3],
        "logP": pa.array([1, 2, 3], pa.float32()),
    }
)


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize("rows", [3, 0])
def test_arrow_types_are_kept(rows):
    table = pq.read_table(written(FOREIGN[:rows]))
    typedtd.load("a.parquet").save("saved.parquet")
    assert main(["convert", "a.parquet", "b.arrow"]) == 0
    assert main(["convert", "b.arrow", "converted.parquet"]) == 0
    for name in ("saved.parquet", "converted.parquet"):
        back = pq.read_table(name)
        assert back.schema == table.schema
        assert back.drop_columns("category") == table.drop_columns("category")
        assert back["category"].to_pylist() == table["category"].to_pylist()


def test_per_row_types_are_kept_through_indexing_and_joining():
    record = typedtd.load(written(FOREIGN))
    table = typedtd.cat([record[[2, 0]], record[1:2]]).to_arrow()
    for name in FOREIGN.column_names[:15]:
        assert table[name] == pq.read_table("a.parquet")[name].take([2, 0, 1]), name


@pytest.mark.usefixtures("chunking")
def test_what_other_programs_columns_read_as():
    record = typedtd.load(written(FOREIGN))
    assert main(["convert", "a.parquet", "b.safetensors"]) == 0
    for loaded in (record, typedtd.load("b.safetensors")):
        assert loaded["gaps"].tolist() == [2**53 + 1, None, 3]
        assert loaded["null struct"].tolist() == FOREIGN["null struct"].to_pylist()
        assert loaded["map"].tolist() == [{"k": 1}, [("k", 1), ("k", 2)], None]
        assert loaded["naive"].tolist() == [
            np.datetime64(1, "ns"),
            None,
            dt.datetime(1970, 1, 1, microsecond=2),
        ]
        assert loaded["moment"][0] == pd.Timestamp(1, tz="Asia/Tokyo")
        assert loaded["struct", "b", "c"].tolist() == ["x"] * 3
        assert loaded["action"].dtype is torch.float64
        assert loaded["action.gripper"].tolist() == [True, False, True]
        assert loaded["observation", "state"].tolist() == [1, 2, 3]
        assert loaded["image"].shape == (3, 2, 2)


def test_a_column_beside_one_that_extends_its_name():
    class Robot(TypedTensorDict):
        action: Annotated[Tensor, torch.float32, ""]
        action_gripper: Annotated[Tensor, torch.bool, ""]

    loaded = Robot.load(written(FOREIGN.select(["action.gripper", "action"])))
    assert loaded.action_gripper.tolist() == [True, False, True]


@pytest.mark.parametrize("suffix", [*SUFFIXES, "safetensors", "json", "jsonl", "csv"])
@pytest.mark.parametrize(
    ("kind", "hint"),
    [
        (pa.timestamp("ns"), dt.datetime),
        (pa.timestamp("ns"), dt.datetime | np.datetime64),
        (pa.timestamp("ns", "Asia/Tokyo"), dt.datetime),
        (pa.duration("ns"), dt.timedelta),
        (pa.duration("ns"), dt.timedelta | np.timedelta64),
    ],
    ids=str,
)
def test_nanoseconds_are_kept_in_every_format(suffix, kind, hint):
    ticks = [1_700_000_000_123_456_789, -10, 2000]
    assert main(["convert", written({"value": pa.array(ticks, kind)}), f"b.{suffix}"]) == 0
    cls = TensorDict if suffix == "safetensors" else holding(NonTensor[hint])  # it converts nothing
    table = cls.load(f"b.{suffix}").to_arrow()
    assert table["value"].cast(pa.int64()).to_pylist() == ticks


class Score(TypedTensorDict):
    score: Annotated[Tensor, torch.float32, ""]


@pytest.mark.usefixtures("chunking")
def test_a_frame_is_read_as_from_pandas_reads_it():
    frame = pd.DataFrame({"score": [1.0, -1.0, 2.0, math.nan]})
    frame[~(frame.score < 0)].to_parquet("a.parquet")
    assert "__index_level_0__" in pq.read_schema("a.parquet").names
    assert_close(Score.load("a.parquet"), Score.parse({"score": [1, 2, math.nan]}), equal_nan=True)
    frame = frame.fillna(0)
    for edited in (
        frame.iloc[[2, 0, 3]],
        frame.set_axis(list("abcd")),
        frame.rename_axis("step"),
        frame.set_index([pd.Index(list("abcd")), pd.Index([4, 3, 2, 1], name="n")]),
    ):
        edited.to_parquet("a.parquet")
        assert_close(typedtd.load("a.parquet"), typedtd.from_pandas(edited))


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize(
    ("hint", "values", "phrase"),
    [
        (Annotated[Tensor, torch.int64, ""], [1, None, 3], "found nothing in 1 row (1)"),
        (Annotated[Tensor, torch.int64, ""], [1, 2, 2.5], "found 2.5 in 1 row (2)"),
        (Annotated[Tensor, torch.uint8, "~n"], [[1], [], [1, 300]], "found 300 in 1 row (2)"),
        (Annotated[Tensor, torch.int64, "~n"], [[1], [None], []], "in 1 row (1)"),
        (Annotated[Tensor, torch.int64, "2"], [[1, 2], [1], [1, 2]], "found shape"),
        (Annotated[Tensor, torch.int64, "2 ~n"], [[[1], [2, 3]]], "in 1 row (0)"),
        (Annotated[Tensor, torch.int64, ""], ["a"], "found str 'a'"),
        (NonTensor[str], ["a", None], "found nothing in 1 row (1)"),
        (MetaData[str], ["a", "b"], "'b'"),
        (Annotated[Tensor, Unbatched, "1"], [[1], [2]], "value: expected"),
    ],
)
def test_a_column_that_does_not_fit_is_explained(hint, values, phrase):
    with refused(phrase):
        holding(hint).load(written({"value": values}))


def test_numbered_columns_of_several_types():
    assert Inner.load(written({"x_1": [0.5], "x_0": [1]})).x.tolist() == [[1, 0.5]]


def test_text_is_not_taken_for_json():
    texts = ["1", "null", "[1]"]
    assert holding(NonTensor[Any]).load(written({"value": texts})).value.tolist() == texts
    assert typedtd.load(written({"value": ["NaN"]}))["value"].tolist() == ["NaN"]


def test_a_stream_of_permuted_tensors():
    images = np.arange(12, dtype=np.uint8).reshape(2, 3, 2).transpose(0, 2, 1)
    table = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(images)})
    with pa.ipc.new_stream("a.arrow", table.schema) as stream:
        stream.write_table(table)
    assert typedtd.load("a.arrow")["x"].tolist() == images.tolist()


def test_text_that_is_not_utf8_is_refused():
    with refused("UTF8", error=FileFormatError):
        typedtd.load(written({"x": pa.array([b"\xff"]).view(pa.string())}))


def test_names_that_cannot_be_placed_are_refused():
    with refused("at most 64 levels"):
        typedtd.load(written({".".join("a" * 900): [1]}))
    with refused("two of its columns have one name", error=FileFormatError):
        typedtd.load(written(pa.table([[1], [2]], ["a", "a"])))


def test_dots_that_nest_nothing():
    names = ["No.", ".a", "a..b", "Approx. size"]
    assert list(typedtd.load(written({name: [1] for name in names})).keys()) == names
