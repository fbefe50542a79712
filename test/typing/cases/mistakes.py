"""One mistake a line. Its comment gives the least help that catches it, then mypy's code.

`bare`: every checker does. `stubs`: generated stubs, or the plugin. `plugin`: only the plugin.
"""

import torch
from models import Box, Config, EnvInfo, Image, Outcome, Scored, Step, Text, Tokens, make_step

import typedtd

step, info = make_step(), EnvInfo("CartPole-v1")
obs, action, outcome = step.obs, step.action, step.next
ones, flags = torch.ones(2), torch.ones(2) > 0
config, box = Config(weight=ones), Box[int](item=1)
image = Image.zeros([2], dims={"h": 8, "w": 8})
text = Text.zeros([2], dims={"seq": 3})


def constructors() -> None:
    Outcome(reward=ones)  # bare call-arg
    Outcome(reward=ones, done=flags, rewrd=ones)  # bare call-arg
    Outcome(ones, flags)  # bare call-arg
    Outcome(reward=[1.0, 2.0], done=flags)  # bare arg-type
    Outcome(reward=None, done=flags)  # bare arg-type
    Outcome(reward=ones, done=flags, batch_size="2")  # bare arg-type
    Outcome(reward=ones, done=flags, device=1.5)  # bare arg-type
    Outcome(reward=ones, done=flags, names=[0])  # bare list-item
    Step(obs=obs, action=action, next=step, env=info)  # bare arg-type
    Step(obs=obs, action=action, next=outcome, env="CartPole-v1")  # bare arg-type
    Step(obs=obs, action=action, next=outcome, env=info, note=[1, 2])  # bare list-item
    Config(weight=ones, mode="quick")  # bare arg-type
    Box[int](item="1")  # bare arg-type


def attributes() -> None:
    print(step.observation)  # bare attr-defined
    print(step.next.rewrd)  # bare attr-defined
    print(step.env.nme)  # bare attr-defined
    print(step[0].to("cpu").acton)  # bare attr-defined
    print(typedtd.stack([step, step]).value)  # bare attr-defined
    print(step.select("obs").obs)  # bare attr-defined
    print(step.logp.sum())  # bare union-attr
    print(step.note[0] + 1)  # bare operator
    step.acton = action  # bare attr-defined
    step.obs = "obs"  # bare assignment
    step.env = 3  # bare assignment
    step.next = obs  # bare assignment
    step.note[0] + 1  # bare operator
    config.weight = ones + 1  # bare misc


def keys() -> None:
    print(step["ob"])  # stubs typedtd-key
    print(step["next", "rewrd"])  # stubs typedtd-key
    print(step["nxt", "reward"])  # stubs typedtd-key
    print(step["next"]["dne"])  # stubs typedtd-key
    print(step["obs", "x"])  # stubs typedtd-key
    print(image["value"])  # stubs typedtd-key
    step.get("acton")  # stubs typedtd-key
    step.pop("logprob")  # stubs typedtd-key
    step.set("ob", obs)  # stubs typedtd-key
    step.set_(("next", "rewrd"), ones)  # stubs typedtd-key
    step.fill_("hiden", 0)  # stubs typedtd-key
    step.select("obs", "acton")  # stubs typedtd-key
    step.exclude(("next", "dne"))  # stubs typedtd-key
    step.del_("logprob")  # stubs typedtd-key
    del step["logprob"]  # stubs typedtd-key
    step["acton"] = action  # stubs typedtd-key
    step.update({"acton": action})  # plugin typedtd-key
    step.update_({"next": {"rewrd": ones}})  # plugin typedtd-key


def results_and_values() -> None:
    print(step["env"].nme)  # stubs attr-defined
    print(step["next"].rewrd)  # stubs attr-defined
    print(step.get("logp").sum())  # stubs union-attr
    print(box["item"].upper())  # stubs attr-defined
    step["obs"] = "obs"  # stubs typedtd-value
    step["next", "done"] = None  # stubs typedtd-value
    step.set("env", "CartPole-v1")  # stubs typedtd-value
    step.set("note", [1, 2])  # stubs typedtd-value


