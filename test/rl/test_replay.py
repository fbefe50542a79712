import copy
import io
import pickle
import threading
import uuid
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
import torch
from annotated_types import Gt
from hypothesis import given
from hypothesis import strategies as st
from support import TRANSFORMS, Mixed, assert_rows, ids_of, listed, mixed, refused
from torch import Tensor
from torch.utils._pytree import tree_map

from typedtd import (
    FileFormatError,
    MetaData,
    TensorDict,
    TypedTensorDict,
    field,
    fill,
    lazy_stack,
    stack,
)
from typedtd.rl import (
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
    Sampler,
    SamplerWithoutReplacement,
    SliceSampler,
    split_trajectories,
)
from typedtd.rl._sampling.weights import WeightTree

pytestmark = pytest.mark.usefixtures("either_path")

GOLDEN = Path(__file__).with_name("golden") / "replay-1.safetensors"
SAMPLERS = {
    "random": RandomSampler,
    "without replacement": SamplerWithoutReplacement,
    "prioritized": PrioritizedSampler,
    "slices": lambda: SliceSampler(2),
}


class Step(TypedTensorDict):
    n: Annotated[Tensor, torch.int64, ""]
    obs: Annotated[Tensor, torch.float32, "features"]
    traj_ids: Annotated[Tensor, torch.int64, ""]
    env: MetaData[str] = field(default="maze")
    logp: Annotated[Tensor, torch.float32, ""] | None = None


