"""Files on a web server.

This uses fsspec's HTTP session and options, but makes the requests itself: fsspec reports every failed
look-up as "not found", and returns the whole file when a server ignores the range that was asked for.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from fsspec.asyn import sync
from yarl import URL

from .._util.threads import map_concurrently
from ..errors import DataError
from .base import UNKNOWN_SIZE, File, Origin, changed_size
from .remote import Remote
from .retries import redact

_LONGEST_SILENCE = 30.0


class Web(Remote):
    """The files under one HTTP or HTTPS address."""

    def __init__(self, url: str, options: Mapping[str, Any], retry_seconds: float) -> None:
        client = {"trust_env": True, **options.get("client_kwargs", {})}  # clusters often need their proxy
        super().__init__(url, {**options, "client_kwargs": client}, retry_seconds)
        self._has_ranges = True

    def find(self) -> tuple[Origin, list[File]]:
        path = urlsplit(self._url).path
        if "*" not in path and not path.endswith("/"):
            return "file", [self._measure(self._url)]
        filesystem, _ = self._open()
        lister = filesystem.glob if "*" in path else filesystem.find
        links = self._retries(redact(self._url)).attempt(lambda: lister(self._url))
        urls = sorted(link for link in links if not link.endswith("/") and "?" not in link)
        return "glob" if "*" in path else "folder", map_concurrently(self._measure, urls)

    def _measure(self, url: str) -> File:
        # A GET, because signed URLs refuse HEAD.
        transfer = _Transfer(self._open()[0], url, 0, 1, self._retry_seconds)
        try:
            self._retries(redact(url)).attempt(transfer.receive)
        finally:
            transfer.close()
        self._has_ranges &= transfer.is_partial
        return File(self, url, transfer.file_size)

    def read(self, file: File, start: int, end: int) -> bytes:
        return b"".join(self._body(file, start, end))

    def stream(self, file: File) -> Iterator[bytes]:
        if self._has_ranges and file.size != UNKNOWN_SIZE:
            return super().stream(file)
        return self._body(file, 0, None if file.size == UNKNOWN_SIZE else file.size)

    def _body(self, file: File, start: int, end: int | None) -> Iterator[bytes]:
        transfer = _Transfer(self._open()[0], file.path, start, end, self._retry_seconds)
        retries = self._retries(file.label)
        try:
            while transfer.position != end and (data := retries.attempt(transfer.receive)):
                if transfer.file_size not in (file.size, UNKNOWN_SIZE):
                    raise changed_size(file)
                retries.progressed()
                yield data
        finally:
            transfer.close()
        if file.size != UNKNOWN_SIZE and transfer.position != end:
            raise changed_size(file)


class _Transfer:
    """One range of a file, which goes on from the same byte after a failure."""

    def __init__(self, filesystem: Any, url: str, start: int, end: int | None, patience: float) -> None:
        self._filesystem, self._url, self._start, self._end = filesystem, url, start, end
        self._silence = min(_LONGEST_SILENCE, patience / 3)
        self._response: aiohttp.ClientResponse | None = None
        self._to_discard = 0
        self.position = start
        self.file_size = UNKNOWN_SIZE
        self.is_partial = False

    def receive(self) -> bytes:
        """Some more bytes, or none at the end of the file."""
        data: bytes = sync(self._filesystem.loop, self._receive)
        self.position += len(data)
        return data

    def close(self) -> None:
        if self._response is not None:
            self._filesystem.loop.call_soon_threadsafe(self._response.release)
            self._response = None

    async def _receive(self) -> bytes:
        wanted = min(Remote.largest_read, Remote.largest_read if self._end is None else self._end - self.position)
        data = bytearray()
        try:
            response = self._response or await self._request()
            while len(data) < wanted and response.status != 416:
                chunk = await response.content.read(self._to_discard or wanted - len(data))
                if not chunk:
                    if self.position + len(data) < self.file_size:
                        raise ConnectionError("the response ended early")
                    break
                if self._to_discard:
                    self._to_discard -= len(chunk)
                else:
                    data += chunk
        except Exception:
            self.close()
            if not data:
                raise
        return bytes(data)

    async def _request(self) -> aiohttp.ClientResponse:
        session = await self._filesystem.set_session()
        options = dict(self._filesystem.kwargs)
        last = "" if self._end is None else self._end - 1
        headers = {"Accept-Encoding": "identity", "Range": f"bytes={self.position}-{last}"}
        options["headers"] = {**options.get("headers", {}), **headers}
        options.setdefault("timeout", aiohttp.ClientTimeout(sock_connect=self._silence, sock_read=self._silence))
        # Quoting a signed URL again would break its signature.
        url = URL(self._url, encoded="?" in self._url and " " not in self._url)
        response: aiohttp.ClientResponse = await session.get(url, auto_decompress=False, **options)
        self._response = response
        if response.status == 416:  # nothing lies at or after this byte
            self.file_size, self.is_partial = self.position, True
            return response
        response.raise_for_status()
        self.is_partial = response.status == 206
        if self.is_partial:
            answered = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
            if not answered or int(answered[1]) != self.position:
                raise DataError(f"{redact(self._url)}: the server sent another range than the one asked for.")
            self.file_size = UNKNOWN_SIZE if answered[2] == "*" else int(answered[2])
        elif self._start:
            raise DataError(
                f"{redact(self._url)}: the server does not answer range requests. Pass "
                "Source(..., sequential=True) to read the file from its start. Parquet cannot be read that way: "
                "download it."
            )
        else:
            self.file_size = UNKNOWN_SIZE if response.content_length is None else response.content_length
        self._to_discard = 0 if self.is_partial else self.position
        return response
