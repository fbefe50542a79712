"""Ranged reads of record files from a real S3 server."""

import threading

import pytest
import torch
from support import Inner, ids_of, refused
from torch.utils.data import DataLoader

import typedtd
from typedtd import FileFormatError, TensorDict

ROWS = Inner(x=ids_of(80_000, 2).float())


def wide(start=0):
    ids = ids_of(2000, start=start)
    return TensorDict(id=ids, obs=ids[:, None] + torch.arange(256.0), batch_size=[2000])


def test_a_key_takes_three_small_requests(s3, bucket):
    wide().save(url := f"{bucket}/r.safetensors")
    s3.reset()
    assert typedtd.load(url, keys=["id"])["id"].equal(ids_of(2000))
    assert [request.method for request in s3.requests][-3:] == ["HEAD", "GET", "GET"]
    assert sum([request.size for request in s3.requests]) < 30_000


@pytest.mark.parametrize("new", [wide(1), wide()[:3]], ids=["as long", "shorter"])
def test_a_file_that_is_replaced_after_its_header_was_read(s3, bucket, tmp_path, new):
    def replacing(ask):
        reply = ask()
        typedtd.load(tmp_path / "new").save(url)
        return reply

    new.save(tmp_path / "new")
    wide().save(url := f"{bucket}/r.safetensors")
    s3.on(replacing, "GET", "r.safetensors")
    with refused(url, "changed or removed while", error=FileFormatError):
        typedtd.load(url, keys=["obs"])


@pytest.fixture
def dataset(bucket):
    with Inner.writer(bucket) as writer:
        for part in ROWS.chunk(2):
            writer.append(part)
            writer.commit()
    return Inner.open(bucket)


def test_the_requests_for_a_batch_run_at_once(s3, dataset):
    def meeting(ask):
        barrier.wait(30)
        return ask()

    dataset[[0, -1]]
    rows, barrier = [10_000, 30_000, 50_000, 70_000], threading.Barrier(4)
    s3.reset()
    s3.on(meeting, times=4)
    assert dataset[rows].x.equal(ROWS.x[rows])
    assert [request.size for request in s3.requests] == [1 << 14] * 4


def test_a_reply_that_is_spoilt_on_its_way(s3, dataset):
    def spoiling(ask):
        status, headers, body = ask()
        return status, headers, bytes([body[0] ^ 1]) + body[1:]

    s3.on(spoiling, "GET", ".safetensors")
    with refused("fails its checksum", error=FileFormatError):
        dataset[20_000]
    assert dataset[20_000].x.equal(ROWS.x[20_000])


def test_forked_workers(dataset):
    rows = [0, 79_999, 5, 41_000]
    dataset[rows[:2]]
    loader = DataLoader(dataset, 2, sampler=rows, num_workers=2, multiprocessing_context="fork")
    assert torch.cat(list(loader)).x.equal(ROWS.x[rows])
