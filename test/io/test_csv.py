"""CSV and TSV: which reading is taken, what cells mean, and that what is saved comes back."""

import csv
import gzip
import io
import math
import random
import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import pytest
import torch
from support import refused
from torch import Tensor

import typedtd
from typedtd import FileFormatError, NonTensor, Rows, TensorDict, TypedTensorDict
from typedtd._io.formats.csv import blocks
from typedtd._io.formats.csv import format as csv_files
from typedtd.testing import assert_close

GOLDEN = Path(__file__).parent / "golden"


class Note(TypedTensorDict):
    text: NonTensor[str]


class Tree(TypedTensorDict):
    name: NonTensor[str]
    height: Annotated[Tensor, torch.float32, ""]


class Count(TypedTensorDict):
    n: Annotated[Tensor, torch.int64, ""]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[1, 1 << 22], ids=["small blocks", "one block"])
def _any_blocks(request, monkeypatch):
    monkeypatch.setattr(csv_files, "CHUNK_BYTES", request.param)


def written(text, name="a.csv"):
    Path(name).write_bytes(text.encode())
    return name


def columns(record):
    return {key: value.tolist() for key, value in record.items()}


@pytest.mark.usefixtures("_any_blocks")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("text\nit rained; we left\nso; there\n", {"text": ["it rained; we left", "so; there"]}),
        ("notes; more\na\nb\n", {"notes; more": ["a", "b"]}),
        ("text,mood\nhi,glad,\nbye,sad,\n", {"text": ["hi", "bye"], "mood": ["glad", "sad"]}),
        ("a|b,c\nx|y,z\n", {"a|b": ["x|y"], "c": ["z"]}),
        ('"a";"b"\n"x";0,5\n', {"a": ["x"], "b": [0.5]}),
        ("a;b;c, kg\nx;y;0,5\n", {"a": ["x"], "b": ["y"], "c, kg": [0.5]}),
        ("Trees;\nname;n\noak;1\n", {"name": ["oak"], "n": [1]}),
        ('"Best" trees\n\nname,n\noak,1\n', {"name": ["oak"], "n": [1]}),
        ("land,2019,2020\nx,1,2\n", {"land": ["x"], "2019": [1], "2020": [2]}),
        ("x\n0,5\nNA\n", {"x": [0.5, math.nan]}),
        ('a, b\n1, "x, y"\n', {"a": [1], "b": ["x, y"]}),
        ('a,b\n5" nail,"x\n""y"\n6",z', {"a": ['5" nail', '6"'], "b": ['x\n"y', "z"]}),
        ("a\nx\n\ufeffy\n", {"a": ["x", "\ufeffy"]}),
        ("logP,n\n0.1,9223372036854775807\n", {"logP": [0.1], "n": [2**63 - 1]}),
        ("n\n9007199254740993\nNA\n0.5\n", {"n": [2**53 + 1, math.nan, 0.5]}),
        ("n\n0x1F\n0x20\n", {"n": ["0x1F", "0x20"]}),
        ("n\n007\n12\n", {"n": ["007", "12"]}),
        ("n\n+1\n2\n", {"n": [1, 2]}),
        ("n\n+4915112345678\n+1\n", {"n": ["+4915112345678", "+1"]}),
        ("text,\nhi,pos\nbye,neg\n", {"text": ["hi", "bye"], "column 2": ["pos", "neg"]}),
        ("text,\na;b,x\nc;d,y\n", {"text": ["a;b", "c;d"], "column 2": ["x", "y"]}),
        (
            "a,b,,\nc,d,e,f\ng,h,i,j\n",
            {"a": ["c", "g"], "b": ["d", "h"], "column 3": ["e", "i"], "column 4": ["f", "j"]},
        ),
        ("Trees,\n,\nname,kind\noak,tall\n", {"name": ["oak"], "kind": ["tall"]}),
        ("a,n\nx,1\ny,2\ntotal,7\n", {"a": ["x", "y", "total"], "n": [1, 2, 7]}),
        ('v\n"[[1, 2], [3, 4]]"\n"[[5,6],[7,8]]"', {"v": [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]}),
    ],
)
def test_without_a_class(text, expected):
    assert repr(columns(typedtd.load(written(text)))) == repr(expected)


