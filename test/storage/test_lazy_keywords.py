"""Making, growing and reading lazy stacks as tensordict's users do, with it as the reference."""

import pickle

import pytest
import tensordict
import torch
from support import Inner, refused

import typedtd
from typedtd import LazyStackedTensorDict, LockedError, TensorDict, lazy_stack

pytestmark = pytest.mark.filterwarnings(
    "ignore:The PyTorch API of nested tensors", "ignore:.*TensorDict 0.17"
)


def uneven(m, widths=(1, 2)):
    return m.lazy_stack([m.TensorDict(a=torch.ones(width)) for width in widths])


def rows(m, count, value=0.0):
    return m.TensorDict(a=torch.arange(float(count)) + value, batch_size=[count])


def runs(m):
    return m.lazy_stack([rows(m, 2), rows(m, 3, 10)])


def grown(m, **options):
    stack = m.LazyStackedTensorDict(**options)
    stack.append(rows(m, 2))
    stack.insert(0, rows(m, 2, 10))
    stack.extend([rows(m, 2, 20)])
    return stack


def outline(value):
    """A result of either library, in builtins."""
    if hasattr(value, "tensordicts"):
        return "lazy", value.stack_dim, value.names, outline(value.tensordicts)
    if hasattr(value, "batch_size"):
        return value.batch_size, {key: outline(item) for key, item in value.items()}
    if isinstance(value, list):
        return [outline(item) for item in value]
    if isinstance(value, torch.Tensor):
        return (value.layout, outline(list(value.unbind()))) if value.is_nested else value.tolist()
    return value


CASES = {
    "list": lambda m: uneven(m).get("a", as_list=True),
    "list of stacks": lambda m: m.lazy_stack([uneven(m), uneven(m, (3, 4))]).get("a", as_list=True),
    "list in a record": lambda m: m.TensorDict(n=uneven(m), batch_size=[2]).get(
        ("n", "a"), as_list=True
    ),
    "list of a dense entry": lambda m: rows(m, 2).get("a", as_list=True),
    "padded": lambda m: uneven(m).get(
        "a", as_padded_tensor=True, padding_side="left", padding_value=7
    ),
    "jagged": lambda m: uneven(m).get("a", as_nested_tensor=True, layout=torch.jagged),
    "strided": lambda m: uneven(m).get("a", as_nested_tensor=True, layout=torch.strided),
    "get_nestedtensor": lambda m: uneven(m).get_nestedtensor("a"),
    "densify": lambda m: uneven(m).densify(),
    "grown": grown,
    "grown along 1": lambda m: grown(m, stack_dim=1),
    "named": lambda m: m.lazy_stack([rows(m, 2)] * 3, 1, stack_dim_name="agent"),
    "a row of each run": lambda m: runs(m)[:, 1]["a"],
    "a row of one run": lambda m: runs(m)[1, 2]["a"],
    "dense_stack_tds": lambda m: m.dense_stack_tds(grown(m, stack_dim=1)),
    "more members": lambda m: uneven(m).update(uneven(m, (3, 4, 5)), update_batch_size=True),
    "fewer members": lambda m: uneven(m).update(uneven(m, (3,)), update_batch_size=True),
}


@pytest.mark.parametrize("make", CASES.values(), ids=CASES)
def test_the_result_is_tensordicts(make):
    assert outline(make(typedtd)) == outline(make(tensordict))


def test_what_the_keywords_promise_is_checked():
    parts = [rows(typedtd, 2), rows(typedtd, 3)]
    with refused("batch size"):
        lazy_stack(parts, strict_shape=True)
    with refused("tensors on meta"):
        lazy_stack(parts, device="meta")
    with refused("batch size"):
        LazyStackedTensorDict(parts[0], batch_size=[2, 2])
    with pytest.raises(NotImplementedError, match="hooks"):
        LazyStackedTensorDict(*parts, hook_in=abs)
    with pytest.raises(ValueError, match="only one of"):
        lazy_stack(parts).get("a", as_list=True, as_padded_tensor=True)
    with pytest.raises(TypeError, match="as_lists"):
        parts[0].get("a", as_lists=True)


def test_out_takes_the_values():
    out = TensorDict(a=torch.zeros(2, 2), batch_size=[2, 2])
    memory = out["a"]
    assert lazy_stack([rows(typedtd, 2), rows(typedtd, 2, 5)], out=out) is out
    assert memory.tolist() == [[0, 1], [5, 6]]
    with refused("an out with the keys"):
        typedtd.maybe_dense_stack([rows(typedtd, 2)] * 2, out=out.set("b", memory), strict=True)


