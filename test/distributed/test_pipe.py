"""Pipes on real UCXX endpoints, over TCP on loopback."""

import asyncio
import importlib.util
import os
import sys
from ipaddress import ip_address
from unittest import mock

import pytest
import torch
from servers import free_port
from support import Inner, Mixed, assert_rows, ids_of, mixed, plain, refused

from typedtd import MessageError, TensorDict, TensorDictPipe
from typedtd._distributed import admission
from typedtd._distributed.messages import encode


@pytest.fixture(scope="module")
def ucxx():
    if importlib.util.find_spec("ucxx") is None:
        (pytest.fail if "TYPEDTD_NO_SKIPS" in os.environ else pytest.skip)(
            "ucxx is not installed, so pipes are untested"
        )
    import ucxx

    ucxx.init({"TLS": "tcp,self", "NET_DEVICES": "lo"})
    return ucxx


async def connected(**options):
    listening = asyncio.ensure_future(TensorDictPipe.listen(port := free_port(), **options))
    await asyncio.sleep(0)
    return await TensorDictPipe.connect("127.0.0.1", port), await listening


def on_pipes(**options):
    def decorate(body):
        async def session():
            near, far = await connected(**options)
            async with near, far:
                await body(near, far)

        return lambda ucxx: asyncio.run(asyncio.wait_for(session(), 20))

    return decorate


async def passed(record, near, far, into=None):
    return (await asyncio.gather(record.asend(near), far.arecv(into)))[1]


@on_pipes()
async def test_records_go_both_ways(near, far):
    for pipes in ((near, far), (far, near)):
        copy = await passed(mixed(ids_of(2, 3)), *pipes)
        assert type(copy) is Mixed
        assert_rows(copy, ids_of(2, 3))
    large = plain(a=torch.rand(1 << 20))
    assert torch.equal((await passed(large, near, far))["a"], large["a"])
    assert not list((await passed(TensorDict(), near, far)).keys())


@on_pipes()
async def test_records_can_be_kept(near, far):
    kept = [await passed(plain(a=torch.full([4], n)), near, far) for n in range(3)]
    await passed(plain(a=torch.full([4], 9)), near, far, plain(a=torch.full([4], 0)))
    assert [record["a"].tolist() for record in kept] == [[0] * 4, [1] * 4, [2] * 4]


@on_pipes(reuse_buffer=True)
async def test_the_buffer_is_reused_while_the_layout_holds(near, far):
    first = await passed(plain(a=torch.ones(4)), near, far)
    loss = (torch.ones(4, requires_grad=True) * first["a"]).sum()
    second = await passed(plain(a=torch.zeros(4)), near, far)
    assert first["a"].data_ptr() == second["a"].data_ptr()
    with refused("modified by an inplace operation", error=RuntimeError):
        loss.backward()
    third = await passed(plain(a=torch.ones(5)), near, far)
    assert second["a"].tolist() == [0] * 4 and third["a"].tolist() == [1] * 5


@on_pipes(reuse_buffer=True)
async def test_a_clone_keeps_its_ragged_lengths(near, far):
    def ragged(*lengths):
        return TensorDict({"a": list(torch.arange(4).split(lengths))}, [2, -1])

    for ids in (torch.tensor([1, 3]), torch.tensor([3, 1])):
        kept = (await passed(TensorDict(n=mixed(ids)), near, far)).clone()
        await passed(TensorDict(n=mixed(ids.flip(0))), near, far)
        assert_rows(kept["n"], ids)
    kept = (await passed(ragged(1, 3), near, far)).clone()
    await passed(ragged(3, 1), near, far)
    assert kept[1]["a"].tolist() == [1, 2, 3]


@on_pipes()
async def test_receiving_into_a_record(near, far):
    own = mixed(ids_of(3))
    await mixed(ids_of(3, start=5)).asend(near)
    assert await own.arecv(far) is own
    assert_rows(await passed(mixed(ids_of(4)), near, far, own), ids_of(4))
    assert_rows(own, ids_of(3, start=5))


