"""Of a record file at a URL, only what is needed is fetched, and that is verified."""

import json
import pickle
import uuid
from typing import Annotated

import fsspec
import pytest
import safetensors.torch
import torch
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import ROOT, Inner, Mixed, assert_rows, ids_of, listed, mixed, refused
from torch import Tensor

import typedtd
from typedtd import FileFormatError, TensorDict, TypedTensorDict
from typedtd._cli import main
from typedtd._io.formats.datasets import shards
from typedtd._io.formats.recordfile import blocks, ranges, reader, sums, writer

BLOCK = 1 << 14
HEAD = 11_000  # what opening fetches of a file of a few megabytes
STORE = fsspec.filesystem("memory")


@pytest.fixture
def folder():
    yield (url := f"memory://{uuid.uuid4().hex}")
    STORE.rm(url, recursive=True)


@pytest.fixture
def url(folder):
    return f"{folder}/r.safetensors"


@pytest.fixture
def fetched(monkeypatch):
    """The size of each reply from a record file."""
    sizes, cat_file = [], MemoryFileSystem.cat_file

    def counting(self, path, *arguments, **options):
        data = cat_file(self, path, *arguments, **options)
        sizes.extend([len(data)] * path.endswith(".safetensors"))
        return data

    monkeypatch.setattr(MemoryFileSystem, "cat_file", counting)
    return sizes


@pytest.fixture(params=["blocks", "whole tensors"])
def version(request, monkeypatch):
    if request.param != "blocks":
        monkeypatch.setattr(writer, "gain_from_blocks", lambda sizes: False)
    return request.param


@pytest.fixture
def tiny(monkeypatch):
    """A few rows take many blocks, and many requests."""
    monkeypatch.setattr(sums, "_SMALLEST", 64)
    monkeypatch.setattr(sums, "SMALL_FILE", 0)
    monkeypatch.setattr(ranges, "_GAP", 0)
    monkeypatch.setattr(ranges, "_WAVE_BYTES", 1000)
    monkeypatch.setattr(ranges, "REQUEST_BYTES", 512)
    monkeypatch.setattr(blocks, "REQUEST_BYTES", 512)


def wide(rows=4096, start=0):
    ids = ids_of(rows, start=start)
    obs = ids[:, None] + torch.arange(128.0)
    return TensorDict({"id": ids, "obs": obs, ("next", "obs"): -obs}, batch_size=[rows])


def starts_in(url):
    data = STORE.cat_file(url)
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    del header["__metadata__"]
    return {name: end + entry["data_offsets"][0] for name, entry in header.items()}


def rot(url, at):
    """Flip a bit, of which the store knows nothing."""
    with STORE.store[STORE._strip_protocol(url)].getbuffer() as data:
        data[at] ^= 1


def written(folder, parts, **options):
    names = []
    with type(parts[0]).writer(folder, **options) as appending:
        for part in parts:
            appending.append(part)
            appending.commit()
            names += set(STORE.glob(f"{folder}/**/*.safetensors")) - set(names)
    return [f"memory://{name.lstrip('/')}" for name in names]


@pytest.mark.parametrize("layout", ["fields", "rows"])
def test_round_trip(url, tiny, version, layout):
    mixed(ids_of(20, 2)).save(url, layout=layout)
    for options in ({}, {"mmap": True}, {"verify": False}):
        record = Mixed.load(url, **options)
        assert_rows(record, ids_of(20, 2))
        assert record.layout == layout


@pytest.mark.parametrize("name", ["record-v1", "rows-v1", "mapped-v1", "strings-v2", "blocks-v3"])
def test_golden_files(url, name):
    STORE.pipe_file(url, (path := ROOT / f"test/io/golden/{name}.safetensors").read_bytes())
    assert listed(typedtd.load(url).to_dict()) == listed(typedtd.load(path).to_dict())


def test_a_whole_file_takes_two_requests_and_a_small_one_one(url, fetched):
    wide().save(url)
    typedtd.assert_close(typedtd.load(url), wide())
    assert (len(fetched), sum(fetched) < STORE.size(url) + HEAD) == (2, True)
    wide(10).save(url)
    fetched.clear()
    typedtd.assert_close(typedtd.load(url), wide(10))
    assert fetched == [STORE.size(url)]


def test_keys_fetch_only_their_tensors(url, version, fetched):
    record = wide().save(url)
    for key in ("id", "next", ("next", "obs")):
        fetched.clear()
        typedtd.assert_close(typedtd.load(url, keys=[key]), part := record.select(key))
        assert (len(fetched), sum(fetched) < part.bytes() + HEAD) == (2, True)


