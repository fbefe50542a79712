"""`Rows`, `NonTensorStack`, `NonTensorData` and `MetaData`, as users hold them."""

import copy
import io
import pickle

import numpy as np
import pytest
import tensordict
import torch

import typedtd
from typedtd import (
    MetaData,
    NonTensor,
    NonTensorData,
    NonTensorDataBase,
    NonTensorStack,
    Rows,
    TensorDict,
    TypedTensorDict,
    ValidationError,
    lazy_stack,
)
from typedtd.utils import LinkedList

NUMBERS = torch.arange(6).view(2, 1, 3)
OPERATIONS = {
    "reshape": lambda x: x.reshape(3, -1),
    "view": lambda x: x.view((6,)),
    "flatten": lambda x: torch.flatten(x, 1),
    "unflatten": lambda x: x.unflatten(0, (1, 2)),
    "squeeze": lambda x: x.squeeze(),
    "unsqueeze": lambda x: x.unsqueeze(-1),
    "expand": lambda x: x.expand(2, 2, 4, -1),
    "permute": lambda x: x.permute(2, 0, 1),
    "transpose": lambda x: torch.transpose(x, 0, -1),
    "movedim": lambda x: torch.movedim(x, 0, -1),
    "tile": lambda x: x.tile((2,)),
    "tensor_split": lambda x: x.tensor_split([2, 1], 2)[2],
    "narrow": lambda x: x.narrow(2, -2, 2),
    "flip": lambda x: x.flip([0, 2]),
    "roll": lambda x: x.roll(1),
    "repeat": lambda x: x.repeat(1, 2, 2),
    "repeat_interleave": lambda x: x.repeat_interleave(2, dim=2),
    "gather": lambda x: x.gather(2, torch.tensor([[[2]], [[0]]])),
    "unbind": lambda x: x.unbind(-1)[1],
    "split": lambda x: torch.split(x, [1, 2], 2)[1],
    "chunk": lambda x: x.chunk(2, -1)[1],
    "index": lambda x: x[..., [2, 0]],
    "mask": lambda x: x[torch.tensor([False, True])],
    "stack": lambda x: torch.stack([x, x.flip([0])], dim=-1),
    "cat": lambda x: typedtd.cat([x, x[:1]]),
    "clone": lambda x: x.clone(),
}


class Labelled(TypedTensorDict):
    label: NonTensor[str]


def labelled(**more):
    return TensorDict(x=torch.zeros(3), label=["a", "b", "c"], kind="k", batch_size=[3], **more)


@pytest.mark.parametrize("op", OPERATIONS.values(), ids=OPERATIONS)
def test_shape_operations_move_rows_as_they_move_a_tensors(op):
    expected, stack = op(NUMBERS), NonTensorStack.from_list(NUMBERS.tolist())
    rows = TensorDict(a=stack, batch_size=NUMBERS.shape)["a"]
    for value in (stack, rows):
        assert (type(op(value)), op(value).tolist()) == (type(value), expected.tolist())
    for cls in (NonTensorData, MetaData):
        assert op(cls(7, NUMBERS.shape)).tolist() == torch.full_like(expected, 7).tolist()
    assert type(op(MetaData(7, NUMBERS.shape))) is MetaData


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.NonTensorStack("a", "b")[1],
        lambda m: m.NonTensorStack(m.NonTensorStack("a", "b"), m.NonTensorStack(1, 2), stack_dim=1),
        lambda m: m.NonTensorStack.from_list([m.NonTensorData([1]), m.NonTensorData([2])]),
        lambda m: m.NonTensorStack(),
        lambda m: m.NonTensorStack.lazy_stack(m.NonTensorStack("a", "b").cpu().tensordicts),
        lambda m: torch.where(
            torch.tensor([True, False]), m.NonTensorStack(1, 2), m.NonTensorStack(3, 4)
        ),
        lambda m: m.NonTensorData(m.NonTensorData("a"), batch_size=[2])[[0, 0, 1]],
        lambda m: m.NonTensorData("a", batch_size=[2]).maybe_to_stack(),
        lambda m: m.NonTensorData("a", batch_size=[1]).expand(2, 2),
        lambda m: torch.cat([m.NonTensorData("a", batch_size=[2])] * 2),
        lambda m: torch.stack([m.NonTensorData("a", batch_size=[2])] * 2),
        lambda m: torch.stack([m.TensorDict(a="x")] * 2).get("a"),
        lambda m: m.lazy_stack([m.TensorDict(a="x", batch_size=[1])] * 2, 1).get("a"),
        lambda m: m.TensorDict(a=[1, "a"], batch_size=[2]).get("a"),
        lambda m: m.TensorDict(a=[m.NonTensorData(1), m.NonTensorData(2)], batch_size=[2]).get("a"),
        lambda m: m.TensorDict(a=["x", "y"], batch_size=[2])[0].get("a"),
        lambda m: m.TensorDict(a=m.MetaData(1), batch_size=[2]).get("a"),
        lambda m: m.TensorDict(batch_size=[2]).set_non_tensor("a", m.NonTensorData(1)).get("a"),
        lambda m: m.NonTensorStack(1, 2).where(torch.tensor([True, False]), m.NonTensorStack(3, 4)),
    ],
)
def test_the_result_is_tensordicts(make):
    ours, theirs = (
        (type(v).__name__, v.shape, v.tolist()) for v in map(make, (typedtd, tensordict))
    )
    assert ours == theirs


