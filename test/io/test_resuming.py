"""A `StatefulDataLoader` goes on as if it had not stopped, though its dataset has grown."""

import io
import sys

import pytest
import torch
from support import refused
from torch.utils.data import ConcatDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from typedtd import TensorDict

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
FORKS = {"num_workers": 2, "multiprocessing_context": "fork"} if sys.platform != "win32" else {}
LOADERS = {
    "in order": lambda data: StatefulDataLoader(data, 4),
    "shuffled": lambda data: StatefulDataLoader(data, 4, shuffle=True),
    "unbatched": lambda data: StatefulDataLoader(data, None, shuffle=True),
    "workers": lambda data: StatefulDataLoader(data, 4, **FORKS),
    "shuffled workers": lambda data: StatefulDataLoader(data, 4, shuffle=True, **FORKS),
    "rank": lambda data: StatefulDataLoader(
        data, 4, sampler=StatefulDistributedSampler(data, 2, 1)
    ),
    "wrapped": lambda data: StatefulDataLoader(
        ConcatDataset([data, Subset(data, range(3))]), 4, shuffle=True
    ),
}


def grow(path, start, stop):
    with TensorDict.writer(path) as writer:
        writer.append(TensorDict(id=torch.arange(start, stop), batch_size=[stop - start]))


def ids(batches):
    return [each for batch in batches for each in batch["id"].view(-1).tolist()]


def saved(loader):
    torch.save(loader.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_the_rest_of_the_epoch_and_the_next(tmp_path, make):
    grow(tmp_path, 0, 40)
    batches = iter(loader := make(TensorDict.open(tmp_path)))
    first = ids([next(batches) for _ in range(3)])
    state, rest = saved(loader), ids(batches)
    grow(tmp_path, 40, 70)
    resumed = make(dataset := TensorDict.open(tmp_path))
    resumed.load_state_dict(state)
    assert (dataset.version, len(resumed)) == (1, len(loader))
    assert ids(resumed) == rest
    assert sorted(ids(resumed)) == sorted(first + rest)


def test_a_loop_that_refreshes(tmp_path):
    grow(tmp_path, 0, 40)
    loader = LOADERS["shuffled"](dataset := TensorDict.open(tmp_path))
    next(batches := iter(loader))
    grow(tmp_path, 40, 70)
    dataset.refresh()
    middle, rest, end = saved(loader), ids(batches), saved(loader)
    grow(tmp_path, 70, 80)
    for state, expected in [(middle, sorted(rest)), (end, list(range(80)))]:
        loader = LOADERS["shuffled"](dataset := TensorDict.open(tmp_path))
        loader.load_state_dict(state)
        dataset.refresh()
        assert sorted(ids(loader)) == expected
        dataset.refresh()
        assert sorted(ids(loader)) == list(range(80))


def test_the_state_of_another_dataset(tmp_path):
    grow(tmp_path / "a", 0, 40), grow(tmp_path / "b", 0, 50)
    state = saved(LOADERS["shuffled"](TensorDict.open(tmp_path / "a")))
    with refused("version 1", "40 rows", error=ValueError):
        LOADERS["shuffled"](TensorDict.open(tmp_path / "b")).load_state_dict(state)


def test_other_datasets_are_left_alone():
    assert "typedtd_versions" not in StatefulDataLoader(range(9)).state_dict()


@pytest.mark.parametrize(("kind", "rows"), [("rank", 30), ("wrapped", 63)])
def test_a_resumed_loader_goes_on_to_the_newest_version(tmp_path, kind, rows):
    grow(tmp_path, 0, 40)
    next(iter(loader := LOADERS[kind](TensorDict.open(tmp_path))))
    state = saved(loader)
    grow(tmp_path, 40, 60)
    loader = LOADERS[kind](data := TensorDict.open(tmp_path))
    loader.load_state_dict(state)
    assert max(ids(loader)) < 40
    data.refresh()
    assert len(ids(loader)) == rows
