"""What the readers of files share."""

from dataclasses import dataclass

from ...threads import cached
from ...tokenization.cutting import Cutter
from ..content import HEAD_BYTES, is_plain_utf8
from ..reader import Reader
from ..source import Source, Text
from ..storage import File


@dataclass(frozen=True)
class Reading:
    """A source's options, with the dataset's defaults filled in."""

    source: Source
    text: Text
    sample_by: str
    cutter: Cutter


class FileReader(Reader):
    def __init__(self, file: File, format: str, reading: Reading, segments: int, segment_bytes: int) -> None:
        self.file, self.format, self.reading = file, format, reading
        self.segments, self.segment_bytes = segments, segment_bytes
        self.label = file.label
        self.limit = reading.source.max_row_bytes

    def survey(self) -> list[int] | None:
        """Look into the file while planning. Gives its segments' weights, if the plan by size does not suit it."""
        return None


class RangedReader(FileReader):
    """A reader of text that can start in the middle of a file, if the file's first bytes allow.

    A file that was planned as ranges and turns out not to allow it is read whole, as its first segment.
    """

    counts_lines = True

    @cached
    def in_ranges(self) -> bool:
        return self.segments > 1 and self.can_enter(self.file.read(0, HEAD_BYTES))

    def can_enter(self, head: bytes) -> bool:
        return is_plain_utf8(self.file, head, self.reading.source.encoding)

    def survey(self) -> list[int] | None:
        return [self.file.size] if self.segments > 1 and not self.in_ranges else None

    def range_of(self, number: int) -> tuple[int, int]:
        return number * self.segment_bytes, min((number + 1) * self.segment_bytes, self.file.size)
