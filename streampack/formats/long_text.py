"""Texts that stay in UTF-8: those that go straight to the engine, and that of a huge row.

As a `str`, one emoji would make each of its characters take four bytes, and decoding it would take half as much again.
"""

import codecs
import ctypes
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

Utf8 = bytearray  # a valid text that is not blank. It is never altered, but `bytes` stand for ids.
LONG_BYTES = 4 << 20  # a reader may give a longer text in this form
_STEP = 64 << 10
_ABRIDGED = 1 << 18
_HUGE_BYTES = 32 << 20


class LongText:
    """UTF-8 with an index. It has a length in characters, and its slices are strings, as those of a `str` are."""

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        """Raises UnicodeDecodeError unless the data is valid."""
        self.data, self._is_blank = data, True
        self._bytes, self._characters = [0], [0]  # before each of some places
        while (start := self._bytes[-1]) < len(data):
            part, size = codecs.utf_8_decode(data[start : start + _STEP], None, start + _STEP >= len(data))
            self._bytes.append(start + size)
            self._characters.append(self._characters[-1] + len(part))
            self._is_blank = self._is_blank and part.isspace()
        if len(data) > _HUGE_BYTES and sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
            library.malloc_trim(0)  # memory peaks while its ids are made, so give back what glibc keeps unused

    def __len__(self) -> int:
        return self._characters[-1]

    def __str__(self) -> str:
        return str(self.data, "utf-8")

    def __reduce__(self) -> tuple[Any, ...]:
        return LongText, (bytes(self.data),)

    def __getitem__(self, span: slice) -> str:
        start, end, _ = span.indices(len(self))
        first, last = bisect_right(self._characters, start) - 1, bisect_left(self._characters, end)
        text = str(memoryview(self.data)[self._bytes[first] : self._bytes[last]], "utf-8")
        return text[start - self._characters[first] : max(start, end) - self._characters[first]]

    def isspace(self) -> bool:
        return self._is_blank


def decoded(values: Sequence[Any], beyond: int = 0) -> Any:
    """With a string for each `Utf8` of more than so many bytes."""
    if Utf8 not in map(type, values):
        return values
    return [one.decode() if type(one) is Utf8 and len(one) > beyond else one for one in values]


def in_full(values: list[Any]) -> list[Any]:
    """For code that needs real strings."""
    if {LongText, Utf8}.isdisjoint(map(type, values)):
        return values
    return [str(one) if type(one) is LongText else one for one in decoded(values)]


def abridged(value: Any) -> Any:
    """For a sample, the two ends of a long text are enough."""
    return f"{value[:_ABRIDGED]} {value[-_ABRIDGED:]}" if isinstance(value, LongText) else decoded([value])[0]
