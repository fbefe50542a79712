"""tensordict's directories, against the real package both ways."""

import dataclasses
import json
import math
import os
import shutil
from multiprocessing.reduction import ForkingPickler
from typing import Annotated

import pytest
import tensordict
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Inner, ids_of, listed, mixed, refused
from torch import Tensor

import typedtd
from typedtd import (
    FileFormatError,
    MetaData,
    NonTensor,
    NonTensorData,
    TensorDict,
    TypedTensorDict,
    lazy_stack,
)
from typedtd._cli import main
from typedtd._io.formats import format_of
from typedtd._io.formats.tensordict_dirs import swap
from typedtd._io.formats.tensordict_dirs.names import DTYPES

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "save"


def write(record, path):
    record.save(path, format="tensordict")


def read(path, writable=False, **options):
    return typedtd.load(path, mode="r+" if writable else None, **options)


def is_tensordict_dir(path):
    return format_of(path).name == "tensordict"


def sample():
    return mixed(ids_of(4), names=["row"]).exclude("table")


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def edit(file, **members):
    file.write_text(json.dumps(json.loads(file.read_text()) | members))


@tensordict.tensorclass
class Theirs:
    x: Tensor
    label: str
    absent: Tensor | None = None


def test_we_read_theirs(path):
    rows = [torch.ones(2, 1), torch.zeros(2, 3)]
    members = [tensordict.TensorDict(v=torch.ones(n)) for n in (1, 2)]
    theirs = {
        "a/b c%é": torch.arange(2),
        "empty": torch.ones(2, 0),
        "deep": tensordict.TensorDict({"..": torch.ones(2, 3)}, [2, 3]),
        "rows": tensordict.NonTensorStack([1, 2], [3, 4]),
        "same": "text",
        "meta": tensordict.MetaData({"lr": math.inf}, batch_size=[2]),
        "ragged": torch.nested.nested_tensor(rows),
        "lazy": tensordict.lazy_stack(members),
        "class": Theirs(x=torch.ones(2), label="l", batch_size=[2]),
    }
    tensordict.TensorDict(theirs, [2], names=["row"]).save(path)
    before, record = contents(path), read(path)
    assert is_tensordict_dir(path) and contents(path) == before
    assert set(record.keys()) == set(theirs) and record.names == ["row"]
    assert record["a/b c%é"].tolist() == [0, 1] and record["empty"].shape == (2, 0)
    assert record["deep"].batch_size == (2, 3) and record["deep", ".."].sum() == 6
    assert record["rows"].shape == (2,) and record["rows"].tolist() == [[1, 2], [3, 4]]
    assert record["same"] == "text" and record.get("meta") == MetaData({"lr": math.inf})
    assert listed(record["ragged"]) == listed(rows)
    assert record["lazy"][1]["v"].tolist() == [1, 1]
    assert listed(record["class"].to_dict()) == listed({"x": torch.ones(2), "label": "l"})


def test_they_read_ours(path):
    record = sample()
    record["same"], record["odd"] = "text", NonTensorData([math.inf, 2**70, None])
    write(record, path)
    theirs = tensordict.load(path)
    assert theirs.batch_size == (4,) and theirs.names == ["row"]
    assert theirs["crowd"].batch_size == (4, 3)
    for key in ["id", "wide", ("crowd", "x"), "tokens", "turned", "tag", "same", "odd"]:
        value = list(theirs[key].unbind(0)) if key in ("tokens", "turned") else theirs[key]
        assert listed(value) == listed(record[key]), key
    assert list(theirs["note"]) == record["note"].tolist()
    assert isinstance(theirs.get("tag"), tensordict.MetaData)
    assert listed(read(path).to_dict()) == listed(record.to_dict())
    assert not list(path.rglob("*.p*"))


def test_every_storage(build, path):
    record = build(ids_of(3, 2)).exclude("table", "tokens", "turned")
    write(record, path)
    assert listed(read(path).to_dict()) == listed(record.to_dict())
    assert torch.equal(tensordict.load(path)["wide"], record["wide"])


