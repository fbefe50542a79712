"""`set_skip_existing`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import tensordict.nn
import torch
from support import refused

import typedtd.nn
from typedtd import TensorDict
from typedtd.nn import (
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
    set_skip_existing,
    skip_existing,
)


def stage(source, target, lib=typedtd.nn):
    return lib.TensorDictModule(torch.neg, [source], [target])


@pytest.mark.parametrize("mode", [True, False, ["b"], ["c"]], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        lambda n: stage("a", "b", n),
        lambda n: stage("b", "b", n),
        lambda n: n.TensorDictSequential(stage("a", "b", n), stage("b", "c", n)),
        lambda n: n.ProbabilisticTensorDictModule({"param": "a"}, ["b"]),
    ],
)
def test_against_tensordict(make, mode):
    found = []
    for lib in (typedtd, tensordict):
        with lib.nn.set_skip_existing(mode):
            assert lib.nn.skip_existing() == mode
            found.append(make(lib.nn)(lib.TensorDict(a=1.0, b=5.0)).to_dict())
    assert found[0] == found[1] and skip_existing() is False


def test_no_write_is_lost():
    record, seen = TensorDict(a=1, b=5), []
    with set_skip_existing():
        assert stage("a", "b")(record, tensordict_out=TensorDict()).to_dict() == {"b": 5}
        TensorDictSequential(stage("a", "b"), lambda r: r.set("c", r["b"]))(record)
        TensorDictModule(seen.append, ["a"], [])(record)
    assert record["c"] == 5 and seen == [1]


@pytest.mark.parametrize(("mode", "alone", "within"), [(True, 5, 5), (None, 0, 5), (False, 0, 0)])
def test_as_a_decorator(mode, alone, within):
    class Zero(TensorDictModuleBase):
        in_keys, written = [], ["b"]

        @set_skip_existing(mode, out_key_attr="written")
        def forward(self, tensordict):
            return tensordict.set("b", 0)

    assert Zero()(tensordict=TensorDict(b=5))["b"] == alone
    with set_skip_existing():
        assert Zero()(TensorDict(b=5))["b"] == within


def test_none_is_for_decorators():
    with refused("decorator", error=RuntimeError), set_skip_existing(None):
        pass


def test_a_thread_follows_its_own_block():
    def own():
        with set_skip_existing(False):
            return skip_existing()

    with ThreadPoolExecutor(1) as pool:
        with set_skip_existing():
            assert [pool.submit(f).result() for f in (skip_existing, own)] == [True, False]
        with set_skip_existing(thread_local=True):
            assert skip_existing() and not pool.submit(skip_existing).result()


def test_compiled_code_agrees():
    module = stage("a", "b")

    def inside(record):
        with set_skip_existing():
            return module(record)

    torch.compiler.reset()
    plain, skipping = (torch.compile(f, fullgraph=True, backend="eager") for f in (module, inside))
    assert plain(TensorDict(a=1, b=5))["b"] == -1
    with set_skip_existing():
        assert plain(TensorDict(a=1, b=5))["b"] == 5
    assert skipping(TensorDict(a=1, b=5))["b"] == 5 and plain(TensorDict(a=1, b=5))["b"] == -1
