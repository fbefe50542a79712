"""Confining the process that runs users' code.

This guards against accidents, such as a function that saves a checkpoint. An audit hook refuses
what goes through Python, with a clear message, on any system. It does not see what torch or pyarrow
do from C++, so on Linux the kernel is asked too.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_FILE_BYTES = 1 << 28

# The positions of the paths that each audited event changes.
_CHANGES = {
    **dict.fromkeys(["os.remove", "os.rmdir", "os.mkdir", "os.truncate", "shutil.rmtree"], (0,)),
    **dict.fromkeys(["os.chmod", "os.chown", "os.utime", "os.chflags", "sqlite3.connect"], (0,)),
    **dict.fromkeys(["os.setxattr", "os.removexattr"], (0,)),
    **dict.fromkeys(["os.rename", "os.link"], (0, 1)),
    "os.symlink": (1,),
}
_REFUSED = {
    **dict.fromkeys(
        ["subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn", "os.startfile"],
        "start a process",
    ),
    **dict.fromkeys(["os.fork", "os.forkpty"], "start a process"),
    **dict.fromkeys(
        [f"socket.{name}" for name in ("bind", "connect", "sendto", "sendmsg", "getaddrinfo")],
        "use a socket",
    ),
    **dict.fromkeys(["socket.gethostbyname", "socket.gethostbyaddr"], "use a socket"),
}


class Refused(PermissionError):  # noqa: N818
    """The code has tried what a dry run does not allow."""


def confine(scratch: str, megabytes: int, seconds: float) -> None:
    """For the rest of this process, which has one thread and may compute for `seconds`."""
    folder = Path(scratch).resolve()
    os.chdir(folder)
    tempfile.tempdir, sys.dont_write_bytecode = scratch, True
    os.environ.update(dict.fromkeys(["TMPDIR", "TEMP", "TMP"], scratch))
    null = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):  # an editor's server speaks on these
        os.dup2(null, stream)
    if sys.platform != "win32":
        _limit(megabytes, seconds)
    if sys.platform == "linux":
        from . import linux

        linux.keep_writes_in(folder)
        linux.refuse_calls()
    sys.addaudithook(lambda event, arguments: _audit(folder, event, arguments))


def _limit(megabytes: int, seconds: float) -> None:
    import resource

    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_FSIZE: _FILE_BYTES,
        resource.RLIMIT_CPU: int(seconds) + 1,  # in case the parent dies
    }
    if sys.platform == "linux":  # macOS does not enforce this one
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limits[resource.RLIMIT_AS] = pages * resource.getpagesize() + (megabytes << 20)
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))


def _audit(folder: Path, event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        places: tuple[int, ...] = (0,) if arguments[2] & _WRITING else ()
    elif event in _REFUSED:
        raise Refused(f"it tries to {_REFUSED[event]}")
    elif event in ("os.kill", "os.killpg") and arguments[0] != os.getpid():
        raise Refused("it tries to signal another process")
    else:
        places = _CHANGES.get(event, ())
    for path in [arguments[at] for at in places if not isinstance(arguments[at], int)]:
        target = Path(os.path.realpath(os.fsdecode(path)))
        is_there = event == "os.mkdir" and target.exists()  # `exist_ok` changes nothing
        if not (target.is_relative_to(folder) or is_there or os.fsdecode(path) == os.devnull):
            raise Refused(f"it tries to write to {target}")
