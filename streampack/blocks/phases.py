"""A lane's windows, from phase to phase.

There is one way to get from a phase into the next, and it is to *continue from cursors*. The lane stops in its window
at the phase's last block, and gives the rest of that window back to the sources that it came from. Each source reads
its part of it first, so the next window loses and repeats nothing, and is mixed by the new weights throughout.

    old window    [used][    ][used][    ][    ] leftover
                           \\           \\     \\    /
    cursors          web: backlog, then its files      code: backlog, then its files      chat: its files
    new window    [ mixed by the new weights, and packed by the new settings ]

After a change at a restart, the lane first builds its old window once more, to see what that rest is. If the window
cannot be built again, because a file is gone or another release made it, the lane continues from the cursors of its
bookmark instead. That repeats at most two windows. All of this depends on the slot alone, and not on the ranks.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from math import inf

from msgspec.structs import replace

from ..corpus.resources import Resources
from ..corpus.segments import GoneError, ReadCache
from ..errors import (
    BadRowError,
    ChangedDataError,
    DamagedFileError,
    NoTokensError,
    StateError,
    StreamPackError,
    warn_once,
)
from ..order.bookmarks import Bookmark, Bookmarks, Cursor, LaneId, Tally, next_block
from .backlog import pack_rows, rows_before
from .source_iterator import SourceIterator
from .spec import LanePhase, StreamSpec
from .windows import Built, Window, WindowBuilder


def build_window(spec: StreamSpec, lane: LaneId, bookmark: Bookmark | None = None) -> Window:
    """The window of a bookmark, or the lane's first. It needs nothing else, so any process can build it."""
    with closing(Resources(threads=1)) as resources:
        return next(LaneWindows(spec, lane, bookmark, resources))


