"""Per-row strings and bytes in record files, datasets and pickles."""

import io
import json
import pickle
import shutil
import tracemalloc
from pathlib import Path
from typing import Literal

import pytest
import torch
from support import Mixed, assert_rows, ids_of, mixed, refused

import typedtd
from typedtd import FileFormatError, NonTensor, Rows, TensorDict, TypedTensorDict
from typedtd._io import formats
from typedtd._io.format import WriteOptions
from typedtd._io.formats.datasets import shards
from typedtd._io.formats.recordfile import objects, reader
from typedtd._values.strings import Strings

GOLDEN = Path(__file__).parent / "golden"
COLUMNS = {
    "text": ["oak", "", "żółw\n", "🌲"],
    "gaps": [None, "null", "", None],
    "bytes": [b"\xff\x00", b"", None, b"{"],
    "empty": ["", "", "", ""],
    "surrogate": ["a\ud800", "b", "\ud83c\udf32", None],
    "mixed": ["a", b"a", 1, ("a", b"b")],
    "numbers": [1, None, 2.5, ["a"]],
}


def table(**columns):
    columns = columns or COLUMNS
    size = len(next(iter(columns.values())))
    return TensorDict({key: Rows(values) for key, values in columns.items()}, [size])


def header_of(path):
    data = Path(path).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:start]), start


