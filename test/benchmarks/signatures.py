"""What `@checked` adds to a call, and what a dry run finds in test/dryrun/cases.

python test/benchmarks/signatures.py
"""

import statistics
import time
from pathlib import Path
from typing import Annotated

import torch
from beartype import beartype
from jaxtyping import Float, jaxtyped
from timing import interleaved, machine, print_table, ratio
from torch import Tensor

from typedtd import TypedTensorDict, checked
from typedtd._dryrun import Job, dry_run, warm_up

CASES = Path(__file__).parents[1] / "dryrun" / "cases"
Field = Annotated[Tensor, torch.float32, "4"]
Whole = Annotated[Tensor, torch.float32, "envs time 4"]
Jax = Float[Tensor, "envs time 4"]


class Step(TypedTensorDict):
    a: Field
    b: Field
    c: Field
    d: Field
    e: Field
    f: Field
    g: Field
    h: Field


Steps = Annotated[Step, "envs time"]


def bare(one, other):
    return one


@checked
def of_records(one: Steps, other: Steps):
    return one


@checked
def with_result(one: Steps, other: Steps) -> Steps:
    return one


@checked
def of_tensors(one: Whole, other: Whole) -> Whole:
    return one


@jaxtyped(typechecker=beartype)
def of_jaxtyping(one: Jax, other: Jax) -> Jax:
    return one


def calls():
    t = torch.ones(8, 16, 4)
    making = "Step(a=t, b=t, c=t, d=t, e=t, f=t, g=t, h=t)"
    names = {**globals(), "t": t, "s": Step(**dict.fromkeys("abcdefgh", t))}
    rows = {
        "Constructing a record of 8 fields": making,
        "An unchecked call": "bare(s, s)",
        "Two records": "of_records(s, s)",
        "Two records and the result": "with_result(s, s)",
        "Two tensors and the result": "of_tensors(t, t)",
        "The same with jaxtyping and beartype": "of_jaxtyping(t, t)",
    }
    times = interleaved(rows.values(), names)
    print_table(
        ["Call", "µs", "Against constructing"],
        [
            [name, f"{statistics.median(own):.2f}", f"{ratio(own, times[0]):.2f}"]
            for name, own in zip(rows, times, strict=True)
        ],
    )


def dry_runs():
    start = time.perf_counter()
    warm_up()
    print(f"\nStarting takes {time.perf_counter() - start:.1f} s\n")
    rows = []
    for path in sorted(CASES.glob("*.py")):
        start = time.perf_counter()
        statuses = [each.status for each in dry_run(Job(path, path.read_text(), CASES)).outcomes]
        counts = [str(statuses.count(status)) for status in ("error", "passed", "skipped")]
        rows.append([path.name, *counts, f"{time.perf_counter() - start:.2f}"])
    print_table(["File", "Errors", "Passed", "Skipped", "Seconds"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(machine())
    calls()
    dry_runs()
