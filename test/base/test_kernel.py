"""The kernel against the Python path, through public operations; and its own guards."""

import gc
import math
import os
import random
import struct
import sys
import threading
from contextlib import nullcontext
from typing import Annotated
from unittest import mock

import numpy as np
import pytest
import torch
from support import without_kernel
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from typedtd import Floating, TensorDict, TypedTensorDict, ValidationError, field
from typedtd._base import kernel
from typedtd._base.kernel.fields import KINDS, compile_field
from typedtd._base.torch.places import locate
from typedtd.rl._sampling.weights import WeightTree

pytestmark = pytest.mark.skipif(
    not kernel.IS_NATIVE and not os.environ.get("TYPEDTD_NO_SKIPS"), reason=kernel.STATUS
)
CASES = 400
TAILS = [(), (), (1,), (2,), (3,), (8,), (17,), (2, 3), (1, 1), (0,), (2, 1, 2)]
TAILS += [(1, 2, 2), (3, 1, 1)]  # whose channels may come last though they are contiguous


def values(rng, shape, dtype):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    flat = torch.randint(2 if dtype is torch.bool else 100, shape, generator=generator)
    return (flat * (1 + 2j) if dtype.is_complex else flat).to(dtype)


def laid_out(rng, shape, dtype, oddness=0.25):
    """A tensor that lies in memory in one of many ways."""
    way = rng.randrange(10) if rng.random() < oddness else rng.randrange(-3, 0)
    if way == -1 or not shape:
        return values(rng, (2, *shape), dtype)[1]
    if way == -2:
        return values(rng, (2 * shape[0] + 1, *shape[1:]), dtype)[1::2]
    tensor = values(rng, shape, dtype)
    ways = {
        0: lambda: values(rng, shape[::-1], dtype).permute(*reversed(range(len(shape)))),
        1: lambda: values(rng, shape[1:], dtype).expand(shape),
        2: lambda: values(rng, (*shape, 2), dtype)[..., 1],
        3: lambda: tensor.conj(),
        4: lambda: torch._neg_view(tensor) if dtype.is_signed else tensor,
        5: lambda: tensor.requires_grad_(dtype.is_floating_point),
        6: lambda: torch.inference_mode()(tensor.clone)(),
        7: lambda: torch.nn.Parameter(tensor, requires_grad=False),
        8: lambda: (
            values(rng, (shape[0] + 2,), dtype).unfold(0, 3, 1) if shape[1:] == (3,) else tensor
        ),
        9: lambda: values(rng, (shape[0], *shape[2:], *shape[1:2]), dtype).movedim(
            -1, min(1, len(shape) - 1)
        ),
    }
    return ways.get(way, lambda: tensor)()


def draw_forms(rng):
    return {key: (rng.choice(TAILS), rng.choice([*KINDS])) for key in "abc"[: rng.randint(1, 3)]}


def draw_record(rng, forms, batch, oddness=0.1):
    data = {
        key: laid_out(rng, batch + tail, dtype, oddness) for key, (tail, dtype) in forms.items()
    }
    if "c" in data:
        data["c"] = {"inner": data["c"]}
    return TensorDict(data, batch)


def draw_index(rng, size):
    reach = size + (rng.random() < 0.15)
    count = rng.choice([0, 1, 3, 4, 300]) if reach else 0
    positions = torch.tensor([rng.randrange(-reach, reach) for _ in range(2 * count)]).long()
    bounds = [rng.choice([None, rng.randint(-size - 2, size + 2)]) for _ in range(2)]
    return rng.choice(
        [
            rng.randint(-size - 1, size),
            slice(*bounds, rng.choice([None, 1, 2, 5, 999, -1])),
            positions[:count],
            positions[::2],
            positions.view(count, 2),
            positions[:count].int(),
            torch._neg_view(positions[:count]),
            torch.tensor([rng.random() < 0.5 for _ in range(2 * reach)], dtype=torch.bool)[::2],
            torch.tensor([2**63 - 1, -(2**63)]),
            2**70,
        ]
    )


def facts(record):
    """All that a user can learn of the tensors."""
    return [
        (
            key,
            type(t),
            t.dtype,
            t.shape,
            t.is_contiguous(),
            t.ndim > 3 and t.numel() and t.stride()[1:],
            t.requires_grad,
            t.is_inference() or t._version,
            t.resolve_conj().resolve_neg().tolist(),
        )
        for key, t in record.items(True, True)
    ] + [record.batch_size, type(record)]


