"""Timing statements against each other, interleaved, so that noise hits all of them alike."""

import os
import platform
import random
import statistics
import timeit
from importlib.metadata import version
from pathlib import Path

ROUNDS = 301
ROUND_SECONDS = 0.001
LONG_ROUNDS = {"rounds": 61, "seconds": 0.01}
"""For a slow rival, whose only call in a short round would find the caches cold."""


def interleaved(statements, namespace, rounds=ROUNDS, seconds=ROUND_SECONDS):
    """For each statement, its time in microseconds in each of many short, alternating rounds."""
    timers = [timeit.Timer(statement, globals=namespace) for statement in statements]
    counts = [max(1, int(seconds / (min(t.repeat(3, 20)) / 20))) for t in timers]
    times = [[] for _ in timers]
    turns, rng = list(zip(times, timers, counts, strict=True)), random.Random(0)
    for _ in range(rounds):
        rng.shuffle(turns)  # or one would always find the caches as a certain other left them
        for found, timer, count in turns:
            found.append(timer.timeit(count) / count * 1e6)
    return times


def ratio(numerators, denominators):
    """The median ratio of neighbouring rounds, which a drifting machine does not disturb."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "tensordict"))
    processor = models[0] if models else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, Python {platform.python_version()}, {packages}"


def print_table(header, rows):
    widths = [max(len(row[at]) for row in [header, *rows]) for at in range(len(header))]
    for row in [header, ["-" * width for width in widths], *rows]:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
