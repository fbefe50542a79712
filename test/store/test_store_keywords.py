"""tensordict's ways to name, make and remove a store."""

import pytest
import redis
import redis.asyncio
import torch
from support import Inner, assert_rows, ids_of, mixed, refused

from typedtd import LazyStackedTensorDictStore, StoreError, TensorDict, TensorDictStore, lazy_stack


@pytest.fixture
def at(server):
    return {"host": "127.0.0.1", "port": server.port}


def test_a_store_without_a_name_gets_one(at):
    store, other = (mixed(ids_of(3)).to_store(**at, db=2, backend="dragonfly") for _ in range(2))
    assert store.store_name != other.store_name
    assert store.inner.store_name == store.store_name and store.to_local().store_name is None
    assert_rows(TensorDictStore.from_store(td_id=store.store_name, db=2, **at), ids_of(3))
    with refused("not on the server", error=StoreError):
        TensorDict.from_store(store.store_name, **at)


def test_closing_loses_nothing_and_clearing_removes_the_store(at, server):
    store = TensorDictStore(batch_size=[2], cache_metadata=False, client_name="closing", **at)
    store["a"] = torch.ones(2)
    ours = [c["id"] for c in server.client().client_list() if c["name"] == "closing"]
    store.close()
    assert store["a"].tolist() == [1, 1]
    now = [c["id"] for c in server.client().client_list() if c["name"] == "closing"]
    assert max(map(int, now)) > max(map(int, ours))
    store.clear_redis()
    with refused("not on the server", error=StoreError):
        store["a"]
    with refused("a record on a store", error=TypeError):
        TensorDict().clear_redis()


def test_the_constructors(at):
    values = {"a": torch.zeros(3, 2)}
    for store in (
        TensorDictStore.from_dict(values, batch_dims=1, **at),
        TensorDictStore.from_tensordict(TensorDict(values, [3]), **at),
        TensorDictStore.from_schema({"a": ([2], torch.float32)}, batch_size=[3], **at),
    ):
        assert isinstance(store, TensorDictStore)
        assert not isinstance(store, LazyStackedTensorDictStore)
        store[1] = TensorDict(a=torch.ones(2))
        assert TensorDict.from_store(store.store_name, **at)["a"].sum(1).tolist() == [0, 2, 0]


@pytest.mark.parametrize("cls", [Inner, "support.Inner"])
def test_a_class_as_a_keyword(at, cls):
    name = Inner(x=torch.ones(1, 2)).to_store(**at).store_name
    assert type(TensorDictStore.from_store(td_id=name, tensorclass_cls=cls, **at)) is Inner


@pytest.mark.parametrize("kind", [redis.Redis, redis.asyncio.Redis])
def test_a_client_gives_its_address(at, kind):
    store = TensorDict(a=1).to_store(client=kind(db=3, **at))
    assert TensorDict.from_store(store.store_name, db=3, **at)["a"] == 1


def test_arguments_that_are_refused(at):
    with refused("needs the store's name", error=TypeError):
        TensorDict.from_store(**at)
    with refused("only one of them", error=TypeError):
        TensorDict().to_store("a", td_id="b", **at)
    with refused("'memcached'", error=ValueError):
        TensorDict().to_store(backend="memcached", **at)
    with refused("a redis client", error=TypeError):
        TensorDict().to_store(client=object(), **at)
    with refused("a class of records", error=TypeError):
        TensorDict.from_store("a", tensorclass_cls=int, **at)
    with refused("a lazy stack", error=TypeError):
        LazyStackedTensorDictStore.from_lazy_stack(TensorDict(), **at)


def test_the_members_of_a_lazy_store_may_come_to_differ(at):
    store = LazyStackedTensorDictStore(count=2, inner_batch_size=[3], stack_dim=1, **at)
    assert isinstance(store, LazyStackedTensorDictStore) and store.batch_size == (3, 2)
    store[:, 0] = TensorDict(a=torch.ones(3, 1), batch_size=[3])
    store[:, 1] = TensorDict(a=torch.ones(3, 4), b=torch.ones(3), batch_size=[3])
    again = LazyStackedTensorDictStore.from_store(td_id=store.store_name, **at)
    assert [member["a"].shape[1] for member in again.unbind(1)] == [1, 4]
    assert "b" not in again[:, 0] and not isinstance(again.to_local(), TensorDictStore)


def test_a_lazy_stack_of_like_members(at):
    stack = lazy_stack(list(mixed(ids_of(2, 3)).unbind(0)))
    store = LazyStackedTensorDictStore.from_lazy_stack(stack, td_id="alike", **at)
    assert isinstance(store, LazyStackedTensorDictStore)
    assert_rows(store.to_local(), ids_of(2, 3))
    store.clear_redis()
    assert not isinstance(stack.to_store(**at), LazyStackedTensorDictStore)
