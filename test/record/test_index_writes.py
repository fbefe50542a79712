"""Where a write to the result of an index lands. Each case is a real statement."""

import gc
import weakref
from typing import Annotated

import pytest
import torch
from needs import since_torch
from support import BUILDERS, assert_rows, ids_of, listed, mixed, refused
from torch import Tensor

from typedtd import (
    LockedError,
    MetaData,
    TensorDict,
    TensorDictStore,
    TypedTensorDict,
    Unbatched,
    lazy_stack,
)

pytestmark = pytest.mark.usefixtures("either_path")

MASK = torch.tensor([True, False, True])
DENSE = ["typed", "plain", "live", "packed", "packed, plain"]


def run(statement, td, **names):
    names |= {"td": td, "mask": MASK, "torch": torch, "mixed": mixed}
    exec(statement, names)
    return names


def plain():
    return TensorDict({"a": torch.ones(3), "n": {"b": torch.ones(3)}}, [3])


@pytest.mark.parametrize(
    ("statement", "key", "expected"),
    [
        ('td[mask]["id"] = torch.tensor([7, 8])', "id", [7, 1, 8]),
        ('td[mask]["id"] += 5', "id", [5, 1, 7]),
        ('td[mask]["id"] = 7', "id", [7, 1, 7]),
        ('td[mask]["inner"]["x"] = torch.ones(2)', ("inner", "x"), [[1, 1], [1, -1], [1, 1]]),
        ('td[mask.tolist()]["id"] += 5', "id", [5, 1, 7]),
        ('td[mask.numpy(), ...]["id"] += 5', "id", [5, 1, 7]),
        ('td[mask]["inner"]["x"] = torch.eye(2)', ("inner", "x"), [[1, 0], [1, -1], [0, 1]]),
        ('td[mask]["inner", "x"] *= 2', ("inner", "x"), [[0, 0], [1, -1], [4, -4]]),
        ('td[mask]["inner"] += 1', ("inner", "x"), [[1, 1], [1, -1], [3, -1]]),
        ('td[mask]["note"] = ["a", "b"]', "note", ["a", "row 1", "b"]),
        ("td[mask] += 5", "id", [5, 1, 7]),
        ("td[[0, 2]] += 5", "id", [5, 1, 7]),
        ("td[1:] += 5", "id", [0, 6, 7]),
        ("td[1] += 5", "id", [0, 6, 2]),
        ("td.at[mask] += 5", "id", [5, 1, 7]),
        ('td[1:]["id"] += 5', "id", [0, 6, 7]),
        ('td[1:]["inner"] += 1', ("inner", "x"), [[0, 0], [2, 0], [3, -1]]),
        ('td[1:]["inner"]["x"] *= 2', ("inner", "x"), [[0, 0], [2, -2], [4, -4]]),
        ("td[1:][0] = mixed(torch.tensor(5))", "id", [0, 5, 2]),
        ("td[1:].update_(id=7)", "id", [0, 7, 7]),
    ],
)
def test_what_reaches_the_parent(build, statement, key, expected):
    td = build(ids_of(3))
    run(statement, td)
    assert td[key].tolist() == expected


def test_attributes_reach_the_parent():
    td = mixed(ids_of(3))
    td[MASK].id = torch.tensor([7, 8])
    td[MASK].inner.x = 0
    td[MASK].id += 1
    assert td[MASK].id.add_(1).tolist() == [9, 10]  # as in torch, it is a copy
    td[1:].tokens += 100
    assert (td.id.tolist(), td.inner.x[:, 0].tolist()) == ([8, 1, 9], [0, 1, 0])
    assert td.tokens.values().tolist() == [110, 120, 121]


def test_every_kind_of_field_through_a_mask(build):
    record, rows = build(ids_of(3)), mixed(torch.tensor([4, 6]))
    for key, value in rows.items():
        record[MASK][key] = value
    assert_rows(record, torch.tensor([4, 1, 6]))


