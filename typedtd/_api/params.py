"""A record that is a module, whose tensors are its parameters and buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, SupportsIndex, cast

import torch
from torch import Tensor, nn
from typing_extensions import Self

from .._base.errors import gather, mismatch
from .._base.keys import NestedKey, Path, to_path
from .._base.torch import module_tables
from .._base.torch.patches import ForModules, mark_apply_above
from .._leaves import Entry, Step, describe
from .._record import BINDING, REMOVE, Changes, Here, Mode, Record, Storage, traits_of
from .._record.state import holds_values
from .applying import ApplyMethods
from .casts import CastMethods
from .devices import DeviceMethods
from .display import DisplayMethods
from .indexing import IndexMethods
from .keys import KeyMethods
from .state_dicts import StateDictMethods


class _Registered(Storage):
    """A module's own tables, so that the record sees whatever torch does to the module."""

    note: ClassVar[str] = "parameters and buffers of a module"
    is_direct: ClassVar[bool] = True

    def __init__(self, module: nn.Module, converting: bool) -> None:
        self.tables = (*module_tables(module), vars(module).setdefault("_objects", {}))
        self.converting = converting
        self.order: dict[str, None] = {}
        """The keys as they came, whichever table each went to."""

    def __getitem__(self, key: str) -> Entry:
        for table in self.tables:
            if key in table:
                return table[key]
        raise KeyError(key)

    def __setitem__(self, key: str, entry: Entry) -> None:
        self.register(key, entry, {})

    def register(self, key: str, entry: Entry, made: dict[int, Tensor]) -> None:
        """Store an entry. `made` holds the parameters made so far, so that tied ones stay tied."""
        parameters, buffers, children, objects = self.tables
        if isinstance(entry, Record):
            home = children
            if not entry._is_module:
                source, entry = entry, _blank()
                entry._fill(source, self.converting, made)
        elif not isinstance(entry, Tensor):
            home = objects
        else:
            is_new = key not in buffers and not isinstance(entry, (nn.Parameter, nn.Buffer))
            if self.converting and is_new and _is_differentiable(entry):
                entry = made.setdefault(id(entry), nn.Parameter(entry.detach()))
            home = parameters if isinstance(entry, nn.Parameter) else buffers
        for table in self.tables:
            if table is not home:
                table.pop(key, None)
        home[key], self.order[key] = entry, None

    def __delitem__(self, key: str) -> None:
        self.order.pop(key, None)
        for table in self.tables:
            table.pop(key, None)

    def __iter__(self) -> Iterator[str]:
        held = {key: None for table in self.tables for key in table}
        return iter({**{key: None for key in self.order if key in held}, **held})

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


def _is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _check_entries(entries: Mapping[str, Entry]) -> None:
    def check(key: str, entry: Entry) -> None:
        if "." in key or not key:
            raise mismatch("a name without dots", repr(key), "Call unflatten_keys() first")
        if isinstance(entry, Record):
            _check_entries(entry._data)
        elif entry is not REMOVE and not isinstance(entry, Tensor) and holds_values(entry):
            raise mismatch("a dense tensor", describe(entry))

    gather(entries.items(), check, "TensorDictParams")


