"""Text files in which blank lines, or a delimiter such as <|endoftext|>, part the documents."""

import re
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any
from xml.sax.saxutils import unescape

from .._util.threads import cached
from ..errors import warn_once
from ..storage.content import Content, HeadCounter, with_line_feeds
from .base import decode_text, sizes_of
from .fields import TRUNCATED
from .joining import JOINING_ROWS
from .lines import LineReader
from .reader import NOT_A_ROW, BadRow, RawRows, too_long, too_many

_LONG_TEXT = 1 << 20
_OPENING_TAG = re.compile(r'\s*<doc id="[^\n]*? title="([^\n]*)">\n')


class ParagraphReader(LineReader):
    """A paragraph belongs to the range in which the blank line just before it starts."""

    def line_batches(self, content: Content, chunks: Iterator[bytes]) -> Iterator[RawRows]:
        batches, head = super().line_batches(content, chunks), HeadCounter(content)
        for paragraphs, places in self._group(((batch.items, batch.places) for batch in batches), True, None):
            yield RawRows(paragraphs, self.decode, places, content.stored_bytes, head=head.count(sizes_of(paragraphs)))

    def in_range(self, start: int, end: int) -> Iterator[RawRows]:
        stored = 0
        for paragraphs, places in self._group(self.lines_from(start, end), start == 0, end):
            stored += sum(len(paragraph) + 1 for paragraph in paragraphs if isinstance(paragraph, bytes))
            yield RawRows(paragraphs, self.decode, places, stored)

    def decode(self, lines: list[Any]) -> list[Any]:
        return [text.replace("\r\n", "\n") if isinstance(text, str) else text for text in super().decode(lines)]

    def _group(
        self, batches: Iterator[tuple[list[Any], Sequence[int]]], ours: bool, end: int | None
    ) -> Iterator[tuple[list[Any], list[int]]]:
        held: list[bytes] = []  # the paragraph so far, with an entry for each batch
        size = count = first = 0
        is_refused = False
        for lines, line_places in batches:
            paragraphs: list[Any] = []
            places: list[int] = []
            # A BadRow stands for a line that is too long, and it counts as one that is not blank.
            has_bad = BadRow in set(map(type, lines))
            plain = [b"?" if isinstance(line, BadRow) else line for line in lines] if has_bad else lines
            start = 0
            for blank in [*compress(range(len(lines)), map(bytes.isspace, plain)), len(lines)]:
                if start < blank and ours and not is_refused:
                    first = first if held else line_places[start]
                    held.append(b"".join(plain[start:blank]))
                    size, count = size + len(held[-1]), count + blank - start
                    is_long = size > self.limit or (has_bad and plain[start:blank] != lines[start:blank])
                    if is_refused := is_long or count > self.most_parts:
                        cause = (too_long(self.limit) if is_long else too_many(self.most_parts, "lines")).cause
                        paragraphs.append(BadRow(f"{cause}. If the file has no blank lines, {JOINING_ROWS}"))
                        places.append(first)
                        held = []
                if blank == len(lines):
                    break
                if held:
                    paragraphs.append(b"".join(held))
                    places.append(first)
                if end is not None and line_places[blank] >= end:
                    yield paragraphs, places
                    return
                held, size, count, start, ours, is_refused = [], 0, 0, blank + 1, True, False
            yield paragraphs, places
            if not ours and end is not None and lines and line_places[len(lines) - 1] >= end:
                return
        if held:
            yield [b"".join(held)], [first]


class DelimitedTextReader(LineReader):
    """Each document is a long "line" that ends with the delimiter. The line ends around it are no part of the text."""

    counts_lines = False

    @cached
    def ending(self) -> bytes:
        return (self.options.delimiter or "").replace("\r\n", "\n").encode()

    def can_enter(self, head: bytes) -> bool:
        # In "=====", only a reader that comes from the start knows where the delimiter "===" begins.
        overlaps = any(self.ending.startswith(self.ending[start:]) for start in range(1, len(self.ending)))
        return super().can_enter(head) and not overlaps and b"\n" not in self.ending

    def line_batches(self, content: Content, chunks: Iterator[bytes]) -> Iterator[RawRows]:
        return super().line_batches(content, with_line_feeds(chunks) if b"\n" in self.ending else chunks)

    def decode(self, lines: list[Any]) -> list[Any]:
        texts = (line if isinstance(line, BadRow) else decode_text(line) for line in lines)
        return [text if isinstance(text, BadRow) else self._document(text.replace("\r\n", "\n")) for text in texts]

    def _document(self, text: str) -> Any:
        document = text.removesuffix(self.ending.decode())
        if len(document) == len(text) and (len(text) > _LONG_TEXT or self.options.end_marker in text.strip()[1:-1]):
            warn_once(
                f"{self.label} ends with a long text in which delimiter= does not occur. Check its spelling.", "unmet"
            )
        return document.strip("\n") or NOT_A_ROW


class StoryReader(DelimitedTextReader):
    """Its delimiter was found in the file's start. If that is a line end and a marker, the line end may be CRLF."""

    def can_enter(self, head: bytes) -> bool:
        return LineReader.can_enter(self, head)

    def line_batches(self, content: Content, chunks: Iterator[bytes]) -> Iterator[RawRows]:
        return LineReader.line_batches(self, content, chunks)

    def decode(self, lines: list[Any]) -> list[Any]:
        advice = ". If the file is one document, pass Source(..., delimiter=False)"
        return super().decode([BadRow(line.cause + advice) if isinstance(line, BadRow) else line for line in lines])

    def _document(self, text: str) -> Any:
        ending = self.ending.decode()
        story = text.removesuffix(ending).removeprefix(ending.lstrip()).strip("\n")
        return story if story.strip() else NOT_A_ROW


class WikiExtractorReader(DelimitedTextReader):
    """Gives each article's text, as WikiExtractor's own JSON output has it: without the tags and the title."""

    ending = b"</doc>"

    def _document(self, text: str) -> Any:
        if text.isspace():
            return NOT_A_ROW
        if not (tag := _OPENING_TAG.match(text)) or not text.endswith("</doc>"):
            cause = f"an article lacks its <doc> or </doc> tag, so the file is probably {TRUNCATED}"
            return BadRow(cause, is_cut=not text.endswith("</doc>"))
        return unescape(text[tag.end() : -len(self.ending)].removeprefix(f"{tag[1]}\n").strip("\n"))
