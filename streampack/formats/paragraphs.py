"""Text files in which blank lines part the documents."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..storage.content import Content
from .lines import TextLineReader
from .reader import BadRow, RawRows, too_long

JOINING_ROWS = (
    "load it as rows, such as with rows = datasets.load_dataset('text', data_files=path, split='train'), and join "
    "those: Source(rows.to_iterable_dataset(16).batch(200), text=lambda row: '\\n'.join(row['text']))"
)


class ParagraphReader(TextLineReader):
    """A paragraph belongs to the range in which the blank line just before it starts."""

    def whole_batches(self, content: Content, chunks: Iterator[bytes]) -> Iterator[RawRows]:
        batches = super().whole_batches(content, chunks)
        for paragraphs, places in self._group(((batch.items, batch.places) for batch in batches), True, None):
            yield RawRows(paragraphs, self.decode, places, content.stored_bytes)

    def range_batches(self, start: int, end: int) -> Iterator[RawRows]:
        stored = 0
        for paragraphs, places in self._group(self.lines_from(start, end), start == 0, end):
            stored += sum(len(paragraph) + 1 for paragraph in paragraphs if isinstance(paragraph, bytes))
            yield RawRows(paragraphs, self.decode, places, stored)

    def decode(self, lines: list[Any]) -> list[Any]:
        return [text.replace("\r\n", "\n") if isinstance(text, str) else text for text in super().decode(lines)]

    def _group(
        self, batches: Iterator[tuple[list[Any], Sequence[int]]], ours: bool, end: int | None
    ) -> Iterator[tuple[list[Any], list[int]]]:
        held: list[bytes] = []
        size = first = 0
        for lines, line_places in batches:
            paragraphs: list[Any] = []
            places: list[int] = []
            for line, place in zip(lines, line_places, strict=False):
                is_blank = not isinstance(line, BadRow) and line.isspace()
                if is_blank and held:
                    paragraphs.append(b"".join(held))
                    places.append(first)
                if end is not None and place >= end and (is_blank or not ours):
                    yield paragraphs, places
                    return
                if is_blank:
                    held, size, ours = [], 0, True
                elif ours and size <= self.limit:
                    first = first if held else place
                    size += self.limit + 1 if isinstance(line, BadRow) else len(line)
                    held.append(line)
                    if size > self.limit:
                        held = []
                        paragraphs.append(
                            BadRow(f"{too_long(self.limit).cause}. If the file has no blank lines, {JOINING_ROWS}")
                        )
                        places.append(first)
            yield paragraphs, places
        if held:
            yield [b"".join(held)], [first]
