import abc
import dataclasses
import inspect
import pickle
import traceback
from typing import Annotated, ClassVar, Generic, Optional, TypeVar

import annotated_types as at
import numpy as np
import pydantic
import pytest
import torch
from support import Inner, refused
from torch import Tensor
from typing_extensions import NotRequired, TypeAliasType

import typedtd
from typedtd import (
    Complex,
    Finite,
    Floating,
    LockedError,
    MetaData,
    NonTensor,
    OneHot,
    Rows,
    SchemaError,
    TensorDict,
    TypedTensorDict,
    Unbatched,
    field,
    fill,
    schema_of,
    validator,
)
from typedtd._base.reserved import RESERVED

T = TypeVar("T")
NO_DEFAULT = object()
Vector = Annotated[Tensor, Floating, "n"]


def declare(annotation, default=NO_DEFAULT, name="x", **options):
    body = {"__annotations__": {name: annotation}, "__module__": __name__}
    body |= {} if default is NO_DEFAULT else {name: default}
    return type(TypedTensorDict)("Declared", (TypedTensorDict,), body, **options)


@pytest.mark.parametrize(
    ("annotation", "fix"),
    [
        (Annotated[Tensor, "3, 4"], "Write '3 4'"),
        (Annotated[Tensor, "(-1, 4)"], "Write '_ 4'"),
        (Annotated[Tensor, "*batch 3"], "Leave the batch out: '3'"),
        (Annotated[Tensor, "n+1"], "Each dimension is a size"),
        (Annotated[Tensor, "... a ..."], "Keep one"),
        (Annotated[Tensor, "~a a"], "both 'a' and '~a'"),
        (Annotated[Tensor, "3", "4"], "'3 4'"),
        (Annotated[Tensor, (3, 4)], "Write '3 4'"),
        (Annotated[Tensor, "float32"], "torch.float32 without quotes"),
        (Annotated[Tensor, float], "Write Floating"),
        (Annotated[Tensor, np.float32], "Write torch.float32"),
        (Annotated[Tensor, torch.int64, Floating], "two dtypes"),
        (Annotated[Tensor, at.Interval(ge=5, le=2)], "satisfies"),
        (Annotated[Tensor, torch.uint8, at.Gt(255)], "no uint8 satisfies"),
        (Annotated[Tensor, Complex, at.Ge(0)], "no order"),
        (Annotated[Tensor, at.MinLen(1)], "@validator"),
        (Annotated[Tensor, "", OneHot], "last dimension"),
        (Annotated[Tensor, "~n", Unbatched], "Drop the '~'"),
        (Annotated[Inner, torch.float32], "extra batch dimensions"),
        (Annotated[float, Finite], "applies to tensors"),
        (torch.float32, "Annotated[Tensor, torch.float32]"),
        (torch.LongTensor, "Annotated[Tensor, torch.int64]"),
        (torch.tensor, "torch.Tensor"),
        (torch.nn.Parameter, "Write Tensor"),
        (np.ndarray, "MetaData[ndarray]"),
        (list[Tensor], "ragged"),
        (dict[str, Tensor], "nested record"),
        (Tensor | int, "would not follow the batch"),
        (Rows[str], "NonTensor"),
        ("Tensor[3]", "not a valid annotation"),
    ],
)
def test_malformed_annotations_show_the_fix(annotation, fix):
    with refused("Declared", fix, error=SchemaError):
        declare(annotation)


@pytest.mark.parametrize(
    ("annotation", "default", "fix"),
    [
        (Tensor, 0.5, "fill(0.5)"),
        (Tensor, torch.zeros(3), "fill(0)"),
        (Tensor, None, "| None"),
        (Tensor, dataclasses.field(default=None), "typedtd.field"),
        (Tensor, field(merge=sum), "merge combines metadata"),
        (Annotated[Tensor, torch.int64], fill(0.5), "int64 cannot hold"),
        (Annotated[Tensor, "_"], fill(0), "size of '_'"),
        (list[int], [], "default_factory"),
        (MetaData[int], fill(3), "field(default=3)"),
        (int, "3", "is not int"),
        (Inner, Inner.zeros([1]), "default_factory"),
    ],
)
def test_malformed_defaults_show_the_fix(annotation, default, fix):
    with refused(fix, error=SchemaError):
        declare(annotation, default)


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[Tensor, at.Ge(0), "n", torch.float32] | None,
        Annotated[Optional[Vector], torch.float32, at.Ge(-1), at.Ge(0)],  # noqa: UP045
        NotRequired[Annotated[Vector, pydantic.Field(ge=0), torch.float32, object()]],
        TypeAliasType("Alias", Annotated[Vector, torch.float32, at.Interval(ge=0)] | None),
        "Annotated[Vector, torch.float32, at.Ge(0)] | None",
    ],
)
def test_spellings_of_one_field(annotation):
    x = schema_of(declare(annotation)).fields["x"]
    assert (x.kind, x.dtype, x.shape, x.optional) == ("tensor", torch.float32, ("n",), True)
    assert x.constraints == {"ge": 0}


