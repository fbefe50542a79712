import io
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Annotated

import pytest
import safetensors.torch
import torch
from support import Inner, Mixed, assert_rows, ids_of, listed, mixed, refused
from torch import Tensor

import typedtd
from typedtd import MetaData, TensorDict, TypedTensorDict, field, fill, lazy_stack

GOLDEN = Path(__file__).parent / "golden"
DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "r.safetensors"


def test_golden_file_of_version_1():
    record = Mixed.load(GOLDEN / "record-v1.safetensors", verify=True)
    assert_rows(record, ids_of(2, 3))
    assert record.names == ["env", None]
    assert typedtd.load(GOLDEN / "values-v1.safetensors", verify=True).to_dict() == {
        "repeated": "text",
        "builtins": ((1, 2**70), {3: b"\xff"}, float("inf"), {"a"}),
        "instance": {"name": "e", "actions": 2, "seed": None},
        "complex": torch.tensor(1j, dtype=torch.complex128),
    }


def test_golden_pickle_of_version_1():
    with torch.serialization.safe_globals([Mixed, Inner]):
        assert_rows(torch.load(GOLDEN / "record-v1.pt"), ids_of(2, 3))


def test_a_plain_record_needs_no_allow_list():
    buffer = io.BytesIO()
    torch.save(mixed(ids_of(2)).to_tensordict().to("cpu"), buffer)
    assert_rows(torch.load(io.BytesIO(buffer.getvalue())), ids_of(2))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_bit_for_bit(path):
    dtypes = [dtype for dtype in DTYPES if not str(dtype).startswith("torch.q")]
    raw = {
        str(d): torch.randint(2 if d is torch.bool else 256, (3, 3 * d.itemsize)).byte()
        for d in dtypes
    }
    record = TensorDict({str(d): raw[str(d)].view(d)[:, :2] for d in dtypes}, [3])
    record.save(path)
    loaded = typedtd.load(path, verify=True)
    for dtype in dtypes:
        assert loaded[str(dtype)].dtype is dtype
        assert torch.equal(
            loaded[str(dtype)].view(torch.uint8), raw[str(dtype)][:, : 2 * dtype.itemsize]
        )
    assert safetensors.torch.load_file(path).keys() == raw.keys()


def test_awkward_tensors(path):
    entries = {
        "turned": torch.rand(4, 3).T,
        "expanded": torch.rand(1, 2).expand(3, 2),
        "strided": torch.rand(3, 5)[:, :1],
        "conjugate": torch.rand(3, dtype=torch.complex64).conj(),
        "negated": torch.rand(3, dtype=torch.complex64).conj().imag,
        "hollow": torch.rand(3, 0),
        "learned": torch.nn.Parameter(torch.rand(3)),
        "nothing": {},
    }
    for record in (
        TensorDict(entries, [3]),
        TensorDict(entries, [3])[:0],
        TensorDict(batch_size=[2]),
    ):
        record.save(path)
        assert typedtd.load(path).batch_size == record.batch_size
        assert listed(typedtd.load(path).to_dict()) == listed(record.to_dict())


def test_a_tensor_of_many_blocks(path):
    wide = torch.arange(2 * 5_000_000, dtype=torch.int32).view(-1, 2).T
    TensorDict(wide=wide).save(path)
    assert torch.equal(typedtd.load(path, verify=True)["wide"], wide)


@pytest.mark.filterwarnings("ignore")
def test_tensors_without_plain_values_are_refused(path):
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    record = TensorDict(q=quantized, s=torch.eye(2).to_sparse(), m=torch.empty(2, device="meta"))
    with refused("q: ", "quantized", "s: ", "sparse", "m: ", "meta"):
        record.save(path)


def test_awkward_keys(path):
    keys = ["shape", "device", "a/b", "a.b", ("a", "b"), "..", "", "x" * 300, "K", "k", "a.b#2"]
    keys += ["__metadata__", "\ud800", "\ud801", "é\n", "$tuple"]
    record = TensorDict({key: torch.tensor(at) for at, key in enumerate(keys)})
    record.save(path)
    assert list(listed(typedtd.load(path).to_dict()).items()) == list(
        listed(record.to_dict()).items()
    )
    assert len(safetensors.torch.load_file(path)) == len(keys)


def test_any_safetensors_reader_opens_our_files(path):
    record = mixed(ids_of(3)).save(path)
    assert torch.equal(safetensors.torch.load_file(path)["inner.x"], record.inner.x)


def test_plain_safetensors_files(path):
    class Layer(TypedTensorDict):
        weight: Annotated[Tensor, torch.float32, "out 4"]
        bias: Annotated[Tensor, torch.float32, "out"]

    class Net(TypedTensorDict):
        first: Layer = field(key="0")
        last: Layer = field(key="1")

    state = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)).state_dict()
    safetensors.torch.save_file(state, path)
    assert torch.equal(Net.load(path).last.bias, state["1.bias"])
    assert torch.equal(typedtd.load(path, verify=True)["0", "weight"], state["0.weight"])
    safetensors.torch.save_file({"x": torch.ones(5, 2)}, path)
    assert Inner.load(path).batch_size == (5,)
    safetensors.torch.save_file({"a": torch.ones(1), "a.b": torch.ones(2)}, path)
    assert set(typedtd.load(path).keys()) == {"a", "a.b"}


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("size", [4, 1 << 20])
def test_a_loaded_record_and_its_file_are_independent(path, size, mmap):
    TensorDict(a=torch.ones(size)).save(path)
    before = path.read_bytes()
    typedtd.load(path, mmap=mmap)["a"].mul_(0)
    assert path.read_bytes() == before
    loaded = typedtd.load(path, mmap=mmap)
    (loaded + 1).save(path)
    assert (loaded["a"].sum(), typedtd.load(path)["a"].sum()) == (size, 2 * size)


