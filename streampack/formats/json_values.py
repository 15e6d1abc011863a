"""Parsing a JSON file that has no row on each line."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from ..storage.content import ENCODING_REMEDY
from .reader import too_long

TOO_DEEP = "the JSON is nested too deeply to be a row"
UNDER_A_KEY = "If the rows lie under a key of one large object, name that key with Source(field=...)"
_NOT_SPACE = re.compile(r"[^ \t\r\n]")


class JsonValues:
    """The items of a top-level array, or top-level objects, or the items under `field`, parsed one at a time.

    Streaming parsers built on yajl refuse NaN and turn lone surrogates into "?", so this uses Python's.
    """

    def __init__(self, chunks: Iterator[bytes], limit: int, field: str | None, column: Any) -> None:
        self._chunks, self._limit, self._field = chunks, limit, field
        self._column = column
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
            if self._field:
                yield from self._under(self._field)
            elif mark == "[":
                yield from (self._value() for _ in self._entries())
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
                self._value()
                keys += [key] * (len(keys) < 30)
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
                raise ValueError(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if len(self._text) - self._at > self._limit and is_cut_short:
                    raise ValueError(f"{too_long(self._limit).cause}. {UNDER_A_KEY}") from None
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
