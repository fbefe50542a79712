import json
import multiprocessing
import pickle
import shutil
import signal
import subprocess
import sys
import time
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Annotated

import children
import pytest
import torch
from annotated_types import Ge
from servers import Server, free_port
from support import ROOT, Inner, Mixed, assert_rows, ids_of, listed, mixed, refused
from torch import Tensor
from torch.utils.data import DataLoader

import typedtd
from typedtd import (
    FileFormatError,
    LockedError,
    MetaData,
    NonTensor,
    StoreError,
    TensorClass,
    TensorDict,
    TensorDictStore,
    TypedTensorDict,
    lazy_stack,
)
from typedtd._base.dtypes import BY_NAME
from typedtd._store.handle import sealed
from typedtd.rl import PrioritizedSampler, ReplayBuffer, SliceSampler

GOLDEN = Path(__file__).with_name("golden") / "store-1.json"
FORK = multiprocessing.get_context("fork" if hasattr(signal, "SIGSTOP") else "spawn")


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def store(server, name):
    return mixed(ids_of(6)).to_store(name, server.url)


@pytest.fixture
def own_server(tmp_path):
    with Server(tmp_path) as running:
        yield running


@contextmanager
def traffic(server):
    """The scripts that the server ran in the block, and the bytes that it took and sent."""
    client, seen = server.client(), {}

    def counts():
        info = client.info("stats") | client.info("commandstats")
        scripts = info.get("cmdstat_evalsha", {}).get("calls", 0)
        return scripts, info["total_net_input_bytes"] + info["total_net_output_bytes"]

    first, second = counts(), counts()
    yield seen
    third = counts()
    seen["trips"], seen["bytes"] = third[0] - second[0], third[1] - 2 * second[1] + first[1]


def sent(record):
    """As another process gets it."""
    return pickle.loads(ForkingPickler.dumps(record))


def test_attaching_and_references(store, server, name):
    twins = [Mixed.from_store(name, server.url), sent(store)]
    twins += [Mixed.from_store(name, host="127.0.0.1", port=server.port)]
    store[1:3] = mixed(torch.tensor([41, 42]))
    for twin in twins:
        assert type(twin) is Mixed and isinstance(twin, TensorDictStore)
        assert_rows(twin, torch.tensor([0, 41, 42, 3, 4, 5]))
    assert isinstance(sent(store.crowd), TensorDictStore)
    assert sent(store.crowd).x.equal(store.crowd.x)
    assert not isinstance(store.clone(), TensorDictStore)
    assert f"<store '{name}' at 127.0.0.1:{server.port}>" in repr(store)
    assert repr(store).count("\n") == repr(store.clone()).count("\n")
    with refused("existsok=True", error=FileExistsError):
        mixed(ids_of(1)).to_store(name, server.url)
    other = mixed(ids_of(6)).to_store(name, server.url, existsok=True)
    with refused("another store has replaced it", error=StoreError):
        TensorDictStore.delete(store)
    TensorDictStore.delete(other)
    assert not server.client().keys(f"*{name}*")
    with refused(name, "not on the server", error=StoreError):
        other[0]


def test_another_kind_of_key_is_left_alone(server, name):
    server.client().set(f"typedtd:{name}", "precious")
    with refused("something other than a store", error=StoreError):
        mixed(ids_of(1)).to_store(name, server.url, existsok=True)
    with refused("something other than a store", error=StoreError):
        Mixed.from_store(name, server.url)
    assert server.client().get(f"typedtd:{name}") == b"precious"
    assert len(server.client().keys(f"*{name}*")) == 1


