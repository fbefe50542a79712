"""The plugin's edges. A line must be flagged exactly if it ends in a comment with the message."""

from checkers import errors, set_up

PROGRAM = """
from collections.abc import Callable
from dataclasses import KW_ONLY, InitVar
from typing import Annotated, Annotated as A, Any, Final, Literal, TypeAlias, TypeVar
import torch
import torch as th
from torch import Tensor, zeros
from typing_extensions import Self, assert_type
from models import Box, Config, EnvInfo, Image, Outcome, Scored, Step, Text, Tokens
from typedtd import MetaData, NonTensor, Rows, TensorClass, TensorDict, TypedTensorDict, field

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

class Defaults(TypedTensorDict):
    rate: MetaData[int] = 16000
    wrapped: MetaData[int] = MetaData(1)
    sizes: MetaData[tuple[float, ...] | None] = (1, 2)
    wrong: MetaData[int] = "fast"  # expected "int"
    label: NonTensor[str] = 3  # expected "str"

class Helper(TypedTensorDict):
    def total(self) -> Tensor:
        return torch.as_tensor(self["whatever a subclass has"])

class Shadowing(TypedTensorDict, shadow=True):
    pass

class Heir(Shadowing):
    dims: dict[str, int]

class Ported(TensorClass):
    zeros: Any
    scale: InitVar[float]
    _: KW_ONLY
    _cache: Tensor | None = None
    mean: Any = None  # would hide

def ported(record: Ported) -> None:
    assert_type(record.select("_cache"), TensorDict)
    assert_type(record.select("zeros", as_tensordict=True), TensorDict)
    record.select("scale")  # typedtd-key
    record.separates("zeroes")  # typedtd-key
    record.split_keys(["whatever"], strict=False)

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

class Made(TypedTensorDict):
    ids: Annotated[Tensor, "~n"]
    keys_: Annotated[Tensor, torch.bool, ""] = field(key="keys")

    @classmethod
    def make(cls, x: Tensor) -> Self:
        cls(ids=[x], keys=zeros(1))  # is bool
        cls(ids="x", keys=x)  # arg-type
        cls(ids=x)  # Missing named argument "keys_"
        cls(ids=x, keys=x, keys_=x)  # given twice
        return cls(ids=[x], keys=x)

    def again(self, x: Tensor, kind: "type[Remade]") -> Self:
        kind(ids=(x, x), keys=x)
        Remade(ids=[x], keys_=x)
        return type(self)(ids=[x], keys=x)

class Remade(Made):
    pass

Renamed = A[Tensor, torch.bool, "3"]
def ragged() -> str: return "~n"

class Spelled(TypedTensorDict):
    formatted: Annotated[Tensor, torch.float32, f"{SHAPE} 2"]
    called: Annotated[Tensor, ragged()]
    renamed: A[Tensor, "~n 2"]
    aliased: Renamed
    if SHAPE:
        maybe: Annotated[Tensor, torch.bool, ""]

def spelled(record: Spelled, x: Tensor) -> None:
    Spelled(formatted=[x], called=[x], renamed=[x], aliased=x, maybe=x)
    record.formatted = record.called = record.renamed = [x]
    record.formatted = x.long()  # is float32
    record.aliased = zeros(2, 4).bool()  # typedtd-shape
    record["maybe"] = x
    record.replace(maybe=zeros(2))  # is bool

def joins(
    step: Step,
    x: Any,
    either: Step | Outcome,
    lists: list[Step] | tuple[Outcome, ...],
    mixed: list[Step] | list[Tensor],
    gaps: list[Step | None],
    batches: list[list[Step]],
) -> None:
    assert_type(torch.stack([step, x]), Step)
    assert_type(torch.cat((x, step, *batches[0])), Step)
    assert_type(torch.stack([step.obs, x]), Tensor)
    assert_type(torch.stack(x), Tensor)
    step = torch.stack([x, x])
    assert_type(torch.stack([either, either]), Step | Outcome)
    assert_type(torch.cat(lists), Step | Outcome)
    assert_type(torch.cat(mixed), Step | Tensor)
    assert_type(list(map(lambda rows: torch.stack(rows), batches)), list[Step])
    assert_type(list(map(lambda row: torch.stack([row, row]), batches[0])), list[Step])
    sorted(batches, key=lambda rows: torch.cat(rows).obs.numel())
    collate: Callable[[list[Step]], Step] = lambda rows: torch.stack(rows)
    list(map(lambda rows: torch.cat(rows).ob, batches))  # "Step" has no attribute
    torch.stack([step, step.obs])  # list-item
    torch.stack(gaps)  # arg-type
    torch.stack([step, step.ob])  # attr-defined

class Optional(TypedTensorDict):
    a: Tensor | None = None

class Required(TypedTensorDict):
    a: Tensor

def writes(step: Step, key: Literal["obs", "env"], tensor: Literal["obs", "action"]) -> None:
    step[key] = step[key]
    step[tensor] = zeros(2).long()
    step[tensor] = "a"  # typedtd-value
    Outcome(reward=torch.arange(0, end=2.0), done=zeros(2).bool())
    Tokens(ids=torch.arange(0, end=2), mask=zeros(2).bool())
    step.update({"extra": 1}, other=1, env=3, keys_to_update=["obs", "absent"])
    step.update(env=3, keys_to_update=["env"])  # typedtd-value
    step.update(extra=3, keys_to_update=["extra"])  # typedtd-key

def narrowed(record: Optional) -> None:
    Required(**record)  # typedtd-spread
    if record.a is not None:
        Required(**record)

def values(step: Step, text: Text, x: Tensor, pair: tuple[list[Tensor], Tensor]) -> None:
    step.action = step["next", "reward"]  # typedtd-dtype
    step.action = step.get(("next", "done"))  # typedtd-dtype
    step.obs = step.get("hidden")  # typedtd-shape
    step.obs = step["next", "reward"]
    step.action = step.get("logp", x)
    step.obs, step.action = zeros(2, 4), zeros(2)  # typedtd-dtype
    x, [step.obs, step["action"]] = x, (zeros(2, 5), x)  # typedtd-shape
    step[0].obs, x = x, x  # typedtd-temporary
    text.ids, step.obs = [x], x
    text.ids, step.obs = pair
"""


def test_edges(tmp_path, warm_mypy):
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
