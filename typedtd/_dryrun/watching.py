"""Watching torch's operations during a call: which one fails, and which broadcasts by mistake."""

from __future__ import annotations

import contextlib
import itertools
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .sizes import Dimensions

_BROADCASTING = frozenset(
    """
    add addcdiv addcmul and atan2 binary_cross_entropy_with_logits bitwise_and bitwise_or
    bitwise_xor broadcast_tensors clamp clamp_max clamp_min clip copysign div divide eq floor_divide
    floordiv fmax fmin fmod ge gt huber_loss hypot isclose kl_div l1_loss le lerp logaddexp
    logical_and logical_or logical_xor lt masked_fill max maximum min minimum mod mse_loss mul
    multiply ne or pow remainder smooth_l1_loss sub subtract true_divide truediv where xlogy xor
    radd rsub rmul rdiv rtruediv rpow rand ror rxor gaussian_nll_loss poisson_nll_loss
    """.split()  # noqa: SIM905
)
_RESIZING = ("getitem", "narrow", "diff", "cat", "concat", "pad", "conv1d", "conv2d", "conv3d")
_LIBRARIES = tuple(
    {str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<"}
    | {sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")}
)
_TORCH = str(Path(torch.__file__).parent)


def is_users(code: CodeType) -> bool:
    """Whether code is the project's own."""
    return not code.co_filename.startswith(_LIBRARIES)


class Place(NamedTuple):
    """Where a frame was at some moment, and its variables then."""

    code: CodeType
    step: int
    line: int
    variables: Mapping[str, Any]

    @classmethod
    def of(cls, frame: FrameType, step: int | None = None, line: int | None = None) -> Place:
        """Where a frame is, or where a traceback says that it was."""
        known = {**frame.f_globals, **frame.f_locals} if is_users(frame.f_code) else {}
        return cls(frame.f_code, step or frame.f_lasti, line or frame.f_lineno, known)


class Operation(NamedTuple):
    """A call of one of torch's functions."""

    name: str
    arguments: list[Any]
    """With the items of lists in place of the lists."""

    @property
    def tensors(self) -> list[Tensor]:
        """Those among the arguments."""
        return [each for each in self.arguments if isinstance(each, Tensor)]


class Broadcast(NamedTuple):
    """Two operands whose result has one dimension twice."""

    operation: Operation
    operands: tuple[Tensor, Tensor]
    stack: list[Place]


class Watch(TorchFunctionMode):
    """For one call."""

    def __init__(
        self,
        dimensions: Dimensions,
        guesses: Mapping[int, tuple[Tensor, str]],
        is_silenced: Callable[[FrameType], bool],
    ) -> None:
        super().__init__()
        self._dimensions, self._guesses, self._is_silenced = dimensions, guesses, is_silenced
        self.reached: set[Any] = set()
        """The distinct operations that have succeeded, which tells how far the call has come."""
        self.failed: tuple[BaseException, Operation] | None = None
        self.broadcast: Broadcast | None = None
        """The first."""
        self.guessed: dict[str, None] = {}
        """What is not declared of the tensors that have been used."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        flat = [item for each in given for item in (each if _is_list(each) else (each,))]
        operation = Operation(getattr(func, "__name__", "").strip("_"), flat)
        tensors = operation.tensors
        self.guessed |= {self._guesses[id(t)][1]: None for t in tensors if id(t) in self._guesses}
        try:
            result = func(*args, **(kwargs or {}))
        except Exception as error:
            self.failed = error, operation
            raise
        caller = next(filter(lambda frame: is_users(frame.f_code), _frames()), None)
        weights = [id(t) for t in tensors if isinstance(t, torch.nn.Parameter)]  # tell layers apart
        self.reached.add((caller and (caller.f_code, caller.f_lasti), operation.name, *weights))
        if operation.name in _RESIZING and tensors and isinstance(result, Tensor):
            is_alike = result.ndim == tensors[0].ndim and not (
                result.is_nested or tensors[0].is_nested
            )
            for sizes in zip(tensors[0].shape, result.shape, strict=True) if is_alike else ():
                self._dimensions.note_change(*sizes)
        if self.broadcast is None and operation.name in _BROADCASTING:
            self._look_at(operation)
        return result

    def _look_at(self, operation: Operation) -> None:
        dense = [tensor for tensor in operation.tensors if not tensor.is_nested]
        for pair in itertools.combinations(dense, 2):
            if self._is_doubled(*pair) and _is_asked_by_user():
                frames = list(_frames())[::-1]
                if not any(map(self._is_silenced, frames)):
                    self.broadcast = Broadcast(operation, pair, [Place.of(f) for f in frames])
                return

    def _is_doubled(self, one: Tensor, other: Tensor) -> bool:
        """Operands of one rank have been lined up on purpose, as in `x[:, None] - x[None]`."""
        if one.ndim == other.ndim:
            return False
        shapes, dimensions = [list(one.shape), list(other.shape)], self._dimensions
        is_twin = [n for n in shapes[0] if n != 1] == [n for n in shapes[1] if n != 1]
        with contextlib.suppress(RuntimeError):
            result = list(torch.broadcast_shapes(*shapes))  # type: ignore[no-untyped-call]
            return any(
                result.count(size) > max(shape.count(size) for shape in shapes)
                for size in result
                if size > 1
                and (is_twin or size not in dimensions.constants or dimensions.name_of(size))
            )
        return False


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and len(value) < 100


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_asked_by_user() -> bool:
    """What another library broadcasts is its own affair. torch only does as it is told."""
    own = (_TORCH, str(Path(__file__).parent))
    return is_users(next(f.f_code for f in _frames() if not f.f_code.co_filename.startswith(own)))
