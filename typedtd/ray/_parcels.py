"""Sending work to workers: its classes only once, and its credentials to nowhere else."""

from __future__ import annotations

import copyreg
import dataclasses
import functools
import io
import pickle
import pkgutil
from typing import Any, Generic, TypeVar

import ray
from ray import cloudpickle

from .._io.remote.access import Access
from .._leaves import Leaf, from_node
from .._values.strings import Strings

_T = TypeVar("_T")

# A copy of it would give a default to each field of a dataclass that cloudpickle sends whole.
copyreg.pickle(
    type(dataclasses.MISSING), lambda _: (pkgutil.resolve_name, ("dataclasses:MISSING",))
)


class Classes:
    """Those that an object needs. Later pickles, in either direction, hold only their numbers.

    A class that a worker cannot import is pickled whole, which is slow. On its way back, it would
    also overwrite the attributes of the original.
    """

    def __init__(self, sample: object) -> None:
        pickler = _Pickler(file := io.BytesIO(), [])
        pickler.dump(sample)
        self._own: list[type] | None = list(pickler.met.values())
        pickler.dump(self._own)
        self._reference = ray.put(file.getvalue())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_own": None}

    def _members(self) -> list[type]:
        return _fetched(self._reference) if self._own is None else self._own

    def dumps(self, contents: object) -> bytes:
        """A pickle, with any credentials."""
        _Pickler(file := io.BytesIO(), self._members()).dump(contents)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        """What `dumps` was given, in any process of the cluster."""
        return _Unpickler(io.BytesIO(data), self._members()).load()


@functools.lru_cache(16)
def _fetched(reference: Any) -> Any:
    unpickler = _Unpickler(io.BytesIO(ray.get(reference)), [])
    unpickler.load()  # the sample, which the list refers to
    return unpickler.load()


def _numbered(at: int) -> type:
    """Stands for a class in a pickle. `_Unpickler` puts its own list in its place."""
    raise pickle.UnpicklingError(f"class {at} is known only to the Classes that pickled it")


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, sent: list[type]) -> None:
        super().__init__(file)
        self._sent = sent

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._sent.__getitem__ if found is _numbered else found


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, sent: list[type]) -> None:
        super().__init__(file)
        self._numbers = {id(cls): at for at, cls in enumerate(sent)}
        self.met: dict[int, type] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Access):  # whose own pickle has no credentials
            return Access, (obj.links, obj.options)
        is_rows = isinstance(obj, Leaf) and getattr(obj, "_kind", "") == "rows"
        if is_rows and not isinstance((node := obj._to_node()).values, Strings):
            return from_node, (node,)  # its own pickle forgets the Arrow type of its values
        if id(obj) in self._numbers:
            return _numbered, (self._numbers[id(obj)],)
        if isinstance(obj, type) and obj.__module__ != "builtins":
            self.met[id(obj)] = obj
        return super().reducer_override(obj)


class Parcel(Generic[_T]):
    """Its contents are in Ray's object store, so a plan, a log or a pickle has only their id."""

    def __init__(self, contents: _T, classes: Classes | None = None) -> None:
        self.classes = classes or Classes(contents)
        self._reference = ray.put(self.classes.dumps(contents))

    def open(self) -> _T:
        """The contents, in any process of the cluster."""
        return self.classes.loads(ray.get(self._reference))  # type: ignore[no-any-return]
