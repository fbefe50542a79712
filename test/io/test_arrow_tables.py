"""Records to and from Arrow tables in memory, and the libraries that give those."""

import importlib
import os
from typing import Annotated, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from annotated_types import Ge
from support import Inner, Mixed, assert_rows, ids_of, mixed, refused
from torch import Tensor
from typing_extensions import NotRequired, TypedDict

import typedtd
from typedtd import MetaData, NonTensor, TensorDict, TypedTensorDict, Unbatched
from typedtd.testing import assert_close


def library(name):
    """The test extra has it."""
    if os.environ.get("TYPEDTD_NO_SKIPS"):
        return importlib.import_module(name)
    return pytest.importorskip(name)


def address(column):
    return column.chunk(0).buffers()[-1].address


def test_there_and_back_on_every_storage(build):
    table = build(ids_of(5)).to_arrow()
    assert_rows(Mixed.from_arrow(table), ids_of(5))
    assert_rows(Mixed.parse(table[1:4]), ids_of(5)[1:4])
    assert_rows(Mixed.from_tensordict(typedtd.from_arrow(table)), ids_of(5))
    assert_rows(Mixed.from_arrow(pa.concat_tables([table[:2], table[2:]])), ids_of(5))


def test_one_batch_dimension_is_needed():
    with refused("Call flatten() first"):
        mixed(ids_of(2, 2)).to_arrow()
    with refused("expected an Arrow table", error=TypeError):
        typedtd.from_arrow({"x": [1]})


def test_memory_is_shared_where_the_layouts_agree():
    record = mixed(ids_of(4))
    table = record.to_arrow()
    for back in (record, Mixed.from_arrow(table), typedtd.from_arrow(table.to_batches()[0])):
        assert back["wide"].data_ptr() == address(table["wide"])
        assert back["tokens"].values().data_ptr() == address(table["tokens"])


def test_sharing_can_be_turned_off():
    record = Inner(x=torch.ones(3, 2))
    table = typedtd.to_arrow(record)
    assert Inner.from_arrow(table, copy=False).x.data_ptr() == record.x.data_ptr()
    assert typedtd.from_arrow(table, copy=True)["x"].data_ptr() != record.x.data_ptr()


def test_parse_shares_nothing():
    table = mixed(ids_of(4)).to_arrow()
    parsed = Mixed.parse(table)
    for tensor in (parsed.id, parsed.inner.x, parsed.tokens.values(), parsed.table):
        tensor.zero_()
    assert_rows(Mixed.from_arrow(table), ids_of(4))


def test_read_only_memory_is_never_written(tmp_path):
    mixed(ids_of(4)).save(tmp_path / "a.arrow")
    with pa.memory_map(str(tmp_path / "a.arrow")) as file:
        table = pa.ipc.open_file(file).read_all()
        record = Mixed.from_arrow(table)
        record[:] = record[[3, 2, 1, 0]]
        assert_rows(Mixed.from_arrow(table), ids_of(4))
    data = bytes(8)
    array = pa.Array.from_buffers(pa.int64(), 1, [None, pa.py_buffer(data)])
    typedtd.from_arrow(pa.table({"x": array}))["x"].add_(1)
    assert not any(data)


def test_slices_of_bits_and_strings():
    flags = (np.arange(20) % 3 == 0).tolist()
    table = pa.table({"flag": flags, "text": [str(at) if at % 2 else None for at in range(20)]})[9:]
    record = typedtd.from_arrow(table)
    assert {key: value.tolist() for key, value in record.items()} == table.to_pydict()
    assert record[1:].to_arrow().to_pydict() == table[1:].to_pydict()


class Counted(TypedTensorDict):
    n: Annotated[Tensor, torch.int32, "", Ge(0)]
    m: Annotated[Tensor, torch.int32, ""]
    unit: MetaData[str]


def test_parse_checks_values_and_takes_more_fields():
    assert Counted.parse(pa.table({"n": [1], "m": [2]}), unit="s").unit == "s"
    with refused("found -1 in 1 row (1)", "m: expected a value in every row", "unit: "):
        Counted.parse(pa.table({"n": [1, -1], "m": [None, 1]}))


