"""Records in pydantic models, in FastAPI, and in users' tests."""

import jsonschema
import pydantic
import pytest
import torch
from fastapi import FastAPI
from fastapi.testclient import TestClient
from hypothesis import find, given
from hypothesis import strategies as st
from support import Mixed, ids_of, mixed, refused

from schemas.rl import EnvInfo, Step
from schemas.tokens import TokenBatch
from typedtd.testing import assert_close, records


class Request(pydantic.BaseModel):
    steps: Step
    others: list[Mixed] = []


def request(*batch):
    dims = {"features": 2, "next": {"features": 2}}
    steps = Step.rand(batch, dims=dims, env=EnvInfo("e", 100), logp=torch.full(batch, torch.nan))
    return Request(
        steps=steps, others=[mixed(ids_of(*batch, start=1), names=list("abc")[: len(batch)])]
    )


@pytest.mark.parametrize("batch", [(), (3,), (2, 1), (2, 2, 2)])
def test_json_round_trip_and_schema(batch):
    sent = request(*batch)
    received = Request.model_validate_json(sent.model_dump_json())
    assert_close(received.steps, sent.steps, rtol=0, atol=0, equal_nan=True)
    assert_close(received.others[0], sent.others[0])
    assert received.others[0].names == sent.others[0].names
    for mode in ("validation", "serialization"):
        jsonschema.validate(sent.model_dump(mode="json"), Request.model_json_schema(mode=mode))
    wrong = sent.model_dump(mode="json")
    wrong["steps"]["action"] = "left"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(wrong, Request.model_json_schema())


@pytest.mark.parametrize("wrong", [{"names": 3}, {"batch_size": "x"}, {1: 2}])
def test_a_malformed_body_is_pydantics_error(wrong):
    with pytest.raises(pydantic.ValidationError):
        Request(steps=request(2).model_dump(mode="json")["steps"] | wrong)


def test_as_a_fastapi_body():
    app = FastAPI()

    @app.post("/first")
    def first(body: Request) -> Request:
        return Request(steps=body.steps[:1])

    client, body = TestClient(app), request(3).model_dump(mode="json")
    assert client.post("/first", json=body).json()["steps"]["batch_size"] == [1]
    body["steps"]["action"][1] = -1
    answer = client.post("/first", json=body)
    assert answer.status_code == 422
    assert (
        "action: expected values >= 0, found -1 in 1 row (1)" in answer.json()["detail"][0]["msg"]
    )
    assert "EnvInfo" in client.get("/openapi.json").json()["components"]["schemas"]


def test_assert_close_lists_paths():
    record = mixed(ids_of(3))
    other = record.clone().to_tensordict().exclude("wide").update(tag="x", note=list("abc"))
    other["inner", "x"][1, 1] += 1e-3
    other["tokens"] = mixed(ids_of(3) + 1).tokens
    with refused(
        "5 differences",
        "wide: missing",
        "inner.x: ",
        "index (1, 1)",
        "tag: ",
        "note: ",
        "other lengths",
        error=AssertionError,
    ):
        assert_close(other, record)
    assert_close(other.select("inner"), record.select("inner"), atol=0.01, rtol=0)
    with refused("batch size [3]", error=AssertionError):
        assert_close(record[1:], record)


@given(records(Mixed) | records(TokenBatch) | records(Step, env=st.just(EnvInfo("e", 101))))
def test_drawn_records_are_valid(record):
    assert record.validate() is record


def test_the_strategy_varies_what_the_schema_leaves_open():
    drawn = records(TokenBatch, [3])
    find(drawn, lambda r: r.logprobs is not None and r.logprobs.dtype is torch.float64)
    find(drawn, lambda r: len({len(row) for row in r.ids.unbind()}) == 3)
    assert find(records(Mixed, [], dims={"members": 7}), lambda r: True).crowd.batch_size == (7,)
