"""A real S3-protocol server of the tests' own, and a proxy that counts and spoils its replies.

The server is SeaweedFS's `weed`. Both listen on loopback only.
"""

import contextlib
import functools
import http.client
import http.server
import os
import shutil
import subprocess
import threading
import time
import urllib.parse
from dataclasses import dataclass
from email.message import Message
from pathlib import Path

from servers import free_port

BUCKET = "tests"
KEY, SECRET = "made-up-key", "made-up-secret"
_CODES = {403: "AccessDenied", 409: "ConditionalRequestConflict", 500: "InternalError"}
_CODES |= {501: "NotImplemented", 503: "SlowDown"}


def _ask(port, method, target, body=b"", headers=()):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as line:
        line.request(method, target, body, dict(headers))
        reply = line.getresponse()
        return reply.status, reply.getheaders(), reply.read()


@contextlib.contextmanager
def seaweed(folder):
    """Runs the server with one bucket, and gives its port."""
    parts = [f"{part}.port" for part in ("master", "volume", "filer", "s3")]
    ports = set()
    while len(ports) < 2 * len(parts):
        ports.add(free_port())
    options = dict(zip([*parts, *[f"{part}.grpc" for part in parts]], ports, strict=True))
    options |= {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"}
    options |= {"dir": ".", "filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"}
    options |= {"s3": "true", "s3.port.iceberg": 0, "s3.iam": "false"}
    options |= {"volume.max": 100, "volume.minFreeSpace": 0, "master.volumeSizeLimitMB": 256}
    options |= {"master.peers": "none", "master.electionTimeout": "100ms"}
    command = [shutil.which("weed"), "server", *[f"-{k}={v}" for k, v in options.items()]]
    settings = {"HOME": str(folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=settings, stdout=log, stderr=log)
    try:
        for _ in range(1200):
            with contextlib.suppress(OSError):
                _ask(options["s3.port"], "PUT", f"/{BUCKET}")
                # It takes one write at once, and the next only when it is 15 seconds old.
                puts = [_ask(options["s3.port"], "PUT", f"/{BUCKET}/{n}", b"up") for n in (1, 2)]
                if [status for status, *_ in puts] == [200, 200]:
                    break
            assert process.poll() is None, (folder / "log").read_text()
            time.sleep(0.05)
        else:
            raise RuntimeError(f"weed did not start; see {folder / 'log'}")
        yield options["s3.port"]
    finally:
        process.kill()
        process.wait()
        for part in ("master", "volume", "filer", "s3"):  # no option moves these
            port = options[f"{part}.port.grpc"]
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)


@dataclass
class Request:
    method: str
    target: str
    """The path and the query, unquoted."""
    headers: Message
    status: int | None = None
    size: int = 0
    """The bytes in the reply's body."""


@dataclass
class _Rule:
    method: str | None
    containing: str
    times: float
    act: object
    """Takes a function that asks the server, and gives a reply, or None to hang up."""


class Proxy(http.server.ThreadingHTTPServer):
    """What clients talk to. A rule takes the next `times` requests that match it."""

    request_queue_size = 256

    def __init__(self, behind):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.behind, self.endpoint = behind, f"http://127.0.0.1:{self.server_port}"
        self._mutex = threading.Lock()
        self.reset()

    def reset(self):
        self.requests, self.rules = [], []
        self.page_size = None
        self.ignores_conditions = False

    @property
    def environment(self):
        """What makes any S3 client talk to this proxy, and to nothing else."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def on(self, act, method=None, containing="", times=1):
        self.rules.append(_Rule(method, containing, times, act))

    def fail(self, status, *match, applied=False, **options):
        """Reply with an error, or hang up if it is None. If `applied`, the server has acted."""

        def act(ask):
            if applied:
                ask()
            body = f"<Error><Code>{_CODES.get(status)}</Code><Message>spoilt</Message></Error>"
            return status and (status, [("Content-Length", str(len(body)))], body.encode())

        self.on(act, *match, **options)

    def drop(self, *match, **options):
        """Let the server act, and hang up in place of its reply."""
        self.fail(None, *match, applied=True, **options)

    def take_rule(self, request):
        with self._mutex:
            for rule in self.rules:
                matches = rule.method in (None, request.method)
                if matches and rule.containing in request.target and rule.times > 0:
                    rule.times -= 1
                    return rule.act
        return lambda ask: ask()

    def handle_error(self, request, address):
        """Clients are killed on purpose."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _relay(self):
        proxy, target = self.server, self.path
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            self.close_connection = True
            return
        request = Request(self.command, urllib.parse.unquote(target), self.headers)
        proxy.requests.append(request)
        left_out = {"expect", "if-none-match"} if proxy.ignores_conditions else {"expect"}
        headers = [item for item in self.headers.items() if item[0].lower() not in left_out]
        if proxy.page_size and "list-type=" in target and "max-keys=" not in target:
            target += f"&max-keys={proxy.page_size}"
        act = proxy.take_rule(request)
        reply = act(functools.partial(_ask, proxy.behind, self.command, target, body, headers))
        if reply is None:
            self.close_connection = True
            return
        request.status, headers, body = reply
        self.send_response_only(request.status)
        headers = {name.title(): value for name, value in headers}
        headers.pop("Transfer-Encoding", None)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            request.size = len(body)
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay  # noqa: N815

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def proxied(port):
    with Proxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
