"""Files as names, sizes and ranges of bytes; and the local disk."""

import glob
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from ..errors import DataError

Origin = Literal["file", "glob", "folder"]


class File(NamedTuple):
    storage: "Storage"
    path: str
    size: int  # UNKNOWN_SIZE where a server does not tell

    @property
    def label(self) -> str:
        """The name for messages: never with credentials."""
        return self.storage.label(self.path)

    def read(self, start: int, end: int) -> bytes:
        end = end if self.size == UNKNOWN_SIZE else min(end, self.size)
        return self.storage.read(self, start, end) if start < end else b""

    def chunks(self, start: int, end: int) -> Iterator[bytes]:
        """The bytes from `start` on. The first request covers up to `end` and a little more, for the last row."""
        size, later = end - start + self.storage.overshoot, self.storage.overshoot
        while start < self.size:
            yield self.read(start, start + size)
            start += size
            size = later = min(later * 4, self.storage.largest_read)


UNKNOWN_SIZE = -1


class Storage(ABC):
    """Where some files lie. It holds no open handle, so it can be pickled and forked."""

    remote = False
    overshoot = 8 << 10
    largest_read = 128 << 10

    @abstractmethod
    def find(self) -> tuple[Origin, list[File]]:
        """The files under the path, glob or folder that this storage was made for, sorted by name."""

    @abstractmethod
    def read(self, file: File, start: int, end: int) -> bytes:
        """Exactly these bytes, or a DataError."""

    def stream(self, file: File) -> Iterator[bytes]:
        return file.chunks(0, 128 << 10)

    def label(self, path: str) -> str:
        return path


def changed_size(file: File) -> DataError:
    return DataError(
        f"{file.label} changed size while it was being read (it had {file.size:,} bytes). "
        "Train on files that nothing writes to."
    )


class Disk(Storage):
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
        files = []
        for path in sorted(paths):
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise DataError(f"{path} is not a regular file, so it could not be read again on a resume.")
            files.append(File(self, path, status.st_size))
        return files

    def read(self, file: File, start: int, end: int) -> bytes:
        # Opened for each read, so that any number of lanes stays within the limit on open files.
        try:
            with open(file.path, "rb", buffering=0) as handle:
                if os.fstat(handle.fileno()).st_size != file.size:
                    raise changed_size(file)
                handle.seek(start)
                data = handle.read(end - start)
                while len(data) < end - start and (more := handle.read(end - start - len(data))):
                    data += more
        except OSError as error:
            raise DataError(f"Cannot read {file.label}: {error.strerror}.") from error
        if len(data) != end - start:
            raise changed_size(file)
        return data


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
