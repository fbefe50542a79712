"""Lines come out of a file as Python's own reader gives them, wherever a block ends."""

import random

import pytest
from support import refused

from typedtd import FileFormatError
from typedtd._base import text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines(encoding, tmp_path, monkeypatch):
    rng, path = random.Random(0), tmp_path / "a"
    for block in range(1, 60):
        monkeypatch.setattr(text, "_BLOCK", block % 7 + 1)
        path.write_bytes("".join(rng.choices("aé😀\r\n\u2028\x0b", k=block - 1)).encode(encoding))
        with text.open_text(path) as lines, path.open(encoding=encoding, newline="") as expected:
            assert list(lines) == list(expected)


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_a_fault_far_down_is_met_last_and_has_its_line(end, tmp_path):
    path = tmp_path / "a"
    path.write_bytes((b"row" + end) * 50_000 + b"caf\xe9" + end)
    with text.open_text(path) as lines:
        assert next(lines) == "row" + end.decode()
        with refused("line 50001 is not UTF-8", "0xe9", "code page", error=FileFormatError):
            list(lines)
