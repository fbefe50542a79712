"""Completion and signature help, from the syntax alone."""

import pytest
from editor import applied

from typedtd import TypedTensorDict
from typedtd._base.key_methods import KEY_METHODS
from typedtd._lsp.reading.library import methods

HEAD = """
import copy, dataclasses, typing
import torch
from torch.utils.data import DataLoader
import typedtd
import shop.schema
from shop import Step, schema as s
from shop.schema import *

R = typing.TypeVar("R")
def moved(record: R) -> R: ...
def load() -> "list[Step]": ...
def fresh():
    return Step.zeros([2])
def rollouts():
    yield fresh()

class Agent:
    def __init__(self, first: Step):
        self.last = first
        self.buffer = typedtd.rl.ReplayBuffer(Step, 10)
    @property
    def outcome(self):
        return self.last.next

def use(step: Step, agent: Agent, unknown, key: str):
"""
STEP, OUTCOME = ["obs", "values", "next"], ["reward", "done"]
ATTRIBUTES = ["obs", "values_", "next"]


def ask(editor, method, code):
    body = "".join(f"    {line}\n" for line in code.split("\n"))
    before, _, after = f"{HEAD}{body}\ndef later(): ...\n".rpartition("|")
    editor.edit("use.py", before + after)
    return editor.ask(method, "use.py", f"{before}|")


def labels(editor, code):
    return [
        item.label for item in sorted(ask(editor, "completion", code), key=lambda i: i.sort_text)
    ]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ('step["|', STEP),
        ("step['|']", STEP),
        ('step["o|bs"] = 1', STEP),
        ('step["next", "|', OUTCOME),
        ('step[("next", ("|', OUTCOME),
        ('step["next"]["|', OUTCOME),
        ('step.next["|', OUTCOME),
        ('step.select("obs", "|', STEP),
        ('step.select("obs", ("next", "|', OUTCOME),
        ('step.get(("next", "|', OUTCOME),
        ('step.get(key="|', STEP),
        ('step.get("next").pop("|', OUTCOME),
        ('step.split_keys(["obs", "|', STEP),
        ('step.split_keys(("next", "|', STEP),
        ('step.update(step, keys_to_update=[("next", "|', OUTCOME),
        ('step.shard(2, balance="|', STEP),
        ('step.update({"|', STEP),
        ('step.update({"|"})', STEP),
        ('step.update({"obs": 1, "next": {"done": 1, "|', OUTCOME),
        ('step.replace(next={"|', OUTCOME),
        ('Step.parse([{"|', STEP),
        ('step[0] = {"|', STEP),
        ('if "|" in step.keys(): pass', STEP),
        ("print(f\"{step['|']}\")", STEP),
        ('if step["|\n    pass', STEP),
        ('for row in step["|', STEP),
        ('print(\n    "(", step["|\n    2,\n)', STEP),
        ('print(\n    1, max(step["|\n)', STEP),
        ('broken = = 1\nstep["|\nalso broken', STEP),
        ("step.|", ATTRIBUTES),
        ("x = (step.next.re|", OUTCOME),
        ("Step(obs=1, |", ["values_=", "next="]),
        ("step.next.replace(|)", ["reward=", "done="]),
        ('step.get("obs", "|', []),
        ('step["obs", "|', []),
        ('step[key]["|', []),
        ('step.select("obs")["|', []),
        ('step.save("|', []),
        ('unknown["|', []),
        ('print("|', []),
        ('# step["|', []),
    ],
)
def test_places(reader, code, expected):
    assert labels(reader, code) == expected


@pytest.mark.parametrize(
    "code",
    [
        "x = Step(obs=1)",
        "x = s.Step.load('a')[1:, 0].to('cpu').halved() * 2",
        "x = shop.schema.Step.open('a')[unknown]",
        "x: Steps = unknown",
        "x: typing.Optional['Step'] = None",
        "x: Step\nfor x in unknown: pass",
        "x = typing.cast(Step, unknown)",
        "x = step.at[0].untyped",
        "x = step if unknown else Scored()",
        "x, _ = step.chunk(2)",
        "_, x = 1, step",
        "x = torch.cat([row[None] for row in step])",
        "x = typedtd.stack(load()[1:])",
        "x = Step.stack([step, step])",
        "x = moved(copy.deepcopy(fresh()))",
        "x = type(step)()",
        "x = agent.last",
        "x = typedtd.rl.Collector(unknown, agent, Step).collect(2)",
        "x = Other().to_padded_tensor(into=Step)",
        "x = agent.buffer.sample(2)",
        "x = next(iter(DataLoader(step, 2)))",
        "x = {'a': step}['a']",
        "x = 3\nx = step",
        "x = None\nif unknown:\n    x = step",
        "x = step\nwhile unknown:\n    y = x.clone()\n    x = y[0]\n    x += 1",
        "x = unknown\nassert isinstance(x, Step)",
        "with step.unlock_() as x: pass",
        "for _, (x, _) in enumerate(zip(step.minibatches(2), unknown)): pass",
        "for x in rollouts(): pass",
        "if (x := step[0]) is None: pass",
    ],
)
def test_what_is_followed(reader, code):
    assert labels(reader, f'{code}\nx["|') == STEP


@pytest.mark.parametrize(
    "code",
    [
        'step = step.to_dict()\nstep["|',
        'if unknown:\n    step = Other()\nstep["|',
        'for _ in unknown:\n    step["|"]\n    step = step.next',
        '[step["|"] for step in unknown]',
        'lambda step: step["|',
        'try: pass\nexcept OSError as step:\n    step["|',
        'def swap():\n    nonlocal step\n    step = {}\nswap()\nstep["|',
        'x = y = x\nx["|',
    ],
)
def test_a_variable_that_may_be_something_else(reader, code):
    assert labels(reader, code) == []


def test_inherited_fields_come_first_and_properties_are_followed(reader):
    assert labels(reader, 'Scored().halved()["|') == [*STEP, "score"]
    assert labels(reader, 'agent.outcome["|') == OUTCOME


def test_an_item_replaces_the_word_and_shows_its_annotation(reader):
    [item, *_] = ask(reader, "completion", 'print("😀\f", step["ob|x"])')
    assert '"😀\f", step["obs"])' in applied(reader.texts["use.py"], [item.text_edit])
    assert item.detail == "Annotated[Tensor, '4']"


def test_unsaved_edits_of_another_file_count(reader):
    name = "src/shop/schema.py"
    reader.open(name)
    reader.edit(name, reader.texts[name].replace("    done:", "    half typed\n    over:"))
    assert labels(reader, 'step.next["|') == ["reward", "over"]
    reader.close(name)


def test_a_signature_lists_fields_first(reader):
    found = ask(reader, "signatureHelp", "Step(obs=1, next=|")
    assert found.signatures[0].label == (
        "Step(*, obs: Annotated[Tensor, '4'], values_: Tensor, next: Outcome | None = ..., "
        "batch_size=None, device=None, names=None)"
    )
    assert found.active_parameter == 2
    assert ask(reader, "signatureHelp", "Step(obs=1, |)").active_parameter == 1
    assert ask(reader, "signatureHelp", "Step(obs=print(|") is None


def test_the_methods_that_are_read_from_the_source_are_the_real_ones():
    assert set(methods()) == {name for name in dir(TypedTensorDict) if name[0] != "_"}
    for name in [name for name in KEY_METHODS if name[0] != "_"]:
        assert methods()[name].takes_fields or any(methods()[name].parameters.values()), name
