"""The mistakes in cases/ are found on their lines, and the correct functions pass."""

import ast

import pytest
from support import ROOT

from typedtd._dryrun import Job, dry_run, marked_functions

CASES = ROOT / "test" / "dryrun" / "cases"
STYLES = ["rl", "language", "vision"]
NEEDS_AN_EXAMPLE = {"normalized_score"}  # it looks a made-up name up in a table


def outcomes_of(path):
    source = path.read_text()
    outcomes = dry_run(Job(path, source, CASES, seconds=60)).outcomes
    assert len(outcomes) == len(marked_functions(ast.parse(source))) >= 20
    return source, outcomes


@pytest.mark.parametrize("style", STYLES)
def test_mistakes(style):
    source, outcomes = outcomes_of(CASES / f"{style}_mistakes.py")
    marks = [at for at, line in enumerate(source.splitlines(), 1) if line.endswith("# mistake")]
    assert [(each.status, each.line) for each in outcomes] == [("error", at) for at in marks]


@pytest.mark.parametrize("style", STYLES)
def test_correct_functions(style):
    for outcome in outcomes_of(CASES / f"{style}_correct.py")[1]:
        expected = "skipped" if outcome.function in NEEDS_AN_EXAMPLE else "passed"
        assert outcome.status == expected, outcome


@pytest.mark.parametrize("path", sorted((ROOT / "docs" / "examples").glob("*.py")), ids=str)
def test_every_function_of_the_examples_that_takes_a_record(path):
    source = path.read_text()
    nodes = list(ast.walk(ast.parse(source)))
    records = {"TypedTensorDict"}
    for node in nodes:
        if isinstance(node, ast.ClassDef) and records & set(map(ast.unparse, node.bases)):
            records.add(node.name)
    taking = [
        node.name
        for node in nodes
        if isinstance(node, ast.FunctionDef)
        and records & {getattr(part, "id", "") for part in ast.walk(node.args)}
    ]
    outcomes = dry_run(Job(path, source, ROOT, seconds=60)).outcomes
    assert {o.function.rpartition(".")[2]: o.status for o in outcomes} == dict.fromkeys(
        taking, "passed"
    )
