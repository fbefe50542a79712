"""`load(keys=...)` gives what `select` would, and reads no more."""

import enum
from pathlib import Path
from typing import Annotated

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import Portable, ids_of, listed, plain, portable, refused
from torch import Tensor

import typedtd
from typedtd import NonTensor, TensorDict, TypedTensorDict, field, migration

NAMES = "a.safetensors a.parquet a.arrow a.jsonl a.json a.csv a.h5 a.tdz a/".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same(found, expected):
    assert type(found) is TensorDict
    assert found.batch_size == expected.batch_size
    assert listed(found.to_dict()) == listed(expected.to_dict())


@pytest.mark.parametrize("cls", [Portable, TensorDict])
@pytest.mark.parametrize("name", NAMES)
def test_it_is_a_selection(name, cls):
    portable(ids_of(5)).save(name)
    whole = cls.load(name)
    for keys in (["id"], ["tokens", "note"], [("inner", "x"), "tokens"], ["crowd", "tag"], ["tag"]):
        assert_same(cls.load(name, keys=keys), whole.select(*keys))
    assert_same(cls.load(name, keys=["inner.x"]), whole.select("inner"))
    with refused("'tokns'", "tokens", error=KeyError):
        cls.load(name, keys=["tokns"])
    with refused("y", error=KeyError):
        cls.load(name, keys=["id", ("inner", "y")])


def test_arrays_and_datasets():
    record = plain(a=torch.arange(3), b={"c": torch.ones(3), "d": torch.zeros(3)})
    record.save("a.npz")
    torch.save(record.to_dict(), "a.pt")
    for name in ("a.npz", "a.pt"):
        assert_same(typedtd.load(name, keys=[("b", "d")]), record.select(("b", "d")))
    with Portable.writer("d") as writer:
        writer.append(portable(ids_of(3)))
    for cls in (Portable, TensorDict):
        assert_same(cls.load("d", keys=["tokens"]), portable(ids_of(3)).select("tokens"))


@pytest.mark.parametrize("name", ["a.safetensors", "a/"])
def test_with_a_subpath(name):
    plain(a=torch.arange(3), b={"c": torch.ones(3), "d": torch.zeros(3)}).save(name)
    assert list(typedtd.load(name, subpath="b", keys=["d"]).keys()) == ["d"]


class Mood(enum.Enum):
    GOOD = "good"


class Row(TypedTensorDict):
    score: Annotated[Tensor, torch.float16, ""] = field(was="points")
    obs: Annotated[Tensor, torch.float32, "2"]
    mood: NonTensor[Mood]


def test_a_class_converts_and_checks_its_keys_alone():
    Path("a.csv").write_text(",Points,obs_0,obs_1,mood,more\n0,1,2,3,good,4\n1,2,x,3,good,oops\n")
    part = Row.load("a.csv", keys=["score", "mood"])
    assert part["score"].dtype == torch.float16
    assert list(part["mood"]) == [Mood.GOOD] * 2
    with refused("obs", "line 3"):
        Row.load("a.csv", keys=["obs"])
    with refused("Row has no key 'more'", error=KeyError):
        Row.load("a.csv", keys=["more"])


class Old(TypedTensorDict):
    cents: Annotated[Tensor, torch.int64, ""]
    price: Annotated[Tensor, torch.int64, ""]


class New(TypedTensorDict, version=2):
    price: Annotated[Tensor, torch.int64, ""]
    total: Annotated[Tensor, torch.int64, ""]

    @migration(from_version=1)
    @staticmethod
    def _from_one(record):
        price = record["price"] * 100 + record["cents"]
        return record.exclude("cents").update({"price": price, "total": 2 * price})


@pytest.mark.parametrize("name", ["a.safetensors", "a.parquet", "a.arrow", "a.h5", "a/"])
def test_a_migration_sees_every_field(name):
    Old(cents=torch.tensor([5]), price=torch.tensor([1])).save(name)
    assert New.load(name, keys=["price"])["price"].tolist() == [105]
    assert New.load(name, keys=["total"])["total"].tolist() == [210]


def test_a_member_of_objects_that_differ():
    rows = [{"m": {"n": 1, "s": "a"}}, {"m": {"n": 2, "t": [1]}}]
    Path("a.jsonl").write_text('{"m": {"n": 1, "s": "a"}}\n{"m": {"n": 2, "t": [1]}}\n')
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    for name in ("a.jsonl", "a.parquet"):
        assert_same(typedtd.load(name, keys=[("m", "n")]), plain(m={"n": torch.tensor([1, 2])}))


def test_the_index_of_a_frame():
    for index in (pd.RangeIndex(3, 5, name="k"), pd.Index([3, 4], name="k")):
        pd.DataFrame({"a": [1, 2]}, index).to_parquet("a.parquet")
        assert_same(typedtd.load("a.parquet", keys=["k"]), plain(k=torch.tensor([3, 4])))
        assert_same(typedtd.load("a.parquet", keys=["a"]), plain(a=torch.tensor([1, 2])))


def test_mistakes():
    plain(a=torch.arange(3)).save("a")
    with refused("keys=['a']", error=TypeError):
        typedtd.load("a", keys="a")
    with refused("empty", error=ValueError):
        typedtd.load("a", keys=[])
    with refused("r+", error=ValueError):
        typedtd.load("a", keys=["a"], mode="r+")
