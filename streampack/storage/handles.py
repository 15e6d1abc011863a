"""Python file objects over our storage, for the libraries that need them."""

import io
from collections.abc import Callable, Iterator

from .base import File

_TAIL_BYTES = 16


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

    def read(self, size: int = -1) -> bytes:
        while len(self._held) < size and (chunk := next(self._chunks, None)) is not None:
            self._held += chunk
        data = bytes(memoryview(self._held)[:size])
        del self._held[:size]
        self.position += len(data)
        self.last = (self.last + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        return data
