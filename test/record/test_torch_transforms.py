"""Pytrees, torch.func, export, compile and the DataLoader."""

import io
import operator
import subprocess
import sys
from typing import Annotated

import pytest
import torch
from annotated_types import Ge
from needs import since_torch
from support import Inner, assert_rows, ids_of, listed, mixed, refused
from torch import Tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, jacrev, vmap
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, default_collate

import typedtd
from schemas.rl import EnvInfo
from typedtd import Floating, MetaData, NonTensor, TensorDict, TypedTensorDict, Unbatched, fill


class Point(TypedTensorDict):
    pos: Annotated[Tensor, torch.float32, "dim"]
    vel: Annotated[Tensor, torch.float32, "dim"] = fill(1.0)
    inner: Inner
    scale: MetaData[float]
    mass: Annotated[Tensor, Floating, ""] | None = None


class Lookup(TypedTensorDict):
    x: Annotated[Tensor, torch.float32, "3"]
    weight: Annotated[Tensor, Unbatched, "3"]
    note: NonTensor[str]


def point(*batch):
    return Point.rand(batch, dims={"dim": 3}, scale=2.0)


def test_flatten_round_trip(build):
    ids = ids_of(2, 3)
    leaves, spec = pytree.tree_flatten(build(ids))
    assert all(type(leaf) is Tensor for leaf in leaves)
    assert_rows(pytree.tree_unflatten(leaves, spec), ids)


def test_tree_map_follows_the_batch():
    assert pytree.tree_map(lambda t: t[:2, 0], point(4, 5)).inner.batch_size == (2,)
    stacked = pytree.tree_map(lambda *ts: torch.stack(ts), point(4), point(4))
    assert stacked.validate().batch_size == (2, 4)


@pytest.mark.parametrize(
    "fn", [Tensor.double, Tensor.numpy, lambda t: t.repeat_interleave(2, -1)[..., 1:]]
)
def test_tree_map_keeps_the_class_only_for_results_that_fit(fn):
    mapped = pytree.tree_map(fn, point(4))
    assert (type(mapped), type(mapped["inner"])) == (TensorDict, TensorDict)
    assert type(pytree.tree_map(lambda t: t + 1, point(4)).inner) is Inner


def test_tree_map_gives_labels_that_line_up_with_the_record(tmp_path):
    record = point(4)
    dtypes = pytree.tree_map(lambda t: t.dtype, record)
    assert (pytree.tree_map(Tensor.to, record, dtypes) == record).all()
    with refused("pos: expected a tensor"):
        dtypes.save(tmp_path / "p")


ORDER = torch.tensor([3, 1, 0, 2])


@pytest.mark.parametrize(
    "fn",
    [
        lambda t: t[ORDER],
        lambda t: t[[1, 1, 0, 3]],
        lambda t: t.flip(0),
        lambda t: torch.roll(t, 1, 0),
        lambda t: t.transpose(0, 1).reshape(t.shape),
        lambda t: (t * 1)[ORDER].clone().to("cpu"),
        lambda t: t.transpose(0, 1).contiguous().view(t.shape),
        lambda t: t[ORDER] + t[ORDER] - t[ORDER],
        lambda t: t[:2],
        lambda t: t[:0],
        lambda t: t[0, 1],
        lambda t: t.flatten(0, 1),
        lambda t: t[None].expand(2, *t.shape),
        lambda t: t.view(t.dtype) + 0,
    ],
)
@pytest.mark.parametrize("layout", ["fields", "rows"])
def test_per_row_values_follow_the_rows_of_tree_map(fn, layout):
    def record(ids):
        rows = mixed(ids).select("id", "wide", "note", "inner", "crowd")
        return rows.update(only={"note": rows["note"]})

    ids = ids_of(4, 2)
    mapped = pytree.tree_map(fn, {"batch": record(ids).consolidate(layout=layout)})["batch"]
    assert listed(mapped.to_dict()) == listed(record(fn(ids)).to_dict())


