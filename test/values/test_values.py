"""Metadata and per-row values: checking them, and getting them back from a file."""

import dataclasses
import datetime as dt
import enum
import ipaddress
import subprocess
import sys
import threading
from collections import OrderedDict, deque
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import numpy as np
import pydantic
import pytest
import torch
from annotated_types import Gt
from hypothesis import given
from hypothesis import strategies as st
from support import refused
from typing_extensions import TypedDict

import typedtd
from typedtd import MetaData, NonTensor, TensorDict, TypedTensorDict


class Colour(enum.Enum):
    RED = "red"
    PAIR = (1, 2)


@dataclasses.dataclass
class Camera:
    size: tuple[int, int]
    colour: Colour = Colour.RED
    gain: float = 1.0
    scaled: bool = dataclasses.field(default=False, init=False)

    def __post_init__(self):
        self.gain, self.scaled = self.gain * 2, True


class Model(pydantic.BaseModel):
    rate: float = pydantic.Field(alias="lr", gt=0)
    camera: Camera | None = None


class Limits(TypedDict):
    steps: int


class Pair(NamedTuple):
    left: int
    right: Colour


def holder(hint):
    class Holder(TypedTensorDict):
        shared: MetaData[hint]
        each: NonTensor[hint]

    return Holder


def spoiled_model():
    model = Model(lr=1.0)
    model.rate = -1.0
    return model


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (int, 3, "3"),
        (int, 3, True),
        (float, 3, "3.0"),
        (str | None, None, 3),
        (Literal["a", "b"], "a", "c"),
        (Annotated[int, Gt(0)], 1, 0),
        (list[int], [1], (1,)),
        (Colour, Colour.RED, "red"),
        (Limits, {"steps": 1}, {"steps": 1, "stpes": 2}),
        (Camera, Camera((1, 2)), Camera((1, "2"))),
        (Camera, Camera((1, 2)), {"size": (1, 2)}),
        (Model, Model(lr=1.0), spoiled_model()),
        (list[Model], [Model(lr=1.0)], [spoiled_model()]),
        (threading.Event, threading.Event(), 1),
    ],
)
def test_values_are_checked_strictly_and_kept(hint, good, bad):
    cls = holder(hint)
    record = cls(shared=good, each=[good, good], batch_size=[2])
    assert record.shared is record["shared"] is record[1].each.item() is good
    with refused("shared", "each", "in 1 row (1)"):
        cls(shared=bad, each=[good, bad], batch_size=[2])
    with refused("shared"):
        record.shared = MetaData(bad)
    with refused("each"):
        record.select("each")[:1] = {"each": [bad]}  # through a plain record that shares the rows
    with refused():
        MetaData[hint](bad)
    assert TensorDict(value=MetaData[hint](good))["value"] is good


def test_a_value_changed_in_place_is_found(tmp_path):
    record = holder(list[int])(shared=[1], each=[], batch_size=[0])
    record.shared.append("2")
    for check in (record.validate, lambda: record.save(tmp_path / "r")):
        with refused("shared.1: expected a valid integer"):
            check()


