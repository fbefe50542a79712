"""Which set-up catches how many of the mistakes in test/typing, and what the plugin costs.

python test/benchmarks/static.py
"""

import compileall
import resource
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from timing import machine, print_table

sys.path.insert(0, str(Path(__file__).parents[1]))
from checkers import CHECKERS, MISTAKES, configure, errors, set_up

# The same classes and calls, as nearly as tensordict's TypedTensorDict can say them.
PEER_MODELS = """
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar
from tensordict import TypedTensorDict
from torch import Tensor
from typing_extensions import TypedDict
T = TypeVar("T")
Scalar = Tensor
@dataclass
class EnvInfo:
    name: str
class Limits(TypedDict):
    steps: int
class Outcome(TypedTensorDict):
    reward: Tensor
    done: Tensor
class Step(TypedTensorDict):
    obs: Tensor
    action: Tensor
    next: Outcome
    env: EnvInfo
    note: list[str] = []
    hidden: Tensor = Tensor()
    logp: Tensor | None = None
class Scored(Step):
    value: Tensor
class Tokens(TypedTensorDict):
    ids: Tensor
    mask: Tensor
class Text(TypedTensorDict):
    ids: Tensor
class Image(TypedTensorDict):
    pixels: Tensor
    mean: Tensor = Tensor()
class Config(TypedTensorDict, frozen=True):
    weight: Tensor
    mode: Literal["fast", "slow"] = "fast"
    limits: Limits | None = None
class Box(TypedTensorDict, Generic[T]):
    item: T
def make_step() -> Step: raise NotImplementedError
"""


def set_up_peer(folder):
    set_up(folder)
    (folder / "models.py").write_text(PEER_MODELS)
    for name in ("mistakes.py", "declarations.py"):
        text = (folder / name).read_text().replace("typedtd.", "tensordict.")
        text = text.replace("import typedtd", "import tensordict")
        (folder / name).write_text(text.replace("from typedtd ", "from tensordict "))
    return folder


def caught(checker, folder):
    return str(len(errors(checker, folder).keys() & MISTAKES.keys()))


def cpu_seconds(folder, plugins, cold):
    configure(folder, plugins)
    cache = folder / f"cache{len(plugins)}"
    if cold:
        shutil.rmtree(cache, ignore_errors=True)
    with (folder / "models.py").open("a") as models:
        models.write(f"edit_{models.tell()} = 1\n")
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    errors("mypy", folder, cache=cache)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(root):
    compileall.compile_dir(Path(__file__).parents[2] / "typedtd", quiet=1)  # as pip does
    folders = {
        "tensordict's TypedTensorDict": set_up_peer(root / "peer"),
        "typedtd, no set-up": set_up(root / "bare"),
        "typedtd, stubs": set_up(root / "stubs", stubs=True),
    }
    rows = [[name, *(caught(c, folder) for c in CHECKERS)] for name, folder in folders.items()]
    plugin = set_up(root / "plugin", plugins=["typedtd.mypy"])
    rows.append(["typedtd, plugin", caught("mypy", plugin), "", "", ""])
    print_table([f"Of {len(MISTAKES)} mistakes", *CHECKERS], rows)
    print()
    for name, cold, runs in [("No cache", True, 3), ("After an edit to the schemas", False, 15)]:
        pairs = [
            [cpu_seconds(plugin, p, cold) for p in ([], ["typedtd.mypy"])] for _ in range(runs)
        ]
        extra = statistics.median(hooked / plain - 1 for plain, hooked in pairs)
        print(
            f"{name}: {statistics.median(p for p, _ in pairs):.2f} s, {extra:+.0%} with the plugin"
        )
    print(machine())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
