"""Gloo ranks on loopback, which run one function after another.

Ranks run the test module anew, so pytest's assertions are not rewritten there.
"""

import datetime
import functools
import inspect
import multiprocessing
import os
import runpy
import traceback

import pytest
import torch
import torch.distributed as dist

TIMEOUT = datetime.timedelta(seconds=15)


_loaded = functools.cache(runpy.run_path)


def _serve(rank, size, store, jobs):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", TIMEOUT * 4, size, rank)
    dist.barrier()
    if hasattr(dist.group.WORLD, "set_timeout"):
        dist.group.WORLD.set_timeout(TIMEOUT)
    else:  # torch 2.7
        dist.distributed_c10d._set_pg_timeout(TIMEOUT)
    for module, name, arguments in iter(jobs.recv, None):
        try:
            _loaded(module)[name].job(rank, **arguments)
            # Whatever was refused, nothing is left in flight and the ranks are in step.
            dist.all_reduce(total := torch.ones(1))
            assert total == size
            jobs.send("")
        except BaseException:
            jobs.send(f"rank {rank}: {traceback.format_exc()}")


class Ranks:
    def __init__(self, size, directory):
        self.size, self.directory, self.starts, self.members = size, directory, 0, []

    def start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["typedtd", "pytest"])
        self.starts += 1
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, self.directory / f"store{self.starts}", theirs
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.members.append((process, ours))

    def stop(self):
        for process, _ in self.members:
            process.kill()
            process.join()
        self.members = []

    def run(self, module, name, arguments):
        if not self.members:
            self.start()
        pipes = [pipe for _, pipe in self.members]
        for pipe in pipes:
            pipe.send((module, name, arguments))
        problem = ""
        while pipes and not problem:
            ready = multiprocessing.connection.wait(pipes, 90)
            try:
                problem = "".join([pipe.recv() for pipe in ready]) if ready else "the ranks hang"
            except EOFError:
                problem = "a rank has died"
            pipes = [pipe for pipe in pipes if pipe not in ready]
        if problem:
            self.stop()
            pytest.fail(problem, pytrace=False)


def on_ranks(job):
    """Make a test of a function of a rank and of the test's parameters."""

    @functools.wraps(job)
    def test(ranks, **arguments):
        ranks.run(job.__code__.co_filename, job.__name__, arguments)

    first, *rest = inspect.signature(job).parameters.values()
    test.__signature__ = inspect.Signature([first.replace(name="ranks"), *rest])
    test.job = job
    return test
