"""Train on a sharded dataset with DistributedDataParallel.

torchrun --nproc-per-node 2 docs/examples/ddp.py DIRECTORY
"""

import sys
from pathlib import Path
from typing import Annotated

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it keeps the group alive and may abort the exit
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from typedtd import NonTensor, TensorDict, TypedTensorDict, checked

ROWS = 1024  # that each rank writes


class Step(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "4"]
    action: Annotated[Tensor, torch.int64, ""]
    actor: NonTensor[str]


class Choice(TypedTensorDict):
    logits: Annotated[Tensor, torch.float32, "2"]


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))

    @checked
    def forward(self, steps: Annotated[Step, "batch"]) -> Annotated[Choice, "batch"]:
        return Choice(logits=self.net(steps.obs), batch_size=steps.batch_size)


def record_expert(path: Path, name: str) -> None:
    """Each rank adds its own shards. A second run finds them, and adds none."""
    with Step.writer(path, name=name) as writer:
        for _ in range(writer.committed, ROWS, 256):
            obs = torch.randn(256, 4)
            writer.append(Step(obs=obs, action=(obs[:, 0] > obs[:, 1]).long(), actor=[name] * 256))
            writer.commit()


def train(path: Path) -> None:
    rank = dist.get_rank()
    torch.manual_seed(rank)
    record_expert(path, f"rank {rank}")
    dist.barrier()

    dataset = Step.open(path)
    sampler: DistributedSampler[Step] = DistributedSampler(dataset)
    policy = nn.parallel.DistributedDataParallel(Policy())
    optimizer = torch.optim.Adam(policy.parameters(), 0.01)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        totals = TensorDict(loss=0.0, correct=0, rows=0)
        for steps in DataLoader(dataset, 64, sampler=sampler):
            choice: Choice = policy(steps)
            loss = nn.functional.cross_entropy(choice.logits, steps.action)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            totals["loss"] += loss.detach() * len(steps)
            totals["correct"] += (choice.logits.argmax(-1) == steps.action).sum()
            totals["rows"] += len(steps)
        totals.all_reduce()
        if rank == 0:
            rows = int(totals["rows"])
            mean, accuracy = totals["loss"] / rows, totals["correct"] / rows
            print(f"epoch {epoch}: {rows} rows, loss {mean:.3f}, accuracy {accuracy:.3f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(Path(sys.argv[1] if sys.argv[1:] else "steps"))
    dist.destroy_process_group()
