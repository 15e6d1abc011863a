"""Compressed JSON lines that lanes and tracks share by stretches of lines, so that each unpacks little but its own.

A gzip member or a zstd frame can be unpacked by itself. But only a reader that comes from the file's start knows for
certain where one begins, and how many lines lie before it. So one rank of a job goes through the file once, and gives
the others its `Map`. The file is cut into equal *periods*, and a share is the same part of each:

    members   |    |    |    |    |    |    |    |    |    |    |    |    |
    shares    |   lane 0   |    lane 1    |     lane 0    |     lane 1    |
    periods   |             0             |               1               |

A file of one member has one period, and a lane unpacks it up to the end of its share. The cuts follow from the format
and the text alone. They are part of the state's format, like the ordinals, which count a share's own lines.
"""

import codecs
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, takewhile
from typing import Any, NamedTuple

import numpy as np
import xxhash

from .._util.arrays import Array
from .._util.processes import in_main_process
from .._util.threads import Pool, cached, report
from ..errors import DamagedFileError, DataError
from ..storage.base import File
from ..storage.compression import CORRUPT, compression_of, members
from ..storage.content import HEAD_BYTES, Content, is_plain_utf8
from ..storage.sharing import once_a_job
from .json_rows import JsonReader
from .lines import handed_over, split_lines
from .reader import WHOLE, RawRows, Segment, Stretch

MEMBERS_A_STRETCH, MOST_PERIODS = 4, 16  # on average, half a member is unpacked in vain before each stretch
_STEPS, _LEAST_STEP, _MOST_EXPANSION = 1024, 256, 100
_WITH_MEMBERS = ("gzip", "zstd", "bzip2", "xz")
_MOST_MAPS = 64
_maps: dict[tuple[str, Any], Any] = {}


class Map(NamedTuple):
    """Of a file that has been unpacked to its end without a fault."""

    lines: list[int]  # how many have ended after each of some equal steps of text, and at last after all of it
    offsets: list[int]  # of the members, but of one at most in each step
    lines_before: list[int]  # each of those

    def line_at(self, part: int, whole: int, first_step: int) -> int:
        """The line at `part / whole` of the text from that step on. The first part also gets all before it."""
        if part in (0, whole):
            return self.lines[-1] + 1 if part else 0  # the last line may lack its end
        step, rest = divmod(part * (len(self.lines) - 1 - first_step), whole)
        before, after = self.lines[first_step + step : first_step + step + 2]
        return before + (after - before) * rest // whole