class LaneWindows(Iterator[Window]):
    """A lane's windows from that of `start` on, or from its first. Those before the run's last change are left out."""

    def __init__(self, spec: StreamSpec, lane: LaneId, start: Bookmark | None, resources: Resources) -> None:
        self._spec, self._lane, self._resources, self._saved = spec, lane, resources, start
        self._builder: WindowBuilder | None = None
        self._caches: dict[int, ReadCache] = {}  # by source, on their way from one builder to the next
        self._has_ended = False
        self._phases = spec.phases(lane.tokens_before)
        self._first_blocks = [next_block(phase.first_slot, lane.number, lane.lanes) for phase in self._phases]
        if not self._phases[start.phase if start else 0].weights:
            raise StateError(
                f"The state has no bookmark from which lane {lane.number} gets to this place, because it keeps only "
                "the run's latest changes. To resume, give load_state_dict the list of all the ranks' states. To look "
                "at an earlier step, use the first checkpoint after it."
            )
        self._mark = start or self._continue_from((), (), window=0, phase=0, block=0)  # the latest that is known

    def __next__(self) -> Window:
        while not self._has_ended:
            try:
                if window := self._advance():
                    self._has_ended = window.is_last
                    return window
            except (GoneError, ChangedDataError, DamagedFileError) as error:
                self._go_back(error)
            except (BadRowError, NoTokensError) as error:  # another release took these rows, and a change may mend them
                if self._mark.upgraded_at is None:
                    raise
                self._go_back(ChangedDataError(str(error)))
        raise StopIteration

    def _advance(self) -> Window | None:
        """Build one window, and go on to another phase if it ends this one. None if its blocks are all in the past."""
        start, where = self._mark, self._where(self._mark.phase)
        if start.upgraded_at is not None and start.checksum is None:
            raise ChangedDataError("The migration knows that this window would come out differently.")
        if self._builder is None:
            self._builder, self._caches = WindowBuilder(where, start, self._caches), {}
        built = self._builder.build()
        window, self._mark = built.window, built.window.bookmark
        end, upgraded_at = self._end_of(start.phase), start.upgraded_at or 0
        if window.end >= end:
            self._leave(built, max(window.bookmark.first_block, int(end)), start.phase + 1, upgraded_at)
        elif window.is_last:
            if following := self._phase_with_text(window.end):
                self._leave(built, *following, upgraded_at)
        elif window.end < upgraded_at and self._spec.foreign_slots:  # what came after it has no checksum here
            self._leave(built, window.end, start.phase, upgraded_at)
        if self._builder:
            self._builder.release()
        is_past = where.spec is not self._spec or (upgraded_at and window.end <= upgraded_at)
        return window if window.is_last or not is_past else None

    def _leave(self, built: Built, block: int, phase: int, upgraded_at: int) -> None:
        """Cut the window short at a block, and continue from the cursors that then hold the rest of it."""
        assert self._builder is not None
        cursors, tallies, self._caches = self._builder.stop(built, block)
        # Another release has handed out blocks of its own from there up to the upgrade.
        repeated = self._tokens_between(block, upgraded_at)
        self._warn_of(repeated, _UPGRADED)
        if repeated and self._saved:
            tallies = self._saved.tallies_at(upgraded_at)
        window = built.window.bookmark.window + 1
        self._builder = None
        self._mark = self._continue_from(cursors, tallies, window, phase, max(block, upgraded_at), repeated)

    def _go_back(self, error: Exception) -> None:
        """Continue from the latest bookmark's cursors, if it is clear why its window cannot be built."""
        mark, lane = self._mark, self._lane
        block, phase, reason = mark.upgraded_at or 0, mark.phase, _UPGRADED
        if mark.upgraded_at is None or not isinstance(error, ChangedDataError):
            causes = (number for number in self._later_changes(mark.phase) if self._explains(number, error))
            phase, reason = next(causes, -1), _GONE
            if phase < 0 and not isinstance(error, GoneError):
                raise error
            if phase < 0 or self._saved is None:
                raise StateError(
                    f"The state has no bookmark for lane {lane.number}, and that lane cannot be replayed, because a "
                    "file or source that it read is gone. Give load_state_dict the list of all the ranks' states, or "
                    "put the data back and leave it out with exclude= or weight=0."
                ) from error
            block = max(block, self._first_blocks[phase])
        repeated = self._tokens_between(mark.cursors_block, block)
        self._warn_of(repeated, reason)
        self._builder, self._caches = None, {}
        self._mark = self._continue_from(mark.cursors, mark.tallies_at(block), mark.window + 1, phase, block, repeated)

    def _continue_from(
        self,
        cursors: tuple[Cursor, ...],
        tallies: tuple[Tally, ...],
        window: int,
        phase: int,
        block: int,
        repeated: int = 0,
    ) -> Bookmark:
        """The start of a window at this block, in this phase or a later one that is due by then."""
        phase = max(phase, bisect_right(self._first_blocks, block) - 1)
        weights = self._phases[phase].weights
        anew = [Cursor(one.groups, pack_rows(rows_before(one)), None, 0, one.repeated_tokens) for one in cursors]
        anew += [Cursor()] * (len(weights) - len(cursors))
        first = next(number for number, weight in enumerate(weights) if weight)  # it is read at once, and reports them
        anew[first] = replace(anew[first], repeated_tokens=anew[first].repeated_tokens + repeated)
        tallies = (*tallies, *[Tally()] * (len(weights) - len(tallies)))
        return Bookmark(self._lane.number, window, phase, block, tuple(anew), block, before=tallies, after=tallies)

    def _phase_with_text(self, block: int) -> tuple[int, int] | None:
        """Where to go on, as a block and a phase, when the sources of a phase have all finished before its end."""
        assert self._builder is not None
        present, cursors = self._mark.phase, self._builder.cursors
        changes, spec = self._later_changes(present), self._where(present).spec
        steps = range(present + 1, changes[0] if changes else len(self._phases))
        early = next((number for number in steps if _has_text(self._where(number), cursors)), None)
        if early is None or (changes and spec.order.epochs is not None):
            return (self._first_blocks[changes[0]], changes[0]) if changes else None
        due = self._phases[early].threshold
        fact = f"the sources of a weight schedule have run out before its step at {due:,} tokens"
        if spec.order.epochs is not None:
            # Going on would read the later sources too early, and ending would lose those that other lanes reach.
            raise StreamPackError(
                f"In this pass, {fact}. Pass epochs=None, so that they repeat until then, and give a source "
                "Source(epochs=...) if it must not. A run that has begun needs allow_changes='epochs' for that."
            )
        warn_once(f"{fact}, so that step begins now.")
        return block, early

    def _where(self, phase: int) -> LanePhase:
        later = self._spec.so_far[self._phases[phase].schedule + 1 :]
        gone = frozenset[int]().union(*(spec.gone for spec in later))
        return LanePhase(self._lane, self._spec.so_far, self._phases, phase, self._resources, gone)

    def _end_of(self, phase: int) -> float:
        return self._first_blocks[phase + 1] if phase + 1 < len(self._phases) else inf

    def _later_changes(self, phase: int) -> list[int]:
        """The phases after this one that begin at a change by the user."""
        phases = self._phases
        return [at for at in range(phase + 1, len(phases)) if phases[at].schedule != phases[at - 1].schedule]

    def _explains(self, phase: int, error: Exception) -> bool:
        """Whether the change at the start of a phase took away what could not be read."""
        spec = self._where(phase).spec
        return error.part in spec.gone if isinstance(error, GoneError) else spec.removes

    def _tokens_between(self, first: int, end: int) -> int:
        spec, lanes = self._spec, self._lane.lanes
        return max(0, spec.tokens_in(end * lanes) - spec.tokens_in(first * lanes)) // lanes

    def _warn_of(self, repeated: int, reason: str) -> None:
        if repeated:
            warn_once(
                f"some text will be trained on twice. {reason} So reading goes back a little, by {repeated:,} tokens "
                f"in lane {self._lane.number}, and stats.repeated_tokens counts them for every lane. Nothing is lost.",
                topic=f"{reason} {self._spec.first_slot}",
            )


