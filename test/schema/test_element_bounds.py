"""Bounds that differ by element, in every place that knows constraints."""

import json
import math
import operator
import random
from typing import Annotated

import jsonschema
import numpy as np
import pydantic
import pytest
import torch
from annotated_types import Ge, Gt, Interval, Le, Lt, MultipleOf
from hypothesis import given, settings
from support import ROOT, refused
from torch import Tensor

from typedtd import Finite, Floating, SchemaError, TypedTensorDict, Unbatched, fill, schema_of
from typedtd._base.errors import FileFormatError
from typedtd._contract import build_class, changes, read_snapshot, snapshot_text, source_of
from typedtd._schema import constraints
from typedtd._schema.constraints import Constraints
from typedtd._stubs.records import hover_text
from typedtd.testing import records

INF = math.inf


class Arm(TypedTensorDict):
    joints: Annotated[Tensor, Floating, "3", Interval(ge=(-1, 5, -INF), le=(0.1, 6, INF)), Finite]
    image: Annotated[Tensor, torch.uint8, "2 height", Lt(((4,), (256,)))]
    path: Annotated[Tensor, torch.int64, "~steps 2", Interval(ge=(0, 2**60), lt=(3, 2**60 + 2))]
    table: Annotated[Tensor, torch.float32, Unbatched, "2 2", Gt(((0, 10), (20, 30)))]


def arms(*batch):
    return Arm.rand(batch, dims={"height": 5, "steps": 2})


def one(*extras, **body):
    hints = {"x": Annotated[(Tensor, *extras)]}
    return type(TypedTensorDict)("R", (TypedTensorDict,), {"__annotations__": hints, **body})


@pytest.mark.parametrize("batch", [(), (0,), (200,), (3, 4)])
def test_rand_is_valid(batch):
    assert arms(*batch).validate().batch_size == batch


def test_rand_spans_each_elements_range():
    drawn = arms(2000)
    assert drawn.image.amax((0, 2)).tolist() == [3, 255]
    assert drawn.path.values().amax(0).tolist() == [2, 2**60 + 1]
    assert drawn.joints.amin(0).tolist() == pytest.approx([-1, 5, 0], abs=0.02)


def test_messages_name_the_element():
    drawn = arms(4)
    drawn.image[2, 0, 3] = 4
    drawn.path.values()[7, 1] = 2**60 - 1
    drawn.table[1, 0] = 20
    with refused(
        "image: expected values < ((4,), (256,)), found 4 at [0, 3] (bound 4) in 1 row (2)",
        f"found {2**60 - 1} at [1] (bound {2**60}) in 1 row (3)",
        "found 20 at [1, 0] (bound 20)",
    ):
        drawn.validate()
    with refused("values <= (40 bounds from -1 to 38), found 0 at [0] (bound -1)"):
        one("40", Le(tuple(range(-1, 39)))).zeros([1]).validate()


def test_a_scan_in_pieces_keeps_the_spanned_dimensions_whole(monkeypatch):
    monkeypatch.setattr(constraints, "_PIECE", 1)
    row = arms().validate()
    row.image[1] = 200
    assert row.validate() is row


@pytest.mark.parametrize(
    "dtype",
    "bool uint8 int8 uint16 int64 uint64 float16 bfloat16 float32 float64".split(),  # noqa: SIM905
)
def test_each_element_is_judged_as_by_its_own_number(dtype):
    dtype, rng = getattr(torch, dtype), random.Random(0)
    pool = [-INF, -1e39, -300, -1, 0, 0.1, 0.5, 1, 100, 255, 256, 2**63, 1e39, INF]
    values = [0, 1, 100] + [0.1, -INF, INF, math.nan] * dtype.is_floating_point
    values = torch.tensor(values).to(dtype)

    def bad(limits, tensor):
        found = [offence.rows for offence in limits.offences(tensor, 2)]
        return found[0] if found else torch.zeros(tensor.shape, dtype=torch.bool)

    for name in ("gt", "ge", "lt", "le"):
        for bound in [pool, *[rng.sample(pool, 2) for _ in range(8)]]:
            each = [bad(Constraints(**{name: limit}), values[:, None]) for limit in bound]
            whole = bad(Constraints(**{name: tuple(bound)}), values[:, None].expand(-1, len(bound)))
            assert torch.equal(whole, torch.cat(each, 1))


def test_an_alias_is_refined_by_element():
    cls = one("2", Ge((0, 5)), Ge(3), Le([np.int64(7), 9]), Le((8, 8)))
    assert schema_of(cls).fields["x"].constraints == {"ge": (3, 5), "le": (7, 8)}