def test_the_schema_is_checked_on_attach_and_on_write(store, server, name):
    class Other(Mixed):
        id: Annotated[Tensor, torch.int32, "", Ge(0)]
        more: Tensor

    with refused("id: expected dtype 'int32', found 'int64' in the store", "more: expected this"):
        Other.from_store(name, server.url)
    with refused("id: expected int64", "inner.x: expected shape", "tag:", unchanged=store):
        store[0] = mixed(torch.tensor(9)).to_dict() | {
            "id": torch.tensor(1.0),
            "inner": {"x": torch.ones(3)},
            "tag": "other",
        }
    with refused("turned", "length", unchanged=store):
        store.at[1].update_(tokens=torch.arange(9))
    with refused("note: expected str", unchanged=store):
        store.at[1].update_(note=3)
    untyped = TensorDict.from_store(name, server.url)
    assert_rows(untyped, ids_of(6))
    with refused("read-only", "Mixed.from_store", error=LockedError):
        untyped["inner", "x"] = torch.ones(6)


def test_values_are_scanned_if_the_class_says_so(server, name):
    class Counts(TypedTensorDict, check_values=True):
        n: Annotated[Tensor, torch.int64, "", Ge(0)]

    store = Counts.zeros([3]).to_store(name, server.url)
    with refused("n: expected values >= 0", unchanged=store):
        store[0] = {"n": torch.tensor(-1)}


def test_only_the_rows_move_and_in_one_trip(server, name):
    store = mixed(ids_of(3000)).to_store(name, server.url)
    rows, index = mixed(ids_of(3)), torch.tensor([2900, 5, 77])
    store[0] = rows[0]
    for action in (
        lambda: store[index],
        lambda: store[7],
        lambda: store[10:13],
        lambda: store.at[index].wide,
        lambda: store.get_at(("inner", "x"), index),
        lambda: store.__setitem__(index, rows),
        lambda: store.at[index].update_(id=rows.id),
    ):
        with traffic(server) as seen:
            action()
        assert seen["trips"] == 1 and seen["bytes"] < 2000
    with traffic(server) as seen:
        repr(store.lock_()), list(store.keys()), ForkingPickler.dumps(store)
    assert seen["trips"] == 0


def test_rows_that_would_be_views_write_in_place(store):
    store[1:3].update_(mixed(torch.tensor([41, 42])))
    store[4].inner.zero_()
    copy = store[torch.tensor([0])]
    copy.zero_()
    batch = store[:]
    batch.id = batch.id + 100
    store[store.id == 5]["id"] = 50
    assert store.id.tolist() == [0, 41, 42, 3, 4, 50] and store.note[1] == "row 41"
    assert store.inner.x[:, 0].tolist() == [0, 41, 42, 3, 0, 5]


def test_keys_come_and_go(server, name):
    store, model = TensorDictStore(name, server.url, batch_size=[3]), TensorDict({}, [3])
    twin = TensorDict.from_store(name, server.url)
    for change in (
        lambda r: r.update(a=torch.arange(3), label="x", m=MetaData((1, 2))),
        lambda r: r.set(("n", "b"), torch.ones(3, 2)),
        lambda r: r.__setitem__(1, {"a": 7, "label": "y", "new": {"c": torch.ones(4)}}),
        lambda r: r.set("a", torch.ones(3, 2).double()),
        lambda r: r.set("u", typedtd.UnbatchedTensor(torch.ones(2))).mul_(3),
        lambda r: r.rename_key_("a", "z"),
        lambda r: r.set("n", mixed(ids_of(3))),
        lambda r: r.clear(),
    ):
        change(store), change(model)
        assert listed(store.to_dict()) == listed(twin[:].to_dict()) == listed(model.to_dict())
    assert not list(server.client().hscan_iter(f"typedtd:{name}", "*.*:*"))


def test_a_write_that_another_process_has_outdated_is_refused(store, server, name):
    twin = Mixed.from_store(name, server.url)
    store.tag = "new"
    with refused("another process", "nothing was written", error=StoreError):
        twin[0] = mixed(torch.tensor(9))
    assert twin.tag == "new" and twin.id[0] == 0


@pytest.mark.parametrize("inferring", [False, True])
def test_augmented_assignment_to_rows_reaches_the_store(store, inferring):
    model = mixed(ids_of(6))
    for record in (store, model):
        with torch.inference_mode(inferring):
            record[1].id += 10
            record[1:3].inner.x *= 2
        record[2:4].tokens += 1
        record[3].tokens += 1
        record[0].table += 1
        record.inner += 1
    assert listed(store.to_dict()) == listed(model.to_dict())