def keywords() -> None:
    step.replace(ob=obs)  # stubs typedtd-keyword
    step.replace(env=3)  # stubs typedtd-value
    step.replace(obs=1.0)  # stubs typedtd-value
    step.update(acton=action)  # stubs typedtd-keyword
    step.update(next=obs)  # stubs typedtd-value
    step.update_(hiden=obs)  # stubs typedtd-keyword
    config.replace(limits={"stps": 1})  # stubs typedtd-value
    Step.zeros([2], env=info, nte="")  # stubs typedtd-keyword
    Step.rand([2], env="CartPole-v1")  # stubs typedtd-value


def spreading() -> None:
    Scored(**step)  # plugin typedtd-spread
    Outcome(**step, reward=ones, done=flags)  # plugin typedtd-spread
    Scored(**step, value=ones, obs=obs)  # plugin typedtd-spread
    Box[str](**box)  # plugin typedtd-spread


def dtypes() -> None:
    Outcome(reward=torch.zeros(2, dtype=torch.float64), done=flags)  # tensor typedtd-dtype
    Outcome(reward=ones, done=torch.zeros(2))  # tensor typedtd-dtype
    Outcome(reward=torch.tensor([1, 2]), done=flags)  # tensor typedtd-dtype
    Outcome(reward=ones.double(), done=flags)  # tensor typedtd-dtype
    Outcome(reward=step.action, done=flags)  # tensor typedtd-dtype
    step.action = torch.rand(2)  # tensor typedtd-dtype
    step.logp = ones.to(torch.int32)  # tensor typedtd-dtype
    step.next.done = step["action"]  # tensor typedtd-dtype
    step["next", "reward"] = torch.arange(2)  # tensor typedtd-dtype
    step.replace(action=torch.zeros_like(step.next.reward))  # tensor typedtd-dtype
    text.ids = text.ids.int()  # tensor typedtd-dtype


def shapes() -> None:
    Outcome(reward=torch.zeros(2, 1), done=flags, batch_size=[2])  # tensor typedtd-shape
    Outcome(reward=torch.zeros(2), done=torch.zeros(3).bool())  # tensor typedtd-shape
    Step(obs=torch.rand(2, 5), action=action, next=outcome, env=info)  # tensor typedtd-shape
    Tokens(ids=torch.zeros(2, 7).long(), mask=torch.ones(2, 6).bool())  # tensor typedtd-shape
    Image(pixels=torch.zeros(2, 8, 8, 3, dtype=torch.uint8))  # tensor typedtd-shape
    Image(pixels=torch.zeros(8, 8).byte())  # tensor typedtd-shape
    step.obs = torch.ones((2, 3))  # tensor typedtd-shape
    step.obs = step.hidden  # tensor typedtd-shape
    step.logp = step.obs  # tensor typedtd-shape
    image.centre = torch.ones(2, 3)  # tensor typedtd-shape
    image.set("values", torch.ones(2, 3))  # tensor typedtd-shape


def more_methods() -> None:
    step.get_at("ob", 0)  # stubs typedtd-key
    step.set_at_(("next", "rewrd"), 0, 0)  # stubs typedtd-key
    step.split_keys(["obs"], ["acton"])  # stubs typedtd-key
    step.shard(2, balance="ob")  # plugin typedtd-key
    step.cat_ragged("obs", "acton", out_key="new")  # stubs typedtd-key
    step.pack_sequences("ob")  # stubs typedtd-key
    step.truncate(8, "obs", "acton")  # stubs typedtd-key
    step.groups("nte")  # stubs typedtd-key
    step.minibatches(max_tokens=8, by="ob")  # stubs typedtd-key
    step.minibatches(max_tokens=8, by=["obs", "acton"])  # stubs typedtd-key
    step.rename_key_("ob", "obs")  # plugin typedtd-key
    print(step.exp().unsqueeze(0).ob)  # bare attr-defined


def temporaries() -> None:
    step[0].obs = obs[1]  # plugin typedtd-temporary
    step[1:]["action"] = action[:-1]  # plugin typedtd-temporary
    step[:1].next.reward = ones[:1]  # plugin typedtd-temporary
    step.select("obs")[0]["obs"] = obs[1]  # plugin typedtd-temporary


class Judge(typedtd.TensorClassModuleBase[Step, Outcome]):
    def forward(self, x: Step) -> Outcome:
        return x.next


def modules() -> None:
    Judge()(outcome)  # bare arg-type
    Judge().forward(outcome)  # bare arg-type
    print(Judge()(step).obs)  # bare attr-defined
