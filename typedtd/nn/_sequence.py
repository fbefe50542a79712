"""Modules that run one after another on a record."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, overload

import torch
from torch import Tensor, nn
from typing_extensions import Self

from .._api.collection import TensorCollection
from .._base.errors import Fault, ValidationError, brief, dotted, suggest
from .._base.keys import NestedKey, nest, to_path
from .._base.torch import is_compiling, submodules
from .._leaves import Step, run
from .._record import REMOVE, Record
from ._access import (
    IGNORED,
    Keys,
    check_inplace,
    check_record,
    declared_keys,
    declares,
    destination,
    has_unlisted_keys,
    overlaps,
    present,
    rebound,
    stale,
    to_keys,
    vanished,
    write,
)
from ._base import TensorDictModuleBase, TensorDictModuleWrapper, Transform, list_seed_keys
from ._wrap import WrapModule

Stage: TypeAlias = Callable[..., Any]
Stages: TypeAlias = Stage | Sequence[Stage] | Mapping[str, Stage] | nn.ModuleList | nn.ModuleDict


class _Function(WrapModule):
    """What older pickles call it."""


class TensorDictSequential(Transform):
    """Gives a record to each stage in turn. If one raises, the record's keys are as they were.

    Args:
        modules: The stages, or one list or dict of them. A function of a record is a stage too.
        partial_tolerant: Skip a stage whose keys are missing; in a lazy stack, member by member.
        selected_out_keys: Write only these. A typed record need not declare the others.
        inplace: As for `TensorDictModule`. By default each stage decides for itself.
        schema: The input's class, or its keys. A key that a stage reads, and that neither the
            input nor an earlier stage has, is then a `ValidationError` here and now.
    """

    def __init__(
        self,
        *modules: Stages,
        partial_tolerant: bool = False,
        selected_out_keys: Keys | None = None,
        inplace: bool | Literal["empty"] | None = None,
        schema: type[TensorCollection] | Sequence[NestedKey] | None = None,
    ) -> None:
        super().__init__()
        if inplace is not None:
            check_inplace(inplace)
        if isinstance(schema, type) and getattr(schema, "_schema", None) is None:
            raise TypeError(f"schema is a typed record class or a list of keys, not {schema}")
        self.partial_tolerant: bool = partial_tolerant
        self.inplace: bool | Literal["empty"] | None = inplace
        self.schema: type[TensorCollection] | Sequence[NestedKey] | None = schema
        stages: Any = modules
        if len(modules) == 1 and isinstance(
            modules[0], (list, tuple, Mapping, nn.ModuleList, nn.ModuleDict)
        ):
            stages = modules[0]
        self._is_named = isinstance(stages, (Mapping, nn.ModuleDict))
        self.module: nn.ModuleList | nn.ModuleDict
        self.in_keys: list[NestedKey]
        self.out_keys: list[NestedKey]
        self._install(list(stages.items() if self._is_named else enumerate(stages)))
        if selected_out_keys is not None:
            self.select_out_keys(*to_keys(selected_out_keys, "selected_out_keys"))

    @property
    def device(self) -> torch.device:
        """The device of the first parameter, or the CPU."""
        return next((p.device for p in self.parameters()), torch.device("cpu"))

    @property
    def is_functional(self) -> bool:
        """False. `to_module` runs a sequence with other parameters."""
        return False

    # Building

    def _install(self, items: list[tuple[Any, Any]]) -> None:
        """Take these stages, once they are known to fit together."""
        names, stages = [name for name, _ in items], [_as_stage(stage) for _, stage in items]
        if self.schema is not None and not self.partial_tolerant:
            _check_flow(self.schema, names if self._is_named else range(len(names)), stages)
        reads: list[NestedKey] = []
        writes: list[NestedKey] = []
        needs: list[NestedKey] = []
        for stage in stages:
            reads += [key for key in _reads(stage) if not overlaps(key, writes)]
            needs += [key for key in needed_keys(stage) if not overlaps(key, writes)]
            writes = [key for key in writes if key not in _writes(stage)] + _writes(stage)
        if self._all_out_keys is None:
            self.out_keys = writes
        else:
            lost = [key for key in self.out_keys if key not in writes]
            if lost and not any([_is_opaque(stage) for stage in stages]):
                raise ValueError(f"no stage would write the selected keys {lost}")
            self._all_out_keys = writes
        self.in_keys = list(dict.fromkeys(reads))
        self._needed = None if needs == reads else list(dict.fromkeys(needs))
        named = dict(zip(names, stages, strict=True))
        self.module = nn.ModuleDict(named) if self._is_named else nn.ModuleList(stages)

    def _has_unlisted_keys(self) -> bool:
        return any([has_unlisted_keys(stage) for stage in self._list_stages()])

    def _list_seed_keys(self) -> list[NestedKey]:
        return [key for stage in self._list_stages() for key in list_seed_keys(stage)]

    def _list_stages(self) -> list[Any]:
        return list(submodules(submodules(self)["module"]).values())

    def _list_items(self) -> list[tuple[str, Any]]:
        return list(submodules(self.module).items())

    def _make_part(self, items: list[tuple[str, Any]]) -> TensorDictSequential:
        return TensorDictSequential(
            self._pack_stages(items), partial_tolerant=self.partial_tolerant
        )

    def _pack_stages(self, items: list[tuple[str, Any]]) -> Any:
        return dict(items) if self._is_named else [stage for _, stage in items]

    def _locate(self, index: int | str) -> int:
        names = [name for name, _ in self._list_items()]
        if isinstance(index, str) and index not in names:
            raise KeyError(f"there is no stage {index!r}. The stages are {names}")
        if not isinstance(index, str) and not -len(names) <= index < len(names):
            raise IndexError(f"stage {index} is out of range for a sequence of {len(names)}")
        return names.index(index) if isinstance(index, str) else index

    def __len__(self) -> int:
        return len(self.module)

    def __iter__(self) -> Iterator[TensorDictModuleBase]:
        return iter(self._list_stages())

    @overload
    def __getitem__(self, index: int | str) -> TensorDictModuleBase: ...
    @overload
    def __getitem__(self, index: slice) -> TensorDictSequential: ...
    def __getitem__(self, index: int | str | slice) -> TensorDictModuleBase:
        if isinstance(index, slice):
            return self._make_part(self._list_items()[index])
        stage: TensorDictModuleBase = self._list_stages()[self._locate(index)]
        return stage

    def __setitem__(self, index: int | str, stage: Stage) -> None:
        items, at = self._list_items(), self._locate(index)
        items[at] = items[at][0], stage
        self._install(items)

    def __delitem__(self, index: int | str | slice) -> None:
        items = self._list_items()
        del items[index if isinstance(index, slice) else self._locate(index)]
        self._install(items)

    def insert(self, index: int, module: Stage) -> Self:
        """Add a stage before the one at `index`."""
        return self._splice(index, [module])

    def append(self, module: Stage) -> Self:
        """Add a stage at the end."""
        return self._splice(len(self), [module])

    def extend(self, modules: Iterable[Stage]) -> Self:
        """Add stages at the end."""
        return self._splice(len(self), list(modules))

    def _splice(self, at: int, stages: list[Stage]) -> Self:
        if self._is_named:
            raise TypeError("these stages have names, so build a new sequence from a dict")
        items = self._list_items()
        items[at:at] = [("", stage) for stage in stages]
        self._install(items)
        return self

    def select_subsequence(
        self, in_keys: Keys | None = None, out_keys: Keys | None = None
    ) -> TensorDictSequential:
        """The stages that can run on `in_keys` and that `out_keys` depend on; not copies."""
        known = self._read_keys(self.in_keys if in_keys is None else in_keys, "in_keys")
        wanted = self._read_keys(self.out_keys if out_keys is None else out_keys, "out_keys")
        needed = _needed_items(_runnable_items(self._list_items(), known), wanted)
        if not needed:
            raise ValueError(f"no stage leads from in_keys={in_keys} to out_keys={out_keys}")
        return self._make_part(needed)

    def _read_keys(self, keys: Any, what: str) -> list[NestedKey]:
        """A tuple is one nested key if a stage uses that, and otherwise several keys."""
        if type(keys) is tuple and keys:
            path, used = to_path(keys), [*self.in_keys, *self.out_keys_source]
            if not any([to_path(key)[: len(path)] == path for key in used]):
                keys = list(keys)
        return to_keys(keys, what)

    # Running

    def _transform(self, record: Any, out: Any) -> Any:
        direct = out is None and self.inplace is None and self._all_out_keys is None
        if direct and is_compiling():  # an error while tracing changes nothing
            return self._run(record, self._list_stages())
        saved: list[tuple[dict[str, Any], dict[str, Any]]] = []
        if direct and _save(record, saved):
            try:
                return self._run(record, self._list_stages())
            except BaseException:
                for data, before in saved:
                    data.clear()
                    data.update(before)
                raise
        return self._run_on_copy(record, out, direct)

    def _run_on_copy(self, record: Any, out: Any, direct: bool) -> Any:
        """Run on a copy, and then write all of the outputs at once."""
        scratch = self._make_scratch(record)
        before = dict(scratch._walk()) if _is_opaque(self) else None
        result = self._run(scratch, self._list_stages())
        if seeds := self._list_seed_keys():
            write(record, [(k, v) for k, v in present(scratch, seeds) if record._has(to_path(k))])
        if direct and result is not scratch:
            return result
        keys = self.out_keys if before is None else [*self.out_keys, *rebound(result, before)]
        keys = _outermost(keys)
        if self._all_out_keys is not None:
            for key in keys:
                if key not in self._all_out_keys and not result._has(to_path(key)):
                    raise KeyError(f"no stage wrote the selected key {key!r}")
        extra = len(result._batch) - len(record._batch)
        if out is None and extra > 0:  # a stage drew several samples
            record = record._expand_batch(result._batch)
        target = destination(record, True if self.inplace is None else self.inplace, out)
        if target is not record or result is not scratch:
            return write(target, present(result, keys))
        if self.partial_tolerant and record._members and before is None:
            run(_member_steps(record, result, keys))
            return record
        pairs = present(result, keys)
        if before is not None:
            gone = vanished(result, before)
            pairs += [(key, REMOVE) for key in gone if record._has(to_path(key))]
        elif len(pairs) < len(keys):
            pairs += stale(record, result, keys)
        return write(record, pairs)

    def _make_scratch(self, record: Any) -> Any:
        """A copy for the stages to work on. It keeps its class if that declares all their keys."""
        schema = record._schema
        if schema is None:
            return record._copy()
        paths = [to_path(key) for key in self.out_keys_source if key not in schema.fields]
        strays = [path for path in paths if not declares(schema, path)]
        if not strays:
            return record._copy()
        nested = any([declares(schema, path[:1]) for path in strays])
        scratch = record._copy(True) if nested else record._keep_keys((), False, False)
        if schema.aliases:
            names = [(name, key) for name, key in schema.aliases.items() if key in record._data]
            write(scratch, [(name, scratch._data[key]) for name, key in names])
        return scratch

    def _run(self, record: Any, stages: Sequence[Any]) -> Any:
        for stage in stages:
            if self.partial_tolerant and not _can_run(stage, record):
                for member in record._members:
                    self._run(member, [stage])
                continue
            record = stage(record)
            if not isinstance(record, Record):
                check_record(record, f"the result of the stage {brief(stage)}")
        return record


def _as_stage(stage: Any) -> Any:
    if isinstance(stage, nn.Module) and TensorDictModuleBase.is_tdmodule_compatible(stage):
        return stage
    if hasattr(stage, "as_td_module"):
        return stage.as_td_module(inplace=True)
    return WrapModule(stage)


def _runnable_items(items: list[tuple[str, Any]], known: list[NestedKey]) -> list[tuple[str, Any]]:
    """The stages that can run on some keys, to which theirs are added."""
    kept = []
    for name, stage in items:
        if _is_divisible(stage):
            kept += _reduced(name, stage, _runnable_items(stage._list_items(), known))
        elif all([overlaps(key, known) for key in needed_keys(stage)]):
            kept.append((name, stage))
            known += _writes(stage)
    return kept


def _needed_items(items: list[tuple[str, Any]], wanted: list[NestedKey]) -> list[tuple[str, Any]]:
    """The stages that some keys depend on, to which theirs are added."""
    kept = []
    for name, stage in reversed(items):
        if _is_divisible(stage):
            kept += _reduced(name, stage, _needed_items(stage._list_items(), wanted))
        elif _is_opaque(stage) or any([overlaps(key, wanted) for key in _writes(stage)]):
            kept.append((name, stage))
            wanted += _reads(stage)
    return kept[::-1]


def _is_divisible(stage: Any) -> bool:
    """Whether a stage is a sequence that does no more than its own stages would in its place."""
    return (
        isinstance(stage, TensorDictSequential)
        and type(stage).forward is Transform.forward
        and stage._all_out_keys is None
        and stage.inplace in (None, True)
    )


def _reduced(name: str, sequence: Any, items: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """A nested sequence with only some of its stages, unless that is none."""
    if not items:
        return []
    return [(name, sequence if items == sequence._list_items() else sequence._make_part(items))]


def _reads(stage: Any) -> list[NestedKey]:
    return [key for key in to_keys(list(stage.in_keys), "in_keys") if key != IGNORED]


def needed_keys(stage: Any) -> list[NestedKey]:
    """The keys that a stage cannot run without."""
    if isinstance(stage, TensorDictModuleWrapper):
        inner = stage.td_module
        spare = [key for key in _reads(inner) if key not in needed_keys(inner)]
        return [key for key in _reads(stage) if key not in spare]
    needed: list[NestedKey] | None = getattr(stage, "_needed", None)
    return _reads(stage) if needed is None else needed


def _writes(stage: Any) -> list[NestedKey]:
    return [key for key in to_keys(list(stage.out_keys), "out_keys") if key != IGNORED]


def _is_opaque(stage: Any) -> bool:
    """Whether a stage may write keys that it does not list."""
    if isinstance(stage, TensorDictSequential):
        return stage._all_out_keys is None and any([_is_opaque(s) for s in stage._list_stages()])
    if isinstance(stage, TensorDictModuleWrapper):
        return _is_opaque(stage.td_module)
    return isinstance(stage, WrapModule) and stage.is_opaque


def _can_run(stage: Any, record: Any) -> bool:
    if record._members:
        return all([_can_run(stage, member) for member in record._members])
    return all([record._has(to_path(key)) for key in needed_keys(stage)])


def _member_steps(record: Any, result: Any, keys: list[NestedKey]) -> list[Step]:
    """Stage giving each member of a lazy stack its own outputs, which the others may lack."""
    if not record._members:
        steps: list[Step] = record._bind(nest(present(result, keys) + stale(record, result, keys)))
        return steps
    pairs = zip(record._members, result._members, strict=True)
    return [step for member, own in pairs for step in _member_steps(member, own, keys)]


def _outermost(keys: list[NestedKey]) -> list[NestedKey]:
    """Without the keys that lie inside others."""
    if all([type(key) is str for key in keys]):
        return list(dict.fromkeys(keys))
    paths = {to_path(key): key for key in keys}
    return [k for p, k in paths.items() if not any([p[:n] in paths for n in range(1, len(p))])]


def _save(record: Any, saved: list[Any]) -> bool:
    """Note what every key is bound to, if the record's storage is one that can be put back."""
    data = record._data
    if type(data) is not dict:
        return bool(record._members) and all([_save(m, saved) for m in record._members])
    saved.append((data, data.copy()))
    for entry in data.values():
        if type(entry) is not Tensor and isinstance(entry, Record) and not _save(entry, saved):
            return False
    return True


