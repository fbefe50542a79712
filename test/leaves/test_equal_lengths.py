"""Jagged tensors of equal lengths combine, however they were made."""

import gc
import pickle
import weakref

import pytest
import torch
from support import ids_of, mixed, refused

from typedtd import TensorDict, load


def jagged(*lengths):
    values = torch.arange(float(sum(lengths)))
    return torch.nested.nested_tensor_from_jagged(values, lengths=torch.tensor(lengths))


def test_copies_of_every_kind(tmp_path):
    batch = mixed(ids_of(8))
    batch[4:8].save(tmp_path / "part.safetensors")
    part = batch[4:8]
    rows = [row.clone() for row in part.tokens.unbind()]
    for other in [
        batch[4:8].tokens,
        batch[[4, 5, 6, 7]].clone().tokens,
        pickle.loads(pickle.dumps(part)).tokens,
        pickle.loads(pickle.dumps(part.tokens)),
        load(tmp_path / "part.safetensors", mmap=True)["tokens"],
        torch.nested.nested_tensor(rows, layout=torch.jagged),
        torch.nested.nested_tensor_from_jagged(torch.cat(rows), part.tokens.offsets().int()),
    ]:
        assert not (part.tokens - other).values().any() and (other == part.tokens).values().all()
    assert (part.turned * batch[4:].turned)[3].equal(batch[7].turned.square())


def test_several_operands_keywords_and_writes():
    one, two, three = jagged(2, 0, 1), jagged(2, 0, 1), jagged(2, 0, 1)
    assert torch.where(one > 0, two, -three).values().tolist() == [0, 1, 2]
    assert torch.stack([one, two], 2).values().shape == (3, 2)
    record = TensorDict(x=one, batch_size=[3])
    record["x"] += two
    record["x"].add_(other=three)
    assert one.values().tolist() == [0, 3, 6]


def test_gradients_reach_both():
    one, two = (jagged(2, 1).detach().requires_grad_() for _ in range(2))
    found = torch.autograd.grad((one * two * 2).values().sum(), [one, two])
    assert [grad.values().tolist() for grad in found] == [[0, 2, 4]] * 2


def test_other_lengths_raise_even_if_they_were_once_equal():
    one, two = jagged(2, 1), jagged(2, 1)
    assert not (one - two).values().any()
    two.offsets().numpy()[1] = 1  # which no version counter sees
    for other in (two, jagged(1, 2), jagged(2, 2), jagged(2, 1, 0)):
        with pytest.raises(RuntimeError, match="shapes"):
            one - other


def test_nothing_is_kept():
    one, two = jagged(2, 1), jagged(2, 1)
    result, offsets = one + two, [weakref.ref(one.offsets()), weakref.ref(two.offsets())]
    del one, two, result
    gc.collect()
    assert [ref() for ref in offsets] == [None, None]


def test_in_inference_mode():
    batch = mixed(ids_of(4))
    with torch.inference_mode():
        assert not (batch.clone()[1:].tokens - batch[1:].tokens).values().any()


def test_compiled_code_agrees_or_refuses():
    subtract = torch.compile(lambda one, two: one - two, backend="aot_eager")
    one = jagged(2, 3)
    assert subtract(one, one * 2).values().equal(-one.values())
    for other in (jagged(2, 3), jagged(3, 2)):
        with pytest.raises(RuntimeError, match="shapes"):
            subtract(one, other)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_unshard_takes_jagged_results():
    batch = mixed(ids_of(7))
    shards = batch.shard(3, pad=True, balance="tokens")
    results = [pickle.loads(pickle.dumps(part.turned * 2)) for part in shards]
    assert not (shards.unshard(results) - 2 * batch.turned).values().any()
    strided = [torch.nested.nested_tensor([*part.tokens.unbind()]) for part in shards]
    assert shards.unshard(strided)[3].equal(batch[3].tokens)
    with refused("record 1"):
        shards.unshard([results[0], torch.ones(3), results[2]])
    shards = batch[:1].shard(2)
    assert shards.unshard([part.tokens for part in shards]).size(0) == 1
