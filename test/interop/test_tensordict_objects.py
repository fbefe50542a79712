"""Records to and from tensordict's real containers."""

import subprocess
import sys
from typing import Annotated

import pytest
import tensordict as peer
import torch
from support import BUILDERS, Inner, Mixed, assert_rows, ids_of, mixed, refused
from torch import Tensor

import typedtd
from typedtd import LockedError, MetaData, NonTensor, TypedTensorDict, fill
from typedtd.interop import from_tensordict, to_tensordict


class Sample(TypedTensorDict):
    inner: Inner
    note: NonTensor[str]
    tag: MetaData[str]
    weight: Annotated[Tensor, torch.float32, ""] = fill(1.0)
    logp: Annotated[Tensor, torch.float32, ""] | None = None


def theirs():
    values = {"inner": {"x": torch.zeros(3, 2)}, "note": peer.NonTensorStack(*"abc"), "tag": "t"}
    return peer.TensorDict({**values, "extra": torch.arange(3)}, batch_size=[3])


@pytest.mark.parametrize("storage", BUILDERS)
@pytest.mark.parametrize("batch", [(), (1,), (3,), (0,)])
def test_round_trip(storage, batch):
    ids = ids_of(*batch, start=1)
    record = BUILDERS[storage](ids) if 0 not in batch else BUILDERS[storage](ids_of(2))[:0]
    td = to_tensordict(record)
    assert isinstance(td, peer.TensorDictBase)
    assert td.batch_size == batch
    assert_rows(from_tensordict(td, Mixed), ids)
    assert_rows(Mixed.from_tensordict(td), ids)
    assert from_tensordict(td).batch_size == batch


def test_tensordict_sees_what_each_kind_of_field_means():
    td = to_tensordict(mixed(ids_of(3), names=["time"], device="cpu"))
    assert (td.names, td.device, td["crowd"].batch_size) == (["time"], torch.device("cpu"), (3, 3))
    assert td["tokens"].unbind()[2].tolist() == [20, 21]
    part = td.exclude("tokens", "turned")[1:]
    assert (list(part["note"]), part["tag"]) == (["row 1", "row 2"], "shared")
    assert part["table"].tolist() == [0, 1, 2]
    back = from_tensordict(td)
    assert (back.names, back["crowd"].names, back.device) == (["time"], ["time", None], td.device)
    assert type(back) is typedtd.TensorDict
    assert back[1:]["table"].tolist() == [0, 1, 2]


def test_nothing_is_copied_and_gradients_flow():
    record = mixed(ids_of(3))
    record.wide.requires_grad_()
    record.table.requires_grad_()
    back = from_tensordict(to_tensordict(record), Mixed)
    assert back.inner.x is record.inner.x
    assert back.table.data_ptr() == record.table.data_ptr()
    assert back.turned.values().data_ptr() == record.turned.values().data_ptr()
    (back.wide.sum() + back.table.sum()).backward()
    assert record.wide.grad.eq(1).all()
    # On torch 2.16, tensordict's own unbatched tensors cut gradients.
    if not hasattr(peer.UnbatchedTensor, "__tensor_flatten__"):
        assert record.table.grad.eq(1).all()


def test_rows_that_are_containers_stay_rows():
    class Listed(TypedTensorDict):
        words: NonTensor[list[int]]
        info: NonTensor[dict[str, int]]

    words, info = [[[1], [2]], [[3], [4]]], [[{"a": 1}, {"a": 2}], [{}, {"b": 3}]]
    td = to_tensordict(Listed(words=words, info=info, batch_size=[2, 2]))
    assert td[1, 0]["words"] == [3]
    back = from_tensordict(td, Listed)
    assert (back.words.tolist(), back.info.tolist()) == (words, info)


def test_lazy_stacks_stay_lazy():
    members = [peer.TensorDict(x=torch.zeros(2, n), batch_size=[2]) for n in (1, 3)]
    stack = peer.LazyStackedTensorDict(*members, stack_dim=1, stack_dim_name="agent")
    ours = from_tensordict(peer.TensorDict(agents=stack, batch_size=[2]))["agents"]
    assert (ours.stack_dim, ours.names) == (1, [None, "agent"])
    back = to_tensordict(ours)
    assert (back.stack_dim, back.names) == (1, [None, "agent"])
    assert back.tensordicts[1]["x"] is members[1]["x"]


