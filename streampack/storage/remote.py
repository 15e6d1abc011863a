"""Any storage that fsspec opens."""

import glob
import os
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, cast

from .base import UNKNOWN_SIZE, File, Origin, ReadLog, Storage, changed_size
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


class Answer(NamedTuple):
    """Some bytes, with what the storage then said of their file."""

    data: bytes
    size: int
    version: Any


class Remote(Storage):
    """The files under one URL, read through fsspec with our own retries and deadlines."""

    remote = True
    overshoot = 32 << 10
    largest_read = largest_part = 4 << 20

    def __init__(self, url: str, options: Mapping[str, Any], retry_seconds: float) -> None:
        self._url, self._options, self._retry_seconds = url, dict(options), retry_seconds
        self._scheme = url.partition("://")[0]
        self._opened: dict[int, tuple[Any, str]] = {}
        self._glob: tuple[str, Glob] | None = None  # the folder before the first wildcard, and the rest as written
        self.read_log = ReadLog()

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

    def beside(self, path: str, ending: str, other: str) -> File | None:
        path = path.removesuffix(ending) + other
        entry = self._retries(self.label(path)).attempt_in_time(lambda: self._open()[0].info(path), "looking up")
        return self._file(path, entry)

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
        return File(self, path, entry["size"], _version(entry))

    def read(self, file: File, start: int, end: int) -> bytes:
        data = b"".join(self._checked(file, start, end))
        self.read_log.note(file, start, data)
        return data

    def _checked(self, file: File, start: int, end: int | None) -> Iterator[bytes]:
        def read_unchecked(start: int, end: int) -> bytes:
            return b"".join(answer.data for answer in self._answers(file, start, end))

        for data, size, version in self._answers(file, start, end):
            self.read_log.check(file, size, None if self.is_pinned else version, read_unchecked)
            start += len(data)
            yield data
        if file.size != UNKNOWN_SIZE and start != end:
            raise changed_size(file)

    def _answers(self, file: File, start: int, end: int | None) -> Iterator[Answer]:
        """Without an `end`, up to that of the file."""
        fetch = self._fetch_from_s3 if self._scheme in _S3 and file.version else self._fetch
        yield self._retries(file.label).attempt_in_time(partial(fetch, file, start, end or file.size), "reading")

    def _fetch(self, file: File, start: int, end: int) -> Answer:
        filesystem = self._open()[0]
        data = filesystem.cat_file(file.path, start=start, end=end)
        if not file.version:
            return Answer(data, file.size, None)
        filesystem.invalidate_cache()  # fsspec cannot ask for one version, so look afterwards
        return Answer(data, (entry := filesystem.info(file.path))["size"], _version(entry))

    def _fetch_from_s3(self, file: File, start: int, end: int) -> Answer:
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
                return Answer(await answer["Body"].read(), size, _version(answer))
            finally:
                answer["Body"].close()

        return cast(Answer, sync(filesystem.loop, fetch))


def _version(entry: Mapping[str, Any]) -> str | None:
    return next((str(entry[key]).strip('"') for key in _VERSION_KEYS if entry.get(key)), None)
