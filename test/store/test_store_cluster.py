"""Stores on a real Redis Cluster of two nodes."""

import pytest
import torch
from servers import cluster
from support import Mixed, assert_rows, ids_of, mixed, refused

from typedtd import StoreError, TensorDictStore

PASSWORD = "hunter2"


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster"), PASSWORD) as running:
        yield running


@pytest.mark.parametrize("prefix", ["typedtd", "{app}", "a{"])
@pytest.mark.parametrize("name", ["steps", "{a}b", "{}", "a}b{c", "{", "é %s '\"\n]]"])
def test_any_name_through_any_node(nodes, name, prefix):
    (first, _), (second, _) = nodes
    url, options = first.url.replace("//", f"//:{PASSWORD}@"), {"prefix": prefix}
    mixed(ids_of(1)).to_store(name, url, **options)
    with refused("exists", error=FileExistsError):
        mixed(ids_of(1)).to_store(name, url, **options)
    options |= {"host": "127.0.0.1", "port": second.port, "password": PASSWORD}
    store = mixed(ids_of(3)).to_store(name, existsok=True, **options)
    store[1] = mixed(torch.tensor(9))
    assert_rows(Mixed.from_store(name, url, prefix=prefix), torch.tensor([0, 9, 2]))
    assert [key for _, client in nodes for key in client.scan_iter()] == [
        f"{prefix}:{name}".encode()
    ]
    TensorDictStore.delete(store)
    assert not any(client.dbsize() for _, client in nodes)


def test_a_store_is_followed_while_its_slot_moves(nodes):
    store = mixed(ids_of(2)).to_store("moving", nodes[0][0].url, password=PASSWORD)
    (_, old), (server, new) = sorted(nodes, key=lambda node: -node[1].dbsize())
    slot = old.execute_command("CLUSTER", "KEYSLOT", "typedtd:moving")
    old_id, new_id = [client.execute_command("CLUSTER", "MYID") for client in (old, new)]
    new.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", old_id)
    old.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", new_id)
    old.migrate("127.0.0.1", server.port, "typedtd:moving", 0, 5000, auth=PASSWORD)
    store[0] = mixed(torch.tensor(7))
    assert_rows(store, torch.tensor([7, 1]))
    for client in (new, old):
        client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", new_id)
    assert_rows(store, torch.tensor([7, 1]))
    TensorDictStore.delete(store)
    with refused("not on the server", error=StoreError):
        store[0]
