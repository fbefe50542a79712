"""A real Redis server of the tests' own, on a free loopback port.

TYPEDTD_SERVER names another program of its kind, such as valkey-server. If it is set, or
TYPEDTD_NO_SKIPS is, a missing program is a failure.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import pytest


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, directory, *options):
        name = os.environ.get("TYPEDTD_SERVER", "redis-server")
        self.program = shutil.which(name)
        if self.program is None:
            required = {"TYPEDTD_SERVER", "TYPEDTD_NO_SKIPS"} & os.environ.keys()
            (pytest.fail if required else pytest.skip)(
                f"{name} is not on PATH, so stores are untested"
            )
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.directory, self.options = directory, options

    def start(self):
        address = ["--bind", "127.0.0.1", "--port", str(self.port)]
        command = [self.program, *address, "--dir", self.directory, "--save", "", *self.options]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        for line in self.process.stdout:
            if "ready to accept connections" in line.lower():
                return self
        raise RuntimeError(f"{self.program} did not start")

    def stop(self):
        self.process.kill()
        self.process.communicate()

    def client(self):
        import redis

        return redis.Redis.from_url(self.url)

    __enter__ = start

    def __exit__(self, *exception):
        self.stop()


@contextlib.contextmanager
def cluster(directory, password):
    """Two nodes with a client for each. The first has the slots below 8192."""
    import redis

    options = ["--cluster-enabled", "yes", "--requirepass", password]
    with contextlib.ExitStack() as stack:
        nodes = []
        for first in (0, 8192):
            bus = str(free_port())
            own = ["--cluster-port", bus, "--cluster-config-file", f"nodes-{first}.conf"]
            server = stack.enter_context(Server(directory, *options, *own))
            client = redis.Redis("127.0.0.1", server.port, password=password)
            client.execute_command("CLUSTER", "ADDSLOTSRANGE", first, first + 8191)
            nodes.append((server, client))
        nodes[0][1].execute_command("CLUSTER", "MEET", "127.0.0.1", server.port, bus)
        for _ in range(600):
            states = [client.execute_command("CLUSTER INFO") for _, client in nodes]
            if all(state["cluster_state"] == "ok" for state in states):
                break
            time.sleep(0.05)
        yield nodes
