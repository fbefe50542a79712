"""Modules with keys, and sequences of them."""

import copy
import importlib
import pickle
from typing import Annotated

import pytest
import tensordict
import tensordict.nn
import torch
from support import ids_of, refused
from torch import Tensor, nn

import typedtd
from typedtd import LockedError, TensorDict, TypedTensorDict, field, lazy_stack
from typedtd.nn import (
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictModuleWrapper,
    TensorDictSequential,
    WrapModule,
    as_tensordict_module,
    dispatch,
)

pytestmark = pytest.mark.usefixtures("either_path")

Vector = Annotated[Tensor, torch.float32, "2"]


class Next(TypedTensorDict):
    obs: Vector
    value: Vector | None = None


class Step(TypedTensorDict):
    obs: Vector
    next: Next
    action: Vector | None = None
    values_: Vector | None = field(key="values", default=None)


def inc(x):
    return x + 1


def two(x):
    return x + 1, x + 2


def stage(source, target, **options):
    return TensorDictModule(inc, [source], [target], **options)


def chain(lib, **options):
    stages = lib.TensorDictModule(inc, ["a"], ["b"]), lib.TensorDictModule(inc, ["b"], [("m", "c")])
    return lib.TensorDictSequential(*stages, **options)


BUILDS = {
    "in place": lambda n: n.TensorDictModule(inc, ["a"], ["b"]),
    "nested": lambda n: n.TensorDictModule(two, [("n", "x")], [("n", "y"), ("m", "k", "z")]),
    "one nested key": lambda n: n.TensorDictModule(inc, ("n", "x"), "b"),
    "new": lambda n: n.TensorDictModule(inc, ["a"], ["b"], inplace=False),
    "empty": lambda n: n.TensorDictModule(inc, ["a"], ["b"], inplace="empty"),
    "dropped": lambda n: n.TensorDictModule(two, ["a"], ["_", "b"]),
    "keywords": lambda n: n.TensorDictModule(torch.sub, {"other": "a", "input": ("n", "x")}, ["b"]),
    "reversed": lambda n: n.TensorDictModule(inc, {"a": "x"}, ["b"], out_to_in_map=False),
    "dict": lambda n: n.TensorDictModule(lambda a: {"c": a, "b": -a, "d": a}, ["a"], ["b", "c"]),
    "nested dict": lambda n: n.TensorDictModule(lambda a: {"c": a}, ["a"], ["b"]),
    "absent": lambda n: n.TensorDictModule(lambda a, m: a if m is None else m, ["a", "m"], ["b"]),
    "method": lambda n: n.TensorDictModule(
        torch, ["a"], ["b"], method="clamp", method_kwargs={"max": 1}
    ),
    "selected": lambda n: n.TensorDictModule(two, ["a"], ["b", "c"]).select_out_keys("c"),
    "sequence": chain,
    "sequence, selected": lambda n: chain(n, selected_out_keys=[("m", "c")]),
    "sequence, new": lambda n: chain(n, inplace=False),
    "sequence, empty": lambda n: chain(n, inplace="empty"),
    "sequence, in place": lambda n: chain(n, inplace=True),
    "slice": lambda n: chain(n)[:1],
    "subsequence": lambda n: chain(n).select_subsequence(out_keys=["b"]),
    "tolerant": lambda n: n.TensorDictSequential(
        n.TensorDictModule(inc, ["q"], ["r"]), chain(n), partial_tolerant=True
    ),
    "wrapper": lambda n: n.TensorDictModuleWrapper(chain(n)),
}


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize("name", BUILDS)
def test_against_tensordict(name, with_out):
    found = []
    for lib in (typedtd, tensordict):
        module = BUILDS[name](lib.nn)
        record = lib.TensorDict({"a": torch.arange(3.0), ("n", "x"): torch.ones(3)}, [3])
        options = {"tensordict_out": lib.TensorDict({}, [3])} if with_out else {}
        result = module(record, **options)
        facts = module.in_keys, module.out_keys, result is record, result.batch_size
        found.append((facts, record.to_dict(), result.to_dict()))
    assert found[0][0] == found[1][0]
    torch.testing.assert_close(found[0][1:], found[1][1:])


