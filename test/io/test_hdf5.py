"""HDF5 files: ours, h5py's and tensordict's."""

import dataclasses
import json
import signal
import sys
from pathlib import Path
from typing import Annotated

import h5py
import numpy as np
import pytest
import tensordict
import torch
from harm import in_a_fork, limit_files_to
from support import Inner, Mixed, assert_rows, ids_of, listed, mixed, refused
from torch import Tensor

from typedtd import FileFormatError, MetaData, NonTensor, Rows, TensorDict, TypedTensorDict, fill
from typedtd._api.table_functions import from_h5
from typedtd._base.dtypes import BY_NAME
from typedtd._io.formats.hdf5.spilling import Spilling

GOLDEN = Path(__file__).parent / "golden" / "record-v1.h5"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "record.h5"


@pytest.mark.parametrize("batch", [(), (4,), (2, 3)])
def test_round_trip(build, batch, path):
    ids = ids_of(*batch)
    build(ids).to_h5(path, compression="gzip")
    assert_rows(Mixed.from_h5(path), ids)
    assert_rows(from_h5(path), ids)


def test_no_rows_and_a_ragged_batch(path):
    runs = TensorDict(a=[torch.ones(3), torch.ones(1)], batch_size=[2, -1], names=["run", "t"])
    for record in (mixed(ids_of(2))[:0], runs):
        record.to_h5(path, compression="gzip")
        loaded = from_h5(path)
        assert (loaded.batch_size, loaded.names) == (record.batch_size, record.names)
        assert listed(loaded.to_dict()) == listed(record.to_dict())


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_and_odd_keys(path):
    bits = torch.randint(2, (2, 16), dtype=torch.uint8)
    tensors = {name: bits.view(dtype) for name, dtype in BY_NAME.items() if name[0] != "q"}
    tensors |= dict.fromkeys(["", "%", ".", "..", "a/b", "a%2Fb", "\0", "é" * 300], bits)
    TensorDict(tensors).to_h5(path)
    loaded = from_h5(path)
    assert list(loaded.keys()) == list(tensors)
    for key, tensor in tensors.items():
        assert loaded[key].dtype is tensor.dtype
        assert torch.equal(loaded[key].view(torch.uint8), bits)


@dataclasses.dataclass
class Env:
    frame: tuple[int, int]


class Stored(TypedTensorDict):
    half_: Annotated[Tensor, torch.bfloat16, ""]
    tokens: Annotated[Tensor, torch.int64, "~length"]
    inner: Inner
    note: NonTensor[str]
    blob: NonTensor[bytes | None]
    env: MetaData[Env]
    unset: Annotated[Tensor, torch.float32, ""] | None = fill(1.0)


def stored():
    return Stored(
        half_=torch.tensor([1.5, -2], dtype=torch.bfloat16),
        tokens=[torch.arange(2), torch.arange(0)],
        inner=Inner(x=torch.eye(2)),
        note=["é", ""],
        blob=[b"\0", None],
        env=Env((84, 84)),
        unset=None,
        names=["row"],
    )


def test_the_golden_file_loads(path):
    stored().to_h5(path)
    for file in (GOLDEN, path):
        loaded = Stored.from_h5(file)
        assert listed(loaded.to_dict()) == listed(stored().to_dict()) and loaded.names == ["row"]
        assert from_h5(file)["env"] == {"frame": (84, 84)}


def test_h5py_and_tensordict_read_ours(path):
    mixed(ids_of(2)).to_h5(path)
    with h5py.File(path) as file:
        assert file["inner/x"][1].tolist() == [1, -1]
        assert file["note"].asstr()[:].tolist() == ["row 0", "row 1"]
    assert tensordict.from_h5(path)["id"].tolist() == [0, 1]


def test_we_read_tensordicts(path):
    values = {"a": torch.ones(2, 3), "n": {"s": "x", "r": tensordict.NonTensorStack("x", "y")}}
    tensordict.TensorDict(values, [2], names=["row"]).to_h5(path)
    loaded = from_h5(path)
    assert loaded.names == ["row"] and loaded["n"].to_dict() == {"r": ["x", "y"], "s": "x"}
    assert from_h5(path, batch_size=[])["n"].batch_size == ()


class Demo(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "3"]
    tokens: Annotated[Tensor, torch.int32, "~length"]
    name: NonTensor[str]
    table: TensorDict
    seed: MetaData[int]


def test_we_read_h5pys(path):
    with h5py.File(path, "w") as file:
        demo = file.create_group("data/demo")
        file["raw"] = np.ones((2, 3), ">f4")
        demo["obs"] = h5py.SoftLink("/raw")
        demo["obs"].attrs["unit"] = np.bytes_("m")
        demo["name"] = np.array([b"a", b"bc"])
        demo["table"] = np.array([(1, b"x"), (2, b"y")], [("n", "i2"), ("s", "S1")])
        demo.create_dataset("tokens", (2,), h5py.vlen_dtype("i4"))[1] = [1, 2]
        demo.attrs["seed"] = 7
    for record in (
        Demo.from_h5(path, group="data/demo"),
        from_h5(path, batch_dims=1)["data"]["demo"],
    ):
        assert record.batch_size == (2,) and record["obs"].sum() == 6
        assert (record["seed"], record["obs@unit"], record["name"]) == (7, "m", ["a", "bc"])
        assert [row.tolist() for row in record["tokens"].unbind()] == [[], [1, 2]]
        assert record["table", "n"].dtype is torch.int16 and record["table", "s"] == ["x", "y"]
    assert from_h5(path).batch_size == ()
    with refused("a shape that starts with [5]"):
        from_h5(path, batch_size=[5])


