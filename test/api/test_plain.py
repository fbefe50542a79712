"""TensorDict, beside the real tensordict where the two should agree."""

import gc
import operator
import pickle
import weakref
from collections.abc import Mapping

import numpy as np
import pytest
import tensordict
import torch
from support import ids_of, listed, mixed, refused

from typedtd import LockedError, MetaData, Rows, TensorDict, TensorDictBase

pytestmark = pytest.mark.usefixtures("either_path")


def make(cls=TensorDict):
    a = torch.arange(12.0).view(3, 4)
    entries = {"a": a + 1, "n": {"b": a[..., None].repeat(1, 1, 2) + 2}, ("n", "m", "c"): a + 3}
    return cls(entries, batch_size=[3, 4], names=["x", "y"])


ONES = torch.ones(3, 4)
PROGRAMS = {
    "get": lambda td: [td.get(("n", ("m", "c"))), td.get("z"), td.get(("n", "z"), 5)],
    "in": lambda td: ["a" in td, ("n", "b") in td, ("a", "b") in td, "b" in td],
    "keys": lambda td: [
        list(td.keys(*flags)) for flags in [(), (True,), (True, True), (False, True)]
    ],
    "items": lambda td: dict(td.items(True, True)),
    "values": lambda td: list(td.values(True, True, sort=True)),
    "set": lambda td: td.set(("p", "q"), ONES),
    "set in place": lambda td: [td["a"], td.set("a", ONES, inplace=True)],
    "set_ casts": lambda td: td.set_("a", ONES.double()),
    "update": lambda td: td.update({"n": {"d": ONES}, ("n", "m", "c"): ONES}, e=ONES),
    "update some": lambda td: td.update(td * 2, keys_to_update=[("n", "b")]),
    "update in place": lambda td: [
        td["n", "b"],
        td.update({"n": {"b": td["n", "b"] * 0, "d": ONES}}, inplace=True),
    ],
    "update_": lambda td: [td["a"], td.update_(td * 2)],
    "replace": lambda td: [td.replace({"n": {"b": ONES}}, a=ONES), td],
    "select": lambda td: td.select("a", ("n", "m")),
    "select loosely": lambda td: td.select("a", "z", strict=False),
    "select in place": lambda td: [td.select(("n", "b"), inplace=True), td],
    "exclude": lambda td: [td.exclude(("n", "m", "c"), "z"), td],
    "pop": lambda td: [td.pop(("n", "b")), td.pop("z", 7), td],
    "sizes": lambda td: [len(td), len(td[0, 0]), td.numel(), td.ndim, td.size(-1), tuple(td.shape)],
    "names": lambda td: [
        r.names
        for r in (td[0], td[None], td[[0, 1]], td["n"], torch.stack([td, td]), td.unbind(1)[0])
    ],
    "row": lambda td: [td.__setitem__(0, td[1]), td],
    "row with a new key": lambda td: [td.__setitem__(1, {"z": torch.ones(4)}), td],
    "number": lambda td: [td.__setitem__((0, slice(1, 3)), 9), td],
    "arithmetic": lambda td: [
        2 - td,
        td / td,
        td**2,
        -td,
        td.add(td, alpha=2),
        td * ONES,
        td + ONES[0],
    ],
    "in place": lambda td: td.add_(td).mul_(3).sub_(1).div_(2).pow_(2),
    "comparison": lambda td: [td > 5, (td == td).all(), (td != td).any()],
    "apply": lambda td: td.apply(lambda x, y: x - 2 * y, td + 1),
    "cast": lambda td: td.to(torch.int32),
    "batch size": lambda td: [
        setattr(td, "batch_size", [3]),
        td,
        tuple(td["n"].batch_size),
        td.names,
    ],
    "auto batch size": lambda td: type(td).from_dict(td.to_dict(), auto_batch_size=True),
}


def outcome(value):
    if isinstance(value, (TensorDictBase, tensordict.TensorDictBase)):
        return tuple(value.batch_size), listed(value.to_dict())
    return [outcome(item) for item in value] if isinstance(value, list) else listed(value)


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_same_as_tensordict(program):
    assert outcome(program(make())) == outcome(program(make(tensordict.TensorDict)))


