"""The package's names, which are imported on first use."""

import ast
import dataclasses
import inspect
import operator
import subprocess
import sys
import typing
from pathlib import Path

import pytest
import torch
from support import Inner

import typedtd


def run(code, *arguments):
    subprocess.run([sys.executable, "-c", inspect.cleandoc(code), *arguments], check=True)


def test_checkers_and_programs_see_the_same_names():
    source = ast.parse(Path(typedtd.__file__).read_text())
    block = next(node for node in source.body if isinstance(node, ast.If))
    seen = {"__package__": "typedtd", "__name__": "typedtd"}
    exec(compile(ast.Module(block.body, []), "", "exec"), seen)
    seen = {name: value for name, value in seen.items() if not name.startswith("__")}
    exec("from typedtd import *", starred := {})
    assert starred.keys() - {"__builtins__"} == seen.keys()
    assert all([starred[name] is value for name, value in seen.items()])
    assert {*seen, "nn", "rl", "__version__"} <= set(dir(typedtd))


def test_every_row_of_the_table_resolves():
    for name in typedtd._HOMES:
        operator.attrgetter(name)(typedtd)
    assert not hasattr(typedtd, "Record")


def test_annotations_and_source_are_still_found():
    assert typing.get_type_hints(typedtd.PackLayout)["shapes"] == tuple[torch.Size, ...]
    assert typing.get_type_hints(typedtd.rl.SampleInfo)["index"] is torch.Tensor
    assert typing.get_type_hints(typedtd.nn.TensorDictModule)["in_keys"].__origin__ is list
    assert typing.get_type_hints(typedtd.rl.Advantages)["advantage"] is torch.Tensor
    assert typing.get_type_hints(typedtd.rl.gae)["value"]
    assert dataclasses.replace(typedtd.schema_of(Inner), name="Other").name == "Other"
    assert "def clone(" in inspect.getsource(typedtd.TensorDict.clone)


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["convert", "--help"]])
def test_help_does_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "typedtd", *arguments]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typedtd" in done.stdout and "argparse" in imported
    assert not {"torch", "numpy"} & imported


@pytest.mark.parametrize(
    "modules", ["torch, typedtd", "typedtd, torch", "typedtd.nn, torch", "typedtd._leaves, torch"]
)
def test_importing_is_enough_for_torch_to_know_records(modules, tmp_path):
    torch.save(typedtd.TensorDict(a=torch.ones(2), batch_size=[2]), tmp_path / "a.pt")
    code = f"""
        import sys, {modules}
        assert torch._functorch.apis.vmap_impl.__module__.startswith("typedtd")
        assert hasattr(torch.nn.parallel.scatter, "__wrapped__")
        record = torch.load(sys.argv[1], weights_only=True)
        assert torch.utils.data.default_collate([record] * 3).batch_size == (3, 2)
    """
    run(code, tmp_path / "a.pt")


def test_first_use_from_several_threads():
    run("""
        import importlib, operator, typedtd
        from concurrent.futures import ThreadPoolExecutor
        names = ["TensorDict", "TensorClass", "nn.Delta", "rl.gae", "Rows", "Checkpointed", "load"]
        with ThreadPoolExecutor(8) as pool:
            jobs = [pool.submit(importlib.import_module, "torch")]
            jobs += [pool.submit(operator.attrgetter(name), typedtd) for name in names]
        assert all([job.result() for job in jobs])
    """)


def test_first_use_inside_a_compiled_function():
    run("""
        import typedtd, torch

        @torch.compile(fullgraph=True, backend="eager")
        def doubled(x):
            record = typedtd.TensorDict(a=x * 2, batch_size=[2])
            return record if typedtd.is_tensor_collection(record) else None

        assert doubled(torch.ones(2))["a"].tolist() == [2, 2]
    """)
