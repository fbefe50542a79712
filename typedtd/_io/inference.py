"""A schema that fits some files."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from .._base.dtypes import BY_NAME, Complex, Floating, Integer, dtype_name
from .._base.errors import SchemaError, ValidationError, dotted
from .._base.keys import Path
from .._base.reserved import attribute_name
from .._contract.build import build_class, build_type
from .._leaves import (
    Leaf,
    Node,
    ObjectsNode,
    RaggedNode,
    SharedTensorNode,
    SharedValueNode,
    Tree,
    as_leaf,
)
from .._leaves.nodes import REPEATED, STRIDED
from .._record import shared_start
from .._schema import UNSET
from .._schema.parsing import measure
from .._values import ANY, same_value, value_type
from .._values.typedata import class_name, type_data
from .chunks import Chunk, with_lines
from .origins import mark_inferred
from .table import Hint, Unconverted

Data = dict[str, Any]
Sizes = list[Any]

_SPELLED = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_GUESSED = {bool: "~bool", int: "~int64"}
_EXACT = 2**53
"""float64 holds every integer up to this."""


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
    """In how many chunks."""
    extremes: set[int] = field(default_factory=set)
    """The least and the greatest integers of each chunk."""
    has_unseen: bool = False
    """Whether a stored tensor may have integers beyond those."""
    hint: Hint = field(default_factory=dict)
    is_strided: bool = False
    """Whether it was saved with several ragged dimensions."""
    shared: list[Any] | None = None
    """If the hint says that rows repeat one value: that value, or nothing once they differ."""


def _observe(path: Any, chunks: Iterable[Chunk]) -> dict[Path, _Seen]:
    seen: dict[Path, _Seen] = {}
    total, is_text = 0, False
    for chunk in chunks:
        if chunk.faults:
            raise ValidationError(with_lines(chunk, chunk.faults), str(path))
        tree = chunk.tree
        batch = tree._batch if tree.batched else (shared_start(_payloads(tree)) or ())[:1]
        total, is_text = total + 1, is_text or chunk.is_text
        for where, value, rank in _walk(tree, (), len(batch)):
            _note(seen.setdefault(where, _Seen()), value, rank)
    for where, item in list(seen.items()):
        if any(seen.get(where[:length], item).kind == "rows" for length in range(1, len(where))):
            del seen[where]  # other chunks had gaps in its record
        if item.kind == "record":
            continue
        _widen(item)
        if item.present < total:
            item.types.add("None")
        if item.shared and item.hint["kind"] != "unbatched":
            item.kind = "metadata"
        elif item.shared and item.kind == "tensor":
            item.kind = "unbatched"
        if not item.kind or ("None" in item.types and item.kind != "metadata"):
            item.kind = "rows"  # a tensor has no gaps
        if is_text and "str" in item.types:
            item.types &= {"str", "None"}  # though a chunk by itself may look like numbers
    return seen


def _widen(seen: _Seen) -> None:
    """Give one dtype to parts that have several, if it holds all of their numbers."""
    dtypes = {BY_NAME[name] for name in seen.dtypes if name[0] != "~"}
    if len(dtypes) < 2 or not dtypes <= Integer.members | Floating.members:
        return
    if dtypes <= Integer.members:
        seen.dtypes = {"int64"}
    elif not seen.has_unseen and max(map(abs, seen.extremes), default=0) <= _EXACT:
        seen.dtypes = {"float64"}


def _payloads(tree: Tree) -> Data:
    return {
        key: _payloads(item) if isinstance(item, Tree) else item for key, item in tree._data.items()
    }


def _walk(tree: Tree, above: Path, rank: int) -> Iterator[tuple[Path, Any, int]]:
    for key, value in tree._data.items():
        yield (*above, key), value, rank
        if isinstance(value, Tree):
            yield from _walk(value, (*above, key), len(value._batch) if value.batched else rank)


def _note(seen: _Seen, value: Any, rank: int) -> None:
    seen.present += 1
    is_record = isinstance(value, Tree)
    if seen.present > 1 and is_record != (seen.kind == "record"):
        seen.kind = "rows"
        seen.types.add("dict")
    if is_record:
        seen.kind = seen.kind or "record"
        seen.shapes.add(value._batch[rank:] if value.batched else ())
    elif isinstance(value, Unconverted):
        _note_column(seen, value, rank)
    elif isinstance(value, (Tensor, Leaf)):
        _note_node(seen, as_leaf(value)._to_node(), rank)
        seen.has_unseen |= not seen.dtypes.isdisjoint(["int64", "uint64"])
    elif rank and isinstance(value, list):
        cells = value
        for _ in range(rank - 1):
            cells = [cell for row in cells for cell in row]
        _note_cells(seen, cells)
    elif not rank and measure(value) is not None:
        _note_cells(seen, [value])
    else:
        seen.kind = "metadata"
        seen.types.add(_type_of(value))


def _note_node(seen: _Seen, node: Node, rank: int) -> None:
    if isinstance(node, RaggedNode):
        seen.kind, seen.is_strided = "ragged", node.kind == STRIDED
        seen.dtypes.add(dtype_name(node.values.dtype))
        seen.shapes.add(node.row_shape())
        seen.lengths = zlib.crc32(node.partition.lengths().long().numpy().tobytes(), seen.lengths)
    elif isinstance(node, ObjectsNode):
        seen.kind = "rows"
        seen.types |= set(map(_type_of, node.values))
    elif isinstance(node, SharedValueNode):
        seen.kind = "metadata"
        seen.types.add(_type_of(node.value))
    else:
        shared = isinstance(node, SharedTensorNode) or node.tensor.ndim < rank
        seen.kind = "unbatched" if shared else "tensor"
        seen.dtypes.add(dtype_name(node.tensor.dtype))
        seen.shapes.add(tuple(node.tensor.shape[0 if shared else rank :]))


def _type_of(value: Any) -> str:
    return _name_of(None if value is UNSET or value is None else type(value))


def _name_of(cls: Any) -> str:
    data = type_data(cls)
    return data if isinstance(data, str) else "Any"


def _note_column(seen: _Seen, column: Unconverted, rank: int) -> None:
    from .columns.looks import look_at, may_spell_numbers
    from .columns.values import classes_in, to_values

    cells, hint, has_dtypes = column
    seen.hint = hint if seen.present == 1 else seen.hint
    kind = hint.get("kind")
    seen.is_strided = kind == STRIDED
    is_shared = kind in ("metadata", "unbatched", REPEATED)
    if is_shared:
        _note_shared(seen, cells)
    if "type" in seen.hint:
        _check_saved_type(seen, cells[:1] if seen.shared else cells)
    if kind in ("rows", "metadata", REPEATED):
        seen.kind = "rows"
    if rank > 1 and seen.kind == "rows" and not is_shared:
        seen.types.add("Any")
    if not (isinstance(cells, list) or has_dtypes) and may_spell_numbers(cells, list(_SPELLED)):
        cells = to_values(cells)
    if isinstance(cells, list):
        _note_cells(seen, cells)
        return
    seen.types |= {_name_of(cls) for cls in classes_in(cells)}
    if 0 < cells.null_count == len(cells) and not has_dtypes:
        return
    look = None if seen.kind == "rows" else look_at(cells, hint, 0 if is_shared else rank - 1)
    if look and has_dtypes and not look.dtype:  # lists of Arrow's null type, which it keeps
        look = None
    seen.kind = "tensor" if look else "rows"
    if look:
        seen.shapes.add(look.shape)
        seen.lengths = zlib.crc32(look.lengths, seen.lengths)
        seen.extremes.update(look.extremes)
        if look.dtype:
            seen.dtypes.add(look.dtype if has_dtypes else f"~{look.dtype}")


def _note_shared(seen: _Seen, cells: Any) -> None:
    from .columns.values import is_repeated, to_values

    if not isinstance(cells, list):
        cells = to_values(cells[:1] if is_repeated(cells) else cells)
    if not cells and "value" in seen.hint:
        cells = [ANY.restore(seen.hint["value"])]
    first = cells[:1] if seen.shared is None else seen.shared
    seen.shared = first if first and all(same_value(cell, first[0]) for cell in cells) else []
    seen.types |= set(map(_type_of, first))


def _check_saved_type(seen: _Seen, cells: Any) -> None:
    """Forget the type that a column was saved with, if its values have been changed to others."""
    from .columns.values import to_values

    try:
        declared = value_type(build_type(seen.hint["type"]))
        for cell in cells if isinstance(cells, list) else to_values(cells):
            declared.convert(cell)
    except (LookupError, TypeError, ValueError):
        seen.hint = {key: fact for key, fact in seen.hint.items() if key != "type"}


def _note_cells(seen: _Seen, cells: list[Any]) -> None:
    seen.types |= {_type_of(cell) for cell in {type(cell): cell for cell in cells}.values()}
    given = [cell for cell in cells if cell is not UNSET and cell is not None]
    if not given:
        return
    arrays = None if seen.kind == "rows" else _arrays(given)
    seen.kind = "rows" if arrays is None else "tensor"
    if arrays is None:
        return
    seen.shapes |= {array.shape for array in arrays}
    lengths = np.array([len(array) for array in arrays if array.ndim], np.int64)
    seen.lengths = zlib.crc32(lengths.tobytes(), seen.lengths)
    if isinstance(given[0], Tensor):
        seen.dtypes.add(dtype_name(given[0].dtype))
        return
    for number in _numbers_in(_unspelled(given)):
        seen.dtypes.add(_GUESSED.get(type(number), "~float64"))
        if type(number) is int and number >= 2**63:
            seen.dtypes.add("~uint64")
        if type(number) is int and not 0 <= number <= _EXACT:
            seen.extremes = {min(number, *seen.extremes, 0), max(number, *seen.extremes, 0)}


def _numbers_in(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _numbers_in(item)
    else:
        yield value


def _arrays(cells: list[Any]) -> list[Any] | None:
    """Each cell as an array, if all are numbers."""
    arrays = []
    for cell in cells:
        try:
            array = cell.numpy(force=True) if isinstance(cell, Tensor) else np.asarray(cell)
            if array.dtype.kind == "U":
                array = np.asarray(_unspelled(cell))
        except (TypeError, ValueError):
            return None
        if array.dtype.kind not in "bif" and not isinstance(cell, Tensor):
            return None
        arrays.append(array)
    return arrays


def _unspelled(cell: Any) -> Any:
    if isinstance(cell, list):
        return list(map(_unspelled, cell))
    return _SPELLED.get(cell, cell) if isinstance(cell, str) else cell


def _is_lossy(found: list[_Seen]) -> bool:
    """Whether no one dtype holds all the numbers that text has."""
    names = {name for seen in found for name in seen.dtypes if name[0] == "~"}
    extremes = [number for seen in found for number in seen.extremes]
    if len(names) < 2:
        return False
    if "~float64" in names:
        return "~bool" in names or max(map(abs, extremes), default=0) > _EXACT
    return "~bool" in names or min(extremes, default=0) < 0


def _dtype(found: list[_Seen]) -> str | None:
    names = {name for seen in found for name in seen.dtypes}
    if all(name[0] == "~" for name in names):  # guessed from text, so the widest holds all
        widest_first = ("float64", "uint64", "int64", "bool")
        return next((name for name in widest_first if f"~{name}" in names), None)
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


def _objects(kind: str, found: list[_Seen]) -> Data:
    """A field of metadata, or of an object per row."""
    names = {name for seen in found for name in seen.types}
    hint: Any = "Any"
    if names - {"None"} and "Any" not in names:
        members = sorted(names, key=lambda name: (name == "None", name))
        hint = members[0] if len(members) == 1 else {"of": "union", "args": members}
    saved = [seen.hint.get("type") for seen in found]
    if saved[0] and saved.count(saved[0]) == len(saved):
        hint = saved[0]
    may_lack = kind == "rows" and "None" in names
    return {"kind": kind, "type": hint} | ({"default": {"value": None}} if may_lack else {})


class _Merging:
    """One record class for what several files have at one path."""

    def __init__(self, files: list[dict[Path, _Seen]], keys: dict[Path, Data], above: Path) -> None:
        """`keys` has those of each record in any file."""
        self._files = [file for file in files if not above or above in file]
        self._keys, self._above = keys, above
        self._names: dict[Any, str] = {}

    def schema(self, name: str) -> Data:
        keys = self._keys.get(self._above, {})
        fields: list[Data] = []
        taken = set(keys)
        for key in keys:
            taken.remove(key)
            attribute = attribute_name(key, taken)
            taken |= {key, attribute}
            found = [file.get((*self._above, key)) for file in self._files]
            made: Data = {"name": attribute} | ({"key": key} if key != attribute else {})
            made |= self._field(key, attribute, [seen for seen in found if seen], name)
            if not all(found) and "default" not in made:
                made["optional"] = True
            fields.append(made)
        options = {"validators": [], "frozen": False, "shadow": False, "check_values": False}
        return {"name": name, "version": 1, "fields": fields, **options}

    def _field(self, key: str, attribute: str, found: list[_Seen], owner: str) -> Data:
        kinds, rows = {seen.kind for seen in found}, [_row_sizes(seen) for seen in found]
        ragged = {at for sizes in rows for at, size in enumerate(sizes or ()) if size is None}
        is_tensor = kinds <= {"tensor", "ragged"} or kinds == {"unbatched"}
        if kinds == {"metadata"}:
            return _objects("metadata", found)
        # Lists that differ at several depths need not be tensors, unless they were saved as such.
        is_irregular = len(ragged) > 1 and not all(seen.is_strided for seen in found)
        if "rows" in kinds or (is_tensor and (None in rows or is_irregular or _is_lossy(found))):
            return _objects("rows", found)
        if not (is_tensor or kinds == {"record"}):
            raise SchemaError(
                f"{dotted((*self._above, key))} is {' and '.join(sorted(kinds))} in different files"
            )
        shape = self._shape(attribute, [sizes or [] for sizes in rows], ragged, found)
        if kinds == {"record"}:
            name = class_name(f"{owner} {attribute}".replace("_", " "))
            schema = _Merging(self._files, self._keys, (*self._above, key)).schema(name)
            return {"kind": "record", "shape": shape, "type": name, "schema": schema}
        dtype = _dtype(found)
        kind = "ragged" if "~" in shape else "unbatched" if "unbatched" in kinds else "tensor"
        return {"kind": kind} | ({"dtype": dtype} if dtype else {}) | {"shape": shape}

    def _shape(
        self, attribute: str, rows: list[Sizes], ragged: set[int], found: list[_Seen]
    ) -> str:
        if len({len(sizes) for sizes in rows}) > 1:
            return "..."
        dims = []
        for at, sizes in enumerate(zip(*rows, strict=True)):
            if at in ragged and len(ragged) > 1:
                dims.append(f"~{attribute}_dim{at}")
            elif at in ragged:  # those that have had the same lengths share a name
                measured = at == 0 or found[0].kind == "ragged"
                together = tuple(seen.lengths for seen in found) if measured else attribute
                dims.append(self._names.setdefault(("~", together), f"~{attribute}_length"))
            elif len(set(sizes)) == 1:
                dims.append(str(sizes[0]))
            else:
                dims.append(self._names.setdefault(sizes, f"{attribute}_dim{at}"))
        return " ".join(dims)


def infer_schema(files: Iterable[tuple[Any, Iterable[Chunk]]], name: str = "Record") -> Data:
    """A schema's data, from each file's path and chunks. A dimension that differs gets a name."""
    observed = [_observe(path, chunks) for path, chunks in files]
    keys: dict[Path, Data] = {}
    for path in itertools.chain(*observed):
        keys.setdefault(path[:-1], {})[path[-1]] = None
    return _Merging(observed, keys, ()).schema(name)


def inferred_class(schema: Data) -> type[Any]:
    """The class of what `infer_schema` gave."""
    cls = build_class(schema)
    mark_inferred(cls)
    return cls
