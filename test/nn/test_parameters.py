"""Parameters as records."""

import copy
import pickle
import subprocess
import sys
from typing import Annotated

import pytest
import tensordict
import torch
from support import ROOT, refused
from torch import Tensor, nn

import typedtd
from typedtd import LockedError, TensorDict, TensorDictParams, TypedTensorDict
from typedtd.nn import EnsembleModule, TensorDictModule, functional_vmap


def network():
    return nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.BatchNorm1d(3)).eval()


def identities(module):
    return {name: id(t) for name, t in module.state_dict(keep_vars=True).items()}


@pytest.mark.parametrize(
    "call",
    [
        lambda lib, nets: lib.TensorDict.from_module(nets[0]),
        lambda lib, nets: lib.from_module(nets[0]),
        lambda lib, nets: lib.from_module(nets[0], use_state_dict=True),
        lambda lib, nets: lib.TensorDict.from_module(nets[0], filter_empty=False),
        lambda lib, nets: lib.from_modules(*nets),
        lambda lib, nets: lib.from_modules(*nets, lazy_stack=True, lock=False),
    ],
)
def test_against_tensordict(call):
    nets = network(), network()
    ours, theirs = call(typedtd, nets), call(tensordict, nets)
    assert (ours.batch_size, ours.is_locked) == (theirs.batch_size, theirs.is_locked)
    torch.testing.assert_close(ours.to_dict(), theirs.to_dict())
    for key, tensor in ours.items(True, True):
        assert (type(tensor), tensor.requires_grad) == (
            type(theirs[key]),
            theirs[key].requires_grad,
        )


