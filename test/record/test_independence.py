"""Values do not change behind the user's back: copies share nothing, and views miss nothing."""

import collections
import dataclasses
import gc
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import numpy as np
import pydantic
import pytest
import torch
from support import Mixed, assert_rows, ids_of, mixed, refused
from torch import Tensor
from torch.utils._pytree import tree_map

from typedtd import MetaData, NonTensor, TensorDict, TypedTensorDict, field, lazy_stack

pytestmark = pytest.mark.usefixtures("either_path")


class Logged(TypedTensorDict):
    x: Annotated[Tensor, torch.float32, ""]
    info: NonTensor[dict]
    config: MetaData[dict]


def logged():
    info = [{"seen": [n]} for n in range(2)]
    return Logged(x=torch.zeros(2), info=info, config={"sizes": [1]})


COPIES = {
    "clone": lambda r: r.clone(),
    "repeated, then cloned": lambda r: r.repeat_interleave(2).clone(),
    "repeated": lambda r: r.repeat_interleave(2),
    "expanded, then cloned": lambda r: r[0].expand(3).clone(),
    "mask": lambda r: r[r.x == 0],
    "index tensor": lambda r: r[torch.tensor([0, 0])],
    "cat": lambda r: torch.cat([r[:1], r]),
    "arithmetic": lambda r: r + 1,
    "plain": lambda r: r.to_tensordict(),
    "packed": lambda r: r.consolidate(layout="rows")[torch.tensor([0, 0])].contiguous(),
    "lazy": lambda r: lazy_stack(r.unbind(0)).clone(),
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_a_copy_shares_no_editable_value(copy):
    record = logged()
    other = copy(record)
    other["info"][0]["seen"].append(9)
    other["config"]["sizes"].append(9)
    assert (record == logged()).all()
    assert [9 in info["seen"] for info in other["info"]] == [True] + [False] * (len(other) - 1)


@pytest.mark.parametrize(
    "view", [lambda r: r[:1], lambda r: r.at[[0]], lambda r: lazy_stack(r.unbind(0)), Logged.copy]
)
def test_a_view_shares_its_values(view):
    record = logged()
    view(record).info[0]["new"] = 1
    assert record.info[0]["new"] == 1


@dataclasses.dataclass
class Stats:
    seen: list
    lock: object = None


class Model(pydantic.BaseModel):
    seen: list


LOCK = threading.Lock()
EDITS = {
    "dict": (lambda: {"a": {"b": 0}}, lambda v: v["a"].update(b=1)),
    "array": (lambda: np.zeros(2), lambda v: v.fill(1)),
    "tensor in a tuple": (lambda: ("t", torch.zeros(2)), lambda v: v[1].add_(1)),
    "set": (set, lambda v: v.add(1)),
    "counter": (collections.Counter, lambda v: v.update("a")),
    "dataclass with a lock": (lambda: Stats([], LOCK), lambda v: v.seen.append(1)),
    "model": (lambda: Model(seen=[]), lambda v: v.seen.append(1)),
}


@pytest.mark.parametrize(("make", "edit"), EDITS.values(), ids=EDITS)
def test_a_row_is_written_as_it_was(make, edit):
    class Any(TypedTensorDict):
        value: NonTensor[object]

    rows, value = Any(value=[None] * 2, batch_size=[2]), make()
    rows[0] = Any(value=value, batch_size=[])
    edit(value)
    rows[1] = Any(value=value, batch_size=[])
    assert rows.value[:1] == [make()] and rows.value[1:] == [value] and rows.value[0] is not value


def test_an_object_without_equality_stays_a_reference():
    net, loop = torch.nn.Linear(1, 1), []
    loop.append(loop)
    copy = TensorDict(net=net, info=[{"net": net}, {"loop": loop}], batch_size=[2]).clone()
    assert copy["net"] is net and copy["info"][0]["net"] is net
    assert copy["info"][1]["loop"][0] is copy["info"][1]["loop"] is not loop


def test_rows_that_are_made_up_share_no_value():
    class Noted(TypedTensorDict):
        given: NonTensor[dict]
        default: NonTensor[tuple] = field(default=([],))

    made, td = Noted.zeros([2], given={}), TensorDict(info=Stats([]), batch_size=[3])
    made.given[0]["a"] = 1
    made.default[0][0].append(1)
    td[0] = {"info": Stats([0])}
    td["info"][1].seen.append(1)
    assert (made.given[1], made.default[1], td["info"][2]) == ({}, ([],), Stats([]))


VIEWS = {
    "slice": (lambda b: b[:2], 0),
    "slice of a slice": (lambda b: b[:3][:2].detach(), 0),
    "piece": (lambda b: b.split(2)[0], 0),
    "reshaped": (lambda b: b[:2].view(1, 2), (0, 0)),
    "row": (lambda b: b[0], ...),
}


@pytest.mark.parametrize(("take", "first"), VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("layout", [None, "rows"])
def test_a_view_follows_a_ragged_field_that_is_rebuilt(take, first, layout):
    batch = mixed(torch.tensor([1, 2, 3]))
    batch = batch.consolidate(layout=layout).unlock_() if layout else batch
    view = take(batch)
    batch[2] = mixed(torch.tensor(6))
    batch[2] = mixed(torch.tensor(9))
    view[first] = mixed(torch.tensor(5))
    assert_rows(batch, torch.tensor([5, 2, 9]))
    batch[0] = mixed(torch.tensor(13))
    assert_rows(view[first], torch.tensor(13))


def test_a_view_that_had_to_copy_its_ragged_rows_stays_up_to_date():
    batch = mixed(torch.tensor([1, 2, 3]))
    view = batch[::2]
    batch[0] = mixed(torch.tensor(5))
    assert_rows(view, torch.tensor([5, 3]))
    batch[1] = mixed(torch.tensor(4))
    batch[2] = mixed(torch.tensor(7))
    assert_rows(view, torch.tensor([5, 7]))


def test_what_cannot_follow_a_rebuilt_field_takes_no_half_row():
    batch = mixed(torch.tensor([1, 2, 3]))
    view, shallow = batch[1:], batch.copy()
    batch[2] = mixed(torch.tensor(6))
    for other in (view, shallow, shallow[:2]):
        with refused("tokens", "Take this view", unchanged=batch):
            other[1] = mixed(torch.tensor(10))
    with refused("tokens", "Take this view"):
        view.tokens  # noqa: B018
    td = TensorDict(a=torch.zeros(2), text="x", batch_size=[2])
    view = td[:1]
    td[0] = {"text": "y"}
    with refused("text", "Take this view", unchanged=td):
        view[0] = {"a": 1.0, "text": "x"}


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.uint8, torch.tensor(300)),
        (torch.uint8, torch.tensor(-1, dtype=torch.int8)),
        (torch.int8, torch.tensor(200, dtype=torch.uint8)),
        (torch.int32, np.array(2**31)),
        (torch.int64, torch.tensor(2**63, dtype=torch.uint64)),
        (torch.float16, torch.tensor(70000.0)),
        (torch.float16, torch.tensor(70000)),
        (torch.bfloat16, torch.tensor(50257)),
        (torch.float32, [1e300]),
        (torch.complex64, torch.tensor(1e300, dtype=torch.float64)),
        (torch.float8_e4m3fn, torch.tensor(1000.0)),
    ],
)
def test_a_narrowing_write_that_would_change_a_number_is_refused(dtype, value):
    td = TensorDict(a=torch.zeros(2), x=torch.zeros(2, 1, dtype=dtype), batch_size=[2])
    row = TensorDict(a=1.0, x=value if isinstance(value, list) else value.reshape(1))
    for write in (
        lambda: td.__setitem__(0, {"a": 1.0, "x": value}),
        lambda: td.update_(a=1.0, x=value),
        lambda: td.set_at_("x", value, [1]),
        lambda: td.consolidate(layout="rows").__setitem__(0, {"x": value}),
        *([] if isinstance(value, list) else [lambda: td.__setitem__(0, row)]),
    ):
        with refused("x: expected values that", "can hold", unchanged=td):
            write()


