"""Libraries that were written for tensordict give the same results under `alias_tensordict()`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from needs import require, since_torch

RUN = Path(__file__).parent / "programs" / "run.py"


@since_torch("2.11", "tensordict")
@pytest.mark.parametrize(
    ("package", "program"), [("verl", "verl_batches"), ("rsl_rl", "rsl_rl_training")]
)
def test_the_results_are_those_with_tensordict(package, program, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    require(package)  # it is not imported here, where the real tensordict may be

    def results(library):
        command = [sys.executable, RUN, library, program, file := tmp_path / f"{library}.json"]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return json.loads(file.read_text())

    ours = results("typedtd")
    assert ours and ours == results("tensordict")
