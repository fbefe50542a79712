"""Timing statements against each other, interleaved, so that noise hits all of them alike."""

import os
import platform
import timeit
from importlib.metadata import version
from pathlib import Path

ROUNDS = 41
ROUND_SECONDS = 0.004


def interleaved(statements, namespace):
    """Each statement's time in microseconds: its quickest round."""
    timers = [timeit.Timer(statement, globals=namespace) for statement in statements]
    counts = [max(1, int(ROUND_SECONDS / (min(t.repeat(3, 3)) / 3))) for t in timers]
    best = [float("inf")] * len(timers)
    for _ in range(ROUNDS):
        for at, (timer, count) in enumerate(zip(timers, counts, strict=True)):
            best[at] = min(best[at], timer.timeit(count) / count * 1e6)
    return best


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
