"""What people write first when they bring their own data."""

from typing import Annotated

import pytest
import torch
from annotated_types import Interval
from support import refused
from torch import Tensor
from torch.utils.data import DataLoader

import typedtd
from typedtd import MetaData, NonTensor, TypedTensorDict, Unbatched


class Clip(TypedTensorDict):
    audio: Annotated[Tensor, torch.float32, "2"]
    label: Annotated[Tensor, torch.int64, "", Interval(ge=0, lt=3)]
    speaker: NonTensor[str]
    rate: MetaData[int]


class Cloud(TypedTensorDict):
    x: Annotated[Tensor, "f"]
    mu: Annotated[Tensor, Unbatched, "f"]


@pytest.fixture
def clips():
    return Clip.rand([4], speaker=["bob", "ann", "cy", "ann"], rate=8000)


def test_comparing_per_row_values_with_one_gives_a_mask(clips):
    assert clips[clips.speaker == "ann"].speaker == ["ann", "ann"]
    assert clips[clips.speaker != clips[1].speaker].speaker == ["bob", "cy"]
    assert clips.view(2, 2).speaker.isin({"bob", "cy", 3}).tolist() == [[True, False]] * 2
    assert clips.speaker != ["bob"] and clips[0].speaker != "ann"
    with refused("use ==", error=TypeError):
        clips.speaker.isin("ann")


def test_a_single_rows_value_sorts_and_goes_back_in(clips):
    rows = sorted(clips, key=lambda row: row.speaker)
    clips.speaker = [row.speaker for row in rows]
    assert clips.speaker.tolist() == ["ann", "ann", "bob", "cy"]


@pytest.mark.parametrize("layout", ["fields", "rows"])
@pytest.mark.parametrize("write", [Cloud.zero_, lambda c: c.mul_(0), lambda c: c.detach().sub_(1)])
def test_writing_to_a_copy_leaves_the_parents_unbatched_tensors(write, layout):
    cloud = Cloud.zeros([4], dims={"f": 3}, layout=layout).add_(1)
    copies = [cloud[torch.tensor([0, 1])], cloud[[0]], next(iter(DataLoader(cloud, 2)))]
    for copy in [*copies, *cloud.minibatches(2, shuffle=True)]:
        assert not write(copy).mu.any()
    assert cloud.mu.tolist() == [1, 1, 1]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet"])
def test_save_goes_by_the_suffix(clips, suffix, tmp_path):
    pandas, path = pytest.importorskip("pandas"), tmp_path / f"clips.{suffix}"
    clips.audio.requires_grad_()
    clips.save(path)
    read = getattr(pandas, f"read_{suffix.removesuffix('l')}")
    frame = read(path, **{"lines": True} if suffix == "jsonl" else {})
    assert frame["speaker"].tolist() == clips.speaker
    assert (Clip.load(path) == clips).all()
    part = typedtd.load(path).select("audio", "label", "speaker")
    assert Clip.parse(part, rate=1).audio.equal(clips.audio)


class Aligned(TypedTensorDict):
    audio: Annotated[Tensor, "~samples"]
    marks: Annotated[Tensor, torch.int64, "~frames"] | None = None


def test_padding_by_key_and_to_a_length():
    pair = Aligned.parse([{"audio": [1.0], "marks": []}, {"audio": [2.0, 3], "marks": [4]}])
    padded = pair.to_padded_tensor({"marks": -100}, {"audio": "mask"}, length=3)
    assert padded["audio"].tolist() == [[1, 0, 0], [2, 3, 0]]
    assert padded["marks"].tolist() == [[-100] * 3, [4, -100, -100]]
    assert padded["mask"].equal(padded["audio"] > 0)
    with refused("audio: expected a length of at most 1", "1 row (1)"):
        pair.to_padded_tensor(length=1)
    with refused("the key of a ragged field", "mark"):
        pair.to_padded_tensor({"mark": 1})


@pytest.mark.parametrize(
    ("slip", "hint"),
    [
        (lambda c: Aligned.parse([{"audio": [1.0], "marks": [1]}, {"audio": [2.0]}]), "takes []"),
        (lambda c: Clip.parse([{**c[0], "rate": 1}, {**c[0], "rate": 2}]), "NonTensor[...]"),
        (lambda c: Cloud.parse({"x": [[1.0], [1, 2]], "mu": [0.0]}, batch_size=[2]), "'~name'"),
        (lambda c: c.split(0.8), "not the fraction"),
        (lambda c: typedtd.cat(list(c)), "use stack"),
        (lambda c: c.replace(rate=c), "Annotated[Tensor, Unbatched]"),
        (lambda c: Clip.open(__file__), "with load()"),
        (lambda c: typedtd.pad_sequence([Aligned(audio=torch.ones(2))]), "to_padded_tensor()"),
        (
            lambda c: type("A", (Cloud,), {"__annotations__": {"y": Annotated[Tensor, "batch 3"]}}),
            "'3'",
        ),
    ],
)
def test_a_slip_is_told_its_fix(clips, slip, hint):
    with refused(hint, error=Exception):
        slip(clips)


def test_a_class_of_very_many_fields():
    hints = {f"f{at}": Annotated[Tensor, torch.float32, ""] for at in range(100)}
    Wide = type("Wide", (TypedTensorDict,), {"__annotations__": hints})
    values = {name: torch.rand(2) for name in hints}
    assert Wide(**values).f99 is values["f99"]
    values["f_7"] = values.pop("f7")
    with refused("f7: expected a tensor", "f_7: expected a field", "f8: expected float32"):
        Wide(**values | {"f8": torch.ones(2).long()})


def test_parse_takes_a_frame():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"audio": [[0.5, 1], [2, 3]], "label": [0, 2], "speaker": ["a", "b"]})
    clips = Clip.parse(frame, rate=8000)
    assert clips.audio.tolist() == [[0.5, 1], [2, 3]] and clips.speaker == ["a", "b"]
    assert (Clip.parse(clips.to_pandas()) == clips).all()
    with refused("label: expected values < 3"):
        Clip.parse(frame.assign(label=[0, 9]), rate=8000)


def test_a_datasets_batches_are_ordinary_unless_asked(clips, tmp_path):
    with Clip.writer(tmp_path) as writer:
        writer.append(clips)
    [batch] = DataLoader(Clip.open(tmp_path), 4)
    loss = (batch.audio.view(-1) * torch.ones(8, requires_grad=True)).sum()
    batch.label += 1
    loss.backward()
    assert Clip.open(tmp_path, packed=True)[:2].layout == "rows"


def test_the_hook_of_copy_replace():
    class Pair(TypedTensorDict):
        a: Annotated[Tensor, torch.float32, ""]
        b: Annotated[Tensor, torch.float32, ""]

    pair = Pair.zeros([2])
    changed = pair.__replace__(a=torch.ones(2))
    assert (type(changed), changed.a.tolist(), pair.a.tolist()) == (Pair, [1, 1], [0, 0])
    with refused("a: expected float32"):
        pair.__replace__(a=torch.arange(2))
