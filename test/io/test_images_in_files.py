"""Fields with several ragged dimensions in every format."""

import json
import pickle
from pathlib import Path

import pyarrow as pa
import pytest
import safetensors.torch
import torch
from pictures import Picture, assert_pictures, pictures, row_of
from support import refused

from typedtd import FileFormatError, TensorDict

GOLDEN = Path(__file__).with_name("golden")
SIX = [0, 1, 2, 3, 4, 5]
EXACT = ["a.safetensors", "a.h5", "a.parquet", "a.arrow", "a.tdz"]


@pytest.mark.parametrize("name", [*EXACT, "a.json", "a.jsonl", "a.csv"])
@pytest.mark.parametrize("numbers", [SIX, [1, 2], [1], [0], []], ids=str)
def test_a_class_gets_its_rows_back(tmp_path, name, numbers):
    record = pictures(numbers)
    if name == "a.tdz" and not any(numbers):
        with refused("some elements"):
            record.save(tmp_path / name)
    else:
        record.save(tmp_path / name)
        assert_pictures(Picture.load(tmp_path / name), numbers)


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("numbers", [SIX, [1]], ids=str)
def test_a_plain_record_keeps_its_ragged_dimensions(tmp_path, name, numbers):
    pictures(numbers).to_tensordict().save(tmp_path / name)
    assert_pictures(loaded := TensorDict.load(tmp_path / name), numbers)
    assert f"ragged uint8 [{len(numbers)}, 3, ~, ~]" in repr(loaded)


@pytest.mark.parametrize("name", ["a.safetensors", "a.h5"])
@pytest.mark.parametrize("batch", [(2, 3), ()])
def test_any_batch_size(tmp_path, name, batch):
    numbers = torch.tensor(SIX).view(batch) if batch else torch.tensor(1)
    pictures(SIX)[numbers].save(tmp_path / name)
    assert_pictures(Picture.load(tmp_path / name), numbers)


@pytest.mark.parametrize(
    "name", ["images-v3.safetensors", "images-v1.h5", "images-v2.parquet", "images-v1.tdz"]
)
def test_golden_files_open(name):
    assert_pictures(Picture.load(GOLDEN / name), SIX)


def test_a_golden_pickle_opens():
    assert_pictures(pickle.loads((GOLDEN / "images-v1.pickle").read_bytes()), SIX)


def test_a_dataset_gives_any_rows(tmp_path):
    with Picture.writer(tmp_path / "data") as writer:
        writer.append(pictures(SIX[:4]))
    with Picture.writer(tmp_path / "data") as writer:
        writer.append(pictures(SIX[4:]))
    dataset = Picture.open(tmp_path / "data")
    for index in (3, slice(2, 5), [5, 0, 2]):
        assert_pictures(dataset[index], torch.tensor(SIX)[index])


def test_a_mapped_file_is_written_in_place(tmp_path):
    mapped = pictures(SIX).memmap(tmp_path / "a")
    mapped[1] = pictures([61])[0]
    assert_pictures(Picture.load(tmp_path / "a"), [0, 61, 2, 3, 4, 5])


@pytest.mark.parametrize(("kind", "scale"), [("h5", 1), ("h5", 16), ("zarr", 1)])
def test_rows_are_read_and_written_in_an_open_file(tmp_path, kind, scale):
    kept = getattr(pictures(SIX, scale), f"to_{kind}")(tmp_path / f"a.{kind}")
    kept[1] = pictures([2], scale)[0]
    kept[[4, 0]] = pictures([64, 60], scale)
    assert_pictures(kept[[4, 1, 0, 5]], [64, 2, 60, 5], scale)
    kept.close_file()


def test_a_store(server):
    store = pictures(SIX).to_store("pictures", server.url)
    store[1] = pictures([2])[0]
    store[[4, 0]] = pictures([7, 8])
    with refused("~h length"):
        store.at[3].image = row_of(2)["image"]
    assert "ragged uint8 [6, 3, ~, ~]" in repr(store)
    assert_pictures(Picture.from_store("pictures", server.url)[[4, 1, 0, 5]], [7, 2, 8, 5])


@pytest.mark.parametrize("numbers", [SIX, [1], []], ids=str)
@pytest.mark.parametrize("cls", [Picture, TensorDict])
def test_frames_and_tables(cls, numbers):
    assert_pictures(cls.from_pandas(pictures(numbers).to_pandas()), numbers)
    assert_pictures(cls.from_arrow(pictures(numbers).to_arrow()), numbers)


@pytest.mark.parametrize("numbers", [SIX, [1, 2, 4]], ids=str)
def test_another_programs_nested_lists(numbers):
    rows = [{key: value.tolist() for key, value in row_of(number).items()} for number in numbers]
    assert_pictures(Picture.from_arrow(pa.Table.from_pylist(rows)), numbers)
    rows[1]["image"][0][0].append(1)
    with refused("image", "regular shape"):
        Picture.from_arrow(pa.Table.from_pylist(rows))


@pytest.mark.parametrize("shape", [(3, 2, 4), (3, -2, -3), (6, 1, 3), (3, 2**63 - 2, 2**63 - 3)])
def test_shapes_that_do_not_fit_the_values_are_refused(tmp_path, shape):
    path = tmp_path / "a.safetensors"
    pictures(SIX).save(path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    tensors["image:shapes"][1] = torch.tensor(shape)
    safetensors.torch.save_file(tensors, path, metadata)
    with pytest.raises(FileFormatError, match="shapes of image do not fit"):
        Picture.load(path, verify=False)


def test_a_column_whose_shapes_do_not_fit_is_refused():
    rows = pictures(SIX).to_arrow().to_pylist()
    rows[1]["image"]["shape"] = [3, 9, 9]
    with refused("image", "as many numbers"):
        Picture.from_arrow(pa.Table.from_pylist(rows))


def test_chosen_rows_are_fetched_from_a_url(tmp_path):
    pictures(SIX).save(url := f"memory://{tmp_path.name}/a.safetensors")
    assert_pictures(Picture.load(url), SIX)
    with Picture.writer(url := f"memory://{tmp_path.name}/data") as writer:
        writer.append(pictures(SIX))
    assert_pictures(Picture.open(url)[[4, 1]], [4, 1])


def test_a_golden_store_opens(server):
    cells = json.loads((GOLDEN / "images-v1.store.json").read_text())
    server.client().hset(
        "typedtd:golden-pictures", mapping={key: bytes.fromhex(cell) for key, cell in cells.items()}
    )
    assert_pictures(Picture.from_store("golden-pictures", server.url)[:], [0, 1, 2])
