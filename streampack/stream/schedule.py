"""What the two ways of going through a corpus have in common."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ..errors import ChangedDataError, StateError
from ..sources.corpus import Corpus
from .bookmarks import SegmentCursor
from .segments import Reading, RowChunk

MOST_SEGMENTS_AHEAD = 64  # that a lane fetches from one remote corpus before it needs them


class Assignment(NamedTuple):
    """What one lane is to read in one epoch."""

    reading: Reading
    key: int | None  # the same for all the lanes; None if nothing is shuffled
    shard: int  # which of the `lanes` shards is this lane's
    lanes: int
    width: int  # how many segments to have open at once
    bytes_ahead: int  # that may be fetched from remote storage before they are needed

    @property
    def corpus(self) -> Corpus:
        return self.reading.corpus


class Schedule(ABC):
    """Decides which of a lane's segments the next chunk comes from, until the epoch is over."""

    @abstractmethod
    def take(self, quota: int) -> RowChunk:
        """The next rows: about `quota` bytes, or fewer where a segment ends."""

    @property
    @abstractmethod
    def is_finished(self) -> bool: ...

    @property
    @abstractmethod
    def progress(self) -> float:
        """About what share of the epoch has been read."""

    @property
    @abstractmethod
    def place(self) -> tuple[int, tuple[SegmentCursor, ...]]:
        """A cursor's `opened` and `open`, from which the schedule can be made again."""


def misfit() -> StateError:
    return ChangedDataError(
        "This state's bookmarks point beyond the corpus's segments, so the files are cut differently than when it was "
        "saved. A file was probably rewritten with the same size. Restore it."
    )
