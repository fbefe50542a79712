"""A folder of Parquet files as one table, beside pyarrow's reader and a copy to tensors."""

import sys
import tempfile
import timeit
from typing import Annotated

import pyarrow.parquet as pq
import torch
from timing import machine, print_table
from torch import Tensor

import typedtd

FILES, ROWS = (2, 10) if "--tiny" in sys.argv else (50, 20_000)


class Row(typedtd.TypedTensorDict):
    id: Annotated[Tensor, torch.int64, ""]
    obs: Annotated[Tensor, torch.float32, "32"]


def by_hand(folder, keys):
    table = pq.read_table(folder, columns=keys, page_checksum_verification=True)
    arrays = {name: table[name].combine_chunks() for name in table.column_names}
    return {
        name: torch.tensor((array.flatten() if name == "obs" else array).to_numpy())
        for name, array in arrays.items()
    }


def compare(folder, keys):
    ways = [
        lambda: by_hand(folder, keys),
        lambda: Row.load(folder, keys=keys),
        lambda: typedtd.load(folder, keys=keys),
    ]
    times = [min(timeit.repeat(way, number=1, repeat=3)) for way in ways]
    return [str(keys or "all"), *[f"{t * 1e3:.0f} ms, {t / times[0]:.1f}x" for t in times]]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for at in range(FILES):
            Row(id=torch.arange(ROWS), obs=torch.rand(ROWS, 32)).save(f"{folder}/{at}.parquet")
        print(f"{machine()}\n{FILES} files of {ROWS:,} rows")
        rows = [compare(folder, keys) for keys in (None, ["id"])]
        print_table(["Keys", "pyarrow", "With a class", "Without"], rows)