@pytest.mark.parametrize("name", ["floordiv", "mod", "and_", "or_", "xor", "pow", "le", "ge", "lt"])
def test_operators_follow_torch(name):
    op, x = getattr(operator, name), torch.tensor([1, 2, 7])
    td = TensorDict(a=x.clone(), batch_size=[3])
    assert torch.equal(op(td, 3)["a"], op(x, 3))
    assert torch.equal(op(np.int64(3), td)["a"], op(3, x))
    assert torch.equal(op(x + 1, td)["a"], op(x + 1, x))
    if in_place := getattr(operator, f"i{name.rstrip('_')}", None):
        assert torch.equal(in_place(td, 3)["a"], op(x, 3))


def test_arithmetic_mistakes():
    td = make()
    with refused("n: ", "only in the first"):
        td + td.select("a")
    with refused("broadcasts to [3, 4]"):
        td + torch.ones(3)
    with refused("a: ", "bool"):
        (td > 0) - (td > 0)


def test_a_tensor_operand_goes_row_by_row_through_ragged_fields():
    record = mixed(ids_of(4)).select("tokens", "crowd")
    result = record * torch.tensor([1, 1, 0, 2])
    assert [row.tolist() for row in result["tokens"].unbind()] == [[], [10], [0, 0], [60, 62, 64]]
    assert result["crowd", "x"][2].sum() == 0


def test_equality_sees_every_field():
    record = mixed(ids_of(2))
    assert (record == record.replace(note=["row 0", "x"]))["note"].tolist() == [True, False]
    assert not (record == record.replace(tag="other")).all()


def test_values_without_a_schema():
    td = TensorDict(n=[1, 2], array=np.ones((2, 3)), text="same", each=["a", "b"], batch_size=[2])
    td["stop"] = MetaData(["a", "b"])
    td["kept"] = Rows([1, 2])
    assert listed(td[1].to_dict()) == listed(
        {
            "n": torch.tensor(2),
            "array": torch.ones(3).double(),
            "text": "same",
            "each": "b",
            "stop": ["a", "b"],
            "kept": 2,
        }
    )
    other = td.replace(text="other")
    assert torch.cat([td, td])["text"] == "same"
    assert torch.stack([td, other], 1)["text"] == [["same", "other"]] * 2
    td[0] = other[0]
    assert td["text"] == ["other", "same"]
    with refused("bad: ", "MetaData", unchanged=td):
        td["bad"] = ["a", "b", "c"]


def test_a_row_write_adds_keys_of_every_kind():
    td = TensorDict(batch_size=[3])
    td[1] = mixed(torch.tensor(6))
    assert (td["id"].tolist(), td["note"], td["tag"]) == (
        [0, 6, 0],
        [None, "row 6", None],
        "shared",
    )
    assert [len(row) for row in td["tokens"].unbind()] == [0, 2, 0]
    assert td["crowd"].batch_size == (3, 3)


def test_mistakes():
    td = make()
    with refused("p: ", "n.q: ", "starts with [3, 4]", unchanged=td):
        td.update({"a": ONES, "p": torch.ones(4), "n": {"q": 1}})
    with refused("a nested record", unchanged=td):
        td["a", "b"] = ONES
    with refused("copy()", unchanged=td):
        td["n", "loop"] = td["n"]
    with refused("starts with [3, 5]", unchanged=td):
        td.batch_size = [3, 5]
    with refused("distinct"):
        td.names = ["x", "x"]
    with refused("int64", "float32"):
        td.to(torch.int64).set_("a", ONES / 2)
    with refused("Did you mean 'a'", error=KeyError):
        td.update_(A=ONES)
    with pytest.raises(TypeError, match="a key is a string"):
        TensorDict({1: ONES})
    with pytest.raises(RuntimeError, match="cannot reshape"):
        td.reshape(5, -1)
    with pytest.raises(IndexError, match="out of range"):
        torch.cat([td, td], 2)


def test_protocol():
    td = make()
    assert isinstance(td, Mapping)
    assert dict(**td).keys() == {"a", "n"}
    with pytest.raises(RuntimeError, match="neither true nor false"):
        bool(td)
    with pytest.raises(TypeError, match="no rows"):
        iter(td[0, 0])


