"""Reading and tokenizing one window's documents, from all sources in their shares."""

from math import fsum, inf

import numpy as np

from .._util.randomness import key_of, spread
from ..errors import DataError, warn_once
from ..packing.documents import Documents
from ..storage.disk import kept_open
from ..tokenization.pieces import Piece
from .bookmarks import Cursor, LaneId
from .resources import Resources
from .source_iterator import SourceIterator
from .spec import StreamSpec
from .stats import SourceStats, Stats
from .tokenizing import TokenizingQueue

_ROUNDS_A_WINDOW = 8  # how often a mixture replaces its estimates with counted tokens
_MOST_GROWTH, _LEAST_GROWN_BYTES = 8, 1 << 20  # how far a window may grow in search of what its packer needs
_BYTES_A_TOKEN = 3  # roughly, where no count is at hand
_TOLERANCE = 0.005  # of a window's tokens, for a source's distance from its share


class Mixer:
    """Reads one lane's windows. It always takes the next chunk from the source that is furthest behind its share."""

    def __init__(self, spec: StreamSpec, lane: LaneId, cursors: tuple[Cursor, ...], resources: Resources) -> None:
        self._spec, self._lane, self._resources, self._queue = spec, lane, resources, TokenizingQueue(spec, resources)
        self._iterators = [
            self._iterator(index, self._staggered(index, cursor)) for index, cursor in enumerate(cursors)
        ]
        self._uncounted = [0] * len(cursors)  # bytes whose tokens the iterators' counts still lack

    def _iterator(self, index: int, cursor: Cursor) -> SourceIterator:
        key = key_of(self._spec.order.seed, "segments", self._lane.pass_number, index)
        return SourceIterator(self._spec.sources[index], self._spec.order, key, self._lane, cursor, self._resources)

    def _staggered(self, index: int, cursor: Cursor) -> Cursor:
        """Credit a rare source with a part of its first chunk, which differs by lane, or all lanes take it at once."""
        order, lane = self._spec.order, self._lane
        if cursor.bytes or self._spec.sources[index].weight >= order.rules.staggers_below or lane.lanes == 1:
            return cursor
        turn = int(spread(key_of(order.seed, "turns", lane.pass_number, index), lane.lanes)[lane.number])
        size = 1 + self._iterator(index, cursor).take().bytes * turn // lane.lanes
        return cursor._replace(tokens=size // _BYTES_A_TOKEN, bytes=size)

    @property
    def cursors(self) -> tuple[Cursor, ...]:
        return tuple(iterator.cursor for iterator in self._iterators)

    @property
    def is_done(self) -> bool:
        return all(iterator.is_done for iterator in self._iterators)

    def read_window(self, carried: Documents) -> tuple[Documents, Stats]:
        """The carried documents, followed by a window's worth of new ones."""
        with kept_open:
            return self._read_window(carried)

    def _read_window(self, carried: Documents) -> tuple[Documents, Stats]:
        spec, packer, buffer = self._spec, self._spec.stages.packer, self._spec.order.buffer_bytes
        stats = Stats(sources={source.name: SourceStats() for source in spec.sources})
        first_epochs = [iterator.epoch for iterator in self._iterators]
        parts, weight, goal = [carried], 0, buffer
        while True:
            ends_epoch = False
            if live := [index for index, iterator in enumerate(self._iterators) if not iterator.is_done]:
                index = min(live, key=self._progress) if len(live) > 1 else live[0]
                epoch = self._iterators[index].epoch
                weight += self._take(index, stats)
                # A lone source's epochs stay apart, or a small corpus would be shuffled with copies of itself.
                ends_epoch = len(live) == 1 and self._iterators[index].epoch > epoch
            may_close = weight >= goal or ends_epoch or not live
            if may_close or (len(live) > 1 and sum(self._uncounted) * _ROUNDS_A_WINDOW >= buffer):
                parts += self._count_tokens(stats)
            if may_close and (weight >= 2 * buffer or self._is_balanced(live, stats)):
                parts = [Documents.concatenate(parts)]
                new = parts[0].without_first(len(carried))
                epochs_read = min((self._iterators[index].epoch - first_epochs[index] for index in live), default=inf)
                could_be_more = epochs_read < 2 and weight < max(_MOST_GROWTH * buffer, _LEAST_GROWN_BYTES)
                if self.is_done or (len(new) and packer.is_enough(new, could_be_more)):
                    break
                goal = weight + buffer
                # Shards rotate, so by now this lane has had each of them.
                if epochs_read > self._lane.lanes + 1 and len(new) and not packer.special.sizes(new).any():
                    raise DataError(
                        f"{spec.sources[live[0]].corpus.label}: the tokenizer turns none of it into tokens."
                    )
        for source, iterator in zip(spec.sources, self._iterators, strict=True):
            stats.sources[source.name].passes = self._lane.pass_number * (spec.order.epochs or 0) + iterator.epoch
        return parts[0], stats

    def _is_balanced(self, live: list[int], stats: Stats) -> bool:
        """After one long document, a window stays open for the other sources to catch up."""
        if len(live) < 2:
            return True
        weights, tokens = np.array([(self._spec.sources[i].weight, self._iterators[i].tokens) for i in live]).T
        excess = tokens - weights * (fsum(tokens) / fsum(weights))
        return bool(np.abs(excess).max() <= _TOLERANCE * sum(source.tokens for source in stats.sources.values()))

    def _progress(self, index: int) -> float:
        iterator = self._iterators[index]
        estimate = self._uncounted[index] * (iterator.tokens + 1) / (iterator.bytes + 4)
        return (iterator.tokens + estimate) / self._spec.sources[index].weight

    def _take(self, index: int, stats: Stats) -> int:
        order, source, iterator = self._spec.order, self._spec.sources[index], self._iterators[index]
        chunk = iterator.take()
        for kind, count in chunk.issues.items():
            setattr(stats, kind, getattr(stats, kind) + count)
        if chunk.longest > order.buffer_bytes and order.shuffle and Piece not in map(type, chunk.texts):
            warn_once(
                f"{source.corpus.reader(chunk.part).label} has a row of {chunk.longest:,} bytes, more than "
                "buffer_bytes. Its blocks will dominate their lane for a while.",
                topic="huge row",
            )
        if iterator.is_done and not self.is_done:
            warn_once(f"{source.name} has finished its epochs; the other sources go on without it")
        if chunk.texts:
            self._uncounted[index] += chunk.bytes
            self._queue.add(index, chunk)
        return chunk.weight

    def _count_tokens(self, stats: Stats) -> list[Documents]:
        parts = self._queue.finish()
        for index, (source, iterator) in enumerate(zip(self._spec.sources, self._iterators, strict=True)):
            counts = stats.sources[source.name]
            for part in parts:
                is_ours = part.sources == source.index
                tokens = int(self._spec.stages.packer.special.sizes(part)[is_ours].sum())
                documents = int(part.opens[is_ours].sum())
                iterator.tokens += tokens
                counts.tokens += tokens
                counts.documents += documents
                stats.documents += documents
            size, self._uncounted[index] = self._uncounted[index], 0
            iterator.bytes += size
            counts.bytes += size
            stats.bytes += size
        stats.inexact_cuts += sum(part.tokens.inexact_cuts for part in parts)
        return parts
