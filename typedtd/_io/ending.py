"""Work that must be done before a process ends, whoever started it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from multiprocessing import util


def at_exit(callback: Callable[[], object]) -> None:
    """Call it when this process or a fork of it ends, once that one's own workers have ended.

    `atexit` is not run in a worker of `multiprocessing`, which also forgets what it has inherited.
    """

    def register(*_: object) -> None:
        util.Finalize(None, callback, exitpriority=-1)

    register()
    util.register_after_fork(callback, register)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=register)
