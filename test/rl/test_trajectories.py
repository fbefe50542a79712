from typing import Annotated

import pytest
import torch
from annotated_types import Interval
from hypothesis import given
from hypothesis import strategies as st
from support import assert_rows, ids_of, listed, refused
from torch import Tensor

from typedtd import Floating, MetaData, TensorDict, TypedTensorDict, fill
from typedtd.rl import Primer, gae, n_step_returns, n_step_transitions, split_trajectories, step_mdp

ENDINGS = st.lists(
    st.lists(st.sampled_from("....TC"), min_size=9, max_size=9), min_size=1, max_size=3
)


def steps_of(endings):
    """T terminates and C truncates."""
    batch = [len(endings), len(endings[0])]
    flags = {
        name: torch.tensor([[mark == sign for mark in row] for row in endings])
        for name, sign in (("terminated", "T"), ("truncated", "C"))
    }
    following = {"obs": ids_of(*batch) + 100, "reward": torch.rand(batch).double(), **flags}
    return TensorDict({"obs": ids_of(*batch), "next": following}, batch)


def runs_of(endings):
    for n, row in enumerate(endings):
        run = []
        for t, mark in enumerate(row):
            run.append((n, t))
            if mark != "." or t == len(row) - 1:
                yield run
                run = []


@given(ENDINGS)
def test_split_by_flags(endings):
    steps, runs = steps_of(endings), list(runs_of(endings))
    padded = split_trajectories(steps)
    assert padded.batch_size == (len(runs), max(map(len, runs)))
    for row, run in zip(padded, runs, strict=True):
        spare = len(row) - len(run)
        assert row["obs"].tolist() == [int(steps["obs"][at]) for at in run] + [0] * spare
        assert row["mask"].tolist() == [True] * len(run) + [False] * spare


@pytest.mark.parametrize("layout", [True, torch.jagged, torch.strided])
def test_split_every_kind_of_field(build, layout):
    steps = build(ids_of(6)).to_tensordict()
    steps["run", "traj_ids"] = torch.tensor([7, 7, 3, 7, 7, 7])
    ragged = split_trajectories(steps, prefix="run", as_nested=layout)
    assert ragged.batch_size == (3, -1)
    assert [row["note"] for row in ragged][1] == ["row 2"]
    padded = split_trajectories(steps, prefix="run")
    assert listed(ragged.to_padded_tensor(mask_key=("run", "mask")).to_dict()) == listed(
        padded.to_dict()
    )
    assert_rows(padded.masked_select(padded["run", "mask"]).exclude("run"), ids_of(6))


def test_split_agrees_with_torchrl():
    import tensordict
    from torchrl.collectors.utils import split_trajectories as theirs

    entries = {
        "obs": torch.rand(2, 3, 4),
        ("collector", "traj_ids"): torch.tensor([[0, 0, 2], [1, 3, 3]]),
        ("next", "done"): torch.tensor([[0, 1, 0], [1, 0, 0]]).bool()[..., None],
    }
    expected = theirs(tensordict.TensorDict(entries, [2, 3])).to_dict()
    assert listed(split_trajectories(TensorDict(entries, [2, 3])).to_dict()) == listed(expected)


def test_split_takes_only_the_key_that_is_given():
    steps = TensorDict(
        {("a", "id"): torch.tensor([1, 1, 2]), ("b", "end"): torch.tensor([True, False, False])},
        [3],
    )
    assert split_trajectories(steps, trajectory_key=("a", "id"))["mask"].sum(1).tolist() == [2, 1]
    assert split_trajectories(steps, done_key=("b", "end"))["mask"].sum(1).tolist() == [1, 2]
    assert split_trajectories(steps[:0], done_key=("b", "end")).batch_size == (0, 0)
    with refused("traj_ids", "Pass trajectory_key="):
        split_trajectories(steps)
    with refused("'ids'", "Did you mean 'id'", error=KeyError):
        split_trajectories(steps, trajectory_key=("a", "ids"))
    with refused("a.id: expected boolean flags"):
        split_trajectories(steps, done_key=("a", "id"))
    with refused("a batch dimension for time"):
        split_trajectories(steps[0])


