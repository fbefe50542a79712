"""Ray Data and `--ray`, on one local instance. One file, so that one process runs them all."""

import dataclasses
import datetime as dt
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from annotated_types import Ge
from buckets import KEY, SECRET
from support import ROOT
from torch import Tensor

import typedtd
from typedtd import NonTensor, TensorDict, TypedTensorDict, Unbatched, ValidationError
from typedtd._cli import main

if importlib.util.find_spec("ray") or os.environ.get("TYPEDTD_ALL_CLIENTS"):
    import ray.data
    from ray import cloudpickle

    from typedtd.ray import from_record, iter_batches, local_instance, map_batches, read, write

    # Workers cannot import this file, so its classes travel as those of a notebook do.
    cloudpickle.register_pickle_by_value(sys.modules[__name__])

pytestmark = pytest.mark.usefixtures("ray_instance")


@dataclasses.dataclass
class Turn:
    role: str
    text: str


class Scores(TypedTensorDict):
    reward: Annotated[Tensor, torch.float32, ""]


class Rollout(TypedTensorDict):
    id: Annotated[Tensor, torch.int64, ""]
    tokens: Annotated[Tensor, torch.int32, "~length"]
    logits: Annotated[Tensor, torch.bfloat16, "2 3"]
    image: Annotated[Tensor, torch.uint8, "3 ~h ~w"]
    scale: Annotated[Tensor, Unbatched, "2"]
    scores: Scores
    stage: NonTensor[Literal["train", "test"]]
    turns: NonTensor[list[Turn]]
    when: NonTensor[dt.datetime | None]
    info: NonTensor[dict[str, Any]]
    anything: NonTensor[Any]
    model: str
    settings: dict[str, Any]
    weight: Annotated[Tensor, torch.float64, ""] | None = None
    unset: Annotated[Tensor, torch.float64, ""] | None = None


