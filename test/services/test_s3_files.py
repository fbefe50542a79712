"""Files, folders and patterns in a bucket."""

import os
import traceback

import fsspec
import pytest
import torch
from buckets import KEY, SECRET
from support import Portable, ids_of, listed, plain, portable, refused
from torch.utils.data import DataLoader

import typedtd
from typedtd._cli import main
from typedtd._io.paths import place

RECORD = portable(ids_of(4))


def same(one, other):
    return listed(one.to_dict()) == listed(other.to_dict())


@pytest.fixture
def options(bucket, s3, monkeypatch):
    """The keys are in these alone. The endpoint stays in the environment too, to be safe."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    return {"key": KEY, "secret": SECRET, "endpoint_url": s3.endpoint}


@pytest.mark.parametrize("name", ["a", "a.parquet", "a.jsonl.gz", "a.h5", "a.tdz", "a/"])
def test_every_format(bucket, options, name):
    url = f"{bucket}/x[1] y?/{name}"
    for record in (portable(ids_of(2)), RECORD):
        record.save(url, storage_options=options)
        assert same(Portable.load(url, storage_options=options), record)


def test_zarr(bucket, options):
    pytest.importorskip("zarr")
    record = plain(a=torch.arange(4))
    record.to_zarr(f"{bucket}/z", storage_options=options)
    assert same(typedtd.from_zarr(f"{bucket}/z", storage_options=options)[1:3], record[1:3])


def test_listings_are_paged_and_never_stale(bucket, s3):
    s3.page_size = 2
    fsspec.filesystem("s3", skip_instance_cache=True).pipe(f"{bucket}/t/_SUCCESS", b"")
    for count in range(1, 6):
        plain(n=torch.tensor([count])).save(f"{bucket}/t/k=1/{count * 3}.parquet")
        for source in (f"{bucket}/t", f"{bucket}/t/*/*.parquet"):
            assert typedtd.load(source)["n"].tolist() == list(range(1, count + 1))
    assert main(["convert", f"{bucket}/t", f"{bucket}/all.csv"]) == 0
    assert typedtd.load(f"{bucket}/all.csv")["k"].tolist() == [1] * 5


def test_only_the_columns_are_fetched(bucket, s3):
    record = plain(id=torch.arange(4000), big=torch.rand(4000, 200))
    record.save(f"{bucket}/a.parquet")
    s3.requests.clear()
    assert same(typedtd.load(f"{bucket}/a.parquet", keys=["id"]), record.select("id"))
    assert sum(request.size for request in s3.requests) < record["big"].nbytes / 20
    assert len(s3.requests) < 10


def test_a_refused_upload_leaves_the_old_file_and_shows_no_key(bucket, options, s3):
    RECORD.save(url := f"{bucket}/a.parquet", storage_options=options)
    s3.fail(403, "PUT")
    with refused(url, error=PermissionError) as caught:
        RECORD[:1].save(url, storage_options=options)
    assert caught.value.__context__ is None
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert same(Portable.load(url, storage_options=options), RECORD)


def test_a_key_that_may_only_write(bucket, s3):
    s3.fail(403, "HEAD", times=100)
    RECORD.save(f"{bucket}/a.parquet")
    with refused("a.parquet", error=PermissionError):
        Portable.load(f"{bucket}/a.parquet")


def test_a_password_in_the_url(bucket, s3):
    with pytest.raises(ValueError, match=r"s3://tests/.*takes no login") as caught:
        Portable.load(bucket.replace("://", f"://me:a/{SECRET}@") + "/a.csv")
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers(bucket, options):
    RECORD.save(file := place(f"{bucket}/a.parquet", options))
    loader = DataLoader(
        [0, 1], None, collate_fn=lambda _: Portable.load(file).id, num_workers=1, timeout=60
    )
    assert [ids.tolist() for ids in loader] == [[0, 1, 2, 3]] * 2
    assert same(Portable.load(file), RECORD)
