"""Which functions a dry run reaches, what it gives them, and what it says."""

import sys

import pytest


def test_a_broadcast_is_explained_at_its_place(dry):
    found = dry("""
        @checked
        def loss(step: Step):
            chosen, é = step.obs[:, :1], 0
            return é + (chosen - step.reward).mean()
        @checked
        def density(step: Step):
            return torch.distributions.Normal(step.obs[:, :1], 1).log_prob(step.reward)
        @checked
        def meant(x: Rows, lengths: Annotated[Tensor, torch.int64, "batch"], step: Step):
            mask = torch.arange(step.obs.shape[1]) < lengths[:, None]
            return x[:, None] - x[None], mask
    """)
    assert found["loss"].startswith(
        "error: `chosen` is float32 [batch, 1] and `step.reward` is [batch], so the result is "
        "[batch, batch]"
    )
    assert "so the result is [batch, batch]" in found["density"]
    assert found["meant"] == "passed"
    if sys.version_info >= (3, 11):
        first = dry.report.outcomes[0]
        assert (first.line, first.column, first.end) == (13, 17, (13, 37))


def test_sizes_are_named(dry):
    found = dry("""
        @checked
        def shifted(steps: Annotated[Step, "envs time"]):
            return steps.reward[:, 1:].flatten() + steps.reward.flatten()
        @checked
        def result(steps: Annotated[Step, "envs time"]) -> Annotated[Tensor, "envs features"]:
            with torch.no_grad():
                return steps.obs.mean(0)
        @checked
        def rank(step: Step):
            return step.reward.sum(1)
    """)
    assert "[envs*(time-1)]" in found["shifted"]
    assert "[envs*time]" in found["shifted"]
    assert "expected shape [envs, features], found shape [time, features]" in found["result"]
    assert dry.report.outcomes[1].line == 16
    assert "`step` has no declared batch" in found["rank"]


def test_a_comment_silences_its_statement_alone(dry):
    found = dry("""
        @checked
        def pairs(x: Rows):
            return (
                x[:, None] - x
            )  # typedtd: ignore
        @checked
        def later(x: Rows):
            x[:, None] - x  # typedtd: ignore
            return x[:, None] + x, "# typedtd: ignore"
        @checked
        def raises(x: Rows):
            return x.gone  # typedtd: ignore
    """)
    assert found["pairs"] == "passed"
    assert found["later"].startswith("error")
    assert found["raises"].startswith("skipped: it stops at an error that a comment silences")


def test_one_mistake_is_one_error(dry):
    found = dry("""
        def helper(x):
            return x.sum(1)
        @checked
        def inner(x: Rows):
            return x @ x[1:]
        @checked
        def outer(x: Rows):
            return inner(x)
        @checked
        def helped(x: Rows):
            return helper(x)
    """)
    assert found["outer"] == "skipped: it stops at the error on line 14"
    assert found["helped"].endswith("(in `helper`, line 11)")


def test_functions_of_every_kind_are_called(dry):
    found = dry("""
        import functools
        import typedtd as td
        class Net(nn.Module):
            @property
            @checked
            def size(self): return self.gone
            @staticmethod
            @checked
            def static(x: Rows): return x.gone
            @checked
            @classmethod
            def of_class(cls, x: Rows): return x.gone
            @torch.no_grad()
            @td.checked
            def stacked(self, *xs: Rows, scale: float): return xs[1].gone
        class Pair(Step):
            @checked
            def method(self: "Annotated[Pair, 'a b']"): return self.reward[0, 0].gone
        @torch.compile
        @checked
        def compiled(x: Rows): return x.cuda().to("cuda:1").gone
        @checked
        def generator(x: Rows): yield x.gone
        @checked
        async def waiting(x: Rows): return x.gone
        def outer(width: int):
            scale = 0.5
            @checked
            def nested(x: Rows): return (x * scale * width).gone
    """)
    assert len(found) == 9
    for name, outcome in found.items():
        assert outcome.startswith("error: AttributeError"), name
        assert "gone" in outcome


