"""Files whose rows are made of lines. A line belongs to the range with its first byte.

Only LF ends a line, unless a reader chooses another ending.
"""

import codecs
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BytesIO
from itertools import accumulate, chain, repeat
from typing import Any

from .._util.threads import pause
from ..storage.content import Content, HeadCounter
from .base import RangedReader, decode_text, preceded, sizes_of
from .reader import BadRow, RawRows, spans_of, too_long

Lines = tuple[list[Any], list[int]]  # bytes or BadRows; where each starts, and then where the next one does

_LONGEST_HELD = 4 << 20
_LONGEST_COUNTED = 1 << 30
_LONGEST_BLANK_LINE = 256  # a paragraph is found by the blank line before it


def split_lines(
    chunks: Iterator[bytes],
    limit: int,
    start: int = 0,
    reread: Callable[[int, int], bytes] | None = None,
    ending: bytes = b"\n",
    skipped: int = 0,
) -> Iterator[Lines]:
    """Lines with their ends. One above the limit becomes a BadRow as soon as that shows.

    With `reread`, a long line is measured first and only then loaded. `start` lies `skipped` bytes into the chunks.
    """
    held: list[bytes] = []
    size = 0  # of the unfinished line at `start`
    lines: list[Any]
    for lines, unfinished, chunk_size in chain(_split_chunks(chunks, ending, skipped), [([b""], b"", 0)]):
        pause(0)
        if lines and (chunk_size or size):
            offsets = [start, *accumulate(map(len, lines), initial=start + size)]
            del offsets[1]
            if size > limit:  # already reported
                del lines[0], offsets[0]
            elif size:
                lines[0] = reread(start, offsets[1]) if reread and not held else b"".join([*held, lines[0]])
            if size + chunk_size > limit:
                lines[:] = [too_long(limit) if len(line) > limit else line for line in lines]  # type: ignore[misc]
            held, size, start = [], 0, offsets[-1]
            yield lines, offsets
        held.append(unfinished)
        size += len(unfinished)
        if size > limit or (reread and size > _LONGEST_HELD):
            held = []
        if size > limit >= size - len(unfinished):
            yield [too_long(limit)], [start, start + size]


def _split_chunks(chunks: Iterator[bytes], ending: bytes, skipped: int) -> Iterator[tuple[list[bytes], bytes, int]]:
    """For each chunk: the lines that end in it, the bytes after those, and the size of both together."""
    if ending == b"\n":
        yield from map(_split_chunk, chunks, chain([skipped], repeat(0)))  # a loop's variable would keep the chunk
        return
    doubtful = b""  # may be the start of an ending
    for chunk in chunks:
        *parts, rest = (data := doubtful + chunk[skipped:]).split(ending)
        skipped = 0
        rest, doubtful = rest[: (sure := max(0, len(rest) - len(ending) + 1))], rest[sure:]
        yield [part + ending for part in parts], rest, len(data) - len(doubtful)
    yield [], doubtful, len(doubtful)


def _split_chunk(chunk: bytes, skipped: int) -> tuple[list[bytes], bytes, int]:
    (stream := BytesIO(chunk)).seek(skipped)  # a slice would be a copy
    lines = stream.readlines()
    return lines, lines.pop() if lines and not chunk.endswith(b"\n") else b"", len(chunk) - skipped


def handed_over(lines: list[Any]) -> list[Any]:
    """The generators that made the list still hold it, and would keep a huge line alive after it has been decoded."""
    moved, lines[:] = lines[:], []
    return moved


class LineReader(RangedReader):
    """One row a line. A place is a byte offset in a file read in ranges, and a line number in any other."""

    ending = b"\n"
    _last_located = (0, 0)

    def decode(self, lines: list[Any]) -> list[Any]:
        """In a text file, each line is a document."""
        with suppress(TypeError, UnicodeDecodeError):  # a bad row
            if 0 not in b"".join(lines):
                return [text.removesuffix("\n").removesuffix("\r") for text in map(bytes.decode, lines)]
        texts = (line if isinstance(line, BadRow) else decode_text(line) for line in lines)
        return [text if isinstance(text, BadRow) else text.removesuffix("\n").removesuffix("\r") for text in texts]

    def spans(self, stripes: list[tuple[float, float]]) -> list[range] | None:
        return spans_of(stripes, self.file.size) if self.in_ranges else None

    def between(self, places: range) -> Iterator[RawRows]:
        return self.in_range(max(0, places.start - _LONGEST_BLANK_LINE), places.stop)

    def from_start(self, content: Content) -> Iterator[RawRows]:
        return self.line_batches(content, content.text(self.options.encoding))

    def line_batches(self, content: Content, chunks: Iterator[bytes]) -> Iterator[RawRows]:
        count, head = 0, HeadCounter(content)
        for lines, _ in split_lines(chunks, self.limit, ending=self.ending):
            places, in_head = range(count, count := count + len(lines)), head.count(sizes_of(lines))
            yield RawRows(handed_over(lines), self.decode, places, content.stored_bytes, head=in_head)

    def in_range(self, start: int, end: int) -> Iterator[RawRows]:
        stored = 0
        for lines, offsets in self.lines_from(start, end):
            count = bisect_left(offsets, end, hi=len(lines))
            stored += offsets[count] - offsets[0]
            yield RawRows(handed_over(lines)[:count], self.decode, offsets[:count], stored)
            if offsets[-1] >= end:
                return

    def lines_from(self, start: int, end: int) -> Iterator[Lines]:
        """The lines to the end of the file, from the first that starts in the range; none if none does."""
        ending, before = self.ending, max(0, start - len(self.ending))
        chunks = self.chunks(before, end)
        first = next(chunks)
        while start and ending not in first and len(first) < end - before - 1 and (more := next(chunks, None)):
            first += more
        if start == 0:
            start = skipped = len(codecs.BOM_UTF8) * first.startswith(codecs.BOM_UTF8)
        elif (found := first.find(ending, 0, end - before - 1)) >= 0:
            skipped = found + len(ending)
            start = before + skipped
        else:
            return iter(())
        return split_lines(preceded(first, chunks), self.limit, start, self.file.read, ending, skipped)

    def locate(self, place: int) -> tuple[int, int]:
        if not self.in_ranges:
            return place, 0
        # From the last count on, so that listing all of a file's bad rows reads it once.
        counted, row = self._last_located if self._last_located[0] <= place else (0, 0)
        for start in range(counted, place, _LONGEST_HELD):
            row += self.file.read(start, min(start + _LONGEST_HELD + len(self.ending) - 1, place)).count(self.ending)
        self._last_located = place, row
        return row, 0

    def describe(self, place: int, quickly: bool = False) -> str:
        if self.in_ranges and (quickly or place - self._last_located[0] > _LONGEST_COUNTED):
            return f"{self.label}, the line at byte {place:,}"
        return super().describe(place)
