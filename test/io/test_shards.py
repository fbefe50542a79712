"""A dataset gives no row of a shard that it has not verified, and loses none that it was given."""

import gc
import multiprocessing
import os
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harm import flip, in_a_fork
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import ROOT, Inner, Mixed, assert_rows, ids_of, mixed, refused
from torch.utils.data import DataLoader

import typedtd
from typedtd import FileFormatError, TensorDict, TypedTensorDict, field
from typedtd._cli import main
from typedtd._io.formats.datasets import cutting, shards
from typedtd._io.formats.recordfile.reader import RecordFile

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
GOLDEN = ROOT / "test/io/golden"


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


@pytest.fixture
def unraised(monkeypatch):
    errors = []
    monkeypatch.setattr(sys, "unraisablehook", lambda event: errors.append(str(event.exc_value)))
    return errors


def test_a_writer_that_is_dropped_commits_nothing_and_says_so(tmp_path, unraised):
    appending(tmp_path).commit()
    assert (unraised, list(tmp_path.glob(".writers/*"))) == ([], [])
    appending(tmp_path)
    cycle = [appending(tmp_path)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert len(Inner.open(tmp_path)) == 12
    assert ["lost 12 rows" in error for error in unraised] == [True, True]


@posix
@pytest.mark.parametrize("crashes", [False, True])
def test_a_writer_that_a_worker_leaves_open(tmp_path, capfd, crashes):
    def work():
        kept.append(appending(tmp_path))
        assert not crashes

    kept = [appending(tmp_path)]
    assert in_a_fork(work) == crashes
    assert len(Inner.open(tmp_path)) == 0
    assert capfd.readouterr().err.count("lost 12 rows") == 1
    kept[0].close()
    assert len(typedtd.load(tmp_path)) == 12


@pytest.mark.parametrize("shard_bytes", [200, 1 << 20])
def test_threads_share_a_writer(tmp_path, shard_bytes):
    def work(part):
        for count, rows in enumerate(part.split(2)):
            writer.append(rows)
            if count % 20 == 0:
                writer.commit()

    rows = Inner(x=ids_of(300, 2).float())
    with Inner.writer(tmp_path, shard_bytes=shard_bytes) as writer, ThreadPoolExecutor(3) as pool:
        list(pool.map(work, rows.chunk(3)))
    assert Inner.load(tmp_path).x.sort(0).values.equal(rows.x)


@posix
def test_a_writer_that_is_called_in_the_middle_of_a_call(tmp_path, monkeypatch):
    def fork():
        writer.close()
        with refused("another process", error=ValueError):
            writer.append(ROWS)

    def interrupting(record):
        with refused("signal handler", error=RuntimeError):
            writer.close()
        assert in_a_fork(fork) == 0
        return 1

    monkeypatch.setattr(cutting, "_size", interrupting)
    with Inner.writer(tmp_path) as writer:
        writer.append(ROWS)
    assert Inner.load(tmp_path).x.equal(ROWS.x)


def test_a_shard_that_is_copied_over_another(tmp_path, files, size):
    with Inner.load_memmap(files[0]):
        assert Inner.load(tmp_path).x.equal(ROWS.x)
    shutil.copyfile(files[2], files[1])
    for read in (Inner.load, lambda path: Inner.open(path)[4]):
        with refused(files[1].name, "not the shard", error=FileFormatError):
            read(tmp_path)
    assert main(["validate", str(tmp_path)]) == 1
    assert Inner.load(tmp_path, verify=False)[4].x.equal(ROWS.x[8])
    assert Inner.open(tmp_path, verify=False)[4].x.equal(ROWS.x[8])


def test_adding_to_a_dataset_without_fingerprints(tmp_path):
    path = shutil.copytree(GOLDEN / "dataset-v1", tmp_path / "d")
    written(path, [mixed(ids_of(2, start=5))], Mixed)
    assert_rows(Mixed.load(path), ids_of(7))


def test_a_dataset_that_version_0_1_pickled(monkeypatch):
    monkeypatch.chdir(GOLDEN)
    dataset = pickle.loads((GOLDEN / "dataset-v1.pickle").read_bytes())
    assert_rows(dataset[:], ids_of(5))
    dataset.refresh()
    assert_rows(pickle.loads(pickle.dumps(dataset))[[4, 0]], ids_of(5)[[4, 0]])


def test_a_write_to_rows_that_have_no_name(tmp_path, files):
    dataset = Inner.open(tmp_path)
    with refused("give it a name"):
        dataset[0].x = torch.ones(2)
    with refused("give it a name"):
        dataset[:2].zero_()
    with refused("give it a name"):
        dataset[[0, 1]]["x"][0] += 1
    with refused("give it a name"):
        dataset[:2].update(ROWS[2:4])
    doubled = dataset[:2].mul_(2)
    assert (doubled.x.equal(2 * ROWS.x[:2]), dataset[:].x.equal(ROWS.x)) == (True, True)
