"""Bytes, requests and time to read one key and 256 random rows from an S3 server on loopback.

    python test/benchmarks/remote.py [ROWS]

It needs s3fs, and SeaweedFS's `weed` on PATH. Each reply is delayed, as a real store's is.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import s3fs
import torch
from timing import machine, print_table

import typedtd
from typedtd import TensorDict

sys.path.insert(0, str(Path(__file__).parents[1]))
from buckets import BUCKET, proxied, seaweed

ROWS = int(sys.argv[1]) if len(sys.argv) > 1 else 120_000
ROW_GROUP = 1024
DELAY = 0.02
ROUNDS = 2


def write(store):
    """The same rows of 1 kB as a record file, a dataset and a Parquet file."""
    record = TensorDict(
        obs=torch.rand(ROWS, 256), reward=torch.rand(ROWS), id=torch.arange(ROWS), batch_size=[ROWS]
    )
    record.save(f"s3://{BUCKET}/rows.safetensors")
    with TensorDict.writer(f"s3://{BUCKET}/dataset") as writer:
        writer.append(record)
    columns = {key: record[key].numpy() for key in ("reward", "id")}
    columns["obs"] = pa.FixedSizeListArray.from_arrays(record["obs"].flatten().numpy(), 256)
    with store.open(f"{BUCKET}/rows.parquet", "wb") as file:
        options = {"use_dictionary": False, "compression": "none", "write_page_checksum": True}
        pq.write_table(pa.table(columns), file, row_group_size=ROW_GROUP, **options)
    return record


def cases(store, rows):
    """By task, the ways to do it. Each gives the rewards, and opens its file anew."""
    url = f"s3://{BUCKET}/rows.safetensors"

    def parquet():
        file = store.open(f"{BUCKET}/rows.parquet", cache_type="none")
        return pq.ParquetFile(file, pre_buffer=True, page_checksum_verification=True)

    def parquet_rows():
        groups, ranks = np.unique(rows // ROW_GROUP, return_inverse=True)
        table = parquet().read_row_groups(groups.tolist())
        return table.take(ranks * ROW_GROUP + rows % ROW_GROUP)["reward"]

    return {
        "one key": {
            "typedtd": lambda: typedtd.load(url, keys=["reward"])["reward"],
            "typedtd, the whole file": lambda: typedtd.load(url)["reward"],
            "pyarrow on Parquet": lambda: parquet().read(["reward"])["reward"],
        },
        "256 rows": {
            "typedtd": lambda: TensorDict.open(f"s3://{BUCKET}/dataset")[rows]["reward"],
            "typedtd, the whole file": lambda: typedtd.load(url)["reward"][rows],
            "pyarrow on Parquet": parquet_rows,
        },
    }


def delayed(ask):
    time.sleep(DELAY)
    return ask()


def measure(proxy, read, expected):
    times = []
    for _ in range(ROUNDS):
        proxy.requests.clear()
        start = time.perf_counter()
        found = read()
        times.append(time.perf_counter() - start)
        assert np.array_equal(found.numpy() if torch.is_tensor(found) else found, expected)
    return sum([request.size for request in proxy.requests]), len(proxy.requests), min(times)


def main():
    torch.manual_seed(0)
    rows, table = np.random.default_rng(0).integers(ROWS, size=256), []
    with tempfile.TemporaryDirectory() as folder, seaweed(Path(folder)) as port:  # noqa: SIM117
        with proxied(port) as proxy:
            for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
                del os.environ[name]
            os.environ.update(proxy.environment)
            rewards = write(store := s3fs.S3FileSystem())["reward"].numpy()
            proxy.on(delayed, times=float("inf"))
            for task, ways in cases(store, rows).items():
                expected = rewards if task == "one key" else rewards[rows]
                found = {way: measure(proxy, read, expected) for way, read in ways.items()}
                for way, (nbytes, requests, seconds) in found.items():
                    figures = f"{nbytes / 1e6:.2f}", str(requests), f"{seconds * 1e3:.0f}"
                    table.append([task, way, *figures, f"{seconds / found['typedtd'][2]:.1f}x"])
    print(f"{machine()}; {ROWS:,} rows of 1 kB, and {DELAY * 1e3:.0f} ms more for each request")
    print_table(["Task", "Way", "MB", "Requests", "ms", "Against typedtd"], table)


if __name__ == "__main__":
    main()
