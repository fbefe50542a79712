"""Records on their way into a `torch.distributed.checkpoint`. The manual has the layout."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable
from typing import Any

from .checkpoint import OURS, RECORDS, checksum, dismantled, parsed, record_in
from .nests import Place, fetched, replaced
from .structure import facts_of, is_uneven, parted
from .wire import digest_of

VERSION = 1
_DIGEST = f"{OURS}.digest "


def collect(original: Callable[..., Any], state_dict: Any) -> Any:
    """Take records apart before torch calls their `state_dict`, and those that other objects give.

    This is before `async_save` copies what it is to write.
    """
    return _expanded(original(_expanded(state_dict)))


def _expanded(state_dict: Any) -> Any:
    # torch pickles a tuple whole, and a record's pickle is all of it.
    return replaced(state_dict, (*RECORDS, tuple), _expand, fields=False)


def _expand(at: Place, value: Any) -> Any:
    if isinstance(value, tuple):
        return value
    record = fetched(record_in(value))
    dense, rest = dismantled(record)
    facts = facts_of(parted(record) if is_uneven(record) else record, values=True, lengths=True)
    return {**dense, OURS: (rest, json.dumps(sorted(facts.items())))}


def save(original: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Add checksums. For `async_save` this is in the background."""
    return original(_sealed(_expanded(state_dict)), *args, **kwargs)


def _sealed(value: Any) -> Any:
    if not isinstance(value, (dict, list)):
        return value
    if isinstance(value, list):
        items = [_sealed(item) for item in value]
        return value if all([a is b for a, b in zip(items, value, strict=True)]) else items
    if not isinstance(value.get(OURS), tuple):
        entries = {key: _sealed(item) for key, item in value.items()}
        return value if all([entries[key] is value[key] for key in value]) else entries
    dense = dict(value)
    rest, facts = dense.pop(OURS)
    sums = {name: checksum(tensor) for name, tensor in dense.items()}
    others = [checksum(tensor) for tensor in parsed(rest)[1].values()]
    # Unlike the bytes, this does not depend on the order of the keys.
    digest = digest_of(json.dumps([facts, sums, sorted(map(str, others))], sort_keys=True).encode())
    record = VERSION, rest, zlib.crc32(rest), sums
    return {**dense, OURS: {"record": record, f"digest {digest.hex()}": None}}


def deduplicate(original: Callable[..., Any], all_plans: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuse ranks whose records differ: torch would save each field from a rank of its choice."""
    first: dict[str, tuple[int, str]] = {}
    for rank, plan in enumerate(all_plans):
        for item in plan.items:
            key, is_digest, digest = item.index.fqn.rpartition(_DIGEST)
            if is_digest and first.setdefault(key, (rank, digest))[1] != digest:
                raise ValueError(
                    f"ranks {first[key][0]} and {rank} have different records under {key[:-1]!r}, "
                    "and a checkpoint holds one for each key. Put the rank in the key"
                )
    return original(all_plans, *args, **kwargs)
