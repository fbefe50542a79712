"""Reading, off pairs of successive steps, where episodes end and where there is padding."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..._base.keys import Path
from .episodes import (
    FLAG_PATHS,
    agents_of,
    boundary_paths,
    last_steps,
    list_mark_paths,
    masks_of,
    misfit,
    padding_of,
    tail_of,
)
from .places import Flags
from .returns import Rewards


class Scalars(NamedTuple):
    """The fast path of a rule, for steps with whole ids, and one value of each flag and mask."""

    ids: list[Path]
    flags: list[Path]
    masks: list[Path]

    @classmethod
    def of(
        cls, steps: Any, ids: list[Path], flags: list[Path], masks: list[Path]
    ) -> Scalars | None:
        """The fast path, if steps like these can take it."""
        fits = [not steps._find(path).is_floating_point() for path in ids]
        fits += [steps._find(path).dtype is torch.bool for path in masks]
        fits += [not tail_of(steps, steps._find(path)) for path in [*flags, *masks]]
        return cls(ids, flags, masks) if all(fits) else None

    def read(self, pairs: Any) -> tuple[Flags, Flags]:
        """What the rule gives for the first of each pair of steps."""
        ids, flags, masks = [
            [pairs._find(path).numpy(force=True).reshape(-1, 2) for path in paths] for paths in self
        ]
        last, padding = np.zeros((2, pairs._batch[0]), np.bool_)
        for each in ids:
            last |= each[:, 0] != each[:, 1]
        for each in flags:
            last |= each[:, 0]
        for each in masks:
            padding |= ~each[:, 0]
            last |= ~each[:, 1]
        return last | padding, padding


class Marks(Protocol):
    """A rule for which steps belong together. Equal rules share their results."""

    def list_paths(self) -> list[Path]:
        """The keys that it reads, where the steps have them."""

    def read(self, steps: Any) -> tuple[Tensor, Tensor]:
        """The steps that the next one in time does not follow, and those that are padding."""

    def simplify(self, steps: Any) -> Scalars | None:
        """The fast path for steps like these, which `read` has taken; or None."""


class EpisodeMarks(NamedTuple):
    """An episode goes on while one of its agents does."""

    trajectory_key: Path | None = None
    done_key: Path | frozenset[Path] | None = None

    def list_paths(self) -> list[Path]:
        return list_mark_paths(*self)

    def read(self, steps: Any) -> tuple[Tensor, Tensor]:
        ids, flags = boundary_paths(steps, *self)
        last = last_steps(steps, ids, flags)
        masks = {p: mask for p, mask in masks_of(steps, ids).items() if mask.dtype is torch.bool}
        if not masks:
            return last, torch.zeros_like(last)
        padding = _for_all(steps, padding_of(steps, masks, agents_of(steps, flags), last.device))
        return last | padding | padding.roll(-1), padding

    def simplify(self, steps: Any) -> Scalars | None:
        ids, flags = boundary_paths(steps, *self)
        return Scalars.of(steps, ids, flags, [*masks_of(steps, ids)])


class ReturnMarks(NamedTuple):
    """A transition reaches as far as one of `n_step_transitions` does."""

    reward_key: Path
    trajectory_key: Path | None
    done_key: Path | frozenset[Path] | None

    def list_paths(self) -> list[Path]:
        return list_mark_paths(self.trajectory_key, self.done_key, reward=self.reward_key)

    def read_rewards(self, steps: Any) -> Rewards:
        """The rewards of some steps, with their ends."""
        if not steps._has(self.reward_key):
            hint = "If they are elsewhere, pass reward_key="
            raise misfit(steps, self.reward_key, "the rewards, for n_step", "nothing", hint)
        return Rewards(steps, self.reward_key, None, self.trajectory_key, self.done_key)

    def read(self, steps: Any) -> tuple[Tensor, Tensor]:
        rewards = self.read_rewards(steps)
        return _for_all(steps, rewards.find_shared_stops()), _for_all(steps, rewards.padding)

    def simplify(self, steps: Any) -> Scalars | None:
        rewards = self.read_rewards(steps)
        return Scalars.of(steps, rewards.ids, [*rewards.flags], [*rewards.masks])


class PaddingMarks(NamedTuple):
    """Only padding matters."""

    masks: tuple[Path, ...]

    @classmethod
    def find(cls, steps: Any) -> PaddingMarks | None:
        """The rule for rows like these, if they have a mask that can mark padding."""
        agents = agents_of(steps, FLAG_PATHS)
        masks = [
            path
            for path, mask in masks_of(steps, []).items()
            if mask.dtype is torch.bool and (own := tail_of(steps, mask)) == agents[: len(own)]
        ]
        return cls(tuple(masks)) if masks else None

    def list_paths(self) -> list[Path]:
        return list(self.masks)

    def read(self, steps: Any) -> tuple[Tensor, Tensor]:
        masks = {path: steps._find(path) for path in self.masks}
        agents = max([tail_of(steps, mask) for mask in masks.values()], key=len)
        padding = _for_all(steps, padding_of(steps, masks, agents, masks[self.masks[0]].device))
        return padding | padding.roll(-1), padding

    def simplify(self, steps: Any) -> Scalars | None:
        return Scalars.of(steps, [], [], list(self.masks))


def _for_all(steps: Any, marks: Tensor) -> Tensor:
    """In the batch size of the steps, whether all agents have a mark."""
    return marks.reshape(*steps._batch, -1).all(-1)
