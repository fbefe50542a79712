"""A damaged file gets a quick error that names it and the cause, and is left as it is."""

import contextlib
import json
import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Mixed, ids_of, mixed, refused

import typedtd
from typedtd import FileFormatError, ValidationError
from typedtd._cli import main


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    path = tmp_path_factory.mktemp("good") / "r"
    mixed(ids_of(4)).save(path)
    return path.read_bytes()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "damaged.safetensors"


def framed(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def unframed(raw):
    end = 8 + int.from_bytes(raw[:8], "little")
    return json.loads(raw[8:end]), raw[end:]


def edited(edit):
    def damage(raw):
        header, data = unframed(raw)
        document = json.loads(header["__metadata__"]["typedtd.record"])
        edit(header, document)
        header["__metadata__"]["typedtd.record"] = json.dumps(document)
        return framed(header, data)

    return damage


def nested(depth, wrap, core):
    for _ in range(depth):
        core = wrap(core)
    return core


def one_tensor(**changes):
    entry = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1], **changes}
    return lambda raw: framed({"a": entry}, b"0")


DEEP = nested(70, lambda n: {"kind": "record", "batch": [4], "entries": {"n": n}}, None)
DAMAGE = [
    (lambda raw: b"", "truncated"),
    (lambda raw: raw[:100], "truncated: its header has 92 of"),
    (lambda raw: raw[:-1], "truncated"),
    (lambda raw: raw + b"\0", "1 bytes after its last tensor"),
    (lambda raw: b"obs,action\n1,2\n", "not a safetensors file"),
    (lambda raw: b"PK\x03\x04" + bytes(50), "zip archive"),
    (lambda raw: (10**8 + 1).to_bytes(8, "little") + b"{}", "limit of 100,000,000"),
    (lambda raw: framed(b"{not json"), "not JSON"),
    (lambda raw: framed(b'{"\xff": 1}'), "not JSON"),
    (lambda raw: framed(b"[]"), "not a JSON object"),
    (lambda raw: framed(b'{"a":' + b"[" * 10**6), "nests more than"),
    (lambda raw: framed(b'{"a": 1, "a": 2}'), "twice"),
    (one_tensor(dtype="F6_E2M3"), "unsupported dtype"),
    (one_tensor(shape=[2**62, 2**62, 0]), "not a possible shape"),
    (one_tensor(shape=[-1]), "not a possible shape"),
    (one_tensor(data_offsets=[5, 6]), "follows a gap"),
    (edited(lambda h, d: h["wide"].update(dtype="I32")), "'wide' was saved as float32"),
    (edited(lambda h, d: h["wide"].update(shape=[4, 3, 2])), "now says float32 [4, 3, 2]"),
    (edited(lambda h, d: h["wide"].update(shape=[4, 3, 3])), "need 144"),
    (edited(lambda h, d: h.update(twin=h["id"])), "overlaps"),
    (edited(lambda h, d: h.update(renamed=h.pop("id"))), "the tensor"),
    (edited(lambda h, d: h["__metadata__"].update({"typedtd.version": "9"})), "upgrade typedtd"),
    (edited(lambda h, d: d["tree"].update(batch=[5])), "does not start with the batch size [5]"),
    (edited(lambda h, d: d["tree"]["entries"].pop("id")), "'id' is not part of the record"),
    (edited(lambda h, d: d["tree"]["entries"].update(deep=DEEP)), "nest more than 64"),
    (
        edited(lambda h, d: d["tree"]["entries"]["tag"].update(value=nested(70, lambda v: [v], 0))),
        "nests more than 64",
    ),
    (
        edited(lambda h, d: d["tree"]["entries"]["tag"].update(value={"$call": "print"})),
        "malformed",
    ),
]


@pytest.mark.parametrize(("damage", "cause"), DAMAGE, ids=[cause for _, cause in DAMAGE])
def test_damage_is_named(good, path, damage, cause):
    path.write_bytes(damage(good))
    with refused(str(path), cause, error=FileFormatError):
        Mixed.load(path)
    assert path.read_bytes() == damage(good)


@pytest.mark.parametrize(("name", "field"), [("inner.x", "inner.x"), ("note:offsets", "note")])
def test_verify_names_the_field_of_a_flipped_byte(good, path, name, field):
    header, data = unframed(good)
    raw = bytearray(good)
    raw[len(good) - len(data) + header[name]["data_offsets"][0] + 9] ^= 1
    path.write_bytes(raw)
    with refused(f"the data of {field} fails its checksum", error=FileFormatError):
        Mixed.load(path, verify=True)


