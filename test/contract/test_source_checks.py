"""A derived class runs the checks of its source."""

import dataclasses
import pickle
import warnings
from typing import Annotated

import pydantic
import pytest
import torch
from support import refused
from torch import Tensor

import typedtd
from typedtd import NonTensor, derive

X = Annotated[Tensor, torch.float32, ""]
GOOD, BAD = torch.tensor([1.0, 2.0]), torch.tensor([1.0, -2.0])


def positive(x):
    if (x <= 0).any():
        raise ValueError("not positive")
    return x


Checked = Annotated[X, pydantic.AfterValidator(positive)]


class Base(pydantic.BaseModel, arbitrary_types_allowed=True):
    x: X = pydantic.Field(le=9, alias="X")


class ByField(Base):
    @pydantic.field_validator("x")
    @classmethod
    def checked(cls, x, info):
        return positive(x)


class Inherited(ByField, frozen=True, strict=True):
    label: str = pydantic.Field("a", alias="Label")


class Wrapped(Base):
    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def checked(cls, x, handler):
        return positive(handler(x))


class Before(Base):
    @pydantic.model_validator(mode="before")
    @classmethod
    def checked(cls, data):
        positive(data["X"])
        return data


class After(Base):
    @pydantic.model_validator(mode="after")
    def checked(self):
        positive(self.x)
        return self


class PostInit(Base):
    def model_post_init(self, context):
        positive(self.x)


class ByAnnotation(Base):
    x: Checked


class IfGiven(Base):
    x: Checked | None = None
    y: Checked | None = None


with warnings.catch_warnings():
    warnings.simplefilter("ignore")

    class Legacy(Base):
        @pydantic.validator("x")
        def checked(cls, x):  # noqa: N805
            return positive(x)


@dataclasses.dataclass(frozen=True)
class Hooked:
    x: X

    def __post_init__(self):
        positive(self.x)


@pydantic.dataclasses.dataclass(config={"arbitrary_types_allowed": True}, frozen=True)
class Decorated:
    x: X

    @pydantic.field_validator("x")
    @classmethod
    def checked(cls, x):
        return positive(x)


SOURCES = [ByField, Inherited, Wrapped, Before, After, PostInit, ByAnnotation, Legacy]


@pytest.mark.parametrize("source", [*SOURCES, IfGiven, Hooked, Decorated])
def test_validate_runs_them_unless_they_are_left_out(source):
    outer = dataclasses.make_dataclass("Outer", [("inner", source | None)])
    derive(source)(x=GOOD).validate()
    for action in (
        derive(source)(x=BAD).validate,
        lambda: derive(source).parse({"x": BAD}),
        pickle.loads(pickle.dumps(derive(source)(x=BAD))).validate,
        typedtd.from_dataclass(source)(x=BAD).validate,
        derive(outer)(inner={"x": BAD}, batch_size=[2]).validate,
    ):
        with refused("not positive"):
            action()
    pickle.loads(pickle.dumps(derive(source, validators=False)(x=BAD))).validate()
    derive(outer, validators=False)(inner={"x": BAD}, batch_size=[2]).validate()


def test_they_see_every_kind_of_field():
    seen = []

    class Whole(Base):
        inner: Annotated[Hooked, pydantic.AfterValidator(lambda value: seen.append(value) or value)]
        note: Annotated[NonTensor[str], pydantic.AfterValidator(lambda text: text.lower())]
        tokens: Annotated[Tensor, "~length"]
        maybe: X | None = None

        @pydantic.model_validator(mode="after")
        def look(self):
            seen.append(self)
            return self

    tokens = [torch.ones(1), torch.ones(2)]
    derive(Whole)(x=GOOD, inner={"x": GOOD}, note=["a", "b"], tokens=tokens).validate()
    inner, whole = seen
    assert type(inner) is Hooked and isinstance(whole, Whole) and whole.x.equal(GOOD)
    assert (list(whole.note), whole.maybe, whole.tokens.is_nested) == (["a", "b"], None, True)


def test_a_check_changes_nothing_and_one_that_would_is_a_fault():
    @dataclasses.dataclass
    class Clamped:
        x: X
        tags: list[str]
        total: float = dataclasses.field(init=False, default=0.0)

        def __post_init__(self):
            self.x.clamp_(min=0)
            self.tags.sort()
            self.total = float(self.x.sum())

    record = derive(Clamped)(x=BAD.clone(), tags=["b", "a"])
    with refused("x: expected a value that Clamped's checks leave", "tags: ", unchanged=record):
        record.validate()
    assert record.tags == ["b", "a"]
    derive(Clamped).from_instance(Clamped(BAD.clone(), ["b", "a"]))[:1].validate()


def test_a_models_settings_count():
    class Short(Base, str_max_length=2):
        name: str

    with refused("name: ", "at most 2"):
        derive(Short)(x=GOOD, name="long").validate()


def test_checks_that_cannot_be_run_are_refused():
    @dataclasses.dataclass
    class Scaled:
        x: X
        scale: dataclasses.InitVar[float]

        def __post_init__(self, scale): ...

    with refused("scale", "validators=False"):
        derive(Scaled)(x=GOOD).validate()
    with refused("AfterValidator", error=typedtd.SchemaError):
        derive(dataclasses.make_dataclass("Plain", [("x", Checked)]))


def test_a_class_without_checks_gets_no_validator():
    class Private(Base):
        _cache: int = 0

    assert not typedtd.schema_of(derive(Private)).validators


def test_a_hook_that_converts_is_told_to_be_left_out():
    @dataclasses.dataclass
    class Scaled:
        x: X

        def __post_init__(self):
            assert self.x.max() > 1
            self.x = self.x / 255

    for x in (GOOD, GOOD * 1000):
        with pytest.raises(typedtd.ValidationError, match="validators=False") as caught:
            derive(Scaled).from_instance(Scaled(x)).validate()
        assert "from_instance" not in str(caught.value)
        derive(Scaled, validators=False).from_instance(Scaled(x)).validate()


@pytest.mark.parametrize("read", [lambda x: x, float, Tensor.item, Tensor.numpy])
def test_checks_of_one_row_get_each_row(read):
    def check(self):
        if read(self.x) < 0:
            raise ValueError("negative")
        return self

    row = dataclasses.make_dataclass("Row", [("x", X)], namespace={"__post_init__": check})
    model = type("Model", (Base,), {"check": pydantic.model_validator(mode="after")(check)})
    hook = {"__post_init__": lambda self: None}
    outer = derive(dataclasses.make_dataclass("Outer", [("inner", row)], namespace=hook))
    for make in (derive(row), derive(model), lambda x: outer(inner={"x": x}, batch_size=x.shape)):
        for x in (GOOD, GOOD[:0], GOOD[0], GOOD.expand(2, 2)):
            make(x=x).validate()
        with pytest.raises(typedtd.ValidationError, match="negative") as caught:
            make(x=BAD).validate()
        assert [fault.rows for fault in caught.value.errors] == [(1,)]


def test_a_check_that_fits_no_row_is_named():
    @dataclasses.dataclass
    class Wide:
        x: Annotated[Tensor, "3"]

        def __post_init__(self):
            assert self.x > 0

    with refused("several values of a row", "any()", "validators=False"):
        derive(Wide)(x=torch.ones(2, 3)).validate()
