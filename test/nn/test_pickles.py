"""What `torch.save` made of whole modules, and of other public objects, keeps opening."""

from pathlib import Path

import torch
from torch import nn
from torch.distributions import Normal

import typedtd
from typedtd import TensorDict, TensorDictParams
from typedtd import nn as tdnn
from typedtd.rl import PrioritizedSampler, ReplayBuffer

GOLDEN = Path(__file__).with_name("golden") / "objects-1.pt"


def objects():
    """What the golden file was saved from."""
    linear = nn.Linear(2, 2)
    linear.load_state_dict({"weight": torch.eye(2), "bias": torch.ones(2)})
    body = tdnn.TensorDictSequential(
        tdnn.TensorDictModule(linear, ["obs"], ["hidden"]),
        tdnn.TensorDictModule(tdnn.NormalParamExtractor(), ["hidden"], ["loc", "scale"]),
    )
    head = tdnn.ProbabilisticTensorDictModule(
        ["loc", "scale"], ["action"], distribution_class=Normal, default_interaction_type="mean"
    )
    record = TensorDict(obs=torch.arange(4.0).view(2, 2), batch_size=[2])
    buffer = ReplayBuffer(TensorDict, 4, sampler=PrioritizedSampler(), seed=0)
    buffer.extend(record)
    return {
        "policy": tdnn.TensorDictModuleWrapper(tdnn.ProbabilisticTensorDictSequential(body, head)),
        "params": TensorDictParams(record.clone()),
        "layout": record.pack()[1],
        "buffer": buffer,
    }


def test_the_golden_objects_work():
    loaded, fresh = torch.load(GOLDEN, weights_only=False), objects()
    record = loaded["layout"].unpack(torch.arange(4.0).view(2, 2))
    assert loaded["policy"](record.copy())["action"].tolist() == [[1], [3]]
    assert isinstance(loaded["params"]["obs"], nn.Parameter)
    assert loaded["params"]["obs"].equal(record["obs"])
    for buffer in (loaded["buffer"], fresh["buffer"]):
        buffer.add(record[0] + 9)
    typedtd.assert_close(loaded["buffer"].sample(16), fresh["buffer"].sample(16))
