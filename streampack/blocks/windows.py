"""A lane's windows within one phase."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from .._util.arrays import Array, run_indices
from .._util.randomness import key_of, ordering
from .._util.threads import report
from ..corpus.segments import ALL_READ, ReadCache
from ..errors import ChangedDataError
from ..order.bookmarks import Bookmark, Cursor, Tally, next_block
from .mixing import Mixer
from .packing.buffer import TokenBuffer
from .packing.documents import Documents
from .packing.packers import Packed
from .packing.plan import PackingPlan
from .rendering import Blocks, render
from .spec import LanePhase, StreamSpec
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
    """A window, with the makings that only the end of a phase still needs."""

    window: Window
    buffer: TokenBuffer
    packed: Packed


def _checksum(buffer: TokenBuffer, packed: Packed) -> int:
    """Of the tokens, of the loss mask if it leaves any out, and of the blocks' edges if the tokens leave those open."""
    digest = xxhash.xxh3_64(buffer.columns["ids"][: buffer.size].astype("<i4", copy=False).data)
    if "trained" in buffer.columns and not (trained := buffer.columns["trained"][: buffer.size]).all():
        digest.update(trained.data)
    if packed.is_constrained:
        digest.update(packed.runs.starts.astype("<i8").data)
    return digest.intdigest() >> 16


def _layout(packed: Packed, order: Array) -> int:
    runs = packed.runs
    return xxhash.xxh32_intdigest(np.concatenate([runs.blocks, runs.starts, runs.lengths, order], dtype="<i8").data)


def _very_first_block(where: LanePhase) -> int | None:
    """The lane's first under the settings that the user has just chosen, for a new run or at a change."""
    spec, lane = where.spec, where.lane
    is_new = spec is where.specs[-1] and spec.first_slot >= spec.foreign_slots and not spec.order.is_evaluation
    is_start = spec.first_slot or not lane.pass_number
    return next_block(spec.first_slot, lane.number, lane.lanes) if is_new and is_start else None


def filler(spec: StreamSpec) -> Blocks:
    """One block of padding, with no target."""
    _, packer, labeler = spec.stages
    buffer, first = packer.line_up(tokenize(spec, []), np.arange(0), labeler.columns), np.zeros(1, np.int64)
    return render(spec, packer.filler(buffer), first, 0, first)


