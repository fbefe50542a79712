"""Ways in which a file comes to harm."""

import multiprocessing
import os
import signal


def flip(path, at=-1, bit=0):
    """Flip one bit in place, and leave the time of modification as it was."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(at % status.st_size)
        byte = file.read(1)[0]
        file.seek(at % status.st_size)
        file.write(bytes([byte ^ 1 << bit]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def limit_files_to(nbytes):
    """Have this process's writes fail past a size, as on a full disk."""
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, resource.RLIM_INFINITY))


def in_a_fork(target, *arguments):
    """The exit code of a process that calls a function."""
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start()
    process.join(60)
    return process.exitcode