def test_split_into_a_class():
    class Episode(TypedTensorDict):
        traj_ids: Annotated[Tensor, torch.int64, ""]
        mask: Annotated[Tensor, torch.bool, ""]

    split = split_trajectories(TensorDict(traj_ids=[4, 5, 5], batch_size=[3]), into=Episode)
    assert split.mask.tolist() == [[True, False], [True, True]]


@pytest.mark.parametrize("options", [{}, {"keep_other": False}, {"exclude_action": False}])
@pytest.mark.parametrize("more", [{}, {"exclude_reward": False}, {"exclude_done": True}])
def test_step_mdp_agrees_with_torchrl(options, more):
    import tensordict
    from torchrl.envs.utils import step_mdp as theirs

    keys = ["obs", "action", "other", "done", ("deep", "kept"), ("deep", "new")]
    keys += [("next", key) for key in ("obs", "reward", "done", ("deep", "new"))]
    entries = {key: torch.rand(3) for key in keys}
    step = TensorDict(entries, [3])
    before = listed(step.to_dict())
    expected = theirs(tensordict.TensorDict(entries, [3]), **options, **more)
    state = step_mdp(step, **options, **more)
    assert listed(state.to_dict()) == listed(expected.to_dict())
    assert state["obs"] is step["next", "obs"] and listed(step.to_dict()) == before


def test_step_mdp_into_a_class():
    class State(TypedTensorDict):
        obs: Annotated[Tensor, torch.int64, ""]

    assert step_mdp(steps_of([".."]), into=State).obs.tolist() == [[100, 101]]
    with refused("'next'", error=KeyError):
        step_mdp(State.zeros([2]))


@given(ENDINGS, st.integers(1, 12))
def test_returns_are_their_definitions(endings, n):
    steps, gamma, lmbda = steps_of(endings), 0.9, 0.8
    reward, terminated = steps["next", "reward"], steps["next", "terminated"]
    value, next_value = torch.rand(2, *steps.shape).double()
    estimates = gae(steps, value, next_value, gamma=gamma, lmbda=lmbda)
    returns = n_step_returns(steps, next_value, n, gamma=gamma)
    merged, discount = n_step_transitions(steps, n, gamma=gamma)
    after = next_value * ~terminated
    for run in runs_of(endings):
        for t, at in enumerate(run):
            errors = [reward[s] + gamma * after[s] - value[s] for s in run[t:]]
            advantage = sum((gamma * lmbda) ** k * error for k, error in enumerate(errors))
            assert estimates.advantage[at] == pytest.approx(advantage)
            assert estimates.value_target[at] == pytest.approx(advantage + value[at])
            ahead = run[t : t + n]
            total = sum(gamma**k * reward[s] for k, s in enumerate(ahead))
            assert returns[at] == pytest.approx(total + gamma ** len(ahead) * after[ahead[-1]])
            assert merged["next", "reward"][at] == pytest.approx(total)
            assert merged["next", "obs"][at] == steps["next", "obs"][ahead[-1]]
            assert discount[at] == pytest.approx(gamma ** len(ahead))


def test_gae_agrees_with_torchrl_on_its_shapes():
    from torchrl.objectives.value.functional import generalized_advantage_estimate

    steps = steps_of(["..T...C..", "C.......T"])
    steps["next"] = steps["next"].apply(lambda tensor: tensor[..., None])
    value, next_value = torch.rand(2, 2, 9, 1).double()
    following = steps["next"]
    done = following["terminated"] | following["truncated"]
    expected = generalized_advantage_estimate(
        0.99, 0.95, value, next_value, following["reward"], done, following["terminated"]
    )
    torch.testing.assert_close(tuple(gae(steps, value, next_value)), tuple(expected))


def test_nothing_leaks_between_trajectories():
    steps = steps_of(["......"])[0]
    steps["traj_ids"] = torch.tensor([0, 0, 0, 1, 1, 1])
    steps["next", "reward"][4] = torch.nan
    value = torch.zeros(6, requires_grad=True).double()
    for result in (gae(steps, value, value).advantage, n_step_returns(steps, value, 4)):
        assert result.isnan().tolist() == [False] * 3 + [True, True, False]
        assert not result.requires_grad