def test_narrowing_writes_that_fit():
    td = TensorDict(px=torch.zeros(2, dtype=torch.uint8), h=torch.zeros(2).half(), batch_size=[2])
    td[:] = {"px": torch.tensor([0, 255]), "h": torch.tensor([torch.inf, 0.1])}
    assert td["px"].tolist() == [0, 255] and td["h"].equal(torch.tensor([torch.inf, 0.1]).half())
    wide = TensorDict(x=torch.zeros(1).double(), batch_size=[1]).update_(x=[0.1])
    assert wide["x"].item() == 0.1
    ragged = TensorDict(t=torch.nested.nested_tensor([td["px"]], layout=torch.jagged), batch_size=1)
    with refused("uint8 can hold", "300", unchanged=ragged):
        ragged[0] = {"t": torch.tensor([1, 300])}


def test_narrowing_writes_under_compile_and_vmap():
    def write(td, value):
        td = td.clone()
        td[0] = {"px": value}
        return td

    td = TensorDict(px=torch.zeros(2, 2, dtype=torch.uint8), batch_size=[2, 2])
    compiled = torch.compile(write, backend="aot_eager", fullgraph=True)
    for fn in (compiled, torch.vmap(write)):
        assert fn(td, torch.tensor([7, 7]))["px"].sum() == 14
        with pytest.raises((RuntimeError, ValueError), match="uint8 can hold"):
            fn(td, torch.tensor([7, 300]))
    assert write(td.to("meta"), torch.tensor([7, 300], device="meta")).is_meta


