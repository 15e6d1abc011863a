"""Choosing the reader for a file, and the two readers that pass the work on to others."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from .._util.threads import cached
from ..errors import DamagedFileError, DataError, WrongKindError
from ..formats.base import FileReader
from ..formats.csv_rows import CsvReader
from ..formats.kinds import (
    ARCHIVES,
    LATE_JSON,
    PRESUMED_TEXT,
    SPLIT_ARCHIVE,
    TOKENS,
    format_by_name,
    has_late_json,
    kind_by_content,
    refusal,
)
from ..formats.lines import LineReader
from ..formats.mapped import MappedJsonReader
from ..formats.options import ReadOptions
from ..formats.paragraphs import DelimitedTextReader, ParagraphReader, StoryReader, WikiExtractorReader
from ..formats.reader import NOT_A_ROW, BadRow, RawRows, Reader, Segment, Stretch
from ..formats.running_text import RunningTextReader
from ..formats.stories import STORY_HEAD_BYTES, Stories
from ..formats.tokens import TokenReader
from ..formats.warc import WarcReader
from ..source import Source
from ..storage.archives import held_in_memory
from ..storage.base import File
from ..storage.content import HEAD_BYTES, Content, Head, loosely_decoded, measure_of
from .members import MemberChooser, Neighbours, OnLeftOut

TEXT_FORMATS = ("text", PRESUMED_TEXT)

_DEEPEST = 3  # archives in each other. OpenWebText has two, and a zip file can be made to hold itself.
_READERS: dict[str, type[FileReader]] = {
    "jsonl": MappedJsonReader,
    "json": MappedJsonReader,
    "csv": CsvReader,
    "tsv": CsvReader,
    TOKENS: TokenReader,
    "warc": WarcReader,
    "wikiextractor": WikiExtractorReader,
    # Plain text goes by `sample_by`.
    "document": RunningTextReader,
    "paragraph": ParagraphReader,
    "line": LineReader,
}
_WITH_COLUMNS = ("jsonl", "json", "csv", "tsv", "parquet", "arrow")
_CONTAINERS = ("archive", "warc", "wikiextractor")


class _LateJsonError(WrongKindError):
    """In an archive, such a member keeps the row numbers that it has as plain text, since states count by them."""


@dataclass(frozen=True)
class Readers:
    """Makes the readers of one source's files."""

    source: Source
    options: ReadOptions
    neighbours: Neighbours
    on_left_out: OnLeftOut
    depth: int = 0  # of the archives that the files lie in

    def open(self, file: File, format: str, segments: int = 1, segment_bytes: int = 0) -> FileReader:
        is_unsure = format in TEXT_FORMATS or (
            format not in ("parquet", "arrow", TOKENS) and not format_by_name(file.label)
        )
        if is_unsure:
            return _ByContent(self, file, format, segments, segment_bytes)
        return self.of_format(file, format, segments, segment_bytes)

    def of_format(self, file: File, format: str, segments: int, segment_bytes: int) -> FileReader:
        if format in ARCHIVES:
            return _ArchiveReader(self, file, format, segments)
        if self.options.filter and format not in _WITH_COLUMNS:
            raise DataError(
                f"{file.label} has no columns, so filters= and by() cannot choose among its rows. Leave them out."
            )
        if format == "parquet":
            file = held_in_memory(file, self.options.max_row_bytes)
        return self._class_of(format)(file, format, self.options, segments, segment_bytes)

    def _class_of(self, format: str) -> type[FileReader]:
        if format == "parquet":  # pyarrow is slow to import
            from ..formats.parquet import ParquetReader

            return ParquetReader
        if format == "arrow":
            from ..formats.arrow import ArrowReader

            return ArrowReader
        if format in TEXT_FORMATS:
            return DelimitedTextReader if self.options.delimiter else _READERS[self.options.sample_by]
        return _READERS[format]


