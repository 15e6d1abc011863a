"""A web server on loopback that misbehaves on demand, and can stand in for the Hub."""

import hashlib
import json
import re
import socket
import struct
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

SIGNATURE = "a~b%7Ec%2Fd%3D"  # quoting it again would change it


class Server(ThreadingHTTPServer):
    """`fault(number)` gives, for each request: None, a status, "drop", "reset", "hang" or a (status, headers) pair.

    As the Hub it pages its listings, counts requests against `quotas`, and sends readers on to `cdn` with a signature.
    """

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.url = Path(root), f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda number: None
        self.has_ranges = self.tells_size = True
        self.requests = []  # time, path with query, headers
        self.commits, self.card = [], {}  # as the Hub: folders under the root, the newest last
        self.page_size, self.token = 1000, None
        self.quotas, self.window, self.used = {"api": 1000, "resolvers": 5000}, 300, Counter()
        self.cdn, self.epoch = None, None  # as a CDN it takes only signatures of its present epoch
        self.copies = {}  # names that stand for one file under the root, so that a repository can be vast
        self.lock, self.window_began = threading.Lock(), time.monotonic()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up once they have what they need."""

    def count(self, kind):
        return sum({"api": "/api/", "resolvers": "/resolve/"}[kind] in path for _, path, _ in self.requests)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        with server.lock:
            server.requests.append((time.monotonic(), self.path, dict(self.headers)))
            self.fault = server.fault(len(server.requests))
        if self.fault == "hang":
            time.sleep(5)
            self.close_connection = True
        elif self.fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif self.fault and self.fault != "drop":
            status, headers = self.fault if isinstance(self.fault, tuple) else (self.fault, {})
            self.answer(status, b"", headers)
        elif path.startswith(("/api/", "/datasets/")):
            self.as_hub(path)
        elif server.epoch is not None and not self.is_signed():
            self.answer(403, b"")
        else:
            self.send_file(server.root / path.lstrip("/"))

    def is_signed(self):
        query = urlsplit(self.path).query
        return query == f"Signature={SIGNATURE}&Expires={self.server.epoch}" and "Authorization" not in self.headers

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
        if path.is_dir():
            names = ["../", "./", "?C=M;O=A", *(quote(each.name) + "/" * each.is_dir() for each in path.iterdir())]
            page = "".join(f'<a href="{name}">link</a>' for name in names)
            return self.answer(200, page.encode(), {"Content-Type": "text/html"})
        if not path.is_file():
            return self.answer(404, b"")
        size, wanted = path.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        headers = {"ETag": f'"{path.stat().st_mtime_ns:x}"'}
        if not (wanted and self.server.has_ranges):
            return self.answer(200, path.read_bytes(), headers)
        start, end = int(wanted[1]), min(int(wanted[2] or size) + 1, size)
        if start >= size:
            return self.answer(416, b"", {"Content-Range": f"bytes */{size}"})
        with path.open("rb") as file:
            file.seek(start)
            self.answer(206, file.read(end - start), headers | {"Content-Range": f"bytes {start}-{end - 1}/{size}"})

    def as_hub(self, path):
        server, kind = self.server, "api" if path.startswith("/api/") else "resolvers"
        with server.lock:
            if (age := time.monotonic() - server.window_began) >= server.window:
                server.used, server.window_began, age = Counter(), time.monotonic(), 0
            server.used[kind] += 1
            is_over = server.used[kind] > server.quotas[kind]
        if is_over:
            return self.answer(429, b"", {"RateLimit": f'"{kind}";r=0;t={int(server.window - age)}'})
        if server.token and self.headers.get("Authorization") != f"Bearer {server.token}":
            return self.answer(401, b"")
        if kind == "api":
            return self.hub_api(path)
        commit, _, name = path.removeprefix("/datasets/org/data/resolve/").partition("/")
        name = server.copies.get(name) or f"{server.commits[-1] if commit == 'main' else commit}/{name}"
        if not server.cdn:
            return self.send_file(server.root / name)
        target = f"{server.cdn.url}/{quote(name)}?Signature={SIGNATURE}&Expires={server.cdn.epoch}"
        self.answer(302, b"", {"Location": target})

    def hub_api(self, path):
        server, match = self.server, re.fullmatch(r"/api/datasets/org/data(?:/(revision|tree)/([^/]+)/?(.*))?", path)
        if not match:
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        commit = match[2] if match[2] in server.commits else server.commits[-1]
        if match[1] != "tree":
            return self.answer(200, json.dumps({"id": "org/data", "sha": commit, "cardData": server.card}).encode())
        root, query = server.root / commit, parse_qs(urlsplit(self.path).query)
        if not (root / match[3]).is_dir():
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        is_recursive, start = query.get("recursive", [""])[0].lower() == "true", int(query.get("cursor", [0])[0])
        found = sorted((root / match[3]).glob("**/*" if is_recursive else "*"))
        every = [*((str(each.relative_to(root)), each) for each in found), *server.copies.items()]
        end, page = start + server.page_size, []
        for name, each in every[start:end]:
            each = server.root / each
            page.append({"type": "file" if each.is_file() else "directory", "path": name, "size": each.stat().st_size})
            content = each.read_bytes() if each.is_file() and name not in server.copies else name.encode()
            page[-1]["oid"] = hashlib.sha1(content).hexdigest()
        following = f"{server.url}{urlsplit(self.path).path}?recursive={is_recursive}&cursor={end}"
        self.answer(200, json.dumps(page).encode(), {"Link": f'<{following}>; rel="next"'} if end < len(every) else {})
