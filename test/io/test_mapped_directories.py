"""Directories that are saved, mapped and grown: checksums, kills, and tensordict's keywords."""

import gc
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import tensordict
import torch
from harm import flip, in_a_fork, limit_files_to
from support import ROOT, Inner, Mixed, assert_rows, ids_of, listed, mixed, refused
from torch._subclasses import FakeTensor, FakeTensorMode

import typedtd
from typedtd import (
    FileFormatError,
    LazyStackedTensorDict,
    LockedError,
    MemoryMappedTensor,
    MetaData,
    TensorClass,
    TensorDict,
    lazy_stack,
)
from typedtd.utils import TensorDictFuture

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, signals and links")
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def sample(rows=3, start=0):
    return mixed(ids_of(rows, start=start)).exclude("table", "turned")


def dense(rows=3, start=0):
    return sample(rows, start).exclude("tokens")


def same(first, second):
    return listed(first.to_dict()) == listed(second.to_dict())


def ids_in(path, **options):
    return typedtd.load(path, **options)["id"].tolist()


def names_in(path):
    return {file.relative_to(path).as_posix() for file in path.rglob("*")}


@pytest.fixture
def path(tmp_path):
    sample().dumps(tmp_path / "save")
    return tmp_path / "save"


# What a name gets


@pytest.mark.parametrize(
    ("write", "is_directory"),
    [
        (lambda record, name: record.memmap(name), True),
        (lambda record, name: record.memmap_(name), True),
        (lambda record, name: record.dumps(name), True),
        (lambda record, name: record.save(prefix=name), True),
        (lambda record, name: record.save(f"{name}/"), True),
        (lambda record, name: name.mkdir() or record.save(name), True),
        (lambda record, name: record.to_lazystack().save(name), True),
        (lambda record, name: record.save(name), False),
        (lambda record, name: record.save(name).memmap(name), False),
        (lambda record, name: record.memmap(name, layout="rows"), False),
    ],
)
def test_a_name_that_says_no_format(write, is_directory, tmp_path):
    write(sample(), path := tmp_path / "step.100")
    assert path.is_dir() == is_directory
    assert same(typedtd.load(path).densify(layout=torch.jagged), sample())
    if is_directory:
        assert tensordict.load_memmap(path)["wide"].equal(sample()["wide"])


def test_what_no_directory_holds_gets_a_file(tmp_path):
    assert_rows(mixed(ids_of(3)).memmap(tmp_path / "r"), ids_of(3))
    assert (tmp_path / "r").is_file()
    with refused("table", "Use a safetensors file"):
        mixed(ids_of(3)).memmap(tmp_path)
    assert names_in(tmp_path) == {"r"}


def test_a_directory_that_version_1_wrote():
    for name in ("directory-v1", "archive-v1.tdz"):
        record = typedtd.load(ROOT / "test/io/golden" / name)
        assert record["a/b"].tolist() == [0, 1] and record["pair"] == (1, b"2")
        assert record["lazy"][1]["x"].tolist() == [1, 1]


@pytest.mark.parametrize("value", [(1, 2), 1 + 2j, {1: b"2"}])
def test_values_that_json_would_change_are_kept_without_a_pickle(value, tmp_path):
    TensorDict(a=torch.ones(2), value=MetaData(value), batch_size=[2]).save(tmp_path)
    assert typedtd.load(tmp_path)["value"] == value
    assert not list(tmp_path.rglob("*.p*"))


def test_a_class_that_is_defined_comes_back(tmp_path):
    class Pair(TensorClass):
        x: torch.Tensor
        label: str

    TensorDict(pair=Pair(x=torch.ones(2), label="l", batch_size=[2]), batch_size=[2]).save(tmp_path)
    pair = TensorDict.load_memmap(tmp_path)["pair"]
    assert (type(pair), pair.label) == (Pair, "l")


