"""MDS shards, read back by mosaicml-streaming itself."""

import importlib
import importlib.util
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from support import ids_of, mixed, refused

from typedtd import MetaData, TensorDict

# streaming imports these for its text and vision datasets, which take no part in MDS.
UNUSED = {
    "transformers": {
        ".feature_extraction_utils": "BatchFeature",
        ".tokenization_utils_base": "BatchEncoding",
        ".models.auto.tokenization_auto": "AutoTokenizer",
    },
    "torchvision": {".datasets": "VisionDataset", ".transforms.functional": "to_tensor"},
}


@pytest.fixture(scope="module", autouse=True)
def streaming():
    if importlib.util.find_spec("streaming") is None:
        pytest.skip("needs mosaicml-streaming, which the test extra leaves out; see .ci/run")
    with pytest.MonkeyPatch.context() as patch:
        for package in [name for name in UNUSED if importlib.util.find_spec(name) is None]:
            for name, attribute in UNUSED[package].items():
                module = ModuleType(package + name)
                setattr(module, attribute, type(attribute, (), {}))
                patch.setitem(sys.modules, module.__name__, module)
        return importlib.import_module("streaming")


@pytest.fixture
def samples(streaming, tmp_path):
    def read():
        dataset = streaming.LocalDataset(str(tmp_path))
        return [dataset[at] for at in range(len(dataset))]

    return read


def test_every_kind_of_field(build, samples, tmp_path):
    ids = torch.tensor([1, 2, 3, 5])
    build(ids).to_mds(out=tmp_path)
    for sample, row in zip(samples(), mixed(ids), strict=True):
        expected = row.flatten_keys(".").numpy()
        assert sample.keys() == expected.keys()
        for key, value in expected.items():
            np.testing.assert_array_equal(sample[key], value, strict=True)


def test_compressed_shards_stream(streaming, tmp_path):
    record = TensorDict(a=torch.arange(600).view(200, 3), batch_size=[200])
    record.to_mds(out=tmp_path, compression="zstd", hashes=["sha1"], size_limit=2048)
    assert len(list(tmp_path.glob("*.zstd"))) > 1
    dataset = streaming.StreamingDataset(local=str(tmp_path), batch_size=1, validate_hash="sha1")
    assert [sample["a"].tolist() for sample in dataset] == record["a"].tolist()


def test_what_mds_lacks_is_widened_exactly(samples, tmp_path):
    half = torch.arange(2**16).to(torch.uint16).view(torch.bfloat16)[None]
    values = {"half": half, "done": [True], "mask": [[True, False]], "info": MetaData({"a": [1]})}
    TensorDict(values, [1]).to_mds(out=tmp_path)
    [sample] = samples()
    assert np.array_equal(sample["half"], half[0].float().numpy(), equal_nan=True)
    assert (sample["done"], sample["mask"].tolist(), sample["info"]) == (1, [1, 0], {"a": [1]})


def test_empty_rows_need_json(samples, tmp_path):
    record = mixed(ids_of(3)).select("tokens", "id")
    with refused("tokens:", "1 row (0)", "'json'"):
        record.to_mds(out=tmp_path)
    record.to_mds(out=tmp_path, columns={"tokens": "json", "id": "int"})
    assert samples()[::2] == [{"id": 0, "tokens": []}, {"id": 2, "tokens": [20, 21]}]


def test_refusals_write_nothing(tmp_path):
    values = {"z": [1j], "tuple": MetaData((1,)), "wide": [[1.0, 2.0]], "fraction": [0.7]}
    with refused("z:", "tuple:", "wide:", "fraction:"):
        TensorDict(values, [1]).to_mds(
            out=tmp_path, columns={"wide": "float32", "fraction": "int8"}
        )
    with refused("Did you mean 'abc'?"):
        TensorDict(abc=[1], batch_size=[1]).to_mds(out=tmp_path, columns={"abd": "int"})
    assert not list(tmp_path.iterdir())


def test_one_writer_takes_several_records(streaming, samples, tmp_path):
    writer = streaming.MDSWriter(out=str(tmp_path), columns={"a": "int32"})
    TensorDict(a=[1, 2], batch_size=[2]).to_mds(writer=writer)
    with refused("b: expected a column of the writer"):
        TensorDict(a=[1], b=[1], batch_size=[1]).to_mds(writer=writer)
    TensorDict(a=[3], batch_size=[1]).to_mds(writer=writer, finish_writer=True)
    assert samples() == [{"a": 1}, {"a": 2}, {"a": 3}]
