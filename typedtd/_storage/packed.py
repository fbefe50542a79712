"""Packed rows: the storage in which an operation on rows is one torch call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._base import kernel
from .._base.errors import ValidationError
from .._base.keys import Path
from .._base.torch import is_compiling, raw_storage_of, requires_grad, version_of
from .._base.torch.watchers import aside, is_recorded
from .._leaves import Entry, Index, Join, Rebatch, Shape, as_leaf
from .._leaves.layout import (
    FieldGroup,
    PackedField,
    PackedRecord,
    RowLayout,
    layout_of,
)
from .._leaves.ops import Cut
from .._record import Record, Storage, Traits, new, traits_of
from .._record.fast import put_by_torch
from .._record.joins import join_column, joined_traits

_unbind_copy: Any = torch.unbind_copy


class Block:
    """What a packed record and its nested ones share.

    `buffer` has the outermost batch size and one more dimension, and `rest` the other entries.
    """

    __slots__ = (
        "_addresses",
        "_typed",
        "_version",
        "buffer",
        "intact",
        "layout",
        "made",
        "rest",
        "traits",
    )

    def __init__(
        self, layout: RowLayout, buffer: Tensor, rest: dict[Path, Entry], traits: Traits | None
    ) -> None:
        self.layout, self.buffer, self.rest, self.traits = layout, buffer, rest, traits
        self.made: dict[int, Sequence[Tensor]] = {}
        """The views so far, by group."""
        self._typed: dict[torch.dtype, Tensor] = {}
        self._version: int | None = None
        self._addresses: list[int] | None = None
        """These two are quick to compare, and one changes whenever a view moves."""
        self.intact = True
        """False once a key has been added, removed or bound to a tensor outside the buffer, or a
        nested record has changed in a way that the layout does not say."""

    def record(self, path: Path = ()) -> Any:
        """The outermost record, or a nested one."""
        node, traits = self.layout.nodes[path], self.traits
        batch = tuple(self.buffer.shape)[:-1]
        if path and (traits or any(node.names)):
            traits = self.nested_traits(node, len(batch))
        return new(node.cls, Packed(self, path), batch + node.extra, traits)

    def nested_traits(self, node: PackedRecord, rank: int) -> Traits | None:
        """What a nested record has from the layout, and from the outermost one of this rank."""
        traits = self.traits
        names = (traits and traits.names) or (None,) * rank
        return traits_of(names + node.names, traits and traits.device)

    def views(self, group: int) -> Sequence[Tensor]:
        """A group's fields, which are made on first use."""
        if group not in self.made:
            with aside(self.buffer):
                self.made.setdefault(group, self._stacked(self.layout.groups[group]).unbind())
        return self.made[group]

    def _views_so_far(self) -> Iterator[Tensor]:
        return itertools.chain.from_iterable(self.made.copy().values())  # a thread may add more

    def _fields(self) -> list[Tensor]:
        """All the views, in the order of the keys."""
        groups = [*map(self.views, range(len(self.layout.groups)))]
        return [groups[group][at] for group, at in self.layout.order]

    def _stacked(self, group: FieldGroup) -> Tensor:
        rows = self._typed.get(group.dtype)
        if rows is None:
            if torch.is_inference_mode_enabled():
                with torch.inference_mode(False):  # or the view, which is kept, would be read-only
                    return self._stacked(group)
            rows = self._typed[group.dtype] = self.buffer.view(group.dtype)
        return group.of(rows)

    def is_true(self) -> bool:
        """Whether the buffer still holds every field, which `set_`, `t_` or `.data =` can end."""
        if self.intact and self.made and not is_compiling():
            addresses = [*map(Tensor.data_ptr, self._views_so_far())]
            version = version_of(self.buffer)
            if version is None or (version, addresses) != (self._version, self._addresses):
                self._version, self._addresses = version, addresses
                with aside(self.buffer):
                    self.intact = all(map(self._lies_in_buffer, self.made.copy()))
        return self.intact

    def _lies_in_buffer(self, group: int) -> bool:
        whole = self._stacked(self.layout.groups[group])
        start, (step, *strides) = whole.data_ptr(), whole.stride()
        expected = [(start + at * step * whole.itemsize, *strides) for at in range(len(whole))]
        found = [(view.data_ptr(), *view.stride()) for view in self.made[group]]
        return found == expected or whole.is_meta or not whole.numel()

    def is_tracked(self) -> bool:
        """Whether autograd follows a field, which an operation on the buffer would not."""
        return any(map(requires_grad, self._views_so_far()))

    def around(self, buffer: Tensor, rest: dict[Path, Entry], traits: Traits | None) -> Any:
        """A record of other rows in the same layout."""
        if buffer.stride(-1) != 1:
            buffer = buffer.clone(memory_format=torch.contiguous_format)
        return Block(self.layout, buffer, rest or {}, traits).record()

    def unpacked(self, traits: Traits | None) -> Any:
        """An ordinary record of contiguous copies of the fields."""
        block = Block(self.layout, self.buffer, self.rest, traits)  # whose views are not kept
        groups = [_unbind_copy(block._stacked(group)) for group in self.layout.groups]
        copies = [groups[group][at] for group, at in self.layout.order]
        return block._holding(iter(copies), (), tuple(self.buffer.shape)[:-1])

    def gathered(self, positions: Tensor, batch: Shape, traits: Traits | None) -> Any:
        """`unpacked` of the rows at some positions, with one copy; or None."""
        buffer, layout = self.buffer, self.layout
        if not self.intact or ((traits or self.rest) and positions.ndim != 1):
            return None
        copies = kernel.gather((buffer,), positions, layout.labels, layout.compiled)
        if copies is None and (copies := self._select(positions)) is None:
            return None
        if layout.get_flat:  # which is quicker
            return new(layout.cls, copies, batch, traits)
        op = Rebatch(itemgetter(positions), copies=True)
        rest = {path: as_leaf(entry)._rebatch(op) for path, entry in self.rest.items()}
        return Block(layout, buffer, rest, traits)._holding(iter(copies.values()), (), batch)

    def _select(self, positions: Tensor) -> dict[Any, Tensor] | None:
        """Each field's rows, by torch, which takes no negative positions and not every dtype."""
        if positions.ndim != 1 or is_compiling():
            return None
        index, labels = positions.to(self.buffer.device), self.layout.labels
        try:
            return {
                k: f.index_select(0, index) for k, f in zip(labels, self._fields(), strict=True)
            }
        except (IndexError, RuntimeError):
            return None

    def _holding(self, tensors: Iterator[Tensor], path: Path, batch: Shape) -> Any:
        """An ordinary record of tensors that come in the order of the keys."""
        layout, data, traits = self.layout, {}, self.traits
        for key, item in layout.keys[path].items():
            if type(item) is PackedField:
                data[key] = next(tensors)
            elif item is None:
                data[key] = as_leaf(self.rest[(*path, key)])._map(Tensor.contiguous)
            else:
                data[key] = self._holding(tensors, (*path, key), batch)
        node = layout.nodes[path]
        if path and (traits or any(node.names)):
            traits = self.nested_traits(node, len(batch))
        return new(node.cls, data, batch + node.extra, traits)

    # Writing rows. Like the fast paths, these answer yes or no.

    def put(self, index: Any, rows: Record) -> bool:
        """Write rows that are packed alike, or that have just the same fields."""
        layout, batch, theirs = self.layout, rows._batch, getattr(rows._data, "block", None)
        sources: list[Any] = []
        if layout.scans:
            return False
        if theirs is not None and theirs.layout is layout:
            is_written = self._put_packed(index, theirs, batch)
        elif len(batch) != (type(index) is not int) or not self._collect(rows, (), batch, sources):
            return False
        else:
            targets = (self.buffer,) * len(sources)  # its version goes up as if for each view
            is_written = kernel.scatter(targets, index, (*sources,), layout.compiled) or (
                type(index) in (int, slice)
                and put_by_torch(self._fields(), index, sources, len(self.buffer))
            )
        if self._version is not None:
            self._version = version_of(self.buffer)  # this write has moved no view
        return is_written

    def put_unseen(self, place: int, row: Any) -> bool:
        """`put` of a record of batch size `[]`, where nothing depends on the buffer's version."""
        layout, data = self.layout, row._data
        if not self.intact:
            return False
        if layout.get_flat and type(data) is dict and len(data) == len(layout.labels):
            try:
                if kernel.scatter((self.buffer,), place, layout.get_flat(data), layout.compiled):
                    return True
            except KeyError:
                return False
        return self.put(place, row)

    def _put_packed(self, index: Any, theirs: Block, batch: Shape) -> bool:
        buffer = self.buffer
        for path, entry in self.rest.items():
            if not as_leaf(entry)._is_unchanged_by(theirs.rest[path]):
                return False
        if kernel.scatter((buffer,), index, (theirs.buffer,)):
            return True
        if buffer.is_inference() or 0 in buffer.stride():
            return False
        if (key := self._key(index, batch)) is None:
            return False
        source = theirs.buffer if type(key) is int else theirs.buffer.to(buffer.device)
        overlapping = raw_storage_of(source) == raw_storage_of(buffer)
        buffer[key] = source.clone() if overlapping else source
        return True

    def _key(self, index: Any, batch: Shape) -> Any:
        """What indexes the buffer, if the rows there have this batch size."""
        shape = tuple(self.buffer.shape)
        if type(index) is int:
            return index if -shape[0] <= index < shape[0] and batch == shape[1:-1] else None
        if type(index) is slice and index.step is None:
            return index if batch == (len(range(shape[0])[index]), *shape[1:-1]) else None
        parsed = Index.parse(index, shape[:-1]).detached()
        return (parsed.key_for(self.buffer) or ...) if parsed.shape == batch else None

    def _collect(self, rows: Any, path: Path, batch: Shape, sources: list[Any]) -> bool:
        """Add a record's entries in the order of the fields, if it has just the layout's keys."""
        layout, data = self.layout, rows._data
        items = layout.keys[path]
        if not (type(data) is dict or data.is_direct):
            return False
        if len(data) != len(items) or rows._batch != batch + layout.nodes[path].extra:
            return False
        if path in layout.flat:  # which is quicker
            sources += map(data.get, items)
            return True
        for key, item in items.items():
            entry = data.get(key)
            if type(item) is PackedField:
                sources.append(entry)
                continue
            if item is None:
                fits = as_leaf(self.rest[(*path, key)])._is_unchanged_by(entry)
            else:
                fits = isinstance(entry, Record) and self._collect(
                    entry, (*path, key), batch, sources
                )
            if not fits:
                return False
        return True


