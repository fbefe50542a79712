"""Reinforcement-learning functions that a dry run must accept."""

from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor, nn
from torch.nn import functional

import typedtd
from typedtd import MetaData, TypedTensorDict, checked, example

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


class Estimates(TypedTensorDict):
    advantage: Scalar
    target: Scalar


class Agent(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(features, 16), nn.Tanh())
        self.actor = nn.Linear(16, 4)
        self.critic = nn.Linear(16, 1)

    @checked
    def act(self, step: Annotated[Step, "batch"]) -> Annotated[Decision, "batch"]:
        logps = self.actor(self.body(step.obs)).log_softmax(-1)
        action = torch.multinomial(logps.exp(), 1)
        return Decision(action=action.squeeze(-1), logp=logps.gather(-1, action).squeeze(-1))

    @checked
    def clipped_loss(
        self, step: Annotated[Step, "batch"], advantage: PerRow, clip: float = 0.2
    ) -> Scalar:
        logps = self.actor(self.body(step.obs)).log_softmax(-1)
        ratio = (logps.gather(-1, step.action[:, None])[:, 0] - step.logp).exp()
        return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()

    @checked
    def values(self, steps: Annotated[Step, "envs time"]) -> PerStep:
        flat = steps.reshape(-1)
        return self.critic(self.body(flat.obs)).view(steps.batch_size)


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
    def forward(self, screen: Annotated[Screen, "batch"]) -> Annotated[Tensor, "batch 6"]:
        return self.head(self.convs(screen.frames / 255).flatten(1))


@checked
def double_q_loss(step: Step, q: nn.Module, frozen: nn.Module, gamma: float = 0.99) -> Scalar:
    chosen = q(step.obs).gather(1, step.action[:, None]).squeeze(1)
    with torch.no_grad():
        best = q(step.next.obs).argmax(1, keepdim=True)
        future = frozen(step.next.obs).gather(1, best).squeeze(1)
    return functional.smooth_l1_loss(chosen, step.next.reward + gamma * future * ~step.next.done)


@checked
def advantages(
    steps: Annotated[Step, "envs time"],
    last: Annotated[Tensor, torch.float32, "envs"],
    gamma: float,
    lam: float,
) -> Annotated[Estimates, "envs time"]:
    advantage = torch.zeros_like(steps.value)
    running, future = torch.zeros_like(last), last
    for t in reversed(range(steps.shape[1])):
        now = steps[:, t]
        alive = 1 - now.next.done.float()
        delta = now.next.reward + gamma * alive * future - now.value
        running = delta + gamma * lam * alive * running
        advantage[:, t], future = running, now.value
    return Estimates(advantage=advantage, target=advantage + steps.value)


@checked
def update_critic(agent: Agent, steps: Annotated[Step, "envs time"], epochs: int = 2) -> float:
    optimizer = torch.optim.Adam(agent.parameters(), lr=3e-4)
    total = 0.0
    for _ in range(epochs):
        for part in steps.reshape(-1).minibatches(64, shuffle=True):
            value = agent.critic(agent.body(part.obs)).squeeze(-1)
            loss = functional.mse_loss(value, part.next.reward)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
            total += loss.item()
    return total


@checked
def epsilon_greedy(
    step: Annotated[Step, "batch"], q: nn.Module, epsilon: float
) -> Annotated[Tensor, torch.int64, "batch"]:
    best = q(step.obs).argmax(-1)
    explore = torch.rand(len(step)) < epsilon
    return torch.where(explore, torch.randint_like(best, 4), best)


@checked
def quantile_loss(
    predicted: Annotated[Tensor, torch.float32, "batch quantiles"],
    target: Annotated[Tensor, torch.float32, "batch samples"],
) -> Scalar:
    count = predicted.shape[1]
    tau = (torch.arange(count) + 0.5) / count
    error = target[:, None, :] - predicted[:, :, None]
    weight = (tau[None, :, None] - (error < 0).float()).abs()
    return (weight * error.abs()).mean()


@checked
def novelty(step: Annotated[Step, "batch"]) -> PerRow:
    distance = (step.obs[:, None] - step.obs[None]).norm(dim=-1)
    return distance.topk(5, largest=False).values[:, 1:].mean(1).log1p()


@checked
def reward_ranking_loss(step: Step) -> Scalar:
    better = step.next.reward[:, None] > step.next.reward[None]
    margin = step.value[:, None] - step.value[None]
    return -(functional.logsigmoid(margin) * better).sum() / better.sum().clamp(min=1)