def test_get_gives_the_records_names_and_device():
    record = labelled(meta=MetaData(1), names=["row"], device="cpu")
    for key in ("label", "kind", "meta"):
        value = record.get(key)
        assert (value.shape, value.names, value.device) == ((3,), ["row"], torch.device("cpu"))
        assert value.unsqueeze(0).names == [None, "row"]
        assert value.to("meta").device == torch.device("meta")
        assert isinstance(value, NonTensorDataBase) == (key != "label")


def test_a_stack_wraps_its_items_and_rows_do_not():
    record = labelled()
    assert [item.data for item in record.get("label")] == list(record["label"]) == ["a", "b", "c"]
    assert record.get("label")[1] == "b" and "b" in record.get("label")
    assert NonTensorStack(1, 1).data == 1
    assert not hasattr(record.get("label"), "data")
    assert record["label"] + ["d"] == ["a", "b", "c", "d"]
    assert record["label"][::-1] * 2 == list("cbacba")
    assert np.array(record.get("label")).tolist() == ["a", "b", "c"]


def test_comparisons():
    record, other = labelled(), ["a", "x", "c"]
    for result in (
        record["label"] == np.array(other),
        np.array(other) == record["label"],
        record.get("label") == NonTensorStack(*other),
        record.get("label") != NonTensorData("b", [3]),
    ):
        assert result.tolist() == [True, False, True]
    assert (record["label"] == record["label"]) is (record.get("label") == list("abc")) is True
    assert (record.get("kind") == record.get("kind")).tolist() == [True] * 3
    assert record.get("kind") == NonTensorData("k") and record.get("kind") != "other"


def test_assignments_to_items_reach_the_record_and_no_copy():
    record = labelled()
    clone, picked = record.clone(), record[[0, 1]]
    record["label"][0] = "d"
    record[1:]["label"][:] = np.array(["e", "f"])
    assert record["label"] == ["d", "e", "f"]
    record.get("label")[0].data = ["a list"]
    record.get("label")[torch.tensor([False, True, True])] = "g"
    list(record.get("label"))[2].update_(NonTensorData("h"))
    assert record["label"] == [["a list"], "g", "h"]
    record.get("label").update(NonTensorStack(1, 2, 3))
    record.get("kind").data = "other"
    assert (record["label"], record["kind"]) == ([1, 2, 3], "other")
    assert (clone["label"], clone["kind"], picked["label"]) == (list("abc"), "k", ["a", "b"])


def test_an_assignment_to_a_typed_field_is_checked():
    record = Labelled(label=["a", "b"], batch_size=[2])
    record.label[1] = "c"
    for value in (["d", 1], ["d"]):
        with pytest.raises(ValidationError):
            record.label[:] = value
    assert record.label == ["a", "c"]


def stacked():
    return lazy_stack(labelled().clone().unbind(0))