def version_of(path):
    return header_of(path)[0]["__metadata__"]["typedtd.version"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "r.safetensors"


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("index", [slice(None), slice(0), slice(1, 3), 2, torch.tensor([[3], [0]])])
def test_every_value_comes_back(path, index, mmap):
    expected = table()[index].to_dict()
    table().save(path)
    typedtd.load(path, mmap=mmap)[index].save(again := path.with_name("again"))
    assert typedtd.load(again, mmap=mmap).to_dict() == expected


def test_golden_files_of_version_2():
    assert version_of(GOLDEN / "strings-v2.safetensors") == "2"
    assert typedtd.load(GOLDEN / "strings-v2.safetensors").to_dict() == COLUMNS
    assert torch.load(GOLDEN / "strings-v2.pt").to_dict() == COLUMNS


def test_bytes_take_their_own_size(path):
    table(a=[bytes(range(256)) * 40] * 10).save(path)
    assert header_of(path)[0]["a"]["shape"] == [102_400]


@pytest.mark.parametrize(
    ("values", "version"),
    [([1, ["a"]], "1"), ([None], "1"), (["\ud800"], "1"), ([], "1"), ([""], "2"), ([1, b""], "2")],
)
def test_the_version_is_the_oldest_that_can_hold_the_rows(path, values, version):
    table(a=values).save(path)
    assert version_of(path) == version


def test_parts_may_differ_in_what_their_rows_hold(path):
    def write(*parts):
        formats.named("safetensors").write(path, [table(a=part) for part in parts], WriteOptions())
        assert typedtd.load(path)["a"] == [value for part in parts for value in part]
        return version_of(path), "a:tags" in header_of(path)[0]

    assert write([None], ["a", None], [1, "\ud800"], [b"b"]) == ("2", True)
    assert write([None], [1, 2]) == ("1", False)


def test_loaded_strings_are_not_decoded_until_they_are_read(path, monkeypatch):
    class Note(TypedTensorDict):
        text: NonTensor[str]
        blob: NonTensor[bytes | None]

    Note(text=COLUMNS["text"], blob=COLUMNS["bytes"], batch_size=[4]).save(path)
    with monkeypatch.context() as patch:
        patch.delattr(Strings, "pick")
        patch.delattr(objects.TaggedRows, "decode_row")
        notes = pickle.loads(pickle.dumps(typedtd.load(path)))
        notes = Note.from_tensordict(notes).clone()
        with Note.writer(folder := path.with_name("notes")) as writer:
            writer.append(notes)
            writer.append(notes[2])
        Note.open(folder)[[4, 0]].save(path)
        loaded = Note.load(path)
        loaded.validate()
    assert loaded.text == ["żółw\n", "oak"]


def test_a_few_rows_do_not_hold_the_whole_buffer(path):
    table(a=[f"{at:04}" * 2500 for at in range(1000)]).save(path)
    tracemalloc.start()
    try:
        whole = typedtd.load(path)
        assert tracemalloc.get_traced_memory()[0] > 10_000_000
        assert len(pickle.dumps(whole[5:7])) < 21_000
        few = [whole[torch.tensor([7, 3])], whole[:2].clone(), torch.cat([whole[:1], whole[9:10]])]
        del whole
        assert tracemalloc.get_traced_memory()[0] < 1_000_000
    finally:
        tracemalloc.stop()
    assert [part["a"][1][:4] for part in few] == ["0003", "0001", "0009"]


def test_short_and_long_rows_are_shuffled(path):
    values = [str(at) * (at % 3 if at < 2000 else 200) for at in range(3000)]
    table(a=values).save(path)
    torch.manual_seed(0)
    order = torch.cat([torch.randperm(2000), 2000 + torch.randperm(1000)])
    assert typedtd.load(path)[order]["a"] == [values[at] for at in order]


def test_torch_loads_them_as_weights(path):
    table().save(path)
    torch.save(typedtd.load(path), buffer := io.BytesIO())
    assert torch.load(io.BytesIO(buffer.getvalue())).to_dict() == COLUMNS


def test_mapped_strings_do_not_depend_on_the_file(path):
    table(a=["oak"]).save(path)
    loaded = typedtd.load(path, mmap=True)
    with path.open("r+b") as file:
        file.seek(-4, io.SEEK_END)
        file.write(b"elm")
    assert loaded["a"] == ["oak"]


def test_a_narrower_type_is_checked(path):
    class Tree(TypedTensorDict):
        a: NonTensor[Literal["oak", "elm"]]

    table(a=["oak", "elm", "oak"]).save(path)
    assert Tree.load(path).a == ["oak", "elm", "oak"]
    table(a=["oak", "ash"]).save(path)
    with refused("'ash'"):
        Tree.load(path)


@pytest.mark.parametrize(
    ("tensor", "at", "byte", "cause"),
    [
        ("a", 0, 0xFF, "not UTF-8"),
        ("a", 4, 0xC3, "not UTF-8"),
        ("a:offsets", 8, 1, "middle of a character"),
        ("a:offsets", 8, 9, "out of order"),
        ("a:offsets", 24, 9, "do not cover"),
        ("a:tags", 0, 3, "None has bytes"),
        ("a:tags", 0, 7, "the tag 7"),
        ("a:tags", 0, 0, "cannot be decoded"),
    ],
)
def test_damage_is_named_without_checksums_too(path, tensor, at, byte, cause):
    table(a=["é", "ab", "c"]).save(path)
    (header, start), data = header_of(path), bytearray(path.read_bytes())
    data[start + header[tensor]["data_offsets"][0] + at] = byte
    path.write_bytes(data)
    with refused("checksum", error=FileFormatError):
        typedtd.load(path)
    with refused(str(path), cause, error=FileFormatError):
        typedtd.load(path, verify=False)


def test_a_file_is_read_a_window_at_a_time(path, monkeypatch):
    monkeypatch.setattr(reader, "_WINDOW_ROWS", 1)
    table().reshape(2, 2).save(path)
    parts = formats.named("safetensors").open(path, TensorDict).records(scan=True)
    assert torch.cat([part.flatten() for part in parts]).to_dict() == COLUMNS


@pytest.mark.parametrize("way", ["held", "mapped", "picked"])
def test_a_dataset_of_both_versions(tmp_path, monkeypatch, way):
    shutil.copytree(GOLDEN / "dataset-v1", folder := tmp_path / "d")
    with Mixed.writer(folder) as writer:
        writer.append(mixed(ids_of(8)[5:]))
    assert {version_of(shard) for shard in folder.glob("*.safetensors")} == {"1", "2"}
    if way == "picked":
        monkeypatch.setattr(shards, "_HELD_BYTES", 0)
    order = torch.tensor([7, 0, 5, 4, 6])
    assert_rows(Mixed.open(folder, mmap=way == "mapped")[order], order)
    assert_rows(Mixed.load(folder), ids_of(8))


@pytest.mark.parametrize("held", [0, 1 << 20])
def test_a_dataset_gives_every_value(tmp_path, monkeypatch, held):
    monkeypatch.setattr(shards, "_HELD_BYTES", held)
    with TensorDict.writer(tmp_path, shard_bytes=1000) as writer:
        writer.append(table())
    order = torch.tensor([3, 0, 2, 1])
    assert TensorDict.open(tmp_path)[order].to_dict() == table()[order].to_dict()