def test_returns_refuse_what_would_broadcast():
    steps = steps_of(["..."])[0]
    with refused("value in the rewards' shape [3]", "[3, 1]", ".squeeze(-1)"):
        gae(steps, torch.zeros(3, 1), torch.zeros(3))
    with refused("gamma", error=ValueError):
        gae(steps, torch.zeros(3), torch.zeros(3), gamma=99)
    with refused("n is a number", error=ValueError):
        n_step_transitions(steps, 0)


class Cell(TypedTensorDict):
    h: Annotated[Tensor, Floating, "width", Interval(ge=-1, le=1)]
    c: Annotated[Tensor, Floating, "width"] = fill(2.0)


class Memory(TypedTensorDict):
    cell: Cell
    age: Annotated[Tensor, torch.int64, ""]


DIMS = {("cell", "width"): 2}


def primed(*arguments, **options):
    state = Primer(Memory, *arguments, dims=DIMS, **options)(TensorDict(obs=[5, 6], batch_size=[2]))
    assert state["obs"].tolist() == [5, 6]
    return [state[key][0].tolist() for key in (("cell", "h"), ("cell", "c"), "age")]


def test_a_primers_defaults():
    def halves(shape, dtype, device):
        return torch.full(shape, 0.5, dtype=dtype, device=device)

    assert primed() == [[0, 0], [2, 2], 0]
    assert primed(1) == [[1, 1], [1, 1], 1]
    assert primed({"cell": {"h": halves}, "age": 3}) == [[0.5, 0.5], [2, 2], 3]
    assert primed({("cell", "h"): fill(halves), "age": 3}) == [[0.5, 0.5], [2, 2], 3]
    assert primed({"cell": lambda: -torch.ones(2), "age": lambda: 4}) == [[-1, -1], [-1, -1], 4]
    h, c, _ = primed(random=True)
    assert len({*h, *c}) == 4 and all(-1 <= value <= 1 for value in h)


@pytest.mark.parametrize(
    ("default", "phrases"),
    [
        ({"cell": 0, "aeg": 0}, ["Did you mean 'age'", "age: expected a number"]),
        ({("cell", "c"): 0, "age": 0}, ["cell.h: expected a number", "no default"]),
        ({"cell": lambda shape: 0, "age": 0}, ["(shape, dtype, device)"]),
        ({"cell": lambda: torch.full([2], 1.5), "age": 0}, ["cell.h: expected values <= 1"]),
        ({"cell": lambda: torch.zeros(3), "age": 0}, ["width = 2"]),
        (0.5, ["age: expected a value that int64 can hold"]),
    ],
)
def test_a_primer_refuses(default, phrases):
    with refused(*phrases):
        primed(default)


def test_a_primer_reaches_only_the_rows_being_reset():
    class State(Memory):
        env: MetaData[str]

    shapes = []

    def counted(shape, dtype, device):
        shapes.append(tuple(shape))
        return torch.zeros(shape, dtype=dtype)

    primer = Primer(Memory, {"cell": 0, "age": counted}, dims=DIMS)
    state = State.rand([3], dims=DIMS, env="x", age=torch.tensor([4, 5, 6]))
    state.cell.h.requires_grad_()
    for mask in (torch.tensor([False, True, False]), torch.tensor([[False], [True], [False]])):
        reset = primer(state, mask)
        assert type(reset) is State and reset.age.tolist() == [4, 0, 6]
    assert state.age.tolist() == [4, 5, 6] and shapes == [(1,), (1,)]
    reset.cell.h.sum().backward()
    assert state.cell.h.grad[:, 0].tolist() == [1, 0, 1]
    assert (primer(state, torch.zeros(3).bool()) == state).all()
    with refused("Prime every row first"):
        primer(TensorDict(batch_size=[3]), mask)
    with refused("a boolean mask of shape [3]"):
        primer(state, torch.tensor([1]))
    with refused("an unknown key", "age"):
        primer(Cell.zeros([3], dims={"width": 2}))


