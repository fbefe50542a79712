"""A record that is a module, whose tensors are its parameters and buffers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, SupportsIndex

from torch import Tensor, nn
from typing_extensions import Self

from .._base.errors import gather, mismatch
from .._base.keys import Path, to_path
from .._base.torch import module_tables
from .._base.torch.patches import ForModules, mark_apply_above
from .._leaves import Entry, Step, describe
from .._record import BINDING, REMOVE, Changes, Here, Mode, Record, Storage, traits_of
from .applying import ApplyMethods
from .display import DisplayMethods


class _Registered(Storage):
    """A module's own tables, so that the record sees whatever torch does to the module."""

    note: ClassVar[str] = "parameters and buffers of a module"
    is_direct: ClassVar[bool] = True

    def __init__(self, module: nn.Module, converting: bool) -> None:
        self.tables = module_tables(module)
        self.converting = converting

    def __getitem__(self, key: str) -> Entry:
        for table in self.tables:
            if key in table:
                return table[key]
        raise KeyError(key)

    def __setitem__(self, key: str, entry: Entry) -> None:
        self.register(key, entry, {})

    def register(self, key: str, entry: Entry, made: dict[int, Tensor]) -> None:
        """Store an entry. `made` holds the parameters made so far, so that tied ones stay tied."""
        parameters, buffers, children = self.tables
        if isinstance(entry, Record):
            home = children
            if not entry._is_module:
                source, entry = entry, _blank()
                entry._fill(source, self.converting, made)
        else:
            differentiable = entry.is_floating_point() or entry.is_complex()
            is_new = self.converting and key not in buffers and not isinstance(entry, nn.Parameter)
            if is_new and differentiable:
                entry = made.setdefault(id(entry), nn.Parameter(entry.detach()))
            home = parameters if isinstance(entry, nn.Parameter) else buffers
        for table in self.tables:
            if table is not home:
                table.pop(key, None)
        home[key] = entry

    def __delitem__(self, key: str) -> None:
        for table in self.tables:
            table.pop(key, None)

    def __iter__(self) -> Iterator[str]:
        return iter([key for table in self.tables for key in table])

    def __len__(self) -> int:
        return sum([len(table) for table in self.tables])

    def abandon(self) -> None:
        """Refuse, as the module would go on holding the old tensors."""
        raise TypeError("a TensorDictParams keeps its storage. Do this to its detach() instead")

    def bind(self, changes: Changes, mode: Mode, here: Here) -> list[Step]:
        """Refuse what a module cannot hold."""
        entries, steps = here(changes)
        _check_entries(entries)
        return steps


def _check_entries(entries: Mapping[str, Entry]) -> None:
    def check(key: str, entry: Entry) -> None:
        if "." in key or not key:
            raise mismatch("a name without dots", repr(key), "Call unflatten_keys() first")
        if isinstance(entry, Record):
            _check_entries(entry._data)
        elif entry is not REMOVE and not isinstance(entry, Tensor):
            raise mismatch("a dense tensor", describe(entry))

    gather(entries.items(), check, "TensorDictParams")


class ModuleRecord(nn.Module, ApplyMethods, DisplayMethods):
    """How `TensorDictParams` is both a module and a record."""

    _is_module: ClassVar[bool] = True

    def _take_parameters(self, source: Record, converting: bool) -> None:
        _check_entries(source._data)
        self._fill(source, converting, {})

    def _fill(self, source: Record, converting: bool, made: dict[int, Tensor]) -> None:
        self._data = storage = _Registered(self, converting)
        self._batch, self._traits = source._batch, traits_of(source._names, None)
        for key, entry in source._data.items():
            storage.register(key, entry, made)

    def _become(self, other: Any) -> Self:
        _check_entries(other._data)
        for key in [key for key in self._data if key not in other._data]:
            del self._data[key]
        storage: Any = self._data
        made: dict[int, Tensor] = {}
        for key, entry in list(other._data.items()):
            storage.register(key, entry, made)
        self._batch = other._batch
        self._change_traits(names=other._names)
        return self

    def _bind(self, changes: Changes, mode: Mode = BINDING) -> list[Step]:
        steps = super()._bind(changes, mode)
        places: dict[int, list[Path]] = {}
        _locate(changes, (), places)
        return steps + [partial(self._tie, paths) for paths in places.values() if len(paths) > 1]

    def _tie(self, paths: list[Path]) -> None:
        """Leave one parameter where several were made of one tensor."""
        owners = [self._owner(p) for p in paths if isinstance(self._find(p), nn.Parameter)]
        for owner, key in owners[1:]:
            owner._data[key] = owners[0][0]._data[owners[0][1]]

    def apply(self, fn: Any, *others: Any, **options: Any) -> Any:
        """The record's `apply`: `fn` is given each tensor. A parent's `apply` gives it modules."""
        if isinstance(fn, ForModules):
            return nn.Module.apply(self, fn)
        return ApplyMethods.apply(self, fn, *others, **options)

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return DisplayMethods.__repr__(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        storage: Any = self._data
        own = storage.converting, self._batch, self._names, self._locked
        return _blank, (), {**vars(self), "_record": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        converting, batch, names, locked = state.pop("_record")
        nn.Module.__setstate__(self, state)  # type: ignore[no-untyped-call]
        self._data = _Registered(self, converting)
        self._batch, self._traits = batch, traits_of(names, None)
        if locked:
            self._lock()


mark_apply_above(ModuleRecord)


def _locate(value: Any, path: Path, places: dict[int, list[Path]]) -> None:
    """Note the keys that each tensor is given under."""
    if isinstance(value, Tensor):
        places.setdefault(id(value), []).append(path)
    elif isinstance(value, (Record, Mapping)):
        for key, inner in (value._data if isinstance(value, Record) else value).items():
            _locate(inner, (*path, *to_path(key)), places)


def _blank() -> ModuleRecord:
    params: ModuleRecord = object.__new__(Record._classes.params)
    nn.Module.__init__(params)
    return params
