"""What the engine promises to the code above it."""

import re

import typedtd
from typedtd._record import Record, record
from typedtd._storage.composite import Composite


def test_composites_override_just_what_the_contract_lists():
    lazy = typedtd.LazyStackedTensorDict
    classes = set(Composite.__subclasses__())
    classes |= {c for c in lazy.__mro__[1:] if issubclass(c, Composite)}
    overridden = {
        n for c in classes for n in vars(c) if re.match("_[a-z]", n) and hasattr(Record, n)
    }
    assert overridden == set(re.findall(r"`(_\w+)`", record.__doc__))


def test_the_engine_has_no_public_method():
    assert [name for name in dir(Record) if not name.startswith("_")] == []


def test_no_family_of_methods_hides_one_of_another():
    families = [c for c in typedtd.TensorCollection.__mro__ if c.__name__.endswith("Methods")]
    names = [name for family in families for name in vars(family) if not name.startswith("__")]
    assert len(families) > 20
    assert len(names) == len(set(names))