@pytest.mark.parametrize(
    "fn", [lambda t: ORDER[t], lambda t: t - t[0], lambda t: t[:, None].sum(-1), torch.zeros_like]
)
def test_other_functions_move_no_rows(fn):
    record = mixed(ids_of(4)).select("id", "note")
    assert pytree.tree_map(fn, record)["note"] == record["note"]


@pytest.mark.parametrize(
    "fn", [lambda t: t[:, 1:] - t[:, :-1], lambda t: torch.cat([t[:, 1:], t[:, :1]], 1)]
)
def test_moving_features_moves_no_rows(fn):
    record = TensorDict(x=torch.rand(3, 5), note=["a", "b", "c"], batch_size=[3])
    assert pytree.tree_map(fn, record)["note"] == record["note"]
    assert pytree.tree_map(lambda t: fn(t).flip(0), record)["note"] == ["c", "b", "a"]


@pytest.mark.parametrize(
    ("fn", "key"),
    [
        (lambda t: torch.cat([t, t]), "note"),
        (lambda t: t.sum(0), "note"),
        (lambda t: t + t[ORDER], "note"),
        (lambda t: t[ORDER][:, None].sum(-1), "note"),
        (lambda t: t[:2], "tokens"),
        (lambda t: t.flip(0), "tokens"),
    ],
)
def test_rows_that_cannot_follow_tree_map_cannot_be_used(fn, key, tmp_path):
    record = mixed(ids_of(4)).select("id", key)
    mapped = pytree.tree_map(fn, record)
    assert mapped["id"].equal(fn(record["id"]))
    for use in (lambda: mapped[key], mapped.validate, lambda: mapped.save(tmp_path / "p")):
        with refused("did not follow", "Index"):
            use()


def test_tree_map_refuses_different_metadata():
    with pytest.raises(ValueError, match="context mismatch"):
        pytree.tree_map(torch.add, point(2), point(2).replace(scale=3.0))


@pytest.mark.parametrize(("in_dim", "out_dim"), [(0, 0), (1, 0), (1, 1)])
def test_vmap(in_dim, out_dim):
    record = point(3, 3 + in_dim)

    def step(row):
        assert row.batch_size == row.inner.batch_size == (3,)
        return Point(pos=row.pos + row.vel * row.scale, vel=row.vel, inner=row.inner, scale=1.0)

    result = vmap(step, in_dim, out_dim)(record).validate()
    torch.testing.assert_close(result.pos, (record.pos + 2 * record.vel).movedim(in_dim, out_dim))
    assert result.batch_size == result.inner.batch_size == result.pos.shape[:2]


def test_vmap_shares_unbatched_fields_and_carries_rows():
    record = Lookup.rand([3], note=["a", "b", "c"])  # three rows, and three weights
    result = vmap(lambda row: row.replace(x=row.x * row.weight))(record).validate()
    torch.testing.assert_close(result.x, record.x * record.weight)
    assert result.weight is record.weight
    assert result.note == ["a", "b", "c"]
    with pytest.raises(ValueError, match="vmap cannot map over"):
        vmap(lambda row: row.x * len(row.note.item()))(record)
    with pytest.raises(ValueError, match="weight is unbatched"):
        vmap(lambda row: row.replace(weight=row.x))(record)


