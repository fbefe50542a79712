"""Arithmetic and reductions must give, for each tensor, what torch gives."""

import operator

import pytest
import torch
from support import Inner, Mixed, assert_rows, ids_of, listed, mixed, refused
from torch.nn import functional

from typedtd import MetaData, TensorDict, UnbatchedTensor, lazy_stack
from typedtd._record.pointwise import UNARY


def numbers(*, ints=False, grad=False):
    def draw(*shape, dtype=torch.float32):
        tensor = torch.rand(2, 3, *shape, dtype=torch.float64) * 0.8 + 0.1
        return (tensor * 9 + 1).long() if ints else tensor.to(dtype).requires_grad_(grad)

    inner = TensorDict(c=draw(4, 2), d=draw(4), batch_size=[2, 3, 4])
    return TensorDict(a=draw(), b=draw(5, dtype=torch.float64), n=inner, batch_size=[2, 3])


def each(record):
    return dict(record.items(True, True))


def assert_each(result, fn, *records):
    expected = {key: fn(*[record[key] for record in records]) for key in each(records[0])}
    torch.testing.assert_close(each(result), expected, equal_nan=True)


STORAGES = {
    "dict": lambda record: record,
    "at": lambda record: record.at[[0, 1]],
    "lazy": lambda record: record.to_lazystack(1),
}


@pytest.fixture(params=STORAGES)
def stored(request):
    return STORAGES[request.param]


@pytest.mark.parametrize("name", UNARY)
def test_unary(stored, name):
    fn, record = getattr(torch, name), numbers()
    before = record.clone()
    assert_each(getattr(stored(record), name)(), fn, before)
    assert_each(fn(stored(record)), fn, before)
    getattr(stored(record), f"{name}_")()
    assert_each(record, fn, before)
    whole = numbers(ints=True)
    if name != "frac":  # which torch lacks for integers
        assert_each(fn(whole), fn, whole)


@pytest.mark.parametrize("name", ["isfinite", "isnan", "isneginf", "isposinf", "isreal"])
def test_predicates(name):
    record = (numbers() - 0.5).sign().clamp_min(0).log() * (numbers() - 0.5).sign().clamp_max(0)
    assert_each(getattr(torch, name)(record), getattr(torch, name), record)
    assert type(getattr(mixed(ids_of(2)), name)()) is TensorDict


BINARY = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "pow": torch.pow,
    "rsub": torch.rsub,
    "mod": operator.mod,
    **dict.fromkeys(["maximum", "clamp_min"], torch.clamp_min),
    **dict.fromkeys(["minimum", "clamp_max"], torch.clamp_max),
}


@pytest.mark.parametrize("ints", [False, True])
@pytest.mark.parametrize("name", BINARY)
def test_binary(stored, name, ints):
    fn, left, right = BINARY[name], numbers(ints=ints), numbers(ints=ints)
    method, row = getattr(stored(left), name), torch.rand(3) + 1
    assert_each(method(right), fn, left, right)
    assert_each(method(2), lambda t: fn(t, 2), left)
    assert_each(method(2.5), lambda t: fn(t, 2.5), left)
    assert_each(method(row), lambda t: fn(t, row.view(3, *[1] * (t.ndim - 2))), left)
    if hasattr(left, f"{name}_") and not (ints and name == "div"):
        before = left.clone()
        getattr(stored(left), f"{name}_")(right)
        getattr(stored(left), f"{name}_")(2)
        assert_each(left, lambda a, b: fn(fn(a, b), 2), before, right)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b, c: a.add(b, alpha=3),
        lambda a, b, c: a.sub(2, alpha=3),
        lambda a, b, c: a.clone().add_(2, alpha=3).sub_(b, alpha=0.5),
        lambda a, b, c: a.lerp(b, 0.25) + torch.lerp(a, b, c),
        lambda a, b, c: a.clone().lerp_(b, c).lerp_(c, 0.5),
        lambda a, b, c: torch.addcmul(a, b, c, value=2) + a.addcdiv(b, c, value=3),
        lambda a, b, c: a.clone().addcmul_(b, c, value=2).addcdiv_(b, c),
        lambda a, b, c: a.clamp(0.3, 0.6) + torch.clamp(a, max=b),
        lambda a, b, c: torch.maximum(a, b) - torch.minimum(torch.tensor(0.5), c),
        lambda a, b, c: torch.sub(torch.tensor(2.0), a) + torch.pow(2, b),
        lambda a, b, c: 2 % a + a // b - 1 / c,
        lambda a, b, c: (a > b) & ~(a <= 0.5) | (b >= c) ^ (a < c),
        lambda a, b, c: a.logical_and(b - b) | torch.bitwise_and(a > b, b > c),
        lambda a, b, c: torch.softmax(a, 1),
        lambda a, b, c: functional.l1_loss(a, b),
        lambda a, b, c: functional.mse_loss(a, b, reduction="sum"),
        lambda a, b, c: functional.smooth_l1_loss(a, b, reduction="none", beta=0.1),
        lambda a, b, c: torch.zeros_like(a) + torch.ones_like(a) * torch.full_like(a, 3),
        lambda a, b, c: torch.ones_like(a, dtype=torch.int8),
    ],
)
@pytest.mark.parametrize("grad", [False, True])
def test_expressions(stored, fn, grad):
    records = [numbers(grad=grad) for _ in range(3)]
    assert_each(fn(stored(records[0]), *records[1:]), fn, *records)