@pytest.mark.usefixtures("_any_blocks")
@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("5.5,2.25,oak\n6.5,1,elm\n", "line 1 has numbers, not the names"),
        ("oak;5\nelm;6\n", "line 1 has numbers, not the names"),
        ("oak,2019\nelm,2020\n", "line 1 has numbers, not the names"),
        ("2024-01-01,oak,true\n2024-01-02,elm,false\n", "line 1 has values, not the names"),
        ("a;b|c\n1;2|3\n", "may be split at ';' or at '|'"),
        ("a;b, kg\nx;0,5\n", "may be split at ',' or at ';'"),
        ("a;b\n1;2\n3;4;5\n", "line 3 has 3 cells"),
        ("a,b\nx,y,z\nu,v,w\n", "line 2 has 3 cells"),
        ("text\nhello, world\nso, there\n", "line 2 has 2 cells"),
        ("a,b\nm,kg\n1,2\n", "line 2 has 'm' among the numbers of the column 'a'"),
        ("id,n\n1,5\n2,6\nAll,11\n", "line 4 has 'All' among the numbers"),
        ("a,n\nx,1.5\ny,2\n\nTotal,3.5\n", "line 5 has 'Total', and its 'n' sums up"),
        ("a,n\nx,1\ny,2\nAverage,1.5\n", "line 4 has 'Average'"),
        ("n\n1\n(17.75)\n(1)\n(2)\n", "line 3 has '(17.75)' among the numbers"),
        ("n\n1\n17.75-\n", "line 3 has '17.75-' among the numbers"),
        ("n\n1\n?\n?\n#DIV/0!\n", "line 3 has '?' among the numbers"),
        ('a,b\n1,"x\ny"\n2,"x"y\n', "line 4 has text after the end of a quoted cell"),
        ('a,b\n1,x\n2,"x""\n3,y\n', "line 3 has a quoted cell that never ends"),
        ("who,text\nann,a,b,c\nbob,d,e,f\n", "line 2 has 4 cells"),
        ("text,,\na,b,c\nd,e,f\n", "line 1 may be a title, or a header"),
        ("x\n1,0\n2,1\n5,1\n", "line 2 has '1,0', which may be one number or two cells"),
        ("x\n1,17\n2,5\n3,8\n", "may be one number or two cells"),
        ("a,n\nx,1\ny,2\nTotal,3\nAverage,1.5\n", "line 4 has 'Total'"),
        ("a,n\nx,1\ny,NA\nz,2\nmean,1.5\n", "if it is data move it above them"),
        ("a,n\nx,0.71\ny,0.74\nAverage,0.73\n", "line 4 has 'Average'"),
        ("a,n\nx,1\nSubtotal,1\ny,2\nSubtotal,2\nTotal:,3\n", "line 6 has 'Total:'"),
        ("sep=§\na§b\n", "names the delimiter"),
    ],
)
def test_what_is_unclear_without_a_class(text, phrase):
    with refused(phrase, error=FileFormatError):
        typedtd.load(written(text))


def test_the_plain_reading_wins_with_a_class():
    class Labelled(Note):
        label: NonTensor[str | None] = None

    assert Labelled.load(written("text\ntext;label\na;b\n")).text == ["text;label", "a;b"]
    assert Note.load(written("text\nhello, world\n")).text == ["hello, world"]
    assert Note.load(written("text\t\noak\t\n")).text == ["oak"]


@pytest.mark.usefixtures("_any_blocks")
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_count_quoted_ends_and_blank_rows(end):
    text = 'Trees\nname,height\n"a\n\nb",1\n\n , \n5" c,x\n"d\ne",y,\n'.replace("\n", end)
    with refused("found str 'x' in 2 rows (lines 8, 10)"):
        Tree.load(written(text))


@pytest.mark.parametrize("cell", ["0x1F", "1.5", "(17)", "17-", "9223372036854775808", "1 000"])
def test_what_is_no_integer(cell):
    with refused("n: expected"):
        Count.load(written(f"n\n1\n{cell}\n"))


def test_integers_are_exact_however_they_are_spelled():
    text = "n\n9007199254740993.0\n+9007199254740993\n 1e3\n\N{MINUS SIGN}2\n"
    assert Count.load(written(text)).n.tolist() == [2**53 + 1, 2**53 + 1, 1000, -2]


