"""The names that a field may not take."""

import keyword
import unicodedata
from collections.abc import Container
from typing import Final

CONSTRUCTOR_ARGUMENTS: Final = frozenset({"batch_size", "device", "names"})
"""Never a field's name, even with `shadow`."""

# Users' classes depend on this list, so it does not grow: a field may hide any method added later.
RESERVED: Final = CONSTRUCTOR_ARGUMENTS | frozenset(
    """
    abs add add_ all any apply apply_ at batch_dims cat chunk clone copy cpu cuda del_ detach dim
    dims div div_ exclude fill_ flatten from_dict from_instance
    from_tensordict get is_locked items keys load
    lock_ masked_select mul mul_ ndim neg numel parse pin_memory pop pow pow_ rand replace reshape
    save select set set_ shape size split stack sub sub_ to to_dict to_instance
    to_tensordict unbind unlock_
    untyped update update_ validate values zero_ zeros
    """.split()  # noqa: SIM905
)


def name_problem(name: str, *, shadow: bool) -> str | None:
    """Why a field cannot have this name, and the fix; None if it can."""
    fix = (
        f'Write `{name.strip("_") or "field"}_: ... = field(key="{name}")` to store it as "{name}"'
    )
    if name.startswith("_"):
        return f"a field's name cannot start with an underscore. {fix}"
    if name in CONSTRUCTOR_ARGUMENTS:
        return f"{name!r} is an argument of every record's constructor. {fix}"
    if name in RESERVED and not shadow:
        return f"this field would hide the record's own `{name}`. {fix}, or pass shadow=True"
    return None


def attribute_name(key: str, taken: Container[str]) -> str:
    """A name that a field stored under any key can have."""
    letters = unicodedata.normalize("NFKC", key)
    name = "".join(char if f"a{char}".isidentifier() else "_" for char in letters).lstrip("_")
    name = name if name.isidentifier() else f"field_{name}"
    while name in RESERVED or name in taken or keyword.iskeyword(name):
        name += "_"
    return name
