"""Modules from one record class to another."""

from typing import Annotated, TypeVar

import onnxruntime
import pytest
import torch
from support import refused
from torch import Tensor, nn

from typedtd import MetaData, TensorClassModuleBase, TensorDict, TypedTensorDict, lazy_stack
from typedtd.nn import TensorDictModule, TensorDictModuleWrapper, TensorDictSequential

Pair = Annotated[Tensor, torch.float32, "2"]


class Extra(TypedTensorDict):
    bias: Pair


class Given(TypedTensorDict):
    obs: Annotated[Tensor, torch.float32, "4"]
    extra: Extra


class Result(TypedTensorDict):
    logits: Pair
    more: Extra


class Net(TensorClassModuleBase[Given, Result]):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)

    def forward(self, x):
        logits = self.linear(x.obs) + x.extra.bias
        return Result(logits=logits, more=Extra(bias=-logits), batch_size=x.batch_size)


def test_it_runs_as_a_module():
    net, given, seen = Net(), Given.rand([3]), []
    net.register_forward_hook(lambda *args: seen.append(args[2]))
    result = net(given)
    assert (net.input_type, net.output_type) == (Given, Result)
    assert seen[0] is result
    assert result.logits.equal(net.linear(given.obs) + given.extra.bias)
    torch.testing.assert_close(net(lazy_stack(list(given))).logits, result.logits)
    torch.testing.assert_close(torch.vmap(net)(given).logits, result.logits)


def test_both_ends_are_checked():
    class Wrong(Net):
        def forward(self, x):
            return x

    with refused("the input of Net", "expected Given", "from_tensordict"):
        Net()(Given.rand([3]).to_tensordict())
    with refused("the output of Wrong", "expected Result"):
        Wrong()(Given.rand([3]))
    with refused("the input of Net", "bias", "float64"):
        given = Given.rand([3])
        given.extra.bias.data = given.extra.bias.double()
        Net()(given)


def test_the_classes_pass_through_generic_bases():
    Record = TypeVar("Record", bound=TypedTensorDict)

    class Same(TensorClassModuleBase[Record, Record]):
        def forward(self, x):
            return x

    class Fixed(Same[Extra]):
        pass

    assert (Fixed().input_type, Fixed().output_type) == (Extra, Extra)
    with refused("input_type of Same", "TensorClassModuleBase[In, Out]", error=TypeError):
        Same()


def test_as_td_module():
    net, given = Net(), Given.rand([3])
    module, expected = net.as_td_module(), net(given)
    assert module.in_keys == ["obs", ("extra", "bias")]
    assert module.out_keys == ["logits", ("more", "bias")]
    record = given.to_tensordict().set("other", torch.ones(3))
    result = module(record)
    assert type(result) is TensorDict and result.batch_size == (3,) and "logits" not in record
    torch.testing.assert_close(result.to_dict(), expected.to_dict())
    assert module(obs=given.obs, extra_bias=given.extra.bias)[1].equal(expected.more.bias)
    sequence = TensorDictSequential(net, TensorDictModule(torch.add, ["logits", "logits"], ["y"]))
    assert sequence(record)["y"].equal(2 * expected.logits) and "other" in record
    with refused("obs", "float64", "extra"):
        module(TensorDict(obs=given.obs.double(), batch_size=[3]))


def test_as_td_module_with_metadata_and_optional_fields():
    class Tagged(TypedTensorDict):
        x: Pair
        tag: MetaData[str]
        y: Pair | None = None

    class Echo(TensorClassModuleBase[Tagged, Tagged]):
        def forward(self, x):
            return x.replace(tag=x.tag.upper())

    record = Tagged.zeros([3], tag="a").to_tensordict()
    assert Echo().as_td_module(inplace=True)(record)["tag"] == "A"
    assert "y" not in record


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("wrapped", [False, True])
def test_onnx(wrapped, tmp_path):
    net, example, given = Net().eval(), Given.rand([3]), Given.rand([5])
    module = net.as_td_module().eval() if wrapped else net
    shapes = torch.export.ShapesCollection()
    shapes[example.obs] = shapes[example.extra.bias] = {0: torch.export.Dim.DYNAMIC}
    path, names = tmp_path / "net.onnx", ["obs", "bias"]
    options = {"dynamo": True, "verbose": False}
    torch.onnx.export(module, (example,), path, input_names=names, dynamic_shapes=shapes, **options)
    feed = {"obs": given.obs.numpy(), "bias": given.extra.bias.numpy()}
    outputs = onnxruntime.InferenceSession(path).run(None, feed)
    expected = net(given)
    found = [torch.from_numpy(output) for output in outputs]
    torch.testing.assert_close(found, [expected.logits, expected.more.bias])


class Loose(TypedTensorDict):
    x: Pair
    tag: MetaData[str] = "a"
    extra: Extra | None = None
    y: Pair | None = None


class Doubling(TensorClassModuleBase[Loose, Loose]):
    def forward(self, x):
        return Loose(x=x.x * 2, batch_size=x.batch_size)


@pytest.mark.parametrize(
    "make",
    [
        Doubling,
        lambda: TensorDictSequential(Doubling()),
        lambda: TensorDictModuleWrapper(Doubling().as_td_module()),
    ],
)
def test_a_stage_needs_only_its_required_fields(make):
    record = TensorDict(x=torch.ones(3, 2), batch_size=[3])
    assert (TensorDictSequential(make(), partial_tolerant=True)(record)["x"] == 2).all()
    assert len(TensorDictSequential(make(), schema=["x"]).select_subsequence(in_keys=["x"])) == 1
    with refused("1 problem", "x: expected"):
        TensorDictSequential(make(), schema=["y"])


@pytest.mark.parametrize("options", [{}, {"inplace": True}], ids=str)
@pytest.mark.parametrize("plain", [False, True])
def test_an_unset_output_leaves_no_earlier_value(plain, options):
    x = torch.ones(3, 2)
    record = Loose(x=x, y=x, extra={"bias": x}, batch_size=[3])
    record = record.to_tensordict() if plain else record
    assert set(TensorDictSequential(Doubling(), **options)(record).keys()) == {"x", "tag"}


def test_a_typed_module_may_take_more_arguments_and_other_classes():
    class Scale(TensorClassModuleBase[Tensor, Tensor]):
        def forward(self, x, factor=1, *, shift=0):
            return x * factor + shift

    assert Scale()(torch.tensor(1), 2, shift=3) == 5
    with pytest.raises(TypeError, match="expected Tensor"):
        Scale()(1)
    with pytest.raises(ValueError, match="record classes with fields"):
        Scale().as_td_module()