def test_state_dicts_load_from_tensordicts():
    ours, theirs = (
        n.TensorDictSequential({"net": n.TensorDictModule(nn.Linear(2, 2), ["a"], ["b"])})
        for n in (typedtd.nn, tensordict.nn)
    )
    ours.load_state_dict(theirs.state_dict())
    for module in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert module(torch.ones(2)).equal(theirs(torch.ones(2)))


@pytest.mark.parametrize("selected", [None, [("inner", "x")]])
def test_on_every_storage(build, selected):
    record = build(ids_of(3))
    wide, x = record["wide"].clone(), record["inner", "x"].clone()
    stages = stage("wide", "wide"), stage(("inner", "x"), ("inner", "x"))
    assert TensorDictSequential(*stages, selected_out_keys=selected)(record) is record
    assert record["wide"].equal(wide + (selected is None))
    assert record["inner", "x"].equal(x + 1)
    wide = record["wide"].clone()
    failing = TensorDictModule(torch.sum, ["wide"], ["wide"])
    with refused("wide", unchanged=record):
        TensorDictSequential(*stages, failing)(record)


def test_other_leaves_are_read_as_users_see_them(build):
    seen = []
    TensorDictModule(lambda *a: seen.extend(a), ["tag", "note", "tokens"], [])(build(ids_of(3)))
    assert seen[0] == "shared" and list(seen[1]) == ["row 0", "row 1", "row 2"]
    assert seen[2].is_nested


def test_a_typed_record_takes_its_declared_keys():
    step = Step.zeros([3])
    module = TensorDictModule(two, ["obs"], ["values_", ("next", "value")])
    assert module(step) is step
    assert (step.values_ == 1).all() and (step.next.value == 2).all()
    assert stage("values_", "action")(step).action.equal(step.next.value)


def test_a_refused_output_changes_nothing():
    step = Step.zeros([3])
    with refused("acton", "Did you mean 'action'", unchanged=step):
        TensorDictModule(two, ["obs"], ["obs", "acton"])(step)
    with refused("next.value", "float64", unchanged=step):
        TensorDictModule(lambda x: (x, x.double()), ["obs"], ["action", ("next", "value")])(step)
    with refused("hidden", unchanged=step):
        TensorDictSequential(stage("obs", "action"), stage("obs", "hidden"))(step)
    with refused("locked", unchanged=step.lock_(), error=LockedError):
        stage("obs", ("next", "value"))(step)
    record = TensorDict(a=torch.ones(3), batch_size=[3])
    with refused("c:", "starts with [3]", unchanged=record):
        TensorDictModule(lambda a: (a + 1, a[:2]), ["a"], ["a", "c"])(record)


@pytest.mark.parametrize("hidden", ["hidden", ("next", "hidden"), ("deep", "hidden")])
def test_a_typed_record_need_not_declare_what_is_not_selected(hidden):
    stages = stage("values_", hidden), stage(hidden, "action")
    step = Step.zeros([3], values_=torch.ones(3, 2))
    assert TensorDictSequential(*stages, selected_out_keys=["action"])(step) is step
    assert (step.validate().action == 3).all()
    assert hidden not in step


def test_a_missing_key_is_named():
    record = TensorDict(obs=torch.ones(2))
    for function in (nn.Linear(2, 2), nn.Identity()):
        with refused("'obz'", "Did you mean 'obs'", error=KeyError):
            TensorDictModule(function, ["obz"], ["b"])(record)
    tolerant = TensorDictModule(lambda _: torch.ones(3, 2), ["action"], ["obs"])
    assert tolerant(Step.zeros([3])).obs.all()
    with refused("'action'", "unset", error=KeyError):
        stage("action", "obs", strict=True)(Step.zeros([3]))
    with refused("Step has no key 'obz'", error=KeyError):
        TensorDictModule(lambda _: None, ["obz"], [])(Step.zeros([3]))


