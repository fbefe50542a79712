import ast
from pathlib import Path

import pytest
from checkers import errors, set_up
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


def test_a_hand_written_stub_is_never_overwritten(run):
    for name in "ab":
        Path(f"{name}.py").write_text(RECORD)
    Path("b.pyi").write_text("mine: int")
    status, output = run("stubs", "a", "b", "--beside")
    assert (status, "b.pyi is not a generated stub" in output) == (2, True)
    assert (Path("b.pyi").read_text(), Path("a.pyi").exists()) == ("mine: int", False)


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
import contextlib, os.path
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NewType, overload
from torch import Tensor
from typedtd import MetaData, TypedTensorDict, field
if TYPE_CHECKING:
    from decimal import Decimal
try:
    import json
except ImportError:
    json = None
SIZES, NAME = (1, 2), "name"
Id = NewType("Id", int)
for INDEX in range(2): pass
@overload
def same(x: int) -> int: ...
@overload
def same(x: str) -> str: ...
def same(x): return x
async def count() -> AsyncIterator[int]: yield 1
@contextlib.contextmanager
def opened() -> Iterator[Decimal]: yield
class Plain:
    def __init__(self, size: int) -> None: self.size, self.other = size, 0; self.flag = True
    @property
    def double(self) -> int: return 2 * self.size
class Tree(TypedTensorDict):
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
from awkward import INDEX, NAME, SIZES, Id, Path, Plain, Tree, count, opened, same
def use(tree: Tree) -> None:
    assert_type(same("a"), str)
    assert_type(Plain(1).double, int)
    assert_type(Plain(1).flag, bool)
    assert_type(tree["tags"], set[Path])
    assert_type(tree["type"], Id)
    assert_type(tree.get(1), int)
    print(INDEX, NAME.upper(), SIZES[0], Plain(1).other, tree["left", "left", "odd"])
    tree["it's \\\\ \\"odd\\"\\n"].sum()
    with opened() as number: number.sqrt()
    tree["tag"]
async def iterate() -> None:
    async for n in count(): assert_type(n, int)
"""


@pytest.mark.parametrize("checker", ["pyright", "ty"])
def test_a_modules_other_names_survive(run, tmp_path, checker):
    set_up(tmp_path)
    Path("awkward.py").write_text(AWKWARD)
    Path("use.py").write_text(USE)
    assert run("stubs", "awkward")[0] == 0
    Path("awkward.py").unlink()
    assert "hidden" not in ast.dump(ast.parse(Path("stubs/awkward.pyi").read_text()))
    assert list(errors(checker, tmp_path, ["use.py"])) == [("use.py", 14)]
