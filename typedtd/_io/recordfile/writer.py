"""Writing a record file. docs/files.md describes the format."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._base.dtypes import dtype_name
from ..._base.errors import gather, mismatch
from ..._base.keys import MAX_DEPTH, Path
from ..._leaves import Branch, Dense, Entry, MetaData, Ragged, Rows, Tree, as_leaf, describe
from ..._leaves.layout import RowLayout
from ..._leaves.rows import map_rows
from ..._schema import RecordSpec, Schema, describe_schema
from ..._values import ValueType, json
from ..atomic import replacing
from . import safetensors
from .checksums import checksum_of, checksums_text, open_mark
from .header import CHECKSUMS_KEY, RECORD_KEY, VERSION, VERSION_KEY
from .seal import check_not_open, seals_on


def write_record(
    record: Branch,
    path: safetensors.FilePath,
    rows: tuple[RowLayout, Tensor] | None = None,
    blank: bool = False,
) -> None:
    """Save a record. What cannot be stored is refused before the disk is touched.

    `rows` is the buffer that its dense fields are packed in. With `blank`, its tensors are zeros,
    which need no writing, and the file is open until a map of it is closed.
    """
    packer = Packer(rows)
    tree = packer.record(record, (), record._schema)
    write_packed(
        path, record._schema, tree, packer.tensors, None, packer.payloads if blank else None
    )


def write_packed(
    path: safetensors.FilePath,
    schema: Schema | None,
    tree: Any,
    tensors: dict[str, Tensor],
    data: Any = None,
    blank: set[str] | None = None,
) -> None:
    """Write what a `Packer` made. See `safetensors.write` for `data` and `blank`."""
    document = _compact(
        {
            "schema": schema and describe_schema(schema).to_dict(),
            "tree": tree,
            # Again, so that an edit of the safetensors entry is noticed, and for disguised dtypes.
            "tensors": {name: [dtype_name(t.dtype), t.shape] for name, t in tensors.items()},
        }
    )

    checksum = checksum_of(document)

    def metadata(checksums: dict[str, int]) -> dict[str, str]:
        mark = checksum if blank is None else open_mark(0, checksum)
        return {
            "format": "pt",
            VERSION_KEY: str(VERSION),
            RECORD_KEY: document,
            CHECKSUMS_KEY: checksums_text(mark, checksums),
        }

    check_not_open(path)
    outdated = seals_on(path)
    with replacing(path) as file:
        safetensors.write(file, tensors, metadata, data, blank or ())
    for seal in outdated:  # only their later writes are lost
        seal.note_versions()


def _compact(data: Any) -> str:
    return json.compact(data)


class Packer:
    """Turns entries into JSON nodes, and collects the tensors that those name."""

    def __init__(self, rows: tuple[RowLayout, Tensor] | None = None) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.payloads: set[str] = set()
        """The names of the tensors that hold fields' numbers."""
        self._layout = rows and rows[0]
        self._buffer = rows and self._payload(rows[1], ("rows",))
        self._offsets: dict[int, str] = {}

    def record(self, branch: Branch, path: Path, declared: Schema | None) -> dict[str, Any]:
        """`declared` is the schema that a reader will expect here."""
        if len(path) >= MAX_DEPTH:
            raise mismatch(f"at most {MAX_DEPTH} levels of nested records", "more")
        fields = declared.fields if declared else {}
        branch = branch._as_stored()

        def pack(key: str, entry: Entry) -> dict[str, Any]:
            leaf = as_leaf(entry)
            if self._layout and (offset := self._layout.offsets.get((*path, key))) is not None:
                form = {"dtype": dtype_name(entry.dtype), "shape": entry.shape}
                return {"kind": "packed", "tensor": self._buffer, "offset": offset, **form}
            if not isinstance(leaf, Branch):
                leaf._extent()  # raises for an entry that a lazy stack cannot put together
                return {"kind": leaf._kind, **_PACKERS[leaf._kind](self, leaf, (*path, key))}
            spec = fields[key].spec if key in fields else None
            schema = spec.cls._schema if isinstance(spec, RecordSpec) else leaf._schema
            return self.record(leaf, (*path, key), schema)

        node = {
            "kind": "record",
            "batch": branch._batch,
            "names": branch._names,
            "version": declared and declared.version,
            "riders": declared and [key for key in branch._data if key not in fields],
            "unset": [key for key in fields if key not in branch._data],
        }
        entries = gather(branch._data.items(), pack, type(branch).__name__)
        node = {name: value for name, value in node.items() if value or name == "batch"}
        if isinstance(branch, Tree) and branch.ragged is not None:
            node["ragged"] = branch.ragged
        return node | {"entries": entries}

    def add(self, tensor: Any, path: Path, part: str = "") -> str:
        """Collect a tensor, under its dotted path where that is free, and give its name."""
        check_dense(tensor)
        name = wanted = (".".join(path) + part).encode(errors="replace").decode()
        count = 1
        while name in self.tensors or name == "__metadata__":
            count += 1
            name = f"{wanted}#{count}"
        self.tensors[name] = tensor
        return name

    def _payload(self, tensor: Any, path: Path) -> str:
        self.payloads.add(name := self.add(tensor, path))
        return name

    def _dense(self, leaf: Dense, path: Path) -> dict[str, Any]:
        return {"tensor": self._payload(leaf.tensor, path)}

    def _ragged(self, leaf: Ragged, path: Path) -> dict[str, Any]:
        offsets = leaf.partition.offsets
        if id(offsets) not in self._offsets:
            self._offsets[id(offsets)] = self.add(offsets.long(), path, ":offsets")
        return {
            "batch": leaf.partition.batch,
            "axis": leaf.axis,
            "values": self._payload(leaf.values, path),
            "offsets": self._offsets[id(offsets)],
        }

    def _rows(self, leaf: Rows[Any], path: Path) -> dict[str, Any]:
        declared, batch = leaf._type, tuple(leaf.shape)
        lines = map_rows(
            lambda value: json.dump_row(stored_value(value, declared)), leaf._flat(), batch
        )
        offsets = np.cumsum([0, *[len(line) + 1 for line in lines]], dtype=np.int64)
        data = np.frombuffer(bytearray(b"\n").join([*lines, b""]), np.uint8)
        return {
            "batch": batch,
            "type": declared.name,
            "values": self.add(torch.from_numpy(data), path),
            "offsets": self.add(torch.from_numpy(offsets), path, ":offsets"),
        }

    def _value(self, leaf: MetaData[Any], path: Path) -> dict[str, Any]:
        return {"type": leaf._type.name, "value": stored_value(leaf.data, leaf._type)}


def check_dense(tensor: Any) -> Tensor:
    """A tensor whose bytes can be read."""
    if not isinstance(tensor, Tensor):
        raise mismatch("a tensor", describe(tensor))
    if tensor.is_meta or tensor.is_quantized or tensor.layout is not torch.strided:
        sort = "meta" if tensor.is_meta else "quantized" if tensor.is_quantized else "sparse"
        raise mismatch("a dense tensor that holds its own values", f"a {sort} tensor")
    return tensor


def stored_value(value: Any, declared: ValueType) -> Any:
    """A value as JSON data."""
    declared.check(value)  # its owner may have changed it since it came in
    return declared.store(value)


_PACKERS: dict[str, Any] = {
    "tensor": Packer._dense,
    "unbatched": Packer._dense,
    "ragged": Packer._ragged,
    "rows": Packer._rows,
    "metadata": Packer._value,
    "repeated": Packer._value,
}