def test_binding_an_unchanged_copy_writes_nothing(store, server):
    rows = store[:2].add_(1)
    store[0] = mixed(torch.tensor(9)).replace(table=store.table)
    with traffic(server) as seen:
        rows.wide, rows.tokens, rows.table = rows.wide.float(), rows.tokens, rows.table
    assert seen["trips"] == 0


def test_rows_share_unbatched_tensors_and_not_what_is_rebound(store):
    model = mixed(ids_of(6))
    for record in (store, model):
        record[:2].zero_()
        rows = record[2:4]
        rows.id = rows.id + 100
        rows.add_(1)
    assert listed(store.to_dict()) == listed(model.to_dict())


def test_a_row_write_respects_the_lock(server, name):
    record = TensorDict(a=torch.zeros(2), label="x", inner={}, batch_size=[2])
    store = record.to_store(name, server.url).lock_()
    for row in ({"new": torch.ones(())}, {"label": "y"}, {"inner": {"new": torch.ones(())}}):
        with refused("locked", error=LockedError, unchanged=store):
            store[0] = row
    store[0] = {"a": 1.0, "label": "x"}
    assert store["a"].tolist() == [1, 0]
    store = mixed(ids_of(2)).to_store(name, server.url, existsok=True).lock_()
    ReplayBuffer.from_store(store).extend(mixed(ids_of(2, start=3)))
    assert_rows(store, ids_of(2, start=3))


def test_frozen_ragged_rows_keep_their_lengths(server, name):
    class Text(TypedTensorDict, frozen=True):
        tokens: Annotated[Tensor, "~length"]

    store = Text(tokens=[torch.ones(1), torch.ones(2)], batch_size=[2]).to_store(name, server.url)
    store[1] = Text(tokens=torch.zeros(2), batch_size=[])
    with refused("frozen", error=LockedError, unchanged=store):
        store[0] = store[1]
    assert store[1].tokens.tolist() == [0, 0]


def test_a_replaced_nested_record_does_not_stand_for_the_new_one(server, name):
    store = TensorDict({("n", "k", "x"): torch.ones(2)}, [2]).to_store(name, server.url)
    old, deeper = store["n"].lock_(), store["n", "k"]
    theirs = TensorDict.from_store(name, server.url)["n"]
    store["n"] = {"k": {"x": torch.zeros(2)}}
    assert not store["n"].is_locked and theirs["k", "x"].tolist() == [0, 0]
    for record in (old, deeper):
        with refused("has been replaced", error=StoreError):
            record[0]
    for other in (TensorDict(x=torch.ones(2, 3), batch_size=[2, 3]), torch.ones(2)):
        store["n"] = other
        with refused("has been replaced", error=StoreError):
            theirs[0]


def test_nested_classes_follow_other_processes(server, name):
    class Wider(Inner):
        y: Annotated[Tensor, torch.int64, ""]

    store = mixed(ids_of(2)).to_store(name, server.url)
    store.inner = Wider.zeros([2])
    twin = Mixed.from_store(name, server.url)
    with refused("Wider", "cannot check", error=LockedError, unchanged=store):
        twin.inner["y"] = torch.ones(2, 9)
    twin[0] = twin[1]
    assert type(store[0].inner) is Wider
    twin.inner = Inner.zeros([2])
    assert type(store[0].inner) is Inner


def test_a_write_that_suits_another_processs_change_is_taken(store, server, name):
    twin = Mixed.from_store(name, server.url)
    twin[0]
    store.tag = "new"
    twin[0] = store[5]
    assert store.id[0] == 5


def test_entries_are_read_together_under_the_latest_keys(server, name):
    store = TensorDict({key: torch.ones(2) for key in "abcd"}, [2]).to_store(name, server.url)
    twin = TensorDict.from_store(name, server.url)
    with traffic(server) as seen:
        twin.sum()
    assert seen["trips"] == 1
    del store["a"]
    assert list(twin.sum().keys()) == list("bcd")
    store["b"] = {"x": torch.ones(2)}
    twin["b"].zero_()
    assert store["b", "x"].tolist() == [0, 0]


