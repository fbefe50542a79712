"""A schema that fits some files."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from .._contract.snapshot import checked
from .._dtypes import BY_NAME, Complex, Floating, Integer, dtype_name
from .._errors import FileFormatError, ValidationError, dotted
from .._formats import RecordFile
from .._formats.kinds import format_of
from .._keys import Path
from .._leaves import Leaf, Ragged, Tree
from .._record import TensorDict
from .._record.collection import shared_start
from .._reserved import attribute_name
from .._schema import UNSET
from .._schema.columns import Column
from .._schema.numbers import measure
from .._values.typedata import class_name, type_data
from .chunks import chunks_of, located

Data = dict[str, Any]
Sizes = list[Any]


@dataclass
class _Seen:
    """What one file has at one key."""

    kind: str = ""
    dtypes: set[str] = field(default_factory=set)
    shapes: set[tuple[Any, ...]] = field(default_factory=set)
    """Of rows; None stands for a ragged axis."""
    types: set[str] = field(default_factory=set)
    lengths: int = 0
    """A checksum of the rows' first sizes, which tells the ragged fields that go together."""
    present: int = 0


def _observe(path: Any) -> dict[Path, _Seen]:
    seen: dict[Path, _Seen] = {}
    total = 0
    for chunk in chunks_of(path, format_of(path), TensorDict):
        if chunk.faults:
            raise ValidationError(located(chunk, 0, chunk.faults), str(path))
        tree = chunk.tree
        batch = tree._batch if tree.batched else (shared_start(_payloads(tree)) or ())[:1]
        total += 1
        for where, value, rank in _walk(tree, (), len(batch)):
            _note(seen.setdefault(where, _Seen()), value, rank, chunk.dtypes.get(where))
    for item in seen.values():
        item.types |= {"None"} if item.present < total and item.types else set()
    return {where: item for where, item in seen.items() if item.kind}


def _payloads(tree: Tree) -> Data:
    return {
        key: _payloads(item) if isinstance(item, Tree) else item for key, item in tree._data.items()
    }


def _walk(tree: Tree, above: Path, rank: int) -> Iterator[tuple[Path, Any, int]]:
    for key, value in tree._data.items():
        yield (*above, key), value, rank
        if isinstance(value, Tree):
            yield from _walk(value, (*above, key), len(value._batch) if value.batched else rank)


def _note(seen: _Seen, value: Any, rank: int, dtype: str | None) -> None:
    seen.present += 1
    if isinstance(value, Tree):
        seen.kind = "record"
        seen.shapes.add(value._batch[rank:] if value.batched else ())
    elif isinstance(value, Ragged):
        seen.kind = "ragged"
        seen.dtypes.add(dtype_name(value.values.dtype))
        seen.shapes.add(value.row_shape())
        seen.lengths = zlib.crc32(value.partition.lengths().long().numpy().tobytes(), seen.lengths)
    elif isinstance(value, Tensor) or getattr(value, "_kind", "") == "unbatched":
        tensor = value._read() if isinstance(value, Leaf) else value
        shared = isinstance(value, Leaf) or tensor.ndim < rank
        seen.kind = "unbatched" if shared else "tensor"
        seen.dtypes.add(dtype_name(tensor.dtype))
        seen.shapes.add(tuple(tensor.shape[0 if shared else rank :]))
    elif isinstance(value, Leaf):
        seen.kind = "rows" if value._kind == "rows" else "metadata"
        seen.types |= set(map(_type_of, value._flat() if seen.kind == "rows" else [value._read()]))  # type: ignore[attr-defined]
    elif rank and isinstance(value, list):
        cells = value.cells if isinstance(value, Column) else value
        for _ in range(rank - 1):
            cells = [cell for row in cells for cell in row]
        _note_cells(seen, cells, dtype)
    elif not rank and measure(value) is not None:
        _note_cells(seen, [value], dtype)
    else:
        seen.kind = "metadata"
        seen.types.add(_type_of(value))


def _type_of(value: Any) -> str:
    data = type_data(None if value is UNSET or value is None else type(value))
    return data if isinstance(data, str) else "Any"


def _note_cells(seen: _Seen, cells: list[Any], dtype: str | None) -> None:
    seen.types |= {_type_of(cell) for cell in {type(cell): cell for cell in cells}.values()}
    given = [cell for cell in cells if cell is not UNSET and cell is not None]
    try:
        arrays = [
            cell.numpy(force=True) if isinstance(cell, Tensor) else np.asarray(cell)
            for cell in given
        ]
        numeric = seen.kind != "rows" and all(
            array.dtype.kind in "bif" or isinstance(cell, Tensor)
            for array, cell in zip(arrays, given, strict=True)
        )
    except (TypeError, ValueError):
        numeric = False
    if given:
        seen.kind = "tensor" if numeric else "rows"
    if given and numeric:
        seen.shapes |= {array.shape for array in arrays}
        seen.lengths = zlib.crc32(
            np.array([len(a) for a in arrays if a.ndim], np.int64).tobytes(), seen.lengths
        )
        values = np.concatenate(
            [array.ravel() for array in arrays if array.size] or [np.zeros(0, bool)]
        )
        own = dtype_name(given[0].dtype) if isinstance(given[0], Tensor) else dtype
        seen.dtypes |= {own or f"~{_narrowest(values)}"} if own or values.size else set()


