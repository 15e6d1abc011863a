"""A lane's windows within one phase."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash
from msgspec.structs import replace

from .._util.arrays import Array, run_indices
from .._util.randomness import key_of, ordering
from .._util.threads import report
from ..corpus.segments import ALL_READ, ReadCache
from ..errors import warn_once
from ..order.bookmarks import Bookmark, Cursor, Tally, next_block
from .backlog import Backlog, RowPart, pack_rows
from .mixing import Mixer, rows_changed
from .packing.buffer import TokenBuffer
from .packing.documents import Documents
from .packing.packers import Packed
from .packing.plan import PackingPlan
from .rendering import Blocks, render
from .spec import LanePhase, StreamSpec
from .spreading import Held, HeldRows, evenly, main_documents, starts_in
from .stats import Stats
from .tokenizing import tokenize

_MOST_LEFTOVER_ROWS = 16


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
    released: list[Held]  # the plan's blocks after those of `packed`


def _checksum(buffer: TokenBuffer, packed: Packed) -> int:
    """Of the tokens, of the loss mask if it leaves any out, and of the blocks' edges if the tokens leave those open."""
    digest = xxhash.xxh3_64(buffer.columns["ids"][: buffer.size].astype("<i4", copy=False).data)
    if "trained" in buffer.columns and not (trained := buffer.columns["trained"][: buffer.size]).all():
        digest.update(trained.data)
    if packed.is_constrained:
        digest.update(packed.runs.starts.astype("<i8").data)
    if packed.plan.more:
        digest.update(packed.plan.more.columns["ids"].astype("<i4", copy=False).data)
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
        self._may_stop = not where.is_last or start.upgraded_at is not None
        self._mixer = Mixer(where, start.cursors, caches, self._may_stop)
        self._number, self._first_block = start.window, start.first_block
        self._used, self._very_first = start.before[: len(start.cursors)], _very_first_block(where)
        self._numbers = {self._spec.sources[at].index: at for at, weight in enumerate(where.weights) if weight}
        self._columns = {*self._spec.stages.labeler.columns, *["source_ids"] * (len(self._spec.active) > 1)}
        self._held = HeldRows(self._spec, self._key("spreading", 0), ())
        self._remainder = tokenize(self._spec, [])  # what the window before left over
        self._leftover: list[RowPart] = []  # its rows
        # Where the window before began, if a resume is to find the remainder by reading that again.
        self._previous = (start.cursors, start.cursors_block) if start.needs_window_before else None
        if self._previous:
            self._leave_over(self._read(start.window - 1)[0], start.leftover)
        else:
            self._read_again(start)
        self.release()

    def build(self) -> Built:
        """The next window. There is none after one that `is_last`."""
        spec, packer, number, first_block = self._spec, self._spec.stages.packer, self._number, self._first_block
        own, leftover = (self._mixer.cursors, first_block), int(packer.special.sizes(self._remainder).sum())
        cursors = self._previous or (self._with_rows(own[0]), first_block)
        sources = () if self._previous else tuple(self._numbers[part.chunk.source] for part in self._leftover)
        buffer, stats = self._read(number)
        if number == 0 and len(buffer.documents):
            packer.check_first(buffer.documents, {source.index: source.name for source in spec.active})
        packed = packer.pack(buffer, self._key("pairs", number), self._mixer.is_done)
        stats.dropped_tokens += packed.dropped_tokens
        epochs = [max(tally.epochs, int(self._mixer.epochs_read(at) * ALL_READ)) for at, tally in enumerate(self._used)]
        blocks, released, gains = self._exchange(buffer, packed, epochs)
        order = self._order(blocks, buffer, packed, released)
        self._leave_over(buffer, packed.leftover)
        is_saved_by_rows = not packed.leftover or self._held.is_in_use or self._is_quick_to_read(self._leftover)
        self._previous = None if is_saved_by_rows else own
        tokens = self._tokens_in(order, buffer, packed, self._remainder, gains)
        before = self._used
        self._used = tuple(Tally(was.tokens + n, e) for was, n, e in zip(before, tokens, epochs, strict=True))
        if packed.owners is not None:
            self._mixer.recount(tokens)
        place = self._lane.number, number, self._start.phase, first_block, *cursors
        facts = leftover, _checksum(buffer, packed), len(order), _layout(packed, order)
        bookmark = Bookmark(*place, *facts, before, self._used, leftover_sources=sources)
        self._check(bookmark)
        self._number, self._first_block = number + 1, first_block + len(order)
        return Built(Window(bookmark, packed.plan, order, stats, self._mixer.is_done), buffer, packed, released)

    def release(self) -> None:
        """The phase goes on, so the last window's rows are no longer needed."""
        self._mixer.carry(self._remainder, self._leftover)

    def stop(self, built: Built, block: int) -> tuple[tuple[Cursor, ...], tuple[Tally, ...], dict[int, ReadCache]]:
        """End the phase in the last window, before a block. Gives the cursors and the tallies to continue from."""
        (window, buffer, packed, released), packer = built, self._spec.stages.packer
        mark, count = window.bookmark, block - window.bookmark.first_block
        rest, window.order, window.is_last = window.order[count:], window.order[:count], False
        unused, held = packed.text_of(rest, buffer), list(self._held.rows)
        first = len(packed.plan.first_runs)
        for row in released:
            held.append(row.only(np.isin(first + np.arange(len(row.starts)), rest)))
            first += len(row.starts)
        gains = self._sizes(released)
        gains.subtract(self._sizes(held[len(self._held.rows) :]))
        gains.subtract(self._withheld)
        tokens = self._tokens_in(window.order, buffer, packed, unused, gains)
        tallies = zip(mark.before, tokens, mark.tallies_at(block), strict=True)
        exact = tuple(Tally(was.tokens + count, estimated.epochs) for was, count, estimated in tallies)
        parts, is_filled = self._mixer.parts_of(unused), packer.special.sizes(unused) > 0
        in_reading_order = [parts[at] for at in np.argsort(unused.rows, kind="stable").tolist() if is_filled[at]]
        caches = self._mixer.give_back([*in_reading_order, *(row.part(packer.room) for row in held if len(row.starts))])
        return self._mixer.cursors, exact, caches

    @property
    def cursors(self) -> tuple[Cursor, ...]:
        """After the last window that was built."""
        return self._mixer.cursors

    def _exchange(
        self, buffer: TokenBuffer, packed: Packed, epochs: list[int]
    ) -> tuple[Array, list[Held], Counter[int]]:
        """Hold back blocks of the window's long rows, and add to its plan those of earlier ones that are due.

        Gives the window's own blocks that stay, those that are added, and the tokens that each source gains by it.
        """
        packer, mixer, blocks = self._spec.stages.packer, self._mixer, np.arange(len(packed.plan))
        left = {index: mixer.windows_left(at, self._used[at].epochs, epochs[at]) for index, at in self._numbers.items()}
        released, withheld = self._held.release(left), []
        for runs in self._held.to_hold(buffer, packed.runs, left):
            text = buffer.pieces(runs.starts[:1], runs.starts[-1:] + packer.room + 1)
            withheld.append(Held(mixer.parts_of(text)[0].alone(), text, runs.starts - runs.starts[0]))
            blocks[runs.blocks] = -1
        # A state lists them by source.
        self._held.rows = sorted([*self._held.rows, *withheld], key=lambda row: self._numbers[row.source])
        if released:
            pieces = Documents.concatenate([row.pieces(packer.room) for row in released])
            packed.plan.more = packer.plan_apart(pieces, self._columns)
        gains, self._withheld = self._sizes(released), self._sizes(withheld)
        gains.subtract(self._withheld)
        mixer.settle(gains)
        self._warn_of_huge_rows(withheld)
        return blocks[blocks >= 0], released, gains

    def _sizes(self, rows: list[Held]) -> Counter[int]:
        """Their tokens, by source."""
        sizes = Counter[int]()
        for row in rows:
            sizes[row.source] += len(row.starts) * self._spec.stages.packer.room
        return sizes

    def _order(self, blocks: Array, buffer: TokenBuffer, packed: Packed, released: list[Held]) -> Array:
        key, last = self._key("blocks", self._number), len(packed.plan.first_runs) - 1
        if self._spec.spreads:
            rows, places = main_documents(buffer, packed.runs)
            ids = [buffer.documents.ids[rows[blocks]], *(row.text.ids.repeat(len(row.starts)) for row in released)]
            blocks = np.append(blocks, np.arange(last + 1, len(packed.plan)))
            places = np.append(places, np.arange(last + 1, len(packed.plan)))[blocks]
            order = blocks[evenly(key, np.concatenate(ids), places)]
        else:
            order = ordering(key if self._spec.order.shuffle else None, len(blocks))
        return order[np.argsort(order == last, kind="stable")] if packed.keeps_last else order

    def _warn_of_huge_rows(self, withheld: list[Held]) -> None:
        for chunk, size in self._mixer.huge_rows if self._spec.order.shuffle else ():
            numbers = range(chunk.first_row, chunk.first_row + len(chunk.texts))
            if not any(row.row.chunk.first_row in numbers for row in withheld):
                _, reader, _ = self._spec.locate(int(self._spec.ids.encode(np.array(chunk.part), 0)))
                warn_once(
                    f"{reader.label} has a row of {size:,} bytes, more than buffer_bytes, and there is too little "
                    "other text or room to spread it out. The next blocks on this rank come mostly from this one row. "
                    "To avoid that in a new run, pass Source(..., "
                    f"max_characters={self._spec.order.buffer_bytes // 8}), which keeps only the start of such rows "
                    "and counts them in stats.truncated_documents. To lose no text, cut the row into several, or raise "
                    "buffer_bytes.",
                    topic="huge row",
                )

    def _leave_over(self, buffer: TokenBuffer, count: int) -> None:
        remainder = buffer.last(count)
        filled = np.flatnonzero(buffer.special.sizes(remainder) | (not self._spec.spreads))
        self._remainder = remainder.excerpts(filled, np.zeros_like(filled), remainder.tokens.lengths[filled])
        self._leftover = self._mixer.parts_of(self._remainder)

    def _is_quick_to_read(self, parts: list[RowPart]) -> bool:
        """Whether reading these rows again beats building their window again."""
        if not self._spec.spreads or len(parts) > _MOST_LEFTOVER_ROWS:
            return False
        sources = (self._spec.sources[self._numbers[part.chunk.source]] for part in parts)
        corpora = (
            source.groups[part.returned.origin.group].find() for source, part in zip(sources, parts, strict=True)
        )
        return all(corpus and corpus.can_seek for corpus in corpora)

    def _with_rows(self, cursors: tuple[Cursor, ...]) -> tuple[Cursor, ...]:
        """With the leftover and the held rows, which lie before them."""
        found, held = list(cursors), [row.part(self._spec.stages.packer.room) for row in self._held.rows]
        for index in {part.chunk.source for part in (*self._leftover, *held)}:
            rows = (pack_rows(p.returned for p in parts if p.chunk.source == index) for parts in (self._leftover, held))
            found[self._numbers[index]] = replace(cursors[self._numbers[index]], leftover=next(rows), held=next(rows))
        return tuple(found)

    def _read_again(self, start: Bookmark) -> None:
        """The inverse of `_with_rows`."""
        leftovers = {}
        for number, cursor in enumerate(start.cursors):
            if cursor.leftover or cursor.held:
                rows, held = list(Backlog(cursor.leftover)), list(Backlog(cursor.held))
                whole = (row._replace(spans=(row.spans[0], row.spans[-1] + 1)) for row in held)
                found = self._mixer.read_again(number, [*rows, *whole])
                leftovers[number] = iter(found[: len(rows)])
                for row, (part, text) in zip(held, found[len(rows) :], strict=True):
                    if text.tokens.lengths[0] != part.spans[1] - part.spans[0]:
                        raise rows_changed(self._lane.number)
                    self._held.rows.append(Held(part, text, starts_in(row.spans, self._spec.stages.packer.room)))
        if carried := [next(leftovers[number]) for number in start.leftover_sources]:
            self._leftover = [part for part, _ in carried]
            self._remainder = Documents.concatenate([text for _, text in carried])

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
        carried, is_first = len(self._remainder), self._first_block == self._very_first
        documents, stats = self._mixer.read_window(self._remainder, self._held, self._held.begin(number), is_first)
        report("packing")
        # What is carried stays in front and in its order, so that a text which was cut goes on where it can. For the
        # same reason, the pieces that a backlog has of one row stay together.
        firsts = carried + np.flatnonzero(np.diff(documents.rows[carried:], prepend=-1))
        counts, shuffled = np.diff(firsts, append=len(documents)), self._shuffled("documents", number, len(firsts))
        order = np.append(np.arange(carried), run_indices(firsts[shuffled], counts[shuffled]))
        return self._spec.stages.packer.line_up(documents, order, self._columns), stats

    def _check(self, found: Bookmark) -> None:
        saved = self._start
        facts = (getattr(saved, name) in (None, getattr(found, name)) for name in ("leftover", "checksum", "layout"))
        if saved.window == found.window and not (all(facts) and saved.blocks in (0, found.blocks)):
            raise rows_changed(found.lane)

    def _key(self, purpose: str, number: int) -> int:
        return key_of(self._spec.order.seed, purpose, self._lane.pass_number, self._lane.number, number)

    def _shuffled(self, purpose: str, number: int, count: int) -> Array:
        return ordering(self._key(purpose, number) if self._spec.order.shuffle else None, count)
