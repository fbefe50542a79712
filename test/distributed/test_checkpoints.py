"""Records in `torch.distributed.checkpoint`: in one process, and on two real gloo ranks."""

import enum
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from needs import since_torch
from ranks import Ranks, on_ranks
from support import Inner, assert_rows, ids_of, mixed, plain, refused

from typedtd import (
    Checkpointed,
    FileFormatError,
    MetaData,
    TensorDict,
    TensorDictParams,
    lazy_stack,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected")

GOLDEN = Path(__file__).parent / "golden"
SAVED = ids_of(3, start=5)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    yield (ranks := Ranks(2, tmp_path_factory.mktemp("ranks")))
    ranks.stop()


def blank():
    return mixed(ids_of(3, start=40)).replace(tag="blank")


class App:
    def __init__(self, record):
        self.record, self.step = record, 0

    def state_dict(self):
        return {"record": self.record, "step": self.step}

    def load_state_dict(self, state):
        self.record, self.step = state["record"], state["step"]


def test_every_kind_of_field_on_every_storage(build, tmp_path):
    dcp.save({"batch": build(SAVED)}, checkpoint_id=tmp_path)
    state = {"batch": (own := build(ids_of(3, start=21)))}
    dcp.load(state, checkpoint_id=tmp_path)
    assert state["batch"] is own
    assert_rows(own, SAVED)


def saved_later(state, checkpoint_id):
    future = dcp.async_save(state, checkpoint_id=checkpoint_id)
    state["top"].zero_()
    state["top"].note = ["changed"] * 3
    future.result()


@pytest.mark.parametrize("save", [dcp.save, saved_later])
def test_records_anywhere_in_a_state_dict(save, tmp_path):
    def state_of(make, step):
        (app := App(make())).step = step
        nest = {
            "deep": {"batch": make(), "step": step},
            "list": [make(), step],
            "pair": (make(), 1),
        }
        return {"top": make(), "app": app, "nest": nest, "step": step, "old": Checkpointed(make())}

    save(state_of(lambda: mixed(SAVED), 7), checkpoint_id=tmp_path)
    state = state_of(blank, 0)
    nest, app = state["nest"], state["app"]
    records = [
        state["top"],
        app.record,
        nest["deep"]["batch"],
        nest["list"][0],
        state["old"].record,
    ]
    dcp.load(state, checkpoint_id=tmp_path)
    for record in (*records, nest["pair"][0]):
        assert_rows(record, SAVED)
    assert state["step"] == app.step == nest["deep"]["step"] == nest["list"][1] == 7
    assert nest["deep"]["batch"] is records[2] and app.record is records[1]


@pytest.mark.parametrize("later", [False, True])
def test_a_record_as_the_state_dict(later, tmp_path):
    if later:
        dcp.async_save(mixed(SAVED), checkpoint_id=tmp_path).result()
    else:
        dcp.save(mixed(SAVED), checkpoint_id=tmp_path)
    dcp.load(own := blank(), checkpoint_id=tmp_path)
    assert_rows(own, SAVED)


@pytest.mark.parametrize("as_dict", [False, True])
def test_nothing_is_cast(as_dict, tmp_path):
    saved = plain(a=torch.tensor([1.5]), b=torch.ones(1))
    dcp.save({"first": saved, "k": saved.to_dict() if as_dict else saved}, checkpoint_id=tmp_path)
    for a, phrase in ((torch.zeros(1).long(), "int64 [1]"), (torch.zeros(1, 2), "float32 [1, 2]")):
        first, own = saved.clone().zero_(), plain(a=a, b=torch.zeros(1))
        with refused(f"a: expected {phrase} here, found float32 [1] in the", unchanged=own):
            dcp.load({"first": first, "k": own}, checkpoint_id=tmp_path)
        assert not first["b"].any()


def test_keys_and_schemas_are_checked(tmp_path):
    dcp.save({"k": Inner.zeros([2])}, checkpoint_id=tmp_path)
    for own, phrase in [
        (plain(x=torch.ones(2, 2), y=torch.ones(2)), "y: expected float32 [2] here"),
        (plain(y=torch.ones(2)), "x: expected nothing here"),
        (TensorDict(x=torch.ones(2, 2)), "batch size [2] in the checkpoint"),
    ]:
        with refused(phrase, unchanged=own):
            dcp.load({"k": own}, checkpoint_id=tmp_path)
    with refused("Missing key", "other.x", error=dcp.CheckpointException):
        dcp.load({"other": Inner.zeros([2])}, checkpoint_id=tmp_path)
    own = Inner(x=torch.ones(2, 2))
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load({"other": own}, checkpoint_id=tmp_path, planner=partial)
    assert own.x.all()


def test_dicts_and_records_read_each_others_checkpoints(tmp_path):
    def entries(value):
        return {"a": torch.full([2], value), "n": {"b": torch.full([2], value)}, "tag": str(value)}

    def record(value):
        return TensorDict(entries(value) | {"tag": MetaData(str(value))}, [2])

    dcp.save({"dict": entries(1), "record": record(2)}, checkpoint_id=tmp_path)
    own, theirs = record(0), entries(0)
    del theirs["tag"]
    dcp.load({"dict": own, "record": theirs}, checkpoint_id=tmp_path)
    assert (own["n", "b"].tolist(), own["tag"], theirs["n"]["b"].tolist()) == ([1, 1], "1", [2, 2])


class Color(enum.Enum):
    RED, BLUE = 1, 2


def test_unusual_records(tmp_path):
    def state_of(value, color):
        return {
            "uneven": lazy_stack([plain(a=torch.full([n], value)) for n in (1, 2)]),
            "ragged": TensorDict({"a": [torch.full([n], value) for n in (1, 2)]}, [2, -1]),
            "params": TensorDictParams(TensorDict(w=torch.full([2], value))),
            "locked": TensorDict(a=value, m=MetaData("same")).lock_(),
            "objects": TensorDict(color=MetaData[Color](color)),
            "empty": TensorDict(),
        }

    dcp.save(state_of(1.0, Color.BLUE), checkpoint_id=tmp_path)
    dcp.load(state := state_of(0.0, Color.RED), checkpoint_id=tmp_path)
    assert state["uneven"][1]["a"].all() and state["ragged"][1]["a"].all()
    assert state["params"]["w"].all() and state["params"]["w"].is_leaf and state["locked"]["a"]
    assert state["objects"]["color"] is Color.BLUE


def test_staging_buffers_can_be_kept(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path)
    writer.stage = dcp.staging.BlockingAsyncStager().stage
    for start in (1, 5):
        dcp.async_save({"k": mixed(ids_of(3, start=start))}, storage_writer=writer).result()
    dcp.load({"k": (own := blank())}, checkpoint_id=tmp_path)
    assert_rows(own, SAVED)


@pytest.mark.parametrize("text", [b"ABCDEFGH", b"a label"])
def test_damage_is_noticed(text, tmp_path):
    def record():
        return TensorDict({"a": torch.tensor([list(b"ABCDEFGH")]).byte(), "s": ["a label"]}, [1])

    dcp.save({"k": record()}, checkpoint_id=tmp_path)
    [file] = tmp_path.glob("*.distcp")
    file.write_bytes(file.read_bytes().replace(text, text.swapcase()))
    with refused("'k' in the checkpoint is damaged", error=FileFormatError, unchanged=record()):
        dcp.load({"k": record()}, checkpoint_id=tmp_path)


def test_checkpoints_that_torch_wrote_unaided():
    bare, ragged = blank().exclude("tokens", "turned"), mixed(ids_of(1, 2, start=9))
    wrapped, *others = [blank() for _ in range(5)]
    nested = {"bare": others[0], "wrapped": Checkpointed(others[1]), "list": [others[2], 0]}
    state = {"bare": bare, "wrapped": Checkpointed(wrapped), "nested": nested | {"step": 0}}
    state["bare ragged"] = ragged.select("id", "tokens")
    dcp.load(state, checkpoint_id=GOLDEN / "checkpoint-0")
    dcp.load({"wrapped": others[3]}, checkpoint_id=GOLDEN / "checkpoint-0")
    for record in (wrapped, *others):
        assert_rows(record, SAVED)
    assert bare["id"].tolist() == SAVED.tolist() and bare["inner", "x"][0].tolist() == [5, -5]
    assert state["bare ragged"][0, 1]["tokens"].tolist() == [60, 61]
    assert (bare["tag"], state["nested"]["step"], state["nested"]["list"][1]) == ("blank", 3, 7)


def test_the_golden_checkpoint():
    dcp.load({"batch": (own := blank())}, checkpoint_id=GOLDEN / "checkpoint-1")
    assert_rows(own, SAVED)


def test_checkpointed_by_itself():
    Checkpointed(own := blank()).load_state_dict(Checkpointed(mixed(SAVED)).state_dict())
    assert_rows(own, SAVED)


@pytest.mark.parametrize("later", [False, True])
@on_ranks
def test_shared_and_own_records(rank, later, tmp_path):
    shared = mixed(SAVED).to_tensordict()
    shared = shared.select(*sorted(shared.keys(), reverse=bool(rank)))
    state = {"shared": shared, "own": {str(rank): mixed(SAVED + rank)}}
    if later:
        dcp.async_save(state, checkpoint_id=tmp_path).result()
    else:
        dcp.save(state, checkpoint_id=tmp_path)
    dcp.load(state := {"shared": blank(), "own": {str(1 - rank): blank()}}, checkpoint_id=tmp_path)
    assert_rows(state["shared"], SAVED)
    assert_rows(state["own"][str(1 - rank)], SAVED + 1 - rank)


@pytest.mark.parametrize("key", ["id", "note", "tag"])
@on_ranks
def test_ranks_that_differ_under_one_key(rank, key, tmp_path):
    dcp.save({"k": mixed(SAVED)}, checkpoint_id=tmp_path)
    own = mixed(SAVED).replace(**{key: blank()[key]} if rank else {})
    with refused("ranks 0 and 1 have different records under 'k'", error=dcp.CheckpointException):
        dcp.save({"k": own}, checkpoint_id=tmp_path)
    dcp.load({"k": (own := blank())}, checkpoint_id=tmp_path)
    assert_rows(own, SAVED)


@since_torch("2.9", "a checkpoint without collectives")
@on_ranks
def test_one_ranks_refusal_leaves_none_waiting(rank, tmp_path):
    dcp.save({"k": plain(a=torch.ones(2))}, checkpoint_id=tmp_path, use_collectives=False)
    dist.barrier()
    own = plain(a=torch.zeros(2 + rank))
    if rank:
        with refused("a: expected float32 [3]", unchanged=own):
            dcp.load({"k": own}, checkpoint_id=tmp_path)
    else:
        dcp.load({"k": own}, checkpoint_id=tmp_path)
        assert own["a"].all()


@on_ranks
def test_sharded_fields(rank, tmp_path):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    def record(whole):
        return TensorDict(w=distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)]))

    dcp.save({"k": record(torch.arange(5.0))}, checkpoint_id=tmp_path)
    for own in (record(torch.zeros(5)), TensorDict(w=torch.zeros(5))):
        dcp.load({"k": own}, checkpoint_id=tmp_path)
        assert getattr(own["w"], "full_tensor", own["w"].clone)().tolist() == [0, 1, 2, 3, 4]
