"""A lane's windows within one phase."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from .._util.arrays import Array, run_indices
from .._util.randomness import key_of, ordering
from .._util.threads import report
from ..corpus.segments import ALL_READ, ReadCache
from ..order.bookmarks import Bookmark, Cursor, Tally, next_block
from .carrying import Carried
from .mixing import Mixer, rows_changed
from .packing.buffer import TokenBuffer
from .packing.documents import Documents
from .packing.packers import Packed
from .packing.plan import PackingPlan
from .rendering import Blocks, render
from .spec import LanePhase, StreamSpec
from .spreading import Exchange, HeldRows, evenly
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
    exchange: Exchange


def _checksum(buffer: TokenBuffer, packed: Packed, held: HeldRows) -> int:
    """Of the tokens, of the loss mask if it leaves any out, and of the blocks' edges if the tokens leave those open."""
    digest = xxhash.xxh3_64(buffer.columns["ids"][: buffer.size].astype("<i4", copy=False).data)
    if "trained" in buffer.columns and not (trained := buffer.columns["trained"][: buffer.size]).all():
        digest.update(trained.data)
    if packed.is_constrained:
        digest.update(packed.runs.starts.astype("<i8").data)
    for ids in [*held.next_blocks, *([packed.plan.more.columns["ids"]] if packed.plan.more else [])]:
        digest.update(ids.astype("<i4", copy=False).data)
    return digest.intdigest() >> 16


def _layout(packed: Packed, order: Array) -> int:
    runs = packed.runs
    return xxhash.xxh32_intdigest(np.concatenate([runs.blocks, runs.starts, runs.lengths, order], dtype="<i8").data)


