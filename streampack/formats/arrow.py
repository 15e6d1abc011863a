"""Arrow's stream format, which `save_to_disk` writes, and its file format (Feather)."""

import ctypes
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import repeat
from typing import Any

import pyarrow as pa

from ..errors import DamagedFileError, DataError
from ..storage.archives import held_in_memory
from ..storage.base import File, RandomAccess, Sequential
from ..storage.content import Content, HeadCounter, check_expansion, check_not_pointer, peek
from ..storage.disk import Disk
from .arrow_messages import REMEDY, TAIL_BYTES, Read, blocks_of, check_next_batch
from .base import FileReader
from .columns import FilterColumns, TextColumn, unpacked_bytes
from .fields import TRUNCATED
from .reader import RawRows, Stretch

BATCH_BYTES = 256 << 10
POOL = pa.system_memory_pool()  # the default one keeps the memory of a huge batch

_FILE_MAGIC = b"ARROW1\0\0"  # the file format is this, then a stream, then an index
_STREAM_START = b"\xff\xff\xff\xff"
_STREAM_END = _STREAM_START + bytes(4)
_MOST_PADDING = 64

_Batch = tuple[Any, float, float]  # with where it ends: in the stored file, and once that is unpacked


class ArrowReader(FileReader):
    """A place is a row's number."""

    def from_start(self, content: Content) -> Iterator[RawRows]:
        with explained(self.file, "Arrow"):
            mapped = self._map()
            row, stored, passed, total, head = 0, 0.0, 0.0, 0, HeadCounter(content)
            for batch, reached, unpacked in self._streamed(content) if mapped is None else self._in_place(mapped):
                column = TextColumn(self.label, batch.schema, self.options.text)
                total += (size := unpacked_bytes(column.stored(batch)))
                check_expansion(self.label, reached, total, REMEDY)
                data, filter = column.of(batch), self.options.filter
                judged = FilterColumns(self.label, batch.schema, filter) if filter else None
                count, step = len(data), max(1, len(data) * BATCH_BYTES // max(1, size, data.nbytes))
                stretch = Stretch(range(row, row + count), stored, reached)
                for start in range(0, count, step):
                    end = min(start + step, count)
                    so_far = stored + (reached - stored) * end / count
                    places = range(row + start, row + end)
                    held = head.count(repeat((unpacked - passed) / count, len(places)))
                    items, verdicts = data.slice(start, step), judged and judged.verdicts(batch.slice(start, step))
                    items, decode = column.kept(items, verdicts) if verdicts else (items, column.decode)
                    if mapped is not None and hasattr(mmap, "MADV_DONTNEED"):
                        _drop_pages(mapped)
                    rows = RawRows(items, decode, places, so_far, stretch=stretch, head=held)
                    if end == count:
                        del batch, data, items, decode  # or a huge row would outlive its use
                    yield rows
                    if mapped is not None:
                        self.file.read(int(so_far) // 2, int(so_far) // 2 + 4096)  # this has it checked for edits
                row, stored, passed = row + count, reached, unpacked

    def survey(self) -> list[int] | None:
        """A stream that was cut off is reported before the job starts, and not when it has been trained on."""
        file, tail = self.file, max(0, self.file.size - len(_STREAM_END) - _MOST_PADDING)
        is_stream = not file.storage.remote and file.read(0, 4) == _STREAM_START  # a server may not serve the tail
        if is_stream and _STREAM_END not in file.read(tail, file.size):
            raise self._unended()
        return super().survey()

    def _unended(self) -> DamagedFileError:
        return DamagedFileError(
            f"{self.label} has no end marker, so it is probably {TRUNCATED}. If its writer just left the marker out, "
            "on_error='skip-file' reads all its rows."
        )

    def _map(self) -> pa.Buffer | None:
        """A local file is mapped, so that other columns, and batches skipped on a resume, are never read."""
        if not isinstance(self.file.storage, Disk) or not self.file.read(0, 8).startswith((_FILE_MAGIC, _STREAM_START)):
            return None
        return self.file.storage.patiently(self.file.path, lambda: _mapped(self.file.path))

    def _in_place(self, mapped: pa.Buffer) -> Iterator[_Batch]:
        source, data = pa.BufferReader(mapped), memoryview(mapped).cast("B")
        if (offset := _stream_offset(bytes(data[:128]))) is None:
            yield from self._by_index(source, lambda start, end: data[start:end])
            return
        source.seek(offset)
        yield from self._of_stream(source, lambda start, end: data[start:end], float)
        end = source.tell()
        self._check_ending(
            offset, bytes(data[end - len(_STREAM_END) : end]), len(data) - end, bytes(data[-TAIL_BYTES:])
        )

    def _streamed(self, content: Content) -> Iterator[_Batch]:
        head, chunks = peek(content.unpacked(), 128)
        if (offset := _stream_offset(head)) is None:
            if self.file.read(0, len(_FILE_MAGIC)) != _FILE_MAGIC:
                raise DataError(f"{self.label} can only be read by the index at its end. Unpack the file first.")
            read = lru_cache(1)(
                held_in_memory(self.file, self.limit).read
            )  # so that the check and pyarrow share a read
            yield from self._by_index(RandomAccess(self.file, read), read)
            return
        stream = Sequential(chunks)
        stream.read(offset)
        yield from self._of_stream(stream, stream.ahead, content.stored_before)
        ending, rest = stream.last[-len(_STREAM_END) :], 0
        while data := stream.read(BATCH_BYTES):
            rest += len(data)
        self._check_ending(offset, ending, rest, stream.last[-TAIL_BYTES:])

    def _of_stream(self, source: Any, read: Read, stored_before: Callable[[float], float]) -> Iterator[_Batch]:
        def next_of(reader: Any) -> _Batch:
            check_next_batch(self.label, read, source.tell())
            return reader.read_next_batch(), stored_before(source.tell()), source.tell()

        return map(next_of, repeat(pa.ipc.open_stream(source, memory_pool=POOL)))  # a loop would hold the last batch

    def _by_index(self, source: Any, read: Read) -> Iterator[_Batch]:
        def check(block: tuple[int, int]) -> None:
            check_next_batch(self.label, lambda start, end: read(*block)[start:end], 0)

        reader, (dictionaries, batches) = pa.ipc.open_file(source, memory_pool=POOL), blocks_of(read, self.file.size)
        for block in dictionaries:
            check(block)
        for index, block in enumerate(batches):
            check(block)
            end = self.file.size * (index + 1) / len(batches)
            yield reader.get_batch(index), end, end

    def _check_ending(self, offset: int, ending: bytes, rest: int, tail: bytes) -> None:
        """From where the stream began, its last bytes, how many follow it, and the last of the file."""
        if offset and not tail.endswith(b"ARROW1"):  # pyarrow takes a file cut between two batches as complete
            raise DamagedFileError(f"{self.label} is {TRUNCATED}.")
        if not offset and ending != _STREAM_END:
            raise self._unended()
        index = int.from_bytes(tail[:4], "little") + TAIL_BYTES if tail.endswith(b"ARROW1") else 0
        if rest > index + _MOST_PADDING:
            raise DamagedFileError(f"{self.label} goes on after its end marker. If files were joined, keep them apart.")


def _mapped(path: str) -> pa.Buffer:
    """Python's own map would keep the file open, and many lanes read hundreds at once."""
    with pa.memory_map(os.fsencode(path)) as file:
        return file.read_buffer()


def _drop_pages(mapped: pa.Buffer) -> None:
    """Or those that have been read would count as our memory."""
    ctypes.CDLL(None).madvise(ctypes.c_void_p(mapped.address), ctypes.c_size_t(mapped.size), mmap.MADV_DONTNEED)


def _stream_offset(head: bytes) -> int | None:
    """Where the stream begins. None for a file that holds no whole stream, as Polars writes it."""
    if not head.startswith(_FILE_MAGIC):
        return 0
    rest = head[len(_FILE_MAGIC) :].lstrip(b"\0")
    return len(head) - len(rest) if rest.startswith(_STREAM_START) else None


@contextmanager
def explained(file: File, format: str) -> Iterator[None]:
    """Turn pyarrow's complaints into errors that name the file."""
    try:
        yield
    except GeneratorExit:  # a reader may be closed at exit, when pyarrow's classes are already gone
        raise
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # the machine's fault, not the file's
            raise DataError(f"Cannot read {file.label}: {error}.") from error
        check_not_pointer(file, file.read(0, 64))
        raise DamagedFileError(
            f"{file.label} is truncated, corrupt or not {format} ({str(error).strip()}). "
            "Download or write the file again."
        ) from error
