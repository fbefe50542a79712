"""A batch of token sequences of different lengths, as in language-model fine-tuning."""

from typing import Annotated

import torch
from annotated_types import Ge, Le
from torch import Tensor

from typedtd import Finite, Floating, MetaData, NonTensor, TypedTensorDict, field, fill


class TokenBatch(TypedTensorDict):
    """Sequences without padding. Every `~tokens` field has the same length in each row."""

    ids: Annotated[Tensor, torch.int64, "~tokens", Ge(0)]
    loss_mask: Annotated[Tensor, torch.bool, "~tokens"] = fill(True)
    logprobs: Annotated[Tensor, Floating, "~tokens", Le(0)] | None = None
    reward: Annotated[Tensor, torch.float32, "", Finite] | None = None
    prompt: NonTensor[str]
    tokenizer: MetaData[str]
    temperature: MetaData[float] = field(default=1.0)
    stop: MetaData[list[str]] = field(default_factory=list)