@pytest.mark.parametrize("layout", ["fields", "rows"])
@pytest.mark.parametrize("is_local", [False, True])
def test_keys_of_every_kind(url, tmp_path, layout, is_local):
    record = mixed(ids_of(5)).to_tensordict().save(url, layout=layout)
    record.save(path := tmp_path / "r", layout=layout)
    for key in record.to_dict():
        found = typedtd.load(path if is_local else url, keys=[key])
        assert listed(found.to_dict()) == listed(record.select(key).to_dict())
    assert typedtd.load(url, keys=["id"])["id"].untyped_storage().nbytes() == 5 * 8


def test_keys_of_a_plain_safetensors_file(url, fetched):
    obs = wide()["obs"]
    tensors = {"a.x": obs[:2], "a.y": obs[2:4], "ab": obs[4:], "b": obs[:1] + 1, "b.c": obs[:1] + 2}
    STORE.pipe_file(url, safetensors.torch.save({k: t.clone() for k, t in tensors.items()}))
    found = typedtd.load(url, keys=["a", "b.c"])
    assert listed(found.flatten_keys().to_dict()) == listed(
        {name: tensors[name] for name in ("a.x", "a.y", "b.c")}
    )
    assert sum(fetched) < 2 * HEAD


def test_only_damage_to_what_is_read_is_refused(url, version):
    wide().save(url)
    rot(url, -1)
    assert typedtd.load(url, keys=["id", "obs"])["obs"].equal(wide()["obs"])
    for keys in (None, ["next"]):
        with refused(url, "the data of next.obs fails its checksum", error=FileFormatError):
            typedtd.load(url, keys=keys)
    with refused("clone()", error=FileFormatError):
        typedtd.load(url, verify=False).save(url)


def test_a_flipped_bit_in_each_part(folder, tiny, version):
    [url] = written(folder, [mixed(ids_of(40))], layout="fields")
    data = STORE.cat_file(url)
    words = (b'"typedtd.version', b"Mixed", b'\\"tensors\\":{\\"id\\":\\"', b'"data_offsets":[')
    places = [0, -1, *[data.index(word) + len(word) for word in words], *starts_in(url).values()]
    for at in places:
        rot(url, at)
        for read in (lambda: Mixed.load(url), lambda: Mixed.open(folder)[:]):
            with refused(url, error=FileFormatError):
                read()
        assert main(["validate", url]) == 1
        rot(url, at)
    assert_rows(Mixed.open(folder)[:], ids_of(40))


def test_a_file_that_was_copied_while_it_was_mapped(url, tmp_path):
    with wide().memmap(path := tmp_path / "r.safetensors") as record:
        STORE.pipe_file(url, path.read_bytes())
        typedtd.assert_close(typedtd.load(url), wide())
        record["id"][0] = 7
        STORE.pipe_file(url, path.read_bytes())
    with refused("not closed", error=FileFormatError):
        typedtd.load(url)
    assert typedtd.load(url, verify=False)["id"][0] == 7


@pytest.mark.parametrize("change", ["replaced", "shortened", "removed"])
@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_file_that_changes_after_its_header_was_read(url, monkeypatch, change, has_checksums):
    def contents(record):
        record.save(url)
        plain = record.flatten_keys().to_dict()
        return STORE.cat_file(url) if has_checksums else safetensors.torch.save(plain)

    def changing(self, *arguments, **options):
        monkeypatch.undo()
        data = self.cat_file(*arguments, **options)
        STORE.pipe_file(url, new[:-1] if change == "shortened" else new)
        if change == "removed":
            STORE.mv(url, f"{url}.old")
        return data

    new = contents(wide(start=1))
    STORE.pipe_file(url, contents(wide()))
    monkeypatch.setattr(MemoryFileSystem, "cat_file", changing)
    with refused(url, "changed or removed while", error=FileFormatError):
        typedtd.load(url)


def test_a_truncated_file(url):
    wide().save(url)
    data = STORE.cat_file(url)
    for size in (0, 100, 100_000):
        STORE.pipe_file(url, data[:size])
        with refused(url, "truncated", error=FileFormatError):
            typedtd.load(url, keys=["id"])


def test_a_header_that_is_longer_than_was_guessed(url):
    record = wide().set_non_tensor("about", "x" * 50_000).save(url)
    typedtd.assert_close(typedtd.load(url), record)


def test_commands_fetch_the_data_once_at_most(url, tmp_path, version, fetched, monkeypatch):
    monkeypatch.setattr(reader, "_WINDOW_BYTES", 1 << 19)
    record = Inner(x=ids_of(300_000, 2).float()).save(url)
    assert (main(["inspect", url]), sum(fetched) < 3 * HEAD) == (0, True)
    for command in (["validate", url], ["convert", url, f"{tmp_path}/r.safetensors"]):
        fetched.clear()
        assert main(command) == 0
        assert record.x.nbytes <= sum(fetched) < record.x.nbytes + 10 * HEAD
        assert len(fetched) < 15
    assert Inner.load(tmp_path / "r.safetensors").x.equal(record.x)