def test_members_of_a_lazy_stack_may_differ(tmp_path):
    stack = lazy_stack([TensorDict(a=torch.zeros(1)), TensorDict(a=torch.zeros(2), b=1)])
    for mapped in (stack.memmap(), stack.memmap(tmp_path), stack.consolidate()):
        assert isinstance(mapped, LazyStackedTensorDict) and mapped.is_locked
        assert all(map(same, mapped, stack))
    assert stack.consolidate().is_consolidated()
    temporary = stack.memmap().saved_path
    gc.collect()
    assert not temporary.exists()


def test_keys_stay_inside(tmp_path):
    record, path = TensorDict({"../a": 1, "..": {"b c": 2}}), tmp_path / "save"
    with refused("robust_key=True"):
        record.save(path, robust_key=False)
    mapped = record.memmap(path)
    mapped.make_memmap(("..", "../c"), [1])
    assert list(tmp_path.iterdir()) == [path]
    assert same(typedtd.load(path), mapped) and tensordict.load(path)["..", "../c"] == 0
    TensorDict({"b c": 2}).save(tmp_path / "raw", robust_key=False)
    assert (tmp_path / "raw" / "b c.memmap").exists() and typedtd.load(tmp_path / "raw")["b c"] == 2


# tensordict's keywords


def test_a_map_says_where_it_is(path):
    record = typedtd.load_memmap(path)
    assert (record.is_memmap(), record.is_locked, record.device.type) == (True, True, "cpu")
    assert (record.saved_path, record["inner"].saved_path) == (path, path / "inner")
    assert not record.is_shared() and "shared" not in repr(record.select("wide")[0])
    assert record["id"].filename == str(path / "id.memmap")


def test_memmap_in_place_keeps_nested_records(tmp_path):
    record = sample()
    inner = record["inner"]
    assert record.memmap_(tmp_path) is record and record["inner"] is inner
    inner["x"].fill_(5)
    assert typedtd.load(tmp_path)["inner", "x"].eq(5).all()
    assert record.memmap_().saved_path == tmp_path
    with refused("holds its own tensors"):
        record.at[0].memmap_()


def test_a_selection_that_has_a_name_is_mapped_in_place(tmp_path):
    kept = sample()[torch.tensor([True, False, True])]
    kept.memmap_(tmp_path)["id"].add_(1)
    assert ids_in(tmp_path) == kept["id"].tolist() == [1, 3]


def test_copy_existing_and_existsok(path):
    record, other = typedtd.load_memmap(path), path.with_name("other")
    for call in (record.memmap_, lambda to: record.memmap(to, False)):
        with refused("copy_existing=True", error=RuntimeError):
            call(other)
    record.memmap_(other, copy_existing=True)["id"].add_(1)
    assert (ids_in(path), ids_in(other)) == ([0, 1, 2], [1, 2, 3])
    with refused("existsok=True", error=FileExistsError):
        sample(2).memmap(path, existsok=False)
    assert ids_in(path) == [0, 1, 2]


@pytest.mark.parametrize("method", ["save", "dumps", "memmap", "memmap_", "consolidate"])
def test_return_early(method, tmp_path):
    future = getattr(sample(), method)(tmp_path / "r", num_threads=2, return_early=True)
    assert isinstance(future, TensorDictFuture) and same(future.result(), sample())
    assert ids_in(tmp_path / "r") == [0, 1, 2]


def test_memmap_like_never_erases_a_save(tmp_path):
    with dense()[0].expand(4).memmap_like(tmp_path) as record:
        record["id"][1] = 7
    assert dense(4).memmap_like(tmp_path)["id"].tolist() == [0, 7, 0, 0]
    with refused("left alone", error=FileExistsError):
        dense(5).memmap_like(tmp_path)


