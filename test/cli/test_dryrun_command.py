"""`typedtd dryrun`, and `typedtd check` with it."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

CODE = """\
from typing import Annotated
from torch import Tensor
from typedtd import checked
# é
@checked
def right(x: Annotated[Tensor, "n"]):
    return x
@checked
def unknown(x):
    return x
"""
WRONG = """\
@checked
def wrong(x: Annotated[Tensor, "n"]):
    return getattr(x, "a\\n::error::b%")
"""


def test_statuses_and_formats(run):
    Path("a.py").write_text(CODE, encoding="utf-8")
    status, output = run("dryrun", "a.py")
    assert status == 0
    assert output.startswith("a.py:9:1: notice: skipped `unknown`: `x` has no annotation")
    assert output.endswith("ok: 1 function passed, 1 skipped\n")
    Path("a.py").write_text(CODE + WRONG, encoding="utf-8")
    status, output = run("dryrun", "a.py")
    assert (status, len(output.splitlines())) == (1, 2)
    assert output.splitlines()[1].startswith("a.py:13:")
    answer = json.loads(run("dryrun", "a.py", "--format", "json")[1])
    assert [(f["level"], f["line"]) for f in answer["findings"]] == [("notice", 9), ("error", 13)]
    _, error = run("dryrun", "a.py", "--format", "github")[1].splitlines()
    assert error.startswith("::error file=a.py,line=13,col=")
    assert "b%25" in error


@pytest.mark.parametrize(
    "saved",
    [
        CODE.encode("utf-8-sig"),
        CODE.replace("\n", "\r\n").encode(),
        CODE.replace("    ", "\t").rstrip().encode(),
        f"# coding: latin-1\n{CODE}".encode("latin-1"),
    ],
)
def test_a_file_as_people_save_it(run, saved):
    Path("a b.py").write_bytes(saved)
    assert run("dryrun", "a b.py")[1].endswith("ok: 1 function passed, 1 skipped\n")


@pytest.mark.parametrize(
    ("saved", "cause"),
    [(CODE.encode("utf-16"), "Save it as UTF-8"), (CODE.encode() + b"def (", "SyntaxError")],
)
def test_a_file_that_python_refuses(run, saved, cause):
    Path("a.py").write_bytes(saved)
    status, output = run("dryrun", ".")
    assert status == 1
    assert cause in output


def test_a_folder_is_searched_for_marked_files_alone(run):
    for name in ("src/a.py", "src/.hidden/b.py", "src/env/c.py", "src/env/pyvenv.cfg"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(CODE, encoding="utf-8")
    Path("src/script.py").write_text("checked = 1 / 0")
    assert run("dryrun", "src", "src/a.py")[1].endswith("ok: 1 function passed, 1 skipped\n")
    assert run("dryrun", "src/script.py") == (
        2,
        "typedtd: no function in src/script.py is marked @typedtd.checked\n",
    )
    assert run("dryrun", "gone.py")[0] == run("dryrun")[0] == 2


def test_check_runs_it_when_the_settings_ask(run):
    Path("a.py").write_text(CODE + WRONG, encoding="utf-8")
    Path("pyproject.toml").write_text('[tool.typedtd]\ndryrun = ["a.py"]')
    assert run("check") == run("dryrun")
    assert run("check")[0] == 1
    Path("pyproject.toml").write_text('[tool.typedtd]\ndryrun-seconds = "1"')
    assert "must be a positive whole number" in run("dryrun", "a.py")[1]


def test_the_command_itself_imports_neither_torch_nor_the_file(tmp_path):
    (tmp_path / "a.py").write_text(CODE, encoding="utf-8")
    program = "import sys; from typedtd._cli import main; main(['dryrun', 'a.py']); "
    program += "print({'torch', 'a'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output.endswith("ok: 1 function passed, 1 skipped\nset()\n")


def test_a_file_named_like_a_library_runs_only_when_it_is_imported(tmp_path):
    (tmp_path / "a.py").write_text(CODE, encoding="utf-8")
    for name in ("torch", "random", "selectors"):
        (tmp_path / f"{name}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    command = [Path(sysconfig.get_path("scripts"), "typedtd"), "dryrun", "a.py"]
    assert "ok: 1 function passed" in subprocess.check_output(command, cwd=tmp_path, text=True)
    assert not (tmp_path / "ran").exists()
