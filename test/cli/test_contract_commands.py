import json
import runpy
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
import torch
from support import ROOT, Mixed, assert_rows, ids_of, mixed, refused

import typedtd
from typedtd._io.formats.recordfile import reader

HEAD = """
from typing import Annotated
import torch
from torch import Tensor
from typedtd import *
X = Annotated[Tensor, torch.float32, ""]
"""
V1 = """
class Inner(TypedTensorDict):
    x: X

class Step(TypedTensorDict):
    rew: X
    inner: Inner
"""
V3 = """
class Inner(TypedTensorDict, version=2):
    x: Annotated[Tensor, torch.int64, ""]

    @migration(from_version=1)
    def rounded(old):
        return old.set("x", old["x"].long())

class Step(TypedTensorDict, version=4):
    reward: X = field(was="rew")
    inner: Inner
    total: X
    weight: X = fill(1.0)

    @migration(from_version=3)
    @staticmethod
    def summed(old):
        return old.set("total", old["reward"] + old["inner", "x"])

    @staticmethod
    @migration(from_version=1)
    def scaled(old):
        return old.set("reward", old["reward"] * 10)

    @migration(from_version=2)
    def nothing(old):
        return old
"""
UNLOCKED = "its new version is not locked, and so would cover any break. Run `typedtd lock`"
BROKEN = V1.replace("rew: X", 'rew: Annotated[Tensor, torch.int64, ""]')
BREAK = "rew: dtype float32 became int64 (breaks code and stored data)"


def write(source):
    Path("steps.py").write_text(HEAD + source)


def errors_of(outcome):
    status, output = outcome
    errors = [line[9:] for line in output.splitlines() if line.startswith("  error: ")]
    assert status == bool(errors)
    return errors


def classes():
    namespace = {"__name__": "steps"}
    exec(Path("steps.py").read_text(), namespace)
    return namespace["Step"]


def test_this_repository_keeps_its_contract(run, monkeypatch):
    monkeypatch.chdir(ROOT / "docs")
    assert run("check") == (0, "ok: 4 snapshots, stubs, 13 functions passed\n")


def test_lock_change_check_migrate(run, monkeypatch):
    write(V1)
    assert "Run `typedtd lock`" in run("check", "steps.py")[1]
    assert run("lock", "steps.py") == (
        0,
        "schemas/Inner.json: written\nschemas/Step.json: written\n",
    )
    assert run("lock", "steps:Step")[1] == "schemas/Step.json: unchanged\n"
    assert run("check", "steps") == (0, "ok: 2 snapshots\n")
    classes()(rew=torch.arange(20.0), inner={"x": torch.ones(20)}).save("old.safetensors")
    before = Path("old.safetensors").read_bytes()

    write(V1 + "    extra: X | None = None")
    assert run("check", "steps")[0] == 0
    write(V1.replace("rew: X", "reward: X"))
    status, output = run("check", "steps")
    assert status == 1
    assert "error: rew: removed (breaks code and stored data)" in output
    assert "give Step version=2, and add to Step a @typedtd.migration(from_version=1)" in output
    write(
        V1.replace("rew: X", "reward: X").replace(
            "Step(TypedTensorDict", "Step(TypedTensorDict, version=2"
        )
    )
    assert run("check", "steps")[0] == 1
    write(
        V1.replace("rew: X", "r: X = field(was='rew')").replace(
            "Step(TypedTensorDict", "Step(TypedTensorDict, version=2"
        )
    )
    assert errors_of(run("check", "steps")) == [UNLOCKED]
    write(V3)
    assert errors_of(run("check", "steps")) == [UNLOCKED] * 2
    assert run("diff", "old.safetensors", "schemas/Step.json") == (0, "ok: no differences\n")
    assert (
        "inner.x: dtype float32 became int64" in run("diff", "schemas/Step.json", "steps:Step")[1]
    )

    monkeypatch.setattr(reader, "_WINDOW_ROWS", 7)
    assert "once migrated" in run("validate", "steps:Step", "old.safetensors")[1]
    assert run("migrate", "old.safetensors", "new.safetensors")[0] == 2
    Path("pyproject.toml").write_text("[tool.typedtd]\ntargets = ['steps']")
    assert run("migrate", "old.safetensors", "new.safetensors") == (
        0,
        "new.safetensors: 20 rows written\n",
    )
    for name in ("old", "new"):
        step = classes().load(f"{name}.safetensors", verify=True)
        assert (step.total.tolist(), step.weight.sum()) == (list(range(1, 200, 10)), 20)
    assert run("migrate", "old.safetensors", "./old.safetensors", "--force")[0] == 2
    assert Path("old.safetensors").read_bytes() == before

    write(V3.replace('old["reward"] * 10', 'old["rewrd"]'))
    status, output = run("migrate", "old.safetensors", "bad.safetensors")
    assert (
        status,
        "scaled() to migrate version 1" in output,
        Path("bad.safetensors").exists(),
    ) == (1, True, False)