@pytest.mark.parametrize("ids", [None, "traj_ids", ("collector", "traj_ids")])
def test_returns_do_not_reach_into_padding(ids):
    steps = steps_of([".C....C.."])[0]
    if ids is not None:
        steps[ids] = torch.tensor([2, 2, 1, 1, 1, 1, 1, 0, 0])
    padded = split_trajectories(steps)
    mask = padded[("collector", "mask") if isinstance(ids, tuple) else "mask"]

    def results(x):
        value, next_value = x["obs"].double(), x["next", "obs"].double()
        merged, discount = n_step_transitions(x, 3)
        returns = n_step_returns(x, next_value, 3)
        return [*gae(x, value, next_value), returns, merged["next", "obs"], discount]

    torch.testing.assert_close([each[mask] for each in results(padded)], results(steps))


def test_merged_steps_stop_at_a_termination_whichever_keys_are_given():
    steps = steps_of([".T.."])
    merged, _ = n_step_transitions(steps, 3, done_key=("next", "truncated"))
    assert merged["next", "terminated"].tolist() == [[True, True, False, False]]


def test_returns_ask_for_the_terminations():
    steps = steps_of([".."]).exclude(("next", "terminated"))
    with refused("next.terminated: expected flags", "terminated_key="):
        gae(steps, torch.zeros(1, 2), torch.zeros(1, 2))


class Unit(TypedTensorDict):
    h: Annotated[Tensor, Floating, ""]


def test_step_mdp_keeps_what_a_nested_class_declares():
    class Team(TypedTensorDict):
        agent: Unit

    zero, one = torch.zeros(2), torch.ones(2)
    step = {"agent": {"h": zero, "action": zero}, "next": {"agent": {"h": one, "reward": one}}}
    assert step_mdp(TensorDict(step, [2]), into=Team).agent.h is one


def test_priming_one_scalar_by_a_function():
    assert Primer(Unit, lambda: torch.tensor(2.0))(TensorDict({}, [])).get("h").item() == 2


@pytest.mark.parametrize("mask", [[True, False], [True, True]])
def test_priming_keeps_the_dtype_however_many_rows_are_reset(mask):
    primed = Primer(Unit, 1.0)(Unit(h=torch.zeros(2).bfloat16()), torch.tensor(mask))
    assert primed.h.dtype is torch.bfloat16 and primed.h.tolist() == mask


def ones(reward, terminated, batch, names=None, **others):
    following = {
        "reward": torch.as_tensor(reward).float(),
        "terminated": torch.as_tensor(terminated),
    }
    return TensorDict({"next": following, **others}, batch, names=names)


def sums(steps, value=0.0, key=("next", "reward"), **keys):
    """The undiscounted sums that each of the three functions gives, which must agree."""
    value, options = torch.zeros_like(steps[key]) + value, {"gamma": 1, "reward_key": key, **keys}
    advantage, target = gae(steps, value, value, lmbda=1, **options)
    returns = n_step_returns(steps, value, 9, allow_short=True, **options)
    assert advantage.equal(target) and advantage.equal(returns)
    assert n_step_transitions(steps, 9, allow_short=True, **options)[0][key].equal(returns)
    return returns


@pytest.mark.parametrize("batch", [[4], [1, 4], [1, 1, 4]])
@pytest.mark.parametrize("junk", [-100, torch.nan])
@pytest.mark.parametrize(
    ("mask", "expected"), [("1100", [2, 1, 0, 0]), ("0011", [0, 0, 2, 1]), ("1011", [1, 0, 2, 1])]
)
def test_nothing_is_read_from_padding(batch, junk, mask, expected):
    mask = torch.tensor([mark == "1" for mark in mask]).view(batch)
    steps = ones(torch.where(mask, 1, junk), torch.zeros_like(mask), batch, mask=mask)
    assert sums(steps, torch.where(mask, 0, junk)).view(-1).tolist() == expected