def test_a_ragged_field_pads_to_its_longest_row():
    def padded(td):
        return torch.nested.to_padded_tensor(td["x"], 0)

    rows = [torch.ones(n) for n in (2, 5, 3)]
    td = TensorDict(x=torch.nested.nested_tensor(rows, layout=torch.jagged), batch_size=[3])
    assert torch.compile(padded, backend="aot_eager", fullgraph=True)(td.clone()).shape == (3, 5)
    for same in (td, td * 2, torch.cat([td[:1], td[1:]]), pickle.loads(pickle.dumps(td))):
        assert padded(same).shape == (3, 5)
    assert padded(td[[0, 2]]).shape == (2, 3)


def test_a_packed_field_that_is_transposed():
    packed = TensorDict(x=torch.zeros(2, 2, 2), batch_size=[2]).consolidate(layout="rows")
    row, x = TensorDict(x=torch.arange(4.0).view(2, 2)), packed["x"]
    packed[0] = row
    x.transpose_(1, 2)
    packed[1] = row
    assert packed.clone()["x"].equal(torch.stack([row["x"].T, row["x"]]))


@pytest.mark.parametrize("move", ["p.id.data = new", "p.id.set_(new)"])
def test_a_packed_field_that_is_pointed_elsewhere(move, tmp_path):
    packed = mixed(ids_of(3)).consolidate(layout="rows")
    exec(move, {"p": packed, "new": torch.tensor([7, 8, 9])})
    packed.validate().save(tmp_path / "p")
    for same in (packed.clone(), packed[:], type(packed).load(tmp_path / "p")):
        assert same.id.tolist() == [7, 8, 9]
    packed[0] = mixed(torch.tensor(4))
    assert packed.id.tolist() == [4, 8, 9]
    packed.id.data = torch.zeros(3)
    for use in (packed.validate, lambda: packed.save(tmp_path / "p")):
        with refused("id: expected int64"):
            use()


@pytest.mark.parametrize(
    "statement",
    [
        'lazy["a"] = two',
        "lazy.update_(a=two)",
        'lazy[:] = {"a": two}',
        "lazy += two",
        "lazy.apply_(torch.add, TensorDict(a=two, batch_size=[2]))",
    ],
)
def test_a_record_that_is_a_member_twice_takes_one_value(statement):
    member = TensorDict(a=torch.zeros(()))
    names = {"lazy": lazy_stack([member, member]), "torch": torch, "TensorDict": TensorDict}
    with refused("members 0 and 1", "clone()", unchanged=member):
        exec(statement, names | {"two": torch.tensor([1.0, 2.0])})
    exec(statement, names | {"two": torch.ones(2)})
    assert member["a"] == 1


@pytest.mark.parametrize(
    "write",
    [
        lambda batch, at, row: batch.__setitem__(at, row),
        lambda batch, at, row: batch.at[at].update_(row),
    ],
)
def test_threads_lose_no_ragged_row(write):
    batch, ids = mixed(torch.zeros(64).long()), ids_of(64) * 2 + 1
    rows = mixed(ids).unbind(0)
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda at: write(batch, at, rows[at]), range(64)))
    finally:
        sys.setswitchinterval(before)
    assert_rows(batch, ids)


@pytest.mark.parametrize(
    "derive",
    [
        lambda b: b.to_padded_tensor(),
        lambda b: b.double(),
        lambda b: b.to_tensordict().to_padded_tensor(mask_key="m").unpad("m", "tokens"),
        lambda b: tree_map(torch.clone, b),
        lambda b: torch.vmap(lambda row: row * 1)(b.select("id", "note")),
    ],
)
def test_a_row_write_to_a_result_never_half_reaches_its_source(derive):
    batch = mixed(torch.tensor([1, 2]))
    result = derive(batch)
    result[0] = result[1].clone()
    assert_rows(batch, torch.tensor([1, 2]))


@pytest.mark.parametrize(
    "copy", [Mixed.copy, Mixed.detach, lambda b: b.select("id", "tokens").copy()]
)
def test_a_shallow_copy_changes_no_length_while_its_source_lives(copy):
    batch = mixed(torch.tensor([1, 2]))
    shallow = copy(batch)
    with refused("tokens", "half a row", "clone()", unchanged=batch):
        shallow[0] = shallow[1].clone()
    del batch
    gc.collect()
    shallow[0] = shallow[1].clone()
    assert shallow["tokens"].values().tolist() == [20, 21] * 2


def test_apply_leaves_no_per_row_value_behind():
    td = TensorDict(x=torch.rand(3, 2), s=["a", "b", "c"], batch_size=[3])
    for apply in (td.apply, td.apply_):
        with refused("Per-row values would stay behind", unchanged=td):
            apply(lambda t: t[[2, 0, 1]])
    assert td.apply(lambda t: t.flip(1) - t[0])["s"] == td["s"]
