"""Token operations, beside the loop that people write and the best vectorised form by hand.

The loops start from lists of rows, and the vectorised forms from flat values and offsets. Neither
checks anything, or builds a record. Pass a number of rows to change the size.
"""

import statistics
import sys
from typing import Annotated

import torch
from timing import interleaved, machine, print_table, ratio
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from typedtd import NonTensor, TypedTensorDict

ROWS = int(sys.argv[1]) if sys.argv[1:] else 1024
LONGEST, GROUP, BUDGET = 256, 8, 4096


class Turns(TypedTensorDict):
    prompt: Annotated[Tensor, torch.int64, "~prompt"]
    response: Annotated[Tensor, torch.int64, "~response"]


class Text(TypedTensorDict):
    ids: Annotated[Tensor, torch.int64, "~tokens"]


class Rewards(TypedTensorDict):
    number: Annotated[Tensor, torch.int64, ""]
    name: NonTensor[str]
    reward: Annotated[Tensor, torch.float32, ""]


torch.manual_seed(0)
torch.set_num_threads(1)
prompts, rows = (
    [torch.randint(50_000, (n,)) for n in torch.randint(1, LONGEST, (ROWS,)).tolist()] for _ in "pr"
)
turns, text = Turns(prompt=prompts, response=rows, batch_size=[ROWS]), Text(ids=rows)
copy, packed = text[torch.arange(ROWS)], text.pack_sequences()
values, offsets = text.ids.values(), text.ids.offsets()
prompt_values, prompt_offsets = turns.prompt.values(), turns.prompt.offsets()
lengths, outputs = offsets.diff(), torch.rand(1, len(values))
is_kept = outputs > 0.5
numbers, reward = torch.randperm(ROWS) // GROUP, torch.rand(ROWS)
names = [f"prompt {number}" for number in numbers.tolist()]
rewards = Rewards(number=numbers, name=names, reward=reward)


def spans(starts, counts):
    shifts = (starts + counts - counts.cumsum(0)).repeat_interleave(counts)
    return shifts + torch.arange(len(shifts))


def join_in_a_loop():
    pairs = list(zip(prompts, rows, strict=True))
    ids = [torch.cat(pair) for pair in pairs]
    return ids, [torch.arange(len(p) + len(r)) >= len(p) for p, r in pairs]


def join_at_once():
    counts = torch.stack([prompt_offsets.diff(), lengths], 1).view(-1)
    mask = torch.tensor([False, True]).repeat(ROWS).repeat_interleave(counts)
    ids = values.new_empty(len(mask)).masked_scatter_(mask, values)
    return ids.masked_scatter_(~mask, prompt_values), mask, prompt_offsets + offsets


def truncate_at_once():
    counts = lengths.clamp(max=128)
    return values[spans(offsets[:-1], counts)], pad(counts.cumsum(0), (1, 0))


def pad_in_a_loop():
    masks = [torch.ones(len(row), dtype=torch.bool) for row in rows]
    return [pad_sequence(each, batch_first=True, padding_side="left") for each in (rows, masks)]


def pad_at_once():
    mask = torch.arange(int(lengths.max())).flip(0) < lengths[:, None]
    return values.new_zeros(mask.shape).masked_scatter_(mask, values), mask


def fill_in_a_loop(rows):
    parts, used = [[]], 0
    for row in rows:
        if used + len(row) > BUDGET:
            parts, used = [*parts, []], 0
        parts[-1].append(row)
        used += len(row)
    return parts


def minibatches_in_a_loop():
    shuffled = [rows[at] for at in torch.randperm(ROWS).tolist()]
    return [torch.cat(part) for part in fill_in_a_loop(shuffled)]


def pack(**options):
    packed = text.pack_sequences(**options)
    return packed.tokens, packed.position_ids, packed.cu_seqlens


