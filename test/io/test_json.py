"""JSON and JSON lines: exact through Arrow and through Python, and clear about what they refuse."""

import dataclasses
import datetime as dt
import json
import math
import subprocess
import sys
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support import assert_rows, ids_of, mixed
from torch import Tensor
from typing_extensions import TypedDict

import typedtd
from typedtd import FileFormatError, MetaData, NonTensor, TypedTensorDict, ValidationError, field
from typedtd._io.formats.json import format as json_format
from typedtd._values import same_value
from typedtd.testing import assert_close

GOLDEN = Path(__file__).parent / "golden"
SUFFIXES = ["jsonl", "json"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["one block", "small blocks"])
def blocks(request, monkeypatch):
    if request.param == "small blocks":
        monkeypatch.setattr(json_format, "CHUNK_BYTES", 16)


def declare(**fields):
    return type("Row", (TypedTensorDict,), {"__annotations__": fields})


def written(text, suffix="jsonl"):
    Path(f"a.{suffix}").write_bytes(text.encode())
    return f"a.{suffix}"


def of_rows(rows, suffix="jsonl"):
    lines = "\n".join(map(json.dumps, rows))
    return written(lines if suffix == "jsonl" else json.dumps(rows, indent=1), suffix)


def listed(value):
    return [row.tolist() if isinstance(row, Tensor) else row for row in value]


def refusal(path, cls=typedtd):
    with pytest.raises((FileFormatError, ValidationError)) as caught:
        cls.load(path)
    return str(caught.value)


class Message(TypedDict):
    role: Literal["user", "model"]
    text: str


# Values stay as they are

COLUMNS = {
    "dates": ["2020-01-01", "2020-01-02T03:04:05"],
    "long beside null": [2**53 + 1, None],
    "long beside a float": [2**53 + 1, 0.5],
    "beyond 64 bits": [2**63, 2**70 + 1, -1],
    "whole beside a fraction": [1, 0.5, 2.0],
    "in a list": [[2**53 + 1, 0.5], [1, 2.5]],
    "mixed": [1, "1", True, None, [1], {"a": 1}],
    "true beside 1": [1, True],
    "null or missing": [[{"a": 1, "b": None}], [{"a": 2}], [{"b": "null"}]],
    "only missing": [[{"a": 1, "b": 2}], [{"a": 2}], [{}]],
    "only null": [[{"a": 1, "b": None}, None], None, [{"a": None, "b": "x:y"}]],
    "colons make up for a key": [[{"a": "::", "b": None}], [{"a": ":"}]],
    "colons in keys": [[{"a:": 1, "b": None}], [{"a:": 2}]],
    "dicts that differ": [{"a": 1}, {"b": None}, {}],
    "nothing but null": [[None, None], [None]],
    "null in every dict": [[{"a": None}, {"a": None}], [{"a": None}]],
    "nulls further in": [[{"a": [None, None], "b": {"c": None}}] * 2, [{"a": [], "b": None}]],
    "empty": [[], [[]], []],
    "empty dicts": [[{}], []],
    "escapes": ['"\\\n\0', "é\u2028😀", "\ud800"],
    "another program's tags": [[{"$date": "2020-01-01"}], [{"$bytes": "AA=="}]],
}


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("values", COLUMNS.values(), ids=COLUMNS)
def test_values_are_exact(values, suffix):
    path = of_rows([{"x": value} for value in values], suffix)
    assert same_value(list(declare(x=NonTensor[Any]).load(path).x), values, exact=True)
    assert listed(typedtd.load(path)["x"]) == values


@pytest.mark.parametrize("odd", [2**53 + 1, 1, None, "a", {"k": 1}], ids=str)
def test_a_row_that_the_sample_misses(odd):
    values = [at + 0.5 for at in range(200)]
    values[101] = odd
    path = of_rows([{"x": value} for value in values])
    assert same_value(list(declare(x=NonTensor[Any]).load(path).x), values, exact=True)


@pytest.mark.usefixtures("blocks")
def test_messages_are_checked_against_their_type():
    cls = declare(x=NonTensor[list[Message]])
    said = {"role": "user", "text": "hi"}
    assert cls.load(of_rows([{"x": [said]}, {"x": []}])).x == [[said], []]
    for wrong in ({"role": "judge"}, {"text": None}, {"text": 1}, {"extra": 1}):
        assert "line" in refusal(of_rows([{"x": [said | wrong]}] * 2), cls)
    for wrong in ([{"role": "user"}], [said, None], None):
        assert "line" in refusal(of_rows([{"x": wrong}, {"x": [said] * bool(wrong)}]), cls)