@pytest.mark.parametrize("use_state_dict", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_with_gives_the_module_its_own_back(inplace, use_state_dict):
    net, other, x = network(), network(), torch.randn(4, 2)
    before, expected = identities(net), net(x)
    params = TensorDict.from_module(other).data
    with (
        pytest.raises(ZeroDivisionError),
        params.to_module(net, inplace=inplace, use_state_dict=use_state_dict),
    ):
        assert net(x).equal(other(x))
        assert (identities(net) == before) == inplace
        assert isinstance(net[0].weight, nn.Parameter) and net[0].weight.requires_grad
        raise ZeroDivisionError
    assert identities(net) == before and net(x).equal(expected)


def test_gradients_reach_the_record():
    net, x = nn.Linear(2, 1), torch.ones(2)

    def loss(params):
        with params.to_module(net):
            return net(x).sum()

    assert torch.func.grad(loss)(TensorDict.from_module(net).data)["weight"].tolist() == [[1, 1]]
    loss(TensorDict.from_module(net) * 2).backward()
    assert net.weight.grad.tolist() == [[2, 2]]


def test_a_refused_swap_changes_nothing():
    net = network()
    before, params = identities(net), TensorDict.from_module(network())
    with refused("0.wieght", "Did you mean 'weight'", "9: expected a submodule"):
        params.copy().update({("0", "wieght"): 1.0, "9": {"bias": 1.0}}).to_module(net)
    with refused("2.bias", "shape [3]"):
        params.copy().set(("2", "bias"), torch.ones(4)).to_module(net)
    with refused("unflatten_keys"):
        params.flatten_keys().to_module(net)
    assert identities(net) == before
    with refused("nn.Module", error=TypeError):
        TensorDict.from_module(torch.relu)
    with refused("weight"):
        TensorDict.from_modules(nn.Linear(1, 1), nn.Linear(2, 1))


def test_tied_weights_stay_tied():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[1].weight = net[0].weight
    stacked = TensorDict.from_modules(net, copy.deepcopy(net))
    assert stacked["0", "weight"] is stacked["1", "weight"]
    shared = torch.ones(2, 2)
    TensorDict({("0", "weight"): shared, ("1", "weight"): shared}).to_module(net)
    assert net[0].weight is net[1].weight


def test_a_typed_class_checks_a_module():
    class Weights(TypedTensorDict):
        weight: Annotated[Tensor, torch.float32, "out 2"]
        bias: Annotated[Tensor, torch.float32, "out"]

    net = nn.Linear(2, 3)
    assert Weights.from_module(net).weight is net.weight
    assert Weights.from_modules(net, net, expand_identical=True).bias.stride() == (0, 1)
    with refused("weight"):
        Weights.from_module(nn.Linear(5, 3))


@pytest.mark.parametrize("options", [{}, {"as_module": True}, {"lazy_stack": True}], ids=str)
def test_an_ensemble_through_vmap(options):
    nets, x = [network() for _ in range(3)], torch.randn(4, 2)
    params, before = typedtd.from_modules(*nets, **options), identities(nets[0])

    def run(own):
        with own.to_module(nets[0]):
            return nets[0](x)

    result = torch.vmap(run)(params)
    torch.testing.assert_close(result, torch.stack([net(x) for net in nets]))
    result.sum().backward()
    assert identities(nets[0]) == before
    assert (nets[1][0].weight.grad is not None) == ("lazy_stack" in options)
    assert params.grad["0", "weight"].shape == (3, 3, 2)


@pytest.mark.parametrize("expand_input", [True, False])
def test_the_ensemble_module(expand_input):
    ensemble = EnsembleModule(TensorDictModule(nn.Linear(2, 1), "x", "y"), 3, expand_input)
    record = TensorDict(x=torch.randn(3, 2), batch_size=[3])
    weight, bias = (ensemble.params_td["module", name] for name in ("weight", "bias"))
    everything = record["x"] @ weight.mT + bias[:, None]
    expected = everything if expand_input else everything.diagonal().T
    torch.testing.assert_close(ensemble(record)["y"], expected)
    assert not weight[0].equal(weight[1]) and "y" not in record
    assert ensemble.select_out_keys("y")(record).batch_size == expected.shape[:-1]


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        nested = {"b": torch.ones(2), "count": torch.zeros(2, dtype=torch.int64)}
        self.params = TensorDictParams(TensorDict({"a": torch.ones(2), "n": nested}, [2]))


def test_params_belong_to_their_parent():
    holder = Holder()
    params = holder.params
    assert list(holder.state_dict()) == ["params.a", "params.n.b", "params.n.count"]
    assert [name for name, _ in holder.named_buffers()] == ["params.n.count"]
    (params["a"] * params["n", "b"]).sum().backward()
    torch.optim.SGD(holder.parameters(), 1).step()
    assert not params["n", "b"].any()
    assert holder.double().params["a"].dtype is torch.float64
    holder.load_state_dict(state := Holder().state_dict(), assign=True)
    assert params["n", "count"].data_ptr() == state["params.n.count"].data_ptr()
    assert holder.apply(lambda _: None) is holder and "count" in repr(holder)
    assert holder.to("meta").params["n", "count"].is_meta


def test_params_are_a_record():
    params = Holder().params
    params["m", "c"] = torch.zeros(2)
    del params["a"]
    assert [name for name, _ in params.named_parameters()] == ["n.b", "m.c"]
    for derived in (params.data, params.detach(), params[0], params * 2, params.apply(torch.neg)):
        assert type(derived) is type(derived["n"]) is TensorDict
    assert torch.stack([params, params]).batch_size == (2, 2)
    params.data["m"].add_(3)
    assert params["m", "c"].tolist() == [3, 3]
    params.batch_size = []
    assert len(list(params.parameters())) == 2
    ragged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    with refused("note", "a dense tensor", "without dots", unchanged=params):
        params.update({"ok": torch.ones(2), "note": ragged, "a.b": torch.ones(2)})
    with refused("locked", error=LockedError):
        params.lock_()["n", "b"] = torch.ones(2)
    assert not list(TensorDictParams(a=torch.ones(1), no_convert=True).parameters())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_params_are_copied_with_their_parent(duplicate):
    holder = Holder()
    holder.params.lock_()
    other = duplicate(holder)
    other.params.data.zero_()
    assert not any(p.any() for p in other.parameters()) and holder.params["a"].all()
    assert other.params.is_locked and other.params["n"].batch_size == (2,)


def test_the_package_loads_on_first_need():
    code = (
        "import sys, torch, typedtd; assert 'typedtd.nn' not in sys.modules; "
        "params = typedtd.TensorDict.from_module(torch.nn.Linear(1, 1), as_module=True); "
        "print(type(params) is typedtd.TensorDictParams)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "True\n"


@pytest.mark.parametrize("use_state_dict", [False, True])
@pytest.mark.parametrize("derive", [lambda p: p.data, lambda p: p.data.clone()])
def test_detached_copies_of_tied_weights_stay_tied(derive, use_state_dict):
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[1].weight = net[0].weight
    derive(TensorDict.from_module(net)).to_module(net, use_state_dict=use_state_dict)
    assert net[0].weight is net[1].weight
    params = TensorDict.from_module(net).data.clone()
    params["1", "weight"].add_(1)
    params.to_module(net, use_state_dict=use_state_dict)
    assert net[1].weight.equal(net[0].weight + 1)


def test_a_state_dict_leaves_its_source_alone():
    net, frozen = nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)
    with TensorDict.from_module(frozen).to_module(net, use_state_dict=True):
        assert net.weight is frozen.weight
    assert not frozen.weight.requires_grad and net.weight.requires_grad


def test_gradients_pass_through_the_hooks_of_a_state_dict():
    net, weight = nn.Linear(2, 1), torch.ones(1, 2, requires_grad=True)
    net.register_load_state_dict_pre_hook(lambda _, s, *rest: s.update(weight=s["weight"] * 3))
    before = identities(net)
    with TensorDict(weight=weight * 2).to_module(net, use_state_dict=True):
        net(torch.ones(2)).backward()
    assert weight.grad.tolist() == [[6, 6]] and identities(net) == before


def test_a_hook_that_raises_changes_nothing():
    net = network()
    net[2].register_load_state_dict_pre_hook(lambda *_: 1 / 0)
    before = identities(net)
    with pytest.raises(ZeroDivisionError):
        TensorDict.from_module(network()).to_module(net, use_state_dict=True)
    assert identities(net) == before


@pytest.mark.parametrize("use_state_dict", [False, True])
def test_layers_may_trade_values_in_place(use_state_dict):
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    params = TensorDict.from_module(net).data
    before, traded = params.clone(), TensorDict({"0": params["1"], "1": params["0"]})
    with traded.to_module(net, inplace=True, use_state_dict=use_state_dict):
        assert net[0].weight.equal(before["1", "weight"])
        assert net[1].weight.equal(before["0", "weight"])
    torch.testing.assert_close(params.to_dict(), before.to_dict())


def test_nested_blocks_unwind_after_an_error():
    net = network()
    before, params = identities(net), TensorDict.from_module(network())
    with (
        pytest.raises(ZeroDivisionError),
        (params * 2).to_module(net),
        params.to_module(net, use_state_dict=True),
        params.data.to_module(net),
    ):
        raise ZeroDivisionError
    assert identities(net) == before


def test_a_parents_apply_visits_modules():
    holder, seen = Holder(), []
    holder.apply(seen.append)
    assert list(map(id, seen)) == list(map(id, holder.modules()))[::-1]


def test_apply_does_not_depend_on_who_calls_it():
    class Traced(TensorDictParams):
        def apply(self, fn):
            return super().apply(fn)

    params, seen = Traced(w=torch.ones(2), inner={"b": torch.ones(2)}), []
    parent = nn.Sequential(nn.Sequential(params))
    parent.apply(seen.append)
    assert list(map(id, seen)) == list(map(id, parent.modules()))[::-1]
    parent.apply(lambda module: module is params and seen.append(module.apply(torch.neg)))
    assert seen[-1]["inner", "b"].tolist() == [-1, -1]


def test_an_update_keeps_a_tensor_tied():
    params, w = TensorDictParams(n={"old": torch.ones(2)}), torch.ones(2)
    params.update({"a": w, "b": w, "n": {"c": w}, ("m", "d"): w})
    assert params["a"] is params["b"] is params["n", "c"] is params["m", "d"]
    optimizer = torch.optim.SGD(params.lock_().parameters(), 1)
    (params["a"] + params["m", "d"]).sum().backward()
    optimizer.step()
    assert params["b"].tolist() == [-1, -1]
    params.zero_grad()
    assert params["b"].grad is None


def test_a_parent_resets_an_ensemble():
    ensemble = EnsembleModule(TensorDictModule(nn.Linear(2, 1), "x", "y"), 3)
    weight = ensemble.params_td["module", "weight"]
    before = weight.clone()
    typedtd.nn.TensorDictSequential(ensemble).reset_parameters_recursive()
    assert (weight != before).all()
    inner = EnsembleModule(ensemble, 2).params_td["params_td", "module", "weight"]
    assert inner.unique().numel() == inner.numel()


def test_the_copies_of_an_attention_layer_differ():
    module = TensorDictModule(nn.MultiheadAttention(2, 1), ["x"] * 3, ["y", "_"])
    params = EnsembleModule(module, 2).params_td["module"]
    assert not torch.equal(*params["in_proj_weight"]) and not params["out_proj", "bias"].any()


@pytest.mark.parametrize("make", [nn.Identity, lambda: nn.Linear(1, 1)])
def test_an_ensemble_refuses_what_it_cannot_initialise(make):
    net = make()
    net.gain = nn.Parameter(torch.randn(1))
    with refused("1 problem", "module.gain", "reset_parameters()"):
        EnsembleModule(TensorDictModule(net, "x", "y"), 2)
    net.gain.requires_grad_(False)
    EnsembleModule(TensorDictModule(net, "x", "y"), 2)


def test_an_ensemble_takes_constants_that_are_initialised():
    net = nn.Sequential(nn.LayerNorm(2), nn.Linear(2, 2), nn.Linear(2, 2))
    net[2].weight = net[1].weight
    params = EnsembleModule(TensorDictModule(net, "x", "y"), 2).params_td["module"]
    assert params["0", "weight"].eq(1).all() and not torch.equal(*params["2", "weight"])


def tied_layers():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[1].weight = net[0].weight
    return net


@pytest.mark.parametrize("use_state_dict", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_one_key_stands_for_all_that_are_tied(inplace, use_state_dict):
    net = tied_layers()
    before, params = identities(net), TensorDict({("1", "weight"): torch.ones(2, 2)})
    with params.to_module(net, inplace=inplace, use_state_dict=use_state_dict) as swap:
        assert net[0].weight is net[1].weight and net[0].weight.eq(1).all()
        assert list(swap.keys(True, True)) == [("1", "weight")]
    assert identities(net) == before and not net[0].weight.eq(1).any()


@pytest.mark.parametrize("use_state_dict", [False, True])
def test_one_tensor_cannot_take_two_values(use_state_dict):
    net = tied_layers()
    before = TensorDict.from_module(net).data.clone()
    params = before + 1
    params["1", "weight"].add_(1)
    with refused("1.weight: expected the values of 0.weight"):
        params.to_module(net, inplace=True, use_state_dict=use_state_dict)
    assert (TensorDict.from_module(net) == before).all()
    (before * torch.nan).to_module(net, inplace=True, use_state_dict=use_state_dict)
    assert net[1].weight.isnan().all()


def test_a_shared_layer_cannot_take_two_values():
    layer = nn.Linear(2, 2)
    with refused("1.weight: expected the values of 0.weight", "1.bias"):
        TensorDict.from_module(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))).to_module(
            nn.Sequential(layer, layer)
        )


