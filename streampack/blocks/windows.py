"""A lane's windows within one phase."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from .._util.arrays import Array
from .._util.randomness import key_of, ordering
from .._util.threads import report
from ..errors import ChangedDataError
from ..order.bookmarks import Bookmark, Cursor, LaneId, Tally, next_block
from ..order.resources import Resources
from ..order.segments import ALL_READ
from .mixing import Mixer
from .packing.buffer import TokenBuffer
from .packing.documents import Documents
from .packing.packers import Packed
from .packing.plan import PackingPlan
from .rendering import Blocks, render
from .spec import StreamSpec
from .stats import Stats
from .tokenizing import tokenize


@dataclass
class Window:
    """The blocks made from about `buffer_bytes` of one lane's text. It is plain data, and can be pickled."""

    bookmark: Bookmark
    plan: PackingPlan
    order: Array  # the plan's blocks, shuffled
    stats: Stats
    is_last: bool

    @property
    def end(self) -> int:
        return self.bookmark.first_block + len(self.order)


class Built(NamedTuple):
    """A window, with the makings that only a change of the run still needs."""

    window: Window
    buffer: TokenBuffer
    packed: Packed


class Rewind(NamedTuple):
    """A place from which a lane can read on without losing text, though it may repeat some."""

    cursors: tuple[Cursor, ...]
    block: int  # the first that was made from the text after those cursors


class Handover(NamedTuple):
    """What a lane begins a phase with."""

    documents: Documents  # read in earlier phases, and not yet handed out
    cursors: tuple[Cursor, ...]  # from which to read on
    rewind: Rewind  # from before those documents
    repeated_tokens: int = 0  # at most, where a window could not be built again
    used: tuple[Tally, ...] = ()  # these two are by source: by the blocks so far, and with these documents
    read: tuple[Tally, ...] = ()


def _checksum(buffer: TokenBuffer) -> int:
    """Of the tokens, and of the loss mask if it leaves any out."""
    digest = xxhash.xxh3_64(buffer.columns["ids"][: buffer.size].astype("<i4", copy=False).data)
    if "trained" in buffer.columns and not (trained := buffer.columns["trained"][: buffer.size]).all():
        digest.update(trained.data)
    return digest.intdigest() >> 16


def filler(spec: StreamSpec) -> Blocks:
    """One block of padding, with no target."""
    _, packer, labeler = spec.stages
    buffer, first = packer.line_up(tokenize(spec, []), np.arange(0), labeler.columns), np.zeros(1, np.int64)
    return render(spec, packer.filler(buffer), first, 0, first)


