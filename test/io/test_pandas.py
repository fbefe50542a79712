"""Frames: ours, pandas' own and tensordict's."""

import datetime as dt
from typing import Annotated

import numpy as np
import pandas as pd
import pytest
import tensordict
import torch
from support import Inner, Mixed, assert_rows, ids_of, listed, mixed, refused
from torch import Tensor

from typedtd import MetaData, NonTensor, NonTensorStack, TensorDict, TypedTensorDict
from typedtd._api.table_functions import from_pandas


@pytest.mark.parametrize("rows", [1, 5])
def test_round_trip(build, rows):
    ids = ids_of(rows)
    frame = build(ids).to_pandas(separator=".")
    assert_rows(from_pandas(frame, separator="."), ids)
    assert_rows(from_pandas(frame[frame.id > -1][::-1], separator="."), ids.flip(0))
    frame.attrs.clear()
    assert_rows(Mixed.from_pandas(frame, separator="."), ids)


def test_no_rows_and_names():
    record = mixed(ids_of(2), names=["row"]).exclude("table")[:0]
    loaded = from_pandas(record.to_pandas(separator="."), separator=".")
    assert listed(loaded.to_dict()) == listed(record.to_dict())
    assert loaded.names == loaded["inner"].names == ["row"]


def test_values_come_back_as_they_went():
    values = {
        "mixed": [None, 0.5],
        "text": ["a", None],
        "pair": [(1,), (2,)],
        "odd": ["\ud800", ""],
    }
    record = TensorDict(batch_size=[2])
    for key, cells in (values | {"ints": [1, 2**70], "lists": [[1], [2]]}).items():
        record[key] = NonTensorStack(*cells)
    assert from_pandas(record.to_pandas()).to_dict() == record.to_dict()


def test_nothing_is_shared():
    record = TensorDict(a=torch.ones(2), b=torch.ones(2, 2), batch_size=[2])
    frame = record.to_pandas()
    record.zero_()
    from_pandas(frame).zero_()
    assert frame.a.sum() == 2 and frame.b[0].sum() == 2


def test_agrees_with_tensordict():
    values = {"a": torch.ones(2), "n": {"b": torch.tensor([True, False])}}
    theirs = tensordict.TensorDict(values, [2]).to_pandas(separator="/")
    pd.testing.assert_frame_equal(TensorDict(values, [2]).to_pandas(separator="/"), theirs)
    assert listed(from_pandas(theirs, separator="/").to_dict()) == listed(values)


def test_we_read_pandas_own():
    frame = pd.DataFrame(
        {
            "nullable": pd.array([1, 2], "Int16"),
            "arrow": pd.array([1.5, 2], "float32[pyarrow]"),
            "gap": pd.array([2**60 + 1, None], "Int64"),
            "text": ["a", None],
            "category": pd.Categorical(["x", "y"]),
            "when": pd.to_datetime(["2024-01-02", None]),
            "vector": [[1, 2], [3, 4]],
            "tokens": [[], [1, 2]],
            7: [0.5, 1],
        },
        index=pd.Index(["p", "q"], name="id"),
    )
    expected = {
        "id": ["p", "q"],
        "nullable": torch.tensor([1, 2], dtype=torch.int16),
        "arrow": torch.tensor([1.5, 2]),
        "gap": [2**60 + 1, None],
        "text": ["a", None],
        "category": ["x", "y"],
        "when": [dt.datetime(2024, 1, 2), None],
        "vector": torch.tensor([[1, 2], [3, 4]]),
        "tokens": [torch.arange(0), torch.tensor([1, 2])],
        "7": torch.tensor([0.5, 1], dtype=torch.float64),
    }
    assert listed(from_pandas(frame).to_dict()) == listed(expected)
    levels = pd.DataFrame({("a", "b"): [1], ("c", ""): [2]})
    assert from_pandas(levels).to_dict(convert_tensors=True) == {"a": {"b": [1]}, "c": [2]}


def test_through_parquet(tmp_path):
    record = mixed(ids_of(4)).select("id", "inner", "tokens", "note", "tag")
    record.to_pandas(separator=".").to_parquet(tmp_path / "f.parquet")
    loaded = from_pandas(pd.read_parquet(tmp_path / "f.parquet"), separator=".")
    assert listed(loaded.to_dict()) == listed(record.to_dict())


class Score(TypedTensorDict):
    score: Annotated[Tensor, torch.float32, ""]
    seed: MetaData[int]
    year: NonTensor[int]
    weight: Annotated[Tensor, torch.float32, ""] | None = None


def test_a_class_converts_and_drops_nothing():
    frame = pd.DataFrame({"score": [0.1, 2], "seed": 7, "year": [1, 2], "weight": None})
    with refused("score: expected float32, found float64", "extra: expected a field"):
        Score.from_pandas(frame.assign(extra=1))
    with refused("seed: expected the first row's 1", "score: expected a number", "1 row (1)"):
        Score.from_pandas(frame.assign(seed=[1, 2], score=pd.array([1, None], "Float32")))
    with refused("values that uint8 can hold"):
        from_pandas(frame, dtype=torch.uint8)
    record = Score.from_pandas(frame, dtype=torch.float32)
    assert (record.seed, record.year, record.weight) == (7, [1, 2], None)
    with refused("the first row's shape [2]"):
        Inner.from_pandas(pd.DataFrame({"x": [np.ones(2, "f"), np.ones(3, "f")]}))


def test_an_edited_frame_outranks_its_hints():
    frame = mixed(ids_of(2)).select("tag").to_pandas()
    frame["tag"] = ["a", "b"]
    assert from_pandas(frame)["tag"] == ["a", "b"]


def test_refusals():
    with refused("inner:", "Pass a separator"):
        mixed(ids_of(2)).to_pandas()
    with refused("flatten()"):
        mixed(ids_of(2, 2)).to_pandas(separator=".")
    with refused("a dtype that NumPy has", "another separator"):
        TensorDict({"a": torch.ones(1).bfloat16(), "b.c": [1]}, [1]).to_pandas(separator=".")
    for names in (["a", "a"], ["a", "a.b"], ["a.b", "a"], [1, "1"]):
        with refused("one column for each key"):
            from_pandas(pd.DataFrame([[1, 2]], columns=names), separator=".")
    with refused("reshape()"):
        from_pandas(pd.DataFrame({"a": [1, 2]}), batch_size=[1, 2])