def _very_first_block(where: LanePhase) -> int | None:
    """The lane's first under the settings that the user has just chosen, for a new run or at a change."""
    spec, lane = where.spec, where.lane
    is_new = spec is where.specs[-1] and spec.first_slot >= spec.foreign_slots and not spec.order.is_evaluation
    is_start = spec.first_slot or not lane.pass_number
    return (
        next_block(spec.first_slot, lane.number, lane.lanes)
        if is_new and is_start and not spec.order.is_sample
        else None
    )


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
        self._number, self._first_block = start.window, start.first_block
        self._used, self._very_first = start.before[: len(start.cursors)], _very_first_block(where)
        self._carried = Carried(where, self._mixer, self._key("spreading", 0))
        # Where the window before began, if the next bookmark is to lead there.
        self._previous = (start.cursors, start.cursors_block) if start.needs_window_before else None
        if self._previous:
            self._carried.take_leftover(self._read(start.window - 1)[0], start.leftover)
        else:
            self._carried.restore(start)
        self.release()

    def build(self) -> Built:
        """The next window. There is none after one that `is_last`."""
        spec, packer, number, first_block = self._spec, self._spec.stages.packer, self._number, self._first_block
        mixer, carried, before = self._mixer, self._carried, self._used
        own, leftover = (mixer.cursors, first_block), int(packer.special.sizes(carried.leftover).sum())
        cursors, sources = (self._previous[0], ()) if self._previous else carried.saved()
        place = self._lane.number, number, self._start.phase, first_block, cursors, (self._previous or own)[1]
        buffer, stats = self._read(number)
        if number == 0 and len(buffer.documents) and not spec.order.is_sample:
            packer.check_first(buffer.documents, {source.index: source.name for source in spec.active})
        packed = packer.pack(buffer, self._key("pairs", number), mixer.is_done)
        stats.dropped_tokens += packed.dropped_tokens

        epochs = [max(tally.epochs, int(mixer.epochs_read(at) * ALL_READ)) for at, tally in enumerate(before)]
        left = mixer.windows_left([tally.epochs for tally in before], epochs, number + 1)
        exchange = carried.held.exchange(buffer, packed, left, mixer.parts_of)
        mixer.settle(exchange, packer.room)
        order = self._order(buffer, packed, exchange)
        carried.take_leftover(buffer, packed.leftover)
        self._previous = None if carried.is_worth_saving else own

        tokens = self._tokens_in(order, buffer, packed, carried.leftover, exchange.gains(packer.room))
        self._used = tuple(Tally(was.tokens + more, now) for was, more, now in zip(before, tokens, epochs, strict=True))
        if packed.owners is not None:
            mixer.recount(tokens)
        facts = leftover, _checksum(buffer, packed, carried.held), len(order), _layout(packed, order)
        self._check(bookmark := Bookmark(*place, *facts, before, self._used, leftover_sources=sources))
        self._number, self._first_block = number + 1, first_block + len(order)
        return Built(Window(bookmark, packed.plan, order, stats, mixer.is_done), buffer, packed, exchange)

    def release(self) -> None:
        """The phase goes on, so the last window's rows are no longer needed."""
        self._carried.forget_the_rest()

    def stop(self, built: Built, block: int) -> tuple[tuple[Cursor, ...], tuple[Tally, ...], dict[int, ReadCache]]:
        """End the phase in the last window, before a block. Gives the cursors and the tallies to continue from."""
        (window, buffer, packed, exchange), packer = built, self._spec.stages.packer
        mark, count = window.bookmark, block - window.bookmark.first_block
        rest, window.order, window.is_last = window.order[count:], window.order[:count], False
        unused, first = packed.text_of(rest, buffer), len(packed.plan.first_runs)
        gains = exchange._replace(released=exchange.released_among(window.order, first)).gains(packer.room)
        tokens = self._tokens_in(window.order, buffer, packed, unused, gains)
        tallies = zip(mark.before, tokens, mark.tallies_at(block), strict=True)
        exact = tuple(Tally(was.tokens + more, estimated.epochs) for was, more, estimated in tallies)
        parts, is_filled = self._mixer.parts_of(unused), packer.special.sizes(unused) > 0
        parts = [parts[at] for at in np.argsort(unused.rows, kind="stable").tolist() if is_filled[at]]
        held = [*self._carried.held.rows, *exchange.released_among(rest, first)]
        caches = self._mixer.give_back([*parts, *(row.part(packer.room) for row in held if len(row.starts))])
        return self._mixer.cursors, exact, caches

    @property
    def cursors(self) -> tuple[Cursor, ...]:
        """After the last window that was built."""
        return self._mixer.cursors

    def _order(self, buffer: TokenBuffer, packed: Packed, exchange: Exchange) -> Array:
        if self._spec.spreads:
            order = evenly(self._spec, self._key("blocks", self._number), buffer, packed, exchange)
        else:
            order = self._shuffled("blocks", self._number, len(packed.plan))
        is_last = order == len(packed.plan.first_runs) - 1
        return order[np.argsort(is_last, kind="stable")] if packed.keeps_last else order

    def _tokens_in(
        self, blocks: Array, buffer: TokenBuffer, packed: Packed, unused: Documents, gains: Counter[int]
    ) -> list[int]:
        """Of each source, in some of a window's blocks. Those leave the text `unused`, and gain from held rows."""
        if packed.owners is None:
            owners = np.append(buffer.documents.sources, unused.sources)
            counts = np.append(buffer.special.sizes(buffer.documents), -buffer.special.sizes(unused))
        else:
            owners, counts = packed.owners[blocks], packed.plan.per_block["filled"][blocks]
        return [int(counts[owners == source.index].sum()) + gains[source.index] for source in self._spec.sources]

    def _read(self, number: int) -> tuple[TokenBuffer, Stats]:
        (_, packer, labeler), leftover, held = self._spec.stages, self._carried.leftover, self._carried.held
        held.begin(number)
        documents, stats = self._mixer.read_window(leftover, held, self._first_block == self._very_first)
        carried = len(leftover)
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
            raise rows_changed(found.lane)

    def _key(self, purpose: str, number: int) -> int:
        return key_of(self._spec.order.seed, purpose, self._lane.pass_number, self._lane.number, number)

    def _shuffled(self, purpose: str, number: int, count: int) -> Array:
        return ordering(self._key(purpose, number) if self._spec.order.shuffle else None, count)
