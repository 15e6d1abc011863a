"""A lane across the changes of a run.

A pass is a list of *phases*, each with its first slot and its own settings. At the slot of a change, each lane acts
alone. It builds its current window again under the old settings, and hands the text of the blocks that it has not
handed out to the new phase. That text is the new phase's first window, and reading goes on where the old one ended.

    old window   [used][    ][used][    ][    ] leftover     then the cursors at its end
                          \\           \\     \\     /
    new phase              [  packed again, to 512  ]        [ the next window, with the new weights ] ...

All of this depends on the slot alone, so it is the same on any ranks.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import zip_longest

import numpy as np

from ..errors import ChangedDataError, DamagedFileError, StateError, warn_once
from ..order.bookmarks import Bookmark, Cursor, LaneId, newest_before, next_block
from ..order.resources import Resources
from ..order.segments import GoneError
from .packing.documents import Documents
from .spec import StreamSpec
from .tokenizing import tokenize
from .windows import Handover, Rewind, Window, WindowBuilder


def build_window(
    spec: StreamSpec, lane: LaneId, bookmark: Bookmark | None = None, earlier: Iterable[Bookmark] = ()
) -> Window:
    """The window of a bookmark, or the phase's first. It needs nothing else, so any process can build it."""
    with closing(Resources(threads=1)) as resources:
        found = windows(spec, lane, bookmark, earlier, resources)
        return next(window for window in found if not bookmark or window.bookmark.window == bookmark.window)


def windows(
    spec: StreamSpec, lane: LaneId, start: Bookmark | None, earlier: Iterable[Bookmark], resources: Resources
) -> Iterator[Window]:
    """A lane's windows in the last phase, from that of `start` or an earlier one on. `earlier` are of other phases."""
    try:
        builder = _History(spec, lane, earlier, resources).builder(spec, start, frozenset())
    except GoneError as error:
        raise _unreplayable(lane) from error
    is_last = False
    while not is_last:
        window = [builder.build().window]
        is_last = window[0].is_last
        yield window.pop()  # while suspended, this must keep no window alive