class _ByContent(FileReader):
    """Looks at a file's first bytes when it is first read, and leaves the rest to the reader that they call for."""

    def __init__(self, readers: Readers, file: File, format: str, segments: int, segment_bytes: int) -> None:
        super().__init__(file, format, readers.options, segments, segment_bytes)
        self._readers = readers

    @cached
    def _found(self) -> tuple[str, Stories | None]:
        """The format, and how a text file parts its stories."""
        options = self.options
        may_have_stories = self.format in TEXT_FORMATS and options.delimiter is None
        head = Content(self.file).head(STORY_HEAD_BYTES if self.format in TEXT_FORMATS else HEAD_BYTES)
        kind = kind_by_content(self.label, head[:HEAD_BYTES], options.encoding)
        if kind and (kind.is_binary or self.format == PRESUMED_TEXT):
            if kind.format not in _CONTAINERS:
                raise WrongKindError(refusal(self.label, kind))
            return kind.format, None
        text = loosely_decoded(head, options.encoding)
        if self.format == PRESUMED_TEXT and has_late_json(text):
            raise _LateJsonError(refusal(self.label, LATE_JSON))
        if not may_have_stories:
            return self.format, None
        stories = Stories.of(self.label, text, len(head) < STORY_HEAD_BYTES)
        return self.format, stories if stories and (stories.is_sure or options.sample_by == "document") else None

    def _open(self) -> FileReader:
        (format, stories), options = self._found, self.options
        if callable(options.given_text) and format in (*TEXT_FORMATS, "warc", "wikiextractor"):
            raise DataError(no_rows_for_function(self.label))
        if stories and stories.are_short and options.text_plan.by_stories and not options.filter:
            options = replace(options, delimiter=stories.ending)
            return StoryReader(self.file, format, options, self.segments, self.segment_bytes)
        return self._readers.of_format(self.file, format, self.segments, self.segment_bytes)

    def _with_stories(self, batches: Iterator[RawRows]) -> Iterator[RawRows]:
        stories = None if isinstance(self._inner, StoryReader) else self._found[1]
        for batch in batches:
            batch.stories = batch.stories or stories
            yield batch

    @cached
    def _inner(self) -> FileReader:
        return self._open()

    @property
    def in_ranges(self) -> bool:
        return self._inner.in_ranges

    def survey(self) -> list[int] | None:
        """With a reader of its own, as the plan may change the number of segments."""
        try:
            return self._open().survey() if self.segments > 1 else None
        except WrongKindError:  # it waits for the first read, because a state that is loaded may leave the file out
            return None

    def batches(self, number: int) -> Iterator[RawRows]:
        yield from self._with_stories(self._inner.batches(number))

    def progress(self, segment: Segment, weight: int, stretch: Stretch | None, ordinal: int, place: int) -> float:
        return self._inner.progress(segment, weight, stretch, ordinal, place)

    def spans(self, stripes: list[tuple[float, float]]) -> list[range] | None:
        return self._inner.spans(stripes)

    def between(self, places: range) -> Iterator[RawRows]:
        return self._with_stories(self._inner.between(places))

    def locate(self, place: int) -> tuple[int, int]:
        return self._inner.locate(place)

    def label_of(self, place: int) -> str:
        return self._inner.label_of(place)

    def describe(self, place: int, quickly: bool = False) -> str:
        return self._inner.describe(place, quickly)


class _ArchiveReader(FileReader):
    """Reads the members of a tar or zip archive one after another, as one segment. A place counts all their rows."""

    def __init__(self, readers: Readers, file: File, format: str, segments: int) -> None:
        super().__init__(file, format, readers.options, segments, 0)
        self._readers = replace(readers, depth=readers.depth + 1)
        self._chooser = MemberChooser(
            file, readers.source, readers.neighbours, readers.on_left_out, format == SPLIT_ARCHIVE
        )

    def from_start(self, content: Content) -> Iterator[RawRows]:
        last = None
        for first, member, batch, stored in self._member_batches():
            if places := range(first, first + len(batch.places)):
                opens_file, last = batch.opens_file or member is not last, member
                yield replace(batch, places=places, stored=stored, stretch=None, opens_file=opens_file)

    def _member_batches(self) -> Iterator[tuple[int, Reader | File, RawRows, float]]:
        """Each with its first place, and the reader of its member, or the member if that is refused."""
        if self._readers.depth > _DEEPEST:
            raise DamagedFileError(f"{self.label} lies inside {_DEEPEST} other archives. Unpack the outer ones first.")
        first = 0
        for member, format in self._chooser.chosen():
            reader, is_wanted = self._readers.open(member.file, format), self._chooser.is_wanted(member.file)
            share = head.share if isinstance(head := measure_of(member.file), Head) else 0
            try:
                spans = reader.spans([(0, share)]) if share else None  # Parquet has them even here
                for batch in reader.batches(0):
                    if spans:
                        batch.head = sum(place in spans[0] for place in batch.places)
                    if not is_wanted:
                        batch.items, batch.decode = [NOT_A_ROW] * len(batch.places), list
                    yield first, reader, batch, member.stored(batch.stored)
                    first += len(batch.places)
            except WrongKindError as error:  # one odd page among millions must not cost the rest of the archive
                rows: list[object] = [BadRow(str(error).rstrip(".")) if is_wanted else NOT_A_ROW]
                if isinstance(error, _LateJsonError):
                    count = sum(len(batch.places) for batch in self._readers.open(member.file, "text").batches(0))
                    rows += [NOT_A_ROW] * (count - 1)
                refused = RawRows(rows, list, range(len(rows)), 0, head=len(rows) * bool(share))
                yield first, member.file, refused, member.stored(0)
                first += len(rows)

    def _find(self, place: int) -> tuple[Reader | File, int]:
        """It goes on from the last search if it can, so that listing all of an archive's bad rows reads it once."""
        search, found = vars(self).pop("_search", (None, None))
        if search is None or place < found[0]:
            search, found = (search := self._member_batches()), next(search)
        while place >= found[0] + len(found[2].places):
            found = next(search)
        self._search = search, found
        return found[1], found[2].places[place - found[0]]

    def locate(self, place: int) -> tuple[int, int]:
        reader, inner = self._find(place)
        return (0, 0) if isinstance(reader, File) else reader.locate(inner)

    def label_of(self, place: int) -> str:
        reader, inner = self._find(place)
        return reader.label if isinstance(reader, File) else reader.label_of(inner)

    def describe(self, place: int, quickly: bool = False) -> str:
        if not quickly:
            reader, inner = self._find(place)
            if isinstance(reader, Reader):
                return reader.describe(inner)
        return f"{self.label}, row {place}"


def no_rows_for_function(label: str) -> str:
    return (
        f"text= is a function, but {label} is a text file and has no rows to give it. Pass a function that yields the "
        "texts as the source instead."
    )