@pytest.mark.parametrize("rows", [slice(0), 1])
def test_no_rows_and_one_row(rows, path):
    record = sample().exclude("tokens", "turned")[rows]
    write(record, path)
    assert listed(read(path).to_dict()) == listed(record.to_dict())
    assert tensordict.load(path)["wide"].shape == record["wide"].shape


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_and_odd_keys(path):
    bits = torch.randint(2, (2, 16), dtype=torch.uint8)
    keys = ["", ".", "..", "a/b", "../x", "A", "a", "c:\\d", "%2F", "type"]
    tensors = {name: bits.view(dtype) for name, dtype in DTYPES.items()}
    write(TensorDict({**tensors, **dict.fromkeys(keys, bits), "sub": {"..": {"": bits}}}), path)
    for loaded in (read(path), tensordict.load(path)):
        assert all(loaded[name].dtype is dtype for name, dtype in DTYPES.items())
        for key in [*tensors, *keys, ("sub", "..", "")]:
            assert torch.equal(loaded[key].view(torch.uint8), bits)


def test_lazy_stacks(path):
    members = [TensorDict(a=torch.ones(2, n), batch_size=[2], names=["x"]) for n in (1, 2, 3)]
    members[0]["own"] = "text"
    write(lazy_stack(members, 1, stack_dim_name="member"), path)
    for loaded in (read(path), tensordict.load(path)):
        assert loaded.batch_size == (2, 3) and loaded.names == ["x", "member"]
        assert loaded[:, 2]["a"].shape == (2, 3) and loaded[:, 0]["own"] == "text"
    shutil.rmtree(path / "1")
    with refused("member 1 of the lazy stack is missing", error=FileFormatError):
        read(path)


def test_a_lazy_stack_must_fill_its_parent(path):
    for package, cause in [
        (typedtd, "member 1 of the lazy stack is missing"),
        (tensordict, "[1] does not start with its parent's [2]"),  # which stores no count
    ]:
        lazy = package.lazy_stack([package.TensorDict(a=1), package.TensorDict(a=2)])
        package.TensorDict(lazy=lazy, batch_size=[2]).save(prefix=path / package.__name__)
        shutil.rmtree(path / package.__name__ / "lazy" / "1")
        with refused(cause, error=FileFormatError):
            read(path / package.__name__)


@dataclasses.dataclass
class Env:
    frame: tuple[int, int]


class Episode(TypedTensorDict):
    turned: Annotated[Tensor, torch.float32, "2 ~length"]
    inner: Inner
    env: MetaData[Env]
    pair: NonTensor[tuple[int, str]]


@pytest.mark.parametrize("arrange", [lambda r: r, lambda r: r[0], lambda r: r.to_lazystack()])
def test_a_class_restores_what_the_format_lacks(arrange, path):
    turned, inner = list(torch.rand(2, 2, 3)), Inner(x=torch.rand(2, 2))
    record = Episode(turned=turned, inner=inner, env=Env((8, 8)), pair=[(1, "a"), (2, "b")])
    write(record := arrange(record), path)
    loaded = Episode.load(path)
    assert isinstance(loaded, Episode) and listed(loaded.to_dict()) == listed(record.to_dict())
    with refused("save as Inner", "x: expected"):
        Inner.load(path)


@pytest.mark.parametrize("size", [3, 100_000])
def test_only_a_writable_map_reaches_the_files(size, path):
    write(TensorDict(a=torch.ones(size)), path)
    with (path / "a.memmap").open("ab") as file:
        file.write(b"left from a larger save")
    read(path)["a"].zero_()
    assert read(path)["a"].all()
    read(path, writable=True)["a"].zero_()
    assert not read(path)["a"].any() and (path / "a.memmap").read_bytes().endswith(b"save")


def test_a_field_that_must_be_copied_is_not_writable(path):
    write(sample(), path)
    with refused("'turned'", "writes would not reach", error=FileFormatError):
        read(path, writable=True)


