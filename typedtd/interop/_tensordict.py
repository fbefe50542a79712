"""Records to and from tensordict's containers."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar, overload

from torch import Tensor

from .._api.collection import TensorCollection, TensorDict
from .._api.typed import TypedTensorDict
from .._base.errors import brief
from .._base.libraries import library
from .._leaves import describe
from .._storage.foreign import detached, exported, is_foreign, viewed
from ..rl._episodes import NEXT, TRAJECTORY, time_dim
from ._alias import is_aliased

_R = TypeVar("_R", bound=TypedTensorDict)


def to_tensordict(record: TensorCollection) -> Any:
    """A record as a `tensordict.TensorDict`, or a lazy stack of them, around the same tensors.

    In-place writes to tensors show in both, and gradients flow. A key that is set on one does not
    appear in the other, so TorchRL can add its outputs. The schema and locks stay behind.
    For the steps of `typedtd.rl`, use `to_torchrl`: this adds no flags, and changes no shapes.
    """
    if not isinstance(record, TensorCollection):
        raise TypeError(f"expected a typedtd record, not {describe(record)}")
    if is_aliased():
        return record._copy(plain=True)
    library("tensordict")
    if _hides_cuts(record):
        warnings.warn(
            'these steps pass from one trajectory to another where "done" is false, so TorchRL\'s '
            "estimators would join them. Use to_torchrl()",
            stacklevel=2,
        )
    return exported(record)


def _hides_cuts(record: Any) -> bool:
    """Whether TorchRL's estimators would take some steps, and miss an end that only ids mark."""
    paths = [(TRAJECTORY,), (NEXT, "done")]
    if not record._batch or record._members or not all([record._has(path) for path in paths]):
        return False
    ids, done = [record._find(path) for path in paths]
    if not (type(ids) is type(done) is Tensor and ids.shape == record._batch) or ids.is_meta:
        return False
    if done.shape != (*ids.shape, 1) or record._has(("advantage",)):
        return False
    ids, done = [each.movedim(time_dim(record), 0) for each in (ids, done[..., 0])]
    return bool(((ids[:-1] != ids[1:]) & ~done[:-1].bool()).any())


@overload
def from_tensordict(td: object, into: None = None) -> TensorDict: ...
@overload
def from_tensordict(td: object, into: type[_R]) -> _R: ...
def from_tensordict(td: object, into: type[TypedTensorDict] | None = None) -> TensorCollection:
    """One of tensordict's containers, or a tensorclass, as a record around the same tensors.

    In-place writes to tensors show in both. The record has its own keys, and `td` is not changed;
    `into.from_tensordict(td)` gives a live view instead.

    Args:
        td: The container.
        into: A class to check it against. Keys that the class does not declare ride along
            unchecked. By default the record is plain.
    """
    if not is_foreign(td):
        raise TypeError(f"expected one of tensordict's containers, not {describe(td)}")
    if into is None:
        return detached(viewed(td, None))  # type: ignore[no-any-return]
    if not (isinstance(into, type) and issubclass(into, TypedTensorDict)):
        raise TypeError(f"into is a TypedTensorDict class, not {brief(into)}")
    return into._view_checked(detached(viewed(td, into._schema)))._copy()  # type: ignore[no-any-return]
