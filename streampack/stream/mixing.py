"""Reading and tokenizing one window's documents, from all sources in their shares."""

from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain
from math import fsum, inf

import numpy as np

from ..errors import DataError, StreamPackError, warn_once
from ..packing.documents import Documents
from ..randomness import key_of
from ..sources.disk import kept_open
from ..threads import Pool, report
from ..tokenization.pieces import Piece
from .bookmarks import Cursor
from .definition import Stream
from .feed import Feed, Slice
from .stats import SourceStats, Stats

_SLICES_A_WINDOW = 128
_ROUNDS_A_WINDOW = 8  # how often a mixture replaces its estimates with counted tokens
_MOST_GROWTH = 8
_TOLERANCE = 0.005  # of a window's tokens, for a source's distance from its share


@dataclass
class Workers:
    """One thread reads and packs for all of a process's lanes, so that no user's function runs twice at once."""

    threads: int
    builder: Pool
    tokenizers: Pool
    network: Pool

    @classmethod
    def start(cls, threads: int) -> "Workers":
        return cls(threads, Pool(1), Pool(threads), Pool(64))

    def close(self) -> None:
        for pool in (self.builder, self.tokenizers, self.network):
            pool.close()


def tokenize(stream: Stream, slices: list[tuple[int, Slice]]) -> Documents:
    """The documents of these slices, each given with the index of its corpus."""
    texts = list(chain.from_iterable(slice.texts for _, slice in slices))
    first_parts = stream.first_parts
    counts = np.array([len(slice.texts) for _, slice in slices], np.int64)
    parts = np.array([first_parts[index] + slice.part for index, slice in slices], np.int64)
    places = np.fromiter(chain.from_iterable(slice.places for _, slice in slices), np.int64, len(texts))
    ids = places * first_parts[-1] + np.repeat(parts, counts)
    sources = np.repeat(np.array([stream.source_ids[index] for index, _ in slices], np.int32), counts)
    opens, closes = np.ones((2, len(texts)), bool)
    if Piece in set(map(type, texts)):
        for row, text in enumerate(texts):
            if isinstance(text, Piece):
                opens[row], closes[row] = not text.lead, text.is_last
    tokens, wrong = stream.recipe.encode(stream.encoder, texts)
    if wrong is not None:
        index, part, place = stream.locate(int(ids[wrong]))
        raise StreamPackError(
            f"{stream.corpora[index].reader(part).describe(place)}: the engine {stream.encoder.engine.name} gave "
            "other ids than `tokenizers` does. Pass engine='tokenizers', and please report the text."
        )
    return Documents(tokens, ids, sources, opens, closes, first_parts[-1])