def steps(start, stop):
    n = torch.arange(start, stop)
    return Step(n=n, obs=n[:, None] * torch.ones(2), traj_ids=n // 4)


def filled(capacity, count, sampler=None, **options):
    buffer = ReplayBuffer(Step, capacity, sampler=sampler, **options)
    buffer.extend(steps(0, count))
    return buffer


@given(st.lists(st.integers(-1, 12), max_size=8), st.booleans())
def test_writes_go_round(counts, packed):
    buffer, model, written = ReplayBuffer(Step, 5), {}, 0
    for count in counts:
        rows = steps(written, written + abs(count))
        rows = rows.consolidate(layout="rows") if packed else rows
        places = [buffer.add(rows[0])] if count < 0 else buffer.extend(rows).tolist()
        assert places == [n % 5 for n in rows.n.tolist()]
        model |= dict(zip(places, rows.n.tolist(), strict=True))
        written += len(rows)
        assert (len(buffer), buffer.write_count) == (len(model), written)
        if model:
            assert buffer[:].obs[:, 1].tolist() == [model[at] for at in range(len(model))]


@pytest.mark.parametrize("mapped", [False, True])
def test_every_kind_of_field_and_storage(build, mapped, tmp_path):
    buffer = ReplayBuffer(Mixed, 7, scratch_dir=tmp_path / "new" if mapped else None)
    buffer.extend(build(ids_of(2, 3)))
    for n in range(6, 10):
        buffer.add(build(torch.tensor(n)))
    assert_rows(buffer[:], torch.tensor([7, 8, 9, 3, 4, 5, 6]))
    sample = buffer.sample(20)
    assert_rows(sample, sample.id)
    buffer.save(tmp_path / "replay")
    resumed = ReplayBuffer(Mixed, 7)
    resumed.load(tmp_path / "replay")
    assert_rows(resumed.sample(9), buffer.sample(9).id)
    if mapped and Path("/proc/self/maps").exists():
        assert str(tmp_path / "new") in Path("/proc/self/maps").read_text()
        assert not list((tmp_path / "new").iterdir())


@pytest.mark.parametrize("packed", [False, True])
def test_a_seed_gives_the_same_rows_with_info_and_without(packed):
    buffer, generator = ReplayBuffer(Mixed, 5, seed=3), torch.Generator().manual_seed(3)
    samples = []
    for n, count in enumerate([4, 4, 1, 9, 4, 2, 4, 4, 4]):
        buffer.add(mixed(torch.tensor(n)))
        places = torch.randint(len(buffer), (count,), generator=generator)
        rows = buffer.sample(count, packed=packed, return_info=n % 4 == 2)
        samples.append((rows[0] if n % 4 == 2 else rows, buffer[places].id))
        buffer = pickle.loads(pickle.dumps(buffer)) if n == 6 else buffer
    for rows, ids in samples:
        assert_rows(rows, ids)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("is_first", [False, True])
def test_a_sample_under_a_transform_leaves_the_buffer_as_it_was(transform, is_first):
    if transform == "export" and torch.__version__ < "2.13":
        pytest.skip("torch 2.7 cannot export a call that takes a generator")
    buffer = filled(8, 5)
    if not is_first:
        buffer.sample(4)
    TRANSFORMS[transform](lambda weight: (buffer.sample(4).obs * weight).sum(), torch.ones(2))
    buffer.add(steps(5, 6)[0])
    sample = buffer.sample(4)
    assert type(sample.obs) is Tensor
    assert sample.obs[:, 0].tolist() == sample.n.tolist()


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_an_index_under_a_transform_leaves_the_buffer_as_it_was(transform):
    buffer = filled(8, 5)
    TRANSFORMS[transform](lambda weight: (buffer[:2].obs * weight).sum(), torch.ones(2))
    assert pickle.loads(pickle.dumps(buffer))[:].n.tolist() == buffer[:].n.tolist() == [*range(5)]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("sampler", [PrioritizedSampler, SamplerWithoutReplacement])
def test_a_sampler_with_a_state_refuses_a_transform(transform, sampler):
    buffer = ReplayBuffer(Step, 8, sampler=sampler())
    buffer.extend(steps(0, 5))
    with pytest.raises(RuntimeError, match="Sample first"):
        TRANSFORMS[transform](lambda weight: (buffer.sample(4).obs * weight).sum(), torch.ones(2))
    assert {n for _ in range(40) for n in buffer.sample(5).n.tolist()} == {*range(5)}


def test_vmap_may_share_a_sample_but_not_draw_one_for_each():
    def loss(weight):
        return buffer.sample(5).n.sum() * weight

    buffer = ReplayBuffer(Step, 8, sampler=SamplerWithoutReplacement())
    buffer.extend(steps(0, 5))
    with pytest.raises(RuntimeError, match="Sample first"):
        torch.vmap(loss, randomness="different")(torch.ones(2))
    assert torch.vmap(loss, randomness="same")(torch.ones(2)).tolist() == [10, 10]


def team(agents=3, features=2):
    inner = TensorDict({"obs": torch.zeros(agents, features)}, [agents])
    return TensorDict({"state": torch.zeros(features), "agents": inner}, [])


@pytest.mark.parametrize("names", [False, True])
@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        (team(features=1), "state: expected shape [2] in each row, found shape [1]"),
        (team().set("state", torch.ones(())), "state: expected shape"),
        (team(agents=1), "agents: expected batch size"),
    ],
)
def test_a_plain_step_is_not_broadcast(row, phrase, names):
    buffer, extra = ReplayBuffer(TensorDict, 4), {"name": "a"} if names else {}
    buffer.add(team().update(extra))
    row = row.clone().update(extra)
    for write in buffer.add, lambda row: buffer.extend(row[None]), partial(buffer.__setitem__, 0):
        with refused(phrase):
            write(row)
    assert buffer.write_count == 1


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_field_of_each_agent_can_be_revised(count):
    buffer, obs = ReplayBuffer(TensorDict, 4), torch.rand(count, 3, 2)
    buffer.extend(team().expand(4))
    buffer.set_at_(("agents", "obs"), obs, torch.arange(count))
    assert buffer[:]["agents", "obs"].equal(torch.cat([obs, torch.zeros(4 - count, 3, 2)]))


class Interruption:
    """Calls a function in the middle of a pickle, as another thread might."""

    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        self.function()
        return int, ()


