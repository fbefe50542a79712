"""A web server on loopback for a folder. It counts what it sends."""

import contextlib
import http.server
import io
import re
import threading
from functools import partial
from pathlib import Path


class _Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_head(self):
        server, path = self.server, Path(self.translate_path(self.path))
        server.before(self)
        if server.secret and server.secret not in f"{self.path}{self.headers}":
            return self.send_error(403, f"Not for {self.path} {self.headers['Authorization']}")
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not path.is_file():
            return super().send_head()
        data = path.read_bytes()
        if is_part := asked and server.knows_ranges:
            data = data[int(asked[1]) : int(asked[2]) + 1]
        self.send_response(206 if is_part else 200)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", str(path.stat().st_ino))
        self.end_headers()
        server.sent += len(data) * (self.command == "GET")
        return io.BytesIO(data)


@contextlib.contextmanager
def serving(folder):
    """Gives the server. A request must show its `secret`, if it has one."""
    handler = partial(_Handler, directory=str(folder))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.sent, server.secret, server.knows_ranges, server.before = 0, "", True, id
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