def periods(member_count: int, sharers: int) -> int:
    return max(1, min(member_count // (MEMBERS_A_STRETCH * sharers), MOST_PERIODS))


class MappedJsonReader(JsonReader):
    """Where no map can be made, as of a damaged file, lanes share it by single rows like any other sequential file."""

    def read(self, segment: Segment, skip: int = 0) -> Iterator[RawRows]:
        if segment.sharers and (found := self._file_map):
            yield from self._share(found, segment, skip)
        else:
            yield from super().read(segment, skip)

    def read_ahead(self, segment: Segment, skip: int, network: Pool) -> Iterator[RawRows]:
        _ = segment.sharers and self._file_map  # here, or each of a file's slices would make it on a thread of its own
        return super().read_ahead(segment, skip, network)

    def first_member_size(self, most: int) -> int | None:
        """In stored bytes. None if that is more than about `most`, or if the file cannot be entered at its members."""
        chunks = _stored(self.file, 0, most + (128 << 10))
        with suppress(*CORRUPT):
            starts = (start for start, _ in members(chunks, self.compression)) if self.compression else iter([0])
            first = next(starts, 0)
            return next((start for start in starts if start != first), None)
        return None

    @cached
    def compression(self) -> str | None:
        """If what it unpacks to is the lines themselves."""
        compression = compression_of(self.label, self.file.read(0, HEAD_BYTES))
        with suppress(DamagedFileError):
            if compression in _WITH_MEMBERS and self._is_lines:
                head = Content(self.file).head()
                return compression if is_plain_utf8(self.file, head, self.options.encoding) else None
        return None

    @cached
    def _file_map(self) -> Map | None:
        return in_main_process(_shared_map, File(*self.file), self.compression) if self.compression else None

    @cached
    def _held_lines(self) -> int:
        """How many of the first lines lie in the file's `Head`."""
        content = Content(self.file)
        heads = (batch.head for batch in self.from_start(content) if batch.places) if content.held.share else iter(())
        return sum(takewhile(bool, heads))

    def _share(self, found: Map, segment: Segment, skip: int) -> Iterator[RawRows]:
        count, end = periods(len(found.offsets), segment.sharers), 0
        first_step = int(min(0.9, Content(self.file).held.share) * (len(found.lines) - 1))
        for turn in range(count):
            # Neighbouring shares are in different periods at any time, in case the file is sorted.
            period = (turn + segment.low * segment.sharers // WHOLE + segment.part) % count
            edges = (period * WHOLE + edge for edge in (segment.low, segment.high))
            first, stop = (found.line_at(edge, count * WHOLE, first_step) for edge in edges)
            start, end = end, end + stop - first
            stretch = Stretch(range(start, end), self.file.size * turn / count, self.file.size * (turn + 1) / count)
            for place, lines in self._lines(found, first + max(0, skip - start), stop):
                places, ordinal = range(place, place + len(lines)), start + place - first
                head = min(len(lines), max(0, self._held_lines - place))
                ordinals = range(ordinal, ordinal + len(lines))
                yield RawRows(lines, self.decode, places, stretch.after, ordinals, stretch, head)

    def _lines(self, found: Map, first: int, stop: int) -> Iterator[tuple[int, list[bytes]]]:
        """The lines in this range, in batches, each after the number of its first."""
        if first >= stop:
            return
        assert self.compression
        member = max(0, bisect_left(found.lines_before, first) - 1)  # in which the line before the first ends
        chunks = (chunk for _, chunk in members(_stored(self.file, found.offsets[member]), self.compression))
        try:
            for lines, _ in split_lines(_after_lines(chunks, first - found.lines_before[member]), self.limit):
                if not first and lines and isinstance(lines[0], bytes):
                    lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
                if count := min(len(lines), stop - first):
                    yield first, handed_over(lines)[:count]
                if (first := first + count) == stop:
                    return
        except CORRUPT as error:
            raise DataError(f"{self.label} has changed since this job began to read it. Restore it.") from error


def _stored(file: File, start: int, end: int | None = None) -> Iterator[bytes]:
    for chunk in file.chunks(start, start + (32 << 10)):
        yield chunk
        if end is not None and (start := start + len(chunk)) >= end:
            return


def _after_lines(chunks: Iterator[bytes], count: int) -> Iterator[bytes]:
    for chunk in chunks if count else ():
        if (found := np.count_nonzero(is_end := _is_line_end(chunk))) >= count:
            return filter(None, chain([chunk[np.flatnonzero(is_end)[count - 1] + 1 :]], chunks))
        count -= int(found)
    return chunks


def _is_line_end(chunk: bytes) -> Array:
    return np.asarray(np.frombuffer(chunk, np.uint8) == ord("\n"))


def _shared_map(file: File, compression: str) -> Map | None:
    ends = xxhash.xxh3_64_hexdigest(file.read(0, HEAD_BYTES) + file.read(max(0, file.size - HEAD_BYTES), file.size))
    key = f"map of {file.label} {file.size} {ends}"  # a file's version may differ between the nodes
    if (found := _maps.get((key, file.version))) is None:
        if len(_maps) >= _MOST_MAPS:
            _maps.clear()
        found = _maps[key, file.version] = once_a_job(key, lambda: _map(file, compression) or ())
    return Map(*found) if found else None


def _map(file: File, compression: str) -> Map | None:
    step, found = max(_LEAST_STEP, file.size // _STEPS), Map([0], [], [])
    size = count = 0
    last_member = last_step = -1
    try:
        for start, chunk in members(_stored(file, 0), compression):
            report(f"counting the lines of {file.label}")
            if start != last_member and size // step > last_step:
                found.offsets.append(start)
                found.lines_before.append(count)
                last_step = size // step
            is_end, before = _is_line_end(chunk), 0
            for mark in range(len(found.lines) * step - size, len(chunk) + 1, step):
                found.lines.append(count := count + int(np.count_nonzero(is_end[before:mark])))
                before = mark
            last_member, size, count = start, size + len(chunk), count + int(np.count_nonzero(is_end[before:]))
            if size > _MOST_EXPANSION * file.size:
                return None
    except CORRUPT:
        return None
    found.lines.append(count)
    return found if size else None