def snapshots():
    return {path.name: path.read_text() for path in Path("schemas").iterdir()}


def test_lock_records_no_break_unless_it_is_forced(run):
    write(V1)
    run("lock", "steps")
    before = snapshots()
    write(BROKEN.replace("    x: X", "    x: X\n    y: X | None = None"))
    outcome = run("lock", "steps")
    assert errors_of(outcome) == [BREAK] and "--force" in outcome[1] and snapshots() == before
    assert run("lock", "steps", "--force")[0] == run("check", "steps")[0] == 0

    Path("schemas/Step.json").write_text('{"typedtd_snapshot": 1}')
    status, output = run("lock", "steps")
    assert (status, "--force" in output, run("lock", "steps", "--force")[0]) == (2, True, 0)


def test_a_version_covers_one_lock(run):
    write(V1)
    run("lock", "steps")
    write(V3)
    assert run("lock", "steps")[0] == run("check", "steps")[0] == 0
    for source in (
        V3.replace("    total: X\n", ""),
        V3.replace("@migration(from_version=1)\n    def rounded", "def rounded"),
    ):
        write(source)
        assert run("lock", "steps")[0] == run("check", "steps")[0] == 1


def commit():
    settings = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*settings, "commit", "--allow-empty", "-m", "a"]):
        subprocess.run(["git", *command], check=True, capture_output=True)


@pytest.mark.parametrize("inside", [".", "a [b]/c"])
def test_check_against_a_commit(run, monkeypatch, tmp_path, inside):
    commit()
    (project := tmp_path / inside).mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(project)
    Path("pyproject.toml").write_text("[tool.typedtd]\ntargets = ['steps.py']")
    write(V1)
    run("lock")
    status, output = run("check", "--against", "HEAD")
    assert (status, "it is new" in output) == (0, True)
    monkeypatch.chdir(tmp_path), commit(), monkeypatch.chdir(project)
    assert run("check", "--against", "HEAD") == (0, "ok: 2 snapshots, also against HEAD\n")

    write(BROKEN)
    assert errors_of(run("check", "--against", "HEAD")) == [BREAK]
    shutil.rmtree("schemas")
    assert BREAK in errors_of(run("check", "--against", "HEAD"))
    assert run("lock")[0] == run("check")[0] == 0
    monkeypatch.chdir("schemas")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / ".git"))  # as in a hook
    assert errors_of(run("check", "--against", "HEAD")) == [BREAK]
    monkeypatch.chdir(project)
    output = run("check", "--against", "HEAD", "--format", "github")[1]
    assert output.startswith("::error file=steps.py,line=") and BREAK in output

    write(V3)
    assert run("lock", "--force")[0] == run("check", "--against", "HEAD")[0] == 0
    write("class Inner(TypedTensorDict):\n    x: X\n")
    Path("schemas/Step.json").unlink()
    assert run("lock", "--force")[0] == run("check")[0] == 0
    assert "its class is gone" in errors_of(run("check", "--against", "HEAD"))[0]


def project(folder="schemas"):
    Path("pyproject.toml").write_text(f"[tool.typedtd]\ntargets = ['steps.py']\ndir = '{folder}'")


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_check_against_a_commit_with_another_folder(run, move):
    project("old"), write(V1), run("lock"), commit()
    move("old", "new"), project("new")
    assert run("check", "--against", "HEAD") == (0, "ok: 2 snapshots, also against HEAD\n")
    write(BROKEN), run("lock", "--force")
    assert errors_of(run("check", "--against", "HEAD")) == [BREAK]
    write("class Inner(TypedTensorDict):\n    x: X\n")
    Path("new/Step.json").unlink()
    assert "its class is gone" in errors_of(run("check", "--against", "HEAD"))[0]


def test_check_against_a_folder_that_no_setting_names(run):
    write(V1), run("lock", "steps", "--dir", "old"), commit()
    shutil.move("old", "new"), write(BROKEN), run("lock", "steps", "--dir", "new", "--force")
    assert errors_of(run("check", "steps", "--dir", "new", "--against", "HEAD")) == [BREAK]
    shutil.copytree("new", "other"), commit(), shutil.rmtree("new"), shutil.move("other", "last")
    status, output = run("check", "steps", "--dir", "last", "--against", "HEAD")
    assert status == 2 and "may be any of" in output


