"""`load` verifies, and gives a record that no later change to the file can touch."""

import contextlib
import gc
import io
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from harm import flip
from support import Inner, Mixed, assert_rows, ids_of, mixed, refused

import typedtd
from typedtd import FileFormatError, TensorDict
from typedtd._cli import main


def dataset(record, path):
    with TensorDict.writer(path) as writer:
        writer.append(record)


WRITERS = {
    "r.safetensors": TensorDict.save,
    "rows.safetensors": lambda record, path: record.save(path, layout="rows"),
    "plain.safetensors": lambda record, path: safetensors.torch.save_file(record.to_dict(), path),
    "r.npz": TensorDict.save,
    "r.pt": lambda record, path: torch.save(record.to_dict(), path),
    "r.arrow": TensorDict.save,
    "r.parquet": TensorDict.save,
    "directory": lambda record, path: record.save(path, format="tensordict"),
    "dataset": dataset,
}
CHECKSUMMED = ["r.safetensors", "rows.safetensors", "r.pt", "r.parquet", "dataset"]


def largest(path):
    return max([path, *path.rglob("*")], key=lambda found: found.is_file() * found.stat().st_size)


def damaged(tmp_path, name):
    record = TensorDict(x=torch.arange(1000.0).view(-1, 2), batch_size=[500])
    WRITERS[name](record, path := tmp_path / name)
    flip(largest(path), largest(path).read_bytes().index(np.float32(777).tobytes()))
    return path


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("name", WRITERS)
def test_a_later_change_to_the_file(tmp_path, name, verify):
    width = 1 if name in ("r.arrow", "r.parquet") else 64
    record = TensorDict(x=torch.rand(20_000, width), batch_size=[20_000])
    WRITERS[name](record, tmp_path / name)
    loaded, file = typedtd.load(tmp_path / name, verify=verify), largest(tmp_path / name)
    file.write_bytes(bytes(file.stat().st_size))
    assert loaded["x"].equal(record["x"])
    os.truncate(file, 0)
    assert loaded["x"].equal(record["x"])


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs a list of maps")
@pytest.mark.parametrize("name", ["r.safetensors", "plain.safetensors", "directory"])
def test_mmap_maps(tmp_path, name):
    WRITERS[name](record := TensorDict(x=torch.rand(50_000)), tmp_path / name)
    for mmap in (False, True):
        loaded = typedtd.load(tmp_path / name, mmap=mmap)
        assert loaded["x"].equal(record["x"])
        assert (str(tmp_path) in Path("/proc/self/maps").read_text()) == mmap


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("name", CHECKSUMMED)
def test_damage_is_refused_and_cannot_be_saved(tmp_path, name, mmap):
    path, out = damaged(tmp_path, name), tmp_path / "out"
    with refused(name, error=FileFormatError):
        Inner.load(path, mmap=mmap)
    assert main(["validate", str(path)]) == main(["convert", str(path), f"{out}.npz"]) == 1
    record = Inner.load(path, mmap=mmap, verify=False)
    assert (record.x.flatten() != torch.arange(1000.0)).sum() == 1
    for store in (
        lambda: record.save(out),
        lambda: record[1:].save(out, layout="rows"),
        lambda: record.save(f"{out}.npz"),
        lambda: record.save(out, format="tensordict"),
        lambda: record.memmap(out),
        lambda: record.to_h5(out),
        lambda: dataset(record, tmp_path / "rows"),
        lambda: pickle.dumps(record),
        lambda: torch.save({"nested": record[1:]}, io.BytesIO()),
        lambda: record.to_store("never", f"unix://{tmp_path}/socket"),
    ):
        with refused(name, "clone()", error=FileFormatError):
            store()
        gc.collect()  # the error's frames held the storage, which must stay marked
    assert not list(tmp_path.glob("out*"))
    record.clone().save(out)
    assert Inner.load(out).x.equal(record.x)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_sound_file_that_was_not_verified_can_be_saved(tmp_path, mmap):
    mixed(ids_of(3)).save(path := tmp_path / "r")
    record = Mixed.load(path, mmap=mmap, verify=False)
    record.save(path).save(path)
    assert_rows(Mixed.load(path), ids_of(3))


def test_a_mapped_file_that_has_changed_cannot_be_saved(tmp_path):
    Inner.zeros([9]).save(path := tmp_path / "r")
    os.utime(path, (0, 0))
    record = Inner.load(path, mmap=True)
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END), file.write(b"\1")
    with refused("changed since it was mapped", error=FileFormatError):
        record.save(tmp_path / "out")


@pytest.mark.parametrize("name", ["r.npz", "r.pt"])
def test_no_flipped_bit_changes_what_an_archive_gives(tmp_path, name):
    record = TensorDict(a=torch.arange(3), b=torch.ones(3), batch_size=[3])
    WRITERS[name](record, path := tmp_path / name)
    random = np.random.default_rng(0)
    for at in random.permutation(path.stat().st_size)[:500].tolist():
        flip(path, at, bit := int(random.integers(8)))
        with contextlib.suppress(FileFormatError):
            typedtd.assert_close(typedtd.load(path), record)
        flip(path, at, bit)


def test_a_flipped_bit_in_the_numbers_of_an_hdf5_file(tmp_path):
    TensorDict(x=torch.arange(1000.0)).to_h5(path := tmp_path / "r.h5")
    flip(path, path.read_bytes().index(np.float32(777).tobytes()))
    with refused("r.h5", error=FileFormatError):
        TensorDict.from_h5(path)


@pytest.mark.skipif(not hasattr(os, "sysconf"), reason="the system does not tell its memory")
def test_a_file_that_is_larger_than_memory(tmp_path, monkeypatch):
    record = Inner.rand([1000]).save(path := tmp_path / "r")
    monkeypatch.setattr(os, "sysconf", lambda name: 64)
    with refused("mmap=True", error=MemoryError):
        Inner.load(path)
    assert Inner.load(path, mmap=True).x.equal(record.x)
    assert main(["validate", "support:Inner", str(path)]) == 0


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"x": 1}\n{"x": 1, "x": 2}\n'),
        ("a.jsonl", '{"x": {"y": 1, "\\u0079": 2}}\n'),
        ("a.json", '{"x": [1],\n"x": [2]}'),
        ("a.json", '[{"x": 1, "x" : 1}]'),
        ("a.csv", 'n,x\n1,"{""y"": 1, ""y"": 2}"\n'),
    ],
)
def test_a_repeated_key_is_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with refused("the key", "twice", error=(FileFormatError, typedtd.ValidationError)):
        typedtd.load(tmp_path / name)