def test_device():
    td = make().to("meta")
    td["n", "late"] = ONES
    td["ragged"] = mixed(ids_of(3, 4)).select("tokens")
    assert (
        td.device
        == td["n"].device
        == td["ragged"].device
        == td["n"][0].device
        == torch.device("meta")
    )
    assert td["n", "late"].is_meta
    assert make().device is None


def test_locking():
    td = make().lock_()
    for change in (lambda: td.set("z", ONES), lambda: td["n"].pop("b"), td["n"].unlock_):
        with refused("locked", unchanged=td, error=LockedError):
            change()
    td[0] = td.set_("a", ONES)[1]
    assert not td.clone().is_locked
    with td.unlock_():
        td["n", "z"] = ONES
        with td.lock_():
            assert td["n", "m"].is_locked
        assert not td["n", "m"].is_locked
    assert pickle.loads(pickle.dumps(td))["n"].is_locked
    assert not td.unlock_()["n"].is_locked


def test_pickling_a_row_sends_only_the_row():
    batch = TensorDict(
        a=torch.zeros(1000, 1000), note=["x" * 100 + str(n) for n in range(1000)], batch_size=1000
    )
    assert len(pickle.dumps(batch[5])) < 5500


def test_records_are_freed_without_the_cycle_collector(build):
    gc.disable()
    try:
        record = build(ids_of(3)).lock_()
        record[0] = record[torch.tensor([True, False, False])][0]
        reference = weakref.ref(record)
        del record
        assert reference() is None
    finally:
        gc.enable()


def test_repr():
    assert repr(mixed(ids_of(2), names=["time"]).exclude("wide", "crowd", "tokens")) == (
        "TensorDict(\n"
        "    id: int64 [2],\n"
        "    inner: Inner(\n"
        "        x: float32 [2, 2],\n"
        "        batch_size=[2], names=['time'],\n"
        "    ),\n"
        "    turned: ragged float32 [2, 2, ~],\n"
        "    note: str per row [2],\n"
        "    tag: metadata 'shared',\n"
        "    table: unbatched float32 [3],\n"
        "    batch_size=[2], names=['time'],\n"
        ")"
    )


def pair():
    return TensorDict(a=torch.tensor([1.0, 2.0]), n={"b": torch.tensor([10.0, 20.0])}, batch_size=2)


@pytest.mark.parametrize(
    ("write", "a", "b"),
    [
        (lambda td: td.sub_(td["a"]), [0, 0], [9, 18]),
        (lambda td: td.div_(td["a"][1]), [0.5, 1], [5, 10]),
        (lambda td: td.update_({"a": td["n", "b"], ("n", "b"): td["a"]}), [10, 20], [1, 2]),
        (lambda td: td.set(("n", "b"), td["a"]).add_(1), [2, 3], [2, 3]),
    ],
)
def test_a_write_reads_the_values_from_before_it(write, a, b):
    td = write(pair())
    assert (td["a"].tolist(), td["n", "b"].tolist()) == (a, b)


def test_a_division_by_zero_changes_nothing():
    td = pair().set("count", torch.arange(2))
    with refused("count: ", unchanged=td):
        td %= 0


def test_rows_of_unsigned_integers_can_be_written():
    td = TensorDict(ids=torch.zeros(3, dtype=torch.uint16), batch_size=3)
    td[torch.tensor([0, 2])] = 65535
    assert td["ids"].tolist() == [65535, 0, 65535]


def test_an_object_is_not_lost_in_a_view():
    td = pair().set("text", "x")
    with refused(".at[index]", unchanged=td):
        td[0].update_(a=9.0, text="y")
    copy = td[[0, 1]]
    copy[0] = {"text": "in a copy"}
    td.at[0].update_(text="y")
    assert td["text"] == ["y", "x"]


def test_augmented_assignment_works_when_locked():
    td = pair().lock_()
    td["a"] += 1
    assert td["a"].tolist() == [2, 3]


def test_loose_arguments():
    assert pair().reshape(torch.tensor(2), -1).batch_size == torch.Size([2, 1])
    assert len(pair().split(np.int64(1))) == 2
    with refused("('n', 'b')", error=KeyError):
        pair()["n.b"]
