"""Models that take and return records train as they do with dicts, on two real gloo ranks."""

import copy
import dataclasses
import pickle
from typing import Annotated

import pytest
import torch
from annotated_types import Ge
from ranks import Ranks, on_ranks
from support import BUILDERS, Inner, Mixed, assert_rows, ids_of, mixed, refused
from torch import Tensor, nn

from typedtd import NonTensor, TensorDict, TypedTensorDict, field, lazy_stack
from typedtd.nn import TensorDictModule, TensorDictSequential

pytestmark = pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    yield (ranks := Ranks(2, tmp_path_factory.mktemp("ranks")))
    ranks.stop()


def sharded(net, blocks=(), **policy):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    options = {"mesh": init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(**policy)}
    for module in (*blocks, net):
        fully_shard(module, **options)
    return net


class Hidden(TypedTensorDict):
    h: Annotated[Tensor, torch.float32, "2"]
    inner: Inner
    count: Annotated[Tensor, torch.int64, ""]
    note: NonTensor[str]
    tag: str = "shared"


def rows(rank):
    x = torch.linspace(-1, 1, 12).view(3, 4) + rank
    entries = {"h": x[:, :2].clone(), "inner": {"x": x[:, 2:].clone()}}
    return entries | {"count": torch.arange(3), "note": ["a", "b", "c"]}


FORMS = {
    "plain": lambda entries: TensorDict(entries, [3]),
    "typed": lambda entries: Hidden(**entries, batch_size=[3]),
    "packed": lambda entries: FORMS["typed"](entries).consolidate(layout="rows"),
    "lazy": lambda entries: lazy_stack(FORMS["typed"](entries).unbind(0)),
}
forms = pytest.mark.parametrize("form", FORMS)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, batch):
        assert batch["count"].dtype is torch.int64 and batch["note"][1] == "b"
        h = self.layer(batch["h"] * batch["inner"]["x"].to(batch["h"].dtype)).tanh()
        assert batch["inner"]["x"].dtype is h.dtype
        return batch | {"h": h} if isinstance(batch, dict) else batch.replace(h=h)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([Block(), Block(), Block()])
        self.scale = nn.Parameter(torch.ones(2))

    def forward(self, nest):
        first, second, third = self.blocks
        [batch] = nest["batches"]
        batch = third(batch=second(first(batch)))
        h = batch["h"] * self.scale
        return {"out": (batch | {"h": h} if isinstance(batch, dict) else batch.replace(h=h), 1)}


def trained(net, batch):
    """The outputs and gradients of some steps."""
    optimizer, seen = torch.optim.SGD(net.parameters(), 0.5), []
    for _ in range(2):
        optimizer.zero_grad()
        out, _ = net({"batches": [batch]})["out"]
        out["h"].square().sum().backward()
        grads = [p.grad for p in net.parameters() if p.requires_grad]
        assert all([grad is not None for grad in grads])
        seen.append([out["h"].detach(), [getattr(g, "full_tensor", g.clone)() for g in grads]])
        optimizer.step()
    return seen


def assert_trains_alike(make, form, rank):
    ours, theirs = trained(make(), FORMS[form](rows(rank))), trained(make(), rows(rank))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


POLICIES = {
    "none": {},
    "bfloat16": {"param_dtype": torch.bfloat16},
    "and back": {"param_dtype": torch.bfloat16, "output_dtype": torch.float32},
}


@forms
@pytest.mark.parametrize(
    ("policy", "blocks"),
    [("none", 0), ("none", 3), ("bfloat16", 0), ("bfloat16", 3), ("and back", 0)],
)
@on_ranks
def test_fully_shard(rank, form, policy, blocks):
    def make():
        return sharded(net := Net(), net.blocks[:blocks], **POLICIES[policy])

    assert_trains_alike(make, form, rank)


@on_ranks
def test_blocks_that_are_sharded_together_or_recomputed(rank):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def together():
        return sharded(net := Net(), [list(net.blocks[:2])], param_dtype=torch.bfloat16)

    def recomputed():
        net = Net()
        net.blocks = nn.ModuleList(map(checkpoint_wrapper, net.blocks))
        return sharded(net, net.blocks, param_dtype=torch.bfloat16)

    for make in (together, recomputed):
        assert_trains_alike(make, "typed", rank)


