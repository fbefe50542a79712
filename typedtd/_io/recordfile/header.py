"""The members of a safetensors header's metadata that make a record file, and a limit."""

from typing import Final

VERSION: Final = 1

VERSION_KEY: Final = "typedtd.version"
RECORD_KEY: Final = "typedtd.record"
CHECKSUMS_KEY: Final = "typedtd.checksums"

PACKED: Final = "packed"
"""The kind of a dense field that lies in packed rows."""

MAX_BYTES: Final = 1 << 34
"""The largest message that is accepted, unless the receiver says otherwise."""
