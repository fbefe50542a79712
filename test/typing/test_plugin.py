"""The plugin's edges. A line must be flagged exactly if it ends in a comment with the message."""

from checkers import errors, set_up

PROGRAM = """
from typing import Annotated, Any, Final, Literal, TypeAlias, TypeVar
import torch
import torch as th
from torch import Tensor, zeros
from typing_extensions import assert_type
from models import Box, Config, EnvInfo, Image, Outcome, Scored, Step, Tokens
from typedtd import Rows, TensorDict, TypedTensorDict, field

S = TypeVar("S", bound=Step)
KEY: Final = "rewrd"
SHAPE = "~n"
Pair: TypeAlias = Annotated[Tensor, th.int32, "2"]
Unknown: Any = object

def keys(step: Step, key: str, either: Literal["obs", "env"], both: Step | Outcome) -> None:
    assert_type(step[key], Any)
    assert_type(step["next", key], Any)
    assert_type(step[either], Tensor | EnvInfo)
    assert_type(step[("next", ("done",))], Tensor)
    assert_type(step["note"], Rows[str])
    assert_type(step.get("logp", 0), Tensor | int)
    assert_type(step.pop("obs", None), Tensor)
    step.next[KEY]  # Did you mean "reward"?
    both["obs"]  # "Outcome" has no field "obs"
    "advantage" in step or step.get("advantage", 0) or step.select("advantage", strict=False)
    step.get("acton", None)  # Did you mean "action"?
    step.update(step, keys_to_update=["acton"])  # typedtd-key
    step[0] = {"acton": 1}  # typedtd-key
    Step.parse({"acton": [1]}, env={"name": "e"})  # typedtd-key
    step["acton"]  # type: ignore[typedtd-key]

def bounded(step: S) -> S:
    step["ob"]  # Did you mean "obs"?
    return torch.stack([step, step])

def local() -> None:
    class Local(TypedTensorDict):
        pair: Pair
        quoted: "Annotated[Tensor, torch.bool, 'n']"

    Local(pair=zeros(5, 2, dtype=th.int), quoted=zeros(5, 1).bool())
    Local(pair=zeros(5, 3, dtype=th.int), quoted=zeros(5, 1).bool())  # has [5, 3]
    Local(pair=zeros(5, 2).int(), quoted=zeros(5, 1))  # is bool

class Computed(TypedTensorDict):
    a: Annotated[Tensor, SHAPE] = field(key=KEY + "x")

class Helper(TypedTensorDict):
    def total(self) -> Tensor:
        return torch.as_tensor(self["whatever a subclass has"])

class Shadowing(TypedTensorDict, shadow=True):
    pass

class Heir(Shadowing):
    dims: dict[str, int]

def unsure(computed: Computed, step: Step, x: Any, sizes: list[int], dtype: torch.dtype) -> None:
    computed["anything"]
    Computed(a=[zeros(2)])
    step.action = zeros(2, dtype=dtype)
    step.obs = zeros(sizes)
    step.obs = zeros(*sizes, 4)
    step.action = zeros(2, **x)
    step.action = x.float()
    step.action = zeros(2).to(step.action)
    step[x].obs = step[sizes].obs = step[zeros(2).bool()].obs = zeros(4)
    Scored(**step, **x)
    Image(pixels=zeros(3, 8, 8).byte(), values=zeros(2))
    Tokens(ids=step.action, mask=step.next.done)
    Config.zeros([2]).replace(stop={"a"}, limits=None)
    Box[list[float]](item=[]).replace(item=[1])

def temporaries(plain: TensorDict, step: Step, at: int) -> None:
    plain[at]["a"] = 1  # .at[...]
    plain[at][0] = 1
    plain["a"][at] = 1
    step[at]["obs"] += 1
    step[at].obs[0] = 1
    for _ in range(2):
        if at:
            step[..., None]["next"].done = step.next.done  # .at[...]
"""


def test_edges(tmp_path):
    set_up(tmp_path, plugins=["typedtd.mypy"])
    (tmp_path / "edges.py").write_text(PROGRAM)
    found = {line: text for (_, line), text in errors("mypy", tmp_path, ["edges.py"]).items()}
    expected = {
        number: line.partition("  # ")[2]
        for number, line in enumerate(PROGRAM.splitlines(), 1)
        if "  # " in line and "type: ignore" not in line
    }
    assert {line: text for line, text in found.items() if line not in expected} == {}
    assert {line: text for line, text in expected.items() if text not in found.get(line, "")} == {}
