"""Moving entries between keys, and records to and from other containers."""

import collections
import dataclasses
import io
import os
import pickle
import sys
import types

import numpy as np
import pytest
import torch
from children import doubled
from support import Inner, Mixed, assert_rows, ids_of, listed, mixed, plain, refused

import typedtd
from typedtd import (
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    UnbatchedTensor,
    is_non_tensor,
)
from typedtd._storage.views import Arriving


def values(record):
    return record.to_dict(convert_tensors=True)


def test_flatten_keys_and_back(build):
    ids = ids_of(2, 3)
    flat = build(ids).flatten_keys("/")
    assert not isinstance(flat, Mixed)
    assert {"inner/x", "crowd/x", "note", "tag"} <= flat.keys()
    back = flat.unflatten_keys("/")
    assert listed(back.to_dict()) == listed(mixed(ids).to_dict())


@pytest.mark.parametrize("order", [1, -1])
def test_key_collisions(order):
    record = TensorDict(dict([("a.b", 1), ("a", {"b": 2})][::order]))
    for method in (record.flatten_keys, record.unflatten_keys):
        with refused("a", error=KeyError, unchanged=record):
            method(inplace=True)
    for keys in (["a", "a.b"], ["a.b", "a.b.c"]):
        with refused("a", error=KeyError):
            TensorDict.fromkeys(keys[::order]).unflatten_keys()


def test_flatten_keys_in_place():
    record = TensorDict({"a": {"b": 1}, "c": 2})
    assert values(record.flatten_keys(inplace=True)) == values(record) == {"a.b": 1, "c": 2}
    assert values(record.unflatten_keys(inplace=True)) == {"a": {"b": 1}, "c": 2}
    typed = mixed(ids_of(2))
    with refused("inner:", unchanged=typed):
        typed.flatten_keys(inplace=True)


def test_renaming_keys():
    record = TensorDict(a=1, b=2, n={"c": 3})
    assert values(record.rename_keys({"a": "b", "b": "a"})) == {"a": 2, "b": 1, "n": {"c": 3}}
    with refused("would overwrite b", error=KeyError, unchanged=record):
        record.rename_key_("a", "b", safe=True)
    record.rename_key_("a", ("a", "x")).rename_key_(("n", "c"), "b").rename_key_("b", "b")
    assert values(record) == {"a": {"x": 1}, "b": 3, "n": {}}
    assert values(record.rename_key_(("a", "x"), "a")) == {"a": 1, "b": 3, "n": {}}
    typed = Inner(x=torch.ones(2))
    with refused("x: expected a tensor", "y: expected a field", unchanged=typed):
        typed.rename_key_("x", "y")


def test_splitting_keys(build):
    record = build(ids_of(2))
    first, second, rest = record.split_keys(["id", ("inner", "x")], ["note"])
    assert set(first.keys(True)) == {"id", "inner", ("inner", "x")}
    assert second["note"] == ["row 0", "row 1"]
    assert set(rest.keys()) == set(record.keys()) - {"id", "inner", "note"}
    assert_rows(first.union(second, rest), ids_of(2))


def test_small_methods():
    record = TensorDict(a=[1, 2], n={"b": [3, 4], "e": {}}, s="text", batch_size=[2])
    assert values(record.clone().separates(("n", "b"))) == {"n": {"b": [3, 4]}}
    assert (record.depth, record.dtype, record.param_count(), record.bytes()) == (
        1,
        torch.int64,
        4,
        32,
    )
    assert record.setdefault("a", 0) is record["a"]
    assert record.setdefault("z", [5, 6]).tolist() == [5, 6]
    assert record.popitem()[0] == "z"
    assert list(record.keys(True, sort=True)) == ["a", "n", ("n", "b"), ("n", "e"), "s"]
    assert list(record.keys(True, True, typedtd.is_leaf_nontensor)) == ["a", ("n", "b"), "s"]
    assert set(record.filter_non_tensor_data().filter_empty_().keys(True)) == {"a", "n", ("n", "b")}
    assert record.get_at(("n", "b"), 1) == 4
    assert record.set_at_("a", 7, 0).update_at_({"n": {"b": 8}}, 1)["n", "b"].tolist() == [3, 8]
    assert record.cat_from_tensordict().tolist() == [7, 2, 3, 8]
    assert record.stack_tensors("a", ("n", "b"), out_key="c", dim=1)["c"].tolist() == [
        [7, 3],
        [2, 8],
    ]
    assert set(record.empty(recurse=True).keys(True)) == {"n", ("n", "e")}
    assert record.empty(recurse=True).is_empty()
    assert not record.clear().keys()
    assert typedtd.unravel_key(("a", (("b",), "c"))) == ("a", "b", "c")
    assert typedtd.unravel_key_list([("a",)]) == ["a"]


