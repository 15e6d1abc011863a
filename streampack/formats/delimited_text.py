"""Text files in which a delimiter, such as <|endoftext|>, parts the documents."""

import re
from collections.abc import Iterator
from typing import Any
from xml.sax.saxutils import unescape

from .._util.threads import cached
from ..errors import warn_once
from ..storage.content import Content, with_line_feeds
from .fields import TRUNCATED
from .lines import LineReader
from .reader import NOT_A_ROW, BadRow, RawRows

_LONG_TEXT = 1 << 20
_OPENING_TAG = re.compile(r'\s*<doc id="[^\n]*? title="([^\n]*)">\n')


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

    def whole_batches(self, content: Content, chunks: Iterator[bytes]) -> Iterator[RawRows]:
        return super().whole_batches(content, with_line_feeds(chunks) if b"\n" in self.ending else chunks)

    def decode(self, lines: list[Any]) -> list[Any]:
        texts = (line if isinstance(line, BadRow) else self.decode_text(line) for line in lines)
        return [text if isinstance(text, BadRow) else self._document(text.replace("\r\n", "\n")) for text in texts]

    def _document(self, text: str) -> Any:
        document = text.removesuffix(self.ending.decode())
        if len(document) == len(text) and (len(text) > _LONG_TEXT or self.options.end_marker in text.strip()[1:-1]):
            warn_once(
                f"{self.label} ends with a long text in which delimiter= does not occur. Check its spelling.", "unmet"
            )
        return document.strip("\n") or NOT_A_ROW


class WikiExtractorReader(DelimitedTextReader):
    """Gives each article's text, as WikiExtractor's own JSON output has it: without the tags and the title."""

    ending = b"</doc>"

    def _document(self, text: str) -> Any:
        if text.isspace():
            return NOT_A_ROW
        if not (tag := _OPENING_TAG.match(text)) or not text.endswith("</doc>"):
            return BadRow(f"an article lacks its <doc> or </doc> tag, so the file is probably {TRUNCATED}")
        return unescape(text[tag.end() : -len(self.ending)].removeprefix(f"{tag[1]}\n").strip("\n"))