def test_loading_needs_no_class(path):
    class Counted(TypedTensorDict):
        count: MetaData[int]

    Counted(count=3).save(path)
    script = (
        "import sys, typedtd; r = typedtd.load(sys.argv[1]); print(type(r).__name__, r['count'])"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, path], text=True) == "TensorDict 3\n"
    )


class Old(TypedTensorDict):
    rew: Annotated[Tensor, torch.float32, ""]
    dropped: Annotated[Tensor, ""] | None = None
    maybe: Annotated[Tensor, ""] | None = fill(1)


def test_a_file_from_before_a_class_changed(path):
    class New(TypedTensorDict):
        reward: Annotated[Tensor, torch.float32, ""] = field(was="rew")
        weight: Annotated[Tensor, ""] = fill(2.0)
        maybe: Annotated[Tensor, ""] | None = fill(1)

    class Unrelated(TypedTensorDict):
        rew: Annotated[Tensor, torch.int64, ""]
        added: Tensor

    Old(rew=torch.ones(2), maybe=None).save(path)
    new = New.load(path)
    assert (new.reward.tolist(), new.weight.tolist(), new.maybe) == ([1, 1], [2, 2], None)
    Old(rew=torch.ones(2), dropped=torch.ones(2)).save(path)
    with refused(path.name, "rew: expected int64", "added: ", "dropped: "):
        Unrelated.load(path)


def test_a_file_from_a_later_version_of_the_class(path):
    class Later(Old, version=2):
        pass

    Later(rew=torch.ones(2)).save(path)
    with refused("found version 2"):
        Old.load(path)


WRITER = """
import resource, sys, torch, typedtd
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
typedtd.TensorDict(a=torch.ones(1).expand(1 << 30)).save(sys.argv[1])
"""


@posix
def test_a_killed_writer_leaves_the_old_file(path):
    mixed(ids_of(3)).save(path)
    with subprocess.Popen([sys.executable, "-c", WRITER, path, "-1"]) as writer:
        while writer.poll() is None and not any(
            p.stat().st_size > 1e6 for p in path.parent.iterdir()
        ):
            time.sleep(0.005)
        writer.kill()
    assert len(list(path.parent.iterdir())) == 2
    assert_rows(Mixed.load(path, verify=True), ids_of(3))
    mixed(ids_of(2)).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert_rows(Mixed.load(path, verify=True), ids_of(2))


@posix
def test_a_full_disk_leaves_the_old_file(path):
    mixed(ids_of(3)).save(path)
    command = [sys.executable, "-c", WRITER, path, "100000"]
    assert (
        f"File too large: '{path}'"
        in subprocess.run(command, capture_output=True, text=True).stderr
    )
    assert list(path.parent.iterdir()) == [path]
    assert_rows(Mixed.load(path, verify=True), ids_of(3))


def test_concurrent_saves_never_mix(path):
    def keep_saving(value):
        for _ in range(10):
            TensorDict(a=torch.full([300_000], value)).save(path)
            seen.append(len(typedtd.load(path, verify=True)["a"].unique()))

    seen = []
    threads = [threading.Thread(target=keep_saving, args=[value]) for value in range(3)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert seen == [1] * 30
    assert list(path.parent.iterdir()) == [path]


def test_functions_take_their_methods_options(tmp_path):
    record = TensorDict(a=torch.arange(3), batch_size=[3])
    typedtd.save(record, tmp_path / "d", format="tensordict")
    assert (tmp_path / "d" / "meta.json").exists()
    with pytest.raises(FileExistsError):
        typedtd.memmap(record, tmp_path / "d", existsok=False)
    assert TensorDict.stack(record.unbind(0)[::-1], out=(out := record.clone())) is out
    assert TensorDict.cat([out[:1], record[:2]], out=out.clone())["a"].tolist() == [2, 0, 1]


def test_saving_keeps_links_and_permissions(path):
    TensorDict().save(path)
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    TensorDict(a=1).save(link)
    assert (typedtd.load(path)["a"], path.stat().st_mode & 0o777) == (1, 0o600)
    (folder := path.with_name("folder.safetensors")).mkdir()
    with pytest.raises(IsADirectoryError):
        TensorDict().save(folder)


def test_a_stack_of_uneven_batches_is_refused_even_without_tensors(tmp_path):
    path = tmp_path / "kept.safetensors"
    TensorDict({"a": torch.ones(2)}, [2]).save(path)
    stack = lazy_stack([TensorDict({"m": MetaData(1)}, [size]) for size in (2, 3)])
    with refused("members of one batch size", "[2, -1]"):
        stack.save(path)
    assert TensorDict.load(path)["a"].tolist() == [1, 1]