def compare(function, scenario, least=0.1):
    """Run seeded cases both ways. The kernel must have served a fair share of them."""
    real, served = getattr(kernel.native, function), set()

    def outcome(seed):
        kept = []
        try:
            result = scenario(random.Random(seed), kept)
        except (IndexError, RuntimeError, ValueError, TypeError, OverflowError) as error:
            return type(error), str(error), [*map(facts, kept)]
        return result is not None and facts(result), [*map(facts, kept)]

    def spy(*args):
        if (answer := real(*args)) is not None:
            served.add(seed)
        return answer

    for seed in range(CASES):
        with mock.patch.object(kernel.native, function, spy):
            natively = outcome(seed)
        with without_kernel():
            assert natively == outcome(seed), f"seed {seed}"
    assert len(served) > least * CASES


def maybe_packed(rng, record):
    return record.consolidate(layout="rows") if rng.random() < 0.3 else record


def draw_batch(rng):
    return (rng.choice([0, 1, 2, 5, 5, 9]), *rng.choice([(), (), (), (2,)]))


def test_gathering():
    def scenario(rng, kept):
        batch = draw_batch(rng)
        kept.append(record := maybe_packed(rng, draw_record(rng, draw_forms(rng), batch)))
        return record[draw_index(rng, batch[0])]

    compare("gather", scenario)


def test_moving_to_the_cpu_and_making_contiguous():
    def scenario(rng, kept):
        forms = {key: form for key, form in draw_forms(rng).items() if key != "c"}
        kept.append(record := draw_record(rng, forms, draw_batch(rng), oddness=0.5))
        result = rng.choice([record.cpu, record.contiguous])()
        shared = sum([result[key] is record[key] for key in forms])
        result["shared"] = torch.full(result.batch_size, shared)
        assert result.keys() != record.keys()
        return result

    compare("copy_if_plain", scenario)


def test_writing():
    def scenario(rng, kept):
        batch, forms = draw_batch(rng), draw_forms(rng)
        kept.append(record := maybe_packed(rng, draw_record(rng, forms, batch)))
        index = draw_index(rng, batch[0])
        try:
            shape = tuple(torch.empty(batch)[index].shape)
        except (IndexError, ValueError, RuntimeError):
            shape = (*getattr(index, "shape", ()), *batch[1:])
        if rng.random() < 0.1:
            forms |= {"a": draw_forms(rng)["a"]}
        kept.append(rows := maybe_packed(rng, draw_record(rng, forms, shape)))
        with torch.inference_mode(rng.random() < 0.2):
            record[index] = rows

    compare("scatter", scenario)


def test_writing_where_tensors_overlap():
    def scenario(rng, kept):
        memory = torch.arange(1200)

        def record(count):
            starts = [rng.choice([0, 1, 2, 300, 600, 900]) for _ in range(2)]
            views = [memory[start : start + count] for start in starts]
            return TensorDict(dict(zip("ab", views, strict=True)), [count])

        kept.append(TensorDict({"memory": memory}))
        target, count = record(300), rng.choice([3, 300])
        order = torch.tensor(rng.sample(range(300), count))
        target[rng.choice([slice(count), order, memory[:count]])] = record(count)

    compare("scatter", scenario)


class Loose(TypedTensorDict):
    a: Tensor
    b: Tensor | None


def test_joining():
    def scenario(rng, kept):
        batch, forms = rng.choice([(), draw_batch(rng)]), draw_forms(rng)
        join, is_typed = rng.choice([torch.stack, torch.cat]), rng.random() < 0.7
        for _ in range(rng.randint(1, 4)):
            if rng.random() < 0.05:
                forms = forms | {"a": draw_forms(rng)["a"]}
            if join is torch.cat and batch:
                batch = (rng.randint(0, 3), *batch[1:])
            part = draw_record(rng, forms, batch)
            kept.append(Loose(**part.exclude("c"), batch_size=batch) if is_typed else part)
        return join(kept)

    compare("join", scenario)


def test_rows_of_every_size():
    index = torch.randperm(40, generator=torch.Generator().manual_seed(0))
    for size in range(1, 150):
        memory = values(random.Random(size), (40, size + 2), torch.uint8)
        table, expected = memory[:, 1:-1], memory.clone()
        for rows in (index, slice(None, None, 3)):
            assert kernel.gather((table,), rows)[0].equal(table[rows])
            assert kernel.scatter((table,), rows, (table[rows] + 1,))
            expected[rows, 1:-1] += 1
        assert memory.equal(expected)


