"""Reprs, their options, and reading them back."""

import pytest
import tensordict
import torch

import typedtd
from typedtd import TensorDict, get_printoptions, parse_tensor_dict_string, set_printoptions


def make(kind=TensorDict, **frame):
    inner = kind({"done": torch.ones(3, 1, dtype=torch.bool)}, [3, 1])
    return kind({"next": inner, "obs": torch.ones(3, 4)[:, :2]}, [3], **frame)


@pytest.mark.parametrize(
    "options",
    [
        {"compact": False},
        {"compact": False, "verbose": False},
        {"compact": False, "verbose": False, "show_dtype": True},
        {"compact": False, "show_batch_size": False, "sort_keys": lambda key: -ord(key[0])},
        {"show_shape": False, "show_grad": True, "show_is_view": True},
        {"show_is_contiguous": True, "show_storage_size": True},
    ],
)
def test_the_long_form_is_tensordicts(options):
    with set_printoptions(**options), tensordict.set_printoptions(**options):
        assert repr(make(device="cpu")) == repr(make(tensordict.TensorDict, device="cpu"))


def test_options_hold_for_a_block_a_function_or_from_now_on():
    before = get_printoptions()

    @set_printoptions(verbose=False)
    def shown():
        return repr(make())

    assert get_printoptions() == before
    assert "obs: [3, 2]," in shown()
    assert "obs: [3, 2]," in shown()
    choice = set_printoptions(plain=True)
    for _ in range(2):
        with choice:
            assert "mean=1, std=0" in repr(make())
            assert "min=True, max=True" in repr(make())
        assert get_printoptions() == before
    with set_printoptions():
        set_printoptions(sort_keys="alphabetical").set()
        assert repr(TensorDict(b=1, a=2)).splitlines()[1].startswith("    a:")
    assert get_printoptions() == before


def test_a_wrong_option_is_named():
    with pytest.raises(TypeError, match="Did you mean 'show_dtype'"):
        set_printoptions(show_dtypes=False)
    with pytest.raises(ValueError, match="sort_keys"):
        set_printoptions(sort_keys="size")


def test_the_table_for_notebooks_keeps_text_as_text():
    page = TensorDict(b=torch.ones(2), a={"<c>": "<i>"}, batch_size=[2])._repr_html_()
    assert "float32 [2]" in page
    assert "&lt;c&gt;" in page
    assert "<i>" not in page


@pytest.mark.parametrize("compact", [True, False])
@pytest.mark.parametrize("frame", [{}, {"device": "meta"}])
def test_a_repr_is_read_back(compact, frame):
    record = make(**frame).update({"a: b, (c)": torch.ones(3).half(), "none": {}}).lock_()
    with set_printoptions(compact=compact):
        text = repr(record)
    found = parse_tensor_dict_string(text)
    assert repr(found.lock_()) == repr(record)
    if not frame:
        assert not found.any()


def test_a_repr_keeps_dimension_names():
    assert parse_tensor_dict_string(repr(make(names=["time"]))).names == ["time"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (repr(TensorDict(a="text")), "expected the repr of a dense tensor"),
        (repr(make())[:-1], "cut short"),
        (repr(make()) * 2, "goes on"),
        ("", "starts with its class's name"),
        ("TensorDict(\n a: zeros [2],\n)", "expected a dense tensor"),
    ],
)
def test_other_text_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        typedtd.utils.parse_tensor_dict_string(text)
