"""A new format is one class and one row of the table."""

import ast
import gzip
from pathlib import Path

import pytest
import torch
from support import Inner, Mixed, assert_rows, ids_of, mixed, refused

import typedtd
from typedtd._cli import main
from typedtd._io.format import TableFormat
from typedtd._io.formats import FORMATS, FormatRow
from typedtd._io.table import Table, from_rows


class Literals(TableFormat):
    """A compressed file with a Python literal on each line."""

    def read_tables(self, path, spellings, options):
        with gzip.open(path, "rt") as file:
            for line, text in enumerate(file, 1):
                yield Table(from_rows([ast.literal_eval(text)]), 1, [line])

    def write_rows(self, file, records):
        with gzip.open(file, "wt") as text:
            for record in records:
                text.writelines(f"{row!a}\n" for row in record.to_arrow().to_pylist())


@pytest.fixture(autouse=True)
def literals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(FORMATS, "literals", FormatRow(f"{__name__}:Literals", (".rows.gz",)))


@pytest.fixture
def run(capsys):
    return lambda command: (main(command.split()), "".join(capsys.readouterr()))


def test_it_is_saved_and_loaded():
    mixed(ids_of(5)).save("a.rows.gz")
    assert len(gzip.decompress(Path("a.rows.gz").read_bytes()).splitlines()) == 5
    assert_rows(Mixed.load("a.rows.gz"), ids_of(5))
    assert typedtd.load("a.rows.gz").batch_size == (5,)


def test_it_is_validated(run):
    Inner(x=torch.ones(3, 2)).save("a.rows.gz")
    assert run("validate support:Inner a.rows.gz") == (0, "a.rows.gz: ok, a valid Inner (3 rows)\n")
    Path("b.rows.gz").write_bytes(gzip.compress(b"{'x': [1, 2]}\n{'x': [1, 'two']}\n"))
    status, output = run("validate support:Inner b.rows.gz")
    assert status == 1
    assert "line 2" in output


def test_it_is_converted_both_ways(run):
    mixed(ids_of(5)).save("a.parquet")
    assert run("convert a.parquet b.rows.gz --schema support:Mixed")[0] == 0
    assert run("migrate b.rows.gz c.safetensors --schema support:Mixed")[0] == 0
    assert_rows(Mixed.load("c.safetensors"), ids_of(5))


def test_it_is_inspected_inferred_and_compared(run):
    Inner(x=torch.ones(3, 2)).save("a.rows.gz")
    status, output = run("inspect a.rows.gz")
    assert status == 0
    assert all(part in output for part in ("literals", "3 rows", "float64"))
    assert "class Record" in run("infer a.rows.gz")[1]
    assert run("diff support:Inner a.rows.gz")[0] == 0


def test_messages_and_help_list_it(capsys):
    with refused(".rows.gz", error=ValueError):
        Inner(x=torch.ones(3, 2)).save("a.avro")
    with refused("its name says literals", error=ValueError):
        Inner(x=torch.ones(3, 2)).memmap("a.rows.gz")
    with pytest.raises(SystemExit):
        main(["convert", "--help"])
    assert ".rows.gz" in capsys.readouterr().out
