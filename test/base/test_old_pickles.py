"""Old pickles name private modules and keep opening; new ones name none."""

import functools
import importlib
import inspect
import io
import operator
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import annotated_types
import pytest
import torch
from needs import with_float4
from support import Inner
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

import typedtd
from typedtd import TensorDict, TensorDictParams, TypedTensorDict, interop, rl
from typedtd import nn as tdnn
from typedtd._base.old_pickles import OLD_PATHS

GOLDEN = Path(__file__).with_name("golden")
PUBLIC = [importlib.import_module(f"typedtd{name}") for name in ["", ".nn", ".rl", ".interop"]]
PUBLIC += [typedtd.typing, typedtd.testing]


def steps():
    return TensorDict(a=torch.arange(8.0).view(4, 2), id=torch.zeros(4).long(), batch_size=[4])


def objects():
    """What version 0.1 saved as `golden/objects-1.pkl`."""

    class Seen(TypedTensorDict):
        x: Annotated[Tensor, torch.float32, "2", annotated_types.Ge(0)]
        note: typedtd.NonTensor[str]

    def filled(sampler):
        buffer = rl.ReplayBuffer(TensorDict, 4, sampler=sampler, seed=0)
        buffer.extend(steps())
        return buffer

    with pytest.raises(typedtd.ValidationError) as caught:
        Seen(x=1)
    made = interop.from_spec(interop.to_spec(Seen), name="Made")
    double = tdnn.TensorDictModule(functools.partial(torch.mul, other=2), ["a"], ["b"])
    buffer = filled(rl.PrioritizedSampler())
    return {
        "functions": [typedtd.collate, typedtd.stack, typedtd.from_module, rl.gae, interop.to_spec],
        "methods": [TensorDict.clone, TensorDict.from_dict, TypedTensorDict.validate],
        "classes": [TensorDict, TypedTensorDict["frozen"], typedtd.MetaData[int], typedtd.Rows],
        "markers": [typedtd.Floating, typedtd.Finite, typedtd.fill(2), typedtd.field(key="k")],
        "error": caught.value,
        "schema": typedtd.schema_of(Seen),
        "made": made(x=torch.ones(2), note="a"),
        "spec": tree_flatten(steps())[1],
        "lazy spec": tree_flatten(typedtd.lazy_stack([steps(), steps()]))[1],
        "extremes": steps().max(0),
        "sequence": tdnn.TensorDictSequential(double, TensorDict.clone),
        "ensemble": tdnn.EnsembleModule(tdnn.TensorDictModule(nn.Linear(2, 1), ["a"], ["b"]), 3),
        "extractor": tdnn.NormalParamExtractor("expln"),
        "delta": tdnn.Delta(torch.ones(2)),
        "slices": filled(rl.SliceSampler(2, trajectory_key="id", done_key=None)),
        "epochs": filled(rl.SamplerWithoutReplacement()),
        "info": buffer.sample(2, return_info=True)[1],
    }


def named_in(value):
    """The paths into typedtd that a pickle of a value holds."""
    paths = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            paths.add((module, name))
            return super().find_class(module, name)

    Noting(io.BytesIO(pickle.dumps(value))).load()
    return {path for path in paths if path[0].startswith("typedtd")}


@with_float4
def test_the_golden_objects_work():
    old, fresh = pickle.loads((GOLDEN / "objects-1.pkl").read_bytes()), objects()
    for name in ("functions", "methods", "classes", "schema"):
        assert old[name] == fresh[name]
    for name in ("markers", "error", "info"):
        assert repr(old[name]) == repr(fresh[name])
    typedtd.assert_close(old["extremes"].values, fresh["extremes"].values)
    typedtd.assert_close(old["extremes"].indices, fresh["extremes"].indices)
    assert type(old["made"]) is type(fresh["made"])
    typedtd.assert_close(tree_unflatten(tree_flatten(steps())[0], old["spec"]), steps())
    assert tree_unflatten(tree_flatten(steps())[0] * 2, old["lazy spec"]).batch_size == (2, 4)
    assert old["sequence"](steps())["b"].equal(steps()["a"] * 2)
    assert old["ensemble"](steps())["b"].shape == (3, 4, 1)
    assert old["extractor"](torch.zeros(2))[1] == 1
    for name in ("slices", "epochs"):
        typedtd.assert_close(old[name].sample(2), fresh[name].sample(2))


@pytest.mark.parametrize("first", ["pickle", "typedtd", "torch, typedtd"])
@with_float4
def test_they_open_in_a_new_process(first):
    gone = b"ctypedtd._formats.maps\nMemoryMappedTensor\n."
    code = f"import pickle, sys, {first}; pickle.loads({gone!r})"
    code += "; pickle.load(open(sys.argv[1], 'rb'))"
    subprocess.run([sys.executable, "-c", code, GOLDEN / "objects-1.pkl"], check=True)


def test_what_a_user_allows_is_allowed_under_its_old_path_and_nothing_else_is():
    """The file is `torch.save` of `steps().select("a").pack()[1]`."""
    with pytest.raises(pickle.UnpicklingError, match="PackLayout"):
        torch.load(GOLDEN / "layout-1.pt")
    with torch.serialization.safe_globals([typedtd.PackLayout]):
        assert torch.load(GOLDEN / "layout-1.pt").keys == ("a",)


def test_every_old_path_resolves():
    for module, names in OLD_PATHS.items():
        for name, path in names.items():
            found = pickle.loads(f"c{module}\n{name}\n.".encode())
            wanted = operator.attrgetter(path)(typedtd)
            assert found is wanted, f"{module}.{name}"


def test_other_private_paths_stay_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("typedtd._record.collect")
    assert not hasattr(importlib.import_module("typedtd._record.collection"), "collate")


def test_new_pickles_name_no_private_module(tmp_path):
    with Inner.writer(tmp_path) as writer:
        writer.append(Inner.zeros([2]))
    values = [objects(), Inner.open(tmp_path), TensorDictParams(steps()), steps().pack]
    values.append(torch.load(GOLDEN.parents[1] / "nn/golden/objects-1.pt", weights_only=False))
    for thing in [getattr(module, name) for module in PUBLIC for name in module.__all__]:
        if inspect.isclass(thing) or inspect.isfunction(thing):
            values.append(thing)
        if inspect.isclass(thing):
            methods = inspect.getmembers(thing, inspect.isfunction)
            # Other libraries add methods of their own to torch's `Module`.
            methods = [m for m in methods if str(m[1].__module__).startswith(("typedtd", "torch."))]
            values += [f for name, f in methods if name == f.__name__ and name[0] != "_"]
    assert {module for module, _ in named_in(values)} == {module.__name__ for module in PUBLIC}


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="it holds Python 3.11's bytecode")
def test_classes_that_version_0_1_stored_by_value():
    """cloudpickle does that to a class from a notebook, with its schema and its generated code."""
    step, pair = pickle.loads((GOLDEN / "by-value-1.pkl").read_bytes())
    assert torch.cat([step, step]).validate().note == ["a", "b", "a", "b"]
    assert type(pair)(a=torch.zeros(3), batch_size=[3]).a.tolist() == [0, 0, 0]
    with pytest.raises(typedtd.ValidationError, match="expected float32"):
        step.obs = step.obs.double()
    with pytest.raises(typedtd.ValidationError, match="tokens"):
        type(step)(obs=step.obs, note=step.note)
