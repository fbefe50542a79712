"""Records to and from files."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import Self

from .._io.doubts import check_trusted
from .._io.paths import FilePath, check_name
from .._leaves import Shape
from .._record import Device, Record, to_device
from .._storage.buffers import zeroed
from .._storage.packed import Layout, checked_layout, pack


class Files(Record):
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

        A mapped record that is saved to its own file is written to the disk, and stays mapped.

        Args:
            path: The file. A name that ends in .csv, .tsv, .json, .jsonl, .parquet, .arrow or .npz
                gets that format, and the name of any other format is refused.
            layout: With "rows", the file holds packed rows, and loads as such.
            format: "tensordict" writes a directory that tensordict can load instead.
        """
        from .._io.kinds import foreign_kind

        check_trusted(self)
        if format == "tensordict" and layout == "fields":
            from .._io.formats import tensordict_dirs

            self._check_deeply()
            tensordict_dirs.write(self, path)
        elif format == "typedtd" and (kind := foreign_kind(path)):
            if checked_layout(layout) == "rows":
                raise ValueError(f"a {kind} file has no packed rows; name it .safetensors")
            self._check_deeply()
            record = self._densified(torch.strided)._aliased(lambda tensor: tensor.detach().cpu())
            from .._io.writing import write_chunks

            write_chunks([record], self._batch, path, kind)
        elif format == "typedtd":
            self._save(path, layout)
        else:
            raise ValueError(
                f"there is no format {format!r} with the layout {layout!r}. A file's suffix, such "
                "as .csv, chooses the others"
            )
        return self

    def _save(self, path: FilePath, layout: Any, blank: bool = False) -> None:
        from .._io.opening import saved_in_place
        from .._io.recordfile.writer import write_record

        check_name(path, "safetensors")
        check_trusted(self)
        record = self._dense() if self._is_remote else self
        record._check_deeply()
        if saved_in_place(record, path, checked_layout(layout)):
            return
        if layout == "rows" and getattr(record._data, "block", None) is None:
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
        mmap: bool = False,
        verify: bool = True,
        allow_pickle: bool = False,
    ) -> Self:
        """Read a file that `save` wrote, or any data file or dataset, as a record of this class.

        The record is in memory, and has been compared with the checksums that the file has. An
        earlier version of the class is migrated. Other formats are told by their suffix.

        Args:
            path: The file, or a directory.
            device: Where to move the tensors.
            mmap: Map a safetensors file or a tensordict directory copy-on-write, so that it may be
                larger than memory. The file must then stay as it is while the record lives.
            verify: False opens a file that fails its checksums, or was not closed. With `mmap`, it
                also skips reading the data.
            allow_pickle: Unpickle the values of a tensordict directory, which can run any code.
        """
        from .._io.kinds import format_of
        from .._io.opening import read_anyway, read_directory, read_file

        kind = format_of(path)

        def read(verify: bool) -> Any:
            if kind == "safetensors":
                record = read_file(cls, path, verify=verify, mmap=mmap)
            elif kind == "tensordict":
                record = read_directory(cls, path, mmap=mmap, allow_pickle=allow_pickle)
            else:
                from .._io.reading import load_foreign

                record = load_foreign(cls, path, verify)
            return record if device is None else record._moved(to_device(device))

        stays_mapped = mmap and kind == "safetensors" and device is None
        loaded: Self = read(verify) if verify or stays_mapped else read_anyway(read)
        return loaded


def _nothing(shape: Shape, dtype: torch.dtype, device: Any) -> Tensor:
    """Rows of zeros that take the memory of one."""
    return torch.zeros(shape[-1], dtype=dtype, device="cpu").expand(shape)
