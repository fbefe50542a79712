"""What a call that saves or maps a record writes: one file, a directory or an archive."""

from __future__ import annotations

from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from .._io.paths import FilePath

if TYPE_CHECKING:
    from .._io.format import Format, WriteOptions

_T = TypeVar("_T")


class TensorDictFuture(Future[_T]):
    """What `return_early=True` gives. The work has been done, so `result()` does not wait."""


def delivered(result: _T, num_threads: int, return_early: bool) -> _T:
    """The result; or a future of it, where tensordict gives one."""
    if not (return_early and num_threads > 1):
        return result
    future: Any = TensorDictFuture()
    future.set_result(result)
    return future  # type: ignore[no-any-return]


def either(path: _T | None, prefix: _T | None) -> _T | None:
    """The one argument that has two names."""
    if path is not None and prefix is not None:
        raise TypeError("path and prefix are the same argument; give one of them")
    return prefix if path is None else path


def tree_format(
    record: Any, path: FilePath, options: WriteOptions, archive: bool | None, by_default: bool
) -> Format | None:
    """That of a directory or an archive, if one is meant. None stands for a single file.

    With `by_default`, a new name that says no format means a directory, if one can hold the record.
    """
    from .._io import formats

    tdz, directory = formats.named("tdz"), formats.named("tensordict")
    is_named = formats.by_suffix(path) is tdz
    if archive or (archive is None and is_named):
        if not is_named and formats.by_suffix(path) is not None:
            formats.check_name(path, "tdz")
        return tdz
    if options.compression is not None:
        raise ValueError(f"{path}: compression is for archives. Name it .tdz, or pass archive=True")
    if is_named or formats.means_directory(path, by_default=False) or not options.robust_key:
        return directory
    is_new = by_default and formats.means_directory(path, by_default=True)
    return directory if is_new and fits_directory(record, options) else None


def has_lazy_stack(record: Any) -> bool:
    """Whether a record file would have to stack members, which a directory keeps apart."""
    return bool(record._members) or any(map(has_lazy_stack, record._children()))


def fits_directory(record: Any, options: WriteOptions) -> bool:
    """Whether a directory can hold a record in the way that is asked for."""
    from .._base.errors import ValidationError
    from .._io.formats.tensordict_dirs.writer import files_of

    try:
        return options.layout == "fields" and bool(files_of(record, options))
    except ValidationError:
        return False