def test_a_member_must_fit():
    stack = grown(typedtd)
    with refused("batch size [2]"):
        stack.extend([rows(typedtd, 2), rows(typedtd, 3)])
    with refused("another record"):
        stack.append(stack)
    with refused("batch size"):
        stack.update(TensorDict(batch_size=[4]))
    with pytest.raises(LockedError):
        stack.lock_().append(rows(typedtd, 2))
    assert stack.batch_size == (3, 2)


def test_an_empty_stack():
    stack = pickle.loads(pickle.dumps(LazyStackedTensorDict(stack_dim=1, batch_size=[2])))
    assert (stack.batch_size, list(stack.keys())) == ((2, 0), [])
    with refused("append()"):
        stack["a"] = torch.zeros(2, 0)
    stack.append(Inner.zeros([2]))
    assert isinstance(stack, Inner) and stack.batch_size == (2, 1)
    with refused("members of the class Inner"):
        stack.append(rows(typedtd, 2))


def test_update_batch_size_loses_no_key_and_ties_no_record():
    stack, source = uneven(typedtd), uneven(typedtd, (3, 4, 5))
    stack["b"] = torch.zeros(2)
    with refused("b: expected new values for batch size [3]"):
        stack.update(source, update_batch_size=True)
    assert stack.batch_size == (2,)
    del stack["b"]
    stack.update(source, update_batch_size=True)
    stack["c"] = torch.zeros(3)
    assert list(source.keys()) == ["a"]


def test_update_batch_size_resizes_the_members_themselves():
    stack = lazy_stack([TensorDict(n=uneven(typedtd)) for _ in range(2)])
    member = stack[0]
    source = lazy_stack([TensorDict(n=uneven(typedtd, (3, 4, 5))) for _ in range(2)])
    stack.update(source, update_batch_size=True)
    assert stack[0] is member and member["n"].batch_size == (3,)


def test_a_write_along_a_ragged_dimension_reaches_each_member():
    stack = runs(typedtd)
    stack[:, -1] = {"a": torch.tensor([7.0, 8.0])}
    assert outline(stack.get("a", as_list=True)) == [[0, 7], [10, 11, 8]]
    with pytest.raises(IndexError):
        stack[:, 2]


def test_padding_in_place_keeps_the_members():
    stack = grown(typedtd)
    first = stack[0]
    assert stack.pad([1, 0, 0, 1], inplace=True) is stack
    assert stack.batch_size == (4, 3) and stack[1] is first
    assert first["a"].tolist() == [10, 11, 0]


def test_strided_densify_takes_any_shapes_and_missing_keys():
    parts = [TensorDict(a=torch.ones(1, 2), b=torch.ones(3)), TensorDict(a=torch.ones(3, 4))]
    dense = TensorDict(n=lazy_stack(parts), batch_size=[2]).densify()
    assert [row.shape for row in dense["n", "a"].unbind()] == [(1, 2), (3, 4)]
    assert [row.shape for row in dense["n", "b"].unbind()] == [(3,), (0,)]
    with refused("batch size"):
        runs(typedtd).densify()


def test_maybe_dense_stack_is_lazy_only_where_records_differ():
    parts = [TensorDict(x=torch.ones(1), n={"a": torch.ones(width)}) for width in (1, 2)]
    record = typedtd.maybe_dense_stack(parts)
    assert (type(record), type(record["n"])) == (TensorDict, LazyStackedTensorDict)


def test_empty_lazy_makes_a_stack_that_takes_any_shapes():
    blank = uneven(typedtd).new_zeros([3], empty_lazy=True)
    blank[:2] = uneven(typedtd)
    assert [list(member.keys()) for member in blank] == [["a"], ["a"], []]
    assert blank[1]["a"].tolist() == [1, 1]


def test_a_view_renames_its_parents_keys_and_drops_no_other_rows_values():
    record = rows(typedtd, 3).set("b", torch.ones(3))
    view = record.at[[0]]
    view.rename_key_("a", "c")
    assert outline(record)[1] == {"b": [1, 1, 1], "c": [0, 1, 2]}
    with refused("only some rows"):
        view.rename_key_("c", "b")
    with refused("only some rows"):
        del view["b"]
    del record.at[:]["b"]
    assert list(record.keys()) == ["c"]


@pytest.mark.parametrize("depth", [1, 2])
def test_only_the_stack_that_was_locked_can_be_unlocked(depth):
    stack = TensorDict(n=rows(typedtd, 2), batch_size=[2])
    for _ in range(depth):
        stack = lazy_stack([stack, stack.clone()])
    with pytest.raises(LockedError, match="part of a locked one"):
        stack.lock_()["n"].unlock_()
    assert not stack.unlock_()["n"].is_locked