class Turn(TypedDict):
    role: str
    name: NotRequired[str]


class Roll(TypedTensorDict):
    tokens: Annotated[Tensor, torch.int64, "~length"]
    inner: Inner
    turns: NonTensor[list[Turn]]
    info: NonTensor[dict[str, Any]]
    scores: NonTensor[dict[str, float]]
    blob: NonTensor[bytes]
    model: MetaData[str]
    frame: MetaData[tuple[int, int]]
    options: MetaData[dict[str, int]]
    centre: Annotated[Tensor, Unbatched, torch.float32, "2"]


ROLL = Roll(
    tokens=[torch.arange(at) for at in range(4)],
    inner=Inner(x=torch.arange(8.0).view(4, 2)),
    turns=[[{"role": "a"}], [{"role": "b", "name": "c"}], [], [{"role": "d"}]],
    info=[{"a": 1}, {"a": "b"}, {}, {"c": None}],
    scores=[{"a": 1.0}, {"b": 0.5}, {}, {"a": 2.0}],
    blob=[b"\xff", b"", b"a", b"b"],
    model="m",
    frame=(84, 84),
    options={"k": 1},
    centre=torch.ones(2),
)


def test_hugging_face_datasets(tmp_path):
    datasets = library("datasets")
    ROLL.save(tmp_path / "a.parquet")
    dataset = datasets.Dataset.from_parquet(str(tmp_path / "a.parquet"), cache_dir=str(tmp_path))
    assert dataset[1]["turns"] == [{"role": "b", "name": "c"}]
    assert_close(Roll.parse(dataset), ROLL)
    assert_close(Roll.parse(dataset[:2]), ROLL[:2])
    assert_close(Roll.parse(dataset[1]), ROLL[1])
    assert_close(Roll.parse(list(dataset.select([0, 3]).flatten_indices())), ROLL[[0, 3]])
    assert_close(Roll.parse(dataset.select([3, 1])), ROLL[[3, 1]])
    shuffled = dataset.shuffle(seed=0)
    order = [len(row) for row in shuffled["tokens"]]
    assert_close(Roll.from_arrow(shuffled), ROLL[order])
    small = datasets.Dataset.from_dict({"x": [1, 2]})
    typedtd.from_arrow(small)["x"].zero_()
    assert small[:] == {"x": [1, 2]}


def test_polars(tmp_path):
    polars = library("polars")
    ROLL.save(tmp_path / "a.parquet")
    frame = polars.read_parquet(tmp_path / "a.parquet")
    assert frame.schema["inner.x"] == polars.Array(polars.Float32, 2)
    assert_close(Roll.parse(frame), ROLL)
    frame.write_parquet(tmp_path / "b.parquet")
    assert_close(Roll.load(tmp_path / "b.parquet"), ROLL)
    plain = typedtd.from_arrow(frame.with_columns(polars.col("model").cast(polars.Categorical)))
    assert plain[[1, 0]]["blob"].tolist() == [b"", b"\xff"]
    assert plain[[1, 0]]["model"].tolist() == ["m", "m"]
    assert plain[[0]]["turns"].tolist() == [[{"role": "a", "name": None}]]
    assert polars.DataFrame(TensorDict(x=torch.ones(2), batch_size=[2]).to_arrow())["x"].sum() == 2


def test_pandas(tmp_path):
    ROLL.save(tmp_path / "a.parquet")
    frame = pd.read_parquet(tmp_path / "a.parquet")
    assert (frame["inner.x"][1].tolist(), frame["blob"][0]) == ([2, 3], b"\xff")
    frame[1:].to_parquet(tmp_path / "b.parquet")
    assert_close(Roll.load(tmp_path / "b.parquet"), ROLL[1:])


def test_a_column_of_metadata_must_repeat_one_value():
    with refused("unit: expected str"):
        Counted.parse({"n": [1, 2], "m": [1, 2], "unit": ["s", "ms"]})
