"""The confined process: it loads a file, calls its marked functions, and says what came of each."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import warnings
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

import torch

from .._base.text import read_source
from .._schema.arguments import unwrapped
from .._values import json
from .calling import Call, File, Target
from .examples import examples_in
from .explaining import Explanation, in_words
from .judging import is_of_surroundings
from .loading import load
from .making import alternatives
from .marks import Marked, lines_of, marked_functions, silenced_lines
from .results import Job, Outcome
from .sandbox import confine
from .search import search
from .sizes import Choice
from .stand_ins import OnCpu, stand_in
from .tensors import CannotMake
from .watching import is_users

_MOST_VARIANTS = 8


def serve(job: Job, lines: list[int], scratch: str, pipe: Any) -> None:
    """Run the functions that are defined on some lines."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    stand_in(job.path)
    sys.path.insert(0, str(job.root))
    confine(scratch, job.megabytes, job.seconds * (60 + 10 * len(lines)))
    with OnCpu():
        _Run(job, lambda *message: pipe.send_bytes(json.dumps(message).encode())).all(lines)


class _Run:
    def __init__(self, job: Job, tell: Callable[[str, Any], None]) -> None:
        self._job, self._tell = job, tell
        self._is_whole = True
        """Whether every statement that is needed has run."""

    def all(self, lines: list[int]) -> None:
        job, tree = self._job, ast.parse(self._job.source)
        modules = [load(job.path, tree, self._execute)]
        for path in job.examples:
            self._execute(tree.body[0], functools.partial(self._load_more, path, modules), True)
        examples: list[Any] = []
        for module in modules:
            self._execute(tree.body[0], lambda m=module: examples.extend(examples_in(m)), True)  # type: ignore[misc]
        spelled = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        integers = [value for value in spelled if type(value) is int]
        file = File(
            job.path, tree, lines_of(job.source), integers, modules[0], examples, _is_silenced
        )
        for marked in marked_functions(tree):
            if marked.node.lineno in lines:
                self._tell("done", self._check(file, marked))

    def _load_more(self, path: Any, modules: list[ModuleType]) -> None:
        def execute(statement: ast.stmt, run: Callable[[], Any], is_needed: bool) -> None:
            try:
                run()
            except Exception as error:
                if is_needed:
                    raise RuntimeError(
                        f"{path.name}:{statement.lineno}: {in_words(error)}"
                    ) from None

        modules.append(load(path, ast.parse(read_source(path)), execute))

    def _execute(self, statement: ast.stmt, run: Callable[[], Any], is_needed: bool) -> None:
        self._tell("statement", (statement.lineno, 1))
        try:
            run()
        except BaseException as error:
            if is_needed and (self._is_whole or not isinstance(error, NameError)):
                status: Any = "skipped" if is_of_surroundings(error) else "error"
                message = f"the marked functions need this, and it fails: {in_words(error)}"
                self._tell("outcome", Outcome(status, "", statement.lineno, 1, message))
            self._is_whole &= not is_needed

    def _check(self, file: File, marked: Marked) -> Outcome:
        place = marked.node.lineno, marked.node.col_offset + 1
        outcome = functools.partial(Outcome, function=marked.name, line=place[0], column=place[1])
        announce = functools.partial(self._tell, "call", place)
        announce()
        try:
            target = Target(file, marked, self._job.traces)
            call = search(target, Choice(), announce)
        except CannotMake as reason:
            return outcome("skipped", message=str(reason))
        except Exception as error:
            return outcome("error" if self._is_whole else "skipped", message=in_words(error))
        self._tell("variables", call.variables)
        if isinstance(call.error, NameError) and not self._is_whole:
            return outcome(
                "skipped", message=f"its file did not load whole: {in_words(call.error)}"
            )
        if not call.has_passed:
            return Explanation(target, call).outcome()
        for _, (name, value) in zip(range(_MOST_VARIANTS), _variants(target), strict=False):
            other = search(target, call.choice._replace(arguments=((name, value),)), announce)
            if (found := _judge(target, other)) is not None:
                return found._replace(message=f"with {name}={value!r}, {found.message}")
        return outcome("passed")


def _variants(target: Target) -> Iterator[tuple[str, Any]]:
    """Other values of the arguments that choose a branch."""
    for name, (hint, default) in target.parameters.items():
        core, _, is_optional = unwrapped(hint)
        values = alternatives(bool if isinstance(default, bool) else core)
        used = default if any(default is value for value in values) else [*values, None][0]
        yield from [(name, value) for value in values if value is not used]
        if name in target.signature.forms and (is_optional or default is None):
            yield name, None


def _judge(target: Target, call: Call) -> Outcome | None:
    """A variant may be one that no caller gives, so only a plain mistake counts."""
    if call.has_passed or (call.broadcast is None and "None" in str(call.error)):
        return None
    outcome = Explanation(target, call).outcome()
    return outcome if outcome.status == "error" else None


def _is_silenced(frame: FrameType) -> bool:
    return is_users(frame.f_code) and frame.f_lineno in _silenced_in(frame.f_code.co_filename)


@functools.cache
def _silenced_in(filename: str) -> set[int]:
    return silenced_lines("".join(linecache.getlines(filename)))
