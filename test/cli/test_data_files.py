"""Every format, and files as people really save them."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from annotated_types import Ge
from support import Inner, Mixed, assert_rows, ids_of, listed, mixed, refused
from torch import Tensor

import typedtd
from schemas.rl import EnvInfo, Step
from typedtd import FileFormatError, NonTensor, TypedTensorDict, fill
from typedtd._io.formats import arrow as arrow_files
from typedtd._io.formats.csv import format as csv_files
from typedtd._io.formats.json import format as json_files
from typedtd.testing import assert_close

ROW_FORMATS = ["json", "jsonl", "csv", "tsv", "parquet", "arrow"]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(csv_files, "CHUNK_BYTES", 1)
    monkeypatch.setattr(json_files, "CHUNK_ROWS", 2)
    monkeypatch.setattr(json_files, "CHUNK_BYTES", 4)
    monkeypatch.setattr(arrow_files, "CHUNK_BYTES", 600)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("suffix", [*ROW_FORMATS, "pt"])
def test_every_kind_of_field_there_and_back(run, suffix):
    mixed(ids_of(7)).save("a.safetensors")
    assert run("convert", "a.safetensors", f"b.{suffix}")[0] == 0
    assert_rows(Mixed.load(f"b.{suffix}"), ids_of(7))
    assert run("convert", f"b.{suffix}", "c.safetensors", "--schema", "support:Mixed")[0] == 0
    assert_rows(Mixed.load("c.safetensors", verify=True), ids_of(7))
    assert run("infer", f"b.{suffix}", "-o", "made.py")[0] == 0
    assert run("validate", "made.py:Record", f"b.{suffix}")[0] == 0


@pytest.mark.parametrize("suffix", [*ROW_FORMATS, "pt"])
def test_awkward_values_there_and_back(run, suffix):
    notes = ["=1+1", "", "007", "'q", 'a,"b"\r\n;\t', "TRUE", "é[", " x "]
    steps = Step.rand(
        [8], dims={"features": 2, "next": {"features": 1}}, env=EnvInfo("-e", 2), note=notes
    )
    steps.logp = torch.tensor([math.nan, math.inf, -math.inf, 1e-45, 3e38, 0.1, -0.0, 1.234])
    steps.action[0] = 2**63 - 1
    steps.save("a.safetensors")
    assert run("convert", "a.safetensors", f"b.{suffix}")[0] == 0
    assert_close(Step.load(f"b.{suffix}"), steps, rtol=0, atol=0, equal_nan=True)


class Row(TypedTensorDict):
    step_count: Annotated[Tensor, torch.int64, "", Ge(0)]
    reward: Annotated[Tensor, torch.float32, ""]
    done: Annotated[Tensor, torch.bool, ""]
    note: NonTensor[str]


CLEAN = "step_count,reward,done,note\n1,0.5,true,é\n2,nan,false,b c\n3,1.125,false,c\n"
EXPECTED = Row(
    step_count=torch.tensor([1, 2, 3]),
    reward=torch.tensor([0.5, math.nan, 1.125]),
    done=torch.tensor([True, False, False]),
    note=["é", "b c", "c"],
)
SAVED = {
    "clean": CLEAN.encode(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "blank lines": ("\n" + CLEAN.replace("\n", "\n\n,,,\n")).encode(),
    "semicolons": CLEAN.replace(",", ";").replace(".", ",").encode(),
    "sep line": ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
    "title": ("Results, run 4\nExported today,,,\n\n" + CLEAN).encode(),
    "names": CLEAN.replace("step_count,reward", " Step Count , REWARD").encode(),
    "spaces": CLEAN.replace(",", ", ").encode(),
    "1.0": CLEAN.replace("1,0.5", "1.0,0.5").encode(),
    "TRUE": CLEAN.replace("true", "TRUE").replace("false", "False").encode(),
    "#N/A": CLEAN.replace("nan", "#N/A").encode(),
    "trailing separator": CLEAN.replace("\n", ",\n").encode(),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_csv_as_it_is_saved(tmp_path, content):
    (tmp_path / "a.CSV").write_bytes(content)
    assert_close(Row.load(tmp_path / "a.CSV"), EXPECTED, equal_nan=True)
    names = ["Step Count", "REWARD"] if content is SAVED["names"] else ["step_count", "reward"]
    assert list(typedtd.load(tmp_path / "a.CSV").keys()) == [*names, "done", "note"]


def test_json_lines_as_they_are_saved(tmp_path):
    rows = [
        {
            "Step Count": float(r.step_count),
            "reward": float(r.reward),
            "done": bool(r.done),
            "note": str(r.note),
        }
        for r in EXPECTED
    ]
    (tmp_path / "a.jsonl").write_bytes("\r\n\r\n".join(map(json.dumps, rows)).encode("utf-16"))
    assert_close(Row.load(tmp_path / "a.jsonl"), EXPECTED, equal_nan=True)
    (tmp_path / "b.jsonl").write_text(f'{{"n": {2**70 + 1}}}')
    assert typedtd.load(tmp_path / "b.jsonl")["n"] == [2**70 + 1]


def test_a_vector_in_numbered_columns(tmp_path):
    (tmp_path / "a.csv").write_text("x_1,x_0\n2,1\n4,3\n")
    assert Inner.load(tmp_path / "a.csv").x.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        (
            "a.csv",
            CLEAN.replace(",", ";").replace("0.5", "1").encode(),
            "'1.125' in 1 row (line 4). Its '.' may mark",
        ),
        ("a.csv", CLEAN.replace("1.125", '"1,125"').encode(), "decimals or thousands"),
        ("a.csv", CLEAN.encode("cp1252"), "line 2 is not UTF-8"),
        ("a.csv", CLEAN.encode("cp1252"), "legacy code page"),
        ("a.csv", CLEAN.encode("utf-16-be"), "UTF-16 without a byte-order mark"),
        ("a.jsonl", '{"a": 1}\n'.encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("a.csv", CLEAN.encode("utf-32"), "UTF-32"),
        ("a.json", "\ufeff[]".encode("utf-32-be"), "UTF-32"),
        ("a.csv", CLEAN.replace("0.5", "0,5").encode(), "line 2 has 5 cells"),
        (
            "a.csv",
            CLEAN.replace("0.5", "").encode(),
            "reward: expected a value in every row, found nothing in 1 row (line 2)",
        ),
        ("a.csv", CLEAN.replace("b c", '"b c').encode(), "check its quotes"),
        ("a.csv", CLEAN.replace("done", "Reward").encode(), "two whose names"),
        ("a.csv", CLEAN.replace("reward", "rewrd").encode(), "Did you mean 'reward'"),
        ("a.csv", b"", "it is empty"),
        ("a.csv", b"1,2\n3,4\n", "line 1 has numbers, not the names"),
        ("a.csv", CLEAN.replace("3,1", "1.23457E+15,1").encode(), "A spreadsheet has rounded it"),
        ("a.csv", CLEAN.replace("0.5", "1e400").encode(), "that float64 can hold"),
        ("a.jsonl", b'{"a": 1}\n{"a": \n', "line 2 is not JSON"),
        ("a.csv", CLEAN.replace("0.5", '"1,234.5"').encode(), "without thousands separators"),
        ("a.jsonl", b"", "it is empty"),
        ("a.jsonl", b"[1]", "not an object"),
        ("a.json", b'{"a": 1} {"a": 2}', "Put them in a list"),
        ("a.json", b"[" * 10**5, "nests too deeply"),
        ("a.parquet", b"junk", "pyarrow cannot read"),
        ("a.npz", b"junk", "not a zip archive"),
        ("a.pt", b"junk", "not a readable .pt"),
    ],
)
def test_what_is_unclear_names_its_cause(run, name, content, phrase):
    Path(name).write_bytes(content)
    status, output = run("validate", f"{__name__}:Row", name)
    assert (status, phrase in output) == (1, True), output


@pytest.mark.usefixtures("small_chunks")
def test_a_report_counts_across_chunks(run):
    Path("a.csv").write_text("title\nstep_count,reward,done,note\n" + "-1,x,true,\n\n1,1,2,\n" * 7)
    assert run("validate", f"{__name__}:Row", "a.csv")[1].splitlines() == [
        "a.csv: 3 problems in Row",
        "  step_count: expected values >= 0, found -1 in 7 rows (lines 3, 6, 9, 12, 15, ...)",
        "  reward: expected numbers in a regular shape, found str 'x' "
        "in 7 rows (lines 3, 6, 9, 12, 15, ...)",
        "  done: expected values that bool can hold, found 2 "
        "in 7 rows (lines 5, 8, 11, 14, 17, ...)",
    ]
    assert run("convert", "a.csv", "b.jsonl", "--schema", f"{__name__}:Row")[0] == 1
    assert [path.name for path in Path().iterdir()] == ["a.csv"]


@pytest.mark.usefixtures("small_chunks")
def test_chunks_must_agree(run):
    rows = [{"ids": [1], "prompt": "", "tokenizer": name} for name in "aabb"]
    Path("a.json").write_text(json.dumps(rows))
    assert (
        "tokenizer: expected 'a' as in the first rows"
        in run("validate", "schemas.tokens:TokenBatch", "a.json")[1]
    )


def test_files_that_other_libraries_wrote(run):
    columns = EXPECTED.to_dict()
    arrays = {
        key: np.array(value if key == "note" else value.numpy()) for key, value in columns.items()
    }
    np.savez_compressed("a.npz", **arrays)
    torch.save(columns, "a.pt")
    torch.save(EXPECTED, "record.pt")
    pa.parquet.write_table(
        pa.table(arrays | {"reward": arrays["reward"].astype(float)}), "a.parquet"
    )
    Path("a.json").write_text(json.dumps({key: array.tolist() for key, array in arrays.items()}))
    assert run("convert", "a.pt", "b.npz")[0] == 0
    for name in ("a.npz", "a.pt", "record.pt", "a.parquet", "a.json", "b.npz"):
        assert_close(Row.load(name), EXPECTED, equal_nan=True)
    assert listed(typedtd.load("a.npz")["step_count"]) == listed(EXPECTED.step_count)
    np.savez("wide.npz", **arrays | {"reward": arrays["reward"].astype(float)})
    with refused("reward: expected float32, found float64"):
        Row.load("wide.npz")


def test_pickled_code_is_never_loaded(tmp_path):
    torch.save({"a": Path("b")}, tmp_path / "a.pt")
    np.savez(tmp_path / "a.npz", a=np.array([{}]))
    for name, phrase in (("a.pt", "only weights"), ("a.npz", "pickled objects")):
        with refused(phrase, error=FileFormatError):
            typedtd.load(tmp_path / name)


def test_what_a_format_cannot_hold_is_refused(run):
    mixed(ids_of(3)).save("a.safetensors")
    status, output = run("convert", "a.safetensors", "b.npz")
    assert (status, "tokens: " in output, Path("b.npz").exists()) == (1, True, False)


class Reward(TypedTensorDict):
    reward: Annotated[Tensor, torch.float32, ""]


class Weighted(Reward):
    weight: Annotated[Tensor, torch.float32, ""] = fill(1.0)


class Loose(TypedTensorDict):
    value: NonTensor[Any]


def written(name, text):
    Path(name).write_text(text)
    return name


def columns(path):
    return {key: value.tolist() for key, value in typedtd.load(path).items()}


@pytest.mark.usefixtures("run", "small_chunks")
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", ",a\n0,1\n1,2\n", {"column 1": [0, 1], "a": [1, 2]}),
        ("a.csv", "x\n0,5\n1,5\n", {"x": [0.5, 1.5]}),
        ("a.csv", "0,1\n5,6\n", {"0": [5], "1": [6]}),
        ("a.csv", "Title\nland,2019,2020\nx,1,2\n", {"land": ["x"], "2019": [1], "2020": [2]}),
        ("a.csv", "x\n1.50\n2\nq\nr\ns\n", {"x": ["1.50", "2", "q", "r", "s"]}),
        ("a.csv", "x\n16777217\n1\n0.5\n", {"x": [16777217, 1, 0.5]}),
        ("a.csv", "x;y\n1,125;1\n1,250;1\n0,5;1\n", {"x": [1.125, 1.25, 0.5], "y": [1, 1, 1]}),
        ("a.csv", "x,y\n1,1\n2,1\n,1\n", {"x": [1, 2, None], "y": [1, 1, 1]}),
        ("a.csv", "x,y\n", {"x": [], "y": []}),
        ("a.jsonl", '{"x": 1}\n{"x": 2, "userId": 3}', {"x": [1, 2], "userId": [None, 3]}),
        ("a.jsonl", '{"x": null, "y": {}}', {"x": [None], "y": [{}]}),
        ("a.jsonl", '{"x": "Infinity"}\n{"x": 0.5}', {"x": [math.inf, 0.5]}),
        ("a.json", '{"x": [1], "names": ["a"]}', {"x": [1], "names": ["a"]}),
        ("a.json", '{"x": [1, 2], "batch_size": [8, 4]}', {"x": [1, 2], "batch_size": [8, 4]}),
    ],
)
def test_without_a_class_nothing_is_lost(name, text, expected):
    assert columns(written(name, text)) == expected


@pytest.mark.usefixtures("run", "small_chunks")
@pytest.mark.parametrize(
    ("cls", "text", "phrase"),
    [
        (Reward, ",reward\n0,1\n1,2\n", "column 1"),
        (Reward, 'reward\n1\n""\n3\n', "nothing in 1 row (line 3)"),
        (Weighted, "reward,weight\n1,\n1,\n1,2\n", "none in the first rows"),
        (Weighted, "reward,weight\n1,2\n1,2\n1,\n", "none in the rows from 2 on"),
        (Weighted, "reward\tweight\n1.234\t1\n1.234\t1\n0,5\t1\n", "decimals or thousands"),
        (Inner, "x_0,x[0],x_1\n1,2,3\n", "two whose names"),
    ],
)
def test_what_would_be_misread_is_refused(cls, text, phrase):
    with refused(phrase):
        cls.load(written("a.csv", text))


def test_a_row_of_data_is_not_taken_for_the_header(run):
    assert "line 2 has 3 cells" in run("infer", written("a.csv", "a,b\n1,x,3\n4,y,6\n"))[1]


@pytest.mark.parametrize("suffix", ROW_FORMATS)
def test_any_value_there_and_back(run, suffix):
    values = [1, "1", None, "", "007", True, "null", [1], "[1]"]
    Loose(value=values, batch_size=[len(values)]).save("a.safetensors")
    assert run("convert", "a.safetensors", f"b.{suffix}")[0] == 0
    assert repr(Loose.load(f"b.{suffix}").value.tolist()) == repr(values)


def test_rows_that_a_format_would_lose_are_refused(run):
    written("a.jsonl", f'{{"a": {2**70}, "b": "x"}}\n{{"a": null, "b": null}}')
    for name, phrase in (("b.csv", "blank line"), ("b.parquet", "int64 can hold")):
        status, output = run("convert", "a.jsonl", name)
        assert (status, phrase in output) == (1, True)
