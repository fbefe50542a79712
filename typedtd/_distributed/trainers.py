"""Records in accelerate, Hugging Face's `Trainer` and Lightning.

These take a mapping apart and rebuild it as `type(data)({...})`, and take the first size of its
first value for the number of rows. A record would lose its batch size, its per-row values would not
move with its tensors, and an unbatched tensor could be counted. So their functions are wrapped.
Each wrapper takes the original function, and leaves to it whatever is no record.
"""

from __future__ import annotations

import contextlib
import inspect
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from .._base.torch.features import Wrapper, detour
from .._record import Record, stack
from . import MAX_BYTES, OnDemand
from .nests import found, mapped, replaced
from .walks import count_rows, rows_at, visited

_Original: TypeAlias = Callable[..., Any]

_structure, _training, _transfers = map(OnDemand, ["structure", "training", "transfers"])


class _Gap(list[Any]):
    """Keeps a record's place. An empty list passes through every function of accelerate's."""


def _without_records(data: Any) -> Any:
    return replaced(data, Record, lambda *_: _Gap(), fields=False)


def _apart(data: Any, on_record: _Original, on_rest: _Original, kind: Any = Record) -> Any:
    """One function of each record in a nest, and another of the nest without them."""
    if not (records := found(data, kind, fields=False)):
        return on_rest(data)
    rest = on_rest(_without_records(data))
    return replaced(rest, _Gap, lambda at, _: on_record(records[at]), fields=False)


def _batch_size(original: _Original, *args: Any, **kwargs: Any) -> Any:
    data, *_ = *args, *kwargs.values()  # accelerate and transformers name it differently
    count = count_rows(data) if isinstance(data, Record) else None
    return original(*args, **kwargs) if count is None else count


# accelerate


def _state() -> Any:
    from accelerate import PartialState

    return PartialState()