@pytest.mark.parametrize("name", ["save", "r.tdz", "r.safetensors"])
def test_ways_to_load(name, tmp_path):
    dense().dumps(path := tmp_path / name)
    assert same(Inner.load_memmap(path, subpath="inner"), dense()["inner"])
    with refused("no record at", error=FileFormatError):
        typedtd.load(path, subpath="inner/x")
    assert typedtd.load_memmap(path, device="meta")["wide"].is_meta
    private = typedtd.load_memmap(path, mode="r")
    private["id"].add_(1)
    assert not private.is_locked and ids_in(path) == [0, 1, 2]
    out = TensorDict(stale=torch.ones(3), batch_size=[3])
    assert typedtd.load(path, out=out) is out and same(out, dense())
    out.load_memmap_(path, mode="r+")["id"].add_(1)
    assert ids_in(path) == [1, 2, 3]
    with refused("locked", error=LockedError):
        dense().lock_().load_(path)
    with refused("batch size [2]"):
        dense(2).load_(path)


def test_fake_tensors_read_no_data(tmp_path):
    dense().save(tmp_path)
    with FakeTensorMode():
        wide = typedtd.load_memmap(tmp_path)["wide"]
    assert isinstance(wide, FakeTensor) and wide.shape == (3, 2, 3)


# Checksums


def test_every_file_is_verified(path):
    for file in [file for file in path.rglob("*") if file.is_file()]:
        flip(file, at := file.stat().st_size // 2)
        for read in (typedtd.load, typedtd.load_memmap):
            with refused(str(path), error=FileFormatError):
                read(path)
        flip(file, at)
    assert same(typedtd.load(path), sample())


def test_damage_gets_no_new_checksums_by_accident(path):
    flip(path / "id.memmap")
    with refused("id.memmap", "fails its checksum", error=FileFormatError):
        typedtd.load_memmap(path, subpath="inner")
    with refused("id.memmap", "fails its checksum", error=FileFormatError):
        typedtd.load_memmap(path / "inner")
    for options in ({}, {"mmap": True}):
        with refused("fails its checksum", error=FileFormatError):
            typedtd.load(path, verify=False, **options).dumps(path.with_name("copy"))
    with refused("fails its checksum", error=FileFormatError):
        typedtd.load(path)


def test_what_tensordict_changes(path):
    tensordict.load_memmap(path)["id"].add_(1)
    with refused("another program", "verify=False", error=FileFormatError):
        typedtd.load(path)
    with typedtd.load_memmap(path, verify=False):
        pass
    assert ids_in(path) == [1, 2, 3]
    tensordict.TensorDict(id=torch.arange(2), batch_size=[2]).save(path)
    assert typedtd.load_memmap(path)["id"].tolist() == ids_in(path) == [0, 1]


def test_rows_that_tensordict_appends_can_be_accepted(tmp_path):
    ones(1, "a").save(tmp_path)
    tensordict.append_memmap(tmp_path, tensordict.load(tmp_path).clone())
    with refused("another program", error=FileFormatError):
        typedtd.load(tmp_path)
    with typedtd.load_memmap(tmp_path, verify=False):
        pass
    gc.collect()
    assert same(typedtd.load(tmp_path), ones(2, "a"))


def test_a_nested_record_that_is_saved_anew(path):
    Inner.zeros([3]).save(path / "inner")
    typedtd.load_memmap(path)["inner", "x"].add_(1)
    gc.collect()
    assert typedtd.load(path)["inner", "x"].eq(1).all()


def test_closing_renews_the_checksums_and_leaves_nothing(path):
    before = names_in(path)
    ids = typedtd.load_memmap(path)["id"]
    ids[0] = 7
    assert ids_in(path) == [7, 1, 2]
    del ids
    gc.collect()
    assert names_in(path) == before
    assert ids_in(shutil.copytree(path, path.with_name("copy"))) == [7, 1, 2]


def write_and_die(path, value):
    record = typedtd.load_memmap(path)
    record["id"][0] = value
    os.kill(os.getpid(), signal.SIGKILL)


@posix
def test_a_kill_while_it_is_mapped(path):
    assert in_a_fork(write_and_die, path, 0) == -signal.SIGKILL
    assert typedtd.load_memmap(path)["id"].tolist() == [0, 1, 2]
    gc.collect()
    assert in_a_fork(write_and_die, path, 7) == -signal.SIGKILL
    with refused("not closed", error=FileFormatError):
        typedtd.load(path)
    with typedtd.load_memmap(path, verify=False):
        pass
    assert ids_in(path) == [7, 1, 2]


@posix
def test_processes_that_open_and_close_it_at_once(path):
    def count(row):
        for _ in range(10):
            with typedtd.load_memmap(path) as record:
                record["id"][row] += 1

    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=count, args=[row]) for row in range(3)]
    for action, worker in itertools.product(("start", "join"), workers):
        getattr(worker, action)()
    assert [worker.exitcode for worker in workers] == [0] * 3
    assert ids_in(shutil.copytree(path, path.with_name("copy"))) == [10, 11, 12]


