"""What a run would be like, going by an estimate: how often its sources repeat, its memory and its unpacking."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._util.randomness import ordering
from ..blocks.spec import StreamSpec
from ..corpus.corpus import Corpus
from ..formats.mapped import MappedJsonReader
from ..order.schedule import Assignment, Strides, open_files
from ..order.tracks import unpacking

# These are fitted to benchmarks/predictions.py.
_LEAST_ENGINE_BYTES, _ENGINE_BYTES_A_WORD = 130e6, 1000  # of a fast engine, for each entry of the vocabulary
_BYTES_A_TOKEN = 7  # two windows of ids, and the copies made while the next is built
_OPEN_BYTES = {"parquet": 14e6, "compressed": 2.3e6, "other": 0.2e6}
_MOST_LANES, _MOST_DEALT, _LARGEST_MEMBER = 512, 1 << 20, 64 << 20  # that are looked at


class Mixture(NamedTuple):
    """The shares and the limits of a dataset's sources."""

    thresholds: tuple[int, ...]
    weights: list[tuple[float, ...]]  # of each source, in each stage
    most_epochs: list[int | None]  # of each, in the whole run
    epochs: int | None  # in one pass
    growths: list[float]  # of each: its tokens in the blocks for each one read, as sentence pairs repeat some

    def repeats(self, sizes: list[int], tokens: float) -> list[float]:
        """A source that has reached its limit drops out, and the others share what is left."""
        size, read = np.maximum(sizes, 1) * self.growths, np.zeros(len(sizes))
        most, passes = np.array([most or math.inf for most in self.most_epochs]), 1
        for stage, (start, end) in enumerate(pairwise([*self.thresholds, math.inf])):
            weights, left = np.array([own[stage] for own in self.weights]), min(end, tokens) - start
            while left > 0.5 and (weights * (read < most)).any():
                limits = np.minimum(most, passes * (self.epochs or math.inf))
                if not (live := weights * (read < limits)).any():
                    passes += 1
                    continue
                rates = live / live.sum() / size
                until_a_limit = ((limits - read)[live > 0] / rates[live > 0]).min()
                read += rates * min(left, until_a_limit)
                read, left = np.where(read > limits - 1e-9, limits, read), left - min(left, until_a_limit)
        return list(read.tolist())


def memory_bytes(spec: StreamSpec, tokens: int, text_bytes: int, ranks: int) -> int:
    """About what the loader adds to one rank's memory."""
    window = min(spec.order.buffer_bytes, text_bytes / ranks)
    engine = max(_LEAST_ENGINE_BYTES, _ENGINE_BYTES_A_WORD * len(spec.tokenizer.tokens) * spec.encoder.is_fast)
    total = engine + window * _BYTES_A_TOKEN * tokens / max(1, text_bytes)
    for source in spec.sources:
        corpus, kind = source.corpus, source.corpus.kinds()[0]
        wanted = corpus.source.open_files or open_files(ranks, max(source.weights), corpus.in_long_ranges)
        each = next((size for name, size in _OPEN_BYTES.items() if name in kind), _OPEN_BYTES["other"])
        total += min(wanted, -(-corpus.segments // ranks)) * min(each, 8 * corpus.segment_weight)
    return round(total)


def unpacking_factor(spec: StreamSpec, ranks: int) -> float | None:
    """How many times over all the ranks together go through the files that can only be read from their start.

    It is for a whole epoch, in a job with a process group. None if there are no such files, or nothing is shuffled.
    """
    passed = used = 0.0
    no_opener: Any = None
    for source in spec.active if spec.order.shuffle else ():
        if not (corpus := source.corpus).strata or not corpus.is_sequential.any():
            continue
        width = corpus.source.open_files or open_files(ranks, max(source.weights), corpus.in_long_ranges)
        rest, members = (ranks, width, 0, Strides.of(corpus, ranks), corpus.drift()), _member_counter(corpus)
        lanes = ordering(0, ranks)[: min(_MOST_LANES, max(16, _MOST_DEALT // corpus.segments))].tolist()
        for lane in lanes:
            own = unpacking(Assignment(corpus, no_opener, 0, lane, *rest), members)
            passed, used = passed + own[0] / len(lanes), used + own[1] / len(lanes)
    return round(passed / used, 1) if used else None


def _member_counter(corpus: Corpus) -> Callable[[int], int]:
    """It goes by the first member of the first file that it is asked about."""

    def count(segment: int) -> int:
        assert corpus.weights is not None
        if not sizes:
            reader = corpus.stored_rows(corpus.segment(segment).part)
            sizes.append(reader.first_member_size(_LARGEST_MEMBER) if isinstance(reader, MappedJsonReader) else None)
        return -(-int(corpus.weights[segment]) // sizes[0]) if sizes[0] else 1

    sizes: list[int | None] = []
    return count
