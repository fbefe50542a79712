"""Short trainings with rsl-rl, which keeps observations in records. It logs nothing."""

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OffPolicyRunner, OnPolicyRunner
from tensordict import TensorDict


class Points(VecEnv):
    """Points are steered to the origin, in episodes of different lengths."""

    num_envs, num_actions, max_episode_length, device, cfg = 4, 2, 5, "cpu", {}

    def __init__(self):
        self.place, self.episode_length_buf = torch.randn(4, 2), torch.arange(4)

    def get_observations(self):
        age = self.episode_length_buf[:, None].float()
        return TensorDict({"place": self.place, "age": age}, batch_size=[4], device="cpu")

    def step(self, actions):
        self.place, self.episode_length_buf = self.place + actions / 10, self.episode_length_buf + 1
        last, rewards = self.get_observations(), -self.place.norm(dim=1)
        done = self.episode_length_buf >= self.max_episode_length
        self.place = torch.where(done[:, None], torch.randn(4, 2), self.place)
        self.episode_length_buf = self.episode_length_buf * ~done
        return self.get_observations(), rewards, done, {"time_outs": done, "final_obs": last}


def model(name="MLPModel", distribution=None):
    options = {"class_name": name, "hidden_dims": [8], "obs_normalization": True}
    if name == "RNNModel":
        options["rnn_hidden_dim"] = 4
    return options | ({"distribution_cfg": {"class_name": distribution}} if distribution else {})


def trained(cls, algorithm, **models):
    """What the trained policy does at the start."""
    env, groups = Points(), dict(zip(models, [["place"], ["place", "age"]], strict=True))
    options = {"num_steps_per_env": 8, "save_interval": 100, "obs_groups": groups}
    runner, start = cls(env, {"algorithm": algorithm, **options, **models}), env.get_observations()
    runner.learn(3)
    with torch.inference_mode():
        return runner.get_inference_policy()(start).tolist()


def ppo(name):
    algorithm = {"class_name": "PPO", "num_learning_epochs": 2, "num_mini_batches": 2}
    actor = model(name, "GaussianDistribution")
    return trained(OnPolicyRunner, algorithm, actor=actor, critic=model(name))


def sac():
    sizes = {"batch_size": 8, "num_warmup_transitions": 16, "replay_buffer_capacity": 64}
    algorithm = {"class_name": "SAC", "num_updates": 2, **sizes}
    actor = model(distribution="SquashedGaussianDistribution")
    return trained(OffPolicyRunner, algorithm, actor=actor, critic=model("QMLPModel"))


def cases():
    return {"PPO": lambda: ppo("MLPModel"), "recurrent PPO": lambda: ppo("RNNModel"), "SAC": sac}
