"""`@checked`, at run time."""

import asyncio
import gc
import inspect
import pickle
import weakref
from typing import TYPE_CHECKING, Annotated, NamedTuple

import jaxtyping
import pytest
import torch
from support import refused
from torch import Tensor
from typing_extensions import Self

import typedtd
from typedtd import Floating, SchemaError, TypedTensorDict, checked

if TYPE_CHECKING:
    from decimal import Decimal


class Step(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "features"]

    @checked
    def last(self: Annotated[Self, "envs time"]) -> "Annotated[Step, 'envs']":
        return self[:, -1]


Steps = Annotated[Step, "envs time"]
Values = Annotated[Tensor, torch.float32, "envs time"]


def steps(*batch, features=4):
    return Step.zeros(batch, dims={"features": features})


@checked
def weighted(step: Steps, weight: Values) -> Annotated[Tensor, "envs features"]:
    """Its documentation."""
    return (step.obs * weight[..., None]).sum(1)


def test_a_call_that_fits_is_as_it_was():
    assert weighted(steps(2, 3), weight=torch.ones(2, 3)).shape == (2, 4)
    assert list(inspect.signature(weighted).parameters) == ["step", "weight"]
    assert weighted.__doc__ == "Its documentation."
    assert pickle.loads(pickle.dumps(weighted)) is weighted
    with pytest.raises(TypeError, match="missing 1 required"):
        weighted(steps(2, 3))


def test_one_error_names_every_fault():
    with refused(
        "3 problems in the arguments of weighted()",
        "step: expected batch size [envs, time], found batch size [6]",
        "weight: expected float32, found float64",
        "weight: expected shape [envs, time], found shape [6]",
    ):
        weighted(steps(6), torch.ones(6).double())
    with refused("weight: expected shape [envs=2, time=3], found shape [3, 2]"):
        weighted(steps(2, 3), torch.ones(3, 2))
    with refused("step: expected Step, found TensorDict", "weight: expected a tensor"):
        weighted(steps(2, 3).to_tensordict(), None)


def test_the_result_shares_names_with_the_fields():
    @checked
    def cut(step: Step, _other: Step) -> Annotated[Tensor, "... features"]:
        return step.obs[..., :2]

    assert cut(steps(3, 1, features=2), steps(features=2)).shape == (3, 1, 2)
    with refused("the result of cut()", "expected shape [..., features=4], found shape [3, 2]"):
        cut(steps(3), steps(3))
    with refused("_other.obs: expected features = 2, found features = 4"):
        cut(steps(3, features=2), typedtd.lazy_stack([steps(), steps()]))


def test_what_is_not_declared_is_not_enforced():
    @checked
    def count(one: Step, other: Step, tensor: Tensor, price: "Decimal", number: int) -> int:
        return "text"

    assert count(steps(), steps(2, 3, features=1), torch.ones(1), None, 0.5) == "text"


def test_containers_and_optional_values():
    class Pair(NamedTuple):
        first: Annotated[Tensor, "n"]
        second: int

    Row = Annotated[Tensor, Floating, "n"]

    @checked
    def join(
        items: list[Row], *more: Row, pair: Pair | None = None, mask: Row = None, **named: Row
    ) -> tuple[Row, int]:
        return items[0], len(more)

    one, two = torch.ones(1), torch.ones(2)
    assert join([two, two.half()], two, pair=Pair(two, 0), mask=None, extra=two)[1] == 1
    with refused("items.1: ", "more.0: ", "pair.0: ", "mask: ", "named.extra: "):
        join([two, one], one, pair=Pair(one, 0), mask=one, extra=one)
    with refused("items.0: expected a dtype that is Floating, found int64"):
        join([two.long()])


def test_jaxtyping_and_jagged_tensors():
    @checked
    def scale(
        x: jaxtyping.Float[Tensor, "batch 2 *rest"],  # noqa: F722
        rows: Annotated[Tensor, "batch ~length"],
    ) -> jaxtyping.Float[Tensor, "batch batch+1"] | None:  # noqa: F722
        return None

    rows = torch.nested.nested_tensor([[1.0], [2.0, 3.0]], layout=torch.jagged)
    assert scale(torch.ones(2, 2, 5, 5), rows) is None
    with refused("x: expected shape [batch=2, 2, ...]", "rows: expected a"):
        scale(torch.ones(2, 3), torch.ones(2, 2))


def test_methods_of_every_kind():
    class Holder:
        @checked
        @staticmethod
        def above(x: Values): ...

        @classmethod
        @checked
        def below(cls, x: Values): ...

        @checked
        async def later(self, x: Annotated[Tensor, "..."]) -> Values:
            return x

    assert steps(2, 3).last().batch_size == (2,)
    with refused("self: expected batch size [envs, time]"):
        steps(2).last()
    for call in (Holder.above, Holder().below, lambda x: asyncio.run(Holder().later(x))):
        call(torch.ones(1, 1))
        with refused("expected shape [envs, time]"):
            call(torch.ones(1))


def test_a_wrong_declaration_is_refused():
    with pytest.raises(SchemaError, match=r"f\(\), `x`: .* Write 'a b'"):

        @checked
        def f(x: Annotated[Tensor, "a, b"]): ...

    with pytest.raises(SchemaError, match="a record takes only its batch dimensions"):

        @checked
        def g(x: Annotated[Step, torch.float32]): ...

    @checked
    def h(x: "Annotated[Decimal, 'batch']"): ...

    with pytest.raises(SchemaError, match="outside `if TYPE_CHECKING`"):
        h(1)
    with pytest.raises(TypeError, match="takes a function"):
        checked(Step)
    with pytest.raises(TypeError, match="serves nothing"):
        typedtd.example(lambda: 1)


def test_a_nested_function_does_not_hold_its_scope():
    def make():
        t = torch.ones(1)

        @checked
        def inner(x: Values): ...

        return inner, weakref.ref(t)

    _inner, tensor = make()
    gc.collect()
    assert tensor() is None


def test_it_adds_nothing_to_a_compiled_graph():
    def plain(step: Steps, weight: Values) -> Values:
        return step.obs.sum(-1) * weight

    graphs = []

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    for function in (plain, checked(plain)):
        compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)
        compiled(steps(2, 3), torch.ones(2, 3))
    assert graphs[0] == graphs[1]
    with pytest.raises(Exception, match=r"envs|ValidationError"):
        compiled(steps(2, 3), torch.ones(1, 3))


def test_dynamic_sizes_compile_once():
    graphs = []
    compiled = torch.compile(
        weighted, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    for envs in range(2, 8):
        assert compiled(steps(envs, 9), torch.ones(envs, 9)).shape == (envs, 4)
    assert len(graphs) <= 2


def test_many_functions_compile():
    for number in range(12):

        def add(x: Values, number=number) -> Values:
            return x + number

        compiled = torch.compile(checked(add), backend="eager", fullgraph=True)
        assert compiled(torch.zeros(1, 1)) == number


def test_tools_that_read_or_trace_a_module():
    class Doubling(torch.nn.Module):
        @checked
        def forward(self, x: Values) -> Values:
            return x * 2

    assert inspect.getfullargspec(Doubling.forward).args == ["self", "x"]
    assert list(inspect.signature(Doubling().forward).parameters) == ["x"]
    assert torch.export.export(Doubling(), (torch.ones(1, 1),)).module()(torch.ones(1, 1)) == 2
