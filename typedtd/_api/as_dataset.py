"""To checkers, a record is a `Dataset`, as `DataLoader` and `random_split` ask for one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._record import Record

if TYPE_CHECKING:
    from torch.utils.data import Dataset

    class AsDataset(Record, Dataset[Any]):
        """The base of the classes that define `[]` and `+`, which `Dataset` has too."""

else:
    AsDataset = Record  # torch itself needs only `len` and `[]`
