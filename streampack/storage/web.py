"""Files on a web server.

This uses fsspec's session, but makes the requests itself: fsspec reports every failed look-up as "not found", and
returns the whole file when a server ignores the range that was asked for.
"""

import asyncio
import os
import re
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from fsspec.asyn import sync
from yarl import URL

from .._util.threads import map_concurrently, report
from ..errors import DataError, warn_once
from .base import UNKNOWN_SIZE, File, Origin
from .globs import Glob, split_glob, to_all_depths
from .remote import LISTING_THREADS, Answer, Remote
from .retries import PassingError, redact

_MOST_ADDRESSES = 4096
_SECRET_HEADERS = ("authorization", "cookie")
_LONGEST_SILENCE = 30.0
_MOST_REFUSALS = 4  # of addresses that we were sent to just now
_REFUSING = (400, 401, 403, 404, 410)


async def _new_session(**options: Any) -> aiohttp.ClientSession:
    # A file that is read from its start keeps its connection, so any limit on those could block for ever.
    connector = options.pop("connector", None) or aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(connector=connector, **{"requote_redirect_url": False, **options})


class Web(Remote):
    """The files under one HTTP or HTTPS address."""

    sends_token = False  # whether a subclass adds an Authorization header

    def __init__(self, url: str, options: Mapping[str, Any], retry_seconds: float) -> None:
        client, options = dict(options.get("client_kwargs", {})), dict(options)
        # Credentials go with each request, and not with the session, so that other hosts never get them.
        options["headers"] = {**client.pop("headers", {}), **options.get("headers", {})}
        options |= {"auth": client.pop("auth")} if "auth" in client else {}
        # Clusters often need their proxy. But with `trust_env`, aiohttp also reads .netrc, and refuses a token then.
        has_token = self.sends_token or "authorization" in map(str.lower, options["headers"])
        trusts = client.get("trust_env", True)
        client["trust_env"] = trusts and not has_token
        # Not for each request: a look through the environment fails if another thread deletes a variable meanwhile.
        self._proxies = urllib.request.getproxies() if trusts and has_token else {}
        if proxy := self._proxy_for(URL(url)):
            options = {"proxy": proxy, **options}
        super().__init__(url, {"get_client": _new_session, **options, "client_kwargs": client}, retry_seconds)
        self._addresses: dict[tuple[int, str], _Address] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_addresses": {}}

    def find(self) -> tuple[Origin, list[File]]:
        path = urlsplit(self._url).path
        if "*" not in path and not path.endswith("/"):
            return "file", [self._measure(self._url)]
        root, rest = split_glob(self._url, "*[") if "*" in path else (self._url.rstrip("/"), "**")
        self._glob = (root, Glob(rest)) if "*" in path else None
        found = Glob(to_all_depths(rest)).walk(f"{root}/", self._links, LISTING_THREADS)
        urls = sorted({child.path for child in found if not child.is_folder})
        return "glob" if "*" in path else "folder", map_concurrently(self._measure, urls)

    def beside(self, path: str, ending: str, other: str) -> File | None:
        path, mark, query = path.partition("?")
        return self._measure(path.removesuffix(ending) + other + mark + query)

    def _links(self, folder: str) -> Any:
        """An index page also has links that sort it, and that lead up or back to it."""
        if not (found := self._list(folder)):
            warn_once(f"the page of the folder {redact(folder)} lists nothing, so it is taken as empty.")
        return [
            link
            for link in found
            if not any(mark in link.path[len(folder) - 1 :] for mark in ("?", "#", "/./", "/../"))
        ]

    def _measure(self, url: str) -> File:
        report(f"looking up {redact(url)}")
        transfer = self._transfer(url, 0, 1)  # a GET, because signed URLs refuse HEAD
        try:
            self._retries(redact(url)).attempt(transfer.receive)
        finally:
            transfer.close()
        self.has_ranges &= transfer.is_partial
        return File(self, url, transfer.file_size, transfer.version)

    def stream(self, file: File) -> Iterator[bytes]:
        if self.has_ranges and file.size != UNKNOWN_SIZE:
            return super().stream(file)
        return self._checked(file, 0, None if file.size == UNKNOWN_SIZE else file.size)

    def _answers(self, file: File, start: int, end: int | None) -> Iterator[Answer]:
        transfer, retries = self._transfer(file.path, start, end), self._retries(file.label)
        try:
            while transfer.position != end and (data := retries.attempt(transfer.receive)):
                retries.progressed()
                yield Answer(data, transfer.file_size, transfer.version)
        finally:
            transfer.close()

    def _transfer(self, url: str, start: int, end: int | None) -> "_Transfer":
        if len(self._addresses) >= _MOST_ADDRESSES:
            self._addresses = dict(list(self._addresses.items())[_MOST_ADDRESSES // 2 :])
        key = os.getpid(), url
        address = self._addresses.get(key) or self._addresses.setdefault(key, _Address(url))
        return _Transfer(self._open()[0], address, self._options_for, (start, end), self._retry_seconds)

    def _options_for(self, url: URL) -> dict[str, Any]:
        options = dict(self._open()[0].kwargs)
        if "proxy" not in options and (proxy := self._proxy_for(url)):
            options["proxy"] = proxy
        if url.origin() == URL(self._url).origin():
            return options | {"headers": options["headers"] | self._token()}
        headers = {name: value for name, value in options["headers"].items() if name.lower() not in _SECRET_HEADERS}
        return {name: options[name] for name in options.keys() - {"auth", "cookies", "params"}} | {"headers": headers}

    def _token(self) -> dict[str, str]:
        return {}

    def _proxy_for(self, url: URL) -> str | None:
        is_exempt = urllib.request.proxy_bypass_environment(url.host or "", self._proxies)  # type: ignore[attr-defined]
        return None if is_exempt else self._proxies.get(url.scheme)


class _Address:
    """A file's URL, and where its server last sent us. The Hub counts each redirect against a quota."""

    def __init__(self, url: str) -> None:
        # Quoting a signed URL again would break its signature.
        self.url = URL(url, encoded="?" in url and " " not in url)
        self.label = redact(url)
        self.target: URL | None = None
        self.finding = asyncio.Lock()  # so that requests which start together follow the redirect once


class _Transfer:
    """One range of a file, which goes on from the same byte after a failure."""

    def __init__(
        self,
        filesystem: Any,
        address: _Address,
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
            size = re.search(r"/(\d+)$", response.headers.get("Content-Range", ""))
            if size and int(size[1]) > self.position:
                raise PassingError("HTTP 416 for bytes that the file has")
            self.file_size, self.is_partial = self.position, True
            return response
        response.raise_for_status()
        version = response.headers.get("ETag", response.headers.get("Last-Modified"))
        self.version, self.is_partial = version and version.removeprefix("W/"), response.status == 206
        if self.is_partial:
            answered = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
            if not answered or int(answered[1]) != self.position:
                raise DataError(f"{self._address.label}: the server sent another range than the one asked for.")
            self.file_size = UNKNOWN_SIZE if answered[2] == "*" else int(answered[2])
        elif self._start:
            raise DataError(
                f"{self._address.label}: the server does not answer range requests. Pass "
                "Source(..., sequential=True) to read the file from its start. Parquet and zip files cannot be "
                "read that way: download them."
            )
        else:
            self.file_size = UNKNOWN_SIZE if response.content_length is None else response.content_length
        self._to_discard = 0 if self.is_partial else self.position
        return response
