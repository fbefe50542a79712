"""Records in accelerate, in one process and in two."""

import os

import pytest
import torch
import torch.distributed as dist
from needs import needed
from ranks import Ranks, on_ranks
from support import BUILDERS, Inner, Mixed, assert_rows, ids_of, mixed
from torch.utils.data import DataLoader, IterableDataset

from typedtd import TensorDict, UnbatchedTensor, ValidationError

accelerate = needed("accelerate")
utils = accelerate.utils

each_kind = pytest.mark.parametrize("kind", ["typed", "plain"])
each_storage = pytest.mark.parametrize("kind", BUILDERS)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    yield (ranks := Ranks(2, tmp_path_factory.mktemp("ranks")))
    ranks.stop()


@pytest.fixture(autouse=True)
def _fresh_state():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def assert_batch(batch, kind, ids):
    assert isinstance(batch, TensorDict if "plain" in kind else Mixed)
    assert_rows(batch, torch.as_tensor(ids, dtype=torch.int64))


@each_storage
def test_slicing_and_joining_keep_rows_whole(kind):
    first, second = BUILDERS[kind](ids_of(5)), BUILDERS[kind](ids_of(3, start=5))
    part = utils.slice_tensors({"batch": first, "other": [ids_of(5)]}, slice(1, 3))
    assert_batch(part["batch"], kind, [1, 2])
    assert part["other"][0].tolist() == [1, 2]
    joined, ids = utils.concatenate([(first, ids_of(5)), (second, ids_of(3, start=5))])
    assert_batch(joined, kind, ids)


@pytest.mark.parametrize(
    "first",
    [UnbatchedTensor(torch.ones(7)), "shared", ["a", "b", "c"], {}],
    ids=["unbatched", "metadata", "strings", "empty"],
)
def test_the_batch_size_is_the_records_whatever_comes_first(first):
    assert utils.find_batch_size([TensorDict(a=first, x=torch.ones(3, 2), batch_size=[3])]) == 3


def test_a_record_without_a_batch_size_is_treated_as_a_dict():
    record = TensorDict(tag="shared", x=ids_of(4, 2), inner={"y": ids_of(4)})
    assert utils.find_batch_size(record) == 4
    part = utils.slice_tensors(record, slice(2))
    assert part["x"].shape == (2, 2) and part["inner", "y"].tolist() == [0, 1]
    assert utils.concatenate([record, part])["inner", "y"].tolist() == [0, 1, 2, 3, 0, 1]


@each_kind
def test_send_to_device(kind):
    [moved] = utils.send_to_device([BUILDERS[kind](ids_of(3))], "meta", non_blocking=True)
    assert moved.batch_size == (3,) and moved["inner", "x"].is_meta
    assert moved["note"] == ["row 0", "row 1", "row 2"]


@each_storage
def test_any_function_moves_strings_with_their_rows(kind):
    record = BUILDERS[kind](ids_of(4)).select("id", "inner", "note", "tag")
    turned = utils.recursively_apply(lambda tensor: tensor.flip(0)[:3], record)
    assert turned.batch_size == (3,) and turned["id"].tolist() == [3, 2, 1]
    assert turned["note"] == ["row 3", "row 2", "row 1"]


def test_strings_that_cannot_follow_are_not_read():
    record = TensorDict(x=ids_of(3), note=["a", "b", "c"], batch_size=[3])
    padded = utils.pad_input_tensors(record, 3, 2)
    assert padded["x"].tolist() == utils.pad_input_tensors(ids_of(3), 3, 2).tolist()
    with pytest.raises(ValidationError):
        padded["note"]


def test_results_that_are_no_tensors_come_in_dicts():
    record = TensorDict(x=ids_of(2), inner={"y": ids_of(2)}, tag="shared", batch_size=[2])
    assert utils.listify(record) == {"x": [0, 1], "inner": {"y": [0, 1]}}


class Doubling(torch.nn.Linear):
    def forward(self, batch):
        return TensorDict(
            y=super().forward(batch.inner.x), note=batch.note, batch_size=[len(batch)]
        )


def test_mixed_precision_gives_float32_back():
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    result = accelerator.prepare(Doubling(2, 2))(mixed(ids_of(3)))
    assert result["y"].dtype is torch.float32 and result.batch_size == (3,)
    assert result["note"][2] == "row 2"


def test_a_cast_keeps_the_class():
    half = utils.recursively_apply(torch.Tensor.bfloat16, Inner.zeros([3]))
    assert isinstance(half, Inner) and half.x.dtype is torch.bfloat16
    assert type(utils.convert_to_fp32(half)) is Inner


