"""A storage that typedtd has never heard of. `build` runs the behavioural suite on it too."""

import pickle

import torch
from support import Mixed, assert_rows, ids_of, mixed, refused
from toy_storage import in_vault


def test_a_batch_operation_is_one_fetch():
    record = in_vault(mixed(ids_of(4, 2)))
    assert_rows(record[1:3], ids_of(4, 2)[1:3])
    assert_rows(record.reshape(8), ids_of(8))
    assert record._data.fetch_count == 2


def test_its_keys_and_its_repr_fetch_nothing():
    record = in_vault(mixed(ids_of(4)))
    assert ("inner", "x") in record.keys(include_nested=True, leaves_only=True)
    assert record._data.fetch_count == 0
    assert "in a vault" in repr(record)


def test_writes_are_checked_and_reach_it():
    hidden = mixed(ids_of(4))
    record = in_vault(hidden)
    record[1:3] = mixed(ids_of(2, start=9))
    assert_rows(hidden, torch.tensor([0, 9, 10, 3]))
    with refused("int64", unchanged=hidden):
        record.id = torch.zeros(4)


def test_files_and_pickles_hold_its_values(tmp_path):
    record = in_vault(mixed(ids_of(4)))
    record.save(tmp_path / "r.safetensors")
    assert_rows(Mixed.load(tmp_path / "r.safetensors"), ids_of(4))
    assert_rows(pickle.loads(pickle.dumps(record)), ids_of(4))
