"""A function of tensors as a module of records."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from .._api.collection import TensorCollection
from .._base.errors import brief, mismatch, plural
from .._base.keys import NestedKey, to_path
from .._base.torch import submodules
from .._leaves import is_non_tensor
from .._record import Record
from ._access import (
    IGNORED,
    Keys,
    check_inplace,
    check_record,
    destination,
    present,
    read,
    to_keys,
    write,
    write_one,
)
from ._base import Transform, attribute_through
from ._pickling import by_value, unwrapped
from ._skipping import is_skipped, pass_on, skipping


class MissingInputError(KeyError, TypeError):
    """A module has failed on None in place of a key that the record lacks."""


class TensorDictModule(Transform):
    """Calls a module or function on the values at `in_keys`, and binds `out_keys` to its results.

    Other keywords of a call go to the module, and a public attribute that this one lacks is read
    from it.

    Args:
        module: It returns one value, a tuple, or a mapping or record that has the out keys.
        in_keys: The keys of its positional arguments, or a dict from its keywords to keys.
        out_keys: A key for each result. "_" drops one.
        out_to_in_map: If false, the dict goes from keys to keywords.
        inplace: True writes to the input. Else a new plain record holds the results alone: with
            "empty" it has the input's batch size, names and device, and with False none.
        method: The name of a method of `module` to call instead.
        method_kwargs: More arguments, the same in every call.
        strict: Raise for a key that the record lacks, where the module would be given None.
            A typed record always raises for a key that its class does not declare.
        get_kwargs: Keywords for the record's `get`, such as `as_padded_tensor`.
    """

    _get_kwargs: dict[str, Any] | None = None

    def __init__(
        self,
        module: Any,
        in_keys: Keys | Mapping[Any, NestedKey],
        out_keys: Keys,
        *,
        out_to_in_map: bool | None = None,
        inplace: bool | Literal["empty"] = True,
        method: str | None = None,
        method_kwargs: Mapping[str, Any] | None = None,
        strict: bool = False,
        get_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_inplace(inplace)
        if not callable(module if method is None else getattr(module, method, None)):
            wanted = "something callable" if method is None else f"a method {method!r}"
            raise mismatch(wanted, brief(module))
        if method is None and isinstance(module, type) and issubclass(module, nn.Module):
            raise mismatch("a module", f"the class {module.__name__}", "Make an instance of it")
        self._keywords: list[str] | None = None
        if isinstance(in_keys, Mapping):
            names, keys = list(in_keys), list(in_keys.values())
            if out_to_in_map is False:
                names, keys = keys, names
            if not all([isinstance(name, str) for name in names]):
                raise TypeError(f"keywords are strings, not {brief(names)}. See out_to_in_map")
            self._keywords, in_keys = names, keys
        elif out_to_in_map is not None:
            warnings.warn("out_to_in_map has no effect unless in_keys is a dict", stacklevel=2)
        self.module: Any = module
        self.in_keys: list[NestedKey] = to_keys(in_keys, "in_keys")
        self.out_keys: list[NestedKey] = to_keys(out_keys, "out_keys")
        if IGNORED in self.in_keys:
            warnings.warn('the key "_" drops an output, so no module writes it', stacklevel=2)
        if any([self.out_keys.count(key) > 1 for key in self.out_keys if key != IGNORED]):
            raise ValueError(f"out_keys has a key twice: {self.out_keys}")
        self.inplace: bool | Literal["empty"] = inplace
        self.method: str | None = method
        self.method_kwargs: dict[str, Any] = dict(method_kwargs or {})
        self.strict: bool = strict
        self._get_kwargs = dict(get_kwargs) if get_kwargs else None

    @property
    def device(self) -> torch.device:
        """The device of the first parameter, or the CPU."""
        return next((p.device for p in self.parameters()), torch.device("cpu"))

    @property
    def is_functional(self) -> bool:
        """Whether it wraps one of functorch's modules, which take their parameters as inputs."""
        return isinstance(self.module, nn.Module) and "stateless_model" in submodules(self.module)

    def extra_repr(self) -> str:
        """The keys, and a function, which is not listed as a submodule is."""
        own = f", module={self.module!r}" if "module" in vars(self) else ""
        return super().extra_repr() + own

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            return attribute_through(self, "module", name)

    def __getstate__(self) -> dict[str, Any]:
        return by_value(super().__getstate__(), "module")  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(unwrapped(state))  # type: ignore[no-untyped-call]

    def _transform_with(self, record: Any, out: Any, keywords: dict[str, Any]) -> Any:
        try:
            return self._transform(record, out, (), keywords)
        except MissingInputError as error:
            for name in keywords:
                if hint := self._suggest_key(name):
                    raise TypeError(
                        f"{type(self).__name__} has no in key {name!r}. {hint}"
                    ) from error
            raise

    def _transform(
        self,
        record: Any,
        out: Any,
        bound: Sequence[Any] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        data, values, complete = record._data, [], True
        for key in self.in_keys:
            if self._get_kwargs and record._has(to_path(key)):
                values.append(_get_with(record, key, self._get_kwargs))
                continue
            value = data.get(key) if type(key) is str else None
            if type(value) is not Tensor:
                value = read(record, key, self.strict)
                complete = complete and value is not None
            values.append(value)
        named = {**self.method_kwargs, **keywords} if keywords else self.method_kwargs
        if complete:
            result = self._call(values, bound, named)
        else:
            result = self._attempt(record, values, bound, named)
        if out is not None or self.inplace is not True:
            record = destination(record, self.inplace, out)
        if self._all_out_keys is not None:
            return write(record, self._keep_selected(_paired(self._all_out_keys, result)))
        keys = self.out_keys
        if type(result) is Tensor and len(keys) == 1 and keys[0] != IGNORED:
            return write_one(record, keys[0], result)
        return write(record, _paired(keys, result))

    def _call(self, values: list[Any], bound: Sequence[Any], named: dict[str, Any]) -> Any:
        function = submodules(self).get("module")
        if function is None:
            function = self.module
        if self.method is not None:
            function = getattr(function, self.method)
        if self._keywords is not None:
            return function(*bound, **dict(zip(self._keywords, values, strict=True)), **named)
        if bound or named:
            return function(*bound, *values, **named)
        return function(*values)

    def _attempt(
        self, record: Any, values: list[Any], bound: Sequence[Any], named: dict[str, Any]
    ) -> Any:
        """Call with None for what is missing. If that goes badly, the missing key is the cause."""
        missing = [key for key in self.in_keys if key != IGNORED and not record._has(to_path(key))]
        try:
            result = self._call(values, bound, named)
        except (TypeError, AttributeError) as error:
            if not missing:
                raise
            raise _not_found(record, missing) from error
        if result is None and missing and self.out_keys:
            raise _not_found(record, missing)
        return result


def _get_with(record: Any, key: NestedKey, options: dict[str, Any]) -> Any:
    """What is not a tensor comes without the wrapper that `get` gives it, as it does by default."""
    value = TensorCollection.get(record, key, **options)
    return read(record, key) if is_non_tensor(value) else value


def _not_found(record: Any, keys: list[NestedKey]) -> KeyError:
    reasons = []
    for key in keys:
        try:
            read(record, key)
        except KeyError as error:
            reasons.append(error.args[0])
    return MissingInputError(f"the module needs {keys}: {'; '.join(reasons)}")


def _paired(keys: list[NestedKey], result: Any) -> list[tuple[NestedKey, Any]]:
    """Each result with its key."""
    if type(result) is not tuple and isinstance(result, (Record, Mapping)) and keys:
        wanted = [key for key in keys if key != IGNORED]
        if isinstance(result, Record):
            found = present(result, wanted)
        else:
            found = [(key, result[key]) for key in wanted if key in result]
        if wanted and len(found) == len(wanted):
            return found
        if len(keys) > 1:
            lacking = [key for key in wanted if key not in dict(found)]
            raise KeyError(f"the module's result has no {lacking}, which out_keys lists")
    values = (
        result if isinstance(result, tuple) else () if result is None and not keys else [result]
    )
    if len(values) != len(keys):
        raise RuntimeError(f"the module gave {plural(len(values), 'result')} for out_keys {keys}")
    return [(key, values[at]) for at, key in enumerate(keys) if key != IGNORED]


def as_tensordict_module(
    *, in_keys: Keys | Mapping[Any, NestedKey], out_keys: Keys
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function or method of tensors take a record, as a `TensorDictModule` does."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        module = TensorDictModule(function, in_keys, out_keys)

        @functools.wraps(function)
        def wrapper(*args: Any, tensordict_out: Any = None) -> Any:
            check_record(args[-1] if args else None, "the argument")
            if skipping.was_set and is_skipped(module, args[-1]):
                return pass_on(args[-1], module.out_keys, tensordict_out)
            return module._transform(args[-1], tensordict_out, args[:-1])

        vars(wrapper).update(in_keys=module.in_keys, out_keys=module.out_keys)
        return wrapper

    return decorate