class _History:
    """One lane's way through the earlier phases of its pass."""

    def __init__(self, spec: StreamSpec, lane: LaneId, bookmarks: Iterable[Bookmark], resources: Resources) -> None:
        self._phases, self._lane, self._resources = [*spec.phase.earlier, spec], lane, resources
        self._found: dict[tuple[int, frozenset[int]], Handover | Exception] = {}
        newest_first = sorted(bookmarks, key=lambda bookmark: -bookmark.window)
        self._last_marks = [
            newest_before((mark for mark in newest_first if mark.phase == number), later.phase.first_slot, lane.lanes)
            for number, later in enumerate(self._phases[1:])
        ]

    def builder(self, spec: StreamSpec, bookmark: Bookmark | None, gone: frozenset[int]) -> WindowBuilder:
        """`gone` are the parts that a later phase, on whose behalf this one is built, may not touch."""
        start = self._handover(spec, gone) if bookmark is None or bookmark.needs_handover else bookmark
        return WindowBuilder(spec, self._lane, start, bookmark, self._resources, gone)

    def _handover(self, spec: StreamSpec, gone: frozenset[int]) -> Handover:
        """A source that comes back gets what was held back in the phase in which it was last read."""
        phase, parts = spec.phase, [tokenize(spec, [])]
        # The phase just before comes first, as its bookmark tells where every source stands.
        numbers = {phase.number - 1, *(source.last_phase for source in spec.active if source.last_phase is not None)}
        found = {number: self._try(spec, number, gone) for number in sorted(numbers, reverse=True) if number >= 0}
        rewind = self._rewind(phase.number - 1, len(spec.sources))
        cursors, repeated = list(rewind.cursors), 0
        for number, unfinished in found.items():
            ours = [at for at, source in enumerate(spec.sources) if source.is_active and source.last_phase == number]
            if unfinished:
                parts.append(_of_sources(spec, unfinished.documents, ours))
                for at in ours:
                    cursors[at] = unfinished.cursors[at]
            if ours:
                repeated += unfinished.repeated_tokens if unfinished else self._note_repeat(number)
        recounting = tuple(Cursor(cursor.groups) for cursor in cursors)
        mark, block = (
            self._last_used(phase.number - 1),
            next_block(phase.first_slot, self._lane.number, self._lane.lanes),
        )
        tallies = (mark.tallies_at(block), mark.after) if mark else ()
        return Handover(Documents.concatenate(parts), recounting, rewind, repeated, *tallies)

    def _try(self, spec: StreamSpec, number: int, gone: frozenset[int]) -> Handover | None:
        """What an earlier phase left unfinished, or None if its bytes were no longer there when this phase began."""
        key = number, gone | spec.phase.gone
        if key not in self._found:  # or sources that are paused in turn would have it built ever more often
            try:
                self._found[key] = self._unfinished(*key)
            except (GoneError, ChangedDataError, DamagedFileError) as error:
                self._found[key] = error.with_traceback(None)
        if isinstance(found := self._found[key], Handover):
            return found
        if found.part in spec.phase.gone if isinstance(found, GoneError) else spec.phase.removes:
            return None
        raise found

    def _unfinished(self, number: int, gone: frozenset[int]) -> Handover:
        spec, (first, end) = self._phases[number], self._blocks(number)
        if first == end:  # the phase was over before this lane had a turn
            return self._handover(spec, gone)
        if self._last_marks[number] is None:
            warn_of_replay()
        builder = self.builder(spec, self._last_marks[number], gone)
        while True:
            window, buffer, packed = builder.build()
            mark, saved = window.bookmark, self._last_marks[number]
            is_current = window.end >= end or window.is_last
            if is_current or (saved and saved.window < mark.window):  # so that a failure goes back no further
                self._last_marks[number] = mark
            if is_current:
                break
        documents = packed.text_of(window.order[end - mark.first_block :], buffer)
        return Handover(documents, builder.cursors, Rewind(mark.cursors, mark.cursors_block))

    def _last_used(self, number: int) -> Bookmark | None:
        """Of the last window that the lane had used by the end of a phase."""
        while number >= 0 and len(set(self._blocks(number))) == 1:
            number -= 1
        if number >= 0 and self._last_marks[number] is None:
            raise _unreplayable(self._lane)
        return self._last_marks[number] if number >= 0 else None

    def _rewind(self, number: int, sources: int) -> Rewind:
        """To the start of that window."""
        if (mark := self._last_used(number)) is None:
            return Rewind((Cursor(),) * sources, 0)
        cursors = (cursor or Cursor() for cursor, _ in zip_longest(mark.cursors, range(sources)))
        return Rewind(tuple(cursors), mark.cursors_block)

    def _blocks(self, number: int) -> tuple[int, int]:
        """The lane's first block in a phase, and its first after it."""
        first, end = (spec.phase.first_slot for spec in self._phases[number : number + 2])
        return next_block(first, self._lane.number, self._lane.lanes), next_block(
            end, self._lane.number, self._lane.lanes
        )

    def _note_repeat(self, number: int) -> int:
        spec, lanes = self._phases[number], self._lane.lanes
        start, end = self._rewind(number, len(spec.sources)).block, self._blocks(number)[1]
        tokens = (spec.tokens_in(end * lanes) - spec.tokens_in(start * lanes)) // lanes
        warn_once(
            "some text will be trained on twice. At a change, the text that was read ahead is found by reading it "
            "once more, but a file or source that it came from is gone or altered. So reading goes back a little, by "
            f"{tokens:,} tokens in lane {self._lane.number}, and stats.repeated_tokens counts them for every lane. "
            "Nothing is lost. There is no repeat if the old bytes are still there: leave out files with exclude= "
            "and sources with weight=0, and delete them later.",
            topic=f"repeat after phase {number}",
        )
        return tokens


def _of_sources(spec: StreamSpec, documents: Documents, numbers: list[int]) -> Documents:
    """The documents of these sources, without those of removed files."""
    sources = [spec.sources[number] for number in numbers]
    removed = [part for source in sources for part in source.removed]
    is_kept = np.isin(documents.sources, [source.index for source in sources])
    rows = np.flatnonzero(is_kept & ~np.isin(spec.ids.decode(documents.ids)[0], removed))
    return documents.excerpts(rows, np.zeros_like(rows), documents.tokens.lengths[rows])


def warn_of_replay() -> None:
    warn_once(
        "the state has no bookmark for some lanes, so they are replayed from the start of the pass. "
        "That is exact, but slow. Without a process group, give load_state_dict all the ranks' states."
    )


def _unreplayable(lane: LaneId) -> StateError:
    return StateError(
        f"The state has no bookmark for lane {lane.number}, and that lane cannot be replayed, because a file or source "
        "that it read is gone. Give load_state_dict the list of all the ranks' states, or put the data back and leave "
        "it out with exclude= or weight=0."
    )
