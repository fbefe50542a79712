"""Teaching an older torch, and mostly its Dynamo, what later ones know."""

from __future__ import annotations

import ctypes
import enum
import inspect
import operator
from typing import Any

import torch
from torch import Tensor

from ..dtypes import SIGNED
from ..imports import when_imported

_IS_OLD = torch.__version__ < "2.11"


def lasting(storage: Any) -> Any:
    """A storage, whose attributes will last as long as its memory.

    In an older torch, the garbage collector clears them if a dead cycle holds the storage.
    """
    if _IS_OLD:
        ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))(
            storage
        )
    return storage


def indexed(tensor: Tensor, key: Any) -> Tensor:
    """`tensor[key]`, which an older torch cannot copy out of wide unsigned integers."""
    if _IS_OLD and tensor.dtype in SIGNED:
        return tensor.view(SIGNED[tensor.dtype])[key].view(tensor.dtype)
    return tensor[key]


def listed(vector: Tensor) -> list[Any]:
    """`vector.tolist()`, which an older torch cannot do inside `torch.func.grad`."""
    return [number.item() for number in vector] if _IS_OLD else vector.tolist()


def _is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "typedtd"


def _is_a_record(value: object) -> bool:
    return any(map(_is_ours, type(value).__mro__))


def _read_inherited_slots(variables: Any) -> None:
    """Dynamo looks for a slot only in the `__slots__` of an object's own class."""
    earlier = variables.UserDefinedObjectVariable._getattr_static

    def look_up(variable: Any, name: str) -> Any:
        found = earlier(variable, name)
        if inspect.ismemberdescriptor(found) and _is_ours(found.__objclass__):
            return found.__get__(variable.value)
        return found

    variables.UserDefinedObjectVariable._getattr_static = look_up


def _take_default_arguments(builder: Any) -> None:
    """Dynamo loses track of a class method's defaults, and then takes only built-in constants."""
    earlier = builder.SourcelessBuilder.create

    def create(translator: Any, value: Any) -> Any:
        if not _is_ours(type(value)) or isinstance(value, (type, enum.Enum)):
            return earlier(translator, value)
        if isinstance(value, tuple):
            return builder.NamedTupleVariable([create(translator, v) for v in value], type(value))
        return builder.UserDefinedObjectVariable(value)

    builder.SourcelessBuilder.create = staticmethod(create)


def _replaced(items: Any, /, **changes: Any) -> Any:
    names = type(items)._fields
    return type(items)(*[changes.get(names[at], items[at]) for at in range(len(names))])


def _replace_in_named_tuples(variables: Any) -> None:
    """Dynamo does not enter the standard library's `_replace`."""
    earlier = variables.NamedTupleVariable.var_getattr

    def look_up(variable: Any, translator: Any, name: str) -> Any:
        if name == "_replace" and _is_ours(variable.tuple_cls):
            return variables.UserMethodVariable(_replaced, variable)
        return earlier(variable, translator, name)

    variables.NamedTupleVariable.var_getattr = look_up


def _is_in_our_code(translator: Any) -> bool:
    return bool(translator.f_globals.get("__name__", "").partition(".")[0] == "typedtd")


def _make_dynamic_sizes(variables: Any) -> None:
    """Dynamo makes a `torch.Size` only of constants."""
    earlier = variables.UserDefinedClassVariable.call_function

    def call(variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        if variable.value is torch.Size and args and _is_in_our_code(translator):
            return variables.lists.SizeVariable(list(args[0].unpack_var_sequence(translator)))
        return earlier(variable, translator, args, kwargs)

    variables.UserDefinedClassVariable.call_function = call


def _identify_tensors(variables: Any) -> None:
    """Dynamo knows the `id` only of inputs. Ours are just compared, so their fakes' will do."""
    earlier = variables.TensorVariable.call_id

    def call_id(variable: Any, translator: Any) -> Any:
        if not _is_in_our_code(translator):
            return earlier(variable, translator)
        return variables.ConstantVariable.create(id(variable.proxy.node.meta["example_value"]))

    variables.TensorVariable.call_id = call_id


def _build_mappings(variables: Any) -> None:
    """Dynamo takes a new mapping for one that was there before, and then cannot return it."""
    earlier = variables.MutableMappingVariable.__init__

    def initialize(variable: Any, value: Any, **kwargs: Any) -> None:
        earlier(variable, value, **kwargs)
        if _is_a_record(value) and kwargs.get("mutation_type") is not None:
            variable.mutation_type = kwargs["mutation_type"]

    variables.MutableMappingVariable.__init__ = initialize


def _track_mappings(builder: Any) -> None:
    """Dynamo silently drops what is assigned to the attributes of a mapping that it is given."""
    earlier = builder.VariableBuilder._can_lift_attrs_to_inputs

    def is_tracked(self: Any, variable: Any) -> bool:
        if type(variable) is builder.MutableMappingVariable and _is_a_record(variable.value):
            return True
        return bool(earlier(self, variable))

    builder.VariableBuilder._can_lift_attrs_to_inputs = is_tracked


def _enter_setters(variables: Any) -> None:
    """Dynamo puts off a property's setter, so the code after it sees a record as it was."""
    earlier = variables.UserDefinedObjectVariable.method_setattr_standard

    def assign(variable: Any, translator: Any, name: Any, value: Any, **options: Any) -> Any:
        if _is_a_record(variable.value) and name.is_python_constant():
            found = inspect.getattr_static(type(variable.value), name.as_python_constant(), None)
            if isinstance(found, property) and found.fset is not None:
                setter = variables.UserFunctionVariable(found.fset)
                return setter.call_function(translator, [variable, value], {})
        return earlier(variable, translator, name, value, **options)

    variables.UserDefinedObjectVariable.method_setattr_standard = assign


def _call_builtins(variables: Any) -> None:
    """Dynamo takes `zip(strict=False)` for strict, and cannot tell if two dicts are one."""
    earlier = variables.BuiltinVariable.call_function

    def call(variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        fn = variable.fn
        if fn is zip and "strict" in kwargs and _is_in_our_code(translator):
            kwargs = kwargs if kwargs["strict"].as_python_constant() else {}
        elif (
            fn is operator.is_
            and all(type(each) is variables.ConstDictVariable for each in args)
            and _is_in_our_code(translator)
        ):
            return variables.ConstantVariable.create(args[0] is args[1])
        return earlier(variable, translator, args, kwargs)

    variables.BuiltinVariable.call_function = call


def _compare_classes(polyfills: Any) -> None:
    """A pytree asks if a class's base is `tuple`, and Dynamo asks its instances' `__eq__`."""
    earlier = polyfills.cmp_eq

    def cmp_eq(a: Any, b: Any) -> Any:
        return a is b if isinstance(a, type) and b is tuple else earlier(a, b)

    polyfills.cmp_eq = cmp_eq


if _IS_OLD:
    when_imported("torch._dynamo.variables.user_defined", _read_inherited_slots)
    when_imported("torch._dynamo.variables.user_defined", _build_mappings)
    when_imported("torch._dynamo.variables", _replace_in_named_tuples)
    when_imported("torch._dynamo.variables", _make_dynamic_sizes)
    when_imported("torch._dynamo.variables", _identify_tensors)
    when_imported("torch._dynamo.variables.builder", _take_default_arguments)
    when_imported("torch._dynamo.variables.builder", _track_mappings)
    when_imported("torch._dynamo.variables", _call_builtins)
    when_imported("torch._dynamo.polyfills", _compare_classes)
if torch.__version__ < "2.13":
    when_imported("torch._dynamo.variables", _enter_setters)
