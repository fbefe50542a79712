"""The engine: a record, and the primitives on which every operation is written.

It knows no file, server or public class.
"""

from .joins import cat, stack
from .record import (
    BatchSize,
    Device,
    R,
    Record,
    Traits,
    as_tree,
    batch_of,
    entries_of,
    new,
    shared_start,
    to_batch,
    to_device,
    to_names,
    traits_of,
)
from .storage import REMOVE, Changes, Here, Mode, Storage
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
