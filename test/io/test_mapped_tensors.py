"""`MemoryMappedTensor`: files of bare elements."""

import gc
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from support import listed, refused

from typedtd import FileFormatError, MemoryMappedTensor

LIKE = torch.arange(6, dtype=torch.int16).view(3, 2).t()
MAKERS = {
    "zeros": (lambda **at: MemoryMappedTensor.zeros(2, 3, **at), torch.zeros(2, 3)),
    "empty": (lambda **at: MemoryMappedTensor.empty([2, 3], **at), torch.zeros(2, 3)),
    "ones": (lambda **at: MemoryMappedTensor.ones(shape=(), **at), torch.ones(())),
    "full": (
        lambda **at: MemoryMappedTensor.full(2, fill_value=7, dtype=torch.int8, **at),
        torch.full([2], 7, dtype=torch.int8),
    ),
    "zeros_like": (lambda **at: MemoryMappedTensor.zeros_like(LIKE, **at), LIKE * 0),
    "empty_like": (lambda **at: MemoryMappedTensor.empty_like(LIKE, **at), LIKE * 0),
    "ones_like": (lambda **at: MemoryMappedTensor.ones_like(LIKE, **at), LIKE * 0 + 1),
    "full_like": (lambda **at: MemoryMappedTensor.full_like(LIKE, 7, **at), LIKE * 0 + 7),
    "from_tensor": (lambda **at: MemoryMappedTensor.from_tensor(LIKE, **at), LIKE),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.memmap"


@pytest.mark.parametrize(("make", "expected"), MAKERS.values(), ids=MAKERS)
def test_constructors(make, expected, path):
    tensor = make(filename=path)
    assert (listed(tensor), tensor.filename) == (listed(expected), str(path))
    tensor.add_(1)
    with refused("existsok=True", error=FileExistsError):
        make(filename=path)
    assert path.read_bytes() == (expected + 1).numpy().tobytes()
    keeps = make in (MAKERS["empty"][0], MAKERS["empty_like"][0])
    assert listed(make(filename=path, existsok=True)) == listed(expected + 1 if keeps else expected)
    temporary = Path(make().filename)
    gc.collect()
    assert not temporary.exists()


def test_from_filename(path):
    np.arange(6, dtype=np.int32).tofile(path)
    MemoryMappedTensor.from_filename(path, torch.int32, [3, 2], index=1).fill_(9)
    MemoryMappedTensor.from_filename(path, torch.int32, [6], mode="r").zero_()
    assert np.fromfile(path, np.int32).tolist() == [0, 1, 9, 9, 4, 5]
    with refused("an index that gives a view"):
        MemoryMappedTensor.from_filename(path, torch.int32, [6], index=[0, 2])
    with refused("24 bytes, and 28 are needed", error=FileFormatError):
        MemoryMappedTensor.from_filename(path, torch.int32, [7])


def test_from_storage(path):
    storage = MemoryMappedTensor.zeros(4, dtype=torch.int64, filename=path).untyped_storage()
    MemoryMappedTensor.from_storage(storage, shape=[2, 2], filename=path)[1] = 7
    assert np.fromfile(path, np.int64).tolist() == [0, 0, 7, 7]
    with refused("a storage of 40 bytes"):
        MemoryMappedTensor.from_storage(storage, shape=[5])
    with refused("a storage that maps"):
        MemoryMappedTensor.from_storage(storage, filename=path.with_name("other"))


def test_a_tensor_that_is_mapped_already(path):
    tensor = MemoryMappedTensor.ones(4, filename=path)
    assert MemoryMappedTensor.from_tensor(tensor, filename=path) is tensor
    with refused("a view of it", error=FileExistsError):
        MemoryMappedTensor.from_tensor(tensor[:2], filename=path, existsok=True)
    with refused("copy_existing=True", error=RuntimeError):
        MemoryMappedTensor.from_tensor(tensor, filename=f"{path}2", copy_existing=False)


def test_a_matrix_of_shapes_gives_a_jagged_tensor(path):
    rows = MemoryMappedTensor.ones(torch.tensor([[1, 2], [3, 2]]), filename=path)
    assert listed(rows) == listed([torch.ones(1, 2), torch.ones(3, 2)])
    rows.values().zero_()
    assert path.read_bytes() == bytes(32)
    with refused("Transpose the components"):
        MemoryMappedTensor.zeros(torch.tensor([[2, 1], [2, 3]]))


def test_writers_that_each_call_empty_share_the_file(path):
    first = MemoryMappedTensor.empty(2, filename=path, existsok=True)
    second = MemoryMappedTensor.empty(2, filename=path, existsok=True)
    first[0], second[1] = 1, 2
    assert MemoryMappedTensor.from_filename(path, torch.float32, [2]).tolist() == [1, 2]


UNFILLED = {
    "empty": lambda size, **at: MemoryMappedTensor.empty(size, **at),
    "empty_like": lambda size, **at: MemoryMappedTensor.empty_like(torch.ones(size), **at),
    "no copy": lambda size, **at: MemoryMappedTensor.from_tensor(
        torch.ones(size), copy_data=False, **at
    ),
}


@pytest.mark.parametrize("make", UNFILLED.values(), ids=UNFILLED)
@pytest.mark.parametrize("size", [0, 2, 5])
def test_a_file_of_another_size_keeps_its_bytes(make, size, path):
    first = MemoryMappedTensor.from_tensor(torch.tensor([1.0, 2, 3]), filename=path)
    second = make(size, filename=path, existsok=True)
    first[0] = 7
    assert second.tolist() == [7, 2, 3, 0, 0][:size]
    assert np.fromfile(path, np.float32).tolist() == [7, 2, 3, 0, 0][: max(size, 3)]


def test_a_file_that_has_grown_is_sent_whole(path):
    def sent(size):
        tensor = MemoryMappedTensor.empty(size, filename=path, existsok=True)
        return ForkingPickler.loads(ForkingPickler.dumps(tensor))

    short, long = sent(2), sent(5000)
    long.fill_(7)
    assert (short.tolist(), np.fromfile(path, np.float32).sum()) == ([7, 7], 35000)