class WindowBuilder:
    """Builds a lane's windows one after another, and keeps the files open between them.

    It starts at a bookmark, and checks that its first window is the one that the bookmark was made of.
    """

    def __init__(self, where: LanePhase, start: Bookmark, caches: dict[int, ReadCache]) -> None:
        self._spec, self._lane, self._start = where.spec, where.lane, start
        self._mixer = Mixer(where, start.cursors, caches, may_stop=not where.is_last or start.upgraded_at is not None)
        self._number, self._first_block, self._used = (
            start.window,
            start.first_block,
            start.before[: len(start.cursors)],
        )
        self._very_first = _very_first_block(where)
        self._remainder = tokenize(self._spec, [])  # what the window before left over
        self._previous = start.cursors, start.cursors_block  # where the window before began
        if start.leftover:
            self._remainder = self._read(start.window - 1)[0].last(start.leftover)

    def build(self) -> Built:
        """The next window. There is none after one that `is_last`."""
        spec, packer, number, first_block = self._spec, self._spec.stages.packer, self._number, self._first_block
        own, leftover = (self._mixer.cursors, first_block), int(packer.special.sizes(self._remainder).sum())
        buffer, stats = self._read(number)
        if number == 0 and len(buffer.documents):
            packer.check_first(buffer.documents, {source.index: source.name for source in spec.active})
        packed = packer.pack(buffer, self._key("pairs", number), self._mixer.is_done)
        checksum = _checksum(buffer, packed)
        stats.dropped_tokens += packed.dropped_tokens
        order = self._shuffled("blocks", number, len(packed.plan))
        if packed.keeps_last:
            order = order[np.argsort(order == len(order) - 1, kind="stable")]
        cursors = self._previous if leftover else own
        self._remainder, self._previous = buffer.last(packed.leftover), own
        tokens = self._tokens_in(order, buffer, packed, self._remainder)
        before, self._used = self._used, tuple(self._tallies(self._used, tokens))
        if packed.owners is not None:
            self._mixer.recount(tokens)
        place = self._lane.number, number, self._start.phase, first_block, *cursors
        bookmark = Bookmark(*place, leftover, checksum, len(order), _layout(packed, order), before, self._used)
        self._check(bookmark)
        self._number, self._first_block = number + 1, first_block + len(order)
        return Built(Window(bookmark, packed.plan, order, stats, self._mixer.is_done), buffer, packed)

    def release(self) -> None:
        """The phase goes on, so the last window's rows are no longer needed."""
        self._mixer.keep_only(self._remainder)

    def stop(self, built: Built, block: int) -> tuple[tuple[Cursor, ...], tuple[Tally, ...], dict[int, ReadCache]]:
        """End the phase in the last window, before a block. Gives the cursors and the tallies to continue from."""
        window, buffer, packed = built
        mark, count = window.bookmark, block - window.bookmark.first_block
        unused = packed.text_of(window.order[count:], buffer)
        window.order, window.is_last = window.order[:count], False
        tokens = self._tokens_in(window.order, buffer, packed, unused)
        tallies = zip(self._tallies(mark.before, tokens), mark.tallies_at(block), strict=True)
        exact = tuple(Tally(counted.tokens, estimated.epochs) for counted, estimated in tallies)
        caches = self._mixer.give_back(unused)
        return self._mixer.cursors, exact, caches

    @property
    def cursors(self) -> tuple[Cursor, ...]:
        """After the last window that was built."""
        return self._mixer.cursors

    def _tokens_in(self, blocks: Array, buffer: TokenBuffer, packed: Packed, unused: Documents) -> list[int]:
        """Of each source, in some of a window's blocks. `unused` is the text that those leave."""
        if packed.owners is None:
            owners = np.append(buffer.documents.sources, unused.sources)
            counts = np.append(buffer.special.sizes(buffer.documents), -buffer.special.sizes(unused))
        else:
            owners, counts = packed.owners[blocks], packed.plan.per_block["filled"][blocks]
        return [int(counts[owners == source.index].sum()) for source in self._spec.sources]

    def _tallies(self, before: tuple[Tally, ...], tokens: list[int]) -> Iterator[Tally]:
        """After a window with these tokens."""
        for number, (count, tally) in enumerate(zip(tokens, before, strict=True)):
            yield Tally(tally.tokens + count, max(tally.epochs, int(self._mixer.epochs_read(number) * ALL_READ)))

    def _read(self, number: int) -> tuple[TokenBuffer, Stats]:
        _, packer, labeler = self._spec.stages
        carried = len(self._remainder)
        documents, stats = self._mixer.read_window(self._remainder, self._first_block == self._very_first)
        report("packing")
        # What is carried stays in front and in its order, so that a text which was cut goes on where it can. For the
        # same reason, the pieces that a backlog has of one row stay together.
        firsts = carried + np.flatnonzero(np.diff(documents.rows[carried:], prepend=-1))
        counts, shuffled = np.diff(firsts, append=len(documents)), self._shuffled("documents", number, len(firsts))
        order = np.append(np.arange(carried), run_indices(firsts[shuffled], counts[shuffled]))
        columns = {*labeler.columns, *["source_ids"] * (len(self._spec.active) > 1)}
        return packer.line_up(documents, order, columns), stats

    def _check(self, found: Bookmark) -> None:
        saved = self._start
        facts = (getattr(saved, name) in (None, getattr(found, name)) for name in ("leftover", "checksum", "layout"))
        if saved.window == found.window and not (all(facts) and saved.blocks in (0, found.blocks)):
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
