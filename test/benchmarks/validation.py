"""Scanning values, and validating JSON Lines, against what people write by hand.

python test/benchmarks/validation.py
"""

import json
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Annotated

import pydantic
import torch
from annotated_types import Interval
from timing import machine, print_table, ratio
from torch import Tensor

from typedtd import Finite, NonTensor, TypedTensorDict


class Numbers(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "4", Finite]
    action: Annotated[Tensor, torch.int64, "", Interval(ge=0, lt=2)]
    reward: Annotated[Tensor, torch.float32, "", Finite, Interval(ge=0, le=1)]
    done: Annotated[Tensor, torch.bool, ""]


class Line(Numbers):
    note: NonTensor[str]


class LineModel(pydantic.BaseModel):
    obs: Annotated[list[pydantic.FiniteFloat], pydantic.Field(min_length=4, max_length=4)]
    action: Annotated[int, Interval(ge=0, lt=2)]
    reward: Annotated[pydantic.FiniteFloat, Interval(ge=0, le=1)]
    done: bool
    note: str


def with_masks(record):
    assert record.obs.isfinite().all()
    assert record.reward.isfinite().all()
    assert ((record.action >= 0) & (record.action < 2)).all()
    assert ((record.reward >= 0) & (record.reward <= 1)).all()


def with_reductions(record):
    assert record.obs.sum().isfinite()
    low, high = record.action.aminmax()
    assert low >= 0 and high < 2
    low, high = record.reward.aminmax()
    assert low >= 0 and high <= 1


def with_pydantic(path):
    with path.open("rb") as file:
        rows = [LineModel.model_validate_json(line) for line in file]
    columns = {name: [getattr(row, name) for row in rows] for name in LineModel.model_fields}
    return {name: c if name == "note" else torch.tensor(c) for name, c in columns.items()}


def write_lines(path, count):
    columns = {key: value.tolist() for key, value in Numbers.rand([count]).items()}
    with path.open("w") as file:
        for at in range(count):
            row = {key: column[at] for key, column in columns.items()}
            file.write(json.dumps({**row, "note": f"step {at}"}) + "\n")


def alternating(functions, operand, rounds):
    times = [[] for _ in functions]
    for _ in range(rounds):
        for found, function in zip(times, functions, strict=True):
            start = time.perf_counter()
            function(operand)
            found.append((time.perf_counter() - start) * 1e3)
    return times


def row(name, ours, theirs):
    cost = ratio(ours, theirs)
    return [name, f"{median(ours):.1f}", f"{median(theirs):.1f}", f"{cost:.2f}x"]


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = []
    for count in (1_000_000, 10_000_000):
        functions = [Numbers.validate, with_masks, with_reductions]
        ours, masks, reductions = alternating(functions, Numbers.rand([count]), 21)
        rows.append(row(f"validate(), {count:,} rows; masks and all()", ours, masks))
        rows.append(row(f"validate(), {count:,} rows; sum and aminmax", ours, reductions))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        for count, rounds in [(100_000, 7), (1_000_000, 1)]:
            write_lines(path, count)
            functions = [lambda path: Line.load(path).validate(), with_pydantic]
            times = alternating(functions, path, rounds)
            rows.append(row(f"{count:,} JSON lines; a pydantic model each", *times))
    print_table(["Job; by hand", "typedtd ms", "By hand ms", "Time / by hand"], rows)
    print(f"\n{machine()}, one thread")


if __name__ == "__main__":
    main()