class Packed(Storage):
    """One record's entries in a block. Its tensors are strided views of the buffer."""

    __slots__ = ("_block", "_entries", "_keys", "_path")

    note: ClassVar[str] = "packed rows"
    is_direct: ClassVar[bool] = True

    def __init__(self, block: Block, path: Path) -> None:
        self._block, self._path = block, path
        self._keys: dict[str, Any] = block.layout.keys[path]
        self._entries: dict[str, Entry] = {}

    @property
    def block(self) -> Block | None:
        """The block, if an operation on its buffer does the same as one on each entry.

        A nested record has none of its own, so that its operations copy only its fields.
        """
        return None if is_recorded() else self._eager_block

    @property
    def _eager_block(self) -> Block | None:
        block = self._block
        usable = not self._path and block.is_true() and not (block.made and block.is_tracked())
        return block if usable else None

    @property
    def is_whole(self) -> bool:
        """Whether it is the outermost record's, and the buffer still holds every field."""
        return not self._path and self._block.is_true()

    # The hooks, each of which is one torch call on the buffer

    def transfer(
        self,
        fn: Callable[[Tensor], Tensor],
        other: Callable[[Entry, bool], Entry],
        traits: Traits | None,
    ) -> Any:
        if (block := self.block) is None:
            return None
        buffer = fn(block.buffer)
        stays = buffer is block.buffer
        rest = block.rest and {path: other(entry, stays) for path, entry in block.rest.items()}
        return block.around(buffer, rest, traits)

    def rebatch(self, record: Any, op: Rebatch) -> Any:
        if (block := self.block) is None:
            return None
        rest = block.rest and {path: as_leaf(e)._rebatch(op) for path, e in block.rest.items()}
        traits = record._traits and record._derived_traits(op.rename)
        copies = op.positions is not None and kernel.gather((block.buffer,), op.positions)
        return block.around(copies[0] if copies else op.fn(block.buffer), rest, traits)

    def pieces(self, record: Any, cut: Cut) -> Sequence[Any] | None:
        if (block := self.block) is None:
            return None
        rank = len(record._batch)
        traits = record._traits and record._derived_traits(cut.piece(0).rename)
        columns = {
            path: as_leaf(e)._cut_pieces(
                cut.followed_by(e._batch[rank:]) if isinstance(e, Record) else cut
            )
            for path, e in block.rest.items()
        }
        return tuple(
            [
                Block(block.layout, part, {p: c[at] for p, c in columns.items()}, traits).record()
                for at, part in enumerate(cut.fn(block.buffer))
            ]
        )

    def join(self, parts: Sequence[Any], op: Join) -> Any:
        if is_recorded():
            return None
        layout, blocks = self._block.layout, []
        for part in parts:
            block = getattr(getattr(part, "_data", None), "_eager_block", None)
            if block is None or block.layout is not layout:
                return None
            blocks.append(block)
        rest = {}
        try:
            for path in self._block.rest:
                node = layout.nodes[path[:-1]]
                column = [block.rest[path] for block in blocks]
                batches = [part._batch + node.extra for part in parts]
                rest[path] = join_column(node.cls._schema, path[-1], column, op, batches)
            buffer = op.fn([block.buffer for block in blocks])
            record = Block(layout, buffer, rest, joined_traits(parts, op)).record()
            return record._recheck() if layout.merges else record
        except (RuntimeError, ValidationError):
            return None  # the ordinary way explains

    def unpack(self, record: Any, positions: Tensor | None = None) -> Any:
        if (block := self.block) is None or (positions is not None and is_dynamo_compiling()):
            return None
        traits = record._derived_traits()
        if positions is None:
            return block.unpacked(traits)
        return block.gathered(positions, (*positions.shape,) + record._batch[1:], traits)

    def put_rows(self, index: Any, rows: Any) -> bool:
        block = self._block
        return not self._path and block.is_true() and block.put(index, rows)

    # The entries

    def __getitem__(self, key: str) -> Entry:
        entry = self._entries.get(key)
        if entry is None:
            block, item, path = self._block, self._keys[key], (*self._path, key)
            if type(item) is not PackedField:
                entry = self._entries[key] = (
                    block.rest[path] if item is None else block.record(path)
                )
                return entry
            group = block.layout.places[path][0]
            views = block.views(group)
            for name, at in block.layout.siblings[self._path, group]:
                self._entries[name] = views[at]
            entry = self._entries[key]
        return entry

    def __setitem__(self, key: str, entry: Entry) -> None:
        if key in self._keys and self._keys[key] is None:
            self._block.rest[(*self._path, key)] = entry
        elif key not in self._keys or self[key] is not entry:
            self._loosen()
        self._entries[key] = entry

    def __delitem__(self, key: str) -> None:
        self._loosen()
        del self._entries[key]

    def relabelled(self, traits: Traits | None) -> None:
        block = self._block
        if not self._path:
            block.traits = traits
        elif traits != block.nested_traits(block.layout.nodes[self._path], block.buffer.ndim - 1):
            block.intact = False

    def abandon(self) -> None:
        self._block.intact = False

    def _loosen(self) -> None:
        """From now on the entries, which are still views, are the truth, and not the buffer."""
        if self._keys is not self._entries:
            self._keys = self._entries = {key: self[key] for key in self._keys}
        self._block.intact = False

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def block_of(record: Record) -> Block | None:
    """The one buffer of packed rows, if it can stand for the record."""
    return getattr(record._data, "block", None)


