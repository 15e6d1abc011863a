"""What the readers of files share."""

from .._util.threads import cached
from ..storage.base import File
from ..storage.content import HEAD_BYTES, NUL_RUN, NUL_RUN_CAUSE, is_plain_utf8
from .fields import decode_utf8
from .options import ReadOptions
from .reader import BadRow, Reader, Segment, Stretch


class FileReader(Reader):
    """Reads one file, which the plan has cut into `segments` segments."""

    def __init__(self, file: File, format: str, options: ReadOptions, segments: int, segment_bytes: int) -> None:
        self.file, self.format, self.options = file, format, options
        self.segments, self.segment_bytes = segments, segment_bytes
        self.label = file.label
        self.limit = options.max_row_bytes

    def survey(self) -> list[int] | None:
        """Look into the file while planning. Gives its segments' weights, if the plan by size does not suit it."""
        return None

    def decode_text(self, data: bytes) -> str | BadRow:
        """For bytes that are trained on as they stand in the file."""
        if 0 in data and NUL_RUN in data:
            return BadRow(NUL_RUN_CAUSE)
        return decode_utf8(data)


class RangedReader(FileReader):
    """A reader of text that can start in the middle of a file, if the file's first bytes allow.

    A file that was planned as ranges and turns out not to allow it is read whole, as its first segment.
    """

    counts_lines = True

    @cached
    def in_ranges(self) -> bool:
        # A row's side goes by its place, which must then not depend on how the file was planned.
        needs_offsets = self.options.side is not None and self.segment_bytes > 0
        return (self.segments > 1 or needs_offsets) and self.can_enter(self.file.read(0, HEAD_BYTES))

    def can_enter(self, head: bytes) -> bool:
        return is_plain_utf8(self.file, head, self.options.encoding)

    def survey(self) -> list[int] | None:
        return [self.file.size] if self.segments > 1 and not self.in_ranges else None

    def progress(self, segment: Segment, weight: int, stretch: Stretch | None, ordinal: int, place: int) -> float:
        if not self.in_ranges:
            return super().progress(segment, weight, stretch, ordinal, place)
        return min(1.0, (self.offset_of(place) - self.range_of(segment.number)[0]) / weight)

    def offset_of(self, place: int) -> int:
        """About where in the file reading stands at the row with this place."""
        return place

    def range_of(self, number: int) -> tuple[int, int]:
        if self.segments == 1:
            return 0, self.file.size
        return number * self.segment_bytes, min((number + 1) * self.segment_bytes, self.file.size)
