"""Fields that start anew with each episode, such as a recurrent state."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from ..._api.collection import TensorCollection
from ..._api.typed import TypedTensorDict
from ..._base.errors import Fault, ValidationError, brief, gather, mismatch
from ..._base.keys import Path, nest
from ..._leaves import Index, Shape, describe, is_mapping, run
from ..._record import BINDING, Record
from ..._schema import RecordSpec, Schema, TensorSpec, fill
from ..._schema.markers import Fill

_Record = TypeVar("_Record", bound=TensorCollection)
_Default: TypeAlias = complex | Fill | Callable[..., Tensor]


class Primer:
    """Gives some fields their first values, in the rows that are being reset.

    Its first result is validated, values included. Later ones are checked for dtypes and shapes.

    Args:
        fields: A class that declares them.
        default_value: A number or a callable for every tensor, or a mapping of these by nested
            key, which covers each tensor that has no default. A callable takes `(shape, dtype,
            device)`, as for `fill`; one without parameters is called once for each row. Without
            this, fields take their own defaults, or zeros.
        random: Draw the values as `rand` does instead.
        dims: The sizes of named dimensions, as for `zeros`.
    """

    def __init__(
        self,
        fields: type[TypedTensorDict],
        default_value: _Default | Mapping[Any, Any] | None = None,
        *,
        random: bool = False,
        dims: Mapping[Any, Any] | None = None,
    ) -> None:
        if not (isinstance(fields, type) and issubclass(fields, TypedTensorDict)):
            raise TypeError(f"a Primer takes a TypedTensorDict class, not {brief(fields)}")
        if random and default_value is not None:
            raise ValueError("a Primer takes default_value or random=True, not both")
        self._class, self._dims = fields, dims
        self._draw: Any = "rand" if random else "zeros"
        self._defaults = {} if default_value is None else _by_key(fields._schema, default_value)
        self._is_validated = False

    def __call__(self, record: _Record, mask: Tensor | None = None) -> _Record:
        """A shallow copy of a record, with first values in the rows that `mask` marks, or in all.

        The other rows keep their values, so they must have some. A typed record must declare the
        fields.
        """
        if not isinstance(record, Record):
            raise TypeError(f"a Primer takes a record, not {describe(record)}")
        mask = None if mask is None else _checked(mask, record._batch)
        # Values that are there keep their dtype, however many rows are reset.
        if mask is None or (mask.all() and not self._has_other_dtypes(record)):
            rows = self._make_first_values(record._batch, record)
        else:
            index = Index.parse(mask, record._batch)
            rows = self._make_rows(record, index) if mask.any() else self._select_fields(record)
        return record._copy_replacing(record._make_patches(dict(rows._data), typed_too=True))

    def _has_other_dtypes(self, record: Any) -> bool:
        """Whether a record has the fields, and one in a dtype of its family but the default."""
        is_other = False
        for path, spec in _tensor_specs(self._class._schema):
            entry = record._find(path) if record._has(path) else None
            if not isinstance(entry, Tensor):
                return False
            is_other |= entry.dtype is not spec.made_dtype() and spec.dtype is not spec.made_dtype()
        return is_other

    def _select_fields(self, record: Any) -> Any:
        required = [key for key, field in self._class._schema.fields.items() if not field.optional]
        hint = "Prime every row first, by a call without a mask"
        expected = "values for the rows that are not being reset"
        if absent := [key for key in required if not record._has((key,))]:
            faults = [Fault((key,), expected, "nothing", hint) for key in absent]
            raise ValidationError(faults, type(record).__name__)
        keys = [key for key in self._class._schema.fields if record._has((key,))]
        return record._make_dense()._keep_keys(keys, True, True)

    def _make_rows(self, record: Record, index: Index) -> Any:
        rows = self._select_fields(record)._map(Tensor.clone)  # earlier steps hold the old tensors
        run(rows._put_rows(index, self._make_first_values(index.shape, record), BINDING))
        return rows

    def _make_first_values(self, batch: Shape, beside: Record) -> Any:
        device = beside._device or next((tensor.device for tensor in beside._tensors()), None)
        values = _for_batch(self._defaults, len(batch))
        made = self._class._draw_record(self._draw, batch, self._dims, device, None, values)
        if not self._is_validated:
            self._is_validated = made._validate_deeply()._count() > 0
        return made._copy(plain=True)


def _tensor_specs(schema: Schema, path: Path = ()) -> Iterator[tuple[Path, TensorSpec]]:
    """Those of the tensors that every record of a class has."""
    for key, field in schema.fields.items():
        if field.optional:
            continue
        if isinstance(field.spec, TensorSpec):
            yield (*path, key), field.spec
        elif isinstance(field.spec, RecordSpec) and field.spec.cls._schema:
            yield from _tensor_specs(field.spec.cls._schema, (*path, key))


def _checked(mask: Tensor, batch: Shape) -> Tensor:
    if isinstance(mask, Tensor) and mask.dtype is torch.bool:
        if mask.shape == (*batch, 1):
            return mask[..., 0]
        if mask.shape == batch[: mask.ndim]:
            return mask
    raise mismatch(f"a boolean mask of shape {list(batch)}", describe(mask))


def _by_key(schema: Schema, default: Any) -> dict[str, Any]:
    """A tree with a `fill`, or a function for one row, at each tensor that is given a default."""
    specs = {key: field.spec for key, field in schema.fields.items()}
    nested = {k: s.cls._schema for k, s in specs.items() if isinstance(s, RecordSpec)}
    keys = [key for key, spec in specs.items() if isinstance(spec, TensorSpec) or nested.get(key)]
    if is_mapping(default):
        given = schema.stored(nest(default.items()))
        given |= {key: None for key in keys if schema.fields[key].required and key not in given}
    else:  # an optional record may be of its parent's class
        given = {k: default for k in keys if not (k in nested and schema.fields[k].optional)}

    def take(key: str, value: Any) -> Any:
        if key not in specs:
            raise schema.unknown(key)
        if nested.get(key):
            return _by_key(nested[key], {} if value is None else value)
        if key not in keys:
            return value
        if isinstance(value, Fill) or _takes(value, 0, but_not=3):
            return value
        if isinstance(value, (int, float, complex)) or _takes(value, 3):
            return fill(value)
        expected = "a number, or a function of (shape, dtype, device) or of nothing"
        raise mismatch(expected, "no default" if value is None else describe(value))

    return gather(given.items(), take, f"the default_value of {schema.name}")


def _takes(function: Any, count: int, but_not: int | None = None) -> bool:
    if not callable(function) or (but_not is not None and _takes(function, but_not)):
        return False
    try:
        inspect.signature(function).bind(*[None] * count)
    except (TypeError, ValueError):  # the latter: it is built in, like torch.zeros
        return False
    return True


def _for_batch(defaults: dict[str, Any], rank: int) -> dict[str, Any]:
    return {
        key: _for_batch(value, rank)
        if type(value) is dict
        else fill(_row_by_row(value, rank))
        if callable(value)
        else value
        for key, value in defaults.items()
    }


def _row_by_row(make: Callable[[], Tensor], rank: int) -> Any:
    def filled(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
        rows = [torch.as_tensor(make(), device=device) for _ in range(shape[:rank].numel())]
        if not rows:
            return torch.empty(shape, dtype=dtype, device=device)
        return torch.stack(rows).view((*shape[:rank], *rows[0].shape))

    return filled
