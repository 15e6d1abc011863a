"""The local disk."""

import glob
import os
import stat
import threading
from contextlib import ExitStack
from pathlib import Path

from ..errors import DataError, warn_once
from .base import File, Origin, Storage, changed_size

_MOST_OPEN = 32


class _KeptOpen(threading.local):
    """Inside `with`, the files that this thread reads stay open. Their sizes are checked as they are closed.

    Every system call hands the GIL to the training thread and back, so a read should be just one.
    """

    def __init__(self) -> None:
        self._depth = 0
        self._descriptors: dict[File, int] = {}

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            with ExitStack() as closing:
                for file in self._descriptors:
                    closing.callback(self._close, file)

    def descriptor(self, file: File) -> int:
        if file not in self._descriptors:
            if len(self._descriptors) == _MOST_OPEN:
                self._close(next(iter(self._descriptors)))
            self._descriptors[file] = os.open(file.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        return self._descriptors[file]

    def _close(self, file: File) -> None:
        descriptor = self._descriptors.pop(file)
        try:
            if os.fstat(descriptor).st_size != file.size:
                raise changed_size(file)
        except OSError as error:
            raise _unreadable(file, error) from error
        finally:
            os.close(descriptor)


kept_open = _KeptOpen()


class Disk(Storage):
    """The files under one local path, glob or folder."""

    def __init__(self, pattern: str) -> None:
        self._pattern = os.path.abspath(os.path.expanduser(pattern))

    def find(self) -> tuple[Origin, list[File]]:
        try:
            if os.path.isdir(self._pattern):
                return "folder", self._files(_walk(self._pattern))
            if os.path.lexists(self._pattern) or not glob.has_magic(self._pattern):
                return "file", self._files([self._pattern])
            # What exists as written is meant as written, brackets included.
            root = next(parent for parent in Path(self._pattern).parents if parent.is_dir())
            rest = os.path.relpath(self._pattern, root)
            matches = [str(root / match) for match in glob.glob(rest, root_dir=root, recursive=True)]
            paths = {path for match in matches for path in self._expand(match)}
            return "glob", self._files(list(paths))
        except OSError as error:
            raise DataError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from error

    def _expand(self, match: str) -> list[str]:
        if not os.path.isdir(match):
            return [match]
        return _walk(match) if self._pattern.endswith("*") else []

    def _files(self, paths: list[str]) -> list[File]:
        files, first_names = [], dict[tuple[int, int], str]()
        for path in sorted(paths):
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise DataError(f"{path} is not a regular file, so it could not be read again on a resume.")
            first_name = first_names.setdefault((status.st_dev, status.st_ino), path)
            if first_name != path and status.st_ino and status.st_size:
                warn_once(f"{path} and {first_name} are one file, so its text is repeated", f"links in {self._pattern}")
            files.append(File(self, path, status.st_size))
        return files

    def read(self, file: File, start: int, end: int) -> bytes:
        with kept_open:
            try:
                descriptor, data = kept_open.descriptor(file), b""
                while start < end and (more := _read_at(descriptor, end - start, start)):
                    data, start = data + more, start + len(more)
            except OSError as error:
                raise _unreadable(file, error) from error
        if start < end:
            raise changed_size(file)
        return data


def _read_at(descriptor: int, size: int, start: int) -> bytes:
    if hasattr(os, "pread"):
        return os.pread(descriptor, size, start)
    os.lseek(descriptor, start, os.SEEK_SET)
    return os.read(descriptor, size)


def _unreadable(file: File, error: OSError) -> DataError:
    return DataError(f"Cannot read {file.label}: {error.strerror}.")


def _walk(root: str) -> list[str]:
    def fail(error: OSError) -> None:
        raise error

    paths: list[str] = []
    seen: set[str] = set()
    for folder, children, names in os.walk(root, followlinks=True, onerror=fail):
        real = os.path.realpath(folder)
        if real in seen:  # a link to a folder already walked would repeat its data
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if child != ".git")
        paths += [os.path.join(folder, name) for name in names]
    return paths