def _narrowest(values: Any) -> str:
    """Text has no dtype. float32 will do if each number is the shortest spelling of one."""
    if values.dtype.kind != "f":
        return "bool" if values.dtype.kind == "b" else "int64"
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    kept = (narrow == values) | np.isnan(values)
    return (
        "float32" if (narrow[~kept].astype(str).astype(float) == values[~kept]).all() else "float64"
    )


def _dtype(names: set[str]) -> str | None:
    if all(name[0] == "~" for name in names):  # guessed from text, so the widest holds all
        return max(
            (name[1:] for name in names),
            key=["bool", "int64", "float32", "float64"].index,
            default=None,
        )
    dtypes = {BY_NAME[name] for name in names if name[0] != "~"}
    if len(dtypes) == 1:
        return dtype_name(dtypes.pop())
    return next((f.name for f in (Floating, Integer, Complex) if dtypes <= f.members), None)


def _row_sizes(seen: _Seen) -> Sizes | None:
    """One file's sizes, with None where rows differ; None if their ranks differ."""
    shapes = {shape for shape in seen.shapes if shape != (0,)} or seen.shapes
    if len({len(shape) for shape in shapes}) > 1 or (() in shapes and seen.shapes != shapes):
        return None
    sizes = [axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True)]
    return [None, *sizes[1:]] if shapes != seen.shapes else sizes


class _Merging:
    """One record class for what several files have at one path."""

    def __init__(self, files: list[dict[Path, _Seen]], above: Path) -> None:
        self._files = [file for file in files if not above or above in file]
        self._above = above
        self._names: dict[Any, str] = {}

    def schema(self, name: str) -> Data:
        depth = len(self._above)
        keys = dict.fromkeys(
            p[-1] for file in self._files for p in file if p[:-1] == self._above and len(p) > depth
        )
        fields: list[Data] = []
        for key in keys:
            attribute = attribute_name(
                key, {*(field["name"] for field in fields), *(keys.keys() - {key})}
            )
            found = [file.get((*self._above, key)) for file in self._files]
            facts = self._field(key, attribute, [seen for seen in found if seen], name)
            fields.append(
                {"name": attribute}
                | ({"key": key} if key != attribute else {})
                | facts
                | ({} if all(found) else {"optional": True})
            )
        options = {"validators": [], "frozen": False, "shadow": False, "check_values": False}
        return {"name": name, "version": 1, "fields": fields, **options}

    def _field(self, key: str, attribute: str, found: list[_Seen], owner: str) -> Data:
        kinds, rows = {seen.kind for seen in found}, [_row_sizes(seen) for seen in found]
        ragged = {at for sizes in rows for at, size in enumerate(sizes or ()) if size is None}
        is_tensor = kinds <= {"tensor", "ragged"} or kinds == {"unbatched"}
        if (
            kinds == {"metadata"}
            or "rows" in kinds
            or (is_tensor and (None in rows or len(ragged) > 1))
        ):
            names = sorted(
                {name for seen in found for name in seen.types} or {"Any"},
                key=lambda n: (n == "None", n),
            )
            hint = (
                "Any"
                if "Any" in names
                else names[0]
                if len(names) == 1
                else {"of": "union", "args": names}
            )
            return {"kind": "metadata" if kinds == {"metadata"} else "rows", "type": hint}
        if not (is_tensor or kinds == {"record"}):
            raise ValueError(
                f"{dotted((*self._above, key))} is {' and '.join(sorted(kinds))} in different files"
            )
        shape = self._shape(attribute, [sizes or [] for sizes in rows], ragged, found)
        if kinds == {"record"}:
            name = class_name(f"{owner} {attribute}".replace("_", " "))
            schema = _Merging(self._files, (*self._above, key)).schema(name)
            return {"kind": "record", "shape": shape, "type": name, "schema": schema}
        dtype = _dtype({name for seen in found for name in seen.dtypes})
        kind = "ragged" if "~" in shape else "unbatched" if "unbatched" in kinds else "tensor"
        return {"kind": kind} | ({"dtype": dtype} if dtype else {}) | {"shape": shape}

    def _shape(
        self, attribute: str, rows: list[Sizes], ragged: set[int], found: list[_Seen]
    ) -> str:
        if len({len(sizes) for sizes in rows}) > 1:
            return "..."
        dims = []
        for at, sizes in enumerate(zip(*rows, strict=True)):
            if at in ragged:  # those that have had the same lengths share a name
                together = (
                    tuple(seen.lengths for seen in found)
                    if at == 0 or found[0].kind == "ragged"
                    else attribute
                )
                dims.append(self._names.setdefault(("~", together), f"~{attribute}_length"))
            else:
                dims.append(
                    str(sizes[0])
                    if len(set(sizes)) == 1
                    else self._names.setdefault(sizes, f"{attribute}_dim{at}")
                )
        return " ".join(dims)


def infer_schema(paths: Sequence[Any], name: str = "Record") -> Data:
    """A schema's data. A dimension that differs between files gets a name."""
    return _Merging([_observe(path) for path in paths], ()).schema(name)


def stored_schema(path: Any) -> Data | None:
    """The schema that a record file was saved with, if it has one."""
    if format_of(path) != "safetensors":
        return None
    with RecordFile(path) as file:
        try:
            return file.schema and checked(file.schema)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise FileFormatError(f"{path}: the schema in its header is damaged: {error}") from None
