from pathlib import Path

import pytest
from checkers import errors, python, set_up
from support import ROOT

RECORD = '''
from typing import Annotated
import torch
from typedtd import Finite, TypedTensorDict

class A(TypedTensorDict):
    x: Annotated[torch.Tensor, torch.float32, "3 n", Finite]
    """Where it is."""
'''


def test_the_repositorys_stubs_are_up_to_date(run):
    assert run("stubs", ROOT / "schemas", "--out", ROOT / "stubs", "--check") == (
        0,
        "4 stubs: up to date\n",
    )


def test_writing_and_checking(run):
    Path("a.py").write_text(RECORD)
    assert run("stubs", "a.py", "--check")[0] == 1
    assert not Path("stubs").exists()
    assert run("stubs", "a.py") == (0, "stubs/a.pyi: written\n")
    assert run("stubs", "a", "--check")[0] == 0
    assert repr("float32 [*batch, 3, n], finite\n\nWhere it is.") in Path("stubs/a.pyi").read_text()
    Path("a.py").write_text(RECORD.replace("3 n", "4 n"))
    assert run("stubs", "a", "--check")[1].startswith("stubs/a.pyi: stale")
    assert run("stubs", "a", "--beside") == (0, "a.pyi: written\n")


def test_packages(run):
    Path("pack/sub").mkdir(parents=True)
    for name, text in {
        "__init__": "N = 1",
        "sub/__init__": "",
        "sub/a": RECORD,
        "gone": "",
    }.items():
        Path(f"pack/{name}.py").write_text(text)
    assert run("stubs", "pack.sub.a")[0] == 0
    assert "N = 1" in Path("stubs/pack/__init__.pyi").read_text()
    assert run("stubs", "pack") == (0, "stubs/pack/gone.pyi: written\n")
    Path("pack/gone.py").unlink()
    assert run("stubs", "pack", "--check")[0] == 1
    assert run("stubs", "pack") == (0, "stubs/pack/gone.pyi: removed\n")


def test_namespace_subpackages(run):
    Path("pack/space").mkdir(parents=True)
    Path("pack/__init__.py").touch()
    Path("pack/space/a.py").write_text(RECORD)
    assert run("stubs", "pack")[0] == run("stubs", "pack", "--beside")[0] == 0
    assert {path.as_posix() for path in Path().rglob("*.pyi")} == {
        "pack/__init__.pyi",
        "pack/space/a.pyi",
        "stubs/pack/__init__.pyi",
        "stubs/pack/space/__init__.pyi",
        "stubs/pack/space/a.pyi",
    }
    assert run("stubs", "pack", "--check") == (0, "3 stubs: up to date\n")


@pytest.mark.parametrize("text", ["mine: int", ""], ids=["full", "empty"])
def test_a_hand_written_stub_is_never_overwritten(run, text):
    for name in "ab":
        Path(f"{name}.py").write_text(RECORD)
    Path("b.pyi").write_text(text)
    status, output = run("stubs", "a", "b", "--beside")
    assert (status, "b.pyi is not a generated stub" in output) == (2, True)
    assert (Path("b.pyi").read_text(), Path("a.pyi").exists()) == (text, False)


@pytest.mark.parametrize(
    ("target", "phrase"),
    [
        ("broken", "No module named 'nowhere' ("),
        ("broken:A", "whole module"),
        ("sys", "no Python source"),
    ],
)
def test_what_cannot_run(run, target, phrase):
    Path("broken.py").write_text("import nowhere")
    status, output = run("stubs", target)
    assert (status, phrase in output) == (2, True)


