"""Replay buffers beside TorchRL, Stable-Baselines3, Tianshou, cpprb and tensors by hand.

It needs Linux, 16 GB of free memory, and the `benchmark` extra.

`python replay.py [SIZE ...]` takes multiples of 1,000. Each buffer has a process of its own, and is
full when it is measured. Its memory is what that process's resident size has grown by. Its samples
are compared with a plain loop's.
"""

import ctypes
import itertools
import logging
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import cpprb
import numpy as np
import tensordict
import torch
import torchrl.data
from replay_libraries import (
    BATCH,
    EPISODE,
    GAMMA,
    LIBRARIES,
    N_STEP,
    STEPS,
    StableBaselines,
    Step,
    TorchRL,
    columns,
    make_steps,
)
from timing import interleaved, machine, print_table
from torch import Tensor

from typedtd import TypedTensorDict, rl

JOBS = {
    "plain": "One-step transitions, with observations of 17 floats",
    "n-step": f"{N_STEP}-step transitions",
    "frames": "Stacks of four 84 x 84 frames",
}
NOTES = {
    "plain": "Each library is given its own kind of row, and gives tensors.",
    "n-step": (
        "TorchRL and cpprb sum the rewards as steps are added, and the others as they are sampled. "
        "TorchRL keeps the first step's flags. cpprb misses an end on the last of the n steps."
    ),
    "frames": (
        "TorchRL samples slices of single frames, so never an episode's first three steps. "
        "Its CatFrames would pad those, and takes over a second a sample. "
        "Stable-Baselines3 stores whole stacks. It, Tianshou and the tensors by hand lose each "
        "episode's last observation."
    ),
}
FRAMES_KEPT = {TorchRL: 2, StableBaselines: 4}
"""For each step, where it is more than one. It only decides what is too large to try."""


def kilobytes(path, *names):
    text = Path(path).read_text()
    return sum(int(re.search(rf"{name}:\s+(\d+)", text)[1]) for name in names)


def resident():
    ctypes.CDLL(None).malloc_trim(0)  # or what has been freed would count, or be used unseen
    return 1024 * kilobytes("/proc/self/status", "RssAnon", "RssShmem")


def in_a_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def microseconds(call, seconds=0.15):
    """The median time of a call."""
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def disagreements(job, steps, sample):
    """The fields that differ from a plain loop's. After the end, the next obs does not matter."""
    obs, action, reward, following, ended = columns(steps)
    wrong = set()
    for row in zip(*sample, strict=True):
        first = last = int(row[1][0])
        while job == "n-step" and last < first + N_STEP - 1 and not ended[last]:
            last += 1
        total = sum(reward[at] * GAMMA ** (at - first) for at in range(first, last + 1))
        checks = {
            "obs": row[0].equal(obs[first]),
            "action": row[1].equal(action[first]),
            "reward": abs(float(row[2]) - total) < 1e-4,
            "next obs": ended[last] or row[3].equal(following[last]),
            "terminated": bool(row[4]) == ended[last],
        }
        wrong |= {name for name, holds in checks.items() if not holds}
    return sorted(wrong)


