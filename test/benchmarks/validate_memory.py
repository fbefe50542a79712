"""The memory that `typedtd validate` takes for a 2 GB file, beyond `import torch`. Linux only.

python test/benchmarks/validate_memory.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]

WRITE = """
import sys, torch
from schemas.rl import EnvInfo, Step
dims = {"features": 122, "next": {"features": 122}}
Step.zeros([2_000_000], dims=dims, env=EnvInfo("env", 2), note="a note").save(sys.argv[1])
"""


def peak(*arguments):
    """The peak resident memory of a Python process in MB, mapped files included, and its time."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return usage.ru_maxrss * 1024 / 1e6, time.perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "steps.safetensors")
        peak("-c", WRITE, path)
        base, startup = peak("-c", "import torch")
        used, seconds = peak("-m", "typedtd", "validate", "schemas/rl.py:Step", path)
        extra, size = used - base, path.stat().st_size / 1e9
        print(f"{size:.2f} GB: {extra:.0f} MB and {seconds - startup:.1f} s beyond import torch")


if __name__ == "__main__":
    main()
