"""Any storage that fsspec opens."""

import glob
import os
from collections.abc import Mapping
from typing import Any

from .base import File, Origin, Storage, changed_size
from .retries import Retries, redact


class Remote(Storage):
    """The files under one URL, read through fsspec with our own retries."""

    remote = True
    overshoot = 32 << 10
    largest_read = 4 << 20

    def __init__(self, url: str, options: Mapping[str, Any], retry_seconds: float) -> None:
        self._url, self._options, self._retry_seconds = url, dict(options), retry_seconds
        self._opened: dict[int, tuple[Any, str]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": {}}

    def _open(self) -> tuple[Any, str]:
        """The file system and our path in it. Its connections cannot cross a fork, so each process has its own."""
        if os.getpid() not in self._opened:
            from fsspec.core import url_to_fs

            self._opened[os.getpid()] = url_to_fs(self._url, **self._options)
        return self._opened[os.getpid()]

    def _retries(self, label: str) -> Retries:
        return Retries(label, self._retry_seconds)

    def label(self, path: str) -> str:
        return redact(path if "://" in path else f"{self._url.partition('://')[0]}://{path.lstrip('/')}")

    def find(self) -> tuple[Origin, list[File]]:
        origin, entries = self._retries(redact(self._url)).attempt(self._list)
        return origin, [
            File(self, path, entry["size"])
            for path, entry in sorted(entries.items())
            if entry["type"] == "file" and not path.endswith("/")
        ]

    def _list(self) -> tuple[Origin, dict[str, Any]]:
        filesystem, path = self._open()
        filesystem.invalidate_cache()
        if "*" not in path:
            try:
                entry = filesystem.info(path)
                if entry["type"] == "file":
                    return "file", {path: entry}
                return "folder", filesystem.find(path, detail=True)
            except FileNotFoundError:
                if not glob.has_magic(path):
                    raise
        return "glob", filesystem.glob(path, detail=True)

    def read(self, file: File, start: int, end: int) -> bytes:
        data: bytes = self._retries(file.label).attempt(
            lambda: self._open()[0].cat_file(file.path, start=start, end=end)
        )
        if len(data) != end - start:
            raise changed_size(file)
        return data
