"""Samplers and windows on datasets and buffers, against lists of each episode's steps."""

import copy
import pickle
import random
from typing import Annotated

import pytest
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from web import serving

import typedtd
from typedtd import TensorDict, TypedTensorDict, ValidationError, rl
from typedtd._io.formats.datasets import shards
from typedtd._io.formats.recordfile import local

Number = Annotated[Tensor, torch.int64, ""]
OFFSETS = {"obs": [-2, -1, 0], "action": range(0, 9, 3), ("next", "reward"): [1, -1], "uid": 0}


class Outcome(TypedTensorDict):
    reward: Annotated[Tensor, torch.float32, ""]
    terminated: Annotated[Tensor, torch.bool, ""]


class Step(TypedTensorDict):
    uid: Number
    obs: Annotated[Tensor, torch.float32, "width"]
    action: Annotated[Tensor, torch.int16, "2"]
    next: Outcome
    traj_ids: Number


def make(uids, ids, ended, width=3):
    """Every value of a step follows from its uid, which is never 0."""
    uid = torch.as_tensor(uids)
    return Step(
        uid=uid,
        obs=uid[..., None] + torch.arange(float(width)),
        action=torch.stack([uid, -uid], -1).short(),
        next=Outcome(reward=uid / 2, terminated=torch.as_tensor(ended), batch_size=uid.shape),
        traj_ids=torch.as_tensor(ids),
        batch_size=uid.shape,
    )


class World:
    """Environments whose steps are also noted in a list for each episode."""

    def __init__(self, seed, envs=3, width=3):
        self.random, self.width = random.Random(seed), width
        self.episodes, self.ended, self.count = {}, set(), 0
        self.ids = [self.random.getrandbits(62) for _ in range(envs)]

    def step(self, env):
        self.count += 1
        self.episodes.setdefault(own := self.ids[env], []).append(self.count)
        if is_last := self.random.random() < 0.15:
            self.ended.add(own)
            self.ids[env] = self.random.getrandbits(62)
        return self.count, own, is_last

    def collect(self, time):
        rows = [[self.step(env) for _ in range(time)] for env in range(len(self.ids))]
        return make(*torch.tensor(rows).unbind(-1)[:2], torch.tensor(rows)[..., 2] > 0, self.width)


def log(path, *chunks, cls=Step, **options):
    with cls.writer(path, **options) as writer:
        for chunk in chunks:
            writer.append(chunk)
            writer.commit()
    return cls.open(path)


def without_ids(steps):
    return TensorDict(steps.to_dict(), steps.shape).exclude("traj_ids")


def list_episodes(episodes):
    return [episodes[episodes.steps_of(at)]["uid"].tolist() for at in range(len(episodes.lengths))]


def check_windows(batch, episodes, fill="nearest"):
    homes = {uid: (run, at) for run in episodes for at, uid in enumerate(run)}
    anchors = [homes[uid] for uid in batch["uid"].tolist()]
    for key, offsets in [*OFFSETS.items()][:-1]:
        mask = torch.tensor([[0 <= at + o < len(run) for o in offsets] for run, at in anchors])
        uids = [[run[max(0, min(at + o, len(run) - 1))] for o in offsets] for run, at in anchors]
        expected = make(uids, mask.long(), mask, batch["obs"].shape[-1])[key]
        if fill == "zeros":
            expected[~mask] = 0
        assert batch[key].equal(expected) and batch["mask"][key].equal(mask)


def padded(steps):
    runs = rl.split_trajectories(steps)
    return typedtd.pad(runs, [0, 0, 0, 8 - runs.shape[1]])


def time_first(steps):
    return steps.permute(1, 0).refine_names("time", None)


FORMS = {
    "flat": (Step, Step.flatten),
    "by environment": (Step, Step.clone),
    "time first": (Step, time_first),
    "ragged": (TensorDict, lambda steps: rl.split_trajectories(steps, as_nested=True)),
    "padded": (TensorDict, padded),
    "flat and padded": (TensorDict, lambda steps: padded(steps).flatten()),
}


@pytest.fixture
def large(monkeypatch):
    """No dataset is small enough to be held in memory."""
    monkeypatch.setattr(shards, "_HELD_BYTES", 0)


