"""A dataset gives no row of a shard that it has not verified, and loses none that it was given."""

import gc
import multiprocessing
import os
import shutil
import sys

import pytest
import torch
from harm import flip, in_a_fork
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import Inner, Mixed, assert_rows, ids_of, mixed, refused
from torch.utils.data import DataLoader

import typedtd
from typedtd import FileFormatError, TensorDict, TypedTensorDict, field
from typedtd._formats.reader import RecordFile
from typedtd._record.datasets import shards, writing

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(shards, "_HELD_BYTES", 0)


@pytest.fixture(params=["small", "large"])
def size(request):
    if request.param == "large":
        request.getfixturevalue("large")
    return request.param


def written(path, parts, cls=Inner, **options):
    with cls.writer(path, **options) as writer:
        for part in parts:
            writer.append(part)
            writer.commit()
    return sorted(path.glob("*.safetensors"))


ROWS = Inner(x=ids_of(12, 2).float())


@pytest.fixture
def files(tmp_path):
    return written(tmp_path, ROWS.split(4))


@pytest.fixture(scope="module", params=[(), (2,)])
def varied(tmp_path_factory, request):
    path, ids = tmp_path_factory.mktemp("varied"), ids_of(20, *request.param)
    written(path, mixed(ids[:9]).split(4), Mixed, layout="rows")
    written(path, mixed(ids[9:]).split(6), Mixed, layout="fields")
    return path, ids


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(rows=st.lists(st.integers(0, 19), max_size=8))
def test_rows_of_a_large_dataset(varied, large, rows):
    assert_rows(Mixed.open(varied[0])[rows], varied[1][rows])


def test_all_of_a_large_dataset(varied, large):
    path, ids = varied
    assert_rows(Mixed.load(path), ids)
    assert_rows(TensorDict.open(path, packed=True)[3], ids[3])
    assert_rows(Mixed.open(path, mmap=True)[::-1], ids.flip(0))
    assert Mixed.open(path, packed=True)[[8, 0]].layout == "rows"


def test_shards_of_an_earlier_version(tmp_path, files, size):
    class Later(TypedTensorDict, version=2):
        y: torch.Tensor = field(was="x")

    assert Later.open(tmp_path)[[9, 1]].y.equal(ROWS.x[[9, 1]])


@pytest.mark.parametrize("mmap", [False, True])
def test_a_shard_is_verified_before_its_first_rows(tmp_path, files, size, mmap):
    flip(files[1])
    dataset = Inner.open(tmp_path, mmap=mmap)
    assert dataset[[0, 11]].x.equal(ROWS.x[[0, 11]])
    for _ in range(2):
        with refused(files[1].name, "fails its checksum", error=FileFormatError):
            dataset[4]
    assert Inner.open(tmp_path, mmap=mmap, verify=False)[4].x.equal(ROWS.x[4])


@posix
def test_workers_verify_too(tmp_path, files, size):
    flip(files[2])
    with refused("fails its checksum", error=FileFormatError):
        list(DataLoader(Inner.open(tmp_path), 5, num_workers=1, multiprocessing_context="fork"))


@posix
def test_a_large_dataset_is_verified_once_for_all_epochs(tmp_path, files, large, monkeypatch):
    count, verify = multiprocessing.Value("q", 0), RecordFile.verify

    def counting(*arguments, **options):
        count.value += 1
        verify(*arguments, **options)

    monkeypatch.setattr(RecordFile, "verify", counting)
    loader = DataLoader(Inner.open(tmp_path), 5, num_workers=1, multiprocessing_context="fork")
    for _ in range(2):
        assert torch.cat(list(loader)).x.equal(ROWS.x)
    assert count.value == len(files)


HARMS = {
    "flipped": lambda files: flip(files[1]),
    "truncated": lambda files: os.truncate(files[1], 0),
    "copied over": lambda files: shutil.copyfile(files[2], files[1]),
    "replaced": lambda files: files[2].replace(files[1]),
    "removed": lambda files: files[1].unlink(),
}


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
def test_a_shard_that_changes_after_it_was_verified(tmp_path, files, size, harm):
    dataset = Inner.open(tmp_path)
    assert dataset[:].x.equal(ROWS.x)
    harm(files)
    if size == "small":
        assert dataset[:].x.equal(ROWS.x)
    else:
        with refused(files[1].name, error=FileFormatError):
            dataset[7]


def test_datasets_share_the_memory_that_they_may_hold(tmp_path, files, monkeypatch):
    gc.collect()
    size = sum(file.stat().st_size for file in files)
    monkeypatch.setattr(shards, "_HELD_BYTES", sum(shards._holders.values()) + size)
    first, second = Inner.open(tmp_path), Inner.open(tmp_path)
    first[:], second[:], files[0].unlink()
    assert first[:].x.equal(ROWS.x)
    with refused("missing", error=FileFormatError):
        second[0]


def test_a_shard_that_is_only_touched(tmp_path, files, large):
    dataset = Inner.open(tmp_path)
    dataset[:]
    files[1].touch(), files[2].chmod(0o400)
    assert dataset[:].x.equal(ROWS.x)


def appending(path):
    writer = Inner.writer(path)
    writer.append(ROWS)
    return writer


def test_closing_commits_and_aborting_does_not(tmp_path):
    appending(tmp_path).close()
    appending(tmp_path).abort()
    assert Inner.load(tmp_path).x.equal(ROWS.x)


def test_a_writer_that_is_dropped(tmp_path):
    appending(tmp_path)
    assert len(Inner.open(tmp_path)) == 12
    cycle = [appending(tmp_path)]
    cycle.append(cycle)
    with writing._locked(tmp_path):
        del cycle
        gc.collect()
    assert len(Inner.open(tmp_path)) == 24


@posix
def test_a_writer_that_a_worker_leaves_open(tmp_path):
    kept = [appending(tmp_path)]
    assert in_a_fork(lambda: kept.append(appending(tmp_path))) == 0
    assert len(typedtd.load(tmp_path)) == 12
    kept[0].close()
    assert len(typedtd.load(tmp_path)) == 24