@pytest.mark.usefixtures("_any_blocks")
def test_cells_are_those_of_pythons_reader():
    class Pair(Note):
        more: NonTensor[str]

    rng = random.Random(0)
    cells = ["a", 'b"', "é ", '""', '"x,\r\n""y"', '"\r"', '"\n,"', ""]
    rows = [f"{rng.choice(cells)},{rng.choice(cells)}{',' * rng.randrange(2)}" for _ in range(90)]
    text = "text,more\n" + "".join(row + rng.choice(["\n", "\r\n", "\r", "\n\n"]) for row in rows)
    parsed = filter(None, csv.reader(io.StringIO(text, newline="")))
    expected = [
        row[:2] for row, line in zip(parsed, ["header", *rows], strict=True) if line.strip(",")
    ]
    record = Pair.load(written(text))
    assert list(map(list, zip(record.text, record.more, strict=True))) == expected[1:]


def test_a_row_has_a_limit(monkeypatch):
    monkeypatch.setattr(csv_files, "CHUNK_BYTES", 16)
    monkeypatch.setattr(blocks, "MAX_ROW_BYTES", 100)
    with refused("line 3 starts a row of over", error=FileFormatError):
        Note.load(written('text\na\n"b\n' + "c\n" * 500))


@pytest.mark.parametrize(
    "options",
    [{}, {"quoting": csv.QUOTE_ALL}, {"quoting": csv.QUOTE_NONNUMERIC, "lineterminator": "\r\n"}],
)
def test_the_apostrophes_of_other_writers_are_text(options):
    texts = ["'90", "'", "''", "'=1,2"]
    pd.DataFrame({"text": texts}).to_csv("a.csv", index=False, **{"lineterminator": "\n"} | options)
    assert Note.load("a.csv").text == typedtd.load("a.csv")["text"].tolist() == texts


def test_apostrophes_that_may_be_marks_are_refused():
    with refused("line 2", "apostrophe may be", "'@ann'"):
        Note.load(written("text\r\n'90\r\n@ann\r\n"))


@pytest.mark.usefixtures("_any_blocks")
@pytest.mark.parametrize("row", ["=1,1", "85,1", "a,1.50", "a,NA", "a,+1"])
def test_what_we_would_not_write_counts_wherever_it_is(row):
    with refused("line 2", "apostrophe may be"):
        Tree.load(written(f"name,height\r\n'90,1\r\nb,2\r\n{row}\r\n"))


@pytest.mark.usefixtures("_any_blocks")
@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("name,height\r\n'90,1\r\n@a,nan\r\n", ["'90", "@a"]),
        ('"name";"height"\r\n"\'90";1\r\n', ["'90"]),
        ('name,height\n"\'=1,2",1\nb,1\n"\'90",1\n', ["=1,2", "b", "90"]),
        ("name,height\na;\u02bc=1,1\n", ["a;\u02bc=1"]),
        ("name,height\r\na;\u02bc=1,1\r\n", ["a;\u02bc=1"]),
        ('name,height\n"a;\u02bc=1",1\n', ["a;=1"]),
        ("name,height\r\n'\u22121,1e-07\r\n'90,NaN\r\n", ["'\u22121", "90"]),
    ],
)
def test_the_whole_file_tells_what_is_a_mark(text, names):
    assert Tree.load(written(text)).name == names


@pytest.mark.parametrize("text", ["NaN", "-Infinity", "\u22121", "\u22121,5", "'\u22121", "a\n=1"])
def test_our_text_comes_back_without_its_class(text):
    TensorDict({text: Rows([text])}, [1]).save("a.csv")
    assert columns(typedtd.load("a.csv")) == {text: [text]}


@pytest.mark.parametrize(
    ("cls", "text"),
    [
        (Note, "sentence\nhello\nText\nworld\n"),
        (Count, "m\n1\nn\n2\n"),
        (Tree, "name,score\noak,1\nname,height\nash,3\n"),
        (Tree, "oak,1\nName?,Height.\nash,3\n"),
        (Tree, "Trees\nname;score\noak;1\nname;height\nash;3\n"),
        (Tree, "name,score\noak,1\nelm,x;name;height\n"),
    ],
)
def test_rows_of_the_table_are_no_title(cls, text):
    with refused("has the names of fields, but line", error=FileFormatError):
        cls.load(written(text))


@pytest.mark.parametrize("title", ["Trees,", "Trees, 2024", "# a,b", "Trees\nof ours\n,"])
def test_a_title_is_skipped_with_a_class(title):
    assert Tree.load(written(f"{title}\nname,height\noak,1\n")).name == ["oak"]
    assert Count.load(written("Counts\nn\n1\n")).n.tolist() == [1]