def test_a_class_converts_and_drops_nothing(path):
    with h5py.File(path, "w") as file:
        file["x"], file["y"] = np.ones((3, 2)), np.ones(3)
    with refused("record.h5 as Inner", "expected float32, found float64", "y: expected a field"):
        Inner.from_h5(path)


def test_a_failed_write_keeps_the_old_file(path):
    stored().to_h5(path)
    before = path.read_bytes()
    with refused("a: expected a value that can be stored"):
        TensorDict(a=object()).to_h5(path)
    with pytest.raises(ValueError, match="nonsense"):
        stored().to_h5(path, compression="nonsense")
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def note(item, **members):
    item.attrs["typedtd"] = json.dumps(json.loads(item.attrs["typedtd"]) | members)


DAMAGE = {
    "format version is 2": lambda f: f.attrs.create("typedtd.version", 2),
    "/inner: its attribute typedtd is not JSON": lambda f: f["inner"].attrs.create("typedtd", "{"),
    "/tokens: its offsets": lambda f: f["tokens/offsets"].write_direct(np.array([0, 9, 2])),
    "/half_: it does not hold the bits": lambda f: note(f["half_"], dtype="float64"),
    "/note: a value is not JSON": lambda f: note(f["note"], encoding="json"),
    "names": lambda f: note(f, names=["a", "b"]),
    "second link": lambda f: f.update({"inner/loop": f}),
    "another file": lambda f: f.update({"out": h5py.ExternalLink(str(GOLDEN), "/")}),
    "to no data": lambda f: f.update({"loop": h5py.SoftLink("/loop")}),
    "other files": lambda f: f.create_dataset("out", (2,), "u1", external=[(str(GOLDEN), 0, 2)]),
    "neither text nor": lambda f: f.update({"opaque": np.void(b"pickle")}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(cause, path):
    stored().to_h5(path)
    with h5py.File(path, "r+") as file:
        DAMAGE[cause](file)
    with refused(str(path), cause, error=FileFormatError):
        from_h5(path)


def test_files_that_are_missing_or_cut(path):
    with pytest.raises(FileNotFoundError):
        from_h5(path)
    for size in (0, 5, 1000, -1):
        path.write_bytes(GOLDEN.read_bytes()[:size])
        with refused(str(path), error=FileFormatError):
            from_h5(path)


@pytest.mark.parametrize("module", ["h5py", "pandas", "streaming"])
def test_a_missing_library_is_named(module, path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    record = Inner(x=torch.ones(1, 2))
    with pytest.raises(ImportError, match=rf"pip install \S*{module}"):
        record.to_h5(path), record.to_pandas(), record.to_mds(out=path.parent / "mds")


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and limits")
@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"fletcher32": False}])
def test_a_full_disk(path, options):
    def fill_up():
        for limit in range(0, size, size // 12):
            limit_files_to(limit)
            with refused("File too large", error=OSError):
                record.to_h5(path, **options)

    record = TensorDict(x=torch.rand(200, 50), rest=mixed(ids_of(200)), batch_size=[200])
    record.to_h5(path, **options)
    size = len(before := path.read_bytes())
    assert in_a_fork(fill_up) == 0
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and limits")
def test_a_full_disk_under_more_text_than_hdf5_caches(path):
    def fill_up():
        limit_files_to(1000)
        with refused("File too large", error=OSError):
            TensorDict(text=Rows(["abc" * 90] * 30_000), batch_size=[30_000]).to_h5(path)

    assert (in_a_fork(fill_up), list(path.parent.iterdir())) == (0, [])


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")
def test_an_interrupt_in_the_middle_of_a_write(path, monkeypatch):
    def interrupting(disk, data):
        if len(data) > 1000 and not calls:
            calls.append(signal.raise_signal(signal.SIGINT))
        return write(disk, data)

    def save():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            TensorDict(x=torch.rand(400, 200)).to_h5(path)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    calls, write = [], Spilling.write
    monkeypatch.setattr(Spilling, "write", interrupting)
    assert (in_a_fork(save), list(path.parent.iterdir())) == (0, [])


def test_an_array_that_is_written_in_parts(path, monkeypatch):
    monkeypatch.setattr("typedtd._io.formats.hdf5.backend._SLAB", 20)
    mixed(ids_of(9, 2)).to_h5(path, fletcher32=False)
    assert_rows(Mixed.from_h5(path), ids_of(9, 2))