@pytest.mark.parametrize(
    ("call", "error", "phrase"),
    [
        (lambda: TensorDictModule(3, ["a"], ["b"]), TypeError, "callable"),
        (lambda: TensorDictModule(inc, [1], ["b"]), TypeError, "a key is"),
        (lambda: TensorDictModule(inc, None, ["b"]), TypeError, "in_keys"),
        (lambda: TensorDictModule(two, ["a"], ["b", "b"]), ValueError, "twice"),
        (lambda: TensorDictModule(nn.ReLU, "a", "b"), ValueError, "an instance"),
        (lambda: stage("a", "b").select_out_keys(["b"]), ValueError, "*keys"),
        (lambda: stage("a", "b", inplace="yes"), ValueError, "inplace"),
        (lambda: stage("a", "b").select_out_keys("c"), ValueError, "cannot select"),
        (lambda: TensorDictModule(two, "a", "b")(torch.ones(1)), RuntimeError, "2 results"),
        (lambda: stage("a", "b")({"a": torch.ones(1)}), TypeError, "not a dict"),
        (lambda: stage("a", "b")(tensordict.TensorDict()), TypeError, "tensordict's"),
        (lambda: stage("obs", "b")(obz=torch.ones(1)), TypeError, "Did you mean 'obs'"),
        (lambda: stage("a", "b")(torch.ones(1), a=torch.ones(1)), TypeError, "both"),
        (lambda: stage("a", "b")(), TypeError, "expected a record"),
        (lambda: TensorDictSequential(lambda _: None)(TensorDict()), TypeError, "stage"),
        (lambda: TensorDictSequential(inc, schema=Step), TypeError, "does not list its keys"),
        (lambda: TensorDictSequential(schema=TensorDict), TypeError, "typed record class"),
        (lambda: TensorDictModuleWrapper(nn.ReLU()), TypeError, "in_keys"),
    ],
)
def test_bad_input(call, error, phrase):
    with refused(phrase, error=error):
        call()


def test_a_sequence_checks_its_keys_when_it_is_built():
    stages = [stage("obs", "hidden"), stage("hiden", "a"), stage(("next", "obz"), "b")]
    with refused("hiden", "stage 1", "Did you mean 'hidden'", "Did you mean 'next.obs'") as caught:
        TensorDictSequential(*stages, schema=Step)
    assert [fault.path for fault in caught.value.errors] == [("hiden",), ("next", "obz")]
    with refused("Only a later stage"):
        TensorDictSequential(stage("b", "c"), stage("a", "b"), schema=["a"])
    with refused("obs", "the new record that stage 0 returns"):
        TensorDictSequential(stage("obs", "b", inplace=False), stage("obs", "c"), schema=Step)
    sequence = TensorDictSequential(stages[0], stage("hidden", "action"), schema=Step)
    with refused("hidden"):
        del sequence[0]
    assert len(sequence) == 2


def test_editing_a_sequence():
    sequence = TensorDictSequential(stage("b", "c")).insert(0, stage("a", "b"))
    sequence.append(stage("c", "d"))[1] = stage("z", "c")
    assert (sequence.in_keys, sequence.out_keys) == (["a", "z"], ["b", "c", "d"])
    assert sequence.select_subsequence(in_keys=["z"]).out_keys == ["c", "d"]
    assert sequence.select_out_keys("d")(a=torch.ones(()), z=torch.ones(())) == 3
    assert sequence.reset_out_keys().out_keys == ["b", "c", "d"]


def test_a_tolerant_sequence_goes_member_by_member():
    members = [TensorDict(a=torch.ones(2)), TensorDict(b=torch.zeros(2))]
    sequence = TensorDictSequential(stage("a", "c"), stage("b", "c"), partial_tolerant=True)
    assert sequence(lazy_stack(members))["c"].tolist() == [[2, 2], [1, 1]]


class Scaled(TensorDictModuleBase):
    in_keys = ["a", ("n", "x")]
    out_keys = ["total", "size"]

    @dispatch
    def forward(self, record, scale=1):
        total = (record["a"] + record["n", "x"]) * scale
        return record.update(total=total, size=torch.full(record.batch_size, record.numel()))


def test_dispatch():
    total, size = Scaled()(torch.ones(3), n_x=torch.ones(3), scale=2)
    assert (total.tolist(), size.tolist()) == ([4] * 3, [3] * 3)

    @dispatch(separator="__", source=[("n", "x")], dest=["y"])
    def function(record):
        return record.set("y", -record["n", "x"])

    assert function(n__x=torch.ones(())) == -1
    assert function(TensorDict({("n", "x"): 2}))["y"] == -2