def pack_in_a_loop(rows=rows):
    positions = torch.cat([torch.arange(len(row)) for row in rows])
    bounds = torch.tensor([0, *map(len, rows)]).cumsum(0, dtype=torch.int32)
    return torch.cat(rows), positions, bounds


def pack_at_once():
    positions = torch.arange(len(values)) - offsets[:-1].repeat_interleave(lengths)
    return values.clone(), positions, offsets.int()


def pack_several_in_a_loop():
    parts = fill_in_a_loop(rows)
    ends = [values.new_zeros(BUDGET - sum(map(len, part))) for part in parts]
    return pack_in_a_loop([r for part, end in zip(parts, ends, strict=True) for r in (*part, end)])


def unpack_in_a_loop():
    sizes = lengths.tolist()
    return [o[m] for o, m in zip(outputs[0].split(sizes), is_kept[0].split(sizes), strict=True)]


def unpack_at_once():
    return outputs[is_kept], pad(is_kept[0].cumsum(0), (1, 0))[offsets]


def normalize_in_a_loop(keys):
    members, result = {}, torch.empty(ROWS)
    for row, key in enumerate(keys):
        members.setdefault(key, []).append(row)
    for group in members.values():
        own = reward[group]
        result[group] = (own - own.mean()) / (own.std() + 1e-6)
    return result


def normalize_at_once(index):
    counts = index.bincount()
    centred = reward - (index.bincount(reward) / counts)[index]
    return centred / ((index.bincount(centred.square()) / (counts - 1)).sqrt()[index] + 1e-6)


def number_names():
    known = {}
    return torch.tensor([known.setdefault(name, len(known)) for name in names])


CASES = {
    "Join, with a mask": (
        "turns.cat_ragged('prompt', 'response', out_key='ids', mask_key='mask')",
        "join_in_a_loop()",
        "join_at_once()",
    ),
    "Truncate": ("text.truncate(128)", "torch.cat([r[:128] for r in rows])", "truncate_at_once()"),
    "Pad on the left, with a mask": (
        "text.to_padded_tensor(mask_key='mask', side='left')",
        "pad_in_a_loop()",
        "pad_at_once()",
    ),
    "Shuffled minibatches by tokens": (
        "list(text.minibatches(max_tokens=BUDGET, by='ids', shuffle=True))",
        "minibatches_in_a_loop()",
    ),
    "Pack into one sequence": ("pack()", "pack_in_a_loop()", "pack_at_once()"),
    "Pack into several": ("pack(max_length=BUDGET)", "pack_several_in_a_loop()"),
    "Unpack, with a mask": (
        "packed.unpack(outputs, is_kept)",
        "unpack_in_a_loop()",
        "unpack_at_once()",
    ),
    "Normalise groups by number": (
        "rewards.groups('number').normalize(reward)",
        "normalize_in_a_loop(numbers.tolist())",
        "normalize_at_once(numbers.unique(return_inverse=True)[1])",
    ),
    "Normalise groups by string": (
        "rewards.groups('name').normalize(reward)",
        "normalize_in_a_loop(names)",
        "normalize_at_once(number_names())",
    ),
    "Subtract a copy's field": (
        "text.ids - copy.ids",
        "[one - other for one, other in zip(rows, rows)]",
        "values - values",
    ),
}


def cells(statements):
    ours, *others = times = interleaved(statements, globals(), rounds=31)
    missing = ["-"] * (3 - len(times))
    medians = [f"{statistics.median(each):,.0f}" for each in times]
    return [*medians, *missing, *[f"{ratio(each, ours):.2f}x" for each in others], *missing]


if __name__ == "__main__":
    print(f"{machine()}\n{ROWS:,} rows of 1 to {LONGEST - 1} tokens; times in µs\n")
    print_table(
        ["Operation", "typedtd", "Loop", "Vectorised", "Loop / typedtd", "Vectorised / typedtd"],
        [[name, *cells(statements)] for name, statements in CASES.items()],
    )