def test_runs_of_rows():
    for seed in range(CASES):
        rng = random.Random(seed)
        size, tail, dtype = rng.randint(0, 9), rng.choice(TAILS), rng.choice([*KINDS])
        table = laid_out(rng, (size, *tail), dtype, 0)
        runs = [(rng.randint(-1, size), rng.randint(-1, 3)) for _ in range(rng.randint(0, 3))]
        starts, lengths = torch.tensor(runs, dtype=torch.int64).view(-1, 2).T
        found, expected = kernel.gather_runs(table, starts, lengths), table.clone()
        if not all([start >= 0 and 0 <= length <= size - start for start, length in runs]):
            assert found is None
            assert not kernel.scatter_runs(table, starts, lengths, table.clone())
        elif table.numel():
            rows = [row for start, length in runs for row in range(start, start + length)]
            assert found.tolist() == [table[row].tolist() for row in rows]
            source = laid_out(rng, tuple(found.shape), dtype, 0)
            assert kernel.scatter_runs(table, starts, lengths, source) or not rows
            for row, new in zip(rows, source, strict=True):
                expected[row] = new
        assert table.tolist() == expected.tolist()


class Child(TypedTensorDict):
    x: Annotated[Tensor, torch.uint8, ""]


class Parent(TypedTensorDict):
    free: Tensor | None
    left: Annotated[Tensor, Floating, "n 2"]
    right: Annotated[Tensor, torch.int8, "n _"] = field(key="other key")
    child: Child
    last: Annotated[Tensor, torch.bool, ""] | None


def test_constructing():
    served = 0

    def build(rng):
        batch, n = rng.choice([(), (3,), (0,), (2, 1), (1, 2)]), rng.randint(1, 2)

        def tensor(dtype, *tail):
            shape = batch + tail
            if rng.random() < 0.03:
                shape = rng.choice([shape[1:], (*shape, 1), (*shape[:-1], 5), (1,) * 9])
            if rng.random() < 0.03:
                dtype = rng.choice([torch.uint4, torch.int4, torch.float8_e5m2, *KINDS])
            return torch.empty(shape, dtype=dtype, device=rng.choice(["cpu"] * 30 + ["meta"]))

        given = {
            "child": Child(x=tensor(torch.uint8)),
            "right": tensor(torch.int8, n, 4),
            "left": tensor(rng.choice([torch.float16, torch.float64]), n, 2),
            "free": rng.choice([None, tensor(torch.int32, 7)]),
            "last": tensor(torch.bool),
            "batch_size": rng.choice([batch, [*batch], torch.Size(batch), None]),
        }
        if rng.random() < 0.3:
            del given[rng.choice([*given])]
        if rng.random() < 0.1:
            given[rng.choice([*given, "typo", "device"])] = rng.choice(
                [None, 3, [True], [-1], "cpu"]
            )
        return Parent(**given)

    def outcome(seed):
        try:
            record = build(random.Random(seed))
        except (ValidationError, TypeError, RuntimeError) as error:
            return type(error), str(error)
        forms = [(key, t.dtype, t.shape) for key, t in record.items(True, True)]
        return forms, record._batch, type(record._batch), record.device

    for seed in range(CASES):
        calls = []
        sys.setprofile(lambda frame, event, _, calls=calls: calls.append(frame.f_code))
        try:
            natively = outcome(seed)
        finally:
            sys.setprofile(None)
        served += len(natively) == 4 and Parent.__init__.__code__ not in calls
        with without_kernel():
            assert natively == outcome(seed), f"seed {seed}"
    assert served > CASES / 10


def test_a_constructor_that_has_been_replaced_is_called():
    with mock.patch.object(Child, "__init__", return_value=None) as init:
        Child(x=torch.zeros((), dtype=torch.uint8))
    init.assert_called_once()


def test_a_metaclass_that_comes_later_is_called():
    calls = []

    class Counting(type):
        def __call__(cls, **given):
            calls.append(cls)
            return super().__call__(**given)

    class Both(type(Child), Counting):
        pass

    class Counted(Child, metaclass=Both):
        pass

    x = torch.zeros((), dtype=torch.uint8)
    assert Counted(x=x).x is Counted(x=x, device="cpu").x is x
    assert calls == [Counted] * 2