def test_flags_are_tried_each_way(dry):
    found = dry("""
        @checked
        def flag(x: Rows, center: bool = False):
            return x - x.mean(1) if center else x
        @checked
        def choice(x: Rows, how: Literal["sum", "mean"]):
            return x.sum() if how == "sum" else x.long().mean()
        @checked
        def either(a: Rows | None = None, b: Rows | None = None):
            return a + b
    """)
    assert found["flag"].startswith("error: with center=True, IndexError")
    assert found["choice"].startswith("error: with how='mean', ")
    assert "could not infer output dtype" in found["choice"]
    assert found["either"] == "passed"


def test_what_is_skipped_says_why(dry):
    found = dry("""
        class Loose(TypedTensorDict):
            obs: Tensor
            game: MetaData[str]
        @checked
        def bare(x: Tensor): ...
        @checked
        def module(net: nn.Module): ...
        @checked
        def unannotated(net): ...
        @checked
        def guessed(step: Loose): return step.obs.sum(1)
        @checked
        def text(step: Loose): return {"pong": 1}[step.game]
        @checked
        def guarded(x: Rows): assert x.min() > 5
        @checked
        def file(x: Rows): return torch.load("weights.pt")
        @checked
        def of_rank(x: Rows): assert x.ndim == 2
    """)
    assert found.pop("of_rank").startswith("error: AssertionError")
    reasons = ["has no shape", '@example("net")', "no annotation", "`step.obs` has no declared"]
    reasons += ["made-up values", "its own check", "weights.pt"]
    for outcome, reason in zip(found.values(), reasons, strict=True):
        assert outcome.startswith("skipped")
        assert reason in outcome


def test_the_most_particular_example_serves(dry, write):
    write(
        """
        class Config:
            def __init__(self, name): self.name = name
            @example
            @classmethod
            def small(cls) -> "Config": return cls("beside its class")
        """,
        "models.py",
    )
    more = write('@example("far")\ndef make(): return "in another file"', "more.py")
    found = dry(
        """
        from models import Config
        @example("named", "special")
        def by_name() -> Config: return Config("by name")
        @example("uses.special")
        def by_function(named: Config): return Config("for one function, " + named.name)
        @example("net")
        def net(features: int, actions: int): return nn.Linear(features, actions)
        @example("real")
        def real() -> Step: return Step.zeros([2], dims={"features": 3})
        @checked
        def uses(config: Config, named: Config, special: Config, far):
            raise TypeError([config.name, named.name, special.name, far])
        @checked
        def sized(step: Step, net, mask: Annotated[Tensor, "batch actions"]):
            return net(step.obs) * mask
        @checked
        def settled(real: Step, x: Annotated[Tensor, "batch features"], net):
            return net(real.obs + x)
        """,
        examples=(more,),
    )
    given = ["beside its class", "by name", "for one function, by name", "in another file"]
    assert str(given) in found["uses"]
    assert found["sized"] == found["settled"] == "passed"


def test_only_what_is_needed_runs(dry):
    found = dry("""
        import not_installed
        def train():
            while True: pass
        data = train()
        SCALE = torch.ones(1)
        SCALE.mul_(3)
        TABLE = {}
        for name in "ab":
            TABLE[name] = len(name)
        @checked
        def uses(x: Rows):
            data = x * SCALE + TABLE["b"]
            assert SCALE == 3
            return data
        for epoch in range(10**12):
            uses(data)
        train()
    """)
    assert found == {"uses": "passed"}


def test_a_needed_statement_that_fails_is_an_error(dry):
    found = dry("""
        import not_installed
        @checked
        def uses(x: Rows): return not_installed.f(x)
        @checked
        def other(x: Rows): return x
    """)
    assert "No module named 'not_installed'" in found[""]
    assert (found["uses"][:7], found["other"]) == ("skipped", "passed")


