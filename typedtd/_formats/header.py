"""The members of a safetensors header's metadata that make the file a record file."""

from typing import Final

VERSION: Final = 1

VERSION_KEY: Final = "typedtd.version"
RECORD_KEY: Final = "typedtd.record"
CHECKSUMS_KEY: Final = "typedtd.checksums"
