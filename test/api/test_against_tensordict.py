"""The same programs here and in tensordict."""

import random

import pytest
import tensordict
import torch

import typedtd


def start(library, seed):
    torch.manual_seed(seed)
    inner = library.TensorDict(
        b=torch.randn(2, 3, 4, 2), c=torch.randn(2, 3, 4), batch_size=[2, 3, 4]
    )
    return library.TensorDict(
        a=torch.randn(2, 3), wide=torch.randn(2, 3, 5), n=inner, batch_size=[2, 3]
    )


def steps(draw, batch):
    """Operations that are valid for a batch size, as source."""
    rank = len(batch)
    found = [
        f"x.unsqueeze({draw.randint(-rank - 1, rank)})",
        f"x.expand(2, *{list(batch)})",
        f"torch.stack([x, x * 2], {draw.randint(0, rank)})",
        "x.reshape(-1)",
        "x.atleast_2d()",
        "x.clone()",
        "x.contiguous()",
        "x.squeeze()" if set(batch) != {1} else "x",  # where tensordict raises
        "x.clone().mul_(0.5).add_(x, alpha=2)",
        "x.tanh() - x.abs().sqrt()",
        "x.maximum(x.neg() / 2).clamp(-1, 2)",
        "x.lerp(x.sigmoid(), 0.3).addcmul(x, x, value=0.1)",
        "x.apply(lambda t: t + 1)",
        "x.named_apply(lambda key, t: t * len(key))",
        "x.double().float()",
        "x.flatten_keys('/').select('a', 'wide').update(x.select('n'))",
        "x.copy().rename_key_('a', 'z').rename_key_('z', 'a')",
        "x.replace(a=x['a'] * 3)",
        "x.clone().update_(x * 2)",
        "torch.ones_like(x) + x",
    ]
    if not rank:
        return found
    dim, other = draw.randrange(rank), draw.randrange(-rank, 0)
    size, order = batch[dim], draw.sample(range(rank), rank)
    rows, before = [draw.randrange(size) for _ in range(2)], ":, " * dim
    mask = f"torch.arange({batch[0]}) % 2 == 0"
    return [
        *found,
        f"x[{before}{rows[0]}]",
        f"x[{before}{rows}]",
        f"x[{before}{rows[0]}:]",
        f"x[..., None][{mask}].clone()",
        f"x.permute({order})",
        f"x.transpose({dim}, {other})",
        f"x.movedim({dim}, {other})",
        f"x.flip({dim})",
        f"x.roll({draw.randint(-3, 3)}, {dim})",
        f"x.narrow({dim}, {rows[0]}, 1)",
        f"x.unflatten({dim}, (1, {size}))",
        "x.tile((2,))",
        f"x.repeat(*{[1] * (rank - 1) + [2]})",
        f"x.repeat_interleave(2, dim={dim})",
        f"x.split(2, {dim})[-1]",
        f"x.chunk(2, {dim})[0]",
        f"x.tensor_split(2, {dim})[0]",
        f"x.unbind({other})[0]",
        f"torch.cat([x, x + 1], {other})",
        f"x.gather({dim}, torch.zeros({list(batch)}, dtype=torch.int64))",
        f"x.where({mask}, x * 2)",
        f"x.masked_fill({mask}, 0.5)",
        "x.pad([1, 0], 2.0)",
        f"x * torch.arange({batch[-1]})",
        f"x.sum({dim})",
        f"x.mean({other}, keepdim=True)",
        f"x.softmax({dim})",
        f"x.logsumexp({dim})",
        f"x.new_ones({list(batch)}) + x",
        f"x.to_lazystack({dim}).contiguous()",
        f"written(x.contiguous().clone(), {rows[0] % batch[0]}, x[0] * 3)",
    ]


def written(record, index, rows):
    record[index] = rows
    return record


@pytest.mark.parametrize("seed", range(120))
def test_random_programs(seed):
    draw, program = random.Random(seed), []
    ours, theirs = start(typedtd, seed), start(tensordict, seed)
    while len(program) < 10 and ours.numel() < 500 and ours.ndim < 6:
        program.append(draw.choice(steps(draw, tuple(ours.batch_size))))
        ours, theirs = (eval(program[-1], {**globals(), "x": x}) for x in (ours, theirs))
        assert ours.batch_size == theirs.batch_size, program
        assert ours["n"].batch_size == theirs["n"].batch_size, program
        torch.testing.assert_close(ours.to_dict(), theirs.to_dict(), msg=str(program))