def test_batch_size_from_tensors():
    record = TensorDict(a=torch.ones(2, 3), n={"b": torch.ones(2, 3, 4)}).auto_batch_size_()
    assert (record.batch_size, record["n"].batch_size) == ((2, 3), (2, 3, 4))
    record = plain(a=[1, 2]).update(plain(a=[1, 2, 3]), update_batch_size=True)
    assert record.batch_size == (3,)


def test_names():
    record = mixed(ids_of(2, 3), names=["a", None])
    assert record.rename(a="c").crowd.names == ["c", None, None]
    assert record.rename(None).names == [None, None]
    assert record.refine_names(..., "b").inner.names == ["a", "b"]
    with refused("names that refine"):
        record.refine_names("z", ...)
    with refused("one of the names"):
        record.rename_(z="a")


def test_union_refuses_conflicts():
    record = mixed(ids_of(2))
    other = record.to_tensordict()
    other["extra"] = torch.tensor([0.0, torch.nan])
    assert "extra" in record.union(other, other.clone())
    other.update({"id": other["id"] + 1, ("inner", "x"): other["inner", "x"].double()})
    other["note"] = ["row 0", "another"]
    with refused("3 problems", "id:", "inner.x:", "note:"):
        record.union(other)
    with refused("batch size [2]"):
        record.union(record[:1])
    merged = typedtd.merge_tensordicts(TensorDict(a=1), TensorDict(a=2, n={"b": 3}))
    assert values(merged) == {"a": 1, "n": {"b": 3}}
    summed = typedtd.merge_tensordicts(TensorDict(a=1), TensorDict(a=2), callback_exist=torch.add)
    assert summed["a"] == 3


def test_apply_options(build):
    ids, seen = ids_of(2), []
    record = build(ids)
    assert_rows(record.named_apply(lambda key, t: seen.append(key) or t, nested_keys=True), ids)
    assert {"id", ("inner", "x"), "tokens", "table"} <= set(seen)
    loose = record.select("id", "inner").to_tensordict()
    assert set(loose.named_apply(lambda key, t: t if key == "id" else None).keys()) == {"id"}
    summed = loose.apply(lambda a, b: a + b, loose.select("id"), default=10)
    assert values(summed) == {"id": [0, 2], "inner": {"x": [[10, 10], [11, 9]]}}
    assert loose.apply(lambda t: t, names=["n"], device="meta")["inner"].names == ["n"]
    assert loose.apply(lambda value: value * 0, call_on_nested=True)["inner", "x"].sum() == 0


@pytest.mark.parametrize("options", [{"num_workers": 0, "chunksize": 0}, {"num_workers": 2}])
def test_map(options):
    record = TensorDict(a=ids_of(2, 5), s=[list("abcde")] * 2, batch_size=[2, 5])
    result = record.map(doubled, -1, **options)
    assert (result["a"] == record["a"] * 2).all()
    assert result["s"] == record["s"]
    assert (result["process"] == os.getpid()).all() == (options["num_workers"] == 0)
    chunks = list(record.map_iter(doubled, 1, 0, shuffle=True, chunksize=2))
    assert sorted(torch.cat(chunks, 1)["a"][0].tolist()) == [0, 2, 4, 6, 8]


