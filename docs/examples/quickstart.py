"""Collect CartPole rollouts into typed records, save them, validate the file, then err."""

import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium
import torch

import typedtd

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))  # so that the repository's schemas/ can be imported from anywhere

from schemas.rl import EnvInfo, Outcome, Step  # noqa: E402

ENVS, LENGTH = 8, 128

envs = gymnasium.make_vec("CartPole-v1", num_envs=ENVS, vectorization_mode="sync")
info = EnvInfo(name="CartPole-v1", actions=2, seed=0)
obs, _ = envs.reset(seed=info.seed)
torch.manual_seed(0)

steps = []
resetting = torch.zeros(ENVS, dtype=torch.bool)
for _step in range(LENGTH):
    action = torch.randint(info.actions, [ENVS])
    next_obs, reward, terminated, truncated, _ = envs.step(action.numpy())
    outcome = Outcome(
        obs=torch.tensor(next_obs),
        reward=torch.tensor(reward).float(),
        terminated=torch.tensor(terminated),
        truncated=torch.tensor(truncated),
    )
    step = Step(obs=torch.tensor(obs), action=action, next=outcome, env=info)
    steps.append(step[~resetting])  # gymnasium spends the step after an episode's end on a reset
    obs, resetting = next_obs, outcome.terminated | outcome.truncated

rollout = typedtd.cat(steps).validate()
print(rollout)
print(f"{len(rollout)} steps, {int(rollout.next.terminated.sum())} finished episodes\n")

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "steps.safetensors")
    rollout.save(path)
    assert (Step.load(path) == rollout).all()

    print(f"$ typedtd validate schemas/rl.py:Step {path.name}", flush=True)
    command = ["typedtd", "validate", f"{ROOT / 'schemas' / 'rl.py'}:Step", path.name]
    subprocess.run([sys.executable, "-m", *command], cwd=folder, check=True)

print("\nNow without .float(), as gymnasium's rewards are float64:")
try:
    outcome.reward = torch.tensor(reward)
except typedtd.ValidationError as error:
    print(f"ValidationError: {error}")
