"""tensordict's keywords, errors and `with` blocks: the same program, run on each library."""

import textwrap
from typing import Generic, TypeVar

import numpy as np
import pytest
import tensordict
import tensordict.utils
import torch

import typedtd
import typedtd.nn
import typedtd.utils

T = TypeVar("T")


def start(lib):
    count = torch.arange(24.0)
    inner = lib.TensorDict(b=count.reshape(2, 3, 4).clone(), batch_size=[2, 3])
    return lib.TensorDict(a=count[:6].reshape(2, 3).clone(), n=inner, batch_size=[2, 3])


def outline(value):
    """What a program gave, in a form that both libraries share."""
    if hasattr(value, "batch_size"):
        return (tuple(value.batch_size), {key: outline(item) for key, item in value.items()})
    if isinstance(value, torch.Tensor):
        return (value.dtype, value.tolist())
    return [outline(item) for item in value] if isinstance(value, (tuple, list)) else value


def run(program, lib):
    names = {"lib": lib, "TD": lib.TensorDict, "torch": torch, "x": start(lib), "y": None}
    exec(textwrap.dedent(program), names)
    return outline([names["x"], names["y"], names["y"] is names["x"]])


BLOCKS = [
    "permute(1, 0)",
    "transpose(0, 1)",
    "view(-1)",
    "flatten(0, 1)",
    "unflatten(1, (3, 1))",
    "unsqueeze(0)",
    "flatten_keys()",
]