@pytest.mark.parametrize("way", ["held", "mapped", "read"])
@pytest.mark.parametrize("form", FORMS)
def test_against_lists(tmp_path, request, form, way):
    seed = f"{form} {way}"
    world = World(seed, width=700 if way == "read" else 3)
    (cls, arrange), choose = FORMS[form], random.Random(seed).choice
    if way == "read":
        request.getfixturevalue("large")
    options = {"shard_bytes": 60 * world.width + 500}
    writers = [cls.writer(tmp_path, layout=layout, **options) for layout in ("rows", "fields")]
    dataset = cls.open(tmp_path, mmap=way == "mapped")
    episodes = rl.Episodes(dataset, sampler=rl.SliceSampler(3), seed=0)
    fill = choose(["nearest", "zeros"])
    windows = rl.Windows(episodes, OFFSETS, fill=fill)
    for is_compacted in (False, True):
        for _ in range(3):
            time = 4 if form == "by environment" else choose([1, 2, 7])
            (writer := choose(writers)).append(arrange(world.collect(time)))
            writer.commit()
        dataset.refresh()
        expected = copy.deepcopy([*world.episodes.values()])
        if is_compacted:
            typedtd.compact(tmp_path, prune=True)
        found = list_episodes(episodes)
        assert sorted(found) == sorted(expected) and len(episodes) == world.count
        ended = {world.episodes[own][0] for own in world.ended}
        assert episodes.ended.tolist() == [run[0] in ended for run in found]
        check_windows(windows[:], expected, fill)
        batch, info = episodes.sample(2000, return_info=True)
        slices = {(*run[at : at + 3],) for run in expected for at in range(len(run) - 2)}
        assert {*map(tuple, batch["uid"].tolist())} == slices
        assert type(batch) is cls and (episodes[info.index] == batch).all()
    for writer in writers:
        writer.close()


@pytest.mark.parametrize("seed", range(8))
def test_windows_on_a_buffer(seed):
    world = World(seed, envs=1 + seed % 3)
    buffer = rl.ReplayBuffer(Step, 20 + seed, streams=len(world.ids), seed=seed)
    windows = rl.Windows(buffer, OFFSETS, fill=(fill := ["nearest", "zeros"][seed % 2]))
    for time in (1, 5, 2, 30, 3):
        buffer.extend(world.collect(time))
        held = set(buffer[:].uid.tolist())
        expected = [[uid for uid in run if uid in held] for run in world.episodes.values()]
        check_windows(windows[:], expected, fill)
        batch, info = windows.sample(9, return_info=True)
        assert batch["uid"].equal(buffer[info.index].uid)


def test_windows_refuse_a_buffer_of_episodes_in_pieces():
    steps = make([1, 2, 3, 4], [7, 8, 7, 8], [False] * 4)
    (early := rl.ReplayBuffer(Step, 9)).extend(steps)
    late = pickle.loads(pickle.dumps(rl.Windows(rl.ReplayBuffer(Step, 9), OFFSETS)))._source
    for refused in (lambda: rl.Windows(early, OFFSETS), lambda: late.extend(steps)):
        with pytest.raises(ValidationError, match="streams="):
            refused()


@pytest.mark.parametrize("ids", [True, False])
def test_writers_that_count_alike_or_not_at_all_are_kept_apart(tmp_path, ids):
    with TensorDict.writer(tmp_path) as one, TensorDict.writer(tmp_path) as other:
        for uid, writer in enumerate([one, other] * 3, 1):
            step = make([uid], [0], [uid in (3, 6)])
            writer.append(step if ids else without_ids(step))
            writer.commit()
    typedtd.compact(tmp_path, prune=True)
    assert list_episodes(rl.Episodes(TensorDict.open(tmp_path))) == [[1, 3], [2, 4, 6], [5]]


@pytest.mark.parametrize(("start", "lengths"), [(2, [4]), (7, [2, 2])])
def test_a_writer_goes_on_with_an_id_only_from_where_it_stopped(tmp_path, start, lengths):
    for obs in (torch.arange(2.0), torch.arange(2.0) + start):
        steps = {"obs": obs, "next": {"obs": obs + 1}, "traj_ids": torch.zeros(2).long()}
        dataset = log(tmp_path, TensorDict(steps, [2]), cls=TensorDict)
    assert rl.Episodes(dataset).lengths.tolist() == lengths


