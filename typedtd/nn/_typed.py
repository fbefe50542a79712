"""Modules from one record class to another."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Generic, Literal, TypeVar, get_args, get_origin

from torch import nn

from .._api.collection import TensorCollection
from .._base.errors import Fault, ValidationError, brief, mismatch
from .._base.keys import NestedKey
from .._base.torch import is_bare
from .._leaves import Tree, describe
from .._record import Record, as_tree, to_batch
from .._schema import RecordSpec
from .._schema.spec import STRICT
from ._access import check_inplace, declared_keys, destination, present, required_keys, stale, write
from ._base import Transform

_In = TypeVar("_In", bound=TensorCollection)
_Out = TypeVar("_Out", bound=TensorCollection)


class TensorClassModuleBase(nn.Module, ABC, Generic[_In, _Out]):
    """A module whose `forward` takes a record of one class and returns one of another.

    Subclass `TensorClassModuleBase[In, Out]`. Calling the module checks both records against
    their classes, which are its `input_type` and `output_type`, and reads no tensor's values.
    """

    input_type: type[_In]
    output_type: type[_Out]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in vars(cls).get("__orig_bases__", ()):
            origin: Any = get_origin(base)
            if isinstance(origin, type) and issubclass(origin, TensorClassModuleBase):
                given = dict(zip(vars(origin)["__parameters__"], get_args(base), strict=True))
                variables = vars(TensorClassModuleBase)["__parameters__"]
                for name, variable in zip(("input_type", "output_type"), variables, strict=True):
                    inherited = getattr(origin, name, variable)
                    if name not in vars(cls):
                        setattr(cls, name, given.get(inherited, inherited))

    def __init__(self) -> None:
        super().__init__()
        for name in ("input_type", "output_type"):
            found = getattr(self, name, None)
            if not isinstance(found, type):
                raise TypeError(
                    f"the {name} of {type(self).__name__} is {brief(found)}, not a class. "
                    "Subclass TensorClassModuleBase[In, Out], with two classes that are defined"
                )
            setattr(self, name, found)  # compiled code guards a class's attributes slowly

    @abstractmethod
    def forward(self, x: _In, /) -> _Out:
        """Compute the output. Call the module, and not this, to have both checked."""

    def __call__(self, x: _In, *args: Any, **kwargs: Any) -> _Out:
        if not (isinstance(x, self.input_type) and _fits(x)):
            self._check(x, self.input_type, "input")
        run: Any = self.forward if is_bare(self) else super().__call__
        result: _Out = run(x, *args, **kwargs)
        if not (isinstance(result, self.output_type) and _fits(result)):
            self._check(result, self.output_type, "output")
        return result

    def _check(self, record: Any, cls: Any, role: str) -> None:
        if not isinstance(record, cls):
            hint = f"Convert it with {cls.__name__}.from_tensordict(), or use as_td_module()"
            hint = hint if role == "input" and isinstance(record, Record) else ""
            fault = Fault((), cls.__name__, describe(record), hint)
            raise ValidationError([fault], f"the {role} of {type(self).__name__}")
        if not _fits(record):  # `tree_map` and the like make records without a check
            try:
                record._check_deeply()
            except ValidationError as error:
                subject = f"the {role} of {type(self).__name__}"
                raise ValidationError(error.errors, subject) from None

    def as_td_module(
        self, *, inplace: bool | Literal["empty"] = "empty"
    ) -> TensorClassModuleWrapper:
        """This module as one with `in_keys` and `out_keys`, which takes any record."""
        return TensorClassModuleWrapper(self, inplace=inplace)


def _fits(record: Any) -> bool:
    if not hasattr(record, "_schema"):  # of a class that is no record
        return True
    data, schema = record._data, record._schema
    if type(data) is not dict:  # views, stacks and packed rows check what goes in
        return all([_fits(member) for member in record._members])
    if not record._fits(data, record._batch):
        return False
    if schema is not None and schema.flat_size:
        return True
    return all([_fits(child) for child in record._children()])


class TensorClassModuleWrapper(Transform):
    """A `TensorClassModuleBase` whose keys are the fields of its two classes, nested ones too.

    Args:
        module: The module. It is given the keys that its input class declares, checked.
        inplace: As for `TensorDictModule`. By default a new plain record holds the outputs.
    """

    def __init__(
        self, module: TensorClassModuleBase[Any, Any], *, inplace: bool | Literal["empty"] = "empty"
    ) -> None:
        super().__init__()
        check_inplace(inplace)
        if not isinstance(module, TensorClassModuleBase):
            raise TypeError(f"expected a TensorClassModuleBase, not {brief(module)}")
        for cls in (module.input_type, module.output_type):
            if getattr(cls, "_schema", None) is None:
                raise mismatch("record classes with fields to take keys from", cls.__name__)
        self.tc_module: TensorClassModuleBase[Any, Any] = module
        self.training: bool = module.training
        self.inplace: bool | Literal["empty"] = inplace
        taken, given = module.input_type._schema, module.output_type._schema
        self.in_keys: list[NestedKey] = declared_keys(taken)
        self.out_keys: list[NestedKey] = declared_keys(given)
        self._needed = required_keys(taken)

    def _transform(self, record: Any, out: Any) -> Any:
        module = self.tc_module
        cls, given = module.input_type, record
        if not isinstance(record, cls):
            tree = _declared_part(record, cls._schema)
            given = cls._restore_tree(tree, tree._batch, STRICT)
        result = module(given)
        if out is None and self.inplace == "empty" and self._all_out_keys is None:
            return result._copy(True)
        target, pairs = destination(record, self.inplace, out), present(result, self.out_keys)
        if len(pairs) < len(self.out_keys):  # an optional field is unset
            pairs += stale(target, result, self.out_keys)
        return write(target, pairs)


def _declared_part(record: Any, schema: Any, above: tuple[int, ...] = ()) -> Tree:
    """The entries that a schema declares. Loose tensors get the batch size that it implies."""
    entries = {}
    for name, entry in record._data.items():
        field = schema.fields.get(schema.aliases.get(name, name))
        if field is not None:
            entries[field.key] = entry
    batch = record._batch or to_batch(schema.implied_batch(_loose(entries)) or above)
    for key, entry in entries.items():
        spec = schema.fields[key].spec
        if isinstance(entry, Record) and isinstance(spec, RecordSpec):
            inner = spec.cls._schema
            entries[key] = as_tree(entry) if inner is None else _declared_part(entry, inner, batch)
    return Tree(entries, batch, record._names)


def _loose(entries: dict[str, Any]) -> dict[str, Any]:
    """With dicts for the nested records that have no batch size to go by."""
    return {
        key: _loose(dict(entry._data)) if isinstance(entry, Record) and not entry._batch else entry
        for key, entry in entries.items()
    }