def test_check_against_a_commit_without_the_snapshots(run):
    project(), write(V1), commit(), run("lock")
    assert "has the class, but no snapshot" in errors_of(run("check", "--against", "HEAD"))[0]
    Path(".gitignore").write_text("schemas/")
    assert "git ignores" in errors_of(run("check", "--against", "HEAD"))[0]
    subprocess.run(["git", "add", "--force", "schemas"], check=True)
    status, output = run("check", "--against", "HEAD")
    assert status == 0 and "it was not compared" in output and "0 of them against HEAD" in output


def test_check_against_what_cannot_be_read(run, monkeypatch, tmp_path):
    def reason(ref):
        status, output = run("check", "steps", f"--against={ref}")
        assert status == 2
        return output

    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    write(V1)
    run("lock", "steps")
    assert "not in a git repository" in reason("HEAD")
    Path("schemas/Step.json").write_text('{"typedtd_snapshot": 1}')
    commit()
    run("lock", "steps", "--force")
    assert "HEAD:schemas/Step.json: not a valid snapshot" in reason("HEAD").replace("\\", "/")
    for ref in ("absent", "", "--all", "HEAD:steps.py", "HEAD..HEAD"):
        assert "git has no commit" in reason(ref)
    monkeypatch.setenv("PATH", "")
    assert "needs git" in reason("HEAD")


def test_a_rename_is_told_of_was(run):
    write("class Step(TypedTensorDict):\n    rew: X\n")
    run("lock", "steps.py")
    write("class Step(TypedTensorDict):\n    reward: X\n")
    status, output = run("check", "steps.py")
    assert status == 1 and 'field(was="old name")' in output


def test_a_migration_needs_its_version():
    with refused("version=2", error=typedtd.SchemaError):

        class Early(typedtd.TypedTensorDict):
            @typedtd.migration(from_version=1)
            def up(old): ...  # noqa: N805


@pytest.mark.parametrize("batch", [(20,), (4, 5), (2, 9)])
def test_streaming_keeps_every_kind_of_field(run, monkeypatch, batch):
    monkeypatch.setattr(reader, "_WINDOW_ROWS", 7)
    mixed(ids_of(*batch)).save("a.safetensors")
    assert run("migrate", "a.safetensors", "b.safetensors", "--schema", "support:Mixed")[0] == 0
    assert_rows(Mixed.load("b.safetensors", verify=True), ids_of(*batch))


def test_a_whole_project_in_each_format(run):
    write(V1)
    Path("pyproject.toml").write_text(
        "[tool.typedtd]\ntargets = ['steps.py']\nstubs = ['steps']\n"
        "data = {'steps:Step' = ['*.csv']}"
    )
    Path("a,b.csv").write_text("rew,inner.x\n1,2\n")
    assert run("lock")[0] == run("stubs", "steps")[0] == 0
    assert run("check") == (0, "ok: 2 snapshots, stubs, 1 data file\n")
    write("class Step(TypedTensorDict):\n    rew: X\n    a: X = field(key='%\\n::error::')")
    Path("a,b.csv").write_text("rew\n\n1\nx\n")
    status, output = run("check", "--format", "json")
    errors = [f for f in json.loads(output)["findings"] if f["level"] == "error"]
    assert status == 1
    assert {f["file"] for f in errors} == {
        "steps.py",
        "schemas/Inner.json",
        "stubs/steps.pyi",
        "a,b.csv",
    }
    lines = run("check", "--format", "github")[1].splitlines()
    assert len(lines) == len(json.loads(output)["findings"])
    assert any(
        line.startswith("::error file=a%2Cb.csv,line=4,title=a%2Cb.csv::rew: ") for line in lines
    )
    Path("pyproject.toml").write_text("[tool.typedtd]\ntarget = ['steps.py']")
    assert "Did you mean 'targets'" in run("check")[1]


def test_a_snapshot_checks_data_without_the_code(run):
    mixed(ids_of(3)).save("a")
    assert run("lock", "support:Mixed", "--dir", "locks")[0] == 0
    assert run("validate", "locks/Mixed.json", "a")[0] == 0
    mixed(ids_of(3)).to_tensordict().set("id", torch.ones(3)).save("a")
    assert "id: expected int64" in run("validate", "locks/Mixed.json", "a")[1]


def test_generate(run):
    write(
        "import dataclasses\n@dataclasses.dataclass\nclass Row:\n    shape: X\n    name: str = 'a'"
    )
    assert run("generate", "steps:Row", "-o", "made.py") == (0, "")
    assert (
        'shape_: Annotated[Tensor, torch.float32, ""] = field(key="shape")'
        in Path("made.py").read_text()
    )
    assert run("diff", "steps:Row", "made.py:Row") == (0, "ok: no differences\n")
    assert run("generate", "steps:Row", "-o", "made.py")[0] == 2
    assert "action_exists()" in run("generate", ROOT / "schemas" / "Step.json")[1]


