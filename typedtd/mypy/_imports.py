"""Following a name through the modules that re-export it, so that dmypy sees them change.

dmypy compares aliases by their targets, which lack what `Annotated` adds. To it, importing another
alias of `Tensor` under the same name is no change, and it leaves the importers' symbols stale.
"""

from __future__ import annotations

from collections.abc import Iterator

from mypy import nodes
from mypy.semanal import SemanticAnalyzer
from mypy.util import correct_relative_import

from ._notes import trigger, write_note

_WATCHED = "__typedtd_watched__"


def exported(module: nodes.MypyFile, name: str, api: SemanticAnalyzer) -> nodes.SymbolNode | None:
    """What a name means in a module."""
    symbol = module.names.get(name)
    node = symbol.node if symbol else None
    if not (api.options.fine_grained_incremental and isinstance(node, nodes.TypeAlias)):
        return node
    seen = set()
    while (module.fullname, name) not in seen:
        seen.add((module.fullname, name))
        _watch(module, api)
        sources = list(_sources(module, name, api))
        if len(sources) != 1 or node.fullname == f"{module.fullname}.{name}":
            break
        module, name = sources[0]
        if isinstance(current := module.names[name].node, nodes.TypeAlias):
            node = current
    return node


def _watch(module: nodes.MypyFile, api: SemanticAnalyzer) -> None:
    """Depend on a symbol that the module loses whenever it is edited."""
    if module is not api.cur_mod_node:
        write_note(module, True, api, _WATCHED)
        api.add_plugin_dependency(trigger(module.fullname, _WATCHED))


def _sources(
    module: nodes.MypyFile, name: str, api: SemanticAnalyzer
) -> Iterator[tuple[nodes.MypyFile, str]]:
    """The modules that a name is imported from, and its name there."""
    for statement in module.imports:
        if isinstance(statement, nodes.ImportFrom):
            originals = [old for old, new in statement.names if (new or old) == name]
        elif isinstance(statement, nodes.ImportAll):
            originals = [name]
        else:
            continue
        home, _ = correct_relative_import(
            module.fullname, statement.relative, statement.id, module.is_package_init_file()
        )
        source = api.modules.get(home)
        if source and statement.is_top_level and not statement.is_unreachable:
            yield from [(source, original) for original in originals if original in source.names]