def through_torch(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("written", [0, 3, 6])
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    "through", [through_torch, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_a_pickle_is_of_one_moment(through, mapped, written, tmp_path):
    def build(sampler):
        directory = tmp_path if mapped else None
        buffer = ReplayBuffer(Step, 4, sampler=sampler, seed=0, scratch_dir=directory)
        buffer.extend(steps(0, written))
        return buffer

    def go_on(buffer, n):
        buffer.add(steps(n, n + 1)[0])
        batch, info = buffer.sample(8, return_info=True)
        buffer.update_priority(info.index, batch.n * 5.0)
        return batch.n.tolist(), info.weight.tolist(), buffer.sample(8).n.tolist()

    buffer, control = build(sampler := PrioritizedSampler()), build(PrioritizedSampler())
    hook = Interruption(lambda: [go_on(buffer, n) for n in (20, 21)])
    buffer.__dict__ = {"first": hook, **vars(buffer)}
    twin, its_sampler = through((buffer, sampler))
    assert (twin.write_count, buffer.write_count) == (written, written + 2)
    assert go_on(twin, 9) == go_on(control, 9)
    assert twin[:].n.tolist() == control[:].n.tolist()
    assert twin._sampler is its_sampler


def test_a_finished_pickle_costs_no_copy_and_a_shallow_copy_goes_its_own_way():
    buffer = ReplayBuffer(Step, 4, sampler=(sampler := PrioritizedSampler()))
    sampler.own = torch.zeros(4)
    buffer.extend(steps(0, 4))
    rows = buffer._ring.rows
    through_torch(buffer)
    buffer.add(steps(4, 5)[0])
    assert buffer._ring.rows is rows
    twin = copy.copy(buffer)
    buffer.update_priority(buffer.add(steps(5, 6)[0]), 1e9)
    twin.add(steps(9, 10)[0])
    assert (buffer[:].n.tolist(), twin[:].n.tolist()) == ([4, 5, 2, 3], [4, 9, 2, 3])
    assert {*twin.sample(100).n.tolist()} == {4, 9, 2, 3}
    assert twin._sampler.own is not sampler.own


def test_slices_keep_the_names_of_a_nested_record():
    buffer = ReplayBuffer(TensorDict, 16, sampler=SliceSampler(4))
    agents = TensorDict({"x": torch.rand(8, 3)}, [8, 3], names=[None, "agent"])
    buffer.extend(TensorDict({"traj_ids": torch.zeros(8).long(), "agents": agents}, [8]))
    assert buffer.sample(2)["agents"].names == [None, None, "agent"]


def test_a_step_with_other_keys_changes_nothing():
    buffer, one = ReplayBuffer(TensorDict, 1), torch.ones(())
    buffer.add(TensorDict(a=one, b=one))
    with refused("settle its keys"):
        buffer.add(TensorDict(a=one + 1, c=one))
    buffer.add(TensorDict(b=one + 2, a=buffer[0]["a"]))
    assert {key: t.item() for key, t in buffer.sample(1).items()} == {"a": 1, "b": 3}


@pytest.mark.parametrize("count", [1, 3, 50_000])
def test_a_sample_is_not_changed_by_later_calls(count):
    buffer = filled(8, 8)
    with torch.inference_mode():
        buffer.sample(count)
    first, info = buffer.sample(count, return_info=True)
    buffer.sample(count)
    buffer.extend(steps(8, 8 + count))
    assert first.n.tolist() == first.obs[:, 1].tolist() == info.index.tolist()
    assert (first.n.stride(), first.obs.stride()) == ((1,), (2, 1))
    assert not first.obs.is_inference()


def test_samples_are_safe_for_autograd():
    buffer, weight = ReplayBuffer(Step, 8), torch.ones(2, requires_grad=True)
    with torch.inference_mode():
        buffer.extend(steps(0, 4))
    buffer.add(steps(4, 5)[0].replace(obs=weight * 2))
    sample = buffer.sample(16)
    assert sample.layout == "fields" and sample.obs.is_contiguous() and not sample.obs.requires_grad
    loss = (sample.obs * weight).sum()
    sample.n.add_(1)
    loss.backward()
    assert buffer[:].n.tolist() == [0, 1, 2, 3, 4]
    assert buffer.sample(16, packed=True).layout == "rows"


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"obs": torch.ones(2).double()}, "obs: expected float32, found float64"),
        ({"obs": torch.ones(1)}, "obs: expected shape"),
        ({"env": "cave"}, "env: expected the batch's 'maze'"),
        ({"logp": torch.ones(())}, "logp: expected nothing"),
        ({"osb": torch.ones(2)}, "Did you mean 'obs'"),
        ({"n": None}, "n: expected a tensor"),
    ],
)
def test_a_refused_write_changes_nothing(change, phrase):
    buffer = filled(3, 5)
    row = {**steps(9, 10)[0], **change}
    with refused(phrase):
        buffer.add(row)
    with refused(phrase):
        buffer.extend(stack([TensorDict(row | {"env": MetaData(row["env"])})] * 2))
    assert buffer.write_count == 5 and (buffer[:] == steps(0, 5)[[3, 4, 2]]).all()