def test_any_of_several_flags_ends_an_episode(tmp_path):
    uid = torch.arange(7)
    steps = TensorDict({"uid": uid, "terminals": uid == 1, "timeouts": uid == 4}, [7])
    dataset, flags = log(tmp_path, steps, cls=TensorDict), ["terminals", "timeouts"]
    episodes = rl.Episodes(dataset, sampler=rl.SliceSampler(3), done_key=flags)
    assert episodes.lengths.tolist() == [2, 3, 2]
    episodes.load_state_dict(episodes.state_dict())
    assert episodes.sample(5)["uid"].tolist() == [[2, 3, 4]] * 5


@pytest.mark.filterwarnings("ignore")
def test_a_persistent_worker_follows_a_refresh(tmp_path):
    dataset = log(tmp_path, (world := World(3)).collect(2).flatten())
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(rl.Windows(dataset, OFFSETS), 12, **options)
    assert [len(batch) for batch in loader] == [6]
    log(tmp_path, world.collect(2).flatten())
    dataset.refresh()
    check_windows(batch := torch.cat(list(loader)), world.episodes.values())
    assert len(batch) == 12


def test_without_ids_a_writer_goes_on_from_one_of_its_name(tmp_path):
    for uid, name in [(1, "a"), (3, "a")]:
        steps = without_ids(make([uid, uid + 1], [0, 0], [uid == 3, False]))
        dataset = log(tmp_path, steps, cls=TensorDict, name=name)
    assert list_episodes(episodes := rl.Episodes(dataset)) == [[1, 2, 3], [4]]
    log(tmp_path, steps.set("uid", torch.tensor([5, 6])), cls=TensorDict, name="b")
    dataset.refresh()
    assert [4] in list_episodes(episodes)


def test_ragged_rows_with_text_and_no_marks(tmp_path, large):
    flat = TensorDict(uid=torch.arange(1, 7), text=list("abcdef"), task="x", batch_size=[6])
    flat["e"] = torch.tensor([0, 0, 1, 1, 1, 2])
    runs = rl.split_trajectories(flat, trajectory_key="e", as_nested=True)
    dataset = log(tmp_path, runs[:1], runs[1:], cls=TensorDict)
    episodes = rl.Episodes(dataset)
    assert episodes.lengths.tolist() == [2, 3, 1]
    assert list(episodes[[5, 0, 1]]["text"]) == list("fab")
    batch = rl.Windows(episodes, {"text": [0, 1], "uid": -1, "task": 0})[[4, 0]]
    assert batch["text"].tolist() == [["e", "e"], ["a", "b"]] and batch["uid"].tolist() == [4, 1]
    assert batch["mask", "uid"].tolist() == [True, False]


def test_rows_that_are_no_steps_are_sampled_but_have_no_episodes(tmp_path):
    rows = TensorDict(uid=torch.arange(4), over=torch.arange(4) == 0, batch_size=[4])
    dataset = log(tmp_path, rows, cls=TensorDict)
    assert rl.Episodes(dataset).sample(5).shape == (5,)
    for refused in (
        lambda: rl.Windows(dataset, {"uid": [0]}),
        lambda: rl.Episodes(dataset, sampler=rl.SliceSampler(2)),
    ):
        with pytest.raises(ValidationError, match="done_key="):
            refused()
    slices = rl.Episodes(dataset, sampler=rl.SliceSampler(3, done_key="over"))
    assert slices.sample(1)["uid"].tolist() == [[1, 2, 3]]


class Masks(TypedTensorDict):
    obs: Annotated[Tensor, torch.bool, "2"]


class Chunk(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "2 3"]
    next: Outcome
    mask: Masks


def test_typed_windows_and_bad_arguments(tmp_path):
    dataset = log(tmp_path, make([1, 2, 3], [0, 0, 0], [False] * 3))
    windows = rl.Windows(dataset, {"obs": [0, 10**30], "next": 0}, into=Chunk)
    assert type(windows[0]) is Chunk and windows[0].obs[:, 0].tolist() == [1, 3]
    assert windows[[]].shape == (0,) and len(list(windows)) == 3
    with pytest.raises(ValidationError, match="copy that has no name"):
        windows[0].obs = torch.zeros(2, 3)
    with pytest.raises(IndexError):
        windows[3]
    for error, phrase, offsets, options in [
        (ValidationError, "obs", {"obs": range(3), "next": 0}, {"into": Chunk}),
        (KeyError, "obs", {"obz": 0}, {}),
        (TypeError, "whole number", {"obs": [0.5]}, {}),
        (TypeError, "at least one", {"obs": []}, {}),
        (ValueError, "lies in", {"next": 0, ("next", "reward"): 1}, {}),
        (ValueError, "mask_key", {"obs": 1}, {"mask_key": "obs"}),
        (ValueError, "fill", {"obs": 1}, {"fill": 0}),
    ]:
        with pytest.raises(error, match=phrase):
            rl.Windows(dataset, offsets, **options)


