"""Class to snapshot to generated class; derived classes; jaxtyping annotations."""

import dataclasses
import datetime
import enum
import json
import pickle
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal, NamedTuple

import jaxtyping as jt
import jsonschema
import pydantic
import pytest
import torch
from annotated_types import Ge, Interval, MinLen, MultipleOf
from checkers import python
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, Inner, Mixed, refused
from torch import Tensor
from typing_extensions import NotRequired, TypedDict

import typedtd
from schemas.rl import Step
from typedtd import (
    Finite,
    Floating,
    MetaData,
    NonTensor,
    SchemaError,
    TypedTensorDict,
    field,
    fill,
    schema_of,
)
from typedtd._contract import build_class, read_snapshot, snapshot_text, source_of, unheld

VALIDATOR = jsonschema.Draft202012Validator(
    json.loads((ROOT / "docs" / "snapshot.schema.json").read_text())
)
GOLDEN = Path(__file__).parent / "golden" / "snapshot-v1.json"


class Mode(enum.Enum):
    FAST = "fast"
    BOTH = (1, 2)


class Point(NamedTuple):
    x: float
    y: float = 0.0


class Limits(TypedDict):
    steps: Annotated[int, Ge(1)]
    name: NotRequired[str]


class Settings(pydantic.BaseModel):
    rate: float = pydantic.Field(gt=0, default=float("inf"))
    tags: list[str] = []


@dataclasses.dataclass
class Info:
    mode: Mode = Mode.FAST
    points: list[Point] = dataclasses.field(default_factory=list)
    when: datetime.date | None = None


VALUES = [
    (int, 2**70),
    (str | None, 'a "quote"\n'),
    (Literal["a", 1, None], "a"),
    (tuple[int, ...], (1,)),
    (dict[str, list[Any]], None),
    (Annotated[str, MinLen(1)], "é"),
    (Mode | None, Mode.BOTH),
    (Info, None),
    (Limits, None),
    (Settings, None),
    (torch.dtype, None),
]
AWKWARD_NAMES = [
    "a",
    "b",
    "Tensor",
    "str",
    "field",
    "torch",
    "Annotated",
    "list",
    "a_long_name" * 3,
]


@st.composite
def classes(draw, depth=0):
    annotations, body = {}, {"__module__": __name__}
    for at, name in enumerate(
        draw(st.lists(st.sampled_from(AWKWARD_NAMES), max_size=4, unique=True))
    ):
        kind, options = (
            draw(st.sampled_from(["tensor", "tensor", "value", "record"][: 4 - (depth > 1)])),
            {},
        )
        if kind == "tensor":
            extras = [
                draw(st.sampled_from([torch.float32, torch.int64, Floating, ...])),
                draw(st.sampled_from(["", "3 n", "... n", "2 ~m", ...])),
                *draw(
                    st.lists(
                        st.sampled_from([Finite, Interval(ge=0, lt=9.5), MultipleOf(2)]),
                        unique=True,
                    )
                ),
            ]
            extras = [e for e in extras if e is not ...]
            extras += [typedtd.Unbatched] * ("2 ~m" not in extras and draw(st.booleans()))
            hint = Annotated[(Tensor, *extras)] if extras else Tensor
            default = draw(st.sampled_from([None, fill(2), fill(torch.ones)]))
        elif kind == "value":
            inner, default = draw(st.sampled_from(VALUES))
            hint = draw(st.sampled_from([MetaData, NonTensor]))[inner]
        else:
            hint, default = (
                Annotated[draw(classes(depth + 1)), draw(st.sampled_from(["", "n"]))],
                None,
            )
        if default is not None and draw(st.booleans()):
            options["default"] = default
        if draw(st.booleans()):
            options |= {"key": f"{at}{draw(st.text(max_size=4))}", "was": [f"old{at}'"]}
        annotations[name] = NotRequired[hint] if draw(st.booleans()) else hint
        body[name] = field(**options)
    options = {"frozen": draw(st.booleans()), "version": draw(st.integers(1, 3))}
    name = f"Made{depth}x{draw(st.integers(0, 10**9))}x{len(annotations)}"
    return type(TypedTensorDict)(
        name, (TypedTensorDict,), {**body, "__annotations__": annotations}, **options
    )


def executed(source, name):
    module = sys.modules["generated"] = ModuleType("generated")
    try:
        exec(source, vars(module))
        return schema_of(getattr(module, name)).to_dict()
    finally:
        del sys.modules["generated"]


def same_names(schema):
    """Two classes of one name cannot both keep it in one module."""
    return re.sub(r"(Made\w+?\d)_+\b", r"\1", json.dumps(schema))


