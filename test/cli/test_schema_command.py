"""`typedtd schema`: the rows that we write are valid, and those that we refuse are not."""

import dataclasses
import datetime as dt
import json
import math
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
import torch
from annotated_types import Ge, Gt, Le, MultipleOf
from support import Inner, ids_of, mixed
from torch import Tensor

from typedtd import Finite, MetaData, NonTensor, OneHot, TypedTensorDict, field, fill


@dataclasses.dataclass
class Message:
    role: Literal["user", "model"]
    text: str


class Sample(TypedTensorDict):
    """One of everything."""

    pixel: Annotated[Tensor, torch.uint8, "2"]
    even: Annotated[Tensor, torch.int32, "", Gt(0), MultipleOf(2)]
    level: Annotated[Tensor, torch.float16, ""]
    share: Annotated[Tensor, torch.float16, "", Ge(0), Le(0.3)]
    cost: Annotated[Tensor, torch.float32, "", Le(0)]
    joints: Annotated[Tensor, torch.float32, "~steps 2", Finite, Le((1, 5))]
    choice: Annotated[Tensor, torch.int64, "3", OneHot]
    points: Annotated[Tensor, torch.float32, "... 2"]
    crowd: Annotated[Inner, "2"]
    chat: NonTensor[list[Message]]
    day: NonTensor[dt.date]
    blob: NonTensor[bytes]
    source: MetaData[str] = field(key="data-source")
    weight: Annotated[Tensor, torch.float32, ""] = fill(0.1)
    note: NonTensor[str] = field(default="none")
    done: Annotated[Tensor, torch.bool, ""] | None = None


ROW = {
    "pixel": [0, 255],
    "even": 2,
    "level": "NaN",
    "share": 0.3,
    "cost": "-Infinity",
    "joints": [[1, 5], [-3.4028235e38, 0.5]],
    "choice": [0, 1, 0],
    "points": [[[1, 2]]],
    "crowd": {"x": [[1, 2], [3, 4]]},
    "chat": [{"role": "user", "text": "hi"}],
    "day": "2020-02-29",
    "blob": "text",
    "data-source": "lab",
}


def described(run, target):
    status, output = run("schema", target)
    assert status == 0
    schema = json.loads(output, parse_constant=pytest.fail)
    assert jsonschema.validators.validator_for(schema) is jsonschema.Draft202012Validator
    jsonschema.Draft202012Validator.check_schema(schema)
    return schema


def verdicts(run, row):
    """Whether the JSON Schema takes a row, and whether `typedtd validate` does."""
    Path("a.jsonl").write_text(json.dumps(row))
    validator = jsonschema.Draft202012Validator(json.loads(run("schema", f"{__name__}:Sample")[1]))
    return validator.is_valid(row), run("validate", f"{__name__}:Sample", "a.jsonl")[0] == 0


@pytest.mark.parametrize(
    "change",
    [{}, {"done": None}, {"done": True, "weight": 2}, {"joints": []}, {"points": [1, 2]}],
    ids=str,
)
def test_a_row_that_loads_is_valid_and_so_is_what_we_write_of_it(run, change):
    assert verdicts(run, ROW | change) == (True, True)
    Sample.load("a.jsonl").save("b.jsonl")
    assert verdicts(run, json.loads(Path("b.jsonl").read_text())) == (True, True)


@pytest.mark.parametrize(
    "change",
    [
        {"pixel": [0, 256]},
        {"pixel": [-1, 0]},
        {"pixel": [0.5, 0]},
        {"pixel": [1]},
        {"pixel": 1},
        {"pixel": None},
        {"even": 0},
        {"even": 3},
        {"even": 2**31},
        {"even": "NaN"},
        {"level": 70000},
        {"level": "many"},
        {"share": 0.31},
        {"share": "NaN"},
        {"cost": "Infinity"},
        {"cost": -1e39},
        {"joints": [[2, 2]]},
        {"joints": [[0, "-Infinity"]]},
        {"joints": [[0, 0, 0]]},
        {"choice": [1, 1, 0]},
        {"choice": [0, 0, 0]},
        {"choice": [0, 1, 2]},
        {"points": [[1, 2, 3]]},
        {"points": 1},
        {"crowd": {"x": [[1, 2]]}},
        {"crowd": {}},
        {"chat": [{"role": "judge", "text": ""}]},
        {"chat": [{"role": "user", "text": "", "extra": 1}]},
        {"day": []},
        {"blob": {}},
        {"data-source": 3},
        {"note": None},
        {"done": "yes"},
        {"unknown": 1},
    ],
    ids=str,
)
def test_a_row_that_is_refused_is_not_valid(run, change):
    assert verdicts(run, ROW | change) == (False, False)


def test_keys_defaults_and_descriptions(run):
    schema = described(run, f"{__name__}:Sample")
    fields = schema["properties"]
    assert (schema["title"], schema["description"]) == ("Sample", "One of everything.")
    assert schema["required"] == list(ROW)
    assert (fields["weight"]["default"], fields["note"]["default"]) == (0.1, "none")
    assert fields["joints"]["description"] == "float32, shape [~steps 2]"
    assert fields["data-source"]["description"] == "str; the same in every row"


def test_every_kind_of_field_from_a_class_and_from_its_snapshot(run):
    record = mixed(ids_of(5))
    record.wide[0, 0] = torch.tensor([math.nan, math.inf, -math.inf])
    record.save("a.jsonl")
    assert run("lock", "support:Mixed", "--dir", "locked")[0] == 0
    schemas = [described(run, target) for target in ("support:Mixed", "locked/Mixed.json")]
    assert schemas[0]["properties"] == schemas[1]["properties"]
    for line in Path("a.jsonl").read_text().splitlines():
        jsonschema.validate(json.loads(line), schemas[1])


def test_a_class_that_is_not_there(run):
    assert run("schema", "support:Mixd")[0] == 2