class Before(TypedTensorDict, version=1):
    score: Number
    tokens: Annotated[Tensor, torch.int64, "~length"]
    run: Number = typedtd.field(key="episode")


class After(TypedTensorDict, version=2):
    reward: Number = typedtd.field(was="score")
    tokens: Annotated[Tensor, torch.int64, "~length"]
    run: Number = typedtd.field(key="episode")

    @staticmethod
    @typedtd.migration(from_version=1)
    def double(old: TensorDict) -> TensorDict:
        return old.replace(reward=old["reward"] * 2)


def test_migrated_renamed_and_ragged_fields(tmp_path, large):
    tokens = torch.nested.nested_tensor([torch.arange(n) for n in (1, 2, 3)], layout=torch.jagged)
    steps = Before(score=torch.tensor([1, 2, 3]), tokens=tokens, run=torch.tensor([0, 1, 0]))
    before = rl.Episodes(log(tmp_path, steps, cls=Before), trajectory_key="run")
    batch = rl.Windows(before, {"tokens": [0, 1], "run": 0}, fill="zeros")[[0, 1]]
    found = [[step.tolist() for step in window["tokens"].unbind()] for window in batch]
    assert found == [[[0], [0, 1, 2]], [[0, 1], []]]
    assert batch["episode"].tolist() == [0, 1]
    after = rl.Episodes(After.open(tmp_path), trajectory_key="run")
    assert rl.Windows(after, {"reward": [0, 1]})[0]["reward"].tolist() == [2, 6]


class Rewarding(rl.Sampler):
    def choose(self, source, count, generator):
        rewards = source.read(torch.arange(len(source)), [("next", "reward")])["next", "reward"]
        return rewards.topk(count).indices


def test_a_sampler_of_ones_own(tmp_path):
    dataset = log(tmp_path, (world := World(0)).collect(4).flatten(), world.collect(4).flatten())
    assert rl.Episodes(dataset, sampler=Rewarding()).sample(3).uid.tolist() == [24, 23, 22]


def test_priorities_and_passes_outlast_a_refresh(tmp_path):
    dataset = log(tmp_path, (world := World(1)).collect(4).flatten())
    weighted = rl.Episodes(dataset, sampler=rl.PrioritizedSampler(eps=0), seed=0)
    passing = rl.Episodes(dataset, sampler=rl.SamplerWithoutReplacement(), seed=0)
    weighted.update_priority(torch.arange(8), 0.0)
    seen = passing.sample(5).uid.tolist()
    log(tmp_path, world.collect(2).flatten())
    assert len(weighted) == 12
    dataset.refresh()
    weighted.update_priority(9, 0.0)
    batch, info = weighted.sample(500, return_info=True)
    assert set(batch.uid.tolist()) == {9, *range(11, 19)} and (dataset[info.index] == batch).all()
    assert sorted(seen + passing.sample(99).uid.tolist()) == list(range(1, 13))
    assert sorted(passing.sample(99).uid.tolist()) == list(range(1, 19))


@pytest.mark.parametrize(
    "sampler",
    [rl.RandomSampler, rl.SamplerWithoutReplacement, lambda: rl.PrioritizedSliceSampler(2)],
)
def test_resuming_goes_back_to_the_version(tmp_path, large, sampler):
    dataset = log(path := tmp_path / "steps", (world := World(2)).collect(6).flatten())
    _, info = (episodes := rl.Episodes(dataset, sampler=sampler())).sample(4, return_info=True)
    if info.index.ndim == 2:
        episodes.update_priority(info.index, torch.arange(4.0))
    torch.save(episodes.state_dict(), tmp_path / "state.pt")
    copied = pickle.loads(pickle.dumps(rl.Windows(episodes, OFFSETS)))
    resumed = rl.Episodes(log(path, world.collect(6).flatten()), sampler=sampler())
    resumed.load_state_dict(state := torch.load(tmp_path / "state.pt"))
    expected = episodes.sample(9).uid
    assert resumed.sample(9).uid.equal(expected) and copied.sample(9)["uid"].equal(expected)
    with pytest.raises(ValidationError, match="Rewarding"):
        rl.Episodes(dataset, sampler=Rewarding()).load_state_dict(state)


