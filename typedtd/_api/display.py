"""A record's repr: its structure, never its tensors' values."""

from __future__ import annotations

import textwrap
from typing import Any, Literal, TypedDict

from torch import Tensor
from typing_extensions import Self, Unpack

from .._base.dtypes import dtype_name
from .._base.errors import dotted, suggest
from .._base.torch import has_storage, view_base
from .._leaves import Entry, describe
from .._record import Record


class PrintOptions(TypedDict, total=False):
    """The keywords of `set_printoptions`."""

    show_batch_size: bool
    show_device: bool
    show_is_shared: bool
    show_shape: bool
    show_dtype: bool
    show_field_device: bool
    show_field_is_shared: bool
    show_grad: bool
    show_is_contiguous: bool
    show_is_view: bool
    show_storage_size: bool
    plain: bool
    """Show each tensor's mean and standard deviation, which reads its values."""
    sort_keys: Literal["insertion", "alphabetical"]
    html: bool
    """Whether notebooks get a table."""


_options: dict[str, Any] = {
    **dict.fromkeys(PrintOptions.__annotations__, False),
    **dict.fromkeys(["show_batch_size", "show_device", "show_is_shared", "html"], True),
    **dict.fromkeys(
        ["show_shape", "show_dtype", "show_field_device", "show_field_is_shared"], True
    ),
    "sort_keys": "insertion",
}


class set_printoptions:  # noqa: N801
    """Choose what reprs show, from now on; or in a `with` statement, until its end."""

    def __init__(self, **options: Unpack[PrintOptions]) -> None:
        for name in options.keys() - _options.keys():
            raise TypeError(f"there is no print option {name!r}. {suggest(name, _options)}")
        if options.get("sort_keys", "insertion") not in ("insertion", "alphabetical"):
            raise ValueError("sort_keys is 'insertion' or 'alphabetical'")
        self._before = dict(_options)
        _options.update(options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        _options.update(self._before)


def get_printoptions() -> dict[str, Any]:
    """A copy of the options that are in force."""
    return dict(_options)


class DisplayMethods(Record):
    """Reprs for terminals and notebooks."""

    __slots__ = ()

    def _heading(self) -> tuple[str, str, str]:
        """The class's name, facts about the record, and a note on its storage."""
        tensors = self._tensors() if type(self._data) is dict else []
        facts = {
            f"batch_size={list(self._batch)}": _options["show_batch_size"],
            f"names={list(self._names or ())}": self._names,
            f"device={self._device}": self._device and _options["show_device"],
            "locked=True": self._traits and self._traits.locked,
            "is_shared=True": _options["show_is_shared"]
            and tensors
            and all(map(_is_shared, tensors)),
        }
        name = (self._kin if isinstance(self, self._kin) else type(self)).__name__
        note = "" if type(self._data) is dict else self._storage.note
        return name, ", ".join([fact for fact, shown in facts.items() if shown]), note

    def _list_shown(self) -> list[tuple[str, Entry]]:
        keys = sorted(self._data) if _options["sort_keys"] == "alphabetical" else self._data
        entry = self._data.__getitem__ if type(self._data) is dict else self._storage.outline
        return [(dotted((key,)), entry(key)) for key in keys]

    def __repr__(self) -> str:
        name, facts, note = self._heading()
        lines = [
            f"{key}: {e!r}," if isinstance(e, Record) else f"{key}: {_line(e)},"
            for key, e in self._list_shown()
        ]
        body = textwrap.indent("\n".join([*lines, *[f"{facts},"] * bool(facts)]), "    ")
        text = f"{name}(\n{body}\n)" if lines else f"{name}({facts})"
        return f"{text} <{note}>" if note else text

    def _repr_html_(self) -> str | None:
        import html

        if not _options["html"]:
            return None

        def cell(entry: Entry) -> str | None:
            is_record = isinstance(entry, DisplayMethods)
            return entry._repr_html_() if is_record else html.escape(_line(entry))

        name, facts, note = map(html.escape, self._heading())
        rows = "".join(
            f'<tr><th style="text-align:left;vertical-align:top">{html.escape(key)}</th>'
            f'<td style="text-align:left">{cell(entry)}</td></tr>'
            for key, entry in self._list_shown()
        )
        summary = f"<b>{name}</b> {facts}" + (f" <i>{note}</i>" if note else "")
        return f"<details open><summary>{summary}</summary><table>{rows}</table></details>"


def _is_shared(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and has_storage(tensor) and tensor.is_shared()  # type: ignore[no-untyped-call]


def _line(entry: Entry) -> str:
    if not isinstance(entry, Tensor) or entry.is_nested:
        return describe(entry)
    words = {
        "show_dtype": dtype_name(entry.dtype),
        "show_shape": str(list(entry.shape)),
        "show_field_device": "" if entry.is_cpu else f"on {entry.device}",
        "show_field_is_shared": "shared" * _is_shared(entry),
        "show_grad": "requires grad" * entry.requires_grad,
    }
    shown = [word for option, word in words.items() if _options[option] and word]
    if _options["show_is_contiguous"]:
        shown.append("contiguous" if entry.is_contiguous() else "strided")
    if _options["show_is_view"] and view_base(entry) is not entry:
        shown.append("view")
    if _options["show_storage_size"] and has_storage(entry):
        shown.append(f"in {entry.untyped_storage().nbytes():,} bytes")
    if _options["plain"] and entry.numel() and not (entry.is_meta or entry.is_complex()):
        values = entry.detach().float()
        shown.append(f"mean {values.mean():.4g} std {values.std(correction=0):.4g}")
    return " ".join(shown)