def test_unbatched_tensors_are_compared_as_bytes(server, name):
    shared = typedtd.UnbatchedTensor(torch.tensor([torch.nan, 0.0]))
    store = TensorDict(a=torch.ones(2), u=shared, batch_size=[2]).to_store(name, server.url)
    twin = TensorDict.from_store(name, server.url)
    row = twin[0].clone()
    store[0] = twin[1] = row
    for value in (0.0, -0.0):
        store.update_(u=torch.full((2,), value))
    assert twin["u"].signbit().all() and len(store._data.handle.shared) <= 1


def test_small_requests_to_a_large_store_stay_small(server, name, monkeypatch):
    store = mixed(ids_of(3000)).to_tensordict().to_store(name, server.url)
    view, rows = Mixed.from_tensordict(store), mixed(ids_of(2))
    with traffic(server) as seen:
        view.at[7].update_(id=-1)
        view.at[8:10].update_(wide=rows.wide, note=["a", "b"])
    assert seen["bytes"] < 5000 and store[7]["id"] == -1 and store[9]["note"] == "b"
    with refused("note: expected str"):
        view.at[7].update_(note=3)
    monkeypatch.setattr("typedtd._store.reading._READ_BYTES", 1 << 20)
    with traffic(server) as seen:
        store["tag"], store["id"]
    assert seen["trips"] == 2


def test_unusual_arguments(store, server, name):
    assert_rows(Mixed.from_store(name, f"{server.url}?decode_responses=True"), ids_of(6))
    for timeout in (None, 0):
        with refused("timeout is a number of seconds", error=ValueError):
            Mixed.from_store(name, server.url, timeout=timeout)
    with refused("id: expected a dense tensor that holds its own values", unchanged=store):
        store.id = torch.empty(6, dtype=torch.int64, device="meta")


class Listed(TypedTensorDict):
    tags: NonTensor[list[int]]
    sizes: MetaData[list[int]]


@pytest.mark.parametrize("key", ["tags", "sizes"])
def test_a_value_that_was_edited_out_of_its_type_is_refused(server, name, key):
    good, bad = (Listed(tags=[[1], [2]], sizes=[n], batch_size=[2]) for n in (1, 2))
    store = good.to_store(name, server.url)
    (bad.tags[0] if key == "tags" else bad.sizes).append("text")
    with refused(key, "text", unchanged=store):
        store.update(bad)
    with refused(key, "text", unchanged=store):
        bad.to_store(name, server.url, existsok=True)


def test_a_nested_record_is_neither_lost_nor_copied_unseen(server, name, tmp_path):
    store = mixed(ids_of(3)).to_tensordict().to_store(name, server.url)
    with traffic(server) as seen:
        keys = set(store.keys(True, True))
        store.save(tmp_path / "saved")
    assert seen["trips"] == 1 and keys == set(store.clone().keys(True, True))
    with refused("r: expected a store with this record's device"):
        TensorDict(batch_size=[3], device="cpu").set("r", store)
    assert store.pop("inner")["x"].equal(mixed(ids_of(3)).inner.x)


def test_writing_a_row_of_dense_tensors(server, name):
    def dense(ids):
        return mixed(ids).to_tensordict().select("wide", "inner", "id")

    store, model = dense(ids_of(3)).to_store(name, server.url), dense(ids_of(3))
    twin, row = TensorDict.from_store(name, server.url), dense(torch.tensor(9))
    twin[0] = model[0] = row.select("id", "inner", "wide")
    store[-1] = model[-1] = row.replace(wide=torch.rand(3, 2).T)
    with refused("id: expected int64", unchanged=store):
        store[1] = row.replace(id=torch.tensor(0.5))
    del store["inner"], model["inner"]
    with refused("another process", error=StoreError):
        twin[1] = row
    twin[1] = model[1] = row.exclude("inner")
    assert listed(store.to_dict()) == listed(model.to_dict())


