"""Datasets: writing from several processes, reading in any order, and faults."""

import contextlib
import json
import multiprocessing
import pickle
import shutil
import sys
from typing import Annotated

import pytest
import torch
from children import die_at_call, write_rows, write_with_a_full_disk
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, Inner, Mixed, assert_rows, ids_of, mixed, plain, refused
from torch import Tensor
from torch.utils.data import DataLoader

import typedtd
from typedtd import FileFormatError, TensorDict, TypedTensorDict, ValidationError, field
from typedtd._cli import main

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")
MANIFEST, COMMIT = "typedtd-dataset.json", "commits/000000000001.json"


def start(target, *arguments):
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start()
    return process


def ended(process):
    process.join(60)
    return process.exitcode


def files(path):
    """The shards, and any drafts that hold data."""
    found = [*path.glob("*.safetensors"), *path.glob(".writers/*/*.safetensors")]
    return {entry.name for entry in found}


def listed_files(path):
    commits = [json.loads(file.read_text()) for file in path.glob("commits/*.json")]
    return {shard["file"] for commit in commits for shard in commit["shards"]}


@pytest.fixture(scope="module", params=["rows", "fields"])
def path(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("dataset")
    with Mixed.writer(folder, layout=request.param, shard_bytes=1000) as writer:
        writer.append(mixed(torch.tensor(0)))
        writer.append(mixed(ids_of(0)))
        writer.append(mixed(ids_of(19, start=1)))
    assert len(files(folder)) > 2
    return folder


@given(st.lists(st.integers(-20, 19), max_size=8))
def test_rows_in_any_order(path, rows):
    assert_rows(Mixed.open(path)[rows], ids_of(20)[rows])


def test_reading(path):
    dataset, ids = Mixed.open(path), ids_of(20)
    assert isinstance(dataset, torch.utils.data.Dataset)
    assert len(dataset) == 20
    dataset[:].zero_(), dataset[3].zero_()
    for index in (3, -1, slice(2, 17, 3), torch.tensor([19, 0])):
        assert_rows(dataset[index], ids[index])
    assert_rows(torch.stack(list(dataset)), ids)
    assert_rows(TensorDict.open(path)[5:], ids[5:])
    assert_rows(Mixed.load(path, verify=True), ids)
    assert len(pickle.dumps(dataset)) < 2000
    for index in (20, [0, -21], [0.5], torch.ones(20).bool()):
        with pytest.raises(IndexError):
            dataset[index]
    with refused("as Inner", "x: expected"):
        Inner.open(path)


@pytest.mark.parametrize("method", [None, "spawn", *["fork"] * (sys.platform != "win32")])
def test_data_loader(path, method):
    options = {"num_workers": 1, "multiprocessing_context": method} if method else {}
    whole = torch.cat(list(DataLoader(Mixed.open(path), 6, shuffle=True, **options)))
    assert sorted(whole.id.tolist()) == list(range(20))
    assert_rows(whole, whole.id)


def test_readers_see_only_what_is_committed(tmp_path):
    rows = mixed(ids_of(8))
    with contextlib.suppress(KeyboardInterrupt), Mixed.writer(tmp_path, shard_bytes=500) as writer:
        dataset = Mixed.open(tmp_path)
        writer.append(rows)
        rows.zero_()
        assert len(Mixed.open(tmp_path)) == 0
        writer.commit()
        assert (len(dataset), writer.committed) == (0, 8)
        writer.append(mixed(ids_of(8)))
        raise KeyboardInterrupt
    dataset.refresh()
    assert_rows(dataset[:], ids_of(8))
    assert files(tmp_path) == listed_files(tmp_path)
    with pytest.raises(ValueError, match="closed"):
        writer.append(rows)


def test_many_single_rows(tmp_path):
    with Inner.writer(tmp_path) as writer:
        for row in (rows := Inner.rand([600])):
            writer.append(row)
    assert len(files(tmp_path)) == 1
    assert Inner.open(tmp_path)[:].x.equal(rows.x)


def test_rows_must_agree_with_the_dataset(tmp_path):
    with Mixed.writer(tmp_path / "d") as early, Mixed.writer(tmp_path / "d") as late:
        early.append(mixed(ids_of(2)))
        late.append(mixed(ids_of(2)).replace(tag="other"))
        early.commit()
        with refused("tag:"):
            late.commit()
        late.abort()
        with refused("wide: expected float32", "in these rows"):
            early.append(mixed(ids_of(2)).replace(wide=torch.ones(2, 2, 3).double()))
        with refused("Mixed"):
            early.append(Inner.rand([2]))
    assert len(Mixed.open(tmp_path / "d")) == 2
    with refused("as Inner"):
        Inner.writer(tmp_path / "d")
    with refused("neither empty nor a dataset", error=FileFormatError):
        Mixed.writer(tmp_path)
    with refused("not a dataset", error=FileFormatError):
        Mixed.open(tmp_path)


def test_a_later_class_reads_and_extends_it(tmp_path):
    class Later(TypedTensorDict, version=2):
        y: Annotated[Tensor, torch.float32, "2"] = field(was="x")

    with Inner.writer(tmp_path) as writer:
        writer.append(Inner.zeros([2]))
    with Later.writer(tmp_path) as writer:
        writer.append(Later(y=torch.ones(1, 2)))
    assert Later.open(tmp_path)[[2, 0]].y[:, 0].tolist() == [1, 0]


@posix
def test_several_writers(tmp_path):
    writers = [start(write_rows, tmp_path, f"actor {n}", 100 * n, 30) for n in range(3)]
    assert [ended(writer) for writer in writers] == [0] * 3
    whole = Mixed.load(tmp_path, verify=True)
    assert sorted(whole.id.tolist()) == [100 * n + row for n in range(3) for row in range(30)]
    assert_rows(whole, whole.id)


@posix
def test_a_writer_killed_at_every_point(tmp_path):
    for number in range(1000):
        path, log = tmp_path / str(number), multiprocessing.Value("q", 0, lock=False)
        if ended(start(die_at_call, number, path, "actor", 0, 6, log)) == 0:
            break
        rows = len(Mixed.open(path)) if (path / MANIFEST).exists() else 0
        assert rows in (log.value, log.value + 3)
        if rows:
            assert_rows(Mixed.load(path, verify=True), ids_of(rows))
        write_rows(path, "actor", 0, 9)
        assert_rows(Mixed.load(path, verify=True), ids_of(9))
        assert files(path) == listed_files(path)
    assert 40 < number < 999


@posix
def test_a_commit_can_be_tried_again_once_there_is_room(tmp_path):
    assert ended(start(write_with_a_full_disk, tmp_path, 20_000)) == 0
    assert_rows(Mixed.load(tmp_path, verify=True), ids_of(3003))
    assert files(tmp_path) == listed_files(tmp_path)


@pytest.fixture(scope="module")
def spare(path, tmp_path_factory):
    return shutil.copytree(path, tmp_path_factory.mktemp("spare") / "d")


@contextlib.contextmanager
def holding(path, data):
    before = path.read_bytes()
    path.write_bytes(data)
    try:
        yield
    finally:
        path.write_bytes(before)


@given(st.data())
def test_damage_is_refused_or_harmless(spare, data):
    victim = spare / data.draw(
        st.sampled_from([MANIFEST, COMMIT] * 3 + ["latest-version.txt"] + sorted(files(spare)))
    )
    raw = victim.read_bytes()
    at, cut = data.draw(st.integers(0, len(raw) - 1)), data.draw(st.sampled_from([0, 1, 1, 10**9]))
    patch = data.draw(
        st.sampled_from([b"", b"0", b"9", b"9" * 30, b"-", b'"', b"[" * 5000, b"\xff"])
    )
    with holding(victim, raw[:at] + patch + raw[at + cut :]):
        try:
            record = Mixed.load(spare, verify=True)
        except (FileFormatError, ValidationError) as error:
            assert str(spare) in str(error)
        else:
            assert_rows(record, ids_of(20))


JUNK = st.sampled_from([None, True, -1, 0, 1, 3, 2**70, 0.5, "", "int64", "qint8", [], [2**40], {}])


@given(st.sampled_from(["offset", "dtype", "shape", "tensor"]), JUNK)
def test_a_damaged_packed_field(tmp_path_factory, member, junk):
    path = tmp_path_factory.getbasetemp() / "packed"
    plain(a=torch.ones(3, 2), b=ids_of(3)).save(path, layout="rows")
    raw = path.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:end])
    document = json.loads(header["__metadata__"]["typedtd.record"])
    document["tree"]["entries"]["a"][member] = junk
    header["__metadata__"]["typedtd.record"] = json.dumps(document)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + raw[end:])
    with contextlib.suppress(FileFormatError):
        assert typedtd.load(path, verify=False)["a"].shape == (3, 2)
    with refused(str(path), error=FileFormatError):
        typedtd.load(path, verify=True)


