"""Text files, in each encoding and compression."""

import contextlib
import gzip
import random

import pyarrow as pa
import pytest
import torch
from support import refused

import typedtd
from typedtd import FileFormatError, TensorDict
from typedtd._base import text
from typedtd._cli import main
from typedtd._io.formats.text import text_lines, utf8_blocks

CODECS = {".gz": "gzip", ".zst": "zstd"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_are_those_of_python_wherever_a_block_ends(encoding, tmp_path, monkeypatch):
    rng, path = random.Random(0), tmp_path / "a"
    for block in range(1, 60):
        monkeypatch.setattr(text, "_BLOCK", block % 7 + 1)
        path.write_bytes("".join(rng.choices("aé😀\r\n\u2028\x0b", k=block - 1)).encode(encoding))
        with path.open(encoding=encoding, newline="") as file:
            expected = list(file)
        assert list(text_lines(path)) == expected
        blocks = utf8_blocks(path, block % 7 + 1)
        assert [line.decode() for each in blocks for line in each.splitlines(True)] == expected


@pytest.mark.parametrize("read", [text_lines, utf8_blocks])
@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_a_fault_far_down_is_met_last_and_has_its_line(read, end, tmp_path):
    path = tmp_path / "a.gz"
    path.write_bytes(gzip.compress((b"row" * 9 + end) * 50_000 + b"caf\xe9" + end))
    parts = read(path)
    assert next(parts)
    with refused("line 50001 is not UTF-8", "0xe9", "code page", error=FileFormatError):
        list(parts)


@pytest.mark.parametrize("ending", CODECS)
@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".json", ".jsonl", ".NDJSON"])
def test_compressed_text(suffix, ending, tmp_path):
    record = TensorDict(x=torch.arange(500), batch_size=[500])
    plain, packed = tmp_path / f"a{suffix}", tmp_path / f"a{suffix}{ending}"
    record.save(plain)
    record.save(packed)
    assert pa.input_stream(packed, CODECS[ending]).read() == plain.read_bytes()
    assert typedtd.load(packed)["x"].tolist() == list(range(500))
    assert main(["convert", str(packed), str(tmp_path / "b.csv.gz")]) == 0
    assert len(gzip.decompress((tmp_path / "b.csv.gz").read_bytes()).splitlines()) == 501

    whole = packed.read_bytes()
    for damaged in whole[:-3], whole[: len(whole) // 2], plain.read_bytes():
        packed.write_bytes(damaged)
        with refused(packed.name, "cut short, damaged", CODECS[ending], error=FileFormatError):
            typedtd.load(packed)


@pytest.mark.parametrize("ending", CODECS)
def test_a_flipped_bit_never_gives_other_text(ending, tmp_path):
    path = tmp_path / f"a.jsonl{ending}"
    TensorDict(x=torch.arange(20) ** 7, batch_size=[20]).save(path)
    whole, original = path.read_bytes(), b"".join(utf8_blocks(path))
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with contextlib.suppress(FileFormatError):
            assert b"".join(utf8_blocks(path)) == original
    path.write_bytes(whole * 2)
    assert b"".join(utf8_blocks(path)) == original * 2
