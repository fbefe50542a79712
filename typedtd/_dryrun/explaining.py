"""A failed call in words, at its place in the marked function."""

from __future__ import annotations

import ast
import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._base.errors import ValidationError
from .calling import Call, Target
from .describing import described
from .judging import excuse, is_out_of_memory
from .marks import column_of
from .results import Outcome
from .watching import Broadcast, Place, is_users

_MOST_VALUES, _LONGEST, _LONGEST_CODE = 4, 400, 40


def in_words(error: BaseException | None) -> str:
    """An error on one line."""
    if is_out_of_memory(error):
        return "it needs more memory than a dry run allows"
    if isinstance(error, ValidationError):
        subject = f"{error.subject}: " * bool(error.subject)
        return subject + "; ".join(map(str, error.errors[:_MOST_VALUES]))
    text = error.args[0] if isinstance(error, KeyError) and " " in str(error.args[:1]) else error
    text = " ".join(str(text).partition("\n\n")[0].split()).rstrip(".")
    text = text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
    if type(error) is RuntimeError and text:
        return text
    return f"{type(error).__name__.lstrip('_')}{': ' * bool(text)}{text}"


class Explanation:
    """Of a call that has not passed."""

    def __init__(self, target: Target, call: Call) -> None:
        self._target, self._call, self._dimensions = target, call, target.dimensions
        function, path = target.marked.node, str(target.file.path)
        self._own = [place for place in call.stack if is_users(place.code)]
        within = [
            place
            for place in self._own
            if place.code.co_filename == path
            and function.lineno <= place.line <= (function.end_lineno or 0)
        ]
        self._place = within[-1] if within else None
        returned = call.trace and call.trace.returned
        self._node: Any = self._node_at(self._place) if self._place else returned or function

    def outcome(self) -> Outcome:
        """An error, unless there is an excuse."""
        call, lines, node = self._call, self._target.file.lines, self._node
        message = self._of_broadcast(call.broadcast) if call.broadcast else self._of_error()
        origin, inner = None, self._own[-1] if self._own else None
        if inner is not None and inner is not self._place:
            origin = inner.line if inner.code.co_filename == str(self._target.file.path) else None
            where = "line " if origin else f"{Path(inner.code.co_filename).name}:"
            message += f" (in `{inner.code.co_name}`, {where}{inner.line})"
        if call.trace is None:
            message = f"its arguments cannot be made: {message}"
        reason = excuse(call, message)
        column = column_of(lines, node.lineno, node.col_offset)
        end = node.end_lineno, column_of(lines, node.end_lineno, node.end_col_offset)
        return Outcome(
            "skipped" if reason else "error",
            self._target.marked.name,
            node.lineno,
            column,
            reason or message,
            None if node is self._target.marked.node else end,
            origin,
        )

    def _node_at(self, place: Place) -> Any:
        """The expression that was being evaluated; before Python 3.11, the statement."""
        function = self._target.marked.node
        nodes = [node for node in ast.walk(function) if isinstance(node, (ast.expr, ast.stmt))]
        positions: Any = getattr(place.code, "co_positions", list)()
        span = next(itertools.islice(positions, place.step // 2, None), None)
        ending = [n for n in nodes if span and (n.end_lineno, n.end_col_offset) == span[1::2]]
        # A method's call, on a line of its own, is said to start at the method's name.
        around = [n for n in ending if (n.lineno, n.col_offset) <= span[0::2]]  # type: ignore[index]
        if around:
            return around[-1]
        spanning = [n for n in nodes if n.lineno <= place.line <= (n.end_lineno or 0)]
        return [node for node in spanning if isinstance(node, ast.stmt)][-1]

    def _of_broadcast(self, broadcast: Broadcast) -> str:
        one, other = broadcast.operands
        names = self._name_operands(broadcast.operation.tensors)
        first = f"{names.get(id(one), 'one operand')} is {described(one, self._dimensions)}"
        second = described(other, self._dimensions)
        second = second.partition(" ")[2] if one.dtype is other.dtype else second
        result = self._dimensions.spell(torch.broadcast_shapes(one.shape, other.shape))  # type: ignore[no-untyped-call]
        return (
            f"{first} and {names.get(id(other), 'the other')} is {second}, so the result is "
            f"{result}. Squeeze the extra dimension; or if all pairs are meant, give both one "
            "rank, as in `x[:, None] - x[None]`"
        )

    def _of_error(self) -> str:
        error, operation = self._call.error, self._call.operation
        text = in_words(error)
        if isinstance(error, ValidationError):
            text = re.sub(r"(\w)=\d+(?=[],])", r"\1", text)
            text = re.sub(r"\[([\w, ]*\d[\w, ]*)\]", self._spell_list, text)
        if isinstance(error, (KeyError, AttributeError, NameError)) or self._place is None:
            return text + self._legend(text)
        facts = {}
        if operation is not None:
            names = self._name_operands(operation.tensors)
            for at, tensor in enumerate(operation.tensors):
                if id(tensor) in names or not isinstance(tensor, torch.nn.Parameter):
                    name = names.get(id(tensor), f"operand {at + 1} of `{operation.name}`")
                    facts[name] = tensor
        if not any(name.startswith("`") for name in facts):
            known = {id(value) for value in facts.values()}
            facts |= {n: v for n, v in self._variables(self._node) if id(v) not in known}
        listed = [f"{name} is {described(v, self._dimensions)}" for name, v in facts.items()]
        text += self._legend(text) + ". " * bool(listed) + ", ".join(listed[:_MOST_VALUES])
        is_rank = isinstance(error, IndexError) or "unpack" in text
        return ". ".join([text, *list(self._target.maker.assumptions)[:is_rank]])

    def _spell_list(self, match: re.Match[str]) -> str:
        words = [word.strip() for word in match[1].split(",")]
        named = [(w.isdigit() and self._dimensions.name_of(int(w))) or w for w in words]
        return f"[{', '.join(named)}]"

    def _legend(self, text: str) -> str:
        """What the sizes in torch's message stand for."""
        sizes = dict.fromkeys(int(n) for n in re.findall(r"(?<![a-wyzA-Z\d.])\d{1,9}", text))
        named = [f"{n} is {name}" for n in sizes if (name := self._dimensions.name_of(n))]
        return f" ({', '.join(named)})" * bool(named and "Errno" not in text)

    def _name_operands(self, tensors: list[Tensor]) -> dict[int, str]:
        """By their ids: the code that gave each, as far as that can be told."""
        node: Any = self._node
        sides: list[Any]
        names = {id(value): name for name, value in self._variables(node)}
        if isinstance(node, ast.BinOp):
            sides = [node.left, node.right]
        elif isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
        elif isinstance(node, ast.AugAssign):
            sides = [node.target, node.value]
        elif isinstance(node, ast.Call):
            receiver = getattr(node.func, "value", None)
            is_function = receiver is None or type(self._value_of(receiver)) is type(torch)
            sides = [*[receiver] * (not is_function), *node.args, *[k.value for k in node.keywords]]
            sides = [item for side in sides for item in getattr(side, "elts", [side])]
            sides = [side for side in sides if not self._is_no_tensor(side)]
        else:
            sides = []
        between = self._call.stack[self._call.stack.index(self._place) + 1 :] if self._place else []
        is_direct = not any("modules" in p.code.co_filename or is_users(p.code) for p in between)
        is_direct &= not any("distributions" in place.code.co_filename for place in between)
        if is_direct and len(sides) == len(tensors):
            for side, tensor in zip(sides, tensors, strict=True):
                names.setdefault(id(tensor), _quoted(side))
        return names

    def _is_no_tensor(self, node: Any) -> bool:
        is_literal = isinstance(getattr(node, "operand", node), ast.Constant)
        return is_literal or not isinstance(self._value_of(node), Tensor | None)

    def _variables(self, node: ast.AST) -> Iterator[tuple[str, Any]]:
        """The tensors and records that some code spells as names, attributes or keys."""
        value = self._value_of(node)
        if described(value, self._dimensions):
            yield _quoted(node), value
        elif not isinstance(node, ast.stmt) or node is self._node:
            for child in ast.iter_child_nodes(node):
                yield from self._variables(child)

    def _value_of(self, node: Any) -> Any:
        if isinstance(node, ast.Name) and self._place:
            return self._place.variables.get(node.id)
        with contextlib.suppress(Exception):
            if isinstance(node, ast.Attribute):
                return getattr(self._value_of(node.value), node.attr)
            if isinstance(node, ast.Subscript):
                return self._value_of(node.value)[ast.literal_eval(node.slice)]
        return None


def _quoted(node: ast.AST) -> str:
    text = ast.unparse(node)
    half = _LONGEST_CODE // 2
    return f"`{text}`" if len(text) <= _LONGEST_CODE else f"`{text[:half]}...{text[-half:]}`"
