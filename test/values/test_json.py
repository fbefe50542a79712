"""JSON has one module, which gives the same values with and without orjson."""

import json as standard
import math
import random
import re
import struct
import subprocess
import sys

import pytest
from support import ROOT

from typedtd._values import json
from typedtd._values.codec import encode

ODD = [2**63, 2**64, -(2**63) - 1, 10**30, -0.0, 1e16, 1e-7, math.nan, math.inf, "\ud800", "é\x7f"]


def drawn(rng, depth=0):
    kind = rng.randrange(8 if depth < 3 else 6)
    if kind > 5:
        items = [drawn(rng, depth + 1) for _ in range(rng.randrange(4))]
        return items if kind == 6 else {rng.choice("abc"): item for item in items}
    number = struct.unpack("d", rng.randbytes(8))[0]
    return [None, True, rng.getrandbits(rng.randrange(1, 80)), number, "text", rng.choice(ODD)][
        kind
    ]


def texts(rng):
    """Sound ones, and some with a repeated key or a missing character."""
    for _ in range(1500):
        text = json.compact(drawn(rng))
        at = rng.randrange(len(text))
        yield from (text, text.replace('"b"', '"a"'), text[:at] + text[at + 1 :])


def outcome(load, text):
    try:
        return repr(load(text))
    except ValueError as error:
        return type(error), str(error)


@pytest.fixture
def without_orjson(monkeypatch):
    def hide():
        monkeypatch.setitem(sys.modules, "orjson", None)
        json._library.cache_clear()

    yield hide
    json._library.cache_clear()


def test_values_and_errors_are_the_same_without_orjson(without_orjson):
    pytest.importorskip("orjson")
    rows = [text.encode() for text in texts(random.Random(0))]
    headers = [b'["%b",%b]' % (b"x" * 3000, row) for row in rows]

    def outcomes():
        return (
            [outcome(json.load_row, memoryview(row)) for row in rows],
            [outcome(json.load_header, header) for header in headers],
        )

    assert json._load_exactly(b'{"a":[1]}') == {"a": [1]}
    quick = outcomes()
    without_orjson()
    assert json._load_exactly(b'{"a":[1]}') is None
    assert quick == outcomes()
    assert quick[1] == [outcome(json.load_unique, header.decode()) for header in headers]


def test_what_is_written_is_read_back():
    rng = random.Random(1)
    for value in [drawn(rng) for _ in range(1000)]:
        assert repr(json.load_row(json.dump_row(encode(value)))) == repr(encode(value))
        assert json.compact(value) == standard.dumps(value, separators=(",", ":"))


def test_a_long_header_may_not_repeat_a_key_or_nest_without_end():
    with pytest.raises(json.RepeatedKey, match="'a' twice"):
        json.load_header(f'{{"a":"{"x" * 3000}","a":1}}')
    with pytest.raises(RecursionError):
        json.load_header("[" * 200_000 + "]" * 200_000)


def test_it_imports_nothing_heavy():
    code = "import sys, typedtd._values.json; print({'torch', 'numpy', 'orjson'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_no_other_module_imports_json():
    imports = re.compile(r"^ *(import|from) (or)?json\b", re.MULTILINE)
    sources = (ROOT / "typedtd").rglob("*.py")
    found = [path for path in sources if imports.search(path.read_text("utf-8"))]
    assert found == [ROOT / "typedtd" / "_values" / "json.py"]