@posix
def test_a_map_is_not_cut_off_from_its_files_in_silence(path):
    with typedtd.load_memmap(path) as record, refused("has it mapped", error=ValueError):
        sample(start=5).save(path)
    sample(start=5).save(path)
    with refused("replaced while", error=FileFormatError), record:
        record["id"].add_(1)
    assert ids_in(path) == [5, 6, 7]


# Changes arrive whole


def killed_at(number, change, path):
    calls = itertools.count()

    def deadly(function):
        def call(*args, **kwargs):
            if next(calls) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    for name in ("fsync", "replace", "rename", "unlink"):
        setattr(os, name, deadly(getattr(os, name)))
        if accessor := getattr(Path, "_accessor", None):  # Python 3.10 keeps its own references
            setattr(accessor, name, getattr(os, name))
    change(path)


def ones(rows, *keys):
    return TensorDict(dict.fromkeys(keys, torch.ones(rows, 500)), [rows])


CHANGES = {
    "save": (lambda path: ones(2, "a", ("b", "c")).save(path), ones(2, "a", ("b", "c"))),
    "append": (lambda path: typedtd.append_memmap(path, ones(2, "a", "b")), ones(3, "a", "b")),
    "add": (
        lambda path: typedtd.load_memmap(path).make_memmap_from_tensor("c", torch.ones(1, 500)),
        ones(1, "a", "b", "c"),
    ),
}


