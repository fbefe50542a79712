"""Reinforcement-learning functions with one mistake each, on the marked line."""

from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor, nn
from torch.nn import functional

import typedtd
from typedtd import MetaData, TypedTensorDict, checked, example
from typedtd.nn import TensorDictModule, TensorDictSequential

Scalar = Annotated[Tensor, torch.float32, ""]
PerRow = Annotated[Tensor, torch.float32, "batch"]
PerStep = Annotated[Tensor, torch.float32, "envs time"]


class Outcome(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "features"]
    reward: Scalar
    done: Annotated[Tensor, torch.bool, ""]


class Step(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "features"]
    action: Annotated[Tensor, torch.int64, "", Interval(ge=0, lt=4)]
    logp: Scalar
    value: Scalar
    next: Outcome
    weight: Scalar | None = None


class Transition(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "features"]
    action: Annotated[Tensor, torch.float32, "motors", Interval(ge=-1, le=1)]
    next_obs: Annotated[Tensor, torch.float32, "features"]
    reward: Scalar
    done: Annotated[Tensor, torch.bool, ""]


class Screen(TypedTensorDict):
    frames: Annotated[Tensor, torch.uint8, "4 84 84"]
    reward: Scalar
    game: MetaData[str]


class Episode(TypedTensorDict):
    rewards: Annotated[Tensor, torch.float32, "~steps"]


class Decision(TypedTensorDict):
    action: Annotated[Tensor, torch.int64, ""]
    logp: Scalar


class Agent(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(features, 16), nn.Tanh())
        self.actor = nn.Linear(16, 4)
        self.critic = nn.Linear(16, 1)

    @checked
    def value_loss(self, step: Annotated[Step, "batch"], returns: PerRow) -> Scalar:
        value = self.critic(self.body(step.obs))
        error = value - returns  # mistake
        return error.square().mean()

    @checked
    def decide(self, step: Step) -> Decision:
        logps = self.actor(self.body(step.obs)).log_softmax(-1)
        action = torch.multinomial(logps.exp(), 1)
        logp = logps.gather(-1, action).squeeze(-1)
        return Decision(action=action, logp=logp)  # mistake

    @checked
    def greedy(self, step: Annotated[Step, "batch"]) -> Annotated[Tensor, torch.int64, "batch"]:
        logits = self.actor(self.body(step.obs))
        return logits.argmax(0)  # mistake


@example
def tiny_agent(features: int) -> Agent:
    return Agent(features)


@example("q", "frozen")
def q_network(features: int) -> nn.Module:
    return nn.Sequential(nn.Linear(features, 8), nn.ReLU(), nn.Linear(8, 4))


@example("critic")
def action_critic(features: int, motors: int) -> nn.Module:
    return nn.Sequential(nn.Linear(features + motors, 8), nn.ReLU(), nn.Linear(8, 1))


class AtariNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.Sequential(
            nn.Conv2d(4, 8, 8, stride=4),
            nn.ReLU(),
            nn.Conv2d(8, 16, 4, stride=2),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3),
        )
        self.head = nn.Linear(16 * 7 * 7, 6)

    @checked
    def action_values(self, screen: Screen) -> Tensor:
        frames = screen.frames
        hidden = self.convs(frames)  # mistake
        return self.head(hidden.flatten(1))


@checked
def q_loss(step: Step, q: nn.Module, frozen: nn.Module, gamma: float = 0.99) -> Scalar:
    chosen = q(step.obs).gather(1, step.action[:, None])
    target = step.next.reward + gamma * frozen(step.next.obs).amax(1) * ~step.next.done
    return (chosen - target).square().mean()  # mistake


@checked
def td_target(step: Annotated[Step, "batch"], future: PerRow, gamma: float) -> PerRow:
    done = step.next.done
    alive = 1 - done  # mistake
    return step.next.reward + gamma * alive * future


@checked
def chosen_values(step: Annotated[Step, "batch"], q: nn.Module) -> PerRow:
    values = q(step.obs)
    chosen = values.gather(1, step.action)  # mistake
    return chosen.squeeze(-1)


@checked
def bootstrap(step: Annotated[Step, "batch"], frozen: nn.Module) -> PerRow:
    best = frozen(step.next.obs).max(1)
    future = best * ~step.next.done  # mistake
    return step.next.reward + 0.99 * future


