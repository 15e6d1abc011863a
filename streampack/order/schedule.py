"""What the two ways of going through a corpus have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from .._util.arrays import Array
from ..corpus.corpus import Corpus
from ..corpus.drift import Drift
from ..corpus.segments import Opener, OpenSegment, RowChunk, SegmentCursor
from ..errors import ChangedDataError, StateError

MOST_SEGMENTS_AHEAD = 64  # that a lane fetches from one remote corpus before it needs them
_LEAST_STRIDES = 4  # one after another, for each file that a lane has open


def open_files(lanes: int, share: float, in_long_ranges: float = 0) -> int:
    """For one lane and a source with this share. A step draws on all the lanes, so many lanes need few files each.

    Text from 128 places is mixed as well as by a full shuffle. Short ranges end so soon that a window gets as many from
    32 at a time. Other segments take too much memory for more.
    """
    return max(1, round(share * min(32 + 96 * in_long_ranges, max(4, 128 // lanes))))


class Strides(NamedTuple):
    """A *stride* is some neighbouring segments that are shuffled as one, and read one after another."""

    length: int  # in segments
    at_once: int  # how many a lane goes through side by side

    @classmethod
    def of(cls, corpus: Corpus, lanes: int) -> "Strides":
        """They are short enough for each lane to get many."""
        # The Hub counts a request for each file that a rank turns to. If those are many, it stays longer at each.
        at_once, most = open_files(lanes, 1.0), 64 << 20 if lanes * len(corpus.counts) > 4096 else 0
        if corpus.stored_bytes is None or corpus.segments <= len(corpus.counts):
            return cls(1, at_once)
        return cls(
            max(1, min(most // corpus.segment_weight, corpus.segments // (_LEAST_STRIDES * lanes * at_once))), at_once
        )

    def shuffled(self, order_of_strides: Callable[[int], Array], count: int) -> Array:
        """A permutation of `range(count)`, from a function that permutes so many strides."""
        order = (order_of_strides(-(-count // self.length))[:, None] * self.length + np.arange(self.length)).ravel()
        kept: Array = order[order < count]
        return kept


class Assignment(NamedTuple):
    """What one lane is to read in one epoch."""

    corpus: Corpus
    open: Opener
    key: int | None  # the same for all the lanes; None if nothing is shuffled
    shard: int  # which of the `lanes` shards is this lane's
    lanes: int
    width: int  # how many segments to have open at once
    bytes_ahead: int  # that may be fetched from remote storage before they are needed
    strides: Strides
    drift: Drift
    chunk_share: float = 0.0  # about what part of the lane's epoch one chunk is
    is_of_old_pass: bool = False  # as in `Group`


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
    def segments(self) -> Iterable[OpenSegment]:
        """Those that it has open, or is fetching ahead."""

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
