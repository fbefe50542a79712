"""What all modules with `in_keys` and `out_keys` share, such as being called with bare tensors."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn
from typing_extensions import Self

from .._api.collection import TensorCollection
from .._base.errors import brief, mismatch, suggest
from .._base.keys import NestedKey, to_path, unravel_key
from .._base.torch import is_bare
from .._record import REMOVE, Record
from ._access import IGNORED, check_record, has_unlisted_keys, present, to_keys, write
from ._dispatch import gathered, scattered
from ._skipping import is_skipped, pass_on, skipping

_KEY_LISTS = ("in_keys", "out_keys")


def _shortened(keys: Any) -> Any:
    """A list of keys, with each in its shortest spelling."""
    if type(keys) is not list or not any([type(key) is tuple for key in keys]):
        return keys
    return [unravel_key(key) if type(key) is tuple else key for key in keys]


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

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in _KEY_LISTS:
            if name in vars(cls):
                setattr(cls, name, _shortened(vars(cls)[name]))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _shortened(value) if name in _KEY_LISTS else value)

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
        return self._select_outputs(output) if others else output

    def _select_outputs(self, outputs: Any) -> Any:
        """Of a tuple with a value for every key that it computes, those of the selected keys."""
        keys = [key for key in self.out_keys_source if key != IGNORED]
        if self._all_out_keys is None or type(outputs) is not tuple or len(outputs) != len(keys):
            return outputs
        kept = tuple([outputs[keys.index(key)] for key in self.out_keys if key in keys])
        return kept[0] if len(kept) == 1 else kept

    def _list_seed_keys(self) -> list[NestedKey]:
        """The keys at which it advances a seed in its input, wherever its outputs go."""
        return []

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
        if any([isinstance(key, list) for key in out_keys]):
            raise mismatch("keys", "a list", "Write select_out_keys(*keys)")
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
            if parameters._batch:  # an initialiser would take a batch dimension for its fan-in
                hint = "Reset each row by itself"
                raise mismatch("parameters of batch size []", str(list(parameters._batch)), hint)
            with TensorCollection.to_module(parameters, self, preserve_module_state=False):
                self.reset_parameters_recursive()
            return parameters
        seen = {id(self)}
        if not sum([_reset(child, seen) for child in self.children()]) and not initializer(self):
            warnings.warn(
                f"no submodule of {type(self).__name__} has reset_parameters", stacklevel=2
            )
        return None

    def extra_repr(self) -> str:
        """The keys."""
        names = [name for name in _KEY_LISTS if hasattr(self, name)]
        return ", ".join([f"{name}={getattr(self, name)}" for name in names])


def list_seed_keys(module: object) -> list[NestedKey]:
    """The keys at which a module advances a seed in its input."""
    return module._list_seed_keys() if isinstance(module, TensorDictModuleBase) else []


def initializer(module: nn.Module) -> Any:
    """The method that initialises a module anew, or None. torch's attention layers hide theirs."""
    for name in ("reset_parameters", "_reset_parameters"):
        is_own = name in vars(module) or hasattr(type(module), name)  # not what it wraps
        if is_own and callable(method := getattr(module, name)):
            return method
    return None


def _reset(module: nn.Module, seen: set[int]) -> int:
    """Count the initialisers that run. Children go first, as a parent may overrule them."""
    if id(module) in seen:
        return 0
    seen.add(id(module))
    count = sum([_reset(child, seen) for child in module.children()])
    if (reset := initializer(module)) is not None:
        reset()
    return count + (reset is not None)


def attribute_through(module: nn.Module, holder: str, name: str) -> Any:
    """A module's attribute, or else the public one of what it wraps, which is at `holder`."""
    try:
        return nn.Module.__getattr__(module, name)
    except AttributeError:
        if name.startswith("_") or name == holder or not hasattr(getattr(module, holder), name):
            raise
    return getattr(getattr(module, holder), name)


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
            return self._dispatch(
                args if tensordict is None and not args else (tensordict, *args), kwargs
            )
        if args:
            if len(args) > 1 or tensordict_out is not None:
                raise mismatch("only tensordict_out after a record", f"{len(args)} more arguments")
            tensordict_out = args[0]
        if skipping.was_set and is_skipped(self, tensordict):
            return pass_on(tensordict, self.out_keys, tensordict_out)
        if kwargs:
            return self._transform_with(tensordict, tensordict_out, kwargs)
        return self._transform(tensordict, tensordict_out)

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result for arguments that are not a record."""
        if not args and not kwargs and self.in_keys:
            raise TypeError(f"expected a record, or values for the keys {self.in_keys}")
        record = gathered(self.in_keys, args, kwargs)
        if kwargs:
            return scattered(self._transform_with(record, None, kwargs), self.out_keys)
        return scattered(self._transform(record, None), self.out_keys)

    def _transform(self, record: Any, out: Any) -> Any:
        raise NotImplementedError

    def _transform_with(self, record: Any, out: Any, keywords: dict[str, Any]) -> Any:
        """`_transform`, for a call with keywords that stand for no key."""
        name = next(iter(keywords))
        expected = f"a record, or values for the keys {brief(self.in_keys)}"
        raise mismatch(expected, f"the keyword {name!r}", self._suggest_key(name))

    def _suggest_key(self, keyword: str) -> str:
        return suggest(keyword, ["_".join(to_path(key)) for key in self.in_keys])

    def _keep_selected(self, pairs: list[tuple[NestedKey, Any]]) -> list[tuple[NestedKey, Any]]:
        if self._all_out_keys is None:
            return pairs
        return [pair for pair in pairs if pair[0] in self.out_keys]


class TensorDictModuleWrapper(TensorDictModuleBase):
    """A base for modules that add to another, `td_module`, whose keys they start with.

    A public attribute that it lacks is read from `td_module`.
    """

    def __init__(self, td_module: TensorDictModuleBase) -> None:
        super().__init__()
        if not self.is_tdmodule_compatible(td_module):
            raise TypeError(f"expected a module with in_keys and out_keys, not {brief(td_module)}")
        self.td_module: TensorDictModuleBase = td_module
        self.in_keys: list[NestedKey] = list(td_module.in_keys)
        self.out_keys: list[NestedKey] = list(td_module.out_keys)

    def _has_unlisted_keys(self) -> bool:
        return has_unlisted_keys(self.td_module)

    def _list_seed_keys(self) -> list[NestedKey]:
        return list_seed_keys(self.td_module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the wrapped module."""
        return self._select_outputs(self.td_module(*args, **kwargs))

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            return attribute_through(self, "td_module", name)