def test_class_to_snapshot_to_class(tmp_path):
    @given(classes())
    def check(cls):
        path = tmp_path / "snapshot.json"
        path.write_text(snapshot_text(schema_of(cls).to_dict()))
        VALIDATOR.validate(json.loads(path.read_text()))
        schema = read_snapshot(path)
        assert schema_of(build_class(schema, exact=True)).to_dict() == schema
        sources.append(source_of(schema))
        assert same_names(
            executed(sources[-1], [*re.findall(r"^class (\w+)", sources[-1], re.M)][-1])
        ) == same_names(schema)

    sources = []
    check()
    for at, source in enumerate(sources):
        (tmp_path / f"made_{at}.py").write_text(source)
    result = python(
        "ruff",
        "check",
        "--isolated",
        "--select=E,F,I,B,W",
        "--config=lint.isort.known-first-party=['typedtd']",
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("cls", [Step, Mixed])
def test_real_classes_come_back(cls):
    schema = schema_of(cls).to_dict()
    assert executed(source_of(schema), cls.__name__) == schema


class Everything(TypedTensorDict, version=2):
    x: Annotated[Tensor, Floating, "~n 2", Ge(0)] = field(default=fill(1), was="y")
    info: MetaData[Info] = field(default_factory=Info, merge=max)
    others: NonTensor[tuple[Limits, Settings, re.Pattern, Literal["a"]]]
    inner: Inner | None = None
    more: "Everything | None" = None

    @typedtd.validator
    def sensible(self):
        return True


def test_golden_snapshot_of_version_1():
    assert read_snapshot(GOLDEN) == schema_of(Everything).to_dict()
    VALIDATOR.validate(json.loads(GOLDEN.read_text()))
    assert (
        executed(source_of(read_snapshot(GOLDEN)), "Everything")["fields"][-1]["type"]
        == "Everything"
    )


def test_what_a_snapshot_cannot_hold_is_reported():
    assert list(unheld(read_snapshot(GOLDEN))) == [
        "Everything: the body of the validator sensible()",
        "Everything.info: its merge function",
        "Everything.info: its default",
        "Everything.others: 'Pattern'",
    ]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"name": "x"', '"name": "x = print(1); y"'),
        ('"Floating"', '"__class__"'),
        ('"sensible"', '"a(): pass"'),
        ('"shape": "~n 2"', '"shap": "~n 2"'),
        ('"ge": 0', '"ge": "print(1)"'),
        ('"typedtd_snapshot": 1', '"typedtd_snapshot": 2'),
        ('"frozen": false', '"frozen": "print(1)"'),
        ("}", ""),
    ],
)
def test_a_snapshots_text_never_becomes_code(tmp_path, old, new):
    (tmp_path / "s.json").write_text(GOLDEN.read_text().replace(old, new, 1))
    with refused("s.json: not a valid snapshot", error=typedtd.FileFormatError):
        read_snapshot(tmp_path / "s.json")


Vector = Annotated[Tensor, torch.float32, "2"]


class Pose(NamedTuple):
    position: Vector


class Extras(TypedDict):
    weight: Vector
    mask: NotRequired[Vector]


class Model(pydantic.BaseModel, arbitrary_types_allowed=True):
    score: Annotated[Tensor, ""] = pydantic.Field(ge=0)
    tags: list[str] = ["a"]


@dataclasses.dataclass
class Sample:
    values: jt.Float32[Tensor, "*batch 2"]  # noqa: F722
    pose: Pose
    extras: Extras
    info: Info
    model: Model | None = None


def test_derive_both_ways():
    cls, x = typedtd.derive(Sample), torch.ones(3, 2)
    sample = Sample(x, Pose(x), {"weight": x}, Info(), Model.model_construct(score=torch.ones(3)))
    record = cls.from_instance(sample)
    assert (record.batch_size, record.model.tags, record.info) == ((3,), ["a"], Info())
    assert record["values"] is record.pose.position is x
    back = pickle.loads(pickle.dumps(record[1:])).to_instance()
    assert (type(back), type(back.pose), type(back.model), list(back.extras)) == (
        Sample,
        Pose,
        Model,
        ["weight"],
    )
    assert back.values.shape == back.extras["weight"].shape == (2, 2)
    assert record.replace(model=None).to_instance().model is None
    with refused("pose.position: expected float32"):
        cls.from_instance(dataclasses.replace(sample, pose=Pose(x.double())))
    with refused("model.score: expected values >= 0"):
        record.replace(model={"score": -torch.ones(3)}).validate()
    with refused("position: ", "would be lost"):
        Inner(x=x).to_instance(Pose)
    with refused("not a dataclass", error=SchemaError):
        typedtd.derive(int)


@pytest.mark.parametrize(
    ("hint", "dtype", "shape"),
    [
        (jt.Float[Tensor, "*batch 3 c"], Floating, (3, "c")),
        (jt.Int64[Tensor, "... rows=4 _any"] | None, torch.int64, (4, "_")),
        (jt.Shaped[Tensor, "*b"], None, ()),
    ],
)
def test_jaxtyping(hint, dtype, shape):
    class Annotation(TypedTensorDict):
        x: hint

    x = schema_of(Annotation).fields["x"]
    assert (x.dtype, x.shape) == (dtype, shape)


def test_jaxtyping_without_a_variadic_shows_the_rewrite():
    with refused(
        'Float[Tensor, "*batch 3"]', 'Annotated[Tensor, Floating, "3"]', error=SchemaError
    ):

        class Annotation(TypedTensorDict):
            x: jt.Float[Tensor, "b 3"]  # noqa: F722


def test_a_derived_field_is_never_read_as_an_attribute_of_records():
    @dataclasses.dataclass
    class Frame:
        depth: Annotated[Tensor, torch.float32, ""]

    record = typedtd.derive(Frame).zeros([2])
    assert record.depth_ is record["depth"]
    with pytest.raises(AttributeError, match=r"Write \.depth_"):
        record.depth  # noqa: B018


def test_a_round_trip_applies_a_sources_hook_once():
    @dataclasses.dataclass
    class Image:
        px: Annotated[Tensor, torch.float32, ""]

        def __post_init__(self):
            self.px = self.px / 255

    record = typedtd.derive(Image, validators=False).from_instance(Image(torch.full((2,), 255.0)))
    assert record.to_instance().px.tolist() == [1, 1]
