"""What is special to packed rows. The behavioural suite in test/record runs over them too."""

import pickle
import threading
from contextlib import nullcontext
from functools import partial
from typing import Annotated

import pytest
import safetensors.torch
import torch
from annotated_types import Ge
from hypothesis import given
from hypothesis import strategies as st
from support import (
    ROOT,
    TRANSFORMS,
    Inner,
    Mixed,
    assert_rows,
    ids_of,
    listed,
    mixed,
    refused,
    without_kernel,
)
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import typedtd
from typedtd import Floating, MetaData, TensorDict, TypedTensorDict, field, fill
from typedtd._storage.packed import block_of

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float32, torch.int64]
DTYPES += [torch.float64, torch.complex64, torch.complex128, torch.uint32, torch.float8_e5m2]


class Small(TypedTensorDict):
    id: Annotated[Tensor, torch.int64, ""]
    flag: Annotated[Tensor, torch.bool, ""]
    inner: Inner
    tag: MetaData[str]


def small(ids):
    inner = Inner(x=torch.stack([ids, -ids], -1).float(), batch_size=ids.shape)
    return Small(id=ids.clone(), flag=ids % 2 == 0, inner=inner, tag="t", batch_size=ids.shape)


def packed(ids):
    return small(ids).consolidate(layout="rows")


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_field_that_is_first_read_under_a_transform_stays_real(transform):
    record = packed(ids_of(3))

    def use(weight):
        return ((record.contiguous().inner.x + record.inner.x) * weight).sum()

    TRANSFORMS[transform](use, torch.ones(2))
    record[0] = small(torch.tensor(7))
    assert type(record.inner.x) is Tensor
    assert record[torch.tensor([1, 0])].inner.x.tolist() == [[1, -1], [7, -7]]


def test_rows_that_were_taken_under_a_mode_stay_real():
    with FlopCounterMode(display=False):
        record = packed(ids_of(3))[1:]
    TRANSFORMS["export"](lambda weight: (record.inner.x * weight).sum(), torch.ones(2))
    assert record.inner.x.tolist() == [[1, -1], [2, -2]]


def overwritten(record):
    record[0] = packed(ids_of(3))[2]
    return record


USES = {
    "slice": lambda record: record[:2],
    "gather": lambda record: record[torch.tensor([2, 0])].contiguous(),
    "to": lambda record: record.to("cpu"),
    "clone": lambda record: record.clone(),
    "cat": lambda record: torch.cat([record, record]),
    "split": lambda record: record.split(2)[1],
    "pack": lambda record: record.contiguous().consolidate(layout="rows"),
    "write": overwritten,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("make", [packed, small])
def test_a_graph_follows_its_input(make, use, pre_dispatch):
    graph = make_fx(lambda rows: use(rows).inner.x, pre_dispatch=pre_dispatch)(make(ids_of(3)))
    assert graph(make(ids_of(3) + 5)).equal(use(make(ids_of(3) + 5)).inner.x)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_a_trace_reads_packed_rows():
    record = packed(ids_of(3))
    traced = torch.jit.trace(lambda index: record[index].inner.x, torch.tensor([0, 1]))
    assert traced(torch.tensor([2, 1])).tolist() == [[2, -2], [1, -1]]


@pytest.mark.parametrize("use", ["gather", "slice"])
def test_selective_checkpoints_see_the_same_calls_twice(use):
    def gradient(record):
        def loss(weight):
            return (USES[use](record).inner.x.float() @ weight).sin().sum()

        weight = torch.ones(2, 2, requires_grad=True)
        saved = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        checkpoint(loss, weight, use_reentrant=False, context_fn=saved).backward()
        return weight.grad

    assert gradient(packed(ids_of(3))).equal(gradient(small(ids_of(3))))


def assert_small(record, ids):
    typedtd.assert_close(record, small(ids), 0, 0)


@given(
    st.lists(
        st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=2)),
        min_size=1,
        max_size=6,
    ),
    st.lists(st.integers(0, 3), max_size=2),
)
def test_every_dtype_and_shape(tmp_path_factory, fields, batch):
    tensors = {
        f"f{at}": (torch.rand([*batch, *row]) * 9).to(dtype)
        for at, (dtype, row) in enumerate(fields)
    }
    path, record = tmp_path_factory.getbasetemp() / "r", TensorDict(tensors, batch)
    record.save(path, layout="rows")
    same = record.consolidate(layout="rows")
    copies = [
        same,
        same.clone(),
        same.contiguous(),
        record.consolidate(),
        torch.stack([same, same])[1],
    ]
    copies += [pickle.loads(pickle.dumps(r, protocol)) for r in (same, record) for protocol in [5]]
    for copy in [*copies, typedtd.load(path, verify=True)]:
        assert listed(copy.to_dict()) == listed(tensors)


