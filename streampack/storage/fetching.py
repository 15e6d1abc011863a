"""Fetching parts of a remote file before a reader asks for them."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from .._util.threads import Pool, prefetch
from .base import File

_BLOCK_BYTES = 2 << 20


class _Block(NamedTuple):
    """What one request brought."""

    span: range  # that it is a part of
    start: int
    data: bytes


class FetchedAhead:
    """Fetches spans of a file's bytes in the order given, one block ahead of a reader that goes through them."""

    def __init__(self, file: File, spans: Iterator[range], network: Pool) -> None:
        self._left: deque[range] = deque(maxlen=1)  # the span that the reader has last left
        self._file, self._blocks = file, prefetch(_blocks(file, spans, self._left), network)
        self._block: _Block | None = None

    def wait(self) -> None:
        """For the first block."""
        self._block = next(self._blocks, None)

    def move_to(self, span: range) -> None:
        """Go on to a later span. What is left of the present one is fetched no further."""
        while self._block and self._block.span != span:
            self._left.append(self._block.span)
            self._block = next(self._blocks, None)

    def read(self, start: int, end: int) -> bytes:
        """Bytes outside the present span, or before its present block, are fetched now."""
        data = b""
        while (block := self._block) and start < end and block.start <= start < block.span.stop:
            if more := block.data[start - block.start : end - block.start]:
                data, start = data + more, start + len(more)
            else:
                self._block = next(self._blocks, None)
        return data + self._file.read(start, end)


def _blocks(file: File, spans: Iterator[range], left: deque[range]) -> Iterator[_Block]:
    for span in spans:
        for start in span[::_BLOCK_BYTES]:
            if span not in left:
                yield _Block(span, start, file.read(start, min(start + _BLOCK_BYTES, span.stop)))
