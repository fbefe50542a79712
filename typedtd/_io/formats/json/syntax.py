"""JSON text as Python values, exactly, or an error that gives the line and the cause."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...._base.errors import FileFormatError, brief, mismatch
from ...._base.keys import MAX_DEPTH
from ...._values import json
from ...paths import FilePath

MAX_NESTING = 2 * MAX_DEPTH
"""Records may nest `MAX_DEPTH` deep, and so may a value in the innermost."""

_CAUSES = {
    "```|~~~": "It is in a Markdown code fence. Keep only what is between the fences",
    "//|/\\*|#": "It has a comment, which JSON does not allow. Remove it",
    "'|(True|False|None|nan|-?inf)\\b|\\(": (
        "It looks like Python's repr. Write it with json.dumps(), and not with str() or print()"
    ),
    "[\u201c\u201d]": "It has curly quotes. Replace them with straight ones",
    "\ufeff": "It has a byte-order mark after its start, as when files are joined. Remove it",
    "version https://git-lfs": "It is a Git LFS pointer. Run git lfs pull",
}
"""By what stands where the parser stops."""


def brackets(text: bytes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where the brackets outside strings are, and how deep the text is after each."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    steps = np.frombuffer(text.translate(_STEPS), np.int8)
    places = np.flatnonzero(steps)
    steps = steps[places]
    is_quote = steps == _QUOTE
    outside = ~(is_quote | np.logical_xor.accumulate(is_quote))
    return places[outside], np.cumsum(steps[outside], dtype=np.int64)


_QUOTE = 2
_STEPS = bytes({"[": 1, "{": 1, "]": 255, "}": 255, '"': _QUOTE}.get(chr(c), 0) for c in range(256))


def is_too_deep(text: bytes) -> bool:
    """Whether to keep a text from parsers, which recurse."""
    has_enough = text.count(b"[") + text.count(b"{") > MAX_NESTING
    return has_enough and bool(brackets(text)[1].max(initial=0) > MAX_NESTING)


def parsed(text: bytes, path: FilePath, line: int = 1, around: bytes | None = None) -> Any:
    """The value of a text that starts on a line. `around` has its neighbours, if it is a row."""
    if is_too_deep(text):
        places, depths = brackets(text)
        line += text.count(b"\n", 0, places[np.argmax(depths > MAX_NESTING)])
        raise FileFormatError(f"{path}: line {line} nests too deeply: over {MAX_NESTING} levels")
    source = text.decode()
    try:
        return json.load_data(source)
    except json.JSONDecodeError as error:
        line += source.count("\n", 0, min(error.pos, len(source.rstrip())))
        cause = _cause(error, around or text, is_row=around is not None)
        raise FileFormatError(f"{path}: line {line} is not JSON. {cause}") from None
    except ValueError as error:
        place = "it" if b"\n" in text.strip() else f"line {line}"
        if isinstance(error, json.RepeatedKey):
            place = "an object" if place == "it" else place
            raise FileFormatError(f"{path}: {place} has {error}. Keep one of its values") from None
        found = error if isinstance(error, json.HugeNumber) else "too long a number"
        raise FileFormatError(f"{path}: {place} has {found}. Write it as a string") from None


def _cause(error: json.JSONDecodeError, around: bytes, *, is_row: bool) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip(" \t\r\n")
    if error.msg.startswith("Invalid control"):
        return "A string has a line break, a tab or the like in it. Escape it, as in \\n"
    for start, cause in _CAUSES.items():
        if re.match(start, rest):
            return cause
    if re.search(rb"(?m)^```", around) and not before:
        return _CAUSES["```|~~~"]
    if re.match(r",\s*[\]}]", rest) or (before.endswith(",") and rest.startswith(("]", "}"))):
        return "It has a trailing comma, which JSON does not allow. Remove it"
    if error.msg == "Extra data":
        if is_row and rest.strip() == ",":
            return "It has a trailing comma. Rows in a .jsonl file have none between them"
        if rest.startswith(("{", ",")):
            if is_row:
                return "It has several objects. Give each a line of its own"
            return "It has several objects. Put them in a list, or each on one line"
    if not rest or error.msg.startswith("Unterminated"):
        if is_row and before == "[":
            return "It opens a list. A list of rows belongs in a .json file"
        if is_row and re.search(rb"(?m)^\s*[\"\]}]", around):
            return "Its object spans several lines, as when pretty-printed. Write each on one line"
        return "It is cut short"
    return f"{error.msg.removesuffix(' at')} at column {error.colno}, found {brief(rest[:40])}"


def loosely(cell: str) -> Any:
    """What a cell holds as JSON, or its text if it is none."""
    try:
        return cell if is_too_deep(cell.encode(errors="replace")) else json.load_data(cell)
    except json.RepeatedKey as error:
        raise mismatch("JSON without a repeated key", str(error)) from None
    except ValueError:
        return cell
