import pytest
import torch
from support import Mixed, assert_rows, ids_of, mixed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_operations_on_the_device(tmp_path):
    ids = ids_of(6)
    record = mixed(ids).pin_memory().to("cuda", non_blocking=True)
    record[torch.tensor([0], device="cuda")] = mixed(torch.tensor([9]))
    ids[0] = 9
    torch.cat([record[record.id > 2], record + 0]).save(tmp_path / "r")
    assert_rows(Mixed.load(tmp_path / "r", device="cuda").cpu(), torch.cat([ids[ids > 2], ids]))


def test_checks_do_not_synchronise():
    inner = mixed(ids_of(6)).cuda().inner
    torch.cuda.set_sync_debug_mode("error")
    try:
        inner.x = (inner + inner).x
        assert torch.stack([inner, type(inner)(x=inner.x)])[1:].batch_size == (1, 6)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_copy_to_the_host_is_waited_for():
    record = mixed(ids_of(6)).to("cuda", non_blocking_pin=True)
    torch.cuda._sleep(10**9)  # so that the copies are still queued when `to` returns
    assert_rows(record.to("cpu", non_blocking=True), ids_of(6))


def test_to_as_a_context_manager():
    record = mixed(ids_of(6))
    with record.to("cuda") as moved:
        moved.id = moved.id + 1
    assert (record.id.is_cpu, record.id[0]) == (True, 1)


def test_packed_rows_and_a_pinning_loader():
    ids = ids_of(6)
    record = mixed(ids).consolidate(layout="rows")
    [batch] = torch.utils.data.DataLoader(record, 6, pin_memory=True)
    assert batch.id.is_pinned()
    moved = batch.to("cuda", non_blocking=True)
    assert moved.layout == "rows"
    moved[0] = mixed(torch.tensor(4))
    ids[0] = 4
    assert_rows(moved[torch.tensor([0, 5], device="cuda")].cpu(), ids[[0, 5]])