def test_names():
    with refused('field(key="values")', "shadow=True", error=SchemaError):
        declare(Tensor, name="values")
    with refused("constructor", error=SchemaError):
        declare(Tensor, name="device", shadow=True)
    with refused("underscore", error=SchemaError):
        declare(Tensor, name="_x")
    with refused("identifier", error=SchemaError):
        declare(Tensor, name="x=print(1)")
    with refused("Did you mean 'frozen'", error=SchemaError):
        declare(Tensor, frozn=True)


# The methods that came after the list was fixed, and that a field may therefore hide.
ADDED = set(
    """
    cat_ragged groups pack_sequences truncate
    as_tensor attrs clear_redis clear_refs_for_compile_ close_file dumps from_arrow
    from_consolidated from_csv from_json from_parquet from_schema from_zarr load_ load_memmap_
    make_memmap make_memmap_from_storage make_memmap_from_tensor memmap_refresh_ qint32 qint8
    quint4x2 quint8 store_name to_arrow to_csv to_json to_local to_parquet to_zarr
    """.split()  # noqa: SIM905
)


def test_every_public_name_is_reserved():
    """Once the list is released it is fixed: later methods go in an exception here instead."""
    assert {name for name in dir(TypedTensorDict) if name[0] != "_"} == RESERVED | ADDED


def test_the_library_works_whichever_names_are_hidden(tmp_path):
    hidden = (RESERVED | ADDED) - {"batch_size", "device", "names"}
    names = [*sorted(hidden), "self", "type", "len", "int"]
    body = {"__annotations__": dict.fromkeys(names, Annotated[Tensor, ""])}
    cls = type(TypedTensorDict)("Hiding", (TypedTensorDict["shadow"],), body)
    record = cls(**{name: torch.arange(3.0) for name in names})
    record[0] = record[2]
    record.keys = record.shape + 1
    joined = torch.cat([record * 2, record[record.all > 1]])
    TypedTensorDict.save(TypedTensorDict.validate(joined), tmp_path / "r")
    assert typedtd.load(tmp_path / "r")["keys"].tolist() == [6, 4, 6, 3, 3]
    assert "clone: float32 [5]" in repr(joined)


def test_stored_keys():
    key = 'a"b\n{c}'

    class Values(TypedTensorDict):
        values_: Annotated[Tensor, ""] = field(key="values")
        odd: Tensor = field(key=key, default=fill(1))

    record = Values(values=torch.zeros(2))
    assert list(record.keys()) == ["values", key]
    assert record["values"] is record["values_"] is record.values_
    assert Values(**record).odd is record[key]
    assert "values_" in record
    with refused("two of its names"):
        Values(values=torch.zeros(2), values_=torch.zeros(2))
    with refused("'values_'", unchanged=record):
        record.values = torch.ones(2)


class Base(TypedTensorDict, version=2):
    limit: ClassVar[int] = 3
    a: Annotated[Tensor, ""]

    def total(self):
        return self.a.sum()


class Child(Base):
    b: Annotated[Tensor, ""]
    label: str = "none"

    def total(self):
        return super().total() + self.b.sum()


def test_inheritance_and_spreading():
    child = Child(**Base(a=torch.ones(2)), b=torch.ones(2))
    assert (child.total(), child.limit, child.label) == (4, 3, "none")
    assert list(schema_of(child).fields) == ["a", "b", "label"]
    assert schema_of(Child).version == 2
    with refused("needs an annotation", error=SchemaError):

        class Overriding(Child):
            label = "other"


def test_a_nested_subclass_must_fit_its_base():
    class Loose(Inner):
        x: Tensor

    with refused("x.x: expected float32"):
        declare(Inner)(x=Loose(x=torch.zeros(3, 2).long(), batch_size=[3]))
    holder = declare(Inner)(x=Loose(x=torch.zeros(3, 2), batch_size=[3]))
    with refused("x: expected float32", unchanged=holder):
        holder.x.x = torch.zeros(3, 2).long()


def test_abstract_classes():
    class Shape(TypedTensorDict, abc.ABC):
        @abc.abstractmethod
        def area(self): ...

    with pytest.raises(TypeError, match="abstract"):
        Shape()


@pytest.mark.parametrize("method", ["__init__", "__new__", "__setattr__"])
def test_methods_that_would_skip_the_checks(method):
    with refused(method, error=SchemaError):
        type(Base)("Own", (Base,), {method: lambda *args: None})
    with refused(method, error=SchemaError):
        type(Base)("Mixed", (type("Mixin", (), {method: lambda *args: None}), Base), {})


calls = []


class Hooked(TypedTensorDict):
    a: Annotated[Tensor, ""]
    twice: Annotated[Tensor, ""] | None = None

    def __post_init__(self):
        calls.append(1)
        self.twice = self.a * 2


