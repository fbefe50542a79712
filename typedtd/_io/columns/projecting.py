"""Which columns of an Arrow schema have to be read for some keys."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa

from ..._base.keys import Path
from ..spellings import Spellings
from . import notes
from .frames import FrameNotes


def wanted_columns(schema: pa.Schema, spellings: Spellings) -> list[Path] | None:
    """The paths of columns and of structs' members. None stands for all."""
    if spellings.keys is None:
        return None
    frame = FrameNotes(schema, spellings, int)
    found: list[Path] = []
    for field in schema:
        if spellings.wants([frame.name_of(field.name)]):
            found += _wanted_in(field, (field.name,), spellings)
    return found


def _wanted_in(field: pa.Field, name: Path, spellings: Spellings) -> Iterator[Path]:
    is_plain = not (notes.hint_of(field) or notes.encoding_of(field))
    members = list(field.type) if is_plain and pa.types.is_struct(field.type) else []
    inner = [each for each in members if spellings.wants((*name, each.name))]
    if not (inner and spellings.cuts(name)):
        yield name
        return
    for member in inner:
        yield from _wanted_in(member, (*name, member.name), spellings)