@pytest.mark.parametrize(
    "make",
    [labelled, stacked, lambda: labelled().share_memory_(), lambda: labelled().consolidate()],
)
@pytest.mark.parametrize(
    "statement",
    [
        "record['label'][1] = 'new'",
        "record.get('label')[1] = 'new'",
        "record.get('label')[1].data = 'new'",
        "record.get('label').update(NonTensorData('new'))",
        "record[1].get('label').data = 'new'",
        "record[mask]['label'][0] = 'new'",
        "record[[1]]['label'][0] = 'new'",
        "record.at[mask]['label'][0] = 'new'",
        "record.get('kind').data = 'new'",
        "record.get('kind')[1] = 'new'",
        "record.get('kind')[1].data = 'new'",
        "record.get('kind').update_(NonTensorData('new'))",
        "record[1].get('kind').data = 'new'",
        "record[mask].get('kind').data = 'new'",
    ],
)
def test_a_write_lands_or_is_refused(make, statement):
    record, mask = make(), torch.tensor([False, True, False])
    before = record.to_dict()
    try:
        exec(statement, {"record": record, "mask": mask, "NonTensorData": NonTensorData})
    except ValidationError:
        assert all(record.to_dict()[key] == before[key] for key in ("label", "kind"))
    else:
        assert "new" in (record[1]["label"], record[1]["kind"])


def test_writes_that_would_go_astray_are_refused():
    record = labelled()
    with pytest.raises(ValidationError, match="expanded"):
        record.expand(2, 3)["label"][0] = "d"
    with pytest.raises(ValidationError, match="clone"):
        record.get("label").append("d")
    with pytest.raises(ValidationError, match="shared memory"):
        labelled().share_memory_().get("kind").data = "other"
    view = record[:2]
    record.get("kind").data = "other"
    with pytest.raises(ValidationError, match="up to date"):
        view[0] = {"kind": "k"}


def test_a_stack_of_its_own_grows():
    stack = NonTensorStack()
    stack.append("b")
    stack.extend([NonTensorData("c"), ["d"]])
    record = TensorDict(a=stack, batch_size=[3])
    stack.insert(0, "a")
    assert (stack.tolist(), record["a"]) == (["a", "b", "c", ["d"]], ["b", "c", ["d"]])
    with pytest.raises(ValidationError):
        stack.append(NonTensorStack(1, 2))


def test_from_nontensordata_gives_each_row_its_own_value():
    stack = NonTensorStack.from_nontensordata(NonTensorData([], [2]))
    stack[0].data.append(1)
    assert stack.tolist() == [[1], []]


def test_bad_arguments():
    with pytest.raises(ValidationError, match="batch size"):
        NonTensorStack(1, 2, batch_size=[3])
    with pytest.raises(ValidationError, match="batch size"):
        NonTensorStack(NonTensorData(1, [2]), 3)
    with pytest.raises(IndexError, match="stack_dim"):
        NonTensorStack(1, stack_dim=1)
    with pytest.raises(ValidationError, match="name"):
        NonTensorData(1, [2], names=["a", "b"])
    with pytest.raises(ValidationError, match="regular shape"):
        TensorDict(a=[[1], [2, 3]], batch_size=[2])


@pytest.mark.parametrize("key", ["label", "kind", "meta"])
def test_pickles(key):
    value = labelled(meta=MetaData(1), names=["row"], device="cpu").get(key)
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    for again in (pickle.loads(pickle.dumps(value, 5)), copy.deepcopy(value), torch.load(file)):
        assert (type(again), again.tolist()) == (type(value), value.tolist())
        assert (again.names, again.device) == (["row"], value.device)


def test_typed_metadata():
    value = MetaData[int](1, batch_size=[2])
    assert isinstance(value[0], MetaData[int]) and not isinstance(value, MetaData[str])
    assert issubclass(MetaData[int], MetaData)


def test_a_linked_list():
    stack = NonTensorStack.from_list([["a", "b"], ["c", "d"]])
    linked = stack.tolist(as_linked_list=True)
    linked[0] = ["e", "f"]
    linked[0][1] = "g"
    assert linked == stack.tolist() == [["e", "g"], ["c", "d"]]
    linked.reverse()
    with pytest.raises(ValidationError, match="has changed"):
        linked[0] = ["h", "i"]
    assert isinstance(Rows(["a"]), LinkedList)


def test_a_records_linked_list_writes_its_rows():
    record = labelled().unsqueeze(0).exclude("kind")
    linked = record.tolist(as_linked_list=True)
    linked[0][1] = {"x": 5.0, "label": "new"}
    assert (record["x"].tolist(), record["label"]) == ([[0, 5, 0]], [["a", "new", "c"]])
    with pytest.raises(ValidationError):
        linked[0][0] = {"x": torch.ones(2)}
    assert linked[0][0]["label"] == "a"


