"""Short runs of the training programs, each of which must be seen to learn."""

import re
import runpy

import pytest
from support import ROOT


def figures(capsys, name, pattern, *arguments):
    runpy.run_path(str(ROOT / "docs" / "examples" / name))["train"](*arguments)
    return [float(found) for found in re.findall(pattern, capsys.readouterr().out)]


@pytest.mark.parametrize(("name", "iterations"), [("ppo.py", 10), ("dqn.py", 40)])
def test_the_agents_learn(name, iterations, capsys):
    returns = figures(capsys, name, r"mean return ([\d.]+)", iterations, 0)
    assert returns[0] < 50 and returns[-1] > 90


def test_the_language_model_learns(capsys):
    before, after = figures(capsys, "finetune.py", r"loss ([\d.]+)", 1)
    assert after < before / 2
