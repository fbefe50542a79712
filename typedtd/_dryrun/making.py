"""Made-up arguments, from annotations and examples."""

from __future__ import annotations

import collections.abc
import contextlib
import dataclasses
import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args, get_origin, get_type_hints

import torch
from torch import nn

from .._base.shapes import is_name
from .._leaves import Branch
from .._schema.annotations import is_class, tensor_spec
from .._schema.arguments import Form, RecordForm, Shaped, TensorForm, form_of, unwrapped
from .._schema.signatures import Signature, evaluated
from .._values.types import UNIONS, type_name
from .examples import Example, example_for
from .sizes import Dimensions
from .tensors import CannotMake, TensorMaker

TEXT = "made up"
"""Every string, so that an error which quotes it is known to be about it."""

_EMPTY = inspect.Parameter.empty
_PLAIN: dict[Any, Callable[[], Any]] = {
    bool: lambda: True,
    float: lambda: 0.5,
    complex: lambda: 0.5j,
    str: lambda: TEXT,
    bytes: TEXT.encode,
    type(None): lambda: None,
    torch.device: lambda: torch.device("cpu"),
    torch.dtype: torch.get_default_dtype,
    torch.Generator: torch.Generator,
}
_MOST_ITEMS = 3


class Maker:
    """Makes the arguments of one function, again for each choice of sizes."""

    def __init__(
        self, name: str, signature: Signature, examples: Sequence[Example], dimensions: Dimensions
    ) -> None:
        self._name, self._signature, self._examples = name, signature, examples
        self._dimensions = dimensions
        self._modules: dict[Any, nn.Module] = {}
        self._made: list[nn.Module] = []
        self.tensors = TensorMaker(dimensions, self._of_type)
        self.assumptions: dict[str, None] = {}
        """What was not declared, in words."""
        shaped = [p for f in signature.forms.values() for p in f.parts() if isinstance(p, Shaped)]
        firsts = [str(p.dims[0]) for p in shaped if p.dims and is_name(p.dims[0])]
        self._batch = next((n for n in firsts if not _is_field_dimension(n, shaped)), "batch")
        dimensions.leading.add(self._batch)

    def arguments(self, parameters: Mapping[str, tuple[Any, Any]]) -> dict[str, Any]:
        """A value for each name, from its annotation and its default."""
        self.tensors.guesses.clear()
        self._made.clear()
        values = dict(self._dimensions.choice.arguments)
        # Tensors come first, so that their dimensions are known to examples and to modules. Those
        # may settle sizes, and then the tensors are made again.
        for _ in range(3):
            settled = dict(self._dimensions.settled)
            order = sorted(parameters, key=lambda name: _turn(parameters[name][0]))
            made = {n: self._argument(n, *parameters[n]) for n in order if n not in values}
            if settled == self._dimensions.settled:
                break
        return made | values

    def _argument(self, name: str, hint: Any, default: Any, asker: Example | None = None) -> Any:
        core = Any if hint is _EMPTY else unwrapped(hint)[0]
        others = [each for each in self._examples if each is not asker]
        example = example_for(others, self._name, name, core)
        if example is not None and example.make != getattr(asker, "make", None):
            return self._from_example(example, form_of(hint))
        if core is int and (asker or default is _EMPTY) and self._dimensions.named_like(name):
            return self._of_type(name, int)
        if default is not _EMPTY and not (default is None and form_of(hint)):
            return default
        try:
            if asker and core is int:
                return self._dimensions.size(name)
            return self._of_type(name, hint)
        except CannotMake:
            if default is _EMPTY:
                raise
            return default

    def _from_example(self, example: Example, form: Form | None) -> Any:
        signature = example.signature
        given = {
            name: self._argument(name, signature.hints.get(name, int), p.default, example)
            for name, p in inspect.signature(example.make).parameters.items()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        value = self._build(example.make, given)
        sizes: dict[str, Any] = {}
        if form is not None and not form.faults(value, sizes):
            if isinstance(form, RecordForm) and form.dims is None and len(value._batch) == 1:
                sizes[self._batch] = value._batch[0]
            sizes |= getattr(value, "dims", {}) if isinstance(form, RecordForm) else {}
        for name, size in sizes.items():
            if size != self._dimensions.size(name):
                self._dimensions.settled[name] = size
        return value

    def _build(self, make: Callable[..., Any], given: dict[str, Any]) -> Any:
        """A module is made once for the same sizes, as that may be slow."""
        self._dimensions.passed.update(filter(None, map(self._dimensions.named_like, given)))
        is_known = not any(isinstance(value, (torch.Tensor, Branch)) for value in given.values())
        key = (make, repr(given) if is_known else object())
        value = self._modules[key] if key in self._modules else make(**given)
        if isinstance(value, nn.Module):
            self._modules[key] = value
            self._made.append(value)
            named = self._dimensions.sizes.values()
            shapes = [t.shape for t in value.parameters() if not nn.parameter.is_lazy(t)]
            self._dimensions.constants.update(n for s in shapes for n in s if n not in named)
        return value

    def _of_type(self, name: str, hint: Any) -> Any:
        form, (core, extras, _) = form_of(hint), unwrapped(hint)
        origin, args = get_origin(core) or core, get_args(core)
        if isinstance(form, TensorForm):
            return self.tensors.tensor(name, form.spec, self._batch)
        if isinstance(form, RecordForm):
            if form.dims is None:
                self.assumptions[f"`{name}` has no declared batch, so it has one dimension"] = None
            dims = ("...",) if form.dims is None else form.dims
            self._dimensions.leading.update(map(str, dims))
            return self.tensors.record(name, form.cls, self.tensors.shape(dims, (self._batch,)))
        if core in (int, float) and extras and (limits := tensor_spec(extras).constraints):
            low, high = limits.closed_range(torch.int64 if core is int else torch.float64)
            return min(max(self._of_type(name, core), low), high)
        if core is int:
            return self._integer(name)
        if isinstance(core, type) and core in _PLAIN:
            return _PLAIN[core]()
        if values := alternatives(core):
            return values[0]
        if origin in UNIONS:
            return self._of_type(name, args[0])
        if hasattr(core, "__supertype__"):
            return self._of_type(name, core.__supertype__)
        if origin is tuple and args and args[-1] is not Ellipsis:
            return tuple([self._of_type(f"{name}[{at}]", arg) for at, arg in enumerate(args)])
        if origin in (dict, collections.abc.Mapping) and args:
            value = self._of_type(name, args[1])  # under whichever key is asked for
            return collections.defaultdict(lambda: value, {self._of_type(name, args[0]): value})
        if is_class(origin, collections.abc.Iterable) and args and not is_class(origin, Mapping):
            items = [self._of_type(name, args[0]) for _ in range(_MOST_ITEMS)]
            return items if isinstance(items, origin) else _collect(name, origin, items)
        if core is torch.optim.Optimizer:
            weights = list(nn.ModuleList(self._made).parameters())
            return torch.optim.SGD(weights or [torch.zeros(1)], lr=0.0)
        return self._instance(name, core)

    def _integer(self, name: str) -> int:
        last = name.rpartition(".")[2]
        if last in ("dim", "axis") and not self._dimensions.named_like(last):
            return -1
        if (dimension := self._dimensions.named_like(last)) is None:
            self._dimensions.numbers.setdefault(name, 2)
        return self._dimensions.size(dimension or name)

    def _instance(self, name: str, cls: Any) -> Any:
        is_data = dataclasses.is_dataclass(cls) or (
            is_class(cls, tuple) and hasattr(cls, "_fields")
        )
        is_module = is_class(cls, nn.Module) and not cls.__module__.startswith("torch.")
        is_bare = isinstance(cls, type) and cls.__init__ is object.__init__ and name == "self"  # type: ignore[misc]
        if not (is_data or is_module or is_bare) or inspect.isabstract(cls):
            what = "has no annotation" if cls in (_EMPTY, Any) else f"is {type_name(cls)}"
            raise CannotMake(f"`{name}` {what}. {_advice(name, cls)}")
        given = {}
        parameters = inspect.signature(cls.__init__ if is_module else cls).parameters.values()
        for p in list(parameters)[is_module:]:
            dimension = self._dimensions.named_like(p.name)
            if type(p.default) is int and dimension and dimension not in self._dimensions.leading:
                self._dimensions.settled.setdefault(dimension, p.default)
            if p.default is not _EMPTY or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
                continue
            if is_data:
                hint = get_type_hints(cls, include_extras=True)[p.name]
                given[p.name] = self._argument(f"{name}.{p.name}", hint, _EMPTY)
            elif dimension:
                given[p.name] = self._dimensions.size(dimension)
            elif (hint := self._configuration(cls, p)) is not None:
                given[p.name] = self._argument(f"{name}.{p.name}", hint, _EMPTY)
            else:
                raise CannotMake(f"{cls.__name__} needs `{p.name}`. {_advice(name, cls)}")
        return self._build(cls, given)

    def _configuration(self, cls: Any, parameter: inspect.Parameter) -> Any:
        """The type of a constructor's parameter, if it is a dataclass or has an example."""
        with contextlib.suppress(NameError):
            hint = evaluated(parameter.annotation, cls.__init__.__globals__, {})
            if dataclasses.is_dataclass(hint) or example_for(self._examples, "", "", hint):
                return hint
        return None


def alternatives(hint: Any) -> list[Any]:
    """All the values of a type that has few."""
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [True, False] if hint is bool else list(hint) if is_class(hint, enum.Enum) else []


def _collect(name: str, origin: Any, items: list[Any]) -> Any:
    if origin is collections.abc.Iterator:
        return iter(items)
    if origin not in (tuple, set, frozenset, collections.deque):
        raise CannotMake(f"`{name}` is {type_name(origin)}. {_advice(name, Any)}")
    return origin(items)


def _turn(hint: Any) -> int:
    """An optimizer comes after the modules that it is for."""
    return 0 if form_of(hint) else 2 if unwrapped(hint)[0] is torch.optim.Optimizer else 1


def _is_field_dimension(name: str, shaped: list[Shaped]) -> bool:
    schemas = [getattr(p.cls, "_schema", None) for p in shaped if isinstance(p, RecordForm)]
    return any(name in f.spec.dim_names for s in schemas if s for f in s.fields.values())


def _advice(name: str, cls: Any) -> str:
    if (
        isinstance(cls, type)
        and cls not in (_EMPTY, Any)
        and not cls.__module__.startswith("torch")
    ):
        return f"Give an example: @example def make() -> {cls.__name__}"
    return f'Give an example: @example("{name}") def make()'
