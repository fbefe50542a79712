"""Code runs only if the project asks for it and the user agrees."""

import json
import subprocess
import sys

import pytest
from editor import COMMAND, SWITCHED_ON, Editor, environment, write

from typedtd._cli import main
from typedtd._lsp.trust import is_trusted, trust_file

CODE = """\
import typedtd

@typedtd.checked
def f():
    raise ValueError("it ran")
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    for name in ("XDG_CONFIG_HOME", "APPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "config"))
    return tmp_path / "config"


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "project", {"pyproject.toml": SWITCHED_ON, "code_.py": CODE})


def test_a_yes_is_remembered_and_can_be_taken_back(project, config):
    marker = project.parent / "imported"
    shadow = f"open({str(marker)!r}, 'w')"
    write(project, {"pygls.py": shadow, "cattrs.py": shadow})
    with Editor(project, config, answer="Trust") as editor:
        write(project, {"multiprocessing/__init__.py": shadow, "torch.py": shadow})
        editor.open("code_.py")
        assert "it ran" in editor.diagnostics("code_.py")[0].message
        assert [str(project) in question for question in editor.questions] == [True]
        assert is_trusted(project)
        assert main(["lsp", "--distrust", str(project)]) == 0
        editor.save("code_.py")
        assert not editor.diagnostics("code_.py")
    assert not marker.exists()


def test_nothing_in_a_project_grants_trust(project, config, tmp_path):
    listed = json.dumps([str(project)])
    files = {
        "pyproject.toml": f'{SWITCHED_ON}dryrun-examples = ["code_.py"]\n',
        ".config/typedtd/trusted.json": listed,
        ".vscode/settings.json": '{"typedtd.trusted": true}',
    }
    trusted = tmp_path / "trusted"
    clones = {
        "own/pyproject.toml": SWITCHED_ON,
        "own/code_.py": CODE,
        "bare/.git/HEAD": "",
        "bare/code_.py": CODE,
        "off/pyproject.toml": "[tool.typedtd]\n",
        "off/code_.py": CODE,
    }
    (
        write(project, files),
        write(trusted, clones | {"pyproject.toml": SWITCHED_ON, "allowed.py": CODE}),
    )
    (trusted / "link.py").symlink_to(project / "code_.py")
    for folder in (trusted, trusted / "off"):
        assert main(["lsp", "--trust", str(folder)]) == 0
    with Editor(project, config, answer="Not now", options={"trusted": True}) as editor:
        inner = ["own/code_.py", "bare/code_.py", "off/code_.py", "link.py", "allowed.py"]
        for path in [project / "code_.py", *[trusted / name for name in inner]]:
            editor.open(path)
            editor.hints(path)  # by its answer, the file has had its turn, or is running
        assert "it ran" in editor.diagnostics(trusted / "allowed.py")[0].message
        assert not any(editor.published.values())
    asked = [project, trusted / "own", trusted / "bare"]
    assert sorted(q.split(" from ")[1].split(" whenever")[0] for q in editor.questions) == sorted(
        map(str, asked)
    )
    assert not any(map(is_trusted, asked))


def test_bad_settings_are_a_message(project, config):
    write(project, {"pyproject.toml": '[tool.typedtd]\ndryrun-on-save = "yes"\n'})
    with Editor(project, config) as editor:
        editor.open("code_.py")
        editor.wait(lambda: editor.messages)
    assert "dryrun-on-save must be true or false" in editor.messages[0]


def test_a_list_within_the_project_counts_for_nothing(project, monkeypatch, capsys):
    for name in ("XDG_CONFIG_HOME", "APPDATA"):
        monkeypatch.setenv(name, str(project))
    write(project, {"typedtd/trusted.json": json.dumps([str(project)])})
    assert not is_trusted(project)
    assert main(["lsp", "--trust", str(project)]) == 2
    assert "holds the list itself" in capsys.readouterr().err


def test_the_command_finds_the_project_and_mends_a_damaged_list(project, config, monkeypatch):
    write(config, {"typedtd/trusted.json": "["}), write(project, {"inner/a.py": ""})
    assert not is_trusted(project)
    monkeypatch.chdir(project / "inner")
    assert main(["lsp", "--trust"]) == 0
    assert json.loads(trust_file().read_text()) == [str(project)]
    assert main(["lsp", "--trust", str(project.parent)]) == 2


def test_without_pygls(project, config):
    code = f"import sys; sys.modules['pygls'] = None; {COMMAND[2]}"
    result = subprocess.run(
        [sys.executable, "-c", code, "lsp"], env=environment(config), capture_output=True, text=True
    )
    assert result.returncode == 2
    assert "Install typedtd with its `lsp` extra" in result.stderr