def test_other_masks():
    steps = ones([1, 1], [False, False], [2], mask=torch.eye(2, 5).bool())
    assert sums(steps).tolist() == [2, 1]
    steps["mask"] = torch.tensor([[True], [False]])
    assert sums(steps).tolist() == [1, 0]
    steps["mask"] = torch.tensor([1, 0])
    with refused("mask: expected a boolean mask", "bool()"):
        sums(steps)


@pytest.mark.parametrize("keys", [{}, {"trajectory_key": "traj_ids"}])
@pytest.mark.parametrize(("tail", "flag_tail"), [((), ()), ((1,), (1,)), ((3,), ()), ((3,), (1,))])
def test_an_agent_terminates_alone(keys, tail, flag_tail):
    terminated = torch.tensor([[True, False], [False, False], [False, False]]).view(
        3, 2, *flag_tail
    )
    steps = ones(torch.ones(3, 2, *tail), terminated, [3], traj_ids=torch.zeros(3).long())
    assert sums(steps, **keys).reshape(3, 2, -1)[..., -1].T.tolist() == [[1, 2, 1], [3, 2, 1]]


def test_the_flags_and_the_mask_of_a_group_of_agents():
    steps = ones([0, 0, 0], [False] * 3, [3])
    steps["next", "team"] = ones(torch.ones(3, 2), torch.eye(3, 2).bool(), [3, 2])["next"]
    key = "next", "team", "reward"
    assert sums(steps, key=key).T.tolist() == [[1, 2, 1], [2, 1, 1]]
    steps["team", "mask"] = torch.tensor([[True, True], [False, True], [False, True]])
    assert sums(steps, key=key).T.tolist() == [[1, 0, 0], [2, 1, 1]]


@given(st.lists(st.sampled_from("....TC"), min_size=18, max_size=18), st.integers(1, 5))
def test_each_agent_is_as_if_alone(marks, n):
    alone = steps_of([marks[:9], marks[9:]])
    together = TensorDict(alone.permute(1, 0).to_dict(), [9])
    value, after = torch.rand(2, 2, 9).double()
    torch.testing.assert_close(gae(together, value.T, after.T)[0].T, gae(alone, value, after)[0])
    torch.testing.assert_close(
        n_step_returns(together, after.T, n).T, n_step_returns(alone, after, n)
    )
    merged, discount = n_step_transitions(together, n, gamma=0.5)
    for agent in range(2):
        for t in range(9):
            taken = -int(discount[t].log2())
            own = n_step_transitions(alone[agent], taken, gamma=0.5)[0]["next"][t]
            for key in ("reward", "terminated", "truncated", *["obs"] * (not own["terminated"])):
                assert merged["next", key][t, agent] == pytest.approx(own[key])


@given(ENDINGS, st.integers(0, 2))
def test_time_is_found_by_its_name(endings, place):
    steps = steps_of(endings).unsqueeze(0).refine_names(None, "env", "time")
    steps["mask"] = torch.rand(steps.shape) < 0.9
    value = torch.rand(steps.shape).double()

    def results(steps, value):
        merged, discount = n_step_transitions(steps, 3)
        assert merged.names == steps.names
        returns = n_step_returns(steps, value, 3)
        return [*gae(steps, value, value), returns, discount, *merged.values(True, True)]

    moved = steps.movedim(2, place)
    expected = [each.movedim(2, place) for each in results(steps, value)]
    torch.testing.assert_close(results(moved, value.movedim(2, place)), expected)
    split = [split_trajectories(each.exclude("mask")) for each in (steps, moved)]
    assert (split[0] == split[1]).all() and split[1].names == [None, "time"]


@pytest.mark.parametrize("batch", [[1], [3], [3, 1]])
def test_single_steps_cannot_be_merged(batch):
    steps = ones(torch.ones(batch), torch.zeros(batch).bool(), batch, traj_ids=ids_of(*batch))
    with refused("runs of steps, to merge 3", "Collect more"):
        n_step_transitions(steps, 3)
    assert n_step_transitions(steps, 1)[0]["next", "reward"].eq(1).all()
    steps["next", "terminated"].fill_(True)
    assert n_step_transitions(steps, 3)[0]["next", "reward"].eq(1).all()


