"""JSON: one row a line, or a top-level array, or indented objects one after another."""

import codecs
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec

from .._util.threads import cached
from ..errors import DamagedFileError
from ..storage.content import HEAD_BYTES, NUL_RUN, NUL_RUN_CAUSE, Content, peek
from .fields import TRUNCATED, decode_utf8, text_of
from .json_values import TOO_DEEP, UNDER_A_KEY, JsonValues
from .lines import LineReader
from .options import Text
from .reader import NOT_A_ROW, BadRow, RawRows

_REFUSED = (msgspec.MsgspecError, ValueError, RecursionError, TypeError)
_LONGEST_DOUBTFUL_LINE = 16 << 20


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


def _encoded_object(row: str) -> Any:
    """The object in a string that holds nothing but one as JSON, or None."""
    try:
        return json.loads(row) if row.startswith('{"') else None
    except (ValueError, RecursionError):
        return None


def _key_of_rows(row: Any, text: Text) -> str | None:
    """For an object that is no row itself: the key of a list of rows in it, or of a column as pandas writes one."""
    for key, value in row.items() if isinstance(row, dict) and isinstance(text, str) else ():
        items = value if isinstance(value, list) else list(value.values()) if isinstance(value, dict) else []
        if items and (key == text or not isinstance(items[0], str)) and isinstance(text_of(items[0], text), str):
            return str(key)
    return None


class JsonReader(LineReader):
    """Reads a JSON file: in ranges if it has one row a line, and otherwise from its start."""

    def can_enter(self, head: bytes) -> bool:
        return super().can_enter(head) and self._has_row_a_line(head)

    def _has_row_a_line(self, head: bytes) -> bool:
        if self.options.field:
            return False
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
        values, rows = JsonValues(chunks, self.limit, self.options.field, self.options.text), []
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
        return list(map(self._text_of, rows))

    def _text_of(self, row: Any) -> Any:
        text = self.options.text
        if isinstance(row, str) and isinstance(text, str) and (inner := _encoded_object(row)) is not None:
            if isinstance(found := text_of(inner, text), BadRow):
                return replace(found, cause=f"the row is JSON encoded twice, and {found.cause}, or text=str to keep it")
            return found
        if isinstance(found := text_of(row, text), BadRow) and not found.error and (key := _key_of_rows(row, text)):
            advice = f"If the rows are those under the key {key!r}, pass Source(..., field={key!r}) instead"
            return BadRow(f"{found.cause}. {advice}")
        return found

    def decode(self, lines: list[Any]) -> list[Any]:
        if isinstance(self.options.text, str) and self.options.text.isidentifier():
            try:
                return list(map(attrgetter("text"), map(_column_decoder(self.options.text), lines)))
            except _REFUSED:
                pass
        return [self._decode_line(line) for line in lines]

    def _decode_line(self, line: bytes | BadRow) -> Any:
        if isinstance(line, BadRow):
            return BadRow(f"{line.cause}. {UNDER_A_KEY}") if self.format == "json" else line
        try:
            row = msgspec.json.decode(line)
        except _REFUSED:
            # Python's parser is slower, but takes the NaN and lone surrogates that Python writes.
            if NUL_RUN in line:
                return BadRow(NUL_RUN_CAUSE)
            is_cut = not line.endswith(b"\n") and not line.rstrip().endswith((b"}", b"]", b'"'))
            text = decode_utf8(line.removeprefix(codecs.BOM_UTF8))
            if isinstance(text, BadRow) and is_cut:
                return BadRow(f"the last row is cut off, so the file is {TRUNCATED}")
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
                remedy = f"The file may be {TRUNCATED}" if is_cut else "Each line must hold one whole row"
                return BadRow(f"not valid JSON ({where}). {remedy}")
            except RecursionError:
                return BadRow(TOO_DEEP)
        return self._text_of(row)
