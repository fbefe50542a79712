"""One buffer, shared memory, memory maps, and crossing to other processes."""

import copy
import gc
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Annotated

import pytest
import torch
from annotated_types import Ge
from children import write_to_each
from support import Inner, Mixed, assert_rows, ids_of, mixed, refused
from torch.utils.data import DataLoader

import typedtd
from typedtd import (
    FileFormatError,
    LockedError,
    MemoryMappedTensor,
    PersistentTensorDict,
    TensorDictStore,
    fill,
)

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and resource limits")
LAYOUTS = pytest.mark.parametrize("layout", ["fields", "rows"])


def test_consolidate(build):
    ids = ids_of(2, 3)
    source = build(ids)
    record = source.consolidate()
    assert record.is_consolidated()
    assert record.is_locked
    assert not mixed(ids).is_consolidated()
    assert all(tensor.is_contiguous() for tensor in (record["wide"], record["inner", "x"]))
    assert_rows(record, ids)
    assert_rows(pickle.loads(pickle.dumps(record[1])), ids[1])
    record.zero_()
    assert_rows(source, ids)


def test_protocol_5_sends_visible_elements_out_of_band(build):
    ids, buffers = ids_of(400), []
    record = build(ids)[5:7]
    data = pickle.dumps(record, 5, buffer_callback=buffers.append)
    assert 0 < sum(buffer.raw().nbytes for buffer in buffers) < 1000
    assert len(data) < 4000
    assert_rows(pickle.loads(data, buffers=buffers), ids[5:7])
    frozen = pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])
    assert not frozen.zero_()["wide"].any()


def test_out_of_band_buffers_are_not_copied():
    record, buffers = Inner.rand([100]).consolidate(layout="rows"), []
    data = pickle.dumps(record, 5, buffer_callback=buffers.append)
    assert len(buffers) == 1
    assert pickle.loads(data, buffers=buffers).x.data_ptr() == record.x.data_ptr()


def test_a_pickle_of_shared_or_mapped_rows_is_a_small_copy(tmp_path):
    for record in (
        Inner.rand([10_000]).share_memory_(),
        Inner.rand([10_000]).memmap(tmp_path / "r"),
    ):
        assert len(pickle.dumps(record[3])) < 1000
        for same in (copy.deepcopy(record), pickle.loads(pickle.dumps(record))):
            same.zero_()
        assert record.x.all()


@posix
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_writes_cross_processes(method, tmp_path):
    record = mixed(ids_of(3))
    records = [
        record.clone().share_memory_(),
        record.consolidate(share_memory=True),
        record.consolidate(layout="rows", share_memory=True),
        record.memmap(tmp_path / "fields"),
        record.memmap(tmp_path / "rows", layout="rows"),
    ]
    alone = MemoryMappedTensor.zeros(4, filename=tmp_path / "alone")
    jobs = [(shared, [alone, alone[2:]]) for shared in records]
    worker = torch.multiprocessing.get_context(method).Process(target=write_to_each, args=(jobs,))
    worker.start(), worker.join()
    assert worker.exitcode == 0
    assert [shared.is_shared() for shared in records] == [True] * 3 + [False] * 2
    for shared in [*records, Mixed.load(tmp_path / "fields"), Mixed.load(tmp_path / "rows")]:
        assert (shared.id.tolist(), shared.inner.x[1, 0], shared.tokens.values()[0]) == (
            [0, 50, 2],
            5,
            11,
        )
        assert shared.turned.values().eq(3).all()
    assert MemoryMappedTensor.from_filename(alone.filename, torch.float32, [4]).tolist() == [
        5,
        5,
        10,
        10,
    ]


def test_sending_copies_a_private_record(build):
    ids = ids_of(2, 3)
    record = build(ids)
    if isinstance(record, (TensorDictStore, PersistentTensorDict)):  # which are references
        record = record[...]
    received = ForkingPickler.loads(ForkingPickler.dumps(record))
    assert_rows(received, ids)
    assert len({t.untyped_storage().data_ptr() for t in received._tensors() if t.numel()}) == 1
    received.fill_("id", 0)
    assert_rows(record, ids)


@LAYOUTS
def test_memmap(tmp_path, layout, build):
    ids, path = ids_of(2, 3), tmp_path / "r"
    record = build(ids).memmap(path, layout=layout)
    assert (record.is_memmap(), record.saved_path, record.layout) == (True, path, layout)
    assert_rows(record, ids)
    record[0, 1] = mixed(torch.tensor(5)).replace(
        note="row 1", tokens=torch.tensor([7]), turned=torch.ones(2, 1)
    )
    assert Mixed.load(path)[0, 1].tokens.tolist() == [7]
    with refused("locked", error=LockedError, unchanged=record):
        record["id"] = ids
    with refused("note:", "memory map", unchanged=record):
        record[0, 0] = mixed(torch.tensor(4))
    assert not record.clone().is_memmap()