def test_every_dtype(server, name):
    dtypes = {d for n, d in BY_NAME.items() if not n.startswith("q")}
    bits = {str(d): torch.randint(2, (3, 16), dtype=torch.uint8).view(d) for d in dtypes}
    store = TensorDict(bits | {"none": torch.ones(3, 0)}, [3]).to_store(name, server.url)
    for key, tensor in bits.items():
        assert store[1][key].view(torch.uint8).equal(tensor[1].view(torch.uint8))


def test_a_tensorclass(server, name):
    class Sample(TensorClass):
        x: Tensor
        label: str

    store = Sample(torch.zeros(3), "cat", batch_size=[3]).to_store(name, server.url)
    store[1] = Sample(torch.ones(()), "dog")
    assert [row.label for row in Sample.from_store(name, server.url)] == ["cat", "dog", "cat"]


def test_lazy_stacks_and_ragged_batches(server, name):
    lazy_stack([mixed(ids_of(2)), mixed(ids_of(2, start=2))], 1).to_store(name, server.url)
    assert_rows(Mixed.from_store(name, server.url), ids_of(2, 2).T)
    uneven = lazy_stack([TensorDict(a=torch.ones(2)), TensorDict(a=torch.ones(3), b="x")])
    store = uneven.to_store(name, server.url, existsok=True)
    store[1]["a"] = torch.zeros(3)
    for twin in (TensorDict.from_store(name, server.url), sent(store)):
        assert [row["a"].tolist() for row in twin] == [[1, 1], [0, 0, 0]] and twin[1]["b"] == "x"
    ragged = TensorDict(a=[torch.ones(2), torch.zeros(1)], batch_size=[2, -1])
    ragged.to_store(name, server.url, existsok=True)
    assert TensorDict.from_store(name, server.url)[1]["a"].tolist() == [0]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers(store, start):
    if start not in multiprocessing.get_all_start_methods():
        pytest.skip(f"there is no {start} here")
    loader = DataLoader(store, 4, num_workers=1, multiprocessing_context=start)
    assert_rows(typedtd.cat(list(loader)), ids_of(6))


def test_no_reader_sees_a_torn_row(server, name):
    store, stop, seen = mixed(torch.zeros(2).long()).to_store(name, server.url), FORK.Event(), set()
    writer = FORK.Process(target=children.rewrite_rows, args=(name, server.url, stop))
    writer.start()
    try:
        while len(seen) < 60 and writer.is_alive():
            rows = store.clone()
            assert_rows(rows, rows.id[:1].expand(2))
            seen.add(int(rows.id[0]))
    finally:
        stop.set()
        writer.join()
    assert len(seen) == 60


def test_more_than_the_servers_largest_value(own_server):
    """One row alone is over the limit, of 512 MB."""
    row = torch.arange(68_000_000)
    store = TensorDict(big=row[None], small=torch.ones(1), batch_size=[1]).to_store(
        "big", own_server.url, timeout=120
    )
    store["small"] = torch.zeros(1)
    assert store[0]["big"].equal(row) and store["small"].item() == 0


def test_many_rows_are_read_in_several_scripts(server, name):
    record = TensorDict({("n", "x"): torch.rand(20, 2, 500_000)}, [20, 2], names=["a", "b"])
    store = record.to_store(name, server.url)
    turned = store.permute(1, 0)
    assert turned["n", "x"].equal(record["n", "x"].transpose(0, 1))
    assert turned.names == turned["n"].names == ["b", "a"]
    TensorDictStore.delete(store)


def test_a_server_that_is_down_or_silent(own_server):
    store = mixed(ids_of(2)).to_store("s", own_server.url, timeout=0.3)
    if hasattr(signal, "SIGSTOP"):
        own_server.process.send_signal(signal.SIGSTOP)
        start = time.monotonic()
        with refused("did not answer within 0.3 s", error=StoreError):
            store[torch.tensor([0])]
        assert time.monotonic() - start < 5
    own_server.stop()
    with refused("the server is down", "whole or not at all", error=StoreError):
        store.at[0].update_(id=3)
    own_server.start()
    with refused("restarted without it", error=StoreError):
        store[0]


