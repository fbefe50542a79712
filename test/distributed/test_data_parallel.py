"""`nn.DataParallel` splits and joins records as it does dicts: on stand-ins, and on GPUs."""

from typing import Annotated

import pytest
import torch
from support import Inner, Mixed, assert_rows, ids_of, listed, mixed, plain, refused
from torch import Tensor, nn
from torch.nn.parallel import gather, scatter, scatter_gather

from typedtd import MetaData, TensorDict, TypedTensorDict, UnbatchedTensor, lazy_stack

pytestmark = pytest.mark.filterwarnings("ignore:Was asked to gather")

ELSEWHERE = 9
"""The stand-in whose tensors are on the meta device. The others' are copies on the CPU."""


@pytest.fixture
def stand_ins(monkeypatch):
    def scattered(devices, sizes, dim, tensor):
        pairs = zip(tensor.chunk(len(devices), dim), devices, strict=False)
        return tuple([t.to("meta" if at == ELSEWHERE else "cpu", copy=True) for t, at in pairs])

    def gathered(device, dim, *tensors):
        whole = torch.cat(torch.atleast_1d(tensors), dim)
        return whole.to("meta") if device == ELSEWHERE else whole

    monkeypatch.setattr(scatter_gather.Scatter, "apply", scattered)
    monkeypatch.setattr(scatter_gather.Gather, "apply", gathered)


class OnStandIns(nn.DataParallel):
    def __init__(self, module, count):
        nn.Module.__init__(self)
        self.module, self.device_ids, self.dim = module, list(range(count)), 0
        self.output_device, self.src_device_obj = 0, torch.device("cpu")

    def replicate(self, module, device_ids):
        return [module] * len(device_ids)

    def parallel_apply(self, replicas, inputs, kwargs):
        return [m(*a, **k) for m, a, k in zip(replicas, inputs, kwargs, strict=True)]


@pytest.mark.parametrize(("rows", "count"), [(4, 2), (5, 3), (5, 4), (2, 3), (3, 1)])
def test_rows_are_split_and_joined(stand_ins, build, rows, count):
    ids = ids_of(rows)
    parts = scatter(({"k": [build(ids)]}, ids, "same"), range(count))
    assert len(parts) == len(ids.chunk(count))
    for nest, own, text in parts:
        assert_rows(nest["k"][0], own)
        assert text == "same"
    nest, joined, nothing = gather([(nest, own, None) for nest, own, _ in parts], 0)
    assert isinstance(nest["k"][0], Mixed) == isinstance(build(ids), Mixed)
    assert_rows(nest["k"][0], joined)
    assert joined.tolist() == ids.tolist() and nothing is None


def test_another_dimension(stand_ins):
    parts = scatter(mixed(ids := ids_of(2, 3), names=["a", "b"]), [0, 1], 1)
    assert_rows(parts[1], ids[:, 2:])
    assert_rows(whole := gather(parts, 0, 1), ids)
    assert whole.names == ["a", "b"]


def test_every_tensor_changes_device(stand_ins):
    here, there = scatter(mixed(ids_of(4), device="cpu"), [0, ELSEWHERE])
    assert (here.device.type, there.device.type, there.inner.device.type) == ("cpu", "meta", "meta")
    assert there.table.is_meta and there.crowd.x.is_meta and there.tokens.offsets().is_meta
    assert gather([Inner.zeros([1])] * 2, ELSEWHERE).x.is_meta


def test_no_rows_and_uneven_rows(stand_ins):
    assert [len(part) for part in scatter(plain(a=torch.ones(0)), [0, 1])] == [0, 0]
    for whole in (
        TensorDict({"a": [torch.ones(n) for n in (1, 2, 3)]}, [3, -1]),
        lazy_stack([plain(a=torch.ones(n)) for n in (1, 2, 3)]),
    ):
        first, second = scatter(whole, [0, 1])
        assert (len(first), len(second[0])) == (2, 3)
        assert [len(row) for row in gather([first, second], 0).unbind(0)] == [1, 2, 3]


def test_without_a_batch_size_the_entries_are_split(stand_ins):
    entries = {"a": torch.arange(4.0), "n": {"b": torch.arange(12).view(6, 2)}}
    record = TensorDict({**entries, "rows": mixed(ids_of(3)), "m": MetaData("x")})
    record["u"] = UnbatchedTensor(torch.arange(2))
    parts = scatter(record, [0, 1])
    for part, theirs in zip(parts, scatter(entries, [0, 1]), strict=True):
        assert listed(part.select("a", "n").to_dict()) == listed(theirs)
        assert part["m"] == "x" and part["u"].tolist() == [0, 1]
    assert_rows(parts[1]["rows"], ids_of(1, start=2))
    assert listed(gather(parts, 0).to_dict()) == listed(record.to_dict())
    with refused("loss: expected a dimension 0 to split along"):
        scatter(TensorDict(loss=1.0), [0, 1])
    with refused("x: expected shape [2], found shape [1]"):
        scatter(Inner.zeros([]), [0, 1])


class Losses(TypedTensorDict):
    loss: Annotated[Tensor, torch.float32, ""]
    logits: Annotated[Tensor, torch.float32, "rows"] | None = None


def test_scalars_become_a_vector(stand_ins):
    outputs = [{"loss": torch.tensor(at + 0.0), "logits": torch.ones(2)} for at in range(2)]
    for make in (TensorDict, lambda entries: Losses(**entries, batch_size=[])):
        whole = gather([make(output) for output in outputs], 0)
        assert type(whole) is TensorDict and listed(whole.to_dict()) == listed(gather(outputs, 0))
    whole = gather([Losses(loss=output["loss"]) for output in outputs], 0)
    assert type(whole) is Losses and whole.loss.tolist() == [0, 1]


def test_replicas_that_disagree(stand_ins):
    with refused("tag: expected 'shared'"):
        gather([mixed(ids_of(1)), mixed(ids_of(1)).replace(tag="other")], 0)
    with refused("the same keys"):
        gather([TensorDict(a=1.0), TensorDict(b=1.0)], 0)
    with refused("same places", error=ValueError):
        gather([[TensorDict()], [None]], 0)


class Model(nn.Linear):
    def forward(self, batch, *, other):
        x = super().forward(batch["inner"]["x"] + other["x"] * len(batch["id"]))
        return ({"x": x} if isinstance(batch, dict) else batch.replace(inner=Inner(x=x))), x.sum()


def assert_trains_alike(wrap, device):
    model, ids, seen = Model(2, 2).to(device), ids_of(5), []
    for as_dict in (False, True):
        batch, other = mixed(ids), Inner(x=torch.ones(5, 2, requires_grad=True))
        if as_dict:
            batch, other = batch.select("id", "inner").to_dict(), other.to_dict()
        model.zero_grad()
        out, sums = wrap(model)(batch, other=other)
        x = out["x"] if as_dict else out.inner.x
        x.square().sum().backward()
        seen.append([x, sums, model.weight.grad, other["x"].grad])
        if not as_dict:
            assert out.tokens.device == x.device
            assert_rows(out.cpu().replace(inner=batch.inner), ids)
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_training(stand_ins, count):
    assert_trains_alike(lambda model: OnStandIns(model, count), "cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_training_on_gpus():
    devices = [0, torch.cuda.device_count() - 1]  # one GPU may stand for both
    assert_trains_alike(lambda model: nn.DataParallel(model, devices), "cuda")
