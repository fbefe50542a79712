"""Records to and from files."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from typing_extensions import Self

from .._errors import Fault, ValidationError
from .._formats import FilePath
from .._formats.maps import map_of
from .._layers import above
from .._leaves import Shape, Tree, as_leaf
from .._schema import Intake
from .buffers import zeroed
from .core import Core, Device, batch_of, to_device
from .interop.incoming import as_class
from .packed import pack, repacked

Layout: TypeAlias = Literal["fields"] | Literal["rows"]  # stubtest wants a union
"""Whether each field lies by itself, or each row's fields lie together."""


class Files(Core):
    """A record file is a safetensors file with the record's structure in its header."""

    __slots__ = ()

    def save(
        self,
        path: FilePath,
        *,
        layout: Layout = "fields",
        format: Literal["typedtd", "tensordict"] = "typedtd",
    ) -> Self:
        """Write the record as one file, without pickling. The old file survives any failure.

        Args:
            path: The file. A name that ends in .csv, .tsv, .json, .jsonl, .parquet, .arrow or .npz
                gets that format.
            layout: With "rows", the file holds packed rows, and loads as such.
            format: "tensordict" writes a directory that tensordict can load instead.
        """
        from .._formats.kinds import foreign_kind

        if format == "tensordict" and layout == "fields":
            from .interop import tensordict_dirs

            self._check_deeply()
            tensordict_dirs.write(self, path)
        elif format == "typedtd" and (kind := foreign_kind(path)):
            if checked_layout(layout) == "rows":
                raise ValueError(f"a {kind} file has no packed rows; name it .safetensors")
            self._check_deeply()
            record = self._densified(torch.strided)._aliased(lambda tensor: tensor.detach().cpu())
            above("_data").write_chunks([record], self._batch, path, kind)
        elif format == "typedtd":
            self._save(path, layout)
        else:
            raise ValueError(
                f"there is no format {format!r} with the layout {layout!r}. A file's suffix, such "
                "as .csv, chooses the others"
            )
        return self

    def _save(self, path: FilePath, layout: Any, blank: bool = False) -> None:
        from .._formats.writer import write_record

        record = self._dense() if self._is_remote else self
        record._check_deeply()
        if checked_layout(layout) == "rows" and getattr(record._data, "block", None) is None:
            source = record._dense()._aliased(torch.detach)
            record = pack(source, _nothing, copying=False) if blank else pack(source, zeroed)
        block = getattr(record._data, "block", None) if layout == "rows" else None
        write_record(record, path, block and (block.layout, block.buffer), blank)

    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        device: Device | None = None,
        verify: bool = False,
        allow_pickle: bool = False,
    ) -> Self:
        """Read a file that `save` wrote, or any data file or dataset, as a record of this class.

        Tensors are mapped copy-on-write: they are read when used, and writes never reach the file.
        An earlier version of the class is migrated. Other formats are told by their suffix.

        Args:
            path: The file, or a directory.
            device: Where to move the tensors.
            verify: Read the whole file now, and compare it with its checksums.
            allow_pickle: Unpickle the values of a tensordict directory, which can run any code.
        """
        from .._formats.kinds import format_of

        kind = format_of(path)
        if verify and kind not in ("safetensors", "dataset"):
            warnings.warn(f"{path} has no checksums to verify", stacklevel=2)
        if kind in ("safetensors", "tensordict"):
            record: Self = cls._opened(path, verify=verify, allow_pickle=allow_pickle)[0]
        else:
            record = above("_data").load_foreign(cls, path, verify)
        return record if device is None else record._moved(to_device(device))

    @classmethod
    def _opened(
        cls,
        path: FilePath,
        *,
        verify: bool = False,
        lazy: bool = False,
        writable: bool = False,
        allow_pickle: bool = False,
    ) -> tuple[Any, Any, Callable[[], None]]:
        """A record; and if it is writable, its map and what seals the file again."""
        from .._formats.kinds import format_of
        from .._formats.reader import RecordFile

        if os.path.isdir(path) and format_of(path) == "tensordict":  # noqa: PTH112
            from .interop import tensordict_dirs

            plain = tensordict_dirs.read(path, allow_pickle=allow_pickle, writable=writable)
            record = as_class(cls, plain, os.fspath(path))
            if writable:
                _check_mapped(record, path)
            return record, None, _nothing_to_do
        with RecordFile(path, outlined=verify) as file:
            if verify and file.has_checksums:
                file.verify()
            elif verify:
                warnings.warn(f"{file.path} has no checksums to verify", stacklevel=3)
            mapped, seal = file.share() if writable else (None, _nothing_to_do)
            record = _adopted(cls, file.read(cls._schema, lazy=lazy), path)
            if mapped is not None:
                _check_mapped(record, path)
                file.unseal(mapped)
        return (record if file.buffer is None else repacked(record, file.buffer)), mapped, seal


def checked_layout(layout: Any) -> Layout:
    """A user's layout."""
    if layout not in ("fields", "rows"):
        raise ValueError(f"the layout is 'fields' or 'rows', not {layout!r}")
    return layout  # type: ignore[no-any-return]


def _nothing(shape: Shape, dtype: torch.dtype, device: Any) -> Tensor:
    """Rows of zeros that take the memory of one."""
    return torch.zeros(shape[-1], dtype=dtype).expand(shape)


def _nothing_to_do() -> None:
    pass


def _adopted(cls: Any, tree: Tree, path: FilePath) -> Any:
    try:
        return cls._adopt(tree, batch_of(cls, tree), Intake())
    except ValidationError as error:
        raise ValidationError(error.errors, f"{os.fspath(path)} as {cls.__name__}") from None


def _check_mapped(record: Core, path: FilePath) -> None:
    """A default or a migration has made tensors whose writes would be lost."""
    for member in record._members:
        _check_mapped(member, path)
    entries = [] if record._members else list(record._data.items())
    for child in [entry for _, entry in entries if isinstance(entry, Core)]:
        _check_mapped(child, path)
    payloads = [((key,), as_leaf(entry)._payload()) for key, entry in entries]
    hint = "The file is of an earlier version of the class; run `typedtd migrate`"
    faults = [
        Fault(key, "a tensor in the file", "one that was made on loading", hint)
        for key, tensor in payloads
        if tensor is not None and tensor.numel() and map_of(tensor.untyped_storage()) is None
    ]
    if faults:
        raise ValidationError(faults, os.fspath(path))
