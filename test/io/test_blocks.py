"""Version 3 of the record file has a checksum for each block of a tensor."""

import json
import shutil
import signal
import sys
import zlib

import pytest
import safetensors.torch
import torch
from harm import flip, in_a_fork
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, Inner, Mixed, assert_rows, ids_of, mixed, refused

import typedtd
from typedtd import FileFormatError, TensorDict
from typedtd._io.formats.recordfile.sums import Sums, block_size, digits_for

GOLDEN = ROOT / "test/io/golden/blocks-v3.safetensors"
BLOCK = 1 << 14
ROWS = Inner(x=ids_of(10_000, 2).float())


def notes_of(path):
    data = path.read_bytes()
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]


def naive_sums(data, block):
    starts = range(0, len(data) or 1, block)
    return "".join([f"{zlib.crc32(data[at : at + block]):08x}" for at in starts])


@pytest.fixture
def path(tmp_path):
    ROWS.save(tmp_path / "r")
    return tmp_path / "r"


@given(st.lists(st.binary(max_size=20)), st.sampled_from([1, 4, 8, 1000]))
def test_sums_of_pieces_of_any_size(pieces, block):
    sums = Sums(block)
    for piece in pieces:
        sums.add(piece)
    data = b"".join(pieces)
    assert sums.text() == naive_sums(data, block)
    assert len(sums.text()) == digits_for(len(data), block)


def test_the_file_is_as_the_manual_says(path):
    notes = notes_of(path)
    stated = json.loads(notes["typedtd.checksums"])
    assert (notes["typedtd.version"], stated["block"]) == ("3", BLOCK)
    assert stated["tensors"] == {"x": naive_sums(ROWS.x.numpy().tobytes(), BLOCK)}
    typedtd.assert_close(Inner(**safetensors.torch.load_file(path)), ROWS)


def test_a_file_that_gains_nothing_from_blocks_has_none(tmp_path):
    narrow = TensorDict({f"k{at}": torch.ones(1000) for at in range(30)}, batch_size=[1000])
    for record in (ROWS[:8000], TensorDict(weights=ROWS.x), narrow):
        record.save(tmp_path / "r")
        assert notes_of(tmp_path / "r")["typedtd.version"] == "1"


def test_the_header_and_a_block_of_a_huge_file_are_small():
    assert digits_for(100 * 10**9, block_size(100 * 10**9)) < block_size(100 * 10**9) == 1 << 20


def test_the_golden_file(tmp_path):
    assert_rows(Mixed.load(GOLDEN), ids_of(12))
    with Mixed.load_memmap(shutil.copy(GOLDEN, tmp_path / "r")) as record:
        record.wide.neg_()
    assert Mixed.load(tmp_path / "r").wide.equal(-mixed(ids_of(12)).wide)


def test_any_flipped_bit_of_the_checksums_or_the_version(tmp_path):
    data, path = GOLDEN.read_bytes(), shutil.copy(GOLDEN, tmp_path / "r")
    start, version = data.index(b'\\"block'), data.index(b'"typedtd.version":"') + 19
    places = [(at, at % 8) for at in range(start, data.index(b"}}", start))]
    for at, bit in places + [(version, bit) for bit in range(8)]:
        flip(path, at, bit)
        with pytest.raises(FileFormatError):
            Mixed.load(path)
        flip(path, at, bit)


def test_swapped_blocks(path):
    data = path.read_bytes()
    at = len(data) - ROWS.x.nbytes
    first, second = data[at : at + BLOCK], data[at + BLOCK : at + 2 * BLOCK]
    path.write_bytes(data[:at] + second + first + data[at + 2 * BLOCK :])
    with refused("the data of x fails its checksum", error=FileFormatError):
        Inner.load(path)


def test_a_new_map_gets_the_checksums_that_save_gives(tmp_path, path):
    with ROWS.memmap_like(tmp_path / "new.safetensors") as record:
        record.x.copy_(ROWS.x)
    assert (tmp_path / "new.safetensors").read_bytes() == path.read_bytes()


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_kill(path):
    def write():
        record = Inner.load_memmap(path)
        record.x[-1] = 7
        signal.raise_signal(signal.SIGKILL)

    assert in_a_fork(write) == -signal.SIGKILL
    with refused("not closed", error=FileFormatError):
        Inner.load(path)
    with Inner.load_memmap(path, verify=False):
        pass
    assert Inner.load(path).x[-1].tolist() == [7, 7]
