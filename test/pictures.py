"""A class with every sort of field that has several ragged dimensions, and its model in lists."""

import math
from typing import Annotated

import torch
from torch import Tensor

from typedtd import TypedTensorDict


class Picture(TypedTensorDict):
    id: Annotated[Tensor, torch.int64, ""]
    objects: Annotated[Tensor, torch.bool, "~n ~h ~w"]
    image: Annotated[Tensor, torch.uint8, "3 ~h ~w"]
    flow: Annotated[Tensor, torch.float32, "~h ~w 2"]
    boxes: Annotated[Tensor, torch.float32, "~n 4"]
    links: Annotated[Tensor, torch.float32, "~n ~n"]


KEYS = ("objects", "image", "flow", "boxes", "links")


def row_of(number, scale=1):
    """Rows 1 and 2 have as many pixels. Every third has no objects."""
    n, h, w = number % 3, (1 + number % 4) * scale, (2, 3, 2, 1, 5)[number % 5] * scale
    shapes = [(n, h, w), (3, h, w), (h, w, 2), (n, 4), (n, n)]
    objects, image, *rest = [torch.arange(math.prod(s)).view(s) + number for s in shapes]
    values = [objects % 2 == 0, (image % 100).byte(), *[tensor / 2 for tensor in rest]]
    return {"id": torch.tensor(number), **dict(zip(KEYS, values, strict=True))}


def pictures(numbers, scale=1):
    rows = [row_of(number, scale) for number in numbers]
    columns = {key: [row[key] for row in rows] for key in KEYS}
    return Picture(id=torch.tensor(numbers, dtype=torch.int64), **columns, batch_size=[len(rows)])


def assert_pictures(record, numbers, scale=1):
    numbers = torch.as_tensor(numbers)
    assert record["id"].tolist() == numbers.tolist()
    for row, number in zip(record.reshape(-1), numbers.reshape(-1).tolist(), strict=True):
        for key, value in row_of(number, scale).items():
            torch.testing.assert_close(row[key], value, rtol=0, atol=0)
