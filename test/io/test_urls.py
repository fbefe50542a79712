"""Files at URLs: in fsspec's memory, on a web server of our own, and in chains."""

import multiprocessing
import pickle
import subprocess
import sys
import tempfile
import traceback
import zipfile
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from support import Inner, Portable, ids_of, listed, plain, portable, refused
from web import serving

import typedtd
from typedtd import FileFormatError, MemoryMappedTensor, PersistentTensorDict, TensorDict
from typedtd._cli import main
from typedtd._io.paths import place
from typedtd.rl import ReplayBuffer

RECORD = Inner(x=torch.arange(6.0).view(3, 2))
OTHER = Inner(x=torch.ones(5, 2))
NAMES = [
    "a",
    "a.safetensors",
    "a.parquet",
    "a.arrow",
    "a.jsonl",
    "a.jsonl.zst",
    "a.json.gz",
    "a.csv",
    "a.h5",
    "a.tdz",
    "a/",
]
SECRET = "s3cr3t-t0ken"
MEMORY = fsspec.filesystem("memory")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "site").mkdir()
    monkeypatch.chdir(tmp_path / "site")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])


@pytest.fixture
def web():
    pytest.importorskip("aiohttp")
    with serving(Path.cwd()) as server:
        yield server


def same(one, other):
    return listed(one.to_dict()) == listed(other.to_dict())


@pytest.mark.parametrize("name", NAMES)
def test_every_format(name):
    url = f"memory://bucket/x[1] y/{name}"
    for ids in (ids_of(5), ids_of(3, start=7)):
        portable(ids).save(url)
        assert same(Portable.load(url), portable(ids))
    portable(ids).save(name)
    assert same(typedtd.load(url), typedtd.load(name))
    assert not [name for name in MEMORY.store if ".typedtd" in name]
    assert not list(Path(tempfile.tempdir).glob("typedtd*"))


