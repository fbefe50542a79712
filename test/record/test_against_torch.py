"""Every storage and kind of leaf must do what torch does to a tensor of row ids."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from support import Inner, Mixed, assert_rows, ids_of, mixed

import typedtd

batches = st.lists(st.integers(0, 3) | st.integers(2, 4), max_size=3).map(tuple)


@st.composite
def indices(draw, batch):
    """Any index that torch takes, as (ours, the same in torch's own spelling)."""
    items, dim, ellipsis = [], 0, False
    count = draw(st.integers(0, 3))
    while dim < len(batch) and (ellipsis or draw(st.integers(0, 4))):
        size = batch[dim]
        kinds = ["slice", "none", "bool", "mask"] + ["int", "tensor", "list", "array"] * (size > 0)
        kind = draw(st.sampled_from(kinds + ["..."] * (not ellipsis)))
        position = st.integers(-size, max(size - 1, 0))
        if kind == "...":
            items.append((..., ...))
            ellipsis, dim = True, draw(st.integers(dim, len(batch)))
        elif kind in ("none", "bool"):
            items += [(None, None) if kind == "none" else (True, True)] * (len(items) < 5)
        elif kind == "mask":
            shape = batch[dim : dim + draw(st.integers(1, 2))]
            flags = draw(st.lists(st.booleans(), min_size=(n := int(np.prod(shape))), max_size=n))
            mask = torch.tensor(flags, dtype=torch.bool).view(shape)
            items.append((mask.numpy() if draw(st.booleans()) else mask, mask))
            dim += len(shape)
        else:
            if kind == "slice":
                ends = st.none() | st.integers(-5, 5)
                item = theirs = slice(draw(ends), draw(ends), draw(st.sampled_from([None, 1, 2])))
            elif kind == "int":
                theirs = draw(position)
                item = draw(st.sampled_from([int, np.int64, torch.tensor]))(theirs)
            else:
                rows = draw(st.lists(position, min_size=count, max_size=count))
                theirs = torch.tensor(rows, dtype=torch.int64)
                theirs = theirs[:, None] if kind == "tensor" and draw(st.booleans()) else theirs
                item = {"tensor": theirs, "list": rows, "array": theirs.numpy()}[kind]
            items.append((item, theirs))
            dim += 1
    ours, theirs = (tuple(item[side] for item in items) for side in (0, 1))
    return (ours[0], theirs[0]) if len(items) == 1 else (ours, theirs)


@st.composite
def indexed(draw):
    ids = ids_of(*draw(batches))
    ours, theirs = draw(indices(ids.shape))
    try:
        ids[theirs]
    except IndexError:  # index tensors that do not broadcast
        assume(False)
    return ids, ours, theirs


@given(indexed())
def test_reading_rows(build, case):
    ids, ours, theirs = case
    assert_rows(build(ids)[ours], ids[theirs])


@given(indexed())
def test_reading_through_at(case):
    ids, ours, theirs = case
    assert_rows(mixed(ids).at[ours], ids[theirs])


@given(indexed(), st.sampled_from([100, 101]), st.booleans())
@pytest.mark.usefixtures("either_path")
def test_writing_rows(build, case, start, broadcast):
    ids, ours, theirs = case
    assume(ids[theirs].unique().numel() == ids[theirs].numel())
    record = build(ids)
    incoming = torch.tensor(start) if broadcast else ids[theirs] + start
    record[ours] = mixed(incoming)
    ids[theirs] = incoming
    assert_rows(record, ids)


@given(indexed())
@pytest.mark.usefixtures("either_path")
def test_writing_through_at(case):
    ids, ours, theirs = case
    assume(ids[theirs].unique().numel() == ids[theirs].numel())
    record = mixed(ids)
    record.at[ours].update_(mixed(ids[theirs] + 101))
    ids[theirs] += 101
    assert_rows(record, ids)


@given(indexed())
def test_names_stay_with_their_dimensions(case):
    ids, ours, theirs = case
    assume(ids[theirs].numel())
    record = mixed(ids, names=list("abc"[: ids.ndim]))[ours]
    assert record.crowd.names == [*record.names, None]
    assert len(record.names) == ids[theirs].ndim
    for dim, name in enumerate(record.names):
        if name is not None:  # then its coordinate varies along that dimension alone
            coordinate = torch.unravel_index(ids, ids.shape)["abc".index(name)][theirs]
            along = coordinate.movedim(dim, 0).reshape(coordinate.shape[dim], -1)
            assert (along == along[:, :1]).all()


@given(batches, st.integers(1, 3), st.data())
def test_stack(build, batch, count, data):
    dim = data.draw(st.integers(-len(batch) - 1, len(batch)))
    parts = [ids_of(*batch, start=101 * at) for at in range(count)]
    assert_rows(torch.stack([build(ids) for ids in parts], dim), torch.stack(parts, dim))


@given(batches.filter(len), st.lists(st.integers(0, 3), min_size=1, max_size=3), st.data())
def test_cat(build, batch, sizes, data):
    dim = data.draw(st.integers(-len(batch), len(batch) - 1))
    shapes = [[n if d == dim % len(batch) else s for d, s in enumerate(batch)] for n in sizes]
    parts = [ids_of(*shape, start=101 * at) for at, shape in enumerate(shapes)]
    assert_rows(typedtd.cat([build(ids) for ids in parts], dim), torch.cat(parts, dim))


OPERATIONS = {
    "reshape": lambda x: x.reshape(2, -1, 3),
    "reshape by a list": lambda x: x.reshape([12]),
    "reshape a slice": lambda x: x[:, ::2].reshape(-1),
    "reshape to a single row": lambda x: x[:1, :1].reshape(()),
    "reshape a single row": lambda x: x[1, 1].reshape(1, 1),
    "reshape no rows": lambda x: x[:0].reshape(2, 0),
    "flatten": lambda x: x.flatten(),
    "flatten a single row": lambda x: x[0, 1].flatten(),
    "view": lambda x: x.contiguous().view(2, -1),
    "unflatten": lambda x: x.unflatten(1, (-1, 2)),
    "torch.unflatten": lambda x: torch.unflatten(x, -1, sizes=(2, 2)),
    "squeeze": lambda x: x[:1, None, :1].squeeze(),
    "squeeze some": lambda x: torch.squeeze(x[:1, None], (0, -1)),
    "squeeze nothing": lambda x: x[0, 0].squeeze(),
    "unsqueeze": lambda x: x.unsqueeze(-1).unsqueeze(0),
    "permute": lambda x: x.unflatten(1, (2, 2)).permute(2, 0, -2),
    "transpose": lambda x: torch.transpose(x, -1, 0),
    "swapaxes": lambda x: torch.swapaxes(x, axis0=0, axis1=1).swapdims(0, 0),
    "movedim": lambda x: x[None].movedim((0, 1), (2, 1)).moveaxis(-1, 0),
    "flip": lambda x: torch.flip(x, [0, -1]),
    "fliplr and flipud": lambda x: x.fliplr()[1:].flipud(),
    "roll": lambda x: x.roll((1, -2), (0, 1)),
    "roll through": lambda x: torch.roll(x, 5),
    **{f"rot90 {k}": lambda x, k=k: x.rot90(k, (1, 0)) for k in range(-1, 3)},
    "narrow": lambda x: x.narrow(-1, -3, 2),
    "tile": lambda x: torch.tile(x, (2,)).tile((2, 1, 1)),
    "repeat": lambda x: x.repeat(2, 0, 3),
    "repeat_interleave": lambda x: x.repeat_interleave(2),
    "repeat_interleave by rows": lambda x: x.repeat_interleave(torch.tensor([2, 0, 1]), dim=0),
    "expand": lambda x: x[:, :1].expand(2, -1, 3),
    "expand a single row": lambda x: x[1, 2].expand(2, 3),
    "expand_as": lambda x: x[0].expand_as(x),
    "broadcast_to": lambda x: torch.broadcast_to(x, (1, 3, 4)),
    "atleast": lambda x: torch.atleast_2d(torch.atleast_1d(x[0, 1])),
    "gather": lambda x: torch.gather(x, 1, torch.tensor([[3, 0], [1, 1]])),
    "masked_select": lambda x: x.masked_select(ids_of(3, 4) % 5 == 1),
    "where": lambda x: torch.where(ids_of(3, 4) % 3 == 0, x, x.flip([0, 1])),
    "where, broadcast": lambda x: x.where(ids_of(3, 1) > 0, x[0].flip(0)),
    "contiguous": lambda x: x.transpose(0, 1).contiguous(),
    "clone": lambda x: x.clone(),
    "detach": lambda x: x.detach(),
    "to": lambda x: x.to("cpu"),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x[1:])),
    "add nothing": lambda x: x + 0,
    "multiply by ones": lambda x: x * 1 - x + x,
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_operations(build, operation):
    ids = ids_of(3, 4)
    record = build(ids)
    result = operation(record)
    assert isinstance(result, Mixed) is isinstance(record, Mixed)
    assert_rows(result, operation(ids))