@on_pipes(max_bytes=10_000)
async def test_the_pipe_outlives_a_refusal(near, far):
    with refused("max_bytes is 10,000", error=MessageError):
        await passed(plain(a=torch.ones(100_000)), near, far)
    with refused("x: expected this field, found none from the pipe"):
        await passed(mixed(ids_of(2)), near, far, Inner.zeros([2]))
    assert_rows(await passed(mixed(ids_of(2)), near, far), ids_of(2))


@on_pipes()
async def test_a_timeout_loses_nothing(near, far):
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(far.arecv(), 0.05)
    assert_rows(await passed(mixed(ids_of(2)), near, far), ids_of(2))


@on_pipes()
async def test_a_cancelled_call_refuses_nothing(near, far):
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(Inner.zeros([2]).arecv(far), 0.05)
    await mixed(ids_of(2)).asend(near)
    await asyncio.wait([far._arriving])
    assert_rows(await far.arecv(), ids_of(2))


def test_a_receive_that_outlives_its_event_loop(ucxx):
    async def give_up(record=None):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(far.arecv(), 0.05)
        if record is not None:
            await record.asend(near)
            await asyncio.wait([far._arriving], timeout=20)

    near, far = asyncio.run(connected())
    with near, far:
        asyncio.run(give_up(mixed(ids_of(2))))
        assert_rows(far.recv(), ids_of(2))
        asyncio.run(give_up())
        with refused("an event loop ended during a receive", error=RuntimeError):
            far.recv()
        with refused("closed", error=ConnectionError):
            far.recv()


@on_pipes()
async def test_concurrent_sends_and_iteration(near, far):
    await asyncio.gather(*[near.asend(plain(a=torch.full([n], n))) for n in (1, 2, 3)])
    seen = []
    async for record in far:
        seen.append(record["a"].tolist())
        if len(seen) == 3:
            await near.aclose()
    assert seen == [[1], [2, 2], [3, 3, 3]]
    with refused("closed", error=ConnectionError):
        await near.asend(TensorDict())


@on_pipes()
async def test_a_stranger_closes_the_pipe(near, far):
    await near._endpoint.send(b"GET / HTTP/1.1".ljust(48))
    with refused("not a typedtd message", error=MessageError):
        await far.arecv()
    with refused("closed", error=ConnectionError):
        await far.arecv()


@on_pipes()
async def test_a_short_body(near, far):
    header, descriptor, body = encode(plain(a=torch.ones(4))).frames()
    for frame in (header, descriptor, body[:-3]):
        await near._endpoint.send(frame.numpy())
    with refused("truncated", error=MessageError):
        await far.arecv()


@on_pipes()
async def test_a_sender_that_stops_halfway(near, far):
    await near._endpoint.send(encode(plain(a=torch.ones(4))).frames()[0].numpy())
    receiving = asyncio.ensure_future(far.arecv())
    await asyncio.sleep(0.2)
    await near.aclose()
    with refused("truncated", error=MessageError):
        await receiving
    with refused("await arecv()", error=RuntimeError):
        far.recv()


def test_without_an_event_loop(ucxx):
    near, far = asyncio.run(connected())
    with near, far:
        own = mixed(ids_of(2))
        mixed(ids_of(2, start=3)).send(near)
        assert own.recv(far) is own
    assert_rows(own, ids_of(2, start=3))


@on_pipes()
async def test_a_damaged_body(near, far):
    header, descriptor, body = encode(plain(a=torch.ones(4))).frames()
    body[0] ^= 1
    for frame in (header, descriptor, body):
        await near._endpoint.send(frame.numpy())
    with refused("body is damaged", error=MessageError):
        await far.arecv()
    assert_rows(await passed(mixed(ids_of(2)), near, far), ids_of(2))


# Who may connect


