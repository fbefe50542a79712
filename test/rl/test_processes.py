"""Buffers, collectors and sampling modules in forks, spawned processes and loaders' workers."""

import multiprocessing
import os
import threading
from functools import partial
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from actors import Draws, always_one, serve
from games import Game, assert_same
from support import Mixed, assert_rows, ids_of, mixed
from torch.distributions import Normal
from torch.utils.data import DataLoader
from walk import Walk

from typedtd import TensorDict, cat
from typedtd.nn import ProbabilisticTensorDictModule
from typedtd.rl import (
    Collector,
    Frames,
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    gae,
    split_trajectories,
)

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
METHODS = [pytest.param("fork", marks=forks), "spawn"]


def sources(folder):
    """Everything that has a generator of its own, each in mid-use."""
    rows = TensorDict(x=torch.arange(999), traj_ids=torch.zeros(999).long(), batch_size=[999])
    samplers = RandomSampler, SamplerWithoutReplacement, PrioritizedSampler, lambda: SliceSampler(2)
    made = [
        ReplayBuffer(TensorDict, 1000, sampler=sampler(), **options)
        for sampler in samplers
        for options in ({}, {"seed": 1, "scratch_dir": folder})
    ]
    for buffer in made:
        buffer.extend(rows)
    options = {"distribution_class": Normal, "default_interaction_type": "random"}
    for generator in (1, torch.Generator().manual_seed(1)):
        made.append(
            ProbabilisticTensorDictModule(["loc", "scale"], "x", generator=generator, **options)
        )
    draws = Draws(made)
    draws[0]
    return draws


def assert_all_differ(rounds):
    for drawn in zip(*rounds, strict=True):
        assert len(set(drawn)) == len(rounds)


def epochs(draws, count, method, **options):
    loader = DataLoader(draws, None, num_workers=2, multiprocessing_context=method, **options)
    return [tuple(map(tuple, batch)) for _ in range(count) for batch in loader]


@forks
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_draw_their_own_and_follow_torchs_seed(persistent, tmp_path):
    draws, runs = sources(tmp_path), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(epochs(draws, 2, "fork", persistent_workers=persistent))
    assert runs[0] == runs[1]
    assert_all_differ([*runs[1], *runs[2], draws[0]])


@forks
def test_spawned_workers_draw_as_forked_ones(tmp_path):
    draws, runs = sources(tmp_path), []
    for method in ("fork", "spawn"):
        torch.manual_seed(1)
        runs.append(epochs(draws, 2, method, persistent_workers=True))
    assert runs[0] == runs[1]


class Child:
    """A process that calls methods of the objects that it was started with."""

    def __init__(self, method, *objects):
        context = multiprocessing.get_context(method)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, objects), daemon=True)
        self.process.start()
        theirs.close()

    def __call__(self, at, name, *args):
        self.pipe.send((at, name, args))
        return self.pipe.recv()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.pipe.send(None)
        self.process.join()


@forks
def test_forks_draw_their_own_and_the_same_in_every_run(tmp_path):
    def run():
        torch.manual_seed(1)
        draws = sources(tmp_path)
        with Child("fork", draws) as one, Child("fork", draws) as other:
            return [one(0, "__getitem__", 0), other(0, "__getitem__", 0), draws[0]]

    assert_all_differ(first := run())
    assert run() == first


@forks
def test_what_is_sent_to_a_process_draws_its_own():
    buffer = ReplayBuffer(TensorDict, 1000, seed=0)
    buffer.extend(TensorDict(x=torch.arange(1000), batch_size=[1000]))
    with Child("fork", Draws) as child:
        drawn = [child(0, "__getitem__", Draws([buffer]), 0) for _ in range(2)]
    assert_all_differ([*drawn, Draws([buffer])[0]])


@forks
def test_a_checkpoint_resumes_exactly_in_any_process(tmp_path):
    draws, path = sources(tmp_path), tmp_path / "replay"
    buffer = draws.sources[2]
    with Child("fork", buffer) as one, Child("fork", buffer) as other:
        one(0, "save", path)
        other(0, "load", path)
        buffer.load(path)
        expected = buffer.sample(9)["x"]
        assert one(0, "sample", 9)["x"].equal(expected)
        assert other(0, "sample", 9)["x"].equal(expected)


