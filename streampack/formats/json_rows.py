"""JSON: one row a line, or a top-level array, or indented objects one after another."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from operator import attrgetter, length_hint
from typing import Any, TypedDict

import msgspec

from .._util import limits
from .._util.threads import cached
from ..errors import DamagedFileError
from ..storage.content import ENCODING_REMEDY, HEAD_BYTES, NUL_RUN, NUL_RUN_CAUSE, Content, peek
from .base import in_batches
from .fields import TRUNCATED, decode_utf8, text_of
from .filters import decode_kept
from .lines import LineReader
from .long_text import LONG_BYTES, LongText
from .options import Text
from .reader import NOT_A_ROW, BadRow, RawRows, too_long, too_many

_REFUSED = (msgspec.MsgspecError, ValueError, RecursionError, TypeError)
_LONGEST_DOUBTFUL_LINE = 16 << 20
_MOST_BATCH_ROWS = 256
_TOO_DEEP = "the JSON is nested too deeply to be a row"
_UNDER_A_KEY = "If the rows lie under a key of one large object, name that key with Source(field=...)"
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_PART_BYTES = 256 << 10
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


def _long_text(line: bytes, column: str) -> LongText | None:
    """A column's string, which is decoded a part at a time. None if it is short, or anything about it is unusual."""
    with suppress(*_REFUSED, KeyError):
        value = memoryview(msgspec.json.decode(line, type=dict[str, msgspec.Raw])[column])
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


def _has_more_values(text: Any, most: int) -> bool:
    """Counted before they are built. The marks inside strings count too, but real text has far too few of those."""
    marks = ",[{" if isinstance(text, str) else b",[{"
    return length_hint(text) > most and sum(map(text.count, marks)) > most