def test_compiled_code_follows_ties():
    net, x = tied_layers(), torch.ones(2)

    def run(params):
        with params.to_module(net):
            return net(x)

    params = TensorDict({("0", "weight"): torch.zeros(2, 2)})
    assert torch.compile(run, fullgraph=True, backend="eager")(params).equal(net[1].bias)
    params["1", "weight"] = torch.ones(2, 2)
    write = torch.compile(lambda p: p.to_module(net, inplace=True), fullgraph=True, backend="eager")
    with refused("the values of 0.weight", error=RuntimeError):
        write(params)


@pytest.mark.parametrize("use_state_dict", [False, True])
def test_a_lazy_module_takes_parameters(use_state_dict):
    net, lazy, x = nn.Linear(2, 2), nn.LazyLinear(2), torch.ones(2)
    TensorDict.from_module(net).to_module(lazy, use_state_dict=use_state_dict)
    assert lazy.weight is net.weight and lazy.bias is net.bias
    assert lazy(x).shape == (2,)


def test_a_clone_has_parameters_of_its_own_with_the_same_ties():
    params = TensorDict.from_module(tied_layers().append(nn.BatchNorm1d(2)), as_module=True)
    for other in (params.clone(), params.to(torch.float64)):
        assert type(other) is TensorDictParams and other["0", "weight"] is other["1", "weight"]
        assert dict(other.named_parameters()).keys() == dict(params.named_parameters()).keys()
        assert other.zero_() is other and params["0", "weight"].any()
    assert params.copy()["0", "weight"] is params["0", "weight"]
    assert params.double()["0", "bias"].grad_fn and params["0", "bias"].dtype is torch.float32
    for parts in ([params, params.clone()], [params, params.data], [params.data, params]):
        assert torch.stack(parts)["0", "weight"].shape == (2, 2, 2)


