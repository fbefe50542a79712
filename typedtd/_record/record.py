"""All the primitives together, and the contract of a record that is made of other records.

Such a composite, a lazy stack or a ragged batch, overrides these and no others. Every operation is
written on them, and so works on it too.

- State: `_members`, `_children`, `_kin`, `_is_lazy`, `_count`, `_locked`, `_rename`, `_tensors`,
  `_paired`.
- Seeing it whole: `_dense`, `_densified`, `_as_stored`, `_parts`, `_from_parts`.
- Making and checking: `_construct`, `_resized`, `_place`, `_independent`, `_check`, `_rechecked`.
- Rebatch: `_rebatch`, `_pieces`, `_unbound`. And as their arguments cover a ragged dimension too:
  `_reshaped`, `_flattened`, `_expanded`, `_permuted`, `_repeated`.
- Map: `_map`, `_aliased`, `_copy`, `_drop`, `_cast`, `_pad`.
- Compute: `_aligned`, `_combine`, `_where`, `_applied`, `_reduce`, `_join`.
- Keys: `_has`, `_listed`, `_shape_at`, `_kept`, `_flat`, `_unflat`, `_replaced`, `_merging`.
- Stage a write: `_bind`, `_put_rows`, `_moves`, `_combine_in_place`, `_apply_in_place`.
"""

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