def rollouts(ids):
    """Rows whose values would get another Arrow type in each block of four."""
    rows = [
        {
            "id": n,
            "tokens": torch.arange(n % 5, dtype=torch.int32),
            "logits": torch.full((2, 3), n / 7, dtype=torch.bfloat16),
            "image": torch.full((3, 1 + n % 2, 1 + n % 3), n, dtype=torch.uint8),
            "scale": torch.tensor([1.0, 2.0]),
            "scores": {"reward": n / 2},
            "stage": "train" if n % 2 else "test",
            "turns": [Turn("user", f"é{n}")] * (n // 4),
            "when": dt.datetime(2024, 1, n) if n > 3 else None,
            "info": [{"a": 1}, {"a": 1.5, "b": None}, {}][n // 4],
            "anything": ["text", 2**53 + 1, 0.5][n // 4],
            "model": "small",
            "settings": {"top_k": 5, "stop": ("a", 1)},
            "weight": n / 3,
        }
        for n in ids
    ]
    return Rollout.parse(rows)


def spelled(record):
    """Each row with its dtypes and the classes of its values, which `==` would overlook."""
    torch.set_printoptions(precision=10)
    try:
        rows = [sorted(row.flatten_keys().items()) for row in record.unbind(0)]
        return [repr([(k, v, getattr(v, "dtype", None)) for k, v in row]) for row in rows]
    finally:
        torch.set_printoptions(profile="default")


def collected(dataset, cls):
    return typedtd.cat(list(iter_batches(dataset, cls, batch_size=5)))


@pytest.fixture(autouse=True)
def small_parts(monkeypatch, tmp_path):
    """Each shard, row group and window of eight rows is a part."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("typedtd._io.parts.PART_BYTES", 1)
    monkeypatch.setattr("typedtd._io.formats.arrow.CHUNK_BYTES", 300)
    monkeypatch.setattr("typedtd._io.formats.recordfile.reader._WINDOW_ROWS", 8)


def commit(path, *parts):
    with type(parts[0]).writer(path) as writer:
        for part in parts:
            writer.append(part)
            writer.commit()


def shards_in(path):
    return sorted(Path(path).rglob("*.safetensors"))


@pytest.fixture
def logged():
    commit("logged", *[rollouts(range(start, start + 4)) for start in (0, 4, 8)])
    return "logged"


# Ray Data


def test_every_kind_of_field_comes_through_rays_own_operations(logged):
    rows = read(logged, Rollout).filter(lambda row: row["stage"] == "train" or row["id"] < 6)
    rows = rows.random_shuffle(seed=0).repartition(2).sort("scores.reward", descending=True)
    assert write(rows, "sorted", Rollout) == 1
    assert spelled(Rollout.load("sorted")) == spelled(rollouts([11, 9, 7, 5, 4, 3, 2, 1, 0]))


def test_a_dataset_is_read_in_order_at_one_version(logged):
    newest, first = read(logged), read(logged, version=1, keys=["id", ("scores", "reward")])
    commit(logged, rollouts([0]))
    assert newest.count() == 12
    assert spelled(collected(newest, Rollout)) == spelled(rollouts(range(12)))
    assert first.take_all() == [{"id": n, "scores.reward": n / 2} for n in range(4)]


@pytest.mark.parametrize("name", ["a.safetensors", "a.parquet", "*.jsonl"])
def test_files_are_read(name):
    rows = Scores(reward=torch.arange(20.0))
    for path, part in [("1.jsonl", rows[:7]), ("2.jsonl", rows[7:]), ("a.safetensors", rows)]:
        part.save(path)
    pq.write_table(rows.to_arrow().append_column("text", [["x" * 50] * 20]), "a.parquet", 4)
    assert collected(read(name, Scores, keys=["reward"]), Scores).reward.tolist() == [*range(20)]


def test_what_cannot_be_read_is_refused_at_once(logged):
    Scores(reward=torch.zeros(2, 3)).save("grid.safetensors")
    with pytest.raises(ValidationError, match="flatten=True"):
        read("grid.safetensors")
    assert read("grid.safetensors", flatten=True).count() == 6
    with pytest.raises(ValueError, match="not a dataset"):
        read("grid.safetensors", version=1)
    with pytest.raises(KeyError, match="Did you mean 'tokens'"):
        read(logged, keys=["token"])
    with pytest.raises(TypeError, match="must be a record class"):
        read(logged, "Rollout")


def test_a_file_that_is_replaced_is_not_mixed_with_the_old_one():
    Scores(reward=torch.zeros(20)).save("a.safetensors")
    rows = read("a.safetensors")
    Scores(reward=torch.ones(20)).save("a.safetensors")
    with pytest.raises(typedtd.FileFormatError, match="changed while it was being read"):
        rows.materialize()


def test_functions_and_actors_take_and_give_records(logged):
    def count(batch: Rollout, times) -> Iterator[Scores]:
        for row in batch.split(1):
            yield Scores(reward=row.tokens.offsets().diff().float() * times)

    class Shift:
        def __init__(self, by):
            self.by = by

        def __call__(self, batch: Scores) -> Scores:
            assert type(batch) is Scores
            batch.reward += self.by
            return batch

    rows = map_batches(read(logged, Rollout), count, batch_size=3, fn_kwargs={"times": 2})
    pool = ray.data.ActorPoolStrategy(size=1)
    rows = map_batches(rows, Shift, compute=pool, fn_constructor_args=[0.5], num_cpus=0)
    assert "MapBatches(count)" in repr(rows._logical_plan.dag.dag_str)
    assert collected(rows, Scores).reward.tolist() == [n % 5 * 2 + 0.5 for n in range(12)]


def test_faults_reach_the_user():
    rows = from_record(TensorDict(reward=torch.tensor([[0.5]]), batch_size=[1]))
    for options in [{"takes": Scores}, {"returns": Scores}]:
        with pytest.raises(ValidationError) as caught:
            map_batches(rows, lambda batch: batch, **options).materialize()
        assert [fault.path for fault in caught.value.errors] == [("reward",)]
    with pytest.raises(ValidationError, match=r"^1 problem\n  expected a TensorDict from the f"):
        list(iter_batches(map_batches(rows, lambda batch: None)))


def test_a_failed_job_adds_nothing(logged):
    def spoil(batch: Rollout) -> TensorDict:
        return batch.exclude("tokens") if batch.id[0] == 8 else batch

    before = shards_in(logged)
    with pytest.raises(ValidationError, match="tokens: expected"):
        write(map_batches(read(logged), spoil), logged, Rollout, concurrency=1)
    assert (Rollout.open(logged).version, shards_in(logged)) == (3, before)


def test_a_task_that_runs_again_adds_its_rows_once(tmp_path, monkeypatch):
    from typedtd.ray._writing import TypedtdDatasink

    class Unlucky(TypedtdDatasink):
        def write(self, blocks, ctx):
            shards = super().write(blocks, ctx)
            if not (tmp_path / "failed").exists():
                (tmp_path / "failed").touch()
                raise ConnectionError
            return shards

    monkeypatch.setattr("typedtd.ray._writing.TypedtdDatasink", Unlucky)
    rows = from_record(Scores(reward=torch.arange(4.0)))
    write(rows, "out", Scores, ray_remote_args={"retry_exceptions": [ConnectionError]})
    assert (tmp_path / "failed").exists()
    assert (Scores.load("out").reward.tolist(), len(shards_in("out"))) == ([0, 1, 2, 3], 1)


def test_workers_get_credentials_and_nothing_shows_them(bucket, s3, capfd):
    options = {"key": KEY, "secret": SECRET, "endpoint_url": s3.endpoint}
    write(from_record(rollouts(range(4))), bucket, Rollout, storage_options=options)
    rows = read(bucket, Rollout, storage_options=options)
    assert spelled(collected(rows, Rollout)) == spelled(rollouts(range(4)))
    assert SECRET.encode() not in cloudpickle.dumps(rows._logical_plan)
    s3.fail(403, "GET", ".safetensors", times=100)
    with pytest.raises(PermissionError) as caught:
        rows.materialize()
    rows.explain()
    assert SECRET not in f"{rows!r}{caught.value}{capfd.readouterr()}"


def test_the_instance_keeps_to_loopback():
    [node] = ray.nodes()
    assert node["NodeManagerAddress"] == "127.0.0.1"
    with pytest.raises(RuntimeError, match="running already"), local_instance():
        pass


def test_the_manuals_page(monkeypatch):
    text = (ROOT / "docs" / "ray.md").read_text()
    names = {"__name__": "manual"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(block, names)


# The commands

SCHEMA = """
from typing import Annotated, Any
import torch
from annotated_types import Ge
import typedtd
from typedtd import NonTensor, TypedTensorDict
from limits import MOST

class Step(TypedTensorDict):
    id: Annotated[torch.Tensor, torch.int64, "", Ge(0)]
    tokens: Annotated[torch.Tensor, torch.int64, "~length"]
    info: NonTensor[dict[str, Any]]
    model: str
    bonus: Annotated[torch.Tensor, torch.float32, ""] | None = None

    @typedtd.validator
    def is_small(self):
        return self.id <= MOST

class Next(Step, version=2):
    twice: Annotated[torch.Tensor, torch.int64, ""]

    @staticmethod
    @typedtd.migration(from_version=1)
    def double(old):
        return old.replace(twice=old["id"] * 2)

class Broken(Step):
    @typedtd.validator
    def crashes(self):
        return {}["key"]
"""


class Step(TypedTensorDict):
    id: Annotated[Tensor, torch.int64, "", Ge(-9)]
    tokens: Annotated[Tensor, torch.int64, "~length"]
    info: NonTensor[dict[str, Any]]
    model: str


def steps(ids, model="small"):
    rows = [{"id": n, "tokens": [n] * (n % 3), "info": {"n": n}, "model": model} for n in ids]
    return Step.parse(rows)


@pytest.fixture
def both(capsys, tmp_path, monkeypatch):
    """Runs a command without and with --ray. Gives the one status and report."""
    Path("schema.py").write_text(SCHEMA)
    Path("limits.py").write_text("MOST = 100")
    monkeypatch.setattr(sys, "path", [*sys.path])

    def both(*arguments, out=None):
        results = []
        for flags in ([], ["--ray"]):
            results.append((main([*arguments, *filter(None, [out]), *flags]), capsys.readouterr()))
            if out and Path(out).exists():
                Path(out).rename(f"{'ray' if flags else 'serial'}-{out}")
        assert results[0] == results[1], results
        return results[0][0], "".join(results[0][1])

    yield both
    for name in ("schema", "limits"):
        sys.modules.pop(name, None)


def store(name, rows):
    if name == "dataset":
        commit(name, *rows.split(8))
    elif name == "folder":
        Path(name).mkdir()
        for at, part in enumerate(rows.split(8)):
            part.save(f"{name}/{at}.jsonl")
    elif name.endswith(".parquet"):
        pq.write_table(rows.to_arrow(), name, row_group_size=8)
    else:
        rows.save(name)


SOURCES = ["dataset", "folder", "a.safetensors", "a.parquet", "a.csv"]
BAD = [-1 if n in (2, 9, 23) else 500 if n == 17 else n for n in range(24)]


@pytest.mark.parametrize("ids", [range(24), BAD], ids=["good", "bad"])
def test_validate_gives_the_same_report(both, ids):
    for name in SOURCES:
        store(name, steps(ids))
    status, report = both("validate", "schema.py:Step", *SOURCES)
    if ids is BAD:
        assert (status, report.count("in 3 rows (2, 9, 23)"), report.count("(17)")) == (1, 3, 3)
    else:
        assert (status, report.count("ok, a valid Step (24 rows")) == (0, 5)
    assert both("validate", *SOURCES)[0] == 0


def test_patterns_and_folders_of_datasets(both):
    for at, part in enumerate(steps(BAD).split(8)):
        part.save(f"{at}.parquet")
        commit(f"runs/{at}", part)
    for source in ("*.parquet", "runs"):
        status, report = both("validate", "schema.py:Step", source)
        assert (status, report.count("in 1 row")) == (1, 4)
    assert both("convert", "runs/*", out="b/")[0] == 0
    assert typedtd.load("ray-b")["id"].tolist() == BAD


def test_faults_that_only_show_across_parts(both):
    table = pa.concat_tables([steps(range(8)).to_arrow(), steps(range(8), "large").to_arrow()])
    pq.write_table(table, "a.parquet", row_group_size=8)
    table = table.append_column("bonus", pa.array([1.0] * 8 + [None] * 8))
    pq.write_table(table, "b.parquet", row_group_size=8)
    status, report = both("validate", "schema.py:Step", "a.parquet", "b.parquet")
    assert status == 1 and "'large'" in report and "bonus: expected a value in every row" in report
    assert both("convert", "--schema", "schema.py:Step", "a.parquet", out="out/")[0] == 1


def test_damage_and_crashes_are_told_alike(both):
    store("dataset", steps(range(24)))
    status, report = both("validate", "schema.py:Broken", "dataset", "missing.csv")
    assert status == 2 and re.search(r"KeyError: 'key' \(.*schema.py, line \d+\)", report)
    for shard in shards_in("dataset")[1:]:
        shard.write_bytes(shard.read_bytes()[:-1] + b"\xff")
    status, report = both("convert", "dataset", out="out/")
    assert status == 1 and "checksum" in report and not [*Path().glob("*out")]


@pytest.mark.parametrize(
    ("source", "out"),
    [*zip(SOURCES, ["b.parquet", "b/", "b.jsonl", "b/", "b.safetensors"], strict=True)],
)
def test_convert_writes_the_same_rows(both, source, out):
    store(source, steps(range(24)))
    assert both("convert", "--schema", "schema.py:Step", source, out=out)[0] == 0
    assert spelled(Step.load(f"ray-{out}")) == spelled(steps(range(24)))
    if Path(f"ray-{out}").is_file():
        assert Path(f"ray-{out}").read_bytes() == Path(f"serial-{out}").read_bytes()


def test_convert_keeps_the_types_of_a_foreign_table(both):
    columns = {
        "kind": pa.array(["a", "b"] * 12).dictionary_encode(),
        "at": pa.array(range(24), pa.timestamp("ns", "UTC")),
        "small": pa.array([None, 1] * 12, pa.int8()),
        "pair": pa.array([[1.5, 2]] * 24, pa.list_(pa.float32())),
        "text": pa.array(["x" * 40] * 24, pa.large_string()),
    }
    pq.write_table(pa.table(columns), "a.parquet", row_group_size=8)
    assert both("convert", "a.parquet", out="b.parquet")[0] == 0
    assert pq.read_table("ray-b.parquet").equals(pq.read_table("serial-b.parquet"))


@pytest.mark.parametrize("out", ["b/", "b.parquet"])
def test_bad_rows_leave_nothing(both, out):
    store("dataset", steps(BAD))
    status, report = both("convert", "--schema", "schema.py:Step", "dataset", out=out)
    assert status == 1 and "(2, 9, 23)" in report and not [*Path().glob("*-b*")]


@pytest.mark.parametrize("source", ["dataset", "a.safetensors", "a.parquet"])
def test_migrate_writes_the_same_rows(both, source):
    store(source, steps(range(24)))
    assert both("migrate", "--schema", "schema.py:Next", source, out="b/")[0] == 0
    assert spelled(typedtd.load("ray-b")) == spelled(typedtd.load("serial-b"))
    assert typedtd.load("ray-b")["twice"].tolist() == [*range(0, 48, 2)]