@pytest.mark.parametrize("value", [tensordict.NonTensorData({1}), tensordict.NonTensorStack({1})])
def test_pickles_load_only_when_asked(value, path):
    tensordict.TensorDict(a=value, batch_size=[1]).save(path)
    with refused("allow_pickle=True", error=FileFormatError):
        read(path)
    assert read(path, allow_pickle=True)[0]["a"] == {1}


def test_pytrees_and_unescaped_keys(path):
    tensordict.from_pytree({"a b": [torch.ones(2)]}).save(path, robust_key=False)
    assert read(path)["a b", "_pytree_type"] is list


@pytest.mark.filterwarnings("ignore")
def test_what_tensordict_lost_is_reported(tmp_path):
    tensordict.TensorDict(shape=torch.ones(2)).save(tmp_path / "lost")
    with refused("shape.memmap", error=FileFormatError):
        read(tmp_path / "lost")


@pytest.mark.filterwarnings("ignore")
def test_rows_that_differ_in_several_dimensions_go_both_ways(tmp_path):
    rows = (torch.rand(1, 2), torch.rand(3, 4))
    theirs = tensordict.TensorDict(a=torch.nested.nested_tensor(list(rows)), batch_size=[2])
    theirs.save(tmp_path / "theirs")
    (ours := read(tmp_path / "theirs")).memmap(tmp_path / "ours")
    for record in (ours, tensordict.load(tmp_path / "ours")):
        assert all(torch.equal(record["a"][at], row) for at, row in enumerate(rows))


