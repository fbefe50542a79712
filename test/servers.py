"""A real Redis server of the tests' own, on a free loopback port.

TYPEDTD_SERVER names another program of its kind, such as valkey-server. If it is set, or
TYPEDTD_NO_SKIPS is, a missing program is a failure.
"""

import os
import shutil
import socket
import subprocess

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
