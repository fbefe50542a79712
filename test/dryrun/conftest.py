import textwrap

import pytest

from typedtd._dryrun import Job, dry_run

HEADER = """\
from typing import Annotated, Literal
import torch
from torch import Tensor, nn
from typedtd import MetaData, TypedTensorDict, checked, example
Rows = Annotated[Tensor, torch.float32, "batch"]
class Step(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "features"]
    reward: Annotated[Tensor, torch.float32, ""]
"""


@pytest.fixture
def write(tmp_path):
    """Writes a file that starts with the usual imports."""

    def write(text, name="code.py"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_text(HEADER + textwrap.dedent(text), encoding="utf-8")
        return path

    return write


@pytest.fixture
def dry(write, tmp_path):
    """Runs some code. Gives `passed`, or the status and the message, for each function."""

    def dry(text, name="code.py", **options):
        path = write(text, name)
        report = dry_run(Job(path, path.read_text(encoding="utf-8"), tmp_path, **options))
        dry.report = report
        return {
            o.function: f"{o.status}{': ' * bool(o.message)}{o.message}" for o in report.outcomes
        }

    return dry
