"""Files of arrays that other programs wrote: `.npz`, plain safetensors and HDF5."""

import json
from typing import Annotated

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
from needs import with_float4
from support import Mixed, assert_rows, ids_of, mixed, refused
from torch import Tensor

import typedtd
from typedtd import FileFormatError, NonTensor, TypedTensorDict
from typedtd._cli import main

POINTS = np.array(
    [(2**60 + 1, (0.1, 0.2), "oak", (1,)), (2, (0.3, 0.4), "elm", (2,))],
    [("id", ">i8"), ("xy", "f8", 2), ("name", "U3"), ("inner", [("n", "u1")])],
)


def test_a_structured_array_gives_its_fields(tmp_path):
    np.savez(path := tmp_path / "a.npz", points=POINTS)
    points = typedtd.load(path)["points"]
    assert points.batch_size == (2,)
    assert points["id"].tolist() == [2**60 + 1, 2]
    assert points["xy"].tolist() == [[0.1, 0.2], [0.3, 0.4]]
    assert points["name"] == ["oak", "elm"]
    assert points["inner", "n"].dtype is torch.uint8


def test_nanoseconds_in_an_array_stay_times(tmp_path):
    times = np.array([1, 2], "datetime64[ns]")
    np.savez(path := tmp_path / "a.npz", at=times)
    assert repr(typedtd.load(path)["at"].tolist()) == repr(list(times))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("float4_e2m1fn_x2", marks=with_float4),
        *["float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz", "complex64", "uint64"],
    ],
)
def test_the_rare_dtypes_of_safetensors(tmp_path, name):
    bits = torch.arange(48, dtype=torch.uint8).view(3, 16)
    tensor = bits.view(getattr(torch, name))
    safetensors.torch.save_file({"w": tensor}, path := tmp_path / "a.safetensors")
    typedtd.load(path).save(again := tmp_path / "b.safetensors")
    for found in (typedtd.load(path)["w"], typedtd.load(again)["w"]):
        assert (found.dtype, found.shape) == (tensor.dtype, tensor.shape)
        assert found.view(torch.uint8).equal(bits)


@with_float4
def test_four_bit_numbers_that_torch_cannot_pair(tmp_path):
    header = json.dumps({"w": {"dtype": "F4", "shape": [2, 3], "data_offsets": [0, 3]}}).encode()
    (path := tmp_path / "a").write_bytes(len(header).to_bytes(8, "little") + header + bytes(3))
    with refused("even last size", error=FileFormatError):
        typedtd.load(path)


def test_a_named_datatype(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["point"] = np.dtype([("x", "f4"), ("n", "i2")])
        file["point"].attrs["unit"] = "m"
        file.create_dataset("points", (2,), file["point"])[...] = [(0.5, 1), (1.5, 2)]
    found = typedtd.from_h5(path)
    assert set(found.keys()) == {"points", "point@unit"}
    assert found["points", "n"].tolist() == [1, 2]


def test_save_and_load_take_hdf5(tmp_path):
    mixed(ids_of(2, 3)).save(path := tmp_path / "a.h5")
    assert h5py.is_hdf5(path)
    assert_rows(Mixed.load(path), ids_of(2, 3))
    assert typedtd.load(path).batch_size == (2, 3)


class Run(TypedTensorDict):
    obs: Annotated[Tensor, torch.float64, "3"]
    name: NonTensor[str]


def test_the_commands_take_hdf5(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with h5py.File("a.h5", "w") as file:
        file["obs"], file["name"], file.attrs["env"] = np.ones((2, 3)), ["a", "b"], "maze"
    assert Run.load("a.h5").name == ["a", "b"]
    assert main(["inspect", "a.h5"]) == 0
    assert "float64 [2, 3]" in capsys.readouterr().out
    assert main(["validate", f"{__name__}:Run", "a.h5"]) == 0
    assert main(["convert", "a.h5", "b.parquet"]) == main(["convert", "b.parquet", "c.hdf5"]) == 0
    found = typedtd.load("c.hdf5")
    assert (found["name"], found["obs"].dtype) == (["a", "b"], torch.float64)
