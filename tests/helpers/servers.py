"""HTTP servers on loopback."""

import re
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class FileHandler(SimpleHTTPRequestHandler):
    """Serves a directory. The initial `server.drops` transfers of each large file are truncated to half."""

    def copyfile(self, source, outputfile):
        data = source.read()
        self.server.requests[self.path] += 1
        self.server.sent_bytes[Path(self.path).name] += len(data)
        is_dropped = len(data) > 20_000 and self.server.requests[self.path] <= self.server.drops
        outputfile.write(data[: len(data) // 2] if is_dropped else data)

    def log_message(self, *_):
        pass


class RangeFileHandler(FileHandler):
    def do_GET(self):
        path = Path(self.translate_path(self.path))
        if not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))) or not path.is_file():
            return super().do_GET()
        size, start = path.stat().st_size, int(match[1])
        with path.open("rb") as file:
            file.seek(start)
            chunk = file.read(int(match[2] or size) + 1 - start)
        self.server.sent_bytes[path.name] += len(chunk)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{start + len(chunk) - 1}/{size}")
        self.send_header("Content-Length", str(len(chunk)))
        self.end_headers()
        return self.wfile.write(chunk)


@contextmanager
def serve_http(handler, drops=0):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.drops, server.requests, server.sent_bytes = drops, Counter(), Counter()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=partial(server.serve_forever, 0.02), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def serve_directory(directory, drops=0, handler=FileHandler):
    return serve_http(partial(handler, directory=directory), drops)
