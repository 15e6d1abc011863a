"""The values of a JSON file that does not have one row a line, one at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from operator import length_hint
from typing import Any

import msgspec
import numpy as np

from .._util import limits
from ..storage.content import ENCODING_REMEDY
from .reader import too_long, too_many

TOO_DEEP = "the JSON is nested too deeply to be a row"
UNDER_A_KEY = "If the rows lie under a key of one large object, name that key with Source(field=...)"
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_IS_MARK = bytes(byte in b'",[]{}' for byte in range(256))
_DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def has_more_values(text: Any, most: int) -> bool:
    """Counted before they are built. The marks inside strings count too, but real text has far too few of those."""
    marks = ",[{" if isinstance(text, str) else b",[{"
    return length_hint(text) > most and sum(map(text.count, marks)) > most


def breaks_off(text: str, error: ValueError) -> bool:
    """Whether more text could mend the JSON."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.msg.startswith("Unterminated") or error.pos > len(text) - 16


def _invalid(reason: str) -> ValueError:
    return ValueError(f"not valid JSON ({reason}). The file may be truncated")


def _check(data: bytearray) -> None:
    """That it is JSON. Nothing is built, unless it has what only Python's parser takes."""
    try:
        try:
            msgspec.json.decode(data, type=msgspec.Raw)
        except msgspec.DecodeError:
            json.loads(data)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise _invalid(error.msg) from None


class _Scanner:
    """Finds the end of a string, an array or an object that comes in parts, by its quotes and brackets alone."""

    def __init__(self) -> None:
        self.values = 0  # about how many it has had so far
        self._depth, self._in_string, self._is_escaped = 0, False, False

    def end_in(self, part: bytes) -> int | None:
        if self._is_escaped and part:
            part, self._is_escaped = b"." + part[1:], False
        if b"\\" in part:
            part = part.replace(b"\\\\", b"..").replace(b'\\"', b"..")
            self._is_escaped = part.endswith(b"\\")
        if self._in_string and b'"' not in part:
            return None
        if not len(places := np.flatnonzero(np.frombuffer(part.translate(_IS_MARK), bool))):
            return None
        marks = np.frombuffer(part, np.uint8)[places]
        is_outside = np.logical_xor.accumulate(marks == ord('"')) == self._in_string  # of strings, after each mark
        steps = _DEPTH_STEPS[marks] * is_outside
        depths = self._depth + np.cumsum(steps)
        if len(ends := places[is_outside & (depths == 0)]):
            return int(ends[0]) + 1
        self.values += int(np.count_nonzero((is_outside & (marks == ord(","))) | (steps > 0)))
        self._depth, self._in_string = int(depths[-1]), not is_outside[-1]
        return None


class JsonValues:
    """The items of a top-level array, or top-level objects, or the items under `field`, parsed one at a time.

    Streaming parsers built on yajl refuse NaN and turn lone surrogates into "?", so this uses Python's.
    A value of more than about `longest` characters is given unparsed, as a bytearray of valid JSON.
    """

    def __init__(self, chunks: Iterator[bytes], limit: int, longest: int, field: str | None, column: Any) -> None:
        self._chunks, self._limit, self._field = chunks, limit, field
        self._longest, self._column = longest, column
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogatepass")
        self._parse = json.JSONDecoder().raw_decode
        self._text, self._at, self._start = "", 0, 0
        self._bytes_held = self._bytes_dropped = self._unparsed_bytes = 0
        self.was_long = False

    def bytes_passed(self) -> float:
        """About how many bytes the values so far took."""
        return self._bytes_dropped + self._bytes_held * self._at / len(self._text)

    def size_of_last(self) -> int:
        """In bytes, with the comma after it."""
        return (self._unparsed_bytes or len(self._text[self._start : self._at].encode("utf-8", "surrogatepass"))) + 1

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
                key = str(json.loads(key) if type(key := self._value()) is bytearray else key)
                self._expect(":")
                self._at += 1
                self._next_mark()
            yield key
            if self._expect(",", closing) == ",":  # this may refill, which moves `_at`
                self._at += 1
        self._at += 1

    def _expect(self, *marks: str) -> str:
        if (mark := self._next_mark()) not in marks:
            raise _invalid(f"expecting {' or '.join(map(repr, marks))}")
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

    def _value(self, advice: str = UNDER_A_KEY) -> Any:
        self._unparsed_bytes = 0
        while True:
            try:
                value, end = self._parse(self._text, self._at)
            except RecursionError:
                raise ValueError(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_cut_short = breaks_off(self._text, error)
                if len(self._text) - self._at > self._longest and is_cut_short:
                    break
                if is_cut_short and has_more_values(self._text[self._at :], most := limits.most_parts(self._limit)):
                    raise ValueError(f"{too_many(most, 'values').cause}. {advice}") from None
                if not (is_cut_short and self._refill()):
                    raise _invalid(error.msg) from None
            else:
                # A number may go on in the next chunk, even after a "." or an "e+".
                if end + 2 * (type(value) in (int, float)) < len(self._text) or not self._refill():
                    self.was_long, self._start, self._at = end - self._at > 1 << 16, self._at, end
                    return value
        return self._unparsed(advice)

    def _unparsed(self, advice: str) -> bytearray:
        data, scanner, size, most = bytearray(), _Scanner(), 0, limits.most_parts(self._limit)
        while (end := scanner.end_in(part := self._text[self._at :].encode("utf-8", "surrogatepass"))) is None:
            size, self._at = size + len(self._text) - self._at, len(self._text)
            if size > self._limit or scanner.values > most:
                fault = too_long(self._limit) if size > self._limit else too_many(most, "values")
                raise ValueError(f"{fault.cause}. {advice}")
            data += part
            if not self._refill():
                raise _invalid("a value does not end")
        data += part[:end]
        self._at += len(part[:end].decode("utf-8", "surrogatepass"))
        self.was_long, self._unparsed_bytes = True, len(data)
        _check(data)  # if it is broken, it may have swallowed the rows after it
        return data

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