@pytest.mark.parametrize("first", ["typedtd, tensordict.nn", "tensordict.nn, typedtd"])
@since_torch("2.11", "tensordict")
def test_vmap_beside_tensordict(first):
    script = f"""
import torch, {first}
from typing import Annotated
class A(typedtd.TypedTensorDict):
    x: Annotated[torch.Tensor, "2"]
    w: Annotated[torch.Tensor, typedtd.Unbatched, "2"]
ours, theirs = A.rand([2]), tensordict.TensorDict(x=torch.ones(2, 2), batch_size=[2])
out = torch.vmap(lambda a, t: (a.replace(x=a.x * a.w), t + 1))(ours, theirs)
assert torch.equal(out[0].validate().x, ours.x * ours.w) and out[1].batch_size == (2,)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_grad():
    record = Lookup.rand([4], note="")
    gradient = grad(lambda r: (r[1:].x * r.weight).sum())(record).validate()
    torch.testing.assert_close(gradient.weight, record.x[1:].sum(0))
    torch.testing.assert_close(gradient.x[1], record.weight)


def test_per_row_gradients_and_jacobians():
    record = point(5)
    per_row = vmap(grad(lambda row: (row.pos**2).sum()))(record).validate()
    torch.testing.assert_close(per_row.pos, 2 * record.pos)
    assert jacrev(lambda r: r.pos.sum(0))(record).batch_size == (3, 5)


class Move(torch.nn.Module):
    def forward(self, record):
        moved = Point(pos=record.pos + record.vel, inner=record.inner, scale=record.scale)
        return moved[1:]


class Speed(torch.nn.Module):
    def forward(self, record):
        return Inner(x=record.vel[:, :2] * record.scale)[1:]


def exported(module, strict):
    example, shapes = point(4), torch.export.ShapesCollection()
    for leaf in pytree.tree_leaves(example):
        shapes[leaf] = {0: torch.export.Dim.DYNAMIC}
    return torch.export.export(module, (example,), dynamic_shapes=shapes, strict=strict)


@since_torch("2.11", "a dynamic batch size in a strict export")
def test_strict_export():
    other = point(7)
    assert (exported(Speed(), strict=True).module()(other) == Speed()(other)).all()


def test_export_with_a_dynamic_batch():
    program = exported(Move(), strict=False)
    other = point(7)
    result = program.module()(other)
    assert result.batch_size == (6,)
    assert (result == Move()(other)).all()
    with pytest.raises(ValueError, match="scale"):  # the program has the example's baked in
        program.module()(other.replace(scale=5.0))


def test_exported_program_can_be_saved():
    example, buffer = point(4), io.BytesIO()
    torch.export.save(torch.export.export(Move(), (example,)), buffer)
    with torch.serialization.safe_globals([Point, Inner]):
        program = torch.export.load(io.BytesIO(buffer.getvalue()))
    assert (program.module()(example) == Move()(example)).all()


def compiled(function):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, fullgraph=True, backend=counter), counter


@pytest.mark.parametrize("explicit", [True, False])
def test_build_assign_and_slice_compiles_at_most_twice(explicit):
    def function(pos, x):
        size = {"batch_size": [pos.shape[0]]} if explicit else {}
        record = Point(pos=pos, inner=Inner(x=x, **size), scale=1.0, **size)
        record.pos = record.pos * 2
        record.mass = pos.sum(-1)
        return record[1:]

    fast, counter = compiled(function)
    for size in (4, 5, 8, 13, 32):
        inputs = torch.rand(size, 3), torch.rand(size, 2)
        result = fast(*inputs).validate()
        assert result.batch_size == (size - 1,)
        assert (result == function(*inputs)).all()
    assert counter.frame_count <= 2


def test_checks_add_no_tensor_operations():
    def function(x):
        record = Inner(x=x)
        record.x = x + 1
        return record.x

    fast, counter = compiled(function)
    fast(torch.rand(4, 2))
    assert counter.op_count == 1


COMPILED = {
    "integer": lambda r: r[1],
    "tensor index": lambda r: r[torch.tensor([2, 0])],
    "tuple index": lambda r: r[..., None],
    "reshape": lambda r: r.reshape(2, -1),
    "clone": lambda r: r.clone(),
    "arithmetic": lambda r: r * 2 + r,
    "tensor operand": lambda r: r.mul(r.pos[:, 0]).add(r.pos.sum()),
    "own field in place": lambda r: (own := r.clone()).sub_(own.pos[:, 0]),
    "swap": lambda r: (own := r.clone()).update_(pos=own.vel, vel=own.pos),
    "zeros": lambda r: Point.zeros(r.batch_size, dims={"dim": 2}, scale=r.scale),
    "in place": lambda r: r.clone().mul_(2),
    "stack": lambda r: torch.stack([r, r]),
    "cat": lambda r: typedtd.cat([r, r]),
    "split": lambda r: r.split(3)[1],
    "unbind": lambda r: r.unbind()[1],
    "to": lambda r: r.to("cpu"),
    "apply": lambda r: r.apply(torch.sin),
    "replace": lambda r: r.replace(pos=r.vel, scale=3.0),
    "set": lambda r: r.copy().set(("inner", "x"), r.inner.x + 1),
    "select": lambda r: r.select("pos", ("inner", "x")),
    "plain": lambda r: TensorDict({"a": r.pos, "n": {"b": r.vel}}, r.batch_size, names=["n"])[1:],
    "vmap": lambda r: vmap(lambda row: row.replace(pos=row.vel))(r),
}


@pytest.mark.parametrize("function", COMPILED.values(), ids=COMPILED)
def test_compiled_and_eager_agree(function):
    record = point(4)
    result, expected = compiled(function)[0](record), function(record)
    assert type(result) is type(expected)
    assert result.batch_size == expected.batch_size
    assert (result.validate() == expected).all()


def test_per_row_values_follow_compiled_indexing():
    fast, counter = compiled(lambda r, index: (r[1:], r[index]))
    for notes in (["a", "b", "c"], ["x", "y", "z"]):
        record = Lookup.rand([3], note=notes)
        view, picked = fast(record, torch.tensor([2, 2]))
        record.at[2].note = "changed"
        assert picked.note == [notes[2]] * 2
        assert view.note == [notes[1], "changed"]
        picked.at[0].note = "own"
        assert (picked.note, record.note[2]) == (["own", notes[2]], "changed")
    assert counter.frame_count == 1


def test_compiled_code_refuses_what_eager_code_does():
    def assign(record, value):
        record.x = value

    torch.compiler.reset()
    fast, record = torch.compile(assign, backend="eager"), Inner.zeros([3])
    fast(record, torch.ones(3, 2))
    with refused("expected float32", unchanged=record):
        fast(record, torch.zeros(3, 2).double())
    with refused("locked", unchanged=record, error=typedtd.LockedError):
        fast(record.lock_(), torch.zeros(3, 2))


def test_check_values_under_compile():
    class Count(TypedTensorDict, check_values=True):
        n: Annotated[Tensor, "", Ge(0)]

    fast, _ = compiled(lambda n: Count(n=n).n + 1)
    assert fast(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="values >= 0"):
        fast(-torch.ones(2))


@pytest.mark.xfail(torch.__version__ < "2.13", reason="Dynamo 2.11 misses new class attributes")
def test_forward_reference_first_used_under_compile():
    class Early(TypedTensorDict):
        late: "Late"

    class Late(TypedTensorDict):
        x: Annotated[Tensor, ""]

    fast, _ = compiled(lambda x: Early(late=Late(x=x + 1)))
    assert fast(torch.zeros(2)).late.x.tolist() == [1, 1]


def test_default_collation():
    ids = ids_of(5)
    assert_rows(default_collate(list(mixed(ids))), ids)
    assert_rows(default_collate([(row, 0) for row in mixed(ids)])[0], ids)


def test_data_loader_with_workers():
    loader = DataLoader(mixed(ids_of(6)), batch_size=4, num_workers=1)
    for batch, ids in zip(loader, ids_of(6).split(4), strict=True):
        assert_rows(batch, ids)


def test_an_operator_with_a_tensor_falls_back_to_eager():
    """Dynamo presents `record *= t` as `t.mul(record)`, so tracing it would lose the write."""
    record = Inner(x=torch.ones(2, 2))
    torch.compiler.reset()
    torch.compile(lambda r, t: operator.imul(r, t), backend="eager")(record, torch.tensor([2, 3]))
    assert record.x.tolist() == [[2, 2], [3, 3]]


def test_joining_dataclass_metadata_compiles():
    class Tagged(TypedTensorDict):
        env: EnvInfo

    parts = [Tagged(env=EnvInfo("e", 2), batch_size=[1]) for _ in range(2)]
    assert len(compiled(typedtd.cat)[0](parts)) == 2


def test_vmap_never_transposes_rows_that_it_only_carries():
    assert vmap(lambda row: row.apply(torch.neg))(Lookup.rand([2], note=["a", "b"])).note == [
        "a",
        "b",
    ]
    with pytest.raises(ValueError, match="flatten"):
        vmap(lambda row: row, in_dims=1)(Lookup.rand([2, 2], note=""))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_names_pass_through_vmap(is_compiled):
    inner = TensorDict(y=torch.ones(2, 3, 4), batch_size=[2, 3, 4], names=[None, None, "c"])
    record = TensorDict(x=torch.ones(2, 3), inner=inner, batch_size=[2, 3], names=["a", "b"])

    def step(rows):
        assert rows[0].names == ["a"]
        return rows[0]

    def function(record):
        return vmap(step, ([1],), (0,))([record])

    result = (compiled(function)[0] if is_compiled else function)(record)
    assert (result.batch_size, result["inner"].names) == ((3, 2), [None, "a", "c"])
    assert result.names == [None, "a"]


def test_a_record_is_locked_inside_vmap_too():
    record = TensorDict(x=torch.ones(2), batch_size=[2]).lock_()
    with refused("locked", error=typedtd.LockedError):
        vmap(lambda row: row.set("y", row["x"]))(record)
    assert not vmap(lambda row: row)(record).is_locked


@pytest.mark.parametrize("out_dim", [0, 1])
@pytest.mark.parametrize("in_dim", [0, 1])
def test_a_lazy_stack_comes_out_of_vmap_as_one(in_dim, out_dim):
    dense = TensorDict(x=torch.rand(2, 3), batch_size=[2, 3])
    step = vmap(lambda row: (row.set("y", -row["x"]), row["x"]), in_dim, out_dim)
    result = step(typedtd.lazy_stack(list(dense)))[0]
    assert result.stack_dim == (in_dim != out_dim) and (result == step(dense)[0]).all()


@pytest.mark.parametrize("transform", [jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("batch", [(), (2,), (2, 2), (3, 2)])
def test_a_jacobian_has_the_batch_size_of_the_outputs(transform, batch):
    record = TensorDict(a=torch.rand(*batch, 2), n={"b": torch.rand(*batch, 3)}, batch_size=batch)
    jacobian = transform(lambda r: r * r)(record).validate()
    expected = transform(lambda d: pytree.tree_map(torch.square, d))(record.to_dict())
    torch.testing.assert_close(jacobian.to_dict(), expected)
    assert jacobian.batch_size == jacobian["a"].batch_size == batch
    assert torch.func.hessian(lambda r: (r["a"] ** 3).sum())(record).batch_size == batch


@since_torch("2.11", "compiling jacrev")
def test_compiled_jacobians_agree():
    record = TensorDict(a=torch.rand(2, 3), batch_size=[2])

    def function(record):
        return jacrev(lambda r: r["a"] * 2)(record)

    assert compiled(function)[0](record).batch_size == function(record).batch_size == (2,)


@pytest.mark.parametrize("dim", [-1, -2])
def test_negative_in_dims_count_in_the_batch(dim):
    record = TensorDict(a=torch.rand(2, 3, 4), b=torch.rand(2, 3), batch_size=[2, 3])
    expected = record["a"].movedim(dim + 2, 0)
    assert torch.vmap(lambda r: r["a"], dim)(record).equal(expected)
    assert torch.vmap(lambda d: d["r"][0]["a"], dim)({"r": [record]}).equal(expected)
    both = torch.vmap(lambda r, t, _: r["b"] - t, (dim, dim, None))(record, record["b"], record)
    assert not both.any()
    with pytest.raises(ValueError, match="in_dims is -3"):
        torch.vmap(lambda r: r["a"], -3)(record)


@since_torch("2.11", "nested_compile_region")
def test_a_record_goes_through_a_nested_compile_region():
    @torch.compiler.nested_compile_region
    def step(record, gain=1):
        record["a"] = record["a"] * gain
        return record

    run = torch.compile(lambda r: step(step(r), gain=3), fullgraph=True, backend="aot_eager")
    assert run(TensorDict(a=torch.ones(2)))["a"].tolist() == [3, 3]