def test_selecting_a_subclasss_keys():
    record = Scaled().select_out_keys("size")(TensorDict({"a": 1, ("n", "x"): 2}))
    assert set(record.keys()) == {"a", "n", "size"}
    assert Scaled().out_keys == ["total", "size"]


def test_as_tensordict_module():
    class Adder:
        amount = 5

        @as_tensordict_module(in_keys=["a"], out_keys=["b"])
        def add(self, a):
            return a + self.amount

    function = as_tensordict_module(in_keys="b", out_keys="c")(inc)
    assert TensorDictSequential(Adder().add, function, schema=["a"])(TensorDict(a=1))["c"] == 7


def test_every_name_of_tensordicts_is_here():
    names = {*tensordict.nn.__all__, *tensordict.nn.distributions.__all__}
    assert names - {"continuous", "discrete"} <= set(typedtd.nn.__all__)


@pytest.mark.parametrize("name", ["distributions", "probabilistic", "utils"])
def test_the_submodules_that_people_import_from(name):
    ours, theirs = (importlib.import_module(f"{p}.nn.{name}") for p in ("typedtd", "tensordict"))
    assert all(getattr(ours, n) is getattr(typedtd.nn, n) for n in ours.__all__)
    defined = {
        n
        for n, thing in vars(theirs).items()
        if n[0] != "_" and getattr(thing, "__module__", "").startswith(theirs.__name__)
    }
    assert defined <= set(ours.__all__)


def test_the_key_that_drops_outputs_is_a_doubtful_input():
    with pytest.warns(UserWarning, match="drops an output"):
        module = TensorDictModule(lambda x: torch.tensor(x is None), ["_"], ["b"])
    assert module(TensorDict())["b"]


