"""Validating, converting and mapping a dataset without Ray, and with one worker and two.

    python test/benchmarks/ray_scaling.py [ROWS]

Each instance is started and warmed before it is timed. Its start is shown apart.
"""

import contextlib
import io
import itertools
import logging
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import ray.data
import torch
from annotated_types import Ge
from timing import machine, print_table
from torch import Tensor

import typedtd.ray
from typedtd import Finite, NonTensor, TypedTensorDict
from typedtd._base.folders import working_in
from typedtd._cli import main

LENGTH, STEP, FILES = 128, 5000, 16


class Rollout(TypedTensorDict):
    prompt: NonTensor[str]
    tokens: Annotated[Tensor, torch.int32, "~length", Ge(0)]
    reward: Annotated[Tensor, torch.float32, "", Finite]

    @typedtd.validator
    def has_a_question(self):
        return torch.tensor([prompt.split()[-1].endswith("?") for prompt in self.prompt.tolist()])


def score(batch: Rollout) -> Rollout:
    """The share of distinct bigrams, as a reward in plain Python."""
    rows = [row.tolist() for row in batch.tokens.unbind()]
    reward = [len(set(itertools.pairwise(row))) / len(row) for row in rows]
    return batch.replace(reward=torch.tensor(reward))


def make(rows):
    Path("raw").mkdir()
    for at in range(FILES):
        lengths = torch.randint(1, 2 * LENGTH, (rows // FILES,))
        values = torch.randint(50_000, (int(lengths.sum()),), dtype=torch.int32)
        offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])
        part = Rollout(
            prompt=[f"What is {n} plus {at}?" for n in range(len(lengths))],
            tokens=torch.nested.nested_tensor_from_jagged(values, offsets),
            reward=torch.rand(len(lengths)),
        )
        part.save(f"raw/{at}.jsonl")
        with Rollout.writer("rollouts") as writer:
            writer.append(part)


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(arguments) == 0


def map_serially(out):
    rows = Rollout.open("rollouts")
    with Rollout.writer(out) as writer:
        for start in range(0, len(rows), STEP):
            writer.append(score(rows[start : start + STEP]))


def map_with_ray(out):
    rows = typedtd.ray.map_batches(typedtd.ray.read("rollouts", Rollout), score, batch_size=STEP)
    typedtd.ray.write(rows, out, Rollout)


def warm(workers):
    rows = typedtd.ray.from_record(Rollout.open("rollouts")[:8]).repartition(2 * workers)
    typedtd.ray.map_batches(rows, lambda batch: time.sleep(2) or batch).materialize()


def seconds(job, *arguments):
    start = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - start


def measure(workers):
    flags, schema = ["--ray"] * bool(workers), "__main__:Rollout"
    times = {
        "validate JSON lines": seconds(command, "validate", *flags, schema, "raw"),
        "convert them to a dataset": seconds(
            command, "convert", *flags, "--schema", schema, "raw", f"converted{workers}/"
        ),
    }
    if workers:  # Ray ends idle workers, and a new one has to import torch
        warm(workers)
    job = map_with_ray if workers else map_serially
    return times | {"read, map_batches, write": seconds(job, f"mapped{workers}")}


def run(rows):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False
    make(rows)
    times, starts = [measure(0)], []
    for workers in (1, 2):
        start = time.perf_counter()
        options = {"num_cpus": workers, "object_store_memory": 1 << 30, "log_to_driver": False}
        with typedtd.ray.local_instance(logging_level=logging.ERROR, **options):
            warm(workers)
            starts.append(f"{time.perf_counter() - start:.0f} s")
            times.append(measure(workers))
    size = sum(path.stat().st_size for path in Path("raw").iterdir())
    print(f"{machine()}, ray {ray.__version__}\n{rows:,} rows, {size / 1e6:.0f} MB of JSON lines")
    print(f"Starting and warming an instance: {' and '.join(starts)}\n")
    print_table(
        ["Seconds", "No Ray", "One worker", "Two workers", "One / two"],
        [
            [job, *[f"{each[job]:.1f}" for each in times], f"{times[1][job] / times[2][job]:.2f}"]
            for job in times[0]
        ],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, working_in(Path(folder)):
        run(int(sys.argv[1]) if sys.argv[1:] else 240_000)
