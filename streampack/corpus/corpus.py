"""A source once it has been looked up: its parts, and their segments."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from .._util.arrays import Array, distinct, starts_of
from .._util.threads import cached, report, watched
from ..errors import BadRowError, DamagedFileError, DataError, MissingColumnError, warn_once
from ..formats.filters import Filter
from ..formats.joining import JoiningReader
from ..formats.options import ReadOptions, Side, TextPlan
from ..formats.reader import Reader, Segment
from ..formats.texts import Limits, RowIssue, Texts, texts_of
from ..source import Source
from .discovery import Listing
from .drift import NO_DRIFT, Drift
from .filter_checks import values_that_exist
from .held_out import HeldOut, HeldOutReader, TrainingReader

SMALLEST_SEGMENT, LARGEST_SEGMENT = 64 << 10, 1 << 20
MOST_WEIGHED = 1 << 18  # so many like-sized segments even out by themselves
_MANY_FILTERED = 1_000_000  # rows in a row
_SEGMENTS_WANTED = 1 << 14
_LEAST_SEGMENTS = 256  # that a corpus keeps where they are made larger
_RANGES_A_WINDOW = 64
_RANGES_A_FILE = 32  # tracks all begin a range at its top, which skews a window if that is much of a sorted file
_STEPS = 4  # places for a class's edge, for each doubling of the size
_LEAST_SHARE = 50  # a stratum with less than 1/_LEAST_SHARE of the weight is not worth files of its own

Later = Callable[[str, Callable[[], None]], None]  # as `Resources.later`


class FilePlan(NamedTuple):
    """All that decides the segments of some files. A run keeps it in its state, so it holds after a file has gone."""

    names: list[str]  # as seen from the source's folder
    sizes: list[int]
    formats: list[str]
    step: int  # the bytes in a range
    surveyed: dict[int, list[int]]  # by part: the segments' weights, where a look into the file decided them
    text: TextPlan = TextPlan()


def segment_size(corpus_bytes: int, buffer_bytes: int) -> int:
    """Small segments shuffle well, and large ones spare the storage. A small window gets smaller ones.

    States of tables and of release 0.1 do not hold its result, so it must never change.
    """
    wanted = max(corpus_bytes // _SEGMENTS_WANTED, min(SMALLEST_SEGMENT, buffer_bytes // 16), 64)
    return min(1 << (wanted.bit_length() - 1), LARGEST_SEGMENT)


def range_size(corpus_bytes: int, files: int, buffer_bytes: int) -> int:
    """For text in files. Opening a range takes as long as tokenizing 15 KB, so it is doubled if that leaves enough.

    Doubled again, the many that are then read at once would delay the first batch.
    """
    most = min(buffer_bytes // _RANGES_A_WINDOW, corpus_bytes // max(_LEAST_SEGMENTS, files * _RANGES_A_FILE))
    return max(segment_size(corpus_bytes, buffer_bytes), 2 * SMALLEST_SEGMENT if most >= 2 * SMALLEST_SEGMENT else 0)


def token_segment_size(corpus_bytes: int, step: int) -> int:
    """With nothing to tokenize, opening segments is much of the cost. So they are larger, if that leaves enough."""
    return min(max(step, min(4 * step, corpus_bytes // _LEAST_SEGMENTS)), LARGEST_SEGMENT)


class Stratum(NamedTuple):
    """Segments of one format and of about one size, which are alike enough to stand in for each other."""

    segments: Array  # their numbers, in the order of their files' names
    weight: int
    is_sequential: bool  # whether a lane that shares one with other lanes has to unpack all of it


class Identity(NamedTuple):
    """What a state remembers of a corpus."""

    digest: str
    summary: str


class Corpus(ABC):
    """What a source holds: *parts*, such as files, each cut into *segments* that can be read by themselves.

    Segments are numbered through all the parts, in reading order. A segment's *weight* is its size in the corpus's
    own unit: stored bytes for files, and rows for a table.
    """

    label: str
    remote = False
    is_sized = True  # whether the weights tell how large the segments are
    listing: Listing | None = None  # these two are None unless it is made of files
    stored_bytes: int | None = None
    revision: str | None = None
    in_long_ranges = 0.0  # the share of it that is cut into ranges of more than SMALLEST_SEGMENT
    _filtered = 0  # the rows that the filter has left out since it last kept one
    may_hold_text_files = may_hold_archives = has_tokens = False

    def __init__(self, source: Source, options: ReadOptions, counts: Array, weights: Array | None) -> None:
        self.source, self.options = source, options
        self._all_counts = counts  # whichever side the rows are on
        self.limits = Limits(source.max_row_bytes, source.max_characters, options.side is not None)
        if options.side and options.side.is_held_out:
            parts = [self._held_out(part, options.side) for part in range(len(counts))]
            sizes = [[max(1, int((end - start) * held.size)) for start, end in held.stripes] for held in parts]
            counts, weights = np.array(list(map(len, sizes))), np.array(list(chain.from_iterable(sizes)), np.int64)
        self.counts = counts  # segments in each part
        self.weights = weights  # of each segment; None where they are too many to list, and all alike
        self.segments = int(counts.sum())
        self.segment_weight = LARGEST_SEGMENT if weights is None else max(1, int(weights.sum()) // max(1, len(weights)))
        self._firsts = starts_of(counts)
        self._readable: set[int] = set()
        self._reported: set[int] = set()

    @abstractmethod
    def _reader_of_all(self, part: int) -> Reader:
        """Whichever side the rows are on."""

    @abstractmethod
    def _held_out(self, part: int, side: Side) -> HeldOut: ...

    def held_out(self, part: int) -> HeldOut:
        assert self.options.side is not None
        return self._held_out(part, self.options.side)

    def stripe_scale(self, share: float, side: Side, tolerance: float) -> float:
        """As in `Portion`."""
        return 1

    @abstractmethod
    def with_options(self, options: ReadOptions) -> "Corpus":
        """The same rows, without looking them up again."""

    def with_filter(self, filter: Filter | None) -> "Corpus":
        """The same parts and segments. A filter changes no row's place, ordinal or side of a split."""
        return self.with_options(replace(self.options, filter=filter))

    def stored_rows(self, part: int) -> Reader:
        """Those of both sides, and not joined."""
        return self._reader_of_all(part)

    def reader(self, part: int) -> Reader:
        """The rows that are trained on, or measured."""
        return self.side_rows(part)

    def side_rows(self, part: int) -> Reader:
        """The same in the units that a split chooses from, which for a text file are its pieces."""
        reader, side = self._reader_of_all(part), self.options.side
        if join_rows := self.source.join_rows:
            reader = JoiningReader(reader, int(self._all_counts[part]), join_rows, self.source.max_row_bytes)
        if side is None or not ((held := self._held_out(part, side)).stripes or side.is_held_out):
            return reader
        return (HeldOutReader if side.is_held_out else TrainingReader)(reader, held)

    @property
    def is_held_out(self) -> bool:
        return self.options.side is not None and self.options.side.is_held_out

    @abstractmethod
    def _identify(self) -> Identity: ...

    @cached
    def identity(self) -> Identity:
        return self._identify()

    @property
    def total_weight(self) -> int:
        return self.segments if self.weights is None else int(self.weights.sum())

    @property
    def has_loss_masks(self) -> bool:
        """Whether its files seem to have some, with no processor."""
        return False

    def likely_text_bytes(self) -> float:
        """A rough upper guess, made without reading."""
        return math.inf

    def kinds(self) -> list[str]:
        """How each part is stored, in words. Parts of one kind hold about as much text for each unit of weight."""
        return ["rows"] * len(self.counts)

    @cached
    def strata(self) -> list[Stratum]:
        """Empty if the segments' sizes are unknown, or too many to list."""
        if self.weights is None or not self.is_sized:
            return []
        kinds = np.unique(self.kinds(), return_inverse=True)[1]
        return _find_strata(self.weights, *(np.repeat(of_parts, self.counts) for of_parts in (kinds, *self._access())))

    @cached
    def can_seek(self) -> bool:
        """Whether any row can be reached without reading much of what lies before it."""
        return self.is_sized and not self._access()[1].any()

    def _access(self) -> tuple[Array, Array]:
        """For each part: whether it is cut into ranges, and whether it can only be read from its start."""
        return np.ones(len(self.counts), bool), np.zeros(len(self.counts), bool)

    @cached
    def is_sequential(self) -> Array:
        """For each segment: whether it is a whole file that can only be read from its start."""
        return np.repeat(self._access()[1] & (self.counts == 1), self.counts)

    def drift(self) -> Drift:
        """Inside those files. The first call may look into some."""
        return NO_DRIFT

    def warn_of_poor_mixing(self, drift: Drift, places: int, window_bytes: int, later: Later | None) -> None:
        """For a run that reads those files at so many places at once, and shuffles so much text together.

        If nothing is known of their order, a look for it is left to `later`.
        """
        return None

    def sampled(self, what: str, look: Callable[[], str]) -> str:
        """What a look at some of its rows finds. One rank does it for all, where they surely see the same rows."""
        return watched(look, f"reading {self.label}")

    def plan(self, root: str) -> FilePlan | None:
        """How its files are cut, with their names as seen from `root`."""
        return None

    def passes_over(self, error: DataError) -> bool:
        """Whether the user has asked to go on after this error, without the rest of the file."""
        return isinstance(error, DamagedFileError) and self.source.on_error == "skip-file"

    def way_on(self, part: int, error: DataError) -> str:
        """What a user can do if this error stops a run. Most options for reading are fixed by then."""
        return (
            "A run that has begun can go on from its last checkpoint once the source gives the same rows as before. "
            + self._how_to_leave_out()
        )

    def _how_to_leave_out(self) -> str:
        if self.options.side:  # a source with the weight 0 would still be read for its held-out rows
            return "A mixture can go on without it: take it out of the list, and pass allow_changes='sources'."
        return "A mixture can go on without it: give it the weight 0, and pass allow_changes='weights'."

    def explain(self, part: int, fault: str, lacks_column: bool) -> str:
        """A reader's complaint, improved by what a wider look shows."""
        return fault

    def explained(self, part: int, error: DataError) -> DataError:
        if not isinstance(error, DamagedFileError | MissingColumnError):
            return error
        return type(error)(self.explain(part, str(error), isinstance(error, MissingColumnError)))

    def with_way_on(self, part: int, error: DataError) -> DataError:
        advised = type(error)(f"{self.explained(part, error)} {self.way_on(part, error)}")
        advised.__cause__ = error.__cause__
        return advised

    def weight_of(self, segment: Segment) -> int:
        return (
            self.segment_weight
            if self.weights is None
            else int(self.weights[self._firsts[segment.part] + segment.number])
        )

    def find(self, indices: Array) -> tuple[Array, Array]:
        """The part of each segment, and its number there."""
        parts = np.searchsorted(self._firsts, indices, side="right") - 1
        return parts, indices - self._firsts[parts]

    def segment(self, index: int) -> Segment:
        return Segment(*(int(found[0]) for found in self.find(np.array([index]))))

    def texts_in(self, part: int) -> Iterator[Texts]:
        for number in range(self.counts[part]):
            try:
                for batch in self.reader(part).read(Segment(part, number)):
                    self.report_reading(self.label)
                    yield self.noted(texts_of(batch, self.limits, self.options.convert))
            except DataError as error:
                if not self.passes_over(error):
                    raise

    def report_reading(self, label: str) -> None:
        why = (
            f", where the filter {self.options.filter} has left out the last {self._filtered:,} rows"
            if self._filtered
            else ""
        )
        report(f"reading {label}{why}")

    def noted(self, texts: Texts) -> Texts:
        """So that a long search for a matching row does not look like a hang."""
        before, self._filtered = self._filtered, 0 if texts.texts else self._filtered + len(texts.filtered)
        if before < _MANY_FILTERED <= self._filtered and not (self._readable or self.is_held_out):
            warn_once(
                f"the filter {self.options.filter} has kept none of the first {_MANY_FILTERED:,} rows of {self.label}. "
                f"Reading goes on. {values_that_exist(self)}"
            )
        return texts

    def refuse_or_skip(self, part: int, issue: RowIssue) -> None:
        """Raise for a bad row, unless the user skips them and the file has other rows that can be read."""
        assert issue.fault is not None
        reader, cause = self.reader(part), issue.fault.cause

        def fault() -> str:
            lacks_column = bool(issue.fault and issue.fault.lacks_column)
            return self.explain(part, f"{reader.describe(issue.place)}: {cause}.", lacks_column)

        if issue.fault.is_cut and self.source.on_error != "skip-file":
            raise DamagedFileError(fault())
        if self.source.on_error == "raise":
            advice = "Source(..., on_error='skip') skips and counts such rows, and can be turned on at a resume."
            raise BadRowError(f"{fault()} {advice}") from issue.fault.error
        if not (
            self.is_held_out or self._has_text(part, counts_filtered=True)
        ):  # its few held-out rows may well all be bad
            raise (DataError if self.listing is None else DamagedFileError)(
                f"{fault()} No row of it can be read, which on_error='skip' does not hide."
            ) from issue.fault.error
        if part not in self._reported:
            self._reported.add(part)
            warn_once(f"skipping bad rows, first seen at {reader.describe(issue.place, quickly=True)}: {cause}.")

    def saw_text(self, part: int) -> None:
        self._readable.add(part)

    def check_not_empty(self) -> None:
        if not (self._readable or any(map(self._has_text, range(len(self.counts))))):
            if self.is_held_out:
                return warn_once(f"no row of {self.label} that is held out has any text.")
            if self.options.filter and self._filtered:
                raise DataError(
                    f"The filter {self.options.filter} keeps no text of {self.label}"
                    f"{' that is not held out' * bool(self.options.side)}. {values_that_exist(self)} Correct the "
                    "filter. A run that has begun needs allow_changes='filters' for that."
                )
            damaged = " or lost to damage" * (self.source.on_error == "skip-file")
            damaged += " or held out" * bool(self.options.side and not self.options.side.portion)
            raise DataError(
                f"{self.label} holds no text: it has no rows, or all are null or blank{damaged}. Check text=. "
                + self._how_to_leave_out()
            )

    def _has_text(self, part: int, counts_filtered: bool = False) -> bool:
        for found in () if part in self._readable else self.texts_in(part):
            if any(found.sizes):
                self.saw_text(part)
            if part in self._readable or (counts_filtered and found.filtered):
                return True
        return part in self._readable


