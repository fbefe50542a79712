"""How typedtd wraps torch's functions: in any order of import, and where torch lacks one."""

import inspect
import subprocess
import sys
import textwrap
import types

import pytest
import torch
from support import ROOT

from typedtd._base.detours import detour
from typedtd._base.features import FEATURES


def run(*parts):
    code = "\n".join(map(textwrap.dedent, parts))
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True, cwd=ROOT, timeout=120)


TORCH = """
    import sys, tempfile, torch, torch.distributed as dist
    from torch.distributed.checkpoint import load, save
    from torch.distributed.fsdp import fully_shard
    folder = tempfile.TemporaryDirectory()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    class Net(torch.nn.Linear):
        def forward(self, x, make):
            return make(y=super().forward(x))

    net = fully_shard(Net(2, 2), mesh=dist.init_device_mesh("cpu", (1,)))
"""
TYPEDTD = """
    import sys
    was = set(sys.modules)
    from typedtd import MetaData, TensorDict
    late = {"torch.distributed.fsdp", "torch.distributed.checkpoint", "torch._dynamo"}
    assert not late & (set(sys.modules) - was)
"""


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize("imports", [(TORCH, TYPEDTD), (TYPEDTD, TORCH)], ids=["after", "before"])
def test_either_order_of_import(imports):
    check = """
        net(torch.ones(2), TensorDict)["y"].sum().backward()
        assert net.weight.grad is not None
        save({"k": TensorDict(m=MetaData(1))}, checkpoint_id=folder.name)
        load({"k": (own := TensorDict(m=MetaData(0)))}, checkpoint_id=folder.name)
        assert own["m"] == 1
        assert type(dist.fsdp.__loader__) is type(dist.__loader__)
    """
    run(*imports, check)


def test_a_feature_that_torch_has_changed_refuses_only_records():
    hide = """
        from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
        del FSDPState._pre_forward, dist.checkpoint._dedup_save_plans.dedup_save_plans
    """
    check = """
        net(torch.ones(2), dict)["y"].sum().backward()
        save({"k": torch.ones(1)}, checkpoint_id=folder.name)
        for call, name in [
            (lambda: net(torch.ones(2), TensorDict), "FSDPState._pre_forward"),
            (lambda: save({"k": TensorDict()}, checkpoint_id=folder.name), "dedup_save_plans"),
        ]:
            try:
                call()
            except NotImplementedError as error:
                assert name in str(error)
            else:
                sys.exit(f"{name} was not missed")
    """
    run(TORCH, hide, TYPEDTD, check)


def test_a_wrapped_function_keeps_its_identity_and_signature():
    def add(a, b=1, *, c=2):
        return a + b + c

    def closure():
        return add

    owner = types.SimpleNamespace(add=add, closure=closure)
    detour(owner, "add", lambda original, *args, **kwargs: -original(*args, **kwargs))
    detour(owner, "closure", lambda original: [original()])
    assert owner.add is add and add(a=1) == -4 and owner.closure() == [add]
    assert str(inspect.signature(add)) == "(a, b=1, *, c=2)"


def test_the_manual_lists_every_patch():
    manual = (ROOT / "docs" / "reference" / "torch-patches.md").read_text()
    for feature in FEATURES:
        for place in feature.places:
            assert f"`{place.partition(':')[2]}`" in manual


@pytest.mark.parametrize("make", ["dict", "record"])
def test_backward_hooks_say_that_they_cannot_run(make):
    from typedtd import TensorDict

    class Net(torch.nn.Linear):
        def forward(self, x):
            return (dict if make == "dict" else TensorDict)(y=super().forward(x))

    (net := Net(2, 2)).register_full_backward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="backward hooks"):
        net(torch.ones(2))