def test_the_device_of_params_follows_their_parent():
    parent = nn.Sequential(TensorDictParams(w=torch.ones(1)).to("cpu"))
    assert pickle.loads(pickle.dumps(parent))[0].device.type == "cpu"
    assert parent.to("meta")[0].device.type == "meta"


@pytest.mark.parametrize(
    "write",
    [
        lambda p: p.zero_(),
        lambda p: p.fill_("w", 0),
        lambda p: p.set_("w", torch.zeros(1)),
        lambda p: p.copy_(p * 0),
        lambda p: p.update(p * 0, inplace=True),
        lambda p: p.apply_(lambda w: w * 0),
        lambda p: p.update_at_(p[0] * 0, 0),
    ],
)
def test_params_are_written_in_place(write):
    params = TensorDictParams(TensorDict(w=torch.ones(1), batch_size=[1]))
    weight = params["w"]
    assert write(params)["w"] is weight and weight == 0 and weight.is_leaf


def test_a_hook_sees_each_read_once():
    params = Holder().params
    params.register_get_post_hook(lambda own, tensor: tensor + (own is params))
    params.register_get_post_hook(lambda *_: None)
    for key, stored in params.data.items(True, True):
        reads = params[key], params.get(key), dict(params.items(True, True))[key]
        assert all(read.equal(stored + 1) for read in reads)
    assert all(parameter.eq(1).all() for parameter in params.parameters())