def _survey(
    record: Any, rank: int, path: Path, found: tuple[Any, Any], device: Any
) -> PackedRecord:
    """A record's structure. `found` gets its tensors that can be packed, and its other entries."""
    schema, data = record._schema, record._data
    declared = [key for key in schema.fields if key in data] if schema else []
    items: list[tuple[str, PackedField | PackedRecord | None]] = []
    for key in dict.fromkeys([*declared, *data]):
        entry, here = data[key], (*path, key)
        if isinstance(entry, Record) and not entry._members and _named_alike(entry, record, rank):
            items.append((key, _survey(entry, rank, here, found, device)))
        elif is_plain(entry) and entry.device == device and 0 not in entry.shape[rank:]:
            found[0][here] = entry
            items.append((key, PackedField(entry.dtype, tuple(entry.shape)[rank:])))
        else:
            found[1][here] = entry
            items.append((key, None))
    extra, names = record._batch[rank:], record._all_names()[rank:]
    undeclared = tuple([key for key in data if key not in declared]) if schema else ()
    unset = tuple([key for key in schema.fields if key not in data]) if schema else ()
    version = schema.version if schema else 0
    return PackedRecord(record._kin, version, undeclared, unset, extra, names, tuple(items))


def _named_alike(child: Record, parent: Record, rank: int) -> bool:
    """A layout holds only the names of the dimensions that a nested record adds."""
    return child._names == parent._names or child._all_names()[:rank] == parent._all_names()[:rank]