def test_a_list_without_items_joins_rows_of_objects():
    empty, full = TensorDict(a=[], batch_size=[0]), TensorDict(a=["x"], batch_size=[1])
    assert empty["a"].shape == (0,)
    assert torch.cat([empty, full, empty])["a"] == ["x"]


def test_compiled_code_reads_and_builds_them():
    def step(record):
        made = TensorDict(
            x=record["x"] + 1, a=["p", "q", "r"], b=record.get("kind"), batch_size=[3]
        )
        return torch.stack([made, made]).set("c", NonTensorData(record.get("kind").data))

    result = torch.compile(step, fullgraph=True, backend="eager")(labelled())
    typedtd.assert_close(result, step(labelled()))


def test_a_compiled_join_is_one_graph_for_any_values_and_a_copy():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    join = torch.compile(
        lambda a, b: torch.cat([torch.cat([a, b[1:]]), a]), fullgraph=True, backend=backend
    )
    for cls in (TensorDict, Labelled):
        graphs.clear()
        for first, second in (("ab", "cd"), ("ef", "gh")):
            a, b = (cls(label=list(text), batch_size=[2]) for text in (first, second))
            joined = join(a, b)
            a["label"][0] = "changed"
            assert joined["label"] == list(first + second[1] + first)
        assert len(graphs) == 1


def test_a_stack_has_a_value_for_each_row_even_if_they_are_equal():
    record = TensorDict(kind="cat", batch_size=[1])
    assert torch.stack([record, record])["kind"] == [["cat"], ["cat"]]
    assert torch.cat([record, record])["kind"] == "cat"


@pytest.mark.parametrize("dim", [0, 1])
def test_an_assignment_to_a_lazy_stacks_objects_reaches_its_members(dim):
    members = [TensorDict(info=[{"at": at}, {}], kind="k", batch_size=[2]) for at in range(2)]
    lazy, untouched = lazy_stack(members, dim), members[0]["info"][0]
    lazy["info"][1, 1] = "new"
    lazy["info"][0, 0]["seen"] = True
    lazy.get("kind").data = "other"
    assert [member["info"] for member in members] == [[untouched, {}], [{"at": 1}, "new"]]
    assert members[0]["info"][0] is untouched and untouched["seen"]
    assert members[1]["kind"] == ["other", "other"]
    copied = lazy["info"]
    copied[1, 1] = "only here"
    assert members[1]["info"][1] == "new"


def test_an_assignment_through_a_view_is_checked_and_reaches_only_its_rows():
    record = Labelled(label=["a", "b", "c"], batch_size=[3])
    view = record.at[[2, 0]]
    view.label[0] = "d"
    with pytest.raises(ValidationError, match="str"):
        view.label[:] = ["e", 1]
    assert record.label == ["a", "b", "d"]
    wide = TensorDict(a=NonTensorStack.from_list([["a", "b"], ["c", "d"]]), batch_size=[2])
    wide.at[[1]]["a"][0, 1] = "e"
    assert wide["a"] == [["a", "b"], ["c", "e"]]


def test_a_lock_allows_a_row_another_object_unless_the_memory_is_shared():
    record = labelled().lock_()
    record[0] = {"kind": "other"}
    assert record.is_locked and record["kind"] == ["other", "k", "k"]
    shared = labelled().share_memory_()
    with pytest.raises(typedtd.LockedError):
        shared[0] = {"x": 1.0, "kind": "other"}
    assert (shared["kind"], shared["x"].sum()) == ("k", 0)


def test_neither_objects_nor_an_empty_record_limit_the_batch_size():
    record = TensorDict(a=torch.ones(4, 3), b={}, c="x", batch_size=[4]).auto_batch_size_()
    assert record.batch_size == record["b"].batch_size == record.get("c").shape == (4, 3)


@pytest.mark.parametrize("row", [list, torch.tensor])
def test_rows_of_different_lengths_are_refused_with_the_ways_to_keep_them(row):
    ids = [row([1, 2]), row([3])]
    with pytest.raises(ValidationError, match=r"Rows\(\.\.\.\).*jagged"):
        TensorDict(ids=ids, batch_size=[2])
    assert list(TensorDict(ids=Rows(ids), batch_size=[2])[1]["ids"]) == [3]