@pytest.mark.parametrize(
    ("extras", "phrase"),
    [
        (("3", Ge((0, 1))), "shape [2] does not fit the shape '3'"),
        (("n", Ge((0, 1))), "fixed sizes"),
        (("2 ~n", Ge(((0,), (1,)))), "does not fit"),
        (("2 ...", Ge((0,))), "does not fit"),
        (("2", Ge(((0, 1), (0, 1)))), "does not fit"),
        ((Ge((0, 1)),), "no declared shape"),
        (("2 2", Ge(((0, 1), (0,)))), "rows of one length"),
        (("0", Ge(())), "no empty one"),
        (("2", Ge((0, math.nan))), "must be a number"),
        (("2", Ge(np.zeros(2))), "tolist()"),
        (("2", Ge((0, 1)), Ge((0, 1, 2))), "shapes [2] and [3]"),
        (("2", MultipleOf((2, 3))), "one MultipleOf"),
        (("2", torch.int64, Gt((0, 1)), Lt(2)), "no int64 satisfies {'gt': 1, 'lt': 2}"),
    ],
)
def test_malformed(extras, phrase):
    with refused("R.x", phrase, error=SchemaError):
        one(*extras)


def test_compiled_code_checks_them():
    class Checked(TypedTensorDict, check_values=True):
        x: Annotated[Tensor, torch.int64, "2", Lt((2, 5))]
        y: Annotated[Tensor, torch.float32, "2", Ge((-INF, 0.5))]

    total = torch.compile(
        lambda x: Checked(x=x, y=x.float()).x.sum(), fullgraph=True, backend="eager"
    )
    assert total(torch.tensor([[1, 4]])) == 5
    with pytest.raises(RuntimeError, match=r"values < \(2, 5\)"):
        total(torch.tensor([[4, 1]]))


def test_snapshot_source_and_file(tmp_path):
    long = one("2 30", Le((tuple(range(1000, 1030)), (INF,) * 30)), Ge((0.5,)))
    for cls in (Arm, long):
        data, path = schema_of(cls).to_dict(), tmp_path / "a.json"
        path.write_text(snapshot_text(data))
        described = json.loads((ROOT / "docs" / "snapshot.schema.json").read_text())
        jsonschema.validate(json.loads(path.read_text()), described)
        assert schema_of(build_class(read_snapshot(path))).to_dict() == data
        space = {"__name__": __name__}
        exec(source_of(data), space)
        assert schema_of(space[cls.__name__]).to_dict() == data
    drawn = arms(3)
    drawn.save(tmp_path / "a.safetensors")
    assert torch.equal(Arm.load(tmp_path / "a.safetensors").validate().joints, drawn.joints)


@pytest.mark.parametrize("bound", [[0, "import os"], [[0], 1], [], [0, 1, 2]])
def test_a_snapshots_bound_is_checked(bound, tmp_path):
    data = schema_of(one("2", Ge(0))).to_dict()
    data["fields"][0]["constraints"]["ge"] = bound
    (tmp_path / "a.json").write_text(snapshot_text(data))
    with refused("bound", error=FileFormatError):
        read_snapshot(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ([Le((1, 2))], [Le((1, INF))], "compatible"),
        ([Le((1, 2))], [Le(2)], "compatible"),
        ([Le(1)], [Le((1, 2))], "compatible"),
        ([Le((1, 2))], [], "compatible"),
        ([torch.int64, Lt((2, 3))], [torch.int64, Le((1, 2))], "compatible"),
        ([Ge(0), Le((1, 2))], [Finite], "compatible"),
        ([Ge(0), Le((1, INF))], [Finite], "breaks stored data"),
        ([Le((1, 2))], [Le((2, 1))], "breaks stored data"),
        ([Le(2)], [Le((1, 2))], "breaks stored data"),
        ([], [Le((INF, 2))], "breaks stored data"),
    ],
)
def test_changes(old, new, verdict):
    [change] = changes(*[schema_of(one("2", *extras)).to_dict() for extras in (old, new)])
    assert change.verdict == verdict


def test_changes_of_shape_and_defaults():
    old, new = (schema_of(one(str(n), Le((1,) * n))).to_dict() for n in (2, 3))
    assert "constraints le=(1, 1) became le=(1, 1, 1)" in [c.text for c in changes(old, new)]
    added = schema_of(one("2", Ge((0, 1)), x=fill(0))).to_dict()
    [change] = changes({**added, "fields": []}, added)
    assert "out of its bounds" in change.text


def test_hover_text():
    assert hover_text(schema_of(Arm).fields["image"]).endswith("< ((4,), (256,))")


@settings(max_examples=15, deadline=None)
@given(records(Arm))
def test_hypothesis(drawn):
    assert operator.le(drawn.image[..., 0, :], 3).all()


def test_pydantic_json_schema():
    cls = one(torch.float32, "n 2", Ge(0), Le((1, INF)))
    described = pydantic.TypeAdapter(cls).json_schema()
    json.dumps(described, allow_nan=False)
    check = jsonschema.Draft202012Validator(described["properties"]["x"]["anyOf"][1]).is_valid
    assert check([[1, 99], [0, 0]])
    assert not any(map(check, ([[2, 0]], [[0, -1]], [[0, 0, 0]])))
