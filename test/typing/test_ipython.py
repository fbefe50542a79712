"""What IPython, and so Jupyter, offers for a record."""

import inspect
import sys

import pytest
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
from torch import Tensor

import typedtd
from typedtd import TypedTensorDict, field


class Outcome(TypedTensorDict):
    reward: Tensor


class Step(TypedTensorDict):
    obs: Tensor
    values_: Tensor = field(key="values")
    next: Outcome


@pytest.fixture
def offered(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # a shell replaces it
    shell = InteractiveShell(ipython_dir=str(tmp_path))

    def complete(text, **variables):
        shell.push(variables)
        with provisionalcompleter():
            return {each.text for each in shell.Completer.completions(text, len(text))}

    yield complete
    shell.cleanup()


@pytest.mark.parametrize(
    "form",
    [lambda step: step, lambda step: step.to_tensordict(), lambda step: typedtd.lazy_stack([step])],
    ids=["typed", "plain", "lazy"],
)
def test_keys_are_completed(form, offered):
    step = form(Step.zeros([2]))
    assert offered('step["', step=step) == {"obs", "values", "next"}
    assert offered("step['o", step=step) == {"obs"}


def test_the_keys_of_a_nested_record_are_completed(offered):
    assert offered('outcome["', outcome=Step.zeros([2]).next) == {"reward"}


def test_the_signature_lists_fields_first():
    assert list(inspect.signature(Step).parameters)[:3] == ["obs", "values_", "next"]
