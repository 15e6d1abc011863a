"""Reading and tokenizing one window's documents, from all sources in their shares."""

from collections import Counter
from collections.abc import Iterable, Mapping
from heapq import heappop, heappush
from math import fsum, inf
from sys import maxsize

import numpy as np
from msgspec.structs import replace

from .._util.arrays import distinct
from .._util.randomness import key_of, spread
from ..corpus.segments import ALL_READ, ReadCache, RowChunk
from ..errors import ChangedDataError, NoTokensError, warn_once
from ..formats.rows import is_whole
from ..order.bookmarks import Cursor
from ..storage.disk import kept_open
from .backlog import ReturnedChunk, ReturnedRow, RowPart, joined, pack_rows
from .examples import check_lengths
from .packing.documents import Documents
from .source_iterator import SourceIterator
from .spec import LanePhase, SourceSpec, StreamSpec
from .spreading import Exchange, HeldRows
from .stats import SourceStats, Stats
from .tokenizing import TokenizingQueue, tokenize

_ROUNDS_A_WINDOW = 8  # how often a mixture replaces its estimates with counted tokens
_MOST_GROWTH, _LEAST_GROWN_BYTES = 8, 1 << 20  # how far a window may grow in search of what its packer needs
_RARE = 1 / 16  # a source with a smaller share reaches each lane at another time
_TOLERANCE = 0.005  # of a window's tokens, for a source's distance from its share