@pytest.mark.usefixtures("_any_blocks")
@pytest.mark.parametrize(
    "text", ["name;height\n3.1;1.234\n2.0;9\n", 'name,height\n"38,40","1,234"\n"4,2",9\n']
)
def test_text_does_not_settle_the_decimal_mark(text):
    with refused("may mark decimals or thousands"):
        Tree.load(written(text))


@pytest.mark.parametrize(
    "cell", ["1.23457E+15", "1.23456789012346E+018", "1.2345678901234568e+18", f"{2**53}.5"]
)
def test_integers_have_all_their_digits(cell):
    class Id(TypedTensorDict):
        n: NonTensor[int | None]

    for cls in (Count, Id):
        with refused("an integer with all its digits"):
            cls.load(written(f"n\n{cell}\n"))
        exact = cls.load(written("n\n9.007199254740993e15\n1.5e12\n3.0\n")).n.tolist()
        assert exact == [2**53 + 1, 15 * 10**11, 3]


@pytest.mark.usefixtures("_any_blocks")
@pytest.mark.parametrize(
    "rows",
    [
        ["a,1", "b,1", "mean,1"],
        ["a,0.0", "b,0.0", "sum,0.1"],
        ["a,1", "b,2", "Total Recall,3"],
        ["max,0.71", "cls,0.74", "mean,0.73"],
        ["a,0.5", "b,2", "mean,1"],
        ["Total,3", "a,1", "b,2"],
    ],
)
def test_rows_that_are_no_totals(rows):
    assert len(Tree.load(written("\n".join(["name,height", *rows])))) == 3


@pytest.mark.usefixtures("_any_blocks")
def test_quoted_blanks_are_data():
    class Pair(Note):
        more: NonTensor[str]

    assert Pair.load(written('text,more\na,b\n"",""\n,\n""\n')).text == ["a", ""]
    assert Note.load(written('text\na\n" "\n \n')).text == ["a", " "]


def test_errors_name_their_causes():
    Path("a.csv").write_bytes(gzip.compress(b"n\n1\n"))
    with refused("compressed with gzip", error=FileFormatError):
        typedtd.load("a.csv")
    with refused("looks like an index", "index=False"):
        Count.load(written(",n\n0,5\n"))
    with refused("'1,234.5'", "'bad'", "line 3"):
        Tree.load(written('name,height\na,bad\nb,\nc,"1,234.5"\n'))


def test_marks_survive_a_change_of_line_ends():
    Note(text=["90", "'", "a;=1"], batch_size=[3]).save("a.csv")
    assert Note.load(written(Path("a.csv").read_text())).text == ["90", "'", "a;=1"]


@pytest.mark.parametrize("name", ["table-v1.csv", "table-v2.csv"])
def test_saved_files_keep_opening(name):
    texts = ["90", "'90", "'", "", "''", "=1+1", "a;=1+1;", "';'=", "it rained; we left"]
    texts += ['a,"b"\r\nc', "TRUE", "'tis", "1-Mar", "total"]
    assert columns(typedtd.load(GOLDEN / name)) == {
        "logP": [at / 4 for at in range(14)],
        "id": [2**62 + at for at in range(14)],
        "v": [[2 * at, 2 * at + 1] for at in range(14)],
        "text": texts,
    }


@pytest.mark.parametrize("text", ["SEPT2", "1-Mar", "May 2024", "5 PM", "5 €", "1e5", " NA"])
def test_dates_and_amounts_stay_text(text):
    Note(text=[text, "May"], batch_size=[2]).save("a.csv")
    assert pd.read_csv("a.csv").text.tolist() == [f"'{text}", "May"]


PIECES = [*"''=+-@;,|\t\n\r\"\" 10.e[]{}aé\ufeff\u02bc\x85", "NA", "true", "sep=", "Total", "Mar"]


def awkward(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(5)))


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_no_delimiter_exposes_a_formula(name):
    rng = random.Random(0)
    texts = ["a;=1+1;", "a\n=1", 'a\t "@b', *[awkward(rng) + awkward(rng) for _ in range(500)]]
    lists = Rows([["a", text] for text in texts])
    TensorDict({"a": Rows(texts), "b;=c": Rows(texts), "=d": lists}, [len(texts)]).save(name)
    for delimiter in ",;\t|":
        with Path(name).open(encoding="utf-8", newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if re.match(r"\s*[=+@-]", cell)]


