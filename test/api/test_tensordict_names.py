"""Every public name and keyword of tensordict is here, apart from those that are listed."""

import inspect
import re

import pytest
import tensordict
import tensordict.nn

import typedtd
import typedtd.nn

# Here these are values in a record. In tensordict they are records, with all of a record's methods.
NOT_RECORDS = {"MetaData", "NonTensorData", "NonTensorDataBase", "NonTensorStack"}

LACKING = {
    # These take or give objects of tensordict's own machinery.
    "MemoryMappedTensor.from_handler",
    "MemoryMappedTensor.from_storage(handler)",
    "MemoryMappedTensor.parent_shape",
    # A subclass names this argument.
    "TensorClassModuleBase.forward(x)",
    # These have the arguments of `TensorDict`'s methods, which tensordict names otherwise here.
    "TensorAttrs.set(value)",
    "TensorAttrs.set_at_(idx)",
    "TensorClass.set(value)",
    # Only a lazy stack grows.
    "TensorAttrs.extend",
}

# Each instance has these, though its class does not.
OF_INSTANCES = {"in_keys", "out_keys", "dist_sample_keys", "log_prob_keys", "get_source"}


def public(names):
    return sorted({name for name in names if not name.startswith("_")})


def keywords(function):
    """The names by which arguments can be given, and whether any other is passed on."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return set(), True
    names, is_open = set(), False
    for each in parameters:
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            names.add(each.name)
        elif each.kind is each.VAR_KEYWORD:
            listed = re.fullmatch(r"Unpack\[(\w+)\]", str(each.annotation))
            scope = getattr(inspect.unwrap(function), "__globals__", {})
            if listed and listed[1] in scope:
                names |= {*scope[listed[1]].__annotations__}
            else:
                is_open = True
    return names, is_open


def lacking_keywords(label, theirs, ours):
    if not callable(theirs):
        return set()
    taken, is_open = keywords(ours)
    wanted = [] if is_open else public(keywords(theirs)[0] - taken - {"self", "cls"})
    return {f"{label}({name})" for name in wanted}


def lacking(name, theirs, ours):
    found = lacking_keywords(name, theirs, ours)
    for member in public(dir(theirs)) if isinstance(theirs, type) else ():
        label = f"{name}.{member}"
        if hasattr(ours, member):
            found |= lacking_keywords(label, getattr(theirs, member, None), getattr(ours, member))
        elif member not in OF_INSTANCES:
            found.add(label)
    return found


NAMES = [
    pytest.param(name, getattr(theirs, name), ours, id=f"{theirs.__name__}.{name}")
    for theirs, ours in ((tensordict, typedtd), (tensordict.nn, typedtd.nn))
    for name in public([*theirs.__all__, *vars(theirs)])
    if not inspect.ismodule(getattr(theirs, name))
]


@pytest.mark.parametrize(("name", "theirs", "package"), NAMES)
def test_a_name_is_here_with_its_methods_and_keywords(name, theirs, package):
    assert hasattr(package, name)
    if name not in NOT_RECORDS:
        assert not lacking(name, theirs, getattr(package, name)) - LACKING