@pytest.mark.parametrize("knows_ranges", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_every_format_on_the_web(web, name, knows_ranges):
    portable(ids_of(4)).save(name)
    web.knows_ranges, web.secret = knows_ranges, SECRET
    assert same(Portable.load(f"{web.url}/{name}?sig={SECRET}"), portable(ids_of(4)))
    options = {"headers": {"Authorization": f"Bearer {SECRET}"}}
    part = Portable.load(f"{web.url}/{name}", keys=["id"], storage_options=options)
    assert part["id"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("name", "write", "read"),
    [
        ("a.npz", Inner.save, Inner.load),
        ("a.txt", Inner.to_csv, Inner.from_csv),
        ("a.json", Inner.to_json, Inner.from_json),
        ("a.parquet", Inner.to_parquet, Inner.from_parquet),
        ("a.parquet", Inner.to_parquet, lambda url: Inner.from_parquet(url, columns=["x"])),
        ("a.parquet", Inner.to_parquet, lambda url: Inner.from_parquet(url, use_threads=False)),
        ("a.h5", Inner.to_h5, Inner.from_h5),
        ("a.h5", Inner.to_h5, lambda url: Inner.from_h5(url, mode="r")),
        ("a.zarr", Inner.to_zarr, Inner.from_zarr),
        ("a", typedtd.to_safetensors, typedtd.from_safetensors),
        ("a", Inner.save, Inner.from_consolidated),
        ("a/", Inner.save, lambda url: Inner.load_memmap(url, mode="r")),
    ],
)
def test_every_function(name, write, read):
    if name == "a.zarr":
        pytest.importorskip("zarr")
    for record in (OTHER, RECORD):
        write(record, f"memory://b/{name}")
        assert same(read(f"memory://b/{name}"), record)
    assert not set(Path().iterdir())


def test_pandas_options():
    record = plain(a=torch.arange(2))
    record.to_csv("memory://a.csv", sep=";")
    record.to_csv("memory://a.csv", mode="a", header=False)
    assert typedtd.from_csv("memory://a.csv", nrows=3)["a"].tolist() == [0, 1, 0]


def test_archives():
    RECORD.save("memory://b/d/")
    archive = typedtd.pack_memmap("memory://b/d", "memory://b/d.tdz")
    assert typedtd.is_memmap_archive("memory://b/d.tdz")
    typedtd.unpack_memmap(archive, "memory://b/e")
    assert same(Inner.load("memory://b/e"), RECORD)


def test_replay_checkpoints():
    buffer, other = ReplayBuffer(Inner, 8), ReplayBuffer(Inner, 8)
    buffer.extend(RECORD)
    buffer.save("memory://b/replay")
    other.load("memory://b/replay")
    assert same(other.sample(4), buffer.sample(4))


def test_file_urls(tmp_path):
    path = tmp_path / "a b" / "c.parquet"
    RECORD.save(path.as_uri())
    assert same(Inner.load(path), RECORD)
    assert same(Inner.load(f"file://{path}"), RECORD)
    assert RECORD.memmap((tmp_path / "m").as_uri()).saved_path == tmp_path / "m"


def test_chains(web, tmp_path):
    with zipfile.ZipFile("all.zip", "w") as archive:
        for name in ("a.parquet", "b.parquet", "c.safetensors", "d.jsonl"):
            RECORD.save(name)
            archive.write(name, f"in/{name}")
    for outer in ("all.zip", f"{web.url}/all.zip", f"simplecache::{web.url}/all.zip"):
        assert same(Inner.load(f"zip://in/c.safetensors::{outer}"), RECORD)
        assert same(Inner.load(f"zip://in/d.jsonl::{outer}"), RECORD)
        assert len(Inner.load(f"zip://in/*.parquet::{outer}")) == 6
    with refused("zip:// is read, and not written", error=OSError):
        RECORD.save("zip://e.csv::all.zip")
    options = {"simplecache": {"cache_storage": str(tmp_path / "cache")}}
    for name in ("a.parquet", "c.safetensors", "d.jsonl"):
        for is_first in (True, False):
            web.sent = 0
            assert same(
                Inner.load(f"simplecache::{web.url}/{name}", storage_options=options), RECORD
            )
            assert bool(web.sent) == is_first


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_cache_forgets_what_is_saved_through_it(cache):
    for record in (RECORD, OTHER):
        record.save(f"{cache}::memory://b/a.parquet")
        assert same(Inner.load(f"{cache}::memory://b/a.parquet"), record)


def test_what_needs_a_local_file():
    RECORD.save(url := "memory://b/a")
    RECORD.save("memory://b/d/")
    RECORD.save("memory://b/a.h5")
    before = {name: file.getvalue() for name, file in MEMORY.store.items()}
    for use in (
        RECORD.memmap,
        RECORD.memmap_like,
        RECORD.clone().memmap_,
        RECORD.consolidate,
        Inner.load_memmap,
        typedtd.refresh_archive_checksums,
        lambda url: Inner.load(url, mode="r+"),
        lambda url: typedtd.append_memmap("memory://b/d", RECORD),
        lambda url: Inner.from_h5("memory://b/a.h5", mode="r+"),
        lambda url: PersistentTensorDict(filename="memory://b/a.h5", mode="w"),
        lambda url: Inner.from_h5("memory://b/a.h5", mode="r").zero_(),
        lambda url: ReplayBuffer(Inner, 2, scratch_dir=url),
        lambda url: MemoryMappedTensor.zeros(2, filename=url),
        lambda url: MemoryMappedTensor.from_filename(url, torch.uint8, [1]),
    ):
        with refused("is a URL", "needs a local file", error=ValueError):
            use(url)
    assert before == {name: file.getvalue() for name, file in MEMORY.store.items()}
    assert not set(Path().iterdir())


def test_a_missing_driver_is_named(monkeypatch):
    def missing(scheme):
        raise ImportError

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)  # so nothing can be reached
    with refused("pip install gcsfs", error=ImportError):
        Inner.load("gs://b/a.csv")


def test_mistakes():
    with refused("storage_options are for URLs", error=ValueError):
        RECORD.save("a.csv", storage_options={"anon": True})
    with refused("nosuch://", error=ValueError):
        Inner.load("nosuch://b/a.csv")
    for name in NAMES:
        with refused("memory://b/a", error=FileNotFoundError):
            Inner.load(f"memory://b/{name}")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.npz", "a.tdz", "a.h5"])