def unreachable(chunk):
    return chunk


def test_map_says_when_a_worker_cannot_import_the_function(monkeypatch):
    module = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", module)
    monkeypatch.setattr(unreachable, "__module__", "notebook")
    module.unreachable = unreachable
    with refused("cannot import the function", error=RuntimeError):
        plain(a=ids_of(2)).map(unreachable, num_workers=1, mp_start_method="spawn")


def test_tolist(build):
    record = build(ids_of(1, 2))
    [[_, row]] = record.tolist(convert_tensors=True)
    assert (row["id"], row["tokens"], row["note"], row["tag"]) == (1, [10], "row 1", "shared")
    assert row["crowd"] == {"x": [[1, 2], [3, 4], [5, 6]]}
    [[_, row]] = record.tolist(convert_tensors=True, tolist_first=True)
    assert row["crowd"] == [{"x": [1, 2]}, {"x": [3, 4]}, {"x": [5, 6]}]
    assert_rows(record.tolist(convert_nodes=False)[0][1], torch.tensor(1))
    assert record.numpy()["tokens"][0][1].tolist() == [10]


@dataclasses.dataclass
class Point:
    x: torch.Tensor


@dataclasses.dataclass
class Labelled:
    point: Point
    label: str


def test_dataclasses_and_tuples():
    given = Labelled(Point(torch.ones(3, 2)), "a")
    record = TensorDict.from_dataclass(given, auto_batch_size=True, batch_dims=1)
    assert (record.batch_size, record["point", "x"] is given.point.x) == ((3,), True)
    assert record.to_namedtuple().point.x is given.point.x
    assert values(typedtd.from_namedtuple(record.to_namedtuple())) == values(record)
    assert Inner.from_dataclass(given.point).batch_size == (3,)
    back = typedtd.from_dataclass(given).to_instance()
    assert (type(back), type(back.point), back.label) == (Labelled, Point, "a")
    assert back.point.x is given.point.x
    assert values(typedtd.from_tuple((1, {"a": 2}))) == {"0": 1, "1": {"a": 2}}
    assert values(typedtd.from_any([{"a": 1}, {"a": 2}])) == {"a": [1, 2]}
    assert TensorDict.from_list([[{"a": 1, "s": "p"}], [{"a": 2, "s": "q"}]])["s"] == [["p"], ["q"]]
    assert typedtd.from_any(3) == 3
    with pytest.raises(TypeError, match="a dataclass instance"):
        TensorDict.from_dataclass(3)


def test_pytrees():
    pair = collections.namedtuple("pair", "left right")
    tree = {"a": [ids_of(3), pair(ids_of(3, 2), "text")], 1: (ids_of(3),), "empty": []}
    record = typedtd.from_pytree(tree, batch_size=[3])
    assert record["a", "1", "left"] is tree["a"][1].left
    back = torch.cat([record[1:], record[:1]]).to_pytree()
    assert (back["a"][1].right, back[1][0].tolist(), back["empty"]) == ("text", [1, 2, 0], [])


def test_struct_arrays(build):
    record = build(ids_of(2, 3))
    with refused("tokens: expected rows of one shape", "table:"):
        record.to_struct_array()
    regular = record.exclude("tokens", "turned", "table").contiguous()
    regular["long"] = [["é" * 300, "", "zero\0"]] * 2
    array = regular.to_struct_array()
    assert (array.shape, array["note"].dtype, array[1, 2]["tag"]) == (
        (2, 3),
        np.dtype("U5"),
        "shared",
    )
    back = typedtd.from_struct_array(array)
    assert back.batch_size == (2, 3)
    assert listed(back.exclude("tag").to_dict()) == listed(regular.exclude("tag").to_dict())


