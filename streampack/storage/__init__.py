"""Bytes: local and remote files, retries, and decompression."""

from collections.abc import Iterator, Mapping
from typing import Any

from .base import Storage
from .disk import Disk
from .remote import Remote


def storages_for(patterns: list[str], options: Mapping[str, Any], retry_seconds: float) -> Iterator[Storage]:
    api = None
    for pattern in patterns:
        scheme, separator, rest = pattern.partition("://")
        if not separator or scheme == "file":
            yield Disk(rest if separator else pattern, retry_seconds)
        elif scheme in ("http", "https"):
            from .web import Web  # aiohttp is slow to import

            yield Web(pattern, options, retry_seconds)
        elif scheme == "hf" and not rest.startswith("buckets/"):
            from .hub import Hub, HubApi

            api = api or HubApi(options, retry_seconds, patterns)
            yield Hub(pattern, options, retry_seconds, api)
        else:
            yield Remote(pattern, options, retry_seconds)