def test_post_init_runs_once(tmp_path):
    calls.clear()
    record = Hooked(a=torch.ones(3))
    assert record.twice.tolist() == [2, 2, 2]
    record[1:].clone().replace(a=torch.zeros(2)).save(tmp_path / "r")
    torch.stack([Hooked.load(tmp_path / "r") + 1])
    pickle.loads(pickle.dumps(record))
    assert len(calls) == 1
    Hooked(a=torch.nn.Parameter(torch.ones(3)))
    Hooked.zeros([2])
    Hooked.parse({"a": [1.0]})
    assert len(calls) == 4


class Box(TypedTensorDict, Generic[T]):
    item: MetaData[T]
    each: NonTensor[list[T]]


class Crate(TypedTensorDict, Generic[T]):
    box: Box[T]


def test_generics():
    assert Box[int] is Box[int]
    assert Box(item="any", each=[], batch_size=[]).item == "any"
    with refused("item: expected int", "each"):
        Box[int](item="1", each=["1"], batch_size=[])

    class Numbers(Box[int]):
        pass

    with refused("item: expected int"):
        Numbers(item="1", each=[], batch_size=[])
    crate = Crate[str](box=Box(item="a", each=["b"], batch_size=[]))
    assert type(pickle.loads(pickle.dumps(crate)).box) is Box[str]
    with refused("box.item: expected int"):
        Crate[int](box=crate.box)


def test_frozen():
    class Fixed(TypedTensorDict["shadow", "frozen"]):
        shape: Annotated[Tensor, ""]

    class Heir(Fixed):
        pass

    record = Heir(shape=torch.zeros(2))
    for change in (lambda: setattr(record, "shape", torch.ones(2)), record.unlock_):
        with refused("frozen", unchanged=record, error=LockedError):
            change()
    assert record[0].is_locked
    assert record.replace(shape=torch.ones(2)).shape.tolist() == [1, 1]


def test_signature_and_source():
    assert [(p.name, p.default) for p in inspect.signature(Child).parameters.values()] == [
        ("a", inspect.Parameter.empty),
        ("b", inspect.Parameter.empty),
        ("label", "none"),
        ("batch_size", None),
        ("device", None),
        ("names", None),
    ]
    assert "x.dtype is" in inspect.getsource(Inner.__init__)
    assert "value.dtype is" in inspect.getsource(Inner.x.fset)
    with refused() as caught:
        Inner(x=None)
    assert "_self._initialize(" in "".join(traceback.format_exception(caught.value))


def test_valid_input_takes_only_the_generated_path(monkeypatch):
    from schemas.rl import EnvInfo, Outcome, Step

    outcome = Outcome.zeros([2], dims={"features": 4})
    for name in ("_construct", "_assign", "_check"):
        monkeypatch.setattr(TypedTensorDict, name, None)
    obs, action = torch.zeros(2, 4), torch.zeros(2).long()
    step = Step(obs=obs, action=action, next=Outcome(**outcome), env=EnvInfo("env", 2))
    step.logp = torch.ones(2)
    assert torch.cat([step, step]).logp.tolist() == [1] * 4


def test_a_field_may_be_a_plain_record():
    cls = declare(TensorDict)
    assert cls(x={"any": torch.ones(2)}, batch_size=[2])[0].x["any"] == 1
    with refused("batch size [2]"):
        cls(x=TensorDict(batch_size=[3]), batch_size=[2])


def test_schema_of_is_plain_data():
    class Tree(TypedTensorDict, check_values=True):
        weight: Annotated[Tensor, Floating, "2 ...", Finite] = field(was="w")
        tag: NonTensor[int | None]
        left: "Tree | None" = None

        @validator
        def balanced(self):
            return True

    assert schema_of(Tree).to_dict() == {
        "name": "Tree",
        "version": 1,
        "fields": [
            {
                "name": "weight",
                "kind": "tensor",
                "dtype": "Floating",
                "shape": "2 ...",
                "constraints": {"finite": True},
                "was": ["w"],
            },
            {"name": "tag", "kind": "rows", "type": {"of": "union", "args": ["int", "None"]}},
            {"name": "left", "kind": "record", "shape": "", "type": "Tree", "optional": True},
        ],
        "validators": ["balanced"],
        "frozen": False,
        "shadow": False,
        "check_values": True,
    }


def test_a_private_helper_cannot_replace_one_of_the_records_own():
    class Counting:
        def _count(self):
            return 1

    with pytest.raises(SchemaError, match=r"Counting\._count would replace"):

        class Mixed(Counting, TypedTensorDict):
            x: Tensor

    with pytest.raises(SchemaError, match=r"Own\._check would replace"):

        class Own(TypedTensorDict):
            x: Tensor

            def _check(self): ...


def test_everyday_private_names_are_free():
    class Boxes(TypedTensorDict):
        x: Tensor
        _classes = ("cat", "dog")

        def _validate(self):
            return "mine"

        def _repr_html_(self):
            return "<b>boxes</b>"

    boxes = Boxes(x=torch.ones(2), batch_size=[2]).validate()
    assert boxes._validate() == "mine"
    assert boxes.select("x").sum()["x"] == 2
    assert boxes.to_lazystack().x.tolist() == [1, 1]
