"""A lane as a sequence of windows, from its start or from a bookmark."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import xxhash

from .._util.arrays import Array
from .._util.randomness import key_of, ordering
from .._util.threads import report
from ..errors import StateError
from ..objectives.base import Blocks
from ..packing.buffer import TokenBuffer
from ..packing.documents import Documents
from ..packing.plan import PackingPlan
from .bookmarks import Bookmark, Cursor, LaneId
from .mixing import Mixer
from .resources import Resources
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


def build_window(spec: StreamSpec, lane: LaneId, bookmark: Bookmark | None = None) -> Window:
    """The window of a bookmark, or the lane's first. It needs nothing else, so any process can build it."""
    with closing(Resources(threads=1)) as resources:
        return next(WindowBuilder(spec, lane, bookmark, resources))


def filler(spec: StreamSpec) -> Blocks:
    """One block of padding, with no target."""
    _, packer, labeler = spec.stages
    buffer, first = packer.line_up(tokenize(spec, []), np.arange(0), labeler.columns), np.zeros(1, np.int64)
    return labeler.render(packer.filler(buffer), first, 0, first)


class WindowBuilder(Iterator[Window]):
    """Builds a lane's windows one after another, from that of `start` on, and keeps the files open between them."""

    def __init__(self, spec: StreamSpec, lane: LaneId, start: Bookmark | None, resources: Resources) -> None:
        self._spec, self._lane, self._start, self._resources = spec, lane, start, resources
        self._number, self._first_block = (start.window, start.first_block) if start else (0, 0)
        self._cursors = start.cursors if start else (Cursor(),) * len(spec.sources)
        self._mixer: Mixer | None = None  # made on the thread that builds, as that may take a while
        self._remainder: Documents  # what the window before left over

    def __next__(self) -> Window:
        if self._mixer and self._mixer.is_done:
            raise StopIteration
        mixer, packer, number = self._mixer or self._seek(), self._spec.stages.packer, self._number
        own_cursors, leftover = mixer.cursors, int(packer.special.sizes(self._remainder).sum())
        buffer, stats = self._read(mixer, number)
        if number == 0 and len(buffer.documents):
            packer.check_first(buffer.documents)
        checksum = xxhash.xxh3_64_intdigest(buffer.columns["ids"][: buffer.size].astype("<i4", copy=False).data) >> 16
        cursors = self._cursors if leftover else own_cursors
        bookmark = Bookmark(self._lane.number, number, self._first_block, leftover, checksum, cursors)
        start = self._start
        if start and number == start.window and (leftover, checksum) != (start.leftover, start.checksum):
            raise StateError(
                "The data changed since this state was saved: the files have the same names and sizes, but the text "
                f"around the saved position (lane {bookmark.lane}, window {number}) gives other tokens. A file was "
                "edited, a function given as text= or as the source now returns something else, other rows are "
                "skipped as bad, or the tokenizer behaves differently."
            )
        packed = packer.pack(buffer, self._key("pairs", number), mixer.is_done)
        stats.dropped_tokens = packed.dropped_tokens
        order = self._shuffled("blocks", number, len(packed.plan))
        if packed.keeps_last:
            order = order[np.argsort(order == len(order) - 1, kind="stable")]
        self._remainder, self._cursors = buffer.last(packed.leftover), own_cursors
        self._number, self._first_block = number + 1, self._first_block + len(order)
        return Window(bookmark, packed.plan, order, stats, mixer.is_done)

    def _seek(self) -> Mixer:
        self._mixer = mixer = Mixer(self._spec, self._lane, self._cursors, self._resources)
        self._remainder = tokenize(self._spec, [])
        if self._start and self._start.leftover:
            self._remainder = self._read(mixer, self._number - 1)[0].last(self._start.leftover)
        return mixer

    def _read(self, mixer: Mixer, number: int) -> tuple[TokenBuffer, Stats]:
        documents, stats = mixer.read_window(self._remainder)
        report("packing")
        kept = len(self._remainder)  # these stay in front, in their order
        order = np.append(np.arange(kept), kept + self._shuffled("documents", number, len(documents) - kept))
        return self._spec.stages.packer.line_up(documents, order, self._spec.stages.labeler.columns), stats

    def _key(self, purpose: str, number: int) -> int:
        return key_of(self._spec.order.seed, purpose, self._lane.pass_number, self._lane.number, number)

    def _shuffled(self, purpose: str, number: int, count: int) -> Array:
        return ordering(self._key(purpose, number) if self._spec.order.shuffle else None, count)
