"""Any storage that fsspec opens."""

import glob
import os
import sys
from collections.abc import Mapping
from typing import Any

from .base import UNKNOWN_SIZE, File, Origin, Storage, changed_size, rewritten
from .globs import Child, Glob, split_glob, to_all_depths
from .retries import Retries, redact

LISTING_THREADS = 16

_VERSION_KEYS = ("ETag", "etag", "generation", "mtime")
_S3 = {"s3", "s3a"}
_LISTS_FLAT = {*_S3, "gs", "gcs"}  # these list all below a folder in one go, and report every failure


def _forget_event_loop() -> None:
    """fsspec 2025.3 leaves a forked process with an event loop whose thread is gone, and a read would wait for ever."""
    if asyn := sys.modules.get("fsspec.asyn"):
        asyn.loop[0] = asyn.iothread[0] = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_event_loop)


class Remote(Storage):
    """The files under one URL, read through fsspec with our own retries and deadlines."""

    remote = True
    overshoot = 32 << 10
    largest_read = 4 << 20

    def __init__(self, url: str, options: Mapping[str, Any], retry_seconds: float) -> None:
        self._url, self._options, self._retry_seconds = url, dict(options), retry_seconds
        self._scheme = url.partition("://")[0]
        self._opened: dict[int, tuple[Any, str]] = {}
        self._glob: tuple[str, Glob] | None = None  # the folder before the first wildcard, and the rest as written

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": {}}

    def _open(self, is_renewed: bool = False) -> tuple[Any, str]:
        """The file system and our path in it. Its connections cannot cross a fork, so each process has its own."""
        if is_renewed or os.getpid() not in self._opened:
            from fsspec.core import url_to_fs

            fresh = {"skip_instance_cache": True} if is_renewed else {}
            self._opened[os.getpid()] = url_to_fs(self._url, **self._options | fresh)
        return self._opened[os.getpid()]

    def _renew(self) -> None:
        self._open(is_renewed=True)

    def _retries(self, label: str) -> Retries:
        return Retries(label, self._retry_seconds, self._renew)

    def label(self, path: str) -> str:
        return redact(path if "://" in path else f"{self._scheme}://{path.lstrip('/')}")

    def is_matched_itself(self, file: File) -> bool:
        return self._glob is None or self._glob[1].matches(file.path.removeprefix(self._glob[0]))

    def find(self) -> tuple[Origin, list[File]]:
        path, entry = self._retries(redact(self._url)).attempt_in_time(self._look_up, "looking up")
        if entry and entry["type"] == "file":
            return "file", [self._file(path, entry)]
        root, rest = (path, "**") if entry else split_glob(path)
        self._glob = None if entry else (root, Glob(rest))
        pattern = Glob(to_all_depths(rest))
        if self._scheme in _LISTS_FLAT and (rest == "*" or "**" in pattern.parts[:1]):
            found = [
                child for child in self._list(root, is_flat=True) if pattern.matches(child.path.removeprefix(root))
            ]
        else:
            found = list(
                pattern.walk(root, lambda folder: self._list(folder, may_be_absent=folder == root), LISTING_THREADS)
            )
        files = {child.path: child.details for child in found if not child.is_folder and not child.path.endswith("/")}
        return "folder" if entry else "glob", [self._file(*pair) for pair in sorted(files.items())]

    def _look_up(self) -> tuple[str, dict[str, Any] | None]:
        """Our path, and its entry unless it is a glob."""
        filesystem, path = self._open()
        filesystem.invalidate_cache()
        try:
            return path, None if "*" in path else filesystem.info(path)
        except FileNotFoundError:
            if not glob.has_magic(path):
                raise
            return path, None

    def _list(self, folder: str, is_flat: bool = False, may_be_absent: bool = False) -> list[Child]:
        def entries() -> Any:
            filesystem = self._open()[0]
            try:
                return filesystem.find(folder, detail=True).values() if is_flat else filesystem.ls(folder, detail=True)
            except FileNotFoundError:
                if not may_be_absent:
                    raise
                return []

        found = self._retries(self.label(folder)).attempt_in_time(entries, "listing", 1 if is_flat else 1 / 3)
        return [Child(entry["name"], entry["type"] == "directory", entry) for entry in found]

    def _file(self, path: str, entry: Mapping[str, Any]) -> File:
        return File(
            self, path, entry["size"], next(((key, entry[key]) for key in _VERSION_KEYS if entry.get(key)), None)
        )

    def read(self, file: File, start: int, end: int) -> bytes:
        fetch = self._fetch_from_s3 if self._scheme in _S3 and file.version else self._fetch
        data: bytes = self._retries(file.label).attempt_in_time(lambda: fetch(file, start, end), "reading")
        if len(data) != end - start:
            raise changed_size(file)
        return data

    def _fetch(self, file: File, start: int, end: int) -> Any:
        filesystem = self._open()[0]
        data = filesystem.cat_file(file.path, start=start, end=end)
        if file.version:  # fsspec cannot ask for one version, so look afterwards
            key, version = file.version
            filesystem.invalidate_cache()
            check_unchanged(file, (entry := filesystem.info(file.path))["size"], entry.get(key, version) == version)
        return data

    def _fetch_from_s3(self, file: File, start: int, end: int) -> Any:
        """The answer tells the version, so this needs no second request."""
        from fsspec.asyn import sync

        filesystem = self._open()[0]
        bucket, key, version = filesystem.split_path(file.path)
        options = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{end - 1}"} | (
            {"VersionId": version} if version else {}
        )

        # The names of all of fsspec's coroutines start with an underscore.
        async def fetch() -> Any:
            answer = await filesystem._call_s3("get_object", **filesystem.req_kw, **options)  # noqa: SLF001
            try:
                size = int(answer.get("ContentRange", f"/{file.size}").rpartition("/")[2])
                check_unchanged(
                    file, size, answer.get("ETag", file.version[1]).strip('"') == file.version[1].strip('"')
                )
                return await answer["Body"].read()
            finally:
                answer["Body"].close()

        return sync(filesystem.loop, fetch)


def check_unchanged(file: File, size: int, is_same_version: bool) -> None:
    if UNKNOWN_SIZE not in (size, file.size) and size != file.size:
        raise changed_size(file)
    if not is_same_version:
        raise rewritten(file)
