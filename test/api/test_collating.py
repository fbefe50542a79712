"""Collating samples that differ in several dimensions."""

from typing import Annotated

import torch
from support import refused
from torch import Tensor
from torch.nn.functional import pad

from typedtd import TypedTensorDict, collate

IMAGES = [torch.rand(3, 2, 4), torch.rand(3, 5, 1)]
SAMPLES = [{"image": image} for image in IMAGES]
PADDED = torch.stack([pad(IMAGES[0], (0, 0, 0, 3)), pad(IMAGES[1], (0, 3))])


class Photo(TypedTensorDict):
    image: Annotated[Tensor, torch.float32, "3 ~h ~w"]


def test_every_dimension_that_differs_is_padded_or_kept_ragged():
    assert collate(SAMPLES, pad_keys=["image"])["image"].equal(PADDED)
    assert collate(SAMPLES, nested_keys=["image"])[1]["image"].equal(IMAGES[1])
    assert collate(SAMPLES, pad_keys={"image": (-1, 1)})["image"].equal(PADDED)


def test_a_mask_has_the_named_or_declared_dimensions_in_every_batch():
    photos = [Photo(**sample) for sample in SAMPLES]
    for samples, keys in [(SAMPLES, {"image": (1, 2)}), (photos, ["image"])]:
        assert collate(samples, pad_keys=keys, mask_key="m")["m", "image"].equal(PADDED[:, 0] > 0)
        assert collate(samples[:1], pad_keys=keys, mask_key="m")["m", "image"].shape == (1, 2, 4)


def test_what_cannot_be_collated():
    with refused("image:", "pad_keys={key: (1, 2)}"):
        collate(SAMPLES, pad_keys=["image"], mask_key="m")
    with refused("image: expected dimensions of"):
        collate(SAMPLES, pad_keys={"image": 3})
    with refused("only in axis 1"):
        collate(SAMPLES, pad_keys={"image": 1})
    with refused("image:"):
        collate([*SAMPLES, {"image": torch.rand(3)}], pad_keys=["image"])
