"""Archives, and the other single files of tensordict, against the real package both ways."""

import gc
import os
import shutil
import signal
import sys
import zipfile

import pytest
import tensordict
import torch
from harm import flip, in_a_fork
from hypothesis import given
from hypothesis import strategies as st
from support import Inner, assert_rows, ids_of, listed, mixed, refused

import typedtd
from typedtd import FileFormatError, LazyStackedTensorDict, TensorDict
from typedtd._cli import main

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def sample():
    return mixed(ids_of(3)).exclude("table", "turned", "tokens")


def same(first, second):
    return listed(first.to_dict()) == listed(second.to_dict())


def ids_in(path):
    return typedtd.load(path)["id"].tolist()


@pytest.fixture
def path(tmp_path):
    sample().save(tmp_path / "r.tdz")
    return tmp_path / "r.tdz"


@pytest.mark.parametrize("compression", [None, "deflate", "bzip2", "lzma", zipfile.ZIP_DEFLATED])
def test_both_ways(compression, path):
    sample().save(path, compression=compression)
    assert zipfile.ZipFile(path).testzip() is None and typedtd.is_memmap_archive(path)
    theirs = tensordict.load_memmap(path)
    assert theirs["wide"].equal(sample()["wide"]) and theirs["note"][2] == "row 2"
    theirs.clone().save(other := path.with_name("theirs"), archive=True, compression=compression)
    for read in (typedtd.load, typedtd.load_memmap):
        assert same(read(path), sample()) and same(read(other), sample())


def test_names_and_options_that_disagree(tmp_path):
    with refused("its name says csv", error=ValueError):
        sample().save(tmp_path / "r.csv", archive=True)
    with refused("compression is for archives", error=ValueError):
        sample().save(tmp_path / "r", compression="deflate")
    with refused("compression must be", error=ValueError):
        sample().save(tmp_path / "r.tdz", compression="zstd")
    with refused("needs a path", error=ValueError):
        sample().memmap(archive=True)
    assert not list(tmp_path.iterdir())


def test_the_commands(tmp_path):
    record = Inner.rand([3]).save(path := tmp_path / "r.tdz")
    assert main(["validate", "support:Inner", str(path)]) == main(["inspect", str(path)]) == 0
    assert main(["convert", str(path), f"{path}.npz"]) == 0
    assert main(["convert", f"{path}.npz", str(path.with_name("back.tdz"))]) == 0
    assert Inner.load(path.with_name("back.tdz")).x.equal(record.x)


def test_writes_reach_it_only_when_asked(path):
    typedtd.load_memmap(path)["id"].add_(1)
    assert ids_in(path) == [0, 1, 2]
    with typedtd.load_memmap(path, mode="r+") as record:
        record["id"].add_(1)
        assert ids_in(path) == [1, 2, 3]
        with refused("has it mapped", error=ValueError):
            sample().save(path)
    assert zipfile.ZipFile(path).testzip() is None
    assert tensordict.load_memmap(path)["id"].tolist() == [1, 2, 3]
    sample().save(small := path.with_name("small.tdz"), compression="deflate")
    with refused("compressed", 'mode="r"', error=FileFormatError):
        typedtd.load_memmap(small, mode="r+")


def test_memmap_like(tmp_path):
    record = sample().memmap_like(path := tmp_path / "r.tdz")
    record["id"][1] = 7
    del record
    gc.collect()
    assert ids_in(shutil.copy(path, path.with_name("copy.tdz"))) == [0, 7, 0]


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")
def test_a_kill_is_found_and_can_be_accepted(path):
    def write():
        record = typedtd.load_memmap(path, mode="r+")
        record["id"][0] = 7
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_a_fork(write) == -signal.SIGKILL
    for mode in (None, "r", "r+"):
        with refused("id.memmap", "refresh_archive_checksums", error=FileFormatError):
            typedtd.load(path, mode=mode)
    assert ids_in(typedtd.refresh_archive_checksums(path)) == [7, 1, 2]


def test_pack_and_unpack(path):
    directory = typedtd.unpack_memmap(path, path.with_name("unpacked"))
    assert same(typedtd.load(directory), sample()) and not typedtd.is_memmap_archive(directory)
    packed = typedtd.pack_memmap(directory, path.with_name("packed.tdz"), compression="deflate")
    assert same(typedtd.load(packed), sample())
    assert same(typedtd.load(tensordict.unpack_memmap(packed, path.with_name("theirs"))), sample())
    with refused("cannot lie in", error=ValueError):
        typedtd.pack_memmap(directory, directory / "r.tdz")
    flip(directory / "id.memmap")
    with refused("fails its checksum", error=FileFormatError):
        typedtd.pack_memmap(directory, packed)


