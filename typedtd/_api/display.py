"""A record's repr: its structure, never its tensors' values."""

from __future__ import annotations

import textwrap
from typing import Any

import torch
from torch import Tensor

from .._base.dtypes import dtype_name
from .._base.errors import dotted
from .._base.torch import has_storage, view_base
from .._io.maps import in_shared_memory
from .._leaves import Entry, describe
from .._record import Record
from .print_options import options


class DisplayMethods(Record):
    """Reprs for terminals and notebooks."""

    __slots__ = ()

    def _class_name(self) -> str:
        return (self._kin if isinstance(self, self._kin) else type(self)).__name__

    def _holds_shared(self) -> bool:
        tensors = self._tensors() if type(self._data) is dict else []
        return bool(tensors) and all(map(_is_shared, tensors))

    def _heading(self) -> tuple[str, str, str]:
        """The class's name, facts about the record, and a note on its storage."""
        facts = {
            f"batch_size={list(self._batch)}": options["show_batch_size"],
            f"names={list(self._names or ())}": self._names,
            f"device={self._device}": self._device and options["show_device"],
            "locked=True": self._traits and self._traits.locked,
            "is_shared=True": options["show_is_shared"] and self._holds_shared(),
        }
        note = "" if type(self._data) is dict else self._storage.note
        return self._class_name(), ", ".join([fact for fact, shown in facts.items() if shown]), note

    def _list_shown(self) -> list[tuple[str, Entry]]:
        keys, order = list(self._data), options["sort_keys"]
        if order != "insertion":
            keys.sort(key=order if callable(order) else None)
        entry = self._data.__getitem__ if type(self._data) is dict else self._storage.outline
        return [(dotted((key,)), entry(key)) for key in keys]

    def __repr__(self) -> str:
        if not options["compact"]:
            return self._write_long()
        name, facts, note = self._heading()
        lines = [f"{key}: {_brief(entry)}," for key, entry in self._list_shown()]
        body = _indent("\n".join([*lines, *[f"{facts},"] * bool(facts)]))
        text = f"{name}(\n{body}\n)" if lines else f"{name}({facts})"
        return f"{text} <{note}>" if note else text

    def _write_long(self) -> str:
        entries = ",\n".join([f"{key}: {_long(entry)}" for key, entry in self._list_shown()])
        facts = {
            f"fields={{\n{_indent(entries)}}}": True,
            f"batch_size={torch.Size(self._batch)}": options["show_batch_size"],
            f"device={self._device}": options["show_device"],
            f"is_shared={self._holds_shared()}": options["show_is_shared"],
            f"stack_dim={getattr(self._data, 'dim', None)}": self._is_lazy,
        }
        body = ",\n".join([fact for fact, shown in facts.items() if shown])
        return f"{self._class_name()}(\n{_indent(body)})"

    def _repr_html_(self) -> str | None:
        import html

        if not (options["html"] and options["compact"]):
            return None

        def cell(entry: Entry) -> str | None:
            is_record = isinstance(entry, DisplayMethods)
            return entry._repr_html_() if is_record else html.escape(_brief(entry))

        name, facts, note = map(html.escape, self._heading())
        rows = "".join(
            f'<tr><th style="text-align:left;vertical-align:top">{html.escape(key)}</th>'
            f'<td style="text-align:left">{cell(entry)}</td></tr>'
            for key, entry in self._list_shown()
        )
        summary = f"<b>{name}</b> {facts}" + (f" <i>{note}</i>" if note else "")
        return f"<details open><summary>{summary}</summary><table>{rows}</table></details>"


def _indent(text: str) -> str:
    return textwrap.indent(text, "    ")


def _is_shared(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and in_shared_memory(tensor)


def _brief(entry: Entry) -> str:
    if isinstance(entry, Record):
        return repr(entry)
    if not isinstance(entry, Tensor) or entry.is_nested:
        return describe(entry)
    words = {
        dtype_name(entry.dtype): options["show_dtype"],
        str(list(entry.shape)): options["show_shape"],
        f"on {entry.device}": options["show_field_device"] and not entry.is_cpu,
        "shared": options["show_field_is_shared"] and _is_shared(entry),
    }
    return " ".join([word for word, shown in words.items() if shown])


def _long(entry: Entry) -> str:
    if not isinstance(entry, Tensor) or entry.is_nested:
        return _brief(entry)
    facts = {
        "show_shape": f"shape={entry.shape}",
        "show_field_device": f"device={entry.device}",
        "show_dtype": f"dtype={entry.dtype}",
        "show_field_is_shared": f"is_shared={_is_shared(entry)}",
        "show_grad": f"requires_grad={entry.requires_grad}",
    }
    shown = [fact for option, fact in facts.items() if options[option]]
    if options["show_is_contiguous"]:
        shown.append(f"is_contiguous={entry.is_contiguous()}")
    if options["show_is_view"]:
        shown.append(f"is_view={view_base(entry) is not entry}")
    if options["show_storage_size"] and has_storage(entry):
        shown.append(f"storage_size={entry.untyped_storage().nbytes()}")
    if options["plain"] and entry.numel() and not (entry.is_meta or entry.is_complex()):
        shown.append(_statistics(entry.detach()))
    return f"{type(entry).__name__}({', '.join(shown)})"


def _statistics(tensor: Tensor) -> str:
    if not tensor.is_floating_point():
        values = tensor.cpu().numpy()  # torch has no extremes of wide unsigned integers
        return f"min={values.min()}, max={values.max()}"
    wide = tensor.float() if tensor.element_size() < 4 else tensor
    return f"mean={wide.mean():.4g}, std={wide.std(correction=0):.4g}"