@checked
def refit_to_elites(
    plans: Annotated[Tensor, torch.float32, "candidates horizon motors"],
    score: Annotated[Tensor, torch.float32, "candidates"],
) -> tuple[Annotated[Tensor, "horizon motors"], Annotated[Tensor, "horizon motors"]]:
    elites = plans[score.topk(32).indices]
    return elites.mean(0), elites.std(0)


@checked
def weighted_td_loss(step: Annotated[Step, "batch"], target: PerRow) -> tuple[Scalar, PerRow]:
    error = step.value - target
    loss = error.square()
    if step.weight is not None:
        loss = loss * step.weight
    return loss.mean(), error.detach().abs() + 1e-6


@checked
def mean_final_reward(steps: Annotated[Step, "envs time"]) -> float:
    if not steps.next.done.any():
        return 0.0
    return steps[steps.next.done].next.reward.mean().item()


@checked
def discounted_episodes(episode: Annotated[Episode, "batch"], gamma: float = 0.99) -> PerRow:
    rewards = episode.to_padded_tensor()["rewards"]
    return (rewards * gamma ** torch.arange(rewards.shape[1])).sum(-1)


@checked
def normalized_score(screen: Annotated[Screen, "batch"]) -> PerRow:
    random, human = {"Pong": (-20.7, 14.6), "Breakout": (1.7, 30.5)}[screen.game]
    return (screen.reward - random) / (human - random)


@checked
def critic_column_loss(batch: Transition, critic: nn.Module, gamma: float = 0.99) -> Scalar:
    value = critic(torch.cat([batch.obs, batch.action], -1))
    future = critic(torch.cat([batch.next_obs, batch.action], -1)).detach()
    target = batch.reward[:, None] + gamma * future.masked_fill(batch.done[:, None], 0)
    return (value - target).square().mean()


@checked
def squashed_sample(
    head: Annotated[Tensor, torch.float32, "batch outputs"],
) -> tuple[Annotated[Tensor, torch.float32, "batch _"], PerRow]:
    mean, log_std = head.chunk(2, dim=-1)
    noise = torch.randn_like(mean)
    action = torch.tanh(mean + log_std.exp() * noise)
    logp = -0.5 * noise.square() - log_std - 0.9189 - torch.log1p(1e-6 - action.square())
    return action, logp.sum(-1)


@checked
def dueling(
    value: Annotated[Tensor, torch.float32, "batch 1"],
    advantage: Annotated[Tensor, torch.float32, "batch actions"],
) -> Annotated[Tensor, torch.float32, "batch actions"]:
    return value + advantage - advantage.mean(-1, keepdim=True)


@checked
def project_returns(
    step: Annotated[Step, "batch"], probs: Annotated[Tensor, torch.float32, "batch 51"]
) -> Annotated[Tensor, torch.float32, "batch 51"]:
    support = torch.linspace(-10, 10, 51)
    moved = step.next.reward[:, None] + 0.99 * ~step.next.done[:, None] * support[None]
    position = (moved.clamp(-10, 10) + 10) / 0.4
    lower = position.floor().long().clamp(max=49)
    projected = torch.zeros_like(probs)
    projected.scatter_add_(1, lower, probs * (lower + 1 - position))
    projected.scatter_add_(1, lower + 1, probs * (position - lower))
    return projected


@checked
def three_step_returns(steps: Annotated[Step, "envs time"]) -> Annotated[Tensor, "envs _"]:
    windows = steps.next.reward.unfold(1, 3, 1)[:, :-1]
    return windows @ 0.9 ** torch.arange(3.0) + 0.9**3 * steps.value[:, 3:]


@checked
def sample_replay(
    buffer: Annotated[Step, "capacity"], priority: Annotated[Tensor, torch.float32, "capacity"]
) -> Annotated[Step, "16"]:
    probs = (priority.abs() + 1e-3) ** 0.6
    rows = torch.multinomial(probs, 16, replacement=False)
    sample = buffer[rows]
    sample.weight = (probs[rows] / probs.min()) ** -0.4
    return sample


@checked
def soft_update(q: nn.Module, frozen: nn.Module, tau: float = 0.005) -> None:
    with torch.no_grad():
        for source, target in zip(q.parameters(), frozen.parameters(), strict=True):
            target.lerp_(source, tau)


@checked
def time_major(steps: Annotated[Step, "envs time"]) -> Annotated[Step, "time envs"]:
    return typedtd.stack(list(steps.unbind(1)))