def test_fused_kernels_are_used_and_leave_autograd_alone():
    record = numbers()
    with torch.profiler.profile() as profile:
        record.exp().add_(record)
    assert {"aten::_foreach_exp", "aten::_foreach_add_"} <= {e.name for e in profile.events()}
    record["a"].requires_grad_()
    assert not (record * 2)["b"].requires_grad
    assert_each(torch.vmap(lambda row: row.exp().mul_(row))(record), lambda t: t.exp() * t, record)


def test_broadcasting_widens_a_record():
    record = numbers().rename("x", "y")
    assert (record[0] + record).batch_size == (2, 3)
    assert_each(record[:, :1] * record[0], lambda t: t[:, :1] * t[0], record)
    assert (record + torch.ones(5, 1, 1)).names == [None, "x", "y"]
    with refused("broadcasts to [3]"):
        Inner(x=torch.ones(3, 2)) * torch.ones(3, 1)
    with refused("batch size [3]", unchanged=record):
        record[0].add_(record)


def test_defaults_for_keys_that_one_side_lacks():
    left, right = TensorDict(a=1.0, n={"b": 2.0}), TensorDict(c=3.0, n={"b": 4.0, "d": 5.0})
    both = left.sub(right, default=0).to_dict(convert_tensors=True)
    assert both == {"a": 1, "n": {"b": -2, "d": -5}, "c": -3}
    assert left.mul(right, default="intersection").to_dict(convert_tensors=True) == {"n": {"b": 8}}


def test_math_reaches_every_kind_of_leaf(build):
    ids = ids_of(2, 3)
    record = build(ids)
    assert_rows(record.neg().abs().sign() * record.maximum(record - 1).abs() * record.sign(), ids)
    expected = mixed(ids).abs()
    assert listed(record.abs_().mul_(1).to_dict()) == listed(expected.to_dict())


def test_typed_results_are_checked():
    record = mixed(ids_of(3))
    with refused("id: expected int64, found float32", "tokens:"):
        record.exp()
    with refused("id:", unchanged=record):
        record.sqrt_()


REDUCTIONS = ["sum", "nansum", "prod", "mean", "nanmean", "std", "var", "amax", "amin"]


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(stored, name, keepdim):
    record, fn = numbers().rename("x", "y"), getattr(torch, name)
    method = getattr(stored(record), name)

    def over(tensor, dims):
        for dim in dims if name == "prod" else ():
            tensor = tensor.prod(dim, True)
        if name != "prod":
            tensor = fn(tensor, dims, keepdim=True)
        return tensor if keepdim else tensor.squeeze(dims)

    assert_each(method(keepdim=keepdim), lambda t: over(t, tuple(range(t.ndim))), record)
    assert_each(fn(stored(record), -1, keepdim=keepdim), lambda t: over(t, (1,)), record)
    assert_each(method((1, 0), keepdim), lambda t: over(t, (0, 1)), record)
    assert method(0, keepdim).names == ["x", "y"][not keepdim :]
    assert method(0, keepdim)["n"].batch_size == (1, 3, 4)[not keepdim :]
    features = method("feature", keepdim)
    torch.testing.assert_close(features["b"], over(record["b"], (2,)))
    torch.testing.assert_close(features["n", "c"], over(record["n", "c"], (3,)))
    assert features["a"].shape == (2, 3)