@pytest.mark.parametrize("name", ["../escaped", "/escaped", "a\\..\\b", ".typedtd-commit/new/x"])
def test_a_member_that_leads_out_is_refused(name, path):
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(name, "text")
    with refused(str(path), error=FileFormatError):
        typedtd.unpack_memmap(path, path.with_name("out"))
    assert list(path.parent.iterdir()) == [path]


def test_a_pickle_in_it_loads_only_when_asked(path):
    tensordict.TensorDict(a=tensordict.NonTensorData({1})).save(path)
    with refused("allow_pickle=True", error=FileFormatError):
        typedtd.load_memmap(path)
    assert typedtd.load(path, allow_pickle=True)["a"] == {1}


# consolidate and safetensors


def theirs():
    rows = [torch.ones(1, 2), torch.zeros(3, 2)]
    members = [tensordict.TensorDict(v=torch.ones(n)) for n in (1, 2)]
    entries = {
        "a": torch.arange(2, dtype=torch.int8),
        "b": {"c": torch.ones(2, 3, dtype=torch.float64)},
        "same": "text",
        "rows": tensordict.NonTensorStack("x", "y"),
        "ragged": torch.nested.nested_tensor(rows, layout=torch.jagged),
        "lazy": tensordict.lazy_stack(members),
    }
    return tensordict.TensorDict(entries, [2], names=["row"])


def test_what_they_consolidated(tmp_path):
    theirs().consolidate(path := tmp_path / "r")
    record = typedtd.from_consolidated(path)
    assert record.names == ["row"] and record["a"].tolist() == [0, 1]
    assert record["b", "c"].sum() == 6 and listed(record["ragged"]) == listed(theirs()["ragged"])
    assert record["same"] == "text" and record["rows"].tolist() == ["x", "y"]
    assert isinstance(record["lazy"], LazyStackedTensorDict) and len(record["lazy"][1]["v"]) == 2
    os.truncate(path, 100)
    with refused("truncated", error=FileFormatError):
        typedtd.from_consolidated(path)


def test_what_we_consolidated(tmp_path):
    record = mixed(ids_of(3))
    mapped = record.consolidate(path := tmp_path / "r")
    assert mapped.is_consolidated() and mapped.device.type == "cpu"
    assert_rows(type(record).from_consolidated(path), ids_of(3))
    record.consolidate(other := tmp_path / "other", use_buffer=True).id.add_(1)
    assert ids_in(other) == [0, 1, 2]
    assert record.consolidate(inplace=True) is record and record.is_consolidated()


def test_safetensors(tmp_path):
    tensordict.to_safetensors(theirs().select("a", "b", "same"), path := tmp_path / "r")
    record = typedtd.from_safetensors(path)
    assert (record.batch_size, record["same"], record["b", "c"].sum()) == ((2,), "text", 6)
    typedtd.to_safetensors(sample(), path)
    assert same(typedtd.from_safetensors(path), sample())
    assert typedtd.from_safetensors(path, device="meta")["id"].is_meta


@pytest.fixture(scope="module")
def victims(tmp_path_factory):
    folder = tmp_path_factory.mktemp("victims")
    sample().save(folder / "stored.tdz")
    sample().save(folder / "small.tdz", compression="deflate")
    theirs().consolidate(folder / "consolidated")
    return folder, sorted((file.name, file.read_bytes()) for file in folder.iterdir())


@given(st.data())
def test_any_edit_of_the_bytes_loads_or_explains(victims, data):
    folder, files = victims
    name, content = data.draw(st.sampled_from(files))
    at = data.draw(st.integers(0, 1000)) * len(content) // 1000
    patch = data.draw(st.binary(max_size=4) | st.sampled_from([b"9", b"-", b"[]"]))
    (path := folder / f"edited-{name}").unlink(missing_ok=True)
    path.write_bytes(content[:at] + patch + (content[at + len(patch) :] if patch else b""))
    try:
        if name.endswith(".tdz"):
            assert same(TensorDict.load(path), sample())
        else:
            repr(TensorDict.from_consolidated(path).clone())
    except FileFormatError as error:
        assert str(path) in str(error)
