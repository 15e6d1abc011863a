"""One request for a range of a file over HTTP.

This uses fsspec's session, but makes the request itself: fsspec reports every failed look-up as "not found", and
returns the whole file when a server ignores the range that was asked for.
"""

import asyncio
import re
from collections.abc import Callable
from typing import Any

import aiohttp
from fsspec.asyn import sync
from yarl import URL

from ..errors import DataError
from .base import UNKNOWN_SIZE
from .remote import Remote
from .retries import PassingError, redact

_LONGEST_SILENCE = 30.0
_MOST_REFUSALS = 4  # of addresses that we were sent to just now
_REFUSING = (400, 401, 403, 404, 410)


class Address:
    """A file's URL, and where its server last sent us. The Hub counts each redirect against a quota."""

    def __init__(self, url: str) -> None:
        # Quoting a signed URL again would break its signature.
        self.url = URL(url, encoded="?" in url and " " not in url)
        self.target: URL | None = None
        self.finding = asyncio.Lock()  # so that requests which start together follow the redirect once


class Transfer:
    """One range of a file, which goes on from the same byte after a failure."""

    def __init__(
        self,
        filesystem: Any,
        address: Address,
        options_for: Callable[[URL], dict[str, Any]],
        span: tuple[int, int | None],
        patience: float,
    ) -> None:
        self._filesystem, self._address, self._options_for = filesystem, address, options_for
        self._start, self._end = span
        self._refusals = 0
        self._silence = min(_LONGEST_SILENCE, patience / 3)
        self._response: aiohttp.ClientResponse | None = None
        self._to_discard = 0
        self.position = self._start
        self.file_size = UNKNOWN_SIZE
        self.version: str | None = None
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

    async def _get(self, url: URL) -> aiohttp.ClientResponse:
        session, options = await self._filesystem.set_session(), self._options_for(url)
        last = "" if self._end is None else self._end - 1
        headers = {"Accept-Encoding": "identity", "Range": f"bytes={self.position}-{last}"}
        options["headers"] = {**options.get("headers", {}), **headers}
        options.setdefault("timeout", aiohttp.ClientTimeout(connect=self._silence, sock_read=self._silence))
        self._response = response = await session.get(url, auto_decompress=False, **options)
        return response  # type: ignore[no-any-return]

    async def _get_from_target(self) -> aiohttp.ClientResponse:
        address = self._address
        while True:
            async with address.finding:
                if (target := address.target) is None:
                    response = await self._get(address.url)
                    is_elsewhere = response.url.origin() != address.url.origin()
                    if response.ok:
                        address.target = response.url if response.history else address.url
                    elif response.status in _REFUSING and is_elsewhere and self._refusals < _MOST_REFUSALS:
                        self._refusals += 1
                        raise PassingError(f"HTTP {response.status} after a redirect")
                    return response
            response = await self._get(target)
            if target == address.url or response.status not in _REFUSING:
                return response
            response.release()  # the signature has expired
            address.target = None if address.target == target else address.target

    async def _request(self) -> aiohttp.ClientResponse:
        response = await self._get_from_target()
        if response.status == 416:  # nothing lies at or after this byte
            if (
                re.search(r"/\d+$", told := response.headers.get("Content-Range", ""))
                and int(told.split("/")[1]) > self.position
            ):
                raise PassingError("HTTP 416 for bytes that the file has")
            self.file_size, self.is_partial = self.position, True
            return response
        response.raise_for_status()
        version = response.headers.get("ETag", response.headers.get("Last-Modified"))
        self.version, self.is_partial = version and version.removeprefix("W/"), response.status == 206
        if self.is_partial:
            answered = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
            if not answered or int(answered[1]) != self.position:
                raise DataError(
                    f"{redact(str(self._address.url))}: the server sent another range than the one asked for."
                )
            self.file_size = UNKNOWN_SIZE if answered[2] == "*" else int(answered[2])
        elif self._start:
            raise DataError(
                f"{redact(str(self._address.url))}: the server does not answer range requests. Pass "
                "Source(..., sequential=True) to read the file from its start. Parquet and zip files cannot be "
                "read that way: download them."
            )
        else:
            self.file_size = UNKNOWN_SIZE if response.content_length is None else response.content_length
        self._to_discard = 0 if self.is_partial else self.position
        return response