@pytest.mark.parametrize("name", ["../{}", "/{}", "sub/{}", "..\\{}", "{}\n"])
@pytest.mark.parametrize("file", [MANIFEST, "commits/000000000034.json"])
def test_a_list_of_shards_cannot_point_outside(tmp_path, name, file):
    spare = shutil.copytree(ROOT / "test/io/golden/dataset-v2", tmp_path / "d")
    document = json.loads((spare / file).read_text())
    document["shards"][0]["file"] = name.format(document["shards"][0]["file"])
    damaged = holding(spare / file, json.dumps(document).encode())
    with damaged, refused("is not the name of a shard", error=FileFormatError):
        Mixed.open(spare)


@posix
def test_a_shard_cannot_be_a_link(path, tmp_path):
    copy = shutil.copytree(path, tmp_path / "d")
    shard = copy / min(files(copy))
    shard.symlink_to(shard.rename(tmp_path / "outside"))
    with refused("not a regular file", error=FileFormatError):
        Mixed.open(copy)


def test_commands(path, tmp_path, capsys, monkeypatch):
    def run(*arguments):
        return main(list(map(str, arguments))), "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    assert "a valid Mixed (20 rows" in run("validate", "support:Mixed", path)[1]
    assert run("validate", "support:Inner", path)[0] == 1
    assert run("validate", path)[0] == run("diff", "support:Mixed", path)[0] == 0
    assert "20 rows in" in run("inspect", path)[1]
    assert "~" in run("infer", path)[1]
    assert run("convert", path, "whole.safetensors")[0] == 0
    assert run("convert", "whole.safetensors", "again/")[0] == 0
    assert run("migrate", "again", "moved", "--schema", "support:Mixed")[0] == 0
    assert run("convert", "again", "moved")[0] == run("convert", "again", "again/x.npz")[0] == 2
    assert_rows(Mixed.open("moved")[:], ids_of(20))
    shard = tmp_path / "moved" / min(files(tmp_path / "moved"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\xff")
    status, output = run("validate", "moved")
    assert (status, "fails its checksum" in output) == (1, True)
    assert run("convert", "moved", "never")[0] == 1
    assert not (tmp_path / "never").exists()


def test_golden_dataset():
    assert_rows(Mixed.load(ROOT / "test/io/golden/dataset-v1", verify=True), ids_of(5))


def test_a_value_that_cannot_be_stored_is_refused_by_append(tmp_path):
    with TensorDict.writer(tmp_path) as writer:
        with refused("note: expected a value that can be stored"):
            writer.append(TensorDict({"note": typedtd.Rows([object()])}, [1]))
        writer.append(TensorDict({"text": typedtd.Rows(["a"])}, [1]))
    assert TensorDict.open(tmp_path)[:]["text"] == ["a"]


def test_an_append_that_fails_adds_no_row(tmp_path, monkeypatch):
    rows, save, saves = Inner(x=ids_of(20, 2).float()), Inner._save, []

    def filling_up(*arguments):
        saves.append(None)
        if len(saves) == 2:
            raise OSError("no space left")
        save(*arguments)

    monkeypatch.setattr(typedtd._api.files.FileMethods, "_save", filling_up)
    with Inner.writer(tmp_path, shard_bytes=32) as writer:
        writer.append(rows[:2])
        with pytest.raises(OSError, match="no space"):
            writer.append(rows[2:])
        writer.append(rows[2:])
    assert Inner.open(tmp_path)[:].x.equal(rows.x)
    assert files(tmp_path) == listed_files(tmp_path)


@pytest.mark.parametrize("layout", ["rows", "fields"])
def test_python_values_are_copied_in_and_out(tmp_path, layout):
    class Lists(TypedTensorDict):
        id: Tensor
        each: typedtd.NonTensor[list[int]]
        shared: typedtd.MetaData[list[int]]

    rows = Lists(id=ids_of(1), each=typedtd.Rows([[1]]), shared=[2], batch_size=[1])
    with Lists.writer(tmp_path, layout=layout) as writer:
        writer.append(rows)
        rows.each[0].append(0), rows.shared.append(0)
    dataset = Lists.open(tmp_path)
    row = dataset[0]
    row.shared.append(0)
    assert (dataset[:].each, dataset[:].shared) == ([[1]], [2])


@posix
def test_a_fork_cannot_use_or_end_its_parents_writer(tmp_path):
    def child():
        with pytest.raises(ValueError, match="another process"):
            writer.append(Inner.zeros([1]))
        writer.__exit__(None)
        writer._committer._life.close()  # as the end of its interpreter does

    with Inner.writer(tmp_path, shard_bytes=16) as writer:
        writer.append(Inner.zeros([5]))
        assert ended(start(child)) == 0
        Inner.writer(tmp_path).close()
        assert len(Inner.open(tmp_path)) == 0
    assert len(Inner.open(tmp_path)) == 5


def test_loading_a_dataset_without_rows(tmp_path):
    Inner.writer(tmp_path).close()
    with pytest.raises(FileFormatError, match="no rows have been committed"):
        Inner.load(tmp_path)


@pytest.mark.parametrize("layout", ["rows", "fields"])
def test_a_ragged_batch_is_appended(tmp_path, layout):
    steps, words = [torch.ones(2), torch.zeros(1)], [["a", "b"], ["c"]]
    runs = TensorDict(step=steps, word=words, batch_size=[2, -1])
    with TensorDict.writer(tmp_path, layout=layout) as writer:
        writer.append(runs)
        writer.append(runs[1:])
    found = TensorDict.open(tmp_path)[[2, 0]]
    assert found.batch_size == (2, -1)
    assert found["word"].tolist() == [["c"], ["a", "b"]]
    assert found.flatten()["step"].tolist() == [0, 1, 1]
    with Mixed.writer(tmp_path / "typed") as writer, refused("a ragged batch", "flatten()"):
        writer.append(runs)


def test_a_typed_lazy_stack_writes_and_opens_a_dataset_of_its_class(tmp_path):
    stack = typedtd.lazy_stack(list(mixed(ids_of(2, 3))))
    with stack.writer(tmp_path) as writer:
        writer.append(stack)
    assert_rows(stack.open(tmp_path)[:], ids_of(2, 3))


def test_plain_rows_that_hold_a_typed_record_can_be_added_again(tmp_path):
    rows = TensorDict(inner=Inner.rand([3]), batch_size=[3])
    for _ in range(2):
        with TensorDict.writer(tmp_path) as writer:
            writer.append(rows)
            writer.append(rows.to_tensordict())
    assert TensorDict.load(tmp_path)["inner", "x"].equal(rows["inner", "x"].repeat(4, 1))
