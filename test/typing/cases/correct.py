"""Ordinary correct use. It runs, and no checker may object, except where a comment allows it."""

from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from models import (
    DISCOUNT,
    Box,
    Config,
    Counter,
    EnvInfo,
    Image,
    Limits,
    Outcome,
    Phase,
    Scored,
    Step,
    Text,
    Tokens,
    make_outcome,
    make_step,
)
from torch import Tensor
from torch.utils.data import DataLoader, Subset, random_split
from typing_extensions import assert_type

import typedtd
from typedtd import MetaData, NonTensor, Rows, TensorCollection, TensorDict, TypedTensorDict

R = TypeVar("R", bound=TypedTensorDict)

info, size = EnvInfo("CartPole-v1"), 2
obs, action, ones = torch.rand(2, 4), torch.zeros(2).long(), torch.ones(2)
outcome = Outcome(reward=torch.zeros(2), done=torch.zeros(2, dtype=torch.bool))
step = Step(obs=obs, action=action, next=outcome, env=info)
step = Step(obs=obs, action=action, next=outcome, env=MetaData(info), note=["a", "b"])
step = Step(obs=torch.rand(size, 4), action=torch.arange(2), next=outcome, env=info, logp=None)
Outcome(reward=ones, done=ones > 0, batch_size=[2], device="cpu", names=["time"])
Outcome(reward=ones, done=ones.bool(), batch_size=2, device=torch.device("cpu"), names=[None])
Outcome(reward=ones, done=ones.to(torch.bool), batch_size=step.batch_size, device=step.device)
Outcome(reward=torch.zeros(2, 1), done=torch.full((2, 1), True), batch_size=(2, 1))
Outcome(reward=torch.tensor(1.0), done=torch.tensor(False))
Outcome(reward=torch.tensor([1, 2.5]), done=torch.zeros_like(outcome.done))
Outcome(reward=step.obs, done=torch.zeros(2, 4).bool())
Outcome(reward=torch.zeros(*ones.shape), done=torch.zeros(ones.shape, dtype=outcome.done.dtype))
Tokens(ids=torch.randint(9, (2, 7)), mask=torch.ones(2, 7, dtype=torch.bool))
image = Image(
    pixels=torch.zeros(2, 3, 8, 6).byte(), values_=torch.ones(2, 5, 2), centre=torch.ones(3)
)
text = Text(ids=torch.nested.nested_tensor([action, action[:1]], layout=torch.jagged))
text = Text(ids=[action, action[:1]])  # needs: plugin or stubs
text.ids = [action[:1], action]  # needs: plugin or stubs
config = Config(weight=ones, rate=1, phase=Phase.TEST, mode="slow", limits={"steps": 3})
box = Box[int](item=3, extras=TensorDict(a=1))
scored = Scored(**step, value=ones)  # not on: pyrefly

assert_type(step.obs, Tensor)
assert_type(step.next, Outcome)
assert_type(step.env, EnvInfo)
assert_type(step.note, Rows[str])
assert_type(step.note[0], str)
assert_type(step[0].note.item(), str)
assert_type(make_step().logp, Tensor | None)
assert_type(text[0].ids, Tensor)
assert_type(config.rate, float)
assert_type(config.limits, Limits | None)
assert_type(box.item, int)
assert_type(step.batch_size, torch.Size)
assert_type(step.device, torch.device | None)
assert_type(step.names, list[str | None])
assert_type(step.dims, dict[str, int])
assert_type(MetaData[int](3).data, int)
assert_type(Counter(1).count, int)

assert_type(step[0], Step)
assert_type(step[1:], Step)
assert_type(step[..., None], Step)
assert_type(step[action], Step)
assert_type(step[[0, 1]], Step)
assert_type(step[np.arange(2)], Step)
assert_type(step[ones > 0], Step)
assert_type(step.at[0], Step)
assert_type(scored.reshape(1, 2).flatten(), Scored)
assert_type(scored.to("cpu").clone().detach().halved(), Scored)
assert_type(step.to(torch.bfloat16), Step)
assert_type(step.unbind(0), tuple[Step, ...])
assert_type(step.split(1)[0], Step)
assert_type(next(iter(step)), Step)
assert_type(text * 2 + text.apply(torch.zeros_like), Text)
assert_type(step.validate().lock_().unlock_(), Step)
assert_type(typedtd.stack([step, step]), Step)
assert_type(typedtd.cat((scored, scored), dim=0), Scored)
assert_type(torch.stack([step, step]), Step)  # needs: plugin
assert_type(torch.cat([row[None] for row in step], 0), Step)  # needs: plugin
assert_type(torch.cat([ones, ones]), Tensor)
assert_type(step.select("obs", ("next", "done")), TensorDict)
assert_type(step.exclude("note") == step.exclude("note"), TensorDict)
assert_type(Step.rand([3, 2], env=info, note=""), Step)
assert_type(Outcome.parse({"reward": [1], "done": [0]}), Outcome)
assert_type(Outcome.from_dict(outcome.to_dict()), Outcome)
assert_type(Outcome.from_tensordict(outcome.to_tensordict()), Outcome)
assert_type(Tokens.zeros([2], dims={"seq": 3}, device="cpu"), Tokens)

