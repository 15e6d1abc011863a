"""Files as names, sizes and ranges of bytes, and as Python file objects for the libraries that need those."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Literal, NamedTuple

import xxhash

from ..errors import AbsentError, DataError

Origin = Literal["file", "glob", "folder"]
Span = tuple[int, int]  # the start and the end of some bytes

UNKNOWN_SIZE = -1
STREAM_BYTES = 128 << 10
LONGEST_SPAN = 256 << 10  # that a digest is made of
_MOST_LOGGED_FILES, _MOST_READS, _MOST_VERSIONS = 8192, 6, 8
_TAIL_BYTES = 16

label_watchers: list[Callable[[str], None]] = []  # so that the command line can tell names from a message's own words


class EditedFileError(DataError):
    """A file holds other bytes than this process has read from it."""


class File(NamedTuple):
    """One file, with the size and the version that it had when it was listed."""

    storage: "Storage"
    path: str
    size: int  # UNKNOWN_SIZE where a server does not tell
    version: Any = None  # its ETag or the time of its last change, if the storage tells

    @property
    def label(self) -> str:
        """The name for messages: never with credentials."""
        label = self.storage.label(self.path)
        for watch in label_watchers:
            watch(label)
        return label

    def read(self, start: int, end: int) -> bytes:
        end = end if self.size == UNKNOWN_SIZE else min(end, self.size)
        return self.storage.read(self, start, end) if start < end else b""

    def beside(self, ending: str, other: str) -> "File | None":
        """The file whose name has the `other` ending in place of ours, if there is one."""
        try:
            return self.storage.beside(self.path, ending, other)
        except AbsentError:
            return None

    def chunks(self, start: int, end: int) -> Iterator[bytes]:
        """The bytes from `start` on. The first requests cover up to `end` and a little more, for the last row."""
        later = min(self.storage.overshoot, max(1 << 10, (end - start) // 2))
        end += later
        while start < self.size:
            size = min(end - start, self.storage.largest_part) if start < end else later
            yield self.read(start, start := start + size)
            later = min(later * 4, self.storage.largest_read) if start >= end else later


class Storage(ABC):
    """Where some files lie. It holds no open handle, so it can be pickled and forked."""

    remote = False
    is_pinned = False  # whether a path always means the same bytes, in every process, and a version is their hash
    has_ranges = True  # whether a file can be read from any byte on
    read_log: "ReadLog"  # where files can be listed
    overshoot = 16 << 10
    largest_read = STREAM_BYTES
    largest_part = 288 << 10  # of a range, at one time. A lane may hold such a part of each of 128 ranges.

    def find(self) -> tuple[Origin, list[File]]:
        """The files under the path, glob or folder that this storage was made for, sorted by name."""
        raise NotImplementedError

    def beside(self, path: str, ending: str, other: str) -> File | None:
        """As `File.beside`, but it may raise an AbsentError."""
        return None

    @abstractmethod
    def read(self, file: File, start: int, end: int) -> bytes:
        """Exactly these bytes, or a DataError."""

    def stream(self, file: File) -> Iterator[bytes]:
        """The whole file, in multiples of STREAM_BYTES, which its readers can then pass on without a copy."""
        start, end = 0, STREAM_BYTES // 2  # but at first only half of that, for those who need no more
        while start < file.size:
            yield file.read(start, end)
            start, end = end, STREAM_BYTES if not start else end + min(3 * end, self.largest_read)

    def label(self, path: str) -> str:
        return path

    def is_matched_itself(self, file: File) -> bool:
        """False for a remote file that was found only because a glob matched one of its folders."""
        return True


class _Known(NamedTuple):
    """Of one file. Threads share it, so it is never altered."""

    sample: dict[Span, int]  # the digests that its fingerprint was made of
    read: dict[Span, int]  # those of the first few reads since, and of a recent one
    versions: tuple[Any, ...] = ()  # the later ones that have passed


class ReadLog:
    """Digests of some of the bytes that have been read. They tell an edit from a `touch` or from a mirror's ETag."""

    def __init__(self) -> None:
        self._files: dict[str, _Known] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_files": self._files.copy()}

    def keep_sample(self, file: File, sample: dict[Span, int]) -> None:
        self._files[file.path] = _Known(sample, {})

    def has_few(self, file: File) -> bool:
        return file.path not in self._files or len(self._files[file.path].read) < _MOST_READS

    def note(self, file: File, start: int, data: bytes) -> None:
        first, known = memoryview(data)[:LONGEST_SPAN], self._files.get(file.path) or _Known({}, {})
        span, digest = (start, start + len(first)), xxhash.xxh3_64_intdigest(first)
        if known.read.get(span, digest) != digest:
            raise _edited(file)
        if len(self._files) > _MOST_LOGGED_FILES:
            self._files = dict(list(self._files.items())[_MOST_LOGGED_FILES // 2 :])
        read = dict(islice(known.read.items(), _MOST_READS))
        read[span] = digest
        self._files[file.path] = _Known(known.sample, read, known.versions)

    def check(self, file: File, size: int, version: Any, read: Callable[[int, int], bytes]) -> None:
        """Raise if a file that now has this size and version holds other bytes. `read` gives them, unchecked."""
        if UNKNOWN_SIZE not in (size, file.size) and size != file.size:
            raise changed_size(file)
        known = self._files.get(file.path) or _Known({}, {})
        if file.version is not None and version not in (None, file.version, *known.versions):
            if any(xxhash.xxh3_64_intdigest(read(*span)) != old for span, old in (known.read | known.sample).items()):
                raise _edited(file)
            self._files[file.path] = known._replace(versions=(version, *known.versions[:_MOST_VERSIONS]))


class Missing(Storage):
    """Stands in for the storage of a file that a run once read, and that can no longer be found."""

    def read(self, file: File, start: int, end: int) -> bytes:
        raise DataError(f"{file.label} was part of this run, but it is gone or has been replaced.")


class RandomAccess(io.RawIOBase):
    """A seekable Python file over any storage."""

    def __init__(self, file: File, read: Callable[[int, int], bytes] | None = None) -> None:
        self._file, self._read, self._position = file, read or file.read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self._position, self._file.size)[whence]) < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        data = self._read(self._position, self._file.size if size < 0 else self._position + size)
        self._position += len(data)
        return data

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Sequential(io.RawIOBase):
    """Chunks of bytes as a file that can be read from its start to its end. It can seek, but only forwards."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._held = chunks, bytearray()
        self.position = 0
        self.last = b""  # the last few bytes that were read

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = 0) -> int:
        assert whence == 0 and offset >= self.position
        while self.position < offset and self.read(min(offset - self.position, 1 << 20)):
            pass
        return self.position

    def ahead(self, start: int, end: int) -> bytes:
        """Bytes at or after the position, which stays."""
        while len(self._held) < end - self.position and (chunk := next(self._chunks, None)) is not None:
            self._held += chunk
        return bytes(memoryview(self._held)[start - self.position : end - self.position])

    def read(self, size: int = -1) -> bytes:
        data = self.ahead(self.position, self.position + size)
        del self._held[:size]
        self.position += len(data)
        self.last = (self.last + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        return data


def changed_size(file: File) -> DataError:
    return DataError(
        f"{file.label} changed size while it was being read (it had {file.size:,} bytes). "
        "Train on files that nothing writes to. To go on with the file as it is now, resume from the last checkpoint "
        "with PackedDataset(..., allow_changes='files')."
    )


def _edited(file: File) -> DataError:
    return EditedFileError(
        f"{file.label} was edited while this job was reading it, so rows could be lost or repeated. Restore it, or "
        "resume from the last checkpoint with PackedDataset(..., allow_changes='files')."
    )
