"""`to_padded_tensor` with a length and a side for each ragged dimension, and `unpad`."""

from typing import Annotated

import pytest
import torch
from torch import Tensor

from typedtd import TensorDict, TypedTensorDict, ValidationError


class Rollout(TypedTensorDict):
    prompt_ids: Annotated[Tensor, torch.int64, "~prompt"]
    response_ids: Annotated[Tensor, torch.int64, "~response"]
    logp: Annotated[Tensor, torch.float32, "2 ~response"]


def rollouts():
    responses = [[4], [], [5, 6, 7]]
    logp = [torch.rand(2, len(row)) for row in responses]
    return Rollout.parse(
        {"prompt_ids": [[1, 2], [3], []], "response_ids": responses, "logp": logp}, batch_size=[3]
    )


@pytest.mark.parametrize("names", [("prompt", "response"), ("prompt_ids", "~response")])
def test_each_dimension_has_its_length_side_and_mask(names):
    batch, (prompt, response) = rollouts(), names
    masks = {prompt: "prompt_mask", response: "response_mask"}
    padded = batch.to_padded_tensor(
        {"prompt_ids": 9}, masks, length={prompt: 3, response: 4}, side={prompt: "left"}
    )
    assert padded["prompt_ids"].tolist() == [[9, 1, 2], [9, 9, 3], [9, 9, 9]]
    assert padded["response_ids"].tolist() == [[4, 0, 0, 0], [0, 0, 0, 0], [5, 6, 7, 0]]
    assert padded["logp"].shape == (3, 2, 4)
    assert torch.equal(padded["prompt_mask"], padded["prompt_ids"] != 9)
    assert torch.equal(padded["response_mask"], padded["response_ids"] != 0)
    assert (padded.unpad(masks, into=Rollout) == batch).all()


def test_a_fields_key_stands_for_its_dimension_in_a_class_and_for_itself_in_a_plain_record():
    batch = rollouts()
    assert batch.to_padded_tensor(length={"response_ids": 5})["logp"].shape == (3, 2, 5)
    assert TensorDict(a=batch, batch_size=[3]).to_padded_tensor(length={"response": 5})[
        "a", "logp"
    ].shape == (3, 2, 5)
    plain, masks = batch.to_tensordict(), {"prompt_ids": "a", "response_ids": "b"}
    padded = plain.to_padded_tensor(0, masks, length={"response_ids": 5}, side="left")
    assert (padded["response_ids"].shape, padded["logp"].shape) == ((3, 5), (3, 2, 3))
    assert torch.equal(padded["logp"][0, :, 2:], batch[0].logp)
    assert (padded.unpad(masks).exclude("logp") == plain.exclude("logp")).all()


def test_runs_are_padded_on_the_left():
    runs = TensorDict(a=[torch.ones(2), torch.ones(1)], batch_size=[2, -1])
    padded = runs.to_padded_tensor(mask_key="mask", side="left", length=3)
    assert padded["a"].tolist() == padded["mask"].tolist() == [[0, 1, 1], [0, 0, 1]]
    assert (padded.unpad("mask") == runs).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"side": "top"}, "'left' or 'right'"),
        ({"length": {"answer": 3}}, "name of a ragged dimension"),
        ({"length": {"response": 2}}, "at most 2"),
        ({"length": {"response": 4, "logp": 5}}, "one way to pad ~response"),
        ({"length": {"prompt": 2.5}}, "a length to pad to"),
        ({"mask_key": "mask", "length": 4}, "its own mask"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValidationError, match=message):
        rollouts().to_padded_tensor(**arguments)


def test_one_mask_is_refused_for_fields_that_are_padded_differently():
    plain = rollouts().exclude("prompt_ids")
    with pytest.raises(ValidationError, match="its own mask"):
        plain.to_padded_tensor(mask_key="mask", side={"logp": "left"})