def test_builtins_do_not_import_pydantic():
    script = """
import sys, typedtd
class A(typedtd.TypedTensorDict):
    n: int
    s: typedtd.NonTensor[str | None]
A(n=1, s=["a", None], batch_size=[2]).validate()
assert "pydantic" not in sys.modules and "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_rows():
    record = holder(str)(shared="", each=[["a", "b"], ["c", "d"]], batch_size=[2, 2])
    rows, one = record.each, record[1, 0].each
    assert (len(rows), rows[1], rows[1][0], rows[0, 1]) == (2, ["c", "d"], "c", "b")
    assert list(record[0].each) == record[0].each.tolist() == ["a", "b"]
    assert (one, one.item(), str(one), repr(one), f"{one:>2}", {"c": 1}[one]) == (
        "c",
        "c",
        "c",
        "'c'",
        " c",
        1,
    )
    with pytest.raises(TypeError, match="a list of 3"):
        rows[0] = ["x", "y", "z"]
    with pytest.raises(ValueError, match="one row"):
        rows.item()
    with refused("nested as [2, 2]", "found str 'ab'"):
        record.each = ["ab", "cd"]


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (float, float("nan")),
        (float, -0.0),
        (list[float], [float("-inf"), 1.0]),
        (int, -(10**5000)),
        (str, "lone \ud800, nul \0, new\nline"),
        (bytes, b"\xff"),
        (tuple[int, ...], (1, 2)),
        (dict[int | tuple[str, ...], set[int]], {1: {2}, ("a",): set()}),
        (dict[str, Any], {"$tuple": [1], "b": (frozenset({1j}), deque([1]), OrderedDict(a=1))}),
        (Colour | str, Colour.RED),
        (Colour | str, "red"),
        (Literal[Colour.PAIR], Colour.PAIR),
        (Pair, Pair(1, Colour.PAIR)),
        (Camera, Camera((1, 2), gain=float("nan"))),
        (Model | Camera, Model(lr=0.1, camera=Camera((3, 4)))),
        (Any, [Decimal("1.10"), UUID(int=5), Path("a/b"), dt.timedelta(1, 2, 3), dt.date.min]),
        (dt.datetime, dt.datetime(2020, 1, 2, tzinfo=dt.timezone.utc)),
        (Any, (torch.bfloat16, torch.Size([2]), torch.device("cpu"), np.float32(1), np.eye(2))),
        (ipaddress.IPv4Network, ipaddress.IPv4Network("192.0.2.0/24")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_come_back_as_they_went_in(tmp_path, hint, value):
    cls = holder(hint)
    record = cls(shared=value, each=[value], batch_size=[1])
    record.save(tmp_path / "r")
    loaded = cls.load(tmp_path / "r")
    show = hex if hint is int else repr
    assert show(loaded.shared) == show(loaded.each[0]) == show(value)
    assert len(torch.cat([loaded, record])) == 2


builtins = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters())
    | st.binary(),
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=8,
)


@given(value=builtins)
def test_builtin_values_need_no_class(tmp_path_factory, value):
    path = tmp_path_factory.mktemp("value") / "r"
    TensorDict(shared=MetaData(value), each=typedtd.Rows([value]), batch_size=[1]).save(path)
    loaded = typedtd.load(path)
    assert repr(loaded["shared"]) == repr(loaded["each"][0]) == repr(value)


@dataclasses.dataclass
class Webcam(Camera):
    port: int = 0


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "phrase"),
    [
        (MetaData(print), "no stored form"),
        (MetaData(torch.ones(1)), "no stored form"),
        (MetaData(cycle()), "levels deep"),
        (MetaData(Colour.RED), "MetaData[Colour](value)"),
        (MetaData[Camera](Webcam((1, 2))), "exact class"),
        (MetaData[pydantic.SecretStr](pydantic.SecretStr("key")), "loads back unchanged"),
    ],
)
def test_what_cannot_be_stored_is_refused(tmp_path, value, phrase):
    with refused("value: ", phrase):
        TensorDict(value=value).save(tmp_path / "r")
    assert not list(tmp_path.iterdir())


def test_values_outlive_changes_to_their_class(tmp_path):
    @dataclasses.dataclass
    class Old:
        size: tuple[int, int]
        colour: Colour

    @dataclasses.dataclass
    class Renamed:
        size: tuple[int, int]
        colour: Colour
        added: int = 7

    @dataclasses.dataclass
    class Shrunk:
        size: tuple[int, int]

    old = Old((1, 2), Colour.RED)
    holder(Old)(shared=old, each=[], batch_size=[0]).save(tmp_path / "r")
    assert typedtd.load(tmp_path / "r")["shared"] == {"size": (1, 2), "colour": "red"}
    assert holder(Renamed).load(tmp_path / "r").shared == Renamed((1, 2), Colour.RED)
    with refused("shared: "):
        holder(Shrunk).load(tmp_path / "r")


@dataclasses.dataclass
class Derived:
    n: int

    def __post_init__(self):
        self.twice = 2 * self.n


def test_state_beside_the_fields_comes_back(tmp_path):
    cls = holder(tuple[Derived, Model])
    cls(shared=(Derived(2), Model(lr=1.0)), each=[], batch_size=[0]).save(tmp_path / "r")
    derived, model = cls.load(tmp_path / "r").shared
    assert (derived.twice, model.model_dump(exclude_unset=True)) == (4, {"rate": 1.0})