def test_infer(run):
    for name, size in (("a", 3), ("b", 5)):
        fields = {
            "obs": torch.ones(2, size, 2),
            "next": {"obs": torch.ones(2, size).long()},
            "note": ["x", None],
        }
        typedtd.TensorDict(fields | ({"only": torch.ones(2)} if size == 3 else {}), [2]).save(name)
    assert run("infer", "a", "b", "--name", "Step", "-o", "made.py")[0] == 0
    assert run("validate", "made.py:Step", "a", "b")[0] == 0
    text = Path("made.py").read_text()
    assert 'obs: Annotated[Tensor, torch.float32, "obs_dim0 2"]' in text
    assert "note: NonTensor[str | None]" in text
    assert 'only: Annotated[Tensor, torch.float32, ""] | None = None' in text
    Path("c.jsonl").write_text(
        '{"Token ids": [1, 2], "p": [0.1, 1], "n": 1e-60}\n{"Token ids": [], "p": [], "n": 2}'
    )
    output = run("infer", "c.jsonl")[1]
    assert 'p: Annotated[Tensor, torch.float64, "~Token_ids_length"]' in output
    assert 'n: Annotated[Tensor, torch.float64, ""]' in output


def test_a_lost_migration_fails_the_check(run):
    write(V3)
    assert run("lock", "steps")[0] == run("check", "steps")[0] == 0
    published = json.loads((ROOT / "docs" / "snapshot.schema.json").read_text())
    jsonschema.validate(json.loads(Path("schemas/Step.json").read_text()), published)
    write(V3.replace("@migration(from_version=1)\n    def rounded", "def rounded"))
    status, output = run("check", "steps:Step")
    assert (status, "Inner's migration from version 1 was removed" in output) == (1, True)


def test_data_without_a_version_is_not_passed_off_as_migrated(run):
    write(V1)
    assert run("lock", "steps")[0] == 0
    write(V3)
    Path("a.csv").write_text("rew,inner.x,total\n1,2,3\n")
    assert "its earlier name 'rew'" in run("validate", "steps:Step", "a.csv")[1]
    Path("a.csv").write_text("rew,inner.x\n1,2\n")
    status, output = run("migrate", "a.csv", "b.csv", "--schema", "steps:Step")
    assert (status, "records no version" in output) == (2, True)
    assert run("convert", "a.csv", "a.safetensors", "--schema", "schemas/Step.json")[0] == 0
    assert run("migrate", "a.safetensors", "b.csv", "--schema", "steps:Step")[0] == 0
    assert classes().load("b.csv").reward.tolist() == [10]


def test_diff_with_data_lists_only_what_does_not_fit(run):
    write(V1 + "    tag: str = 'a'")
    Path("a.csv").write_text("Rew,inner.x,tag\n1,2,b\n")
    assert run("diff", "steps:Step", "a.csv") == (0, "ok: no differences\n")
    Path("a.csv").write_text('inner.x,more\n"[0.5, 1]",1\n')
    status, output = run("diff", "steps:Step", "a.csv")
    assert status == 1
    assert [line.partition(" (")[0] for line in output.splitlines()[1:]] == [
        "  error: rew: removed",
        "  error: more: added, and required",
        "  error: inner.x: shape '' became '2'",
    ]


def test_generate_reports_the_code_that_it_leaves_behind(run):
    write(
        "import pydantic\n"
        "class Model(pydantic.BaseModel):\n"
        "    n: int\n"
        "    @pydantic.field_validator('n')\n"
        "    def odd(cls, n): return n\n" + V3
    )
    assert "by hand: Model: the validator odd()" in run("generate", "steps:Model")[1]
    assert run("generate", "steps:Model", "-o", "made.py")[0] == 0
    with pytest.raises(NotImplementedError):
        runpy.run_path("made.py")["Model"](n=1, batch_size=[]).validate()
    assert "by hand: Inner: the migration from version 1" in run("generate", "steps:Step")[1]


def test_classes_that_hold_each_other_cannot_be_derived(run):
    write(
        "from dataclasses import dataclass\n"
        "@dataclass\nclass A:\n    x: X\n    b: 'B | None'\n"
        "@dataclass\nclass B:\n    x: X\n    a: A\n"
    )
    status, output = run("generate", "steps:A")
    assert (status, "A holds itself" in output) == (2, True)


def test_a_damaged_snapshot_or_setting_stops_the_command(run):
    Path("bad.json").write_text('{"typedtd_snapshot": 1}')
    assert run("diff", "bad.json", "bad.json")[0] == run("generate", "bad.json")[0] == 2
    Path("pyproject.toml").write_text("[tool]\ntypedtd = 3")
    assert "must be a table" in run("check")[1]