@on_ranks
def test_a_block_is_resharded_after_its_own_backward_pass(rank):
    from torch.distributed.tensor import DTensor

    net, seen = Net(), []
    sharded(net, net.blocks)

    def watch(block, args, out):
        last = net.blocks[2].layer
        out["h"].register_hook(lambda _: seen.append(isinstance(last.weight, DTensor)))

    net.blocks[0].register_forward_hook(watch)
    trained(net, FORMS["typed"](rows(rank)))
    assert seen == [True, True]


@dataclasses.dataclass(frozen=True)
class Result:
    batch: object


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))

    def forward(self, batch):
        self.seen = batch
        return batch.select("turned", "note") * self.scale.sum()


@pytest.mark.parametrize("storage", BUILDERS)
@on_ranks
def test_every_kind_of_field_is_cast_or_kept(rank, storage):
    net = sharded(Scaling(), param_dtype=torch.float64, output_dtype=torch.float32)
    out = net(batch := BUILDERS[storage](ids_of(3, start=rank)))
    assert_rows(batch, ids_of(3, start=rank))
    seen = net.seen.validate()
    assert isinstance(seen, Mixed) == isinstance(batch, Mixed)
    for key in ("wide", ("inner", "x"), ("crowd", "x"), "turned", "table"):
        assert seen[key].dtype is torch.float64
    assert seen["tokens"].dtype is torch.int64 and seen["tag"] == "shared"
    assert out["turned"].dtype is torch.float32 and out["note"][0] == f"row {rank}"
    out["turned"].values().square().sum().backward()
    expected = sum([mixed(ids_of(3, start=at)).turned.values().square().sum() for at in (0, 1)])
    assert net.scale.grad.full_tensor().tolist() == [2 * expected] * 2


class Rich(TypedTensorDict, frozen=True):
    x: Annotated[Tensor, torch.float32, "2", Ge(0)] = field(key="the x")
    inner: Inner | None = None

    def doubled(self):
        return 2 * self.x


@on_ranks
def test_a_class_that_declares_float32(rank):
    class Model(nn.Linear):
        def forward(self, batch):
            self.seen = batch
            return batch.replace(x=super().forward(batch.doubled()).abs())

    batch = Rich(x=torch.ones(3, 2), inner=Inner.zeros([3]))
    model = sharded(Model(2, 2), param_dtype=torch.bfloat16, output_dtype=torch.float32)
    out = model(batch).validate()
    assert (type(out), type(out.inner), out.x.dtype) == (Rich, Inner, torch.float32)
    seen = model.seen.validate()
    assert type(seen).__name__ == "Rich[Floating]" and isinstance(seen, Rich)
    assert seen["the x"].dtype is seen.inner.x.dtype is torch.bfloat16
    assert batch.x.dtype is torch.float32
    with refused("expected values >= 0"):
        seen.replace(x=-seen.x).validate()
    with refused("expected float32"):
        batch.replace(x=seen.x)
    assert type(copy.deepcopy(seen)) is type(seen)
    assert pickle.loads(data := pickle.dumps(seen.inner)).x.dtype is torch.bfloat16
    assert b"typedtd._" not in data


@on_ranks
def test_a_record_that_needs_no_change_is_passed_as_it_is(rank):
    net, batch = sharded(Scaling()), mixed(ids_of(2))
    net(batch)
    assert net.seen is batch


@on_ranks
def test_a_record_in_a_dataclass(rank):
    class Model(nn.Linear):
        def forward(self, x):
            return Result(TensorDict(y=super().forward(x)))

    model = sharded(Model(2, 2), output_dtype=torch.float64)
    y = model(torch.ones(2)).batch["y"]
    assert y.dtype is torch.float64
    y.sum().backward()
    assert model.bias.grad.full_tensor().all()