def test_reducing_all_fields_together():
    record = numbers().float()
    tensors = list(each(record).values())
    rows = torch.cat([tensor.reshape(2, 3, -1) for tensor in tensors], -1)
    torch.testing.assert_close(record.mean(reduce=True), rows.mean())
    torch.testing.assert_close(
        record.var("feature", reduce=True, correction=0), rows.var(-1, correction=0)
    )
    torch.testing.assert_close(record.quantile(0.3, reduce=True), rows.quantile(0.3))
    torch.testing.assert_close(record.max("feature", reduce=True), rows.max(-1))
    pair = TensorDict(a=rows, b=rows * 2, batch_size=[2, 3])
    torch.testing.assert_close(pair.sum(0, reduce=True), rows.sum(0) * 3)


def test_other_reductions(stored):
    record, levels = numbers(), torch.tensor([0.1, 0.5, 0.7, 0.9])
    ours = stored(record)
    assert_each(
        ours.quantile(0.3, 1, interpolation="lower"),
        lambda t: t.quantile(0.3, 1, interpolation="lower"),
        record,
    )
    assert_each(ours.quantile(levels, 0), lambda t: t.quantile(levels.to(t), 0), record)
    assert ours.quantile(levels, (0, 1), True)["n"].batch_size == (4, 1, 1, 4)
    assert_each(ours.quantile(levels), lambda t: t.quantile(levels.to(t)), record)
    assert_each(ours.norm(), torch.norm, record)
    assert_each(ours.logsumexp(), lambda t: t.logsumexp((0, 1)), record)
    assert_each(ours.min(), torch.min, record)
    assert_each((ours > 0.5).any(1), lambda t: (t > 0.5).any(1), record)
    for name in ("max", "min", "cummax", "cummin"):
        for part, result in enumerate(getattr(ours, name)(1)):
            assert_each(result, lambda t, name=name, part=part: getattr(t, name)(1)[part], record)


def test_key_transform():
    result = numbers().mean(key_transform=lambda key: f"mean_{key}")
    assert ("mean_n", "mean_c") in result
    with pytest.raises(KeyError, match="twice"):
        numbers().sum(key_transform=lambda key: "same")


def test_reductions_of_every_kind_of_leaf(build):
    ids = ids_of(2, 3)
    record, tokens = build(ids), [torch.arange(n % 4) + 10 * n for n in range(6)]
    rows = record.sum("feature")
    assert type(rows) is TensorDict
    assert rows["tokens"].flatten().tolist() == [row.sum() for row in tokens]
    assert rows["note"] == record["note"]
    assert (rows["tag"], rows["table"].tolist()) == ("shared", [0, 1, 2])
    with refused("note: expected numbers to reduce", "tokens: expected rows of one shape"):
        record.sum(0)
    whole = record.exclude("note").sum()
    assert (whole["tokens"], whole["table"]) == (torch.cat(tokens).sum(), 3)
    with refused("id: expected values that torch can do this to", "mean()"):
        record.exclude("note").mean()


def test_masked_fill(build):
    ids, mask = ids_of(2, 3), torch.tensor([True, False])
    record = build(ids)
    filled = record.masked_fill(mask, 7)
    assert_rows(record, ids)
    assert_rows(filled[1], ids[1])
    assert (filled[0].exclude("note", "tag", "table") == 7).all()
    assert filled["table"].tolist() == [0, 1, 2]
    record.masked_fill_(mask, 7)
    assert listed(record.to_dict()) == listed(filled.to_dict())
    with refused("id: expected a value that int64 can hold"):
        record.masked_fill(mask, 0.5)


def test_where_with_options():
    left, mask = TensorDict(a=[1.0, 2.0], batch_size=[2]), torch.tensor([True, False])
    right = TensorDict(b=[3.0, 4.0], batch_size=[2])
    assert left.where(mask, right, pad=-1).to_dict(convert_tensors=True) == {
        "a": [1, -1],
        "b": [-1, 4],
    }
    out = TensorDict(a=torch.zeros(5), batch_size=[5])
    with refused("an out of batch size [2]", unchanged=out):
        left.where(mask, 0, out=out)
    assert left.where(mask, 0, out=out, update_batch_size=True) is out
    assert (out.batch_size, out["a"].tolist()) == ((2,), [1, 0])
    assert torch.where(mask, 9.0, left)["a"].tolist() == [9, 2]
    wide = TensorDict(a=torch.ones(2, 2), batch_size=[2])
    assert wide.where(torch.eye(2).bool(), 0)["a"].tolist() == [[1, 0], [0, 1]]
    with refused("a: expected a shape that starts with [2, 2]"):
        left.where(torch.eye(2).bool(), 0)
    with refused("tag:"):
        left.replace(tag=MetaData(1)).where(mask, left.replace(tag=MetaData(2)))


