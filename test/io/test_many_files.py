"""Folders, patterns and lists as one table, as other tools leave them."""

import gzip
import os
from pathlib import Path
from typing import Annotated

import fsspec
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from annotated_types import Ge
from support import Mixed, assert_rows, ids_of, mixed, refused
from torch import Tensor

import typedtd
from typedtd import FileFormatError, NonTensor, TensorDict, TypedTensorDict, migration
from typedtd._cli import main
from typedtd._io.format import USUAL
from typedtd._io.formats import format_of


class Row(TypedTensorDict):
    n: Annotated[Tensor, torch.int32, "", Ge(0)]


class Dated(Row):
    year: Annotated[Tensor, torch.int16, ""]
    code: NonTensor[str]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, (dict, pa.Table)):
            pq.write_table(pa.table(content), name)
        else:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def column(source, key="n", cls=TensorDict, **options):
    values = cls.load(source, **options)[key]
    return values.tolist() if isinstance(values, Tensor) else list(values)


@pytest.mark.parametrize("root", ["d", "memory://many/d"])
@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl.gz", "json", "csv"])
def test_in_natural_order(suffix, root):
    names = [f"{root}/part-{number}.{suffix}" for number in (1, 2, 10)]
    for at, name in enumerate(names):
        mixed(ids_of(3, start=3 * at)).save(name)
    try:
        for source in (root, f"{root}/", f"{root}/*.{suffix}", f"{root}/**", f"{root}/p*", names):
            assert_rows(Mixed.load(source), ids_of(9))
        assert column(root, "id") == list(range(9))
        assert column(names[::-2], "id", keys=["id"]) == [6, 7, 8, 0, 1, 2]
    finally:
        if "://" in root:
            fsspec.filesystem("memory").rm("many", recursive=True)


def test_record_files():
    for at in range(2):
        mixed(ids_of(3, start=3 * at)).save(f"{at}.safetensors")
    assert_rows(Mixed.load("*.safetensors"), ids_of(6))
    assert column("*.safetensors", "id") == list(range(6))
    mixed(ids_of(3, 2)).save("2.safetensors")
    with refused("2.safetensors", "batch dimensions", error=FileFormatError):
        Mixed.load("*.safetensors")


def test_as_spark_leaves_them():
    litter = {"_SUCCESS": "", "._SUCCESS.crc": "x", "README.md": "#", "_temporary/0/p.json": "x"}
    for folder in "pj":
        put({f"{folder}/{name}": text for name, text in litter.items()})
    required = pa.schema([pa.field("s", pa.string(), False), pa.field("n", pa.int64(), False)])
    put(
        {
            "p/part-00000-c000.snappy.parquet": {"n": pa.nulls(0)},
            "p/part-00001-c000.snappy.parquet": {"n": [1], "s": [None]},
            "p/part-00002-c000.snappy.parquet": pa.table({"s": ["b"], "n": [2]}, required),
            "p/part-00002-c000.snappy.parquet.crc": "x",
            "j/part-00000.json": "",
            "j/part-00001.json": '{"n":1}\n',
            "j/part-00002.json.gz": gzip.compress(b'{"s":"b","n":2}\n'),
            "j/part-00003.json.gz": gzip.compress(b""),
        }
    )
    for source in ("p", "j", "p/*", "j/part-*"):
        assert (column(source), column(source, "s")) == ([1, 2], [None, "b"])


def test_as_hugging_face_leaves_them():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"n": [1, 2, 3]})
    rows.save_to_disk("d", num_shards=2)
    datasets.load_from_disk("d").map(lambda row: {"n": 0})  # which leaves a cache there
    assert column("d") == [1, 2, 3]
    datasets.DatasetDict(train=rows, test=rows).save_to_disk("splits")
    with refused("several splits", error=FileFormatError):
        typedtd.load("splits")


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_hive_folders(library):
    columns = {"n": [0, 1, 2], "year": [999, 2024, 2024], "code": ["a/b c", "007", "1"]}
    if library == "pandas":
        pd.DataFrame(columns).to_parquet("d", partition_cols=["year", "code"])
    else:
        pl.DataFrame(columns).write_parquet("d", partition_by=["year", "code"])
    for source in ("d", "d/**/*.parquet", "d/year=*", sorted(Path("d").rglob("*.parquet"))):
        for cls in (Dated, TensorDict):
            record = cls.load(source)
            order = record["n"].tolist()
            assert sorted(order) == [0, 1, 2]
            assert record["year"].tolist() == [columns["year"][n] for n in order]
            assert list(record["code"]) == [columns["code"][n] for n in order]
    assert column("d", "year", keys=["year"]) == [999, 2024, 2024]
    assert sorted(column("d/year=2024", "code", Dated)) == ["007", "1"]
    assert typedtd.from_parquet("d", columns=["year"])["year"].tolist() == [999, 2024, 2024]
    with refused("year", "unknown key"):
        Row.load("d")