def _apply(original: _Original, func: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(data, Record):
        return original(func, data, *args, **kwargs)
    return visited(data, lambda tensor: original(func, tensor, *args, **kwargs))


def _slice(original: _Original, data: Any, tensor_slice: Any, *args: Any, **kwargs: Any) -> Any:
    return _apart(
        data,
        lambda record: rows_at(record, tensor_slice),
        lambda rest: original(rest, tensor_slice, *args, **kwargs),
    )


def _concatenate(original: _Original, data: Any, dim: int = 0) -> Any:
    if isinstance(data[0], Record):
        return _training.concatenated(list(data), dim)
    return original(data, dim)


def _gathered(record: Record) -> Any:
    if _state().num_processes == 1:
        return record
    return _training.concatenated(_transfers.all_gather(record, None, MAX_BYTES), 0)


def _gather(original: _Original, tensor: Any) -> Any:
    return _apart(tensor, _gathered, original)


def _gather_for_metrics(
    original: _Original, self: Any, input_data: Any, use_gather_object: bool = False
) -> Any:
    def without_repeats(record: Record) -> Any:
        loader, whole = self.gradient_state, _gathered(record)
        is_filled_up = loader.end_of_dataloader and loader.remainder > 0
        return rows_at(whole, slice(loader.remainder)) if is_filled_up else whole

    if use_gather_object or not _is_all_tensors(_without_records(input_data)):
        return original(self, input_data, True)
    return _apart(input_data, without_repeats, lambda rest: original(self, rest))


def _is_all_tensors(data: Any) -> bool:
    """For anything else accelerate gathers pickles, and joins them as lists."""
    from accelerate.utils import recursively_apply

    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _outline(original: _Original, data: Any) -> Any:
    """A dispatching loader sends this ahead, for the other ranks to `broadcast` into."""
    return original(_without_records(data))


def _broadcast(original: _Original, tensor: Any, from_process: int = 0) -> Any:
    def received(own: Any) -> Any:
        state = _state()
        if isinstance(own, _Gap):
            wanted = Record._classes.collection
            return _transfers.broadcast(wanted, from_process, None, state.device, MAX_BYTES)
        if state.num_processes > 1:
            sent = _transfers.broadcast(own, from_process, None, own._device, MAX_BYTES)
            if state.process_index != from_process:  # as with tensors, it is received in place
                _structure.commit(_structure.overwriting(own, sent, f"on rank {from_process}"))
        return own

    return _apart(tensor, received, lambda rest: original(rest, from_process), (Record, _Gap))


def _split(
    original: _Original, self: Any, inputs: Any, apply_padding: bool = False
) -> Iterator[Any]:
    """accelerate splits a list of row numbers in a record's place, also inside dicts."""

    def numbered(value: Any) -> Any:
        if isinstance(value, Record):
            return list(range(count_rows(value) or 0))
        return {k: numbered(v) for k, v in value.items()} if _holds_records(value) else value

    def taken(value: Any, share: Any) -> Any:
        if isinstance(value, Record):
            return rows_at(value, share or slice(0))
        return {k: taken(v, share[k]) for k, v in value.items()} if _holds_records(value) else share

    if self.num_processes == 1:
        yield from original(self, inputs, apply_padding)
    else:
        with contextlib.contextmanager(original)(self, numbered(inputs), apply_padding) as share:
            yield taken(inputs, share)


def _holds_records(value: Any) -> bool:
    return isinstance(value, dict) and bool(found(value, fields=False))


# transformers


class _Probed(UserDict[Any, Any]):
    """Stands for a typed record until `_prepare`. Its `get` gives None for an undeclared key."""

    def __init__(self, record: Any) -> None:
        self.data = record

    def __getattr__(self, name: str) -> Any:
        return getattr(self.data, name)


def _predict(
    original: _Original, self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """It asks every batch for keys such as "return_loss", which are no typos."""
    is_typed = isinstance(inputs, Record) and inputs._schema is not None
    return original(self, model, _Probed(inputs) if is_typed else inputs, *args, **kwargs)


def _prepare(original: _Original, self: Any, data: Any) -> Any:
    if isinstance(data, _Probed):
        data = data.data
    if isinstance(data, Record):
        return mapped(data, lambda tensor: original(self, tensor))
    return original(self, data)


def _remove_columns(original: _Original, self: Any, feature: Any) -> Any:
    if not isinstance(feature, Record):
        return original(self, feature)
    keys = feature._data.keys()
    if keys.isdisjoint(self.signature_columns):  # it is for a model that takes records whole
        return feature
    kept = original(self, dict.fromkeys(keys))
    return feature if len(kept) == len(keys) else feature._keep_keys(list(kept), True, True)


def _collate(original: _Original, features: Any) -> Any:
    """transformers knows strings only as `str`, and no nested mappings."""
    if not isinstance(features[0], Record):
        return original(features)
    rows = list(features)
    nested = [key for key, entry in rows[0]._data.items() if isinstance(entry, Record)]
    batch = original([_as_dict(row._keep_keys(nested, False, True)) for row in rows])
    return batch | {key: stack([row._data[key] for row in rows]) for key in nested}


def _pad(
    original: _Original, tokenizer: Any, encoded_inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """A loader gives its rows as one record, in which the tokenizer would store lists."""
    if isinstance(record := encoded_inputs, Record):
        encoded_inputs = list(map(_as_dict, record)) if record._batch else _as_dict(record)  # type: ignore[call-overload]
    return original(tokenizer, encoded_inputs, *args, **kwargs)


def _as_dict(record: Record) -> Any:
    return Record._classes.collection.to_dict(record)


def _detach(original: _Original, tensors: Any) -> Any:
    """Labels and logits go from here to be padded, joined and made into arrays, as dicts."""
    return original(_as_dict(tensors) if isinstance(tensors, Record) else tensors)


# Lightning


def _batch_sizes(original: _Original, batch: Any) -> Iterator[Any]:
    if not isinstance(batch, Record):
        return original(batch)  # type: ignore[no-any-return]
    return iter([count_rows(batch)])


def _apply_to_collection(
    original: _Original, data: Any, dtype: Any, function: Any, *args: Any, **kwargs: Any
) -> Any:
    def call(value: Any) -> Any:
        return original(value, dtype, function, *args, **kwargs)

    if not isinstance(data, Record):
        return call(data)
    is_wanted = isinstance(data, dtype) and not isinstance(data, kwargs.get("wrong_dtype") or ())
    return call(data) if is_wanted else visited(data, call)


PLACES: dict[str, dict[str, Wrapper]] = {
    "accelerate.accelerator": {"Accelerator.gather_for_metrics": _gather_for_metrics},
    "accelerate.state": {"PartialState.split_between_processes": _split},
    "accelerate.utils.operations": {
        "broadcast": _broadcast,
        "concatenate": _concatenate,
        "find_batch_size": _batch_size,
        "gather": _gather,
        "get_data_structure": _outline,
        "recursively_apply": _apply,
        "slice_tensors": _slice,
    },
    "lightning.pytorch.utilities.data": {"_extract_batch_size": _batch_sizes},
    "lightning_utilities.core.apply_func": {"_apply_to_collection_slow": _apply_to_collection},
    "pytorch_lightning.utilities.data": {"_extract_batch_size": _batch_sizes},
    "transformers.data.data_collator": {"torch_default_data_collator": _collate},
    "transformers.tokenization_utils_base": {"PreTrainedTokenizerBase.pad": _pad},
    "transformers.trainer": {
        "Trainer._prepare_input": _prepare,
        "Trainer.prediction_step": _predict,
    },
    "transformers.trainer_pt_utils": {"find_batch_size": _batch_size, "nested_detach": _detach},
    "transformers.trainer_utils": {"RemoveColumnsCollator._remove_columns": _remove_columns},
}
"""By module, the functions to wrap. `hooks` lists the modules too, to import this one late."""


def install(module: Any) -> None:
    """Wrap the functions of a module, as far as this release of it has them."""
    for place, wrapper in PLACES[module.__name__].items():
        cls, _, name = place.rpartition(".")
        owner = getattr(module, cls, None) if cls else module
        if hasattr(owner, name) and _takes_all(wrapper, getattr(owner, name)):
            detour(owner, name, wrapper)


def _takes_all(wrapper: Wrapper, function: _Original) -> bool:
    """A later release may add a parameter, and calls without records must go on working."""
    ours, theirs = inspect.signature(wrapper).parameters, inspect.signature(function).parameters
    return "kwargs" in ours or list(ours)[1:] == list(theirs)
