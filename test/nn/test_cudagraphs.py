"""CUDA graphs. Without a GPU, the same cases run on a stand-in for recording and replaying."""

import pytest
import torch
from support import refused
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from typedtd import TensorDict, TypedTensorDict
from typedtd.nn import CudaGraphModule, TensorDictModule, TensorDictSequential


class Simulated(CudaGraphModule):
    """Like a graph, it reads the tensors that it was recorded with and overwrites its outputs."""

    def _has_graphs(self, given):
        return True

    def _run_aside(self, call):
        return call()

    def _capture(self, call):
        outcome = call()

        def replay():
            for old, fresh in zip(tree_leaves(outcome), tree_leaves(call()), strict=True):
                if isinstance(old, Tensor):
                    old.data.copy_(fresh)

        return replay, outcome


def gpu(index):
    lacking = torch.cuda.device_count() <= index
    return pytest.param(f"cuda:{index}", marks=pytest.mark.skipif(lacking, reason="needs that GPU"))


@pytest.fixture(params=["cpu", gpu(0), gpu(1)])
def device(request):
    return request.param


def graphed(module, device):
    return Simulated(module, device="cpu") if device == "cpu" else CudaGraphModule(module)


class Step(TypedTensorDict):
    x: Tensor
    y: Tensor | None = None


def test_writes_into_arguments_are_repeated(device):
    def step(record, total):
        record["x"].mul_(2)
        total += 1

    module, total = graphed(step, device), torch.zeros(1, device=device)
    for n in range(6):
        record = TensorDict(x=torch.ones(1, device=device))
        with torch.inference_mode(n == 2):
            module(record, total)
        assert (record["x"].item(), total.item()) == (2, n + 1)


def test_a_function_of_tensors(device):
    module = graphed(lambda x, *, by: {"y": x * by}, device)
    results = [module(torch.full((2,), n, device=device), by=2)["y"] for n in range(6)]
    assert [y.tolist() for y in results] == [[2 * n] * 2 for n in range(6)]
    x = torch.full((2,), 1, device=device)
    with refused("recorded with", "[3]", error=ValueError):
        module(x.new_ones(3), by=2)
    with refused("recorded with 2, not 3", error=ValueError):
        module(x, by=3)
    with refused("recorded with arguments", error=ValueError):
        module(x)
    with refused("Detach", error=ValueError):
        module(x.float().requires_grad_(), by=2)


@pytest.mark.parametrize("cls", [TensorDict, Step])
def test_a_module_of_records(cls, device):
    net = nn.Linear(2, 2, device=device)
    module = graphed(TensorDictModule(net, ["x"], ["y"]), device)
    for _ in range(3):
        record = cls(x=torch.randn(3, 2, device=device), batch_size=[3])
        assert module(record) is record and module(record) is record
        torch.testing.assert_close(record["y"], net(record["x"]))
        module.load_state_dict({key: value + 1 for key, value in module.state_dict().items()})


class Outer(TypedTensorDict):
    step: Step


def test_a_nested_output_may_be_there_or_not(device):
    module = graphed(TensorDictModule(torch.neg, [("step", "x")], [("step", "y")]), device)
    for n in range(1, 4):
        record = Outer(step={"x": torch.tensor(n, device=device)}, batch_size=[])
        assert module(module(record)).step.y == -n


def test_tensordict_out(device):
    module, out = graphed(TensorDictModule(torch.neg, ["x"], ["y"]), device), TensorDict()
    for n in range(5):
        record = TensorDict(x=torch.tensor(n, device=device))
        assert module(record, tensordict_out=out) is out
        assert out["y"] == -n and "y" not in record


@pytest.mark.parametrize("device", [gpu(0), gpu(1)])
def test_on_the_callers_stream_each_call_runs_once(device):
    total, before = torch.zeros((), device=device), torch.cuda.current_device()
    module = CudaGraphModule(lambda x: total.add_(x), device=device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        results = [module(torch.ones((), device=device)).item() for _ in range(6)]
    assert results == [1, 2, 3, 4, 5, 6] and torch.cuda.current_device() == before


def test_on_the_cpu_every_call_is_ordinary():
    net = nn.Linear(2, 2)
    module = CudaGraphModule(net)
    for size in range(1, 6):
        x = torch.ones(size, 2)
        assert module(x).equal(net(x))
    assert list(module.state_dict()) == ["weight", "bias"]
    assert CudaGraphModule(torch.neg).state_dict() == {}
    with refused("warmup", error=ValueError):
        CudaGraphModule(net, warmup=0)


def test_a_function_stage_has_its_inputs_and_outputs(device):
    first = TensorDictModule(torch.neg, ["x"], ["y"])
    module = graphed(TensorDictSequential(first, lambda r: r.set("z", r["y"] * r["w"])), device)
    for n in range(5):
        x = torch.tensor(n, device=device)
        assert module(TensorDict(x=x, w=x + 1))["z"] == -n * (n + 1)


@pytest.mark.parametrize("listed", [False, True])
def test_deleted_keys_are_deleted_on_replay(listed, device):
    def move(record):
        return record.set("y", -record["x"]).exclude("x", "n", inplace=True)

    if listed:
        move.in_keys, move.out_keys = ["x"], ["y"]
    module = graphed(move, device)
    for n in range(5):
        x = torch.tensor(n, device=device)
        assert module(TensorDict(x=x, n={"a": x})).to_dict() == {"y": -n}
