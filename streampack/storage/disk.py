"""The local disk, or a cluster's file system."""

import errno
import glob
import os
import stat
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from .._util.threads import pause, report
from ..errors import DataError
from .base import File, Origin, ReadLog, Storage, changed_size
from .globs import Child, Glob, check_files
from .retries import RETRY_SECONDS, Retries

T = TypeVar("T")

_MOST_OPEN = 32
_PASSING_NAMES = (
    "EIO ESTALE ETIMEDOUT EAGAIN EBUSY ENOTCONN ESHUTDOWN EHOSTDOWN EHOSTUNREACH ENETDOWN ECONNRESET EREMOTEIO"
)
_PASSING = {getattr(errno, name, None) for name in _PASSING_NAMES.split()} - {None}  # what NFS and Lustre recover from


class _KeptOpen(threading.local):
    """Inside `with`, the files that this thread reads stay open. They are checked for changes as they are closed.

    Every system call hands the GIL to the training thread and back, so a read should be just one.
    """

    def __init__(self) -> None:
        self._depth = 0
        self.descriptors: dict[File, int] = {}

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            with ExitStack() as closing:
                for file in self.descriptors:
                    closing.callback(self._close, file)

    def use(self, file: File, action: Callable[[int], T]) -> T:
        """After a failure the file is opened anew, since a stale handle stays stale."""
        if (descriptor := self.descriptors.get(file)) is None:
            if len(self.descriptors) == _MOST_OPEN:
                self._close(next(iter(self.descriptors)))
            descriptor = self.descriptors[file] = os.open(file.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            return action(descriptor)
        except OSError:
            self._forget(file)
            raise

    def _close(self, file: File) -> None:
        disk = file.storage
        assert isinstance(disk, Disk)
        try:
            status = disk.patiently(file.path, partial(self.use, file, os.fstat))
            disk.read_log.check(file, status.st_size, _version(status), partial(disk.read_unchecked, file))
        finally:
            self._forget(file)

    def _forget(self, file: File) -> None:
        with suppress(KeyError, OSError):
            os.close(self.descriptors.pop(file))


kept_open = _KeptOpen()


class Disk(Storage):
    """The files under one local path, glob or folder."""

    def __init__(self, pattern: str, retry_seconds: float = RETRY_SECONDS) -> None:
        self._pattern, self._retry_seconds = os.path.abspath(os.path.expanduser(pattern)), retry_seconds
        self.read_log = ReadLog()

    def find(self) -> tuple[Origin, list[File]]:
        report(f"listing {self._pattern}")
        if not glob.has_magic(self._pattern) or self._exists(self._pattern):
            if stat.S_ISDIR(self._stat(self._pattern).st_mode):
                return "folder", self._files(self._walk(self._pattern, set()))
            return "file", self._files([self._pattern])
        # What exists as written is meant as written, brackets included.
        root = next(parent for parent in map(str, Path(self._pattern).parents) if self._exists(parent))
        pattern, paths = Glob(os.path.relpath(self._pattern, root).replace(os.sep, "/"), matches_hidden=False), set()
        matches = [Child(root, True)] if pattern.is_match(pattern.start) else pattern.walk(root, self._children)
        for path, is_folder, _ in matches:
            paths |= set(
                self._walk(path, set()) if is_folder and self._pattern.endswith("*") else [path] * (not is_folder)
            )
        return "glob", self._files(list(paths))

    def beside(self, path: str, ending: str, other: str) -> File | None:
        path = path.removesuffix(ending) + other
        return self._files([path])[0] if self._exists(path) else None

    def read(self, file: File, start: int, end: int) -> bytes:
        is_sample = file not in kept_open.descriptors or self.read_log.has_few(file)  # a digest costs as much as a read
        with kept_open:
            data = self.read_unchecked(file, start, end)
        if len(data) < end - start:
            raise changed_size(file)
        if is_sample:
            self.read_log.note(file, start, data)
        return data

    def read_unchecked(self, file: File, start: int, end: int) -> bytes:
        return self.patiently(file.path, partial(kept_open.use, file, partial(_read_range, start, end)))

    def patiently(self, path: str, action: Callable[[], T]) -> T:
        """Try a system call again after those errors that a network file system recovers from."""
        retries = None
        while True:
            try:
                return action()
            except OSError as error:
                if error.errno not in _PASSING:
                    remedy = " Check the path." * isinstance(error, FileNotFoundError | NotADirectoryError)
                    raise DataError(f"Cannot read {path}: {error.strerror}.{remedy}") from error
                retries = retries or Retries(path, self._retry_seconds)
                retries.back_off(str(error.strerror))

    def _exists(self, path: str) -> bool:
        def exists() -> bool:
            with suppress(FileNotFoundError, NotADirectoryError):
                return bool(os.lstat(path))
            return False

        return self.patiently(path, exists)

    def _stat(self, path: str) -> os.stat_result:
        pause(0)
        return self.patiently(path, partial(os.stat, path))

    def _children(self, folder: str) -> list[Child]:
        def children() -> list[Child]:
            with os.scandir(folder) as entries:
                return [
                    Child(entry.path.replace(os.sep, "/"), _is_folder(entry))
                    for entry in entries
                    if not _is_of_the_system(entry)
                ]

        report(f"listing {folder}")
        return sorted(self.patiently(folder, children))

    def _walk(self, folder: str, seen: set[str]) -> list[str]:
        if (real := os.path.realpath(folder)) in seen:  # a link to a folder already walked would repeat its data
            return []
        seen.add(real)
        paths: list[str] = []
        for child in self._children(folder):
            paths += self._walk(child.path, seen) if child.is_folder else [child.path]
            check_files(len(paths))
        return paths

    def _files(self, paths: list[str]) -> list[File]:
        check_files(len(paths))
        files = []
        for path in sorted(paths):
            status = self._stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise DataError(f"{path} is not a regular file, so it could not be read again on a resume.")
            files.append(File(self, path, status.st_size, _version(status)))
        return files


def _version(status: os.stat_result) -> int:
    """A program can set the first of these times back after an edit, but not the second."""
    return status.st_mtime_ns + status.st_ctime_ns


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno != errno.ELOOP:  # a link that leads to itself is an error only if it is to be read
            raise
        return False


def _is_of_the_system(entry: os.DirEntry[str]) -> bool:
    return entry.name == ".git" or (entry.name == "lost+found" and not os.access(entry.path, os.R_OK))


def _read_range(start: int, end: int, descriptor: int) -> bytes:
    data = b""
    while start < end and (more := _read_at(descriptor, end - start, start)):
        data, start = data + more, start + len(more)
    return data


def _read_at(descriptor: int, size: int, start: int) -> bytes:
    if hasattr(os, "pread"):
        return os.pread(descriptor, size, start)
    os.lseek(descriptor, start, os.SEEK_SET)
    return os.read(descriptor, size)