def _check_flow(source: Any, names: Iterable[Any], stages: list[Any]) -> None:
    """Raise for every key that a stage reads and that nothing before it provides."""
    schema = getattr(source, "_schema", None)
    known = [] if schema is not None else to_keys(source, "schema")
    origin, faults = "the input" if schema is None else schema.name, []
    for at, (name, stage) in enumerate(zip(names, stages, strict=True)):
        if _is_opaque(stage):
            raise TypeError(
                f"stage {name!r} does not list its keys, so they cannot be checked. "
                "Use a TensorDictModule or as_tensordict_module, or leave out schema"
            )
        for key in needed_keys(stage):
            path = to_path(key)
            if overlaps(key, known) or (schema is not None and declares(schema, path)):
                continue
            offered = known + ([] if schema is None else declared_keys(schema))
            hint = suggest(dotted(path), [dotted(to_path(other)) for other in offered])
            if any([overlaps(key, _writes(later)) for later in stages[at + 1 :]]):
                hint = "Only a later stage writes it"
            expected = f"a key of {origin} or of an earlier stage, as stage {name!r} reads it"
            faults.append(Fault(path, expected, "nothing", hint))
        if not isinstance(stage, WrapModule) and getattr(stage, "inplace", None) in (
            False,
            "empty",
        ):
            schema, known, origin = None, [], f"the new record that stage {name!r} returns"
        known = known + _writes(stage)
    if faults:
        raise ValidationError(faults, "TensorDictSequential")
