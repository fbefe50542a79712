"""A file holds what its name says, and a URL is not taken for a folder."""

from pathlib import Path

import pytest
import torch
from support import Inner, refused

import typedtd

RECORD = Inner(x=torch.ones(3, 2))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written():
    return list(Path().iterdir())


@pytest.mark.parametrize(
    "name",
    "r.nc r.NPY r.pkl a.pt a.pth a.jsonl.xz a.safetensors.gz a.csv.part a.avro a.tar.xz".split(),  # noqa: SIM905
)
def test_the_name_of_a_format_that_is_not_written(name):
    for write in (RECORD.save, RECORD.memmap):
        with refused(name, "does not write this format", error=ValueError):
            write(name)
    assert not written()


def test_other_writers_keep_to_their_own_names():
    for write in (RECORD.memmap, RECORD.memmap_like, RECORD.to_h5):
        with refused("its name says csv", error=ValueError):
            write("a.csv")
    assert not written()


@pytest.mark.parametrize(
    "name", ["r", "step.100", "lr0.01", "r.safetensors.tmp", "a.csv.safetensors"]
)
def test_names_of_record_files(name):
    RECORD.save(name)
    assert typedtd.load(name)["x"].equal(RECORD.x)


@pytest.mark.parametrize("name", ["a.pt", "a.jsonl.zst", "a.csv"])
def test_a_record_file_loads_under_any_name(name):
    RECORD.save("r")
    Path("r").rename(name)
    assert Inner.load(name).x.equal(RECORD.x)
    with Inner.load_memmap(name) as mapped:
        assert mapped.x.equal(RECORD.x)


def test_a_url_that_pathlib_has_damaged():
    for use in (RECORD.save, RECORD.memmap, RECORD.to_h5, Inner.writer, Inner.load):
        with refused("is a URL", "as a string", error=ValueError):
            use(Path("memory://b/k"))
    assert not written()
