"""What all modules with `in_keys` and `out_keys` share, such as being called with bare tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias, overload

from torch import nn
from typing_extensions import Self

from .._api.collection import TensorCollection, TensorDict
from .._base.errors import brief, plural, suggest
from .._base.keys import NestedKey, to_path
from .._base.torch import is_bare
from .._record import REMOVE, Record
from ._access import IGNORED, check_record, present, read, to_keys, write


class TensorDictModuleBase(nn.Module):
    """A module whose `forward` takes a record and returns one.

    A subclass lists the keys that it reads in `in_keys`, and those that it writes in `out_keys`,
    as attributes of the class or of the instance.
    """

    in_keys: list[NestedKey]
    out_keys: list[NestedKey]

    _all_out_keys: list[NestedKey] | None = None
    """What `out_keys` was before some were selected."""
    _writes_selected: ClassVar[bool] = False
    """Whether `forward` itself leaves out the keys that are not selected."""
    _needed: list[NestedKey] | None = None
    """The keys that it cannot run without, if it can do without some of `in_keys`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._all_out_keys is None or self._writes_selected:
            return (
                self.forward(*args, **kwargs)
                if is_bare(self)
                else super().__call__(*args, **kwargs)
            )
        kept = to_keys(list(self.out_keys), "out_keys")
        others = [key for key in self._all_out_keys if key not in kept]
        given = [
            (r, present(r, others)) for r in (*args, *kwargs.values()) if isinstance(r, Record)
        ]
        output = super().__call__(*args, **kwargs)
        if isinstance(output, Record):
            earlier = [entries for record, entries in given if record is output]
            if not earlier:  # a new record keeps the inputs that it was copied with
                inputs = to_keys(list(self.in_keys), "in_keys")
                others = [key for key in others if key not in inputs]
            _put_back(output, others, dict(earlier[0]) if earlier else {})
        return output

    def _has_unlisted_keys(self) -> bool:
        """Whether it runs a function that does not say what it reads and writes."""
        return False

    @staticmethod
    def is_tdmodule_compatible(module: object) -> bool:
        """Whether something has `in_keys` and `out_keys`."""
        return hasattr(module, "in_keys") and hasattr(module, "out_keys")

    @property
    def out_keys_source(self) -> list[NestedKey]:
        """Every key that the module computes, selected or not."""
        return self.out_keys if self._all_out_keys is None else self._all_out_keys

    def select_out_keys(self, *out_keys: NestedKey) -> Self:
        """From now on, write only these of the module's keys."""
        known, selected = (
            to_keys(list(keys), "out_keys") for keys in (self.out_keys_source, out_keys)
        )
        unknown = [key for key in selected if key not in known]
        if unknown and not self._has_unlisted_keys():
            raise ValueError(f"cannot select {unknown}: the out keys are {brief(known)}")
        self._all_out_keys, self.out_keys = known, selected
        return self

    def reset_out_keys(self) -> Self:
        """Undo `select_out_keys`."""
        self.out_keys, self._all_out_keys = self.out_keys_source, None
        return self

    def reset_parameters_recursive(
        self, parameters: TensorCollection | None = None
    ) -> TensorCollection | None:
        """Call every submodule's `reset_parameters`: on `parameters` if given, and return them."""
        if parameters is not None:
            with TensorCollection.to_module(parameters, self, preserve_module_state=False):
                self.reset_parameters_recursive()
            return parameters
        seen = {id(self)}
        for child in self.children():
            _reset(child, seen)
        return None

    def extra_repr(self) -> str:
        """The keys."""
        names = [name for name in ("in_keys", "out_keys") if hasattr(self, name)]
        return ", ".join([f"{name}={getattr(self, name)}" for name in names])


def has_unlisted_keys(module: object) -> bool:
    """Whether a module may read and write more than its `in_keys` and `out_keys`."""
    return isinstance(module, TensorDictModuleBase) and module._has_unlisted_keys()


def initializer(module: nn.Module) -> Any:
    """The method that initialises a module anew, or None. torch's attention layers hide theirs."""
    methods = [getattr(module, name, None) for name in ("reset_parameters", "_reset_parameters")]
    return next(filter(callable, methods), None)


def _reset(module: nn.Module, seen: set[int]) -> None:
    """Children go first, as in a constructor: a parent may overrule them."""
    if id(module) not in seen:
        seen.add(id(module))
        for child in module.children():
            _reset(child, seen)
        if (reset := initializer(module)) is not None:
            reset()


def _put_back(record: Any, keys: list[NestedKey], before: dict[NestedKey, Any]) -> None:
    """Undo what was bound at some keys, as far as the record's class allows."""
    pairs = []
    for key, entry in present(record, keys):
        if key not in before:
            owner, name = record._owner(to_path(key))
            field = None if owner._schema is None else owner._schema.fields.get(name)
            if field is None or field.optional:
                pairs.append((key, REMOVE))
        elif entry is not before[key] and not record._locked:
            pairs.append((key, before[key]))
    write(record, pairs)


