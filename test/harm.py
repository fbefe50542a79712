"""Ways in which a file comes to harm."""

import multiprocessing
import os


def flip(path, at=-1, bit=0):
    """Flip one bit in place, and leave the time of modification as it was."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(at % status.st_size)
        byte = file.read(1)[0]
        file.seek(at % status.st_size)
        file.write(bytes([byte ^ 1 << bit]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def in_a_fork(target, *arguments):
    """The exit code of a process that calls a function."""
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start()
    process.join(60)
    return process.exitcode