def test_hooks_and_tracers_see_every_call():
    module, seen = TensorDictModule(nn.Linear(2, 2), ["a"], ["b"]), []
    for register in (
        module.register_forward_hook,
        module.register_forward_pre_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with register(lambda called, *_: seen.append(called)):
            module(torch.ones(2))
    assert seen.count(module) == 3
    example = (TensorDict(a=torch.ones(2)),)
    exported = torch.export.export(TensorDictSequential(module), example, strict=False)
    [node] = [node for node in exported.graph.nodes if node.op == "call_function"]
    assert "module.0" in [path for path, _ in node.meta["nn_module_stack"].values()]


def test_what_a_function_stage_writes_is_kept(build):
    record = build(ids_of(3))
    ids = record["id"].clone()
    TensorDictSequential(lambda given: given.set("id", -given["id"]))(record)
    assert record["id"].equal(-ids)


def test_an_unselected_key_keeps_its_earlier_value():
    record = Scaled().select_out_keys("size")(TensorDict({"a": 1, ("n", "x"): 2, "total": 9}))
    assert record["total"] == 9
    both = TensorDictModuleWrapper(TensorDictModule(two, "obs", ["action", "values"]))
    step = both.select_out_keys("action")(Step.rand([3]).replace(values_=None))
    assert step.action is not None and step.values_ is None


def test_the_key_of_a_function_may_be_selected():
    stages = stage("a", "b"), lambda record: record.set("c", record["b"])
    record = TensorDictSequential(*stages, selected_out_keys=["c"])(TensorDict(a=1))
    assert record.to_dict() == {"a": 1, "c": 2}
    with refused("no stage wrote", "'d'", unchanged=record, error=KeyError):
        TensorDictSequential(*stages, selected_out_keys=["d"])(record)


STORAGES = {
    "dict": lambda record: record,
    "packed": lambda record: record.consolidate(layout="rows").unlock_(),
    "lazy": lambda record: lazy_stack(list(record)),
}


@pytest.mark.parametrize("inplace", [None, True])
@pytest.mark.parametrize("storage", STORAGES)
def test_a_sequence_on_every_storage(storage, inplace):
    def sequence(*stages):
        return TensorDictSequential(stage("a", "b"), *stages, inplace=inplace)

    record = STORAGES[storage](TensorDict(a=torch.ones(3), b=torch.zeros(3), batch_size=[3]))
    with refused(unchanged=record, error=ZeroDivisionError):
        sequence(lambda _: 1 / 0)(record)
    with refused(unchanged=record, error=LockedError), record.lock_():
        sequence()(record)
    assert sequence(stage("b", "c"))(record) is record and record["c"].tolist() == [3] * 3
    assert set(sequence(lambda r: r.exclude("a", inplace=True))(record).keys()) == {"b", "c"}


def test_a_selected_key_may_reach_only_some_members():
    members = [TensorDict(a=torch.ones(2)), TensorDict(z=torch.zeros(2))]
    stages = stage("a", "b"), stage("b", "c")
    TensorDictSequential(*stages, partial_tolerant=True, selected_out_keys="c")(lazy_stack(members))
    assert [set(member.keys()) for member in members] == [{"a", "c"}, {"z"}]


def test_forward_hooks_run_once_at_every_level():
    first, seen = TensorDictModule(nn.Identity(), "a", "b"), []
    wrapper = TensorDictModuleWrapper(first)
    sequence = TensorDictSequential(wrapper, selected_out_keys="b")
    modules = [first.module, first, wrapper, sequence]
    for module in modules:
        module.register_forward_hook(lambda module, *_: seen.append(module))
    sequence(TensorDict(a=1))
    assert seen == modules


def test_keywords_and_attributes_reach_the_wrapped_module():
    module = TensorDictModule(torch.add, ["a", "a"], ["b"])
    assert module(TensorDict(a=1), alpha=2)["b"] == module(a=torch.tensor(1), alpha=2) == 3
    with refused("'alpha'", error=RuntimeError):
        TensorDictSequential(module)(TensorDict(a=1), alpha=2)
    linear = nn.Linear(2, 3)
    wrapper = TensorDictModuleWrapper(TensorDictModule(linear, "a", "b"))
    assert wrapper.weight is linear.weight and wrapper.out_features == 3
    with refused("'TensorDictModuleWrapper'", "'wieght'", error=AttributeError):
        wrapper.wieght  # noqa: B018


def test_get_kwargs():
    rows = lazy_stack([TensorDict(a=torch.ones(n), tag="t") for n in (1, 2)])
    options = {"as_padded_tensor": True, "padding_side": "left"}
    module = TensorDictModule(inc, ["a"], ["b"], get_kwargs=options)
    assert module(rows)["b"].tolist() == [[1, 2], [2, 2]]


def test_a_subclasss_keys_get_their_shortest_spelling():
    class Spelled(TensorDictModuleBase):
        in_keys = [("a",), ("n", ("x",))]

    module = Spelled()
    module.out_keys = [("b",)]
    assert (module.in_keys, module.out_keys) == (["a", ("n", "x")], ["b"])


def test_a_wrapper_selects_among_tensors():
    wrapper = TensorDictModuleWrapper(TensorDictModule(two, "a", ["b", "c"]))
    assert wrapper.select_out_keys("c")(torch.tensor(0)) == 2
    assert wrapper.select_out_keys("c", "b")(torch.tensor(0)) == (2, 1)


def test_a_subsequence_reaches_into_nested_ones():
    second = TensorDictSequential(stage("b", "d"))
    whole = TensorDictSequential(TensorDictSequential(stage("a", "b"), stage("b", "c")), second)
    part = whole.select_subsequence(in_keys=["b"])
    assert (part.in_keys, part.out_keys) == (["b"], ["c", "d"]) and part[1] is second
    assert whole.select_subsequence(out_keys=("b", "d")).out_keys == ["b", "d"]


@pytest.mark.parametrize("inplace", [False, True])
def test_wrap_module(inplace):
    def function(record):
        return TensorDict(b=record["a"] + 1)

    record = TensorDict(a=1)
    module = WrapModule(function, inplace=inplace, in_keys=["a"], out_keys=["b"])
    result = TensorDictSequential(module, stage("b", "c"), schema=["a"])(record)
    assert result["c"] == 3 and (result is record) == inplace == ("a" in result)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_lambda_is_copied_with_its_module(duplicate):
    assert duplicate(TensorDictModule(lambda a: a + 1, "a", "b"))(torch.tensor(1)) == 2


def test_what_has_no_effect_is_reported():
    with pytest.warns(UserWarning, match="out_to_in_map"):
        module = stage("a", "b", out_to_in_map=True)
    with pytest.warns(UserWarning, match="reset_parameters"):
        module.reset_parameters_recursive()