@pytest.mark.parametrize("start", ["", "from . import part"])
def test_a_module_of_a_package(dry, write, start):
    write(start, "package/__init__.py")
    write("WIDTH = 3", "package/sizes.py")
    text = "from .sizes import WIDTH\n@checked\ndef f(x: Rows): return x.expand(WIDTH, -1)"
    assert dry(text, "package/part.py") == {"f": "passed"}


def test_variables_are_described(dry):
    dry(
        """
        @checked
        def f(step: Step):
            x = step.obs
            x = x.sum(
                -1
            ).long()
            return x
        """,
        traces=True,
    )
    assert [(v.name, v.line, v.is_assigned, v.description) for v in dry.report.variables] == [
        ("step", 11, False, "Step [batch]"),
        ("step", 12, False, "Step [batch]"),
        ("x", 12, True, "float32 [batch, features]"),
        ("x", 13, False, "float32 [batch, features]"),
        ("x", 13, True, "int64 [batch]"),
        ("x", 16, False, "int64 [batch]"),
    ]
    assert dry.report.variables[0].fields[0] == "obs: float32 [batch, features]"


def test_a_script_gives_its_settings_and_does_not_train(dry):
    found = dry("""
        import argparse
        best = 1e9
        weights = torch.load("weights.pt")
        @checked
        def step(x: Annotated[Tensor, torch.float32, "batch width"]):
            with torch.autocast("cuda", torch.bfloat16):
                return model(x.to(args.device).bfloat16()).mean() < best
        @checked
        def resumed(): return weights
        for _ in range(10**12):
            best = min(best, 1)
        if __name__ == "__main__":
            parser = argparse.ArgumentParser()
            parser.add_argument("data")
            parser.add_argument("--device", default="cuda")
            args = parser.parse_args()
            model = nn.Linear(64, 1)
            while True:
                model = model.train()
    """)
    assert found["step"] == "passed"
    assert found[""].startswith("skipped")
    assert "weights.pt" in found[""]
    assert found["resumed"].startswith("skipped")


def test_sizes_are_found_for_correct_code_and_hide_no_mistake(dry):
    found = dry("""
        from dataclasses import dataclass
        from torch.nn.functional import avg_pool2d, interpolate, mse_loss
        @dataclass
        class Config:
            width: int = 24
        class Block(nn.Module):
            def __init__(self, config: Config):
                super().__init__()
                self.layer = nn.Linear(config.width, 3 * config.width)
            @checked
            def forward(self, x: Annotated[Tensor, torch.float32, "b t c"], by: dict[str, float]):
                return self.layer(x) * by["out"]
        @checked
        def pooled(x: Annotated[Tensor, torch.float32, "b c h w"]):
            return x + interpolate(avg_pool2d(x, 16), scale_factor=16)
        @checked
        def grid(x: Annotated[Tensor, torch.float32, "b n c"]):
            side = int((x.shape[1] - 1) ** 0.5)
            return x[:, 1:].reshape(len(x), side, side, x.shape[2])
        @checked
        def wrong_axis(x: Annotated[Tensor, torch.float32, "t n"]):
            return [x[t] for t in reversed(range(x.shape[1]))]
        @checked
        def wrong_sample(step: Step):
            rows = step[torch.randint(len(step), (256,))]
            return mse_loss(rows.obs[:, :1], rows.reward)
        @checked
        def wrong_masked(x: Rows, kept: Annotated[Tensor, torch.bool, "batch"]):
            return x[kept, None] - x[kept]
    """)
    assert len(found) == 6
    for name, outcome in found.items():
        assert outcome.startswith("error" if "wrong" in name else "passed"), (name, outcome)


def test_a_layer_for_half_of_a_dimension(dry):
    found = dry("""
        @example("gate")
        def make(width: int): return nn.Linear(width // 2, 1)
        @checked
        def halves(x: Annotated[Tensor, torch.float32, "batch width"], gate):
            return gate(x.chunk(2, -1)[0])
    """)
    assert found == {"halves": "passed"}