NAMED = [
    'kept = td[mask]; kept["id"] = kept["id"] + 5',
    'kept = td[mask]; kept["id"] += 5',
    "kept = td[mask]; kept *= 10",
    "kept = td[mask]; kept.zero_()",
    'kept = td[mask]; kept["inner"]["x"] = torch.ones(2, 2)',
    'kept = td[mask]; table = kept["table"]; table.zero_()',
    'kept = td[mask]; tokens = kept["tokens"]; tokens.values().zero_()',
    "kept = td[mask]; kept[0] = mixed(torch.tensor(9))",
    "kept = td[[0, 2]]; kept.zero_()",
    'inner = td[mask]["inner"]; inner.zero_()',
    "(lambda kept: kept.zero_())(td[mask])",
    "(lambda: td[mask])().zero_()",
    "[td[mask]][0].zero_()",
    "for kept in [td[mask]]: kept.zero_()",
    '(kept := td[mask])["id"] = torch.tensor([5, 5])',
    "td[mask].clone().zero_()",
    'kept = td[mask].set("id", torch.tensor([5, 5]))',
    "kept = td[[0, 2]].mul_(2)",
]


@pytest.mark.parametrize("statement", NAMED)
def test_a_named_selection_is_a_copy(build, statement):
    td = build(ids_of(3))
    run(statement, td)
    assert_rows(td, ids_of(3))


def test_a_named_selection_takes_any_value_and_keeps_nothing_alive():
    td = TensorDict(px=torch.full((3, 8), 51, dtype=torch.uint8), batch_size=[3]).lock_()
    kept, parent = td[MASK], weakref.ref(td)
    kept["px"] = kept["px"][:, :5] / 255
    assert kept["px"].equal(torch.full((2, 5), 0.2))
    del td
    gc.collect()
    assert parent() is None


def test_a_selection_leaves_a_mapped_file_alone(tmp_path):
    mapped = plain().memmap(tmp_path / "r.safetensors")
    kept = mapped[MASK]
    kept *= 10
    assert (mapped == 1).all()


@pytest.mark.parametrize(
    "statement",
    [
        "td[mask].mul_(2)",
        "kept = td[mask].mul_(2)",
        "td[mask].update_(id=7)",
        "kept = td[mask].apply(lambda t: t * 2, inplace=True)",
        'kept = td[mask]["inner"].zero_()',
        'td[mask].set("id", torch.tensor([5, 5]))',
        'td[mask]["id"].zero_()',
    ],
)
def test_a_method_straight_on_a_selection_is_refused(build, statement):
    td = build(ids_of(3))
    with refused(".at[mask]", "masked_select", unchanged=td):
        run(statement, td)


UNREACHED = [
    'td[0]["id"] = torch.tensor(5)',
    'td[1:]["id"] = torch.tensor([5, 5])',
    'td[0]["inner"]["x"] = torch.ones(2)',
    'td[0]["inner", "x"] = torch.ones(2)',
    'td[1:][0]["id"] = torch.tensor(5)',
    'td[0]["note"] = "new"',
    "td[0].update(id=torch.tensor(5))",
]


@pytest.mark.parametrize(
    "statement", ['td[[0, 2]]["id"] = torch.tensor([5, 5])', 'td[torch.tensor([0, 2])]["id"] += 5']
)
def test_rebinding_on_an_index_tensor_is_refused(build, statement):
    td = build(ids_of(3))
    with refused(".at[index]", unchanged=td):
        run(statement, td)


@pytest.mark.parametrize(
    "statement",
    [
        "for row in td.at[mask]: row.id += 5",
        "for part in td.at[mask].split(1): part.add_(5)",
        "view = td.at[mask]; part = view[:2].view(1, 2); part.add_(5)",
    ],
)
def test_views_of_a_live_view_are_live(build, statement):
    td = build(ids_of(3))
    run(statement.replace("row.id", 'row["id"]'), td)
    assert td["id"].tolist() == [5, 1, 7]


@pytest.mark.parametrize("statement", UNREACHED)
def test_rebinding_on_other_indices_is_refused_or_written(build, statement):
    td = build(ids_of(3))
    if any(build is BUILDERS[name] for name in DENSE):
        with refused(".at[index]", unchanged=td):
            run(statement, td)
    else:  # a lazy stack, a store or a view, where it can land
        run(statement, td)
        expected = mixed(ids_of(3))
        run(statement.replace("td[", "td.at[", 1).replace("][0]", "].at[0]"), expected)
        assert listed(td.to_dict()) == listed(expected.to_dict())