@LAYOUTS
def test_memmap_like(tmp_path, layout):
    row = mixed(torch.tensor(2)).select("id", "wide", "inner", "tag")
    with row.expand(100_000).memmap_like(tmp_path / "r", layout=layout) as record:
        assert not record.any()
        record[-1] = row
    assert typedtd.load(tmp_path / "r", verify=True)["id"].sum() == 2
    blank = mixed(ids_of(3)).memmap_like(tmp_path / "all", layout=layout)
    typedtd.assert_close(blank, mixed(ids_of(3)).zero_())
    with pytest.raises(FileExistsError):
        row.memmap(tmp_path / "r", existsok=False)


def test_memmap_in_place_and_temporary():
    record = mixed(ids_of(3))
    assert record.memmap_() is record
    assert isinstance(record.wide, MemoryMappedTensor)
    assert type(record.wide + 1) is torch.Tensor
    path, tensor = record.saved_path, MemoryMappedTensor.from_tensor(ids_of(3))
    paths = [path, Path(tensor.filename)]
    assert (tensor.tolist(), [path.exists() for path in paths]) == ([0, 1, 2], [True, True])
    del record, tensor
    gc.collect()
    assert not any(path.exists() for path in paths)


def test_what_cannot_be_mapped(tmp_path):
    class Later(Inner):
        y: torch.Tensor = fill(0.0)

    path = tmp_path / "r"
    record = Inner.rand([3]).save(path)
    before = path.read_bytes()
    with refused("y: expected a tensor in the file", "typedtd migrate"):
        Later.load_memmap(path)
    assert path.read_bytes() == before
    sent = ForkingPickler.dumps(mapped := Inner.load_memmap(path))
    record.save(tmp_path / "new")
    (tmp_path / "new").replace(path)
    with refused("replaced", error=FileFormatError):
        ForkingPickler.loads(sent)
    with refused("needed", error=FileFormatError):
        MemoryMappedTensor.from_filename(path, torch.float32, [10**6])
    with refused("takes no device", error=ValueError):
        record.consolidate(path, pin_memory=True)
    with refused("a view"):
        mapped.at[[0]].share_memory_()


LOADER = """
import resource, sys, torch
from torch.utils.data import DataLoader
from typedtd import TensorDict

class Rows:
    def __init__(self, data): self.data = data
    def __len__(self): return len(self.data)
    def __getitem__(self, row): return self.data[row]

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    data = TensorDict({f"f{n}": torch.arange(64) + n for n in range(400)}, [64])
    for source in (data, Rows(data)):
        loader = DataLoader(source, 8, num_workers=2, multiprocessing_context=sys.argv[1])
        assert (torch.cat(list(loader)) == data).all()
"""


@posix
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_many_fields_and_few_file_descriptors(tmp_path, method):
    (tmp_path / "main.py").write_text(LOADER)
    subprocess.run([sys.executable, tmp_path / "main.py", method], check=True, timeout=120)


def test_a_record_is_a_dataset(build):
    record = build(ids_of(7))
    loader = DataLoader(record, 3, shuffle=True, pin_memory=torch.accelerator.is_available())
    whole = torch.cat(list(loader))
    assert sorted(whole["id"].tolist()) == list(range(7))
    assert_rows(whole, whole["id"])


def test_part_of_a_map_cannot_move_to_another_file(tmp_path):
    mapped = mixed(ids_of(3)).memmap(tmp_path / "r")
    with pytest.raises(LockedError, match="part of a locked one"):
        mapped.inner.memmap_(tmp_path / "other")
    assert mapped.saved_path == tmp_path / "r"
    assert not (tmp_path / "other").exists()


def test_zeros_that_the_class_refuses_leave_the_old_file(tmp_path):
    class Counts(typedtd.TypedTensorDict, check_values=True):
        n: Annotated[torch.Tensor, Ge(1)]

    counts = Counts(n=torch.ones(3), batch_size=[3]).save(tmp_path / "r")
    with refused("n: expected values >= 1"):
        counts.memmap_like(tmp_path / "r")
    assert Counts.load(tmp_path / "r", verify=True).n.all()


def test_per_row_writes_to_a_shared_slice_are_refused_where_it_arrives():
    shared = mixed(ids_of(4)).share_memory_()
    received = pickle.loads(ForkingPickler.dumps(shared[1:]))
    with refused("note:", unchanged=shared):
        received[0] = mixed(torch.tensor(1)).replace(note="other")
