"""Reading from bytecode what a statement does to a value. It differs with each Python."""

import gc
import sys

import pytest

from typedtd._base import statements as _statements
from typedtd._base.statements import WriteKind, write_to_index


class Anything:
    """Takes part in any statement."""

    def _same(self, *args, **kwargs):
        return self

    __getattr__ = __getitem__ = __call__ = __add__ = __iadd__ = __lt__ = __enter__ = _same
    __setitem__ = __delitem__ = __setattr__ = __delattr__ = __exit__ = __neg__ = _same

    def __iter__(self):
        return iter([self, self])


class Spy:
    def __init__(self):
        self.seen = []

    def __getitem__(self, index):
        self.seen.append(write_to_index())
        return Anything()

    def __setitem__(self, index, value):
        pass


STATEMENTS = {
    WriteKind.ASSIGNMENT: [
        "td[i].a = x",
        "td[i]['a'] = x",
        "td[i][x] = x",
        "td[1:][:2] = x",
        "td[i:x][i:x] += x",
        "td[i]['a', 'b'] = x",
        "td[i][[0, 1, 2]] = x",
        "td[i][[]] = x",
        "td[i].a += 1",
        "td[i]['a'] += f(x)",
        "td[i].a.b['c'].d = x",
        "td[i].a[x] += 1",
        "td[i][f(x, k=1).a[2]] = x",
        "td[i][x if i else f()] = x",
        "td[i][i or x] = x",
        "td[i][i and x] = x",
        "td[i][0 < i < 2] = x",
        "td[i][f'{i:>{i}}'] = x",
        "td[i][[k for k in x]] = x",
        "td[i][(k := 1)] = x",
        "td[i][lambda: x] = x",
        "td[i].view(2, -1).get('a')[0] = x",
        "td[i].select(*x).a = x",
        "y, td[i].a = x",
        "y = td[i].a = x",
        "for td[i].a in [x]: pass",
        "(td[i] if i else x).a = x",
        "(x if not i else td[i]).a = x",
        "del td[i]['a']",
        "del td[i].a",
        "td[i].__setitem__('a', x)",
        "setattr(td[i], 'a', f(x))",
        "setattr(td[i].a, 'b', x)",
        "x.setitem(td[i], 'a', x)",
    ],
    WriteKind.AUGMENTATION: ["td[i] += 1", "td[1:] += 1", "td[i:x] += x", "td[i, x] += f(x)"],
    WriteKind.IN_PLACE: [
        "td[i].zero_()",
        "td[i].add_(x, alpha=2)",
        "td[i].update_(**{'a': x})",
        "td[i].add_(*x)",
        "td[i].a['b'].mul_(f(x) if i else 2)",
        "td[i].flatten().zero_()",
        "td[i].apply(f, inplace=True)",
        "td[i].load_state_dict(x)",
    ],
    WriteKind.IN_PLACE_KEPT: ["y = td[i].zero_()", "f(td[i].mul_(2))", "td[i].mul_(2).add_(1)"],
    WriteKind.PART_IN_PLACE_KEPT: ["y = td[i].a.zero_()", "f(td[i].view(2)[0].mul_(2))"],
    WriteKind.REBINDING: [
        "td[i].set('a', x).set('b', x)",
        "td[i].update(x, inplace=False)",
        "td[i].set('a', x)",
        "td[i].update(a=x)",
        "td[i].a.pop('b')",
    ],
    None: [
        "td[i]",
        "y = td[i]",
        "y = td[i]; y.a = x",
        "y = z = td[i]",
        "y, z = td[i]",
        "y, z = td[i], x",
        "(y := td[i]).a = x",
        "x.a = td[i]",
        "x[i] = td[i]",
        "x[td[i]] = x",
        "x[td[i]].a = x",
        "x[td[i]] += 1",
        "x[td[i]:2] += 1",
        "x[1:td[i]] = x",
        "x.a += td[i]",
        "x[i].a = td[i].a",
        "x[i] = td[i]['a']",
        "f(td[i]).a = x",
        "f(td[i], 'a', x)",
        "setattr(x, 'a', td[i])",
        "setattr(f(td[i], 1, 2), 'a', x)",
        "f(setattr, td[i], x)",
        "f(setattr, td[i], x, x)",
        "f(td[i], 1)[0] = x",
        "f(td[i].a)[0] = x",
        "f(td[i].values_)",
        "f(*td[i].values_)",
        "f(td[i].values_, k=1)",
        "f(k=td[i]).zero_()",
        "[td[i]][0].a = x",
        "(td[i], x)[0].a = x",
        "(td[i] + 1).a = x",
        "(td[i] + x)[0] = x",
        "(-td[i]).zero_()",
        "y = td[i] < x < x",
        "y = td[i] or x",
        "td[i].clone().zero_()",
        "td[i].requires_grad_()",
        "y = td[i].set('a', x)",
        "y = td[i].apply(f)",
        "y = td[i].set('a', x, inplace=False).set('b', x)",
        "for y in td[i]: y.a = x",
        "with td[i] as y: y.a = x",
        "(lambda: td[i])().a = x",
        "[td[k] for k in [i]][0].a = x",
        "next(td[k] for k in [i]).a = x",
        "list(map(td.__getitem__, [i]))[0].a = x",
    ],
}
CASES = [(text, write) for write, texts in STATEMENTS.items() for text in texts]

MANY_NAMES = "; ".join(f"x.n{n}" for n in range(300))
SETTINGS = {
    "module": "{}",
    "function": "def run(td, i, x, f):\n    {}\nrun(td, i, x, f)",
    "closure": "def outer(td, i, x):\n    def run():\n        {}\n    run()\nouter(td, i, x)",
    "generator": "def run():\n    yield\n    {}\nlist(run())",
    "class": "class Body:\n    {}",
    "try": "try:\n    {}\nfinally:\n    pass",
    "specialised": "def run(td, i, x, f):\n    {}\nfor _ in range(100): run(td, i, x, f)",
    "long": f"def run(td, i, x, f):\n    {MANY_NAMES}\n    {{}}\nrun(td, i, x, f)",
}


def seen_in(source):
    spy = Spy()
    exec(source, {"td": spy, "i": 1, "x": Anything(), "f": Anything()})
    return set(spy.seen)


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_each_statement(setting):
    assert [(text, seen_in(setting.format(text))) for text, _ in CASES] == [
        (text, {write}) for text, write in CASES
    ]


def test_at_the_prompt():
    assert seen_in(compile("td[i].zero_()", "<stdin>", "single")) == {WriteKind.IN_PLACE}


def test_under_a_debugger():
    def trace(frame, event, argument):
        frame.f_trace_opcodes = frame.f_code.co_filename == "<string>"
        held.append(dict(frame.f_locals) if frame.f_trace_opcodes else None)
        return trace

    held, before = [], sys.gettrace()
    sys.settrace(trace)
    try:
        found = [seen_in(SETTINGS["function"].format(text)) for text, _ in CASES]
    finally:
        sys.settrace(before)
    assert any(held)
    assert found == [{write} for _, write in CASES]


def test_code_that_is_gone_is_forgotten():
    gc.collect()
    before = len(_statements._known)
    for _ in range(20):
        seen_in("td[i].a = x")
    gc.collect()
    assert len(_statements._known) <= before