def test_an_error_names_the_url(name):
    MEMORY.pipe(f"b/{name}", b"{junk\n")
    with refused(f"memory://b/{name}", error=FileFormatError) as caught:
        Inner.load(f"memory://b/{name}")
    assert tempfile.tempdir not in str(caught.value)


@pytest.mark.parametrize("name", ["a.parquet", "a/", "a.zarr"])
def test_a_failure_at_any_step_leaves_the_old_save_or_the_new(name, monkeypatch):
    if name == "a.zarr":
        pytest.importorskip("zarr")
    write, read = ("to_zarr", typedtd.from_zarr) if name == "a.zarr" else ("save", typedtd.load)
    old, new = plain(a=torch.zeros(2), b=torch.zeros(2)), plain(a=torch.ones(3), c=torch.ones(3))
    put, url = MemoryFileSystem.put_file, f"memory://b/{name}"
    for steps in range(20):
        getattr(old, write)(url)
        left = iter(range(steps))

        def failing(*arguments, left=left):
            if next(left, None) is None:
                raise ConnectionError("gone")
            put(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(MemoryFileSystem, "put_file", failing)
            try:
                getattr(new, write)(url)
                break
            except OSError:
                assert same(read(url), new if steps else old)
    assert steps
    assert same(read(url), new)
    assert not [name for name in MEMORY.store if ".typedtd" in name or "/a/b" in name]


def test_other_files_in_a_folder_stay():
    MEMORY.pipe({"b/d/notes.txt": b"mine", "b/e/x.memmap": b"mine"})
    OTHER.save("memory://b/d/inner/")
    for _ in range(2):
        RECORD.save("memory://b/d")
    assert MEMORY.cat("b/d/notes.txt") == b"mine"
    assert same(Inner.load("memory://b/d/inner"), OTHER)
    with refused("in the way", error=FileExistsError):
        RECORD.save("memory://b/e")


@pytest.fixture
def wide():
    generator = torch.Generator().manual_seed(0)
    big = torch.rand(4000, 100, generator=generator)
    return plain(id=torch.arange(4000), obs={"small": big[:, 0].clone(), "big": big})


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.safetensors", "a.h5", "a/"])
def test_only_the_keys_are_fetched(web, wide, name):
    wide.save(name)
    keys = ["id", ("obs", "small")]
    assert same(typedtd.load(f"{web.url}/{name}", keys=keys), wide.select(*keys))
    assert web.sent < wide["obs", "big"].nbytes / 4


def test_only_a_member_of_a_struct_is_fetched_and_it_is_verified(web, wide):
    members = {key: tensor.tolist() for key, tensor in wide["obs"].items()}
    table = pa.table({"obs": pa.table(members).to_struct_array()})
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    pq.write_table(table, "a.parquet", row_group_size=1000, **options)
    url, keys = f"{web.url}/a.parquet", [("obs", "small")]
    assert typedtd.load(url, keys=keys)["obs", "small"].tolist() == members["small"]
    assert web.sent < 65536 + 4000 * 9
    data = bytearray(Path("a.parquet").read_bytes())
    data[pq.read_metadata("a.parquet").row_group(2).column(0).data_page_offset + 500] ^= 1
    Path("a.parquet").write_bytes(data)
    with refused(url, "CRC", error=FileFormatError):
        typedtd.load(url, keys=keys)


def test_a_file_that_is_replaced_while_it_is_read(web, wide):
    wide.save("a.parquet")
    wide.apply(torch.clone).save("b.parquet")

    def replace(_):
        if web.sent > 65536 and Path("b.parquet").exists():  # the footer has been read
            Path("b.parquet").rename("a.parquet")

    web.before = replace
    with refused("changed while it was read", error=OSError):
        typedtd.load(f"{web.url}/a.parquet", keys=["id"])


def ways_in(web):
    host = web.url.removeprefix("http://")
    yield f"http://{host}/{{}}?X-Amz-Signature={SECRET}&v=1", {}
    yield f"simplecache::http://me:{SECRET}@{host}/{{}}", {}
    yield f"zip://{{}}::http://{SECRET}@{host}/a.zip", {}
    yield f"http://{host}/{{}}", {"headers": {"Authorization": f"Bearer {SECRET}"}}


@pytest.mark.parametrize("state", ["refusing", "missing", "junk", "down"])
def test_no_error_shows_a_credential(web, state):
    names = ["a", "a.parquet", "a.csv", "a.h5", "a.tdz", "*.jsonl"]
    web.secret = "another" * (state == "refusing")
    for name in [*names, "a.zip"] * (state == "junk"):
        Path(name.replace("*", "a")).write_bytes(b"\0junk")
    if state == "down":
        web.before = lambda request: request.connection.close()
        web.handle_error = lambda *_: None
    for url, options in ways_in(web):
        for name in names:
            for use in (Inner.load, RECORD.save):
                with pytest.raises((OSError, ValueError)) as caught:
                    use(url.format(name), storage_options=options)
                error, seen = caught.value, []
                while error is not None:
                    seen += [repr(error), repr(vars(error)), str(error)]
                    error = error.__cause__ or error.__context__
                assert SECRET not in "".join([*seen, *traceback.format_exception(caught.value)])
    if state == "refusing":
        with refused("403", error=PermissionError):
            Inner.load(f"{web.url}/a.csv")


def test_a_pickle_holds_no_credential_and_workers_still_read(web):
    RECORD.save("a.h5")
    web.secret = SECRET
    record = Inner.from_h5(f"{web.url}/a.h5?sig={SECRET}", mode="r")
    stored = pickle.dumps(record)
    assert SECRET.encode() not in stored
    assert SECRET not in repr(record)
    assert same(pickle.loads(stored), RECORD)
    file = place(f"{web.url}/a.h5?sig={SECRET}")
    code = """if 1:
        import pickle, sys
        sent, stored = pickle.load(sys.stdin.buffer)
        print(pickle.loads(sent).exists())
        pickle.loads(stored).exists()
    """
    both = pickle.dumps((bytes(ForkingPickler.dumps(file)), pickle.dumps(file)))
    child = subprocess.run(
        [sys.executable, "-c", code], input=both, capture_output=True, check=False
    )
    assert child.stdout.strip() == b"True"
    assert b"which a pickle does not hold" in child.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_reads(web):
    RECORD.save("a.parquet")
    file = place(f"{web.url}/a.parquet")
    Inner.load(file)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not same(Inner.load(file, keys=["x"]), RECORD))
    )
    child.start()
    child.join()
    assert child.exitcode == 0
    assert same(Inner.load(file), RECORD)


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("validate WEB/a.parquet?KEY", 0),
        ("validate support:Inner WEB/a.jsonl?KEY WEB/a.safetensors?KEY WEB/d/?KEY", 0),
        ("validate support:Mixed WEB/a.jsonl?KEY", 1),
        ("validate WEB/none.csv?KEY", 2),
        ("validate WEB/a.py:Step?KEY a.jsonl", 2),
        ("inspect WEB/a.jsonl?KEY WEB/a.parquet?KEY WEB/a.safetensors?KEY WEB/d/?KEY", 0),
        ("infer WEB/a.jsonl?KEY -o memory://b/step.py", 0),
        ("diff WEB/a.parquet?KEY WEB/Inner.json?KEY --format json", 0),
        ("diff support:Mixed WEB/a.jsonl?KEY --format github", 1),
        ("generate WEB/Inner.json?KEY", 0),
        ("schema WEB/Inner.json?KEY", 0),
        ("convert WEB/a.jsonl?KEY memory://b/a.parquet --schema WEB/Inner.json?KEY", 0),
        ("convert WEB/a.parquet?KEY memory://b/a.safetensors", 0),
        ("convert a.jsonl WEB/b.csv?KEY", 2),
        ("migrate WEB/a.safetensors?KEY memory://b/a.csv --schema support:Inner", 0),
        ("stubs support --out WEB/stubs?KEY", 2),
        ("lock support:Inner --dir WEB/schemas?KEY", 2),
        ("dryrun WEB/a.py?KEY", 2),
    ],
)
def test_commands(web, capsys, command, status):
    for name in ("a.parquet", "a.jsonl", "a.safetensors", "d/"):
        RECORD.save(name)
    main(["lock", "support:Inner", "--dir", "."])
    before, web.secret = set(Path().iterdir()), SECRET
    found = main(command.replace("WEB", web.url).replace("KEY", f"sig={SECRET}").split())
    output = "".join(capsys.readouterr())
    assert found == status, output
    assert SECRET not in output
    assert tempfile.tempdir not in output
    assert set(Path().iterdir()) == before
    assert bool(MEMORY.store) == ("memory" in command)
    assert not any(SECRET.encode() in file.getvalue() for file in MEMORY.store.values())


