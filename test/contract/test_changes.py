"""Each change's verdict, which real files then confirm."""

import dataclasses
import enum
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
import torch
from annotated_types import Ge, Gt, Interval, Lt
from hypothesis import given, settings
from torch import Tensor

from typedtd import Finite, Floating, MetaData, NonTensor, TypedTensorDict, field, fill, schema_of
from typedtd._contract import changes
from typedtd.testing import records


def record(**fields):
    hints = {name: hint[0] if isinstance(hint, tuple) else hint for name, hint in fields.items()}
    defaults = {name: hint[1] for name, hint in fields.items() if isinstance(hint, tuple)}
    return type(TypedTensorDict)("R", (TypedTensorDict,), {"__annotations__": hints, **defaults})


def T(*extras):  # noqa: N802
    return Annotated[(Tensor, *extras)]


def info(*fields):
    return dataclasses.make_dataclass("Info", fields)


def matching(pattern):
    return Annotated[str, pydantic.Field(pattern=pattern)]


def model(**validators):
    return pydantic.create_model("Info", n=(int, ...), __validators__=validators)


def refusing(cls, value):
    raise ValueError


X = T(torch.float32, "")
CASES = [
    ({"a": X}, {"a": X, "b": X}, "code data"),
    ({"a": X}, {"a": X, "b": (X, fill(0))}, ""),
    ({"a": X}, {"a": X, "b": X | None}, ""),
    ({"a": X, "b": X}, {"a": X}, "code data"),
    ({"a": X}, {"b": X}, "code data"),
    ({"a": X}, {"b": (X, field(was="a"))}, "code"),
    ({"a": X}, {"b": (X, field(key="a"))}, "code"),
    ({"a": X}, {"a": T(torch.float64, "")}, "code data"),
    ({"a": X}, {"a": T(Floating, "")}, ""),
    ({"a": T(Floating, "")}, {"a": X}, "code data"),
    ({"a": T("3")}, {"a": T("4")}, "code data"),
    ({"a": T("3")}, {"a": T("n")}, ""),
    ({"a": T("3 2")}, {"a": T("... 2")}, ""),
    ({"a": T("... 2")}, {"a": T("_ 2")}, "code data"),
    ({"a": T("n")}, {"a": T("m")}, "code"),
    ({"a": T("n"), "b": T("m")}, {"a": T("n"), "b": T("n")}, "code data"),
    ({"a": T("n"), "b": T("n")}, {"a": T("n"), "b": T("m")}, ""),
    ({"a": T("n")}, {"a": T("~n")}, "code data"),
    ({"a": T(Floating, Ge(0))}, {"a": T(Floating, Gt(0))}, "data"),
    ({"a": T(Floating, Gt(0))}, {"a": T(Floating, Ge(-1))}, ""),
    ({"a": T(torch.int64, Gt(0))}, {"a": T(torch.int64, Ge(1))}, ""),
    ({"a": T(Floating, Interval(ge=0, le=1))}, {"a": T(Floating, Finite, Lt(2))}, ""),
    ({"a": X}, {"a": X | None}, "code"),
    ({"a": X | None}, {"a": X}, "code data"),
    ({"a": int}, {"a": str}, "code data"),
    ({"a": int}, {"a": int | str}, ""),
    ({"a": list[int]}, {"a": list[float]}, ""),
    ({"a": int}, {"a": MetaData[int | None]}, "code"),
    ({"a": int}, {"a": NonTensor[int]}, "code data"),
    ({"a": Literal["x", "y"]}, {"a": Literal["x"]}, "code data"),
    ({"a": enum.Enum("E", "A B")}, {"a": enum.Enum("E", "A B C")}, ""),
    ({"a": info(("n", int))}, {"a": info(("n", int), ("m", int, 0))}, ""),
    ({"a": info(("n", int))}, {"a": info(("n", int), ("m", int))}, "code data"),
    ({"a": record(x=X)}, {"a": record(x=T(torch.int64, ""))}, "code data"),
    ({"a": T("n")}, {"a": T("n"), "n": (int, 3)}, "code data"),
    (
        {"a": T("3"), "n": Annotated[int, Ge(0)]},
        {"a": T("n"), "n": Annotated[int, Ge(0)]},
        "code data",
    ),
    ({"a": T("n"), "m": int}, {"a": T("n"), "n": (int, field(key="m"))}, "code data"),
    ({"a": X}, {"a": X, "b": (T("n"), fill(0))}, "code data"),
    ({"a": T("n")}, {"a": T("n"), "b": (T("n"), fill(0))}, ""),
    ({"a": X}, {"a": X, "b": (T("", Gt(0)), fill(0))}, "data"),
    ({"a": (X | None, fill(0))}, {"a": X | None}, "code"),
    ({"a": matching("")}, {"a": matching("^never$")}, "code data"),
    ({"a": model()}, {"a": model(no=pydantic.field_validator("n")(refusing))}, "code data"),
    ({"a": enum.Enum("E", "A B")}, {"a": enum.Enum("E", "B A")}, "code"),
    ({"a": info(("n", int, 0))}, {"a": info(("n", int))}, "code"),
    ({"a": info(("n", int))}, {"a": info(("n", int | None))}, "code"),
    ({"a": info(("n", int))}, {"a": model()}, "code"),
    ({"a": list[int]}, {"a": list[int | None]}, "code"),
    ({"a": tuple[int, ...]}, {"a": tuple[int, Any]}, "code data"),
    ({"a": Literal["x"]}, {"a": Literal["x", "y"]}, ""),
    (
        {"a": NamedTuple("P", [("x", int), ("y", int)])},
        {"a": NamedTuple("P", [("y", int), ("x", int)])},
        "code",
    ),
]


@pytest.mark.parametrize(("before", "after", "breaks"), CASES)
def test_verdicts(tmp_path, before, after, breaks):
    old, new = record(**before), record(**after)
    found = list(changes(schema_of(old).to_dict(), schema_of(new).to_dict()))
    assert found
    assert {part for change in found for part in change.breaks} == set(breaks.split())
    assert not list(changes(schema_of(new).to_dict(), schema_of(new).to_dict()))

    @settings(max_examples=25)
    @given(records(old, [3]))
    def try_a_file(sample):
        sample.save(tmp_path / "old")
        try:
            new.load(tmp_path / "old").validate()
        except ValueError:
            failures.append(sample)

    failures = []
    try_a_file()
    assert bool(failures) == ("data" in breaks)