class Endless(torch.utils.data.IterableDataset):
    def __init__(self, windows):
        self.windows = windows

    def __iter__(self):
        yield self.windows.sample(20)


@pytest.mark.filterwarnings("ignore")
def test_loaders(tmp_path):
    dataset = log(tmp_path, (world := World(3)).collect(8).flatten())
    episodes = rl.Episodes(dataset, sampler=rl.SamplerWithoutReplacement())
    windows, workers = rl.Windows(episodes, OFFSETS), {"num_workers": 2}
    workers["multiprocessing_context"] = "fork"
    draws = episodes.draws(6, 4, return_info=True)
    pairs = list(DataLoader(windows, None, sampler=draws, **workers))
    assert all([batch["uid"].equal(info.index + 1) for batch, info in pairs])
    for batches in ([pair[0] for pair in pairs], DataLoader(windows, 5, shuffle=True)):
        check_windows(batch := torch.cat(list(batches)), world.episodes.values())
        assert sorted(batch["uid"].tolist()) == list(range(1, 25))
    one, other = DataLoader(Endless(windows), None, **workers)
    assert not one["uid"].equal(other["uid"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["shuffled", "drawn", "drawn for workers"])
def test_a_stateful_loader_resumes(tmp_path, way):
    def make_loader():
        windows = rl.Windows(episodes := rl.Episodes(Step.open(tmp_path)), OFFSETS)
        if way == "shuffled":
            return StatefulDataLoader(windows, 4, shuffle=True)
        workers = {"num_workers": 1, "multiprocessing_context": "fork"} if "workers" in way else {}
        return StatefulDataLoader(windows, None, sampler=episodes.draws(4, 6), **workers)

    log(tmp_path, (world := World(4)).collect(8).flatten())
    next(batches := iter(loader := make_loader()))
    state, rest = copy.deepcopy(loader.state_dict()), torch.cat(list(batches))
    log(tmp_path, world.collect(8).flatten())
    (loader := make_loader()).load_state_dict(state)
    assert len(rest) == 20 and (torch.cat(list(loader)) == rest).all()


@pytest.mark.parametrize("layout", ["rows", "fields"])
def test_what_is_read_from_a_disk(tmp_path, large, monkeypatch, layout):
    counts = {"rows": 0, "verified": 0}

    def count(module, name, kind, size):
        def counting(*arguments, call=getattr(module, name)):  # noqa: B008
            counts[kind] += size(*arguments)
            return call(*arguments)

        monkeypatch.setattr(module, name, counting)

    world = World(5, width=5000)
    dataset = log(tmp_path, *[world.collect(20).flatten() for _ in range(3)], layout=layout)
    count(shards, "read_at", "rows", lambda file, start, size: size)
    count(local, "fill", "verified", lambda file, piece, start: len(piece))
    episodes = rl.Episodes(dataset)
    assert 0 < counts["rows"] <= 180 * 64
    assert counts["verified"] < (180 * 20_100 if layout == "rows" else 180 * 64)
    windows = rl.Windows(episodes, {"obs": [-1, 0], "action": range(16)})
    windows[:]
    counts.update(rows=0, verified=0)
    windows.sample(4)
    assert counts["rows"] <= 4 * (2 * 20_032 + 16 * 32) and not counts["verified"]
    log(tmp_path, world.collect(1).flatten(), layout=layout)
    counts.update(rows=0)
    dataset.refresh()
    assert len(episodes) == 183 and counts["rows"] <= 3 * 64


def test_what_is_fetched_from_a_url(tmp_path):
    world = World(6, width=20_000)
    log(tmp_path / "steps", *[world.collect(20).flatten() for _ in range(2)], layout="fields")
    with serving(tmp_path) as server:
        dataset = Step.open(f"{server.url}/steps")
        server.sent = 0
        episodes = rl.Episodes(dataset)
        assert server.sent < 300_000  # of 9.6 MB
        check_windows(rl.Windows(episodes, OFFSETS)[[70]], world.episodes.values())
        assert server.sent < 1_500_000
