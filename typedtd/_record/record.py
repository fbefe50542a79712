"""`Record`: all the primitives together, and the contract of a record that is made of records."""

from __future__ import annotations

from typing import TypeVar

from .applying import Applying
from .casting import Casting
from .joins import Joins
from .locking import Locking
from .masking import Masking
from .padding import Padding
from .reducing import Reducing
from .rekeying import Rekeying


class Record(Applying, Masking, Reducing, Rekeying, Padding, Joins, Casting, Locking):
    """A storage, a batch size, traits, and its class's schema if that has one.

    Its methods all start with an underscore. The library calls no others on a record, as a field
    may hide any public one.
    """

    __slots__ = ()


R = TypeVar("R", bound=Record)