class Mixer:
    """Always takes the next slice from the source that is furthest behind its share of the tokens."""

    def __init__(
        self, stream: Stream, pass_number: int, lane: tuple[int, int], cursors: tuple[Cursor, ...], workers: Workers
    ) -> None:
        self._stream, self._workers, self._pass_number, self._lanes = stream, workers, pass_number, lane[1]
        order = stream.order
        self._feeds = [
            Feed(corpus, order, key_of(order.seed, "segments", pass_number, index), lane, cursor, workers.network)
            for index, (corpus, cursor) in enumerate(zip(stream.corpora, cursors, strict=True))
        ]
        self._slices: list[tuple[int, Slice]] = []  # read, and not yet handed to a tokenizer
        self._sliced_bytes = 0
        self._jobs: list[Future[Documents]] = []
        self._uncounted = [0] * len(self._feeds)  # bytes whose tokens the feeds' counts still lack

    @property
    def cursors(self) -> tuple[Cursor, ...]:
        return tuple(feed.cursor for feed in self._feeds)

    @property
    def is_done(self) -> bool:
        return all(feed.is_done for feed in self._feeds)

    def read_window(self) -> tuple[Documents, Stats]:
        with kept_open:
            return self._read_window()

    def _read_window(self) -> tuple[Documents, Stats]:
        stream, buffer = self._stream, self._stream.order.buffer_bytes
        stats = Stats(sources={name: SourceStats() for name in stream.names})
        first_epochs = [feed.epoch for feed in self._feeds]
        parts: list[Documents] = []
        weight, goal = 0, buffer
        while True:
            ends_epoch = False
            if live := [index for index, feed in enumerate(self._feeds) if not feed.is_done]:
                index = min(live, key=self._progress) if len(live) > 1 else live[0]
                epoch = self._feeds[index].epoch
                weight += self._take(index, stats)
                # A lone source's epochs stay apart, or a small corpus would be shuffled with copies of itself.
                ends_epoch = len(live) == 1 and self._feeds[index].epoch > epoch
            may_close = weight >= goal or ends_epoch or not live
            if may_close or (len(live) > 1 and sum(self._uncounted) * _ROUNDS_A_WINDOW >= buffer):
                parts += self._count_tokens(stats)
            if may_close and (weight >= 2 * buffer or self._is_balanced(live, stats)):
                parts = [Documents.concatenate(parts or [tokenize(stream, [])])]
                epochs_read = min((self._feeds[index].epoch - first_epochs[index] for index in live), default=inf)
                could_be_more = epochs_read < 2 and weight < max(_MOST_GROWTH * buffer, 1 << 20)
                if self.is_done or (len(parts[0]) and stream.recipe.is_enough(parts[0], could_be_more)):
                    break
                goal = weight + buffer
                # Shares rotate, so by now this lane has had each of them.
                if epochs_read > self._lanes + 1 and len(parts[0]) and not stream.recipe.sizes(parts[0]).any():
                    raise DataError(f"{stream.corpora[live[0]].label}: the tokenizer turns none of it into tokens.")
        for name, feed in zip(stream.names, self._feeds, strict=True):
            stats.sources[name].passes = self._pass_number * (stream.order.epochs or 0) + feed.epoch
        return parts[0], stats

    def _is_balanced(self, live: list[int], stats: Stats) -> bool:
        """After one long document, a window stays open for the other sources to catch up."""
        if len(live) < 2:
            return True
        weights, tokens = np.array([(self._stream.weights[index], self._feeds[index].tokens) for index in live]).T
        excess = tokens - weights * (fsum(tokens) / fsum(weights))
        return bool(np.abs(excess).max() <= _TOLERANCE * sum(source.tokens for source in stats.sources.values()))

    def _progress(self, index: int) -> float:
        feed = self._feeds[index]
        estimate = self._uncounted[index] * (feed.tokens + 1) / (feed.bytes + 4)
        return (feed.tokens + estimate) / self._stream.weights[index]

    def _take(self, index: int, stats: Stats) -> int:
        stream, feed = self._stream, self._feeds[index]
        slice = feed.take(max(1, stream.order.buffer_bytes // _SLICES_A_WINDOW))
        for kind, count in slice.remarks.items():
            setattr(stats, kind, getattr(stats, kind) + count)
        if slice.longest > stream.order.buffer_bytes and stream.order.shuffle and Piece not in map(type, slice.texts):
            warn_once(
                f"{stream.corpora[index].reader(slice.part).label} has a row of {slice.longest:,} bytes, more than "
                "buffer_bytes. Its blocks will dominate their lane for a while.",
                topic="huge row",
            )
        if feed.is_done and not self.is_done:
            warn_once(f"{stream.names[index]} has finished its epochs; the other sources go on without it")
        if slice.texts:
            self._slices.append((index, slice))
            self._sliced_bytes += slice.weight
            self._uncounted[index] += slice.bytes
            if self._sliced_bytes >= stream.encoder.engine.job_bytes:
                self._submit()
        return slice.weight

    def _submit(self) -> None:
        slices, self._slices, self._sliced_bytes = self._slices, [], 0
        if (threads := self._workers.threads) > 1:
            # With a fast engine, reading and packing keep one CPU busy; and each thread warms a cache of its own.
            self._workers.tokenizers.size = threads - self._stream.encoder.is_fast
            self._jobs.append(self._workers.tokenizers.submit(tokenize, self._stream, slices))
        else:
            report("tokenizing")
            self._jobs.append(Future())
            self._jobs[-1].set_result(tokenize(self._stream, slices))

    def _count_tokens(self, stats: Stats) -> list[Documents]:
        stream = self._stream
        if self._slices:
            self._submit()
        report("tokenizing")
        parts, self._jobs = [job.result() for job in self._jobs], []
        for index, feed in enumerate(self._feeds):
            source = stats.sources[stream.names[index]]
            for part in parts:
                is_ours = part.sources == stream.source_ids[index]
                tokens, documents = int(stream.recipe.sizes(part)[is_ours].sum()), int(part.opens[is_ours].sum())
                feed.tokens += tokens
                source.tokens += tokens
                source.documents += documents
                stats.documents += documents
            size, self._uncounted[index] = self._uncounted[index], 0
            feed.bytes += size
            source.bytes += size
            stats.bytes += size
        stats.inexact_cuts += sum(part.tokens.inexact_cuts for part in parts)
        return parts
