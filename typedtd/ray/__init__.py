"""Typed records in Ray Data, for what outgrows one machine."""

from .._base.libraries import library as _library

_library("ray.data")

from .._base.exports import publish_all as _publish_all  # noqa: E402
from ._instance import local_instance  # noqa: E402
from ._mapping import iter_batches, map_batches  # noqa: E402
from ._reading import from_record, read  # noqa: E402
from ._writing import write  # noqa: E402

__all__ = ["from_record", "iter_batches", "local_instance", "map_batches", "read", "write"]

_publish_all(globals())