@pytest.mark.parametrize(
    "statement",
    [
        "td[0].id = torch.tensor(5)",
        "td[0].inner.x = torch.ones(2)",
        "td.view(3, 1).id = torch.zeros(3, 1).long()",
        "td.flatten().inner.x = torch.zeros(3, 2)",
        "td.narrow(0, 0, 2).update(tag='other')",
        "td.unbind(0)[0].id = torch.tensor(5)",
        "td.at[1:][0].id = torch.tensor(5)",
        "td[[0, 2]].zero_()",
        "td[[0, 2]][0] = 0",
        "td[[0, 2]].id[0] = 5",
        "td[mask][0] = 0",
        "td[mask][0].id = 5",
        "td[mask].id[0] = 5",
        "td.at[[0, 2]].id[0] = 5",
        "td.at[[0, 2]].inner.x.zero_()",
        "td[::2].tokens += 1",
    ],
)
def test_other_writes_that_would_be_lost(statement):
    td = mixed(ids_of(3) + 1)
    with refused(".at[", unchanged=td):
        run(statement, td)


def test_keys_cannot_be_added_or_removed_through_an_index():
    td = plain()
    for statement in ('td[mask]["c"] = 1', 'td[0]["c"] = 1', 'del td[1:]["a"]'):
        with refused(".at[", unchanged=td):
            run(statement, td)


def test_the_parents_lock_and_schema_apply():
    td = plain().lock_()
    with refused("locked", unchanged=td, error=LockedError):
        td[MASK]["a"] = 0
    td[1:]["a"] += 1
    td.at[1:]["a"] += 1
    td[MASK]["n"] += 1
    assert (td["a"].tolist(), td["n", "b"].tolist()) == ([1, 3, 3], [2, 1, 2])
    record = mixed(ids_of(3))
    with refused("expected int64", unchanged=record):
        record[MASK].id = torch.zeros(2)
    with refused("tag", unchanged=record):
        record[MASK].tag = "other"
    with refused("table", unchanged=record):
        record[MASK].table += 1
    with refused("tag", unchanged=record):
        record[0].update_(id=5, tag="other")


@pytest.mark.parametrize("layout", ["fields", "rows"])
def test_augmented_assignment_is_never_refused_after_it_has_landed(layout):
    record = mixed(ids_of(3)).to_tensordict().consolidate(layout=layout).lock_()
    for key in ("id", "tokens", "table", "inner"):
        record[key] += 1
    expected = mixed(ids_of(3)).select("id", "tokens", "table", "inner") + 1
    assert (record.select(*expected.keys()) == expected).all()


def test_a_refused_augmented_assignment_leaves_a_value_as_it_was():
    class Tagged(TypedTensorDict):
        tags: MetaData[list[int]]

    record = Tagged(tags=[1], batch_size=[2])
    with refused("tags", unchanged=record):
        record.tags += ["two"]
    record.tags += [2]
    assert record.tags == [1, 2]


def test_assignment_through_a_mask_keeps_gradients():
    weight = torch.tensor(2.0, requires_grad=True)
    td = TensorDict({"a": torch.ones(3) * weight}, [3])
    td[MASK]["a"] = td[MASK]["a"] ** 2
    td["a"].sum().backward()
    assert weight.grad == 9


@pytest.mark.parametrize(
    "statement",
    [
        "td.id[0] = 5",
        'td["id"][0] += 5',
        'td.get("id").zero_()',
        "td.inner.x[0][1] = 5",
        'td["inner", "x"].view(-1).fill_(5)',
        "ids = td.id.add_(5)",
        "td.tokens.values().zero_()",
        "td[1:].id[0] = 5",
    ],
)
def test_a_write_to_what_a_lazy_stack_or_a_store_reads_as_is_refused(statement, server):
    for td in (BUILDERS["lazy"](ids_of(3)), mixed(ids_of(3)).to_store("reads", server.url)):
        with refused(".at[index]", "give it a name", unchanged=td):
            run(statement, td)
        ids = td.id
        ids -= 1
        assert type(ids) is Tensor
        assert_rows(td, ids_of(3))
    TensorDictStore.delete(td)


@pytest.mark.parametrize(
    "statement",
    [
        'td.select("id").zero_()',
        "for row in td: row.id.add_(7)",
        "rows = td[:2]; rows.inner.x[0] = 7",
        'td.exclude("id").add_(1)',
        'td.select("inner").zero_()',
        "td.copy().zero_()",
        "td.detach().id[0] = 5",
        'td.flatten_keys()["id"][0] = 5',
        'td.at[1:].select("id").zero_()',
    ],
)
def test_a_write_to_a_local_copy_of_a_store_is_refused(statement, server):
    td = mixed(ids_of(3)).to_store("copies", server.url, existsok=True)
    with refused(".at[index]", unchanged=td):
        run(statement, td)


