"""Giving what an environment returned the dtypes and shapes that a class declares."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from ..._base.dtypes import dtype_name, integer_range
from ..._base.keys import Path
from ..._base.shapes import rank_of
from ..._leaves import describe
from ..._schema import Schema, TensorSpec
from .._steps.episodes import id_limit
from .layout import Layout, added_rank, field_at
from .values import Array, Values, as_tensor, misgiven, on_host

_Change = Callable[[Array], Array]
_NUMPY: Final = {torch.from_numpy(np.empty(0, code)).dtype: np.dtype(code) for code in "?Bbhiqefd"}


class Fitter:
    """Converts the entries of states, or of outcomes, as far as their fields ask for it.

    Args:
        layout: The fields.
        home: Where the entries go in a step.
        promised: A class of steps that the environment claims to follow. An observation that
            breaks it is left as it is, to be found by a check.
    """

    def __init__(self, layout: Layout, home: Path, promised: Schema | None = None) -> None:
        self._layout, self._home, self._promised = layout, home, promised
        self._plans: dict[tuple[Path, Any, Any], list[_Change]] = {}
        self._settled: set[Path] = set()
        """The observations that have come from `step` in their field's dtype, and must stay so."""

    def __call__(self, values: Values) -> Values:
        """The values, converted."""
        fitted, plans = {}, self._plans
        for path, value in values.items():
            if type(value) is np.ndarray or isinstance(value, Tensor):
                if (plan := plans.get(key := (path, value.dtype, value.ndim))) is None:
                    plan = plans[key] = self._plan(self._home + path, as_tensor(value))
                for change in plan:
                    value = change(value)
            fitted[path] = value
        return fitted

    def _plan(self, path: Path, value: Tensor) -> list[_Change]:
        layout, inner = self._layout, path[len(self._home) :]
        schema = layout.schema if self._home or layout.field(path) else layout.state
        spec, source = _tensor_spec(schema, path), value.dtype
        plan: list[_Change] = []
        if self._home and "reward" in inner and inner[0] != layout.obs_key:
            if source.is_complex:
                raise misgiven(inner, "real numbers", describe(value))
            target = spec.made_dtype() if spec else torch.get_default_dtype()
            target = target if target.is_floating_point else torch.get_default_dtype()
            plan += [partial(_to, target)] * (target is not source)
        elif spec and not spec.admits_dtype(source) and not source.is_complex:
            promise = _tensor_spec(self._promised, inner)
            is_honest = promise is None or promise.admits_dtype(source)
            if is_honest and path not in self._settled:
                plan.append(_cast(path, source, spec.made_dtype()))
        elif self._home and inner[0] == layout.obs_key:
            self._settled.add(path)
        rank = None if spec is None else rank_of(spec.shape)
        if spec and spec.shape is not None and rank is not None and inner[0] != layout.obs_key:
            spare = value.ndim - 1 - added_rank(schema, path) - rank
            plan += [_without_column] * (spare == 1)
            plan += [_with_column] * (spare == -1 and spec.shape[-1:] == (1,))
        return plan


def _tensor_spec(schema: Schema | None, path: Path) -> TensorSpec | None:
    field = field_at(schema, path)
    return field.spec if field and isinstance(field.spec, TensorSpec) else None


def _with_column(value: Array) -> Array:
    return value[..., None]


def _without_column(value: Array) -> Array:
    return value[..., 0] if value.shape[-1] == 1 else value


def _to(dtype: torch.dtype, value: Array) -> Array:
    if type(value) is np.ndarray and (own := _NUMPY.get(dtype)) is not None:
        return value.astype(own)
    return as_tensor(value).to(dtype)


def _cast(path: Path, source: torch.dtype, target: torch.dtype) -> _Change:
    if source.is_floating_point and target.is_floating_point:
        return partial(_rounded, path, target)
    if source is torch.bool or target.is_complex or _holds_all(target, source):
        return partial(_to, target)
    return partial(_exactly, path, target)


def _holds_all(target: torch.dtype, source: torch.dtype) -> bool:
    if source.is_floating_point or target is torch.bool:
        return False
    low, high = integer_range(source)
    if target.is_floating_point:
        return max(-low, high) <= id_limit(target)
    return integer_range(target)[0] <= low and high <= integer_range(target)[1]


def _rounded(path: Path, target: torch.dtype, value: Array) -> Array:
    try:
        with np.errstate(over="raise"):
            return _to(target, value)
    except FloatingPointError:
        raise _changed(path, target, np.nanmax(np.abs(value[np.isfinite(value)]))) from None


def _exactly(path: Path, target: torch.dtype, value: Array) -> Array:
    with np.errstate(all="ignore"):
        cast = _to(target, value)
        before, after = on_host(value), on_host(cast)
        differs = (after.astype(before.dtype) != before) | ((after < 0) != (before < 0))
    if np.count_nonzero(differs):
        raise _changed(path, target, before[differs][0])
    return cast


def _changed(path: Path, target: torch.dtype, value: Any) -> Exception:
    expected = f"values that {dtype_name(target)} holds"
    return misgiven(path, expected, str(value), "Declare a dtype that holds them")