def measure(library, job, size, steps):
    warm = library(job, STEPS, steps)  # so that first calls, and what they compile, do not count
    warm.fill()
    warm.sample()
    before = resident()
    buffer = library(job, size, steps)
    for _ in range(size // STEPS):
        buffer.fill()
    memory = (resident() - before) / size
    wrong = disagreements(
        job, steps, [torch.cat(each) for each in zip(*samples(buffer), strict=True)]
    )

    def add_episode():
        for row in buffer.rows:
            buffer.add(row)

    rows = itertools.cycle(buffer.rows)
    times = [microseconds(add_episode) / EPISODE, microseconds(buffer.sample)]
    times.append(microseconds(lambda: (buffer.add(next(rows)), buffer.sample())))
    agreement = f"Not in {', '.join(wrong)}" if wrong else "Yes"
    return [*[f"{each:,.1f}" for each in times], f"{memory:,.0f}", agreement]


def samples(buffer):
    return [buffer.sample() for _ in range(2 if buffer.job == "frames" else 16)]


def buffers(job, sizes):
    steps, rows = make_steps(job), []
    for size, library in itertools.product(sizes, LIBRARIES):
        needed = size * 84 * 84 * FRAMES_KEPT.get(library, 1) * (job == "frames")
        if needed > 0.8 * 1024 * kilobytes("/proc/meminfo", "MemAvailable"):
            cells = ["", "", "", "", f"Not run: it needs {needed / 1e9:.0f} GB"]
        else:
            cells = in_a_process(measure, library, job, size, steps)
        rows.append([f"{size:,}", library.name, *cells])
    print(f"\n## {JOBS[job]}\n")
    times = ["Add, µs", f"Sample {BATCH}, µs", "Both in turn, µs"]
    print_table(["Steps", "Library", *times, "Bytes a step", "Agrees"], rows)
    print(f"\n{NOTES[job]}")


class Prompt(TypedTensorDict):
    tokens: Annotated[Tensor, torch.int64, "~length"]


def add_ragged(size):
    rows = [torch.arange(1 + at % 64) for at in range(STEPS)]
    prompts = Prompt(tokens=torch.nested.nested_tensor(rows, layout=torch.jagged))
    objects = np.array(rows + [None], dtype=object)[:-1]
    ours = rl.ReplayBuffer(Prompt, size)
    theirs = torchrl.data.ReplayBuffer(storage=torchrl.data.ListStorage(size))
    compiled = cpprb.ReplayBuffer(size, {"tokens": {"dtype": object}})
    for _ in range(size // STEPS):
        ours.extend(prompts)
        theirs.extend(rows)
        compiled.add(tokens=objects)
    space = {**locals(), "prompt": prompts[40].clone(), "row": rows[40], "listed": [None] * size}
    statements = [
        "ours.add(prompt)",
        "theirs.add(row.clone())",
        "objects[0] = row.clone(); compiled.add(tokens=objects[:1])",
        "listed[7] = row.clone()",
    ]
    return [f"{statistics.median(each):,.1f}" for each in interleaved(statements, space, 101)]


def sample_windows(size):
    steps = make_steps("plain")[torch.arange(size) % STEPS]
    offsets = {"obs": [-1, 0], "action": range(16)}
    with tempfile.TemporaryDirectory() as folder:
        with Step.writer(f"{folder}/steps") as writer:
            writer.append(steps)
        ours = rl.Windows(Step.open(f"{folder}/steps"), offsets)
        mapped = rl.Windows(Step.open(f"{folder}/steps", mmap=True), offsets)
        theirs = torchrl.data.ReplayBuffer(
            storage=torchrl.data.LazyMemmapStorage(size, scratch_dir=f"{folder}/theirs"),
            sampler=torchrl.data.SliceSampler(
                slice_len=17, end_key=("next", "terminated"), cache_values=True
            ),
        )
        theirs.extend(tensordict.TensorDict(steps.to_dict(), [size]))
        for key in offsets:
            np.save(f"{folder}/{key}.npy", steps[key].numpy())
        maps = {key: np.load(f"{folder}/{key}.npy", mmap_mode="r") for key in offsets}

        def by_hand(index):
            first, found = index - index % EPISODE, {}
            for key, each in offsets.items():
                wanted = index + np.array(each)
                places = wanted.clip(first, first + EPISODE - 1)
                found[key] = torch.from_numpy(maps[key][places]), torch.from_numpy(places == wanted)
            return found

        index = np.random.default_rng(0).integers(size, size=BATCH)
        for key, (values, mask) in by_hand(index[:, None]).items():
            assert ours[index][key].equal(values) and mapped[index]["mask", key].equal(mask)
        calls = [
            lambda: ours.sample(BATCH),
            lambda: mapped.sample(BATCH),
            lambda: theirs.sample(BATCH * 17).reshape(BATCH, 17),
            lambda: by_hand(torch.randint(size, (BATCH, 1)).numpy()),
        ]
        return [f"{microseconds(call):,.0f}" for call in calls]


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    sizes = [int(size) for size in sys.argv[1:]] or [100_000, 1_000_000]
    rivals = ["torchrl", "stable-baselines3", "tianshou", "cpprb"]
    print(machine(), *[f"{name} {version(name)}" for name in rivals], sep=", ")
    for job in JOBS:
        buffers(job, sizes)
    print("\n## Adding a ragged row, in µs\n")
    rows = [[f"{size:,}", *in_a_process(add_ragged, size)] for size in sizes]
    print_table(["Rows", "typedtd", "TorchRL, ListStorage", "cpprb, objects", "A list"], rows)
    print("\nStable-Baselines3 and Tianshou store arrays of one shape.")
    print(f"\n## {BATCH} windows of 2 observations and 16 actions from disk, in µs\n")
    rows = [[f"{size:,}", *in_a_process(sample_windows, size)] for size in sizes]
    print_table(["Steps", "typedtd", "typedtd, mapped", "TorchRL, slices", "NumPy maps"], rows)
    print("\nTorchRL gives slices of every key, which never pass an episode's end.")
    print("Stable-Baselines3, Tianshou and cpprb sample no windows from disk.")


if __name__ == "__main__":
    main()
