"""The protocol that every entry of a record follows.

Its names start with an underscore because records, `Rows` and `MetaData` follow it too, and users
hold those.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar, SupportsIndex, TypeAlias, TypeGuard

import numpy as np
import torch
from torch import Tensor

from .._base.errors import FileFormatError, mismatch
from .._base.keys import Path
from .index import Index
from .nodes import Node
from .ops import Cut, Join, Names, Rebatch, Reduction, Shape
from .padding import Plan
from .partition import Partition
from .steps import Step

Entry: TypeAlias = Any
"""A `Leaf`, or a bare tensor for the commonest kind. After a pytree unflatten, anything."""

Partitions: TypeAlias = dict[Path, Sequence[Partition]]
"""By entry, the lengths of its rows in each ragged dimension."""

_PICKLE_VERSION = 1
STRINGS_PICKLE_VERSION = 2
"""Of rows that are pickled as one buffer with offsets."""
_KINDS: dict[str, type[Leaf]] = {}


class Leaf:
    """An entry. The defaults suit one that holds no tensor and that the whole batch shares."""

    __slots__ = ()

    _kind: ClassVar[str]
    """The name under which files and pickles know this kind."""

    _form: ClassVar[type[Node] | None] = None
    """The class of its node."""

    _numeric: ClassVar[bool] = False
    """Whether arithmetic reaches it."""

    _has_rows: ClassVar[bool] = False
    """Whether it has a part for each row, which must move as the rows do."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_kind" in vars(cls):
            _KINDS[cls._kind] = cls

    # Looking at it

    def _describe(self) -> str:
        """One line for reprs and errors."""
        raise NotImplementedError

    def _show(self) -> str:
        """The same for a failed comparison, with the values if they are no tensor's."""
        return self._describe()

    def _read(self) -> Any:
        """What `record[key]` gives."""
        return self

    def _read_undeclared(self, batch: Shape, wrapped: bool) -> Any:
        """The same where no field declares it. `wrapped`: in a form that says what kind it is."""
        return self._read()

    def _export(self) -> Any:
        """What `to_dict` gives."""
        return self._read()

    def _extent(self) -> Shape | None:
        """The shape that must start with the record's batch size; None if the batch shares it."""
        return None

    def _payload(self) -> Tensor | None:
        """The tensor that holds the values, if there is one."""
        return None

    def _memory(self) -> list[Tensor]:
        """The tensors that follow the record from device to device."""
        payload = self._payload()
        return [] if payload is None else [payload]

    def _with_payload(self, tensor: Any) -> Entry:
        """The same leaf around other values."""
        raise NotImplementedError

    def _is_alike(self, other: Any) -> bool:
        """Whether another leaf differs from this one in its payload at most."""
        return type(other) is type(self)

    def _as_constant(self) -> Hashable:
        """What tells it from all other leaves, if it is one value that cannot change; else None."""
        return None

    def _as_rows(self, batch: Shape) -> Any:
        """The leaf as `Rows`, if it stands for an object in each row; else None."""
        return None

    def _as_tensors(self) -> Any:
        """Its rows in nested lists, if they are tensors that a ragged field can take; else None."""
        return None

    # Moving rows

    def _rebatch(self, op: Rebatch) -> Entry:
        """Follow a batch operation."""
        return self

    def _cut_pieces(self, cut: Cut) -> Sequence[Entry]:
        """Follow one batch operation per piece."""
        return [self._rebatch(op) for op in cut.ops()]

    def _join(self, parts: Sequence[Any], op: Join, batches: Sequence[Shape]) -> Entry:
        """Join `parts`, this leaf first, which come from records of these batch sizes."""
        raise NotImplementedError

    # Computing

    def _map(self, fn: Callable[[Tensor], Tensor]) -> Entry:
        """Apply an elementwise function. The result shares nothing writable that `fn` does not."""
        payload = self._payload()
        return self if payload is None else self._with_payload(fn(payload))

    def _map_aliasing(self, fn: Callable[[Tensor], Tensor]) -> Entry:
        """Like `_map`, for a result whose rows are still this record's, as `detach` gives."""
        return self if self._payload() is None else self._map(fn)

    def _copy_shallowly(self) -> Entry:
        """The entry that a shallow copy of its record holds."""
        return self

    def _reduce(self, op: Reduction, batch: Shape) -> Entry:
        """Follow a reduction, in a record of this batch size."""
        return self

    def _line_up_entry(self, other: Any, batch: Shape) -> Any:
        """Line up another record's entry with the payload."""
        raise NotImplementedError

    def _spread(self, per_row: Tensor) -> Tensor:
        """Line up a tensor of the record's batch size with the payload."""
        raise NotImplementedError

    def _is_replaced_in_place(self) -> bool:
        """Whether the leaf that `_put` gives is just this one's new form, which a lock allows."""
        return False

    def _equals(self, other: Any, batch: Shape) -> Tensor:
        """Which rows of a leaf without a payload equal another entry's, or a value."""
        raise NotImplementedError

    def _apply(self, fn: Callable[..., Any], others: Sequence[Any]) -> Entry:
        """Call a user's function on the tensor that this leaf, and each of `others`, reads as."""
        raise NotImplementedError

    def _pad_rows(self, plan: Plan) -> tuple[Entry, Partitions]:
        """The entry with its rows filled out to one length, and how they were divided before.

        That and the plan are by path from this entry.
        """
        return self, {}

    def _weigh_rows(self) -> Tensor | None:
        """A tensor that starts with the batch size, and whose rows' sums say what each costs."""
        return None

    # Writing in place

    def _take_incoming(self, index: Index, value: Any, strict: bool) -> Entry:
        """Check a value for the rows at `index`, and give it the form of those rows."""
        raise NotImplementedError

    def _put(self, index: Index, incoming: Entry) -> list[Step] | Leaf:
        """The steps that write what `_take_incoming` gave, or a leaf to replace this one."""
        raise NotImplementedError

    def _supersede(self, new: Any) -> None:
        """Hear that the leaf which `_put` gave has taken this one's place."""

    @property
    def _is_shared(self) -> bool:
        """Whether it also belongs to rows that its record lacks, so that writes leave it alone."""
        return False

    def _is_read_as(self, value: Any) -> bool:
        """Whether a value is what `_read` gives, so that binding it changes nothing."""
        return False

    def _is_unchanged_by(self, other: Any) -> bool:
        """Whether it is sure that writing another entry to some of its rows would do nothing."""
        return False

    def _fix(self) -> None:
        """Refuse from now on the writes that do not go into a tensor."""

    @property
    def _is_fixed(self) -> bool:
        """Whether it refuses some writes for that reason."""
        return False

    def _check_writable(self) -> None:
        """Raise if torch would refuse an in-place write, or if it would be lost."""

    def _make_blank(self, batch: Shape, rank: int) -> Entry:
        """An empty leaf like this one, with `batch` in place of its first `rank` dimensions."""
        return self

    # Storing and sending

    def _to_node(self) -> Node:
        """The leaf in its plain form, under its `_kind`. No tensor or value is copied."""
        self._read()  # which explains, for a leaf that stands for what cannot be had
        raise mismatch("a value that can be stored", self._describe())

    def _to_exact_node(self) -> Any:
        """A node of the leaf's own form, where `_to_node` might choose a simpler one."""
        return self._to_node()

    def _with_node(self, node: Any) -> Entry:
        """A leaf like this one, around a node like that of `_to_exact_node`."""
        return self._from_node(node)

    @classmethod
    def _from_node(cls, node: Any) -> Entry:
        """The inverse of `_to_node`."""
        raise NotImplementedError

    # Pickling

    def _parts(self) -> dict[str, Any]:
        """The state, as tensors and builtins, and no more of it than is visible."""
        raise NotImplementedError

    @classmethod
    def _from_parts(cls, parts: dict[str, Any]) -> Entry:
        """The inverse of `_parts`."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        parts = self._parts()
        if protocol.__index__() >= 5:
            for group in (parts, parts.get("entries", {})):
                group |= {key: _Bytes(value) for key, value in group.items() if _Bytes.holds(value)}
        return restore, (_PICKLE_VERSION, self._kind, parts)

    def _unlike(self, other: str) -> Exception:
        return mismatch(self._describe(), other)


class _Bytes(Leaf):
    """A tensor that pickles as a buffer, which protocol 5 can send out of band."""

    __slots__ = ("_tensor",)
    _kind = "bytes"

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @staticmethod
    def holds(value: Any) -> bool:
        return (
            type(value) is Tensor
            and value.is_cpu
            and value.layout is torch.strided
            and not (value.requires_grad or value.is_quantized or value.is_nested)
        )

    def _parts(self) -> dict[str, Any]:
        tensor = self._tensor.resolve_conj().resolve_neg().contiguous()
        data = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
        return {
            "data": pickle.PickleBuffer(data.data),
            "dtype": tensor.dtype,
            "shape": tuple(tensor.shape),
        }

    @classmethod
    def _from_parts(cls, parts: dict[str, Any]) -> Entry:
        data, dtype = np.frombuffer(parts["data"], np.uint8), parts["dtype"]
        if not data.size:
            return torch.empty(parts["shape"], dtype=dtype, device="cpu")
        usable = data.flags.writeable and data.ctypes.data % dtype.itemsize == 0
        return torch.from_numpy(data if usable else data.copy()).view(dtype).view(parts["shape"])


def restore(version: int, kind: str, parts: dict[str, Any]) -> Any:
    """Rebuild a pickled leaf or record. Pickles call this as `typedtd._restore`."""
    if version > STRINGS_PICKLE_VERSION:
        raise FileFormatError(f"this pickle has version {version}; upgrade typedtd to read it")
    return _KINDS[kind]._from_parts(parts)


restore.__module__ = "typedtd"
restore.__name__ = restore.__qualname__ = "_restore"
torch.serialization.add_safe_globals([restore])


def form_of(kind: str) -> type[Node] | None:
    """The class of node for a kind that a file names, or None if no leaf is of that kind."""
    return _KINDS.get(kind, Leaf)._form


def from_node(node: Node) -> Entry:
    """The entry that a node stands for."""
    return _KINDS[node.kind]._from_node(node)


class Branch(Leaf):
    """An entry that holds entries: what the lower layers know of a record."""

    __slots__ = ("_batch", "_data")

    _data: Mapping[str, Entry]
    _batch: Shape

    _schema: ClassVar[Any] = None
    _numeric = _has_rows = True

    @property
    def _names(self) -> Names | None:
        raise NotImplementedError

    @property
    def _members(self) -> Sequence[Any]:
        """The records that this one is made of, if it has no entries of its own."""
        return ()

    def _as_stored(self) -> Branch:
        """The form in which a file holds it."""
        return self

    def _extent(self) -> Shape:
        return self._batch

    def _describe(self) -> str:
        return f"{type(self).__name__} of batch size {list(self._batch)}"


def is_mapping(value: object) -> TypeGuard[Mapping[Any, Any]]:
    """Whether a value is a mapping other than a record, which counts as one for other libraries."""
    return type(value) is dict or (isinstance(value, Mapping) and not isinstance(value, Branch))


class Tree(Branch):
    """Entries on their way from a file, or from another record, into a record class."""

    __slots__ = ("batched", "names", "ragged", "undeclared", "unset", "version")

    def __init__(
        self,
        entries: Mapping[str, Entry],
        batch: Shape | None,
        names: Names | None = None,
        *,
        undeclared: Collection[str] = (),
        unset: Collection[str] = (),
        version: int = 0,
        ragged: Shape | None = None,
    ) -> None:
        self._data = entries
        self._batch = batch or ()
        self.batched = batch is not None
        """False where the source has no notion of a batch, as in a file of weights."""
        self.names = names
        self.undeclared = undeclared
        """Keys that the class need not declare."""
        self.unset = unset
        """Optional fields that were left out on purpose, and so take no default."""
        self.version = version
        self.ragged = ragged
        """If the entries' ragged axis is a batch dimension, the batch dimensions after it."""

    @property
    def _names(self) -> Names | None:
        return self.names

    def _describe(self) -> str:
        return "a nested record"


def holds_row_objects(entry: Entry) -> bool:
    """Whether an entry has something for each row that is no tensor, and so no function sees."""
    return isinstance(entry, Leaf) and entry._has_rows and not entry._numeric


def is_unbatched(entry: Entry) -> bool:
    """Whether an entry has numbers that all rows share."""
    return isinstance(entry, Leaf) and entry._numeric and not entry._has_rows