def test_the_wrappers_leave_compiled_code_whole():
    def forward(x):
        return utils.convert_to_fp32({"y": [x.bfloat16()]})

    result = torch.compile(forward, backend="eager", fullgraph=True)(torch.ones(2))
    assert result["y"][0].dtype is torch.float32


def on_this_rank(rank=None, **options):
    if rank is not None:
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
        os.environ |= {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    loading = accelerate.DataLoaderConfiguration(**options)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=loading)
    assert accelerator.num_processes == (1 if rank is None else dist.get_world_size())
    return accelerator


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


LOADERS = {
    "sharded": {},
    "split": {"split_batches": True},
    "dispatched": {"dispatch_batches": True},
    "dispatched and split": {"dispatch_batches": True, "split_batches": True},
    "streamed": {},
}


def assert_as_with_dicts(rank, kind, loader, count):
    """Each step's batch, and what is gathered of it."""
    accelerator = on_this_rank(rank, **LOADERS[loader])
    source = Stream if loader == "streamed" else lambda rows: rows

    def steps(rows):
        batches = accelerator.prepare(DataLoader(source(rows), batch_size=4))
        return [(batch, accelerator.gather_for_metrics(batch)) for batch in batches]

    expected = steps([{"id": n} for n in ids_of(count)])
    assert torch.cat([whole["id"] for _, whole in expected]).tolist() == list(range(count))
    for ours, theirs in zip(steps(BUILDERS[kind](ids_of(count))), expected, strict=True):
        for record, dicts in zip(ours, theirs, strict=True):
            assert_batch(record, kind, dicts["id"])


@each_kind
@pytest.mark.parametrize("loader", LOADERS)
def test_prepared_loaders(kind, loader):
    assert_as_with_dicts(None, kind, loader, 11)


@each_kind
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("count", [11, 13, 16])
@on_ranks
def test_prepared_loaders_on_two_ranks(rank, kind, loader, count):
    assert_as_with_dicts(rank, kind, loader, count)


@each_kind
@on_ranks
def test_collectives(rank, kind):
    accelerator, own = on_this_rank(rank), BUILDERS[kind](ids_of(3, start=3 * rank))
    whole, ids = accelerator.gather((own, own["id"]))
    assert_batch(whole, kind, ids)
    assert ids.tolist() == list(range(6))
    rows = accelerator.gather_for_metrics(own, use_gather_object=True)
    assert [str(row["note"]) for row in rows] == [f"row {n}" for n in range(6)]
    assert len(accelerator.gather_for_metrics([own, "text"])) == 4
    total = accelerator.reduce(own.select("id", "note"), "sum")
    assert total["id"].tolist() == [3, 5, 7] and total["note"] == own["note"]
    assert utils.broadcast({"batch": own}, from_process=1)["batch"] is own
    assert_batch(own, kind, [3, 4, 5])


@on_ranks
def test_scalars_and_padding(rank):
    accelerator = on_this_rank(rank)
    assert accelerator.gather(TensorDict(loss=torch.tensor(rank)))["loss"].tolist() == [0, 1]
    own = TensorDict(tokens=torch.ones(1, 1 + rank), note=[str(rank)], batch_size=[1])
    whole = accelerator.gather(accelerator.pad_across_processes(own, dim=1))
    assert whole["tokens"].tolist() == [[1, 0], [1, 1]] and whole["note"] == ["0", "1"]


@each_kind
@on_ranks
def test_split_between_processes(rank, kind):
    accelerator, record = on_this_rank(rank), BUILDERS[kind](ids_of(5))
    with accelerator.split_between_processes(record) as share:
        assert_batch(share, kind, [[0, 1, 2], [3, 4]][rank])
    with accelerator.split_between_processes({"a": record, "b": [0, 1, 2, 3, 4]}, True) as share:
        assert_batch(share["a"], kind, share["b"])
    with accelerator.split_between_processes(record[:1]) as share:
        assert_batch(share, kind, [[0], []][rank])


@on_ranks
def test_training_on_two_ranks(rank):
    def trained(rows):
        accelerator = on_this_rank(rank)
        torch.manual_seed(0)
        net = torch.nn.Linear(2, 1)
        net, optimizer, batches = accelerator.prepare(
            net, torch.optim.SGD(net.parameters(), 0.001), DataLoader(rows, batch_size=2)
        )
        for batch in batches:
            accelerator.backward((net(batch["inner"]["x"])[:, 0] - batch["id"]).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return net.module.weight

    record = mixed(ids_of(7))
    dicts = [row.select("id", "inner").to_dict() for row in record]
    assert trained(record).equal(trained(dicts))