def test_a_file_names_no_code_to_run(good, path):
    value = {"$object": ["os.system", "exit 1"]}
    path.write_bytes(edited(lambda h, d: d["tree"]["entries"]["tag"].update(value=value))(good))
    assert typedtd.load(path, verify=False)["tag"] == "exit 1"


@settings(max_examples=400)
@given(data=st.data())
def test_any_flipped_bit_is_noticed(good, path, data):
    raw = bytearray(good)
    raw[data.draw(st.randoms(use_true_random=False)).randrange(len(raw))] ^= 1 << data.draw(
        st.integers(0, 7)
    )
    path.write_bytes(raw)
    with contextlib.suppress(FileFormatError, ValidationError):
        Mixed.load(path, verify=False)
    with pytest.raises(FileFormatError):
        Mixed.load(path)


def noted(**changes):
    def junk(raw):
        header, data = unframed(raw)
        header["__metadata__"] |= {f"typedtd.{key}": make() for key, make in changes.items()}
        return framed(header, data)

    return junk


def many(item, size=8 << 20):
    return ",".join([item] * (size // (len(item) + 1)))


def numbered(item):
    return ",".join([f'"{at}":{item}' for at in range((8 << 20) // (len(item) + 9))])


ONE_BYTE = json.dumps({"dtype": "U8", "shape": [1], "data_offsets": [0, 1]})
LONG_JUNK = {
    "no JSON": lambda raw: framed(b"{" + b"x" * (8 << 20)),
    "a list": lambda raw: framed(f"[{many('{}')}]".encode()),
    "a long entry": lambda raw: framed(f'{{"a":[{many("[]")}]}}'.encode()),
    "a long shape": lambda raw: framed(f'{{"a":{{"shape":[{many("1")}]}}}}'.encode()),
    "many entries": lambda raw: framed(f"{{{numbered('{}')}}}".encode()),
    "overlaps": lambda raw: framed(f"{{{numbered(ONE_BYTE)}}}".encode(), b"0"),
    "many notes": lambda raw: framed(f'{{"__metadata__":{{{numbered("[]")}}}}}'.encode()),
    "record": noted(record=lambda: f'{{"schema":{{"a":[{many("{}")}]}}}}'),
    "record without checksums": noted(record=lambda: f"[{many('{}')}]", checksums=lambda: "null"),
    "checksums": noted(checksums=lambda: f"[{many('{}')}]"),
}


def peak_of_refusing(path):
    tracemalloc.start()
    try:
        with refused(str(path), error=FileFormatError):
            typedtd.load(path)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("junk", LONG_JUNK.values(), ids=LONG_JUNK)
def test_a_long_header_of_junk_is_not_parsed(good, path, junk):
    path.write_bytes(junk(good))
    assert peak_of_refusing(path) < 4 * path.stat().st_size


def test_a_long_manifest_of_junk_is_not_parsed(tmp_path):
    size = (tmp_path / "typedtd-dataset.json").write_text(f'{{"shards":[{many("{}")}]}}')
    assert peak_of_refusing(tmp_path) < 4 * size


def test_a_long_header_that_is_sound(path):
    tensors = {f"{'n' * 400}{at}": torch.tensor(at) for at in range(3000)}
    for record in (
        typedtd.TensorDict(tensors, note="x"),
        mixed(ids_of(2)).replace(tag="x" * 2**21),
    ):
        record.save(path)
        typedtd.assert_close(type(record).load(path), record)


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], (dict, list)):
            yield from places(node[key])


JUNK = [
    None,
    True,
    -1,
    0,
    2**70,
    1.5,
    "",
    "id",
    "record",
    "note:offsets",
    [],
    [1],
    [[]],
    {},
    {"a": 1},
]


@settings(max_examples=400)
@given(data=st.data())
def test_any_edit_of_the_structure_gets_a_clear_error(good, path, data):
    def edit(header, document):
        node, key = data.draw(
            st.sampled_from(list(places([document["tree"], document["tensors"]])))
        )
        node[key] = data.draw(st.sampled_from(JUNK))

    path.write_bytes(edited(edit)(good))
    for load in (Mixed.load, typedtd.load):
        with contextlib.suppress(FileFormatError, ValidationError):
            assert torch.cat([load(path, verify=False).flatten()]).validate().ndim == 1
    assert main(["inspect", str(path)]) in (0, 1)
