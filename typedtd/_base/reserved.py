"""The names that a field may not take."""

import keyword
import unicodedata
from collections.abc import Container
from typing import Final

CONSTRUCTOR_ARGUMENTS: Final = frozenset({"batch_size", "device", "names"})
"""Never a field's name, even with `shadow`."""

# Users' classes depend on this list, so it does not grow: a field may hide any method added later.
RESERVED: Final = CONSTRUCTOR_ARGUMENTS | frozenset(
    """
    abs abs_ acos acos_ add add_ addcdiv addcdiv_ addcmul addcmul_ all all_gather all_reduce amax
    amin any apply apply_ arecv asend asin asin_ at atan atan_ atleast_1d atleast_2d atleast_3d
    auto_batch_size_ auto_device_ backward batch_dims bfloat16 bitwise_and bool broadcast
    broadcast_to bytes cat cat_from_tensordict cat_tensors ceil ceil_ chunk clamp clamp_max
    clamp_max_ clamp_min clamp_min_ clear clear_device_ clone complex128 complex32 complex64
    consolidate contiguous copy copy_ copy_at_ cos cos_ cosh cosh_ cpu create_nested cuda cummax
    cummin data data_ptr del_ densify depth detach detach_ dim dims div div_ double dtype empty
    entry_class erf erf_ erfc erfc_ exclude exp exp_ expand expand_as expm1 expm1_ fill_
    filter_empty_ filter_non_tensor_data flatten flatten_keys flip fliplr flipud float float16
    float32 float64 floor floor_ frac frac_ from_any from_dataclass from_dict from_dict_instance
    from_h5 from_instance from_list from_module from_modules from_namedtuple from_pandas from_pytree
    from_remote_init from_store from_struct_array from_tensordict from_tuple fromkeys gather
    gather_and_stack get get_at get_item_shape get_non_tensor grad half init_remote int int16 int32
    int64 int8 irecv is_consolidated is_contiguous is_cpu is_cuda is_empty is_floating_point
    is_locked is_memmap is_meta is_non_tensor is_shared isend isfinite isnan isneginf isposinf
    isreal items keys layout lazy_stack lerp lerp_ lgamma lgamma_ load load_memmap load_state_dict
    lock_ log log10 log10_ log1p log1p_ log2 log2_ log_ logical_and logsumexp map map_iter
    masked_fill masked_fill_ masked_select max maximum maximum_ maybe_dense_stack mean memmap
    memmap_ memmap_like min minibatches minimum minimum_ mod moveaxis movedim mul mul_ named_apply
    nanmean nansum narrow ndim ndimension neg neg_ new_empty new_full new_ones new_tensor new_zeros
    non_tensor_items norm numel numpy open pack pad param_count parse permute pin_memory pin_memory_
    pop popitem pow pow_ prod quantile rand reciprocal reciprocal_ record_stream recv reduce
    refine_names rename rename_ rename_key_ rename_keys repeat repeat_interleave replace
    requires_grad requires_grad_ reshape roll rot90 round round_ rsub save saved_path scatter select
    send separates set set_ set_at_ set_non_tensor setdefault shape shard share_memory_ sigmoid
    sigmoid_ sign sign_ sin sin_ sinh sinh_ size softmax sorted_keys split split_keys sqrt sqrt_
    squeeze stack stack_from_tensordict stack_tensors state_dict std sub sub_ sum swapaxes swapdims
    tan tan_ tanh tanh_ tensor_split tile to to_dict to_h5 to_instance to_lazystack to_mds to_module
    to_namedtuple to_padded_tensor to_pandas to_pytree to_store to_struct_array to_tensordict tolist
    transpose trunc trunc_ type uint16 uint32 uint64 uint8 unbind unflatten unflatten_keys union
    unlock_ unpad unsqueeze untyped update update_ update_at_ validate values var view where writer
    zero_ zero_grad zeros
    """.split()  # noqa: SIM905
)


_FREE_IN_TENSORCLASS: Final = frozenset(
    """
    at data dims from_instance from_store layout minibatches open parse rand shard to_instance union
    unpad untyped validate writer zeros
    """.split()  # noqa: SIM905
)
"""What tensordict's tensorclasses do not reserve."""


def name_problem(name: str, *, shadow: bool, lenient: bool = False) -> str | None:
    """Why a field cannot have this name, and the fix; None if it can.

    `lenient` is for a `TensorClass`, whose caller must look at names with an underscore itself.
    """
    if lenient and (shadow or name.startswith("_") or name in _FREE_IN_TENSORCLASS):
        return None
    fix = (
        f'Write `{name.strip("_") or "field"}_: ... = field(key="{name}")` to store it as "{name}"'
    )
    if name.startswith("_"):
        return f"a field's name cannot start with an underscore. {fix}"
    if name in CONSTRUCTOR_ARGUMENTS:
        return f"{name!r} is an argument of every record's constructor. {fix}"
    if name in RESERVED and not shadow:
        return f"this field would hide the record's own `{name}`. {fix}, or pass shadow=True"
    return None


def attribute_name(key: str, taken: Container[str]) -> str:
    """A name that a field stored under any key can have."""
    letters = unicodedata.normalize("NFKC", key)
    name = "".join(char if f"a{char}".isidentifier() else "_" for char in letters).lstrip("_")
    name = name if name.isidentifier() else f"field_{name}"
    while name in RESERVED or name in taken or keyword.iskeyword(name):
        name += "_"
    return name
