"""A record's repr: its structure, never its tensors' values."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from .._errors import dotted
from .._leaves import Branch, describe


def outline(branch: Branch, title: str, facts: Sequence[str], note: str = "") -> str:
    """One line per entry, nested ones indented, then a line of facts."""
    lines = [
        f"{dotted((key,))}: {entry!r},"
        if isinstance(entry, Branch)
        else f"{dotted((key,))}: {describe(entry)},"
        for key, entry in branch._data.items()
    ]
    body = "\n".join([*lines, ", ".join(facts) + ","])
    text = (
        f"{title}(\n{textwrap.indent(body, '    ')}\n)" if lines else f"{title}({', '.join(facts)})"
    )
    return f"{text} <{note}>" if note else text
