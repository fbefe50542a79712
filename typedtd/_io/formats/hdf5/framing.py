"""Choosing the batch size of a file that may not state one."""

from __future__ import annotations

from ...._leaves import Shape, Tree, as_leaf
from ...._leaves.ops import common_start
from ...._record import BatchSize, Record, batch_of, to_batch


def framed(
    cls: type[Record], tree: Tree, batch_size: BatchSize | None, auto: bool, batch_dims: int | None
) -> tuple[Tree, Shape]:
    """The tree under the batch size that the caller asks for, or the file or class implies."""
    if batch_size is not None:
        batch = to_batch(batch_size)
    elif auto or batch_dims is not None:
        batch = (_shared_start(tree) or ())[:batch_dims]
    else:
        return tree, batch_of(cls, tree)
    return (_resized(tree, tree._batch, batch) if tree.batched else tree), batch


def _shared_start(tree: Tree) -> Shape | None:
    shared = None
    for entry in tree._data.values():
        shape = _shared_start(entry) if isinstance(entry, Tree) else as_leaf(entry)._extent()
        if shape is not None:
            shared = shape if shared is None else common_start(shared, shape)
    return shared


def _resized(tree: Tree, old: Shape, batch: Shape) -> Tree:
    """Nested records that had the root's batch size follow it; longer ones keep theirs."""
    if old == batch or not tree.batched or tree._batch != old:
        return tree
    entries = {
        key: _resized(entry, old, batch) if isinstance(entry, Tree) else entry
        for key, entry in tree._data.items()
    }
    names = tree.names and (*tree.names, *[None] * len(batch))[: len(batch)]
    kept = {name: getattr(tree, name) for name in ("undeclared", "unset", "version", "ragged")}
    return Tree(entries, batch, names, **kept)