class Mixer:
    """Reads a lane's windows in one phase. The next chunk always comes from the source furthest behind its share.

    It knows the rows of the last window. With `may_stop` it also keeps their text, so as to give that back.
    """

    def __init__(
        self, where: LanePhase, cursors: tuple[Cursor, ...], caches: dict[int, ReadCache], may_stop: bool
    ) -> None:
        self._where, self._spec, self._lane = where, where.spec, where.lane
        self._given_cursors, self._queue = cursors, TokenizingQueue(where.spec, where.resources)
        self._iterators = {
            number: SourceIterator(where, number, cursors[number], caches.get(number) or ReadCache())
            for number, weight in enumerate(where.weights)
            if weight
        }
        self.numbers = {where.spec.sources[number].index: number for number in self._iterators}  # by source index
        self._uncounted = dict.fromkeys(self._iterators, 0)  # bytes whose tokens the iterators' counts still lack
        self._repeating: set[int] = set()  # parts whose rows may have been read before
        self._returned: set[int] = set()  # the first rows of the chunks from a backlog that are still uncounted
        self._rows_taken = 0
        self._at_start: dict[int, int] = {}  # the iterators' tokens before the last window
        self._chunks: list[RowChunk] = []
        self._keeps_text = may_stop
        self._expected = Counter[int]()  # by source, the tokens that long rows add to the last window
        self._has_ended_epoch = False  # of a lone source, in the last window
        self._bytes = 0  # of that window
        self._huge_rows: list[tuple[RowChunk, int]] = []  # its chunks with a row larger than a window, and that size

    @property
    def cursors(self) -> tuple[Cursor, ...]:
        return tuple(
            self._iterators[number].cursor if number in self._iterators else cursor
            for number, cursor in enumerate(self._given_cursors)
        )

    def epochs_read(self, number: int) -> float:
        return self._iterators[number].epochs_read if number in self._iterators else 0

    @property
    def is_done(self) -> bool:
        return not self._live()

    def read_window(self, carried: Documents, held: HeldRows, is_first: bool) -> tuple[Documents, Stats]:
        """The carried documents and a window's worth of new ones, to be lined up. Only a first one refuses settings.

        The shares are those of the window's blocks, so they count what held rows give, and not what is held back.
        """
        stats = Stats(sources={source.name: SourceStats() for source in self._spec.active})
        with kept_open:
            for number, iterator in self._iterators.items():
                stats.repeated_tokens += iterator.repeated_tokens
                iterator.repeated_tokens = 0
                if not iterator.is_counting:
                    iterator.begin_counting()
                    self._stagger(number)
            self._at_start = {number: iterator.tokens for number, iterator in self._iterators.items()}
            self._expected, self._has_ended_epoch, self._huge_rows = Counter(), False, []
            self._expect(held.expected)
            documents, self._bytes = self._read_window(carried, held, stats, is_first), stats.bytes
            return documents, stats

    def windows_left(self, before: list[int], after: list[int], windows: int) -> dict[int, float]:
        """Until each source ends, or its epoch if it is alone, going by the epochs read around the last window."""
        is_alone = len(self._live()) == 1
        return {index: self._left(at, before[at], after[at], windows, is_alone) for index, at in self.numbers.items()}

    def _left(self, number: int, before: int, after: int, windows: int, is_alone: bool) -> float:
        source, iterator = self._spec.sources[number], self._iterators[number]
        if iterator.is_done or self._has_ended_epoch:
            return 0
        lasts = [self._spec.epochs_of(source, group, self._lane.pass_number) for group in source.groups]
        end = iterator.epoch + 1 if is_alone else max(inf if last is None else last for last in lasts)
        pace = min((after - before) / max(1, self._bytes / self._spec.order.buffer_bytes), after / windows)
        return max(0, end * ALL_READ - after) / pace if pace else inf

    def settle(self, exchange: Exchange, room: int) -> None:
        """Learn what long rows have really done to the last window. The next one makes up for the difference."""
        gains = exchange.gains(room)
        self._expect({index: gains[index] - self._expected[index] for index in {*gains, *self._expected}})
        for chunk, size in self._huge_rows if self._spec.order.shuffle else ():
            rows = range(chunk.first_row, chunk.first_row + len(chunk.texts))
            if not any(held.row.chunk.first_row in rows for held in exchange.withheld):
                _warn_of_huge_row(self._spec, chunk.part, size)
        for held in exchange.released:  # in a hurry, because the epoch ends
            if min(4 * room * len(held.starts), size := held.row.chunk.sizes[0]) > self._spec.order.buffer_bytes:
                _warn_of_huge_row(self._spec, held.row.chunk.part, size)

    def _expect(self, gains: Mapping[int, int]) -> None:
        self._expected.update(gains)
        for index, tokens in gains.items():
            self._iterators[self.numbers[index]].tokens += tokens

    def recount(self, tokens: list[int]) -> None:
        """The last window's blocks hold these tokens of each source. The next one makes up for what was misjudged."""
        for number, iterator in self._iterators.items():
            iterator.tokens = self._at_start[number] + tokens[number]

    def parts_of(self, documents: Documents) -> list[RowPart]:
        """The row that each of these documents of the last window was made from."""
        firsts = [chunk.first_row for chunk in self._chunks]
        found = (self._chunks[at - 1] for at in np.searchsorted(firsts, documents.rows, side="right").tolist())
        rows = zip(found, documents.rows.tolist(), documents.spans.tolist(), strict=True)
        return [RowPart(chunk, row - chunk.first_row, tuple(span)) for chunk, row, span in rows]

    def carry(self, documents: Documents, parts: list[RowPart]) -> None:
        """Forget all rows but these, which open the next window. Each is numbered anew, as after a resume."""
        documents.rows[:] = self._rows_taken + np.arange(len(documents))
        self._chunks = [replace(part.chunk, first_row=self._rows_taken + at) for at, part in enumerate(parts)]
        self._rows_taken += len(documents)

    def read_again(self, number: int, rows: list[ReturnedRow]) -> list[tuple[RowPart, Documents]]:
        """Rows of one span each that lie before a source's cursor, with their tokens."""
        cursor = replace(self._iterators[number].cursor, backlog=pack_rows(rows))
        iterator, chunks, left = SourceIterator(self._where, number, cursor, ReadCache()), [], len(rows)
        with kept_open:
            while left:
                chunk, _ = iterator.take(self._spec.order.buffer_bytes)
                if not isinstance(chunk, ReturnedChunk) or not chunk.texts:
                    raise rows_changed(self._lane.number)
                chunk.room, left = maxsize, left - len(chunk.texts)  # they were made to fit when they were first read
                self._queue.add(chunk)
                chunks.append(chunk)
            found = []
            for chunk, documents in zip(chunks, self._queue.finish(), strict=True):
                documents.is_example[:], kept = False, self._kept(chunk)
                found += [(RowPart(kept, at, spans).alone(), documents.one(at)) for at, spans in enumerate(chunk.spans)]
        return found

    def give_back(self, parts: Iterable[RowPart]) -> dict[int, ReadCache]:
        """Put these in front of their sources, and end. Gives what spares the next phase some reading."""
        spans: dict[int, dict[ReturnedRow, list[int]]] = {number: {} for number in self._iterators}
        for part in parts:
            number = self.numbers[part.chunk.source]
            spans[number].setdefault(part.returned._replace(spans=()), []).extend(part.spans)
            self._iterators[number].cache.keep_row(part.chunk, part.place)
        for number, iterator in self._iterators.items():
            iterator.give_back([row._replace(spans=joined(edges)) for row, edges in spans[number].items()])
        return {number: iterator.cache for number, iterator in self._iterators.items()}

    def _kept(self, chunk: RowChunk) -> RowChunk:
        return chunk if self._keeps_text else chunk.without_texts()

    def _stagger(self, number: int) -> None:
        """Credit a rare source with a part of its first chunk that differs by lane, or all lanes take it at once."""
        order, lane, iterator = self._spec.order, self._lane, self._iterators[number]
        if self._weight(number) < _RARE and lane.lanes > 1 and not iterator.is_done:
            turn = int(spread(key_of(order.seed, "turns", lane.pass_number, number), lane.lanes)[lane.number])
            chunk, _ = SourceIterator(self._where, number, iterator.cursor, ReadCache()).take(order.buffer_bytes)
            documents = tokenize(chunk.spec if isinstance(chunk, ReturnedChunk) else self._spec, [chunk])
            iterator.bytes = chunk.bytes * turn // lane.lanes
            iterator.tokens = int(self._spec.stages.packer.special.sizes(documents).sum()) * turn // lane.lanes

    def _read_window(self, carried: Documents, held: HeldRows, stats: Stats, is_first: bool) -> Documents:
        spec, packer, size = self._spec, self._spec.stages.packer, self._spec.order.buffer_bytes
        first_epochs = {number: iterator.epoch for number, iterator in self._iterators.items()}
        parts, weight, goal, still_live = [carried], 0, size, self._live()
        turns = self._turns(still_live)
        while True:
            ends_epoch = False
            if live := still_live:
                number = heappop(turns)[1]
                chunk, ends_epoch = self._iterators[number].take(size)
                weight += chunk.weight
                self._note(number, chunk, stats)
                del chunk  # or a huge row's text would outlast the copying of its tokens
                if self._iterators[number].is_done:
                    still_live = self._live()
                else:
                    heappush(turns, (self._progress(number), number))
            # A lone source's epochs stay apart, or a small corpus would be shuffled with copies of itself.
            self._has_ended_epoch |= ends_epoch and len(live) == 1
            may_close = weight >= goal or (ends_epoch and len(live) == 1) or not live
            if may_close or (len(live) > 1 and sum(self._uncounted.values()) * _ROUNDS_A_WINDOW >= size):
                parts += self._count_tokens(held, stats)
                turns = self._turns(still_live)
            if may_close and (not self._may_grow(weight, stats) or self._is_balanced(live, stats)):
                for part in parts[1:]:
                    part.tokens.spare()
                parts = [Documents.concatenate(parts, joins_ids=False)]
                new = parts[0].without_first(len(carried))
                for source in spec.active:
                    check_lengths(packer, new, source, may_stop=is_first)
                epochs_read = min(
                    (self._iterators[number].epoch - first_epochs[number] for number in live), default=inf
                )
                could_be_more = epochs_read < 2 and weight < max(_MOST_GROWTH * size, _LEAST_GROWN_BYTES)
                if self.is_done or (len(new) and packer.is_enough(new, could_be_more)):
                    break
                goal = weight + size
                for number in live:  # shards rotate, so after so many epochs this lane has had each of them
                    if self._iterators[number].epoch - first_epochs[number] > self._lane.lanes + 1:
                        _check_has_tokens(spec.sources[number], stats)
        return parts[0]

    def _weight(self, number: int) -> float:
        return self._where.weights[number]

    def _live(self) -> list[int]:
        return [number for number, iterator in self._iterators.items() if not iterator.is_done]

    def _turns(self, live: list[int]) -> list[tuple[float, int]]:
        """A heap, with the source that is furthest behind on top."""
        return sorted((self._progress(number), number) for number in live)

    def _tokens_kept(self, stats: Stats) -> tuple[int, int]:
        """About how many the window's blocks will have, and how many have been read for it."""
        read = sum(source.tokens for source in stats.sources.values())
        return read + sum(self._expected.values()), read

    def _may_grow(self, weight: int, stats: Stats) -> bool:
        """To twice its size, not counting what is held back."""
        kept, read = self._tokens_kept(stats)
        return weight * min(1, kept / read if read else 1) < 2 * self._spec.order.buffer_bytes

    def _is_balanced(self, live: list[int], stats: Stats) -> bool:
        """After one long document, a window stays open for the other sources to catch up."""
        if len(live) < 2:
            return True
        weights, tokens = np.array([(self._weight(number), self._iterators[number].tokens) for number in live]).T
        excess = tokens - weights * (fsum(tokens) / fsum(weights))
        return bool(np.abs(excess).max() <= _TOLERANCE * self._tokens_kept(stats)[0])

    def _progress(self, number: int) -> float:
        iterator = self._iterators[number]
        estimate = self._uncounted[number] * (iterator.tokens + 1) / (iterator.bytes + 4)
        return (iterator.tokens + estimate) / self._weight(number)

    def _note(self, number: int, chunk: RowChunk, stats: Stats) -> None:
        spec, order = self._spec, self._spec.order
        stats.count(chunk.issues)
        stats.sources[spec.sources[number].name].filtered_rows += chunk.issues["filtered_rows"]
        if chunk.damaged_file:
            stats.damaged_files = list(dict.fromkeys([*stats.damaged_files, chunk.damaged_file]))
        if self._iterators[number].is_done and not (self.is_done or order.is_evaluation):
            warn_once(f"{spec.sources[number].name} has finished its epochs; the other sources go on without it")
        if chunk.texts:
            chunk.first_row, self._rows_taken = self._rows_taken, self._rows_taken + len(chunk.texts)
            self._uncounted[number] += chunk.bytes
            if isinstance(chunk, ReturnedChunk):
                self._returned.add(chunk.first_row)
            else:
                stats.sources[spec.sources[number].name].bytes += chunk.bytes
                stats.bytes += chunk.bytes
            self._chunks.append(self._kept(chunk))
            if chunk.bytes > order.buffer_bytes < max(chunk.sizes) and all(map(is_whole, chunk.texts)):
                self._huge_rows.append((self._chunks[-1], max(chunk.sizes)))
            self._queue.add(chunk)
            if chunk.may_repeat:
                self._repeating.add(chunk.part)

    def _count_tokens(self, held: HeldRows, stats: Stats) -> list[Documents]:
        spec, parts = self._spec, self._queue.finish()
        for part in parts:
            sizes = spec.stages.packer.special.sizes(part)
            is_new = int(part.rows[0]) not in self._returned  # a row counts only when it is first read
            all_tokens, opened = np.bincount(part.sources, sizes), np.bincount(part.sources, part.opens)
            for index in distinct(part.sources):
                counts, tokens = stats.sources[spec.sources[self.numbers[index]].name], int(all_tokens[index])
                self._iterators[self.numbers[index]].tokens += tokens
                counts.tokens += tokens
                counts.documents += is_new * int(opened[index])
            stats.documents += is_new * int(part.opens.sum())
            stats.count(part.tokens.tallies)
            self._expect({index: -tokens for index, tokens in held.admit(part).items()})
            if self._repeating and is_new:
                stats.repeated_tokens += int(sizes[np.isin(spec.ids.decode(part.ids)[0], list(self._repeating))].sum())
        gains: Mapping[int, int] = spec.stages.packer.likely_gains(parts) if parts and len(self._iterators) > 1 else {}
        for number, size in self._uncounted.items():
            self._iterators[number].tokens += gains.get(spec.sources[number].index, 0)
            self._iterators[number].bytes += size
        self._uncounted, self._repeating, self._returned = dict.fromkeys(self._iterators, 0), set(), set()
        return parts


