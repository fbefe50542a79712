"""Which hook runs where. mypy asks for every name in the program, so each answer is quick."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path

from mypy import nodes
from mypy.plugin import (
    AnalyzeTypeContext,
    AttributeContext,
    ClassDefContext,
    FunctionContext,
    FunctionSigContext,
    MethodContext,
    Plugin,
    ReportConfigContext,
)
from mypy.types import FunctionLike, Type

from ._annotations import TENSOR
from ._calls import construct, join_signature
from ._declarations import analyse_tensor, declare
from ._keys import assign_attribute
from ._methods import HOOKS
from ._records import is_standard, is_typed

_JOINS = {f"torch._C._VariableFunctions.{n}" for n in ("stack", "cat", "concat", "concatenate")}


class _Plugin(Plugin):
    def _find_class(self, fullname: str) -> nodes.TypeInfo | None:
        if "." not in fullname or fullname.startswith(("torch.", "builtins.", "typing.")):
            return None
        symbol = self.lookup_fully_qualified(fullname)
        return symbol.node if symbol and isinstance(symbol.node, nodes.TypeInfo) else None

    def _is_typed(self, fullname: str) -> bool:
        info = self._find_class(fullname)
        return info is not None and is_typed(info)

    def get_type_analyze_hook(self, fullname: str) -> Callable[[AnalyzeTypeContext], Type] | None:
        return analyse_tensor if fullname == TENSOR and self._is_tensor_ready() else None

    def _is_tensor_ready(self) -> bool:
        """False while torch itself is analysed, when Tensor may still be a placeholder."""
        symbol = self.lookup_fully_qualified(TENSOR)
        return symbol is not None and isinstance(symbol.node, nodes.TypeInfo)

    def get_base_class_hook(self, fullname: str) -> Callable[[ClassDefContext], None] | None:
        return declare if self._is_typed(fullname) else None

    def get_function_signature_hook(
        self, fullname: str
    ) -> Callable[[FunctionSigContext], FunctionLike] | None:
        return join_signature if fullname in _JOINS else None

    def get_function_hook(self, fullname: str) -> Callable[[FunctionContext], Type] | None:
        return construct if self._is_typed(fullname) else None

    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        owner, _, name = fullname.rpartition(".")
        if name not in HOOKS or (info := self._find_class(owner)) is None:
            return None
        return HOOKS[name] if is_standard(info, name, self._modules or {}) else None

    def get_attribute_hook(self, fullname: str) -> Callable[[AttributeContext], Type] | None:
        return assign_attribute if self._is_typed(fullname.rpartition(".")[0]) else None

    def report_config_data(self, ctx: ReportConfigContext) -> str:
        return _DIGEST


def _digest() -> str:
    """Changes with the plugin, of which mypy itself watches only the entry module."""
    here = Path(__file__).parent
    shared = [here.parent / f"_base/{name}.py" for name in ("key_methods", "reserved", "shapes")]
    sources = [*sorted(here.glob("*.py")), *shared]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


_DIGEST = _digest()


def plugin(version: str) -> type[Plugin]:
    """The entry point that mypy looks for."""
    return _Plugin
