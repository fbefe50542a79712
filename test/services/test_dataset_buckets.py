"""Datasets in a bucket: many writers, kills, and replies that fail, get lost or come in pages."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading

import fsspec
import pytest
import torch
from buckets import SECRET
from children import write_rows
from support import ROOT, Inner, Mixed, assert_rows, ids_of, mixed, refused
from torch.utils.data import DataLoader

import typedtd
from typedtd import FileFormatError
from typedtd._cli import main
from typedtd._io import creating

ROWS = Inner(x=ids_of(40, 2).float())


@pytest.fixture
def hasty(monkeypatch):
    """Options with which the client does not try again, and our own pauses made short."""
    monkeypatch.setattr(creating, "_PAUSES", (0, 0, 0))
    return {"config_kwargs": {"retries": {"total_max_attempts": 1}}}


def names(url):
    return [name.rpartition("/")[2] for name in fsspec.filesystem("s3").ls(url, refresh=True)]


def shard_count(url):
    return sum(name.endswith(".safetensors") for name in names(url))


def start(target, *arguments):
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start()
    return process


def test_several_writers_and_a_compaction(bucket, s3):
    s3.page_size = 3
    writers = [start(write_rows, bucket, f"actor {n}", 100 * n, 12) for n in range(3)]
    write_rows(bucket, "actor 3", 300, 6)
    typedtd.compact(bucket, prune=True)
    assert [writer.join(60) or writer.exitcode for writer in writers] == [0] * 3
    whole = Mixed.load(bucket)
    expected = [100 * n + row for n in range(4) for row in range(12 if n < 3 else 6)]
    assert sorted(whole.id.tolist()) == expected
    assert_rows(whole, whole.id)
    assert main(["compact", bucket, "--prune"]) == main(["validate", bucket]) == 0
    assert shard_count(bucket) == 1
    loader = DataLoader(Mixed.open(bucket), 16, num_workers=1, multiprocessing_context="fork")
    assert_rows(torch.cat(list(loader)), whole.id)


def test_a_fork_leaves_its_parents_connections_alone(bucket, s3):
    """If they were spoilt, a request would get no answer, and be sent again."""
    write_rows(bucket, "actor", 0, 3)
    start(lambda: (write_rows(bucket, "actor", 0, 6), gc.collect())).join()
    s3.requests.clear()
    assert len(Mixed.open(bucket)) == 6
    attempts = [request.headers["amz-sdk-request"] for request in s3.requests]
    assert {attempt.partition(";")[0] for attempt in attempts} == {"attempt=1"}


def test_two_classes_race_for_a_new_dataset(bucket, s3):
    def overtake(ask):
        other = threading.Thread(target=first.close)
        other.start(), other.join()
        return ask()

    first, second = Inner.writer(bucket), Mixed.writer(bucket)
    first.append(ROWS), second.append(mixed(ids_of(2)))
    s3.on(overtake, "PUT", "commits/")
    with refused("as Mixed"), second:
        pass
    assert (Inner.load(bucket).x.equal(ROWS.x), shard_count(bucket)) == (True, 1)


@pytest.mark.parametrize("applied", [False, True])
@pytest.mark.parametrize("target", [".safetensors", "commits/", "latest-version"])
def test_a_writer_that_is_killed(bucket, s3, target, applied):
    def kill(ask):
        if applied:
            ask()
        os.kill(writer.pid, signal.SIGKILL)

    write_rows(bucket, "actor", 0, 3)
    s3.on(kill, "PUT", target)
    writer = start(write_rows, bucket, "actor", 0, 9)
    assert writer.join(60) or writer.exitcode == -signal.SIGKILL
    is_made = target == "latest-version" or (applied and target == "commits/")
    assert len(Mixed.open(bucket)) == 3 + 3 * is_made
    write_rows(bucket, "actor", 0, 9)
    assert_rows(Mixed.load(bucket), ids_of(9))


def test_a_lost_reply_that_the_client_asks_for_again(bucket, s3):
    with Inner.writer(bucket) as writer:
        writer.append(ROWS)
        s3.requests.clear(), s3.drop("PUT", "commits/")
    assert 412 in [request.status for request in s3.requests]
    assert (writer.version, Inner.load(bucket).x.equal(ROWS.x)) == (1, True)


@pytest.mark.parametrize(("status", "applied"), [(409, False), (500, False), (500, True)])
def test_a_put_that_fails_for_a_while(bucket, s3, hasty, status, applied):
    with Inner.writer(bucket, storage_options=hasty) as writer:
        writer.append(ROWS)
        s3.fail(status, "PUT", "commits/", times=2, applied=applied)
    assert (writer.version, Inner.load(bucket).x.equal(ROWS.x)) == (1, True)


@pytest.mark.parametrize("ending", ["close", "abort"])
def test_a_failed_commit_that_arrives_late(bucket, s3, hasty, ending):
    def hold(ask):
        delayed.append(ask)
        return 400, [], b""

    delayed, writer = [], Inner.writer(bucket, storage_options=hasty)
    writer.append(ROWS[:4])
    s3.on(hold, "PUT", "commits/", times=3)
    with pytest.raises(OSError, match="commits/"):
        writer.commit()
    writer.append(ROWS[4:])
    if ending == "close":
        s3.on(lambda ask: (delayed[0](), ask())[1], "PUT", "commits/")
        writer.close()
    else:
        writer.abort(), delayed[0]()
    assert Inner.load(bucket).x.equal(ROWS.x if ending == "close" else ROWS.x[:4])


def test_a_failed_read_is_no_shorter_dataset(bucket, s3, hasty):
    write_rows(bucket, "actor", 0, 6)
    for target in ("latest-version", "000000000002.json", "000000000003.json"):
        s3.fail(500, "GET", target)
        with pytest.raises(OSError, match=target):
            Mixed.open(bucket, storage_options=hasty)
    fsspec.filesystem("s3").rm_file(f"{bucket}/commits/000000000002.json")
    with refused("version 2 is missing", error=FileFormatError):
        Mixed.open(bucket)


@pytest.mark.parametrize("reason", ["ignores the condition", "has no conditional writes"])
def test_a_server_that_cannot_create_atomically(bucket, s3, hasty, reason):
    s3.ignores_conditions = True
    if "has no" in reason:
        s3.fail(501, "PUT", times=9)
    with refused("cannot create a file atomically", reason, error=OSError):
        Inner.writer(bucket, storage_options=hasty)
    assert not [
        request for request in s3.requests if ".json" in request.target and request.method == "PUT"
    ]


def test_requests_do_not_grow_with_the_dataset(bucket, s3):
    counts = []
    with Inner.writer(bucket) as writer:
        for row in ROWS[:35]:
            s3.requests.clear(), writer.append(row), writer.commit()
            counts.append(len(s3.requests))
    assert counts[2] == counts[30] == counts[34] <= 8
    s3.requests.clear()
    dataset = Inner.open(bucket)
    assert len(s3.requests) <= 10
    s3.requests.clear(), dataset.refresh()
    assert (len(s3.requests), len(dataset)) == (3, 35)


def test_format_1_and_the_commands(bucket, tmp_path, capsys):
    fsspec.filesystem("s3").put(f"{ROOT}/test/io/golden/dataset-v1/", f"{bucket}/a", recursive=True)
    cached = Mixed.open(
        f"simplecache::{bucket}/a", storage_options={"cache_storage": str(tmp_path)}
    )
    for first in (5, 6):
        with Mixed.writer(f"{bucket}/a") as writer:
            writer.append(mixed(ids_of(1, start=first)))
        cached.refresh()
    assert_rows(cached[:], ids_of(7))
    assert main(["convert", f"{bucket}/a", f"{bucket}/b/"]) == main(["inspect", f"{bucket}/a"]) == 0
    assert "version  2" in capsys.readouterr().out
    assert_rows(Mixed.load(f"{bucket}/b"), ids_of(7))


def test_no_credentials_in_a_pickle(bucket):
    write_rows(bucket, "actor", 0, 6)
    dataset = Mixed.open(bucket, version=1, storage_options={"key": "k", "secret": SECRET})
    assert_rows(dataset[:], ids_of(3))
    assert SECRET.encode() not in pickle.dumps(dataset) + repr(dataset).encode()
    assert_rows(pickle.loads(pickle.dumps(dataset))[:], ids_of(3))