@pytest.mark.parametrize("flatten", [True, False])
def test_state_dicts(build, flatten):
    ids, buffer = ids_of(3), io.BytesIO()
    state = build(ids + 4).state_dict(flatten=flatten)
    assert ("inner.x" in state) is flatten
    assert "note" not in state
    record = build(ids)
    assert_rows(record.load_state_dict(state), ids + 4)
    torch.save(build(ids).exclude("tokens", "turned", "table").state_dict(flatten=flatten), buffer)
    record.load_state_dict(torch.load(io.BytesIO(buffer.getvalue())), strict=False)
    assert (record["id"].tolist(), record["note"][0]) == ([0, 1, 2], "row 0")


def test_a_refused_state_dict_changes_nothing():
    record, state = mixed(ids_of(3)), mixed(ids_of(3) + 4).state_dict()
    with refused("crowd.x: expected float32, found float64", unchanged=record):
        record.load_state_dict({**state, "crowd.x": state["crowd.x"].double()}, strict=False)
    state["idd"], state["wide"] = state.pop("id"), state["wide"][:1]
    with refused("id: expected int64", "Did you mean 'id'?", "wide:", unchanged=record):
        record.load_state_dict(state)
    loose = plain(a=[1, 2])
    loose.load_state_dict({"a": (tensor := torch.ones(2, 5))}, assign=True)
    assert loose["a"] is tensor


def test_lists_become_stacks():
    record = TensorDict(batch_size=[2])
    record["rows"] = [TensorDict(a=1), TensorDict(a=2)]
    record["uneven"] = [TensorDict(a=[1]), TensorDict(a=[2, 3])]
    assert record["rows", "a"].tolist() == [1, 2]
    assert record[1]["uneven", "a"].tolist() == [2, 3]
    record["rows"][:] = [TensorDict(a=3), TensorDict(a=4)]
    assert record["rows", "a"].tolist() == [3, 4]
    for batch in ([], [0]):
        assert TensorDict(batch_size=batch).set("a", [])["a"].shape == (0,)
    with refused("a list of 0"):
        record["a"] = []


def test_values_that_are_not_tensors():
    record = TensorDict(
        one=NonTensorData([1, 2]), each=NonTensorStack(1, "b"), meta=MetaData(3), batch_size=[2]
    )
    assert (record["one"], record[1]["each"], record["meta"]) == ([1, 2], "b", 3)
    assert type(record[1]["each"]) is str
    assert (record.get("one").data, record.get("one").tolist()) == ([1, 2], [[1, 2]] * 2)
    assert isinstance(record[:1].get("each"), NonTensorStack)
    assert all(map(is_non_tensor, record.values()))
    assert not is_non_tensor(torch.ones(1))
    assert TensorDict(dict(record.items()), [2]).to_dict() == record.to_dict()
    assert record.set_non_tensor("n", 4).get_non_tensor("n") == 4
    assert [key for key, _ in record.non_tensor_items()] == ["one", "each", "meta", "n"]
    assert torch.stack([NonTensorData("a"), NonTensorData("b")]).tolist() == ["a", "b"]
    assert NonTensorStack.from_list([["a"], ["b"]]).batch_size == (2, 1)
    assert pickle.loads(pickle.dumps(record.get("one"))).batch_size == (2,)


def test_unbatched_tensors(tmp_path):
    table = UnbatchedTensor(torch.arange(2.0))
    assert isinstance(table, torch.Tensor)
    assert type(table * 2 + table.sum()) is UnbatchedTensor
    assert type(table * torch.ones(2)) is torch.Tensor
    record = TensorDict(a=torch.ones(2), table=table, batch_size=[2])
    record["twice"] = record["table"] * 2
    record.save(tmp_path / "r")
    for same in (record, typedtd.load(tmp_path / "r"), pickle.loads(pickle.dumps(record))):
        row = torch.stack([same, same])[0, 1]
        assert (type(row["twice"]), row["twice"].tolist()) == (UnbatchedTensor, [0, 2])
    assert torch.vmap(lambda row: row["a"] * row["table"])(record).tolist() == [[0, 1]] * 2
    assert (
        type(mixed(ids_of(2)).replace(table=UnbatchedTensor(torch.ones(3))).table) is torch.Tensor
    )
    with refused("x: expected a tensor of float32, found an UnbatchedTensor"):
        Inner(x=table)


