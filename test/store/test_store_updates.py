"""No update of a store undoes another's write."""

import multiprocessing
import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import Mixed, ids_of, listed, mixed, refused

from typedtd import StoreError, TensorDict, UnbatchedTensor, lazy_stack
from typedtd._store.server import Server

FORK = multiprocessing.get_context("fork" if hasattr(os, "fork") else "spawn")


def add_ones(store):
    for _ in range(200):
        store.add_(1)


def counters():
    entries = {"x": torch.zeros(6, 2), "n": torch.zeros(6).long(), ("inner", "y"): torch.zeros(6)}
    ragged = torch.nested.nested_tensor([torch.zeros(n) for n in range(1, 7)], layout=torch.jagged)
    return TensorDict(entries | {"r": ragged}, [6]).update(note=list("abcdef"))


@pytest.fixture
def attach(server):
    name = uuid.uuid4().hex

    def attach(record=None, cls=TensorDict, **options):
        if record is None:
            return cls.from_store(name, server.url, **options)
        return record.to_store(name, server.url, **options)

    return attach


@pytest.fixture
def interrupt(monkeypatch):
    """Has another thread run something just before each of a store's next writes."""

    def interrupt(store, action, times=1):
        server, left = store._data.handle.server, [times]

        def write(*arguments):
            if left[0]:
                left[0] -= 1
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(action).result()
            return Server.write(server, *arguments)

        monkeypatch.setattr(server, "write", write, raising=False)

    return interrupt


def statement(code):
    names = {"torch": torch, "TensorDict": TensorDict, "lazy_stack": lazy_stack}
    return lambda store: exec(code, names | {"s": store, "mask": torch.arange(6) > 2})


REPEATED = [
    "s.add_(1)",
    "s += 1",
    "s.mul_(s)",
    "s.neg_()",
    "s.apply_(lambda t: t * 2)",
    "s['inner'].masked_fill_(mask[:1], 5)",
    "s['inner'] += 1",
    "s.at[3].add_(1)",
    "s.at[3] += 1",
    "s.at[mask] += 1",
    "s.at[3]['inner'] += 1",
    "s[:4].add_(1)",
    "s[:4].at[3].add_(1)",
    "s[:4].apply_(lambda t: t * 2)",
    "s[3] += 1",
    "s[mask] += 1",
    "s[torch.tensor([3, 1])] += 1",
    "s[[3]] += 1",
    "s[:4][3].add_(1)",
    "s[1:] *= 2",
    "s[3]['inner'] += 1",
    "s.rename_key_('x', 'z')",
    "s.cat_tensors('x', out_key='z', dim=1)",
    "TensorDict(s=s, batch_size=[6]).add_(1)",
]
REFUSED = [
    "s['x'] += 1",
    "s['r'] += 1",
    "s['inner', 'y'] += 1",
    "s[3]['x'] += 1",
    "s[2:]['r'] += 1",
    "s.at[3]['x'] += 1",
    "s.at[mask]['n'] += 1",
    "s[mask]['n'] += 1",
    "with torch.inference_mode(): s['x'] += 1",
]


@pytest.mark.parametrize("code", REPEATED)
def test_an_update_starts_again_after_another_write(code, attach, interrupt):
    store, twin, model = attach(counters()), attach(), counters()
    interrupt(store, lambda: twin.at[3].add_(10))
    statement(code)(store)
    model.at[3].add_(10)
    statement(code)(model)
    assert listed(attach().to_dict()) == listed(model.to_dict())


@pytest.mark.parametrize("code", REFUSED)
def test_an_outdated_copy_is_refused(code, attach, interrupt):
    store, twin, model = attach(counters()), attach(), counters()
    interrupt(store, lambda: twin.at[3].add_(10))
    with refused("changed since they were read", "nothing was written", error=StoreError):
        statement(code)(store)
    model.at[3].add_(10)
    assert listed(store.to_dict()) == listed(model.to_dict())
    statement(code)(store), statement(code)(model)
    assert listed(store.to_dict()) == listed(model.to_dict())


@pytest.mark.parametrize("code", [c for c in REPEATED + REFUSED if "s[3" in c or "s.at" in c])
def test_writes_to_other_rows_are_no_obstacle(code, attach, interrupt):
    store, twin, model = attach(counters(), timeout=1), attach(), counters()
    interrupt(store, lambda: twin.at[0].update_(n=7, x=torch.rand(2)), times=-1)
    statement(code)(store), statement(code)(model)
    assert listed(store[1:].to_dict()) == listed(model[1:].to_dict())


@pytest.mark.parametrize("code", ["s[3] += 1", "s.at[3] += 1", "s.at[3]['inner'] += 1"])
def test_the_assignment_that_ends_an_operator_undoes_nothing(code, attach, interrupt):
    store, twin, writes = attach(counters()), attach(), []
    interrupt(store, lambda: writes.append(twin.at[3].add_(10)), times=2)
    statement(code)(store)
    assert store["inner", "y"][3] == 10 * len(writes) + 1