@pytest.mark.parametrize("method", METHODS)
def test_no_process_overwrites_anothers_rows(method, tmp_path):
    buffers = [ReplayBuffer(Mixed, 3, scratch_dir=folder) for folder in (None, tmp_path) * 2]
    for buffer in buffers:
        buffer.extend(mixed(ids_of(2)))
    with Child(method, *buffers) as child:
        for at, buffer in enumerate(buffers):
            writes = [
                partial(buffer.extend, mixed(ids_of(2, start=10))),
                partial(child, at, "add", mixed(torch.tensor(20))),
            ]
            for write in writes if at < 2 else writes[::-1]:
                write()
            assert_rows(buffer[:], torch.tensor([11, 1, 10]))
            assert_rows(child(at, "__getitem__", slice(None)), torch.tensor([0, 1, 20]))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", METHODS)
def test_no_process_overwrites_anothers_frames(method, tmp_path):
    steps, other = Game(0).run(12), Game(1).run(6)
    folders = (None, tmp_path) * 2
    buffers = [ReplayBuffer(TensorDict, 6, frames=Frames(stack=4), scratch_dir=f) for f in folders]
    for buffer in buffers:
        buffer.extend(steps[:6])
    with Child(method, *buffers) as child:
        for at, buffer in enumerate(buffers):
            if at < 2:
                buffer.extend(steps[6:])
            assert_same(child(at, "__getitem__", slice(None)), steps[:6])
            child(at, "extend", other)
            assert_same(buffer[:], steps[6:] if at < 2 else steps[:6])
            assert_same(child(at, "__getitem__", slice(None)), other)
    assert not list(tmp_path.iterdir())


def test_sending_a_buffer_moves_no_memory_that_a_thread_may_be_reading():
    sampler = SamplerWithoutReplacement()
    buffer = ReplayBuffer(TensorDict, 6, frames=Frames(stack=4), sampler=sampler)
    buffer.extend(steps := Game(0).run(6))
    buffer.sample(2)
    [pool] = buffer._ring._annex.frames.values()
    in_use = [sampler._left, *[slab.bytes for slab in pool._slabs]]
    addresses = [*map(torch.Tensor.data_ptr, in_use)]
    sent = ForkingPickler.loads(ForkingPickler.dumps(buffer))
    assert [*map(torch.Tensor.data_ptr, in_use)] == addresses
    assert_same(sent[:], steps)
    assert_same(buffer[:], steps)


@forks
def test_a_file_is_not_copied_for_forks_that_have_gone(tmp_path):
    buffer = ReplayBuffer(Mixed, 3, scratch_dir=tmp_path)
    buffer.extend(mixed(ids_of(2)))
    ids = buffer._ring.rows["id"]
    for _ in range(2):
        with Child("fork", buffer) as child:
            child(0, "sample", 1)
        buffer.add(mixed(torch.tensor(5)))
    assert buffer._ring.rows["id"].is_set_to(ids)


@forks
def test_a_fork_waits_for_a_thread_that_is_writing():
    buffer, stop = ReplayBuffer(Mixed, 3), threading.Event()
    buffer.extend(mixed(ids_of(3)))

    def write():
        while not stop.is_set():
            buffer.extend(mixed(ids_of(3, start=buffer.write_count % 7)))

    (thread := threading.Thread(target=write)).start()
    try:
        for _ in range(10):
            with Child("fork", buffer) as child:
                child.pipe.send((0, "sample", (3,)))
                if not child.pipe.poll(30):
                    child.process.kill()
                sample = child.pipe.recv()
                assert_rows(sample, sample.id)
    finally:
        stop.set()
        thread.join()


def walker():
    torch.manual_seed(0)
    return Collector(Walk(99), always_one, TensorDict, seed=0)


@forks
def test_collectors_share_no_id(tmp_path):
    collector = walker()
    parts = [collector.collect(3), walker().collect(3)]
    for _ in range(3):
        with Child("fork", collector) as child:
            parts.append(child(0, "collect", 3))
    steps, zeros = cat(parts), torch.zeros(15)
    assert split_trajectories(steps).batch_size == (5, 3)
    assert gae(steps, zeros, zeros, gamma=1, lmbda=1).advantage.tolist() == [3, 2, 1] * 5
    saved, buffer = (ReplayBuffer(TensorDict, 99, sampler=SliceSampler(3)) for _ in range(2))
    saved.extend(steps)
    saved.save(tmp_path / "replay")
    buffer.load(tmp_path / "replay")
    buffer.extend(walker().collect(3))
    assert set(buffer.sample(200, return_info=True)[1].index[:, 0].tolist()) == {0, 3, 6, 9, 12, 15}
    assert collector.collect(1)["traj_ids"] == parts[0]["traj_ids"][0]