def test_an_argument_too_many_is_not_repeated_with_its_password(capsys):
    with pytest.raises(SystemExit):
        main(["schema", "a", f"memory://me:{SECRET}@b/a"])
    assert "unrecognized arguments: memory://b/a" in capsys.readouterr().err


def test_a_map_is_read_into_memory():
    TensorDict(a=torch.ones(2)).save("memory://a.tdz", compression="deflate")
    assert typedtd.load("memory://a.tdz", mmap=True)["a"].tolist() == [1, 1]


def test_a_clone_in_another_file():
    RECORD.to_h5("a.h5")
    assert same(PersistentTensorDict.from_h5("a.h5").clone(newfile="memory://b.h5"), RECORD)
    assert list(Path().iterdir()) == [Path("a.h5")]


def test_a_safetensors_file_of_tensordicts():
    tensordict = pytest.importorskip("tensordict")
    tensordict.to_safetensors(tensordict.TensorDict(RECORD.to_dict(), [3]), "a.safetensors")
    MEMORY.put("a.safetensors", "a.safetensors")
    assert same(typedtd.from_safetensors("memory://a.safetensors"), RECORD)


def test_data_that_the_settings_name(web, capsys):
    Path("logs").mkdir()
    Path("logs/1.jsonl").write_text('{"x": [1, 2]}\n{"x": [1, "two"]}\n')
    Path("pyproject.toml").write_text(
        '[tool.typedtd]\ntargets = ["support:Inner"]\n[tool.typedtd.data]\n'
        f'"support:Inner" = ["{web.url}/logs/*.jsonl?sig={SECRET}"]\n'
    )
    web.secret = SECRET
    assert main(["lock"]) == 0
    for form in ("text", "json", "github"):
        assert main(["check", "--format", form]) == 1
        output = "".join(capsys.readouterr())
        assert f"{web.url}/logs/1.jsonl: x:" in output
        assert SECRET not in output


