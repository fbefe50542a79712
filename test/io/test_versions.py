"""A dataset's versions: how commits are found, what they cost, and how shards are merged."""

import errno
import gc
import json
import os
import pickle
import shutil
import uuid
from pathlib import Path
from typing import Annotated

import pytest
import torch
from harm import flip
from support import ROOT, Inner, Mixed, assert_rows, ids_of, mixed, refused

import typedtd
from typedtd import FileFormatError, TensorDict, TypedTensorDict, field
from typedtd._cli import main
from typedtd._io.formats.datasets import committing, compacting, cutting, history, shards

GOLDEN = ROOT / "test/io/golden"
ROWS = Inner(x=ids_of(80, 2).float())


def commit_each(path, parts, cls=Inner, **options):
    with cls.writer(path, **options) as writer:
        for part in parts:
            writer.append(part)
            writer.commit()
    return path


def commit_file(path, version):
    return path / f"commits/{version:012}.json"


@pytest.fixture
def path(tmp_path):
    return commit_each(tmp_path / "d", ROWS[:8].split(2))


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that are read whole, and of the folders that are listed."""
    names = []

    def noting(method):
        return lambda path: (names.append(path.name), method(path))[1]

    for name in ("read_bytes", "iterdir"):
        monkeypatch.setattr(Path, name, noting(getattr(Path, name)))
    return names


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_each_commit_makes_a_version(tmp_path, scheme):
    path = f"{scheme}{tmp_path}/{uuid.uuid4().hex}"
    with Inner.writer(path) as writer:
        dataset = Inner.open(path)
        for part in ROWS[:6].split(2):
            writer.append(part)
            writer.commit(), writer.commit()
        assert (writer.version, dataset.version, len(dataset)) == (3, 0, 0)
    dataset.refresh()
    assert "version 3, 6 rows in 3 shards" in repr(dataset)
    assert [len(Inner.open(path, version=n)) for n in range(4)] == [0, 2, 4, 6]
    copy = pickle.loads(pickle.dumps(Inner.open(path, version=2)))
    assert (copy.version, copy[:].x.equal(ROWS.x[:4])) == (2, True)
    for version in (4, -1):
        with refused("versions 0 to 3", error=ValueError):
            Inner.open(path, version=version)
    for version in ("1", True, 1.0):
        with refused("an integer", error=TypeError):
            Inner.open(path, version=version)


def test_the_cost_does_not_grow(tmp_path, reads, monkeypatch):
    def cost(action):
        reads.clear()
        action()
        return len(reads)

    def append():
        commit_each(tmp_path, [ROWS[:1]])

    append()
    early = cost(append)
    commit_each(tmp_path, ROWS[:64].split(1))
    assert cost(append) == early
    assert not {"commits", tmp_path.name} & set(reads)
    assert cost(lambda: Inner.open(tmp_path)) <= 8
    dataset = Inner.open(tmp_path)
    append()
    assert (cost(dataset.refresh), cost(dataset.refresh), len(dataset)) == (4, 3, 68)


def test_summaries_of_summaries_and_lost_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(committing, "SPANS", spans := (4, 2, 1))
    commit_each(tmp_path, ROWS[:9].split(1))
    whole = history.read_version(tmp_path, spans=(1,))
    summaries = sorted(tmp_path.glob("commits/*.jsonl"))
    assert len(summaries) == 6
    for summary in summaries:
        assert history.read_version(tmp_path, spans=spans) == whole
        summary.unlink()


@pytest.mark.parametrize("version", [1, 3, 4])
@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda file: flip(file, 20), lambda f: f.write_text("")]
)
def test_a_lost_commit_is_an_error(path, version, harm):
    harm(commit_file(path, version))
    for read in (Inner.open, Inner.load, typedtd.compact):
        with refused(commit_file(path, version).name, error=FileFormatError):
            read(path)
    assert len(Inner.open(path, version=version - 1)) == 2 * version - 2


def test_the_note_of_the_latest_version_may_be_behind_or_lost(path):
    note = path / "latest-version.txt"
    for text in ("1", "", "junk"):
        note.write_text(text)
        assert Inner.open(path).version == 4
    note.unlink(), commit_file(path, 2).unlink()
    with refused("version 2 is missing", error=FileFormatError):
        Inner.open(path)


def test_a_commit_of_another_dataset(path, tmp_path):
    other = commit_each(tmp_path / "other", ROWS[:8].split(2))
    shutil.copyfile(commit_file(other, 3), commit_file(path, 3))
    with refused("does not follow version 2", error=FileFormatError):
        Inner.open(path)


def test_a_dataset_that_is_made_anew(path):
    dataset, writer = Inner.open(path), Inner.writer(path)
    writer.append(ROWS)
    shutil.rmtree(path)
    commit_each(path, ROWS[20:25].split(1))
    dataset.refresh()
    assert dataset[:].x.equal(ROWS.x[20:25])
    writer.abort()


def test_a_commit_that_fails_after_it_was_made(path, monkeypatch):
    def interrupted(*arguments):
        create(*arguments)
        raise KeyboardInterrupt

    create = committing.create
    for ending in ("close", "abort"):
        writer, start = Inner.writer(path, name="a"), len(Inner.open(path))
        writer.append(ROWS[start : start + 2])
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(committing, "create", interrupted), writer.commit()
        writer.append(ROWS[start + 2 : start + 4])
        getattr(writer, ending)()
    assert Inner.load(path).x.equal(ROWS.x[:14])
    with Inner.writer(path, name="a") as writer:
        assert writer.committed == 6


def test_the_drafts_of_another_machine_are_left_alone(path):
    writer = Inner.writer(path, shard_bytes=8)
    writer.append(ROWS[8:12])
    writer._committer._life.close()  # as where locks do not reach from machine to machine
    next(path.glob(".writers/*/host")).write_text("elsewhere")
    Inner.writer(path).close()
    writer.close()
    assert Inner.load(path).x.equal(ROWS.x[:12])


def test_stores_that_cannot_create_atomically(tmp_path, monkeypatch):
    def link(*arguments):
        raise OSError(errno.EPERM, "not permitted")

    with refused("cannot create a file atomically", "dir://", error=OSError):
        Inner.writer("dir://d", storage_options={"path": str(tmp_path), "target_protocol": "file"})
    monkeypatch.setattr(os, "link", link)
    with refused("cannot create a file atomically", "hard links", error=OSError):
        Inner.writer(tmp_path)
    assert not (tmp_path / "typedtd-dataset.json").exists()


def test_shards_that_other_processes_write(path):
    with Inner.writer(path, shard_bytes=16) as writer:
        order = pickle.loads(pickle.dumps(writer._delegate()))
        late, _, early = [
            cutting.write_shards(Inner, path, order, [ROWS[n : n + 4]]) for n in (12, 8, 8)
        ]
        writer._take(early), writer._take(late)
    dataset = Inner.open(path)
    assert (dataset.version, dataset[:].x.equal(ROWS.x[:16])) == (5, True)
    assert len(list(path.glob("*.safetensors"))) == 8


def test_format_1_becomes_version_0(tmp_path):
    path = shutil.copytree(GOLDEN / "dataset-v1", tmp_path / "d")
    dataset, manifest = Mixed.open(path), path / "typedtd-dataset.json"
    with refused("as Inner"):
        Inner.writer(path)
    assert json.loads(manifest.read_text())["typedtd_dataset"] == 1
    commit_each(path, [mixed(ids_of(2, start=5))], Mixed)
    assert json.loads(manifest.read_text())["typedtd_dataset"] == 2  # which 0.1 refuses
    assert dataset.version == 0
    dataset.refresh()
    assert_rows(dataset[:], ids_of(7))
    assert_rows(Mixed.open(path, version=0)[:], ids_of(5))


def test_golden_dataset_of_format_2(tmp_path, capsys):
    path = shutil.copytree(GOLDEN / "dataset-v2", tmp_path / "d")
    assert_rows(Mixed.load(path), ids_of(38))
    assert typedtd.load(path, keys=["id"])["id"].equal(ids_of(38))
    assert_rows(Mixed.open(path, version=3)[:], ids_of(8))
    with Mixed.writer(path, name="actor") as writer:
        assert (writer.version, writer.committed) == (34, 33)
    assert main(["inspect", str(path)]) == main(["validate", str(path)]) == 0
    assert "version  34" in capsys.readouterr().out
    commit_file(path, 7).unlink()
    assert (len(Mixed.open(path)), main(["validate", str(path)])) == (38, 1)


# Compaction


@pytest.mark.parametrize("layout", ["rows", "fields"])
@pytest.mark.parametrize("rest", [(), (2,)])
def test_compaction_keeps_the_rows(tmp_path, layout, rest):
    ids = ids_of(9, *rest)
    commit_each(tmp_path, mixed(ids).split(2), Mixed, layout=layout, name="a")
    assert typedtd.compact(tmp_path) == typedtd.compact(tmp_path) == 6
    dataset = Mixed.open(tmp_path)
    assert "in 1 shard)" in repr(dataset)
    assert_rows(dataset[:], ids)
    assert_rows(Mixed.open(tmp_path, version=2)[:], ids[:4])
    assert len(list(tmp_path.glob("*.safetensors"))) == 6
    with Mixed.writer(tmp_path, name="a") as writer:
        assert writer.committed == 9


def test_compaction_of_ragged_batches_and_odd_values(tmp_path):
    steps = [torch.ones(2).bfloat16(), torch.zeros(1).bfloat16()]
    runs = TensorDict(step=steps, word=[["a", b"b"], [None]], batch_size=[2, -1])
    commit_each(tmp_path, [runs, runs[1:], runs], TensorDict)
    typedtd.compact(tmp_path, prune=True)
    found = TensorDict.load(tmp_path)
    assert found["word"].tolist() == [["a", b"b"], [None], [None], ["a", b"b"], [None]]
    assert found.flatten()["step"].tolist() == [1, 1, 0, 0, 1, 1, 0]


def test_compaction_of_images(tmp_path):
    class Photo(TypedTensorDict):
        pixels: Annotated[torch.Tensor, torch.float32, "3 ~h ~w"]

    images = [torch.rand(3, 1 + n, 4 - n) for n in range(4)]
    parts = [Photo(pixels=images[n : n + 2], batch_size=[2]) for n in (0, 2)]
    assert typedtd.compact(commit_each(tmp_path, parts, Photo), prune=True) == 3
    assert all(map(torch.equal, Photo.load(tmp_path).pixels.unbind(), images))


def test_shards_of_two_versions_of_a_class_are_merged_apart(path):
    class Later(TypedTensorDict, version=2):
        y: torch.Tensor = field(was="x")

    commit_each(path, Later(y=ROWS.x[8:12], batch_size=[4]).split(2), Later)
    typedtd.compact(path, prune=True)
    assert len(list(path.glob("*.safetensors"))) == 2
    assert Later.load(path).y.equal(ROWS.x[:12])


@pytest.mark.parametrize("held", [0, 1 << 28])
def test_readers_and_writers_outlast_pruning(path, monkeypatch, held):
    gc.collect()
    monkeypatch.setattr(shards, "_HELD_BYTES", held)
    dataset = Inner.open(path, version=3)
    with Inner.writer(path, shard_bytes=16) as writer:
        writer.append(ROWS[8:12])
        typedtd.compact(path, prune=True)
    assert (dataset[:].x.equal(ROWS.x[:6]), dataset.version, len(dataset)) == (True, 3, 6)
    assert Inner.open(path, version=1)[:].x.equal(ROWS.x[:2])
    dataset.refresh()
    assert dataset[:].x.equal(ROWS.x[:12])


@pytest.mark.parametrize("rival", ["appends", "compacts"])
def test_a_commit_during_a_compaction(path, monkeypatch, rival):
    def interrupted(*arguments):
        monkeypatch.undo()
        commit_each(path, [ROWS[8:10]])
        if rival == "compacts":
            typedtd.compact(path, prune=True)
        return compacting.publish(*arguments)

    monkeypatch.setattr(compacting, "publish", interrupted)
    assert typedtd.compact(path, prune=True) == 6
    assert Inner.load(path).x.equal(ROWS.x[:10])
    assert len(list(path.glob("*.safetensors"))) == (2 if rival == "appends" else 1)


def test_a_damaged_shard_is_not_merged(path):
    flip(next(path.glob("*2.safetensors")))
    with refused("fails its checksum", error=FileFormatError):
        typedtd.compact(path, prune=True)
    assert (Inner.open(path).version, len(list(path.glob("*.safetensors")))) == (4, 4)


def test_the_command(path, capsys):
    size = 2 * next(path.glob("*.safetensors")).stat().st_size + 9
    assert main(["compact", str(path), "--shard-bytes", str(size)]) == 0
    assert "version 5 has 2 shards in place of 4" in capsys.readouterr().out
    assert main(["compact", str(path), "--shard-bytes", "9", "--prune"]) == 0
    assert "removed 4 merged shards" in capsys.readouterr().out
    assert main(["compact", str(path / "nothing")]) == 2
    assert not (path / "nothing").exists()
    assert Inner.load(path).x.equal(ROWS.x[:8])