def test_a_restart_from_a_snapshot(own_server):
    store = TensorDict(a=torch.zeros(2), batch_size=[2]).to_store("s", own_server.url)
    for is_saved in (True, False):
        own_server.client().save()
        store[0] = {"a": 5.0}
        if is_saved:
            own_server.client().save()
        own_server.stop(), own_server.start()
        if is_saved:
            assert store["a"].tolist() == [5, 0]
    with refused("lost writes", error=StoreError):
        store["a"]


@pytest.mark.parametrize("writes", [2, 5])
@pytest.mark.parametrize("changing_keys", [False, True])
def test_other_writes_do_not_make_up_for_lost_ones(own_server, writes, changing_keys):
    writer = TensorDict(a=torch.zeros(2), batch_size=[2]).to_store("s", own_server.url)
    writer[1] = {"a": 1.0}
    reader, early = (TensorDict.from_store("s", own_server.url) for _ in range(2))
    own_server.client().save()
    writer[0] = writer[1] = {"a": 5.0}
    reader[0]
    reference = ForkingPickler.dumps(reader)
    own_server.stop(), own_server.start()
    for _ in range(writes):
        early[0] = {"a": 7.0}
    if changing_keys:
        early["b"] = torch.ones(2)
    for action in (lambda: reader[0], writer.zero_, lambda: pickle.loads(reference)) * 2:
        with refused("lost writes", error=StoreError):
            action()
    assert TensorDict.from_store("s", own_server.url)["a"].tolist() == [7, 1]


def test_out_of_memory_and_eviction(own_server):
    client, record = own_server.client(), TensorDict(a=torch.ones(2, 10**6), batch_size=[2])
    store = record.to_store("s", own_server.url)
    client.config_set("maxmemory", 4_000_000)
    with refused("out of memory", error=StoreError):
        store[0] = {"a": 2.0}
    with refused("out of memory", error=StoreError):
        record.to_store("t", own_server.url)
    assert store[0]["a"].eq(1).all() and client.dbsize() == 1
    client.config_set("maxmemory-policy", "allkeys-lru")
    with refused("evicted", error=StoreError):
        store[1]


def test_damage_and_later_versions(store, server, name):
    client, key = server.client(), f"typedtd:{name}"
    client.hset(key, "0.0:2", b"short")
    with refused("damaged", error=StoreError):
        store[2]
    document = json.loads(client.hget(key, "header"))
    token, header = sealed(document | {"typedtd_store": 2})
    client.hset(key, "header", header)
    with refused("header is damaged", error=FileFormatError):
        Mixed.from_store(name, server.url)
    client.hset(key, "token", token)
    with refused("version 2", "upgrade", error=FileFormatError):
        Mixed.from_store(name, server.url)


def test_the_golden_store_opens(server, name):
    fields = {key: bytes.fromhex(value) for key, value in json.loads(GOLDEN.read_text()).items()}
    server.client().hset(f"typedtd:{name}", mapping=fields)
    buffer = ReplayBuffer.from_store(Mixed.from_store(name, server.url))
    assert buffer.write_count == 4
    assert_rows(buffer[:], torch.tensor([3, 1, 2]))


def test_a_password_never_shows(tmp_path):
    secret = "hunter" + "2/x"
    quoted, record = secret.replace("/", "%2F"), mixed(ids_of(2))
    with Server(tmp_path, "--requirepass", secret) as server:
        host = f"127.0.0.1:{server.port}"
        store = record.to_store("s", f"redis://:{quoted}@{host}")
        assert_rows(Mixed.from_store("s", server.url, password=secret), ids_of(2))
        shown = [repr(store), store._repr_html_(), repr(store._data.handle.server.address)]
        for name, url, options in [
            ("s", server.url, {"password": secret + "!"}),
            ("s", f"redis://:{secret}@{host}", {}),
            ("s", f"http://:{quoted}@{host}", {}),
            (f"redis://:{quoted}@{host}", None, {"port": server.port}),
            ("absent", f"redis://{host}?password={quoted}", {}),
            ("s", server.url, {}),
        ]:
            with pytest.raises((StoreError, ValueError)) as caught:
                Mixed.from_store(name, url, **options)
            shown += traceback.format_exception(caught.value)
    assert "hunter" not in "".join(shown)


