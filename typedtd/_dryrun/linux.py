"""Asking Linux to confine this process. Each request does nothing where the kernel lacks it."""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import struct
from pathlib import Path

_libc = ctypes.CDLL(None)
_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2

# Landlock's calls, and its rights: to write a file; to remove and make each kind of entry; from
# its version 2, to move between folders; and from version 3, to truncate.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _ENTRIES, _REFER, _TRUNCATE = 1 << 1, 0x1FF << 4, 1 << 13, 1 << 14
_SCOPE_SIGNALS = 1 << 1


def _call(function: str, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    return int(getattr(_libc, function)(*words))


def landlock_version() -> int:
    """Zero without Landlock."""
    return max(_call("syscall", _CREATE_RULESET, None, 0, 1), 0)


def keep_writes_in(folder: Path) -> None:
    """Refuse to change any file outside a folder, and to signal other processes."""
    if not (version := landlock_version()):
        return
    of_files = _WRITE_FILE | _TRUNCATE * (version >= 3)
    rights = of_files | _ENTRIES | _REFER * (version >= 2)
    handled = struct.pack("QQQ", rights, 0, _SCOPE_SIGNALS * (version >= 6))
    ruleset = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    for path, allowed in [(folder, rights), (Path(os.devnull), of_files)]:
        handle = os.open(path, os.O_PATH)
        _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, handle), 0)
        os.close(handle)
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


# Each call's numbers on x86-64 and on Arm, which lacks some.
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_SOCKETS = {"connect": (42, 203), "bind": (49, 200), "sendmsg": (46, 211), "sendmmsg": (307, 269)}
_PROCESSES = {"fork": (57, 0), "vfork": (58, 0), "execve": (59, 221), "execveat": (322, 281)}
_OTHERS = {"listen": (50, 201), "ptrace": (101, 117), "io_uring_setup": (425, 425)}
_CLONE, _CLONE3, _SENDTO, _THREAD = (56, 220), (435, 435), (44, 206), 0x10000
# What changes files, for a kernel without Landlock.
_OPEN, _OPENAT, _WRITING = (2, 0), (257, 56), os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGES = {
    "creat": (85, 0),
    "truncate": (76, 45),
    "unlink": (87, 0),
    "unlinkat": (263, 35),
    "rename": (82, 0),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "rmdir": (84, 0),
    "link": (86, 0),
    "linkat": (265, 37),
    "symlink": (88, 0),
    "symlinkat": (266, 36),
    "openat2": (437, 437),
}

_LOAD, _IF_EQUAL, _IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x50000


def refuse_calls() -> None:
    """Refuse sockets and new processes; and without Landlock, every write, as paths are unseen."""
    if platform.machine() not in _ARCHITECTURES:
        return
    column, architecture = _ARCHITECTURES[platform.machine()]
    refuse, allow = (_RETURN, 0, 0, _FAIL | errno.EACCES), (_RETURN, 0, 0, _ALLOW)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), allow, (_LOAD, 0, 0, 0)]

    def on(numbers: tuple[int, int], *steps: tuple[int, int, int, int]) -> None:
        if numbers[column]:
            program.extend([(_IF_EQUAL, 0, len(steps), numbers[column]), *steps])

    def test(argument: int, bits: int) -> list[tuple[int, int, int, int]]:
        """The next step is taken if the argument has any of the bits, and else the one after."""
        return [(_LOAD, 0, 0, 16 + 8 * argument), (_IF_ANY, 0, 1, bits)]

    for numbers in (_SOCKETS | _PROCESSES | _OTHERS).values():
        on(numbers, refuse)
    on(_CLONE, *test(0, _THREAD), allow, refuse)
    on(_CLONE3, (_RETURN, 0, 0, _FAIL | errno.ENOSYS))  # its flags are unseen; libc then uses clone
    on(_SENDTO, *test(5, 0xFFFFFFFF), refuse, allow)  # with an address
    if not landlock_version():
        on(_OPEN, *test(1, _WRITING), refuse, allow)
        on(_OPENAT, *test(2, _WRITING), refuse, allow)
        for numbers in _CHANGES.values():
            on(numbers, refuse)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in [*program, allow]))
    header = struct.pack("HP", len(program) + 1, ctypes.addressof(code))
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("prctl", _SET_SECCOMP, _FILTER, header, 0, 0)
