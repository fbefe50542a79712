"""What the other tests assume of the server and its proxy."""

from concurrent.futures import ThreadPoolExecutor

import fsspec


def test_of_many_conditional_puts_one_succeeds(bucket, s3):
    files = fsspec.filesystem("s3")

    def create(job):
        try:
            files.pipe_file(f"{bucket}/{job // 8}", str(job).encode(), mode="create")
        except OSError:
            return False
        return True

    with ThreadPoolExecutor(8) as pool:
        winners = [job for job, won in enumerate(pool.map(create, range(80))) if won]
    assert winners == [int(files.cat_file(f"{bucket}/{name}")) for name in range(10)]
    assert [request.status for request in s3.requests].count(412) >= 70


def test_replies_are_paged_and_dropped(bucket, s3):
    files = fsspec.filesystem("s3")
    s3.drop("PUT")
    for name in range(5):
        files.pipe_file(f"{bucket}/{name}", b"x")
    s3.page_size = 2
    assert len(files.ls(bucket)) == 5
    assert [request.method for request in s3.requests] == ["PUT"] * 6 + ["GET"] * 3