@pytest.mark.parametrize("keys", [{}, {"done_key": ("next", "terminated")}])
@pytest.mark.parametrize("ids", [{}, {"traj_ids": torch.zeros(3).long()}])
def test_torchrls_mask_counts_whatever_marks_the_ends(keys, ids):
    collector = {"mask": torch.tensor([True, True, False]), **ids}
    steps = ones([1, 1, -100], [False] * 3, [3], collector=collector)
    assert sums(steps, **keys).tolist() == [2, 1, 0]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_a_mask_finer_than_the_rewards_is_refused_where_it_could_mean_padding(dtype):
    mask = torch.tensor([[1, 1], [0, 1], [0, 0]], dtype=dtype)
    steps = ones([1, 1, -100], [False] * 3, [3], mask=mask)
    with refused("mask: expected a mask for each step", "any(-1)"):
        sums(steps)
    steps["collector", "mask"] = mask.bool().any(-1)
    assert sums(steps).tolist() == [2, 1, 0]


@pytest.mark.parametrize("tail", [(), (2,)])
def test_a_group_of_agents_outside_next(tail):
    terminated = torch.zeros(3, *tail).bool()
    terminated[1] = True
    steps, key = ones([0, 0, 0], [False] * 3, [3]), ("agents", "reward")
    steps["agents"] = {"reward": torch.ones(3, 2), "terminated": terminated}
    assert sums(steps, key=key)[:, 0].tolist() == [2, 1, 1]
    merged, _ = n_step_transitions(steps, 3, reward_key=key)
    assert merged["agents", "terminated"].view(3, -1)[:, 0].tolist() == [True, True, False]
    steps["next", "agents", "terminated"] = torch.eye(3, 2).bool()  # the others are the state's
    steps["agents", "mask"] = torch.tensor([[True, True], [True, True], [False, True]])
    assert sums(steps, key=key).T.tolist() == [[1, 1, 0], [2, 1, 1]]


@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.bfloat16, 2**8), (torch.float32, 2**24), (torch.float64, 2**53)]
)
def test_ids_that_a_cast_has_made_equal_are_refused(dtype, limit):
    ids = torch.tensor([0, 0, 1])
    exact = ones([1, 1, 1], [False] * 3, [3], traj_ids=(ids + limit - 2).to(dtype))
    assert sums(exact).tolist() == [2, 1, 1]
    for lost in (ids + limit, -ids - limit, ids + torch.inf):
        for function in (sums, split_trajectories):
            with refused("traj_ids: expected ids below", "Keep them integers"):
                function(exact.replace(traj_ids=lost.to(dtype)))


def test_split_ends_where_all_agents_do():
    terminated = torch.tensor([[1, 0], [1, 0], [0, 0], [0, 1], [0, 0]]).bool()
    steps = ones(torch.ones(5, 2), terminated, [5], traj_ids=torch.tensor([0, 0, 0, 0, 1]))
    steps["next", "truncated"] = torch.tensor([[0, 0], [0, 1], [0, 0], [0, 0], [0, 0]]).bool()
    split = split_trajectories(steps)
    assert split["mask"].sum(1).tolist() == [2, 2, 1]
    assert sums(split)[split["mask"]].equal(sums(steps))
    with refused("next.terminated: expected one value for each step", "needs ids"):
        split_trajectories(steps.exclude("traj_ids"))


@pytest.mark.parametrize("flat", [False, True])
def test_runs_that_are_all_too_short_are_refused(flat):
    steps = steps_of(["..", ".T", ".."])
    steps["traj_ids"] = ids_of(3, 2) // 2
    steps = steps.flatten() if flat else steps
    with refused("to merge 3", "none longer than 2", "n_step=", "allow_short=True"):
        n_step_transitions(steps, 3)
    assert n_step_transitions(steps, 3, gamma=0.5, allow_short=True)[1].min() == 0.25
    assert n_step_transitions(steps, 2, gamma=0.5)[1].min() == 0.25
    assert n_step_transitions(steps_of([".T.C.T."]), 3, gamma=0.5)[1].min() == 0.25
    with refused("single steps"):
        n_step_returns(steps_of([".", "."]), torch.zeros(2, 1).double(), 3)
