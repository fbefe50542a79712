"""Short runs of the training programs, each of which must be seen to learn."""

import functools
import re
import runpy

import pytest
import torch
from support import ROOT

from typedtd import TensorDict


def figures(capsys, name, pattern, *arguments):
    runpy.run_path(str(ROOT / "docs" / "examples" / name))["train"](*arguments)
    return [float(found) for found in re.findall(pattern, capsys.readouterr().out)]


@pytest.mark.parametrize(("name", "iterations"), [("ppo.py", 10), ("dqn.py", 40)])
def test_the_agents_learn(name, iterations, capsys):
    returns = figures(capsys, name, r"mean return ([\d.]+)", iterations, 0)
    assert returns[0] < 50 and returns[-1] > 90


def test_atari_takes_a_frame_a_step(capsys):
    [frames] = figures(capsys, "atari.py", r"([\d.]+) frames a step", 312, 240, 300, 0)
    assert 1 < frames <= 1.15


def test_sac_trains_the_collecting_actor_and_both_critics():
    """The returns take half a minute to rise, but the critics soon know which states are good."""
    sac = runpy.run_path(str(ROOT / "docs" / "examples" / "sac.py"))["train"].__globals__
    actor, losses = sac["make_actor"](), []
    before = TensorDict.from_module(actor).detach().clone()
    update = sac["SoftUpdate"]
    sac["make_actor"] = lambda: actor
    sac["SoftUpdate"] = lambda loss, tau: losses.append(loss) or update(loss, tau=tau)
    sac["train"](2, 0)
    assert not (TensorDict.from_module(actor) == before).all()
    envs, (loss,) = sac["gymnasium"].make_vec("Pendulum-v1", 200), losses
    steps = sac["Collector"](envs, actor, sac["Step"], seed=1).collect(1)
    for critic in loss.target_qvalue_network_params.unbind(0):
        with critic.to_module(loss.qvalue_network):
            values = loss.qvalue_network(sac["to_torchrl"](steps))["state_action_value"]
        assert torch.stack([values[:, 0], steps.next.reward]).corrcoef()[0, 1] > 0.8


def test_the_language_model_learns(capsys):
    before, after = figures(capsys, "finetune.py", r"loss ([\d.]+)", 1)
    assert after < before / 2


def test_a_resumed_grpo_run_gives_what_an_uninterrupted_one_gives(tmp_path, monkeypatch):
    grpo = runpy.run_path(str(ROOT / "docs" / "examples" / "grpo.py"))["train"].__globals__
    grpo.update(GROUP=3, ROWS=12, LONGEST=4)
    loader = grpo["AutoTokenizer"]
    monkeypatch.setattr(loader, "from_pretrained", functools.cache(loader.from_pretrained))

    def run(name, steps):
        torch.manual_seed(0)
        model = grpo["tiny_model"]()
        model.transformer.ln_f.bias.data[0] = 5  # so that it often comes to a full stop
        model.transformer.wte.weight.data[grpo["FULL_STOP"], 0] = 2
        grpo["train"](model, tmp_path / name, steps)
        return TensorDict.from_module(model), grpo["Rollouts"].load(tmp_path / name / "rollouts")

    weights, rollouts = run("whole", 2)
    early, _ = run("resumed", 1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(torch, "save", lambda *_: 1 / 0)  # after the step has been logged
        run("resumed", 2)
    later, logged = run("resumed", 2)
    assert (later == weights).all() and not (early == weights).all()
    assert (logged == rollouts).all() and len(logged) == 2 * grpo["ROWS"]