@pytest.mark.parametrize("password", [SECRET, f"{SECRET}/x", f"/{SECRET}", f"12/{SECRET}"])
def test_a_login_before_a_bucket_is_refused_and_not_shown(password):
    with refused("s3://bucket/a.csv", "takes no login", error=ValueError) as caught:
        Inner.load(f"s3://key:{password}@bucket/a.csv")
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_piece_of_a_password_is_hidden():
    def fail(system, path):
        raise ValueError(f"no host is called me:{SECRET}")

    with refused("no host", error=OSError) as caught:
        place(f"memory://me:{SECRET}/x@host/a").call(fail)
    assert SECRET not in str(caught.value)


def test_the_chunks_of_columns_are_fetched_together(monkeypatch):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({name: torch.rand(40_000).numpy() for name in "abc"})
    table = table.set_column(0, "a", table.select(["a", "c"]).to_struct_array())
    with (file := place("memory://chunks/a.parquet")).replacing() as draft:
        pq.write_table(table, draft, row_group_size=2000)
    fetch, rounds = type(file)._fetch, []
    monkeypatch.setattr(type(file), "_fetch", lambda f, s: rounds.append(s) or fetch(f, s))
    assert typedtd.load(file, keys=["a", "c"])["c"].tolist() == table["c"].to_pylist()
    spans = [span for each in rounds for span in each]
    assert len(rounds) <= 3 and len(set(spans)) == len(spans) > 60
    file.unlink()
