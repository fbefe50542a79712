"""One call of a marked function, on made-up arguments."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import functools
import inspect
import itertools
import random
from collections.abc import Callable
from pathlib import Path
from types import FrameType, ModuleType
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch

from .._base.shapes import spell
from .._schema.signatures import Signature, evaluated
from .examples import Example
from .loading import compiled
from .making import Maker
from .marks import Marked
from .results import Local
from .sizes import Choice, Dimensions
from .tensors import CannotMake
from .tracing import Trace
from .watching import Broadcast, Operation, Place, Watch

_EMPTY = inspect.Parameter.empty
_MOST_ITEMS = 3
"""That are taken from a generator."""


class File(NamedTuple):
    """A file that has been loaded."""

    path: Path
    tree: ast.Module
    lines: list[str]
    integers: list[int]
    """Those that it spells."""
    module: ModuleType
    examples: list[Example]
    is_silenced: Callable[[FrameType], bool]


class Call(NamedTuple):
    """What came of one call."""

    choice: Choice
    progress: int
    error: BaseException | None
    broadcast: Broadcast | None
    """One that came before any error."""
    operation: Operation | None
    """The one that raised."""
    stack: list[Place]
    """Where it went wrong, from the outermost frame."""
    trace: Trace | None
    """None if it went wrong while the arguments were made."""
    guessed: list[str]
    offsets: dict[int, tuple[str, int]]

    @property
    def has_passed(self) -> bool:
        """Whether nothing went wrong."""
        return self.error is None and self.broadcast is None

    @property
    def variables(self) -> list[Local]:
        """Those that were described."""
        return self.trace.variables if self.trace else []


class Target:
    """A marked function, and the way to call it."""

    def __init__(self, file: File, marked: Marked, traces: bool) -> None:
        self.file, self.marked, self._traces = file, marked, traces
        self.parameters: dict[str, tuple[Any, Any]] = {}
        """The annotation and the default of each, and of each variable of an outer function."""
        self._owner: Any = None
        is_local = any(not isinstance(scope, ast.ClassDef) for scope in marked.scopes)
        self._enclose = self._lift() if is_local else None
        member = self._enclose(*[None] * len(self.parameters)) if self._enclose else self._find()
        self._free, self._member = list(self.parameters), member
        self.signature = _signature_of(member, marked)
        self.signature.prepare()
        for name, p in self.signature.parameters.items():
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) or name in self.signature.forms:
                self.parameters[name] = self.signature.hints.get(name, _EMPTY), p.default
        self._first = next(iter(self.signature.parameters), "")
        if self._owner is not None and isinstance(member, classmethod):
            self.parameters.pop(self._first, None)
        elif self._owner is not None and not isinstance(member, staticmethod):
            declared = getattr(self.signature.forms.get(self._first), "dims", None)
            hint = self._owner if declared is None else Annotated[self._owner, spell(declared)]
            self.parameters[self._first] = hint, _EMPTY
        self.dimensions = Dimensions(file.integers)
        self.maker = Maker(marked.name, self.signature, file.examples, self.dimensions)

    def _find(self) -> Any:
        member: Any = self.file.module
        for scope in (*self.marked.scopes, self.marked.node):
            self._owner = member if isinstance(member, type) else None
            if (member := vars(member).get(scope.name)) is None:
                raise CannotMake(f"loading the file does not define `{scope.name}`")
        return member

    def _lift(self) -> Callable[..., Any]:
        """A function that takes the outer variables of a nested function, and gives that."""
        node, scopes = self.marked
        if isinstance(scopes[-1], ast.ClassDef):
            raise CannotMake("its class is defined within a function")
        codes = [compiled(self.file.tree, scopes[0], self.file.path)]
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
        first = min(each.lineno for each in (node, *node.decorator_list))
        own = next(c for c in codes if (c.co_name, c.co_firstlineno) == (node.name, first))
        for name in [name for name in own.co_freevars if name != node.name]:
            self.parameters[name] = _declaration(name, scopes[-1], vars(self.file.module))
        outer: Any = ast.parse(f"def enclose({', '.join(self.parameters)}): return {node.name}")
        outer.body[0].body.insert(0, node)
        names: dict[str, Any] = {}
        exec(compiled(self.file.tree, outer.body[0], self.file.path), vars(self.file.module), names)  # noqa: S102
        return names["enclose"]  # type: ignore[no-any-return]

    def call(self, choice: Choice) -> Call:
        """Raises `CannotMake`, and nothing that the function raises."""
        self.dimensions.choose(choice)
        trace, error = None, None
        watch = Watch(self.dimensions, self.maker.tensors.guesses, self.file.is_silenced)
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(0)
        try:
            values = self.maker.arguments(self.parameters)
            code, described = self.signature.function.__code__, self.dimensions
            trace = Trace(
                code, self.marked.node, self.file.lines, described if self._traces else None
            )
            with torch.enable_grad(), watch, trace.following():
                _finish(self._invoke(values))
        except CannotMake:
            raise
        except BaseException as raised:
            error = raised
        stack = watch.broadcast.stack if watch.broadcast else _stack_of(error)
        operation = watch.failed[1] if watch.failed and watch.failed[0] is error else None
        progress = len(watch.reached) + (trace is not None)
        return Call(
            choice,
            progress,
            error,
            watch.broadcast,
            operation,
            stack,
            trace,
            list(watch.guessed),
            self.dimensions.offsets,
        )

    def return_to(self, call: Call) -> None:
        """Let sizes have the names that they had in an earlier call."""
        self.dimensions.choice, self.dimensions.offsets = call.choice, call.offsets

    def _invoke(self, values: dict[str, Any]) -> Any:
        member, args, kwargs = self._member, [], {}
        if self._enclose:
            member = self._enclose(*[values[name] for name in self._free])
        for name, p in self.signature.parameters.items():
            if name in values and p.kind is p.KEYWORD_ONLY:
                kwargs[name] = values[name]
            elif name in values and p.kind is not p.VAR_KEYWORD:
                args += [values[name]] * (1 + (p.kind is p.VAR_POSITIONAL))
        if isinstance(member, (classmethod, staticmethod)):
            member = member.__get__(None, self._owner)
        elif isinstance(member, (property, functools.cached_property)):
            member = member.__get__
        return member(*args, **kwargs)


def _declaration(name: str, scope: ast.AST, module: dict[str, Any]) -> tuple[Any, Any]:
    """The annotation of a function's variable, or else the literal that it is first assigned."""
    for node in ast.walk(scope):
        spelled = getattr(node, "arg", None) or getattr(getattr(node, "target", None), "id", None)
        if spelled == name and (hint := getattr(node, "annotation", None)):
            return evaluated(ast.unparse(hint), module, {}), _EMPTY
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            with contextlib.suppress(ValueError):
                return _EMPTY, ast.literal_eval(node.value)
    return _EMPTY, _EMPTY


def _signature_of(member: Any, marked: Marked) -> Signature:
    """Other decorators may stand above `checked`."""
    for attribute in ("fget", "func", "__func__"):
        member = getattr(member, attribute, member)
    found = inspect.unwrap(member, stop=lambda each: hasattr(each, "_typedtd_signature"))
    signature: Signature | None = getattr(found, "_typedtd_signature", None)
    node = marked.node
    first = min(each.lineno for each in (node, *node.decorator_list))
    if signature is None or signature.function.__code__.co_firstlineno != first:
        raise CannotMake("another decorator, or a later definition, hides it")
    return signature


def _finish(result: Any) -> None:
    """The body of a generator, or of a coroutine, runs only when it is asked to."""
    if inspect.isgenerator(result):
        list(itertools.islice(result, _MOST_ITEMS))
    elif inspect.iscoroutine(result):
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            loop.run_until_complete(result)


def _stack_of(error: BaseException | None) -> list[Place]:
    places, entry = [], error and error.__traceback__
    while entry:
        places.append(Place.of(entry.tb_frame, entry.tb_lasti, entry.tb_lineno))
        entry = entry.tb_next
    return places
