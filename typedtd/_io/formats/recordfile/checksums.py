"""A record file's checksums, and the marks that stand in their place while it is mapped."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from ...._base.errors import brief
from ...._values import json
from ...damage import LARGE, Damage, member_of, parse_json
from .header import CHECKSUMS_KEY, RECORD_KEY
from .safetensors import TensorFile
from .sums import WHOLE, digits_for

_OPEN = re.compile(r"o([0-9a-f]{3})([0-9a-f]{4}|----)")
_ABSENT = "-" * 8  # the mark of typedtd 0.1, which does not say whether the file was closed


def open_mark(owners: int, checksum: str) -> str:
    """Over half of the header's checksum: so many maps for writing have not been closed."""
    return f"o{min(owners, 0xFFF):03x}{checksum[4:]}"


def owners_in(mark: Any) -> int | None:
    """The count that `open_mark` was given, or None for anything else."""
    match = _OPEN.fullmatch(mark) if isinstance(mark, str) else None
    return int(match[1], 16) if match else None


def checksum_of(document: str) -> str:
    """The checksum of a record header."""
    return f"{zlib.crc32(document.encode(errors='replace')):08x}"


def checksums_text(record: str, tensors: Mapping[str, str], block: int) -> str:
    """What the header holds. Its length does not depend on the checksums."""
    blocks = {} if block == WHOLE else {"block": block}
    return json.compact({"record": record, **blocks, "tensors": tensors})


class Checksums:
    """What an open record file's header says of its contents. Faults are raised as `Damage`."""

    def __init__(self, file: TensorFile) -> None:
        self._file = file
        self._stated = self._parse(file.metadata)
        self.block = self._parse_block()
        """How many bytes of a tensor each checksum covers."""
        self.is_abandoned = False
        """Whether it is known to be open with no map alive, so that nothing is writing to it."""

    def _parse(self, metadata: dict[str, str]) -> dict[str, Any] | None:
        text, names = member_of(metadata, CHECKSUMS_KEY, str), self._file.tensors
        if len(text) > LARGE and text.count(",") > 1 + sum([1 + name.count(",") for name in names]):
            raise Damage("its checksums are not those of its tensors")
        stated = parse_json(text, "its checksum list")
        if not isinstance(stated, (dict, type(None))):
            raise Damage(f"its header is damaged: its checksums are {brief(stated)}")
        return stated

    def _parse_block(self) -> int:
        if "block" not in (self._stated or {}):
            return WHOLE
        block: int = member_of(self._stated, "block", int)
        if not 64 <= block < WHOLE or block.bit_count() != 1:
            raise Damage(f"its header is damaged: its blocks have {brief(block)} bytes")
        return block

    def reread(self) -> bool:
        """Take them from the file again, as a map may have changed them. True if one has."""
        before, self._stated = self._stated, self._parse(self._file.read_header()[0])
        return self._stated != before

    @property
    def have_a_place(self) -> bool:
        """Whether the header has room for them."""
        return self._stated is not None

    @property
    def is_open(self) -> bool:
        """Whether the file has been mapped for writing, and not closed."""
        return self._stated is not None and owners_in(self._stated.get("record")) is not None

    @property
    def are_present(self) -> bool:
        """Whether there is anything to compare with."""
        if self.is_open:
            return self.is_abandoned
        return self._stated is not None and self._stated.get("record") != _ABSENT

    @property
    def fingerprint(self) -> str:
        """A checksum of the record header and of the tensors' checksums."""
        tensors = (self._stated or {}).get("tensors")
        return checksum_of(self._file.metadata[RECORD_KEY] + json.dumps(tensors))

    def names(self) -> list[str]:
        """The tensors' names, in the order of their checksums."""
        names = list(member_of(self._stated, "tensors", dict))
        if set(names) != self._file.tensors.keys():
            raise Damage("its checksums are not those of its tensors")
        return names

    def of_tensors(self) -> dict[str, str]:
        """Each tensor's, which are as many as it has blocks."""
        stated = member_of(self._stated, "tensors", dict)
        for name in self.names():
            nbytes = self._file.tensors[name].nbytes
            digits = member_of(stated, name, str)
            if len(digits) != digits_for(nbytes, self.block) or (not nbytes and digits.strip("0")):
                raise Damage("its checksums are not those of its tensors")
        return stated  # type: ignore[no-any-return]

    def check_header(self) -> None:
        """Compare the record header with its checksum."""
        if self._stated is None:
            return
        metadata, stated = self._file.metadata, member_of(self._stated, "record", str)
        start = 4 if self.is_open else 0
        if stated[start:] != _ABSENT[start:] and (
            stated[start:] != checksum_of(metadata[RECORD_KEY])[start:]
            or metadata.get("format") != "pt"
        ):
            raise Damage("its header fails its checksum")

    def differing(self, found: Mapping[str, str]) -> list[str]:
        """The tensors that were found to have other checksums."""
        stated = member_of(self._stated, "tensors", dict)
        return [name for name in found if stated.get(name) != found[name]]

    def check_data(self, found: Mapping[str, str], field_of: Callable[[str], str] = str) -> None:
        """Compare the checksums that the tensors were found to have."""
        damaged = self.differing(found)
        if not damaged:
            return
        if not self.reread():
            fields = ", ".join(dict.fromkeys(map(field_of, damaged)))
            raise Damage(f"the data of {fields} fails its checksum")
        if not self.is_open:  # or else it is as if it had been mapped before the reading began
            raise Damage("it was changed while it was being read")