class Transform(TensorDictModuleBase):
    """This package's modules, which all take their arguments in one way."""

    _writes_selected: ClassVar[bool] = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_bare(self):
            return self.forward(*args, **kwargs)
        return nn.Module.__call__(self, *args, **kwargs)

    def forward(
        self,
        tensordict: Any = None,
        *args: Any,
        tensordict_out: TensorCollection | None = None,
        **kwargs: Any,
    ) -> Any:
        """Read a record's `in_keys`, and return the record that `out_keys` were written to.

        That is `tensordict_out` if it is given. A typed record refuses a key that its class does
        not declare, and then nothing is written. Given tensors, by position or by name, in place
        of a record, it returns the outputs.
        """
        if not isinstance(tensordict, Record):
            if tensordict_out is not None:
                check_record(tensordict, "with tensordict_out, the input")
            return dispatched(self, tensordict, args, kwargs)
        if args or kwargs:
            if kwargs or len(args) > 1 or tensordict_out is not None:
                raise TypeError("after a record, a module takes only tensordict_out")
            tensordict_out = args[0]
        return self._transform(tensordict, tensordict_out)

    def _transform(self, record: Any, out: Any) -> Any:
        raise NotImplementedError

    def _keep_selected(self, pairs: list[tuple[NestedKey, Any]]) -> list[tuple[NestedKey, Any]]:
        if self._all_out_keys is None:
            return pairs
        return [pair for pair in pairs if pair[0] in self.out_keys]


class TensorDictModuleWrapper(TensorDictModuleBase):
    """A base for modules that add to another, `td_module`, whose keys they start with."""

    def __init__(self, td_module: TensorDictModuleBase) -> None:
        super().__init__()
        if not self.is_tdmodule_compatible(td_module):
            raise TypeError(f"expected a module with in_keys and out_keys, not {brief(td_module)}")
        self.td_module: TensorDictModuleBase = td_module
        self.in_keys: list[NestedKey] = list(td_module.in_keys)
        self.out_keys: list[NestedKey] = list(td_module.out_keys)

    def _has_unlisted_keys(self) -> bool:
        return has_unlisted_keys(self.td_module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the wrapped module."""
        return self.td_module(*args, **kwargs)


_Function: TypeAlias = Callable[..., Any]


def gathered(
    keys: Sequence[NestedKey], args: Sequence[Any], kwargs: dict[str, Any], separator: str = "_"
) -> TensorDict:
    """A record of the arguments that stand for keys. Those given by name leave `kwargs`."""
    keys = [key for key in dict.fromkeys(keys) if key != IGNORED]
    if len(args) > len(keys):
        raise TypeError(f"got {plural(len(args), 'argument')} for the keys {keys}")
    if args and isinstance(args[0], dict):
        raise TypeError("expected a record or tensors, not a dict. Wrap it in TensorDict(...)")
    if args and type(args[0]).__module__.startswith("tensordict."):
        raise TypeError("expected a typedtd record, not one of tensordict's. Convert it first")
    values = {key: args[at] for at, key in enumerate(keys[: len(args)])}
    for key in keys:
        name = separator.join(to_path(key))
        if name in kwargs:
            if key in values:
                raise TypeError(f"got {name!r} both by position and by name")
            values[key] = kwargs.pop(name)
    return TensorDict({key: value for key, value in values.items() if value is not None})


def scattered(record: Any, keys: Sequence[NestedKey]) -> Any:
    """The values at some keys: one alone, or a tuple."""
    values = tuple([read(record, key, False) for key in keys if key != IGNORED])
    return values[0] if len(values) == 1 else values


def dispatched(module: Any, first: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of one of this package's modules for arguments that are not a record."""
    if first is None and not args and not kwargs and module.in_keys:
        raise TypeError(f"expected a record, or values for the keys {module.in_keys}")
    record = gathered(
        module.in_keys, args if first is None and not args else (first, *args), kwargs
    )
    for name in kwargs:
        names = ["_".join(to_path(key)) for key in module.in_keys]
        hint = suggest(name, names) or f"It takes {brief(names)}"
        raise TypeError(f"{type(module).__name__} has no in key {name!r}. {hint}")
    return scattered(module._transform(record, None), module.out_keys)


@overload
def dispatch(separator: _Function, /) -> _Function: ...
@overload
def dispatch(
    separator: str = "_",
    source: str | Sequence[NestedKey] = "in_keys",
    dest: str | Sequence[NestedKey] = "out_keys",
    auto_batch_size: bool = True,
) -> Callable[[_Function], _Function]: ...
def dispatch(
    separator: str | _Function = "_",
    source: str | Sequence[NestedKey] = "in_keys",
    dest: str | Sequence[NestedKey] = "out_keys",
    auto_batch_size: bool = True,
) -> _Function:
    """Let a method or function of a record also take tensors, and then return tensors.

    Use it as `@dispatch` or `@dispatch(...)`. Keywords that name no key are passed on.

    Args:
        separator: Joins a nested key into a keyword.
        source: The keys of the arguments, or the attribute of `self` that lists them.
        dest: The same for the results.
        auto_batch_size: Give the record the dimensions that all the arguments start with.
    """
    if callable(separator):
        return dispatch()(separator)
    joint = separator

    def decorate(function: _Function) -> _Function:
        names = list(inspect.signature(function).parameters)
        at = int(names[:1] == ["self"])
        if len(names) <= at:
            raise TypeError(f"{function.__name__} has no parameter for a record")
        if not at and (isinstance(source, str) or isinstance(dest, str)):
            raise TypeError(f"{function.__name__} is not a method, so list its source and dest")

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if isinstance(args[at] if len(args) > at else kwargs.get(names[at]), Record):
                return function(*args, **kwargs)
            keys = getattr(args[0], source) if isinstance(source, str) else source
            record = gathered(keys, args[at:], kwargs, joint)
            if auto_batch_size:
                TensorDict.auto_batch_size_(record)
            result = function(*args[:at], record, **kwargs)
            return scattered(result, getattr(args[0], dest) if isinstance(dest, str) else dest)

        return wrapper

    return decorate
