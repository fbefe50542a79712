"""An image with any number of labelled boxes."""

from typing import Annotated

import torch
from annotated_types import Ge, Interval
from torch import Tensor

from typedtd import MetaData, NonTensor, TypedTensorDict, validator


class Detection(TypedTensorDict):
    """One sample at batch size `[]`. Stacking samples, as a DataLoader does, makes a batch."""

    image: Annotated[Tensor, torch.uint8, "3 height width"]
    boxes: Annotated[Tensor, torch.float32, "~objects 4", Interval(ge=0, le=1)]
    """Left, top, right and bottom, as fractions of the image's size."""
    labels: Annotated[Tensor, torch.int64, "~objects", Ge(0)]
    file: NonTensor[str]
    classes: MetaData[tuple[str, ...]]

    @validator
    def corners_are_in_order(self) -> Tensor:
        """A box's left and top are at most its right and bottom."""
        boxes = self.flatten().boxes.unbind()
        ordered = [bool((box[:, :2] <= box[:, 2:]).all()) for box in boxes]
        return torch.tensor(ordered, dtype=torch.bool).view(self.batch_size)
