"""Renaming a field. In the cases, `@` stands for each place that must change."""

import re
import runpy

import pytest
from editor import applied, covered, write
from pygls.exceptions import JsonRpcException

SCHEMA = "src/shop/schema.py"
USES = """\
import dataclasses
from shop.schema import Other, Scored, Step

class Wider(Scored):
    @: int
    def size(self):
        return self.@, self['@'], type(self)(@=1)

class Rollout(Other):
    first: Step

def use(step: Step, other: Other, rollout: Rollout, obs):
    print("😀", step.@, step["@"], other.obs, other["obs"], rollout.obs)  # obs
    step.@ = Step(@=obs).replace(@=obs).update(@=obs).get('''@''')
    step.update({"@": obs}, keys_to_update=["@"]).select("@", "next")
    Step.zeros([2], @=obs), Step(**{"@": obs}), Step.from_dict(dict(@=obs))
    rollout["first", "@"], rollout.first[0].@, Rollout(obs=obs, first={"@": obs})
    dataclasses.replace(step, @=obs), getattr(step, "@"), "@" in step
    use(step, other, rollout, obs=f"{step.@} {step['@']!r} obs")
    del (step
        .clone()
        .@)
    step = other
    return step.obs
"""


def rename(editor, name, place, new):
    """The files that would change, with their new text."""
    editor.messages.clear()
    changes = editor.ask("rename", name, place, new_name=new).changes
    names = {editor.uri(p): str(p.relative_to(editor.folder)) for p in editor.folder.rglob("*.py")}
    texts = {
        n: editor.texts.get(n) or (editor.folder / n).read_bytes().decode() for n in names.values()
    }
    return {names[uri]: applied(texts[names[uri]], edits) for uri, edits in changes.items()}


@pytest.mark.parametrize("place", ["step.o|bs, ", 'step["|obs"]', "Step(obs|=", "    |obs: int"])
def test_every_use_changes_and_nothing_else(reader, place):
    reader.edit("use.py", USES.replace("@", "obs"))
    assert covered(reader.texts["use.py"], reader.ask("prepareRename", "use.py", place)) == "obs"
    schema = (reader.folder / SCHEMA).read_text().replace("obs: Annotated", "seen: Annotated")
    changed = rename(reader, "use.py", place, "seen")
    assert changed == {"use.py": USES.replace("@", "seen"), SCHEMA: schema}
    assert reader.messages == []


def test_files_that_are_not_open(reader):
    code = "from .. import Step\r\n\r\ndef f(s: Step):\r\n    return 'é', s.next['@']\r\n"
    installed = "from shop import Step\nStep().next.done\n"
    files = {"src/shop/deep/code.py": code.replace("@", "done"), "env/pyvenv.cfg": ""}
    write(reader.folder, files | {"env/lib.py": installed, ".hidden/a.py": installed})
    reader.edit("use.py", installed)
    changed = rename(reader, "use.py", ".d|one", "over")
    assert changed.keys() == {"use.py", SCHEMA, "src/shop/deep/code.py"}
    assert changed["src/shop/deep/code.py"] == code.replace("@", "over")


def test_a_stored_key_and_its_attribute_are_renamed_apart(reader):
    code = "from shop import Step\ns = Step({0}=1)\ns.{0}, s['{1}'], s.values()\n"
    reader.edit("use.py", code.format("values_", "values"))
    changed = rename(reader, "use.py", "s.values_|", "gains")
    assert changed["use.py"] == code.format("gains", "values")
    assert 'gains: Tensor = field(key="values", ' in changed[SCHEMA]
    changed = rename(reader, "use.py", "'val|ues'", "all gains")
    assert changed["use.py"] == code.format("values_", "all gains")
    assert 'values_: Tensor = field(key="all gains", ' in changed[SCHEMA]


def test_what_is_in_doubt_is_left_and_listed(reader):
    code = """\
from shop.schema import Step
def f(step: Step, unknown):
    step.next.reward
    unknown["reward"]
    unknown.reward
    Module(in_keys=["reward"])
    step.next["rew" "ard"]
    step.next.to_dict()["reward"]
    print("the reward")
"""
    write(reader.folder, {"old.py": "print 'reward'\n"})
    reader.edit("use.py", code)
    changed = rename(reader, "use.py", "next.reward|", "gain")
    (reader.folder / "old.py").unlink()
    assert changed["use.py"] == code.replace("next.reward", "next.gain")
    [message] = reader.messages
    assert re.findall(r"\w+\.py:\d+", message) == [
        "old.py:1",
        *[f"use.py:{n}" for n in range(4, 9)],
    ]


def test_what_may_be_another_class_is_left_and_listed(reader):
    code = """\
from shop.schema import Other, Step
NAMES = ("other",)
class Pair(Step):
    other: Other
def f(pair: Pair, table: dict[str, Step], other: Other, name, at: int):
    pair[name].obs
    [pair[each].obs for each in NAMES]
    table.get("a", other).obs
    next(iter(table.values()), other).obs
    pair.get("other", pair).obs
    pair[at].@, table.get("a", None).@, next(iter(pair)).@
"""
    reader.edit("use.py", code.replace("@", "obs"))
    assert rename(reader, "use.py", "[at].o|bs", "seen")["use.py"] == code.replace("@", "seen")
    assert re.findall(r"use\.py:(\d+)", reader.messages[0]) == ["6", "7", "8", "9", "10"]


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        ("mean", "is reserved"),
        ("batch_size", "is reserved"),
        ("_hidden", "is reserved"),
        ("class", "must be an identifier"),
        ("a b", "must be an identifier"),
        ("next", "already uses"),
        ("worth", "already uses"),
        ("halved", "already uses"),
        ("score", "Scored already uses"),
        ("inplace", "cannot be a keyword at use.py:2"),
    ],
)
def test_names_that_are_refused(reader, new, reason):
    reader.edit("use.py", "from shop import Step\nStep().update(obs=1)\n")
    with pytest.raises(JsonRpcException, match=reason):
        reader.ask("rename", "use.py", "o|bs", new_name=new)


def test_a_declaration_in_a_broken_file_is_refused(reader):
    reader.edit("use.py", "import typedtd\nclass A(typedtd.TensorClass):\n    x: int\n1 +\n")
    with pytest.raises(JsonRpcException, match="has a syntax error"):
        reader.ask("rename", "use.py", "|x: int", new_name="y")


@pytest.mark.parametrize("place", ["St|ep()", ".cl|one", "'o|bs'", ".lim|it"])
def test_what_is_no_field_is_left_to_other_servers(reader, place):
    reader.edit("use.py", "from shop import Step\nStep().clone(), 'obs', Step.limit\n")
    assert reader.ask("prepareRename", "use.py", place) is None


def test_a_renamed_program_still_runs(reader, tmp_path):
    code = """\
import torch, typedtd
class A(typedtd.TypedTensorDict):
    x: torch.Tensor
class B(typedtd.TypedTensorDict):
    x: torch.Tensor
class Both(A, B):
    pass
both = Both(x=torch.ones(2), batch_size=2)
total = sum(row["x"] for row in both) + B(x=both.x, batch_size=2).x.sum()
"""
    reader.edit("use.py", code)
    write(tmp_path, rename(reader, "use.py", "both.x|", "y"))
    result = runpy.run_path(str(tmp_path / "use.py"))
    assert (result["total"], list(result["both"].keys())) == (4, ["y"])