OPERATIONS = {
    "integer": lambda x: x[1],
    "slice": lambda x: x[1:, ::2],
    "tensor": lambda x: x[torch.tensor([2, 0])],
    "tuple": lambda x: x[[0, -1], [1, 2]],
    "stack": lambda x: torch.stack([x, x], 1),
    "cat": lambda x: torch.cat([x, x[:, :1]], 1),
    "clone": lambda x: x.transpose(0, 1).clone(),
    "split": lambda x: x.split(2)[1],
    "reshape": lambda x: x.reshape(-1).flip(0),
    "to": lambda x: x.to("cpu"),
    "pickle": lambda x: pickle.loads(pickle.dumps(x[1:])),
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_results_stay_packed(operation):
    ids = ids_of(3, 4)
    for make in (packed, lambda ids: mixed(ids).consolidate(layout="rows")):
        assert operation(make(ids)).layout == "rows"
    assert_small(operation(packed(ids)), operation(ids))


@pytest.mark.parametrize("index", [[4, 1, 1], [-1], [], [6]])
def test_rows_that_are_made_contiguous_at_once_are_the_same(index):
    record, index = packed(ids_of(6)), torch.tensor(index, dtype=torch.int64)
    if 6 in index:
        with pytest.raises(IndexError, match="out of bounds"):
            record[index].contiguous()
        return
    rows = record[index].contiguous()
    assert listed(rows.to_dict()) == listed(packed(ids_of(6)[index]).to_dict())
    assert rows.id.is_contiguous()
    assert block_of(rows) is None
    assert block_of(record[index]) is not None


def test_one_torch_call_whatever_the_fields():
    record, index = packed(ids_of(6)), torch.tensor([4, 1])
    with without_kernel(), torch.profiler.profile() as profile:
        rows = record[index]
        record[:2] = rows
        torch.cat([rows, rows]).clone().to("meta")
    calls = [event.name for event in profile.events() if event.cpu_parent is None]
    assert [calls.count(f"aten::{name}") for name in ("index_select", "copy_", "cat", "clone")] == [
        1
    ] * 4
    assert "aten::unbind" not in calls  # no view has been made


CHANGES = {
    "rebind": lambda r: setattr(r, "id", r.id + 10),
    "rebind a nested field": lambda r: setattr(r.inner, "x", r.inner.x + 10),
    "rebind a nested record": lambda r: setattr(r, "inner", r.inner * 2),
    "rebind metadata": lambda r: setattr(r, "tag", "other"),
    "in place": lambda r: r.id.add_(10),
    "augmented": lambda r: exec("r.inner.x += 1"),
    "row": lambda r: r.__setitem__(1, r[2]),
    "overlapping rows": lambda r: r.__setitem__(slice(1, None), r[:-1]),
    "row that is not packed": lambda r: r.__setitem__(-1, small(torch.tensor(9))),
    "mask": lambda r: setattr(r[r.flag], "id", 7),
    "through a copy": lambda r: r.copy().update_(id=3).set("id", r.id + 1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_field_never_disagrees_with_its_buffer(change):
    ours, expected = packed(ids_of(4)), small(ids_of(4))
    change(ours), change(expected)
    ours[0] = ours[3]
    expected[0] = expected[3]
    for same in (ours, ours[:], ours.clone(), torch.cat([ours]), pickle.loads(pickle.dumps(ours))):
        typedtd.assert_close(same, expected, 0, 0)


def test_adding_and_removing_keys():
    record = packed(ids_of(3)).to_tensordict().consolidate(layout="rows")
    record["inner", "y"] = ids_of(3)
    del record["flag"]
    assert record.layout == "fields"
    assert set(record[1:].keys(True, True)) == {"id", ("inner", "x"), ("inner", "y")}


@pytest.mark.usefixtures("either_path")
def test_rows_are_checked():
    class Counts(TypedTensorDict, check_values=True):
        n: Annotated[Tensor, torch.int64, "", Ge(0)]

    record, row = packed(ids_of(3)), small(torch.tensor(9))
    for wrong in (row.replace(tag="other"), row.replace(tag="other").consolidate(layout="rows")):
        with refused("tag:", unchanged=record):
            record[0] = wrong
    with refused("inner.x: expected float32", unchanged=record):
        record[0] = row.to_tensordict().set(("inner", "x"), torch.ones(2).double())
    with refused("out of bounds", error=IndexError, unchanged=record):
        record[torch.tensor([0, 3])] = record[:2]
    counts = Counts.zeros([2], layout="rows")
    bad = counts.clone()
    bad.n.sub_(1)
    with refused("n: expected values >= 0", unchanged=counts):
        counts[0] = bad[0]


@pytest.mark.parametrize(
    "index",
    [2, -1, slice(1, 3), slice(-2, 99), slice(3, 1), slice(0, 4, 2), [3, 0], (0, 1), (..., 1)],
    ids=repr,
)
@pytest.mark.parametrize("width", [2, 30_000], ids=["few", "many"])
@pytest.mark.usefixtures("either_path")
def test_writing_rows_that_are_not_packed(index, width):
    ids = torch.arange(4 * width).view(4, width)
    record = packed(ids)
    for shift in (100, 200):
        ids[index] = written = ids[index] + shift
        record[index] = small(written)
        assert_small(record, ids)
    wrong = TensorDict(small(written).to_dict() | {"id": written + 0.5}, written.shape)
    with pytest.raises(typedtd.ValidationError, match="id: expected int64"):
        record[index] = wrong
    assert_small(record, ids)


@pytest.mark.usefixtures("either_path")
def test_writing_a_records_own_rows_over_each_other():
    record = packed(torch.arange(5))
    record[1:] = Small(**record[:4])
    assert_small(record, torch.tensor([0, 0, 1, 2, 3]))


@pytest.mark.parametrize("build", [small, packed])
@pytest.mark.usefixtures("either_path")
def test_writing_at_positions_that_are_a_field(build):
    record = packed(torch.tensor([1, 2, 3, 0]))
    record[record.id[:2]] = build(torch.tensor([0, 3]))
    assert_small(record, torch.tensor([1, 0, 3, 0]))


@pytest.mark.parametrize("make", [small, mixed, lambda ids: mixed(ids).consolidate(layout="rows")])
@pytest.mark.parametrize("write", ["__setitem__", "update_at_"])
@pytest.mark.usefixtures("either_path")
def test_positions_that_are_a_field_on_the_other_paths(make, write):
    record, rows = make(torch.tensor([1, 2, 3, 0])), make(torch.tensor([0, 3]))
    arguments = (record.id[:2], rows)
    getattr(record, write)(*arguments[:: 1 if write == "__setitem__" else -1])
    typedtd.assert_close(record, make(torch.tensor([1, 0, 3, 0])), 0, 0)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("path", [nullcontext, without_kernel])
def test_threads_write_rows_side_by_side(path):
    def write(record, start):
        for row in range(start, 200, 4):
            record[row] = small(torch.tensor(row))

    for _ in range(5):  # the first writes make the views
        record = packed(ids_of(200) * 0)
        threads = [threading.Thread(target=write, args=[record, start]) for start in range(4)]
        with path():
            [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert_small(record, ids_of(200))


def test_contiguous_gives_independent_fields():
    record = packed(ids_of(3))
    ordinary = record.contiguous()
    assert (ordinary.layout, ordinary.is_contiguous(), record.is_contiguous()) == (
        "fields",
        True,
        False,
    )
    weight = torch.ones(2, requires_grad=True)
    loss = (ordinary.inner.x * weight).sum()
    ordinary.id.add_(1)
    loss.backward()
    assert_small(record, ids_of(3))


def test_autograd_is_not_lost():
    weight = torch.ones(3, 2, requires_grad=True)
    record = small(ids_of(3)).replace(inner=Inner(x=weight * 2)).consolidate(layout="rows")
    record[1:].inner.x.sum().backward()
    assert weight.grad[:, 0].tolist() == [0, 2, 2]
    record = packed(ids_of(3))
    record.inner.x.requires_grad_()
    torch.cat([record[1:], record.clone()]).inner.x.sum().backward()
    assert record.inner.x.grad[:, 0].tolist() == [1, 2, 2]


def test_reading_under_compile():
    torch.compiler.reset()
    step = torch.compile(lambda r: r.inner.x.sum(-1) + r.id, backend="aot_eager", fullgraph=True)
    assert step(packed(ids_of(3)).contiguous()).tolist() == [0, 1, 2]
    lenient = torch.compile(lambda r: r[1:].inner.x[:, 0] + r.id[1:], backend="aot_eager")
    assert lenient(packed(ids_of(3))).tolist() == [2, 4]


def test_zeros():
    dims = {"length": 2, "members": 3}
    record = Mixed.zeros([2], dims=dims, layout="rows", note="", tag="t", names=["n"])
    assert (record.layout, record.crowd.names) == ("rows", ["n", None])
    record[0] = mixed(torch.tensor(2)).replace(tag="t", table=torch.zeros(3))
    typedtd.assert_close(record[1], Mixed.zeros([], dims=dims, note="", tag="t"))
    with pytest.raises(ValueError, match="'fields' or 'rows'"):
        Inner.zeros([2], layout="columns")


def test_files(tmp_path, build):
    ids, path = ids_of(2, 3), tmp_path / "r.safetensors"
    build(ids).save(path, layout="rows")
    assert "rows" in safetensors.torch.load_file(path)
    for loaded in (Mixed.load(path, verify=True), typedtd.load(path)):
        assert loaded.layout == "rows"
        assert_rows(loaded, ids)
        loaded.mul_(0)


def test_files_and_pickles_of_an_earlier_class(tmp_path, monkeypatch):
    class Later(TypedTensorDict, version=2):
        y: Annotated[Tensor, Floating, "2"] = field(was="x")
        z: Annotated[Tensor, torch.int8, ""] = fill(3)

    record = Inner.rand([4]).consolidate(layout="rows")
    record.save(tmp_path / "r", layout="rows")
    pickled = pickle.dumps(record)
    monkeypatch.setattr("support.Inner", Later)
    for later in (Later.load(tmp_path / "r"), pickle.loads(pickled)):
        assert later[1:].y.equal(record.x[1:])
        assert later.z.tolist() == [3] * 4


def test_golden_file():
    loaded = Mixed.load(ROOT / "test/io/golden/rows-v1.safetensors", verify=True)
    assert loaded.layout == "rows"
    assert_rows(loaded, ids_of(2, 3))
    with torch.serialization.safe_globals([Mixed, Inner]):
        assert_rows(torch.load(ROOT / "test/storage/golden/rows-v1.pt"), ids_of(2, 3))


def nested():
    return TensorDict({"a": ids_of(4, 2), "n": {"x": ids_of(4, 2)}}, [4], device="cpu")


def mapped_and_written(record):
    record["n"].memmap_()
    record["n", "x"].fill_(7)


NESTED_CHANGES = {
    "memmap_": mapped_and_written,
    "names": lambda r: r["n"].rename_("t"),
    "device": lambda r: r["n"].clear_device_(),
    "batch size": lambda r: setattr(r["n"], "batch_size", [4, 2]),
    "outer batch size": lambda r: r.auto_batch_size_(),
}


@pytest.mark.parametrize("change", NESTED_CHANGES.values(), ids=NESTED_CHANGES)
def test_a_change_to_a_nested_record_is_kept(change):
    ours, expected = nested().consolidate(layout="rows"), nested()
    change(ours), change(expected)
    for found, wanted in [(ours[1:], expected[1:]), (ours.clone(), expected.clone())]:
        typedtd.assert_close(found, wanted, 0, 0)
        for fact in ("names", "device", "batch_size"):
            assert getattr(found["n"], fact) == getattr(wanted["n"], fact)


def test_names_and_devices_of_the_whole_keep_it_packed():
    record = nested().consolidate(layout="rows").rename_("t").clear_device_()
    assert (record.layout, record[1:]["n"].names, record[1:]["n"].device) == ("rows", ["t"], None)


def test_packing_keeps_a_nested_records_own_names(tmp_path):
    record = nested()
    record["n"].rename_("t")
    record.save(tmp_path / "r", layout="rows")
    for same in (record.consolidate(layout="rows"), typedtd.load(tmp_path / "r")):
        assert (same.layout, same[1:]["n"].names) == ("rows", ["t"])


def test_a_migration_to_another_view_of_the_same_bytes(tmp_path):
    class Later(TypedTensorDict, version=2):
        x: Tensor

        @typedtd.migration(from_version=1)
        def transposed(old):  # noqa: N805
            return old.replace(x=old["x"].mT)

    class Earlier(TypedTensorDict):
        x: Tensor

    Earlier(x=ids_of(3, 2, 2), batch_size=[3]).save(tmp_path / "r", layout="rows")
    assert Later.load(tmp_path / "r").x.equal(ids_of(3, 2, 2).mT)


def test_rows_packed_in_inference_mode_take_writes_whatever_was_read_there():
    with torch.inference_mode():
        record = TensorDict(a=torch.zeros(3), batch_size=[3]).consolidate(layout="rows")
        assert not record["a"].any()
    record[1] = TensorDict(a=torch.ones(()))
    assert record["a"].tolist() == [0, 1, 0]