@posix
@pytest.mark.parametrize("has_notes", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_kill_or_a_full_disk_leaves_the_old_save_or_the_new(name, has_notes, tmp_path):
    (change, new), old, path = CHANGES[name], ones(1, "a", "b"), tmp_path / "save"
    old.dumps(path)
    if has_notes:
        (path / "notes.txt").write_text("mine")
    assert in_a_fork(lambda: (limit_files_to(1000), change(path))) == 1
    assert same(typedtd.load(path), old)
    states = []
    while in_a_fork(killed_at, len(states), change, path):
        states.append([same(typedtd.load(path), each) for each in (old, new)].index(True))
        old.save(path)
    assert states == sorted(states) and set(states) == {0, 1}
    assert same(typedtd.load(path), new) and (path / "notes.txt").exists() == has_notes
    assert not list(tmp_path.rglob(".typedtd-*"))


# Growing


def test_make_memmap(path):
    record, other = typedtd.load_memmap(path), typedtd.load_memmap(path)
    record.make_memmap(("new", "a"), [3, 2], dtype=torch.int8).fill_(1)
    record["inner"].make_memmap_from_tensor("b", torch.arange(3))
    record.make_memmap_from_tensor("zeros", torch.ones(3), copy_data=False)
    record.make_memmap("ragged", torch.tensor([[1], [2], [0]])).values().fill_(2)
    own = MemoryMappedTensor.ones(3, filename=path / "own.memmap")
    record.make_memmap_from_storage("own", own.untyped_storage(), [3])
    own.add_(1)
    assert record["new"].is_locked and "new" not in other
    assert other.memmap_refresh_() is other and same(other, record)
    del record, other, own
    gc.collect()
    for found in (typedtd.load(path), tensordict.load(path)):
        assert found["new", "a"].dtype is torch.int8 and found["new", "a"].sum() == 6
        assert found["inner", "b"].tolist() == [0, 1, 2] and not found["zeros"].any()
        assert found["ragged"][1].tolist() == [2, 2] and found["own"].tolist() == [2, 2, 2]


def test_what_make_memmap_refuses(path):
    record, elsewhere = typedtd.load_memmap(path), torch.ones(3).untyped_storage()
    (path / "mine.memmap").write_text("mine")
    before = names_in(path)
    with refused("a new key", unchanged=record):
        record.make_memmap("id", [3])
    with refused("[3]", unchanged=record):
        record.make_memmap(("a", "b"), [4])
    with refused("a storage that maps", unchanged=record):
        record.make_memmap_from_storage("a", elsewhere, [3])
    with refused("in the way", unchanged=record, error=FileExistsError):
        record.make_memmap("mine", [3])
    with refused("extra"):
        Inner.load_memmap(path / "inner").make_memmap("extra", [3])
    assert names_in(path) == before
    with refused("Call memmap_() first"):
        sample().make_memmap("a", [3])
    with refused("A file has fixed keys"):
        sample().memmap(path.with_suffix(".safetensors")).make_memmap("a", [3])


def test_make_memmap_without_a_directory():
    record = TensorDict(a=torch.ones(2), batch_size=[2]).memmap_()
    record.make_memmap("b", [2]).add_(3)
    assert record.is_memmap() and record["b"].tolist() == [3, 3]


@pytest.mark.parametrize("is_theirs", [False, True])
def test_append_memmap(is_theirs, tmp_path):
    dense().save(path := tmp_path / "save", format="tensordict")
    if is_theirs:
        tensordict.load(path).clone().save(path := tmp_path / "theirs")
    record = typedtd.load_memmap(path)
    typedtd.append_memmap(path, dense(2, start=3))
    assert len(record) == 3 and same(record.memmap_refresh_(), dense(5))
    del record
    gc.collect()
    assert same(typedtd.load(path), dense(5))
    assert tensordict.load(path)["id"].tolist() == [0, 1, 2, 3, 4]


def test_append_memmap_names_every_fault_and_changes_nothing(path):
    rows = sample().exclude("wide").update({"id": torch.ones(3), "extra": torch.ones(3)})
    with refused() as caught:
        typedtd.append_memmap(path, rows.replace(tag=MetaData("other")))
    assert {f.path[0] for f in caught.value.errors} == {"id", "wide", "extra", "tag", "tokens"}
    with refused("part of the save", error=FileFormatError):
        typedtd.append_memmap(path / "inner", sample()["inner"])
    assert same(typedtd.load(path), sample())


def test_appending_does_not_hide_damage(tmp_path):
    dense().save(tmp_path)
    flip(tmp_path / "id.memmap")
    typedtd.append_memmap(tmp_path, dense())
    with refused("id.memmap", "fails its checksum", error=FileFormatError):
        typedtd.load(tmp_path)


def test_a_later_version_is_refused(path):
    ledger = json.loads((path / "typedtd.json").read_text())
    (path / "typedtd.json").write_text(json.dumps(ledger | {"format": 2}))
    with refused("format is 2", error=FileFormatError):
        Mixed.load(path)


def test_a_mapped_record_is_mapped_again_with_a_field_replaced_or_removed(path):
    record = TensorDict(a=torch.ones(2), b=torch.ones(2), c=torch.ones(2), batch_size=[2])
    record.memmap_(path).unlock_()
    held = record.pop("b")
    record["a"] = torch.zeros(2, 3)
    with refused("b.memmap", "mapped for writing", error=ValueError):
        record.memmap_(path)
    del held
    record.memmap_(path)["a"][0] = 5
    loaded = TensorDict.load(path)
    assert (sorted(loaded.keys()), loaded["a"].sum()) == (["a", "c"], 15)