@pytest.mark.skipif(shutil.which("openssl") is None, reason="needs openssl for a certificate")
def test_tls(tmp_path):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    files = ["--tls-key-file", key, "--tls-cert-file", certificate]
    with Server(tmp_path, "--tls-port", str(port), "--tls-auth-clients", "no", *files):
        url = f"rediss://127.0.0.1:{port}"
        assert_rows(mixed(ids_of(2)).to_store("s", url, ssl_ca_certs=certificate), ids_of(2))
        with refused("certificate", error=StoreError):
            Mixed.from_store("s", url)


def test_actors_lose_and_repeat_no_row(server, name):
    blank = mixed(torch.tensor(0)).expand(200)
    buffer = ReplayBuffer.from_store(blank.to_store(name, server.url), sampler=PrioritizedSampler())
    actors = [FORK.Process(target=children.append_rows, args=(buffer, n, 60)) for n in (0, 60, 120)]
    with refused("empty", error=IndexError):
        buffer.sample(1)
    for actor in actors:
        actor.start()
    while any(actor.is_alive() for actor in actors):
        if len(buffer):
            sample, info = buffer.sample(8, return_info=True)
            assert_rows(sample, sample.id)
            buffer.update_priority(info.index, torch.rand(8))
    assert [actor.exitcode for actor in actors] == [0, 0, 0]
    assert sorted(buffer[:].id.tolist()) == list(range(180))


def test_the_example_of_actors(server):
    command = [sys.executable, ROOT / "docs" / "examples" / "actors.py", server.url]
    steps, _, loss = subprocess.check_output(command, text=True).partition("; loss ")
    assert steps == "2000 steps from 2 actors" and float(loss) < 0.005


def test_a_buffer_on_a_store_acts_as_one_in_memory(server, name, tmp_path):
    store = mixed(torch.tensor(0)).expand(5).to_store(name, server.url)
    options = [{"sampler": SliceSampler(2, trajectory_key="id"), "seed": 1} for _ in range(2)]
    remote, local = (
        ReplayBuffer.from_store(store, **options[0]),
        ReplayBuffer(Mixed, 5, **options[1]),
    )
    remote.save(tmp_path / "empty")
    for count in (3, 4, 12, 2):
        rows = mixed(ids_of(count, start=local.write_count) // 3)
        assert remote.extend(rows).equal(local.extend(rows))
        assert remote.add(rows[-1]) == local.add(rows[-1])
        assert_rows(remote[:], local[:].id)
        assert_rows(remote.sample(4, packed=True), local.sample(4).id)
    remote.save(tmp_path / "full")
    remote.load(tmp_path / "empty")
    assert len(remote) == 0
    remote.load(tmp_path / "full")
    assert_rows(remote.sample(4), local.sample(4).id)
    with refused("tag:"):
        remote.add(rows[0].replace(tag="other"))
    assert remote.write_count == local.write_count
    with refused("on a store", error=TypeError):
        ReplayBuffer.from_store(rows)


def test_a_buffers_pickle_is_of_one_moment_though_a_thread_adds(server, name):
    rows = TensorDict({"n": torch.arange(5)}, [5])
    buffer = ReplayBuffer.from_store(rows.to_store(name, server.url))
    buffer.extend(rows)
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(lambda: [buffer.add({"n": n}) for n in range(5, 300)])
        twins = [pickle.loads(pickle.dumps(buffer)) for _ in range(30)]
        adding.result()
    for twin in twins:
        assert sorted(twin[:]["n"].tolist()) == [*range(twin.write_count - 5, twin.write_count)]
