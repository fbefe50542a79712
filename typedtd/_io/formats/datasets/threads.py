"""Working on many of a dataset's files at once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...paths import Place
from ...remote import Remote
from ..recordfile.ranges import takes_threads

THREADS = 16


@contextlib.contextmanager
def mapping(folder: Place, count: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """`map` for so many files, in threads if they are remote."""
    if count > 1 and isinstance(folder, Remote) and takes_threads(folder):
        with ThreadPoolExecutor(THREADS) as pool:
            yield pool.map
    else:
        yield map
