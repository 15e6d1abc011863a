"""Choosing the storage for a path or URL."""

from collections.abc import Mapping
from typing import Any

from .base import Storage
from .disk import Disk
from .remote import Remote


def storage_for(pattern: str, options: Mapping[str, Any], retry_seconds: float) -> Storage:
    scheme, separator, rest = pattern.partition("://")
    if not separator or scheme == "file":
        return Disk(rest if separator else pattern)
    kind = Remote
    if scheme in ("http", "https"):  # aiohttp is slow to import
        from .web import Web as kind
    elif scheme == "hf":
        from .hub import Hub as kind
    return kind(pattern, options, retry_seconds)
