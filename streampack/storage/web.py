"""Files on a web server."""

import os
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from yarl import URL

from .._util.threads import map_concurrently, report
from ..errors import warn_once
from .base import UNKNOWN_SIZE, File, Origin, changed_size
from .globs import Glob, split_glob, to_all_depths
from .remote import LISTING_THREADS, Remote, check_unchanged
from .retries import redact
from .transfer import Address, Transfer

_MOST_ADDRESSES = 4096
_SECRET_HEADERS = ("authorization", "cookie")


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
        self._finds_proxy, client["trust_env"] = trusts and has_token, trusts and not has_token
        if self._finds_proxy and (proxy := _proxy_for(URL(url).scheme, URL(url).host)):
            options = {"proxy": proxy, **options}
        super().__init__(url, {"get_client": _new_session, **options, "client_kwargs": client}, retry_seconds)
        self._has_ranges = True
        self._addresses: dict[tuple[int, str], Address] = {}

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
        self._has_ranges &= transfer.is_partial
        return File(self, url, transfer.file_size, transfer.version)

    def read(self, file: File, start: int, end: int) -> bytes:
        return b"".join(self._body(file, start, end))

    def stream(self, file: File) -> Iterator[bytes]:
        if self._has_ranges and file.size != UNKNOWN_SIZE:
            return super().stream(file)
        return self._body(file, 0, None if file.size == UNKNOWN_SIZE else file.size)

    def _body(self, file: File, start: int, end: int | None) -> Iterator[bytes]:
        transfer, retries = self._transfer(file.path, start, end), self._retries(file.label)
        try:
            while transfer.position != end and (data := retries.attempt(transfer.receive)):
                check_unchanged(
                    file, transfer.file_size, file.version is None or transfer.version in (None, file.version)
                )
                retries.progressed()
                yield data
        finally:
            transfer.close()
        if file.size != UNKNOWN_SIZE and transfer.position != end:
            raise changed_size(file)

    def _transfer(self, url: str, start: int, end: int | None) -> Transfer:
        if len(self._addresses) >= _MOST_ADDRESSES:
            self._addresses = dict(list(self._addresses.items())[_MOST_ADDRESSES // 2 :])
        key = os.getpid(), url
        address = self._addresses.get(key) or self._addresses.setdefault(key, Address(url))
        return Transfer(self._open()[0], address, self._options_for, (start, end), self._retry_seconds)

    def _options_for(self, url: URL) -> dict[str, Any]:
        options = dict(self._open()[0].kwargs)
        if self._finds_proxy and "proxy" not in options and (proxy := _proxy_for(url.scheme, url.host)):
            options["proxy"] = proxy
        if url.origin() == URL(self._url).origin():
            return options | {"headers": options["headers"] | self._token()}
        headers = {name: value for name, value in options["headers"].items() if name.lower() not in _SECRET_HEADERS}
        return {name: options[name] for name in options.keys() - {"auth", "cookies", "params"}} | {"headers": headers}

    def _token(self) -> dict[str, str]:
        return {}


def _proxy_for(scheme: str, host: str | None) -> str | None:
    return None if urllib.request.proxy_bypass(host or "") else urllib.request.getproxies().get(scheme)
