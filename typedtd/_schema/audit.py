"""The full check: structure, values and validators, down through nested records."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.errors import Fault, ValidationError, mismatch, under
from .._leaves import Branch, Entry, Shape, Tree, check_batch, describe
from .._leaves.dense import to_tensor
from .._leaves.ops import bad_rows
from .model import Schema
from .objects import RecordSpec
from .spec import Scope, ValidationOptions


def audit(schema: Schema | None, branch: Branch, batch: Shape | None = None) -> list[Fault]:
    """Every fault of a record, or of a `Tree` that failed to become one."""
    return _Audit(schema, branch, branch._batch if batch is None else batch).faults


class _Audit:
    def __init__(self, schema: Schema | None, branch: Branch, batch: Shape) -> None:
        self.faults: list[Fault] = []
        self.sound = not isinstance(branch, Tree)
        """Whether validators can rely on the record's structure."""
        self._scope = Scope(batch)
        for at, member in enumerate(branch._members):
            inner = _Audit(member._schema, member, member._batch)
            self._check_nested(str(at), inner)
        if branch._members:
            return
        fields = schema.fields if schema else {}
        for key, field in fields.items():
            if key not in branch._data and not field.optional and not isinstance(branch, Tree):
                self._report_unsound([Fault((key,), field.spec.describe(), "nothing")])
        for key in branch._data:
            known = schema.earlier.get(key, key) if schema and isinstance(branch, Tree) else key
            self._check_entry(key, branch, fields[known].spec if known in fields else None)
        if schema and self.sound:
            for name in schema.validators:
                self.faults += _run_validator(branch, name)

    def _report_unsound(self, faults: list[Fault]) -> None:
        self.faults += faults
        self.sound = False

    def _check_entry(self, key: str, branch: Branch, spec: Any) -> None:
        scope = self._scope
        scope.key = key
        try:
            entry: Entry = branch._data[key]
            if isinstance(entry, Tree):
                declared = isinstance(spec, RecordSpec)
                batch = spec.batch_of(entry, scope.batch) if declared else entry._batch
                if declared:  # if it is sound by itself, its validators can run
                    with contextlib.suppress(ValidationError):
                        entry = spec.cls._adopt(entry, batch, ValidationOptions(scanning=False))
                self._check_nested(
                    key, _Audit(spec.cls._schema if declared else None, entry, batch)
                )
                return
            if spec is None:
                check_batch(entry, scope.batch)
            else:
                entry = spec.admit(entry, scope)
        except ValidationError as error:
            self._report_unsound(under(key, error.errors))
            return
        try:
            if isinstance(entry, Branch):
                self._check_nested(key, _Audit(entry._schema, entry, entry._batch))
            elif spec is not None:
                spec.scan(entry, len(scope.batch))
        except ValidationError as error:
            self.faults += under(key, error.errors)

    def _check_nested(self, key: str, inner: _Audit) -> None:
        self.faults += under(key, inner.faults)
        self.sound &= inner.sound


def _run_validator(record: Branch, name: str) -> list[Fault]:
    method = getattr(record, name)
    expected = f"{name}() to pass"
    hint = (inspect.getdoc(method) or "").partition("\n")[0].rstrip(".")
    try:
        verdict = method()
    except ValidationError as error:
        return error.errors
    except (ValueError, AssertionError) as error:
        return mismatch(expected, f"{type(error).__name__}: {error}".rstrip(": ."), hint).errors
    if verdict is None or verdict is record:
        return []
    if isinstance(verdict, (list, tuple, np.ndarray)):
        with torch.device("cpu"):
            verdict = to_tensor(verdict) if len(verdict) else torch.ones(record._batch).bool()
    if not isinstance(verdict, Tensor) or verdict.ndim == 0:
        return [] if verdict else mismatch(expected, "False", hint).errors
    batch = record._batch
    if verdict.dtype is not torch.bool or verdict.is_nested or verdict.shape[: len(batch)] != batch:
        raise TypeError(
            f"the validator {name}() returned {describe(verdict)}; a tensor must be boolean, "
            f"dense, and start with the batch size {list(batch)}"
        )
    bad = ~verdict[..., None].flatten(len(batch)).all(-1)
    return bad_rows(bad, expected, "False", hint).errors if bad.any() else []
