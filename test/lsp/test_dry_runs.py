"""Diagnostics, hovers and inlay hints, in a trusted project."""

import sys
from pathlib import Path

import pytest
from editor import SWITCHED_ON, Editor, covered, offset, write
from lsprotocol.types import DiagnosticSeverity

SCHEMA = """\
from typing import Annotated
import torch, typedtd

class Step(typedtd.TypedTensorDict):
    q: Annotated[torch.Tensor, torch.float32, "actions"]
    reward: Annotated[torch.Tensor, torch.float32, ""]
"""
WRONG = """\
import typedtd
from schema import Step

@typedtd.checked
def loss(step: Step):
    print("noise\f")
    _, best = "😀", step.q.amax(-1, keepdim=True)
    return "😀", best - step.reward, 1
"""
RIGHT = WRONG.replace(", keepdim=True", "")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    files = {"pyproject.toml": SWITCHED_ON + "dryrun-seconds = 1000\n", "schema.py": SCHEMA}
    folder = write(tmp_path_factory.mktemp("project"), files)
    with Editor(folder, tmp_path_factory.mktemp("config"), answer="Trust") as editor:
        yield editor


@pytest.fixture
def editor(running):
    write(running.folder, {"loss.py": WRONG, "schema.py": SCHEMA})
    running.open("loss.py")
    running.first = running.diagnostics("loss.py")
    yield running
    running.close("loss.py")
    running.wait(lambda: not all(running.published[running.uri("loss.py")]))
    running.published.clear()


def test_a_mistake_shows_on_opening_and_goes_on_saving(editor):
    [error] = editor.first
    assert (error.severity, error.source) == (DiagnosticSeverity.Error, "typedtd")
    assert covered(WRONG, error.range) == "best - step.reward"
    assert "[batch, batch]" in error.message
    editor.save("loss.py", RIGHT)
    assert not editor.diagnostics("loss.py")


def test_a_skipped_function_is_a_hint(editor):
    editor.save("loss.py", RIGHT.replace("step: Step", "step: Step, anything"))
    [hint] = editor.diagnostics("loss.py")
    assert hint.severity == DiagnosticSeverity.Hint
    assert hint.message.startswith("skipped `loss`: ")
    assert hint.range.start.line == 4


def test_shapes_of_variables(editor):
    [hint] = editor.hints("loss.py")
    assert hint.label == ": float32 [batch, 1]"
    assert WRONG[: offset(WRONG, hint.position)].endswith("_, best")
    hover = editor.ask("hover", "loss.py", '"😀", be|st - ')
    assert "best: float32 [batch, 1]" in hover.contents.value
    assert covered(WRONG, hover.range) == "best"
    record = editor.ask("hover", "loss.py", "s|tep.q").contents.value
    assert "step: Step [batch]\n  q: float32 [batch, actions]\n  reward: float32 [batch]" in record
    assert editor.ask("hover", "loss.py", "ret|urn") is None


def test_an_edit_hides_shapes_until_it_is_undone_or_saved(editor):
    editor.edit("loss.py", RIGHT)
    assert not editor.hints("loss.py")
    assert editor.ask("hover", "loss.py", "be|st - ") is None
    editor.edit("loss.py", WRONG)
    assert editor.hints("loss.py")[0].label == ": float32 [batch, 1]"
    editor.save("loss.py", RIGHT)
    editor.diagnostics("loss.py")
    assert editor.hints("loss.py")[0].label == ": float32 [batch]"


def test_an_error_moves_with_its_line_and_goes_when_that_is_edited(editor):
    editor.edit("loss.py", moved := f"# a\n# b\n{WRONG}")
    assert covered(moved, editor.diagnostics("loss.py")[0].range) == "best - step.reward"
    editor.edit("loss.py", WRONG.replace("best -", "best[:, 0] -"))
    assert not editor.diagnostics("loss.py")


def test_saving_a_schema_checks_the_open_files_again(editor):
    editor.open("schema.py")
    editor.save("schema.py", SCHEMA.replace('float32, ""', 'float32, "1"'))
    assert not editor.diagnostics("loss.py")
    editor.close("schema.py")


def test_a_run_that_hangs_blocks_nothing_and_is_dropped(editor):
    editor.save("loss.py", WRONG.replace("    print", "    while True: pass\n    print"))
    items = editor.ask("completion", "loss.py", "step.|q")
    assert [item.label for item in items] == ["q", "reward"]
    editor.save("loss.py", WRONG.replace("best - step.reward", "step.reward - best"))
    [error] = editor.diagnostics("loss.py")
    assert covered(editor.texts["loss.py"], error.range) == "step.reward - best"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_server_does_not_import_torch(editor):
    editor.ask("completion", "loss.py", "step.|q")
    assert "libtorch" not in Path(f"/proc/{editor.pid}/maps").read_text()
