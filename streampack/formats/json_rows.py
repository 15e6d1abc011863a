"""JSON: one row a line, or a top-level array, or indented objects one after another."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from ctypes import c_char_p, c_ssize_t, py_object
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from operator import length_hint
from typing import Any, TypedDict

import msgspec

from .. import compiled
from .._util.threads import cached
from ..errors import DamagedFileError
from ..storage.content import HEAD_BYTES, NUL_RUN, NUL_RUN_CAUSE, Content, peek
from .base import in_batches
from .fields import TRUNCATED, decode_utf8, match_name, text_of
from .filters import decode_kept
from .json_values import TOO_DEEP, UNDER_A_KEY, JsonValues, breaks_off, has_more_values
from .lines import LineReader
from .long_text import LONG_BYTES, LongText, Utf8
from .options import Text
from .reader import NOT_A_ROW, BadRow, RawRows, too_many

_REFUSED = (msgspec.MsgspecError, ValueError, RecursionError, TypeError)
_LONGEST_DOUBTFUL_LINE = 16 << 20
_MOST_BATCH_ROWS = 256
_LONGEST_PARSED = 256 << 10  # in characters, of a row in an array
_PART_BYTES = 256 << 10
# Such as "[INFO]" or "[12:00] Export", which no array begins with.
_BRACKETED_HEADER = re.compile(rb'\[(?!true|false|null|NaN|Infinity)[A-Za-z]|\[[^]["{\n]*\] *[A-Za-z]')
# In a JSON string: an escape that is no second half of a surrogate pair, or a character that is part of no escape.
_CHARACTER_START = re.compile(rb"(?<!\\)\\(?!u[dD][c-fC-F])|(?<=[^\\]{5})[^\\\x80-\xbf]")


@lru_cache
def _column_decoder(column: str) -> Callable[[bytes], Any]:
    """Decodes one column into `.text`, and skips the others without building them."""
    row = msgspec.defstruct("Row", [("text", str | None)], rename={"text": column}, gc=False)
    return msgspec.json.Decoder(row).decode


@lru_cache
def _keys_decoder(paths: tuple[str, ...]) -> Callable[[bytes], Any]:
    """Decodes only the keys that these paths may begin with."""
    keys = dict.fromkeys([*paths, *(path.partition(".")[0] for path in paths)], Any)
    return msgspec.json.Decoder(TypedDict("Keys", keys, total=False)).decode  # type: ignore[operator]


def _usual_texts(lines: list[Any], column: str) -> list[Utf8 | None]:
    """None for a row of any unusual kind, and for all rows if compiled/json_rows.c is not there."""
    texts: list[Utf8 | None] = [None] * len(lines)
    if find := compiled.function("texts_in_rows", None, py_object, py_object, c_ssize_t, c_char_p, c_ssize_t):
        find(lines, texts, len(lines), column.encode(), LONG_BYTES)
    return texts


def _raw_value(row: bytes | msgspec.Raw, path: str) -> msgspec.Raw:
    """Raises KeyError unless `text_of` would find the same by exact names."""
    values, (first, _, rest) = msgspec.json.decode(row, type=dict[str, msgspec.Raw]), path.partition(".")
    return _raw_value(values[first], rest) if rest and match_name(path, values) is None else values[path]


def _long_text(line: bytes, column: str) -> LongText | None:
    """A column's string, which is decoded a part at a time. None if it is short, or anything about it is unusual."""
    with suppress(*_REFUSED, KeyError):
        if line.startswith(b'"') and not line.startswith(
            (b'"{', b'"\\u007')
        ):  # a string is its own text, unless it holds a row
            value = memoryview(msgspec.json.decode(line, type=msgspec.Raw))
        else:
            value = memoryview(_raw_value(line, column))
        if len(value) > LONG_BYTES and value[0] == ord('"'):
            data, start, last = bytearray(), 1, len(value) - 1
            while start < last:
                end = found.start() if (found := _CHARACTER_START.search(value, start + _PART_BYTES, last)) else last
                data += msgspec.json.decode(b'"%b"' % bytes(value[start:end])).encode()
                start = end
            return LongText(data)
    return None