@pytest.mark.parametrize("title", OPERATIONS)
def test_names_follow_operations(build, title):
    operation, mixes_rows = OPERATIONS[title], title.startswith(("roll through", "gather", "where"))
    ids, record = ids_of(3, 4), build(ids_of(3, 4)).rename("a", "b")
    result = operation(record)
    assert len(result.names) == result.ndim
    assert result["crowd"].names == [*result.names, None]
    assert result["inner"].names == result.names
    for dim, name in enumerate(result.names):
        if name is not None and result.numel() and not mixes_rows:  # a step along it moves no other
            other = torch.unravel_index(operation(ids), ids.shape)["ba".index(name)]
            assert (other == other.narrow(dim, 0, 1)).all()


CUTS = {
    "unbind": lambda x: x.unbind(-1),
    "iterate": list,
    "split": lambda x: x.split(2),
    "split by sizes": lambda x: x.split([1, 0, 3], dim=1),
    "chunk": lambda x: x.chunk(3, 1),
    "chunk unevenly": lambda x: torch.chunk(x, 3, -1),
    "torch.split": lambda x: torch.split(x, 3, dim=1),
    "tensor_split": lambda x: x.tensor_split(3, 1),
    "tensor_split at": lambda x: torch.tensor_split(x, [3, 1, -1, 9], 1),
    "unbind nothing": lambda x: x[:0].unbind(0),
}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_cuts(build, cut):
    ids = ids_of(3, 4)
    for piece, expected in zip(cut(build(ids)), cut(ids), strict=True):
        assert_rows(piece, expected)