def test_converting_windows_of_every_kind_to_a_url(folder, url, tiny, version, monkeypatch):
    monkeypatch.setattr(reader, "_WINDOW_ROWS", 7)
    mixed(ids_of(30)).save(url)
    assert main(["convert", url, f"{folder}/copy.safetensors"]) == 0
    assert_rows(Mixed.load(f"{folder}/copy.safetensors"), ids_of(30))


@pytest.mark.parametrize("batch", [(), (2,)])
def test_rows_of_every_kind(folder, tiny, version, batch, monkeypatch):
    monkeypatch.setattr(shards, "_HELD_BYTES", 1000)
    monkeypatch.setattr(shards, "_MOST_REMOTE_HEADERS", 2)
    ids = ids_of(60, *batch)
    written(folder, mixed(ids[:30]).split(20), layout="rows")
    written(folder, mixed(ids[30:]).split(20), layout="fields")
    dataset = Mixed.open(folder)

    @settings(suppress_health_check=list(HealthCheck), max_examples=15)
    @given(st.lists(st.integers(0, 59), max_size=8))
    def check(rows):
        assert_rows(dataset[rows], ids[rows])

    check()
    assert_rows(pickle.loads(pickle.dumps(dataset))[::-1], ids.flip(0))


@pytest.mark.parametrize(("layout", "tensors"), [("rows", 1), ("fields", 3)])
def test_a_row_takes_a_block_of_each_tensor(folder, fetched, layout, tensors):
    written(folder, wide(8192).split(4096), layout=layout)
    dataset = TensorDict.open(folder)
    fetched.clear()
    typedtd.assert_close(dataset[5001], wide(8192)[5001])
    assert (len(fetched), sum(fetched) < HEAD + tensors * BLOCK) == (1 + tensors, True)
    fetched.clear()
    assert (dataset[5002]["id"], fetched) == (5002, [])
    typedtd.assert_close(dataset[1000:3000], wide()[1000:3000])
    assert len(fetched) == tensors


def test_ragged_rows_and_strings_take_a_few_blocks(folder, fetched):
    tokens = [torch.arange(at % 200) for at in range(3000)]
    text = [f"{at:300}" for at in range(3000)]
    rows = torch.nested.as_nested_tensor(tokens, layout=torch.jagged)
    written(folder, [TensorDict(tokens=rows, text=text, batch_size=[3000])])
    fetched.clear()
    row = TensorDict.open(folder)[1234]
    assert (row["tokens"].tolist(), row["text"]) == (tokens[1234].tolist(), text[1234])
    assert sum(fetched) < HEAD + 7 * BLOCK


class Picture(TypedTensorDict):
    pixels: Annotated[Tensor, torch.float32, "3 ~h ~w"]


def test_an_image_takes_a_few_blocks(folder, fetched):
    images = [torch.rand(3, 20 + at % 7, 30 - at % 5) for at in range(200)]
    written(folder, [Picture(pixels=images, batch_size=[200])])
    fetched.clear()
    assert Picture.open(folder)[123].pixels.equal(images[123])
    assert sum(fetched) < HEAD + 3 * BLOCK


@pytest.mark.parametrize("held", [0, 1 << 28])
def test_an_old_shard_is_fetched_whole_only_once(folder, fetched, monkeypatch, held):
    monkeypatch.setattr(writer, "gain_from_blocks", lambda sizes: False)
    monkeypatch.setattr(shards, "_HELD_BYTES", held)
    [_, url] = written(folder, wide(8192).split(4096), layout="rows")
    dataset = TensorDict.open(folder)
    fetched.clear()
    assert dataset[4096]["id"] == 4096
    assert 0 < sum(fetched) - STORE.size(url) < HEAD + BLOCK
    fetched.clear()
    assert (dataset[6000]["id"], fetched) == (6000, [] if held else [BLOCK])
    if not held:
        rot(url, -1)
        with refused(url, "fails its checksum", error=FileFormatError):
            dataset[-1]


def test_a_damaged_block_spoils_only_its_own_rows(folder):
    [url] = written(folder, [wide()])
    dataset = TensorDict.open(folder)
    rot(url, -1)
    assert dataset[:4000]["id"].equal(ids_of(4000))
    for _ in range(2):
        with refused(url, "fails its checksum", error=FileFormatError):
            dataset[-1]
    assert TensorDict.open(folder, verify=False)[-1]["id"] == 4095
    rot(url, -1)
    assert dataset[-1]["id"] == 4095


@pytest.mark.parametrize("verify", [True, False])
def test_a_shard_that_is_copied_over_another(folder, verify):
    first, second = written(folder, wide(8192).split(4096))
    dataset = TensorDict.open(folder, verify=verify)
    assert dataset[0]["id"] == 0
    STORE.pipe_file(first, STORE.cat_file(second))
    for _ in range(2):
        with refused(first, "changed", error=FileFormatError):
            dataset[2000]
    with refused(first, "not the shard", error=FileFormatError):
        TensorDict.open(folder)[2000]
