"""Records in pickles, which hold only what is visible and are checked when they are loaded."""

from __future__ import annotations

from typing import Any

from .._io.doubts import check_trusted
from .._leaves import Entry, Leaf, Tree
from .._leaves.dense import sending, visible
from .._leaves.layout import PackedRecord, layout_of
from .._record import Record, traits_of
from .._schema import ValidationOptions
from .._storage.packed import Block, block_of, repacked


class PickleMethods(Record):
    """Loading does not run `__post_init__` again."""

    __slots__ = ()
    _kind = "record"

    def _parts(self) -> dict[str, Any]:
        if not sending.by_reference:
            check_trusted(self)
        fields = self._schema.fields if self._schema else {}
        parts = {
            "class": None if type(self) is Record._classes.plain else type(self),
            "batch": self._batch,
            "names": self._names,
            "device": self._device,
            "locked": bool(self._traits and self._traits.locked),
        }
        if (
            sending.by_reference
            and type(self._data) is not dict
            and (reference := self._storage.reference())
        ):
            return parts | {"store": reference}  # it holds the password, so it goes into no file
        if block := block_of(self):
            rest = {path: _entry(entry) for path, entry in block.rest.items()}
            layout = block.layout.root.to_data(Record._classes.plain)
            return parts | {"layout": layout, "buffer": visible(block.buffer), "entries": rest}
        data = self._fetch_local()._data
        return parts | {
            "entries": {key: _entry(entry) for key, entry in data.items()},
            "riders": [key for key in data if key not in fields] if self._schema else [],
            "unset": [key for key in fields if key not in data],
            "version": self._schema.version if self._schema else 0,
        }

    @classmethod
    def _from_parts(cls, parts: dict[str, Any]) -> Entry:
        target = parts["class"] or Record._classes.plain
        if "store" in parts:
            record = _attached(parts["store"], parts["device"])
            record._rename(parts["names"])
        elif "layout" in parts:
            record = _packed(target, parts)
        else:
            tree = Tree(
                parts["entries"],
                parts["batch"],
                parts["names"],
                undeclared=parts["riders"],
                unset=parts["unset"],
                version=parts["version"],
            )
            record = target._adopt(tree, tree._batch, ValidationOptions())
        if parts["device"] is not None and "store" not in parts:
            # torch.load(map_location=...) may have put the tensors elsewhere.
            found = {payload.device for payload in record._tensors()} or {parts["device"]}
            record._label(found.pop() if len(found) == 1 else None)
        if parts["locked"]:
            record._lock()
        return record


def _attached(reference: dict[str, Any], device: Any) -> Any:
    """The record in a file, or on a server, that another process has named."""
    if "file" in reference:
        from .._io.hierarchy.storage import attach_again
    else:
        from .._store.storage import attach_again
    return attach_again(reference, device)


def _entry(entry: Entry) -> Any:
    return entry if isinstance(entry, Leaf) else visible(entry)


def _packed(cls: Any, parts: dict[str, Any]) -> Any:
    layout, buffer = (
        layout_of(PackedRecord.from_data(parts["layout"], Record._classes.plain)),
        parts["buffer"],
    )
    record = Block(layout, buffer, parts["entries"], traits_of(parts["names"], None)).record()
    if layout.is_vetted:
        return record
    checked = cls._adopt(_stored_tree(record, layout.root), record._batch, ValidationOptions())
    record = repacked(checked, buffer)
    block = block_of(record)
    layout.is_vetted = (
        block is not None and block.layout is layout and not (block.rest or layout.scans)
    )
    return record


def _stored_tree(record: Record, node: PackedRecord) -> Tree:
    """What the layout says, as its classes may have changed since."""
    entries = {
        key: _stored_tree(record._data[key], item)
        if isinstance(item, PackedRecord)
        else record._data[key]
        for key, item in node.items
    }
    return Tree(
        entries,
        record._batch,
        record._names,
        undeclared=node.undeclared,
        unset=node.unset,
        version=node.version,
    )