def _find_strata(weights: Array, kinds: Array, is_range: Array, is_sequential: Array) -> list[Stratum]:
    """Each argument has an entry for each segment.

    Shards that differ in size were mostly made by another process, from other text. They also hold another number
    of tokens for each stored byte. Ranges are all cut to one size, so theirs means nothing.
    """
    classes = np.zeros(len(weights), np.int64)
    for kind in distinct(kinds[~is_range]):
        members = (kinds == kind) & ~is_range
        classes[members] = 1 + _size_classes(weights[members])
    labels = np.unique(kinds * (classes.max() + 1) + classes, return_inverse=True)[1]
    totals = np.bincount(labels, weights)
    labels = np.where(totals[labels] * _LEAST_SHARE < totals.sum(), totals.argmax(), labels)
    members_of = [np.flatnonzero(labels == label) for label in distinct(labels)]
    return [Stratum(found, int(weights[found].sum()), bool(is_sequential[found].all())) for found in members_of]


def _size_classes(weights: Array) -> Array:
    """Classes a factor of 4 wide, with their edges where the fewest bytes lie, so as not to part like files."""
    mantissas, exponents = np.frexp(weights)
    steps = exponents * _STEPS + ((2 * mantissas - 1) * _STEPS).astype(np.int64)  # a logarithm that is exact anywhere
    totals = np.bincount(steps % (2 * _STEPS), weights, 2 * _STEPS)
    near = 2 * (totals + np.roll(totals, 1)) + np.roll(totals, -1) + np.roll(totals, 2)
    classes: Array = (steps - near.argmin()) // (2 * _STEPS)
    return np.asarray(classes - classes.min())