def test_a_buffer_stays_a_buffer():
    net, mean = nn.BatchNorm1d(2), nn.Parameter(torch.ones(2))
    with TensorDict(running_mean=mean).to_module(net):
        assert type(net.running_mean) is Tensor and "running_mean" in dict(net.named_buffers())
        net.running_mean.sum().backward()
    assert mean.grad.tolist() == [1, 1]


def test_an_expanded_parameter_is_trained_where_it_is():
    net = nn.Linear(1, 1)
    TensorDict.from_modules(net, net, expand_identical=True)["bias"].sum().backward()
    assert net.bias.grad == 2


def test_stacked_parameters_are_not_initialised_as_one():
    module = TensorDictModule(nn.Linear(1, 1), "x", "y")
    with refused("batch size []", error=RuntimeError):
        module.reset_parameters_recursive(TensorDict.from_modules(module, module))


@pytest.mark.parametrize("options", [{}, {"loop": True}, {"chunk_size": 2}], ids=str)
@pytest.mark.parametrize("batch", [(6,), (2, 3)])
def test_functional_vmap_against_tensordict(batch, options):
    nets, shared = [nn.Bilinear(2, 2, 1) for _ in range(6)], torch.randn(4, 2)
    inputs = {"args": (shared,), "kwargs": {"input2": torch.randn(4, *batch, 2)}}
    ours, theirs = (
        lib.nn.functional_vmap(
            nets[0],
            params=lib.from_modules(*nets).reshape(batch),
            in_dims={"input2": 1},
            **inputs,
            **options,
        )
        for lib in (typedtd, tensordict)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("loop", [False, True])
def test_functional_vmap_on_records(loop):
    nets = [TensorDictModule(nn.Linear(2, 1), "x", "y") for _ in range(4)]
    params, record = TensorDict.from_modules(*nets), TensorDict(x=torch.randn(3, 2), batch_size=[3])
    result = functional_vmap(nets[0], params=params.reshape(2, 2), args=(record,), loop=loop)
    assert result.batch_size == (2, 2, 3) and "y" not in record
    torch.testing.assert_close(result[1, 0]["y"], nets[2](record["x"]))
    with refused("x needs the sizes [4]", error=ValueError):
        functional_vmap(nets[0], params=params, kwargs={"x": record["x"]}, in_dims={"x": 0})


def mixed_params(value=1.0):
    entries = {"n": {"w": torch.full([2], value)}, "count": torch.tensor(3), "a": torch.ones(1)}
    return TensorDictParams(entries)


def test_params_keep_the_order_of_their_keys():
    params = mixed_params()
    params["b"] = torch.ones(1)
    params["count"] = torch.tensor(4)
    del params["a"]
    params["a"] = torch.ones(1)
    for each in (params, params.clone(), copy.deepcopy(params), params.data):
        assert list(each.keys()) == ["n", "count", "b", "a"]


@pytest.mark.parametrize("flatten", [True, False])
def test_params_load_their_state_dict(flatten):
    state, params = mixed_params(5.0).state_dict(flatten=flatten), mixed_params()
    assert ("n.w" if flatten else "n") in state
    weight = params["n", "w"]
    params.load_state_dict(state)
    assert params["n", "w"] is weight
    assert weight.tolist() == [5, 5]


def test_a_parent_loads_what_older_tensordicts_saved():
    parent = nn.ModuleDict({"p": mixed_params()})
    notes = {"p.__batch_size": torch.Size([]), "p.__device": None, "p.n.__device": None}
    state = {**mixed_params(5.0).state_dict(prefix="p."), **notes}
    parent.load_state_dict(state)
    assert parent["p"]["n", "w"].tolist() == [5, 5]
    assert notes.keys() <= state.keys()


def test_zero_grad_returns_the_params():
    params = mixed_params()
    params["a"].sum().backward()
    assert params.zero_grad()["a"].grad is None


def test_a_memo_is_refused():
    net = nn.Linear(1, 1)
    weight, other = net.weight, TensorDict.from_module(net).data.clone()
    with pytest.raises(RuntimeError, match="memo=None"):
        other.to_module(net, memo={})
    assert net.weight is weight
    other.to_module(net, memo=None)
    assert net.weight is not weight


def test_params_hold_values_that_are_no_tensors():
    params = TensorDictParams(scale=torch.ones(1), n={"kind": "normal"}, name="x")
    assert list(params.state_dict()) == ["scale"]
    copies = params.clone(), params.to(torch.float64), pickle.loads(pickle.dumps(params))
    params["name"] = "y"
    for each in copies:
        assert (each["name"], each["n", "kind"]) == ("x", "normal")
    assert {**params}["name"] == "y"
    params["name"] = torch.ones(1)
    assert list(params.keys()) == list(copies[0].keys())
    assert len(list(params.parameters())) == 2


def test_a_shared_submodule_gets_the_tensors_under_its_first_name():
    layer = nn.Linear(1, 1)
    net, weight = nn.Sequential(layer, nn.Sequential(layer)), layer.weight
    params = TensorDict.from_module(net).data.clone()
    with params.to_module(net, preserve_module_state=False):
        assert layer.weight is params["0", "weight"]
    assert layer.weight is weight
