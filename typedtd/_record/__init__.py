"""The engine: a record, and the primitives on which every operation is written.

It knows no file, server or public class.
"""

from .arguments import BatchSize, Device, to_batch, to_device, to_names
from .base import as_tree, batch_of
from .framing import shared_start
from .joins import cat, stack
from .record import R, Record
from .state import entries_of, new, traits_of
from .storage import REMOVE, Changes, Here, Mode, Storage, Traits
from .writes import BINDING

__all__ = [
    "BINDING",
    "REMOVE",
    "BatchSize",
    "Changes",
    "Device",
    "Here",
    "Mode",
    "R",
    "Record",
    "Storage",
    "Traits",
    "as_tree",
    "batch_of",
    "cat",
    "entries_of",
    "new",
    "shared_start",
    "stack",
    "to_batch",
    "to_device",
    "to_names",
    "traits_of",
]
