"""The functions that typedtd wraps in trainers."""

import operator
import types

import pytest
from needs import needed

from typedtd._distributed import trainers


@pytest.mark.parametrize("module", trainers.PLACES)
def test_the_tested_releases_have_every_function(module):
    needed("accelerate")
    for place in trainers.PLACES[module]:
        function = operator.attrgetter(place)(needed(module))
        while "_detour" not in (function.__kwdefaults__ or ()):
            function = function.__wrapped__
        assert function.__kwdefaults__["_detour"].func is trainers.PLACES[module][place]


def test_a_function_with_a_new_parameter_is_left_alone():
    module = types.ModuleType("accelerate.utils.operations")
    module.gather = lambda tensor, group=None: group
    trainers.install(module)
    assert module.gather(1, group="all") == "all"
