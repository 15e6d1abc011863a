"""Arrow's stream format, which `save_to_disk` writes, and its file format (Feather)."""

import io
import mmap
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from ..errors import DamagedFileError
from ..storage.content import Content, peek
from .base import FileReader
from .reader import RawRows, Stretch
from .tables import BATCH_BYTES, TextColumn, explained

_FILE_MAGIC = b"ARROW1\0\0"  # the file format is this, then a stream, then an index
_STREAM_START = b"\xff\xff\xff\xff"
_STREAM_END = _STREAM_START + bytes(4)
_TAIL_BYTES = 10  # of the file format: the size of the index, and the magic again
_MOST_PADDING = 64


class ArrowReader(FileReader):
    """Reads an Arrow file from its start, as one segment. A place is a row's number."""

    def batches(self, number: int) -> Iterator[RawRows]:
        with explained(self.file, "Arrow"):
            mapped = self._map()
            row, stored = 0, 0.0
            for batch, reached in self._streamed() if mapped is None else self._in_place(mapped):
                column = TextColumn(self.label, batch.schema, self.options.text)
                data = column.of(batch)
                step = max(1, len(data) * BATCH_BYTES // max(1, data.nbytes))
                stretch = Stretch(range(row, row + len(data)), stored, reached)
                for start in range(0, len(data), step):
                    end = min(start + step, len(data))
                    so_far = stored + (reached - stored) * end / len(data)
                    places = range(row + start, row + end)
                    yield RawRows(data.slice(start, step), column.decode, places, so_far, stretch=stretch)
                    if mapped is not None and hasattr(mmap, "MADV_DONTNEED"):
                        mapped.madvise(mmap.MADV_DONTNEED)  # or the pages read would count as our memory
                row, stored = row + len(data), reached

    def _map(self) -> mmap.mmap | None:
        """A local file is mapped, so that other columns, and batches skipped on a resume, are never read."""
        if self.file.storage.remote or not self.file.read(0, 8).startswith((_FILE_MAGIC, _STREAM_START)):
            return None
        with open(self.file.path, "rb") as handle:
            return mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)

    def _in_place(self, mapped: mmap.mmap) -> Iterator[tuple[Any, float]]:
        source = pa.BufferReader(pa.py_buffer(mapped))
        source.seek(_stream_offset(mapped[:128]))
        for batch in pa.ipc.open_stream(source):
            yield batch, source.tell()
        end = source.tell()
        self._check_ending(mapped[end - len(_STREAM_END) : end], len(mapped) - end, mapped[-_TAIL_BYTES:])

    def _streamed(self) -> Iterator[tuple[Any, float]]:
        content = Content(self.file)
        head, chunks = peek(content.unpacked(), 128)
        stream = _Sequential(chunks)
        stream.read(_stream_offset(head))
        for batch in pa.ipc.open_stream(stream):
            yield batch, content.stored_before(stream.position)
        ending, rest = stream.last[-len(_STREAM_END) :], 0
        while data := stream.read(BATCH_BYTES):
            rest += len(data)
        self._check_ending(ending, rest, stream.last)

    def _check_ending(self, ending: bytes, rest: int, tail: bytes) -> None:
        """From the last bytes of the stream, how many follow it, and the last of the file."""
        if ending != _STREAM_END:  # pyarrow takes a file cut between two batches as complete
            raise DamagedFileError(
                f"{self.label} is truncated: its end marker is missing. Download or write the file again."
            )
        index = int.from_bytes(tail[:4], "little") + _TAIL_BYTES if tail.endswith(b"ARROW1") else 0
        if rest > index + _MOST_PADDING:
            raise DamagedFileError(f"{self.label} goes on after its end marker. If files were joined, keep them apart.")


def _stream_offset(head: bytes) -> int:
    return max(0, head.find(_STREAM_START)) if head.startswith(_FILE_MAGIC) else 0


class _Sequential(io.RawIOBase):
    """Chunks of bytes as a file that pyarrow can read from start to end."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._held = chunks, bytearray()
        self.last, self.position = b"", 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        while len(self._held) < size and (chunk := next(self._chunks, None)) is not None:
            self._held += chunk
        data = bytes(memoryview(self._held)[:size])
        del self._held[:size]
        self.position += len(data)
        self.last = (self.last + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        return data