def test_a_row_cannot_keep_an_old_value():
    for cls in (Step, TensorDict):
        buffer = ReplayBuffer(cls, 1)
        buffer.extend(steps(0, 1).replace(logp=torch.ones(1)))
        with refused("logp: expected a value, found nothing"):
            buffer.extend(steps(1, 2))


@pytest.mark.parametrize("write", [lambda b, rows: b.add(rows[0]), ReplayBuffer.extend])
def test_unchecked_rows_do_not_settle_a_buffer(write):
    buffer = ReplayBuffer(Step, 4)
    with refused("obs: expected float32, found float64"):
        write(buffer, tree_map(Tensor.double, steps(0, 2)))
    assert buffer.write_count == 0
    write(buffer, steps(0, 2))
    assert buffer.sample(1).validate().obs.dtype is torch.float32


def test_values_are_scanned_if_the_class_says_so():
    class Positive(TypedTensorDict, check_values=True):
        x: Annotated[Tensor, "", Gt(0)]

    buffer, row = ReplayBuffer(Positive, 4), Positive(x=torch.ones(()))
    buffer.add(row)
    row.x.neg_()
    with refused("x: expected values > 0"):
        buffer.add(row)
    assert buffer.sample(3).x.tolist() == [1, 1, 1]


def test_misuse():
    buffer = ReplayBuffer(Step, 4, sampler=(sampler := RandomSampler()))
    with refused("empty replay buffer", error=IndexError):
        buffer.sample(1)
    with refused("Use extend()"):
        buffer.add(steps(0, 2))
    with refused("Use add()"):
        buffer.extend(steps(0, 2)[0])
    with refused("id: expected a field of Step"):
        buffer.extend(mixed(ids_of(2)))
    with refused("PrioritizedSampler", error=TypeError):
        buffer.update_priority(0, 1.0)
    with refused("expected a sampler such as", error=TypeError):
        ReplayBuffer(Step, 4, sampler=Sampler())
    with refused("already serves", error=ValueError):
        ReplayBuffer(Step, 4, sampler=sampler)
    assert repr(buffer) == "ReplayBuffer[Step](0 of 4 rows, RandomSampler)"


def test_uniform_sampling_covers_only_what_is_written():
    counts = Counter(filled(100, 5).sample(5000).n.tolist())
    assert sorted(counts) == [0, 1, 2, 3, 4] and min(counts.values()) > 900


def test_without_replacement():
    buffer = filled(20, 7, SamplerWithoutReplacement())
    for _ in range(2):
        batches = [buffer.sample(3).n.tolist() for _ in range(3)]
        assert list(map(len, batches)) == [3, 3, 1]
        assert sorted(n for batch in batches for n in batch) == list(range(7))
    buffer = filled(20, 7, SamplerWithoutReplacement(drop_last=True))
    assert [len(buffer.sample(3)) for _ in range(3)] == [3, 3, 3]
    with refused("8 distinct rows", error=ValueError):
        buffer.sample(8)


def test_priorities():
    buffer = filled(5, 4, PrioritizedSampler(alpha=0.5, beta=1, eps=0))
    buffer.update_priority(torch.arange(4), torch.tensor([1.0, 4, 0, 9]))
    buffer.add(steps(4, 5)[0])
    sample, info = buffer.sample(18_000, return_info=True)
    assert sample.n.equal(info.index)
    assert (sample.n.bincount() / 2000).tolist() == pytest.approx([1, 2, 0, 3, 3], abs=0.1)
    assert info.weight.tolist() == pytest.approx((1 / torch.tensor([1, 2, 0, 3, 3]))[sample.n])
    for priority, phrase in [(torch.nan, "finite"), (-1.0, "from 0 up"), (torch.ones(1, 2), "[2]")]:
        with refused(phrase):
            buffer.update_priority(torch.arange(2), priority)
    with refused("no row at 5", error=IndexError):
        buffer.update_priority(torch.tensor([2, 5]), 100.0)
    assert 2 not in buffer.sample(100).n
    buffer.update_priority(torch.arange(5), 0.0)
    with refused("every priority is 0", error=ValueError):
        buffer.sample(1)


