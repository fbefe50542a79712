"""All the primitives together, and the contract of a record that is made of other records.

Such a composite, a lazy stack or a ragged batch, overrides these and no others. Every operation is
written on them, and so works on it too.

- State: `_members`, `_children`, `_kin`, `_is_lazy`, `_count`, `_locked`, `_rename`, `_tensors`,
  `_pair_tensors`.
- Seeing it whole: `_make_dense`, `_densify_deeply`, `_as_stored`, `_parts`, `_from_parts`.
- Making and checking: `_construct`, `_resize_batch`, `_place`, `_untie`, `_check`, `_recheck`.
- Rebatch: `_rebatch`, `_cut_pieces`, `_unbind_batch`. And as their arguments cover a ragged
  dimension too: `_reshape_batch`, `_flatten_batch`, `_expand_batch`, `_permute_batch`,
  `_repeat_batch`.
- Map: `_map`, `_map_aliasing`, `_copy`, `_drop`, `_cast`, `_pad_rows`.
- Compute: `_align_operand`, `_combine`, `_choose_where`, `_apply_call`, `_reduce`, `_join`.
- Keys: `_has`, `_list_entries`, `_shape_at`, `_keep_keys`, `_flatten_keys`, `_unflatten_keys`,
  `_copy_replacing`, `_make_patches`, `_update_resizing`.
- Stage a write: `_bind`, `_put_rows`, `_stage_moves`, `_combine_in_place`, `_apply_in_place`.
"""

from __future__ import annotations

from typing import TypeVar

from .applying import ApplyPrimitives
from .casting import CastPrimitives
from .joins import JoinPrimitives
from .locking import LockPrimitives
from .masking import MaskPrimitives
from .padding import PadPrimitives
from .reducing import ReducePrimitives
from .rekeying import RekeyPrimitives


class Record(
    ApplyPrimitives,
    MaskPrimitives,
    ReducePrimitives,
    RekeyPrimitives,
    PadPrimitives,
    JoinPrimitives,
    CastPrimitives,
    LockPrimitives,
):
    """What every record is: a storage, a batch size, traits, and its class's schema if it has one.

    Methods name this type for arguments that may be any record. To call methods on one, annotate it
    `TensorCollection`. Its own methods all start with an underscore, and the library calls no
    others on a record, as a field may hide any public one.
    """

    __slots__ = ()


R = TypeVar("R", bound=Record)
