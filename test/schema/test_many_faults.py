"""The work of an error grows with its faults, and not with their square."""

import difflib

import pytest
import torch
from torch import Tensor

from typedtd import TensorDict, TypedTensorDict, ValidationError


def wide(keys):
    body = {"__annotations__": dict.fromkeys(keys, Tensor)}
    return type(TypedTensorDict)("Wide", (TypedTensorDict,), body)


@pytest.mark.parametrize(
    "refuse",
    [
        lambda right, wrong: wide(right)(**wrong, batch_size=[]),
        lambda right, wrong: wide(right)(**right, batch_size=[]).update(wrong),
        lambda right, wrong: TensorDict(right).load_state_dict(wrong),
        lambda right, wrong: TensorDict(wrong).to_module(torch.nn.ParameterDict(right)),
    ],
)
def test_each_wrong_key_is_compared_with_a_few_names(refuse, monkeypatch):
    compared, match = [], difflib.get_close_matches

    def counted(word, names, *options):
        compared.append(len(names))
        return match(word, names, *options)

    monkeypatch.setattr(difflib, "get_close_matches", counted)
    right = {f"weight_{n}": torch.zeros(()) for n in range(400)}
    with pytest.raises(ValidationError) as caught:
        refuse(right, {key.replace("ei", "ie"): value for key, value in right.items()})
    assert 0 < max(compared) <= 64
    assert "wieght_7: " in str(caught.value) and "Did you mean 'weight_7'?" in str(caught.value)