def numbers(rng, count, dtype, shape=()):
    """Any bits at all, and some round numbers."""
    size = count * math.prod(shape)
    bits = torch.tensor(list(rng.randbytes(size * dtype.itemsize)), dtype=torch.uint8).view(dtype)
    return (bits if rng.random() < 0.7 else torch.arange(size).to(dtype)).view(count, *shape)


def any_column(rng, count):
    """An annotation, and a value for it."""
    dtype = rng.choice([torch.int64, torch.uint64, torch.float64])
    shape = rng.choice([(), (), (1,), (3,), (2, 2)])
    if rng.random() < 0.3:
        spelled = " ".join(map(str, shape))
        return Annotated[Tensor, dtype, spelled], numbers(rng, count, dtype, shape)
    hint, make = rng.choice(
        [
            *[(str, lambda: awkward(rng))] * 4,
            (int, lambda: rng.choice([-1, 2**53 + 1, 10**18 + 1, 2**70])),
            (float, lambda: rng.choice([0.1, 1.234, 1.0, -0.0, 1e300, math.inf, math.nan])),
            (bool, lambda: rng.random() < 0.5),
            (bytes, lambda: rng.choice([b"", b"=1", rng.randbytes(3)])),
            (list[str], lambda: [awkward(rng), "a"]),
            (Any, lambda: np.datetime64(rng.randrange(10**15) * 1000 + 1, "ns")),
        ]
    )
    if hint is not Any and rng.random() < 0.4:
        return NonTensor[hint | None], Rows([rng.choice([None, make()]) for _ in range(count)])
    return NonTensor[hint], Rows([make() for _ in range(count)])


@pytest.mark.parametrize("seed", range(60))
def test_what_is_saved_comes_back(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(csv_files, "CHUNK_BYTES", rng.choice([8, 1 << 22]))
    count, path = rng.choice([1, 2, 9]), rng.choice(["a.csv", "a.tsv", "a.csv.gz"])
    names = sorted({awkward(rng).replace(".", "") or "logP" for _ in range(rng.choice([1, 2, 4]))})
    made = [any_column(rng, count) for _ in names]
    if len(made) > 1:  # so that no row is all None
        made[0] = NonTensor[str], Rows([awkward(rng) for _ in range(count)])
    body = {"__annotations__": {f"f{at}": hint for at, (hint, _) in enumerate(made)}}
    body |= {f"f{at}": typedtd.field(key=name) for at, name in enumerate(names)}
    cls = type(TypedTensorDict)("Saved", (TypedTensorDict,), body)
    record = cls(**{f"f{at}": value for at, (_, value) in enumerate(made)}, batch_size=[count])
    record.save(path)
    assert repr(columns(cls.load(path))) == repr(columns(record))
    assert repr(columns(typedtd.load(path))) == repr(columns(record))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8])
def test_narrow_numbers_come_back_with_their_class(dtype):
    class Narrow(TypedTensorDict):
        x: Annotated[Tensor, dtype, ""]
        ragged: Annotated[Tensor, dtype, "~length 2"]

    rng = random.Random(0)
    rows = [numbers(rng, 3, dtype, (2,))[: at % 4].tolist() for at in range(200)]
    record = Narrow.parse({"x": numbers(rng, 200, dtype), "ragged": rows})
    record.save("a.csv")
    assert_close(Narrow.load("a.csv"), record, rtol=0, atol=0, equal_nan=True)


def test_many_columns_and_many_apostrophes():
    wide = TensorDict({f"c{at}": torch.tensor([at]) for at in range(1000)}, [1])
    wide["text"] = Rows(["'" * 100_000 + "x"])
    wide.save("a.csv")
    assert columns(typedtd.load("a.csv")) == columns(wide)


def test_a_row_called_total_that_version_0_1_wrote_is_data(tmp_path):
    class Counted(TypedTensorDict):
        name: NonTensor[str]
        n: Annotated[Tensor, torch.int64, ""]

    (tmp_path / "a.csv").write_bytes(b"name,n\r\na,1\r\nb,2\r\ntotal,3\r\n")
    assert Counted.load(tmp_path / "a.csv").n.tolist() == [1, 2, 3]
    (tmp_path / "a.csv").write_bytes(b"name,n\na,1\nb,2\ntotal,3\n")
    with pytest.raises(typedtd.FileFormatError, match="sums up"):
        Counted.load(tmp_path / "a.csv")
