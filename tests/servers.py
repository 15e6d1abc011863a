"""A web server on loopback that misbehaves on demand, and can stand in for the Hub."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit


class Server(ThreadingHTTPServer):
    """`fault(number)` gives, for each request: None, a status, "drop", "hang" or a (status, headers) pair."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.url = Path(root), f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda number: None
        self.has_ranges = self.tells_size = True
        self.requests = []  # time, path with query, headers
        self.commits, self.card = [], {}  # as the Hub: folders under the root, the newest last
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up once they have what they need."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.requests.append((time.monotonic(), self.path, dict(self.headers)))
        self.fault = self.server.fault(len(self.server.requests))
        if self.fault == "hang":
            time.sleep(5)
            self.close_connection = True
        elif self.fault and self.fault != "drop":
            status, headers = self.fault if isinstance(self.fault, tuple) else (self.fault, {})
            self.answer(status, b"", headers)
        elif (path := unquote(urlsplit(self.path).path)).startswith("/api/"):
            self.hub_api(path)
        else:
            path = path.replace("/resolve/main/", f"/resolve/{''.join(self.server.commits[-1:])}/")
            self.send_file(self.server.root / path.removeprefix("/datasets/org/data/resolve").lstrip("/"))

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        if self.server.tells_size:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.close_connection = self.fault == "drop" or not self.server.tells_size
        self.wfile.write(body[: len(body) // 2] if self.fault == "drop" else body)

    def send_file(self, path):
        if not path.is_file():
            return self.answer(404, b"")
        size, wanted = path.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not (wanted and self.server.has_ranges):
            return self.answer(200, path.read_bytes())
        start, end = int(wanted[1]), min(int(wanted[2] or size) + 1, size)
        if start >= size:
            return self.answer(416, b"", {"Content-Range": f"bytes */{size}"})
        with path.open("rb") as file:
            file.seek(start)
            self.answer(206, file.read(end - start), {"Content-Range": f"bytes {start}-{end - 1}/{size}"})

    def hub_api(self, path):
        match = re.fullmatch(r"/api/datasets/org/data(?:/(revision|tree)/([^/]+)/?(.*))?", path)
        if not match:
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        commit = match[2] if match[2] in self.server.commits else self.server.commits[-1]
        if match[1] != "tree":
            return self.answer(
                200, json.dumps({"id": "org/data", "sha": commit, "cardData": self.server.card}).encode()
            )
        root = self.server.root / commit
        if not (root / match[3]).is_dir():
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        is_recursive = parse_qs(urlsplit(self.path).query).get("recursive", [""])[0].lower() == "true"
        entries = [
            {
                "type": "file" if entry.is_file() else "directory",
                "path": str(entry.relative_to(root)),
                "size": entry.stat().st_size,
                "oid": "0" * 40,
            }
            for entry in sorted((root / match[3]).glob("**/*" if is_recursive else "*"))
        ]
        self.answer(200, json.dumps(entries).encode())