def _breaks_off(text: str, error: ValueError) -> bool:
    """Whether more text could mend the JSON."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.msg.startswith("Unterminated") or error.pos > len(text) - 16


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
        values = _JsonValues(chunks, self.limit, self.options.field, self.options.text)
        count = batch_start = stored = 0
        is_measured = bool(content.held_bytes)
        try:
            for count, row in enumerate(values, 1):
                parsed = None
                if content.stored_bytes != stored or count - batch_start == _MOST_BATCH_ROWS or values.was_long:
                    batch_start, stored, parsed = count, content.stored_bytes, values.bytes_passed()
                yield row, count - 1, parsed, values.size_of_last() if is_measured else 0
        except ValueError as error:
            # Where a broken value ends is anyone's guess, so it cannot be skipped by itself.
            raise DamagedFileError(f"{self.label}, row {count}: {error}.") from error

    def _texts(self, rows: list[Any]) -> list[Any]:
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
            lines = [too_many(most, "values") if _has_more_values(line, most) else line for line in lines]
        if (filter := self.options.filter) is None:
            return self._decode(lines)
        try:
            rows = list(map(_keys_decoder(filter.paths) if filter.paths else msgspec.json.decode, lines))
        except _REFUSED:
            rows = list(map(_parsed, lines))
        return self._kept(self._decode, lines, rows)

    def _decode(self, lines: list[Any]) -> list[Any]:
        if isinstance(self.options.text, str) and self.options.text.isidentifier():
            try:
                if max(map(len, lines)) <= LONG_BYTES:
                    return list(map(attrgetter("text"), map(_column_decoder(self.options.text), lines)))
            except _REFUSED:
                pass
        return [self._decode_line(line) for line in lines]

    def _decode_line(self, line: bytes | BadRow) -> Any:
        if isinstance(line, BadRow):
            return BadRow(f"{line.cause}. {_UNDER_A_KEY}") if self.format == "json" else line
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
                is_cut = is_row and not line.endswith(b"\n") and _breaks_off(text, error)
                remedy = f"The file may be {TRUNCATED}" if is_cut else "Each line must hold one whole row"
                return BadRow(f"not valid JSON ({where}). {remedy}", is_cut=is_cut)
            except RecursionError:
                return BadRow(_TOO_DEEP)
        return self._text_of(row)


class _JsonValues:
    """The items of a top-level array, or top-level objects, or the items under `field`, parsed one at a time.

    Streaming parsers built on yajl refuse NaN and turn lone surrogates into "?", so this uses Python's.
    """

    def __init__(self, chunks: Iterator[bytes], limit: int, field: str | None, column: Any) -> None:
        self._chunks, self._limit, self._field = chunks, limit, field
        self._column = column
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogatepass")
        self._parse = json.JSONDecoder().raw_decode
        self._text, self._at, self._start = "", 0, 0
        self._bytes_held = self._bytes_dropped = 0
        self.was_long = False

    def bytes_passed(self) -> float:
        """About how many bytes the values so far took."""
        return self._bytes_dropped + self._bytes_held * self._at / len(self._text)

    def size_of_last(self) -> int:
        """In bytes, with the comma after it."""
        return len(self._text[self._start : self._at].encode("utf-8", "surrogatepass")) + 1

    def __iter__(self) -> Iterator[Any]:
        while mark := self._next_mark():
            if self._field:
                yield from self._under(self._field)
            elif mark == "[":
                for _ in self._entries():
                    yield self._value()
            else:
                yield self._value()

    def _under(self, path: str) -> Iterator[Any]:
        """The items of the array, or the values of the object, that a path of keys leads to from here."""
        if (mark := self._next_mark()) != "{" and (path or mark != "["):
            raise ValueError(f"field={self._field!r} leads to no array or object here")
        keys: list[str] = []
        is_found = not path
        for key in self._entries():
            if path and (path == key or path.startswith(f"{key}.")):
                yield from self._under(path[len(key) + 1 :])
                is_found = True
            elif path:
                self._value(f"That is the value of the key {key[:80]!r}, which has to be read to get to the field")
                keys += [key[:80]] * (len(keys) < 30)
            elif key is not None and key == self._column:
                raise ValueError(f"field={self._field!r} leads to one row. Pass text='{self._field}.{key}' instead")
            else:
                yield self._value()
        if not is_found:
            raise ValueError(f"there is no key {path!r}; the keys are {keys}. Pass Source(field=...) the right one")

    def _entries(self) -> Iterator[Any]:
        """Goes through the array or object that starts here. It stops before each value, and gives its key."""
        closing = "]" if self._next_mark() == "[" else "}"
        self._at += 1
        while self._next_mark() != closing:
            key = None
            if closing == "}":
                key = str(self._value())
                self._expect(":")
                self._at += 1
                self._next_mark()
            yield key
            if self._expect(",", closing) == ",":  # this may refill, which moves `_at`
                self._at += 1
        self._at += 1

    def _expect(self, *marks: str) -> str:
        if (mark := self._next_mark()) not in marks:
            raise ValueError(f"not valid JSON (expecting {' or '.join(map(repr, marks))}). The file may be truncated")
        return mark

    def _next_mark(self) -> str:
        if (mark := self._text[self._at : self._at + 1]).strip():  # this spares most searches
            return mark
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._refill():
                return ""
        self._at = found.start()
        return found[0]

    def _value(self, advice: str = _UNDER_A_KEY) -> Any:
        while True:
            try:
                value, end = self._parse(self._text, self._at)
            except RecursionError:
                raise ValueError(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_cut_short = _breaks_off(self._text, error)
                if len(self._text) - self._at > self._limit and is_cut_short:
                    raise ValueError(f"{too_long(self._limit).cause}. {advice}") from None
                if is_cut_short and _has_more_values(self._text[self._at :], most := limits.most_parts(self._limit)):
                    raise ValueError(f"{too_many(most, 'values').cause}. {advice}") from None
                if not (is_cut_short and self._refill()):
                    raise ValueError(f"not valid JSON ({error.msg}). The file may be truncated") from None
            else:
                if end < len(self._text) or not self._refill():  # a number may go on in the next chunk
                    self.was_long, self._start, self._at = end - self._at > 1 << 16, self._at, end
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
