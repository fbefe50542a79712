"""Categorical distributions whose values are one-hot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical


def _encode(index: Tensor, count: int) -> Tensor:
    """Unlike `one_hot`, it reads no values, so it works inside `vmap`."""
    return (index.unsqueeze(-1) == torch.arange(count, device=index.device)).long()


def _unpadded(tensor: Tensor | None) -> Tensor | None:
    is_padded = tensor is not None and tensor.ndim > 1 and tensor.shape[-1] == 1
    return tensor.squeeze(-1) if tensor is not None and is_padded else tensor


def rand_one_hot(values: Tensor, do_softmax: bool = True) -> Tensor:
    """A one-hot `int64` sample of logits, or without `do_softmax` of probabilities."""
    dist = Categorical(logits=values) if do_softmax else Categorical(probs=values)
    return _encode(dist.sample(), values.shape[-1])  # type: ignore[no-untyped-call]


class OneHotCategorical(Categorical):
    """A `Categorical` that gives and takes one-hot `int64` tensors, and not indices.

    Args:
        logits: The categories go along the last dimension, or the one before a last of size 1.
        probs: Probabilities, in place of the logits.
        kwargs: For `Categorical`.
    """

    num_params: int = 1

    def __init__(
        self, logits: Tensor | None = None, probs: Tensor | None = None, **kwargs: Any
    ) -> None:
        super().__init__(_unpadded(probs), _unpadded(logits), **kwargs)

    @property
    def mode(self) -> Tensor:
        """The likeliest category; the first, if several are."""
        return _encode(self.logits.argmax(-1), self.param_shape[-1])

    @property
    def deterministic_sample(self) -> Tensor:
        """The mode."""
        return self.mode

    @property
    def mean(self) -> Tensor:
        """The probabilities."""
        return self.probs

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A sample without gradients."""
        return _encode(super().sample(torch.Size(sample_shape)), self.param_shape[-1])  # type: ignore[no-untyped-call]

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A floating one-hot sample, with the gradient of a Gumbel softmax of temperature 1."""
        logits = self.logits.expand((*sample_shape, *self.param_shape))
        noise = torch.empty_like(logits).exponential_().clamp_min(torch.finfo(logits.dtype).tiny)
        soft = (logits - noise.log()).softmax(-1)
        return _encode(soft.argmax(-1), self.param_shape[-1]) + (soft - soft.detach())

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-probability of one-hot values."""
        if value.shape[-1:] != self.param_shape[-1:]:
            raise ValueError(
                f"expected one-hot values of {self.param_shape[-1]} categories, not shape "
                f"{list(value.shape)}"
            )
        index = (value.byte() if value.dtype is torch.bool else value).argmax(-1)
        return super().log_prob(index)  # type: ignore[no-any-return, no-untyped-call]

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every value, along a new first dimension."""
        return _encode(super().enumerate_support(expand), self.param_shape[-1])  # type: ignore[no-untyped-call]