def test_casts():
    record = TensorDict(a=[1.5], n={"b": [2]})
    assert record.half().dtype is torch.float16
    assert record.int().dtype is record.type(torch.int32).dtype is torch.int32
    assert record.double(cast_filter=typedtd.is_floating)["n", "b"].dtype is torch.int64
    assert record.to(torch.uint8, cast_filter=lambda path, _: path == ("n", "b")).dtype is None
    assert record.select("a").view(torch.int32)["a"] == 0x3FC00000
    typed = mixed(ids_of(2)).bfloat16()
    assert (typed.wide.dtype, typed.id.dtype) == (torch.bfloat16, torch.int64)
    with refused("id: expected a tensor of int64"):
        typed.float(cast_filter=typedtd.is_integer)


@pytest.mark.parametrize("locked", [False, True])
def test_to_as_a_context_manager(locked):
    tensor = torch.ones(2)
    record = TensorDict(a=tensor, n={"b": [1, 2]}, batch_size=[2], lock=locked)
    with record.to(torch.float64) as wide:
        wide *= 3
        if not locked:
            wide["new"] = wide["a"]
    assert values(record.exclude("new")) == {"a": [3, 3], "n": {"b": [3, 6]}}
    assert (record["a"].dtype, record["n", "b"].dtype) == (torch.float32, torch.int64)
    assert (record["a"] is tensor, "new" in record, record.is_locked) == (
        locked,
        not locked,
        locked,
    )


def test_to_the_same_device_as_a_context_manager():
    record = TensorDict(a=1, device="cpu").lock_()
    with record.to("cpu") as same:
        assert same is record
    assert record.is_locked
    assert record.is_cpu
    assert not record.clear_device_().is_cpu
    assert record.auto_device_().is_cpu


def test_a_copy_to_the_host_is_waited_for_once_before_any_read():
    class Copy:
        """An event whose copy lands only when it is waited for. test_cuda.py has real ones."""

        def synchronize(self):
            landed.append(target.add_(1))

    for read in (
        lambda r: r["n", "a"],
        lambda r: r.clone()["n", "a"],
        lambda r: r.to_dict()["n"]["a"],
    ):
        landed, target = [], torch.zeros(2)
        record = TensorDict(n={"a": target}, batch_size=[2])
        Arriving.hold(record, [Copy()])
        assert (list(record.keys()), record.batch_size, landed) == (["n"], (2,), [])
        assert read(record).tolist() == read(record).tolist() == [1, 1]


def test_pack():
    record = mixed(ids_of(2, 3)).select("wide", "crowd", "tag")
    packed, layout = record.pack()
    assert packed.shape == (2, 3, 12)
    typedtd.assert_close(layout.unpack(packed[0]), record[0])
    assert type(layout.unpack(packed)["crowd"]) is Inner
    assert record.select("crowd", "wide").pack(layout=layout)[0].equal(packed)
    with refused("the layout's"):
        record.select("wide").pack(layout=layout)
    with refused("one dtype"):
        mixed(ids_of(2)).select("id", "wide").pack()


def test_a_new_key_below_one_that_is_moved_starts_afresh():
    record = TensorDict({"a": 1, ("o", "n", "x"): 2})
    moved = record.rename_keys({("o", "n"): "k", "a": ("o", "n", "z")})
    assert values(moved) == {"o": {"n": {"z": 1}}, "k": {"x": 2}}
    record.rename_key_(("o", "n", "x"), ("o", "n", "x", "y"))
    record.rename_key_(("o", "n"), ("o", "n", "x"))
    assert values(record["o"]) == {"n": {"x": {"x": {"y": 2}}}}