def test_the_values_of_folders():
    put({"d/k=__HIVE_DEFAULT_PARTITION__/a.jsonl": '{"n":1}', "d/k=2/a.jsonl": '{"n":0}'})
    assert column("d", "k") == [2, None]
    put({"e/n=1/a.parquet": {"n": [1, 2]}})
    with refused("a.parquet", "its folder's '1'", "'2' in the file"):
        typedtd.load("e")


def test_a_fault_names_its_file_and_row(capsys):
    put({"d/1.jsonl": '{"n":1}\n{"n":2}\n', "d/2.jsonl": '\n{"n":1}\n{"n":1.5}\n'})
    with refused(f"d{os.sep}2.jsonl: n: ", "(line 3)") as caught:
        Row.load("d")
    assert [(Path(f.file).name, f.rows) for f in caught.value.errors] == [("2.jsonl", (1,))]
    put({f"p/{at}.parquet": {"n": [0, 1, -(at % 2)]} for at in range(30)})
    assert main(["validate", f"{__name__}:Row", "p/*.parquet"]) == 1
    output = capsys.readouterr().out
    assert f"p{os.sep}3.parquet: n: " in output
    assert "in 1 row (2)" in output
    assert "more files" in output


def test_parts_that_differ():
    put({"d/1.parquet": {"n": [1], "v": [[1, 2]]}, "d/2.parquet": {"v": [[3]], "n": [2]}})
    assert [row.tolist() for row in typedtd.load("d")["v"].unbind()] == [[1, 2], [3]]
    put({"e/1.parquet": {"n": [1]}, "e/2.parquet": {"n": pa.array([2], pa.int8())}})
    assert column("e", cls=Row) == [1, 2]
    assert typedtd.load("e")["n"].dtype == torch.int64
    put({"e/3.parquet": {"m": [1]}})
    with refused("3.parquet: n:", "nothing"):
        Row.load("e")


class Doubled(TypedTensorDict, version=2):
    n: Annotated[Tensor, torch.int32, ""]

    @migration(from_version=1)
    @staticmethod
    def _from_one(record):
        return record.update({"n": record["n"] * 2})


def test_each_file_is_migrated_from_its_own_version():
    Row(n=torch.tensor([1], dtype=torch.int32)).save("d/1.parquet")
    Doubled(n=torch.tensor([5], dtype=torch.int32)).save("d/2.parquet")
    assert column("d", cls=Doubled) == column("d", cls=Doubled, keys=["n"]) == [2, 5]
    assert main(["migrate", "d", "out.csv", "--schema", f"{__name__}:Doubled"]) == 0
    assert column("out.csv") == [2, 5]


def test_a_name_stands_for_itself():
    put({"a[1].parquet": {"n": [0]}, "a1.parquet": {"n": [1]}})
    put({"d[1]/a.parquet": {"n": [2]}, "d1/a.parquet": {"n": [3]}})
    assert column("a[1].parquet") == column(["a[1].parquet"]) == [0]
    assert column("a[12].parquet") == [1]
    assert column("d[1]/*.parquet") == column("d[1]") == [2]


def test_nothing_is_passed_over():
    put({"d/1.parquet": {"n": [0]}})
    for source in ("d/*.csv", "none/*.parquet", ["d/1.parquet", "d/2.parquet"]):
        with refused("no data file", error=FileNotFoundError):
            typedtd.load(source)
    with refused("empty", error=ValueError):
        typedtd.load([])
    for name, phrase in [
        ("d/2.csv", "several formats"),
        ("d/model.safetensors", "several formats"),
        ("d/2.parquet", "2.parquet"),
        ("d/2.jsonl.bz2", "may be a part"),
        ("d/_delta_log/0.json", "Delta"),
    ]:
        put({name: ""})
        with refused(phrase, error=FileFormatError):
            typedtd.load("d")
        Path(name).unlink()


def test_only_empty_parts():
    put({"p/1.parquet": {"n": pa.array([], pa.int32())}, "j/1.jsonl": ""})
    for source in "pj":
        assert Row.load(source).batch_size == typedtd.load(source).batch_size == (0,)


def test_links_in_a_circle():
    put({"d/a.parquet": {"n": [0]}})
    Path("d/again").symlink_to(Path("d").absolute())
    assert column("d") == column("d/**/*.parquet") == [0]