@checked
def center_per_env(steps: Annotated[Step, "envs time"]) -> PerStep:
    baseline = steps.next.reward.mean(1)
    return steps.next.reward - baseline  # mistake


@checked
def rewards_to_go(steps: Annotated[Step, "envs time"], gamma: float = 0.99) -> PerStep:
    running = torch.zeros(steps.shape[0])
    returns = []
    for t in reversed(range(steps.shape[1])):
        running = steps.next.reward[:, t] + gamma * running
        returns.append(running)
    return torch.stack(returns[::-1])  # mistake


@checked
def residuals(steps: Annotated[Step, "envs time"]) -> Tensor:
    future = steps.value[:, 1:]
    target = steps.next.reward + 0.99 * future  # mistake
    return target - steps.value


@checked
def approximate_kl(step: Step, agent: Agent) -> Scalar:
    inputs = step.select("obs", "action")
    logits = agent.actor(agent.body(inputs["obs"]))
    logp = -functional.cross_entropy(logits, inputs["action"], reduction="none")
    return (inputs["logp"] - logp).mean()  # mistake


@checked
def clipped_rewards(step: Annotated[Step, "batch"]) -> PerRow:
    reward = step["reward"]  # mistake
    return reward.clamp(-1, 1)


@checked
def critic_loss(batch: Transition, critic: nn.Module) -> Scalar:
    value = critic(torch.cat([batch.obs, batch.action], -1))
    return functional.mse_loss(value, batch.reward)  # mistake


@checked
def action_value(batch: Annotated[Transition, "batch"], critic: nn.Module) -> PerRow:
    joined = torch.cat([batch.obs, batch.action])  # mistake
    return critic(joined).squeeze(-1)


@checked
def gaussian_ratio(
    batch: Annotated[Transition, "batch"],
    mean: Annotated[Tensor, torch.float32, "batch motors"],
    old_logp: PerRow,
) -> PerRow:
    logp = -0.5 * (batch.action - mean).square()
    return (logp - old_logp).exp()  # mistake


@checked
def reset_hidden(
    step: Annotated[Step, "batch"], hidden: Annotated[Tensor, torch.float32, "batch units"]
) -> Annotated[Tensor, torch.float32, "batch units"]:
    return torch.where(step.next.done, 0.0, hidden)  # mistake


@checked
def set_importance(step: Step, beta: float = 0.4) -> Step:
    priority = (step.next.reward - step.value).abs().double() + 1e-6
    weight = (priority / priority.sum()) ** -beta
    step.weight = weight / weight.max()  # mistake
    return step


@checked
def policy_logits(step: Step) -> Tensor:
    body = TensorDictModule(nn.Linear(step.obs.shape[-1], 16), ["obs"], ["hidden"])
    head = TensorDictModule(nn.Linear(16, 4), ["hidden"], ["logits"])
    inputs = typedtd.TensorDict(obs=step.obs, batch_size=step.batch_size)
    return TensorDictSequential(head, body)(inputs)["logits"]  # mistake


@checked
def imitation_step(step: Step, q: nn.Module) -> float:
    optimizer = torch.optim.SGD(q.parameters(), lr=0.1)
    loss = functional.cross_entropy(q(step.obs), step.action, reduction="none")
    loss.backward()  # mistake
    optimizer.step()
    return loss.mean().item()


@checked
def done_rate(steps: Annotated[Step, "envs time"]) -> Scalar:
    ended = steps.next.done.any(1)
    return ended.mean()  # mistake


@checked
def prioritized_loss(step: Annotated[Step, "batch"], target: PerRow) -> Scalar:
    loss = (step.value - target).square()
    if step.weight is not None:
        loss = loss * step.weight.unsqueeze(1)  # mistake
    return loss.mean()


@checked
def episode_lengths(
    episode: Annotated[Episode, "batch"],
) -> Annotated[Tensor, torch.int64, "batch"]:
    ends = episode.rewards.offsets()
    return ends  # mistake


@checked
def append_rollout(
    old: Annotated[Step, "envs past"], new: Annotated[Step, "envs time"]
) -> Annotated[Step, "envs _"]:
    return typedtd.cat([old, new])  # mistake