class WindowBuilder:
    """Builds a lane's windows one after another, and keeps the files open between them.

    It starts at a bookmark, or at the beginning of the phase. `expected` is a bookmark to check on the way.
    """

    def __init__(
        self,
        spec: StreamSpec,
        lane: LaneId,
        start: Bookmark | Handover,
        expected: Bookmark | None,
        resources: Resources,
        gone: frozenset[int],
    ) -> None:
        self._spec, self._lane, self._expected = spec, lane, expected
        self._mixer = Mixer(spec, lane, start.cursors, resources, gone)
        self._handover = start if isinstance(start, Handover) else None
        self._remainder = tokenize(spec, [])  # what the window before left over
        used, read = (start.used, start.read) if isinstance(start, Handover) else (start.before, start.before)
        self._used, self._read_so_far = (
            (*tallies, *[Tally()] * (len(spec.sources) - len(tallies))) for tallies in (used, read)
        )
        if isinstance(start, Handover):
            self._number, self._first_block = 0, next_block(spec.phase.first_slot, lane.number, lane.lanes)
            # To the start of the window before.
            self._rewind = start.rewind if spec.phase.number else Rewind(self._mixer.cursors, 0)
        else:
            self._number, self._first_block = start.window, start.first_block
            self._rewind = Rewind(start.cursors, start.cursors_block)
            if start.leftover:
                self._remainder = self._read(start.window - 1, start.cursors_block)[0].last(start.leftover)

    def build(self) -> Built:
        """The next window. There is none after one that `is_last`."""
        spec, packer, number, first_block = self._spec, self._spec.stages.packer, self._number, self._first_block
        own = self._rewind if self._handover else Rewind(self._mixer.cursors, first_block)
        leftover = int(packer.special.sizes(self._remainder).sum())
        buffer, stats = self._read(number, first_block)
        if number == spec.phase.number == 0 and len(buffer.documents):
            packer.check_first(buffer.documents, {source.index: source.name for source in spec.active})
        checksum = _checksum(buffer)
        rewind = self._rewind if leftover else own
        bookmark = Bookmark(self._lane.number, number, first_block, leftover, checksum, *rewind, spec.phase.number)
        self._check(bookmark)
        packed = packer.pack(buffer, self._key("pairs", number), self._mixer.is_done)
        stats.dropped_tokens += packed.dropped_tokens
        order = self._shuffled("blocks", number, len(packed.plan))
        if packed.keeps_last:
            order = order[np.argsort(order == len(order) - 1, kind="stable")]
        self._remainder, self._rewind = buffer.last(packed.leftover), own
        before, self._used = self._used, tuple(self._tallies(buffer.documents))
        bookmark = bookmark._replace(before=before, after=self._used, blocks=len(order))
        self._number, self._first_block = number + 1, first_block + len(order)
        return Built(Window(bookmark, packed.plan, order, stats, self._mixer.is_done), buffer, packed)

    @property
    def cursors(self) -> tuple[Cursor, ...]:
        """After the last window that was built."""
        return self._mixer.cursors

    def _tallies(self, documents: Documents) -> Iterator[Tally]:
        """At the end of a window of these documents."""
        sizes = [(each.sources, self._spec.stages.packer.special.sizes(each)) for each in (documents, self._remainder)]
        for number, source in enumerate(self._spec.sources):
            tokens, left = (int(counts[owners == source.index].sum()) for owners, counts in sizes)
            known = max(self._used[number].epochs, self._read_so_far[number].epochs)
            yield Tally(
                self._used[number].tokens + tokens - left, max(known, int(self._mixer.epochs_read(number) * ALL_READ))
            )

    def _read(self, number: int, first_block: int) -> tuple[TokenBuffer, Stats]:
        _, packer, labeler = self._spec.stages
        handover, self._handover = self._handover, None
        carried = handover.documents if handover else self._remainder
        if handover and len(carried) and packer.is_enough(carried, could_be_more=True):
            documents, stats = carried, Stats()
        else:
            documents, stats = self._mixer.read_window(carried, first_block)
        stats.repeated_tokens += handover.repeated_tokens if handover else 0
        report("packing")
        # What is carried stays in front and in its order, so that a text which was cut goes on where it can.
        shuffled = len(carried) + self._shuffled("documents", number, len(documents) - len(carried))
        columns = {*labeler.columns, *["source_ids"] * (len(self._spec.active) > 1)}
        return packer.line_up(documents, np.append(np.arange(len(carried)), shuffled), columns), stats

    def _check(self, found: Bookmark) -> None:
        saved = self._expected
        if saved and saved.window == found.window and saved[:5] != found[:5]:
            raise ChangedDataError(
                "The data changed since this state was saved: the files have the same names and sizes, but the text "
                f"around the saved position (lane {found.lane}, window {found.window}) gives other tokens. A file was "
                "edited, a function given as text= or as the source now returns something else, other rows are "
                "skipped as bad, or the tokenizer behaves differently. Restore that. Or pass allow_changes='files', "
                "and leave the edited file out with Source(exclude=...), or rename it to have it read anew."
            )

    def _key(self, purpose: str, number: int) -> int:
        return key_of(self._spec.order.seed, purpose, self._lane.pass_number, self._lane.number, number)

    def _shuffled(self, purpose: str, number: int, count: int) -> Array:
        return ordering(self._key(purpose, number) if self._spec.order.shuffle else None, count)
