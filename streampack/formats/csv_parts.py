"""A long row of CSV, which Python's parser gets as several short ones.

That parser takes four bytes for each byte of a field, and never gives them back.
"""

import csv
import re
from collections.abc import Generator, Iterator
from typing import Any

PART_BYTES = 1 << 20


class RowCutter:
    """It cuts at a character with no meaning in the dialect, which ends the one part and begins the next."""

    def __init__(self, dialect: Any) -> None:
        marks = csv.reader([], **dialect).dialect
        self._quote = (marks.quotechar or "").encode()
        special = f"{marks.delimiter}{marks.escapechar or ''} \r\n".encode() + self._quote
        if marks.quoting not in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE):
            special += b"0123456789+-.eE"  # the parser makes numbers of fields
        self._ordinary = re.compile(b"[^%b\x80-\xbf]" % re.escape(special))
        self.excess = 0  # the characters that a cut has added to the parser's last field
        self.has_failed = False  # the parser has met a fault in this line, and wants no more of it

    def cut(self, line: bytes) -> Generator[str, None, bytes]:
        """Gives the parser a line but for its last part, which is returned."""
        start, next_cut, opening, self.has_failed = 0, 0, b"", False
        while found := self._ordinary.search(line, next_cut):
            self.excess = 1
            yield (opening + line[start : found.end()] + b"\n").decode("latin-1")
            if self.has_failed:
                return b""
            if (
                opening := self._quote if self.excess else b""
            ):  # it asks for more and has given no row, so a quote is open
                self.excess = 2
                yield opening.decode()
            start, next_cut = found.start(), found.start() + PART_BYTES
        return opening + line[start:]

    def joined(self, part: list[str], parser: Iterator[list[str]]) -> list[str]:
        """The row that begins with this part."""
        *fields, last = part
        unfinished = bytearray(last, "latin-1")
        while self.excess:
            del unfinished[-self.excess :]
            self.excess = 0
            part = next(parser)
            unfinished += part[0].encode("latin-1")
            if len(part) > 1:
                fields += [unfinished.decode("latin-1"), *part[1:-1]]
                unfinished = bytearray(part[-1], "latin-1")
        return [*fields, unfinished.decode("latin-1")]