def on_listener(**options):
    """The body tries peers that are refused, and then gives the pipe of one that is taken."""

    def decorate(body):
        async def session(monkeypatch):
            listening = asyncio.ensure_future(TensorDictPipe.listen(port := free_port(), **options))
            await asyncio.sleep(0)
            async with await body(port, monkeypatch) as near, await listening as far:
                assert_rows(await passed(mixed(ids_of(2)), near, far), ids_of(2))

        return lambda ucxx, monkeypatch: asyncio.run(asyncio.wait_for(session(monkeypatch), 20))

    return decorate


async def assert_turned_away(host, port, phrase, record=None):
    async with await TensorDictPipe.connect(host, port) as pipe:
        if record is not None:
            await record.asend(pipe)
        with refused("the listener has refused this end", phrase, error=RuntimeError):
            await pipe.arecv()


@on_pipes()
async def test_ucx_tells_both_addresses(near, far):
    assert list(map(str, admission.ends_of(far._endpoint))) == ["127.0.0.1"] * 2


def test_a_peer_that_has_sent_and_gone(ucxx, monkeypatch):
    async def check_late(gate, endpoint):
        while not endpoint.closed:
            await asyncio.sleep(0.01)
        await check(gate, endpoint)

    async def session():
        listening = asyncio.ensure_future(TensorDictPipe.listen(port := free_port()))
        await asyncio.sleep(0)
        async with await TensorDictPipe.connect("127.0.0.1", port) as near:
            await TensorDict(n=7).asend(near)
        async with await listening as far:
            return [record["n"] async for record in far]

    check = admission.Gate.check
    monkeypatch.setattr(admission.Gate, "check", check_late)
    assert asyncio.run(asyncio.wait_for(session(), 20)) == [7]


@on_listener()
async def test_only_local_peers_by_default(port, monkeypatch):
    with monkeypatch.context() as patch:
        for ends in (("192.0.2.1", "192.0.2.2"), ("127.0.0.1", "192.0.2.2")):
            patch.setattr(admission, "ends_of", mock.Mock(return_value=map(ip_address, ends)))
            await assert_turned_away("127.0.0.1", port, "it came from 192.0.2.2")
    return await TensorDictPipe.connect("127.0.0.1", port)


@on_listener(host="127.0.0.1")
async def test_a_named_host(port, monkeypatch):
    other = asyncio.ensure_future(TensorDictPipe.listen(spare := free_port(), host="127.0.0.2"))
    await asyncio.sleep(0)
    await assert_turned_away("127.0.0.1", spare, "it came to 127.0.0.1")
    assert other.cancel()
    return await TensorDictPipe.connect("127.0.0.1", port)


@on_listener(host="0.0.0.0")
async def test_every_address(port, monkeypatch):
    monkeypatch.setattr(admission, "ends_of", None)
    return await TensorDictPipe.connect("127.0.0.1", port)


@on_listener(secret="sesame")
async def test_a_secret(port, monkeypatch):
    monkeypatch.setattr(admission, "ends_of", None)  # a peer that has it may be anywhere
    with refused("another secret", error=ConnectionError):
        await TensorDictPipe.connect("127.0.0.1", port, secret="barley")
    await assert_turned_away("127.0.0.1", port, "no secret", TensorDict())
    with monkeypatch.context() as patch:
        patch.setattr(admission, "PATIENCE", 0.05)
        await assert_turned_away("127.0.0.1", port, "in time")
    async with await TensorDictPipe.connect("127.0.0.1", port):  # it keeps none waiting
        return await TensorDictPipe.connect("127.0.0.1", port, secret=b"sesame")


@on_listener()
async def test_a_second_peer(port, monkeypatch):
    first = await TensorDictPipe.connect("127.0.0.1", port)
    await assert_turned_away("127.0.0.1", port, "the pipe has its peer")
    return first


def test_bad_hosts_and_secrets():
    for options, phrase in [({"host": ""}, "host is a name"), ({"secret": ""}, "secret is empty")]:
        with refused(phrase, error=ValueError):
            asyncio.run(TensorDictPipe.listen(0, **options))


def test_a_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ucxx", None)
    with refused("`ucxx` extra", error=ImportError):
        asyncio.run(TensorDictPipe.connect("127.0.0.1", free_port()))
