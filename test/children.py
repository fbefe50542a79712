"""What tests run in other processes, which have to import it by name."""

import itertools
import os
import signal
from pathlib import Path

import torch
from support import Mixed, ids_of, mixed, refused


def doubled(chunk):
    return chunk.replace(a=chunk["a"] * 2, process=torch.full(chunk.shape, os.getpid()))


def append_rows(buffer, first, count):
    for n in range(first, first + count, 4):
        buffer.add(mixed(torch.tensor(n)))
        buffer.extend(mixed(torch.arange(n + 1, n + 4)))


def rewrite_rows(name, url, stop):
    store, n = Mixed.from_store(name, url), 0
    while not stop.is_set():
        store[:] = mixed(torch.full([2], n := n + 1))


def write_to_each(jobs):
    for record, tensors in jobs:
        record[1].update_(id=50, inner={"x": 5.0})
        record["tokens"].values().add_(1)
        record["turned"].values().fill_(3)
        for tensor in tensors:
            tensor.add_(1)
        with refused("note: expected the values that these rows have"):
            record.at[0].update_(note="lost")


def write_rows(path, name, first, count, log=None):
    """Resume, and commit three rows at a time. `log` hears of each commit that has returned."""
    with Mixed.writer(path, name=name, shard_bytes=500) as writer:
        for start in range(writer.committed, count, 3):
            writer.append(mixed(ids_of(3, start=first + start)))
            writer.commit()
            if log is not None:
                log.value = writer.committed


def die_at_call(number, *arguments):
    """`write_rows`, killed just before or after one of its calls that change the disk."""
    calls = itertools.count()

    def deadly(function):
        def call(*args, **kwargs):
            if next(calls) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            result = function(*args, **kwargs)
            if next(calls) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return call

    for name in ("fsync", "replace", "link", "mkdir", "rmdir"):
        setattr(os, name, deadly(getattr(os, name)))
        if accessor := getattr(Path, "_accessor", None):  # Python 3.10 keeps its own references
            setattr(accessor, name, getattr(os, name))
    write_rows(*arguments)


def write_with_a_full_disk(path, limit):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    with Mixed.writer(path) as writer:
        writer.append(mixed(ids_of(3)))
        writer.commit()
        writer.append(mixed(ids_of(3000, start=3)))
        with refused("File too large", error=OSError):
            writer.commit()
        assert len(Mixed.open(path)) == 3
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
