"""What all modules with `in_keys` and `out_keys` share."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import nn
from typing_extensions import Self

from .._api.collection import TensorCollection
from .._base.errors import brief
from .._base.keys import NestedKey, to_path
from .._base.torch import is_bare
from .._record import REMOVE, Record
from ._access import check_record, present, to_keys, write
from ._dispatch import dispatched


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

    def _selected(self, pairs: list[tuple[NestedKey, Any]]) -> list[tuple[NestedKey, Any]]:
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