def rows_changed(lane: int) -> ChangedDataError:
    return ChangedDataError(
        "The data changed since this state was saved: the files have the same names and sizes, but the text "
        f"around the saved position (lane {lane}) gives other tokens. A file was "
        "edited, a function given as text= or as the source now returns something else, other rows are "
        "skipped as bad, or the tokenizer behaves differently. Restore that. Or pass allow_changes='files', "
        "and leave the edited file out with Source(exclude=...), or rename it to have it read anew."
    )


def _warn_of_huge_row(spec: StreamSpec, part: int, size: int) -> None:
    _, reader, _ = spec.locate(int(spec.ids.encode(np.array(part), 0)))
    warn_once(
        f"{reader.label} has a row of {size:,} bytes, more than buffer_bytes, and there is too little other text or "
        "room to spread it out. The next blocks on this rank come mostly from this one row. To avoid that in a new "
        f"run, pass Source(..., max_characters={spec.order.buffer_bytes // 8}), which keeps only the start of such "
        "rows and counts them in stats.truncated_documents. To lose no text, cut the row into several, or raise "
        "buffer_bytes.",
        topic="huge row",
    )


def _check_has_tokens(source: SourceSpec, stats: Stats) -> None:
    if stats.sources[source.name].documents and not stats.sources[source.name].tokens:
        if source.processor and stats.dropped_documents:
            raise NoTokensError(f"{source.corpus.label}: every row is left out as too long. Raise block_size.")
        raise NoTokensError(f"{source.corpus.label}: the tokenizer turns none of it into tokens.")
