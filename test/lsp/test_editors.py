"""Neovim itself, set up by the manual's lines; and what keeps the VS Code extension safe."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from editor import COMMAND, ROOT, SWITCHED_ON, environment, write

CODE = """\
from typing import Annotated
import torch, typedtd

class Step(typedtd.TypedTensorDict):
    q: Annotated[torch.Tensor, torch.float32, "actions"]
    reward: Annotated[torch.Tensor, torch.float32, ""]

@typedtd.checked
def loss(step: Step):
    best = step["q"].amax(-1, keepdim=True)
    return "😀", best - step.reward
"""


@pytest.fixture
def nvim():
    program = os.environ.get("TYPEDTD_NVIM") or shutil.which("nvim")
    if program is None:
        assert not os.environ.get("TYPEDTD_NO_SKIPS"), "nvim is not installed"
        pytest.skip("needs nvim, which .ci/run installs")
    if re.match(r"NVIM v0\.[0-7]\.", subprocess.check_output([program, "--version"], text=True)):
        pytest.skip("needs Neovim 0.8")
    return program


def test_neovim(nvim, tmp_path):
    [lines] = re.findall(r"```lua\n(.*?)```", (ROOT / "docs/editors.md").read_text(), re.DOTALL)
    project = write(tmp_path / "project", {"pyproject.toml": SWITCHED_ON, "loss.py": CODE})
    config = write(tmp_path / "config", {"nvim/init.lua": lines})
    homes = {f"XDG_{name}_HOME": str(tmp_path / name) for name in ("DATA", "STATE", "CACHE")}
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    options = {"cwd": project, "env": environment(config) | homes | {"PATH": path}, "check": True}
    subprocess.run([*COMMAND, "--trust"], **options)
    script = Path(__file__).with_name("neovim.lua")
    subprocess.run([nvim, "--headless", "-n", "-S", script], stdin=subprocess.DEVNULL, **options)

    seen = json.loads((project / "seen.json").read_text())
    assert seen.get("failure") is None
    assert seen["underlined"] == ["best - step.reward"]
    assert seen.get("hint", ": float32 [batch, 1]") == ": float32 [batch, 1]"
    assert "best: float32 [batch, 1]" in seen["hover"]
    assert seen["keys"] == ["q", "reward"]
    assert "best: float32 [batch]" in seen["mended"]
    mended = CODE.replace("q:", "scores:").replace('"q"', '"scores"').replace(", keepdim=True", "")
    assert (project / "loss.py").read_text(encoding="utf-8") == mended


def test_a_workspace_cannot_choose_what_vs_code_starts():
    manifest = json.loads((ROOT / "editors/vscode/package.json").read_text())
    assert manifest["capabilities"]["untrustedWorkspaces"]["supported"] is False
    settings = manifest["contributes"]["configuration"]["properties"]
    assert {setting["scope"] for setting in settings.values()} == {"machine"}
