"""The wire format: its golden message, and what a receiver does with damaged ones."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from pictures import Picture, assert_pictures, pictures
from support import Mixed, assert_rows, ids_of, mixed, plain, refused

from typedtd import MessageError, MetaData, TensorDict
from typedtd._distributed import wire
from typedtd._distributed.messages import decode, encode
from typedtd._distributed.wire import Reception

GOLDEN = Path(__file__).parent / "golden"


def sent(record):
    return b"".join(map(wire.as_bytes, encode(record).frames()))


def received(data, cls=TensorDict, limit=wire.MAX_BYTES, allocate=None):
    reception = Reception("from a test", limit, allocate)
    for frame in reception.frames():
        part, data = data[: len(frame)], data[len(frame) :]
        frame[: len(part)] = wire.as_buffer(part)
    tensors = reception.plan.arrangement.views(reception.body)
    return decode(reception.plan, tensors, cls, "from a test", None)


def edited(change, record=None, **header):
    """A message whose checksums are right, whatever it says."""
    message = encode(plain(a=torch.ones(2)) if record is None else record)
    change(document := json.loads(message.descriptor))
    text = json.dumps(document).encode()
    digest = wire.digest_of(text)
    first = message.header._replace(**{"descriptor_bytes": len(text), "digest": digest, **header})
    return first.packed() + text + wire.as_bytes(message.body)[:-8] + digest


@pytest.mark.parametrize("name", ["message-1.bin", "message-1-checked.bin"])
def test_the_golden_messages(name):
    assert_rows(received((GOLDEN / name).read_bytes(), Mixed), ids_of(3))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_bit_for_bit():
    dtypes = {d for d in vars(torch).values() if isinstance(d, torch.dtype)}
    usable = [d for d in dtypes if not any(n in str(d) for n in ("q", "bits", "e2m1"))]
    usable = [d for d in usable if "int" not in str(d) or str(d)[-1] in "8" or d.itemsize > 1]
    bits = {str(d): torch.randint(2, (3, 2, d.itemsize), dtype=torch.uint8) for d in usable}
    own = TensorDict({str(d): bits[str(d)].view(d)[:, :, 0] for d in usable}, [3])
    copy = received(sent(own))
    assert len(usable) > 15 and list(copy.keys()) == list(own.keys())
    for key, expected in bits.items():
        assert copy[key].dtype is own[key].dtype
        assert torch.equal(copy[key][..., None].view(torch.uint8), expected)


def test_fields_share_one_buffer_and_no_version_counter():
    copy = received(sent(TensorDict(a=torch.ones(2), b=torch.ones(2), c=torch.tensor(1.0))))
    assert len({tensor.untyped_storage().data_ptr() for tensor in copy.values()}) == 1
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * copy["a"]).sum()
    copy["b"].add_(1), copy["c"].add_(1)
    loss.backward()
    assert weight.grad.tolist() == [1, 1]


def test_caches_mix_nothing_up():
    one, two = torch.ones(2), torch.zeros(2)
    received(sent(TensorDict(twin=one, other=one)))
    assert received(sent(TensorDict(twin=one, other=two)))["other"].tolist() == [0, 0]
    for value in (1, True, 1.0, 0.0, -0.0):
        assert repr(received(sent(TensorDict(m=MetaData(value))))["m"]) == repr(value)
    data = sent(TensorDict(m=MetaData([1])))
    received(data)["m"].append(2)
    assert received(data)["m"] == [1]


def test_a_class_that_is_not_defined_is_not_imported():
    def rename(document):
        document["tree"]["class"] |= {"name": "Unheard", "module": "this"}

    received(sent(mixed(ids_of(3))))  # which imports the JSON libraries
    with mock.patch("importlib.import_module", side_effect=AssertionError):
        copy = received(edited(rename, mixed(ids_of(3))))
    assert type(copy) is TensorDict
    assert_rows(copy, ids_of(3))


GOOD = sent(plain(a=torch.ones(2)))
DAMAGED = {
    "not a typedtd message": b"\x80\x04" + GOOD[2:],
    "wire version is 2": GOOD[:4] + b"\x02" + GOOD[5:],
    "header is truncated": GOOD[:20],
    "descriptor is truncated": GOOD[:70],
    "max_bytes is 10,000": edited(len, body_bytes=10**5),
    "descriptor has 200,000,000 bytes": edited(len, descriptor_bytes=2 * 10**8),
    "1,125,899,906,842,": edited(len, body_bytes=2**50),
    "body has 99 bytes": edited(len, body_bytes=99),
    "tensors need 8,000,000,000,008": edited(
        lambda d: d["tensors"].update(a=["float32", [2, 10**12]])
    ),
    "not a possible shape": edited(lambda d: d["tensors"].update(a=["float32", [-2]])),
    "dtype and shape of 'a'": edited(lambda d: d["tensors"].update(a=["object", [2]])),
    "does not start with the batch": edited(lambda d: d["tree"].update(batch=[3])),
    "unknown kind": edited(lambda d: d["tree"]["entries"]["a"].update(kind="pickle")),
    "not part of the record": edited(lambda d: d["tree"]["entries"].clear()),
    "'tree' is None": edited(dict.clear),
    "on an accelerator": edited(len, flags=wire.ON_DEVICE),
}


@pytest.mark.parametrize("phrase", DAMAGED)
def test_damage_is_refused_before_the_body_is_allocated(phrase):
    allocate = mock.Mock()
    with refused("from a test", phrase, error=MessageError):
        received(DAMAGED[phrase], limit=10_000, allocate=allocate)
    allocate.assert_not_called()


def test_draining_takes_one_frame_of_memory(monkeypatch):
    data = sent(plain(a=torch.ones(1000)))
    monkeypatch.setattr(wire, "FRAME_BYTES", 100)
    monkeypatch.setattr(wire, "empty_buffer", allocate := mock.Mock(wraps=wire.empty_buffer))
    with pytest.raises(MessageError):
        received(data, limit=10)
    assert max(call.args[0] for call in allocate.call_args_list) == 100


def test_every_truncation_is_refused():
    for length in range(len(GOOD)):
        with pytest.raises(MessageError):
            received(GOOD[:length])


def test_every_flipped_bit_is_refused():
    for at in range(8 * len(GOOD)):
        data = bytearray(GOOD)
        data[at // 8] ^= 1 << at % 8
        with pytest.raises(MessageError):
            received(bytes(data))


def test_damage_that_shows_on_decoding():
    with refused("schema of Mixed is damaged", error=MessageError):
        received(edited(lambda d: d["tree"]["class"]["schema"].clear(), mixed(ids_of(2))), Mixed)
    with refused("members of its lazy stack", error=MessageError):
        received(edited(lambda d: d.update(stack={"dim": 0})))


def test_rows_with_several_ragged_dimensions():
    assert_pictures(received(sent(pictures([4, 0, 2])[1:]), Picture), [0, 2])
    assert_pictures(received((GOLDEN / "images-1.bin").read_bytes(), Picture), [0, 1, 2])