_UPGRADED = (
    "The release of streampack, the tokenizer, or what a source with the weight 0 holds out differs from the state's, "
    "so the next batches would not be the same."
)
_GONE = (
    "At a change, the text that was read ahead is found by reading it once more, but a file or source that it came "
    "from is gone or altered. To avoid that, leave out files with exclude= and sources with weight=0, and delete them "
    "later."
)


def _has_text(where: LanePhase, cursors: tuple[Cursor, ...]) -> bool:
    weighted = (number for number, weight in enumerate(where.weights) if weight)
    return not all(SourceIterator(where, number, cursors[number], ReadCache()).is_done for number in weighted)


def start_of(
    spec: StreamSpec, lane: LaneId, slot: int, bookmarks: Bookmarks, resources: Resources, warns: bool = True
) -> Bookmark | None:
    """The bookmark from which a lane gets to the slot. None stands for the start of the pass."""
    if (start := bookmarks.before(slot, lane.number, lane.lanes)) or not next_block(slot, lane.number, lane.lanes):
        return start
    if warns:
        warn_once(
            "the state has no bookmark for some lanes, so they are replayed from the start of the pass. That loses "
            "nothing, but is slow. Without a process group, give load_state_dict all the ranks' states."
        )
    if not (block := next_block(spec.foreign_slots, lane.number, lane.lanes)):
        return None
    # Another release made these blocks. A replay must arrive at that release's bookmark of another lane, and even then
    # it goes back to the window before, in case this lane came out a little shorter.
    known = next((mark for mark in bookmarks if mark.upgraded_at is not None), None)
    if known and not any(0 < each.first_slot < spec.foreign_slots for each in spec.so_far):
        found = _replay(spec, lane._replace(number=known.lane), known.first_block + 1, resources)[-1]
        if (found.first_block, found.checksum) == (known.first_block, known.checksum):
            marks = _replay(spec, lane, block, resources)
            return replace(marks[-1] if marks[-1].needs_window_before else marks[0], checksum=None, upgraded_at=block)
    raise StateError(
        f"The state has no bookmark for lane {lane.number}, and this release of streampack cannot work out where an "
        "earlier one left that lane. Give load_state_dict the list of all the ranks' states. If you have only this "
        "one, load it with the release that saved it, in a single process, take a batch for each lane, and save."
    )


def _replay(spec: StreamSpec, lane: LaneId, block: int, resources: Resources) -> deque[Bookmark]:
    """The bookmarks of the last two windows before a block, under the pass's first settings."""
    marks = deque[Bookmark](maxlen=2)
    for window in LaneWindows(spec.so_far[0], lane, None, resources):
        marks.append(window.bookmark)
        if window.end >= block:
            break
    return marks