@on_ranks
def test_modules_that_write_into_their_input(rank):
    def make():
        torch.manual_seed(0)
        steps = [TensorDictModule(nn.Linear(2, 2), [a], [b]) for a, b in ("hy", "yz", "zz")]
        return TensorDictSequential(*steps)

    net, other = make(), make()
    sharded(net, [m for m in net.modules() if type(m) is TensorDictModule])
    net(TensorDict(rows(rank), [3]))["z"].sum().backward()
    bare = nn.Sequential(*[m for m in other.modules() if type(m) is nn.Linear])
    sharded(bare, bare)(rows(rank)["h"]).sum().backward()
    ours, expected = ([p.grad.full_tensor() for p in m.parameters()] for m in (net, bare))
    torch.testing.assert_close(ours, expected)


@forms
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@on_ranks
def test_writes_reach_the_callers_record(rank, form, dtype):
    class Writing(nn.Linear):
        def forward(self, batch):
            batch["h"] = super().forward(batch["h"]).tanh()
            batch["inner"] = batch["inner"] * batch["h"].sum()

    class Returning(nn.Linear):
        def forward(self, batch):
            h = super().forward(batch["h"]).tanh()
            return {"h": h, "x": batch["x"] * h.sum()}

    class Chain(nn.Sequential):
        def forward(self, batch):
            for block in self:
                batch = block(batch) if isinstance(batch, dict) else (block(batch), batch)[1]
            return batch if isinstance(batch, dict) else None

    seen = []
    for block in (Writing, Returning):
        torch.manual_seed(0)
        net = Chain(block(2, 2), block(2, 2))
        sharded(net, net, param_dtype=dtype)
        if block is Writing:
            net(batch := FORMS[form](rows(rank)))
            h, x = batch.validate()["h"], batch["inner", "x"]
            assert form == "plain" or h.dtype is x.dtype is torch.float32
        else:
            h, x = net({"h": rows(rank)["h"], "x": rows(rank)["inner"]["x"]}).values()
        (h.float() + x.float()).square().sum().backward()
        seen.append([p.grad.full_tensor() for p in net.parameters()])
    torch.testing.assert_close(*seen, **{"rtol": 0.05, "atol": 0.05} if dtype else {})


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@on_ranks
def test_the_first_fsdp(rank, dtype):
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    def make():
        return FullyShardedDataParallel(
            Net(),
            auto_wrap_policy=ModuleWrapPolicy([Block]),
            mixed_precision=MixedPrecision(dtype),
            device_id=torch.device("cpu"),
        )

    assert_trains_alike(make, "typed", rank)


@on_ranks
def test_replicate(rank):
    from torch.distributed._composable import replicate

    assert_trains_alike(lambda: replicate(Net(), find_unused_parameters=True), "typed", rank)


class Brief(TypedTensorDict):
    x: Annotated[Tensor, torch.bfloat16, ""]


class Richer(Inner):
    y: Annotated[Tensor, torch.float32, ""]


class Parent(TypedTensorDict):
    brief: Brief
    inner: Inner


class Chain(TypedTensorDict):
    x: Annotated[Tensor, torch.float32, ""]
    next: "Chain | None" = None


def test_a_cast_record_fits_its_class():
    def cast(record):
        return torch.distributed.utils._cast_forward_inputs(torch.bfloat16, record)[0][0].validate()

    parent = cast(Parent(brief=Brief.zeros([2]), inner=Richer.zeros([2])))
    assert isinstance(parent, Parent) and (parent + 1).inner.y.dtype is torch.bfloat16
    assert type(cast(Brief.zeros([2]))) is Brief
    chain = cast(Chain(x=torch.ones(2), next=Chain(x=torch.ones(2))))
    assert type(chain) is TensorDict and chain["next", "x"].dtype is torch.bfloat16


def test_ddp_casts_inputs():
    args, kwargs = torch.distributed.utils._cast_forward_inputs(
        torch.bfloat16, Inner.zeros([2]), k=[TensorDict(a=1.0, n=1)]
    )
    assert args[0].x.dtype is kwargs["k"][0]["a"].dtype is torch.bfloat16
    assert kwargs["k"][0]["n"].dtype is torch.int64
