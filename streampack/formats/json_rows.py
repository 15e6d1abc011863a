"""JSON: one row a line, or a top-level array, or indented objects one after another."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec

from .._util.threads import cached
from ..errors import DamagedFileError, warn_once
from ..storage.content import ENCODING_REMEDY, HEAD_BYTES, Content, peek
from .fields import decode_utf8, text_of
from .lines import LineReader
from .reader import NOT_A_ROW, BadRow, RawRows, too_long

_TOO_DEEP = "the JSON is nested too deeply to be a row"
_REFUSED = (msgspec.MsgspecError, ValueError, RecursionError, TypeError)
_LONGEST_DOUBTFUL_LINE = 16 << 20
_NOT_SPACE = re.compile(r"[^ \t\r\n]")


@lru_cache
def _column_decoder(column: str) -> Callable[[bytes], Any]:
    """Decodes one column into `.text`, and skips the others without building them."""
    row = msgspec.defstruct("Row", [("text", str | None)], rename={"text": column}, gc=False)
    return msgspec.json.Decoder(row).decode


def _after_array_line(chunks: Iterator[bytes], most: int) -> bytes | None:
    """The first character after a first line that ends in "]", or b"" at the file's end. None for any other line.

    The line is never held, and None is also the answer once `most` bytes of it have passed.
    """
    last = b""
    for chunk in chunks:
        line, has_ended, rest = (chunk if last else chunk.lstrip()).partition(b"\n")
        last, most = line.rstrip()[-1:] or last, most - len(line)
        if most < 0:
            return None
        if has_ended:
            following = next(filter(None, map(bytes.lstrip, chain([rest], chunks))), b"")
            return following[:1] if last == b"]" else None
    return b"" if last == b"]" else None


class JsonReader(LineReader):
    """Reads a JSON file: in ranges if it has one row a line, and otherwise from its start."""

    def can_enter(self, head: bytes) -> bool:
        return super().can_enter(head) and self._has_row_a_line(head)

    def _has_row_a_line(self, head: bytes) -> bool:
        start = head.removeprefix(codecs.BOM_UTF8).lstrip()
        return self._has_array_a_line if start.startswith(b"[") else start.partition(b"\n")[0].strip() != b"{"

    @cached
    def _has_array_a_line(self) -> bool:
        """A file that starts with "[" is one array of rows, or its rows are arrays. Its second line tells which."""
        text = self.options.text
        by_index = isinstance(text, str) and text.partition(".")[0].isdecimal()
        head, chunks = peek(Content(self.file).text(self.options.encoding), HEAD_BYTES)
        opening = b"".join(head.split())[:2]
        # A .json file is often one endless line, which must not be read twice without a reason.
        may_be_arrays = by_index or callable(text) or opening != b"[{"
        most = self.limit if self.format == "jsonl" else _LONGEST_DOUBTFUL_LINE if may_be_arrays else HEAD_BYTES
        following = _after_array_line(chunks, max(most, HEAD_BYTES))
        # A lone line is a row only if text= picks one of its items, and the items are no rows themselves.
        has_array_a_line = following == b"[" or (following == b"" and by_index and opening not in (b"[{", b"[["))
        if (
            has_array_a_line
            and not self.options.reads_whole_first_line
            and _after_array_line(iter([head]), HEAD_BYTES) != b"["
        ):
            warn_once(
                f"the rows of {self.label} are arrays, but this run began with a release that took each of their items "
                "for a row. It goes on that way, so that its batches stay the same. A new run reads the file rightly."
            )
            return False
        return has_array_a_line

    @cached
    def _is_lines(self) -> bool:
        return self._has_row_a_line(peek(Content(self.file).text(self.options.encoding), HEAD_BYTES)[0])

    def describe(self, place: int, quickly: bool = False) -> str:
        return super().describe(place, quickly) if self._is_lines else f"{self.label}, row {place}"

    def whole_batches(self, content: Content, chunks: Iterator[bytes]) -> Iterator[RawRows]:
        head, chunks = peek(chunks, HEAD_BYTES)
        if self._has_row_a_line(head):
            yield from super().whole_batches(content, chunks)
            return
        values, rows = _Values(chunks, self.limit), []
        count = stored = 0
        try:
            for row in values:
                rows.append(row)
                if content.stored_bytes != stored or len(rows) == 256 or values.was_long:
                    stored, places = content.stored_bytes, range(count, count + len(rows))
                    yield RawRows(rows, self._texts, places, content.stored_before(values.bytes_passed()))
                    count, rows = count + len(rows), []
        except (ValueError, DamagedFileError) as error:
            yield RawRows(rows, self._texts, range(count, count + len(rows)), content.stored_bytes)
            if isinstance(error, DamagedFileError):
                raise
            # Where a broken value ends is anyone's guess, so it cannot be skipped by itself.
            raise DamagedFileError(f"{self.label}, row {count + len(rows)}: {error}.") from error
        yield RawRows(rows, self._texts, range(count, count + len(rows)), content.stored_bytes)

    def _texts(self, rows: list[Any]) -> list[Any]:
        return [text_of(row, self.options.text) for row in rows]

    def decode(self, lines: list[Any]) -> list[Any]:
        if isinstance(self.options.text, str) and self.options.text.isidentifier():
            try:
                return list(map(attrgetter("text"), map(_column_decoder(self.options.text), lines)))
            except _REFUSED:
                pass
        return [self._decode_line(line) for line in lines]

    def _decode_line(self, line: bytes | BadRow) -> Any:
        if isinstance(line, BadRow):
            return line
        try:
            row = msgspec.json.decode(line)
        except _REFUSED:
            # Python's parser is slower, but takes the NaN and lone surrogates that Python writes.
            text = decode_utf8(line.removeprefix(codecs.BOM_UTF8))
            if isinstance(text, BadRow):
                return text
            if not text.strip(" \t\r\n\x1a"):
                return NOT_A_ROW
            try:
                row = json.loads(text)
            except ValueError as error:
                where = (
                    f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
                    if isinstance(error, json.JSONDecodeError)
                    else error
                )
                return BadRow(f"not valid JSON ({where}). Each line must hold one whole row")
            except RecursionError:
                return BadRow(_TOO_DEEP)
        return text_of(row, self.options.text)


class _Values:
    """The items of a top-level array, or top-level objects, parsed one at a time from a rolling buffer.

    Streaming parsers built on yajl refuse NaN and turn lone surrogates into "?", so this uses Python's.
    """

    def __init__(self, chunks: Iterator[bytes], limit: int) -> None:
        self._chunks, self._limit = chunks, limit
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogatepass")
        self._parse = json.JSONDecoder().raw_decode
        self._text, self._at = "", 0
        self._bytes_held = self._bytes_dropped = 0
        self.was_long = False

    def bytes_passed(self) -> float:
        """About how many bytes the values so far took."""
        return self._bytes_dropped + self._bytes_held * self._at / len(self._text)

    def __iter__(self) -> Iterator[Any]:
        while mark := self._next_mark():
            if mark != "[":
                yield self._value()
                continue
            self._at += 1
            while (mark := self._next_mark()) != "]":
                yield self._value()
                mark = self._next_mark()
                if mark not in (",", "]"):
                    raise ValueError("not valid JSON (expecting ',' or ']'). The file may be truncated")
                self._at += mark == ","
            self._at += 1

    def _next_mark(self) -> str:
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._refill():
                return ""
        self._at = found.start()
        return found[0]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._parse(self._text, self._at)
            except RecursionError:
                raise ValueError(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if len(self._text) - self._at > self._limit and is_cut_short:
                    raise ValueError(too_long(self._limit).cause) from None
                if not (is_cut_short and self._refill()):
                    raise ValueError(f"not valid JSON ({error.msg}). The file may be truncated") from None
            else:
                if end < len(self._text) or not self._refill():  # a number may go on in the next chunk
                    self.was_long, self._at = end - self._at > 1 << 16, end
                    return value

    def _refill(self) -> bool:
        """Double what is held, so that a long value is parsed again only a few times."""
        parts = [self._text[self._at :]]
        added, size, wanted = 0, len(parts[0]), min(2 * len(parts[0]), self._limit)
        try:
            while (size <= wanted or len(parts) == 1) and (chunk := next(self._chunks, None)) is not None:
                parts.append(self._decoder.decode(chunk))
                added, size = added + len(chunk), size + len(parts[-1])
        except UnicodeDecodeError:
            raise ValueError(f"this row or one soon after is not valid UTF-8. {ENCODING_REMEDY}") from None
        if len(parts) > 1:
            dropped = self._bytes_held * self._at // max(1, len(self._text))
            self._bytes_dropped, self._bytes_held = self._bytes_dropped + dropped, self._bytes_held - dropped + added
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1