@pytest.mark.usefixtures("blocks")
def test_only_a_missing_key_takes_the_default():
    class Noted(TypedTensorDict):
        n: Annotated[Tensor, torch.int64, ""]
        note: NonTensor[str | None] = field(default="none")

    for notes in ([{"note": "a"}, {}], [{"note": "a"}, {"note": None}], [{"note": None}, {}]):
        path = of_rows([{"n": 1} | note for note in notes])
        assert Noted.load(path).note == [note.get("note", "none") for note in notes]
    assert "line" in refusal(of_rows([{"x": "a"}, {"x": None}]), declare(x=NonTensor[str]))
    assert "line" in refusal(of_rows([{"x": "a"}, {}]), declare(x=NonTensor[str | None]))


@pytest.mark.parametrize(
    ("dtype", "text"),
    [(torch.float32, "1e39"), (torch.int64, "1.5"), (torch.uint8, "256"), (torch.int32, "1e10")],
)
def test_a_number_that_its_dtype_lacks_is_blamed_on_its_line(dtype, text):
    path = written(f'{{"x": [1]}}\r\n \r\n\r\n{{"x": [{text}]}}\r\n')
    assert "line 4" in refusal(path, declare(x=Annotated[Tensor, dtype, "1"]))


def test_numbers_are_not_narrowed_without_a_class():
    path = of_rows([{"x": 0.1, "n": 2**53 + 1}, {"x": 16777217, "n": 0}])
    assert typedtd.load(path)["x"].tolist() == [0.1, 16777217]
    assert typedtd.load(path)["n"].tolist() == [2**53 + 1, 0]


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize(
    "text",
    [
        '{"x": 1}\r{"x": 2}\r',
        '\ufeff  {"x": 1} \n\t\n{"x": 2.0}',
        '{"X": 1}\n\n{"X":' + " " * 100 + "2}\n",
    ],
)
def test_lines_as_people_save_them(text):
    assert declare(x=Annotated[Tensor, torch.int64, ""]).load(written(text)).x.tolist() == [1, 2]


def test_brackets_in_strings_do_not_split_a_list():
    values = ["}, {", '"}]', "\\", "[" * 500]
    assert typedtd.load(of_rows([{"x": value} for value in values], "json"))["x"] == values


# Refusals

ROW = '{"x": 1}'
FAULTS = [
    ("jsonl", f'{ROW}\n{{"x": 1, "x": 2}}', "line 2 has the key 'x' twice"),
    ("jsonl", '{"x": null, "\\u0078": 2}', "the key 'x' twice"),
    ("jsonl", '{"x": [{"a": 1}]}\n' * 99 + '{"x": [{"a": 1, "a": 1}]}', "line 100 has the key 'a'"),
    ("json", f'[{ROW},\n{{"x": {{"a": 1, "a": 2}}}}]', "line 2 has the key 'a' twice"),
    ("json", '{"x": [1],\n"x": [2]}', "the key 'x' twice"),
    ("json", f"```json\n[{ROW}]\n```", "line 1 is not JSON. It is in a Markdown code fence"),
    ("json", f"Here it is:\n```\n[{ROW}]\n```", "Markdown code fence"),
    ("jsonl", f"```jsonl\n{ROW}\n```", "Markdown code fence"),
    ("json", f"[\n// first\n{ROW}]", "line 2 is not JSON. It has a comment"),
    ("json", '[{"x": 1 /* one */}]', "a comment"),
    ("jsonl", f"{ROW}\n# two\n{ROW}", "line 2 is not JSON. It has a comment"),
    ("jsonl", f"{ROW} // one", "a comment"),
    ("json", f"[{ROW},]", "trailing comma"),
    ("json", '[{"x": [1,]}]', "trailing comma"),
    ("jsonl", '{"x": 1,}', "trailing comma"),
    ("jsonl", f"{ROW},\n{ROW}", "trailing comma"),
    ("json", "[{'x': 1}]", "Python's repr"),
    ("jsonl", '{"x": None}', "Python's repr"),
    ("jsonl", "{\u201cx\u201d: 1}", "curly quotes"),
    ("jsonl", f"{ROW}\n{ROW}{ROW}", "line 2 is not JSON. It has several objects"),
    ("jsonl", '{\n  "x": 1\n}\n{\n  "x": 2\n}', "pretty-printed"),
    ("jsonl", '{"x":\n{"a": 1}}\n' + ROW * 2, "line 1 is not JSON"),
    ("jsonl", f"[\n{ROW}\n]", "belongs in a .json file"),
    ("jsonl", f"[{ROW}]", "belongs in a .json file"),
    ("jsonl", f"null\n{ROW}", "line 1 is None, not an object"),
    ("jsonl", f'{ROW}\n{{"x": ', "line 2 is not JSON. It is cut short"),
    ("jsonl", f"{ROW}\n\ufeff{ROW}", "byte-order mark"),
    ("jsonl", '{"x": "a\tb"}', "Escape it"),
    ("jsonl", f'{ROW}\n{{"x": 1e400}}', "line 2 has the number 1e400"),
    ("jsonl", '{"x": {"$typedtd": {"$bytes": "?"}}}', "on line 1"),
    ("jsonl", "", "it is empty"),
    ("json", "", "it is empty"),
    ("json", f"{ROW} {ROW}", "Put them in a list"),
    ("json", f"[{ROW} {ROW}]", "line 1 is not JSON"),
    ("json", f"[{ROW}, 3]", "row 1 is 3, not an object"),
    ("json", f"[{ROW}] x", "Extra data"),
]