@pytest.mark.parametrize("join", [torch.stack, peer.lazy_stack])
def test_tensorclasses(join):
    class Point(peer.TensorClass):
        x: Tensor

    @peer.tensorclass
    class Theirs:
        inner: Point
        note: str
        tag: str
        logp: Tensor | None = None

    rows = [Theirs(inner=Point(x=torch.zeros(2)), note=note, tag="t") for note in "ab"]
    ours = from_tensordict(join(rows), Sample)
    assert (ours.note.tolist(), ours.tag, ours.logp) == (["a", "b"], "t", None)
    assert from_tensordict(rows[0])["inner", "x"] is rows[0].inner.x
    Inner.from_tensordict(rows[0].inner).x = torch.ones(2)
    assert rows[0].inner.x.tolist() == [1, 1]


def test_the_function_leaves_its_source_alone():
    td = theirs().lock_()
    ours = from_tensordict(td, Sample)
    ours.inner.x = torch.ones(3, 2)
    assert ours.weight.tolist() == [1, 1, 1]
    assert ours["extra"] is td["extra"]
    assert "weight" not in td
    assert not td["inner", "x"].any()


def test_the_method_gives_a_live_view():
    td = theirs()
    view = Sample.from_tensordict(td)
    assert td["weight"].tolist() == [1, 1, 1]
    view.inner.x, view.logp, view.tag = torch.ones(3, 2), torch.zeros(3), "u"
    assert td["inner", "x"] is view.inner.x
    assert td["tag"] == "u"
    view.logp = None
    assert "logp" not in td
    view[0] = view[2].replace(weight=torch.tensor(5.0))
    assert (list(td["note"]), td["weight"].tolist()) == (["c", "b", "c"], [5, 1, 1])
    td["weight"] = torch.zeros(3)
    assert view[1:].weight.tolist() == [0, 0]
    with refused("weight: expected float32", unchanged=view):
        view.update({"tag": "v", "weight": torch.zeros(3).long()})
    td.lock_()
    with refused("locked", unchanged=view, error=LockedError):
        view.weight = torch.ones(3)
    with refused("locked", unchanged=view, error=LockedError):
        view[1] = view[0]
    td.unlock_()["weight"] = torch.zeros(3, 1)
    with refused("weight: expected shape [3]"):
        view.validate()


def test_a_view_writes_through_a_container_that_gives_copies(tmp_path):
    td = peer.TensorDict(x=torch.zeros(3, 2), batch_size=[3]).to_h5(tmp_path / "a.h5")
    Inner.from_tensordict(td)[1] = Inner(x=torch.ones(2))
    assert td["x"].sum(1).tolist() == [0, 2, 0]


def test_refusals():
    td = theirs().update({"tag": peer.NonTensorStack(*"ttu"), "inner": {"x": torch.zeros(3)}})
    with refused("inner.x: expected shape [3, 2]", "tag: expected one str for the whole batch"):
        Sample.from_tensordict(td)
    assert "weight" not in td
    with refused("tokens: expected one batch dimension", "turned: ", "flatten()"):
        to_tensordict(mixed(ids_of(2, 2)))
    runs = typedtd.lazy_stack([Inner.zeros([1]), Inner.zeros([2])]).densify(layout=torch.jagged)
    with refused("a batch without a ragged dimension"):
        to_tensordict(runs)
    with refused("tensordict's containers", error=TypeError):
        from_tensordict({"x": torch.zeros(2)})
    with refused("into is a TypedTensorDict class", error=TypeError):
        from_tensordict(theirs(), dict)
    with refused("a typedtd record", error=TypeError):
        to_tensordict(theirs())


def test_without_tensordict(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensordict", None)
    with refused("pip install tensordict", error=ImportError):
        to_tensordict(mixed(ids_of(2)))
    with refused("from_dict()", error=TypeError):
        Inner.from_tensordict({})


def test_importing_needs_no_extra():
    code = "import sys, typedtd.interop, typedtd.rl._spaces; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tensordict", "torchrl", "gymnasium"} & set(loaded)


def test_a_slice_of_a_live_view_loses_no_per_row_value():
    class Noted(TypedTensorDict):
        x: Annotated[Tensor, torch.float32, ""]
        note: NonTensor[str]

    peer = to_tensordict(Noted(x=torch.zeros(2), note=["a", "b"]))
    view, row = Noted.from_tensordict(peer), Noted(x=torch.ones(()), note="c")
    with refused("note", "slice", unchanged=view):
        view[:2][0] = row
    own = from_tensordict(peer, Noted)
    own[:2][1] = view[0] = row
    assert (view.note.tolist(), own.note.tolist()) == (["c", "b"], ["a", "c"])