AWKWARD = '''
"""A module with more in it than records."""
from __future__ import annotations
import contextlib, dataclasses, os.path
import attrs, pydantic
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NewType, overload
from torch import Tensor
from typedtd import MetaData, TypedTensorDict, field
if TYPE_CHECKING:
    from decimal import Decimal
try:
    import json
except ImportError:
    json = None
try:
    from os import nothing_of_the_kind  # type: ignore
except ImportError:
    def fallback() -> int: return 1
if __name__ != "__main__":
    IMPORTED = 1
def configure() -> None:
    global LATE
    LATE = 1
_D, _t = 1, "mine"
SIZES, NAME = (1, 2), "name"
Id = NewType("Id", int)
for INDEX in range(2): pass
@overload
def same(x: int) -> int: ...
@overload
def same(x: str) -> str: ...
def same(x): return x
async def count() -> AsyncIterator[int]: yield 1
async def total() -> int:
    def numbers() -> Iterator[int]: yield 1
    return sum(numbers())
@contextlib.contextmanager
def opened() -> Iterator[Decimal]: yield
class Plain:
    def __init__(self, size: int) -> None: self.size, self.other = size, 0; self.flag = True
    @property
    def double(self) -> int: return 2 * self.size
class Heir(Plain):
    def __init__(self, path: str | Path, pair: tuple[int, str], limit: int | None) -> None:
        path = Path(path)
        assert limit is not None
        self.path, self.limit, self.size = path, limit, True
        self.number, self.text = pair
        class Inner:
            def __init__(self) -> None: self.inner = 1
    @staticmethod
    def mark(other: Plain) -> None: other.marked = True
@dataclasses.dataclass
class Data:
    n: int
    def __post_init__(self) -> None: self.twice: int = 2 * self.n
@attrs.define(slots=False)
class Attrs:
    n: int
    def __attrs_post_init__(self) -> None: self.twice = 2 * self.n
class Model(pydantic.BaseModel, extra="allow"):
    n: int
    def double(self) -> None: self.twice = 2 * self.n
class Keys(TypedTensorDict):
    a: Tensor = field(key="_self")
    b: Tensor = field(key="_cls")
    c: Tensor | None = field(key="_changes", default=None)
class MoreKeys(Keys):
    if SIZES:
        d: Annotated[Tensor, "~n"]
class Tree(TypedTensorDict, shadow=True):
    type: MetaData[Id]
    tags: MetaData[set[Path]]
    odd: Tensor = field(key="it's \\\\ \\"odd\\"\\n")
    left: Tree | None = None
    def get(self, anything: int) -> int: return 1
if __name__ == "__main__":
    hidden = 1
'''
USE = """
from typing_extensions import assert_type
from awkward import IMPORTED, INDEX, LATE, NAME, SIZES, Attrs, Data, Heir, Id, Model, MoreKeys
from awkward import Path, Plain, Tensor, Tree, count, fallback, opened, same, total
def use(tree: Tree) -> None:
    assert_type(same("a"), str)
    assert_type(Plain(1).double, int)
    assert_type(Plain(1).flag, bool)
    assert_type(tree["tags"], set[Path])
    assert_type(tree.tags, set[Path])
    assert_type(tree["type"], Id)
    assert_type(tree.get(1), int)
    print(INDEX, NAME.upper(), SIZES[0], Plain(1).other, tree["left", "left", "odd"])
    tree["it's \\\\ \\"odd\\"\\n"].sum()
    with opened() as number: number.sqrt()
    tree["tag"]  # wrong
async def iterate() -> None:
    async for n in count(): assert_type(n, int)
    assert_type(await total(), int)
def attributes(heir: Heir) -> None:
    print(IMPORTED, LATE, fallback() + 1)
    print(heir.path.name, heir.limit + 1, heir.number + 1, heir.text.upper())
    assert_type(heir.size, int)
    heir.inner  # wrong
    heir.marked  # wrong
    assert_type(Data(1).twice, int)
    Data(1).twice = Attrs(1).twice + Model(n=1).twice
    Data(1, 2)  # wrong
def keys(keys: MoreKeys, x: Tensor) -> None:
    assert_type(keys["a",], Tensor)
    assert_type(keys.get("c", x), Tensor)
    keys.replace(_self=x, _cls=x, _changes=x).set(("a",), x).select(("b",))
    MoreKeys(a=x, b=x, d=[x])
    keys["e",]  # wrong
"""


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A project in which only a stub is left of the module."""
    folder = set_up(tmp_path_factory.mktemp("awkward"))
    (folder / "awkward.py").write_text(AWKWARD)
    (folder / "use.py").write_text(USE)
    assert python("typedtd", "stubs", "awkward", cwd=folder).returncode == 0
    (folder / "awkward.py").unlink()
    return folder


def test_a_stub_is_valid_and_leaves_out_the_main_block(awkward):
    text = (awkward / "stubs/awkward.pyi").read_text()
    compile(text, "awkward.pyi", "exec")
    assert "hidden" not in text


@pytest.mark.parametrize("checker", ["pyright", "pyrefly", "ty"])
def test_a_modules_other_names_survive(awkward, checker):
    lines = enumerate(USE.splitlines(), 1)
    wrong = {("use.py", number) for number, line in lines if line.endswith("# wrong")}
    found = errors(checker, awkward, ["use.py", "stubs/awkward.pyi"])
    assert found.keys() == wrong, found
