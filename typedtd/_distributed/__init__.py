"""Records between processes: messages, collectives, parallel modules, checkpoints and pipes."""

from typing import Final

MAX_BYTES: Final = 1 << 34
"""The largest message that is accepted, unless the receiver says otherwise."""
