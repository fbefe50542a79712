"""Activation checkpointing gives the gradients of the same model without it."""

import gc
import weakref

import pytest
import torch
from support import Inner, assert_rows, ids_of, mixed, plain
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.utils.checkpoint import checkpoint

from typedtd import TensorDict, lazy_stack
from typedtd.nn import TensorDictModule

pytestmark = pytest.mark.filterwarnings("ignore:Please specify CheckpointImpl")

WRAPPERS = {
    "reentrant": lambda m: lambda *args: checkpoint(m, *args, use_reentrant=True),
    "not reentrant": lambda m: lambda *args: checkpoint(m, *args, use_reentrant=False),
    "reentrant wrapper": lambda m: checkpoint_wrapper(m, CheckpointImpl.REENTRANT),
    "wrapper": checkpoint_wrapper,
    "composable": composable_checkpoint,
}
wrappers = pytest.mark.parametrize("wrapper", WRAPPERS)


def assert_same_gradients(wrapper, make, loss_of):
    seen = []
    for wrap in (WRAPPERS[wrapper], lambda module: module):
        torch.manual_seed(0)
        module, x = make(), torch.randn(3, 2, requires_grad=True)
        (loss := loss_of(wrap(module), x * 2)).backward()
        seen.append([loss, x.grad, *[p.grad for p in module.parameters()]])
    assert None not in seen[1]
    torch.testing.assert_close(*seen)


@wrappers
def test_records_in_and_out(wrapper):
    class Block(nn.Linear):
        def forward(self, nest, scale):
            [batch] = nest["batches"]
            y = super().forward(batch.inner.x).tanh() * scale
            return {"out": batch.replace(inner=Inner(x=y), turned=batch.turned * y.sum())}, y.sum()

    def loss_of(block, x):
        nest, total = block({"batches": [(batch := mixed(ids_of(3))).replace(inner={"x": x})]}, 3)
        out = nest["out"]
        assert_rows(out.replace(inner=batch.inner, turned=batch.turned), ids_of(3))
        assert not out.wide.requires_grad
        return out.inner.x.square().sum() + out.turned.values().square().sum() + total

    assert_same_gradients(wrapper, lambda: Block(2, 2), loss_of)


@wrappers
def test_a_record_on_one_side(wrapper):
    class Packing(nn.Linear):
        def forward(self, x):
            return plain(y=super().forward(x).tanh())

    class Unpacking(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"]).tanh()

    assert_same_gradients(wrapper, lambda: Packing(2, 2), lambda m, x: (m(x)["y"] * x).sum())
    assert_same_gradients(wrapper, lambda: Unpacking(2, 2), lambda m, x: (m(plain(x=x)) * x).sum())


@wrappers
@pytest.mark.parametrize("lazy", [False, True])
def test_a_module_that_overwrites_the_key_it_reads(wrapper, lazy):
    def make():
        return TensorDictModule(
            nn.Sequential(nn.Linear(2, 2), nn.Tanh()), [("n", "h")], [("n", "h")]
        )

    def loss_of(module, x):
        batch = TensorDict({"n": {"h": x}}, [3])
        batch = lazy_stack(batch.unbind(0)) if lazy else batch
        assert module(module(batch)) is batch
        return batch["n", "h"].square().sum()

    assert_same_gradients(wrapper, make, loss_of)


def test_reentry_keeps_no_output_alive():
    module, batch = TensorDictModule(nn.Linear(2, 2), ["x"], ["y"]), plain(x=torch.ones(3, 2))
    batch["x"].requires_grad_()
    gc.disable()
    try:
        output = weakref.ref(checkpoint(module, batch, use_reentrant=True)["y"])
        del batch
        assert output() is None
    finally:
        gc.enable()