def _surveyed(record: Record) -> tuple[RowLayout, dict[Path, Tensor], dict[Path, Entry]]:
    device = next((tensor.device for tensor in record._tensors()), None)
    tensors: dict[Path, Tensor] = {}
    rest: dict[Path, Entry] = {}
    return (
        layout_of(_survey(record, len(record._batch), (), (tensors, rest), device)),
        tensors,
        rest,
    )


def is_plain(entry: Entry) -> bool:
    """Whether an entry is a tensor that its bytes say all about."""
    return (
        isinstance(entry, Tensor)
        and entry.layout is torch.strided
        and not (entry.requires_grad or entry.is_quantized or entry.is_nested)
    )


def pack(
    record: Record, allocate: Callable[[Shape, torch.dtype, Any], Tensor], copying: bool = True
) -> Any:
    """A packed copy, or without `copying` a blank. A record with no dense tensor stays ordinary."""
    layout, tensors, rest = _surveyed(record)
    if not tensors or is_compiling() or is_recorded():
        return record._map(torch.clone)
    device = next(iter(tensors.values())).device
    buffer = allocate((*record._batch, layout.width), layout.unit, device)
    if copying:
        rest = {path: as_leaf(entry)._map(torch.clone) for path, entry in rest.items()}
    block = Block(layout, buffer, rest, record._derived_traits())
    for path, tensor in tensors.items() if copying else ():
        group, at = layout.places[path]
        block.views(group)[at].copy_(tensor)
    return Block(layout, buffer, rest, block.traits).record()


def repacked(record: Any, buffer: Tensor) -> Any:
    """A record whose tensors are views of a buffer as packed rows, if they lie just so."""
    layout, tensors, rest = _surveyed(record)
    if not tensors or (*record._batch, layout.width) != buffer.shape or layout.unit != buffer.dtype:
        return record
    start, strides = buffer.data_ptr(), [group.strides_in(buffer) for group in layout.groups]
    for path, tensor in tensors.items() if buffer.numel() else ():
        # A migration may give another view of the same bytes, such as a transpose.
        if (
            tensor.data_ptr() != start + layout.offsets[path]
            or tensor.stride() != strides[layout.places[path][0]]
            or tensor.is_conj()
        ):
            return record
    return Block(layout, buffer, rest, record._derived_traits()).record()


Layout: TypeAlias = Literal["fields"] | Literal["rows"]  # stubtest wants a union
"""Whether each field lies by itself, or each row's fields lie together."""


def checked_layout(layout: Any) -> Layout:
    """A user's layout."""
    if layout not in ("fields", "rows"):
        raise ValueError(f"the layout is 'fields' or 'rows', not {layout!r}")
    return layout  # type: ignore[no-any-return]