step.obs = torch.rand(2, 4)
step.obs += 1
step.hidden = step.hidden.half().float()
step.logp = step.next.reward
step.logp = None
step.env = EnvInfo("other")
step.note = ["x", "y"]
step.names = ["time"]
step.next.reward = torch.ones(2) * DISCOUNT
step["obs"] = obs
step["next", "reward"] = ones
step["next"]["done"] = ones > 0
step[0] = step[1]
step[0].obs += 1
step.at[0].obs = torch.ones(4)
step.at[1:].next.reward = torch.tensor(0.0)
step[torch.tensor([True, True])].action = action
step[ones > 0]["action"] = 1
step[ones > 0].action = 1  # needs: plugin
step.set("logp", ones).set_("obs", obs).fill_(("next", "reward"), 0.5)
step.update(obs=obs, env=info).update_({"obs": obs, ("next", "reward"): ones})
step.update({"next": {"reward": ones}}).update(make_step(), inplace=True)
step.replace(logp=None, next=make_outcome(), note=["p", "q"])
config.replace(limits={"steps": 1}, mode="fast", stop=set(), rate=2)
image.replace(values_=image["values"]).set("values_", image["values_"])
box.replace(item=4)["extras", "a"].sum()
del step["logp"]

converted = torch.zeros(2, dtype=torch.float64)
converted = converted.float()
step.next.reward = converted
row = step[0]
row.obs = torch.ones(4)
if "logp" in step or step.get("advantage", None) is not None:
    step.pop("logp")
for key in step.keys():  # noqa: SIM118
    step[key]
for name in "obs action".split():  # noqa: SIM905
    step.untyped[name]
with step.lock_():
    step["obs"].sum()
plain = TensorDict({"a": ones, ("b", "c"): ones}, batch_size=[2], extra=ones)
plain["anything"] = plain["b", "c"]
plain.batch_size = []


def first(records: list[R]) -> R:
    return typedtd.cat(records)[0]


def width(record: TensorCollection, key: str) -> int:
    return len(record[key])


def reloaded(path: Path) -> Step:
    step.save(path)
    return Step.load(path, verify=True)


assert_type(first([step]), Step)
width(step, "obs")

assert_type(step.permute(0).unsqueeze(0).clone().flip(0).cpu(), Step)
assert_type(step.where(ones > 0, step).repeat_interleave(2).contiguous(), Step)
assert_type(step.select("obs").mean(), TensorDict)
assert_type(step.sum("feature", reduce=True), Tensor)
assert_type(step.select("obs").max(0).indices, TensorDict)
assert_type(step.shard(2, pad=True)[0], Step)
assert_type(step.shard(2).unshard([ones[:1], ones[1:]]), Tensor)
assert_type(step.groups("note").normalize(ones), Tensor)
words = Text.parse({"ids": [[1, 2], [3]]})
assert_type(words.truncate(1, "ids", side="left"), Text)
assert_type(words.cat_ragged("ids", "ids", out_key="ids", into=Text), Text)
assert_type(next(words.minibatches(max_tokens=4, by=["ids", "ids"])), Text)
assert_type(words.pack_sequences("ids").tokens, TensorDict)


class Places(TypedTensorDict):
    ids: Tensor


assert_type(words.pack_sequences(into=Places).to("cpu").tokens, Places)
assert_type(words.pack_sequences().unpack(into=Text), Text)
assert_type(typedtd.lazy_stack([step, step]), Step)
assert_type(step.next.to_padded_tensor(into=Outcome), Outcome)
step.set_at_("obs", step.get_at("obs", 0), 1).split_keys(["obs", ("next", "reward")])
step.update(step, non_blocking=True).select("obs", as_tensordict=True)


class Positional(typedtd.TensorClass):
    x: Tensor
    label: str = "none"


assert_type(Positional(ones, "a", batch_size=[2])[0].label, str)
assert_type(Positional(ones, "a").select("x"), TensorDict)

for batch in DataLoader(outcome, batch_size=2):
    assert_type(batch + outcome, Any)
train, test = random_split(outcome, [1, 1])
DataLoader(train), Subset(outcome.select("reward"), [0])
assert_type(outcome.select("reward") + 1, TensorDict)


class Clip(TypedTensorDict):
    rate: MetaData[int] = 16000  # needs: plugin
    speaker: NonTensor[str] = "unknown"  # needs: plugin
    codec: MetaData[str | None] = None  # needs: plugin
    channels: int = 1


assert_type(Clip(batch_size=[2]).rate, int)