def _parsed(line: bytes | BadRow) -> Any:
    """NOT_A_ROW if it is no JSON."""
    with suppress(*_REFUSED):
        return json.loads(line)  # type: ignore[arg-type]
    return NOT_A_ROW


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
        if start.startswith(b"[") and not _BRACKETED_HEADER.match(start):
            return self._has_array_a_line
        return start.partition(b"\n")[0].strip() != b"{"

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
        return following == b"[" or (following == b"" and by_index and opening not in (b"[{", b"[["))

    @cached
    def _is_lines(self) -> bool:
        return self._has_row_a_line(peek(Content(self.file).text(self.options.encoding), HEAD_BYTES)[0])

    def describe(self, place: int, quickly: bool = False) -> str:
        return super().describe(place, quickly) if self._is_lines else f"{self.label}, row {place}"

    def from_start(self, content: Content) -> Iterator[RawRows]:
        head, chunks = peek(content.text(self.options.encoding), HEAD_BYTES)
        if self._has_row_a_line(head):
            return self.line_batches(content, chunks)
        return in_batches(self._values(content, chunks), self._texts, content)

    def _values(self, content: Content, chunks: Iterator[bytes]) -> Iterator[tuple[Any, int, float | None, int]]:
        # What a run from release 0.2 holds out depends on how far the parser reads ahead.
        side = self.options.side
        longest = self.limit if side and side.rule.reads else min(self.limit, _LONGEST_PARSED)
        values = JsonValues(chunks, self.limit, longest, self.options.field, self.options.text)
        count = batch_start = stored = 0
        is_measured = bool(content.held_bytes)

        def placed(row: Any) -> tuple[Any, int, float | None, int]:
            nonlocal count, batch_start, stored
            count, parsed = count + 1, None
            if content.stored_bytes != stored or count - batch_start == _MOST_BATCH_ROWS or values.was_long:
                batch_start, stored, parsed = count, content.stored_bytes, values.bytes_passed()
            return row, count - 1, parsed, values.size_of_last() if is_measured else 0

        try:
            yield from map(placed, values)  # a loop's variable would keep a huge row alive
        except ValueError as error:
            # Where a broken value ends is anyone's guess, so it cannot be skipped by itself.
            raise DamagedFileError(f"{self.label}, row {count}: {error}.") from error

    def _texts(self, rows: list[Any]) -> list[Any]:
        if bytearray in map(type, rows):  # a long row is not parsed yet, just as a line
            return [(self.decode if type(row) is bytearray else self._texts)([row])[0] for row in rows]
        return self._kept(lambda kept: list(map(self._text_of, kept)), rows, rows)

    def _kept(self, decode: Callable[[list[Any]], list[Any]], items: list[Any], rows: list[Any]) -> list[Any]:
        """A row that is no JSON is left to `decode`, which says what is wrong with it."""
        if (filter := self.options.filter) is None:
            return decode(items)
        verdicts = filter.of_rows([_encoded_object(row) if type(row) is str else row for row in rows])
        if NOT_A_ROW in rows:
            verdicts = [None if row is NOT_A_ROW else verdict for row, verdict in zip(rows, verdicts, strict=True)]
        return decode_kept(decode, items, verdicts)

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
        if sum(map(length_hint, lines)) > (most := self.most_parts):
            lines = [too_many(most, "values") if has_more_values(line, most) else line for line in lines]
        if (filter := self.options.filter) is None:
            return self._decode(lines)
        try:
            rows = list(map(_keys_decoder(filter.paths) if filter.paths else msgspec.json.decode, lines))
        except _REFUSED:
            rows = list(map(_parsed, lines))
        return self._kept(self._decode, lines, rows)

    def _decode(self, lines: list[Any]) -> list[Any]:
        if not (isinstance(column := self.options.text, str) and column.isidentifier()):
            return list(map(self._decode_line, lines))
        if all(texts := _usual_texts(lines, column)):
            return texts
        return [text or self._decode_column(line, column) for text, line in zip(texts, lines, strict=True)]

    def _decode_column(self, line: Any, column: str) -> Any:
        with suppress(*_REFUSED):
            if len(line) <= LONG_BYTES:
                return _column_decoder(column)(line).text
        return self._decode_line(line)

    def _decode_line(self, line: bytes | BadRow) -> Any:
        if isinstance(line, BadRow):
            return BadRow(f"{line.cause}. {UNDER_A_KEY}") if self.format == "json" else line
        if (
            len(line) > LONG_BYTES
            and isinstance(column := self.options.text, str)
            and (long := _long_text(line, column))
        ):
            return long
        try:
            row = msgspec.json.decode(line)
        except _REFUSED:
            # Python's parser is slower, but takes the NaN and lone surrogates that Python writes.
            if NUL_RUN in line:
                return BadRow(NUL_RUN_CAUSE, is_cut=line.endswith(NUL_RUN))
            is_cut = not line.endswith(b"\n") and not line.rstrip().endswith((b"}", b"]", b'"'))
            text = decode_utf8(line.removeprefix(codecs.BOM_UTF8))
            if isinstance(text, BadRow) and is_cut:
                return BadRow(f"the last row is cut off, so the file is {TRUNCATED}", is_cut=True)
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
                is_row = text.lstrip().startswith(("{", "[", '"'))
                is_cut = is_row and not line.endswith(b"\n") and breaks_off(text, error)
                remedy = f"The file may be {TRUNCATED}" if is_cut else "Each line must hold one whole row"
                return BadRow(f"not valid JSON ({where}). {remedy}", is_cut=is_cut)
            except RecursionError:
                return BadRow(TOO_DEEP)
        return self._text_of(row)
