"""Batch operations on images of different sizes, against a list of tensors.

Run it as `python test/benchmarks/images.py [ROWS]`.
"""

import statistics
import sys
from typing import Annotated

import torch
from timing import interleaved, machine, print_table, ratio
from torch import Tensor

from typedtd import TypedTensorDict


class Photo(TypedTensorDict):
    image: Annotated[Tensor, torch.float32, "3 ~h ~w"]


def padded(images):
    height, width = (max(image.shape[dim] for image in images) for dim in (1, 2))
    whole = torch.zeros(len(images), 3, height, width)
    mask = torch.zeros(len(images), height, width, dtype=torch.bool)
    for at, image in enumerate(images):
        whole[at, :, : image.shape[1], : image.shape[2]] = image
        mask[at, : image.shape[1], : image.shape[2]] = True
    return whole, mask


CASES = {
    "Copy shuffled rows": ("batch[order]", "[images[at].clone() for at in order.tolist()]"),
    "Collate rows": ("torch.stack(rows)", "[image.clone() for image in images]"),
    "Scale": ("batch * 2", "[image * 2 for image in images]"),
    "Mean of each row": ("batch.mean('feature')", "torch.stack([i.mean() for i in images])"),
    "Pad, with a mask": ("batch.to_padded_tensor(mask_key='mask')", "padded(images)"),
}


def main(count):
    torch.manual_seed(0)
    table = []
    for low, high in ((4, 12), (48, 96)):
        images = [torch.rand(3, *torch.randint(low, high, (2,))) for _ in range(count)]
        batch = Photo(image=images)
        names = {"images": images, "batch": batch, "rows": list(batch)}
        names |= {"order": torch.randperm(count), "torch": torch, "padded": padded}
        for name, statements in CASES.items():
            ours, theirs = interleaved(statements, names, 21)
            times = [f"{statistics.median(each):,.0f}" for each in (ours, theirs)]
            table.append([name, f"{low} to {high}", *times, f"{ratio(ours, theirs):.2f}"])
    print(machine())
    print_table([f"{count} images", "Sides", "typedtd, µs", "List, µs", "Ratio"], table)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 128)
