"""With postponed annotations a class is checked as usual, or fails: it is never unchecked."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Annotated, ClassVar

import torch
from support import refused
from torch import Tensor

from typedtd import MetaData, SchemaError, TypedTensorDict

if TYPE_CHECKING:
    from decimal import Decimal


class Early(TypedTensorDict):
    registry: ClassVar[dict[str, Late]] = {}
    late: Late


class Heir(Early):
    more: Annotated[Tensor, torch.bool, ""] | None = None


class Late(TypedTensorDict):
    x: Annotated[Tensor, torch.float32, ""]


def test_forward_reference():
    assert list(inspect.signature(Heir).parameters)[:2] == ["late", "more"]
    assert Heir(late=Late.zeros([2])).batch_size == Early.zeros([2]).batch_size
    with refused("late.x: expected float32"):
        Early(late={"x": torch.zeros(2).long()})


def make_classes(width):
    row = Annotated[Tensor, f"{width}"]

    class Outer(TypedTensorDict):
        x: row
        inner: Local

    class Local(TypedTensorDict):
        y: row

    return Outer


def test_classes_defined_in_a_function():
    two, three = make_classes(2), make_classes(3)
    assert (two.zeros([1]).inner.y.shape, three.zeros([1]).x.shape) == ((1, 2), (1, 3))
    with refused("x: expected shape [1, 2]"):
        two.zeros([1], x=torch.zeros(1, 3))


def test_a_name_that_never_appears_fails_at_every_use():
    class Priced(TypedTensorDict):
        price: MetaData[Decimal]

    for use in (lambda: Priced(price=1), Priced.zeros, lambda: Priced.parse({"price": 1})):
        with refused("Priced.price", "'Decimal'", "TYPE_CHECKING", error=SchemaError):
            use()


def test_a_mistake_beside_a_forward_reference_fails_at_once():
    with refused("Write '3 4'", error=SchemaError):

        class Both(TypedTensorDict):
            price: MetaData[Decimal]
            x: Annotated[Tensor, "3, 4"]
