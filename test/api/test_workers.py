"""`map` loses no write, and its workers draw differently."""

import numpy as np
import torch
from support import refused

from typedtd import TensorDict

FORKED = {"num_workers": 1, "mp_start_method": "fork"}  # a spawned one cannot import this file


def fill(chunk):
    chunk["a"].fill_(1)


def draw(chunk):
    return chunk.replace(a=torch.from_numpy(np.random.rand(len(chunk))))


def test_a_write_that_would_stay_in_a_worker_is_refused():
    record = TensorDict(a=torch.zeros(4), batch_size=[4])
    with refused("worker's copy", "share_memory_", error=RuntimeError):
        record.map(fill, **FORKED)
    assert record.share_memory_().map(fill, **FORKED) is None and record["a"].all()


def test_each_worker_has_its_own_numpy_seed():
    record = TensorDict(a=torch.zeros(2), batch_size=[2])
    drawn = record.map(draw, num_chunks=2, max_tasks_per_child=1, **FORKED)["a"]
    assert drawn[0] != drawn[1]