@pytest.mark.parametrize("offset", [0, 2, 2**20])
def test_a_view_of_a_freed_storage_is_declined(offset):
    view, index = torch.empty(offset + 3, dtype=torch.int64)[offset:], torch.tensor([1])
    view.untyped_storage().resize_(0)
    answers = [
        kernel.gather((view,), index),
        kernel.gather((torch.zeros(3),), view),
        kernel.scatter((view,), index, (index,)),
        kernel.join([view], True),
    ]
    assert answers == [None] * 4


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def rebound(data):
    tensor = torch.zeros(2)
    tensor.data = data
    return tensor


def escaped(transform):
    found = []
    transform(lambda inner: found.append(inner) or inner.sum())(torch.ones(2, 2))
    return found[0]


SPECIAL = {
    "negated": lambda: torch.tensor([1j, 2j]).conj().imag,
    "negated integers": lambda: torch._neg_view(torch.arange(2)),
    "negated through .data": lambda: rebound(torch._neg_view(torch.ones(2))),
    "conjugated": lambda: torch.tensor([1j, 2j]).conj(),
    "zeros without memory": lambda: torch._efficientzerotensor(2),
    "functional": lambda: torch._to_functional_tensor(torch.ones(2)),
    "from vmap": lambda: escaped(torch.vmap),
    "from grad": lambda: escaped(torch.func.grad),
    "sparse": lambda: torch.ones(2).to_sparse(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2)] * 2),
    "meta": lambda: torch.ones(2, device="meta"),
    "a parameter": lambda: torch.nn.Parameter(torch.ones(2), requires_grad=False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", SPECIAL)
def test_a_tensor_that_is_more_than_its_bytes_is_declined(kind):
    def answers(tensor):
        other = torch.ones(2, dtype=tensor.dtype)
        return [
            kernel.gather((tensor,), slice(None)),
            kernel.scatter((tensor,), slice(None), (other,)),
            kernel.scatter((other,), slice(None), (tensor,)),
            kernel.join([other, tensor], True),
            kernel.copy_if_plain({"a": other, "b": tensor}),
        ]

    tensor = SPECIAL[kind]()
    assert answers(tensor) == [None] * 5
    assert all([answer is not None for answer in answers(torch.ones(2, dtype=tensor.dtype))])


def test_a_tensor_from_inference_mode_is_read_but_not_written():
    with torch.inference_mode():
        made = torch.ones(2)
    for tensor in (made, rebound(made)):
        assert kernel.scatter((torch.zeros(2),), slice(None), (tensor,))
        assert kernel.scatter((tensor,), slice(None), (torch.zeros(2),)) is None
    assert made.tolist() == [1, 1]


@pytest.mark.parametrize(
    "mode",
    [torch.inference_mode, lambda: torch.device("meta"), FakeTensorMode, Functions, Operators],
)
def test_the_places_are_found_under_any_mode(mode):
    expected = locate()
    with mode():
        assert locate() == expected
    assert expected.plain_keys == torch._C._dispatch_keys(torch.ones(3)[1:]).raw_repr()


def test_it_declines_just_the_tensors_that_need_gradients():
    base, index = torch.ones(3, 2), torch.tensor([0])
    view, late = base[1:], torch.ones(3)
    assert kernel.gather((view,), index) and kernel.gather((late,), index)
    late[0] = base.requires_grad_()[0, 0]
    with torch.no_grad():
        unrecorded = base[1:]
    with torch.inference_mode():
        inferred = torch.ones(3, requires_grad=True)
    former = torch.ones(3, requires_grad=True).requires_grad_(False)
    for tensor in base, view, late, unrecorded, inferred, former, base.detach(), base * 1j:
        assert (kernel.gather((tensor,), index) is None) == tensor.requires_grad


def keys_stored_otherwise(tensor, real=torch._C._dispatch_keys):
    return mock.Mock(raw_repr=lambda: ~real(tensor).raw_repr() % 2**64)


@pytest.mark.parametrize(
    ("name", "stand_in"),
    [
        ("_dispatch_keys", None),
        ("_dispatch_keys", keys_stored_otherwise),
        ("_set_neg", lambda *_: None),
        ("_set_conj", lambda *_: None),
    ],
)
def test_it_is_off_with_a_torch_whose_keys_tell_too_little(name, stand_in):
    with mock.patch.object(torch._C, name, stand_in):
        assert "does not know torch" in kernel._load()


def test_an_abstract_class_is_not_built():
    class Abstract(Child):
        pass

    Abstract.__abstractmethods__ = frozenset({"act"})
    with pytest.raises(TypeError, match="abstract"):
        Abstract(x=torch.zeros((), dtype=torch.uint8))


@pytest.mark.parametrize("size", [1, 16, 17, 300, 5000])
def test_both_trees_hold_and_draw_the_same(size):
    def run():
        rng, tree, seen = np.random.default_rng(size), WeightTree(size), []
        for count in (size, 1, 7, 600):
            weights = rng.random(count) ** 20 * rng.integers(0, 2, count) * 1e9
            weights[-1] = 0.1
            tree.set(torch.from_numpy(rng.integers(0, size, count)), weights)
            drawn = tree.draw(600, torch.Generator().manual_seed(count)).numpy()
            assert tree.weights[drawn].all()
            seen += [tree.total, tree.least, drawn.tolist()]
        return seen

    natively = run()
    with without_kernel():
        assert run() == natively


def test_a_point_at_the_very_end_draws_the_last_place_that_has_weight():
    tree = WeightTree(300)
    tree.set(torch.tensor([3, 200]), np.array([0.1, 0.2]))
    assert kernel.draw(tree._tensors[0], torch.tensor([0, 1.0]).double()).tolist() == [3, 200]


@pytest.mark.parametrize("mode", [nullcontext, Functions, Operators, forward_ad.dual_level])
def test_it_declines_under_modes(mode):
    table, index = torch.zeros(3), torch.tensor([1])
    with mode():
        answers = [
            kernel.gather((table,), index),
            kernel.scatter((table,), 0, (torch.ones(()),)),
            kernel.join([table], True),
        ]
    assert [answer is None for answer in answers] == [mode is not nullcontext] * 3


def picked(tensor):
    record = TensorDict({"a": tensor.clone()}, [3])
    record[0] = record[2].clone()
    return torch.stack([record[torch.tensor([1, 0])]] * 2)["a"]


@pytest.mark.filterwarnings("ignore")
def test_transforms_see_the_rows_move():
    x, expected = torch.tensor([1.0, 2, 3]), [[2, 3], [2, 3]]
    assert torch.vmap(picked)(x[None]).tolist() == [expected]
    assert torch.func.functionalize(picked)(x).tolist() == expected
    assert torch.func.jvp(picked, (x,), (x,))[1].tolist() == expected


@pytest.mark.parametrize("shape", [(2, 1, 4, 4), (2, 3, 1, 1), (2, 1, 2, 2, 2)])
def test_images_keep_their_channels_last(shape):
    images = torch.rand(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    record = TensorDict({"x": images}, [2])
    assert torch.cat([record] * 2)["x"].stride() == torch.cat([images] * 2).stride()
    assert torch.stack([*record])["x"].stride() == torch.stack([*images]).stride()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_a_trace_has_the_rows_that_moved_and_a_contiguous_that_changed_nothing():
    def flat(tensor):
        return TensorDict({"a": tensor}).contiguous()["a"].view(-1)

    assert torch.jit.trace(picked, torch.zeros(3))(torch.arange(3.0)).tolist() == [[1, 2]] * 2
    assert torch.jit.trace(flat, torch.ones(2, 3))(torch.ones(3, 2).T).tolist() == [1] * 6


def test_backward_notices_a_write():
    weight, record = torch.ones(3, requires_grad=True), TensorDict({"a": torch.ones(3)}, [3])
    loss = (weight * record["a"]).sum()
    record[0] = TensorDict({"a": torch.zeros(())})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_copies_are_ordinary_tensors():
    [copy] = kernel.gather((torch.arange(4.0),), torch.tensor([3, 1])).values()
    assert copy._base is None
    assert copy._version == 0
    assert copy.resize_(100)[:2].tolist() == [3, 1]


def test_large_copies_are_left_to_the_threads_of_torch():
    table, index = torch.zeros(2, 2**20), torch.tensor([1])
    assert kernel.gather((table,), index)
    torch.set_num_threads(2)
    try:
        assert kernel.gather((table,), index) is None
    finally:
        torch.set_num_threads(1)


def test_other_threads_run_during_a_large_copy():
    table, index = torch.zeros(1, 2**16, dtype=torch.bool), torch.zeros(500, dtype=torch.int64)
    rows, gate, ran = torch.ones(500, 2**16, dtype=torch.bool), threading.Event(), []
    thread = threading.Thread(target=lambda: gate.wait() and ran.append(True))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so that nothing takes the GIL away
    try:
        thread.start()
        gate.set()
        assert any(kernel.scatter((table,), index, (rows,)) and ran for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_nothing_is_leaked():
    x, index = torch.zeros(3, dtype=torch.uint8), torch.tensor([1])
    batch, bad = (3,), torch.zeros(4)

    def use():
        record = Child(x=x, batch_size=batch)
        record[index] = torch.cat([record, record])[index].to("cpu").contiguous()
        with pytest.raises(ValidationError):
            Child(x=bad, batch_size=batch)

    watched = [x, index, batch, bad, torch.uint8, Child, Child.__typedtd_plan__]
    use()
    before = [*map(sys.getrefcount, watched)]
    for _ in range(50):
        use()
    gc.collect()
    assert all(now <= then for now, then in zip(map(sys.getrefcount, watched), before, strict=True))


def forged(kinds=1 << KINDS[torch.int64], offset=0, rank=1, dims=(2,)):
    return struct.pack("=12q", kinds, 0, offset, rank, *dims, *[0] * (8 - len(dims)))


@pytest.mark.parametrize(
    "fields",
    [
        b"",
        forged()[:-1],
        forged(offset=1),
        forged(offset=-8),
        forged(offset=2**63 - 1),
        forged(dims=(3,)),
        forged(dims=(-1,)),
        forged(rank=2, dims=(2**32, 2**32)),
        forged(rank=8),
        forged(rank=-1),
        forged(rank=-9),
        forged(kinds=0),
        forged(kinds=-1),
        forged(kinds=1 << 15),
        forged(kinds=2**63 - 1),
        compile_field([torch.int64], (1,) * 8),
    ],
    ids=lambda _: "",
)
def test_fields_that_lie_outside_their_row_are_declined(fields):
    buffer, index = torch.zeros(4, 2, dtype=torch.int64), torch.tensor([3])
    assert kernel.gather((buffer,), index, fields=forged())
    assert kernel.gather((buffer,), index, fields=fields) is None
    assert kernel.scatter((buffer,), 3, (buffer[0] + 1,), fields) is None
    assert not buffer.any()


def test_any_arguments_at_all_are_answered():
    levels = [torch.full((size,), 1.0).double() for size in (32, 16, 1)]
    odd = [torch.full((16,), value).double() for value in (math.nan, math.inf, -1, 0)]
    tensors = [torch.tensor([0, 31]), torch.tensor([32]), torch.tensor([0.5, 9]).double(), *odd]
    tensors += [*levels, torch.empty(0), torch.tensor(1), torch.zeros(2).to_sparse()]
    tensors += [torch.zeros(1).expand(2**60), torch.empty(2**40, 0), torch.empty(2, device="meta")]
    plan = Child.__typedtd_plan__
    others = [
        None,
        True,
        -1,
        2**80,
        slice(1, None, 0),
        slice(0, 9, 2**62),
        b"x" * 96,
        forged(),
        {"x": odd[0]},
        (16,),
        {},
        dict.fromkeys(range(3)),
        int,
    ]
    others += [plan, plan._replace(fields=forged(-1, dims=(-40,))), plan._replace(keys=())]
    rng, native = random.Random(0), kernel.native

    def anything():
        tuples = [tuple(rng.choices(tensors, k=rng.randint(0, 3))), tuple(levels)]
        return rng.choice(rng.choice([tensors, others, [*tuples, (odd[0], *tuples[0])], [None]]))

    arities = {
        "interleave": 1,
        "fits": 3,
        "new": 4,
        "gather": 5,
        "scatter": 5,
        "join": 2,
        "set_weights": 4,
        "draw": 2,
    }
    for _ in range(3000):
        for name, count in arities.items():
            answer = getattr(native, name)(
                *[anything() for _ in range(count - (rng.random() < 0.02))]
            )
            assert answer is None or answer is True or isinstance(answer, (Tensor, dict))
        assert type(native.copy_if_plain(anything())) in (dict, type(None))
        assert native.bind_records(anything()) is None
