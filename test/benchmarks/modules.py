"""What a module's call costs beyond the plain nn.Module's, against tensordict.

python test/benchmarks/modules.py [eager] [compiled]
"""

import sys
from statistics import median
from typing import Annotated

import tensordict
import tensordict.nn
import torch
from timing import interleaved, machine, print_table, ratio
from torch import Tensor, nn
from torch.distributions import Normal

import typedtd

Features = Annotated[Tensor, torch.float32, "_"]


class Step(typedtd.TypedTensorDict):
    obs: Features
    hidden: Features | None = None
    deeper: Features | None = None
    action: Features | None = None


class Given(typedtd.TypedTensorDict):
    obs: Features


class Result(typedtd.TypedTensorDict):
    action: Features


class TheirGiven(tensordict.TensorClass):
    obs: Tensor


class TheirResult(tensordict.TensorClass):
    action: Tensor


def typed_module(base, result, net):
    class Typed(base):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x):
            return result(action=self.net(x.obs), batch_size=x.batch_size)

    return Typed()


def sequence(lib, nets, **options):
    keys = ["obs", "hidden", "deeper", "action"]
    stages = [lib.TensorDictModule(net, [keys[at]], [keys[at + 1]]) for at, net in enumerate(nets)]
    return lib.TensorDictSequential(*stages, **options)


def cases(make, obs):
    """By name: the plain module, ours and tensordict's, each with its argument."""
    net, nets, batch = make(), [make() for _ in range(3)], obs.shape[:1]
    libs = typedtd, tensordict

    def both(plain, build, cls=typedtd.TensorDict):
        records = [kind(obs=obs, batch_size=batch) for kind in (cls, tensordict.TensorDict)]
        return [(plain, obs), *zip([build(lib.nn) for lib in libs], records, strict=True)]

    def single(lib):
        return lib.TensorDictModule(net, ["obs"], ["action"])

    def selected(lib):
        return sequence(lib, nets, selected_out_keys=["action"])

    ours = typed_module(typedtd.TensorClassModuleBase[Given, Result], Result, net)
    base = tensordict.nn.TensorClassModuleBase[TheirGiven, TheirResult]
    return {
        "module": both(net, single),
        "module, typed record": both(net, single, Step),
        "sequence of 3": both(nn.Sequential(*nets), lambda lib: sequence(lib, nets)),
        "sequence of 3, typed record": both(
            nn.Sequential(*nets), lambda lib: sequence(lib, nets), Step
        ),
        "sequence of 3, one key selected": both(nn.Sequential(*nets), selected),
        "TensorClassModuleBase": [
            (net, obs),
            (ours, Given(obs=obs, batch_size=batch)),
            (typed_module(base, TheirResult, net), TheirGiven(obs=obs, batch_size=batch)),
        ],
    }


def timed(pairs):
    namespace = {}
    for at, (module, argument) in enumerate(pairs):
        for _ in range(3):
            module(argument)
        namespace |= {f"module{at}": module, f"x{at}": argument}
    return interleaved([f"module{at}(x{at})" for at in range(len(pairs))], namespace, 101)


def eager():
    obs = torch.ones(32, 4)
    found = cases(nn.Identity, obs)
    found["probabilistic module"] = [(lambda x: Normal(x, x, validate_args=False).mean, obs)] + [
        (
            lib.nn.ProbabilisticTensorDictModule(
                {"loc": "obs", "scale": "obs"},
                ["action"],
                distribution_class=Normal,
                distribution_kwargs={"validate_args": False},
            ),
            lib.TensorDict(obs=obs, batch_size=[32]),
        )
        for lib in (typedtd, tensordict)
    ]
    rows = []
    for name, pairs in found.items():
        plain, *others = map(median, timed(pairs))
        ours, theirs = (time - plain for time in others)
        figures = ours, theirs, ours / theirs
        rows.append([name, *[f"{figure:.2f}" for figure in figures]])
    print_table(["Overhead of a call", "typedtd, µs", "tensordict, µs", "Ratio"], rows)


def compiled():
    rows = []
    for size, width in ((32, 64), (256, 256)):

        def make(width=width):
            return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))

        for name, pairs in cases(make, torch.randn(size, width)).items():
            torch.compiler.reset()
            plain, ours = timed([(torch.compile(m, fullgraph=True), x) for m, x in pairs[:2]])
            times = [f"{median(found):.0f}" for found in (plain, ours)]
            rows.append([name, f"{size} x {width}", *times, f"{ratio(ours, plain):.3f}"])
    print_table(["Compiled", "Input", "nn.Module, µs", "typedtd, µs", "Ratio"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(machine())
    with torch.no_grad():
        for part in (eager, compiled):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                print()
                part()
