"""What torch does to a mapping, which a record is, although it iterates over rows."""

from collections.abc import Mapping

import pytest
import torch
from support import BUILDERS, assert_rows, ids_of
from torch import Tensor
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

pytestmark = pytest.mark.parametrize("make", BUILDERS.values(), ids=BUILDERS)


def test_a_record_is_a_mapping_of_rows(make):
    record = make(ids_of(3))
    assert isinstance(record, Mapping) and dict(record).keys() == record.keys()
    assert len(record) == 3 and [int(row["id"]) for row in record] == [0, 1, 2]


def test_ready_batches_pass_through(make):
    record = make(ids_of(3))
    [first, second] = DataLoader([record, {"batch": record}], batch_size=None)
    assert first is record and second["batch"] is record


def test_records_inside_samples_are_stacked(make):
    [batch] = DataLoader([{"row": row, "n": 1} for row in make(ids_of(3))], batch_size=3)
    assert_rows(batch["row"], ids_of(3))


def test_pinning(make, monkeypatch):
    pinned = []
    monkeypatch.setattr(Tensor, "pin_memory", lambda t: pinned.append(t) or t.clone())
    [record] = pin_memory([make(ids_of(3)).lock_()])
    assert_rows(record, ids_of(3))
    assert pinned and torch.is_tensor(pinned[0])