@given(batch=batches)
def test_file_round_trip(build, tmp_path_factory, batch):
    path, ids = tmp_path_factory.mktemp("trip") / "r.safetensors", ids_of(*batch)
    build(ids).save(path)
    assert_rows(Mixed.load(path, verify=True), ids)
    assert_rows(typedtd.load(path), ids)


def test_torch_load_with_weights_only(build):
    ids, buffer = ids_of(2, 3), io.BytesIO()
    torch.save(build(ids), buffer)
    with torch.serialization.safe_globals([Mixed, Inner]):
        assert_rows(torch.load(io.BytesIO(buffer.getvalue())), ids)


def test_slices_are_views_and_index_tensors_copy():
    ids = ids_of(6)
    record = mixed(ids)
    copy = record[torch.tensor([0, 1])]
    copy[0] = mixed(torch.tensor(40))
    record.clone()[1] = mixed(torch.tensor(41))
    (record + 0)[1] = mixed(torch.tensor(41))
    assert_rows(record, ids)
    record[2:5][1] = mixed(torch.tensor(43))
    ids[3] = 43
    assert_rows(record, ids)


@pytest.mark.usefixtures("either_path")
def test_overlapping_write():
    ids = ids_of(5) * 4 + 1
    record = mixed(ids)
    record[1:] = record[:-1]
    assert_rows(record, torch.cat([ids[:1], ids[:-1]]))


@pytest.mark.parametrize(
    "index", [3, (0, 0, 0), (..., ...), torch.tensor([0, 7]), torch.ones(4).bool(), 1.5, [0.5]]
)
@pytest.mark.usefixtures("either_path")
def test_bad_indices_change_nothing(index):
    ids = ids_of(3, 2)
    record = mixed(ids)
    with pytest.raises(IndexError):
        record[index]
    with pytest.raises(IndexError):
        record[index] = 0
    assert_rows(record, ids)


@pytest.mark.parametrize("alias", [lambda x: x.detach(), lambda x: x.to("cpu")])
def test_a_result_that_shares_tensors_shares_whole_rows(alias):
    ids = ids_of(3)
    record = mixed(ids)
    alias(record)[1] = mixed(torch.tensor(41))
    with pytest.raises(typedtd.ValidationError, match="in a view"):
        alias(record[1:])[0] = mixed(torch.tensor(42))
    assert_rows(record, torch.tensor([0, 41, 2]))