@pytest.mark.parametrize("size", [1, 32, 33, 1025, 40_000])
def test_the_tree_draws_as_a_search_of_running_sums_does(size):
    weights = np.random.default_rng(0).integers(0, 4, size).astype(float)
    weights[-1] = 2
    tree = WeightTree(size)
    tree.set(torch.arange(size), weights)
    drawn = tree.draw(500, torch.Generator().manual_seed(1))
    points = torch.rand(500, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    expected = weights.cumsum().searchsorted(points.numpy() * weights.sum(), "right")
    assert drawn.tolist() == expected.tolist()
    assert tree.least == weights[weights > 0].min()


@given(st.lists(st.integers(1, 13), min_size=1, max_size=6), st.integers(1, 4))
def test_slices_are_all_the_whole_runs_and_no_others(counts, length):
    buffer, end = ReplayBuffer(Step, 10, sampler=SliceSampler(length)), 0
    for count in counts:
        buffer.extend(steps(end, end := end + count))
        starts = range(max(end - 10, 0), end - length + 1)
        runs = {tuple(range(n, n + length)) for n in starts if n // 4 == (n + length - 1) // 4}
        if runs:
            assert set(map(tuple, buffer.sample(300).n.tolist())) == runs
        else:
            with refused("no trajectory", error=ValueError):
                buffer.sample(1)


def go_on(buffer):
    seen = []
    for _ in range(4):
        sample, info = buffer.sample(3, return_info=True)
        if isinstance(buffer._sampler, PrioritizedSampler):
            buffer.update_priority(info.index, sample.obs[:, 0] + 2)
        buffer.extend(steps(buffer.write_count, buffer.write_count + 2))
        seen.append((listed(sample.to_dict()), info.index.tolist(), info.weight.tolist()))
    return seen


@pytest.mark.parametrize("count", [0, 20])
@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_a_checkpoint_resumes_exactly(sampler, count, tmp_path):
    buffer = filled(11, count, sampler())
    if count:
        go_on(buffer)
    buffer.save(tmp_path / "replay")
    resumed, copied = filled(11, 3, sampler()), pickle.loads(pickle.dumps(buffer))
    resumed.sample(1)
    resumed.load(tmp_path / "replay")
    for each in (buffer, resumed, copied):
        each.extend(steps(90, 92))
    assert go_on(buffer) == go_on(resumed) == go_on(copied)


@pytest.mark.parametrize("count", [0, 2])
def test_a_pickle_holds_only_what_is_written(count, tmp_path):
    buffer = ReplayBuffer(Mixed, 5000, scratch_dir=tmp_path)
    buffer.extend(mixed(ids_of(2))[:count])
    data = pickle.dumps(buffer)
    assert len(data) < 30_000
    copied = pickle.loads(data)
    copied.extend(mixed(ids_of(3, start=count)))
    assert_rows(copied[:], ids_of(count + 3))
    assert len(buffer) == count


def test_the_wrong_checkpoint_changes_nothing(tmp_path):
    class Other(TypedTensorDict):
        n: Annotated[Tensor, torch.int32, ""]

    path, other = tmp_path / "replay", ReplayBuffer(Other, 4)
    filled(4, 9).save(path)
    other.add(Other.zeros())
    with refused("rows.n: expected int32, found int64", "rows.obs", str(path)):
        other.load(path)
    assert other[:].n.tolist() == [0]
    buffer = filled(3, 2, PrioritizedSampler())
    with refused("capacity: expected at most this buffer's 3, found 4", "RandomSampler"):
        buffer.load(path)
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    with refused("checksum", error=FileFormatError):
        buffer.load(path)
    steps(0, 2).save(path)
    with refused("not a replay buffer's checkpoint", error=FileFormatError):
        buffer.load(path)
    TensorDict(typedtd_replay=MetaData(3)).save(path)
    with refused("upgrade typedtd", error=FileFormatError):
        buffer.load(path)
    assert buffer[:].n.tolist() == [0, 1]


def test_the_golden_checkpoint_loads_and_migrates():
    class Later(Step):
        discount: Annotated[Tensor, torch.float32, ""] = fill(0.5)

    buffer = ReplayBuffer(Later, 4, sampler=PrioritizedSampler(alpha=1, eps=0))
    buffer.load(GOLDEN)
    assert buffer.write_count == 6 and buffer[:].n.tolist() == [4, 5, 2, 3]
    sample = buffer.sample(50)
    assert set(sample.n.tolist()) == {5, 3} and set(sample.discount.tolist()) == {0.5}


def test_threads_lose_no_row():
    buffer = ReplayBuffer(Step, 400)
    threads = [
        threading.Thread(target=lambda n=n: [buffer.add(row) for row in steps(n, n + 100)])
        for n in range(0, 400, 100)
    ]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert sorted(buffer[:].obs[:, 0].tolist()) == list(range(400))


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def priorities(buffer):
    return (buffer._catch_up() and buffer._chooser.export_state())["weights"].tolist()


@pytest.fixture(params=["memory", "store"])
def prioritized(request):
    """A buffer that has gone round, and holds the rows 4, 5, 2 and 3."""
    sampler = PrioritizedSampler(alpha=1, eps=0)
    if request.param == "memory":
        return filled(4, 6, sampler)
    store = steps(0, 4).to_store(uuid.uuid4().hex, request.getfixturevalue("server").url)
    buffer = ReplayBuffer.from_store(store, sampler=sampler)
    buffer.extend(steps(0, 6))
    return buffer


@pytest.mark.parametrize(
    "passed",
    [
        lambda index: index,
        lambda index: index.to("cpu", copy=True).clone().detach(),
        lambda index: index[1:].view(9, 11).T,
        lambda index: index[index >= 0].unique(),
        lambda index: index.sort().values,
        lambda index: torch.cat(index.chunk(3)).flip(0)[3:].clone(),
        lambda index: torch.stack(list(index)),
        lambda index: TensorDict(index=index, batch_size=[100])[2:].clone()["index"],
        lambda index: pickle.loads(pickle.dumps(index)),
        copy.deepcopy,
        lambda index: torch.stack([index], out=torch.zeros(1, 100).long()),
        saved_and_loaded,
    ],
)
def test_the_priority_of_an_overwritten_row_is_ignored(prioritized, passed):
    sample, info = prioritized.sample(100, return_info=True)
    assert prioritized[info.index].n.equal(sample.n)
    assert type(torch.arange(4)[info.index]) is Tensor
    prioritized.add(steps(6, 7)[0])
    prioritized.sample(100)
    index = passed(info.index)
    prioritized.update_priority(index, torch.where(index == 2, 9, 0.5))
    assert priorities(prioritized) == [0.5, 0.5, 1, 0.5]
    prioritized.add(steps(7, 8)[0])
    assert priorities(prioritized)[3] == 1
    prioritized.update_priority(torch.tensor([2]), 3.0)
    assert priorities(prioritized)[2] == 3


def test_joined_places_keep_their_own_rows(prioritized):
    old = prioritized.extend(steps(6, 10))
    assert f"{old} {old[0]:02d}" == "tensor([2, 3, 0, 1]) 02"
    new = prioritized.extend(steps(10, 12))
    assert (old.tolist(), new.tolist()) == ([2, 3, 0, 1], [2, 3])
    joined = pickle.loads(pickle.dumps(torch.cat([new, old])))[1:].clone()
    prioritized.update_priority(joined, torch.tensor([2.0, 3, 4, 5, 6]))
    assert priorities(prioritized) == [5, 6, 1, 2]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
def test_a_copy_is_independent(prioritized, duplicate):
    copied = duplicate(prioritized)
    assert copied.sample(9).n.equal(prioritized.sample(9).n)
    copied.add(steps(6, 7)[0])
    assert (copied[:].n.tolist(), prioritized[:].n.tolist()) == ([4, 5, 6, 3], [4, 5, 2, 3])


def test_steps_are_stored_along_time():
    rows = steps(0, 8).view(2, 4).refine_names("env", "time").permute(1, 0)
    buffer = ReplayBuffer(Step, 8, sampler=SliceSampler(4))
    assert buffer[buffer.extend(rows)].n.equal(rows.n.flatten())
    assert set(map(tuple, buffer.sample(50).n.tolist())) == {(0, 1, 2, 3), (4, 5, 6, 7)}


def test_rows_of_steps_without_ids_are_not_joined():
    rows = TensorDict({("next", "done"): torch.zeros(2, 3).bool()}, [2, 3])
    buffer = ReplayBuffer(TensorDict, 8, sampler=SliceSampler(2))
    with refused("traj_ids", "from the end of one row into the next"):
        buffer.extend(rows)
    rows["next", "done"][0, -1] = True
    assert buffer.extend(rows).tolist() == list(range(6))


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_torchs_default_device_does_not_matter(sampler, mapped, tmp_path):
    rows, priority, drawn = steps(0, 9), torch.arange(1.0, 4), []
    for device in ("cpu", "meta"):
        with torch.device(device):
            folder = tmp_path if mapped else None
            buffer = ReplayBuffer(Step, 7, sampler=sampler(), scratch_dir=folder, seed=0)
            buffer.extend(rows[:6])
            buffer.extend(rows[6:])
            buffer.add(rows[0])
            _, info = buffer.sample(3, return_info=True)
            if sampler is PrioritizedSampler:
                buffer.update_priority(info.index, priority)
                buffer.update_priority(0, 2.0)
            buffer.save(tmp_path / "replay")
            buffer.load(tmp_path / "replay")
            sample, info = buffer.sample(3, return_info=True)
            drawn.append([sample.n.tolist(), info.weight.tolist(), buffer[1:3].n.tolist()])
    assert drawn[0] == drawn[1]


WITHOUT_DATES = [
    Tensor.tolist,
    lambda index: index.cpu().numpy(),
    lambda index: index.int().long(),
    lambda index: torch.where(index >= 0, index, index),
    lambda index: TensorDict(index=index, batch_size=[len(index)]).consolidate()["index"],
]


@pytest.mark.parametrize("passed", [list, *WITHOUT_DATES])
def test_places_in_any_form_skip_overwritten_rows(prioritized, passed):
    first, second = (passed(prioritized.sample(100, return_info=True)[1].index) for _ in range(2))
    prioritized.update_priority(first, 0.25)
    prioritized.add(steps(6, 7)[0])
    prioritized.update_priority(prioritized.extend(steps(7, 8)), 0.75)
    for _ in range(2):
        prioritized.update_priority(second, 0.5)
        assert priorities(prioritized) == [0.5, 0.5, 1, 0.75]
    prioritized.update_priority(passed(prioritized.sample(100, return_info=True)[1].index), 2.0)
    assert priorities(prioritized) == [2, 2, 2, 2]


@pytest.mark.parametrize("passed", WITHOUT_DATES)
def test_the_places_of_new_rows_reach_them_while_a_sample_is_out(prioritized, passed):
    prioritized.sample(100, return_info=True)
    prioritized.update_priority(passed(prioritized.extend(steps(6, 8))), 0.5)
    prioritized.update_priority(prioritized.add(steps(8, 9)[0]), 0.25)
    prioritized.update_priority([prioritized.add(steps(9, 10)[0])], 0.75)
    assert priorities(prioritized) == [0.25, 0.75, 0.5, 0.5]


@pytest.mark.parametrize("passed", [Tensor.clone, Tensor.numpy])
def test_integers_mean_the_present_rows_once_a_sample_is_answered(prioritized, passed):
    prioritized.update_priority(passed(prioritized.sample(100, return_info=True)[1].index), 0.5)
    prioritized.extend(steps(6, 10))
    prioritized.update_priority(torch.arange(4), 0.25)
    assert priorities(prioritized) == [0.25] * 4


@pytest.mark.parametrize("passed", [lambda index: index, lambda index: index.numpy()])
def test_a_sample_from_before_a_load_is_stale(prioritized, passed, tmp_path):
    prioritized.save(tmp_path / "replay")
    prioritized.extend(steps(6, 10))
    index = passed(prioritized.sample(100, return_info=True)[1].index)
    prioritized.load(tmp_path / "replay")
    prioritized.update_priority(index, 9.0)
    assert priorities(prioritized) == [1, 1, 1, 1]
    prioritized.update_priority(passed(prioritized.sample(100, return_info=True)[1].index), 2.0)
    assert priorities(prioritized) == [2, 2, 2, 2]


@pytest.mark.parametrize(
    "statement",
    [
        "buffer[0].n = torch.tensor(5)",
        "buffer[0:2]['obs'] += 1",
        "buffer[0:2].obs[0] = 4",
        "buffer[[0, 1]].obs.add_(1)",
        "buffer[:].zero_()",
        "buffer[:].update(n=torch.arange(4))",
    ],
)
def test_a_write_to_the_copy_of_some_rows_is_refused(statement):
    buffer = filled(4, 4)
    with refused("a copy that has no name", "give it a name"):
        exec(statement, {"buffer": buffer, "torch": torch})
    doubled, part = buffer[:2].mul_(2), buffer[:2].n.add_(1)
    assert (doubled.n.tolist(), part.tolist()) == ([0, 2], [1, 2])
    assert (buffer[:] == steps(0, 4)).all()


def slices_of(rows, length):
    buffer = ReplayBuffer(TensorDict, 20, sampler=SliceSampler(length))
    buffer.extend(rows)
    return buffer.sample(300)["n"].unique(dim=0).tolist()


@pytest.mark.parametrize("key", ["traj_ids", ("collector", "traj_ids")])
@pytest.mark.parametrize(
    ("length", "expected"), [(1, [[n] for n in range(1, 8)]), (2, [[1, 2], [3, 4], [4, 5], [5, 6]])]
)
def test_slices_hold_no_padding(key, length, expected):
    rows = TensorDict({key: torch.tensor([0, 0, 1, 1, 1, 1, 2]), "n": torch.arange(1, 8)}, [7])
    assert slices_of(split_trajectories(rows), length) == expected


def test_slices_of_several_agents():
    rows = TensorDict(n=torch.arange(6), traj_ids=torch.zeros(6).long(), batch_size=[6])
    rows["next", "terminated"] = torch.tensor([[1, 0], [1, 1], *[[0, 0]] * 4]).bool()
    rows["mask"] = torch.tensor([[1, 1], [0, 1], [1, 1], [1, 0], [0, 0], [1, 1]]).bool()
    assert slices_of(rows, 2) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("entries", "phrase"),
    [
        ({}, "Pass trajectory_key="),
        ({"traj_ids": torch.full([2], 2.0**30)}, "Keep them integers"),
        ({("next", "done"): torch.zeros(2, 3).bool()}, "needs ids"),
        ({"traj_ids": torch.zeros(2), "mask": torch.zeros(2, 3).bool()}, "any(-1)"),
    ],
)
def test_steps_that_cannot_be_sliced_are_not_taken(entries, phrase):
    buffer, rows = ReplayBuffer(TensorDict, 8, sampler=SliceSampler(2)), TensorDict(entries, [2])
    for write in (lambda: buffer.extend(rows), lambda: buffer.add(rows[0])):
        with refused(phrase):
            write()
    assert len(buffer) == 0


@pytest.mark.parametrize(
    "join", [lazy_stack, lambda runs: lazy_stack(runs).densify(layout=torch.jagged)]
)
def test_ragged_runs_without_ids_are_not_joined(join):
    rows = TensorDict({"n": torch.arange(5), ("next", "done"): torch.zeros(5).bool()}, [5])
    with refused("from the end of one row into the next"):
        slices_of(join([rows[:2], rows[2:]]), 2)
    rows["next", "done"][1] = True
    assert slices_of(join([rows[:2], rows[2:]]), 2) == [[0, 1], [2, 3], [3, 4]]