PROGRAMS = [
    *[f"with x.{call} as t:\n    t['c'] = t['a'] + 1\n    t['a'] = t['a'] * 2" for call in BLOCKS],
    "x = x[None]\nwith x.squeeze(0) as t:\n    t['c'] = t['a'] + 1",
    "with x.lock_().view(-1) as t:\n    t['a'].add_(1)",
    "x = x.flatten_keys()\nwith x.unflatten_keys() as t:\n    t['n', 'c'] = t['a'] + 1",
    *[
        f"y = lib.LazyStackedTensorDict.from_dict({given})\ny = [y, y.names, y.stack_dim, y[0]]"
        for given in (
            "[x.to_dict(), (x + 1).to_dict()], stack_dim_name='t'",
            "{'1': x.to_dict(), '0': (x + 1).to_dict()}, batch_size=[2], stack_dim=1",
            "[x.to_dict()], auto_batch_size=True, batch_dims=1",
            "[x.to_dict()], batch_size=[2], names=['s', 'b']",
        )
    ],
    "y = lib.LazyStackedTensorDict.maybe_dense_stack(items=[x, x + 1], dim=1)",
    "y = lib.LazyStackedTensorDict.lazy_stack(items=[x, x + 1], dim=1)",
    "y = lib.LazyStackedTensorDict.from_tuple((x['a'],), auto_batch_size=True, batch_dims=1)",
    "t, p = x.pack(1)\ny = [t, p.dim, p.keys, p.nested, p.offsets, p.numel, p.cls, p.device]",
    "t, p = x.pack(0)\ny = p.unpack(flat=torch.stack([t, -t]))",
    "y = len({x.pack(2)[1], x.pack()[1], x.pack(0)[1], x.to('cpu').pack()[1]})",
    "t, p = x.to('cpu').pack()\ny = p.unpack(t)['n'].device",
    "y = lib.PackLayout(['p', ('n', 'v')], [[], [2]], nested=[('n', [2], None)]).unpack(x['a'])",
    "x['m'] = TD(batch_size=[2, 3, 4], names=[*'ijk'])\ny = [x.names, x['n'].names, x['m'].names]",
    "a, b = TD(k=3), TD(k=lib.NonTensorData(3))\ny = [(a == b).all(), (b != a).any()]",
    "s = lib.NonTensorStack(*'abc')\ny = [s.roll(1, 0, inplace=True) is s, s.tolist()]",
    "y = lib.NonTensorStack(*'ab').view(size=(2, 1)).to_dict(tolist_first=True)",
    "s = lib.NonTensorStack(*'ab')\ny = s.update(s.flip(0), keys_to_update=['k']).tolist()",
    "y = lib.NonTensorData('a').copy_(src=lib.NonTensorData('b')).to_dict(convert_tensors=True)",
    """
    import numpy
    array = numpy.zeros(2, [('i', 'i4'), ('f', 'f4', (2,))])
    y = lib.from_struct_array(array)
    array['i'] += 1
    x = lib.from_struct_array(array[None], auto_batch_size=True, batch_dims=1)
    """,
    """
    with lib.set_printoptions(show_dtype=False).clone():
        y = [lib.get_printoptions()['show_dtype']]
    y.append(lib.get_printoptions()['show_dtype'])
    """,
    "y = x.reshape(3, 2, inplace=True)",
    "y = x.flatten(inplace=True)",
    "y = x.unflatten(0, (1, 2), inplace=True)",
    "y = x.roll(1, 1, inplace=True)",
    "y = x.repeat(2, 1, inplace=True)",
    "y = x.repeat_interleave(2, 0, inplace=True)",
    "y = x.gather(1, torch.tensor([[2], [0]]), inplace=True)",
    "y = x[:, :1].clone()\ntorch.gather(x, 1, torch.tensor([[2], [0]]), out=y)",
    "y = x.pad([0, 1, 2, 0], 7.0, inplace=True)",
    "y = x.flatten_keys('/', inplace=True)",
    "y = x.split_keys(['a'], inplace=True)",
    "y = x.split_keys(['a', 'z'], strict=False)",
    "y = x.separates('a', 'z', default=torch.zeros(2, 3))",
    "y = x.to(x.device)",
    "y = x.to(torch.ones(1, dtype=torch.float64))",
    "y = x.to(dtype=torch.int64, non_blocking=True, num_threads=2)",
    "y = x.to(batch_size=[2]).batch_size",
    "y = x.new_ones(4, dtype=torch.int8, requires_grad=False)",
    "y = x.setdefault('c', torch.ones(2, 3), inplace=True)",
    "y = x.update(x[:1] + 1, update_batch_size=True)",
    "y = x.update(x + 1, keys_to_update=['a'], non_blocking=True)",
    "y = x.apply(lambda t: None, filter_empty=True)",
    "y = x.lock_().apply(torch.neg, propagate_lock=True).is_locked",
    "y = x.to_tensordict(retain_none=False)",
    "y = type(x.max(1)) is torch.return_types.max, x.min(1).indices",
    "y = TD(a=torch.ones(4, 3), d={}, batch_size=[4]).auto_batch_size_()",
    "y = TD.from_dict({'q': ['a', 'b']}, auto_batch_size=True).batch_size",
    "y = lib.make_tensordict(x.clone(), auto_batch_size=True)",
    "y = lib.from_any([[1.0]]), TD(a=[])",
    "y = ('a',) in x.keys(True), ('n', ('b',)) in x.keys(True)",
    "y = lib.merge_tensordicts(x, TD(c=torch.ones(2, 3), batch_size=[2, 3]))",
    "y = lib.assert_close(x, x + 1e-9)",
    "x.is_locked = True\ny = x['n'].is_locked",
    "x['a'].requires_grad_().sum().backward()\ny = x.bytes(), x.param_count()",
    "y = TD(a=torch.nested.nested_tensor([[1.0], [2.0, 3.0]], layout=torch.jagged)).bytes()",
    "y = TD._new_unsafe({'a': x['a']}, torch.Size([2]))",
    "y = TD(a=x['a'], batch_size=[2], non_blocking=True)",
    "y = lib.utils.expand_as_right(x['a'], x['n', 'b']), lib.utils.expand_right(x['a'], (2, 3, 2))",
    "y = lib.utils.isin(x[0], x[0, 1:], 'a')",
    "y = lib.utils.remove_duplicates(x[0, [2, 0, 2]], 'a', return_indices=True)",
    """
    net = torch.nn.Sequential(torch.nn.Linear(2, 1))
    net.load_state_dict(TD.from_module(net).data.clone().fill_("0", 3).flatten_keys("."))
    y = net[0].weight
    """,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_result_is_tensordicts(program):
    assert run(program, typedtd) == run(program, tensordict)


@pytest.mark.parametrize(
    ("program", "error"),
    [
        ("x['c'] = torch.ones(3)", RuntimeError),
        ("x.lock_()['c'] = x['a']", RuntimeError),
        ("x.lock_().update({'c': x['a']}, ignore_lock=True)", RuntimeError),
        ("x.update(TD(batch_size=[5]))", RuntimeError),
        ("x.batch_size = [3]", RuntimeError),
        ("x['z']", KeyError),
        ("x.pack(0, layout=x.pack()[1])", ValueError),
        ("x.select('z')", KeyError),
        ("x.set_('z', x['a'])", KeyError),
        ("x.update_({'z': x['a']})", KeyError),
        ("x.split_keys(['z'])", KeyError),
        ("x + x.exclude('a')", KeyError),
        ("lib.assert_close(x, x.exclude('a'))", KeyError),
        ("torch.stack([x, x.exclude('a')])", RuntimeError),
        ("x[0, 0, 0]", IndexError),
        ("x.unbind(2)", IndexError),
        ("x.transpose(0, 2)", ValueError),
        ("bool(x)", RuntimeError),
    ],
)
@pytest.mark.parametrize("lib", [typedtd, tensordict])
def test_an_error_is_of_the_same_built_in_class(program, error, lib):
    with pytest.raises(error):
        run(program, lib)


def test_a_block_that_raises_writes_nothing_back():
    record = start(typedtd)
    with pytest.raises(ZeroDivisionError), record.view(-1) as flat:
        flat["c"] = flat["a"]
        flat["d"] = 1 / 0
    assert "c" not in record


def test_a_block_removes_what_was_removed():
    record = start(typedtd)
    with record.flatten_keys() as flat:
        del flat["a"]
    assert list(record.keys()) == ["n"]


@pytest.mark.parametrize("options", [{"chunksize": 0}, {"chunksize": 2}, {"num_chunks": 2}, {}])
def test_map_writes_to_out(options):
    record = start(typedtd)
    out = torch.zeros_like(record)
    assert record.map(torch.neg, 1, 0, out=out, index_with_generator=True, **options) is out
    typedtd.assert_close(out, -record)
    with pytest.raises(typedtd.ValidationError, match="`out` with 3 rows"):
        record.map(torch.neg, 1, 0, out=out[:, :2], **options)


@pytest.mark.parametrize("name", ["lazy_legacy", "list_to_stack", "capture_non_tensor_stack"])
def test_a_switch_takes_tensordicts_default_alone(name):
    default, switch = getattr(tensordict, name)(), getattr(typedtd, f"set_{name}")
    with switch(default):
        assert getattr(typedtd, name)() == default
    assert switch(default)(lambda: 1)() == 1
    with pytest.raises(NotImplementedError, match="legacy behaviour"):
        switch(not default).set()
    with pytest.raises(NotImplementedError, match="legacy behaviour"), switch(not default):
        pass


def test_get_always_defaults_to_none():
    typedtd.set_get_defaults_to_none(tensordict.get_defaults_to_none())
    with pytest.raises(NotImplementedError, match=r"td\[key\]"):
        typedtd.set_get_defaults_to_none(False)


def test_a_tensor_is_compared_with_objects_row_by_row():
    numbers = typedtd.TensorDict(k=torch.tensor([[1, 2], [3, 4]]), batch_size=[2])
    objects = typedtd.TensorDict(k=typedtd.Rows([[1, 2], "text"]), batch_size=[2])
    assert (numbers == objects)["k"].tolist() == (objects == numbers)["k"].tolist() == [True, False]


def test_a_nested_record_keeps_its_names_beside_one_with_others():
    first, second = (typedtd.TensorDict(batch_size=[2], names=[name]) for name in "ij")
    record = typedtd.TensorDict(batch_size=[2]).update({"a": first, "b": second})
    assert (first.names, second.names) == (["i"], ["j"])
    assert (record["a"].names, record["b"].names) == (["i"], ["j"])


def test_a_field_that_torch_cannot_view_is_copied():
    array = np.ones(2, [("byte", "i1"), ("odd", "f4"), ("swapped", ">i2")])
    record = typedtd.from_struct_array(array)
    record.zero_()
    assert array.tolist() == [(0, 1, 1)] * 2


def test_a_stack_of_objects_is_written_to_out():
    stack, out = typedtd.NonTensorStack(*"ab"), typedtd.NonTensorStack(*"xy")
    assert stack.gather(0, torch.tensor([1, 1]), out).tolist() == out.tolist() == [*"bb"]
    assert stack.lazy_stack("cd", out=out).tolist() == out.tolist() == [*"cd"]
    assert stack.cuda(1).device == torch.device("cuda:1")
    assert stack.pin_memory() is stack


def test_a_lazy_stack_from_a_dict_needs_numbered_keys():
    with pytest.raises(typedtd.ValidationError, match='members under "0"'):
        typedtd.LazyStackedTensorDict.from_dict({"0": {}, "2": {}})


def test_dispatch_tells_its_source():
    module = typedtd.nn.TensorDictModule(torch.neg, ["a"], ["b"])
    assert typedtd.nn.dispatch().get_source(module.forward, module) == ["a"]
    assert typedtd.nn.dispatch(source=["c"]).get_source(module.forward, module) == ["c"]


def test_timeit_adds_up_calls():
    timeit = typedtd.utils.timeit

    @timeit("count")
    def count(n):
        return n and count(n - 1) + 1

    timeit.erase()
    with timeit("all"):
        assert count(2) == 2
    assert [line.split()[0] + line.split()[-2] for line in timeit.print().splitlines()] == [
        "all:1",
        "count:3",
    ]
    timeit.erase()
    assert timeit.print() == ""


def test_a_directory_is_listed(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / "f").write_text("four")
    lines = typedtd.utils.print_directory_tree(tmp_path).splitlines()
    assert lines == ["4 bytes", f"{tmp_path.name}/", "    d/", "        f"]


def test_a_block_works_on_a_generic_record():
    class Tagged(typedtd.TypedTensorDict, Generic[T]):
        a: torch.Tensor
        tag: typedtd.MetaData[T]

    record = Tagged[int](a=torch.zeros(2, 3), tag=1, batch_size=[2, 3])
    with record.view(-1) as flat:
        flat.a = torch.ones(6)
    assert record.a.all()