def test_functions_of_one_format():
    put({"p/000000_0": {"n": [1]}, "p/_SUCCESS": "", "a.txt": "n\n1\n", "b.txt": "n\n2\n"})
    assert typedtd.from_parquet("p")["n"].tolist() == [1]
    assert Row.from_csv("*.txt").n.tolist() == Row.from_csv(["a.txt", "b.txt"]).n.tolist() == [1, 2]
    with refused("no list or pattern", error=TypeError):
        Row.from_csv("*.txt", nrows=1)


def test_parts_for_other_processes(monkeypatch):
    put({"d/k=1/a.parquet": {"n": pa.nulls(0)}, "d/k=2/a.parquet": {"n": [1, 2]}})
    for size in (1, 1 << 20):
        monkeypatch.setattr("typedtd._io.formats.many.format.PART_BYTES", size)
        chunks = [c for part in format_of("d").split("d", Row, USUAL) for c in part.read()]
        assert [(chunk.origin.position, *chunk.tree._data) for chunk in chunks] == [(1, "n", "k")]


def test_commands(capsys):
    put({"d/k=1/a.jsonl": '{"n":1}\n', "d/k=2/a.jsonl": '{"n":2}\n'})
    for command in ("inspect d", "infer d", "validate d/*/*.jsonl", "diff d d/*/a.jsonl"):
        assert main(command.split()) == 0
    assert "2 jsonl files" in capsys.readouterr().out
    for source in ("d", "d/**/*.jsonl", "d/k=1/a.jsonl d/k=2/a.jsonl"):
        assert main(f"convert {source} out.parquet --force".split()) == 0
        assert (column("out.parquet"), column("out.parquet", "k")) == ([1, 2], [1, 2])
    for source in ("d/*/*.jsonl", "d/k=1/a.jsonl d/k=2/a.jsonl"):
        assert main(f"convert {source} d/k=1/a.jsonl --force".split()) == 2
    assert "never changed" in capsys.readouterr().err


def test_integers_beside_floats():
    put({"d/1.parquet": {"n": [1], "v": [[1, 2]]}, "d/2.parquet": {"n": [0.5], "v": [[0.5]]}})
    assert column("d") == [1, 0.5]
    assert typedtd.load("d")["v"].values().tolist() == [1, 2, 0.5]
    for value in (2**53 + 1, True):
        put({"d/3.parquet": {"n": [value], "v": [[1]]}})
        with refused(".parquet: n:"):
            typedtd.load("d")


@pytest.mark.parametrize("name", ["000000_0", "a.jsonl.bz2"])
def test_a_folder_of_nothing_but_unread_parts(name):
    put({f"d/{name}": "x"})
    with refused(name, "may be a part", error=FileFormatError):
        typedtd.load("d")


def test_one_file_of_lines_called_json():
    put({"a.json.gz": gzip.compress(b'{"n":1}\n{"n":2}\n'), "b.json": '{"n":[1,2]}\n\n'})
    assert column("a.json.gz") == column("a.json.gz", cls=Row) == column("b.json") == [1, 2]


@pytest.mark.parametrize("root", ["runs", "memory://many/runs"])
def test_datasets(root, request):
    if "://" in root:
        request.addfinalizer(lambda: fsspec.filesystem("memory").rm("many", recursive=True))
    names = [f"{root}/{name}" for name in "abc"]
    for name, numbers in zip(names, [[0, 1], [], [2, 3]], strict=True):
        with Row.writer(name) as writer:
            for number in numbers:
                writer.append(Row.parse({"n": [number]}))
                writer.commit()
    typedtd.compact(names[0])  # whose files now hold each row twice
    for source in (root, f"{root}/*", names):
        assert column(source) == column(source, cls=Row, keys=["n"]) == [0, 1, 2, 3]
    parts = format_of(root).split(root, Row, USUAL)
    assert sum(chunk.tree._batch[0] for part in parts for chunk in part.read()) == 4
    for pattern in ("a/*.safetensors", "**/*.safetensors", "*/*"):
        with refused("Name the dataset", error=FileFormatError):
            Row.load(f"{root}/{pattern}")
    with refused("no data file", error=FileNotFoundError):
        Row.load(f"{root}/**/*.json")


def test_options_between_files():
    put({f"{n}.parquet": {"n": [n]} for n in (1, 2)})
    assert main(["convert", "1.parquet", "2.parquet", "--force", "out.csv"]) == 0
    assert main(["convert", "--force", "--", "out.csv", "-out.csv"]) == 0
    assert column("-out.csv") == [1, 2]


@pytest.mark.parametrize("path", ["d", "memory://saved-over/d"])
def test_a_save_over_a_dataset_is_refused(path):
    with Row.writer(path) as writer:
        writer.append(Row.parse({"n": [1]}))
    with refused("it is a dataset", "writer()", error=FileExistsError):
        Row.parse({"n": [2]}).save(path)
    assert column(path) == [1]