def test_one_refusal_names_every_field(path):
    record = mixed(ids_of(2)).to_tensordict()
    bad = {"shape": record["id"], "tokens.shape": record["id"], "x" * 300: record["id"]}
    record.update(bad | {"meta.json": "text", "tuple": MetaData((1, 2)), "set": [{1}, {2}]})
    with refused() as caught:
        write(record, path)
    expected = {*bad, "table", "meta.json", "tuple", "set"}
    assert {fault.path[0] for fault in caught.value.errors} == expected
    with refused("ragged dimension"):
        write(TensorDict(a=[torch.ones(1), torch.ones(2)], batch_size=[2, -1]), path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("exchange", [True, False])
def test_only_a_save_is_replaced(exchange, path, monkeypatch):
    if not exchange:
        monkeypatch.setattr(swap, "_exchanged", lambda *paths: False)
    path.mkdir()
    write(sample(), path)
    write(read(path).select("id"), path)
    names = {"save", "id.memmap", "meta.json", "typedtd.json"}
    assert {file.name for file in path.parent.rglob("*")} == names
    for name in ("notes.txt", "wide.memmap"):
        (path / name).write_text("mine")
    with refused("wide.memmap", "in the way", error=FileExistsError):
        write(sample(), path)
    write(sample().select("inner"), path)
    assert list(read(path).keys()) == ["inner"] and not (path / "id.memmap").exists()
    assert (path / "notes.txt").read_text() == (path / "wide.memmap").read_text() == "mine"
    (path / "meta.json").write_text("{}")
    assert not is_tensordict_dir(path.parent)
    with refused("it is not tensordict's", error=FileFormatError):
        read(path)
    for target in (path, path / "notes.txt"):
        with refused("only a tensordict save", error=FileExistsError):
            write(sample(), target)


def replaced(file, make):
    shutil.rmtree(file) if file.is_dir() else file.unlink()
    make(file)


TENSOR = {"shape": [4], "dtype": "torch.int64"}
DAMAGE = {
    "id.memmap: it is truncated": lambda p: os.truncate(p / "id.memmap", 3),
    "id.memmap: it is missing": lambda p: (p / "id.memmap").unlink(),
    "inner: it is missing": lambda p: shutil.rmtree(p / "inner"),
    "meta.json: it is not JSON": lambda p: os.truncate(p / "meta.json", 9),
    "the limit is": lambda p: os.truncate(p / "meta.json", 2**31),
    "format version is 2": lambda p: edit(p / "meta.json", _format_version=2),
    "does not start with the batch size [3]": lambda p: edit(p / "meta.json", shape=[3]),
    "one value per row": lambda p: edit(p / "note" / "meta.json", data=["one"]),
    "the entry of 'id' is None": lambda p: edit(p / "meta.json", id=None),
    "..%2Foutside.memmap: it is missing": lambda p: edit(p / "meta.json", **{"../outside": TENSOR}),
    "leads out": lambda p: replaced(p / "id.memmap", lambda f: f.symlink_to("../outside.memmap")),
    "two parts": lambda p: replaced(p / "inner", lambda f: f.symlink_to(".")),
    "not a regular file": lambda p: replaced(p / "id.memmap", os.mkfifo),
}


@pytest.mark.parametrize("writable", [False, True])
@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(cause, writable, path):
    write(sample().exclude("turned"), path)
    (path.parent / "outside.memmap").write_bytes(bytes(32))
    DAMAGE[cause](path)
    sizes = {file: file.lstat().st_size for file in path.rglob("*")}
    with refused(str(path), cause, error=FileFormatError):
        read(path, writable=writable)
    assert is_tensordict_dir(path)
    assert sizes == {file: file.lstat().st_size for file in path.rglob("*")}


@pytest.fixture(scope="module")
def victim(tmp_path_factory):
    path, record = tmp_path_factory.mktemp("victim"), sample()
    record["lazy"] = lazy_stack([TensorDict(a=torch.ones(n)) for n in range(4)])
    write(record, path)
    return path, sorted(contents(path).items())


ODD = [None, True, -1, 0, 1, 2**62, 1.5, "", "..", "pickle.pkl", "torch.qint8", [], {}, [[]]]
ODD += [[4], [4, 0], [4, 2**40], [2**50, 0], [-1], ["a", "a"], {"type": 1}, "<class 'a.B'>"]


def mutations(node):
    """The node with any one part replaced or removed."""
    yield from ODD
    for key, item in node.items() if isinstance(node, dict) else ():
        yield {other: kept for other, kept in node.items() if other != key}
        yield from (node | {key: changed} for changed in mutations(item))


def loads_or_explains(path, file, original, damaged):
    file.write_bytes(damaged)
    try:
        repr(read(path).clone())
    except FileFormatError as error:
        assert str(path) in str(error)
    finally:
        file.write_bytes(original)


@given(st.data())
def test_any_edit_of_the_json_loads_or_explains(victim, data):
    path, files = victim
    file, original = data.draw(st.sampled_from([f for f in files if f[0].suffix == ".json"]))
    choices = st.sampled_from(list(mutations(json.loads(original))))
    for node in data.draw(st.lists(choices, min_size=4, max_size=4)):
        loads_or_explains(path, file, original, json.dumps(node).encode())


@given(st.data())
def test_any_edit_of_the_bytes_loads_or_explains(victim, data):
    path, files = victim
    file, original = data.draw(st.sampled_from(files))
    at, patch = data.draw(st.integers(0, len(original))), data.draw(st.binary(max_size=8))
    tail = original[at + len(patch) :] if patch else b""
    loads_or_explains(path, file, original, original[:at] + patch + tail)


def test_through_load_save_and_the_commands(path, capsys):
    record = Inner.rand([3]).save(path, format="tensordict")
    assert tensordict.load(path)["x"].equal(record.x)
    assert (Inner.load(path) == record).all()
    typedtd.load(path).zero_()
    mapped = Inner.load_memmap(path)
    assert mapped.is_memmap()
    ForkingPickler.loads(ForkingPickler.dumps(mapped)).add_(1)
    assert tensordict.load(path)["x"].equal(record.x + 1)
    commands = [["validate", "support:Inner"], ["validate"], ["inspect"], ["infer"]]
    assert [main([*command, str(path)]) for command in commands] == [0] * 4
    assert main(["validate", "support:Mixed", str(path)]) == 1
    assert main(["convert", str(path), f"{path}.npz"]) == 0
    assert Inner.load(f"{path}.npz").x.equal(record.x + 1)
