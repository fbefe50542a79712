"""Mutable Python values are copied on their way into a buffer or a step, and out again."""

from typing import Annotated, Any

import pytest
import torch
from support import refused
from torch import Tensor
from walk import Walk

from typedtd import MetaData, NonTensor, TensorDict, TypedTensorDict
from typedtd.rl import Collector, ReplayBuffer, SliceSampler


class Noted(TypedTensorDict):
    traj_ids: Annotated[Tensor, torch.int64, ""]
    info: NonTensor[dict[str, Any]]
    config: MetaData[dict[str, Any]]


def noted(info, config):
    return Noted(traj_ids=torch.tensor(0), info=info, config=config, batch_size=[])


WRITES = {
    "add": lambda buffer, row: buffer.add(row),
    "a mapping": lambda buffer, row: buffer.add(row.to_dict()),
    "extend": lambda buffer, row: buffer.extend(row[None]),
    "packed": lambda buffer, row: buffer.extend(row[None].consolidate(layout="rows")),
}


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_each_row_keeps_its_value(write, mapped, tmp_path):
    buffer = ReplayBuffer(Noted, 4, scratch_dir=tmp_path if mapped else None)
    info, config = {"seen": []}, {"levels": [1]}
    for n in range(3):
        info["seen"].append(n)
        write(buffer, noted(info, config))
    info["seen"].clear()
    config["levels"].append(2)
    with refused("config"):
        write(buffer, noted(info, config))
    assert [each["seen"] for each in buffer[:].info] == [[0], [0, 1], [0, 1, 2]]
    assert buffer[:].config == {"levels": [1]}


@pytest.mark.parametrize("sampler", [lambda: None, lambda: SliceSampler(2)])
@pytest.mark.parametrize(
    "read",
    [
        lambda buffer: buffer.sample(4),
        lambda buffer: buffer.sample(4, packed=True),
        lambda buffer: buffer[:],
        lambda buffer: buffer[1],
        lambda buffer: buffer[torch.tensor([1, 1])],
    ],
)
def test_editing_a_sample_changes_only_that_row_of_it(sampler, read):
    buffer = ReplayBuffer(Noted, 4, sampler=sampler())
    for _ in range(2):
        buffer.add(noted({"seen": []}, {"levels": [1]}))
    sample = read(buffer).reshape(-1)
    for info in sample.info:
        info["seen"].append(1)
    sample.config["levels"].clear()
    assert sample.info == [{"seen": [1]}] * len(sample)
    assert buffer[:].info == [{"seen": []}] * 2 and buffer[:].config == {"levels": [1]}


def test_a_policy_may_reuse_its_values_and_edit_its_state():
    info, config = {"seen": []}, {"levels": [1]}

    def policy(state):
        info["seen"].append(len(info["seen"]))
        if "memory" in state:
            state["memory"][0].clear()
        return {"action": torch.ones(1).long(), "info": [info], ("next", "memory"): [info]}

    collector = Collector(Walk(9), policy, TensorDict, metadata={"config": config})
    collector.collect(1)
    steps = collector.collect(2)
    info.clear()
    config.clear()
    assert [each["seen"] for each in steps["memory"]] == [[0], [0, 1]]
    for key in ("info", ("next", "memory")):
        assert [each["seen"] for each in steps[key]] == [[0, 1], [0, 1, 2]]
    assert steps["config"] == {"levels": [1]}
