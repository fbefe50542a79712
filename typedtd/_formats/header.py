"""The members of a safetensors header's metadata that make the file a record file."""

from typing import Final

VERSION: Final = 1

VERSION_KEY: Final = "typedtd.version"
RECORD_KEY: Final = "typedtd.record"
CHECKSUMS_KEY: Final = "typedtd.checksums"

OPEN = "-" * 8
"""In place of the header's checksum: the file has been mapped for writing, and has none."""
