"""Reading and tokenizing one window's documents, from all sources in their shares."""

from math import fsum, inf

import numpy as np

from .._util.randomness import key_of, spread
from ..errors import DataError, StreamPackError, warn_once
from ..formats.pieces import Piece
from ..order.bookmarks import Cursor, LaneId
from ..order.resources import Resources
from ..order.segments import RowChunk
from ..storage.disk import kept_open
from .packing.documents import Documents
from .source_iterator import SourceIterator
from .spec import SourceSpec, StreamSpec
from .stats import SourceStats, Stats
from .tokenizing import TokenizingQueue, tokenize

_ROUNDS_A_WINDOW = 8  # how often a mixture replaces its estimates with counted tokens
_MOST_GROWTH, _LEAST_GROWN_BYTES = 8, 1 << 20  # how far a window may grow in search of what its packer needs
_RARE = 1 / 16  # a source with a smaller share reaches each lane at another time
_TOLERANCE = 0.005  # of a window's tokens, for a source's distance from its share


class Mixer:
    """Reads one lane's windows. It always takes the next chunk from the source that is furthest behind its share.

    A weight schedule has *stages*. A window takes the weights of the stage in which its first block lies, and is cut
    short if the next stage is near.
    """

    def __init__(
        self, spec: StreamSpec, lane: LaneId, cursors: tuple[Cursor, ...], resources: Resources, gone: frozenset[int]
    ) -> None:
        self._spec, self._lane, self._resources, self._gone = spec, lane, resources, gone
        self._given_cursors, self._queue = cursors, TokenizingQueue(spec, resources)
        self._iterators = {
            number: SourceIterator(spec, number, lane, cursors[number], resources, gone)
            for number, source in enumerate(spec.sources)
            if source.is_active
        }
        self._stage = max(0, *(iterator.stage for iterator in self._iterators.values()))
        self._uncounted = dict.fromkeys(self._iterators, 0)  # bytes whose tokens the iterators' counts still lack
        self._repeating: set[int] = set()  # parts whose rows may have been read before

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
        return not any(self._live(stage) for stage in range(self._stage, len(self._spec.thresholds)))

    def read_window(self, carried: Documents, first_block: int) -> tuple[Documents, Stats]:
        """The carried documents, followed by a window's worth of new ones."""
        with kept_open:
            return self._read_window(carried, self._plan_window(first_block))

    def _plan_window(self, first_block: int) -> int:
        """Enter the stage that is due, and give the most bytes that the window should take."""
        spec, lane, most = self._spec, self._lane, 2 * self._spec.order.buffer_bytes
        if len(spec.thresholds) == 1:
            self._enter(0)
            return most
        if lane.tokens_before is None:
            raise StreamPackError(
                "A weight schedule goes by the tokens trained so far, and the length of the passes before pass "
                f"{lane.pass_number} is not known. That happens after set_epoch jumps to a pass, with DataLoader "
                "workers, and on ranks without a process group. Make the whole run one pass, with epochs=None or the "
                "number of epochs that you want. A run that has begun can go on with plain weights and "
                "allow_changes='weights'."
            )
        tokens = lane.tokens_before + spec.tokens_in(first_block * lane.lanes)
        counted = [sum(getattr(each, name) for each in self._iterators.values()) for name in ("bytes", "tokens")]
        self._enter(spec.stage_at(tokens))
        if self._stage + 1 == len(spec.thresholds):
            return most
        bytes_a_token = counted[0] / counted[1] if all(counted) else 1  # too few only costs one more window
        return min(most, max(1, int((spec.thresholds[self._stage + 1] - tokens) / lane.lanes * bytes_a_token)))

    def _enter(self, stage: int) -> None:
        """If all of the stage's sources have finished, the next stage begins early."""
        stages = range(max(stage, self._stage), len(self._spec.thresholds))
        self._stage = next((stage for stage in stages if self._live(stage)), stages[0])
        if self._stage > stages[0]:
            due = self._spec.thresholds[self._stage]
            fact = f"the sources of a weight schedule have run out before its stage at {due:,} tokens"
            if self._spec.order.epochs is not None:
                # Going on would read the later sources too early, and ending would lose those that other lanes reach.
                raise StreamPackError(
                    f"In this pass, {fact}. Pass epochs=None, so that they repeat until then, and give a source "
                    "Source(epochs=...) if it must not. A run that has begun needs allow_changes='epochs' for that."
                )
            warn_once(f"{fact}, so that stage begins now.")
        for number, iterator in self._iterators.items():
            if iterator.stage != self._stage:
                iterator.begin_stage(self._stage)
                self._stagger(number)

    def _stagger(self, number: int) -> None:
        """Credit a rare source with a part of its first chunk that differs by lane, or all lanes take it at once."""
        order, lane, iterator = self._spec.order, self._lane, self._iterators[number]
        if 0 < self._weight(number) < _RARE and lane.lanes > 1 and not iterator.is_done:
            turn = int(spread(key_of(order.seed, "turns", lane.pass_number, number), lane.lanes)[lane.number])
            chunk, _ = SourceIterator(self._spec, number, lane, iterator.cursor, self._resources, self._gone).take(
                order.buffer_bytes
            )
            iterator.bytes = chunk.bytes * turn // lane.lanes
            iterator.tokens = (
                int(self._spec.stages.packer.special.sizes(tokenize(self._spec, [chunk])).sum()) * turn // lane.lanes
            )

    def _read_window(self, carried: Documents, most: int) -> tuple[Documents, Stats]:
        spec, packer, buffer = self._spec, self._spec.stages.packer, self._spec.order.buffer_bytes
        stats = Stats(sources={source.name: SourceStats() for source in spec.active})
        first_epochs = {number: iterator.epoch for number, iterator in self._iterators.items()}
        size = min(buffer, most)
        parts, weight, goal = [carried], 0, size
        while True:
            ends_epoch = False
            if live := self._live(self._stage):
                number = min(live, key=self._progress) if len(live) > 1 else live[0]
                chunk, ends_epoch = self._iterators[number].take(size)
                weight += chunk.weight
                self._note(number, chunk, stats)
            # A lone source's epochs stay apart, or a small corpus would be shuffled with copies of itself.
            may_close = weight >= goal or (ends_epoch and len(live) == 1) or not live
            if may_close or (len(live) > 1 and sum(self._uncounted.values()) * _ROUNDS_A_WINDOW >= size):
                parts += self._count_tokens(stats)
            if may_close and (weight >= most or self._is_balanced(live, stats)):
                parts = [Documents.concatenate(parts)]
                new = parts[0].without_first(len(carried))
                epochs_read = min(
                    (self._iterators[number].epoch - first_epochs[number] for number in live), default=inf
                )
                could_be_more = epochs_read < 2 and weight < max(_MOST_GROWTH * buffer, _LEAST_GROWN_BYTES)
                if self.is_done or (len(new) and packer.is_enough(new, could_be_more)):
                    break
                goal = weight + size
                for number in live:  # shards rotate, so after so many epochs this lane has had each of them
                    if self._iterators[number].epoch - first_epochs[number] > self._lane.lanes + 1:
                        _check_has_tokens(spec.sources[number], stats)
                self._enter(self._stage)
        return parts[0], stats

    def _weight(self, number: int) -> float:
        return self._spec.sources[number].weights[self._stage]

    def _live(self, stage: int) -> list[int]:
        sources = self._spec.sources
        return [
            number for number, each in self._iterators.items() if sources[number].weights[stage] and not each.is_done
        ]

    def _is_balanced(self, live: list[int], stats: Stats) -> bool:
        """After one long document, a window stays open for the other sources to catch up."""
        if len(live) < 2:
            return True
        weights, tokens = np.array([(self._weight(number), self._iterators[number].tokens) for number in live]).T
        excess = tokens - weights * (fsum(tokens) / fsum(weights))
        return bool(np.abs(excess).max() <= _TOLERANCE * sum(source.tokens for source in stats.sources.values()))

    def _progress(self, number: int) -> float:
        iterator = self._iterators[number]
        estimate = self._uncounted[number] * (iterator.tokens + 1) / (iterator.bytes + 4)
        return (iterator.tokens + estimate) / self._weight(number)

    def _note(self, number: int, chunk: RowChunk, stats: Stats) -> None:
        spec, order = self._spec, self._spec.order
        stats.count(chunk.issues)
        if chunk.damaged_file:
            stats.damaged_files = list(dict.fromkeys([*stats.damaged_files, chunk.damaged_file]))
        if chunk.longest > order.buffer_bytes and order.shuffle and Piece not in map(type, chunk.texts):
            _, reader, _ = spec.locate(int(spec.ids.encode(np.array(chunk.part), 0)))
            warn_once(
                f"{reader.label} has a row of {chunk.longest:,} bytes, more than buffer_bytes. The next blocks on "
                "this rank come mostly from this one row. To avoid that in a new run, pass Source(..., "
                f"max_characters={order.buffer_bytes // 8}), which keeps only the start of such rows and counts them "
                "in stats.truncated_documents. To lose no text, cut the row into several, or raise buffer_bytes.",
                topic="huge row",
            )
        if self._iterators[number].is_done and not (self.is_done or order.is_evaluation):
            warn_once(f"{spec.sources[number].name} has finished its epochs; the other sources go on without it")
        if chunk.texts:
            self._uncounted[number] += chunk.bytes
            self._queue.add(chunk)
            if chunk.may_repeat:
                self._repeating.add(chunk.part)

    def _count_tokens(self, stats: Stats) -> list[Documents]:
        spec, parts = self._spec, self._queue.finish()
        for part in parts:
            sizes = spec.stages.packer.special.sizes(part)
            for number, iterator in self._iterators.items():
                counts, is_ours = stats.sources[spec.sources[number].name], part.sources == spec.sources[number].index
                tokens = int(sizes[is_ours].sum())
                iterator.tokens += tokens
                counts.tokens += tokens
                counts.documents += int(part.opens[is_ours].sum())
            stats.documents += int(part.opens.sum())
            stats.count(part.tokens.tallies)
            if self._repeating:
                stats.repeated_tokens += int(sizes[np.isin(spec.ids.decode(part.ids)[0], list(self._repeating))].sum())
        for number, size in self._uncounted.items():
            self._iterators[number].bytes += size
            stats.sources[spec.sources[number].name].bytes += size
            stats.bytes += size
        self._uncounted, self._repeating = dict.fromkeys(self._iterators, 0), set()
        return parts


def _check_has_tokens(source: SourceSpec, stats: Stats) -> None:
    if stats.sources[source.name].documents and not stats.sources[source.name].tokens:
        if source.processor and source.processor.too_long == "drop":
            raise DataError(f"{source.corpus.label}: too_long='drop' drops every row. Raise block_size, or split them.")
        raise DataError(f"{source.corpus.label}: the tokenizer turns none of it into tokens.")