def test_autograd():
    record = numbers(grad=True)
    record["count"] = torch.ones(2, 3, dtype=torch.int64)
    record["shared"] = UnbatchedTensor(torch.ones(2, requires_grad=True))
    assert record.requires_grad
    assert record.select("a", "b").grad is None
    squares = record * record
    gradients = torch.autograd.grad(squares, record, torch.ones_like(squares), retain_graph=True)
    assert_each(gradients, lambda t: 2 * t, record.exclude("count"))
    only_a, b = torch.autograd.grad(
        squares["a"].sum(), (record, record["b"]), allow_unused=True, retain_graph=True
    )
    assert (list(only_a.keys(True, True)), b) == (["a"], None)
    weights = record.exclude("shared")
    squares.exclude("shared").sum().backward()
    assert_each(weights.grad, lambda t: 2 * t, weights.exclude("count"))
    assert not weights.zero_grad(set_to_none=False).grad.any()
    assert weights.zero_grad().grad is None
    assert not (weights.data.requires_grad or (weights * 2).detach_().requires_grad)
    assert not weights.requires_grad_(False).requires_grad


def test_gradients_of_a_lazy_stack():
    members = [TensorDict(a=torch.ones(n, requires_grad=True)) for n in (1, 2)]
    lazy = lazy_stack(members)
    (lazy * 3).backward(torch.ones_like(lazy))
    assert [g.tolist() for g in lazy.grad.get("a", as_list=True)] == [[3], [3, 3]]


def test_new_records(build):
    record = build(ids_of(2, 3))
    fresh = record.exclude("note").new_full((4,), 2)
    assert (fresh.batch_size, fresh["crowd"].batch_size) == ((4,), (4, 3))
    assert fresh["wide"].shape == (4, 2, 3)
    assert (fresh["wide"] == 2).all()
    assert (fresh["tokens"].values().numel(), fresh["tag"]) == (0, "shared")
    if isinstance(record, Mixed):
        with refused("note: expected str"):
            record.new_zeros(4)
    else:
        assert record.new_ones(2)["note"].tolist() == [None, None]
    assert_rows(torch.zeros_like(record) + record, ids_of(2, 3))


def test_new_records_with_options():
    record = Inner(x=torch.ones(3, 2), names=["a"])
    assert record.new_zeros(5, requires_grad=True).x.requires_grad
    assert record.new_empty((2, 2), device="meta").device == torch.device("meta")
    assert record.new_ones(4).names == ["a"]
    with refused("x: expected float32, found int64"):
        record.new_zeros(1, dtype=torch.int64)
    with refused("x: expected float32, found float64"):
        torch.rand_like(record, dtype=torch.float64)
    assert record.new_tensor([1, 2])["x"].dtype is torch.float32
    assert record.new_tensor([1, 2]).batch_size == (2,)


def test_comparing_with_a_dict():
    record = numbers().select("a", "b")
    assert (record == record.to_dict()).all()
    assert not (record != record.to_dict()).any()


def test_apply_needs_only_its_own_keys_in_the_others():
    record = numbers()
    assert_each(record.select("a").apply(torch.add, record), lambda t: t + t, record.select("a"))
    with refused("b: expected the key in both"):
        record.apply(torch.add, record.exclude("b"))


def test_the_pad_of_where_keeps_dtypes():
    record = TensorDict(done=[True, True], step=[1, 2], batch_size=[2])
    result = record.where(torch.tensor([True, False]), record.empty(), pad=0.0)
    assert listed(result.to_dict()) == listed(
        {"done": torch.tensor([True, False]), "step": torch.tensor([1, 0])}
    )


def test_new_tensor_of_a_record():
    given = numbers().float()
    made = numbers().new_tensor(given)
    assert (made["b"].dtype, made["n"].batch_size) == (torch.float64, (2, 3, 4))
    assert_each(made.float(), torch.clone, given)
    assert made["a"].data_ptr() != given["a"].data_ptr()


def test_shapes_by_keyword():
    assert numbers().permute(dims=(1, 0)).batch_size == (3, 2)
    assert numbers().view(size=(6,)).batch_size == (6,)
