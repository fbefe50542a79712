"""A copy or a pickle of a store holds its data, and never its password."""

import copy
import io
import json
import pickle
from pathlib import Path

import cloudpickle
import pytest
import torch
from servers import Server
from support import Mixed, assert_rows, ids_of, listed, mixed

from typedtd import TensorDict, TensorDictStore, lazy_stack

GOLDEN = Path(__file__).with_name("golden")
PASSWORD = "hunter2"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("redis"), "--requirepass", PASSWORD) as server:
        yield server.url.replace("//", f"//:{PASSWORD}@")


def saved(record):
    torch.save(record, file := io.BytesIO())
    return file.getvalue()


def uneven():
    return lazy_stack([TensorDict(a=torch.ones(2)), TensorDict(a=torch.ones(3))])


def ragged():
    return TensorDict(a=[torch.ones(2), torch.ones(1)], batch_size=[2, -1])


RECORDS = {
    "whole": lambda place: place(mixed(ids_of(4))),
    "nested in it": lambda place: place(mixed(ids_of(4))).inner,
    "nested in another": lambda place: TensorDict(s=place(mixed(ids_of(4))), batch_size=[4]),
    "live rows": lambda place: place(mixed(ids_of(4))).at[1:],
    "fetched rows": lambda place: place(mixed(ids_of(4)))[1:],
    "typed view": lambda place: Mixed.from_tensordict(place(mixed(ids_of(4)).to_tensordict())),
    "lazy stack": lambda place: place(uneven()),
    "ragged batch": lambda place: place(ragged()),
}


@pytest.mark.parametrize("kind", RECORDS)
def test_copies_hold_the_data_and_no_password(url, kind):
    record = RECORDS[kind](lambda local: local.to_store("s", url, existsok=True))
    pickles = [pickle.dumps(record, 2), pickle.dumps(record, 5), cloudpickle.dumps(record)]
    file, twin = saved(record), copy.deepcopy(record)
    assert not any(PASSWORD.encode() in data for data in [*pickles, file])
    copy.deepcopy(record).zero_()
    expected = rows_of(RECORDS[kind](lambda local: local))
    assert rows_of(record) == expected
    TensorDictStore.delete(TensorDict.from_store("s", url))
    for other in [*map(pickle.loads, pickles), torch.load(io.BytesIO(file), weights_only=False)]:
        assert rows_of(other) == rows_of(twin) == expected and type(other) is type(record)


def rows_of(record):
    return [listed(row.to_dict()) for row in record]


def test_a_pickle_of_a_reference_opens_a_golden_store_that_takes_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fields = json.loads((GOLDEN / "store-1.json").read_text())
    with Server(tmp_path, "--unixsocket", "redis.sock") as server:
        server.client().hset(
            "typedtd:golden", mapping={k: bytes.fromhex(v) for k, v in fields.items()}
        )
        store = pickle.loads((GOLDEN / "store-reference-1.pkl").read_bytes())
        store[1] = mixed(torch.tensor(8))
        store.at[1].id += 0
        assert_rows(Mixed.from_store("golden", server.url), torch.tensor([3, 8, 2]))
