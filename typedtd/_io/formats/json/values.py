"""A Python value as JSON text. One that JSON cannot hold is tagged, as in a record file."""

from __future__ import annotations

import contextlib
from typing import Any

from ...._base.errors import ValidationError, brief, mismatch
from ...._base.keys import Path
from ...._schema import MetaSpec, RowsSpec
from ...._typed.loose import TAG
from ...._values import ANY, ValueType, json
from ...spellings import Spellings
from .syntax import MAX_NESTING, is_too_deep

MARK = json.dumps(TAG).encode()
"""What a text has in it if it has a tag."""


def value_text(declared: ValueType, value: Any) -> bytes:
    """The text that `untagged` and the type's conversion give the value back from."""
    text = None if type(value) is bytes else json.dump_plain(value)
    if text is None and type(value) is not bytes:
        with contextlib.suppress(ValidationError):
            text = json.compact(declared.loosen(value)).encode()
    if text is None or MARK in text:
        text = json.compact({TAG: declared.store(value)}).encode()
    if is_too_deep(b"[" + text):
        raise mismatch(f"fewer than {MAX_NESTING} levels of lists and dicts", brief(value))
    return text


def untagged(data: Any, spellings: Spellings, name: Path = ()) -> Any:
    """A row's data with a value in place of each tag. Raises `ValueError` for a damaged one."""
    if type(data) is list:
        return [untagged(item, spellings, name) for item in data]
    if type(data) is not dict:
        return data
    if name and data.keys() == {TAG}:
        spec = (target := spellings.find(name)) and target.field.spec
        return (spec.type if isinstance(spec, (MetaSpec, RowsSpec)) else ANY).restore(data[TAG])
    return {key: untagged(item, spellings, (*name, key)) for key, item in data.items()}