def test_views_of_a_store_write_to_it(server):
    td = plain().to_store("views", server.url, existsok=True)
    td[:2][1:].zero_()
    first = td[:2]
    inner = first[:1]
    inner.add_(4)
    first.view(1, 2).narrow(1, 0, 1).add_(1)
    assert td["a"].tolist() == [6, 0, 1]
    runs = TensorDict(b=[torch.zeros(2), torch.zeros(1)], batch_size=[2, -1])
    runs = runs.to_store("runs", server.url, existsok=True)
    runs[0]["b"] += 1
    assert runs["b"].values().tolist() == [1, 1, 0]


def test_a_lazy_stack_still_writes_to_its_members():
    members = [TensorDict(a=torch.ones(2), info={"k": 0}) for _ in range(3)]
    lazy = lazy_stack(members)
    lazy[0]["a"] = torch.zeros(5)
    lazy[1]["a"][0] = 7
    lazy[MASK]["new"] = torch.ones(2)
    lazy[1:].select("a").mul_(2)
    assert [member["a"].tolist() for member in members] == [[0] * 5, [14, 2], [2, 2]]
    assert ["new" in member for member in members] == MASK.tolist()


class Scaled(TypedTensorDict):
    x: Annotated[Tensor, torch.float32, ""]
    scale: Annotated[Tensor, Unbatched, "2"]


@pytest.mark.parametrize(
    "statement",
    [
        "td[0].zero_()",
        "td[0] = 0",
        "td[0] *= 2",
        "td[mask] *= 2",
        "td.at[mask].mul_(2)",
        "td[1:].apply_(lambda t: t * 2)",
        "for row in td: row.mul_(2)",
        "for part in td.split(2): part.mul_(2)",
        "for part in td.minibatches(2): part *= 2",
        "row = td[0]; row.zero_()",
        "td.narrow(0, 0, 2).detach().zero_()",
    ],
)
@pytest.mark.parametrize("layout", ["fields", "rows"])
def test_a_write_to_some_rows_leaves_what_all_share_alone(statement, layout):
    td = Scaled(x=torch.ones(3), scale=torch.ones(2)).consolidate(layout=layout).unlock_()
    run(statement, td)
    assert td.scale.tolist() == [1, 1]
    assert td.x.tolist() != [1, 1, 1]


def test_a_write_to_all_rows_reaches_what_they_share():
    td = Scaled(x=torch.ones(4), scale=torch.ones(2))
    td.view(2, 2).mul_(2)
    for copy in (torch.stack([td, td]), torch.cat([td[:1], td[1:]]), td.flip(0), td.sum(0)):
        copy.mul_(5)
        assert copy["scale"].tolist() == [10, 10]
    assert td.scale.tolist() == [2, 2]


def compiled(fn, fullgraph):
    torch.compiler.reset()
    fn = torch.compile(fn, backend="aot_eager", fullgraph=fullgraph)
    if fullgraph and torch.__version__ < "2.11":  # it must be told to trace any mask
        return torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)(fn)
    return fn


@pytest.mark.parametrize(
    "fullgraph", [pytest.param(True, marks=since_torch("2.11", "an error's text in Dynamo")), False]
)
def test_compiled_code_refuses_to_rebind_a_key_of_a_selection(fullgraph):
    def assign(td):
        td[td["a"] > 0]["n"]["b"] = torch.zeros(3)

    td = plain()
    with pytest.raises(Exception, match=r"\.at\[mask\].*masked_select"):
        compiled(assign, fullgraph)(td)
    assert (td == 1).all()


@pytest.mark.parametrize("fullgraph", [True, False])
def test_compiled_code_means_the_same(fullgraph):
    def step(td, given, mask):
        row, kept = td[0], td[mask]
        row["a"] = row["a"] * 5
        given["a"] = given["a"] * 5
        kept["c"] = kept["a"] * 3
        kept.mul_(2)
        td[1:]["a"] += 1
        td.at[mask][:1].add_(3)
        return row, kept

    results = []
    for fn in (step, compiled(step, fullgraph)):
        td = plain()
        row, kept = fn(td, td[MASK], MASK)
        kept["a"] = kept["a"] + 1
        results.append([listed(record.to_dict()) for record in (td, row, kept)])
    assert results[0] == results[1]
