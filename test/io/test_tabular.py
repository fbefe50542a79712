"""`from_csv`, `to_parquet` and their kin."""

import gzip
import io
import json

import pandas as pd
import pyarrow.parquet as pq
import pytest
import tensordict
import torch
from support import Inner, listed, refused

import typedtd
from typedtd import TensorDict

KINDS = ["csv", "json", "jsonl", "parquet"]


def write(record, path, **options):
    kind = path.suffix[1:]
    options |= {"lines": True} if kind == "jsonl" else {}
    getattr(record, f"to_{kind.removesuffix('l')}")(path, **options)


def read(owner, path, **options):
    kind = path.suffix[1:]
    options |= {"lines": True} if kind == "jsonl" else {}
    return getattr(owner, f"from_{kind.removesuffix('l')}")(path, **options)


def values():
    return {"n": torch.tensor([1, 2]), "o": {"x": torch.tensor([0.5, -2.0], dtype=torch.float64)}}


@pytest.fixture(params=KINDS)
def path(request, tmp_path):
    return tmp_path / f"table.{request.param}"


@pytest.mark.parametrize("separator", [".", "/", "__"])
def test_only_the_separator_nests_keys(path, separator):
    record = TensorDict(values() | {"s": ["NA", "007"], "wide": torch.eye(2).double()}, [2])
    write(record, path, separator=separator)
    assert listed(read(typedtd, path, separator=separator).to_dict()) == listed(record.to_dict())
    assert list(read(TensorDict, path).keys()) == ["n", f"o{separator}x", "s", "wide"]
    with refused("Pass a separator"):
        write(record, path)


@pytest.mark.parametrize("writer", [typedtd, tensordict])
def test_tensordict_agrees(path, writer):
    write(writer.TensorDict(values(), [2]), path, separator=".")
    for reader in (typedtd, tensordict):
        table = read(reader, path, separator=".", dtype=torch.float32, device="cpu")
        assert table["o", "x"].tolist() == [0.5, -2] and table["n"].dtype is torch.float32
        assert (table.batch_size, table.device) == ((2,), torch.device("cpu"))


def test_a_class_gives_its_dtypes_and_checks(path):
    write(Inner(x=torch.eye(2)), path)
    assert listed(read(Inner, path).x) == listed(torch.eye(2))
    with refused("float32"):
        read(Inner, path, dtype=torch.float64)
    write(TensorDict(y=torch.ones(2), batch_size=[2]), path)
    with refused("x: "):
        read(Inner, path)


def test_batch_sizes(path):
    write(TensorDict(a=torch.ones(2, 3), batch_size=[2]), path)
    assert read(typedtd, path, auto_batch_size=True).batch_size == (2, 3)
    assert read(typedtd, path, auto_batch_size=True, batch_dims=1).batch_size == (2,)
    assert read(typedtd, path, batch_size=[]).batch_size == ()
    with refused("reshape()"):
        read(typedtd, path, batch_size=[3])
    with refused("not both", error=TypeError):
        read(typedtd, path, batch_size=[2], auto_batch_size=True)


def test_a_gap_among_numbers_is_nan_unless_that_would_round_them(tmp_path):
    (path := tmp_path / "a.csv").write_text(f"a,b,c\n1,{2**53 + 1},x\n,,y\n")
    table = typedtd.from_csv(path)
    assert table["a"][0] == 1 and table["a"][1].isnan() and table["b"] == [2**53 + 1, None]
    with refused("a: ", "int8"):
        typedtd.from_csv(path, dtype=torch.int8)


def test_pandas_options(tmp_path):
    record = TensorDict(a=torch.rand(50, dtype=torch.float64), b=torch.arange(50), batch_size=[50])
    record.to_csv(path := tmp_path / "a.txt", sep="|", header=False)
    table = typedtd.from_csv(path, sep="|", names=["a", "b"], nrows=40)
    assert listed(table.to_dict()) == listed(record[:40].to_dict())
    record.to_csv(text := io.StringIO())
    assert torch.equal(typedtd.from_csv(io.StringIO(text.getvalue()))["a"], record["a"])
    record.select("b")[:2].to_json(path := tmp_path / "a.json", orient="split")
    assert json.loads(path.read_text())["data"] == [[0], [1]]
    assert typedtd.from_json(path, orient="split")["b"].tolist() == [0, 1]


def test_what_pandas_would_lose_is_refused(tmp_path):
    with refused("wide: expected one number in each row"):
        TensorDict(wide=torch.ones(2, 3), batch_size=[2]).to_csv(tmp_path / "a.csv", sep=";")
    record = TensorDict(a=torch.tensor([1 / 3], dtype=torch.float64), batch_size=[1])
    with refused("a: ", "double_precision="):
        record.to_json(tmp_path / "a.json", indent=2)
    assert not list(tmp_path.iterdir())
    record.to_json(tmp_path / "a.json", indent=2, double_precision=2)
    assert json.loads((tmp_path / "a.json").read_text()) == [{"a": 0.33}]


def test_appending_keeps_the_old_rows(tmp_path):
    record, path = TensorDict(a=torch.tensor([1]), batch_size=[1]), tmp_path / "a.csv.gz"
    record.to_csv(path, mode="x")
    (record + 1).to_csv(path, mode="a", header=False)
    with pytest.raises(FileExistsError):
        record.to_csv(path, mode="x")
    with pytest.raises(TypeError, match="nonsense"):
        record.to_csv(path, nonsense=1)
    assert gzip.decompress(path.read_bytes()).split() == [b"a", b"1", b"2"]


def test_a_file_holds_what_its_name_says(tmp_path):
    record = TensorDict(a=torch.ones(1), batch_size=[1])
    with refused("its name says parquet", error=ValueError):
        record.to_csv(tmp_path / "a.parquet")
    with refused("Name it .jsonl", error=ValueError):
        record.to_json(tmp_path / "a.json", lines=True)
    with refused("compression", error=ValueError):
        record.to_csv(tmp_path / "a.csv", compression="gzip")


def test_parquet_options(tmp_path):
    record = TensorDict(values() | {"s": ["x", "y"]}, [2])
    record.to_parquet(path := tmp_path / "a.parquet", separator=".", compression="gzip")
    assert pq.read_metadata(path).row_group(0).column(0).compression == "GZIP"
    table = typedtd.from_parquet(path, columns=["s", "o.x"], filters=[("n", ">", 1)], separator=".")
    assert table["s"] == ["y"] and table["o", "x"].tolist() == [-2] and "n" not in table
    pd.DataFrame({"a": [1, 2, 3], "g": ["x", "x", "y"]}).to_parquet(
        tmp_path / "parts", partition_cols=["g"]
    )
    assert typedtd.from_parquet(tmp_path / "parts")["g"] == ["x", "x", "y"]
