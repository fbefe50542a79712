"""A new kind of leaf that has one of the five forms needs no change in any format."""

from functools import partial

import pytest
import torch

from typedtd import FileFormatError, MetaData, TensorDict, UnbatchedTensor, ValidationError
from typedtd._leaves import (
    DenseNode,
    Leaf,
    ObjectsNode,
    RaggedNode,
    SharedTensorNode,
    SharedValueNode,
    as_leaf,
    from_node,
)

USUAL = TensorDict(
    {
        "dense": torch.arange(6.0).view(3, 2),
        "ragged": torch.nested.nested_tensor(
            [torch.arange(length) for length in (2, 1, 3)], layout=torch.jagged
        ),
        "objects": ["a", "b", None],
        "value": MetaData({"unit": "m"}),
        "shared": UnbatchedTensor(torch.ones(5)),
    },
    [3],
)


class Sealed(Leaf):
    """Holds an ordinary leaf, and is neither it nor a subclass of it."""

    def __init__(self, inner):
        self.inner = as_leaf(inner)

    def _describe(self):
        return f"sealed {self.inner._describe()}"

    def _extent(self):
        return self.inner._extent()

    def _to_node(self):
        return self.inner._to_node()._replace(kind=self._kind)

    @classmethod
    def _from_node(cls, node):
        return cls(from_node(cls._form(*node[:-1])))


SEALED = {
    key: type("Sealed", (Sealed,), {"_kind": f"sealed {key}", "_form": form})
    for key, form in {
        "dense": DenseNode,
        "ragged": RaggedNode,
        "objects": ObjectsNode,
        "value": SharedValueNode,
        "shared": SharedTensorNode,
    }.items()
}


def sealed(*keys):
    return TensorDict({"inner": {key: SEALED[key](USUAL._data[key]) for key in keys}}, [3])


def contents(record):
    def plain(value):
        return [row.tolist() for row in value.unbind()] if torch.is_tensor(value) else value

    return {key: plain(value) for key, value in record.to_dict().items()}


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (TensorDict.save, TensorDict.load),
        (TensorDict.save, partial(TensorDict.load, mmap=True)),
        (TensorDict.to_h5, TensorDict.from_h5),
    ],
    ids=["record file", "mapped", "hdf5"],
)
def test_it_comes_back_as_itself(write, read, tmp_path):
    if write is TensorDict.to_h5:
        pytest.importorskip("h5py")
    write(sealed(*SEALED), tmp_path / "file")
    found = read(tmp_path / "file")["inner"]
    assert {key: type(found[key]) for key in SEALED} == SEALED
    opened = {key: from_node(found[key].inner._to_node()) for key in SEALED}
    assert contents(TensorDict(opened, [3])) == contents(USUAL)


def test_a_tensordict_directory_holds_its_form(tmp_path):
    keys = ["dense", "ragged", "objects", "value"]
    sealed(*keys).save(tmp_path / "save", format="tensordict")
    assert contents(TensorDict.load(tmp_path / "save")["inner"]) == contents(USUAL.select(*keys))
    with pytest.raises(ValidationError, match=r"inner\.shared.*found sealed unbatched float32"):
        sealed("shared").save(tmp_path / "save", format="tensordict")


def test_a_reader_that_lacks_it_refuses_the_file(tmp_path, monkeypatch):
    sealed("dense").save(tmp_path / "file")
    monkeypatch.setattr(SEALED["dense"], "_form", None)
    with pytest.raises(FileFormatError, match="of the unknown kind 'sealed dense'"):
        TensorDict.load(tmp_path / "file")


def test_a_leaf_without_a_form_is_refused(tmp_path):
    class Opaque(Leaf):
        def _describe(self):
            return "an opaque thing"

    with pytest.raises(ValidationError, match="a value that can be stored, found an opaque thing"):
        TensorDict({"thing": Opaque()}, [3]).save(tmp_path / "file")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "write",
    [TensorDict.save, TensorDict.to_h5, partial(TensorDict.save, format="tensordict")],
    ids=["record file", "hdf5", "tensordict"],
)
def test_one_error_names_what_the_walk_and_the_format_refuse(write, tmp_path):
    if write is TensorDict.to_h5:
        pytest.importorskip("h5py")
    record = TensorDict({"a": torch.ones(1, device="meta"), "in": {"b": MetaData(len)}}, [1])
    with pytest.raises(ValidationError) as caught:
        write(record, tmp_path / "file")
    assert [fault.path for fault in caught.value.errors] == [("a",), ("in", "b")]