@pytest.mark.parametrize(("suffix", "text", "phrase"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_gets_its_line_and_its_cause(suffix, text, phrase):
    for cls in (typedtd, declare(x=NonTensor[Any])):
        assert phrase in refusal(written(text, suffix), cls)


def test_deep_nesting_is_refused_whatever_the_recursion_limit():
    for at, deep in enumerate(["[" * 10**6 + "]" * 10**6, '{"a":' * 10**5 + "1" + "}" * 10**5]):
        rows = ['{"x": [1]}'] * 100
        rows[1] = f'{{"x": {deep}}}'  # which Arrow meets first, as it is not in the sample
        Path(f"{at}.jsonl").write_text("\n".join(rows))
        Path(f"{at}.json").write_text(deep)
    code = """if True:
        import glob, sys, typedtd
        sys.setrecursionlimit(10**7)
        for path in sorted(glob.glob("*.json*")):
            try:
                typedtd.load(path)
            except typedtd.FileFormatError as error:
                print(error)
    """
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert output.count("nests too deeply") == 4
    assert output.count("line 2") == 2


def test_the_deepest_value_that_is_read_is_written():
    value = json.loads("[" * 127 + '"a"' + "]" * 127)
    cls = declare(x=NonTensor[Any])
    cls.load(of_rows([{"x": value}])).save("b.jsonl")
    assert typedtd.load("b.jsonl")["x"] == [value]
    assert "128 levels" in refusal(of_rows([{"x": [value]}]))
    with pytest.raises(ValidationError, match="128 levels"):
        cls(x=[[value]], batch_size=[1]).save("b.jsonl")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_new_key_in_each_row(suffix):
    assert len(typedtd.load(of_rows([{f"k{n}": n} for n in range(50)], suffix)).keys()) == 50
    rows = [{f"k{n}": n} for n in range(20_000)]
    assert "different keys" in refusal(of_rows(rows, suffix))
    assert "different keys" in refusal(of_rows(rows, suffix), declare(k0=NonTensor[int]))
    wide = {f"k{n}": n for n in range(500)}
    assert "different keys" in refusal(of_rows([wide, *[{}] * 5000], suffix))
    path = of_rows([{"x": row} for row in rows], suffix)
    assert declare(x=NonTensor[dict]).load(path).x == typedtd.load(path)["x"] == rows


# pandas

FRAME = pd.DataFrame({"label": [3, 4, 5], "text": ["a", "b", "c"], "box": [[1, 2]] * 3})
Labelled = declare(
    label=Annotated[Tensor, torch.int64, ""],
    text=NonTensor[str],
    box=Annotated[Tensor, torch.int64, "2"],
)


@pytest.mark.parametrize("orient", [None, "index", "split", "table", "records"])
@pytest.mark.parametrize("cls", [typedtd, Labelled])
@pytest.mark.parametrize("rows", [[2, 0, 1], [2, 0]])
def test_a_frame_gives_its_rows(orient, cls, rows):
    frame = FRAME.iloc[rows]
    frame.to_json("a.json", orient=orient)
    if len(rows) == 2 and (orient == "index" or (orient is None and cls is typedtd)):
        with pytest.raises(typedtd.FileFormatError, match="may be ids"):
            cls.load("a.json")
        return
    assert {key: listed(value) for key, value in cls.load("a.json").items()} == frame.to_dict(
        "list"
    )


def test_a_frame_that_cannot_be_read_says_why():
    FRAME.to_json("a.json", orient="values")
    assert "orient='values'" in refusal("a.json")
    pd.DataFrame(np.eye(2)).to_json("a.json")
    assert "either could be the rows" in refusal("a.json")
    for orient in (None, "index", "split"):
        FRAME.set_axis(list("xyz")).to_json("a.json", orient=orient)
        assert "reset_index()" in refusal("a.json", Labelled)
        FRAME.set_axis([1_700_000_000_000 + n for n in range(3)]).to_json("a.json", orient=orient)
        assert "reset_index()" in refusal("a.json")


def test_nested_objects_are_no_frame():
    path = written('{"a": {"x": [1, 2]}, "b": {"x": [3, 4]}}', "json")
    inner = declare(x=Annotated[Tensor, torch.int64, ""])
    for cls in (typedtd, declare(a=inner, b=inner)):
        assert cls.load(path)["b", "x"].tolist() == [3, 4]
    path = written('{"names_of": {"0": "cat", "1": "dog"}}', "json")
    assert declare(names_of=MetaData[dict[int, str]]).load(path).names_of == {0: "cat", 1: "dog"}


# Writing


def test_floats_have_their_shortest_spellings():
    numbers = torch.tensor([[0.1, 2, -0.0, 1e20, 1e-7, math.nan, math.inf, -math.inf]])
    typedtd.TensorDict({"x": numbers, "y": numbers[:, 0].double()}, [1]).save("a.jsonl")
    assert Path("a.jsonl").read_text() == (
        '{"x":[0.1,2.0,-0.0,1e+20,1e-7,"NaN","Infinity","-Infinity"],"y":0.10000000149011612}\n'
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_what_an_earlier_release_wrote_loads(suffix):
    assert_rows(mixed(ids_of(1)).load(GOLDEN / f"rows-v1.{suffix}"), ids_of(4))
    assert declare(x=NonTensor[bytes]).load(of_rows([{"x": "é"}], suffix)).x == ["é".encode()]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_many_slices(suffix):
    record = typedtd.TensorDict({"x": torch.arange(1_200_000).view(-1, 4)}, [300_000])
    record.save(f"a.{suffix}")
    assert_close(typedtd.load(f"a.{suffix}"), record)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_no_rows(suffix):
    FRAME.to_json("a.json")
    Labelled.load("a.json")[:0].save(f"b.{suffix}")
    assert Labelled.load(f"b.{suffix}").box.shape == (0, 2)
    assert typedtd.load(f"b.{suffix}").batch_size == (0,)


@dataclasses.dataclass
class Photo:
    name: str
    data: bytes


NANOSECOND = np.datetime64("2020-01-01T00:00:00.000000001")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("hint", "values"),
    [
        (bytes, [b"\xff\0", b"text", b""]),
        (bytes | None, [None, b"\xff"]),
        (list[Photo], [[Photo("a", b"\xff")], []]),
        (np.datetime64, [NANOSECOND]),
        (dt.datetime, [pd.Timestamp(NANOSECOND, tz="Europe/Paris")]),
        (Any, [NANOSECOND, np.timedelta64(1, "ns"), dt.datetime(2020, 1, 1), Decimal("1.10")]),
        (Any, [{"$typedtd": 1}, [{"$typedtd": {"$bytes": "AA=="}}], {1: (2, 3)}, "$typedtd"]),
    ],
)
def test_values_that_json_lacks(hint, values, suffix):
    cls = declare(x=NonTensor[hint])
    cls(x=values, batch_size=[len(values)]).save(f"a.{suffix}")
    assert same_value(list(cls.load(f"a.{suffix}").x), values, exact=True)
    if hint not in (list[Photo], dt.datetime):  # which only their class gives back
        assert same_value(list(typedtd.load(f"a.{suffix}")["x"]), values, exact=True)


TEXT = st.text(st.sampled_from('a :,"\\{}[]\n\0é\u2028😀') | st.characters(), max_size=6)
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab:"), inner),
    max_leaves=6,
)
DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.uint64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def any_bits(shape, dtype):
    bits = torch.randint(2 if dtype is torch.bool else 256, (*shape, dtype.itemsize))
    return bits.to(torch.uint8).view(dtype).view(shape)


def as_data(value, dtype):
    """A tensor's rows as lists. Without a class, its numbers are in some wider form."""
    if isinstance(value, (Tensor, int, float)) and not getattr(value, "is_nested", False):
        return torch.as_tensor(value, dtype=dtype).tolist()
    return float(value) if isinstance(value, str) else [as_data(row, dtype) for row in value]


@seed(0)
@settings(max_examples=120)
@given(
    st.lists(
        st.tuples(TEXT, st.binary(max_size=3), DATA, st.integers(0, 3)), min_size=1, max_size=5
    ),
    st.sampled_from(DTYPES),
    st.sampled_from(SUFFIXES),
    st.integers(0, 2**31),
)
def test_whatever_is_saved_loads_back_equal(tmp_path_factory, rows, dtype, suffix, state):
    torch.manual_seed(state)
    text, blob, data, lengths = map(list, zip(*rows, strict=True))
    cls = declare(
        dense=Annotated[Tensor, dtype, "2 2"],
        ragged=Annotated[Tensor, dtype, "~n"],
        text=NonTensor[str],
        blob=NonTensor[bytes],
        anything=NonTensor[Any],
    )
    tensors = {
        "dense": any_bits((len(rows), 2, 2), dtype),
        "ragged": [any_bits((length,), dtype) for length in lengths],
    }
    objects = {"text": text, "blob": blob, "anything": [[value, "a"] for value in data]}
    path = tmp_path_factory.getbasetemp() / f"saved.{suffix}"
    cls(**tensors, **objects).save(path)
    for record in (cls.load(path), typedtd.load(path)):
        for key, saved in tensors.items():
            assert same_value(as_data(record[key], dtype), as_data(saved, dtype))
        for key, saved in objects.items():
            assert same_value(list(record[key]), saved, exact=True)


def test_a_number_beyond_its_dtype_gets_its_line(tmp_path):
    class Counted(TypedTensorDict):
        n: Annotated[Tensor, torch.int64, ""]

    (tmp_path / "a.jsonl").write_text('{"n": 1}\n\n{"n": 1e19}\n')
    with pytest.raises(typedtd.ValidationError, match="line 3"):
        Counted.load(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    "text", ['{"10115": {"n": 1}, "90210": {"n": 2}}', '{"n": {"2020": 1, "2021": 2}}']
)
def test_keys_that_may_be_ids_are_not_thrown_away(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(typedtd.FileFormatError, match="may be ids"):
        typedtd.load(tmp_path / "a.json")


def test_a_class_says_whether_numbered_keys_are_rows(tmp_path):
    class Column(TypedTensorDict):
        n: Annotated[Tensor, torch.int64, ""]

    class Counts(TypedTensorDict):
        n: typedtd.NonTensor[dict[str, int]]

    (tmp_path / "a.json").write_text('{"n": {"10": 5, "20": 7}}')
    assert Column.load(tmp_path / "a.json").n.tolist() == [5, 7]
    assert Counts.load(tmp_path / "a.json").n.item() == {"10": 5, "20": 7}


def test_codes_are_keys_and_no_numbers_of_rows(tmp_path):
    (tmp_path / "a.json").write_text('{"00": {"n": 1}, "01": {"n": 2}}')
    assert list(typedtd.load(tmp_path / "a.json").keys()) == ["00", "01"]


def test_a_short_row_of_a_split_frame(tmp_path):
    (tmp_path / "a.json").write_text('{"columns": ["a", "b"], "data": [[1, 2], [3]]}')
    with pytest.raises(typedtd.FileFormatError, match="row 1 has 1 cell, for 2 columns"):
        typedtd.load(tmp_path / "a.json")


def test_a_long_integer_with_a_point_stays_exact(tmp_path):
    class Counted(TypedTensorDict):
        n: Annotated[Tensor, torch.int64, ""]

    (tmp_path / "a.jsonl").write_text('{"n": 9007199254740993.0}\n{"n": 1.0}\n')
    assert Counted.load(tmp_path / "a.jsonl").n.tolist() == [9007199254740993, 1]
