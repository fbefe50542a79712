from typing import Annotated

import pytest
import torch
from annotated_types import Le
from support import Mixed, assert_rows, ids_of, mixed

from typedtd import Finite, TensorDict, TypedTensorDict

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


def test_ragged_moves_and_narrowing_writes_do_not_synchronise():
    pinned = mixed(ids_of(6)).pin_memory()
    assert pinned.tokens.offsets().is_pinned()
    small = TensorDict(x=torch.zeros(6, dtype=torch.uint8), batch_size=[6]).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        moved = pinned.to("cuda", non_blocking=True).record_stream(torch.cuda.Stream())
        small.set_("x", moved.id)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_rows(moved.cpu(), ids_of(6))
    assert small["x"].tolist() == list(range(6))


def test_check_values_in_a_captured_graph():
    class Checked(TypedTensorDict, check_values=True):
        x: Annotated[torch.Tensor, torch.float32, "2", Finite, Le((8.0, 9.0))]

    record, graph = Checked(x=torch.ones(3, 2, device="cuda")), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = record * 2
    record.x.fill_(3)
    graph.replay()
    assert doubled.x.eq(6).all()