class ModuleRecord(nn.Module, ApplyMethods, DisplayMethods):
    """How `TensorDictParams` is both a module and a record."""

    _is_module: ClassVar[bool] = True
    _bare: ClassVar[None] = None
    _get_hooks: tuple[Callable[[Any, Tensor], Tensor | None], ...] = ()

    @property
    def _kin(self) -> Any:
        return Record._classes.plain

    def _join(self, parts: Any, op: Any, batches: Any) -> Any:
        return self._copy()._join(parts, op, batches)

    def _take_parameters(self, source: Record, converting: bool) -> None:
        _check_entries(source._data)
        self._fill(source, converting, {})

    def _fill(self, source: Record, converting: bool, made: dict[int, Tensor]) -> None:
        self._data = storage = _Registered(self, converting)
        self._batch, self._traits = source._batch, source._derived_traits()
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

    def _apply(self, fn: Any, recurse: bool = True) -> Self:  # type: ignore[override]
        """How a parent moves its tensors, after which `device` must still be theirs."""
        nn.Module._apply(self, fn, recurse)  # type: ignore[no-untyped-call]
        if self._device is not None:
            devices = {tensor.device for tensor in self._tensors()}
            self._change_traits(device=devices.pop() if len(devices) == 1 else None)
        return self

    # Reading

    def register_get_post_hook(self, hook: Callable[[Any, Tensor], Tensor | None]) -> None:
        """Have `hook(params, tensor)` see each tensor that a key, `values` or `items` reads.

        What it returns, unless that is None, is read instead. The parameters stay as they are.
        """
        if not callable(hook):
            raise TypeError(
                f"a hook is a function of the record and a tensor, not {describe(hook)}"
            )
        self._get_hooks = (*self._get_hooks, hook)

    def _run_hooks(self, value: Any) -> Any:
        for hook in self._get_hooks if isinstance(value, Tensor) else ():
            result = hook(self, value)
            value = value if result is None else result
        return value

    def _value(self, key: str, entry: Entry, wrapped: bool) -> Any:
        if not isinstance(entry, Tensor):
            return super()._value(key, entry, wrapped)
        return self._run_hooks(entry) if self._get_hooks else entry

    def _value_at(self, path: Path, wrapped: bool) -> Any:
        value = super()._value_at(path, wrapped)
        return self._run_hooks(value) if len(path) > 1 else value

    def _list_entries(
        self,
        nested: bool,
        leaves_only: bool,
        is_leaf: Any,
        sort: bool,
        reading: bool,
        path: Path = (),
    ) -> dict[Any, Any]:
        found = super()._list_entries(nested, leaves_only, is_leaf, sort, False, path)
        if not reading:
            return found
        return {key: self._value_at(to_path(key)[len(path) :], True) for key in found}

    def get(self, key: NestedKey, *args: Any, **options: Any) -> Any:
        """The record's `get`."""
        if self._has(path := to_path(key)) and not options:
            return self._value_at(path, True)
        return KeyMethods.get(cast("Any", self), key, *args, **options)

    # New records

    def clone(self, recurse: bool = True) -> Self:
        """New parameters and buffers, tied as these are; without `recurse`, the same as `copy()`.

        No gradient passes from the new parameters to these.
        """
        return self._remake(self._map(Tensor.clone) if recurse else self)

    def copy(self) -> Self:
        """Another `TensorDictParams` of the same parameters and buffers."""
        return self._remake(self)

    def __copy__(self) -> Self:
        return self._remake(self)

    def to(self, *args: Any, **options: Any) -> Any:
        """The record's `to`, as a `TensorDictParams`. A tensor that changes is a new parameter."""
        moved = DeviceMethods.to(cast("Any", self), *args, **options)
        if moved is self:
            return self
        params = self._remake(moved)
        if moved._traits is not None:
            params._change_traits(undos=moved._traits.undos)
        return params

    def cpu(self, *args: Any, **options: Any) -> Self:
        """`to("cpu")`."""
        return self._remake(DeviceMethods.cpu(self._copy(), *args, **options))

    def cuda(self, *args: Any, **options: Any) -> Self:
        """`to` a CUDA device."""
        return self._remake(DeviceMethods.cuda(self._copy(), *args, **options))

    def type(self, *args: Any, **options: Any) -> Any:
        """The record's `type`, which gives a `TensorDict`."""
        return CastMethods.type(self._copy(), *args, **options)

    def float(self, *args: Any, **options: Any) -> Any:
        """The record's `float`, which gives a `TensorDict`."""
        return CastMethods.float(self._copy(), *args, **options)

    def double(self, *args: Any, **options: Any) -> Any:
        """The record's `double`, which gives a `TensorDict`."""
        return CastMethods.double(self._copy(), *args, **options)

    def half(self, *args: Any, **options: Any) -> Any:
        """The record's `half`, which gives a `TensorDict`."""
        return CastMethods.half(self._copy(), *args, **options)

    def bfloat16(self, *args: Any, **options: Any) -> Any:
        """The record's `bfloat16`, which gives a `TensorDict`."""
        return CastMethods.bfloat16(self._copy(), *args, **options)

    def _remake(self, computed: Any) -> Self:
        """A record of these keys as a module: with parameters, and ties, where this has them."""
        record, made = computed._copy(True), dict[int, Tensor]()
        for path, old in self._walk():
            if isinstance(old, Tensor):
                owner, key = record._owner(path)
                tensor = owner._data[key]
                if isinstance(old, nn.Parameter) and tensor is not old:
                    is_trained = old.requires_grad and _is_differentiable(tensor)
                    tensor = nn.Parameter(tensor.detach(), is_trained)
                owner._data[key] = made.setdefault(id(old), tensor)
        params: Any = _blank()
        params._fill(record, False, {})
        for module in params.modules():
            module._data.converting = cast("Any", self._data).converting
        return params  # type: ignore[no-any-return]

    # Writes in place, which torch refuses for a parameter while it records gradients

    def _write_untracked(self, method: Any, args: Any, options: dict[str, Any]) -> Self:
        with torch.no_grad():
            method(self, *args, **options)
        return self

    def update(self, *args: Any, **options: Any) -> Self:
        """The record's `update`; with `inplace`, outside autograd."""
        if options.get("inplace"):
            return self._write_untracked(KeyMethods.update, args, options)
        KeyMethods.update(cast("Any", self), *args, **options)
        return self

    def set_(self, *args: Any, **options: Any) -> Self:
        """The record's `set_`, outside autograd."""
        return self._write_untracked(KeyMethods.set_, args, options)

    def fill_(self, *args: Any, **options: Any) -> Self:
        """The record's `fill_`, outside autograd."""
        return self._write_untracked(KeyMethods.fill_, args, options)

    def zero_(self, *args: Any, **options: Any) -> Self:
        """The record's `zero_`, outside autograd."""
        return self._write_untracked(KeyMethods.zero_, args, options)

    def update_(self, *args: Any, **options: Any) -> Self:
        """The record's `update_`, outside autograd."""
        return self._write_untracked(KeyMethods.update_, args, options)

    def copy_(self, *args: Any, **options: Any) -> Self:
        """The record's `copy_`, outside autograd."""
        return self._write_untracked(KeyMethods.copy_, args, options)

    def set_at_(self, *args: Any, **options: Any) -> Self:
        """The record's `set_at_`, outside autograd."""
        return self._write_untracked(IndexMethods.set_at_, args, options)

    def update_at_(self, *args: Any, **options: Any) -> Self:
        """The record's `update_at_`, outside autograd."""
        return self._write_untracked(IndexMethods.update_at_, args, options)

    def copy_at_(self, *args: Any, **options: Any) -> Self:
        """The record's `copy_at_`, outside autograd."""
        return self._write_untracked(IndexMethods.copy_at_, args, options)

    def apply_(self, *args: Any, **options: Any) -> Self:
        """The record's `apply_`, outside autograd."""
        return self._write_untracked(ApplyMethods.apply_, args, options)

    # Being a module

    def zero_grad(self, set_to_none: bool = True) -> Self:  # type: ignore[override]
        """The module's `zero_grad`."""
        nn.Module.zero_grad(self, set_to_none)
        return self

    def state_dict(  # type: ignore[override]
        self,
        destination: dict[str, Any] | None = None,
        prefix: str = "",
        keep_vars: bool = False,
        flatten: bool = True,
    ) -> dict[str, Any]:
        """The module's `state_dict`; without `flatten`, the record's, of nested dicts."""
        if not flatten:
            return StateDictMethods.state_dict(self._copy(), destination, prefix, keep_vars, False)
        into = cast("dict[str, Any]", destination)
        return nn.Module.state_dict(self, destination=into, prefix=prefix, keep_vars=keep_vars)

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any],
        strict: bool = True,
        assign: bool = False,
        from_flatten: bool | None = None,
    ) -> Any:
        """The module's `load_state_dict`. For nested dicts it is the record's."""
        if any([isinstance(value, Mapping) for value in state_dict.values()]):
            options = strict, assign, from_flatten
            return StateDictMethods.load_state_dict(cast("Any", self), state_dict, *options)
        return nn.Module.load_state_dict(self, state_dict, strict, assign)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for note in ("__batch_size", "__device"):  # which older versions of tensordict wrote
            state.pop(prefix + note, None)
        super()._load_from_state_dict(state, prefix, *args)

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
        later = {"_record_device": self._device, "_record_order": list(storage)}
        return _blank, (), {**vars(self), "_record": own, **later}

    def __setstate__(self, state: dict[str, Any]) -> None:
        converting, batch, names, locked = state.pop("_record")
        device, order = state.pop("_record_device", None), state.pop("_record_order", ())
        nn.Module.__setstate__(self, state)  # type: ignore[no-untyped-call]
        self._data = storage = _Registered(self, converting)
        storage.order = dict.fromkeys(order)
        self._batch, self._traits = batch, traits_of(names, device)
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