def test_per_row_values_are_not_put_back_over_newer_ones(attach, interrupt):
    store, twin = attach(counters()), attach()
    interrupt(store, lambda: twin.at[3].update_(note="new"))
    rows = store[[3]]
    rows += 1
    with refused("changed since they were read", error=StoreError):
        store[[3]] = rows
    assert store[3]["note"] == "new"


def test_copies_can_still_be_assigned(attach):
    store, twin = attach(counters()), attach()
    backup, x = store[:], store["x"]
    twin.add_(5)
    store["x"] = x
    assert not store["x"].any()
    store[:] = backup
    assert listed(store.to_dict()) == listed(counters().to_dict())
    for _ in range(2):
        x += 1
        store["x"] = x
    twin.zero_()
    store["x"] = x.add_(1).clone()
    assert store["x"].eq(3).all()

    row = store[0]
    row += 1
    store[0] = store[1]
    store[0] = store[2] = row
    assert store["n"].tolist() == [1, 0, 1, 0, 0, 0]
    row = store[3]
    row += 1
    row["n"] = row["n"] + 5
    store[3] = row
    assert store["n"][3] == 6


def test_kept_rows_follow_their_own_writes_and_others(attach):
    store, twin = attach(counters()), attach()
    rows = store[:2]
    x = rows["x"]
    rows["x"] += 1
    rows.zero_()
    rows["x"] += 1
    twin.add_(10)
    rows.add_(1)
    rows["x"] += 1
    assert store["x"][:, 0].tolist() == [13, 13, 10, 10, 10, 10] and x.eq(13).all()
    x += 1
    twin.add_(10)
    with refused("changed since they were read", error=StoreError, unchanged=store):
        rows.add_(1)


def test_unbatched_tensors(attach, interrupt):
    store, twin = attach(TensorDict(u=UnbatchedTensor(torch.zeros(2)), batch_size=[3])), attach()
    interrupt(store, lambda: twin.add_(10))
    store.add_(1)
    shared = store["u"]
    store.add_(100)
    shared += 1
    with refused("changed since they were read", error=StoreError):
        store["u"] = shared
    store["u"] += 1
    assert twin["u"].tolist() == [112, 112]


def test_typed_records_and_views_of_them(attach, interrupt):
    model = mixed(ids_of(4))
    store, twin = attach(model.to_tensordict()), attach()
    view = Mixed.from_tensordict(store)
    interrupt(store, lambda: twin.add_(10))
    view.add_(1)
    assert listed(store.to_dict()) == listed(model.add_(10).add_(1).to_dict())
    interrupt(store, lambda: attach().at[0].update_(id=5))
    with refused("changed since they were read", error=StoreError):
        view.id += 1


def test_each_store_and_each_local_tensor_is_updated_once(server, attach, interrupt):
    first, second, twin = (
        counters().to_store(uuid.uuid4().hex, server.url),
        attach(counters()),
        attach(),
    )
    both = TensorDict(a=first, b=second, c=torch.zeros(6), batch_size=[6])
    interrupt(second, lambda: twin.add_(10))
    both.add_(1)
    assert [both[key][0] for key in (("a", "n"), ("b", "n"), "c")] == [1, 11, 1]


def test_a_lazy_stack_on_a_store(attach, interrupt):
    uneven = lazy_stack([TensorDict(a=torch.zeros(n), b=torch.zeros(())) for n in (1, 2)])
    store, twin = attach(uneven), attach()
    interrupt(store[0], lambda: twin[1].add_(10))
    store.add_(1)
    assert twin["b"].tolist() == [1, 11]
    interrupt(store[0], lambda: twin[1].add_(10))
    with refused("changed since they were read", error=StoreError):
        store["b"] += 1
    store["b"] += 1
    assert twin["b"].tolist() == [2, 22]
    writes = []
    interrupt(store[0], lambda: writes.append(0), times=2)
    store[0] += 1
    assert len(writes) == 1 and twin["b"].tolist() == [3, 22]


def test_a_read_in_several_parts(attach, interrupt, monkeypatch):
    monkeypatch.setattr("typedtd._store.reading._READ_BYTES", 8)
    store, twin = attach(counters()), attach()
    interrupt(store, lambda: twin.at[5].add_(10))
    with refused("changed since they were read", error=StoreError):
        store["x"] += 1
    store["x"] += 1
    assert store["x"][:, 0].tolist() == [1, 1, 1, 1, 1, 11]


def test_an_update_that_never_gets_its_turn_gives_up(attach, interrupt):
    store, twin = attach(counters()), attach()
    store._data.handle.server.address = store._data.handle.server.address._replace(timeout=1e-9)
    interrupt(store, lambda: twin.at[3].add_(10), times=-1)
    with refused("each of 3 tries", "nothing was written", error=StoreError):
        store.add_(1)
    assert twin["n"].tolist() == [0, 0, 0, 30, 0, 0]


def test_threads_and_processes_lose_no_update(attach):
    store = attach(TensorDict(x=torch.zeros(4), batch_size=[4]))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add_ones, [store] * 3))
    assert store["x"].tolist() == [600] * 4
    workers = [FORK.Process(target=add_ones, args=(store,)) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert store["x"].tolist() == [1200] * 4
